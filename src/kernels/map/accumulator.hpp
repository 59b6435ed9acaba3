// An interpreter for the cheap steps of a chain. Its accumulator is half of all vector registers, so one jump to a
// step's code serves up to 256 elements, and a value that only the next step needs never goes to memory.
//
// A product and the sum after it are in different cases of a switch, so no compiler can contract them into one
// multiply-add, which would round differently.
#pragma once

#include "../simd/transcendental.hpp"
#include "chain.hpp"

namespace nabla::detail::NABLA_ISA {

// What each step makes of a vector `x` of the accumulator, and of the operand's `y`.
// clang-format off
#define NABLA_BINARY_STEPS(X) \
    X(Load, y) X(Add, x + y) X(Sub, x - y) X(SubFrom, y - x) X(Mul, x * y) X(Div, x / y) X(DivInto, y / x) \
    X(Maximum, vec::maximum(x, y)) X(Minimum, vec::minimum(x, y)) X(ReluBackward, V::select(y <= 0, 0, x))
#define NABLA_UNARY_STEPS(X) \
    X(Neg, -x) X(Abs, x.abs()) X(Square, x * x) X(Sqrt, x.sqrt()) X(Relu, V::select(x <= 0, 0, x))
// clang-format on

#define NABLA_STEP(label, operand, formula)                                                                            \
    case label: {                                                                                                      \
        NABLA_UNROLL                                                                                                   \
        for (int i = 0; i < Count; ++i) {                                                                              \
            [[maybe_unused]] const V x = values[i], y = operand;                                                       \
            values[i] = formula;                                                                                       \
        }                                                                                                              \
        continue;                                                                                                      \
    }
#define NABLA_WHOLE_BINARY(Name, formula)                                                                              \
    NABLA_STEP(case_of(Code::Name, false), V::load(at + i * V::width), formula)                                        \
    NABLA_STEP(case_of(Code::Name, true), *start, formula)
#define NABLA_WHOLE_UNARY(Name, formula) NABLA_STEP(case_of(Code::Name, true), x, formula)
#define NABLA_PART(Name, formula) NABLA_STEP(Code::Name, operand[i], formula)

/// Runs the steps from `first` up to an End on `count` elements, of which there are some. It returns that End, which
/// always follows a step that writes.
struct AccumulatorLoop {
    template <class V>
    NABLA_INLINE static const ChainStep* run(const ChainStep* first, const ChainSlot* slots, Index count,
                                             bool streams) {
        constexpr int whole = V::registers / 2, part = V::registers / 4;
        const ChainStep* end = first;
        Index done = count & -Index{whole * V::width};
        if (done > 0) end = run_whole<V, whole>(first, slots, done, streams);
        for (; done < count; done += part * V::width) end = run_part<V, part>(first, slots, done, count - done);
        return end;
    }

private:
    using Code = ChainStep::Code;

    static constexpr int case_of(Code code, bool is_repeated) {
        return 2 * static_cast<int>(code) - (is_repeated ? 0 : 1);
    }

    /// `count` is a multiple of what the accumulator holds. Jumps are what a step costs, so one switch decides all.
    template <class V, int Count>
    NABLA_INLINE static const ChainStep* run_whole(const ChainStep* first, const ChainSlot* slots, Index count,
                                                   bool streams) {
        using T = typename V::Element;
        V values[to_size(Count)];
        NABLA_UNROLL
        for (V& value : values) value = 0;
        Index position = 0;
        for (const ChainStep* next = first;;) {
            const ChainStep* const step = next++;
            const ChainSlot& slot = slots[step->inputs[0]];
            T* const start = reinterpret_cast<T*>(slot.data);
            T* const at = start + position;
            switch (2 * static_cast<Index>(step->code) + slot.mask) {
                NABLA_BINARY_STEPS(NABLA_WHOLE_BINARY)
                NABLA_UNARY_STEPS(NABLA_WHOLE_UNARY)
            case case_of(Code::Total, false): {
                T* const total = start + position / Count;
                (V::load(total) + sum_of<Count>(values)).store(total);
                break;
            }
            default:
                if (streams && step->code == Code::StoreLast && lane_of<V>(at) == 0) {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) values[i].stream(at + i * V::width);
                } else {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) values[i].store(at + i * V::width);
                }
            }
            if (next->code != Code::End) continue;
            position += Count * V::width;
            if (position == count) return next;
            next = first;
        }
    }

    template <int Count, class V>
    NABLA_INLINE static V sum_of(const V* values) {
        if constexpr (Count == 1) return values[0];
        else return sum_of<Count / 2>(values) + sum_of<Count / 2>(values + Count / 2);
    }

    /// For the elements from `position` on, of which `left` are in range. They may be too few to fill the accumulator.
    template <class V, int Count>
    NABLA_INLINE static const ChainStep* run_part(const ChainStep* step, const ChainSlot* slots, Index position,
                                                  Index left) {
        using T = typename V::Element;
        // With AVX-512 a mask costs less than a branch.
        using Span = std::conditional_t<sizeof(V) == 64, PartialSpan<V>, AnySpan<V>>;
        V values[to_size(Count)], operand[to_size(Count)];
        Span spans[to_size(Count)];
        NABLA_UNROLL
        for (int i = 0; i < Count; ++i) values[i] = 0, spans[i] = {std::clamp<Index>(left - i * V::width, 0, V::width)};
        for (;; ++step) {
            const ChainSlot& slot = slots[step->inputs[0]];
            T* const at = opaque(reinterpret_cast<T*>(slot.data) + (position & slot.mask));
            if (slot.mask == 0) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) operand[i] = *at;
            } else if (step->code < Code::Store) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) operand[i] = spans[i].load(at + i * V::width);
            } else {
                if (step->code == Code::Total) {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) operand[i] = spans[i].padded(values[i], 0);
                    T* const total = reinterpret_cast<T*>(slot.data) + (position / (2 * Count) & -V::width);
                    (V::load(total) + sum_of<Count>(operand)).store(total);
                } else {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) spans[i].store(at + i * V::width, values[i]);
                }
                if (step[1].code == Code::End) return step + 1;
                continue;
            }
            switch (step->code) {
                NABLA_BINARY_STEPS(NABLA_PART)
                NABLA_UNARY_STEPS(NABLA_PART)
            default: break;
            }
        }
    }
};

#undef NABLA_PART
#undef NABLA_WHOLE_UNARY
#undef NABLA_WHOLE_BINARY
#undef NABLA_STEP
#undef NABLA_UNARY_STEPS
#undef NABLA_BINARY_STEPS

struct FinishStreams {
    template <class V>
    NABLA_INLINE static void run() {
        V::finish_streams();
    }
};

/// How many totals a step of Code::Total adds `count` elements to.
struct CountTotals {
    template <class V>
    NABLA_INLINE static Index run(Index count) {
        return divide_up(count, V::registers / 2 * V::width) * V::width;
    }
};

/// Without vectors an interpreter would only be slower than the kernels, so then a chain has only those.
inline bool has_accumulator(DType dtype) {
    return dtype == DType::F32 ? uses_vectors<float>() : dtype == DType::F64 && uses_vectors<double>();
}

/// Runs a kernel on the widest vectors of a dtype that `has_accumulator`. No copy of it is compiled for single lanes.
template <class Kernel, class Result, class... Arguments>
NABLA_INLINE Result call_on_lanes([[maybe_unused]] DType dtype, [[maybe_unused]] Arguments... arguments) {
    if constexpr (has_simd<double>)
        if (dtype == DType::F64) return widest_lanes_call<Kernel, double>(arguments...);
    if constexpr (has_simd<float>) return widest_lanes_call<Kernel, float>(arguments...);
    else return Result();
}

} // namespace nabla::detail::NABLA_ISA
