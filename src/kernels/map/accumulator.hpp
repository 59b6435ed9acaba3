// An interpreter for the cheap steps of a chain. Its accumulator is half of all vector registers, so one jump to a
// step's code serves up to 256 elements, and a value that only the next step needs never goes to memory.
//
// A product and the sum after it are in different cases of a switch, so no compiler can contract them into one
// multiply-add, which would round differently.
#pragma once

#include "../simd/transcendental.hpp"
#include "chain.hpp"

namespace nabla::detail::NABLA_ISA {

template <class V, int Count>
struct Accumulator {
    using T = typename V::Element;
    using Code = ChainStep::Code;
    static constexpr Index size = Index{Count} * V::width;

    V values[to_size(Count)];

    /// For steps that write nothing. `operand(i)` gives the operand's vectors. Returns false at the end of the run.
    /// Without `TakesUnary`, the step is known to have an operand.
    template <bool TakesUnary, class Operand>
    NABLA_INLINE bool compute(Code code, const Operand& operand) {
#define NABLA_X(Name, is_possible, formula)                                                                            \
    case Code::Name:                                                                                                   \
        if constexpr (is_possible) {                                                                                   \
            NABLA_UNROLL                                                                                               \
            for (int i = 0; i < Count; ++i) {                                                                          \
                V& x = values[i];                                                                                      \
                x = formula;                                                                                           \
            }                                                                                                          \
        }                                                                                                              \
        return true
        switch (code) {
            NABLA_X(Load, true, operand(i));
            NABLA_X(Add, true, x + operand(i));
            NABLA_X(Sub, true, x - operand(i));
            NABLA_X(SubFrom, true, operand(i) - x);
            NABLA_X(Mul, true, x * operand(i));
            NABLA_X(Div, true, x / operand(i));
            NABLA_X(DivInto, true, operand(i) / x);
            NABLA_X(Maximum, true, vec::maximum(x, operand(i)));
            NABLA_X(Minimum, true, vec::minimum(x, operand(i)));
            NABLA_X(ReluBackward, true, V::select(operand(i) <= 0, 0, x));
            NABLA_X(Neg, TakesUnary, -x);
            NABLA_X(Abs, TakesUnary, x.abs());
            NABLA_X(Square, TakesUnary, x * x);
            NABLA_X(Sqrt, TakesUnary, x.sqrt());
            NABLA_X(Relu, TakesUnary, V::select(x <= 0, 0, x));
        default: return false;
        }
#undef NABLA_X
    }

    /// Runs the steps on `size` elements from `position` on, and returns the End.
    NABLA_INLINE const ChainStep* run_whole(const ChainStep* step, const ChainSlot* slots, Index position,
                                            bool streams) {
        for (;; ++step) {
            const ChainSlot& slot = slots[step->inputs[0]];
            if (slot.mask == 0) {
                const V number = *reinterpret_cast<const T*>(slot.data);
                if (!compute<true>(step->code, [&](int) NABLA_INLINE_LAMBDA { return number; })) return step;
                continue;
            }
            T* const at = opaque(reinterpret_cast<T*>(slot.data) + position);
            if (step->code < Code::Store) {
                compute<false>(step->code, [&](int i) NABLA_INLINE_LAMBDA { return V::load(at + i * V::width); });
            } else if (streams && step->code == Code::StoreLast && lane_of<V>(at) == 0) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) values[i].stream(at + i * V::width);
            } else {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) values[i].store(at + i * V::width);
            }
        }
    }

    /// The same where only `count` elements are left, which may be fewer than `size`.
    NABLA_INLINE const ChainStep* run_part(const ChainStep* step, const ChainSlot* slots, Index position, Index count) {
        for (;; ++step) {
            const ChainSlot& slot = slots[step->inputs[0]];
            T* const at = reinterpret_cast<T*>(slot.data) + (position & slot.mask);
            if (step->code >= Code::Store) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i)
                    if (count > i * V::width) AnySpan<V>{count - i * V::width}.store(at + i * V::width, values[i]);
                continue;
            }
            V operand[to_size(Count)];
            if (slot.mask == 0) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) operand[i] = *at;
            } else if (count >= size) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) operand[i] = V::load(at + i * V::width);
            } else {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i)
                    operand[i] = count > i * V::width ? AnySpan<V>{count - i * V::width}.load(at + i * V::width) : V(0);
            }
            if (!compute<true>(step->code, [&](int i) NABLA_INLINE_LAMBDA { return operand[i]; })) return step;
        }
    }
};

/// Runs the steps from `first` up to an End on `count` elements, of which there are some. It returns that End.
struct AccumulatorLoop {
    template <class V>
    NABLA_INLINE static const ChainStep* run(const ChainStep* first, const ChainSlot* slots, Index count,
                                             bool streams) {
        const ChainStep* end = first;
        Index done = 0;
        Accumulator<V, V::registers / 2> whole;
        NABLA_UNROLL
        for (V& value : whole.values) value = 0;
        for (; done + whole.size <= count; done += whole.size) end = whole.run_whole(first, slots, done, streams);
        Accumulator<V, 4> part{{0, 0, 0, 0}};
        for (; done < count; done += part.size) end = part.run_part(first, slots, done, count - done);
        return end;
    }
};

struct FinishStreams {
    template <class V>
    NABLA_INLINE static void run() {
        V::finish_streams();
    }
};

/// Without vectors an interpreter would only be slower than the kernels, so then a chain has only those.
inline bool has_accumulator(DType dtype) {
    return dtype == DType::F32 ? uses_vectors<float>() : dtype == DType::F64 && uses_vectors<double>();
}

template <class Single = float, class Double = double>
NABLA_INLINE const ChainStep* accumulate(const ChainStep* first, [[maybe_unused]] const ChainSlot* slots,
                                         [[maybe_unused]] Index count, [[maybe_unused]] bool streams) {
    if constexpr (has_simd<Double>)
        if (first->dtype == DType::F64) return widest_lanes_call<AccumulatorLoop, Double>(first, slots, count, streams);
    if constexpr (has_simd<Single>) return widest_lanes_call<AccumulatorLoop, Single>(first, slots, count, streams);
    else return first;
}

} // namespace nabla::detail::NABLA_ISA
