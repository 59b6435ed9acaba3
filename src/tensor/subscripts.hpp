// What may stand between the parentheses of `x(...)`, and between the braces of `x.set({...}, value)`.
#pragma once

#include "methods/inspection.hpp"

namespace nabla {

/// Python's `start:stop:step`, with `{}` for what is left out. So `Slice({}, {}, -1)` is `::-1`, and `Slice()` is `:`.
struct Slice {
    /// An integer, or `{}`.
    struct Bound {
        constexpr Bound() = default;
        template <class T, detail::Require<detail::is_integer<T> || std::is_same_v<T, Integer>> = 0>
        constexpr Bound(T number) : value(Integer(number)), is_given(true) {}

        std::int64_t value = 0;
        bool is_given = false;
    };

    constexpr Slice() = default;
    constexpr Slice(Bound from, Bound to, Bound by = 1) : start(from), stop(to), step(by) {}

    /// Python's `slice(3)` is `:3`, and libtorch's `Slice(3)` is `3:`. Either reading would mislead someone.
    Slice(Integer) = delete; // give both ends: Slice(3, {}) or Slice({}, 3)

    Bound start, stop, step;
};

/// NumPy's `None` and `...`: an axis of extent 1, and all axes that no other index names.
enum class AxisMarker : std::uint8_t { NewAxis, Ellipsis };
inline constexpr AxisMarker new_axis = AxisMarker::NewAxis;
inline constexpr AxisMarker ellipsis = AxisMarker::Ellipsis;

namespace detail {

template <class X>
const Tensor& value_of(const X& x);

template <class X>
inline constexpr bool is_subscript = is_integer<X> || is_array<X> || std::is_same_v<X, Integer> ||
                                     std::is_same_v<X, Slice> || std::is_same_v<X, AxisMarker>;

/// One index. It refers to a slice or tensor, so it serves only as an argument.
struct Subscript {
    enum class Kind : std::uint8_t { Position, Range, NewAxis, Ellipsis, Array };

    template <class X>
    static Subscript of(const X& x) {
        if constexpr (is_array<X>) return {Kind::Array, 0, nullptr, &value_of(x)};
        else if constexpr (std::is_same_v<X, Slice>) return {Kind::Range, 0, &x, nullptr};
        else if constexpr (!std::is_same_v<X, AxisMarker>) return {Kind::Position, Integer(x), nullptr, nullptr};
        else return {x == new_axis ? Kind::NewAxis : Kind::Ellipsis, 0, nullptr, nullptr};
    }

    Kind kind;
    Index position;
    const Slice* range;
    const Tensor* array; ///< of indices, or a mask
};

/// All indices of one call.
class Subscripts {
public:
    template <class... Xs, Require<(is_subscript<Xs> && ...)> = 0>
    Subscripts(const Xs&... items) {
        static_assert(sizeof...(Xs) <= capacity, "there are more indices than a tensor can have axes");
        ((items_[count_++] = Subscript::of(items)), ...);
    }
    Subscripts(const Dims& position) {
        for (const Index index : position) items_[count_++] = {Subscript::Kind::Position, index, nullptr, nullptr};
    }

    int size() const { return count_; }
    const Subscript* begin() const { return items_; }
    const Subscript* end() const { return items_ + count_; }

private:
    static constexpr int capacity = 2 * max_rank + 1; // each old axis, each new one, and an ellipsis
    Subscript items_[capacity];
    int count_ = 0;
};

/// Not only integers. Those go to overloads that bring less code with them.
struct MixedSubscripts : Subscripts {
    template <class... Xs, Require<(is_subscript<Xs> && ...) && !(is_integer<Xs> && ...)> = 0>
    MixedSubscripts(const Xs&... items) : Subscripts(items...) {}
};

/// The parameter of assignments that would change only a temporary, as `x[0] = y` would. A compiler shows its name.
struct To_write_part_of_a_tensor_call_set {
    template <class X>
    To_write_part_of_a_tensor_call_set(const X&) {}
};

/// Goes along axis 0, for a range-`for`.
template <class X>
struct RowIterator {
    using iterator_category = std::input_iterator_tag;
    using value_type = X;
    using difference_type = std::ptrdiff_t;
    using pointer = void;
    using reference = const X;

    reference operator*() const { return (*whole)[position]; } // NOLINT(*-const-return-type)
    RowIterator& operator++() {
        ++position;
        return *this;
    }
    RowIterator operator++(int) { return {whole, position++}; }
    bool operator==(const RowIterator& other) const { return position == other.position; }
    bool operator!=(const RowIterator& other) const { return position != other.position; }

    const X* whole;
    Index position;
};

} // namespace detail
} // namespace nabla
