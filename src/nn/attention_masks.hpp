// The masks of MultiheadAttention, under PyTorch's names and with its meanings: true hides a key.
// In the function `attention`, as in PyTorch's `scaled_dot_product_attention`, true attends.
#pragma once

#include "../ops/comparisons.hpp"
#include "../ops/conversion.hpp"
#include "../ops/operators.hpp"
#include "../ops/shapes.hpp"

namespace nabla {
namespace nn {

/// What `attn_mask` and `key_padding_mask` give. Each is Bool or float, or undefined.
struct AttentionMasks {
    explicit AttentionMasks(Var for_pairs, Var for_keys)
        : attn(std::move(for_pairs)), key_padding(std::move(for_keys)) {}

    Var attn;
    Var key_padding;
};

/// True where a query may not attend to a key, or floats to add to the scores. It is (queries, keys) or
/// (N * heads, queries, keys), or has other than three axes and broadcasts to (N, heads, queries, keys).
[[nodiscard]] inline AttentionMasks attn_mask(Var mask) { return AttentionMasks(std::move(mask), {}); }

/// True for a key that is padding, or floats to add to its scores. It is (N, keys), or (keys) without a batch.
[[nodiscard]] inline AttentionMasks key_padding_mask(Var mask) { return AttentionMasks({}, std::move(mask)); }

} // namespace nn

namespace detail {

/// Both masks as the one that `attention` takes, for scores of shape (N, heads, queries, keys), or the same without N.
template <class X = Var>
X joined_mask(const nn::AttentionMasks& masks, const Shape& scores) {
    X attn = masks.attn, padding = masks.key_padding;
    for (const X* const mask : {&attn, &padding})
        if (mask->defined() && mask->dtype() != DType::Bool && !is_float(mask->dtype()))
            fail<DTypeError>("a mask must be Bool, or a float to add, not ", mask->dtype(), "; use mask.ne(0)");
    const bool is_batched = scores.rank() == 4;
    if (attn.defined()) {
        const Shape stacked(is_batched ? scores[0] * scores[1] : scores[0], scores[-2], scores[-1]);
        if (attn.shape() == stacked) attn = attn.reshape(scores);
        else if ((is_batched && attn.rank() == 3) || !fits_into(attn.shape(), scores))
            fail<ShapeError>("attn_mask must be ", stacked.without(0), " or ", stacked, ", not ", attn.shape());
    }
    if (padding.defined()) {
        const Shape expected = scores.without(-2).without(-2);
        if (padding.shape() != expected)
            fail<ShapeError>("key_padding_mask must be ", expected, ", not ", padding.shape());
        padding = padding.reshape(scores.with(-2, 1).with(-3, 1));
    }

    const auto is_bool = [](const X& mask) { return mask.defined() && mask.dtype() == DType::Bool; };
    X &first = is_bool(padding) || !attn.defined() ? padding : attn, &second = &first == &attn ? padding : attn;
    if (!second.defined()) return is_bool(first) ? X(first.eq(false)) : first;
    if (!is_bool(first)) return first + second;
    return is_bool(second) ? where(first, false, X(second.eq(false)))
                           : where(first, -positive_infinity<double>(), second);
}

} // namespace detail
} // namespace nabla
