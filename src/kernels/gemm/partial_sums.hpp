// A long sum of matrices, cut into parts. Parts can run on different threads, and adding them pairwise keeps the
// error logarithmic in the length (Higham, "The Accuracy of Floating Point Summation", 1993).
#pragma once

#include "../../core/callback.hpp"
#include "../simd/dispatch.hpp"
#include "matrix_view.hpp"

namespace nabla::detail::NABLA_ISA {

/// `simd_call` for F32 or F64, whichever has elements of this size.
template <class Kernel, class... Arguments>
NABLA_NOINLINE void simd_call_for_size(Index element_size, Arguments... arguments) {
    if (element_size == sizeof(float)) simd_call<Kernel, float>(arguments...);
    else simd_call<Kernel, double>(arguments...);
}

/// The terms from `begin` to `end`, in parts of `length`, each with a matrix of its own to sum into.
struct PartialSums {
    Index begin, end, length, count;
    MatrixView<Untyped> total;
    UntypedPointer others;

    Index first_term(Index part) const { return begin + part * length; }
    Index terms(Index part) const { return std::min(length, end - first_term(part)); }

    NABLA_NOINLINE MatrixView<Untyped> sum(Index part) const {
        if (part == 0) return total;
        return {others + (part - 1) * total.rows * total.columns, total.rows, total.columns, total.columns, 1};
    }
};

struct AddPartialSums {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const PartialSums* parts) {
        const MatrixView<T> total = typed<T>(parts->total);
        const Index others = parts->count - 1, size = total.rows * total.columns;
        for (Index row = 0; row < total.rows; ++row) {
            T* const to = &total(row, 0);
            const T* const from = parts->others.as<T>() + row * total.columns;
            for_vectors<V>(total.columns, [&](Index column, auto span) NABLA_INLINE_LAMBDA {
                V sum = span.load(to + column);
                for (Index part = 0; part < others; ++part) sum = sum + span.load(from + part * size + column);
                span.store(to + column, sum);
            });
        }
    }
};

/// Fills in the matrices of the parts.
using ComputeParts = Callback<const PartialSums&>;

/// Sums the terms from `begin` to `end`, at least one, into `total`, whose rows are contiguous. Each call of `compute`
/// gets at most `most_parts` parts of `length` terms.
NABLA_LAZY NABLA_COLD void sum_in_parts(Index begin, Index end, Index length, Index most_parts,
                                        const MatrixView<Untyped>& total, const ComputeParts& compute) {
    Index count = divide_up(end - begin, length);
    const bool halve = count > most_parts;
    if (halve) count = 2;
    const UntypedWorkspace others((count - 1) * total.rows * total.columns, total.data.element_size());
    const PartialSums parts{begin, end, length, count, total, others.data()};
    if (halve) {
        const Index middle = begin + round_up((end - begin) / 2, length);
        sum_in_parts(begin, middle, length, most_parts, total, compute);
        sum_in_parts(middle, end, length, most_parts, parts.sum(1), compute);
    } else {
        compute(parts);
    }
    if (count > 1) simd_call_for_size<AddPartialSums>(total.data.element_size(), &parts);
}

} // namespace nabla::detail::NABLA_ISA
