// `tensor(...)`: tensors from nested braces or vectors.
#pragma once

#include "reading.hpp"

namespace nabla {
namespace detail {

/// A number, or braces around more of these. It refers to the braces, so it serves only as an argument.
class Literal {
public:
    template <class Number, Require<is_number<Number>> = 0>
    Literal(Number number) : number_(number) {}
    Literal(std::initializer_list<Literal> items) : items_(items), is_list_(true) {}

    /// The shape, if all braces are like the first at their depth.
    Shape shape() const {
        Dims extents;
        for (const Literal* first = this; first && first->is_list_;) {
            extents.push_back(static_cast<Index>(first->items_.size()));
            first = first->items_.size() > 0 ? first->items_.begin() : nullptr;
        }
        return extents;
    }

    /// Writes the numbers from `to` on, and returns where they end.
    char* write(char* to, DType dtype, const Shape& shape, int depth = 0) const {
        if (is_list_ != (depth < shape.rank()) || (is_list_ && items_.size() != to_size(shape[depth])))
            fail<ShapeError>("the braces are ragged at depth ", depth, "; the first ones give shape ", shape);
        if (!is_list_) {
            store_number(to, dtype, number_);
            return to + size_of(dtype);
        }
        for (const Literal& item : items_) to = item.write(to, dtype, shape, depth + 1);
        return to;
    }

private:
    std::initializer_list<Literal> items_;
    Scalar number_;
    bool is_list_ = false;
};

/// How many vectors lie one inside the other around the numbers.
template <class T>
inline constexpr int vector_depth = 0;
template <class T>
inline constexpr int vector_depth<std::vector<T>> = 1 + vector_depth<T>;

/// Adds the extents that the first vector at each depth has.
template <class T>
void add_extents(Dims& extents, const std::vector<T>* values) {
    const std::size_t size = values ? values->size() : 0;
    extents.push_back(to_index(size));
    if constexpr (vector_depth<T> != 0) add_extents(extents, size > 0 ? values->data() : nullptr);
}

/// This comes before any allocation, since the first vectors may promise far more numbers than there are.
template <class T>
void require_even(const std::vector<T>& values, const Shape& shape, int depth = 0) {
    if (to_index(values.size()) != shape[depth])
        fail<ShapeError>("the vectors are ragged at depth ", depth, "; the first ones give shape ", shape);
    if constexpr (vector_depth<T> != 0)
        for (const T& inner : values) require_even(inner, shape, depth + 1);
}

/// Writes the numbers from `to` on, and returns where they end.
template <class T>
char* write_numbers(char* to, DType dtype, const std::vector<T>& values) {
    if constexpr (vector_depth<T> != 0) {
        for (const T& inner : values) to = write_numbers(to, dtype, inner);
    } else {
        static_assert(std::is_arithmetic_v<T> || is_float16<T>, "a tensor holds numbers; stack joins tensors");
        for (const T number : values) {
            if (dtype == DType::F32) *reinterpret_cast<float*>(to) = static_cast<float>(number);
            else store_number(to, dtype, number);
            to += size_of(dtype);
        }
    }
    return to;
}

} // namespace detail

/// `tensor({{1, 2}, {3, 4}})` has shape (2, 2), and `tensor(2.0)` shape ().
[[nodiscard]] inline Tensor tensor(const detail::Literal& values, DType dtype = DType::F32) {
    const detail::Call call("tensor");
    const Shape shape = values.shape();
    Tensor result = detail::uninitialized(shape, dtype);
    values.write(detail::elements<char>(result), dtype, shape);
    return result;
}

/// The same for a vector of numbers, or of such vectors. `Tensor::from` takes the dtype from the numbers instead.
template <class T>
[[nodiscard]] Tensor tensor(const std::vector<T>& values, DType dtype = DType::F32) {
    const detail::Call call("tensor");
    Dims extents;
    detail::add_extents(extents, &values);
    const Shape shape = extents;
    detail::require_even(values, shape);
    Tensor result = detail::uninitialized(shape, dtype);
    detail::write_numbers(detail::elements<char>(result), dtype, values);
    return result;
}

} // namespace nabla
