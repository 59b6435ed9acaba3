// Which instructions may be fused, and an order in which the members of each group follow one another.
//
// A group must not need its own results by way of an instruction outside it. So instructions get levels, which step up
// along every edge that cannot be fused, and only neighbours on one level are joined. That is done twice. Counting from
// the outputs puts each instruction with those that read it. Counting from the inputs then joins groups that need not
// have waited. Both take linear time, but for the heap that keeps the order close to the function's own.
#pragma once

#include "../../ops/sums.hpp"
#include "../tiny/limits.hpp"
#include "chainable.hpp"

namespace nabla::detail {

inline bool is_sum(const Instruction& instruction) { return instruction.is<SumOver>() || instruction.is<MeanOver>(); }

template <class = void>
class FusionGroups {
public:
    explicit FusionGroups(const Trace& trace)
        : count_(trace.instructions.size()), sources_(repeated<List<Link>>(count_, {})),
          readers_(repeated<List<std::size_t>>(count_, {})) {
        find_links(trace);
        for (std::size_t position = 0; position < count_; ++position) leaders_.push_back(position);

        List<std::size_t> levels = repeated<std::size_t>(count_, 0);
        for (std::size_t position = count_; position-- > 0;)
            for (const Link& link : sources_[position])
                levels[link.source] = std::max(levels[link.source], levels[position] + (link.may_fuse ? 0 : 1));
        join(levels);

        levels = repeated<std::size_t>(count_, 0);
        for (const std::size_t position : order()) {
            const std::size_t group = group_of(position);
            for (const Link& link : sources_[position])
                if (group_of(link.source) != group)
                    levels[group] = std::max(levels[group], levels[group_of(link.source)] + (link.may_fuse ? 0 : 1));
        }
        for (std::size_t position = 0; position < count_; ++position) levels[position] = levels[group_of(position)];
        join(levels);
    }

    /// A group goes by the position of its last member.
    std::size_t group_of(std::size_t position) {
        while (leaders_[position] != position) position = leaders_[position] = leaders_[leaders_[position]];
        return position;
    }

    /// All positions, each after those that it needs (Kahn, "Topological sorting of large networks", 1962).
    NABLA_NOINLINE List<std::size_t> order() {
        List<List<std::size_t>> members = repeated<List<std::size_t>>(count_, {});
        List<std::size_t> awaited = repeated<std::size_t>(count_, 0), ready, result;
        for (std::size_t position = 0; position < count_; ++position) {
            const std::size_t group = group_of(position);
            members[group].push_back(position);
            for (const Link& link : sources_[position]) awaited[group] += group_of(link.source) != group ? 1U : 0U;
            if (group == position && awaited[group] == 0) ready.push_back(group); // sorted, and so a heap
        }
        const auto is_later = [](std::size_t a, std::size_t b) { return a > b; };
        while (!ready.empty()) {
            std::pop_heap(ready.begin(), ready.end(), is_later);
            const std::size_t group = ready.back();
            ready.pop_back();
            for (const std::size_t position : members[group]) {
                result.push_back(position);
                for (const std::size_t reader : readers_[position]) {
                    if (group_of(reader) == group || --awaited[group_of(reader)] > 0) continue;
                    ready.push_back(group_of(reader));
                    std::push_heap(ready.begin(), ready.end(), is_later);
                }
            }
        }
        return result;
    }

private:
    /// To an instruction from one that makes an input of it.
    struct Link {
        std::size_t source;
        bool may_fuse;
    };

    /// A smaller value is never fused with what broadcasts it, or it would be computed again for each copy. Nor is a
    /// steady one with what changes from call to call.
    void find_links(const Trace& trace) {
        const List<bool> is_steady = steady_values(trace);
        List<std::size_t> makers = repeated(trace.values.size(), count_);
        List<bool> is_chained = repeated(count_, false);
        for (std::size_t position = 0; position < count_; ++position) {
            const Instruction& instruction = trace.instructions[position];
            is_chained[position] =
                is_chainable(trace, instruction) && shape_of(trace[instruction.outputs[0]]).numel() > tiny_elements;
            for (const Use& input : instruction.inputs) {
                if (input.value == no_value || makers[input.value] == count_) continue;
                const Body& x = body(trace[input.value]);
                const bool is_summed = !is_compact && is_sum(instruction) && x.dtype == float_type(x.dtype);
                const bool goes_on = is_chained[position] &&
                                     is_steady[input.value] == is_steady[instruction.outputs[0]] &&
                                     x.shape.numel() == shape_of(trace[instruction.outputs[0]]).numel();
                const std::size_t source = makers[input.value];
                sources_[position].push_back({source, is_chained[source] && (is_summed || goes_on)});
                readers_[source].push_back(position);
            }
            for (const ValueId output : instruction.outputs)
                if (output != no_value) makers[output] = position;
        }
    }

    NABLA_NOINLINE void join(const List<std::size_t>& levels) {
        for (std::size_t position = 0; position < count_; ++position)
            for (const Link& link : sources_[position]) {
                if (!link.may_fuse || levels[link.source] != levels[position]) continue;
                const std::size_t a = group_of(link.source), b = group_of(position);
                leaders_[std::min(a, b)] = std::max(a, b);
            }
    }

    std::size_t count_;
    List<List<Link>> sources_;
    List<List<std::size_t>> readers_;
    List<std::size_t> leaders_; ///< each leads to a later member of the same group, or else to itself
};

} // namespace nabla::detail
