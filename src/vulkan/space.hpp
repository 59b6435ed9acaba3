// The loops of one operation, and where its operands stand along them. A shader sees only a few axes, and a binding
// may be smaller than a tensor, so the loops are cut into pieces that fit, and the shader runs on each.
#pragma once

#include "../core/shape.hpp"
#include "gpu.hpp"

#ifdef NABLA_VULKAN

namespace nabla::detail::vulkan {

/// Finding, reading and writing one element takes about as long as this many multiply-adds.
inline constexpr Index element_work = 32;

/// Where an operand begins. All distances count its units: elements, or the 32-bit words of those that have two.
struct Place {
    Segment* segment = nullptr; ///< null if the binding is unused
    Index offset = 0;
    Index reach = 1; ///< how much belongs to one point of the loops, such as a whole row
    Index unit_bytes = 4;
    bool is_written = false;
};

struct Loop {
    Index extent = 1;
    Index strides[binding_count] = {};
    Index longest = Index{1} << 30; ///< that a piece may have
    Index origin = 0;               ///< of a piece, in the whole
};

/// Whether an operand of so many 32-bit words fits a binding, wherever it starts.
inline bool fits_binding(const Gpu& gpu, Index words) {
    return 4 * words + 2 * binding_alignment <= gpu.connection.limits.binding_bytes;
}

class Space {
public:
    static constexpr int max_loops = max_rank + 3;

    Place places[binding_count]; ///< the first is the output
    Loop loops[max_loops];       ///< the innermost first
    int loop_count = 0;

    Gpu& gpu() const { return *places[0].segment->gpu; }

    void add(const Loop& loop) { loops[loop_count++] = loop; }

    /// Adds a loop outside the others, unless it only continues the last one. The first `fixed` stay as they are.
    void add_or_merge(const Loop& loop, int fixed = 0) {
        if (loop.extent == 1) return;
        bool merges = loop_count > fixed;
        for (std::uint32_t i = 0; merges && i < binding_count; ++i)
            merges = loop.strides[i] == loops[loop_count - 1].strides[i] * loops[loop_count - 1].extent;
        if (merges) loops[loop_count - 1].extent *= loop.extent;
        else add(loop);
    }

    Index points(int first_loop = 0) const {
        Index count = 1;
        for (int i = first_loop; i < loop_count; ++i) count *= loops[i].extent;
        return count;
    }

    /// Calls `function(piece)` for pieces whose operands each fit a binding, and which have at most `most_loops` loops.
    /// The first `fixed` of those keep their places, and the others together have at most 2^30 points.
    template <class Function>
    void for_pieces(int fixed, int most_loops, const Function& function) const {
        if (std::any_of(loops, loops + loop_count, [](const Loop& loop) { return loop.extent == 0; })) return;
        if (loop_count > most_loops) {
            const Loop* const shortest = std::min_element(loops + fixed, loops + loop_count, is_shorter);
            const auto number = static_cast<int>(shortest - loops);
            for (Index i = 0; i < shortest->extent; ++i)
                part(number, i, 1).without(number).for_pieces(fixed, most_loops, function);
        } else if (const int number = loop_to_halve(fixed); number >= 0) {
            const Index extent = loops[number].extent, half = extent > 8 ? round_up(extent / 2, 4) : extent / 2;
            part(number, 0, half).for_pieces(fixed, most_loops, function);
            part(number, half, extent - half).for_pieces(fixed, most_loops, function);
        } else {
            function(*this);
        }
    }

    Space part(int number, Index first, Index extent) const {
        Space result = *this;
        for (std::uint32_t i = 0; i < binding_count; ++i) result.places[i].offset += first * loops[number].strides[i];
        result.loops[number].origin += first;
        result.loops[number].extent = extent;
        return result;
    }

    /// Where an operand begins in its binding.
    Index offset(std::uint32_t binding) const {
        const Place& place = places[binding];
        return place.segment ? place.offset - (range(binding).begin - place.segment->offset) / place.unit_bytes : 0;
    }

    /// Adds the four offsets, or the four strides of a loop, as a vector of GLSL.
    void add_offsets(Parameters& parameters) const { parameters.add(offset(0), offset(1), offset(2), offset(3)); }
    void add_strides(Parameters& parameters, int loop) const {
        for (const Index stride : loops[loop].strides) parameters.add(stride);
    }

    /// Runs a shader on this piece. `group_work` is what one group costs, in multiply-adds.
    void dispatch(const Shader& shader, const Parameters& parameters, Index groups, double group_work) const {
        Range ranges[binding_count];
        for (std::uint32_t i = 0; i < binding_count; ++i) {
            if (places[i].segment) ranges[i] = range(i);
            if (places[i].is_written) places[i].segment->bound = no_bound;
        }
        gpu().with_queue([&](Queue& queue) { queue.dispatch(shader, ranges, parameters, groups, group_work); });
    }

    /// The same for invocations that each find, read and write so many elements.
    void dispatch_each(const Shader& shader, const Parameters& parameters, Index invocations,
                       Index elements_each = 1) const {
        dispatch(shader, parameters, divide_up(invocations, group_size),
                 static_cast<double>(group_size * elements_each * element_work));
    }

private:
    static bool is_shorter(const Loop& a, const Loop& b) { return a.extent < b.extent; }

    Space without(int number) const {
        Space result = *this;
        std::copy(loops + number + 1, loops + loop_count, result.loops + number);
        result.loops[--result.loop_count] = {};
        return result;
    }

    /// The units from the lowest that an operand touches up to the highest.
    std::pair<Index, Index> span(std::uint32_t binding) const {
        Index low = places[binding].offset, end = low + places[binding].reach;
        for (int i = 0; i < loop_count; ++i) {
            const Index distance = (loops[i].extent - 1) * loops[i].strides[binding];
            (distance < 0 ? low : end) += distance;
        }
        return {low, end};
    }

    Range range(std::uint32_t binding) const {
        const Segment& segment = *places[binding].segment;
        const auto [low, end] = span(binding);
        const Index unit = places[binding].unit_bytes;
        return {segment.buffer, segment.offset + unit * low / binding_alignment * binding_alignment,
                segment.offset + std::min(round_up(unit * end, 16), static_cast<Index>(segment.bytes)),
                places[binding].is_written};
    }

    /// -1 if the piece fits.
    int loop_to_halve(int fixed) const {
        for (int i = 0; i < loop_count; ++i)
            if (loops[i].extent > loops[i].longest) return i;
        if (points(fixed) > Index{1} << 30)
            return static_cast<int>(std::max_element(loops + fixed, loops + loop_count, is_shorter) - loops);
        for (std::uint32_t binding = 0; binding < binding_count; ++binding) {
            const auto [low, end] = span(binding);
            const Index words = divide_up((end - low) * places[binding].unit_bytes, 4);
            if (!places[binding].segment || fits_binding(gpu(), words)) continue;
            if (end - low == places[binding].reach)
                fail<DeviceError>("an operand is too large for the device's shaders");
            const auto spans_less = [binding](const Loop& a, const Loop& b) {
                return (a.extent - 1) * std::abs(a.strides[binding]) < (b.extent - 1) * std::abs(b.strides[binding]);
            };
            return static_cast<int>(std::max_element(loops, loops + loop_count, spans_less) - loops);
        }
        return -1;
    }
};

/// The parameters of shaders/strided.glsl up to its extras, for the four loops from `first` on.
inline Parameters strided_parameters(const Space& piece, int first, Index invocations) {
    Parameters parameters;
    for (int i = first; i < first + 4; ++i) parameters.add(piece.loops[i].extent);
    piece.add_offsets(parameters);
    for (int i = first; i < first + 4; ++i) piece.add_strides(parameters, i);
    return parameters.add(invocations);
}

} // namespace nabla::detail::vulkan
#endif
