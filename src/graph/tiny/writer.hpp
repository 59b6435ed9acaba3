// Writes a program of tiny steps (codes.hpp).
//
// While it is written, a tensor is only a list of the places where its elements will be. So a view, a join or a
// transposition takes no step at all. An operation cuts its elements into vectors in whichever way its operands already
// lie, and what is still out of place is gathered, once.
#pragma once

#include "step_list.hpp"

namespace nabla::detail {

template <class = void>
class TinyWriter : public TinyStepList<> {
public:
    using Places = TinyPlaces;

    /// The positions in a list of places that share a vector.
    struct Strip {
        Index first, stride, count;
        std::size_t operator[](Index lane) const { return to_size(first + lane * stride); }
    };

    /// The same elements in the scratch area.
    NABLA_NOINLINE Places loaded(Places places, TinyCode code = TinyCode::Load) {
        for (TinyPlace* first = places.begin(); first != places.end();) {
            TinyField count = 1;
            while (count < width && first + count != places.end() && is_at(first[count], *first, count)) ++count;
            const TinyField offset = first->base == 0 ? first->offset
                                     : first->base == TinyPlace::known
                                         ? constant(places, {first - places.begin(), 1, count})
                                         : load(code, *first, count);
            for (TinyField i = 0; i < count; ++i) *first++ = {0, offset + i};
        }
        return places;
    }

    NABLA_NOINLINE Places in_one_base(Places places) {
        for (const TinyPlace& place : places)
            if (place.base != places[0].base || place.base == TinyPlace::known) return loaded(std::move(places));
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
            cost += way == Way::Ready ? 0 : way == Way::Constant ? 1 : way == Way::Gather ? 2 + 2 * strip.count : 2;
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
            else if (way == Way::Constant) offsets.push_back(constant(places, strip));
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
            List<TinyField> offsets;
            bool are_uniform = count == 1;
            for (const List<TinyField>& operand : vectors) {
                offsets.push_back(operand[i]);
                are_uniform &= is_uniform(operand[i]);
            }
            TinyField offset = kernel ? call(code, offsets, static_cast<Index>(count), masks, kernel, are_uniform)
                                      : compute(code, std::move(offsets), are_uniform);
            for (; count > 0; --count, ++i, offset += width)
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

private:
    enum class Way : std::uint8_t { Ready, Constant, Broadcast, Load, Gather };

    static bool is_at(TinyPlace place, TinyPlace first, Index distance) {
        return place.base == first.base && place.offset == first.offset + distance;
    }

    Way way_to(const Places& places, const Strip& strip) const {
        const TinyPlace first = places[strip[0]];
        bool are_same = true, are_adjacent = true, are_known = true;
        for (Index lane = 0; lane < strip.count; ++lane) {
            are_known &= places[strip[lane]].base == TinyPlace::known;
            are_same &= is_at(places[strip[lane]], first, 0);
            are_adjacent &= is_at(places[strip[lane]], first, lane);
        }
        if (are_known) return Way::Constant;
        if (are_same) return first.base == 0 && (width == 1 || is_uniform(first.offset)) ? Way::Ready : Way::Broadcast;
        if (!are_adjacent) return Way::Gather;
        if (first.base != 0) return Way::Load;
        // A vector must not reach into a slot that is yet to be written, whose subnormal garbage would be slow. And a
        // load from two recent stores waits longer than it takes to gather a few elements.
        if (first.offset % width == 0 || strip.count == width) return Way::Ready;
        return strip.count <= 4 ? Way::Gather : Way::Load;
    }

    NABLA_NOINLINE TinyField compute(TinyCode code, List<TinyField> operands, bool is_result_uniform) {
        // A sum multiplies for itself, which spares the products a trip through memory. Only vectors have a fence that
        // keeps the compiler from rounding both at once.
        if (code == TinyCode::Add && width > 1) {
            List<TinyField> factors, terms;
            for (const TinyField term : operands) {
                const Step& source = steps_[slots_[to_size(term / width)].step];
                if (term % width != 0 || code_of(source) != TinyCode::Mul) terms.push_back(term);
                else
                    for (std::size_t k = 2; k < 4; ++k) factors.push_back(fields_[source.start + k]);
            }
            if (terms.size() < 2) code = terms.empty() ? TinyCode::MulsAdd : TinyCode::MulAdd;
            operands = std::move(factors);
            for (const TinyField term : terms) operands.push_back(term);
        }
        const bool is_cosine = code == TinyCode::Cos, gives_two = is_cosine || code == TinyCode::Sin;
        begin(is_cosine ? TinyCode::Sin : code);
        for (const TinyField operand : operands) add_vector(operand);
        return end(gives_two ? 2 : 1, is_result_uniform) + (is_cosine ? width : 0);
    }

    TinyField call(TinyCode code, const List<TinyField>& operands, Index count, const Index* masks, MapKernel kernel,
                   bool is_result_uniform) {
        if (code == TinyCode::Map && is_result_uniform && width > 1) begin(TinyCode::Scalars, {1});
        else begin(code, {count * width});
        for (std::size_t k = 0; k < max_arity; ++k) {
            add_vector(operands[k < operands.size() ? k : 0]);
            if (k < operands.size()) wait_for({0, operands[k]}, count * width & masks[k]);
        }
        add({masks[0], masks[1], masks[2]});
        append_fields(fields_, kernel);
        return end(count, is_result_uniform);
    }

    NABLA_NOINLINE TinyField constant(const Places& places, const Strip& strip) {
        begin(TinyCode::Constant);
        const auto number = [&](Index lane) {
            return numbers_[to_size(places[strip[std::min(lane, strip.count - 1)]].offset)].bytes;
        };
        bool are_equal = true;
        for (Index lane = 0; lane < width; ++lane) {
            are_equal &= std::memcmp(number(lane), number(0), sizeof(StoredNumber)) == 0;
            for (Index done = 0; done < size_of(dtype); done += 4) {
                fields_.push_back(0);
                std::memcpy(&fields_.back(), number(lane) + done, 4);
            }
        }
        return end(1, are_equal);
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
};

} // namespace nabla::detail
