// Scaled dot-product attention (Vaswani et al., "Attention is all you need", 2017).
#pragma once

#include "../kernels/nn/attention.hpp"
#include "../ops/comparisons.hpp"
#include "../ops/matmul.hpp"
#include "../ops/pieces.hpp"
#include "../ops/softmax.hpp"

namespace nabla {
namespace detail {

/// One attention, from its checked arguments to its gradients. The operands are q, k, v and a mask, which may be
/// undefined.
template <class = void>
class Attention {
public:
    explicit Attention(bool causal) : causal_(causal) {}

    void admit(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
        const Shape &asking = shape_of(q), &asked = shape_of(k), &values = shape_of(v);
        if (asking.rank() < 2 || asked.rank() < 2 || values.rank() < 2 || asking[-1] != asked[-1] ||
            asked[-2] != values[-2])
            fail<ShapeError>("q, k and v must be (..., queries, depth), (..., keys, depth) and (..., keys, width)");
        if (asking[-1] == 0) fail<ShapeError>("the last axis of q and k is empty");
        for (const Tensor* const operand : {&q, &k, &v, &mask}) {
            Dims extents;
            if (!operand->defined()) continue;
            if (!broadcast_extents(batch_, batch_shape(shape_of(*operand)), extents))
                fail<ShapeError>("the batch axes, all but the last two, do not broadcast: ", batch_, " and ",
                                 operand == &mask ? "the mask's " : "", batch_shape(shape_of(*operand)));
            batch_ = extents;
        }
        dtype_ = float_type(promote(promote(body(q).dtype, body(k).dtype), body(v).dtype));
        if (!mask.defined()) return;
        if (body(mask).dtype != DType::Bool && !is_float(body(mask).dtype))
            fail<DTypeError>("the mask must be Bool, or a float to add, not ", body(mask).dtype, "; use mask.ne(0)");
        const Shape scores = batch_of(asking[-2], asked[-2]);
        if (Dims both; !broadcast_extents(shape_of(mask), scores, both) || both != scores)
            fail<ShapeError>("the mask, ", shape_of(mask), ", does not broadcast to the scores, ", scores);
    }

    /// For operands that were admitted.
    Tensor forward(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& mask) {
        Tensor output = uninitialized(batch_of(shape_of(q)[-2], shape_of(v)[-1]), dtype_);
        if (shape_of(output).numel() == 0) return output;
        const bool is_lone = shape_of(q)[-2] == 1 && shape_of(k)[-2] > 0;
        if (!is_lone) normalizers_ = uninitialized({batch_.numel() * shape_of(q)[-2], 2}, dtype_);
        with_kernel(q, k, v, mask, output,
                    [=](const auto& kernel, auto) { is_lone ? kernel.forward_lone_queries() : kernel.forward(); });
        return output;
    }

    /// The gradient rule.
    template <class S>
    void operator()(S& step) const {
        // The mask's gradient is as large as the scores, so tiles would save nothing. Lone queries have no tiles.
        if (is_recording || step.needs(3) || !normalizers_.defined()) return give_by_formula(step);
        const Tensor inputs[] = {value_of(step.input(0)), value_of(step.input(1)), value_of(step.input(2))};
        const Index parts =
            std::min(divide_up(enough_tasks, batch_.numel()), divide_up(shape_of(inputs[0])[-2], attention_queries));
        Tensor gradients[3];
        for (int i = 0; i < 3; ++i) {
            const Shape shape = batch_of(shape_of(inputs[i])[-2], shape_of(inputs[i])[-1]);
            if (step.needs(i))
                gradients[i] = Tensor::zeros(i > 0 && parts > 1 ? Shape(parts, shape.numel()) : shape, dtype_);
        }
        const Tensor& given = value_of(step.upstream);
        const Tensor upstream = body(given).strides[-1] == 1 ? cast(given, dtype_) : copy_of(given, dtype_);
        with_kernel(inputs[0], inputs[1], inputs[2], value_of(step.input(3)), value_of(step.output()),
                    [&](const auto& kernel, auto type) {
                        using T = decltype(type);
                        kernel.backward(matrices<T>(upstream), {or_null<T>(gradients[0]), or_null<T>(gradients[1]),
                                                                or_null<T>(gradients[2]), parts});
                    });
        for (int i = 0; i < 3; ++i) {
            if (!step.needs(i)) continue;
            if (i > 0 && parts > 1)
                gradients[i] =
                    reshaped(gradients[i].sum(0), batch_of(shape_of(inputs[i])[-2], shape_of(inputs[i])[-1]));
            step.give(i, Var(std::move(gradients[i])));
        }
    }

private:
    Shape batch_of(Index rows, Index columns) const { return batch_.inserted(-1, rows).inserted(-1, columns); }

    template <class T>
    StackedMatrices<T> matrices(const Tensor& x) const {
        return {matrix_of<const T>(x), batch_strides(x, batch_)};
    }

    /// Calls `function(kernel, T{})`. Operands of the right dtype are read in place, whatever their strides.
    template <class Function>
    void with_kernel(const Tensor& q, const Tensor& k, const Tensor& v, Tensor mask, const Tensor& output,
                     const Function& function) const {
        const Tensor inputs[] = {cast(q, dtype_), cast(k, dtype_), cast(v, dtype_)};
        const bool is_added = mask.defined() && is_float(body(mask).dtype);
        if (mask.defined())
            mask = (is_added ? cast(mask, dtype_) : mask).broadcast_to(batch_of(shape_of(q)[-2], shape_of(k)[-2]));
        with_float_type(dtype_, [&](auto type) {
            using T = decltype(type);
            const TiledAttention<T> kernel{batch_,
                                           matrices<T>(inputs[0]),
                                           matrices<T>(inputs[1]),
                                           matrices<T>(inputs[2]),
                                           is_added ? matrices<T>(mask) : StackedMatrices<T>(),
                                           mask.defined() && !is_added ? matrices<bool>(mask) : StackedMatrices<bool>(),
                                           causal_,
                                           elements<T>(output),
                                           or_null<Pair<T>>(normalizers_)};
            function(kernel, type);
        });
    }

    /// The same gradients in public operations, which can be differentiated again. This holds all the scores at once.
    template <class S>
    void give_by_formula(S& step) const {
        const double hidden = -positive_infinity<double>();
        const auto q = step.input(0).dtype(dtype_), k = step.input(1).dtype(dtype_), mask = step.input(3);
        const Index queries = shape_of(q)[-2], keys = shape_of(k)[-2];
        const double scale = 1 / std::sqrt(static_cast<double>(shape_of(q)[-1]));

        auto scores = q.matmul(k.transpose()) * scale;
        if (mask.defined())
            scores = is_float(body(mask).dtype) ? scores + mask.dtype(dtype_) : where(mask, scores, hidden);
        if (causal_) scores = where(Tensor::ones({queries, keys}, DType::Bool).tril(keys - queries), scores, hidden);
        const Tensor is_blind = value_of(scores).eq(hidden).all(-1, true);
        const auto weights = where(is_blind, 0, where(is_blind, 0, scores).softmax());
        if (step.needs(2)) step.give(2, weights.transpose().matmul(step.upstream));

        // What is hidden gets no gradient, however large its value.
        const auto of_weights = where(value_of(weights).eq(0), 0, step.upstream.matmul(step.input(2).transpose()));
        const auto of_scores = softmax_gradient(weights, of_weights, -1, false);
        if (step.needs(0)) step.give(0, of_scores.matmul(k) * scale);
        if (step.needs(1)) step.give(1, of_scores.transpose().matmul(q) * scale);
        if (step.needs(3)) step.give(3, of_scores);
    }

    bool causal_;
    DType dtype_ = DType::F32;
    Shape batch_;
    Tensor normalizers_;
};

} // namespace detail

namespace nn {

/// softmax(q kᵀ / sqrt(depth)) v over the last two axes; the others broadcast. A Bool mask is true where a query
/// attends, a float mask is added to the scores, and an undefined one does nothing. With `causal` the last query
/// sees every key, and each one before it a key less. A query that sees no key gives zeros.
template <class Q, class K, class V, class Mask = Tensor>
[[nodiscard]] detail::Joint<Q, K, V, Mask> attention(const Q& q, const K& k, const V& v, const Mask& mask,
                                                     Flag causal = false) {
    using namespace detail;
    const Call call("attention", q, k, v, causal);
    Attention<> operation(causal);
    operation.admit(value_of(q), value_of(k), value_of(v), value_of(mask));
    NABLA_ON_DEVICE((q, k, v, mask), gpu::attention(q, k, v, mask, causal));
    Tensor output = operation.forward(value_of(q), value_of(k), value_of(v), value_of(mask));
    return record("attention", Keep::Both, std::move(output), operation, q, k, v, mask);
}

template <class Q, class K, class V>
[[nodiscard]] detail::Joint<Q, K, V> attention(const Q& q, const K& k, const V& v, Flag causal = false) {
    return attention(q, k, v, Tensor(), causal);
}

} // namespace nn
} // namespace nabla
