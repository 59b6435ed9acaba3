// The dense array of doubles in which the table's references compute. It shares no loop with the library.
#pragma once

#include "../support.hpp"

namespace operations {

using namespace support;

struct Array {
    Shape shape;
    std::vector<double> values; ///< last axis fastest

    /// A number is an array of rank 0.
    Array(double number = 0) : values(1, number) {}
    Array(const Shape& extents, double fill) : shape(extents), values(static_cast<std::size_t>(shape.numel()), fill) {}
    explicit Array(const Tensor& x) : shape(x.shape()), values(values_of(x)) {}

    /// The element at a position of this shape, or of any larger shape that this one broadcasts to.
    double operator[](const Dims& position) const { return values[offset(position)]; }
    double& operator[](const Dims& position) { return values[offset(position)]; }

    int rank() const { return shape.rank(); }
    Tensor tensor() const { return Tensor::from(values, shape); }

    /// The place of that element in `values`.
    std::size_t offset(const Dims& position) const {
        Int result = 0;
        const Int* index = position.end() - shape.rank();
        for (const Int extent : shape) {
            result = result * extent + (extent == 1 ? 0 : *index);
            ++index;
        }
        return static_cast<std::size_t>(result);
    }
};

template <class Function>
Array tabulated(const Shape& shape, Function function) {
    Array result(shape, 0);
    Dims i = origin_of(shape);
    for (double *next = result.values.data(), *end = next + shape.numel(); next != end; advance(i, shape))
        *next++ = function(i);
    return result;
}

/// The array of this shape whose element at position `i` is the expression that follows.
#define EACH(shape, ...)                                                                                               \
    tabulated(shape, [&]([[maybe_unused]] const Dims& i) { return static_cast<double>(__VA_ARGS__); })

inline std::vector<Dims> positions(const Shape& shape) {
    std::vector<Dims> all;
    for_positions(shape, [&](const Dims& position) { all.push_back(position); });
    return all;
}

inline Array reshaped(Array x, const Shape& shape) {
    if (shape.numel() != x.shape.numel()) throw std::logic_error("the reference has the wrong number of elements");
    x.shape = shape;
    return x;
}

/// The shape that `a` and `b` broadcast to.
inline Shape common_shape(const Shape& a, const Shape& b) {
    Dims result;
    for (int back = std::max(a.rank(), b.rank()); back > 0; --back)
        result.push_back(back <= a.rank() && a[-back] != 1 ? a[-back] : back <= b.rank() ? b[-back] : 1);
    return result;
}

using Real = long double;
using Formula = Real (*)(Real, Real, Real);

/// The expression in the numbers `x`, `y` and `z`, as a Formula.
#define FORMULA(...)                                                                                                   \
    []([[maybe_unused]] Real x, [[maybe_unused]] Real y, [[maybe_unused]] Real z) -> Real { return __VA_ARGS__; }

inline Array mapped(Formula formula, const Array& a, const Array& b = {}, const Array& c = {}) {
    return EACH(common_shape(common_shape(a.shape, b.shape), c.shape), formula(a[i], b[i], c[i]));
}

inline Array operator+(const Array& a, const Array& b) { return mapped(FORMULA(x + y), a, b); }
inline Array operator-(const Array& a, const Array& b) { return mapped(FORMULA(x - y), a, b); }
inline Array operator*(const Array& a, const Array& b) { return mapped(FORMULA((x * y)), a, b); }
inline Array operator/(const Array& a, const Array& b) { return mapped(FORMULA(x / y), a, b); }
inline Array squares(const Array& a) { return a * a; }
inline Array roots(const Array& a) { return mapped(FORMULA(std::sqrt(x)), a); }
inline Array exponentials(const Array& a) { return mapped(FORMULA(std::exp(x)), a); }

inline Dims swapped(const Dims& dims, Int a, Int b) { return dims.with(a, dims[b]).with(b, dims[a]); }

inline Array transposed(const Array& x, Int a = -2, Int b = -1) {
    return EACH(swapped(x.shape, a, b), x[swapped(i, a, b)]);
}

/// The elements `start`, `start + step` and so on along an axis.
inline Array sliced(const Array& x, Int axis, Int start, Int length, Int step = 1) {
    return EACH(x.shape.with(axis, length), x[i.with(axis, start + i[axis] * step)]);
}

/// An index that may count from the end, counted from the front.
inline Int wrapped(double index, Int extent) { return static_cast<Int>(index) + (index < 0 ? extent : 0); }

inline Array gathered(const Array& x, const Array& indices, Int axis) {
    return EACH(indices.shape, x[i.with(axis, wrapped(indices[i], x.shape[axis]))]);
}

} // namespace operations
