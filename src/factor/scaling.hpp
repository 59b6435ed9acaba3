// What eigh and svd do to a matrix before and after the real work: look at its magnitudes, scale it, sort the results.
#pragma once

#include "columns.hpp"
#include "jacobi.hpp"
#include "outcome.hpp"

namespace nabla::detail::NABLA_ISA {

/// The largest of some magnitudes, and the smallest that is not zero.
template <class T>
struct NABLA_TAG Spread {
    T largest = 0;
    T smallest = std::numeric_limits<T>::max();

    /// Unless the magnitudes are graded, an error that is small beside the largest is nearly as small beside the rest.
    bool is_graded() const { return smallest < largest / 64; }

    /// Whether F32 lacks the range for the squares of both.
    bool needs_double() const { return smallest < largest * static_cast<T>(0x1p-50); }

    /// The same, for the rows and the columns of one matrix, whose gradings can multiply.
    bool needs_double(const Spread& other) const {
        return needs_double() || other.needs_double() ||
               static_cast<double>(smallest) * other.smallest < 0x1p-80 * largest * other.largest;
    }
};

template <class T>
NABLA_NOINLINE Spread<T> spread_of(const T* values, Index count, Index stride = 1) {
    Spread<T> spread;
    for (Index i = 0; i < count; ++i) {
        const T magnitude = std::abs(values[i * stride]);
        spread.largest = std::max(spread.largest, magnitude);
        if (magnitude > 0) spread.smallest = std::min(spread.smallest, magnitude);
    }
    return spread;
}

template <class T>
Spread<T> spread_of_diagonal(const Columns<T>& a) {
    return spread_of(a.data, a.columns, a.stride + 1);
}

struct LargestEntries {
    template <class V, class T>
    NABLA_INLINE static bool run(const Columns<T>* matrix, T* of_rows, T* of_columns) {
        const Columns<T> a = *matrix;
        auto is_finite = V::first(V::width);
        for (Index j = 0; j < a.columns; ++j) {
            V largest = 0;
            for (Index i = 0; i < a.rows; i += V::width) {
                const V x = V::load(&a(i, j)).abs();
                larger(V::load(of_rows + i), x).store(of_rows + i);
                largest = larger(largest, x);
                is_finite = is_finite && x.is_finite();
            }
            of_columns[j] = largest.largest();
        }
        return V::all(is_finite);
    }
};

/// The largest magnitude in each row and in each column of a matrix that is not wide.
template <class T>
struct Magnitudes {
    OwnedColumns<T> largest; ///< those of the rows in the first column, and those of the columns in the second
    bool is_finite;          ///< whether every entry is
    Spread<T> columns;

    NABLA_NOINLINE explicit Magnitudes(const Columns<T>& a)
        : largest(a.rows, 2), is_finite(simd_call<LargestEntries, T>(&a, largest.column(0), largest.column(1))),
          columns(spread_of(largest.column(1), a.columns)) {}

    const T* of_rows() const { return largest.column(0); }
};

/// Multiplies `a` by the power of two that brings its norms just under the top of their range. That changes no digit,
/// and leaves the most room for its small entries. Returns the exponent that undoes it.
template <class T>
NABLA_NOINLINE int scale_to_top(const Columns<T>& a, T largest) {
    const int exponent = JacobiRange<T>::top_exponent - 2 - std::ilogb(static_cast<T>(a.rows)) - std::ilogb(largest);
    // The power itself may be out of range, and then takes two steps.
    for (int left = exponent, step = 0; left != 0; left -= step) {
        step = std::min(left, std::numeric_limits<T>::max_exponent - 1);
        scale_vector(a.data, std::ldexp(T{1}, step), a.data, 0, a.stride * a.columns);
    }
    return -exponent;
}

/// The positions of `keys` from the largest down, or with a `sign` of -1 from the smallest up. Ties keep their order.
/// This is Shell's sort ("A high-speed sorting procedure", 1959), which takes a fraction of the code of std::sort.
template <class T>
NABLA_NOINLINE Workspace<Index> order_by(const T* keys, Index count, T sign = 1) {
    Workspace<Index> order(count);
    for (Index i = 0; i < count; ++i) order[i] = i;
    const auto precedes = [&](Index a, Index b) {
        return keys[a] == keys[b] ? a < b : sign * keys[a] > sign * keys[b];
    };
    Index gap = 1;
    while (gap < count / 9) gap = 3 * gap + 1;
    for (; gap > 0; gap /= 3)
        for (Index i = gap; i < count; ++i)
            for (Index j = i; j >= gap && precedes(order[j], order[j - gap]); j -= gap)
                std::swap(order[j], order[j - gap]);
    return order;
}

} // namespace nabla::detail::NABLA_ISA
