// The table of operations, and what the checks that run over it share.
#pragma once

#include "cases.hpp"
#include "elementwise.hpp"
#include "integers.hpp"
#include "linalg.hpp"
#include "nn.hpp"
#include "quantized.hpp"
#include "signals.hpp"
#include "statistics.hpp"
#include "windows.hpp"

#include <cstdlib>
#include <functional>

namespace operations {

inline std::vector<Row> all_rows() {
    std::vector<Row> rows;
    for (const auto family : {elementwise_rows, reduction_rows, statistics_rows, shape_rows, indexing_rows, nn_rows,
                              product_rows, window_rows, signal_rows, linalg_rows, quantized_rows, integer_rows})
        for (const Row& row : family()) rows.push_back(row);
    return rows;
}

/// Whether the variable NABLA_ROWS is unset, or has this name in its list, as in `NABLA_ROWS=sum,mean`.
inline bool is_selected(const Row& row) {
    const char* const names = std::getenv("NABLA_ROWS");
    return !names || text(",", names, ",").find(text(",", row.name, ",")) != std::string::npos;
}

/// Ends the check of a case, unless `problem` is empty.
inline void require(const std::string& problem, const std::string& what) {
    if (!problem.empty()) throw std::logic_error(what + ": " + problem);
}

using Check = void (*)(const Case&);

/// Runs a check on every case of these rows. A case fails by throwing, and the others still run.
inline void for_each_case(Check check, const std::vector<Row>& rows = all_rows()) {
    for (const Row& row : rows) {
        if (!is_selected(row)) continue;
        for (const Case& test : cases_of(row)) {
            std::string problem;
            try {
                check(test);
            } catch (const std::exception& error) {
                problem = text(description(test), ": ", error.what());
            }
            report(problem, __FILE__, __LINE__);
        }
    }
}

/// Calls one of a row's three functions. It gets undefined operands in the place of those that the case lacks.
template <class X>
X call_with(X (*function)(OPERANDS(X)), const List<X>& inputs, const Dims& settings) {
    const X none{};
    const auto input = [&](std::size_t i) -> const X& { return i < inputs.size() ? inputs[i] : none; };
    return function(input(0), input(1), input(2), input(3), input(4), settings);
}

/// The call of a case, or a transform of that call.
using Function = std::function<Var(const List<Var>&)>;

inline Function function_of(const Case& test) {
    return [call = test.row.on_vars, settings = test.settings](const List<Var>& inputs) {
        return call_with(call, inputs, settings);
    };
}

/// A set of inputs, in which bit i stands for input i.
using Subset = unsigned;
inline constexpr Subset every_input = ~0U;

/// The inputs as Vars. Those in `wanted` that can have a gradient are leaves, and the others are constants.
inline List<Var> vars_of(const Case& test, const List<Tensor>& inputs, Subset wanted = every_input) {
    List<Var> vars;
    for (std::size_t i = 0; i < inputs.size(); ++i) {
        const bool is_leaf = (wanted >> i & 1) != 0 && test.inputs[i].has_gradient() && is_floating(inputs[i].dtype());
        vars.push_back(is_leaf ? Var::leaf(inputs[i]) : Var(inputs[i]));
    }
    return vars;
}

/// Fixed numbers between 0.5 and 1 in size, without a pattern, in the shape of `like` and on its device. A sum that
/// they weight is wrong if any one of its terms is. Each `variant` gives other numbers.
inline Tensor weights_for(const Var& like, std::size_t variant = 0) {
    Array weights(like.shape(), 0);
    std::uint64_t state = variant;
    for (double& weight : weights.values) {
        state = (state + 1) * 6364136223846793005U; // Knuth's multiplier for a linear congruential generator
        weight = (0.5 + static_cast<double>(state >> 40 & 127) / 256) * (state >> 63 ? 1 : -1);
    }
    return weights.tensor().dtype(like.dtype() == F64 ? F64 : F32).on(like.device());
}

/// A number that depends on every element of `y`. Its gradient depends on `y` too, so that second derivatives also
/// pass through the upstream gradient of a rule.
inline Var loss_of(const Var& y) { return (y * (weights_for(y) + y * 0.25)).sum(); }

/// The gradient of `loss` for each input: zeros if it does not depend on a leaf, and undefined for a constant.
inline List<Var> gradients_of(const Var& loss, const List<Var>& inputs, bool create_graph) {
    List<Var> leaves, gradients;
    for (const Var& input : inputs)
        if (input.requires_grad()) leaves.push_back(input);
    const List<Var> found = leaves.empty() ? leaves : grad(loss, leaves, create_graph, /*materialize_grads=*/true);
    std::size_t next = 0;
    for (const Var& input : inputs) gradients.push_back(input.requires_grad() ? found[next++] : Var());
    return gradients;
}

/// A weighted sum of all the gradients. Its own gradient is a Hessian times a vector.
inline Var weighted_sum(const List<Var>& gradients) {
    Var total;
    for (std::size_t i = 0; i < gradients.size(); ++i) {
        if (!gradients[i].defined()) continue;
        const Var term = (gradients[i] * weights_for(gradients[i], i + 1)).sum();
        total = total.defined() ? total + term : term;
    }
    return total;
}

/// The value of the function, then the gradient of its loss for each input, and so on up to derivatives of `order`.
inline List<Var> results_of(const Function& function, const List<Var>& inputs, int order = 1) {
    List<Var> results{function(inputs)};
    if (!results[0].requires_grad()) return results;
    Var loss = loss_of(results[0]);
    for (int done = 1; done <= order; ++done) {
        const List<Var> gradients = gradients_of(loss, inputs, done < order);
        for (const Var& gradient : gradients) results.push_back(gradient);
        if (done < order) loss = weighted_sum(gradients);
    }
    return results;
}

inline std::string result_name(std::size_t position, const Case& test) {
    const std::size_t count = test.inputs.size();
    if (position == 0) return "the value";
    return text("derivative ", (position - 1) / count + 1, " for input ", (position - 1) % count);
}

/// Compares two lists from `results_of`, but for the results that `actual` does not have.
inline void require_close(const Case& test, const List<Var>& actual, const List<Var>& expected, double tolerance,
                          const std::string& how) {
    for (std::size_t i = 0; i < actual.size(); ++i) {
        if (!actual[i].defined()) continue;
        const std::string problem = mismatch(actual[i], expected[i], tolerance);
        if (!problem.empty()) require(problem, text(result_name(i, test), " ", how));
    }
}

} // namespace operations
