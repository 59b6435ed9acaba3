// Multi-head attention (Vaswani et al., "Attention is all you need", 2017), with PyTorch's packed projections.
#pragma once

#include "../ops/pieces.hpp"
#include "attention.hpp"
#include "attention_masks.hpp"
#include "weight_layers.hpp"

namespace nabla::nn {

/// PyTorch's options and defaults: `MultiheadAttentionOptions().batch_first(true)`.
class MultiheadAttentionOptions {
public:
    [[nodiscard]] MultiheadAttentionOptions batch_first(Flag wanted = true) const {
        MultiheadAttentionOptions result = *this;
        result.batch_first_ = wanted;
        return result;
    }
    [[nodiscard]] MultiheadAttentionOptions bias(Flag wanted = true) const {
        MultiheadAttentionOptions result = *this;
        result.bias_ = wanted;
        return result;
    }

private:
    friend class MultiheadAttention;
    bool batch_first_ = false;
    bool bias_ = true;
};

/// Inputs are (length, N, size), or with `batch_first` (N, length, size), or (length, size). A call gives the output
/// alone: the attention weights would take memory that is quadratic in the length.
class MultiheadAttention : public detail::Layer<MultiheadAttention> {
public:
    Var in_proj_weight; ///< (3 size, size): for queries, keys and values
    Var in_proj_bias;   ///< (3 size), or undefined
    Linear out_proj;

    NABLA_LAZY MultiheadAttention(Integer size, Integer heads, Random& random,
                                  const MultiheadAttentionOptions& options = {})
        : out_proj(checked_size(size, heads), size, random, false), heads_(heads), batch_first_(options.batch_first_) {
        const detail::Call call("MultiheadAttention");
        // Glorot and Bengio, "Understanding the difficulty of training deep feedforward neural networks", 2010.
        const double bound = std::sqrt(6 / (4 * static_cast<double>(size)));
        in_proj_weight = detail::uniform_parameter({3 * size, size.value}, bound, random);
        if (!options.bias_) return;
        in_proj_bias = Var::zeros(3 * size);
        out_proj.bias = Var::zeros(size.value);
    }

    /// Self-attention.
    NABLA_LAZY [[nodiscard]] Var forward(const Var& x, Flag causal = false) const {
        return forward(x, x, x, Var(), causal);
    }

    NABLA_LAZY [[nodiscard]] Var forward(const Var& query, const Var& key, const Var& value,
                                         Flag causal = false) const {
        return forward(query, key, value, Var(), causal);
    }

    /// A mask of floats, which are added to the scores. It is (queries, keys), or broadcasts to (N, heads, queries,
    /// keys).
    NABLA_LAZY [[nodiscard]] Var forward(const Var& query, const Var& key, const Var& value, const Var& mask,
                                         Flag causal = false) const {
        using namespace detail;
        const Call call("MultiheadAttention", query, key, value);
        const bool is_batched = scores_shape(query, key, value).rank() == 4;
        if (mask.defined() && mask.dtype() == DType::Bool)
            fail<DTypeError>("a bare Bool mask could mean either way; pass nn::attn_mask(mask) or ",
                             "nn::key_padding_mask(mask), in which true hides a key, as in PyTorch; ",
                             "where true attends, pass nn::attn_mask(mask.eq(false))");
        if (mask.defined() && mask.rank() > query.rank() + 1)
            fail<ShapeError>("a mask of shape ", mask.shape(), " has too many axes");
        if (mask.defined() && is_batched && mask.rank() == 3)
            fail<ShapeError>("the first axis of a mask of shape ", mask.shape(),
                             " could mean the batch or the heads; reshape it to (N, heads or 1, queries, keys)");
        return attend(query, key, value, mask, causal);
    }

    /// With `attn_mask(mask)` or `key_padding_mask(mask)`.
    NABLA_LAZY [[nodiscard]] Var forward(const Var& query, const Var& key, const Var& value,
                                         const AttentionMasks& masks, Flag causal = false) const {
        const detail::Call call("MultiheadAttention", query, key, value);
        return attend(query, key, value, detail::joined_mask(masks, scores_shape(query, key, value)), causal);
    }

    /// With both, in either order.
    NABLA_LAZY [[nodiscard]] Var forward(const Var& query, const Var& key, const Var& value, const AttentionMasks& one,
                                         const AttentionMasks& other, Flag causal = false) const {
        const detail::Call call("MultiheadAttention", query, key, value);
        const auto either = [](const Var& a, const Var& b) {
            if (a.defined() && b.defined()) detail::fail<Error>("the two masks are of one kind");
            return a.defined() ? a : b;
        };
        const AttentionMasks both(either(one.attn, other.attn), either(one.key_padding, other.key_padding));
        return forward(query, key, value, both, causal);
    }

    void name_members(Members& add) {
        add.quantizable("in_proj_weight", in_proj_weight)("in_proj_bias", in_proj_bias)("out_proj", out_proj);
    }

private:
    /// Checks the inputs, and gives (N, heads, queries, keys), or the same without N.
    NABLA_LAZY Shape scores_shape(const Var& query, const Var& key, const Var& value) const {
        using namespace detail;
        note_module(*this);
        const Shape& q = shape_of(query);
        const Shape& k = shape_of(key);
        const Index size = in_proj_weight.shape()[1];
        const bool is_batched = q.rank() == 3;
        const int length_axis = is_batched && batch_first_ ? 1 : 0;
        if ((q.rank() != 2 && !is_batched) || q[-1] != size || k != shape_of(value) || k.rank() != q.rank() ||
            k.without(length_axis) != q.without(length_axis))
            fail<ShapeError>("the inputs must be ", batch_first_ ? "(N, length, " : "(length, N, ", size,
                             ") or (length, ", size, "), and the keys as long as the values");
        const Dims scores(heads_, q[length_axis], k[length_axis]);
        return is_batched ? scores.inserted(0, q[1 - length_axis]) : scores;
    }

    /// By `count` rows of the packed weights.
    NABLA_LAZY Var projected(const Var& x, std::int64_t first, std::int64_t count) const {
        if (const detail::QuantizedParameter* const parameter = detail::quantized_parameter(in_proj_weight))
            return parameter->linear(x, in_proj_bias, first, count);
        const Var bias = in_proj_bias.defined() ? in_proj_bias.narrow(0, first, count) : Var();
        return nn::linear(x, in_proj_weight.narrow(0, first, count), bias);
    }

    /// The mask is that of `attention`.
    NABLA_LAZY Var attend(const Var& query, const Var& key, const Var& value, const Var& mask, Flag causal) const {
        using namespace detail;
        const Index size = in_proj_weight.shape()[1];
        // Takes (length, N, heads, size / heads) to (N, heads, length, size / heads), and so on.
        const bool length_leads = query.rank() == 3 && !batch_first_;
        const auto project = [&](const auto& x, Index part) {
            const Var y =
                projected(x, part * size, size).reshape(shape_of(x).with(-1, heads_).inserted(-1, size / heads_));
            return length_leads ? y.permute({1, 2, 0, 3}) : y.transpose(-3, -2);
        };
        const Var queries = project(query, 0), keys = project(key, 1), values = project(value, 2);
        const Var mixed =
            mask.defined() ? attention(queries, keys, values, mask, causal) : attention(queries, keys, values, causal);
        return out_proj.forward(
            (length_leads ? mixed.permute({2, 0, 1, 3}) : mixed.transpose(-3, -2)).reshape(shape_of(query)));
    }

    static std::int64_t checked_size(std::int64_t size, std::int64_t heads) {
        if (size < 1 || heads < 1 || size % heads != 0)
            detail::fail<ShapeError>("MultiheadAttention: the size, ", size,
                                     ", must be a positive multiple of the heads, ", heads);
        return size;
    }

    std::int64_t heads_;
    bool batch_first_;
};

} // namespace nabla::nn
