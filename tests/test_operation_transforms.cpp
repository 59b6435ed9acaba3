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

/// A shape that depends on values cannot be traced, and the error names the call.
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
            if (test.has(shape_from_values)) return require_refusal(test, [&] { return compiled(constants); });
            const double tolerance = tolerance_between_methods(plain(constants).dtype() == F32 ? F32 : dtype);
            require_close(test, {compiled(constants)}, {plain(constants)}, tolerance, "compiled, for constants");
            const int order = test.kind == Kind::First && dtype == F64 ? 2 : 1;
            const List<Var> actual = results_of(compiled, vars, order), expected = results_of(plain, vars, order);
            if (actual.size() != expected.size()) require("only one has a gradient", "compiled");
            require_close(test, actual, expected, tolerance, "compiled");
        }
    }
}

/// `vmap` against a loop, with a batch for all inputs, for each alone, and for all but each.
void check_vmap(const Case& test) {
    if (!test.is_as_written()) return;
    constexpr int samples = 3;
    const std::vector<List<Tensor>> draws = several_draws(test, F64, samples);
    const std::size_t count = test.inputs.size();
    const Subset all = (1U << count) - 1;
    std::set<Subset> subsets{all};
    for (std::size_t i = 0; i < count && count > 1; ++i) subsets.insert({1U << i, all - (1U << i)});
    for (const Subset batched : subsets) {
        const auto is_batched = [&](std::size_t i) { return (batched >> i & 1) != 0; };
        List<Tensor> inputs;
        // Mostly the batch is the last axis in memory, so that no sample has the layout that was traced.
        const int axis = batched == all && count > 1 ? 0 : -1;
        for (std::size_t i = 0; i < count; ++i)
            inputs.push_back(is_batched(i) ? stack({draws[0][i], draws[1][i], draws[2][i]}, axis).movedim(axis, 0)
                                           : draws[0][i]);
        // The gradient inside makes the backward kernels take a batch too.
        const Function sample = function_of(test), with_gradients = [&](const List<Var>&xs) {
            const List<Var> results = results_of(sample, xs);
            return results.size() == 1 ? results[0] : weighted_sum(List<Var>(results));
        };
        for (const Function* const function : {&sample, &with_gradients}) {
            const Function looped = [&](const List<Var>& xs) {
                List<Var> results;
                for (int at = 0; at < samples; ++at) {
                    List<Var> one;
                    for (std::size_t i = 0; i < count; ++i) one.push_back(is_batched(i) ? xs[i][at] : xs[i]);
                    results.push_back((*function)(one));
                }
                return stack(results);
            };
            const Function mapped = [&](const List<Var>& xs) {
                List<Var> batches;
                for (std::size_t i = 0; i < count; ++i)
                    if (is_batched(i)) batches.push_back(xs[i]);
                return vmap([&](const List<Var>& one) {
                    List<Var> mixed;
                    for (std::size_t i = 0, next = 0; i < count; ++i)
                        mixed.push_back(is_batched(i) ? one[next++] : xs[i]);
                    return (*function)(mixed);
                })(batches);
            };
            const List<Var> vars = vars_of(test, inputs);
            if (test.has(shape_from_values)) {
                if (batched == all) require_refusal(test, [&] { return mapped(vars); });
                continue;
            }
            const List<Var> actual = results_of(mapped, vars), expected = results_of(looped, vars);
            const std::string how = text("under vmap of subset ", batched, function == &sample ? "" : ", with grad");
            if (actual.size() != expected.size()) require("only one has a gradient", how);
            if (actual[0].dtype() != expected[0].dtype()) require("another dtype", how);
            require_close(test, actual, expected, tolerance_between_methods(expected[0].dtype()), how);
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
