// The short way through a plan whose only step is a program of tiny steps, as that of a filter or a recurrent cell is.
#pragma once

#include "../plan/layout.hpp"
#include "join.hpp"

namespace nabla::detail {

/// It hands the program the addresses of its tensors, with no headers between. It also keeps the scratch area from
/// call to call, so the constants are put there only once.
template <class = void>
class TinyCall {
public:
    /// The inputs from `first_ahead` on are those that `use_ahead` gives.
    static std::optional<TinyCall> of(const Trace& trace, const Layout& layout, std::size_t first_ahead) {
        const Instruction* only = nullptr;
        for (const Instruction& instruction : trace.instructions)
            if (!instruction.is_view && std::exchange(only, &instruction)) return {};
        if (!only || only->primitive->id != TinyProgram::id || layout.block_bytes > 0) return {};
        const auto* const fields = static_cast<const TinyField*>(only->attributes().data);
        if (from_fields<TinyProgram>(fields).bytes_on_stack == 0) return {};

        TinyCall call(fields);
        char** base = call.bases_.data() + 1;
        for (const Use& input : only->inputs) {
            const Location& place = layout.places[input.value];
            if (place.home == Location::Home::Constant) *base++ = body(trace[place.number]).data;
            else if (place.number < first_ahead) call.inputs_.push_back({base++, place.number});
            else call.ahead_.push_back({base++, place.number - first_ahead});
        }
        for (const ValueId output : only->outputs) call.results_.push_back({base++, layout.places[output].number});
        call.bases_[0] = TinyProgram::scratch_behind(base);
        return call;
    }

    void use_ahead(const Tensor* values) const {
        for (const auto& [base, number] : ahead_) *base = body(values[number]).data;
    }

    NABLA_INLINE void run(const Tensor* const* inputs, const Tensor* results) {
        for (const auto& [base, number] : inputs_) *base = body(*inputs[number]).data;
        for (const auto& [base, number] : results_) *base = body(results[number]).data;
        program_.steps(std::exchange(start_, after_constants_), bases_.data());
    }

private:
    struct Binding {
        char** base;
        std::size_t number;
    };

    explicit TinyCall(const TinyField* fields)
        : program_(from_fields<TinyProgram>(fields)), start_(fields + fields_in<TinyProgram>),
          after_constants_(start_ + program_.constant_fields),
          bases_(divide_up(Index{program_.bytes_on_stack}, Index{sizeof(char*)})) {}

    TinyProgram program_;
    const TinyField* start_;
    const TinyField* after_constants_;
    Workspace<char*> bases_; ///< and then the scratch area
    List<Binding> inputs_, ahead_, results_;
};

} // namespace nabla::detail
