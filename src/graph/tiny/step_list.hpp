// Collects the steps of a tiny program. It drops those that repeat others or that nothing needs, and orders the rest.
#pragma once

#include "../trace.hpp"
#include "steps.hpp"

namespace nabla::detail {

struct TinyPlace {
    /// The base of numbers that are known now. The vectors that are made of them become a part of the program.
    static constexpr TinyField known = -1;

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
class TinyStepList {
public:
    /// Forgets the steps so far.
    void start(DType float_dtype, TinyField vector_width) {
        dtype = float_dtype;
        width = vector_width;
        fields_.clear();
        steps_.clear();
        slots_.clear();
        reads_.clear();
        numbers_.clear();
    }

    /// Appends the steps that are needed. Those with equally long chains of steps behind them cannot depend on each
    /// other. So they come together, where the processor can overlap them, and in the order of their codes.
    void finish(List<TinyField>& program) const {
        List<std::size_t> chains = repeated<std::size_t>(steps_.size(), 0); // 0 for one that nothing needs
        std::size_t longest = 0;
        for (std::size_t i = steps_.size(), read = reads_.size(); i-- > 0; read = steps_[i].first_read) {
            if (code_of(steps_[i]) >= TinyCode::Solve) chains[i] = std::max<std::size_t>(chains[i], 1);
            longest = std::max(longest, chains[i]);
            while (chains[i] > 0 && read-- > steps_[i].first_read)
                chains[reads_[read]] = std::max(chains[reads_[read]], chains[i] + 1);
        }
        constexpr auto codes = static_cast<std::size_t>(TinyCode::End);
        const auto group = [&](std::size_t i) {
            const TinyCode code = code_of(steps_[i]);
            return code == TinyCode::Constant ? 0 : (longest - chains[i]) * codes + static_cast<std::size_t>(code);
        };
        List<std::size_t> sizes = repeated<std::size_t>(longest * codes, 0);
        for (std::size_t i = 0; i < steps_.size(); ++i)
            if (chains[i] > 0) sizes[group(i)] += steps_[i].size;
        std::size_t end = program.size();
        for (std::size_t& start : sizes) end += std::exchange(start, end);
        while (program.size() <= end) program.push_back(TinyField(TinyCode::End));
        List<TinyField*> open_calls = repeated<TinyField*>(longest + 1, nullptr);
        for (std::size_t i = 0; i < steps_.size(); ++i) {
            if (chains[i] == 0) continue;
            TinyField* const step = &program[sizes[group(i)]];
            std::copy_n(&fields_[steps_[i].start], steps_[i].size, step);
            sizes[group(i)] += steps_[i].size;
            if (code_of(steps_[i]) != TinyCode::Scalars) continue;
            TinyField*& first = open_calls[chains[i]];
            if (first && first[2] < width && std::equal(step + 9, step + TinySteps::map_fields, first + 9)) ++first[2];
            else first = step;
        }
    }

    Index scratch_bytes() const { return static_cast<Index>(slots_.size()) * width * size_of(dtype); }
    Index vectors_in(Index count) const { return divide_up(count, width); }

    // A step is `begin`, its fields, and `end`. What it reads must have been prepared before.

    NABLA_NOINLINE void begin(TinyCode code, std::initializer_list<Index> first_fields = {}) {
        open_ = {fields_.size(), 0, reads_.size()};
        add({TinyField(code), static_cast<Index>(slots_.size()) * width});
        add(first_fields);
    }
    NABLA_NOINLINE void add(std::initializer_list<Index> fields) {
        for (const Index field : fields) fields_.push_back(static_cast<TinyField>(field));
    }
    /// The step reads so many elements from `place` on.
    NABLA_NOINLINE void wait_for(TinyPlace place, Index count = 1) {
        for (Index slot = place.offset / width; place.base == 0 && slot * width < place.offset + count; ++slot)
            reads_.push_back(slots_[to_size(slot)].step);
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
                while (reads_.size() > open_.first_read) reads_.pop_back();
                return earlier[1];
            }
        }
        seen = steps_.size();
        steps_.push_back(open_);
        for (Index i = 0; i < vectors; ++i) slots_.push_back({seen, are_uniform});
        return step[1];
    }

    template <class X>
    void add_bytes(const X& x) {
        append_fields(fields_, x);
    }

    NABLA_NOINLINE TinyPlace known(Scalar value) {
        numbers_.push_back({});
        store_number(numbers_.back().bytes, dtype, value);
        return {TinyPlace::known, static_cast<TinyField>(numbers_.size() - 1)};
    }
    TinyPlaces number(Scalar value, Index count) { return repeated(to_size(count), known(value)); }

    DType dtype = DType::F32;
    TinyField width = 1;

protected:
    struct Step {
        std::size_t start, size; ///< among the fields
        std::size_t first_read;
    };

    struct Slot {
        std::size_t step;
        bool is_uniform;
    };

    bool is_uniform(TinyField offset) const {
        return offset % width == 0 && slots_[to_size(offset / width)].is_uniform;
    }

    TinyCode code_of(const Step& step) const { return static_cast<TinyCode>(fields_[step.start]); }

    List<TinyField> fields_;
    List<Step> steps_;
    List<Slot> slots_;
    List<std::size_t> reads_; ///< for one step after the other, the steps whose results it reads
    List<StoredNumber> numbers_;
    Step open_ = {};
    /// By a hash of its fields, the last step that had it. What this forgets is merely computed twice.
    List<std::size_t> seen_ = repeated<std::size_t>(1024, 0);
};

} // namespace nabla::detail
