// PyTorch's learning-rate schedules, with its arguments and defaults.
#pragma once

#include "schedule_rules.hpp"

namespace nabla {
namespace detail::bases {

/// The base of the options that fill in a rule.
template <class Self, class Rule>
class RuleOptions {
protected:
    template <class T>
    Self with(T Rule::*option, T value) const {
        Self result = static_cast<const Self&>(*this);
        result.rule_.*option = value;
        return result;
    }

    Rule rule_;
};

} // namespace detail::bases

namespace optim {

/// Multiplies the rate by `gamma` at every `step_size`-th step.
class StepLR : public detail::bases::Scheduler<detail::bases::StepRule> {
public:
    template <class Optimizer>
    StepLR(Optimizer& target, Integer step_size, double gamma = 0.1) : Scheduler(target, {{}, step_size, gamma}) {}
};

/// Multiplies the rate by `gamma` at every step.
class ExponentialLR : public detail::bases::Scheduler<detail::bases::ExponentialRule> {
public:
    template <class Optimizer>
    ExponentialLR(Optimizer& target, double gamma) : Scheduler(target, {{{}, 1, gamma}}) {}
};

/// Multiplies the rate by a factor that goes from `start_factor` to `end_factor` in `total_iters` steps.
class LinearLR : public detail::bases::Scheduler<detail::bases::LinearRule> {
public:
    template <class Optimizer, detail::Require<std::is_base_of_v<detail::bases::Optimizer, Optimizer>> = 0>
    explicit LinearLR(Optimizer& target, double start_factor = 1.0 / 3, double end_factor = 1, Integer total_iters = 5)
        : Scheduler(target, {{}, start_factor, end_factor, total_iters}) {}
};

/// Lowers the rate to `eta_min` along half a cosine in `t_max` steps, and then raises it again (Loshchilov and Hutter,
/// "SGDR: stochastic gradient descent with warm restarts", 2017).
class CosineAnnealingLR : public detail::bases::Scheduler<detail::bases::CosineRule> {
public:
    template <class Optimizer>
    CosineAnnealingLR(Optimizer& target, Integer t_max, double eta_min = 0) : Scheduler(target, {{}, t_max, eta_min}) {}
};

/// PyTorch's options and defaults: `OneCycleOptions().pct_start(0.1).cycle_momentum(false)`.
class OneCycleOptions : detail::bases::RuleOptions<OneCycleOptions, detail::bases::OneCycleRule> {
    using Rule = detail::bases::OneCycleRule;
    friend RuleOptions;
    friend class OneCycleLR;

public:
    /// The share of the steps in which the rate rises.
    [[nodiscard]] OneCycleOptions pct_start(double share) const { return with(&Rule::pct_start, share); }
    /// The first rate is `max_lr / div_factor`, and the last is that over `final_div_factor`.
    [[nodiscard]] OneCycleOptions div_factor(double factor) const { return with(&Rule::div_factor, factor); }
    [[nodiscard]] OneCycleOptions final_div_factor(double factor) const {
        return with(&Rule::final_div_factor, factor);
    }
    [[nodiscard]] OneCycleOptions cycle_momentum(Flag on = true) const { return with(&Rule::cycle_momentum, on.value); }
    [[nodiscard]] OneCycleOptions base_momentum(double least) const { return with(&Rule::base_momentum, least); }
    [[nodiscard]] OneCycleOptions max_momentum(double most) const { return with(&Rule::max_momentum, most); }
    /// Straight lines in place of half cosines.
    [[nodiscard]] OneCycleOptions linear(Flag on = true) const { return with(&Rule::linear, on.value); }
    [[nodiscard]] OneCycleOptions three_phase(Flag on = true) const { return with(&Rule::three_phase, on.value); }
};

/// Raises the rate to `max_lr` and lowers it again, while the momentum does the opposite (Smith and Topin,
/// "Super-convergence: very fast training of neural networks using large learning rates", 2017).
class OneCycleLR : public detail::bases::Scheduler<detail::bases::OneCycleRule> {
    using Rule = detail::bases::OneCycleRule;

public:
    template <class Optimizer>
    OneCycleLR(Optimizer& target, double max_lr, Integer total_steps, const OneCycleOptions& options = {})
        : Scheduler(target, options.with(&Rule::max_lr, max_lr).with(&Rule::total_steps, total_steps.value).rule_) {}
};

/// PyTorch's options and defaults: `PlateauOptions().factor(0.5).patience(3)`.
class PlateauOptions : detail::bases::RuleOptions<PlateauOptions, detail::bases::PlateauRule> {
    using Rule = detail::bases::PlateauRule;
    friend RuleOptions;
    friend class ReduceLROnPlateau;

public:
    /// For a metric, such as accuracy, of which more is better.
    [[nodiscard]] PlateauOptions maximize(Flag on = true) const { return with(&Rule::maximize, on.value); }
    [[nodiscard]] PlateauOptions factor(double share) const { return with(&Rule::factor, share); }
    [[nodiscard]] PlateauOptions patience(Integer steps) const { return with(&Rule::patience, steps.value); }
    /// The least improvement that counts: a share of the best metric, or with `absolute_threshold` an amount.
    [[nodiscard]] PlateauOptions threshold(double least) const { return with(&Rule::threshold, least); }
    [[nodiscard]] PlateauOptions absolute_threshold(Flag on = true) const {
        return with(&Rule::absolute_threshold, on.value);
    }
    [[nodiscard]] PlateauOptions cooldown(Integer steps) const { return with(&Rule::cooldown, steps.value); }
    [[nodiscard]] PlateauOptions min_lr(double least) const { return with(&Rule::min_lr, least); }
    /// The least change of the rate that is made.
    [[nodiscard]] PlateauOptions eps(double least) const { return with(&Rule::eps, least); }
};

/// Multiplies the rate by a factor once `step(metric)` has seen no improvement for more than `patience` steps.
class ReduceLROnPlateau : public detail::bases::Scheduler<detail::bases::PlateauRule> {
public:
    template <class Optimizer, detail::Require<std::is_base_of_v<detail::bases::Optimizer, Optimizer>> = 0>
    explicit ReduceLROnPlateau(Optimizer& target, const PlateauOptions& options = {})
        : Scheduler(target, options.rule_) {}
};

} // namespace optim
} // namespace nabla
