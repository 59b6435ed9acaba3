// Scaled dot-product attention (Vaswani et al., "Attention is all you need", 2017).
#pragma once

#include "../kernels/nn/attention.hpp"
#include "../ops/comparisons.hpp"
#include "../ops/matmul.hpp"
#include "../ops/pieces.hpp"
#include "../ops/softmax.hpp"

namespace nabla {
namespace detail {

struct AttentionSettings {
    Attribute<bool> causal;
    Attribute<double> scale; ///< of the products of queries and keys
};

/// The inputs of attention. The mask may be undefined.
struct AttentionInputs {
    const Tensor &q, &k, &v, &mask;

    /// Calls `function(kernel, T{})`. Inputs of the right dtype, and 16-bit floats for F32, are read in place, whatever
    /// their strides.
    template <class Function>
    void with_kernel(AttentionSettings a, const Tensor& output, const Tensor& normalizers,
                     const Function& function) const {
        const DType dtype = body(output).dtype;
        const Shape batch = batch_shape(shape_of(output));
        const auto readable = [&](const Tensor& x) { return is_read_as(x, dtype) ? x : cast(x, dtype); };
        const Tensor inputs[] = {readable(q), readable(k), readable(v)};
        Tensor added, allowed;
        if (mask.defined()) {
            const Shape scores = shape_of(output).with(-1, shape_of(k)[-2]);
            if (is_float(body(mask).dtype)) added = cast(mask, dtype).broadcast_to(scores);
            else allowed = mask.broadcast_to(scores);
        }
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            function(TiledAttention<T>{batch, floats(inputs[0], batch), floats(inputs[1], batch),
                                       floats(inputs[2], batch), matrices<T>(added, batch),
                                       matrices<bool>(allowed, batch), a.causal, static_cast<T>(double{a.scale}),
                                       elements<T>(output), or_null<Pair<T>>(normalizers)},
                     type);
        });
    }

    template <class T>
    NABLA_NOINLINE static StackedMatrices<T> matrices(const Tensor& x, const Shape& batch) {
        return x.defined() ? StackedMatrices<T>{matrix_of<const T>(x), batch_strides(x, batch)} : StackedMatrices<T>();
    }

    NABLA_LAZY NABLA_NOINLINE static StackedMatrices<Untyped> floats(const Tensor& x, const Shape& batch) {
        const MatrixView<const char> m = matrix_of<const char>(x);
        return {{pointer_to(x), m.rows, m.columns, m.row_stride, m.column_stride}, batch_strides(x, batch)};
    }
};

/// Adds a float mask to the scores, or sets those that a Bool mask hides to minus infinity.
template <class X>
X masked_scores(X scores, const X& mask) {
    if (!mask.defined()) return scores;
    if (is_float(body(mask).dtype)) return std::move(scores) + mask.dtype(body(scores).dtype);
    return where(mask, std::move(scores), -positive_infinity<double>());
}

/// The gradients of q, k and v as far as they are wanted, with the batch axes of the output. Its last two inputs are
/// the outputs of Attention.
struct AttentionBackward : Fused<7> {
    static constexpr const char* name = "attention_backward";
    static constexpr int optional_inputs = 1;
    static constexpr int constant_inputs = 2;
    static constexpr int outputs = 3;
    struct Attributes : AttentionSettings {
        Attribute<bool> wants[3];
    };

    NABLA_LAZY static bool has_kernel(Attributes, const Tensor&, const Tensor&, const Tensor&, const Tensor&,
                                      const Tensor&, const Tensor&, const Tensor& saved) {
        return saved.defined();
    }

    NABLA_LAZY static std::array<Spec, 3> infer(Attributes a, const Tensor&, const Tensor& q, const Tensor& k,
                                                const Tensor& v, const Tensor&, const Tensor& output, const Tensor&) {
        const auto like = [&](bool is_wanted, const Tensor& x) {
            if (!is_wanted) return Spec();
            return Spec(shape_of(output).with(-2, shape_of(x)[-2]).with(-1, shape_of(x)[-1]), body(output).dtype);
        };
        return {like(a.wants[0], q), like(a.wants[1], k), like(a.wants[2], v)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& upstream, const Tensor& q, const Tensor& k, const Tensor& v,
                                const Tensor& mask, const Tensor& output, const Tensor& normalizers, const Tensor& of_q,
                                const Tensor& of_k, const Tensor& of_v) {
        const DType dtype = body(output).dtype;
        // If the batch is too small to occupy the threads, the queries of each item are split into parts. Every part
        // adds to a copy of its own of the gradients of k and v, and the copies are summed at the end.
        const Index parts = std::min(divide_up(enough_tasks, batch_shape(shape_of(output)).numel()),
                                     divide_up(shape_of(q)[-2], attention_queries));
        const Tensor* const results[] = {&of_q, &of_k, &of_v};
        Tensor sums[3];
        for (int i = 0; i < 3; ++i) {
            if (!a.wants[i]) continue;
            sums[i] = i > 0 && parts > 1 ? uninitialized({parts, shape_of(*results[i]).numel()}, dtype) : *results[i];
        }
        const Tensor rows = body(upstream).strides[-1] == 1 ? cast(upstream, dtype) : copy_of(upstream, dtype);
        AttentionInputs{q, k, v, mask}.with_kernel(a, output, normalizers, [&](const auto& kernel, auto type) {
            using T = decltype(type);
            kernel.backward(AttentionInputs::matrices<T>(rows, kernel.batch),
                            {or_null<T>(sums[0]), or_null<T>(sums[1]), or_null<T>(sums[2]), parts});
            for (int i = 1; i < 3 && parts > 1; ++i)
                if (a.wants[i] && shape_of(sums[i]).numel() > 0)
                    reduce_axis<SumReducer>(elements<T>(sums[i]), elements<T>(*results[i]),
                                            {1, parts, shape_of(sums[i])[1]});
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& upstream, const Tensor& q, const Tensor& k,
                                          const Tensor& v, const Tensor&, const Tensor& output, const Tensor& weights,
                                          const Tensor& of_q, const Tensor& of_k, const Tensor& of_v);

    NABLA_LAZY static std::array<Var, 3> formula(Attributes a, const Var& upstream, const Var& q, const Var& k,
                                                 const Var& v, const Var& mask, const Var&, const Var&) {
        const std::array<Var, 4> all = all_gradients(a, upstream, q, k, v, mask);
        return {all[0], all[1], all[2]};
    }

    /// The formula, which holds all the scores at once. The fourth gradient is that of the scores, and so of the mask.
    NABLA_LAZY NABLA_NOINLINE static std::array<Var, 4> all_gradients(Attributes a, const Var& upstream, const Var& q,
                                                                      const Var& k, const Var& v, const Var& mask) {
        const double hidden = -positive_infinity<double>(), scale = a.scale;
        const Var queries = q.dtype(body(upstream).dtype);
        Var scores = masked_scores(queries.matmul(k.transpose()) * scale, mask);
        if (a.causal) {
            const Shape pairs(shape_of(q)[-2], shape_of(k)[-2]);
            scores = where(filled(pairs, 1, DType::Bool, device_of(q)).tril(pairs[1] - pairs[0]), scores, hidden);
        }
        const Tensor sees_no_key = value_of(scores).eq(hidden).all(-1, true);
        const Var weights = where(sees_no_key, 0, where(sees_no_key, 0, scores).softmax());

        // What is hidden gets no gradient, however large its value.
        const Var of_weights = where(value_of(weights).eq(0), 0, upstream.matmul(v.transpose()));
        const Var of_scores =
            apply<SoftmaxBackward>({-1, false}, of_weights, weights.broadcast_to(shape_of(of_weights)));
        return {a.wants[0] ? of_scores.matmul(k) * scale : Var(),
                a.wants[1] ? of_scores.transpose().matmul(queries) * scale : Var(),
                a.wants[2] ? weights.transpose().matmul(upstream) : Var(), of_scores};
    }
};
NABLA_PRIMITIVE(AttentionBackward);

/// The second output is for the backward kernel. The CPU works in tiles, and saves two numbers for each query, from
/// which its softmax can be computed again. A device's shaders compute all the weights at once, and save those.
struct Attention : Nonlinear<4, Keep::Both> {
    static constexpr const char* name = "attention";
    static constexpr int optional_inputs = 1;
    static constexpr int outputs = 2;
    static constexpr int constant_outputs = 1;
    using Attributes = AttentionSettings;

    /// Checks the operands' shapes, and gives that of the result without its last axis.
    NABLA_LAZY static Dims rows_of(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
        if (shape_of(q).rank() < 2 || shape_of(k).rank() < 2 || shape_of(v).rank() < 2 ||
            shape_of(q)[-1] != shape_of(k)[-1] || shape_of(k)[-2] != shape_of(v)[-2])
            fail<ShapeError>("q, k and v must be (..., queries, depth), (..., keys, depth) and (..., keys, width)");
        if (shape_of(q)[-1] == 0) fail<ShapeError>("the last axis of q and k is empty");
        Shape batch;
        for (const Tensor* const input : {&q, &k, &v, &mask}) {
            if (!input->defined()) continue;
            Dims extents;
            if (!broadcast_extents(batch, batch_shape(shape_of(*input)), extents))
                fail<ShapeError>("the batch axes, all but the last two, do not broadcast: ", batch, " and ",
                                 input == &mask ? "the mask's " : "", batch_shape(shape_of(*input)));
            batch = extents;
        }
        const Dims rows = batch.inserted(-1, shape_of(q)[-2]);
        if (mask.defined()) check_mask(mask, rows.inserted(-1, shape_of(k)[-2]));
        require_one_device(q, k, v, mask);
        return rows;
    }

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes, const Tensor& q, const Tensor& k, const Tensor& v,
                                                const Tensor& mask) {
        const Dims rows = rows_of(q, k, v, mask);
        const Index queries = shape_of(q)[-2], keys = shape_of(k)[-2];
        const DType dtype = float_type(promote(promote(body(q).dtype, body(k).dtype), body(v).dtype));
        const Shape output = rows.inserted(-1, shape_of(v)[-1]);
        // The CPU uses no tiles for a single query, as in decoding, and so has nothing to save.
        const bool has_weights = saves_weights(k, dtype), has_tiles = queries > 1 || keys == 0;
        const bool saves = output.numel() > 0 && (has_weights || has_tiles);
        return {Spec(output, dtype), saves ? Spec(rows.inserted(-1, has_weights ? keys : 2), dtype) : Spec()};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask,
                                const Tensor& output, const Tensor& normalizers) {
        if (shape_of(output).numel() == 0) return;
        AttentionInputs{q, k, v, mask}.with_kernel(a, output, normalizers, [&](const auto& kernel, auto) {
            normalizers.defined() ? kernel.forward() : kernel.forward_lone_queries();
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& q, const Tensor& k, const Tensor& v,
                                          const Tensor& mask, const Tensor& output, const Tensor& weights);

    NABLA_LAZY static void gradient(Attributes a, Step& step) {
        const AttentionBackward::Attributes backward{a, {step.needs(0), step.needs(1), step.needs(2)}};
        const Var q = step.input(0), k = step.input(1), v = step.input(2), mask = step.input(3);
        // The mask's gradient is as large as the scores, so tiles would save nothing.
        if (step.needs(3)) step.give_each(AttentionBackward::all_gradients(backward, step.upstream, q, k, v, mask));
        else
            step.give_each(apply<AttentionBackward>(backward, step.upstream, q, k, v, mask, step.saved_output(0),
                                                    step.saved_output(1)));
    }

    NABLA_LAZY static bool saves_weights([[maybe_unused]] const Tensor& k, [[maybe_unused]] DType dtype) {
        NABLA_ON_DEVICE((k), gpu::has_row_shader(device_of(k), dtype, shape_of(k)[-2]));
        return false;
    }

private:
    NABLA_LAZY static void check_mask(const Tensor& mask, const Shape& scores) {
        if (body(mask).dtype != DType::Bool && !is_float(body(mask).dtype))
            fail<DTypeError>("the mask must be Bool, or a float to add, not ", body(mask).dtype, "; use mask.ne(0)");
        if (Dims both; !broadcast_extents(shape_of(mask), scores, both) || both != scores)
            fail<ShapeError>("the mask, ", shape_of(mask), ", does not broadcast to the scores, ", scores);
    }
};
NABLA_PRIMITIVE(Attention);

/// The extent of the axis before the last two, or 1.
template <class X>
Index heads_of(const X& x) {
    return x.defined() && shape_of(x).rank() > 2 ? shape_of(x)[-3] : 1;
}

/// Attention in which a run of query heads shares each of the `groups` key heads (Ainslie et al., "GQA: training
/// generalized multi-query transformer models from multi-head checkpoints", 2023). The axis of the heads is split in
/// two, the groups and their members. Keys and values broadcast along the second, so they are never copied.
template <class X>
X grouped_attention(AttentionSettings a, const X& q, const X& k, const X& v, const X& mask, Index groups) {
    // The shapes are checked before they are split, so that an error shows the user's.
    const auto one_head = [&](const X& x) {
        return heads_of(x) == groups ? view(value_of(x), shape_of(x).with(-3, 1), body(x).strides) : value_of(x);
    };
    const Dims rows = Attention::rows_of(value_of(q), one_head(k), one_head(v), value_of(mask));
    const auto split = [&](const X& x) {
        if (!x.defined() || shape_of(x).rank() < 3) return x;
        const Index outer = heads_of(x) == 1 ? 1 : groups;
        return x.reshape(shape_of(x).with(-3, outer).inserted(-3, heads_of(x) / outer));
    };
    return apply<Attention>(a, split(q), split(k), split(v), split(mask))[0].reshape(
        rows.inserted(-1, shape_of(v)[-1]));
}

} // namespace detail

namespace nn {

/// softmax(scale * q kᵀ) v over the last two axes, where the scale is by default 1 / sqrt(depth). The other axes
/// broadcast, and in the last of them, the heads, the keys and values may have a divisor of the queries' extent.
/// A Bool mask is true where a query attends, a float mask is added to the scores, and an undefined one does nothing.
/// With `causal` the last query sees every key, and each one before it a key less. A query that sees no key gives
/// zeros.
template <class Q, class K, class V, class Mask = Tensor>
[[nodiscard]] detail::Joint<Q, K, V, Mask> attention(const Q& q, const K& k, const V& v, const Mask& mask,
                                                     Flag causal = false, const std::optional<double>& scale = {}) {
    using namespace detail;
    const Call call("attention", q, k, v);
    if (scale && !is_finite_number(*scale)) fail<Error>("the scale must be finite");
    const Index depth = shape_of(q).rank() > 0 ? std::max<Index>(shape_of(q)[-1], 1) : 1;
    const AttentionSettings a{causal.value, scale ? *scale : 1 / std::sqrt(static_cast<double>(depth))};
    for (const Index groups : {heads_of(k), heads_of(v)})
        if (groups > 1 && groups < heads_of(q) && heads_of(q) % groups == 0)
            return grouped_attention<Joint<Q, K, V, Mask>>(a, q, k, v, mask, groups);
    return std::move(apply<Attention>(a, q, k, v, mask)[0]);
}

template <class Q, class K, class V>
[[nodiscard]] detail::Joint<Q, K, V> attention(const Q& q, const K& k, const V& v, Flag causal = false,
                                               const std::optional<double>& scale = {}) {
    return attention(q, k, v, Tensor(), causal, scale);
}

} // namespace nn
} // namespace nabla
