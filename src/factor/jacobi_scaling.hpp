// What eigh and svd do to a matrix before and after the real work: look at its magnitudes, scale it, sort the results.
#pragma once

#include "../kernels/gemm/gemm.hpp"
#include "copies.hpp"
#include "jacobi.hpp"
#include "outcome.hpp"

namespace nabla::detail::NABLA_ISA {

/// A matrix of zeros with contiguous columns, each padded to whole cache lines, so that vector loops need no tails.
template <class T>
class Columns : public MatrixView<T> {
public:
    NABLA_NOINLINE Columns(Index height, Index width)
        : MatrixView<T>{nullptr, height, width, 1,
                        height <= 128 ? round_up(height, cache_line<T>) : padded_stride<T>(height)},
          memory_(this->column_stride * width) {
        this->data = memory_.data();
        std::fill_n(this->data, this->column_stride * width, T{0});
    }

    T* column(Index number) const { return this->data + number * this->column_stride; }

private:
    Workspace<T> memory_;
};

/// `copy_matrix`, also between F32 and F64.
template <class From, class To>
NABLA_NOINLINE void convert_matrix(const MatrixView<const From>& from, const MatrixView<To>& to) {
    if constexpr (std::is_same_v<From, To>) {
        copy_matrix(from, to);
    } else {
        for (Index i = 0; i < to.rows; ++i)
            for (Index j = 0; j < to.columns; ++j) to(i, j) = static_cast<To>(from(i, j));
    }
}

/// The largest of some magnitudes, and the smallest that is not zero.
template <class T>
struct NABLA_TAG Spread {
    T largest = 0;
    T smallest = std::numeric_limits<T>::max();

    void add(T magnitude) {
        largest = std::max(largest, magnitude);
        if (magnitude > 0) smallest = std::min(smallest, magnitude);
    }

    /// Below this, errors that are small beside the largest are nearly as small beside the rest.
    bool is_graded() const { return smallest < largest / 64; }

    /// Whether F32 lacks the range for the squares of both.
    bool needs_double() const { return sizeof(T) == 4 && smallest < largest * static_cast<T>(0x1p-50); }

    /// The same, for the rows and the columns of one matrix, whose gradings can multiply.
    bool needs_double(const Spread& other) const {
        return needs_double() || other.needs_double() ||
               static_cast<double>(smallest) * other.smallest < 0x1p-80 * largest * other.largest;
    }
};

/// The largest magnitude in each row and in each column. False if an entry is not finite.
struct LargestEntries {
    template <class V, class T>
    NABLA_INLINE static bool run(MatrixView<T> a, T* of_rows, T* of_columns) {
        V poison = 0;
        for (Index j = 0; j < a.columns; ++j) {
            V largest = 0;
            for (Index i = 0; i < a.rows; i += V::width) {
                const V x = V::load(&a(i, j)).abs();
                const V of_row = V::load(of_rows + i);
                larger(of_row, x).store(of_rows + i);
                largest = larger(largest, x);
                poison = V::select(x.is_finite(), poison, 1);
            }
            of_columns[j] = largest.largest();
        }
        return !V::any(poison != 0);
    }
};

template <class T>
struct Magnitudes {
    Columns<T> of_rows;
    Workspace<T> of_columns;
    bool finite;

    explicit Magnitudes(const Columns<T>& a)
        : of_rows(a.rows, 1), of_columns(a.columns),
          finite(simd_call<LargestEntries, T>(MatrixView<T>(a), of_rows.data, of_columns.data())) {}
};

template <class T>
Spread<T> spread_of(const T* magnitudes, Index count, Index stride = 1) {
    Spread<T> spread;
    for (Index i = 0; i < count; ++i) spread.add(std::abs(magnitudes[i * stride]));
    return spread;
}

/// to = from * first * second
struct ScaleElements {
    template <class V, class T>
    NABLA_INLINE static void run(T* to, const T* from, Index count, T first, T second) {
        for_vectors<V>(count, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            span.store(to + i, (span.load(from + i) * first).fenced() * second);
        });
    }
};

template <class T>
void scale_elements(T* to, const T* from, Index count, T first, T second = 1) {
    simd_call<ScaleElements, T>(to, from, count, first, second);
}

/// Brings the norms of `a` just under the top of their range, which leaves the most room for its small entries.
/// Returns the exponent that undoes it.
template <class T>
int scale_to_top(const Columns<T>& a, T largest) {
    if (largest == 0) return 0;
    const int size_exponent = std::ilogb(static_cast<T>(std::max(a.rows, a.columns)));
    const int exponent = JacobiRange<T>::top_exponent - 2 - size_exponent - std::ilogb(largest);
    const int reachable = std::min(exponent, 2 * (std::numeric_limits<T>::max_exponent - 1));
    // A power of two changes no digit. It comes in two factors, since alone it may be out of range.
    scale_elements(a.data, a.data, a.column_stride * a.columns, std::ldexp(T{1}, reachable / 2),
                   std::ldexp(T{1}, reachable - reachable / 2));
    return -reachable;
}

/// The positions of `keys` from the largest down, or with a `sign` of -1 from the smallest up. Ties keep their order.
template <class T>
NABLA_NOINLINE Workspace<Index> order_by(const T* keys, Index count, T sign = 1) {
    Workspace<Index> order(count);
    for (Index i = 0; i < count; ++i) order[i] = i;
    std::sort(order.data(), order.data() + count,
              [=](Index a, Index b) { return keys[a] == keys[b] ? a < b : sign * keys[a] > sign * keys[b]; });
    return order;
}

} // namespace nabla::detail::NABLA_ISA
