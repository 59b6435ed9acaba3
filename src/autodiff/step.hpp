// What a gradient rule is given.
//
// A rule is one step of the chain rule. From the gradient of the loss by an operation's output, `step.upstream`, it
// gives the gradient by each input. For y = a * b it would be
//
//     if (step.needs(0)) step.give(0, step.upstream * step.input(1));
//     if (step.needs(1)) step.give(1, step.upstream * step.input(0));
//
// A rule is written in ordinary operations on Vars. It never asks whether the tape is running, and never reads an
// element. So one rule serves every device, and gives derivatives of any order.
#pragma once

#include "record.hpp"
#include "schedule.hpp"

#include <array>

namespace nabla::detail {

/// The one rule of broadcasting: what was repeated on the way forward is summed on the way back.
NABLA_LAZY NABLA_NOINLINE Var sum_to(const Var& gradient, const Shape& shape) {
    const Shape& wide = shape_of(gradient);
    if (wide == shape) return gradient;
    const Shape padded = shape.padded(wide.rank());
    Axes repeated;
    for (int axis = 0; axis < wide.rank(); ++axis)
        if (padded.begin()[axis] != wide.begin()[axis]) repeated.push_back(axis);
    Var total = repeated.rank() == 0 ? gradient : gradient.sum(repeated, shape.rank() == wide.rank());
    return shape_of(total) == shape ? std::move(total) : total.reshape(shape);
}
NABLA_COMPILED_ONCE(Var sum_to(const Var&, const Shape&));

/// A Var for one of several outputs of `operation`. ops/define.hpp defines it.
NABLA_LAZY Var select_output(Node& operation, int index, const Tensor& value);

/// What a pass does with the graph that it goes through.
enum class Graph : std::uint8_t {
    Free,   ///< the values that a node saved are freed as soon as its rule has run
    Retain, ///< they stay for another pass
    Extend, ///< they stay, and the rules go on the tape, so that the gradients can be differentiated in turn
};

class Step {
public:
    Node& node;
    const Graph graph;

    /// The gradient of the root by this node's output. The rule may move from it, so that its memory can be reused.
    Var upstream;

    Step(Node& visited, Graph mode, Var gradient, Schedule& schedule)
        : node(visited), graph(mode), upstream(std::move(gradient)), schedule_(schedule) {}

    /// Whether anyone wants the gradient of input `i`. If only one input can have a gradient, someone does.
    bool needs(int i) const { return schedule_.wants(edge(i).target()); }

    /// These two are undefined unless the primitive asked to Keep them.
    NABLA_LAZY NABLA_NOINLINE Var input(int i) const {
        return edge(i).is_read ? handle_to(edge(i).value, graph == Graph::Extend ? edge(i).target() : nullptr) : Var();
    }
    NABLA_LAZY NABLA_NOINLINE Var output() const {
        return handle_to(node.value, graph == Graph::Extend && node.value.defined() ? &node : nullptr);
    }

    /// `input`, for a rule that will not ask for it again. If the tape is about to free the value, it lets go now, so
    /// that a gradient can take over the memory.
    NABLA_LAZY NABLA_NOINLINE Var take_input(int i) {
        Var result = input(i);
        const Locked locked(node.lock);
        const bool is_last_use = graph == Graph::Free && node.running_rules == 1;
        // A constant must still tell `to_dot` its shape, and a shader may not write where it reads.
        if (is_last_use && edge(i).node && node.device.is_cpu()) node.begin()[i].value.close();
        return result;
    }

    /// One of the primitive's constant inputs, or of its further outputs. They are always kept.
    const Tensor& constant_input(int i) const { return edge(i).value; }
    const Tensor& saved_output(int i) const {
        return i == 0 ? node.value : edge(node.edge_count - node.primitive->outputs + i).value;
    }

    /// For an input that is needed.
    const Shape& input_shape(int i) const { return edge(i).node->shape; }
    DType output_dtype() const { return node.dtype; }

    /// Adds to the gradient of input `i`, which is needed. It may come in the shape that the input was broadcast to,
    /// and in any dtype and on any device.
    NABLA_LAZY NABLA_NOINLINE void give(int i, Var gradient) {
        const Node& target = *edge(i).node;
        const Body& given = body(gradient);
        if (given.shape != target.shape || given.dtype != target.dtype || device_of(gradient) != target.device)
            gradient = fitted_to(target, gradient);
        accumulate(*schedule_.gradients_of(&target), std::move(gradient));
    }

    /// Gives those that are defined to the first inputs.
    template <std::size_t N>
    void give_each(std::array<Var, N>&& gradients) {
        for (std::size_t i = 0; i < N; ++i)
            if (gradients[i].defined()) give(static_cast<int>(i), std::move(gradients[i]));
    }

    /// Takes away what input `i` has been given so far, or makes zeros, for the rule to add to and give back. Then
    /// taking n small pieces of a tensor does not cost n tensors of zeros.
    NABLA_LAZY Var take_total(int i) {
        const Node& target = *edge(i).node;
        Var& total = *schedule_.gradients_of(&target);
        if (total.defined()) return std::move(total);
        return filled(target.shape, 0, arithmetic_type(target.dtype), target.device);
    }

    // For a primitive with N outputs that have gradients. An output that the root does not depend on has none.

    template <std::size_t N>
    std::array<Var, N> upstreams() const {
        std::array<Var, N> result{upstream};
        for (std::size_t i = 1; i < N; ++i) result[i] = schedule_.gradients_of(&node)[i];
        return result;
    }

    /// One of those, for a rule that will not ask for it again.
    Var take_upstream(int i) { return std::move(i == 0 ? upstream : schedule_.gradients_of(&node)[i]); }

    template <std::size_t N>
    std::array<Var, N> outputs() const {
        std::array<Var, N> result;
        for (int i = 0; i < int{N}; ++i)
            result[to_size(i)] = graph == Graph::Extend ? select_output(node, i, saved_output(i)) : saved_output(i);
        return result;
    }

    /// Adds to the gradient of one output of the operation that made input `i`. It comes in that output's shape.
    NABLA_LAZY void give_to_output(int i, Index output, Var gradient) {
        accumulate(schedule_.gradients_of(edge(i).node)[output], std::move(gradient));
    }

    const Edge& edge(int i) const { return node.begin()[i]; }

private:
    NABLA_LAZY NABLA_NOINLINE static Var fitted_to(const Node& target, const Var& gradient) {
        return sum_to(gradient, target.shape).dtype(arithmetic_type(target.dtype)).on(target.device);
    }

    NABLA_LAZY static void accumulate(Var& total, Var&& gradient) {
        if (total.defined()) gradient = std::move(total).add(std::move(gradient));
        total = std::move(gradient);
    }

    Schedule& schedule_;
};
NABLA_COMPILED_ONCE(void Step::give(int, Var));

} // namespace nabla::detail
