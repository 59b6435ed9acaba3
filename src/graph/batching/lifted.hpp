// What a batching rule is given: one instruction of a sample's trace, and its inputs for all samples.
//
// A rule brings the inputs into a form that the primitive takes, and applies it once. For y = x.cumsum(axis) it is
//
//     op.apply(Cumsum::Attributes{behind_batch(axis)});
//
// A rule applies a primitive only through the instruction's own table, so that vmap brings no kernel into a program but
// those of sums, products and copies.
#pragma once

#include "../../ops/conversion.hpp"
#include "../replay.hpp"

namespace nabla::detail {

/// A value of a trace, for all samples.
struct Batched {
    Var var;
    bool has_batch = false; ///< as a further axis in front; else all samples share the value
};

/// An axis of a sample, as one of its batch.
constexpr Index behind_batch(Index axis) { return axis < 0 ? axis : axis + 1; }

/// A sample with the most axes leaves none for the batch, and is kept flat.
NABLA_LAZY NABLA_NOINLINE Shape batch_of(const Shape& sample, Index size) {
    return sample.rank() < max_rank ? Shape(sample.inserted(0, size)) : Shape(size, sample.numel());
}

/// `reshape`, if there is anything to do.
NABLA_LAZY NABLA_NOINLINE Var in_shape(Var x, const Shape& shape) {
    return shape_of(x) == shape ? std::move(x) : x.reshape(shape);
}

/// Makes the batch of `x` the outer part of a sample's `axis`.
NABLA_LAZY NABLA_NOINLINE Var fold_into(const Var& x, int axis) {
    const Shape& shape = shape_of(x);
    return (axis == 0 ? x : x.movedim(0, axis)).reshape(shape.without(0).with(axis, shape[0] * shape[axis + 1]));
}

/// The reverse, for samples of this shape.
NABLA_LAZY NABLA_NOINLINE Var unfold_from(const Var& x, int axis, const Shape& sample, Index size) {
    const Var split = x.reshape(sample.inserted(axis, size));
    return axis == 0 ? split : split.movedim(axis, 0);
}

struct Lifted {
    const Trace& trace;
    const Instruction& instruction;
    Index size; ///< of the batch

    List<Batched> inputs;

    /// A rule leaves them empty if it does not serve these inputs. Each may have any shape with the right elements.
    List<Batched> outputs = {};

    int count() const { return static_cast<int>(inputs.size()); }
    Var& operator[](int i) { return inputs[to_size(i)].var; }
    bool has_batch(int i) const { return inputs[to_size(i)].has_batch; }

    /// False for a number, and for an optional input that is left out.
    bool is_tensor(int i) const { return instruction.inputs[to_size(i)].value != no_value; }

    // The inputs and outputs of one sample, as they were traced.

    NABLA_NOINLINE const Tensor& sample(int i) const { return trace[instruction.inputs[to_size(i)].value]; }
    NABLA_NOINLINE const Tensor& result(int i = 0) const { return trace[instruction.outputs[to_size(i)]]; }
    const Shape& shape(int i) const { return shape_of(sample(i)); }
    int rank(int i) const { return shape(i).rank(); }

    template <class P>
    typename P::Attributes attributes() const {
        return instruction.attributes_as<typename P::Attributes>();
    }

    /// Whether all samples share every input but this one.
    NABLA_NOINLINE bool only_has_batch(int only) const {
        for (int i = 0; i < count(); ++i)
            if (has_batch(i) != (i == only)) return false;
        return true;
    }

    /// Gives the samples of input `i` this shape, which has as many elements.
    NABLA_LAZY NABLA_NOINLINE void reshape(int i, const Shape& target) {
        Var& x = (*this)[i];
        x = in_shape(std::move(x), has_batch(i) ? batch_of(target, size) : target);
    }

    /// Prepares an input that is broadcast to `rank` axes. Broadcasting lines up the last axes, so the batch must stand
    /// before all of them. A shared input is right as it is.
    NABLA_LAZY NABLA_NOINLINE void line_up(int i, int rank) {
        if (!has_batch(i)) return;
        if (shape_of((*this)[i]).rank() <= rank) reshape(i, Shape(shape_of((*this)[i]).without(0)).padded(rank));
        follow_device(i);
    }

    /// Gives an input a batch, if it has none, and its samples at least `rank` axes. That makes a view, and no copy.
    NABLA_LAZY NABLA_NOINLINE void expand(int i, int rank = 0) {
        if (!is_tensor(i) || has_batch(i)) return line_up(i, rank);
        follow_device(i);
        Var& x = (*this)[i];
        x = x.broadcast_to(shape_of(x).padded(std::max(rank, shape_of(x).rank())).inserted(0, size));
        inputs[to_size(i)].has_batch = true;
    }

    NABLA_LAZY NABLA_NOINLINE void expand_all(int rank = 0) {
        for (int i = 0; i < count(); ++i) expand(i, rank);
    }

    /// For an input that the `eval` takes to be contiguous, because it is the output of another primitive.
    NABLA_LAZY NABLA_NOINLINE void pack(int i) {
        if (is_tensor(i)) (*this)[i] = (*this)[i].contiguous();
    }

    /// Applies the primitive to the inputs as they now are, and hands those over.
    NABLA_LAZY NABLA_NOINLINE void apply(Bytes bytes) {
        List<Var> operands;
        operands.reserve(inputs.size());
        for (Batched& x : inputs) operands.push_back(std::move(x.var));
        for (Var& y : apply_again(instruction, bytes, std::move(operands))) outputs.push_back({std::move(y), true});
    }
    NABLA_LAZY void apply() { apply(instruction.attributes()); }

    template <class Attributes>
    void apply_with(const Attributes& changed) {
        apply({&changed, sizeof changed});
    }

    Var& output(int i = 0) { return outputs[to_size(i)].var; }

    /// Takes the batch out of an axis of output `i`.
    NABLA_LAZY NABLA_NOINLINE void unfold(int i, int axis) {
        if (instruction.outputs[to_size(i)] != no_value)
            output(i) = unfold_from(output(i), axis, shape_of(result(i)), size);
    }

private:
    /// A tensor of rank 0 on the CPU may stand beside tensors on a device, but a batch of them may not.
    NABLA_LAZY void follow_device([[maybe_unused]] int i) {
#ifdef NABLA_VULKAN
        if (rank(i) > 0 || !device_of(sample(i)).is_cpu()) return;
        for (int other = 0; other < count(); ++other)
            if (is_tensor(other) && !device_of(sample(other)).is_cpu())
                (*this)[i] = (*this)[i].on(device_of(sample(other)));
#endif
    }
};

} // namespace nabla::detail
