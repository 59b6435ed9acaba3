// A trace that has been made ready to run, again and again, on Tensors.
//
// It is optimized, and cut in three. What depends on constants alone is computed at once. What depends on weights too
// is computed ahead of the calls (plan/ahead.hpp). The rest are the steps of a call: plan/layout.hpp finds memory for
// them, and plan/frame.hpp runs them.
#pragma once

#include "optimize.hpp"
#include "plan/ahead.hpp"
#include "plan/frame.hpp"

namespace nabla::detail {

enum class PlanKind : std::uint8_t {
    Whole,
    Fallback, ///< for when the weights change too often to compute anything from them ahead
    OnTape,   ///< one of the two passes of a node
};

/// Any number of threads may run a plan at once. It keeps its memory in the allocator in which it was made, and takes
/// the results from the caller's.
template <class = void>
class Plan : Pinned {
    struct Caller;

public:
    /// Work that depends only on constants and on inputs that are marked `is_steady` is done ahead of the calls.
    explicit Plan(Trace trace, Shared<Commons<>> commons = {}, PlanKind kind = PlanKind::Whole)
        : commons_(commons ? std::move(commons) : Shared<Commons<>>::make()), input_count_(trace.inputs.size()),
          kind_(kind), steps_(std::move(trace)) {
        const Override<Tracer*> unheard(Tracer::current, nullptr);
        steps_.captured = {};
        steps_.assumptions = {};
        bool has_steady_input = false;
        for (const ValueId id : steps_.inputs) has_steady_input |= steps_.values[id].is_steady;
        if (has_steady_input) as_traced_ = steps_;
        allocates_as_it_goes_ = kind == PlanKind::OnTape && has_large_steps();
        optimize(steps_);
        fold_constants();
        if (has_steady_input) split_off_ahead();
        if (!has_work_ahead()) as_traced_ = {};
        drop_unused_values();
        if (!allocates_as_it_goes_) layout_ = LayoutPlanner<>(steps_).plan();
    }

    /// The trace's outputs, and then what it writes.
    std::size_t result_count() const { return steps_.outputs.size() + steps_.writes.size(); }

    /// Each input must have the shape, dtype and device that was traced, and the strides too, on the axes that are
    /// longer than 1. Each result has them in turn, so it can be the input of another plan. `results` are undefined,
    /// and after an error some may hold anything.
    NABLA_NOINLINE void run(const Tensor* const* inputs, Tensor* results, const Donor* donor = nullptr) const {
        const Override<Tracer*> unheard(Tracer::current, nullptr);
        Seat(*this).run(inputs, results, donor);
    }

    /// The memory of one caller. Whoever calls again and again can keep it, and is spared a lock each time.
    class Seat {
    public:
        explicit Seat(const Plan& plan) : plan_(plan), caller_(plan.callers_) {}

        /// Outside any trace.
        NABLA_INLINE void run(const Tensor* const* inputs, Tensor* results, const Donor* donor) const {
            plan_.run_for(*caller_, inputs, results, donor);
        }

    private:
        const Plan& plan_;
        typename PerCaller<Caller>::Lease caller_;
    };

    /// It may free an input early, or write over it, if nobody else holds that.
    List<Tensor> run(List<Tensor> inputs) const {
        if (allocates_as_it_goes_ && !has_work_ahead()) {
            const Override<Tracer*> unheard(Tracer::current, nullptr);
            return run_unplanned(steps_, std::move(inputs));
        }
        List<const Tensor*> addresses;
        addresses.reserve(inputs.size());
        for (const Tensor& input : inputs) addresses.push_back(&input);
        List<Tensor> results = repeated<Tensor>(result_count(), {});
        run(addresses.begin(), results.begin());
        return results;
    }

    /// Its inputs are the plan's, and then the outputs of `ahead()`. The two number their values alike.
    const Trace& steps() const { return steps_; }
    const Trace& ahead() const { return ahead_; }

    /// It is empty for a plan that allocates as it goes, as one on a device does.
    const Layout& layout() const { return layout_; }

private:
    /// Work ahead takes about so many calls to pay off. If the weights change sooner `patience` times in a row, they
    /// are being trained, and `fallback_` serves the calls until they rest.
    static constexpr int calls_to_pay_off = 16;
    static constexpr int patience = 3;

    struct Caller {
        Frame<> frame;
        Shared<AheadValues> ahead;
    };

    NABLA_INLINE void run_for(Caller& caller, const Tensor* const* inputs, Tensor* results, const Donor* donor) const {
        if (has_work_ahead()) {
            const bool is_ready = (caller.ahead && is_current(*caller.ahead, inputs)) || catch_up(caller, inputs);
            if (!is_ready) return fallback_->run(inputs, results, donor);
            count_call(*caller.ahead);
        }
        if (allocates_as_it_goes_) return run_allocating(caller, inputs, results);
        if (!caller.frame.is_built()) build_frame(caller);
        if (layout_.block_bytes > 0) run_with_block(caller.frame, inputs, results, donor);
        else caller.frame.run(inputs, results, donor);
    }

    NABLA_NOINLINE void run_with_block(Frame<>& frame, const Tensor* const* inputs, Tensor* results,
                                       const Donor* donor) const {
        const PerCaller<Tensor>::Lease block(commons_->blocks);
        frame.use_block(large_enough(*block));
        frame.run(inputs, results, donor);
    }

    bool has_work_ahead() const { return !ahead_.instructions.empty(); }

    /// A block, and all results, are there from the first step to the last. But a backward pass has most to hold at its
    /// start and most to give at its end, so it needs far less if each step allocates. That costs a large step nothing.
    bool has_large_steps() const {
        Index steps = 0, kibibytes = 0;
        for (const Instruction& instruction : steps_.instructions) {
            if (instruction.is_view) continue;
            ++steps;
            for (const ValueId id : instruction.outputs)
                if (id != no_value) kibibytes += byte_count_of(steps_[id]) / 1024;
        }
        return kibibytes > 8 * steps;
    }

    void fold_constants() {
        const Trace early = split_off(steps_, steady_values(steps_, false));
        const List<Tensor> values = commons_->compute(early, {});
        for (std::size_t i = 0; i < values.size(); ++i)
            steps_.values[early.outputs[i].value] = {values[i], Value::Source::Constant};
    }

    void split_off_ahead() {
        ahead_ = split_off(steps_, steady_values(steps_));
        for (std::size_t i = 0; i < input_count_ && watched_.size() < ahead_.inputs.size(); ++i)
            if (steps_.inputs[i] == ahead_.inputs[watched_.size()]) watched_.push_back(i);
        for (const Use& output : ahead_.outputs) steps_.inputs.push_back(output.value);
        if (!has_work_ahead()) ahead_ = {};
    }

    /// The passes leave behind the placeholders of all that they have replaced.
    void drop_unused_values() {
        for (Trace* const trace : {&ahead_, &steps_}) {
            List<bool> is_used = read_values(*trace);
            for (const ValueId id : trace->inputs) is_used[id] = true;
            for (const Instruction& instruction : trace->instructions)
                for (const ValueId id : instruction.outputs)
                    if (id != no_value) is_used[id] = true;
            for (ValueId id = 0; id < is_used.size(); ++id) {
                if (!is_used[id]) trace->values[id].tensor.close();
                allocates_as_it_goes_ |= !device_of((*trace)[id]).is_cpu();
            }
        }
    }

    bool is_current(const AheadValues& ahead, const Tensor* const* inputs) const {
        const std::size_t* stamp = ahead.stamps.begin();
        for (const std::size_t input : watched_)
            if (body(*inputs[input]).stamp.load() != *stamp++) return false;
        return true;
    }

    static void count_call(AheadValues& ahead) {
        if (const int calls = ahead.calls.load(); calls < calls_to_pay_off) ahead.calls.store(calls + 1);
    }

    /// Gives the caller the values for the present weights, or returns false if `fallback_` is to serve this call.
    NABLA_NOINLINE bool catch_up(Caller& caller, const Tensor* const* inputs) const {
        const Locked locked(lock_);
        const AllocateFrom allocator(home_);
        caller.ahead = {};
        if (!latest_ || !is_current(*latest_, inputs)) note_change(inputs);
        if (!latest_->is_computed) {
            if (losses_ == patience && latest_->calls.load() < calls_to_pay_off) {
                count_call(*latest_);
                return false;
            }
            List<Tensor> weights;
            for (const std::size_t input : watched_) weights.push_back(*inputs[input]);
            latest_->values = commons_->compute(ahead_, weights);
            latest_->is_computed = true;
        }
        caller.ahead = latest_;
        caller.frame.use_ahead(latest_->values.begin());
        return true;
    }

    void note_change(const Tensor* const* inputs) const {
        Shared<AheadValues> next = Shared<AheadValues>::make();
        next->stamps.reserve(watched_.size());
        for (const std::size_t input : watched_) next->stamps.push_back(stamp_of(*inputs[input]));
        const int losses = latest_ && latest_->calls.load() < calls_to_pay_off ? std::min(losses_ + 1, patience) : 0;
        if (losses == patience && !fallback_) make_fallback(*next);
        losses_ = losses;
        latest_ = std::move(next);
    }

    /// A plan that does not count on the inputs that have just changed. Its own fallback counts on none.
    void make_fallback(const AheadValues& next) const {
        Trace trace = as_traced_;
        for (std::size_t i = 0; i < watched_.size(); ++i)
            if (next.stamps[i] != latest_->stamps[i] || next.stamps[i] == no_stamp)
                trace.values[trace.inputs[watched_[i]]].is_steady = false;
        for (Value& value : trace.values) value.is_steady &= kind_ != PlanKind::Fallback;
        fallback_ = Shared<Plan>::make(std::move(trace), commons_, PlanKind::Fallback);
        as_traced_ = {};
    }

    /// Not what goes to a leaf or a gradient, which is soon written in place and should have no other owner then.
    std::size_t recycled_results() const {
        Index bytes = 0;
        for (const PlannedResult& result : layout_.results)
            if (result.allocated != no_value) bytes += byte_count_of(steps_[result.allocated]);
        return kind_ == PlanKind::OnTape || bytes > ResultSource::most_bytes ? 0 : steps_.outputs.size();
    }

    NABLA_NOINLINE void build_frame(Caller& caller) const {
        const CallSite site("compile");
        const AllocateFrom allocator(home_);
        caller.frame = Frame<>(steps_, layout_, input_count_, recycled_results());
        if (caller.ahead) caller.frame.use_ahead(caller.ahead->values.begin());
    }

    const Tensor& large_enough(Tensor& block) const {
        if (block.defined() && shape_of(block).numel() >= layout_.block_bytes) return block;
        const CallSite site("compile");
        const AllocateFrom allocator(home_);
        block.close();
        return block = uninitialized(layout_.block_bytes, DType::U8);
    }

    NABLA_NOINLINE void run_allocating(const Caller& caller, const Tensor* const* inputs, Tensor* results) const {
        List<Tensor> values;
        for (std::size_t i = 0; i < steps_.inputs.size(); ++i)
            values.push_back(i < input_count_ ? *inputs[i] : caller.ahead->values[i - input_count_]);
        for (Tensor& result : run_unplanned(steps_, std::move(values))) *results++ = std::move(result);
    }

    Arena* home_ = current_arena;
    Shared<Commons<>> commons_;
    std::size_t input_count_;
    PlanKind kind_;
    bool allocates_as_it_goes_ = false;
    Trace steps_;
    Trace ahead_;
    List<std::size_t> watched_; ///< the position of each input of `ahead_` among ours
    Layout layout_;
    mutable PerCaller<Caller> callers_;

    mutable SpinLock lock_; ///< for all that follows
    mutable Shared<AheadValues> latest_;
    mutable int losses_ = 0; ///< how many states of the weights in a row went before their work had paid off
    mutable Trace as_traced_;
    mutable Shared<Plan> fallback_;
};

} // namespace nabla::detail
