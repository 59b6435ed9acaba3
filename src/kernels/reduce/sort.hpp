// Sorting, selecting and searching. They work on integer keys that order as the elements do, so one sort serves every
// dtype and both directions.
#pragma once

#include "../map/convert.hpp"
#include "reduce.hpp"

namespace nabla::detail {

/// An element on its way through a sort.
struct Keyed {
    std::uint64_t key;
    Index position;
};

/// The places from `first` up to `last` of a sorted row. No work is spent on the order of the others.
struct Places {
    Index first, last;
};

namespace NABLA_ISA {

/// NaN is the greatest, and the two zeros are equal.
template <class T>
NABLA_INLINE std::uint64_t key_of(T value) {
    using Bits = BitsOf<T>;
    constexpr Bits sign = Bits{1} << (8 * sizeof(T) - 1);
    const Bits bits = bit_cast<Bits>(value);
    if constexpr (is_integer<T>) return bits ^ sign;
    const Bits negative = Bits{0} - bits / sign; // a mask, since a branch on the sign could not be predicted
    return is_not_a_number(value) ? ~Bits{0} : sign + ((magnitude_bits(value) ^ negative) - negative);
}

/// The leading bits of a key's distance from the lowest key.
struct Digit {
    std::uint64_t lowest;
    int shift;
    std::size_t of(const Keyed& entry) const { return static_cast<std::size_t>((entry.key - lowest) >> shift); }
};

inline constexpr Index most_buckets = is_compact ? 16 : 1024;

/// Copies entries in the order of their digits, and widens `wanted` to whole buckets. It is not inlined, so that its
/// table takes no stack during a recursion.
NABLA_LAZY NABLA_NOINLINE Places distribute(const Keyed* from, Keyed* to, Index count, Digit digit, Index buckets,
                                            Places wanted) {
    Index next[to_size(most_buckets)];
    std::fill_n(next, buckets, 0);
    for (Index i = 0; i < count; ++i) ++next[digit.of(from[i])];
    for (Index bucket = 0, start = 0; bucket < buckets; ++bucket) start += std::exchange(next[bucket], start);
    for (Index i = 0; i < count; ++i) to[next[digit.of(from[i])]++] = from[i];
    const std::size_t first = digit.of(to[wanted.first]);
    return {first == 0 ? 0 : next[first - 1], next[digit.of(to[wanted.last - 1])]};
}

/// Fills the `wanted` places of `sorted`, which is either `from` or `spare`. This is a stable radix sort, from the most
/// significant digit down (Knuth, "The Art of Computer Programming", 5.2.5). Each level spreads its digit over the keys
/// that are there, so bits that they all share cost nothing.
NABLA_LAZY void radix_sort(Keyed* from, Keyed* spare, Keyed* sorted, Index count, Places wanted) {
    std::uint64_t lowest = from->key, highest = lowest;
    for (Index i = 1; i < count; ++i) {
        lowest = from[i].key < lowest ? from[i].key : lowest;
        highest = from[i].key > highest ? from[i].key : highest;
    }
    if (lowest == highest) {
        if (sorted != from) std::memcpy(sorted, from, to_size(count) * sizeof(Keyed));
        return;
    }
    Digit digit{lowest, 0};
    const auto limit = static_cast<std::uint64_t>(std::min(2 * count, most_buckets));
    for (int step = 32; step > 0; step /= 2)
        if ((highest - lowest) >> (digit.shift + step - 1) >= limit) digit.shift += step;
    const Places whole = distribute(from, spare, count, digit, static_cast<Index>(digit.of({highest, 0})) + 1, wanted);

    constexpr Index few = 16; // a bucket of no more entries is finished by insertion
    for (Index i = whole.first; i < whole.last;) {
        const Keyed entry = spare[i];
        const auto is_alike = [&](Index other) {
            return other < whole.last && digit.of(spare[other]) == digit.of(entry);
        };
        if (is_alike(i + few)) {
            Index size = few;
            while (is_alike(i + size + few)) size += few;
            while (is_alike(i + size)) ++size;
            radix_sort(spare + i, from + i, sorted + i, size,
                       {std::max<Index>(wanted.first - i, 0), std::min(wanted.last - i, size)});
            i += size;
        } else {
            Index place = i++;
            for (; place > whole.first && sorted[place - 1].key > entry.key; --place) sorted[place] = sorted[place - 1];
            sorted[place] = entry;
        }
    }
}

/// Spoils `from`. In a short row, each entry counts those that go before it, which takes no unpredictable branch.
NABLA_LAZY void sort_entries(Keyed* from, Keyed* sorted, Index count, Places wanted) {
    if (count > 24) return radix_sort(from, sorted, sorted, count, wanted);
    for (Index i = 0; i < count; ++i) {
        Index place = 0;
        for (Index other = 0; other < i; ++other) place += from[other].key <= from[i].key;
        for (Index other = i + 1; other < count; ++other) place += from[other].key < from[i].key;
        sorted[place] = from[i];
    }
}

/// The elements of a row that may yet be among the first in sorted order.
struct Shortlist {
    static constexpr Index slack = is_compact ? 0 : 16; ///< room past the capacity, for the rest of a vector

    Keyed* entries;
    Index capacity;
    bool descending;
    Index held = 0;
    Index seen = 0; ///< of the row's elements
};

/// Adds `values` to the candidates until those are full. If there is a `bound`, what sorts after it is left out.
struct CandidateKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* values, Index count, const T* bound, Shortlist* result) {
        Shortlist c = *result;
        const std::uint64_t flip = c.descending ? ~std::uint64_t{0} : 0;
        const std::uint64_t last_key = bound ? key_of(*bound) ^ flip : ~std::uint64_t{0};
        const V limit = bound ? *bound : 0;
        Index i = 0;
        while (i < count && c.held < c.capacity) {
            for (; bound && i + V::width <= count; i += V::width) {
                const V next = V::load(values + i);
                if (!(c.descending ? V::all(next <= limit) : V::all(next >= limit))) break;
            }
            for (const Index end = std::min(count, i + V::width); i < end; ++i) {
                const std::uint64_t key = key_of(values[i]) ^ flip;
                c.entries[c.held] = {key, c.seen + i};
                c.held += key <= last_key;
            }
        }
        result->held = c.held;
        result->seen += i;
    }
};

/// Writes, for each contiguous row, the positions of the elements that a stable sort would put in the `wanted` places.
/// T is the type to compute in. To find the first few of a long row, the candidates are cut down to the best whenever
/// they fill their room, and the last of those bounds all that follow.
template <class T>
void order_rows(const View& x, Index* positions, Index rows, Index length, Places wanted, bool descending) {
    const Index rows_per_task = divide_up(work_per_task / 32, length);
    const Team team(divide_up(rows, rows_per_task), work_per_task);
    const Index capacity = wanted.last < length / 4 ? std::min(length, 3 * wanted.last + 8) : length;
    const Index room = capacity + Shortlist::slack, kept = wanted.last - wanted.first, size = size_of(x.dtype);
    const Workspace<Keyed> scratch(team.size() * 2 * room);
    const TileCopy read = tile_reader(dtype_of<T>(), x.dtype);
    constexpr Index stretch = is_compact ? 16 : 256;

    const auto order_row = [&](char* row, Keyed* entries, Keyed* sorted) {
        T converted[to_size(stretch)], last_of_best = 0;
        const T* bound = nullptr;
        const auto convert_into = [&](T* to, Index position, Index count) {
            read({reinterpret_cast<char*>(to), 0, 1}, {row + position * size, 0, 1}, 1, count);
            return to;
        };
        for (Shortlist c{entries, capacity, descending};;) {
            const bool is_ready = x.dtype == dtype_of<T>();
            const Index count = is_ready ? length - c.seen : std::min(stretch, length - c.seen);
            const T* const values =
                is_ready ? reinterpret_cast<T*>(row) + c.seen : convert_into(converted, c.seen, count);
            simd_call<CandidateKernel, T>(values, count, bound, &c);
            if (c.seen < length && c.held < capacity) continue;
            sort_entries(c.entries, sorted, c.held, {c.seen < length ? 0 : wanted.first, wanted.last});
            if (c.seen == length) return sorted + wanted.first;
            std::swap(c.entries, sorted);
            c.held = wanted.last;
            bound = convert_into(&last_of_best, c.entries[c.held - 1].position, 1);
        }
    };
    team.run([&](Index task, int worker) {
        Keyed* const own = &scratch[worker * 2 * room];
        for (Index row = task * rows_per_task; row < std::min(rows, (task + 1) * rows_per_task); ++row) {
            const Keyed* const best = order_row(x.data + row * length * size, own, own + room);
            for (Index i = 0; i < kept; ++i) positions[row * kept + i] = best[i].position;
        }
    });
}

/// How many of the `sorted` elements are less than `value`, or with `right` not greater. The bisection takes the same
/// steps for any data, so the processor can overlap several.
template <class T>
Index insertion_point(const T* sorted, Index length, T value, bool right) {
    const std::uint64_t key = key_of(value);
    const auto precedes = [&](Index i) -> Index { return right ? key_of(sorted[i]) <= key : key_of(sorted[i]) < key; };
    Index first = 0;
    for (; length > 1; length -= length / 2) first += precedes(first + length / 2 - 1) * (length / 2);
    return length == 0 ? 0 : first + precedes(first);
}

} // namespace NABLA_ISA
} // namespace nabla::detail
