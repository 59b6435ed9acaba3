// The applications of a trace, built once. A call only tells their tensors where the elements are this time, and then
// goes from one `eval` to the next.
#pragma once

#include "../tiny/direct.hpp"
#include "recycling.hpp"

namespace nabla::detail {

/// `donor(i, result)` may make `result` input `i` itself, if that may be overwritten.
using Donor = Callback<std::size_t, Tensor&>;

/// It serves one call at a time, on the CPU. The trace and the layout must outlive it.
template <class = void>
class Frame {
public:
    Frame() = default;

    /// The inputs from `first_ahead` on are those that `use_ahead` gives. The first `recycled` results may be filled
    /// again by later calls.
    Frame(const Trace& trace, const Layout& layout, std::size_t first_ahead, std::size_t recycled)
        : trace_(&trace), layout_(&layout), first_ahead_(first_ahead) {
        if constexpr (tiny_elements > 0) tiny_ = TinyCall<>::of(trace, layout, first_ahead);
        if (!tiny_) add_steps(trace);
        for (std::size_t i = 0; i < layout.results.size(); ++i) {
            const auto [value, allocated, input] = layout.results[i];
            if (input != no_value) updates_.push_back(i);
            else if (allocated != no_value) allocations_.push_back({i, {body(trace[allocated]), i < recycled}});
            if (allocated != value) shared_results_.push_back(i);
        }
    }

    bool is_built() const { return trace_ != nullptr; }

    /// They must stay alive until others are given.
    void use_ahead(const Tensor* values) {
        ahead_ = values;
        if (tiny_) tiny_->use_ahead(values);
        for (const Binding& binding : in_ahead_) binding.point_into(values[binding.number]);
    }

    void use_block(const Tensor& block) {
        if (std::exchange(block_, body(block).data) == body(block).data) return;
        for (const Binding& binding : in_block_) binding.point_into(block);
    }

    NABLA_INLINE void run(const Tensor* const* inputs, Tensor* results, const Donor* donor) {
        for (Allocation& result : allocations_) new (results + result.position) Tensor(result.source.next());
        if (tiny_elements > 0 && tiny_) tiny_->run(inputs, results);
        else run_steps(inputs, results, donor);
        if (!shared_results_.empty()) make_shared_results(inputs, results);
    }

private:
    using Home = Location::Home;

    struct PlannedStep {
        void (*eval)(const Application&);
        const char* call;
        Application application;
    };

    struct Binding {
        Body* header;
        std::size_t number;
        Index offset;

        void point_into(const Tensor& home) const {
            const Body& from = body(home);
            Body& to = *header;
            to.data = from.data + offset;
            to.borrowed = from.borrowed;
        }
    };

    struct Allocation {
        std::size_t position;
        ResultSource source;
    };

    struct Headers {
        List<Tensor> of_value;
        List<ValueId> by_hash; ///< the latest value that got a header, for each hash of a place
    };

    NABLA_NOINLINE void run_steps(const Tensor* const* inputs, Tensor* results, const Donor* donor) const {
        for (const Binding& binding : in_inputs_) binding.point_into(*inputs[binding.number]);
        if (!updates_.empty()) start_from_inputs(inputs, results, donor);
        for (const Binding& binding : in_results_) binding.point_into(results[binding.number]);
        for (const PlannedStep& step : steps_) {
            const CallSite site(step.call);
            step.eval(step.application);
        }
    }

    void add_steps(const Trace& trace) {
        std::size_t inputs = 0, outputs = 0;
        for (const Instruction& instruction : trace.instructions) {
            inputs += instruction.is_view ? 0 : instruction.inputs.size();
            outputs += instruction.is_view ? 0 : instruction.outputs.size();
        }
        operands_.reserve(inputs); // the steps point into both lists
        tensors_.reserve(inputs + outputs);
        Headers headers{repeated<Tensor>(trace.values.size(), {}), repeated(trace.values.size(), no_value)};
        for (const Instruction& instruction : trace.instructions)
            if (!instruction.is_view) add_step(instruction, headers);
    }

    void add_step(const Instruction& instruction, Headers& headers) {
        const Inputs inputs{operands_.end(), static_cast<int>(instruction.inputs.size())};
        for (const Use& use : instruction.inputs) {
            tensors_.push_back(header_for(use.value, headers));
            operands_.push_back(use.is_number ? Operand() : Operand(tensors_.back()));
            operands_.back().number = use.number;
        }
        Tensor* const outputs = tensors_.end();
        for (const ValueId id : instruction.outputs) tensors_.push_back(header_for(id, headers));
        const Primitive& primitive = *instruction.primitive;
        steps_.push_back({primitive.eval,
                          instruction.call,
                          {primitive, instruction.attributes(), inputs, outputs, instruction.name}});
    }

    /// A step sees that it works in place by the header that its input and output share. Other values that look alike
    /// share one too, so that an unrolled loop goes over the same few.
    NABLA_NOINLINE Tensor header_for(ValueId id, Headers& headers) {
        if (id == no_value) return {};
        Tensor& header = headers.of_value[id];
        const Location& place = layout_->places[id];
        if (place.overwrites != no_value) header = headers.of_value[place.overwrites];
        if (header.defined()) return header;

        const Body& x = body((*trace_)[id]);
        const std::size_t hash = static_cast<std::size_t>(place.offset / 4 + 31 * x.shape.rank()) + 97 * place.number +
                                 static_cast<std::size_t>(x.shape.numel());
        const ValueId earlier = std::exchange(headers.by_hash[hash % headers.by_hash.size()], id);
        if (earlier != no_value && look_alike(earlier, id)) return header = headers.of_value[earlier];

        // Kernels tell a broadcast from a view that has more elements than its base.
        const bool is_view = x.strides != contiguous_strides(x.shape);
        header = new_tensor(is_view ? Shape(distinct_elements(x)) : x.shape, x.dtype, 0);
        if (is_view) header = view(header, x.shape, x.strides);
        const Binding binding{Access::body(header), place.number, place.offset};
        if (place.home == Home::Constant) binding.point_into((*trace_)[place.number]);
        else if (place.home == Home::Block) in_block_.push_back(binding);
        else if (place.home == Home::Result) in_results_.push_back(binding);
        else if (place.number < first_ahead_) in_inputs_.push_back(binding);
        else in_ahead_.push_back({binding.header, place.number - first_ahead_, place.offset});
        return header;
    }

    static Index distinct_elements(const Body& x) {
        Index count = 1;
        for (int axis = 0; axis < x.shape.rank(); ++axis) count *= x.strides[axis] == 0 ? 1 : x.shape[axis];
        return count;
    }

    bool look_alike(ValueId a, ValueId b) const {
        const Location &here = layout_->places[a], &there = layout_->places[b];
        const Body &x = body((*trace_)[a]), &y = body((*trace_)[b]);
        return here.home == there.home && here.number == there.number && here.offset == there.offset &&
               x.dtype == y.dtype && x.shape == y.shape && x.strides == y.strides;
    }

    NABLA_NOINLINE void start_from_inputs(const Tensor* const* inputs, Tensor* results, const Donor* donor) const {
        const CallSite site("compile");
        for (const std::size_t i : updates_) {
            const std::size_t input = layout_->results[i].input;
            if (donor) (*donor)(input, results[i]);
            if (!results[i].defined()) results[i] = copy_of(*inputs[input], body(*inputs[input]).dtype);
        }
    }

    static bool is_in_other_arena(const Body& x) { return x.block.arena() && x.block.arena() != current_arena; }

    /// Those that show an input, a constant or the memory of a result. That one comes before them, so it is made last.
    NABLA_NOINLINE void make_shared_results(const Tensor* const* inputs, Tensor* results) const {
        const CallSite site("compile");
        for (std::size_t i = shared_results_.size(); i-- > 0;) {
            const ValueId id = layout_->results[shared_results_[i]].value;
            const Location& place = layout_->places[id];
            const bool is_argument = place.home == Home::Input && place.number < first_ahead_;
            Tensor base = is_argument                  ? *inputs[place.number]
                          : place.home == Home::Input  ? ahead_[place.number - first_ahead_]
                          : place.home == Home::Result ? results[place.number]
                                                       : (*trace_)[place.number];
            const Body& x = body((*trace_)[id]);
            Index offset = place.offset / size_of(x.dtype);
            // A result may outlive the Arena of the plan, so it gets a copy of the range of memory that it shows.
            if (!is_argument && (is_in_other_arena(body(base)) || is_in_other_arena(owner_of(base)))) {
                Index low = 0, high = 0;
                for (int axis = 0; axis < x.shape.rank() && x.shape.numel() > 0; ++axis)
                    (x.strides[axis] < 0 ? low : high) += (x.shape[axis] - 1) * x.strides[axis];
                base = copy_of(view(base, Shape(x.shape.numel() > 0 ? high - low + 1 : 0), {1}, offset + low), x.dtype);
                offset = -low;
            }
            if (offset != 0 || x.shape != shape_of(base) || x.strides != body(base).strides) {
                base = view(base, x.shape, x.strides, offset);
                Access::body(base)->borrowed |= !x.contiguous; // its elements may overlap, so it must not be written
            }
            results[shared_results_[i]] = std::move(base);
        }
    }

    const Trace* trace_ = nullptr;
    const Layout* layout_ = nullptr;
    std::size_t first_ahead_ = 0;
    const Tensor* ahead_ = nullptr;
    const char* block_ = nullptr;
    List<Allocation> allocations_;
    std::optional<TinyCall<>> tiny_; ///< in place of the steps and their bindings
    List<Binding> in_inputs_, in_results_, in_ahead_, in_block_;
    List<PlannedStep> steps_;
    List<std::size_t> updates_; ///< the results that begin as inputs
    List<std::size_t> shared_results_;
    List<Operand> operands_;
    List<Tensor> tensors_;
};

} // namespace nabla::detail
