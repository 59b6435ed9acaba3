// Masks on the scores of attention.
#pragma once

#include "../gemm/matrix_view.hpp"
#include "../simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// Adds a float mask to the scores, or sets those where a Bool mask is false to minus infinity, whatever they were.
struct MaskScoresKernel {
    /// The two have one shape, and the scores have contiguous rows. If there are several, they are padded to whole
    /// vectors.
    template <class V, class T, class Entry>
    NABLA_INLINE static void run(MatrixView<T> scores, MatrixView<const Entry> mask) {
        const V hidden = -positive_infinity<T>();
        if (mask.column_stride == 0) return by_rows(scores, mask, hidden);
        if constexpr (V::width > 1) {
            if (mask.column_stride == 1) return by_vectors(scores, mask, hidden);
            if (mask.row_stride == 1 && mask.rows >= V::width) return by_squares(scores, mask, hidden);
        }
        for (Index i = 0; i < scores.rows; ++i) {
            for (Index j = 0; j < scores.columns; ++j) {
                if constexpr (is_bool<Entry>) {
                    // A branch would be mispredicted under an irregular mask.
                    const T choices[] = {hidden.first_lane(), scores(i, j)};
                    scores(i, j) = choices[Lane<T>::load_mask(&mask(i, j))];
                } else {
                    scores(i, j) += mask(i, j);
                }
            }
        }
    }

private:
    template <class Entry>
    static constexpr bool is_bool = std::is_same_v<Entry, bool>;

    /// One entry serves a whole row, as when the same keys are padding for all queries.
    template <class V, class T, class Entry>
    NABLA_INLINE static void by_rows(const MatrixView<T>& scores, const MatrixView<const Entry>& mask,
                                     const V& hidden) {
        for (Index i = 0; i < scores.rows; ++i) {
            T* const row = &scores(i, 0);
            if constexpr (is_bool<Entry>) {
                if (Lane<T>::load_mask(&mask(i, 0))) continue;
                for_vectors<V>(scores.columns,
                               [&](Index j, auto span) NABLA_INLINE_LAMBDA { span.store(row + j, hidden); });
            } else {
                const V bias = mask(i, 0);
                for_vectors<V>(scores.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                    span.store(row + j, span.load(row + j) + bias);
                });
            }
        }
    }

    /// The mask has contiguous rows too.
    template <class V, class T, class Entry>
    NABLA_INLINE static void by_vectors(const MatrixView<T>& scores, const MatrixView<const Entry>& mask,
                                        const V& hidden) {
        for (Index i = 0; i < scores.rows; ++i) {
            T* const row = &scores(i, 0);
            const Entry* const entries = &mask(i, 0);
            for_vectors<V>(scores.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
                if constexpr (is_bool<Entry>)
                    span.store(row + j, V::select(span.load(entries + j), span.load(row + j), hidden));
                else span.store(row + j, span.load(row + j) + span.load(entries + j));
            });
        }
    }

    /// The mask has contiguous columns, so squares of it are transposed in registers. There a Bool becomes a number
    /// that is 0 where it is true, so that 0 leaves a score alone in both kinds of mask.
    template <class V, class T, class Entry>
    NABLA_INLINE static void by_squares(const MatrixView<T>& scores, const MatrixView<const Entry>& mask,
                                        const V& hidden) {
        for (Index j = 0; j < scores.columns; j += V::width) {
            const Index columns = scores.columns - j;
            for (Index done = 0; done < scores.rows; done += V::width) {
                const Index first = std::min(done, scores.rows - V::width); // the last square overlaps the one before
                V square[to_size(V::width)];
                const Entry* const entries = &mask(first, j);
                NABLA_UNROLL
                for (int k = 0; k < V::width; ++k) {
                    if (k >= columns) square[k] = 0;
                    else if constexpr (is_bool<Entry>)
                        square[k] = V::select(V::load_mask(entries + k * mask.column_stride), 0, 1);
                    else square[k] = V::load(entries + k * mask.column_stride);
                }
                V::transpose(square);
                T* const corner = &scores(first, j);
                NABLA_UNROLL
                for (int k = 0; k < V::width; ++k) {
                    if (k < done - first) continue;
                    T* const at = corner + k * scores.row_stride;
                    if constexpr (is_bool<Entry>) V::select(square[k] == 0, V::load(at), hidden).store(at);
                    else (V::load(at) + square[k]).store(at);
                }
            }
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
