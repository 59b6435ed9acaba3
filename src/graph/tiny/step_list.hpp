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
        last_fallible_.reset();
    }

    /// The steps that are needed, in rounds (list scheduling; Hu, "Parallel sequencing and assembly line
    /// problems", 1961). Each takes the step with the longest chain of others waiting for it, and all like it whose
    /// operands are ready. Those take no further jump, and the processor can overlap them.
    List<TinyField> finish() const {
        List<TinyField> program;
        const List<std::size_t> chains = chain_lengths();
        List<std::size_t> waiting, rounds = repeated(steps_.size(), ~std::size_t{0});
        for (std::size_t i = 0; i < steps_.size(); ++i)
            if (chains[i] > 0) waiting.push_back(i);
        for (std::size_t round = 0; !waiting.empty(); ++round) {
            std::size_t urgent = waiting[0], left = 0, leader = 0;
            for (const std::size_t i : waiting) urgent = chains[i] > chains[urgent] ? i : urgent;
            for (const std::size_t i : waiting) {
                const Step& step = steps_[i];
                bool is_taken = are_alike(step, steps_[urgent]);
                for (std::size_t k = step.first_read; is_taken && k < step.end_of_reads; ++k)
                    is_taken = rounds[reads_[k]] < round;
                if (!is_taken) {
                    waiting[left++] = i;
                    continue;
                }
                rounds[i] = round;
                // Up to a vector of Scalars share the call of the first, which counts them.
                if (code_of(step) == TinyCode::Scalars && leader > 0 && program[leader] < width) ++program[leader];
                else leader = program.size() + 2;
                for (std::size_t k = 0; k < step.size; ++k) program.push_back(fields_[step.start + k]);
            }
            while (waiting.size() > left) waiting.pop_back();
        }
        program.push_back(TinyField(TinyCode::End));
        return program;
    }

    Index scratch_bytes() const { return static_cast<Index>(slots_.size()) * width * size_of(dtype); }
    Index vectors_in(Index count) const { return divide_up(count, width); }

    // A step is `begin`, its fields, and `end`. What it reads must have been prepared before.

    NABLA_NOINLINE void begin(TinyCode code, std::initializer_list<Index> first_fields = {}) {
        open_ = {fields_.size(), 0, reads_.size(), 0};
        if (may_fail(code) && last_fallible_) reads_.push_back(*last_fallible_); // errors keep their order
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
        open_.end_of_reads = reads_.size();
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
        if (may_fail(code_of(open_))) last_fallible_ = seen;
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
        std::size_t first_read, end_of_reads;
    };

    struct Slot {
        std::size_t step;
        bool is_uniform;
    };

    bool is_uniform(TinyField offset) const {
        return offset % width == 0 && slots_[to_size(offset / width)].is_uniform;
    }

    TinyCode code_of(const Step& step) const { return static_cast<TinyCode>(fields_[step.start]); }
    static bool may_fail(TinyCode code) { return code == TinyCode::Solve || code == TinyCode::Cholesky; }

    /// Whether they have one code, and for Scalars one kernel.
    bool are_alike(const Step& a, const Step& b) const {
        const TinyField *const x = &fields_[a.start], *const y = &fields_[b.start];
        if (*x != *y || code_of(a) != TinyCode::Scalars) return *x == *y;
        return std::equal(x + TinySteps::kernel_field, x + a.size, y + TinySteps::kernel_field);
    }

    /// For each step, the longest chain that leads from it to a store or an error, or 0 if none does. Constants count
    /// as the longest of all.
    List<std::size_t> chain_lengths() const {
        List<std::size_t> chains = repeated<std::size_t>(steps_.size(), 0);
        for (std::size_t i = steps_.size(); i-- > 0;) {
            const TinyCode code = code_of(steps_[i]);
            if (chains[i] == 0 && (may_fail(code) || code >= TinyCode::Store)) chains[i] = 1;
            if (chains[i] > 0 && code == TinyCode::Scalars) chains[i] += 32; // slow, so best started early
            if (chains[i] > 0 && code == TinyCode::Constant) chains[i] = ~std::size_t{0};
            for (std::size_t k = steps_[i].first_read; chains[i] > 0 && k < steps_[i].end_of_reads; ++k)
                chains[reads_[k]] = std::max(chains[reads_[k]], chains[i] + 1);
        }
        return chains;
    }

    List<TinyField> fields_;
    List<Step> steps_;
    List<Slot> slots_;
    List<std::size_t> reads_; ///< for one step after the other, the steps whose results it reads
    List<StoredNumber> numbers_;
    Step open_ = {};
    std::optional<std::size_t> last_fallible_; ///< the last step that `may_fail`
    /// By a hash of its fields, the last step that had it. What this forgets is merely computed twice.
    List<std::size_t> seen_ = repeated<std::size_t>(1024, 0);
};

} // namespace nabla::detail
