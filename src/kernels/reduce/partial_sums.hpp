// A long sum of matrices, cut into parts. Parts can run on different threads, and adding them pairwise keeps the
// error logarithmic in the length (Higham, "The Accuracy of Floating Point Summation", 1993).
#pragma once

#include "../../core/memory.hpp"
#include "../gemm/matrix_view.hpp"
#include "../simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// The terms from `begin` to `end`, in parts of `length`, each with a matrix of its own to sum into.
template <class T>
struct PartialSums {
    Index begin, end, length, count;
    MatrixView<T> total;
    T* others;

    Index first_term(Index part) const { return begin + part * length; }
    Index terms(Index part) const { return std::min(length, end - first_term(part)); }

    MatrixView<T> sum(Index part) const {
        if (part == 0) return total;
        return {others + (part - 1) * total.rows * total.columns, total.rows, total.columns, total.columns, 1};
    }
};

struct AddPartialSums {
    template <class V, class T>
    NABLA_INLINE static void run(const PartialSums<T>* parts) {
        const MatrixView<T> total = parts->total;
        const Index others = parts->count - 1, size = total.rows * total.columns;
        for (Index row = 0; row < total.rows; ++row) {
            T* const to = &total(row, 0);
            const T* const from = parts->others + row * total.columns;
            for_vectors<V>(total.columns, [&](Index column, auto span) NABLA_INLINE_LAMBDA {
                V sum = span.load(to + column);
                for (Index part = 0; part < others; ++part) sum = sum + span.load(from + part * size + column);
                span.store(to + column, sum);
            });
        }
    }
};

/// Sums the terms from `begin` to `end`, at least one, into `total`, whose rows are contiguous. `compute(parts)` fills
/// in a PartialSums of at most `most_parts` parts of `length` terms.
template <class T, class Compute>
void sum_in_parts(Index begin, Index end, Index length, Index most_parts, const MatrixView<T>& total,
                  const Compute& compute) {
    Index count = divide_up(end - begin, length);
    const bool halve = count > most_parts;
    if (halve) count = 2;
    const Workspace<T> others((count - 1) * total.rows * total.columns);
    const PartialSums<T> parts{begin, end, length, count, total, others.data()};
    if (halve) {
        const Index middle = begin + round_up((end - begin) / 2, length);
        sum_in_parts(begin, middle, length, most_parts, parts.sum(0), compute);
        sum_in_parts(middle, end, length, most_parts, parts.sum(1), compute);
    } else {
        compute(parts);
    }
    if (count > 1) simd_call<AddPartialSums, T>(&parts);
}

} // namespace nabla::detail::NABLA_ISA
