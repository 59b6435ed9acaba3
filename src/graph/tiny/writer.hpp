// Writes a program of tiny steps (steps.hpp).
//
// While it is written, a tensor is only a list of the places where its elements will be. So a view, a join or a
// transposition takes no step at all. An operation cuts its elements into vectors in whichever way its operands already
// lie, and what is still out of place is gathered, once.
#pragma once

#include "../trace.hpp"
#include "steps.hpp"

namespace nabla::detail {

struct TinyPlace {
    TinyField base, offset;
};

/// One for each element, with the last axis fastest.
using TinyPlaces = List<TinyPlace>;

template <class X>
void append_fields(List<TinyField>& fields, const X& x) {
    for (int i = 0; i < fields_in<X>; ++i) fields.push_back(0);
    std::memcpy(fields.end() - fields_in<X>, static_cast<const void*>(&x), sizeof x);
}

template <class = void>
class TinyWriter {
public:
    using Places = TinyPlaces;

    /// The positions in a list of places that share a vector.
    struct Strip {
        Index first, stride, count;
        std::size_t operator[](Index lane) const { return to_size(first + lane * stride); }
    };

    /// Forgets the steps so far.
    void start(DType float_dtype, TinyField vector_width) {
        dtype = float_dtype;
        width = vector_width;
        fields_.clear();
        steps_.clear();
        slots_.clear();
    }

    /// Appends the program. A step comes as early as its operands allow, so that neighbours can run at the same time.
    void finish(List<TinyField>& program) const {
        TinyField levels = 0;
        for (const Step& step : steps_) levels = std::max(levels, step.level + 1);
        constexpr std::size_t codes = static_cast<std::size_t>(TinyCode::End);
        const auto group = [&](const Step& step) { return to_size(step.level) * codes + to_size(fields_[step.start]); };
        List<std::size_t> sizes = repeated<std::size_t>(to_size(levels) * codes, 0);
        for (const Step& step : steps_) sizes[group(step)] += step.size;
        std::size_t end = program.size();
        for (std::size_t& start : sizes) end += std::exchange(start, end);
        while (program.size() <= end) program.push_back(TinyField(TinyCode::End));
        for (const Step& step : steps_) {
            std::copy_n(&fields_[step.start], step.size, &program[sizes[group(step)]]);
            sizes[group(step)] += step.size;
        }
    }

    Index scratch_bytes() const { return static_cast<Index>(slots_.size()) * width * size_of(dtype); }
    Index vectors_in(Index count) const { return divide_up(count, width); }

    // A step is `begin`, its fields, and `end`. What it reads must have been prepared before.

    NABLA_NOINLINE void begin(TinyCode code, std::initializer_list<Index> first_fields = {}) {
        open_ = {fields_.size(), 0, 0};
        add({TinyField(code), static_cast<Index>(slots_.size()) * width});
        add(first_fields);
    }
    NABLA_NOINLINE void add(std::initializer_list<Index> fields) {
        for (const Index field : fields) fields_.push_back(static_cast<TinyField>(field));
    }
    /// The step reads so many elements from `place` on.
    NABLA_NOINLINE void wait_for(TinyPlace place, Index count = 1) {
        for (Index slot = place.offset / width; place.base == 0 && slot * width < place.offset + count; ++slot)
            open_.level = std::max(open_.level, slots_[to_size(slot)].level + 1);
    }
    void add_element(TinyPlace place) {
        wait_for(place);
        add({place.offset});
    }
    void add_vector(TinyField offset) {
        wait_for({0, offset}, width);
        add({offset});
    }

    /// Returns the offset of the step's results, which are those of an earlier step if that does the same.
    /// They are uniform if all lanes of each are equal.
    NABLA_NOINLINE TinyField end(Index vectors = 1, bool are_uniform = false) {
        open_.size = fields_.size() - open_.start;
        const TinyField* const step = &fields_[open_.start];
        auto hash = static_cast<std::uint32_t>(step[0]);
        for (std::size_t i = 2; i < open_.size; ++i) hash = (hash * 0x01000193U) ^ static_cast<std::uint32_t>(step[i]);
        std::size_t& seen = seen_[(hash * 0x9e3779b1U) >> 22];
        if (seen < steps_.size() && steps_[seen].size == open_.size) {
            const TinyField* const earlier = &fields_[steps_[seen].start];
            if (earlier[0] == step[0] && std::equal(step + 2, step + open_.size, earlier + 2)) {
                while (fields_.size() > open_.start) fields_.pop_back();
                return earlier[1];
            }
        }
        seen = steps_.size();
        steps_.push_back(open_);
        for (Index i = 0; i < vectors; ++i) slots_.push_back({open_.level, are_uniform});
        return step[1];
    }

    /// The same for a step that starts with a record.
    void begin(TinyCode code, const List<TinyField>& record, std::initializer_list<Index> first_fields) {
        begin(code, {static_cast<Index>(record.size())});
        for (const TinyField field : record) add({field});
        add(first_fields);
    }

    NABLA_NOINLINE Places number(Scalar value, Index count) {
        StoredNumber bits = {};
        store_number(bits.bytes, dtype, value);
        begin(TinyCode::Number);
        append_fields(fields_, bits);
        return repeated(to_size(count), TinyPlace{0, end(1, true)});
    }

    /// The same elements in the scratch area.
    NABLA_NOINLINE Places loaded(Places places, TinyCode code = TinyCode::Load) {
        for (TinyPlace* first = places.begin(); first != places.end();) {
            TinyField count = 1;
            while (count < width && first + count != places.end() && is_at(first[count], *first, count)) ++count;
            const TinyField offset = first->base == 0 ? first->offset : load(code, *first, count);
            for (TinyField i = 0; i < count; ++i) *first++ = {0, offset + i};
        }
        return places;
    }

    NABLA_NOINLINE Places in_one_base(Places places) {
        for (const TinyPlace& place : places)
            if (place.base != places[0].base) return loaded(std::move(places));
        return places;
    }

    /// Cuts `total` elements into lines, whose `length` elements are `stride` apart, and those into vectors.
    NABLA_NOINLINE List<Strip> strips(std::size_t total, Index length, Index stride = 1) const {
        List<Strip> all;
        for (Index line = 0; to_size(line * length) < total; ++line)
            for (Index done = 0; done < length; done += width)
                all.push_back({(line / stride * length + done) * stride + line % stride, stride,
                               std::min<Index>(width, length - done)});
        return all;
    }

    /// About how many cycles it takes to make these vectors.
    NABLA_NOINLINE Index cost_of(const Places& places, const List<Strip>& cuts) const {
        Index cost = 0;
        for (const Strip& strip : cuts) {
            const Way way = way_to(places, strip);
            cost += way == Way::Ready ? 0 : way == Way::Gather ? 2 + 2 * strip.count : 2;
        }
        return cost;
    }

    /// The offsets of vectors whose first lanes hold these elements.
    NABLA_NOINLINE List<TinyField> vectors_of(const Places& places, const List<Strip>& cuts) {
        List<TinyField> offsets;
        for (const Strip& strip : cuts) {
            const TinyPlace first = places[strip[0]];
            const Way way = way_to(places, strip);
            if (way == Way::Ready) offsets.push_back(first.offset);
            else if (way == Way::Gather) offsets.push_back(gather(places, strip));
            else offsets.push_back(load(TinyCode::Load, first, way == Way::Load ? strip.count : 1));
        }
        return offsets;
    }

    /// An elementwise operation. The `kernel` is that of a Map or a Test.
    NABLA_NOINLINE Places map(TinyCode code, const Shape& shape, const List<Places>& operands, MapKernel kernel = {}) {
        const List<Strip> cuts = cheapest_strips(shape, operands, 0);
        List<List<TinyField>> vectors;
        for (const Places& operand : operands) vectors.push_back(vectors_of(operand, cuts));
        Places results = operands[0];
        for (std::size_t i = 0; i < cuts.size();) {
            // One call of a kernel takes all the vectors that follow each other, or repeat one number.
            std::size_t count = 1;
            Index masks[max_arity] = {-1, -1, -1};
            for (bool goes_on = code == TinyCode::Map; goes_on && i + count < cuts.size(); count += goes_on ? 1 : 0) {
                for (std::size_t k = 0; k < vectors.size(); ++k) {
                    const TinyField first = vectors[k][i], next = vectors[k][i + count];
                    if (count == 1 && next == first && vectors.size() > 1 && is_uniform(first)) masks[k] = 0;
                    goes_on &= next == first + (static_cast<Index>(count) * width & masks[k]);
                }
            }
            const Index lanes = static_cast<Index>(count) * width;
            bool are_uniform = count == 1;
            begin(code);
            if (kernel) add({lanes});
            for (std::size_t k = 0; k < (kernel ? max_arity : vectors.size()); ++k) {
                const TinyField offset = vectors[std::min(k, vectors.size() - 1)][i];
                if (k < vectors.size()) wait_for({0, offset}, lanes & masks[k]);
                add_vector(offset);
                are_uniform &= is_uniform(offset);
            }
            if (kernel) add({masks[0], masks[1], masks[2]});
            if (kernel) append_fields(fields_, kernel);
            for (TinyField offset = end(lanes / width, are_uniform); count > 0; --count, ++i, offset += width)
                for (TinyField lane = 0; lane < cuts[i].count; ++lane)
                    results[cuts[i][lane]] = {0, are_uniform ? offset : offset + lane};
        }
        return results;
    }

    /// Fills a contiguous tensor.
    void store(TinyCode code, TinyField base, const Shape& shape, const Places& places) {
        const List<Strip> cuts = cheapest_strips(shape, {places}, shape.rank() - 1);
        const List<TinyField> vectors = vectors_of(places, cuts);
        for (std::size_t i = 0; i < cuts.size(); ++i) {
            begin(code, {base, cuts[i].first, cuts[i].count});
            add_vector(vectors[i]);
            end(0);
        }
    }

    DType dtype = DType::F32;
    TinyField width = 1;

private:
    struct Step {
        std::size_t start, size; ///< among the fields
        TinyField level;         ///< the length of the longest chain of steps that it waits for
    };

    struct Slot {
        TinyField level;
        bool is_uniform;
    };

    enum class Way : std::uint8_t { Ready, Broadcast, Load, Gather };

    static bool is_at(TinyPlace place, TinyPlace first, Index distance) {
        return place.base == first.base && place.offset == first.offset + distance;
    }

    bool is_uniform(TinyField offset) const {
        return offset % width == 0 && slots_[to_size(offset / width)].is_uniform;
    }

    Way way_to(const Places& places, const Strip& strip) const {
        const TinyPlace first = places[strip[0]];
        bool are_same = true, are_adjacent = true;
        for (Index lane = 1; lane < strip.count; ++lane) {
            are_same &= is_at(places[strip[lane]], first, 0);
            are_adjacent &= is_at(places[strip[lane]], first, lane);
        }
        if (are_same) return first.base == 0 && (width == 1 || is_uniform(first.offset)) ? Way::Ready : Way::Broadcast;
        if (!are_adjacent) return Way::Gather;
        if (first.base != 0) return Way::Load;
        // A vector must not reach into a slot that is yet to be written, whose subnormal garbage would be slow. And a
        // load from two recent stores waits longer than it takes to gather a few elements.
        if (first.offset % width == 0 || strip.count == width) return Way::Ready;
        return strip.count <= 4 ? Way::Gather : Way::Load;
    }

    NABLA_NOINLINE TinyField load(TinyCode code, TinyPlace first, Index count) {
        const bool is_broadcast = count == 1 && code == TinyCode::Load;
        begin(is_broadcast ? TinyCode::Broadcast : code, {first.base, first.offset});
        if (!is_broadcast) add({count});
        wait_for(first, count);
        return end(1, is_broadcast || width == 1);
    }

    TinyField gather(const Places& places, const Strip& strip) {
        Places picked;
        for (Index lane = 0; lane < strip.count; ++lane) picked.push_back(places[strip[lane]]);
        picked = in_one_base(std::move(picked));
        begin(TinyCode::Gather, {picked[0].base, strip.count});
        for (const TinyPlace& place : picked) add_element(place);
        return end();
    }

    /// Vectors may run through the whole tensor, or along one of the axes from `first_axis` on.
    NABLA_NOINLINE List<Strip> cheapest_strips(const Shape& shape, const List<Places>& operands, int first_axis) const {
        List<Strip> best;
        Index least = max_index, stride = 1;
        const auto consider = [&](Index length, Index step) {
            List<Strip> cuts = strips(operands[0].size(), length, step);
            Index cost = 3 * static_cast<Index>(cuts.size());
            for (const Places& operand : operands) cost += cost_of(operand, cuts);
            if (cost < least) best = std::move(cuts);
            least = std::min(least, cost);
        };
        for (int axis = shape.rank() - 1; axis >= std::max(first_axis, 0); stride *= shape[axis--])
            if (shape[axis] > 1 && shape[axis] < shape.numel()) consider(shape[axis], stride);
        consider(shape.numel(), 1);
        return best;
    }

    List<TinyField> fields_;
    List<Step> steps_;
    List<Slot> slots_;
    Step open_ = {};
    /// By a hash of its fields, the last step that had it. What this forgets is merely computed twice.
    List<std::size_t> seen_ = repeated<std::size_t>(1024, 0);
};

} // namespace nabla::detail
