// What all learning-rate schedules share: the way to their optimizer, the count of steps, and their saved state.
#pragma once

#include "optimizer.hpp"

namespace nabla::detail::bases {

/// Where a schedule stands when its rule is asked for the next rate.
struct Progress {
    Index epoch;       ///< the number of steps, with this one
    double lr;         ///< the optimizer's rate so far
    double initial_lr; ///< its rate before it had any scheduler
};

/// The defaults of a scheduler's `Rule`. A rule also has a `name`, `check()`, `next_lr(progress)` and
/// `for_each_setting(function)`, which calls `function(name, member)` for all that is to be saved.
struct ScheduleRule {
    /// The rate before the first step, from the one that the optimizer had.
    static double first_lr(double lr) { return lr; }

    /// The optimizer's momentum at this step, or a negative number to leave it alone.
    static double momentum(Index) { return -1; }
};

/// Sets the rate of one optimizer, wherever that is moved. Once it is destroyed, any use of this is an Error.
template <class Rule>
class Scheduler {
public:
    /// The optimizer's rate.
    [[nodiscard]] double lr() const {
        const Call call(Rule::name);
        return optimizer().lr();
    }

    /// The number of steps so far.
    [[nodiscard]] std::int64_t last_epoch() const { return epoch_; }

    /// Follows the optimizer's `step`, or a whole epoch of them. Only ReduceLROnPlateau takes a metric.
    template <class... Metric>
    auto step(Metric... metric) -> decltype(void(std::declval<Rule&>().next_lr(Progress(), metric...))) {
        const Call call(Rule::name);
        Rule rule = rule_;
        const double rate = rule.next_lr({epoch_ + 1, optimizer().lr(), initial_lr_}, metric...);
        move_to(epoch_ + 1, rate, rule);
    }

    /// The settings, the progress and the optimizer's rate.
    [[nodiscard]] TensorMap state_dict(std::string_view prefix = "") const {
        const Call call("state_dict");
        TensorMap map{{"lr", setting_tensor(lr())},
                      {"initial_lr", setting_tensor(initial_lr_)},
                      {"last_epoch", setting_tensor(epoch_)}};
        Rule(rule_).for_each_setting(
            [&](const char* name, auto setting) { map.emplace(name, setting_tensor(setting)); });
        return with_prefix(prefix, map);
    }

    /// Takes all of a state or none. It sets the optimizer's rate too, so either of the two may be loaded first.
    void load_state_dict(const TensorMap& map, std::string_view prefix = "") {
        const Call call("load_state_dict");
        SavedState<> saved(map, prefix);
        Rule rule = rule_;
        saved.expect("initial_lr", {});
        saved.expect("last_epoch", {});
        rule.for_each_setting([&](const char* name, auto) { saved.expect(name, {}); });
        const double rate = saved.finish(), initial = saved.floats("initial_lr").item();
        rule.for_each_setting([&](const char* name, auto& setting) { saved.read_setting(name, setting); });
        rule.check();
        Optimizer::require_rate(initial);
        move_to(saved.count("last_epoch"), rate, rule);
        initial_lr_ = Scheduled::link_in(link_).initial_lr = initial;
    }

protected:
    template <class Kind>
    Scheduler(Kind& target, const Rule& rule) : rule_(rule) {
        static_assert(std::is_base_of_v<Optimizer, Kind> && !std::is_const_v<Kind>, "a scheduler changes an optimizer");
        const Call call(Rule::name);
        rule.check();
        Optimizer& base = target;
        if (!base.link_.defined()) {
            const AllocateFrom allocator(base.leaf(0).home); // which outlives the optimizer
            base.link_ = uninitialized(sizeof(Scheduled::Link), DType::U8);
            new (elements<char>(base.link_)) Scheduled::Link{&base, base.lr()};
        }
        link_ = base.link_;
        initial_lr_ = Scheduled::link_in(link_).initial_lr;
        set_momentum_ = momentum_setter(&target);
        move_to(0, rule_.first_lr(base.lr()), rule);
    }

private:
    using MomentumSetter = void (*)(Optimizer&, double);

    static MomentumSetter momentum_setter(const Optimizer*) { return nullptr; }

    template <class Method>
    static MomentumSetter momentum_setter(const ElementwiseOptimizer<Method>*) {
        return [](Optimizer& target, double momentum) {
            static_cast<ElementwiseOptimizer<Method>&>(target).set_momentum(momentum);
        };
    }

    Optimizer& optimizer() const {
        if (!link_.defined()) fail<Error>("the scheduler has been moved from");
        Scheduled* const place = Scheduled::link_in(link_).optimizer;
        if (!place) fail<Error>("its optimizer has been destroyed or replaced");
        return static_cast<Optimizer&>(*place);
    }

    /// All that can fail comes first.
    void move_to(Index epoch, double rate, const Rule& rule) {
        refuse_in_trace(Rule::name);
        Optimizer& target = optimizer();
        Optimizer::require_rate(rate);
        if (const double momentum = rule.momentum(epoch); momentum >= 0) {
            if (!set_momentum_) fail<Error>("the optimizer has no momentum; pass cycle_momentum(false)");
            set_momentum_(target, momentum);
        }
        target.lr_ = rate;
        epoch_ = epoch;
        rule_ = rule;
    }

    Rule rule_;
    Tensor link_;
    MomentumSetter set_momentum_ = nullptr;
    Index epoch_ = 0;
    double initial_lr_ = 0;
};

} // namespace nabla::detail::bases
