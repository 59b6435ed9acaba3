// The last pass of `compile`. An operation on a few elements takes far longer to set up than to compute, so each run of
// them becomes one instruction, which holds a program of tiny steps (codes.hpp).
#pragma once

#include "lowering.hpp"

namespace nabla::detail {

/// Its attributes are this, and then the program. Unless the stack will do for the bases and the scratch area, a
/// further output is the memory for those.
struct alignas(double) TinyProgram {
    decltype(TinyMachine::steps) steps;
    TinyField results;
    TinyField bytes_on_stack;  ///< or 0
    TinyField constant_fields; ///< those of the Constant steps at its start

    static constexpr auto id = id_of_name("TinyProgram");

    /// The stack is in the cache, and no other thread uses it. A machine without vectors has little of it.
    static constexpr Index stack_bytes = has_vectors ? 16384 : 0;

    NABLA_LAZY static const Primitive& primitive() {
        static constexpr Primitive table = [] {
            Primitive made{"tiny_steps", nullptr, eval<>};
            made.checks_values = true;
            made.id = id;
            return made;
        }();
        return table;
    }

    static char* scratch_behind(char** end_of_bases) {
        return reinterpret_cast<char*>(end_of_bases) + (0 - reinterpret_cast<std::uintptr_t>(end_of_bases)) % 64;
    }

private:
    NABLA_LAZY static void eval(const Application& a) {
        const auto* const fields = static_cast<const TinyField*>(a.attributes.data);
        const auto program = from_fields<TinyProgram>(fields);
        alignas(char*) char stack[stack_bytes + 1];
        char* const memory = program.bytes_on_stack > 0 ? stack : body(a.outputs[program.results]).data;
        char** const bases = reinterpret_cast<char**>(memory);
        char** next = bases + 1;
        for (const Operand& input : a.inputs) *next++ = body(*input.tensor).data;
        for (TinyField i = 0; i < program.results; ++i) *next++ = body(a.outputs[i]).data;
        *bases = scratch_behind(next);
        program.steps(fields + fields_in<TinyProgram>, bases);
    }
};

template <class = void>
class TinyJoining {
public:
    explicit TinyJoining(Trace& trace) : trace_(trace), lowering_(trace) {}

    void run() {
        List<Instruction> instructions = std::move(trace_.instructions);
        survey(instructions);
        for (std::size_t position = 0; position < instructions.size(); ++position) {
            Instruction& instruction = instructions[position];
            DType dtype = DType::Bool;
            const auto rule = instruction.is_view ? nullptr : lowering_.rule_for(instruction, dtype);
            if (rule) {
                // With much more, the scratch area would crowd the weights out of the first cache.
                if (dtype != lowering_.writer.dtype || lowering_.writer.scratch_bytes() > 14336) close(position);
                if (members_.empty()) open(dtype);
                (lowering_.*rule)(instruction);
                has_checks_ |= instruction.primitive->checks_values;
                members_.push_back(std::move(instruction));
                continue;
            }
            // What does not depend on the run goes ahead of it, but errors keep their order.
            bool must_wait = has_checks_ && instruction.primitive->checks_values;
            for (const Use& input : instruction.inputs) must_wait |= lowering_.is_computed(input.value);
            if (must_wait && !instruction.is_view) close(position);
            (must_wait && instruction.is_view ? members_ : trace_.instructions).push_back(std::move(instruction));
        }
        close(instructions.size());
    }

private:
    void survey(const List<Instruction>& instructions) {
        last_reads_ = repeated<std::size_t>(trace_.values.size(), 0);
        const auto note = [&](ValueId id, std::size_t position) {
            if (id != no_value) last_reads_[lowering_.root_of(id)] = position;
        };
        for (std::size_t position = 0; position < instructions.size(); ++position) {
            const Instruction& instruction = instructions[position];
            if (instruction.is_view) continue;
            for (const Use& input : instruction.inputs) note(input.value, position);
            DType dtype = DType::Bool;
            if (!lowering_.rule_for(instruction, dtype) || instruction.outputs[0] == no_value) continue;
            for (const Index extent : shape_of(trace_[instruction.outputs[0]]))
                is_wide_ |= extent * size_of(dtype) > 32;
        }
        for (const Use& output : trace_.outputs) note(output.value, instructions.size());
        for (const Write& write : trace_.writes) note(write.value, instructions.size());
    }

    void open(DType dtype) {
        const TinyMachine machine = with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            return is_wide_ ? widest_call<TinyMachine, T>() : simd_call<TinyMachine, T>();
        });
        steps_ = machine.steps;
        lowering_.writer.start(dtype, machine.width);
    }

    /// Ends the run before the instruction at this position.
    NABLA_NOINLINE void close(std::size_t position) {
        if (members_.empty()) return;
        Instruction joined{&TinyProgram::primitive(), "tiny_steps", members_[0].call};
        for (const Instruction& member : members_) {
            if (member.is_view) continue;
            joined.fused.push_back(member.name);
            for (const ValueId id : member.outputs) {
                if (id == no_value) continue;
                if (last_reads_[id] >= position) {
                    joined.outputs.push_back(id);
                    const TinyCode code =
                        body(trace_[id]).dtype == DType::Bool ? TinyCode::StoreFlags : TinyCode::Store;
                    const auto base = static_cast<TinyField>(lowering_.outside.size() + joined.outputs.size());
                    lowering_.writer.store(code, base, shape_of(trace_[id]), lowering_.places_of({id}));
                }
                lowering_.define(id, {});
            }
        }
        joined.inputs = lowering_.take_inputs();
        // A lone elementwise operation is no faster as a program.
        const bool pays = joined.fused.size() > 1 || !members_[0].primitive->is_elementwise;
        if (pays) add_program(std::move(joined));
        for (Instruction& member : members_)
            if (!pays || (member.is_view && last_reads_[lowering_.root_of(member.outputs[0])] >= position))
                trace_.instructions.push_back(std::move(member));
        members_.clear();
        has_checks_ = false;
    }

    void add_program(Instruction joined) {
        const auto bases = static_cast<Index>(1 + joined.inputs.size() + joined.outputs.size());
        const Index bytes = bases * Index{sizeof(char*)} + 64 + lowering_.writer.scratch_bytes(); // 64 to align it
        const bool is_on_stack = bytes <= TinyProgram::stack_bytes && !joined.outputs.empty();
        const List<TinyField> steps = lowering_.writer.finish();
        TinyProgram program{steps_, static_cast<TinyField>(joined.outputs.size()),
                            static_cast<TinyField>(is_on_stack ? bytes : 0), 0};
        while (steps[to_size(program.constant_fields)] == TinyField(TinyCode::Constant))
            program.constant_fields +=
                2 + lowering_.writer.width * static_cast<int>(size_of(lowering_.writer.dtype)) / 4;
        List<TinyField> fields;
        append_fields(fields, program);
        for (const TinyField field : steps) fields.push_back(field);
        joined.set_attributes({fields.begin(), fields.size() * sizeof(TinyField)});
        if (!is_on_stack) {
            const Tensor memory = placeholders_.make(Spec(divide_up(bytes, 8), DType::I64), {});
            joined.outputs.push_back(trace_.add_value(memory, Value::Source::Instruction));
        }
        trace_.instructions.push_back(std::move(joined));
    }

    Trace& trace_;
    TinyLowering<> lowering_;
    Placeholders<> placeholders_{"compile"};
    List<std::size_t> last_reads_; ///< for each root, not counting the making of views
    bool is_wide_ = false;         ///< AVX-512 has longer latencies, so it is only for rows that need it

    // Of the open run.
    List<Instruction> members_; ///< with the views of what they compute
    decltype(TinyMachine::steps) steps_ = nullptr;
    bool has_checks_ = false;
};

NABLA_LAZY void join_tiny_steps([[maybe_unused]] Trace& trace) {
    if constexpr (tiny_elements > 0) TinyJoining<>(trace).run();
}

} // namespace nabla::detail
