// An evaluating batch norm scales and shifts each channel. The convolution or linear layer before it can do that for
// nothing, with other weights and another bias (Jacob et al., "Quantization and Training of Neural Networks for
// Efficient Integer-Arithmetic-Only Inference", 2018).
#pragma once

#include "../../nn/linear.hpp"
#include "../../nn/normalization.hpp"
#include "../../ops/convolution.hpp"
#include "../fusion/chain_writer.hpp"
#include "../simplify/simplify.hpp"

namespace nabla::detail {

/// The inputs are the weights and the bias of a layer, and the weight, bias, mean and variance of the batch norm after
/// it. The outputs are the weights and the bias of one layer that does both. Weights that are left out count as a 1 for
/// each channel, and only the variance must be given.
struct FoldBatchNorm : Discrete<6> {
    static constexpr const char* name = "fold_batch_norm";
    static constexpr int optional_inputs = 6;
    static constexpr int outputs = 2;
    struct Attributes {
        Attribute<double> eps;
        Attribute<DType> dtype;
        Shape of_channels;             ///< the shape of the bias that is made
        Index groups = 1, repeats = 1; ///< the weights lie as (groups, repeats, channels / groups, the rest)
    };

    NABLA_LAZY static std::array<Spec, 2> infer(const Attributes& a, const Tensor& weights, const Tensor&,
                                                const Tensor&, const Tensor&, const Tensor&, const Tensor&) {
        return {Spec(weights.defined() ? shape_of(weights) : a.of_channels, a.dtype), Spec(a.of_channels, a.dtype)};
    }

    /// All is computed in F64, so each result is rounded once.
    NABLA_LAZY static void eval(const Attributes& a, const Tensor& weights, const Tensor& bias, const Tensor& stretch,
                                const Tensor& shift, const Tensor& mean, const Tensor& variance,
                                const Tensor& new_weights, const Tensor& new_bias) {
        const Index channels = a.of_channels.numel(), in_group = channels / a.groups;
        const Index rest = shape_of(new_weights).numel() / (a.repeats * channels);
        const Tensor numbers[] = {widened(bias), widened(stretch), widened(shift), widened(mean), widened(variance)};
        const Tensor old_weights = weights.defined() ? dense(weights, a.dtype) : weights;
        for (Index channel = 0; channel < channels; ++channel) {
            const auto number = [&](int i, double usual) {
                return numbers[i].defined() ? elements<double>(numbers[i])[channel] : usual;
            };
            const double scale = number(1, 1) / std::sqrt(number(4, 0) + a.eps);
            const double offset = mean.defined() ? (number(0, 0) - number(3, 0)) * scale : 0;
            with_float_type(a.dtype, [&](auto type) {
                using T = decltype(type);
                const T* const from = or_null<T>(old_weights);
                T* const to = elements<T>(new_weights);
                elements<T>(new_bias)[channel] = static_cast<T>(offset + number(2, 0));
                for (Index repeat = 0; repeat < a.repeats; ++repeat) {
                    const Index first =
                        ((channel / in_group * a.repeats + repeat) * in_group + channel % in_group) * rest;
                    for (Index i = first; i < first + rest; ++i) to[i] = static_cast<T>(from ? from[i] * scale : scale);
                }
            });
        }
    }

private:
    NABLA_LAZY NABLA_NOINLINE static Tensor widened(const Tensor& x) { return x.defined() ? dense(x, DType::F64) : x; }
};
template <>
inline constexpr std::uint32_t primitive_id<FoldBatchNorm> = id_of_name("FoldBatchNorm");

/// What takes the place of a batch norm stands where that stood. `drop_unused` then removes the old layer.
template <class = void>
class BatchNormFolder {
public:
    explicit BatchNormFolder(Trace& trace)
        : trace_(trace), is_steady_(steady_values(trace)), uses_(use_counts(trace)),
          makers_(repeated<const Instruction*>(trace.values.size(), nullptr)), readers_(makers_),
          old_(std::move(trace.instructions)) {
        for (const Instruction& instruction : old_) {
            for (const ValueId output : instruction.outputs)
                if (output != no_value) makers_[output] = &instruction;
            for (const Use& input : instruction.inputs)
                if (input.value != no_value) readers_[input.value] = &instruction;
        }
    }

    void run() {
        for (const Instruction& instruction : old_)
            if (!is_candidate(instruction) || !(fold(instruction) || spell_out(instruction)))
                trace_.instructions.push_back(instruction);
    }

private:
    /// The batch norm's inputs.
    enum Input : std::size_t { X, Weight, Bias, Mean, Variance };

    bool is_candidate(const Instruction& x) const {
        if (!x.is<BatchNormForward>() || !x.attributes_as<NormSettings>().is_frozen()) return false;
        const Tensor &from = trace_[x.inputs[X].value], &to = trace_[x.outputs[0]];
        return device_of(to).is_cpu() && shape_of(to).numel() > 0 && body(from).dtype == body(to).dtype;
    }

    bool is_steady(const Use& use) const { return use.value == no_value || is_steady_[use.value]; }

    /// The instruction that makes a value which is used only once, or null.
    const Instruction* sole_maker(const Use& use) const {
        return use.value != no_value && uses_[use.value] == 1 ? makers_[use.value] : nullptr;
    }

    static bool is_layer(const Instruction* x) {
        return x && (x->is<ConvForward>() || x->is<ConvInputGradient>() || x->is<FullyConnected>() || x->is<Matmul>());
    }

    /// Whether `use` is a tensor with one number for each channel of `shape`, to which it broadcasts.
    bool is_channel_bias(const Use& use, const Shape& shape) const {
        if (use.is_number) return false;
        const Shape& own = shape_of(trace_[use.value]);
        return own.rank() >= shape.rank() - 1 && own[1 - shape.rank()] == shape[1] && own.numel() == shape[1];
    }

    /// For a new bias that broadcasts against the batch norm's input.
    FoldBatchNorm::Attributes channel_attributes(const Instruction& norm) const {
        const NormSettings& a = norm.attributes_as<NormSettings>();
        const Shape& shape = shape_of(trace_[norm.outputs[0]]);
        return {a.eps, a.dtype, Shape().padded(shape.rank() - 1).with(0, shape[1])};
    }

    /// Repeats the layer before the batch norm with new weights. Returns false, and adds nothing, if it cannot.
    bool fold(const Instruction& norm) {
        const Shape shape = shape_of(trace_[norm.outputs[0]]);
        const Instruction* layer = sole_maker(norm.inputs[X]);
        Use bias;
        // A transposed convolution and `matmul` have their bias added afterwards.
        if (layer && layer->is_op<op::Add>()) {
            const std::size_t side = is_channel_bias(layer->inputs[1], shape) ? 1 : 0;
            bias = layer->inputs[side];
            layer = is_channel_bias(bias, shape) ? sole_maker(layer->inputs[1 - side]) : nullptr;
        }
        if (!is_layer(layer) || shape_of(trace_[layer->outputs[0]]) != shape) return false;
        const bool takes_bias = layer->is<ConvForward>() || layer->is<FullyConnected>();
        if (takes_bias && layer->inputs[2].value != no_value) {
            if (bias.value != no_value) return false;
            bias = layer->inputs[2];
        }
        const std::size_t at = layer->is<ConvInputGradient>() ? 0 : 1;
        const List<Use> inputs = {layer->inputs[at],    bias, norm.inputs[Weight], norm.inputs[Bias], norm.inputs[Mean],
                                  norm.inputs[Variance]};
        for (const Use& input : inputs)
            if (!is_steady(input)) return false;

        FoldBatchNorm::Attributes a = channel_attributes(norm);
        const Body& weights = body(trace_[inputs[0].value]);
        if (!find_channels(*layer, weights.shape, shape, a) || !is_worth_a_copy(weights, shape, a.dtype)) return false;
        if (body(trace_[layer->outputs[0]]).dtype != a.dtype) return false;
        if (takes_bias) a.of_channels = Shape(shape[1]);

        const List<ValueId> folded = add(norm, primitive_of<FoldBatchNorm, Tensor>(), {&a, sizeof a}, inputs);
        Instruction both = *layer;
        both.inputs[at] = {folded[0]};
        both.fused = {layer->name, norm.name};
        if (takes_bias) both.inputs[2] = {folded[1]};
        both.outputs[0] = trace_.add_value(trace_[norm.outputs[0]], Value::Source::Instruction);
        const ValueId unshifted = both.outputs[0];
        trace_.instructions.push_back(std::move(both));
        if (!takes_bias) add(norm, map_op<op::Add>(), {}, {{unshifted}, {folded[1]}});
        trace_.instructions.back().outputs[0] = norm.outputs[0];
        return true;
    }

    /// Notes how the channels of a layer's output lie in its weights, if they are axis 1 of that output.
    static bool find_channels(const Instruction& layer, const Shape& weights, const Shape& output,
                              FoldBatchNorm::Attributes& a) {
        if (layer.is<FullyConnected>() || layer.is<Matmul>()) {
            if (layer.is<Matmul>()) a.repeats = weights[0];
            return output.rank() == 2 && weights.rank() == 2;
        }
        const ConvGeometry& g = layer.attributes_as<ConvAttributes>().geometry;
        if (layer.is<ConvForward>()) return output[0] == g.batch && output[1] == g.out_channels;
        a.groups = g.groups;
        a.repeats = g.out_channels / g.groups;
        return output[0] == g.batch && output[1] == g.in_channels;
    }

    /// The new weights take memory. 16-bit ones would have to be widened or rounded again, and beside very long sums a
    /// scale and a shift take next to no time.
    static bool is_worth_a_copy(const Body& weights, const Shape& output, DType dtype) {
        const Index count = weights.shape.numel();
        return weights.dtype == dtype && count > 0 && (count / output[1] <= 2048 || count <= output.numel());
    }

    /// Writes the batch norm as (x - mean) * scale + shift, if that can join a layer or a chain beside it. The mean
    /// goes first, since it may be far larger than the deviations from it.
    bool spell_out(const Instruction& norm) {
        const ValueId y = norm.outputs[0], mean = norm.inputs[Mean].value;
        const Instruction *const before = sole_maker(norm.inputs[X]), *const after = readers_[y];
        const bool joins = is_layer(before) || (before && before->primitive->is_elementwise) ||
                           (after && uses_[y] == 1 && after->primitive->is_elementwise);
        if (!joins || !is_float(body(trace_[mean]).dtype)) return false;

        const FoldBatchNorm::Attributes a = channel_attributes(norm);
        const List<ValueId> folded = add(norm, primitive_of<FoldBatchNorm, Tensor>(), {&a, sizeof a},
                                         {{}, {}, norm.inputs[Weight], norm.inputs[Bias], {}, norm.inputs[Variance]});
        const StridedView::Attributes lined_up{
            a.of_channels, contiguous_strides(a.of_channels).with(0, body(trace_[mean]).strides[0]), 0};
        trace_.instructions.push_back(new_view(trace_, mean, lined_up));
        const ValueId means = trace_.instructions.back().outputs[0];
        const ValueId centered = add(norm, map_op<op::Sub>(), {}, {norm.inputs[X], {means}})[0];
        const ValueId scaled = add(norm, map_op<op::Mul>(), {}, {{centered}, {folded[0]}})[0];
        add(norm, map_op<op::Add>(), {}, {{scaled}, {folded[1]}});
        trace_.instructions.back().outputs[0] = y;
        return true;
    }

    /// Returns the outputs.
    NABLA_NOINLINE List<ValueId> add(const Instruction& norm, const Primitive& primitive, Bytes attributes,
                                     const List<Use>& inputs) {
        trace_.instructions.push_back(new_instruction(trace_, primitive, attributes, inputs));
        trace_.instructions.back().call = norm.call;
        return trace_.instructions.back().outputs;
    }

    Trace& trace_;
    List<bool> is_steady_;
    List<std::size_t> uses_;
    List<const Instruction*> makers_, readers_; ///< of each value; the last reader
    List<Instruction> old_;
};

NABLA_LAZY void fold_batch_norms(Trace& trace) {
    const auto is_batch_norm = [](const Instruction& x) { return x.is<BatchNormForward>(); };
    if (std::none_of(trace.instructions.begin(), trace.instructions.end(), is_batch_norm)) return;
    BatchNormFolder<>(trace).run();
    drop_unused(trace);
    simplify(trace); // a layer that is applied twice needs its new weights only once
}

} // namespace nabla::detail
