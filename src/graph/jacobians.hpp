// Jacobians of what is on the tape, in either direction.
//
// A backward pass is a linear function of its seed. Traced once, and replayed for all unit vectors, it gives the rows
// of the Jacobian. A backward pass through that pass is its transpose, and so goes forwards (Townsend, "A new trick for
// calculating Jacobian vector products", 2017). It reads nothing that the first pass computed, so its trace is what one
// would write for forward mode by hand, and no operation needs a forward rule.
#pragma once

#include "../autodiff/transforms.hpp"
#include "directions.hpp"
#include "tracing.hpp"

namespace nabla {
namespace detail {

enum class Direction : std::uint8_t { Forward, Reverse };

/// Each of the `outputs` starts with its seed. The gradient is undefined if the pass does not reach `x`.
NABLA_LAZY Var pulled_back(const List<Var>& outputs, const List<Var>& seeds, const Var& x, Graph graph) {
    const Override<bool> strict(rules_must_be_recorded, graph == Graph::Extend);
    Schedule pass = backpropagate_from_all(outputs, seeds, {x}, graph);
    return gradient_of(pass, x);
}

/// An argument that stands for a tangent or a gradient of `x`.
NABLA_LAZY Var linear_argument(Tracing<>& tracing, const Var& x, bool requires_grad) {
    const Shape& shape = shape_of(x);
    return tracing.argument(shape, contiguous_strides(shape), arithmetic_type(body(x).dtype), device_of(x),
                            requires_grad);
}

/// Drops what nothing needs, but for the rules' refusals of degenerate points. Other checks, as of an index or a pivot,
/// are made again by the transposed operation. Returns which values are needed.
NABLA_LAZY List<bool> drop_first_pass(Trace& trace) {
    List<bool> is_needed = repeated(trace.values.size(), false);
    const auto need = [&](const Use& use) {
        if (use.value != no_value) is_needed[use.value] = true;
    };
    for (const Use& output : trace.outputs) need(output);
    List<Instruction> kept; // backwards
    for (; !trace.instructions.empty(); trace.instructions.pop_back()) {
        Instruction& instruction = trace.instructions.back();
        const ValueId first = instruction.outputs[0];
        bool stays = instruction.primitive->checks_values && (first == no_value || !is_float(body(trace[first]).dtype));
        for (const ValueId output : instruction.outputs) stays |= output != no_value && is_needed[output];
        if (!stays) continue;
        for (const Use& input : instruction.inputs) need(input);
        kept.push_back(std::move(instruction));
    }
    for (; !kept.empty(); kept.pop_back()) trace.instructions.push_back(std::move(kept.back()));
    return is_needed;
}

/// The trace from a tangent of `x`, and a seed for each output, to the tangents of the outputs.
NABLA_LAZY Trace trace_forward(const char* name, const List<Var>& outputs, const Var& x, Graph graph) {
    Tracing<> tracing(name, Replayed::Once);
    List<Var> tangents;
    {
        const Override<bool> recording(is_recording, true);
        const Var tangent = linear_argument(tracing, x, false);
        // The seeds are deeper than the function's graph, so that the second pass does not search that.
        Index depth = 0;
        for (const Var& y : outputs) depth = std::max(depth, Access::node(y)->depth);
        List<Var> seeds;
        for (const Var& y : outputs) {
            seeds.push_back(linear_argument(tracing, y, true));
            Access::node(seeds.back())->depth = depth + 1;
        }
        const Var gradient = pulled_back(outputs, seeds, x, Graph::Extend);
        const Override<bool> strict(rules_must_be_recorded, graph == Graph::Extend);
        Schedule pass = backpropagate(gradient, tangent, &seeds, graph);
        for (const Var& seed : seeds) tangents.push_back(gradient_of(pass, seed));
    }
    return tracing.finish(std::move(tangents));
}

/// Whether a rule between `x` and `y` is a user's. That may read its gradient's elements, and need not be linear.
NABLA_LAZY bool meets_user_rule(const Var& y, const Var& x) {
    NodeSet behind;
    behind.add(Access::node(y));
    for (std::size_t number = 0; number < behind.size(); ++number) {
        Node& node = *behind[number];
        if (node.depth <= Access::node(x)->depth) continue;
        if (has_user_rule(node)) return true;
        for (const Edge& edge : node)
            if (edge.target()) behind.add(edge.target());
    }
    return false;
}

/// What linear rules do with their gradient although it looks nonlinear: they search it for zeros, and that of
/// `matrix_exp` scales it and makes it a block of a larger exponential.
NABLA_LAZY bool serves_linear_rules(const Instruction& instruction) {
    return instruction.is_op<op::Eq>() || instruction.is_op<op::Ne>() || instruction.is<DroppedTerms>() ||
           instruction.is<MatrixScale>() || instruction.is<MatrixExponential>();
}

/// Whether the tangents depend on the seeds, as they do behind a rule that clips its gradient.
NABLA_LAZY bool depends_on_seeds(const Trace& trace) {
    List<bool> depends = repeated(trace.values.size(), false);
    for (std::size_t i = 1; i <= trace.outputs.size(); ++i) depends[trace.inputs[i]] = true;
    const auto any_depends = [&](const List<Use>& uses) {
        return std::any_of(uses.begin(), uses.end(), [&](Use x) { return x.value != no_value && depends[x.value]; });
    };
    for (const Instruction& instruction : trace.instructions) {
        if (serves_linear_rules(instruction)) continue;
        for (const ValueId output : instruction.outputs)
            if (output != no_value) depends[output] = any_depends(instruction.inputs);
    }
    return any_depends(trace.outputs);
}

/// The derivatives of the outputs by each element of `x`, stacked; undefined where they are zero.
NABLA_LAZY List<Var> jacobian_columns(const char* name, const List<Var>& outputs, const Var& x, Graph graph) {
    Trace trace = trace_forward(name, outputs, x, graph);
    const List<bool> is_needed = drop_first_pass(trace);
    const auto has_rule = [&](const Var& y) { return meets_user_rule(y, x); };
    if (depends_on_seeds(trace) && std::any_of(outputs.begin(), outputs.end(), has_rule))
        fail<Error>("a custom rule is not linear in its upstream gradient, so it has no forward mode; ", "use jacrev");
    List<Var> seeds;
    for (std::size_t i = 1; i <= outputs.size(); ++i)
        seeds.push_back(is_needed[trace.inputs[i]] ? generic_numbers(trace[trace.inputs[i]]) : Tensor());
    return replay_for_unit_vectors(trace, seeds, true, value_of(x));
}

/// The gradients of each element of `y`, stacked, by a backward pass for each. That needs no trace.
NABLA_LAZY Var jacobian_row_by_row(const Var& y, const Var& x, Graph graph) {
    List<Var> rows;
    for (Index row = 0; row < shape_of(y).numel(); ++row) {
        const Tensor seed = unit_vectors(value_of(y), row, 1).slice_axis0(0);
        // If the result may be differentiated, the seed is on the tape, so that a rule which leaves that is noticed.
        rows.push_back(pulled_back({y}, {graph == Graph::Extend ? Var::leaf(seed) : Var(seed)}, x, graph));
        if (!rows.back().defined()) rows.back() = x.zeros_like();
    }
    return rows.size() == 1 ? rows[0] : stack(rows);
}

/// The same as one batch, unless `one_by_one`. It is undefined if they are zero.
NABLA_LAZY Var jacobian_rows(const char* name, const Var& y, const Var& x, Graph graph, bool one_by_one) {
    if (one_by_one) return jacobian_row_by_row(y, x, graph);
    const bool is_recorded = graph == Graph::Extend;
    Trace trace;
    {
        Tracing<> tracing(name, Replayed::Once);
        List<Var> gradient{pulled_back({y}, {linear_argument(tracing, y, is_recorded)}, x, graph)};
        trace = tracing.finish(std::move(gradient));
    }
    return replay_for_unit_vectors(trace, {}, !meets_user_rule(y, x), value_of(x))[0];
}

NABLA_LAZY Shape jacobian_shape(const Var& y, const Var& x) {
    Dims shape = shape_of(y);
    for (const Index extent : shape_of(x)) shape.push_back(extent);
    return shape;
}

/// For each output its axes and then those of `x`, in the dtype of `x`. They go on the tape if `graph` is Extend.
NABLA_LAZY List<Var> jacobians(const char* name, const List<Var>& outputs, const Var& x, Direction direction,
                               Graph graph, bool one_by_one = false) {
    const Override<bool> recording(is_recording, graph == Graph::Extend);
    const auto varies = [&](const Var& y) { return jacobian_shape(y, x).numel() > 0 && y.requires_grad(); };
    List<Var> varying, found;
    for (const Var& y : outputs) {
        const Override<bool> on_tape(is_recording, true);
        if (varies(y)) varying.push_back(y.rank() < max_rank ? y : y.flatten()); // the directions need an axis
    }
    if (direction == Direction::Reverse) {
        for (const Var& y : varying) found.push_back(jacobian_rows(name, y, x, graph, one_by_one || y.numel() == 1));
    } else if (!varying.empty()) {
        for (const Var& columns : jacobian_columns(name, varying, x, graph))
            found.push_back(columns.defined() ? columns.movedim(0, -1) : columns);
    }
    List<Var> results;
    std::size_t next = 0;
    for (const Var& y : outputs) {
        const Shape shape = jacobian_shape(y, x);
        Var result = varies(y) ? found[next++] : Var();
        if (!result.defined()) result = filled(shape, 0, x.dtype(), device_of(x));
        if (shape_of(result) != shape) result = result.reshape(shape);
        results.push_back(result.dtype(x.dtype()).on(device_of(x)));
    }
    return results;
}

/// For the two-argument forms: a constant, by whichever way is fastest.
NABLA_LAZY Tensor constant_jacobian([[maybe_unused]] const char* name, const Var& y, const Var& x) {
    if constexpr (is_compact) { // tracing and batching would take 70 KB of flash
        const Shape shape = jacobian_shape(y, x);
        if (shape.numel() == 0 || !y.requires_grad()) return filled(shape, 0, x.dtype(), device_of(x));
        return value_of(jacobian_row_by_row(y.flatten(), x, Graph::Retain))
            .reshape(shape)
            .dtype(x.dtype())
            .contiguous();
    } else {
        // A few passes take less time than tracing one.
        const bool one_by_one = y.requires_grad() && (y.numel() <= 4 || meets_user_rule(y, x));
        const Direction direction = !one_by_one && x.numel() < y.numel() ? Direction::Forward : Direction::Reverse;
        return value_of(jacobians(name, {y}, x, direction, Graph::Retain, one_by_one)[0]).contiguous();
    }
}
NABLA_COMPILED_ONCE(Tensor constant_jacobian(const char*, const Var&, const Var&));

} // namespace detail

/// The derivative of every element of `f(x)` by every element of `x`: the output's axes, and then those of `x`.
template <class Function>
[[nodiscard]] Tensor jacobian(Function f, const Var& x) {
    const detail::RecordedCallOf<Function> recorded("jacobian", {x}, detail::of_first(f));
    const detail::Call call("jacobian", recorded.output, x);
    return detail::constant_jacobian("jacobian", recorded.output, recorded.leaves[0]);
}

/// The second derivatives of `f(x)`, which has one element: the axes of `x`, twice.
template <class Function>
[[nodiscard]] Tensor hessian(Function f, const Var& x) {
    const detail::RecordedCallOf<Function> recorded("hessian", {x}, detail::of_first(f));
    const detail::Call call("hessian", x);
    const Var seed = Var::leaf(recorded.unit_seed()); // on the tape, so that a rule which leaves it is noticed
    const Var gradient = recorded.pull_back(recorded.output, seed, recorded.leaves, true)[0];
    return detail::constant_jacobian("hessian", gradient, recorded.leaves[0]);
}

} // namespace nabla
