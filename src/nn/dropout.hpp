// Dropout (Srivastava et al., "Dropout: a simple way to prevent neural networks from overfitting", 2014).
#pragma once

#include "../kernels/nn/dropout.hpp"
#include "../ops/operators.hpp"
#include "../tensor/random.hpp"

namespace nabla {
namespace detail {

/// Multiplies by the mask that `key` stands for, which is its own gradient.
template <class X>
X drop_out(const X& x, double p, std::uint64_t key) {
    NABLA_ON_DEVICE((x), gpu::drop_out(x, p, key));
    const Tensor input = dense(value_of(x), float_type(body(x).dtype));
    Tensor output = uninitialized(shape_of(input), body(input).dtype);
    const Index count = shape_of(input).numel();
    with_float_type(body(input).dtype, [&](auto type) {
        using T = decltype(type);
        const auto kept = static_cast<std::uint32_t>((1 - p) * 0x1p31);
        const auto scale = static_cast<T>(p < 1 ? 1 / (1 - p) : 0);
        parallel_ranges(divide_up(count, dropout_run), 2 * dropout_run, [&](Index begin, Index end) {
            for (Index at = begin * dropout_run; at < end * dropout_run; at += dropout_run)
                simd_call<DropoutKernel, T>(elements<T>(input) + at, elements<T>(output) + at,
                                            std::min<Index>(dropout_run, count - at),
                                            philox(key, static_cast<std::uint64_t>(at)).first, kept, scale);
        });
    });
    const auto rule = [p, key](auto& step) { step.give(0, drop_out(step.upstream, p, key)); };
    return record("dropout", Keep::Nothing, std::move(output), rule, x);
}

} // namespace detail

namespace nn {

/// Zeroes each element with probability `p`, and scales the rest so that the expectation stays. Outside training, or
/// if `p` is 0, it returns `x` and draws nothing.
template <class X>
[[nodiscard]] detail::Joint<X> dropout(const X& x, double p, Random& random, Flag training = true) {
    using namespace detail;
    const Call call("dropout", x, p);
    if (!(p >= 0 && p <= 1)) fail<Error>("the probability must be in [0, 1]");
    if (!training || p == 0) return x;
    Random advanced = random; // an error leaves the stream where it was
    const Tensor key = advanced.randint(0, max_index, {});
    X y = drop_out(x, p, *elements<std::uint64_t>(key));
    random = advanced;
    return y;
}

} // namespace nn
} // namespace nabla
