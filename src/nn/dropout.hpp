// Dropout (Srivastava et al., "Dropout: a simple way to prevent neural networks from overfitting", 2014).
#pragma once

#include "../kernels/nn/dropout.hpp"
#include "../ops/operators.hpp"
#include "../tensor/random.hpp"

namespace nabla {
namespace detail {

/// Multiplies by the random mask that `key` stands for. The gradient is multiplied by the same mask, which is computed
/// again from the key and so never stored.
struct DropElements : Linear<1> {
    static constexpr const char* name = "dropout";
    struct Attributes {
        Attribute<double> p;
        std::uint64_t key;

        /// The probability that an element is kept, times 2^31, and what it is then multiplied by.
        std::uint32_t threshold() const { return static_cast<std::uint32_t>((1 - p) * 0x1p31); }
        double scale() const { return p < 1 ? 1 / (1 - p) : 0; }
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x) { return {shape_of(x), float_type(body(x).dtype)}; }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        const Tensor input = dense(x, body(y).dtype);
        const Index count = shape_of(x).numel();
        with_float_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            const std::uint32_t threshold = a.threshold();
            const auto scale = static_cast<T>(a.scale());
            parallel_ranges(divide_up(count, dropout_run), 2 * dropout_run, [&](Index begin, Index end) {
                for (Index at = begin * dropout_run; at < end * dropout_run; at += dropout_run)
                    simd_call<DropoutKernel, T>(elements<T>(input) + at, elements<T>(y) + at,
                                                std::min<Index>(dropout_run, count - at),
                                                philox(a.key, static_cast<std::uint64_t>(at)).first, threshold, scale);
            });
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& x, const Tensor& y);

    NABLA_LAZY static Var gradient(Attributes a, Step& step);
};
NABLA_PRIMITIVE(DropElements);

template <class>
Var DropElements::gradient(Attributes a, Step& step) {
    return apply<DropElements>(a, step.upstream);
}

} // namespace detail

namespace nn {

/// Zeroes each element with probability `p`, and scales the rest so that the expectation stays. Outside training, or
/// if `p` is 0, it returns `x` and draws nothing.
template <class X>
[[nodiscard]] detail::Joint<X> dropout(const X& x, double p, Random& random, Flag training = true) {
    using namespace detail;
    const Call call("dropout", x);
    if (!(p >= 0 && p <= 1)) fail<Error>("the probability must be in [0, 1]");
    if (!training || p == 0) return x;
    Random advanced = random; // an error leaves the stream where it was
    X y = apply<DropElements>({p, *elements<std::uint64_t>(advanced.randint(0, max_index, {}))}, x);
    random = advanced;
    return y;
}

} // namespace nn
} // namespace nabla
