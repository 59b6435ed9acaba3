// Steps that change what exists: writes, handles and gradients.
#pragma once

#include "value_steps.hpp"

namespace random_programs {

/// A Tensor to write to.
inline Slot& target(Machine& m) {
    Slot& x = m.operand();
    return x.is_var() ? m.existing([](const Slot& slot) { return !slot.is_var(); }) : x;
}

/// A Tensor is passed as the very object in its slot, which may be the target too.
inline const Tensor& as_tensor(const Slot& x, Tensor& storage) { return x.is_var() ? storage = x.value() : x.tensor; }

/// Runs a write that gives `result`, or is refused because that does not fit the target's shape or dtype.
inline void write(Machine& m, Slot& z, const Line& line, const Array& result, const std::function<void()>& call) {
    if (result.shape != z->shape || category(result.type) > category(z->type)) return m.refused(line, call);
    z.expected = Machine::expectation(cast(result, z->type), false);
    m.say(line);
    call();
}

template <class X, class Y>
void assign(Elementwise op, X& x, const Y& y) {
    op == Add ? x += y : op == Sub ? x -= y : x *= y;
}

inline Line assignment(Elementwise op, const Slot& x, const Slot& y) {
    return {"$ $= $", {x, op == Add ? "+" : op == Sub ? "-" : "*", y}};
}

inline void update(Machine& m) {
    Slot &x = target(m), &y = partner(m, x);
    const auto op = static_cast<Elementwise>(m.draw(Add, Mul));
    Tensor storage;
    write(m, x, assignment(op, x, y), applied(op, *x, *y), [&] { assign(op, x.tensor, as_tensor(y, storage)); });
}

inline void write_into(Machine& m) {
    using nabla::Op;
    const Op ops[] = {Op::add(), Op::sub(), Op::mul(), Op::maximum(), Op::neg(), Op::abs(), Op::relu(), Op::square()};
    const auto op = static_cast<Elementwise>(m.draw(Add, Square));
    Slot &x = m.operand(), &y = op >= Neg ? x : partner(m, x);
    const Array result = applied(op, *x, *y);
    Slot& z = m.of_shape(result.shape, m.any_type());
    skip_if(z.is_var());
    Tensor storage[2];
    const Tensor &a = as_tensor(x, storage[0]), &b = as_tensor(y, storage[1]);
    write(m, z, {"Op::$().into($, $)", {name_of(op), op >= Neg ? x.name : x.name + ", " + y.name, z}}, result,
          [&] { op >= Neg ? ops[op].into(a, z.tensor) : ops[op].into(a, b, z.tensor); });
}

inline void set_element(Machine& m) {
    Slot& x = target(m);
    skip_if(x->numbers.empty());
    Ints at;
    for (const Int extent : x->shape) at.push_back(m.draw(0, extent - 1));
    const Int value = m.draw(0, 9);
    Array result = *x;
    result[at] = {static_cast<double>(value)};
    if (x->type != F32 || m.one_in(2))
        return write(m, x, {"$.set($, $)", {x, at, value}}, result, [&] { x.tensor.set(at, value); });
    write(m, x, {"$.mutable_data<float>()[$] = $", {x, static_cast<Int>(result.place(at)), value}}, result,
          [&] { x.tensor.mutable_data<float>()[result.place(at)] = static_cast<float>(value); });
}

inline void set_slice(Machine& m) {
    Slot& x = target(m);
    const Int axis = m.any_axis(x), extent = x->extent(axis);
    Slot* y = m.find([&](const Slot& slot) {
        return slot->rank() == x->rank() && slot->extent(axis) <= extent && with(slot->shape, axis, extent) == x->shape;
    });
    if (y == &x && !m.one_in(4)) {
        Ints shape = x->shape;
        for (Int& own : shape)
            if (m.one_in(5)) own = 1;
        shape = with(shape, axis, m.draw(0, extent));
        y = &m.fresh(shape, m.any_type());
    }
    const Int length = (*y)->extent(axis), start = m.draw(0, extent - length);
    const Array values = cast(**y, x->type);
    Array result = *x;
    for_positions(with(x->shape, axis, length),
                  [&](const Ints& at) { result[with(at, axis, start + at[to_size(axis)])] = values[at]; });
    Tensor storage;
    write(m, x, {"$.set_slice($, $, $)", {x, axis, start, *y}}, result,
          [&] { x.tensor.set_slice(axis, start, as_tensor(*y, storage)); });
}

inline void copy_handle(Machine& m) {
    Slot &x = m.operand(), &y = m.spare();
    m.say({"$ = $", {y, x}});
    m.put(y, x.expected, x.tensor, x.var);
}

inline void drop_handle(Machine& m) {
    Slot& x = m.spare();
    m.say({"$ = {}", {x}});
    m.put(x, nullptr, {}, {});
}

inline void make_leaf(Machine& m) {
    Slot& x = m.operand();
    skip_if(!is_float(x->type) || (x->requires_grad && !m.one_in(4)));
    const std::shared_ptr<Expected> leaf = Machine::expectation(*Machine::expectation(*x, false), true);
    leaf->is_leaf = true;
    Slot& y = m.destination(x);
    m.say({"$ = Var::leaf(value of $)", {y, x}});
    m.put(y, leaf, Var::leaf(x.value()));
}

inline Slot& in_graph(Machine& m) {
    Slot& x = m.operand();
    return x->requires_grad ? x : m.existing([](const Slot& slot) { return slot->requires_grad; });
}

/// The Tensor shares its buffer with the tape, and later steps write to it.
inline void take_out(Machine& m) {
    Slot& x = in_graph(m);
    const bool takes_gradient = x.var.has_grad() && !m.one_in(3);
    Array result = *x;
    for (std::size_t i = 0; takes_gradient && i < result.numbers.size(); ++i)
        result.numbers[i] = {x->gradient.empty() ? 0 : x->gradient[i]};
    const std::shared_ptr<Expected> expected = Machine::expectation(result, false);
    Slot& y = m.destination(x);
    m.say({"$ = $.$()", {y, x, takes_gradient ? "grad" : "value"}});
    m.put(y, expected, takes_gradient ? x.var.grad() : x.var.value());
}

/// A leaf's numbers keep their nodes, and the tape keeps the values that it saw.
inline void change_leaf(Machine& m) {
    Slot& x = m.existing([](const Slot& slot) { return slot->is_leaf; });
    Slot& y = m.of_shape(x->shape, m.any_type());
    const auto op = static_cast<Elementwise>(m.draw(Add, Maximum));
    const Array result = cast(op == Maximum ? Array(*y) : applied(op, *x, *y), x->type);
    if (op != Maximum && m.one_in(8)) return m.refused(assignment(op, x, y), [&] { assign(op, x.var, y.value()); });
    for (std::size_t i = 0; i < result.numbers.size(); ++i)
        x.expected->numbers[i] = {result.numbers[i].value, x->numbers[i].node};
    m.say(op == Maximum ? Line("$.set_value($)", {x, y}) : Line("NoGrad: $", {assignment(op, x, y)}));
    if (op == Maximum) return x.var.set_value(y.value());
    const nabla::NoGrad no_grad;
    if (y.is_var()) assign(op, x.var, y.var);
    else assign(op, x.var, y.tensor);
}

/// The derivatives of the sum of `y * weights`.
inline std::vector<Number> weighted_derivatives(const Array& y, const Array& weights, bool create_graph) {
    Number loss;
    for (std::size_t i = 0; i < y.numbers.size(); ++i) {
        loss = loss + y.numbers[i] * weights.numbers[i];
        loss = {0, loss.node}; // nobody reads its value, which need not be exact
    }
    is_recording = create_graph;
    std::vector<Number> result = derivatives(loss);
    is_recording = true;
    return result;
}

inline Array gradient_of(const Array& x, const std::vector<Number>& derivatives) {
    Array result = {F64, x.shape, {}};
    for (const Number& number : x.numbers) result.numbers.push_back(derivatives[to_size(number.node)]);
    return cast(result, x.type);
}

inline void backward(Machine& m) {
    Slot &y = in_graph(m), &seed = m.of_shape(y->shape, m.any_type());
    const std::vector<Number> all = weighted_derivatives(*y, *Machine::expectation(*seed, false), false);
    std::vector<double> totals[Machine::slot_count];
    for (std::size_t i = 0; i < Machine::slot_count; ++i) {
        const Slot& x = m.slots[i];
        if (!x.expected || !x->requires_grad) continue;
        Array total = gradient_of(*x, all);
        for (std::size_t k = 0; k < x->gradient.size(); ++k) total.numbers[k].value += x->gradient[k];
        for (const Number& number : cast(total, x->type).numbers) totals[i].push_back(number.value);
    }
    for (std::size_t i = 0; i < Machine::slot_count; ++i)
        if (!totals[i].empty()) m.slots[i].expected->gradient = totals[i];
    m.say({"$.backward(value of $, true)", {y, seed}});
    y.var.backward(seed.value(), true);
}

/// With a graph, adding 0 * x makes sure that the result is a node of its own, whichever rules made it.
inline void grad(Machine& m) {
    Slot &y = in_graph(m), &weights = m.of_shape(y->shape, m.any_type());
    const bool create_graph = !m.one_in(3), takes_any = m.one_in(6);
    const std::vector<Number> all = weighted_derivatives(*y, *weights, create_graph);
    Slot& x = m.existing([&](const Slot& slot) {
        if (takes_any || !slot->requires_grad) return slot->requires_grad;
        const auto matters = [&](const Number& number) { return all[to_size(number.node)].value != 0; };
        return slot.expected != y.expected && std::any_of(slot->numbers.begin(), slot->numbers.end(), matters);
    });
    Array result = gradient_of(*x, all);
    if (create_graph) result.type = arithmetic(x->type);
    const std::shared_ptr<Expected> expected = Machine::expectation(result, create_graph);
    Slot& z = m.spare();
    m.say({create_graph ? "$ = grad(($ * $).sum(), {$}, true, true)[0] + 0 * it"
                        : "$ = grad(($ * $).sum(), {$}, false, true)[0].value()",
           {z, y, weights, x}});
    const Var loss = (y.var * (weights.is_var() ? weights.var : Var(weights.tensor))).sum();
    const Var gradient = nabla::grad(loss, {x.var}, create_graph, true)[0];
    if (create_graph) m.put(z, expected, gradient + 0 * x.var);
    else m.put(z, expected, gradient.value());
}

inline void zero_grad(Machine& m) {
    Slot& x = in_graph(m);
    m.say({"$.zero_grad()", {x}});
    x.expected->gradient.clear();
    x.var.zero_grad();
}

inline void without_recording(Machine& m) {
    const nabla::NoGrad no_grad;
    is_recording = false;
    elementwise(m);
    m.say("// that was under NoGrad");
}

} // namespace random_programs
