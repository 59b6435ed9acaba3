// Loops over a range a vector at a time, with a last vector that may be partial.
#pragma once

#include "lane.hpp"

namespace nabla::detail::NABLA_ISA {

/// A span loads and stores the lanes of one vector that are in range. Here all of them are.
template <class V>
struct WholeSpan {
    using T = typename V::Element;
    NABLA_INLINE V load(const T* from) const { return V::load(from); }
    NABLA_INLINE void store(T* to, const V& value) const { value.store(to); }
    template <int Fraction>
    NABLA_INLINE V load(const Float16<Fraction>* from) const {
        return V::load(from);
    }
    template <int Fraction>
    NABLA_INLINE void store(Float16<Fraction>* to, const V& value) const {
        value.store(to);
    }
    template <class Masked = V>
    NABLA_INLINE typename Masked::Mask load(const bool* from) const {
        return Masked::load_mask(from);
    }
    template <class Mask>
    NABLA_INLINE void store(bool* to, const Mask& mask) const {
        V::store_mask(to, mask);
    }
    /// `value`, with `padding` in the lanes past the end.
    NABLA_INLINE V padded(const V& value, const V&) const { return value; }
};

/// Only the first `count` lanes are in range.
template <class V>
struct PartialSpan {
    using T = typename V::Element;
    Index count;
    NABLA_INLINE V load(const T* from) const { return V::load(from, count); }
    NABLA_INLINE void store(T* to, const V& value) const {
        if constexpr (sizeof(V) == 32) store_in_pieces(to, value, count); // AVX's masked stores are slow on AMD
        else value.store(to, count);
    }
    template <int Fraction>
    NABLA_INLINE V load(const Float16<Fraction>* from) const {
        return V::load(from, count);
    }
    template <int Fraction>
    NABLA_INLINE void store(Float16<Fraction>* to, const V& value) const {
        value.store(to, count);
    }
    template <class Masked = V>
    NABLA_INLINE typename Masked::Mask load(const bool* from) const {
        bool padded[to_size(V::width)] = {};
        copy_fewer_than<V::width>(padded, from, count);
        return Masked::load_mask(padded);
    }
    template <class Mask>
    NABLA_INLINE void store(bool* to, const Mask& mask) const {
        bool padded[to_size(V::width)];
        V::store_mask(padded, mask);
        copy_fewer_than<V::width>(to, padded, count);
    }
    NABLA_INLINE V padded(const V& value, const V& padding) const { return V::select(V::first(count), value, padding); }
};

/// One or the other, decided at each access.
template <class V>
struct AnySpan {
    Index count;
    template <class Stored>
    NABLA_INLINE auto load(const Stored* from) const {
        return count >= V::width ? WholeSpan<V>{}.load(from) : PartialSpan<V>{count}.load(from);
    }
    template <class Stored, class Value>
    NABLA_INLINE void store(Stored* to, const Value& value) const {
        if (count >= V::width) WholeSpan<V>{}.store(to, value);
        else PartialSpan<V>{count}.store(to, value);
    }
    NABLA_INLINE V padded(const V& value, const V& padding) const {
        return count >= V::width ? value : PartialSpan<V>{count}.padded(value, padding);
    }
};

/// Calls `body(position, span)` from `position` to `count`, a vector at a time. `span.load(p)` and `span.store(p, v)`
/// touch only what is in range, so the tail runs the same code and no value depends on its position.
template <class V, class Body>
NABLA_INLINE void for_vectors(Index count, const Body& body, Index position = 0) {
    for (; position + V::width <= count; position += V::width) body(position, WholeSpan<V>{});
    if constexpr (V::width > 1)
        if (position < count) body(position, PartialSpan<V>{count - position});
}

/// The same with one copy of the body, for bodies so long that a branch or two go unnoticed.
template <class V, class Body>
NABLA_INLINE void for_vectors_compactly(Index count, const Body& body) {
    if constexpr (V::width == 1) for_vectors<V>(count, body);
    else
        for (Index position = 0; position < count; position += V::width) body(position, AnySpan<V>{count - position});
}

/// The lane in which an aligned vector would hold this element.
template <class V>
NABLA_INLINE Index lane_of(const typename V::Element* element) {
    return static_cast<Index>(reinterpret_cast<std::uintptr_t>(element) / sizeof *element % V::width);
}

/// Fills `to` with `value(position, span)`, which may read `to` there. The first and the last vector overlap the
/// others, so that those are aligned and none needs a mask. A store under a mask is slow on some processors, and on
/// others it delays the loads of the row that follows.
template <class V, class Value>
NABLA_INLINE void store_vectors(typename V::Element* to, Index count, const Value& value) {
    if constexpr (V::width == 1) {
        for (Index i = 0; i < count; ++i) value(i, WholeSpan<V>{}).store(to + i);
    } else if (count < V::width) {
        PartialSpan<V>{count}.store(to, value(0, PartialSpan<V>{count}));
    } else {
        const V first = value(0, WholeSpan<V>{}), last = value(count - V::width, WholeSpan<V>{});
        for (Index i = V::width - lane_of<V>(to); i < count - V::width; i += V::width)
            value(i, WholeSpan<V>{}).store(to + i);
        first.store(to);
        last.store(to + count - V::width);
    }
}

} // namespace nabla::detail::NABLA_ISA
