// Attention for the lone queries of a decoder, in F32. Its time goes into reading the keys and values, so each is read
// once for all the query heads that share it, and widened in a register if it has 16 bits. The keys are cut into runs,
// which get a softmax each and are joined at the end (Dao et al., "Flash-Decoding for long-context inference", 2023).
#pragma once

#include "../gemm/block.hpp"
#include "attention_scores.hpp"

namespace nabla::detail::NABLA_ISA {

/// Some keys with their values, and the queries that share them. All rows are contiguous, and whole vectors long.
struct KeyRun {
    static constexpr Index most_queries = 16;

    MatrixView<const float> q;
    MatrixView<const Untyped> k, v;
    MatrixView<const Untyped> next_k; ///< of the run that the thread is likely to take next
    MatrixView<float> scores;         ///< a row for each query, with room up to a whole cache line

    /// How many keys a run has: few enough to make several tasks, and for an accurate sum.
    static Index length_for(Index keys, Index groups) {
        const Index runs = std::max(divide_up(keys, 512), std::min(divide_up(12, groups), divide_up(keys, 96)));
        return divide_up(keys, runs);
    }
};

/// What each run of keys has found for each query.
struct RunSums {
    float* data;
    Index queries, runs, width;

    /// Of the values, weighted by the powers of their scores under the largest.
    float* sums(Index query, Index run) const { return data + (query * runs + run) * width; }
    /// That largest score, and the total of the powers.
    float* normalizer(Index query, Index run) const { return sums(queries, 0) + (query * runs + run) * 2; }
};

/// Calls `function` with `matrix` as the type that it holds, which is F32 or narrower.
template <class Function>
NABLA_INLINE void with_stored_type(const MatrixView<const Untyped>& matrix, const Function& function) {
    if (!matrix.data.is_narrow()) function(typed<const float>(matrix));
    else if (matrix.data.dtype() == DType::F16) function(typed<const Half>(matrix));
    else function(typed<const BFloat16>(matrix));
}

/// Brings a matrix into the cache bit by bit, during the loop before the one that reads it. Memory serves several
/// streams faster than one, so it starts in four places. Rows with gaps between them are left to the hardware.
class Fetcher {
public:
    NABLA_INLINE Fetcher(const MatrixView<const Untyped>& matrix, Index steps)
        : first_(matrix.data.as<char>()),
          part_(matrix.row_stride == matrix.columns
                    ? matrix.rows * matrix.columns * matrix.data.element_size() / streams
                    : 0),
          step_(divide_up(part_, steps)) {}

    NABLA_INLINE void step() {
        NABLA_UNROLL
        for (int i = 0; i < streams; ++i) prefetch_far(first_, done_ + i * part_);
        done_ = opaque(done_ + step_);
    }

private:
    static constexpr int streams = 4;

    const char* first_;
    Index part_, step_, done_ = 0;
};

struct ScoreKeysKernel {
    template <class V>
    NABLA_INLINE static void run(const KeyRun* keys, float scale) {
        const KeyRun local = *keys;
        with_stored_type(local.k, [&](const auto& k) NABLA_INLINE_LAMBDA {
            if (local.q.rows == 1) score<V, 1, 8>(local, k, scale);
            else score<V, 4, V::registers / 8>(local, k, scale);
        });
    }

private:
    /// `Queries` against `Keys` at a time. The last of each stands in for those that are missing.
    template <class V, int Queries, int Keys, class Stored>
    NABLA_INLINE static void score(const KeyRun& run, const MatrixView<const Stored>& k, float scale) {
        constexpr int count = Queries * Keys, padded = std::max(count, V::width);
        Fetcher values(run.v, divide_up(k.rows, Keys) * divide_up(run.q.rows, Queries) * (k.columns / V::width));
        for (Index key = 0; key < k.rows; key += Keys) {
            const Stored* key_rows[to_size(Keys)];
            NABLA_UNROLL
            for (int j = 0; j < Keys; ++j) key_rows[j] = opaque(&k(std::min(key + j, k.rows - 1), 0));
            for (Index query = 0; query < run.q.rows; query += Queries) {
                const float* query_rows[to_size(Queries)];
                NABLA_UNROLL
                for (int i = 0; i < Queries; ++i)
                    query_rows[i] = opaque(&run.q(std::min(query + i, run.q.rows - 1), 0));
                V sums[to_size(padded)];
                NABLA_UNROLL
                for (int i = 0; i < padded; ++i) sums[i] = V(0);
                for (Index at = 0; at < k.columns; at += V::width) {
                    values.step();
                    V asking[to_size(Queries)];
                    NABLA_UNROLL
                    for (int i = 0; i < Queries; ++i) asking[i] = in_register(V::load(query_rows[i] + at));
                    NABLA_UNROLL
                    for (int j = 0; j < Keys; ++j) {
                        const V terms = in_register(V::load(key_rows[j] + at));
                        NABLA_UNROLL
                        for (int i = 0; i < Queries; ++i)
                            sums[i * Keys + j] = V::fma(terms, asking[i], sums[i * Keys + j]);
                    }
                }
                float totals[to_size(padded)];
                NABLA_UNROLL
                for (int i = 0; i < count; i += V::width) (V::sums(sums + i) * scale).store(totals + i);
                NABLA_UNROLL
                for (int i = 0; i < Queries; ++i)
                    if (query + i < run.q.rows)
                        std::memcpy(&run.scores(query + i, key), totals + i * Keys, Keys * sizeof(float));
            }
        }
    }
};

/// Turns the scores of a run into powers, and sums its values with those as weights.
struct WeighValuesKernel {
    template <class V>
    NABLA_INLINE static void run(const KeyRun* keys, const RunSums* to, Index first_query, Index number) {
        const MatrixView<float> scores = keys->scores;
        for (Index query = 0; query < scores.rows; ++query)
            to_powers<V>(&scores(query, 0), scores.columns, to->normalizer(first_query + query, number));
        const MatrixView<float> sums{to->sums(first_query, number), scores.rows, to->width, to->runs * to->width, 1};
        with_stored_type(keys->v, [&](const auto& v) NABLA_INLINE_LAMBDA {
            if (scores.rows == 1) weigh<V, 1, 4>(scores, v, sums, keys->next_k);
            else weigh<V, 4, V::registers / 8>(scores, v, sums, keys->next_k);
        });
    }

private:
    template <class V>
    NABLA_INLINE static void to_powers(float* scores, Index count, float* normalizer) {
        const Index last = (count - 1) / V::width * V::width;
        V::select(V::first(count - last), V::load(scores + last, count - last), -vec::positive_infinity<V>())
            .store(scores + last);
        // A finite start, so that scores of -inf give powers of 0. NaN is passed over here, and shows in the total.
        V largest = std::numeric_limits<float>::lowest(), total = 0;
        for (Index i = 0; i < count; i += V::width) largest = largest.at_least(V::load(scores + i));
        largest = normalizer[0] = largest.largest();
        for (Index i = 0; i < count; i += V::width) {
            const V power = attention_power(V::load(scores + i) - largest);
            power.store(scores + i);
            total = total + power;
        }
        normalizer[1] = total.sum();
    }

    /// `Vectors` of the sums of `Queries` at a time. The last of each stands in for those that are missing.
    template <class V, int Queries, int Vectors, class Stored>
    NABLA_INLINE static void weigh(const MatrixView<float>& weights, const MatrixView<const Stored>& v,
                                   const MatrixView<float>& to, const MatrixView<const Untyped>& next) {
        Fetcher keys(next, divide_up(to.rows, Queries) * divide_up(to.columns, Vectors * V::width) * v.rows);
        for (Index query = 0; query < to.rows; query += Queries)
            for (Index first = 0; first < to.columns; first += Vectors * V::width) {
                const float* weight_rows[to_size(Queries)];
                Index columns[to_size(Vectors)];
                V sums[to_size(Queries * Vectors)];
                NABLA_UNROLL
                for (int i = 0; i < Queries; ++i)
                    weight_rows[i] = opaque(&weights(std::min(query + i, to.rows - 1), 0));
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j)
                    columns[j] = opaque(std::min(first + j * V::width, to.columns - V::width));
                NABLA_UNROLL
                for (int i = 0; i < Queries * Vectors; ++i) sums[i] = V(0);
                for (Index key = 0; key < v.rows; ++key) {
                    const Stored* const row = opaque(&v(key, 0));
                    V values[to_size(Vectors)];
                    NABLA_UNROLL
                    for (int j = 0; j < Vectors; ++j) values[j] = in_register(V::load(row + columns[j]));
                    keys.step();
                    NABLA_UNROLL
                    for (int i = 0; i < Queries; ++i) {
                        const V weight = weight_rows[i][key];
                        NABLA_UNROLL
                        for (int j = 0; j < Vectors; ++j)
                            sums[i * Vectors + j] = V::fma(weight, values[j], sums[i * Vectors + j]);
                    }
                }
                NABLA_UNROLL
                for (int i = 0; i < Queries * Vectors; ++i)
                    if (query + i / Vectors < to.rows)
                        sums[i].store(&to(query + i / Vectors, 0) + columns[i % Vectors]);
            }
    }
};

/// Gives each run its share of a query's softmax. A query that saw nothing gives zeros.
struct JoinRunsKernel {
    template <class V>
    NABLA_INLINE static void run(const RunSums* from, Index begin, Index end, float* outputs) {
        for (Index query = begin; query < end; ++query) {
            float* const normalizers = from->normalizer(query, 0);
            float largest = normalizers[0];
            for (Index run = 1; run < from->runs; ++run) largest = std::max(largest, normalizers[2 * run]);
            double total = 0;
            for (Index run = 0; run < from->runs; ++run) {
                const float decay = attention_power(V(normalizers[2 * run] - largest)).first_lane();
                normalizers[2 * run] = decay;
                total += static_cast<double>(decay * normalizers[2 * run + 1]);
            }
            for (Index i = 0; i < from->width; i += V::width) {
                V sum = 0;
                for (Index run = 0; run < from->runs && total != 0; ++run)
                    sum = V::fma(V::load(from->sums(query, run) + i), normalizers[2 * run], sum);
                (sum / (total == 0 ? 1 : total)).store(outputs + query * from->width + i);
            }
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
