// Dropout (Srivastava et al., "Dropout: a simple way to prevent neural networks from overfitting", 2014).
#pragma once

#include "../kernels/nn/dropout.hpp"
#include "../ops/operators.hpp"
#include "../tensor/random.hpp"

namespace nabla {
namespace detail {

/// A position as the I64 tensor of its seed and its counter. That of a Dropout layer counts its calls.
NABLA_LAZY Tensor stream_tensor(StreamPosition position) {
    Tensor stream = uninitialized(2, DType::I64);
    elements<std::uint64_t>(stream)[0] = position.seed;
    elements<std::uint64_t>(stream)[1] = position.counter;
    return stream;
}

/// The way back, for one of the positions in a contiguous tensor.
inline StreamPosition position_in(const Tensor& streams, Index number = 0) {
    const std::uint64_t* const pair = elements<std::uint64_t>(streams) + 2 * number;
    return {pair[0], pair[1]};
}

/// Gives the stream of a layer a new position, if it has moved.
NABLA_LAZY void move_stream(Node& stream, StreamPosition position) {
    if (position.counter == position_in(stream.value).counter) return;
    const AllocateFrom allocator(stream.home);
    stream.value = stream_tensor(position);
    stream.clones = 0;
}

/// Each call of a layer seeds a generator of its own, and takes the key of its mask from that.
NABLA_LAZY std::uint64_t next_layer_key(StreamPosition& position) {
    const Draw draw(position); // a checkpoint's second run leaves the stream where it was
    StreamPosition own{philox(position.seed, position.counter++).first, 0};
    return next_below(own, max_index);
}

/// Multiplies by the random mask that a key, which is the second input, stands for. The gradient is multiplied by the
/// same mask, which is computed again from the key and so never stored. Under `vmap` the keys have the first axes of
/// `x`.
struct DropElements : Linear<2> {
    static constexpr const char* name = "dropout";
    static constexpr int constant_inputs = 1;
    struct Attributes {
        Attribute<double> p;

        /// The probability that an element is kept, times 2^31, and what it is then multiplied by.
        std::uint32_t threshold() const { return static_cast<std::uint32_t>((1 - p) * 0x1p31); }
        double scale() const { return p < 1 ? 1 / (1 - p) : 0; }
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&) {
        return {shape_of(x), float_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& key, const Tensor& y) {
        const Tensor input = dense(x, body(y).dtype), keys = dense(key, DType::I64);
        const Index count = extent_of(shape_of(x), shape_of(key).rank(), shape_of(x).rank());
        const Index runs = divide_up(count, dropout_run);
        with_float_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            const std::uint32_t threshold = a.threshold();
            const auto scale = static_cast<T>(a.scale());
            parallel_ranges(shape_of(key).numel() * runs, 2 * dropout_run, [&](Index begin, Index end) {
                for (Index run = begin; run < end; ++run) {
                    const Index sample = run / runs, at = run % runs * dropout_run, first = sample * count + at;
                    const RandomBits bits =
                        philox(elements<std::uint64_t>(keys)[sample], static_cast<std::uint64_t>(at));
                    simd_call<DropoutKernel, T>(elements<T>(input) + first, elements<T>(y) + first,
                                                std::min<Index>(dropout_run, count - at), bits.first, threshold, scale);
                }
            });
        });
    }
    NABLA_LAZY static bool eval_on_device(Attributes a, const Tensor& x, const Tensor& key, const Tensor& y);

    NABLA_LAZY static Var gradient(Attributes a, Step& step);
};
NABLA_PRIMITIVE(DropElements);

template <class>
Var DropElements::gradient(Attributes a, Step& step) {
    return apply<DropElements>(a, step.upstream, step.constant_input(1));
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
    X y = apply<DropElements>({p}, x, advanced.randint(0, max_index, {}));
    random = advanced;
    return y;
}

} // namespace nn
} // namespace nabla
