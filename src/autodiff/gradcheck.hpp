// Checks gradients against finite differences.
#pragma once

#include "../tensor/reading.hpp"
#include "../tensor/writing.hpp"
#include "backward.hpp"

namespace nabla {

/// An entry of the Jacobian passes if it is within `atol + rtol * |numeric|` of the central difference over ±`step`.
struct GradCheckOptions {
    double step = 1e-6;
    double atol = 1e-5;
    double rtol = 1e-3;
};

/// True if the check passed. Otherwise it tells the first entry of the Jacobian that did not.
struct GradCheck {
    bool passed = true;
    std::size_t input = 0;
    std::int64_t input_element = 0;
    std::int64_t output_element = 0;
    double analytic = 0;
    double numeric = 0;

    operator bool() const { return passed; }
};

namespace detail {

/// Calls `function` with the list, or else with its items one by one.
template <class Function>
Var call_with(const char* caller, Function& function, const List<Var>& xs) {
    using X = const Var&;
    if constexpr (std::is_invocable_v<Function&, const List<Var>&>) return function(xs);
    else if constexpr (std::is_invocable_v<Function&, X>) {
        if (xs.size() == 1) return function(xs[0]);
    } else if constexpr (std::is_invocable_v<Function&, X, X>) {
        if (xs.size() == 2) return function(xs[0], xs[1]);
    } else {
        if (xs.size() == 3) return function(xs[0], xs[1], xs[2]);
    }
    fail<Error>(caller, ": the function does not take ", xs.size(), " inputs");
}

template <class Function, std::size_t... Positions>
Var call_unpacked(Function& function, const List<Var>& xs, std::index_sequence<Positions...>) {
    return function(xs[Positions]...);
}

} // namespace detail

/// Compares the whole Jacobian of `function`, a column for each input element, with central differences in F64.
/// `function` takes a List<Var>, or up to three Vars. Inputs that are not floats are passed on as constants.
template <class Function>
[[nodiscard]] GradCheck gradcheck(Function function, const List<Var>& inputs, const GradCheckOptions& options = {}) {
    using namespace detail;
    const Override<bool> recording(is_recording, true);
    List<Var> xs;
    for (const Var& input : inputs) refuse_in_trace("gradcheck", &value_of(input));
    for (const Var& input : inputs) xs.push_back(is_float(input.dtype()) ? Var::leaf(input.value().f64()) : input);
    const Var y = call_with("gradcheck", function, xs).flatten();

    for (std::size_t which = 0; which < xs.size(); ++which) {
        const Var& leaf = xs[which];
        if (!leaf.requires_grad()) continue;
        List<Tensor> rows;
        for (Index row = 0; row < y.numel(); ++row)
            rows.push_back(grad(y[row], {leaf}, false, true)[0].value().flatten());
        for (Index column = 0; column < leaf.numel(); ++column) {
            const auto shifted_by = [&](double shift) {
                Tensor x = leaf.value().flatten();
                x.set(column, x.at(column) + shift);
                List<Var> shifted = xs;
                shifted[which] = Var::leaf(x.reshape(leaf.shape()));
                return call_with("gradcheck", function, shifted).value().flatten();
            };
            const Tensor above = shifted_by(options.step);
            const Tensor below = shifted_by(-options.step);
            for (Index row = 0; row < y.numel(); ++row) {
                const double numeric = (above.at(row) - below.at(row)) / (2 * options.step);
                const double analytic = rows[to_size(row)].at(column);
                if (!(std::abs(analytic - numeric) <= options.atol + options.rtol * std::abs(numeric)))
                    return {false, which, column, row, analytic, numeric};
            }
        }
    }
    return {};
}

/// `gradcheck(f, x, y)`, for a function of as many Vars.
template <class Function, class... Inputs>
[[nodiscard]] detail::For<GradCheck, Inputs...> gradcheck(Function function, const Inputs&... inputs) {
    const auto unpacked = [&](const List<Var>& xs) {
        return detail::call_unpacked(function, xs, std::index_sequence_for<Inputs...>{});
    };
    return gradcheck(unpacked, List<Var>{inputs...});
}

} // namespace nabla
