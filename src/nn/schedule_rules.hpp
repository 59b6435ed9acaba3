// The arithmetic of the learning-rate schedules. As in PyTorch, all but the one cycle derive each rate from the one
// before, so two of them can steer one optimizer, and they carry on from a `set_lr`.
#pragma once

#include "scheduler.hpp"

namespace nabla::detail::bases {

struct StepRule : ScheduleRule {
    static constexpr const char* name = "StepLR";
    Index step_size;
    double gamma;

    template <class Function>
    void for_each_setting(const Function& function) {
        function("step_size", step_size);
        function("gamma", gamma);
    }

    NABLA_LAZY void check() const {
        if (step_size < 1) fail<Error>("step_size must be positive, not ", step_size);
        if (!(gamma >= 0 && is_finite_number(gamma))) fail<Error>("gamma must be finite and not negative");
    }

    double next_lr(const Progress& now) const { return now.epoch % step_size == 0 ? now.lr * gamma : now.lr; }
};

struct ExponentialRule : StepRule {
    static constexpr const char* name = "ExponentialLR";

    template <class Function>
    void for_each_setting(const Function& function) {
        function("gamma", gamma);
    }
};

struct LinearRule : ScheduleRule {
    static constexpr const char* name = "LinearLR";
    double start_factor, end_factor;
    Index total_iters;

    template <class Function>
    void for_each_setting(const Function& function) {
        function("start_factor", start_factor);
        function("end_factor", end_factor);
        function("total_iters", total_iters);
    }

    NABLA_LAZY void check() const {
        if (!(start_factor > 0 && start_factor <= 1 && end_factor >= 0 && end_factor <= 1 && total_iters >= 0))
            fail<Error>("start_factor must be in (0, 1], end_factor in [0, 1], and total_iters not negative");
    }

    double first_lr(double lr) const { return lr * start_factor; }

    double next_lr(const Progress& now) const {
        return now.epoch > total_iters ? now.lr : now.lr * (height(now.epoch) / height(now.epoch - 1));
    }

    /// In proportion to the factor.
    double height(Index epoch) const {
        return start_factor * static_cast<double>(total_iters - epoch) + end_factor * static_cast<double>(epoch);
    }
};

/// (1 + cos(pi * (1 - left))) / 2, which falls from 1 to 0 as `left` does. In this form it keeps its digits near 0.
inline double half_cosine(double left) {
    const double root = std::sin(1.5707963267948966 * left);
    return root * root;
}

struct CosineRule : ScheduleRule {
    static constexpr const char* name = "CosineAnnealingLR";
    Index t_max;
    double eta_min;

    template <class Function>
    void for_each_setting(const Function& function) {
        function("T_max", t_max);
        function("eta_min", eta_min);
    }

    NABLA_LAZY void check() const {
        if (!(t_max > 0 && eta_min >= 0 && is_finite_number(eta_min)))
            fail<Error>("T_max must be positive, and eta_min finite and not negative");
    }

    NABLA_LAZY double next_lr(const Progress& now) const {
        const double before = height(now.epoch - 1), after = height(now.epoch);
        // At the bottom there is nothing left to scale, so the way up starts from the initial rate.
        if (before == 0) return now.lr + (now.initial_lr - eta_min) * after;
        return eta_min + (now.lr - eta_min) * (after / before);
    }

    NABLA_LAZY double height(Index epoch) const {
        const Index from_bottom = epoch / t_max % 2 == 0 ? t_max - epoch % t_max : epoch % t_max;
        return half_cosine(static_cast<double>(from_bottom) / static_cast<double>(t_max));
    }
};

struct OneCycleRule : ScheduleRule {
    static constexpr const char* name = "OneCycleLR";
    double max_lr = 0;
    Index total_steps = 0;
    double pct_start = 0.3, div_factor = 25, final_div_factor = 1e4, base_momentum = 0.85, max_momentum = 0.95;
    bool cycle_momentum = true, linear = false, three_phase = false;

    template <class Function>
    void for_each_setting(const Function& function) {
        function("max_lr", max_lr);
        function("total_steps", total_steps);
        function("pct_start", pct_start);
        function("div_factor", div_factor);
        function("final_div_factor", final_div_factor);
        function("base_momentum", base_momentum);
        function("max_momentum", max_momentum);
        function("cycle_momentum", cycle_momentum);
        function("linear", linear);
        function("three_phase", three_phase);
    }

    NABLA_LAZY void check() const {
        if (!(max_lr >= 0 && is_finite_number(max_lr) && total_steps > 0 && div_factor > 0 && final_div_factor > 0))
            fail<Error>("max_lr must be finite and not negative, and total_steps and the two factors positive");
        if (!(pct_start >= 0 && pct_start <= 1)) fail<Error>("pct_start must be in [0, 1]");
        if (!(base_momentum >= 0 && base_momentum < 1 && max_momentum >= 0 && max_momentum < 1))
            fail<Error>("the momenta must be in [0, 1)");
    }

    NABLA_LAZY double first_lr(double) const { return next_lr({}); }

    NABLA_LAZY double next_lr(const Progress& now) const {
        if (now.epoch > total_steps) fail<Error>("all of its ", total_steps, " steps have been taken");
        return value_at(now.epoch, max_lr / div_factor, max_lr, max_lr / div_factor / final_div_factor);
    }

    NABLA_LAZY double momentum(Index epoch) const {
        if (!cycle_momentum) return -1;
        const double value = value_at(epoch, max_momentum, base_momentum, max_momentum);
        return value < 1 ? value : max_momentum;
    }

    /// On the way from `first` to `peak`, in three phases back to `first`, and on to `last`. The call that follows the
    /// last step overshoots the end, as in PyTorch, but not to below 0.
    NABLA_LAZY double value_at(Index epoch, double first, double peak, double last) const {
        const auto now = static_cast<double>(epoch), total = static_cast<double>(total_steps);
        const auto between = [&](double start, double end, double from, double to) {
            const double left = end != start ? (end - now) / (end - start) : 0;
            const double value = to + (from - to) * (linear ? left : half_cosine(left));
            return value > 0 ? value : 0;
        };
        const double top = pct_start * total - 1;
        if (now <= top) return between(0, top, first, peak);
        if (!three_phase) return between(top, total - 1, peak, last);
        return now <= 2 * top ? between(top, 2 * top, peak, first) : between(2 * top, total - 1, first, last);
    }
};

struct PlateauRule : ScheduleRule {
    static constexpr const char* name = "ReduceLROnPlateau";
    double factor = 0.1, threshold = 1e-4, min_lr = 0, eps = 1e-8;
    Index patience = 10, cooldown = 0;
    bool maximize = false, absolute_threshold = false;

    bool has_best = false;
    double best = 0;
    Index num_bad_epochs = 0, cooldown_counter = 0;

    template <class Function>
    void for_each_setting(const Function& function) {
        function("factor", factor);
        function("threshold", threshold);
        function("min_lr", min_lr);
        function("eps", eps);
        function("patience", patience);
        function("cooldown", cooldown);
        function("maximize", maximize);
        function("absolute_threshold", absolute_threshold);
        function("has_best", has_best);
        function("best", best);
        function("num_bad_epochs", num_bad_epochs);
        function("cooldown_counter", cooldown_counter);
    }

    NABLA_LAZY void check() const {
        if (!(factor >= 0 && factor < 1 && threshold >= 0 && min_lr >= 0 && eps >= 0 && patience >= 0 && cooldown >= 0))
            fail<Error>("the factor must be in [0, 1), and no other option negative");
    }

    template <class X>
    For<double, X> next_lr(const Progress& now, const X& metric) {
        return next_lr(now, metric.item());
    }

    /// A metric that is not finite is no improvement.
    NABLA_LAZY double next_lr(const Progress& now, double metric) {
        const double margin = maximize ? threshold : -threshold;
        const double goal = absolute_threshold ? best + margin : best * (1 + margin);
        ++num_bad_epochs;
        if (is_finite_number(metric) && (!has_best || (maximize ? metric > goal : metric < goal))) {
            has_best = true;
            best = metric;
            num_bad_epochs = 0;
        }
        if (cooldown_counter > 0) {
            --cooldown_counter;
            num_bad_epochs = 0;
        }
        if (num_bad_epochs <= patience) return now.lr;
        cooldown_counter = cooldown;
        num_bad_epochs = 0;
        const double lower = now.lr * factor > min_lr ? now.lr * factor : min_lr;
        return now.lr - lower > eps ? lower : now.lr;
    }
};

} // namespace nabla::detail::bases
