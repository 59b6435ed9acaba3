// Tensors and gradients in the plainest way, sharing no code with the library: an array is a dense vector of numbers,
// and each number has its own node on a tape. All arithmetic is exact, so results are compared with no tolerance.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <vector>

namespace random_programs::reference {

using Int = std::int64_t;

/// A shape, a position, or a list of axes.
using Ints = std::vector<Int>;

/// Thrown for a step that is too large, or that F32 might have to round.
struct Skipped {};

inline void skip_if(bool condition) {
    if (condition) throw Skipped();
}

inline std::size_t to_size(Int index) { return static_cast<std::size_t>(index); }

struct Number {
    double value = 0;
    int node = -1;                  ///< none for a constant
    double bound = std::abs(value); ///< of every partial sum, in whatever order the terms are added
};

/// A node depends on up to two others. The slopes are numbers with nodes of their own, which gives higher derivatives.
struct Node {
    int parents[2];
    Number slopes[2];
};

inline std::vector<Node> tape;
inline bool is_recording = true;

inline int new_node(const Node& node) {
    skip_if(tape.size() > 2'000'000);
    tape.push_back(node);
    return static_cast<int>(tape.size() - 1);
}

/// Multiples of 2^-4 up to 2^18 leave F32 two bits to spare.
inline Number recorded(double value, double bound, const Node& node) {
    skip_if(bound > 0x1p18 || std::trunc(16 * value) != 16 * value);
    return {value, is_recording && std::max(node.parents[0], node.parents[1]) >= 0 ? new_node(node) : -1, bound};
}

inline Number operator+(const Number& a, const Number& b) {
    return recorded(a.value + b.value, a.bound + b.bound, {{a.node, b.node}, {{1}, {1}}});
}

inline Number operator*(const Number& a, const Number& b) {
    return recorded(a.value * b.value, a.bound * b.bound, {{a.node, b.node}, {b, a}});
}

/// For each node, the derivative of `root` with respect to it.
inline std::vector<Number> derivatives(const Number& root) {
    std::vector<Number> totals(tape.size());
    if (root.node >= 0) totals[to_size(root.node)] = {1};
    for (std::size_t i = totals.size(); i-- > 0;) {
        if (totals[i].bound == 0 && totals[i].node < 0) continue;
        const Node node = tape[i];
        for (const int side : {0, 1}) {
            if (node.parents[side] < 0) continue;
            Number& total = totals[to_size(node.parents[side])];
            total = total + totals[i] * node.slopes[side];
        }
    }
    return totals;
}

/// In the order of the library's dtypes.
enum Type { F32, F64, F16, BF16, I8, U8, I32, I64, Bool };

inline bool is_float(Type type) { return type <= BF16; }
inline int category(Type type) { return is_float(type) ? 2 : type == Bool ? 0 : 1; }
inline Type arithmetic(Type type) { return type == F16 || type == BF16 ? F32 : type; }
inline Type summed(Type type) { return is_float(type) ? arithmetic(type) : I64; }

inline Type promoted(Type a, Type b) {
    if (a > b) std::swap(a, b);
    if (a == F16 && b == BF16) return F32;
    if (a == I8 && b == U8) return I32;
    for (const Type widest : {F64, F32, F16, BF16, I64, I32, I8, U8})
        if (a == widest || b == widest) return widest;
    return Bool;
}

inline double converted(double value, Type from, Type to) {
    if (to == Bool) return value != 0 ? 1 : 0;
    if (to == F16 || to == BF16) {
        int exponent = 0;
        const int digits = to == F16 ? 11 : 8;
        const double fraction = std::frexp(value, &exponent);
        return std::ldexp(std::nearbyint(std::ldexp(fraction, digits)), exponent - digits);
    }
    if (to != I8 && to != U8) return is_float(to) ? value : std::trunc(value);
    const double lowest = to == I8 ? -128 : 0;
    if (is_float(from)) return std::clamp(std::trunc(value), lowest, lowest + 255);
    return value - 256 * std::floor((value - lowest) / 256);
}

inline Int count_of(const Ints& shape) {
    Int count = 1;
    for (const Int extent : shape) count *= extent;
    return count;
}

inline Ints with(Ints values, Int axis, Int value) {
    values[to_size(axis)] = value;
    return values;
}

inline Ints without(Ints values, Int axis) {
    values.erase(values.begin() + static_cast<int>(axis));
    return values;
}

inline Ints inserted(Ints values, Int axis, Int value) {
    values.insert(values.begin() + static_cast<int>(axis), value);
    return values;
}

/// The shape that both broadcast to. An extent of -1 says that there is none.
inline Ints broadcast(Ints a, Ints b) {
    if (a.size() < b.size()) std::swap(a, b);
    b.insert(b.begin(), a.size() - b.size(), 1);
    for (std::size_t i = 0; i < a.size(); ++i) a[i] = a[i] == 1 ? b[i] : b[i] == 1 || b[i] == a[i] ? a[i] : -1;
    return a;
}

struct Array {
    Type type = F32;
    Ints shape;
    std::vector<Number> numbers;

    Int rank() const { return static_cast<Int>(shape.size()); }
    Int extent(Int axis) const { return shape[to_size(axis < 0 ? axis + rank() : axis)]; }

    /// The position may be one of a shape that this one broadcasts to.
    std::size_t place(const Ints& position) const {
        Int offset = 0;
        for (std::size_t axis = 0, added = position.size() - shape.size(); axis < shape.size(); ++axis)
            offset = offset * shape[axis] + (shape[axis] == 1 ? 0 : position[added + axis]);
        return to_size(offset);
    }
    const Number& operator[](const Ints& position) const { return numbers.at(place(position)); }
    Number& operator[](const Ints& position) { return numbers.at(place(position)); }
};

/// Last axis fastest.
inline void for_positions(const Ints& shape, const std::function<void(const Ints&)>& visit) {
    skip_if(shape.size() > 8 || count_of(shape) > 300'000);
    Ints position(shape.size());
    for (Int left = count_of(shape); left > 0; --left) {
        visit(position);
        for (std::size_t axis = shape.size(); axis-- > 0 && ++position[axis] == shape[axis];) position[axis] = 0;
    }
}

inline Array tabulate(Type type, const Ints& shape, const std::function<Number(const Ints&)>& element) {
    Array result{type, shape, {}};
    for_positions(shape, [&](const Ints& position) { result.numbers.push_back(element(position)); });
    return result;
}

/// The gradient passes straight through.
inline Array cast(Array x, Type type) {
    for (Number& number : x.numbers) {
        skip_if(std::abs(number.value) > 30'000); // short of F16's infinity
        number = {converted(number.value, x.type, type), number.node};
    }
    x.type = type;
    return x;
}

/// An array without axes counts only if it brings a higher category.
inline Type common_type(const Array& a, const Array& b) {
    if (a.shape.empty() == b.shape.empty() || category(a.type) != category(b.type)) return promoted(a.type, b.type);
    return a.shape.empty() ? b.type : a.type;
}

inline Array matmul(Array a, Array b) {
    const bool drops_rows = a.rank() == 1, drops_columns = b.rank() == 1;
    if (drops_rows) a.shape = inserted(a.shape, 0, 1);
    if (drops_columns) b.shape.push_back(1);
    const Int depth = a.extent(-1), columns = b.extent(-1);
    const Ints shape = broadcast(with(a.shape, a.rank() - 1, 1), with(b.shape, b.rank() - 2, 1));
    const Int last = static_cast<Int>(shape.size()) - 1;
    skip_if(count_of(shape) * depth > 8'000'000);
    Array c = tabulate(arithmetic(promoted(a.type, b.type)), shape, [&](const Ints& at) {
        const std::size_t row = a.place(with(at, last, 0)), column = b.place(with(at, last - 1, 0));
        Number sum;
        for (Int k = 0; k < depth; ++k)
            sum = sum + a.numbers[row + to_size(k)] * b.numbers[column + to_size(k * columns)];
        return sum;
    });
    if (drops_columns) c.shape = without(c.shape, last);
    if (drops_rows) c.shape = without(c.shape, last - 1);
    return c;
}

} // namespace random_programs::reference
