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

TEST_CASE("table: compile") { for_each_case(check_compile); }
TEST_CASE("table: vmap") { for_each_case(check_vmap); }

} // namespace operations
