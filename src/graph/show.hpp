// The traces of a compiled function as text, to read or for Graphviz.
#pragma once

#include "../autodiff/dot.hpp"
#include "cache.hpp"

namespace nabla::detail {

/// Each input and step is an item that reads like a line of a program, "v2 = mul(v1, 2)": a row of a table, or a box.
template <class = void>
class CacheWriter {
public:
    explicit CacheWriter(bool is_dot) : is_dot_(is_dot) {}

    std::string text(const List<Cache<>::Entry>& entries) {
        if (is_dot_) text_ = dot_opening;
        else text_ = "compiled function with " + counted(entries.size(), "trace");
        for (std::size_t i = 0; i < entries.size(); ++i) {
            entry_ = &*entries[i];
            entry_->for_each_plan([&](const char* part, const Plan<>& plan) {
                is_backward_ = std::string_view(part) == "backward";
                write_plan("trace " + std::to_string(i + 1) + (*part ? ", " : "") + part, plan);
            });
        }
        return text_ += is_dot_ ? "}\n" : "";
    }

private:
    static constexpr std::size_t most_listed = 8;
    static constexpr const char* ahead_colour = "#fef3c7";
    static constexpr const char* result_colour = "#dcfce7";

    static std::string counted(std::size_t count, const char* thing) {
        return std::to_string(count) + " " + thing + (count == 1 ? "" : "s");
    }

    static std::string name_of(ValueId id) { return id == no_value ? "none" : "v" + std::to_string(id); }

    static std::string kind_of(const Tensor& x) {
        Message kind;
        kind.add(body(x).dtype, " ", shape_of(x));
        if (!device_of(x).is_cpu()) kind.add(" on ", device_of(x));
        return kind.c_str();
    }

    void write_plan(std::string title, const Plan<>& plan) {
        const Trace &steps = plan.steps(), &ahead = plan.ahead();
        std::size_t step_count = 0, ahead_bytes = 0;
        for (const Instruction& instruction : steps.instructions) step_count += instruction.is_view ? 0 : 1;
        for (const Use& output : ahead.outputs) ahead_bytes += to_size(byte_count_of(ahead[output.value]));
        title += (entry_->was_recording ? ": " : ", under NoGrad: ") + counted(step_count, "step");
        if (!plan.layout().places.empty())
            title += ", a block of " + counted(to_size(plan.layout().block_bytes), "byte");
        if (ahead_bytes > 0) title += ", " + counted(ahead_bytes, "byte") + " computed ahead";
        if (is_dot_) text_ += "  subgraph cluster" + std::to_string(++box_count_) + " {\n  label=\"" + title + "\";\n";
        else text_ += "\n\n" + title;

        boxes_ = repeated<std::size_t>(steps.values.size(), 0);
        write_inputs(plan);
        if (!ahead.instructions.empty()) write_heading("ahead of the calls, and again when a weight has changed");
        for (const Instruction& instruction : ahead.instructions) write_step(ahead, instruction, {}, ahead_colour);
        if (!steps.instructions.empty()) write_heading("steps");
        for (const Instruction& instruction : steps.instructions)
            write_step(steps, instruction, plan.layout(), nullptr);
        write_heading("results");
        for (std::size_t i = 0; i < plan.result_count(); ++i) {
            const bool is_output = i < steps.outputs.size();
            const ValueId id = is_output ? steps.outputs[i].value : steps.writes[i - steps.outputs.size()].value;
            std::string role = is_output ? "result " + std::to_string(i)
                                         : "written to " + capture_name(steps.writes[i - steps.outputs.size()].leaf);
            if (is_backward_) role += ", a gradient";
            else if (is_output && i >= entry_->output_count) role += ", saved for the backward pass";
            write_item(name_of(id), kind_of(steps[id]), role, result_colour);
            write_edge(id);
        }
        if (is_dot_) text_ += "  }\n";
    }

    std::string capture_name(std::size_t i) const {
        if (Assumptions<>::of(entry_->trace).generator_at(i)) return "a random generator";
        const GradFn node = entry_->trace.captured[i].grad_fn();
        return node.label().empty() ? "captured leaf " + std::to_string(i) : std::string(node.label());
    }

    void write_inputs(const Plan<>& plan) {
        const Trace& steps = plan.steps();
        write_heading("inputs");
        const std::size_t arguments = entry_->kinds.size();
        for (std::size_t i = 0; i + plan.ahead().outputs.size() < steps.inputs.size(); ++i) {
            const std::string role = is_backward_    ? "saved, or the gradient of a result"
                                     : i < arguments ? "argument " + std::to_string(i)
                                                     : capture_name(i - arguments);
            write_item(name_of(steps.inputs[i]), kind_of(steps[steps.inputs[i]]), role, dot_leaf_colour);
            boxes_[steps.inputs[i]] = box_count_;
        }
        for (const Trace* const trace : {&plan.ahead(), &steps}) {
            for (ValueId id = 0; id < trace->values.size(); ++id) {
                if (!trace->is_constant(id) || !(*trace)[id].defined() || boxes_[id] != 0) continue;
                write_item(name_of(id), kind_of((*trace)[id]), "constant", dot_constant_colour);
                boxes_[id] = box_count_;
            }
        }
    }

    void write_step(const Trace& trace, const Instruction& instruction, const Layout& layout, const char* colour) {
        std::string call, kinds, remarks;
        for (const ValueId id : instruction.outputs) {
            if (id == no_value) continue;
            if (boxes_[id] != 0) return; // a view that is shown among the work ahead
            add_listed(call, name_of(id));
            add_listed(kinds, kind_of(trace[id]));
            if (!instruction.is_view && !layout.places.empty()) add_listed(remarks, memory_of(layout, id));
        }
        if (instruction.is_view) remarks = "view";
        call.append(call.empty() ? "" : " = ").append(instruction.name).append("(");
        std::size_t count = instruction.inputs.size();
        while (count > 0 && !instruction.inputs[count - 1].is_number && instruction.inputs[count - 1].value == no_value)
            --count;
        for (std::size_t i = 0; i < count && i <= most_listed; ++i) {
            const Use& use = instruction.inputs[i];
            call += i > 0 ? ", " : "";
            call += i == most_listed ? "..."
                    : use.is_number  ? short_number(use.number.as<double>())
                                     : name_of(use.value);
        }
        if (!instruction.fused.empty()) remarks += remarks.empty() ? "fuses" : "; fuses";
        for (const char* const name : instruction.fused) remarks.append(" ").append(name);

        write_item(call + ")", kinds, remarks, colour);
        for (const Use& use : instruction.inputs) write_edge(use.value);
        for (const ValueId id : instruction.outputs)
            if (id != no_value) boxes_[id] = box_count_;
    }

    static void add_listed(std::string& list, const std::string& item) { list += list.empty() ? item : ", " + item; }

    static std::string memory_of(const Layout& layout, ValueId id) {
        const Location& place = layout.places[id];
        if (place.overwrites != no_value) return "in place of " + name_of(place.overwrites);
        if (place.home == Location::Home::Block) return "in the block at " + std::to_string(place.offset);
        const bool is_result = layout.results[place.number].value == id;
        return (is_result ? "result " : "in the memory of result ") + std::to_string(place.number);
    }

    void write_heading(const char* heading) {
        if (!is_dot_) text_.append("\n  ").append(heading);
    }

    NABLA_NOINLINE void write_item(const std::string& head, const std::string& kind, const std::string& remarks,
                                   const char* colour) {
        ++box_count_;
        if (!is_dot_) {
            std::string row = "    " + head;
            if (!kind.empty()) row.append(std::max<std::size_t>(row.size() + 2, 40) - row.size(), ' ').append(kind);
            if (!remarks.empty())
                row.append(std::max<std::size_t>(row.size() + 2, 62) - row.size(), ' ').append(remarks);
            text_ += "\n" + row;
            return;
        }
        text_ += "  n" + std::to_string(box_count_) + " [label=\"";
        for (const std::string* const line : {&head, &kind, &remarks}) {
            if (line != &head && !line->empty()) text_ += "\\n";
            append_escaped(text_, *line);
        }
        if (colour) text_.append("\", fillcolor=\"").append(colour);
        text_ += "\"];\n";
    }

    /// To the latest box.
    void write_edge(ValueId from) {
        if (is_dot_ && from != no_value)
            text_ += "  n" + std::to_string(boxes_[from]) + " -> n" + std::to_string(box_count_) + ";\n";
    }

    bool is_dot_;
    bool is_backward_ = false;
    const CacheEntry<>* entry_ = nullptr;
    List<std::size_t> boxes_; ///< for each value of the plan, the item that makes it
    std::size_t box_count_ = 0;
    std::string text_;
};

NABLA_LAZY std::string text_of_cache(const Tensor& cache, bool is_dot) {
    return CacheWriter<>(is_dot).text(cache_in(cache).entries());
}
NABLA_COMPILED_ONCE(std::string text_of_cache(const Tensor&, bool));

} // namespace nabla::detail
