// What attention does between its matrix products: the softmax of the scores, and its gradient.
#pragma once

#include "../gemm/matrix_view.hpp"
#include "softmax_gradient.hpp"

namespace nabla::detail::NABLA_ISA {

/// The queries in a tile: a multiple of every vector's width.
inline constexpr Index attention_queries = 32;

/// e^x for x <= 0. What would be nearly subnormal is 0, since processors crawl on such numbers.
template <class V>
NABLA_INLINE V attention_power(const V& x) {
    return V::select(x < (vec::is_single<V> ? -80 : -700), 0, vec::exp_of_negative(x));
}

/// Scores with a row for each key and a column for each query. So every query has a lane to itself, and nothing is
/// reduced across lanes. The rows are padded to whole vectors.
template <class T>
struct ScoreTile {
    MatrixView<T> scores;
    Index reach; ///< query i sees only the first `reach + i` keys

    /// Hides from a vector of queries, from `query` on, what only some of them see. Gives how many keys any of them
    /// sees.
    template <class V>
    NABLA_INLINE Index hide_future(Index query) const {
        const Index end = std::clamp<Index>(reach + query + V::width - 1, 0, scores.rows);
        for (Index key = std::max<Index>(reach + query, 0); key < end; ++key) {
            T* const at = &scores(key, query);
            V::select(V::first(key + 1 - reach - query), -vec::positive_infinity<V>(), V::load(at)).store(at);
        }
        return end;
    }
};

/// What the queries of one block know of the tiles so far.
template <class T>
struct RunningSoftmax {
    T largest[attention_queries];
    double totals[attention_queries]; ///< of the powers under `largest`
    MatrixView<T> sums;               ///< of the values, weighted by those powers
    bool has_sums;
};

/// Turns scores into powers under each query's largest score so far, and rescales what was summed under a smaller one
/// (Milakov and Gimelshein, "Online normalizer calculation for softmax", 2018).
struct OnlineSoftmaxKernel {
    template <class V, class T>
    NABLA_INLINE static void run(ScoreTile<T> tile, RunningSoftmax<T>* running) {
        const Index stride = tile.scores.row_stride;
        for (Index query = 0; query < tile.scores.columns; query += V::width) {
            T* const scores = tile.scores.data + query;
            const Index seen = tile.template hide_future<V>(query);
            const V before = V::load(running->largest + query);
            // NaN is passed over here, and shows in the total. Two chains hide the latency.
            V largest = before, other = before;
            for (Index key = 0; 2 * key < seen; ++key) {
                largest = largest.at_least(V::load(scores + key * stride));
                other = other.at_least(V::load(scores + (seen - 1 - key) * stride));
            }
            largest = largest.at_least(other);
            largest.store(running->largest + query);

            V total = 0;
            for (Index key = 0; key < seen; ++key) {
                const V power = attention_power(V::load(scores + key * stride) - largest);
                power.store(scores + key * stride);
                total = total + power;
            }
            for (Index key = seen; key < tile.scores.rows; ++key) V(0).store(scores + key * stride);

            T totals[to_size(V::width)], decays[to_size(V::width)];
            total.store(totals);
            attention_power(before - largest).store(decays);
            for (Index lane = 0; lane < std::min<Index>(V::width, tile.scores.columns - query); ++lane) {
                double& all = running->totals[query + lane];
                all = all * static_cast<double>(decays[lane]) + static_cast<double>(totals[lane]);
                if (running->has_sums) scale_row<V>(running->sums, query + lane, decays[lane]);
            }
        }
    }

    template <class V, class T>
    NABLA_INLINE static void scale_row(const MatrixView<T>& matrix, Index row, T factor) {
        T* const x = &matrix(row, 0);
        for_vectors<V>(matrix.columns,
                       [&](Index i, auto span) NABLA_INLINE_LAMBDA { span.store(x + i, span.load(x + i) * factor); });
    }
};

/// Divides the sums by the totals, and keeps what the backward pass needs. A query that saw nothing gives zeros.
struct FinishSoftmaxKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const RunningSoftmax<T>* running, Pair<T>* normalizers) {
        const MatrixView<T> sums = running->sums;
        for (Index query = 0; query < sums.rows; ++query) {
            const auto total = static_cast<T>(running->totals[query]);
            normalizers[query] = {running->largest[query], total == 0 ? 0 : 1 / total};
            if (total == 0) std::fill_n(&sums(query, 0), sums.columns, T{0});
            else OnlineSoftmaxKernel::scale_row<V>(sums, query, normalizers[query].second);
        }
    }
};

/// What the backward pass knows of each query of a block before it sees a tile. Zeros pad the arrays.
template <class T>
struct FinishedSoftmax {
    T largest[attention_queries];
    T inverse_totals[attention_queries];
    T expected[attention_queries]; ///< the weighted mean of the gradients of its weights
};

/// A key that takes nearly all of a query's weight gets minus the sum of the other scores' gradients, for the reason
/// that softmax_gradient.hpp gives. That sum is known only after the last tile.
template <class T>
struct LeadingKeys {
    T others[attention_queries];
    bool is_found[attention_queries];
    Index keys[attention_queries];

    /// For the vector of queries from `query` on, takes the leaders out of a tile's gradients and sums what is left.
    template <class V>
    NABLA_INLINE void set_aside(const MatrixView<T>& weights, T* gradients, Index query, Index first_key) {
        V sum = 0, row = 0, leading_row = -1;
        for (Index at = query; at < weights.rows * weights.row_stride; at += weights.row_stride, row = row + 1) {
            const auto leads = V::load(weights.data + at) > leading_probability;
            const V gradient = V::select(leads, 0, V::load(gradients + at));
            gradient.store(gradients + at);
            sum = sum + gradient;
            leading_row = V::select(leads, row, leading_row);
        }
        (V::load(others + query) + sum).store(others + query);
        T rows[to_size(V::width)];
        leading_row.store(rows);
        for (Index lane = 0; lane < V::width; ++lane) {
            if (rows[lane] < 0) continue;
            is_found[query + lane] = true;
            keys[query + lane] = first_key + static_cast<Index>(rows[lane]);
        }
    }
};

struct RecallSoftmaxKernel {
    /// The matrices have contiguous rows.
    template <class V, class T>
    NABLA_INLINE static void run(const Pair<T>* normalizers, MatrixView<const T> outputs, MatrixView<const T> upstream,
                                 FinishedSoftmax<T>* to) {
        for (Index query = 0; query < outputs.rows; ++query) {
            const T *const output = &outputs(query, 0), *const gradient = &upstream(query, 0);
            to->largest[query] = normalizers[query].first;
            to->inverse_totals[query] = normalizers[query].second;
            to->expected[query] =
                static_cast<T>(sum_terms<V>(outputs.columns, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    return span.load(output + i) * span.load(gradient + i);
                }));
        }
    }
};

/// Turns scores into weights, and the weights' gradients, which are laid out alike, into the scores'.
struct ScoreGradientKernel {
    template <class V, class T>
    NABLA_INLINE static void run(ScoreTile<T> tile, T* gradients, const FinishedSoftmax<T>* softmax,
                                 LeadingKeys<T>* leaders, Index first_key) {
        const Index stride = tile.scores.row_stride;
        T* const scores = tile.scores.data;
        for (Index query = 0; query < tile.scores.columns; query += V::width) {
            const V largest = V::load(softmax->largest + query), expected = V::load(softmax->expected + query);
            const V inverse_total = V::load(softmax->inverse_totals + query);
            const Index end = tile.template hide_future<V>(query) * stride;
            for (Index at = query; at < end; at += stride) {
                const V weight = attention_power(V::load(scores + at) - largest) * inverse_total;
                weight.store(scores + at);
                // What is hidden gets no gradient, even if its value is not finite.
                V::select(weight == 0, 0, (V::load(gradients + at) - expected) * weight).store(gradients + at);
            }
            for (Index at = end + query; at < tile.scores.rows * stride; at += stride) {
                V(0).store(scores + at);
                V(0).store(gradients + at);
            }
            // The greatest weight is the inverse total.
            if (V::any(inverse_total > leading_probability))
                leaders->template set_aside<V>(tile.scores, gradients, query, first_key);
        }
    }
};

/// Adds a multiple of a matrix of one row to contiguous elements.
struct AddRowKernel {
    template <class V, class T>
    NABLA_INLINE static void run(T* to, T factor, MatrixView<const T> row) {
        const Index in_vectors = row.column_stride == 1 ? row.columns / V::width * V::width : 0;
        for (Index i = 0; i < in_vectors; i += V::width)
            V::fma(V::load(row.data + i), factor, V::load(to + i)).store(to + i);
        for (Index i = in_vectors; i < row.columns; ++i) to[i] += factor * row(0, i);
    }
};

/// The softmax, in place, of contiguous rows that each hold all the scores of one query. A row of -inf gives zeros.
struct RowWeightsKernel {
    template <class V, class T>
    NABLA_INLINE static void run(MatrixView<T> rows) {
        for (Index row = 0; row < rows.rows; ++row) {
            T* const scores = &rows(row, 0);
            const T found = reduce_run<MaxReducer, V>(scores, rows.columns);
            const V largest = found == -positive_infinity<T>() ? 0 : found;
            const double total = sum_terms<V, true>(rows.columns, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const V power = attention_power(span.load(scores + i) - largest);
                span.store(scores + i, power);
                return power;
            });
            if (total != 0) OnlineSoftmaxKernel::scale_row<V>(rows, row, static_cast<T>(1 / total));
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
