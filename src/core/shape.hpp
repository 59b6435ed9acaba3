// Shapes, strides and axes, and the rule of broadcasting.
#pragma once

#include "error.hpp"

namespace nabla {

class Dims;
class Shape;

namespace detail {

inline Dims contiguous_strides(const Shape& shape);
inline void swap_axes(Dims& dims, int first, int second);

inline constexpr int max_rank = 8;
inline constexpr Index max_index = std::numeric_limits<Index>::max();

/// A huge unsigned number stays huge, and so out of range, instead of turning into a valid negative one.
template <class Integer>
constexpr Index to_index(Integer value) {
    const auto index = static_cast<Index>(value); // NOLINT(bugprone-signed-char-misuse)
    return std::is_unsigned_v<Integer> && index < 0 ? max_index : index;
}

/// Whether a * b exceeds 63 bits, for a, b >= 0.
constexpr bool product_overflows(Index a, Index b) { return ((a | b) >> 31) != 0 && b != 0 && a > max_index / b; }

[[noreturn]] NABLA_COLD inline void refuse_axis(Index axis, int rank) {
    fail<ShapeError>("axis ", axis, " is out of range for rank ", rank);
}

/// An axis of `rank`, counted from the front.
inline int resolve_axis(Index axis, int rank) {
    if (axis < -rank || axis >= rank) refuse_axis(axis, rank);
    return static_cast<int>(axis < 0 ? axis + rank : axis);
}

/// The same for the operations in which, as in PyTorch, a tensor of rank 0 answers to the axes 0 and -1.
inline int resolve_axis_or_scalar(Index axis, int rank) {
    return rank == 0 && (axis == 0 || axis == -1) ? 0 : resolve_axis(axis, rank);
}

} // namespace detail

/// An argument that takes any integer and nothing else, so that `x.narrow(0.5, ...)` does not compile.
struct Integer {
    template <class T, detail::Require<detail::is_integer<T>> = 0>
    constexpr Integer(T number) : value(detail::to_index(number)) {}
    constexpr operator std::int64_t() const { return value; }
    std::int64_t value;
};
using Axis = Integer;

/// An argument that takes a `bool` and nothing else, so that `x.variance(0, 1)` does not compile.
struct Flag {
    template <class T, detail::Require<std::is_same_v<T, bool>> = 0>
    constexpr Flag(T flag) : value(flag) {}
    constexpr operator bool() const { return value; }
    bool value;
};

/// Up to eight integers, one for each axis: strides, a position, a list of axes, or extents with a -1 among them.
class Dims {
public:
    Dims() = default;

    template <class... Integers, detail::Require<(detail::is_integer<Integers> && ...)> = 0>
    Dims(Integers... values) {
        (push_back(detail::to_index(values)), ...);
    }

    template <class T, detail::Require<detail::is_integer<T>> = 0>
    Dims(const std::vector<T>& values) {
        for (const T value : values) push_back(detail::to_index(value));
    }

    int rank() const { return rank_; }
    std::size_t size() const { return detail::to_size(rank_); }
    const std::int64_t* begin() const { return values_; }
    const std::int64_t* end() const { return values_ + rank_; }
    std::int64_t operator[](Axis axis) const { return values_[detail::resolve_axis(axis, rank_)]; }

    friend bool operator==(const Dims& a, const Dims& b) {
        if (a.rank_ != b.rank_) return false;
        for (int axis = 0; axis < a.rank_; ++axis)
            if (a.values_[axis] != b.values_[axis]) return false;
        return true;
    }
    friend bool operator!=(const Dims& a, const Dims& b) { return !(a == b); }

    void push_back(std::int64_t value) {
        if (rank_ == detail::max_rank) detail::fail<ShapeError>("a tensor has at most 8 axes");
        values_[rank_++] = value;
    }

    /// A copy with one value replaced.
    NABLA_NOINLINE Dims with(Axis axis, std::int64_t value) const {
        Dims result = *this;
        result.values_[detail::resolve_axis(axis, rank_)] = value;
        return result;
    }

    /// A copy with one value removed.
    NABLA_NOINLINE Dims without(Axis axis) const {
        const int removed = detail::resolve_axis(axis, rank_);
        Dims result;
        for (int i = 0; i < rank_; ++i)
            if (i != removed) result.push_back(values_[i]);
        return result;
    }

    /// A copy in which a new value stands at `axis`.
    NABLA_NOINLINE Dims inserted(Axis axis, std::int64_t value) const {
        const int place = detail::resolve_axis(axis, rank_ + 1);
        Dims result = *this;
        result.push_back(value);
        for (int i = place; i < rank_; ++i) result.values_[i + 1] = values_[i];
        result.values_[place] = value;
        return result;
    }

    friend void describe(detail::Message& message, const Dims& dims) {
        message.add(detail::Tuple{dims.values_, dims.rank_});
    }

#ifndef NABLA_NO_IO
    friend std::ostream& operator<<(std::ostream& stream, const Dims& dims) { return detail::print(stream, dims); }
#endif

private:
    friend Dims detail::contiguous_strides(const Shape& shape);
    friend void detail::swap_axes(Dims& dims, int first, int second);

    std::int64_t values_[detail::max_rank] = {};
    int rank_ = 0;
    [[maybe_unused]] int padding_ = 0; ///< so that equal Dims are equal as bytes, which is how attributes are compared
};

using Strides = Dims;
using Axes = Dims;

/// The extents of a tensor. None is negative, and those above zero have a product that fits 63 bits.
class Shape : public Dims {
public:
    Shape() = default;

    template <class... Integers, detail::Require<(detail::is_integer<Integers> && ...)> = 0>
    Shape(Integers... extents) : Dims(extents...), numel_(checked_product(*this)) {}

    template <class T, detail::Require<detail::is_integer<T>> = 0>
    Shape(const std::vector<T>& extents) : Shape(Dims(extents)) {}

    Shape(const Dims& extents) : Dims(extents), numel_(checked_product(extents)) {}

    std::int64_t numel() const { return numel_; }

    /// This shape with extents of 1 in front, up to `rank`.
    NABLA_NOINLINE Shape padded(int rank) const {
        if (rank < this->rank()) detail::fail<ShapeError>("padded: shape ", *this, " has more axes than ", rank);
        Dims result;
        for (int axis = this->rank(); axis < rank; ++axis) result.push_back(1);
        for (const std::int64_t extent : *this) result.push_back(extent);
        return result;
    }

private:
    using Dims::push_back;

    [[noreturn]] NABLA_COLD static void refuse(const Dims& extents, bool is_negative) {
        if (is_negative) detail::fail<ShapeError>("shape ", extents, " has a negative extent");
        detail::fail<ShapeError>("the element count of shape ", extents, " overflows 64 bits");
    }

    NABLA_NOINLINE static std::int64_t checked_product(const Dims& extents) {
        std::int64_t product = 1;
        bool empty = false;
        for (const std::int64_t extent : extents) {
            if (extent < 0 || detail::product_overflows(product, extent)) refuse(extents, extent < 0);
            if (extent == 0) empty = true;
            else product *= extent;
        }
        return empty ? 0 : product;
    }

    std::int64_t numel_ = 1;
};

namespace detail {

/// A position along `axis`, counted from the front.
NABLA_NOINLINE inline Index resolve_index(Index index, const Shape& shape, int axis) {
    const Index extent = shape[axis];
    if (index < -extent || index >= extent)
        fail<ShapeError>("index ", index, " is out of range for axis ", axis, " of extent ", extent);
    return index < 0 ? index + extent : index;
}

/// The product of the extents of axes `first` up to but not including `last`.
NABLA_NOINLINE inline Index extent_of(const Shape& shape, int first, int last) {
    Index count = 1;
    for (int axis = first; axis < last; ++axis) count *= shape.begin()[axis];
    return count;
}

inline Strides contiguous_strides(const Shape& shape) {
    Strides strides;
    strides.rank_ = shape.rank();
    Index stride = 1;
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        strides.values_[axis] = stride;
        stride *= std::max<Index>(shape.begin()[axis], 1);
    }
    return strides;
}

inline void swap_axes(Dims& dims, int first, int second) { std::swap(dims.values_[first], dims.values_[second]); }

inline bool strides_are_contiguous(const Shape& shape, const Strides& strides) {
    Index expected = 1;
    for (int axis = shape.rank() - 1; axis >= 0 && shape.numel() > 0; --axis) {
        if (shape.begin()[axis] != 1 && strides.begin()[axis] != expected) return false;
        expected *= shape.begin()[axis];
    }
    return true;
}

/// Where element `number` stands, counting with the last axis fastest.
NABLA_NOINLINE inline Index strided_offset(Index number, const Shape& shape, const Strides& strides) {
    Index offset = 0;
    for (int axis = shape.rank() - 1; axis >= 0 && number > 0; number /= shape.begin()[axis--])
        offset += number % shape.begin()[axis] * strides.begin()[axis];
    return offset;
}

/// NumPy's rule: align the last axes; two extents fit if they are equal or one is 1. False if they do not.
NABLA_NOINLINE inline bool broadcast_extents(const Dims& a, const Dims& b, Dims& result) {
    result = {};
    for (int back = std::max(a.rank(), b.rank()); back > 0; --back) {
        const Index left = back <= a.rank() ? a.end()[-back] : 1;
        const Index right = back <= b.rank() ? b.end()[-back] : 1;
        if (left != right && left != 1 && right != 1) return false;
        result.push_back(left == 1 ? right : left);
    }
    return true;
}

/// Whether `shape` broadcasts to `target`.
inline bool fits_into(const Dims& shape, const Dims& target) {
    return shape.rank() <= target.rank() &&
           std::equal(shape.begin(), shape.end(), target.end() - shape.rank(),
                      [](Index own, Index wanted) { return own == wanted || own == 1; });
}

/// The strides that read an array of `shape` as one of `target`: 0 along every axis that repeats.
NABLA_NOINLINE inline Strides broadcast_strides(const Shape& shape, const Strides& strides, const Shape& target) {
    const int added = target.rank() - shape.rank();
    bool fits = added >= 0;
    Strides result;
    for (int axis = 0; fits && axis < target.rank(); ++axis) {
        const bool kept = axis >= added && shape.begin()[axis - added] == target.begin()[axis];
        fits = kept || axis < added || shape.begin()[axis - added] == 1;
        result.push_back(kept ? strides.begin()[axis - added] : 0);
    }
    if (!fits) fail<ShapeError>("shape ", shape, " does not broadcast to ", target);
    return result;
}

} // namespace detail

/// The shape that both broadcast to, by NumPy's rule.
[[nodiscard]] NABLA_NOINLINE inline Shape broadcast_shape(const Shape& a, const Shape& b) {
    const detail::CallSite call("broadcast_shape");
    Dims result;
    if (!detail::broadcast_extents(a, b, result))
        detail::fail<ShapeError>(a, " and ", b, " do not broadcast; from the last axis, extents must be equal or 1");
    return result;
}

} // namespace nabla
