// Every row of the table in operations/, through each transform.
#include "operations/table.hpp"

#include <set>

namespace operations {

/// Other inputs of the same kind each time. Those that hold indices, labels or masks are drawn again too.
std::vector<List<Tensor>> several_draws(const Case& test, DType dtype, int count) {
    std::vector<List<Tensor>> draws;
    Inputs source;
    for (int i = 0; i < count; ++i) draws.push_back(draw(test, dtype, source));
    return draws;
}

double tolerance_between_methods(DType dtype) { return dtype == F64 ? 1e-11 : 5e-5; }

/// Values decide a shape, or whether a `try_` call has a result.
bool reads_values(const Case& test) {
    return test.has(shape_from_values) || std::string_view(test.row.name).substr(0, 4) == "try_";
}

/// Such a call cannot be traced, and the error names it.
void require_refusal(const Case& test, const std::function<Var()>& traced) {
    try {
        static_cast<void>(traced());
    } catch (const Error& error) {
        const std::string message = error.what();
        if (message.find("traced value") == std::string::npos) require(message, "the refusal");
        return;
    }
    require("it was traced", test.row.name);
}

/// The function is traced on some values and called on others, with and without gradients.
void check_compile(const Case& test) {
    if (!test.is_as_written()) return;
    const Function plain = function_of(test), compiled = compile(plain);
    for (const DType dtype : {F64, F32}) {
        for (const List<Tensor>& inputs : several_draws(test, dtype, 2)) {
            const List<Var> constants = vars_of(test, inputs, 0), vars = vars_of(test, inputs);
            if (reads_values(test)) return require_refusal(test, [&] { return compiled(constants); });
            const double tolerance = tolerance_between_methods(plain(constants).dtype() == F32 ? F32 : dtype);
            require_close(test, {compiled(constants)}, {plain(constants)}, tolerance, "compiled, for constants");
            const int order = test.kind == Kind::First && dtype == F64 ? 2 : 1;
            const List<Var> actual = results_of(compiled, vars, order), expected = results_of(plain, vars, order);
            if (actual.size() != expected.size()) require("only one has a gradient", "compiled");
            require_close(test, actual, expected, tolerance, "compiled");
        }
    }
}

bool contains(Subset subset, std::size_t i) { return (subset >> i & 1) != 0; }

/// `function` over the first axis of the inputs in `batched`. It captures the others.
Function mapped_over(const Function& function, Subset batched) {
    return [=](const List<Var>& xs) {
        List<Var> batches;
        for (std::size_t i = 0; i < xs.size(); ++i)
            if (contains(batched, i)) batches.push_back(xs[i]);
        return vmap([&](const List<Var>& one) {
            List<Var> mixed;
            for (std::size_t i = 0, next = 0; i < xs.size(); ++i)
                mixed.push_back(contains(batched, i) ? one[next++] : xs[i]);
            return function(mixed);
        })(batches);
    };
}

Function looped_over(const Function& function, Subset batched, int samples) {
    return [=](const List<Var>& xs) {
        List<Var> results;
        for (int at = 0; at < samples; ++at) {
            List<Var> one;
            for (std::size_t i = 0; i < xs.size(); ++i) one.push_back(contains(batched, i) ? xs[i][at] : xs[i]);
            results.push_back(function(one));
        }
        return stack(results);
    };
}

/// A function of the derivatives up to `order`, which makes the backward kernels take a batch too.
Function with_derivatives(const Function& function, int order) {
    if (order == 0) return function;
    return [=](const List<Var>& xs) {
        const List<Var> results = results_of(function, xs, order);
        return results.size() == 1 ? results[0] : weighted_sum(results);
    };
}

/// The batch lies along `axis` in memory. If that is the last, no sample has the layout that was traced.
List<Var> batched_inputs(const Case& test, DType dtype, Subset batched, int samples, int axis) {
    const std::vector<List<Tensor>> draws = several_draws(test, dtype, samples);
    List<Tensor> inputs;
    for (std::size_t i = 0; i < test.inputs.size(); ++i) {
        List<Tensor> pieces;
        for (const List<Tensor>& drawn : draws) pieces.push_back(drawn[i]);
        inputs.push_back(contains(batched, i) ? stack(pieces, axis).movedim(axis, 0) : pieces[0]);
    }
    return vars_of(test, inputs);
}

/// Counts the operations that are carried out.
struct OperationCount final : detail::Tracer {
    int count = 0;
    void applied(const detail::Application&) override { ++count; }
    bool repeats_draw(detail::StreamPosition&) override { return false; }
};

int operations_in(const Function& function, const List<Var>& inputs) {
    OperationCount operations; // NOLINT(misc-const-correctness)
    static_cast<void>(function(inputs));
    return operations.count;
}

/// Whether the row may take one sample after another, if these inputs have a batch.
bool may_loop(const Case& test, Subset batched) {
    const std::string call = test.row.call;
    const auto calls = [&](const char* name) { return call.find(name) != std::string::npos; };
    if (calls("istft") || calls("integer_conv")) return batched != 1; // for a window or weights of its own
    return calls("histogram") || calls("quantize(");
}

/// `vmap` against a loop, with a batch for all inputs, for each alone, and for all but each.
void check_vmap(const Case& test) {
    if (test.kind == Kind::Unit) return;
    const std::size_t count = test.inputs.size();
    const Subset all = (1U << count) - 1;
    if (reads_values(test)) {
        if (!test.is_as_written()) return;
        return require_refusal(
            test, [&] { return mapped_over(function_of(test), all)(batched_inputs(test, F64, all, 3, 0)); });
    }
    std::set<Subset> subsets{all};
    for (std::size_t i = 0; i < count && count > 1 && test.is_as_written(); ++i)
        subsets.insert({1U << i, all - (1U << i)});
    for (const Subset batched : subsets) {
        const List<Var> vars = batched_inputs(test, F64, batched, 3, batched == all && count > 1 ? 0 : -1);
        for (int order = 0; order <= (test.kind == Kind::First && batched == all ? 2 : 1); ++order) {
            const Function function = with_derivatives(function_of(test), order),
                           mapped = mapped_over(function, batched);
            const List<Var> actual = results_of(mapped, vars),
                            expected = results_of(looped_over(function, batched, 3), vars);
            const std::string how = text("under vmap of subset ", batched, ", with derivatives of order ", order);
            if (actual.size() != expected.size()) require("only one has a gradient", how);
            if (actual[0].dtype() != expected[0].dtype()) require("another dtype", how);
            require_close(test, actual, expected, tolerance_between_methods(expected[0].dtype()), how);
            if (order == 1 && test.kind == Kind::First && !may_loop(test, batched) &&
                operations_in(mapped, batched_inputs(test, F64, batched, 4, 0)) >
                    operations_in(mapped, batched_inputs(test, F64, batched, 2, 0)))
                require("it takes more operations for more samples", how);
        }
    }
}

/// Both Jacobians by each input against a backward pass for each row. Of a first
/// case also the Hessian, and the gradient of the forward Jacobian.
void check_jacobians(const Case& test) {
    if (!test.is_as_written()) return;
    constexpr Int most = 8;
    const List<Var> vars = vars_of(test, draw(test, F64));
    const Function function = function_of(test);
    if (!function(vars).requires_grad()) return;
    for (std::size_t i = 0; i < vars.size(); ++i) {
        const Var& x = vars[i];
        if (!x.requires_grad() || x.numel() == 0) continue;
        using Unary = std::function<Var(const Var&)>;
        const Unary of_input = [&](const Var& input) {
            List<Var> all;
            for (const Var& other : vars) all.push_back(all.size() == i ? input : other.detach());
            return function(all).flatten();
        };
        // The elements of a large input move in groups, and those of a large result are summed in groups.
        const Int length = std::min(x.numel(), Int{most}), copies = (x.numel() + length - 1) / length;
        const Tensor spread = Tensor::eye(length, F64).tile({1, copies}).narrow(1, 0, x.numel());
        const Unary f = [&](const Var& step) {
            const Var y = of_input(x.value() + step.matmul(spread).reshape(x.shape()));
            return y.numel() <= most
                       ? y
                       : (y * weights_for(y)).pad(0, 0, most - y.numel() % most).reshape(-1, Int{most}).sum(0);
        };
        const Var origin = Var::leaf(Tensor::zeros({length}, F64));
        const auto rows_of = [&](const Var& y, bool create_graph) {
            List<Var> rows;
            for (const Var& element : y.unbind()) rows.push_back(gradients_of(element, {origin}, create_graph)[0]);
            return rows.empty() ? Var(Tensor::zeros({0, length}, F64)) : stack(rows);
        };
        const Var y = f(origin), rows = rows_of(y, false);
        const double tolerance = tolerance_between_methods(y.dtype());
        require(mismatch(jacfwd(f)(origin.value()), rows, tolerance), text("jacfwd by input ", i));
        require(mismatch(jacrev(f)(origin.value()), rows, tolerance), text("jacrev by input ", i));
        if (test.kind != Kind::First || !y.requires_grad()) continue;
        const Var curvature = rows_of(gradients_of(loss_of(y), {origin}, true)[0], false);
        const Unary loss = [&](const Var& step) { return loss_of(f(step)); };
        require(mismatch(hessian(loss)(origin.value()), curvature, tolerance), text("hessian by input ", i));
        const Var slope = jacfwd(loss)(origin).flatten();
        const Var bent = gradients_of((slope * weights_for(slope)).sum(), {origin}, false)[0];
        require(mismatch(bent, curvature.matmul(weights_for(slope)), tolerance), text("through jacfwd by input ", i));
    }
}

TEST_CASE("table: compile") { for_each_case(check_compile); }
TEST_CASE("table: Jacobians") { for_each_case(check_jacobians); }
TEST_CASE("table: vmap") { for_each_case(check_vmap); }

} // namespace operations
