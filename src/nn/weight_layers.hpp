// Linear, convolution and embedding layers, and the activation that has a weight.
#pragma once

#include "../ops/convolution.hpp"
#include "../ops/gated_activations.hpp"
#include "../ops/indexing.hpp"
#include "initialization.hpp"
#include "labels.hpp"
#include "linear.hpp"
#include "module.hpp"

namespace nabla {
namespace detail::bases {

/// A convolution over `Rank` axes.
template <int Rank, bool IsTransposed = false>
class Convolution : public Layer<Convolution<Rank, IsTransposed>> {
public:
    Var weight; ///< (out, in / groups, kernel...), or if transposed (in, out / groups, kernel...)
    Var bias;   ///< (out), or undefined

    /// `kernel` is a number, or `{height, width}`.
    Convolution(Integer in, Integer out, const Dims& kernel, Random& random, const ConvOptions& options = {},
                Flag has_bias = true)
        : options_(options) {
        const Call call(name);
        require_positive("the input channels", in);
        require_positive("the output channels", out);
        const Index groups = options.groups();
        if (groups < 1 || in % groups != 0 || out % groups != 0)
            fail<ShapeError>("the groups, ", groups, ", must divide the ", in.value, " input and ", out.value,
                             " output channels");
        if (kernel.rank() != 1 && kernel.rank() != Rank) fail<ShapeError>("the kernel cannot be ", kernel);
        const Index first = IsTransposed ? in : out;
        Dims extents(first, (IsTransposed ? out : in) / groups);
        for (int axis = 0; axis < Rank; ++axis) {
            extents.push_back(kernel[axis % kernel.rank()]);
            require_positive("the kernel", extents[-1]);
        }
        const Index fan_in = Shape(extents).numel() / first;
        weight = fan_in_parameter(extents, fan_in, random);
        if (has_bias) bias = fan_in_parameter(out.value, fan_in, random);
    }

    [[nodiscard]] Var forward(const Var& x) const {
        note_module(*this);
        const Call call(name, x, weight);
        if constexpr (IsTransposed) {
            Var y = convolve_transposed(x, weight, options_, Rank);
            return bias.defined() ? with_channel_bias(std::move(y), bias, Rank) : y;
        } else {
            return convolve(x, weight, bias, options_, Rank);
        }
    }

    void name_members(nn::Members& add) { add("weight", weight)("bias", bias); }

private:
    static constexpr const char* name =
        IsTransposed ? (Rank == 1 ? "ConvTranspose1d" : "ConvTranspose2d") : (Rank == 1 ? "Conv1d" : "Conv2d");
    ConvOptions options_;
};

} // namespace detail::bases

namespace nn {

class Linear : public detail::Layer<Linear> {
public:
    Var weight; ///< (out, in)
    Var bias;   ///< (out), or undefined

    NABLA_LAZY Linear(Integer in, Integer out, Random& random, Flag has_bias = true) {
        const detail::Call call("Linear");
        detail::require_positive("the input size", in);
        detail::require_positive("the output size", out);
        weight = detail::fan_in_parameter({out.value, in.value}, in, random);
        if (has_bias) bias = detail::fan_in_parameter(out.value, in, random);
    }

    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        detail::note_module(*this);
        detail::Call call("Linear", x);
        detail::add_weight(call, weight);
        return nn::linear(x, weight, bias);
    }

    void name_members(Members& add) { add.quantizable("weight", weight)("bias", bias); }
};

using Conv1d = detail::bases::Convolution<1>;
using Conv2d = detail::bases::Convolution<2>;
using ConvTranspose1d = detail::bases::Convolution<1, true>;
using ConvTranspose2d = detail::bases::Convolution<2, true>;

class Embedding : public detail::Layer<Embedding> {
public:
    Var weight; ///< (count, size)

    NABLA_LAZY Embedding(Integer count, Integer size, Random& random) {
        const detail::Call call("Embedding");
        detail::require_positive("the number of embeddings", count);
        detail::require_positive("the size of an embedding", size);
        const Shape shape(count.value, size.value);
        weight = detail::is_initializing ? Var::leaf(random.normal(shape)) : detail::unset_parameter(shape);
    }

    /// One row for each id. Unlike in `take`, a negative id is an error: it is usually padding that was left in.
    NABLA_LAZY [[nodiscard]] Var forward(const Var& ids) const {
        using namespace detail;
        note_module(*this);
        Call call("Embedding", ids);
        add_weight(call, weight);
        const Tensor rows = apply<CheckLabels>({weight.size(0), LabelKind::EmbeddingId}, ids)[0];
        const QuantizedParameter* const parameter = quantized_parameter(weight);
        return parameter ? parameter->take(rows) : take_in_range(weight, rows, 0);
    }

    void name_members(Members& add) { add.quantizable("weight", weight); }
};

/// A leaky ReLU that learns its slope: one for all, or one for each channel along axis 1.
class PReLU : public detail::Layer<PReLU> {
public:
    Var weight; ///< (channels)

    NABLA_LAZY explicit PReLU(Integer channels = 1, double slope = 0.25) {
        const detail::Call call("PReLU");
        detail::require_positive("the channels", channels);
        const Shape shape(channels.value);
        weight = detail::is_initializing ? Var::leaf(Tensor::full(shape, slope)) : detail::unset_parameter(shape);
    }

    template <class X>
    [[nodiscard]] detail::Joint<X, Var> forward(const X& x) const {
        detail::note_module(*this);
        const detail::Call call("PReLU", x, weight);
        return x.prelu(weight);
    }

    void name_members(Members& add) { add("weight", weight); }
};

} // namespace nn
} // namespace nabla
