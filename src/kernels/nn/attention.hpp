// Attention, one tile of scores at a time, so that no matrix of queries by keys is ever held (Dao et al.,
// "FlashAttention", 2022). The forward pass keeps two numbers for each query; the backward pass computes the tiles
// again.
#pragma once

#include "../gemm/gemm.hpp"
#include "attention_decoding.hpp"
#include "attention_masks.hpp"
#include "attention_scores.hpp"

namespace nabla::detail::NABLA_ISA {

/// Matrices of one shape, one for each position in a batch. Their data is null if there are none.
template <class T>
struct NABLA_TAG StackedMatrices {
    MatrixView<const T> first{};
    Strides strides;

    MatrixView<const T> at(Index item, const Shape& batch) const {
        MatrixView<const T> matrix = first;
        if (matrix.data) matrix.data += strided_offset(item, batch, strides);
        return matrix;
    }
};

/// Contiguous; null for those that nobody wants. Those of the keys and values come in `parts`
/// copies, to be added up, so that several threads can work on one item.
template <class T>
struct AttentionGradients {
    T* q;
    T* k;
    T* v;
    Index parts;
};

/// A batch of attentions. No extent is zero, but the number of keys may be.
template <class T>
class TiledAttention {
public:
    Shape batch;
    StackedMatrices<Untyped> q, k, v; ///< of T, or with F32 also of 16-bit floats
    StackedMatrices<T> added;
    StackedMatrices<bool> allowed;
    bool causal = false;
    T scale = 1;                    ///< of the products of queries and keys
    T* outputs = nullptr;           ///< contiguous
    Pair<T>* normalizers = nullptr; ///< each query's largest score, and 1 over the sum of the powers under it, or 0

    void forward() const {
        const Index blocks = divide_up(queries(), attention_queries);
        run_tasks(batch.numel() * blocks, 1, false, [&](Index task, const Scratch& scratch) {
            forward_block(block_of(task / blocks, blocks - 1 - task % blocks, scratch), scratch); // the longest first
        });
    }

    /// `upstream` has contiguous rows.
    void backward(const StackedMatrices<T>& upstream, const AttentionGradients<T>& to) const {
        const Index blocks = divide_up(queries(), attention_queries);
        run_tasks(to.parts * batch.numel(), 3 * divide_up(blocks, to.parts), true,
                  [&](Index task, const Scratch& scratch) {
                      const Index item = task % batch.numel();
                      // Cleared by the task that adds to them, so they are in its cache.
                      if (to.k) std::fill_n(to.k + task * keys() * depth(), keys() * depth(), T{0});
                      if (to.v) std::fill_n(to.v + task * keys() * width(), keys() * width(), T{0});
                      for (Index number = task / batch.numel(); number < blocks; number += to.parts) {
                          const QueryBlock block = block_of(item, number, scratch);
                          backward_block(block, upstream.at(item, batch).block(block.first, 0, block.q.rows, width()),
                                         task, to, scratch);
                      }
                  });
    }

    /// A lone query would leave all lanes but one empty, and its scores are few. So this keeps no normalizers, and
    /// is the plain formula where `decode` does not take the inputs. There must be a key.
    void forward_lone_queries() const {
        if constexpr (has_simd<T> && std::is_same_v<T, float>) {
            const Index sharers = key_sharers(), lanes = tiling().width;
            if (uses_vectors<T>() && sharers <= KeyRun::most_queries && depth() % lanes == 0 && width() % lanes == 0 &&
                k.first.column_stride == 1 && v.first.column_stride == 1)
                return decode(sharers);
        }
        const Workspace<T> scores(batch.numel() * keys());
        const MatrixView<T> first = rows_of(scores.data(), 0, 1, keys());
        multiply_batched_as<T>({q.first, k.first.transposed(), untyped(first), scale}, batch, q.strides, k.strides);
        parallel_ranges(batch.numel(), 8 * keys(), [&](Index begin, Index end) {
            for (Index item = begin; item < end; ++item)
                apply_masks(rows_of(scores.data(), item, 1, keys()), false, item, 0, 0);
            simd_call<RowWeightsKernel, T>(rows_of(scores.data(), begin, end - begin, keys()));
        });
        Strides steps;
        for (const Index step : contiguous_strides(batch)) steps.push_back(step * keys());
        multiply_batched_as<T>({untyped(first.as_const()), v.first, untyped(rows_of(outputs, 0, 1, width()))}, batch,
                               steps, v.strides);
    }

private:
    /// Two tiles, and the factors that they are multiplied with, fit the L1 cache.
    static constexpr Index most_tile_keys = 96;

    /// Some queries of one item, and what they ask.
    struct QueryBlock {
        Index item, first;
        MatrixView<const T> q;
        MatrixView<const Untyped> k, v;
    };

    /// The last two are for the backward pass.
    struct Scratch {
        T* factor;    ///< of one product, if its rows are not contiguous
        T *q, *k, *v; ///< the rows of one tile, if they have to be widened
        T* scores;
        T* q_columns;
        T* gradients;
        T* upstream_columns;
    };

    Index queries() const { return q.first.rows; }
    Index keys() const { return k.first.rows; }
    Index depth() const { return q.first.columns; }
    Index width() const { return v.first.columns; }
    static Tiling tiling() { return widest_call<GetTiling, T>(); }

    /// How many keys a query sees.
    Index reach(Index query) const { return causal ? query + 1 + keys() - queries() : keys(); }

    NABLA_NOINLINE QueryBlock block_of(Index item, Index number, const Scratch& scratch) const {
        const Index first = number * attention_queries, rows = std::min(attention_queries, queries() - first);
        return {item, first, read_rows(q.at(item, batch), first, rows, scratch.q), k.at(item, batch),
                v.at(item, batch)};
    }

    /// Some rows as T: where they lie or, if they are narrow, in `buffer`.
    NABLA_NOINLINE static MatrixView<const T> read_rows(const MatrixView<const Untyped>& matrix, Index first,
                                                        Index count, T* buffer) {
        const MatrixView<const Untyped> rows = matrix.block(first, 0, count, matrix.columns);
        if (!rows.data.is_narrow()) return typed<const T>(rows);
        return typed<const T>(product_kernels<T>().pack(rows, round_up(rows.columns, tiling().width), buffer));
    }

    /// The room that `read_rows` needs.
    static Index room_to_read(const StackedMatrices<Untyped>& x, Index rows) {
        return x.first.data.is_narrow() ? rows * round_up(x.first.columns, tiling().width) : 0;
    }

    /// How many items in a row have the same keys and values, as the query heads of a group do.
    Index key_sharers() const { return batch.rank() > 0 && k.strides[-1] == 0 && v.strides[-1] == 0 ? batch[-1] : 1; }

    /// Lone queries, `sharers` at a time. The keys are cut into runs, so that even one head can occupy several threads.
    void decode(Index sharers) const {
        const Index groups = batch.numel() / sharers;
        const Index length = KeyRun::length_for(keys(), groups), runs = divide_up(keys(), length);
        const Index stride = padded_stride<T>(length), room = sharers * (stride + depth());
        // Keys and values come from main memory, so each costs far more than its arithmetic.
        const Team team(groups * runs, 2 * length * (depth() + width()));
        const Workspace<T> memory(team.size() * room + batch.numel() * runs * (width() + 2));
        const RunSums all{memory.data() + team.size() * room, batch.numel(), runs, width()};
        const auto rows_for = [&](const StackedMatrices<Untyped>& x, Index task) {
            const Index first = task % runs * length;
            return x.at(task / runs * sharers, batch)
                .block(first, 0, std::min(length, keys() - first), x.first.columns);
        };
        team.run([&](Index task, int worker) {
            const Index item = task / runs * sharers, key = task % runs * length,
                        count = std::min(length, keys() - key);
            T *const own = memory.data() + worker * room, *const own_q = own + sharers * stride;
            MatrixView<const Untyped> asking = q.at(item, batch);
            asking.rows = sharers;
            asking.row_stride = sharers > 1 ? q.strides[-1] : 0;
            const KeyRun run{typed<const T>(product_kernels<T>().pack(asking, depth(), own_q)),
                             rows_for(k, task),
                             rows_for(v, task),
                             rows_for(k, std::min(task + 1, groups * runs - 1)),
                             {own, sharers, count, stride, 1}};
            widest_lanes_call<ScoreKeysKernel, T>(&run, scale);
            for (Index i = 0; i < sharers && (added.first.data || allowed.first.data); ++i)
                apply_masks(run.scores.block(i, 0, 1, count), false, item + i, 0, key);
            widest_lanes_call<WeighValuesKernel, T>(&run, &all, item, task % runs);
        });
        parallel_ranges(batch.numel(), runs * (width() + 64),
                        [&](Index begin, Index end) { vector_call<JoinRunsKernel, T>(&all, begin, end, outputs); });
    }

    /// Rows of a contiguous matrix.
    template <class Element>
    static MatrixView<Element> rows_of(Element* data, Index first, Index rows, Index columns) {
        return {data + first * columns, rows, columns, columns, 1};
    }

    NABLA_NOINLINE void run_tasks(Index tasks, Index blocks_of_each, bool is_backward,
                                  Callback<Index, const Scratch&> function) const {
        const Index rows = std::min(attention_queries, queries()), tile_keys = std::min(most_tile_keys, keys());
        const Index lanes = round_up(rows, tiling().width), across = std::max(depth(), width());
        const bool packs = q.first.column_stride != 1 || k.first.column_stride != 1 || v.first.column_stride != 1;
        const Index factor = packs ? std::max(rows, tile_keys) * round_up(across, tiling().panel_width()) : 0;
        const Index tile = tile_keys * lanes, half = tile + across * lanes;
        const Index k_at = factor + room_to_read(q, rows), v_at = k_at + room_to_read(k, tile_keys);
        const Index scores_at = v_at + room_to_read(v, tile_keys);
        const Index room = round_up(scores_at + (is_backward ? 2 : 1) * half, cache_line<T>);
        const Index work = blocks_of_each * (product_work(lanes, keys(), depth() + width()) + 4 * lanes * keys() + 256);
        const Index run_length = divide_up(work_per_task, work);
        const Team team(divide_up(tasks, run_length), work * run_length);
        const Workspace<T> memory(team.size() * room);
        team.run([&](Index run, int worker) {
            T *const own = memory.data() + worker * room, *const forward = own + scores_at;
            T* const backward = is_backward ? forward + half : forward;
            for (Index task = run * run_length; task < std::min(tasks, (run + 1) * run_length); ++task)
                function(task, Scratch{own, own + factor, own + k_at, own + v_at, forward, forward + tile, backward,
                                       backward + tile});
        });
    }

    /// A product of tiles. `gemm` would allocate, which a task may not.
    NABLA_NOINLINE static void multiply(BlockProduct<T> product, const Scratch& scratch) {
        const Index panel = tiling().panel_width();
        if (product.b.column_stride == 1) return multiply_tiles(product, panel);
        product.b = pack(product.b, panel, scratch.factor);
        multiply_tiles(product, panel * product.depth());
    }

    /// The transpose of some rows, padded to whole vectors of the products. No kernel has wider ones.
    NABLA_NOINLINE static MatrixView<const T> as_columns(const MatrixView<const T>& rows, T* to) {
        const Index lanes = round_up(rows.rows, tiling().width);
        if (lanes != rows.rows) std::fill_n(to, rows.columns * lanes, T{0});
        pack(rows.transposed(), lanes, to);
        return rows_of<const T>(to, 0, rows.columns, lanes);
    }

    /// `scores` begins at this query and key. It has a row for each query, or in a tile a row for each key.
    NABLA_NOINLINE void apply_masks(const MatrixView<T>& scores, bool is_tile, Index item, Index query,
                                    Index key) const {
        const auto apply = [&](const auto& masks) {
            if (masks.first.data == nullptr) return;
            const auto mask = masks.at(item, batch);
            costly_call<MaskScoresKernel, T>(scores,
                                             is_tile ? mask.transposed().block(key, query, scores.rows, scores.columns)
                                                     : mask.block(query, key, scores.rows, scores.columns));
        };
        apply(added);
        apply(allowed);
    }

    /// Calls `function(tile, first_key, keys)` for the masked scores of a block. Both passes get the same bits.
    NABLA_NOINLINE void for_tiles(const QueryBlock& block, const Scratch& scratch,
                                  Callback<const ScoreTile<T>&, Index, const MatrixView<const T>&> function) const {
        const MatrixView<const T> asking = as_columns(block.q, scratch.q_columns);
        const Index last = reach(block.first + block.q.rows - 1), tile_keys = even_piece(last, most_tile_keys, 6);
        for (Index key = 0; key < last; key += tile_keys) {
            const MatrixView<T> padded = rows_of(scratch.scores, 0, std::min(tile_keys, last - key), asking.columns);
            const MatrixView<const T> tile_k = read_rows(block.k, key, padded.rows, scratch.k);
            multiply({tile_k, asking, padded, scale}, scratch);
            const MatrixView<T> scores = padded.block(0, 0, padded.rows, block.q.rows);
            apply_masks(scores, true, block.item, block.first, key);
            function(ScoreTile<T>{scores, reach(block.first) - key}, key, tile_k);
        }
    }

    void forward_block(const QueryBlock& block, const Scratch& scratch) const {
        const Index at = block.item * queries() + block.first;
        RunningSoftmax<T> running{{}, {}, rows_of(outputs, at, block.q.rows, width()), false};
        // A finite start, so that scores of -inf give powers of 0 and not NaN.
        std::fill_n(running.largest, attention_queries, std::numeric_limits<T>::lowest());
        for_tiles(block, scratch, [&](const ScoreTile<T>& tile, Index key, const MatrixView<const T>&) {
            costly_call<OnlineSoftmaxKernel, T>(tile, &running);
            multiply({tile.scores.as_const().transposed(), read_rows(block.v, key, tile.scores.rows, scratch.v),
                      running.sums, 1, std::exchange(running.has_sums, true)},
                     scratch);
        });
        simd_call<FinishSoftmaxKernel, T>(&std::as_const(running), normalizers + at);
    }

    /// `copy` says which matrix of the keys' and values' gradients to add to.
    void backward_block(const QueryBlock& block, const MatrixView<const T>& upstream, Index copy,
                        const AttentionGradients<T>& to, const Scratch& scratch) const {
        const Index rows = block.q.rows, at = block.item * queries() + block.first;
        if (to.q) std::fill_n(to.q + at * depth(), rows * depth(), T{0});
        FinishedSoftmax<T> softmax{};
        LeadingKeys<T> leaders{};
        simd_call<RecallSoftmaxKernel, T>(static_cast<const Pair<T>*>(normalizers + at),
                                          rows_of<const T>(outputs, at, rows, width()), upstream, &softmax);
        const MatrixView<const T> upstream_columns = as_columns(upstream, scratch.upstream_columns);
        for_tiles(block, scratch, [&](const ScoreTile<T>& tile, Index key, const MatrixView<const T>& tile_k) {
            const Index count = tile.scores.rows, key_at = copy * keys() + key;
            const MatrixView<T> padded = rows_of(scratch.gradients, 0, count, upstream_columns.columns);
            multiply({read_rows(block.v, key, count, scratch.v), upstream_columns, padded}, scratch);
            costly_call<ScoreGradientKernel, T>(tile, padded.data, &std::as_const(softmax), &leaders, key);
            const MatrixView<const T> gradients = padded.block(0, 0, count, rows).as_const();
            if (to.v)
                multiply({tile.scores.as_const(), upstream, rows_of(to.v, key_at, count, width()), 1, true}, scratch);
            if (to.k) multiply({gradients, block.q, rows_of(to.k, key_at, count, depth()), scale, true}, scratch);
            if (to.q)
                multiply({gradients.transposed(), tile_k, rows_of(to.q, at, rows, depth()), scale, true}, scratch);
        });
        for (Index query = 0; query < rows; ++query) {
            if (!leaders.is_found[query]) continue;
            const Index key = leaders.keys[query];
            const T owed = -leaders.others[query] * scale;
            if (to.q)
                simd_call<AddRowKernel, T>(to.q + (at + query) * depth(), owed, read_rows(block.k, key, 1, scratch.k));
            if (to.k)
                simd_call<AddRowKernel, T>(to.k + (copy * keys() + key) * depth(), owed,
                                           block.q.block(query, 0, 1, depth()));
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
