// An interpreter for the common steps of a chain. Its accumulator is half of all vector registers, so one jump to a
// step's code serves up to 256 elements, and a value that only the next step needs never goes to memory.
//
// A product and the sum after it are in different cases of a switch, or else fenced, so no compiler can contract them
// into one multiply-add, which would round differently.
#pragma once

#include "../simd/transcendental.hpp"
#include "chain.hpp"

namespace nabla::detail::NABLA_ISA {

// What each step makes of a vector `x` of the accumulator, and of the operand's `y`.
// clang-format off
#define NABLA_BINARY_STEPS(X) \
    X(Add, x + y) X(Sub, x - y) X(SubFrom, y - x) X(Mul, x * y) X(Div, x / y) X(DivInto, y / x) \
    X(Maximum, vec::maximum(x, y)) X(Minimum, vec::minimum(x, y)) X(ReluBackward, V::select(y <= 0, 0, x)) \
    X(AddScaled, x + (y * *step.factor).fenced()) X(MulScaled, x * (y * *step.factor).fenced())
#define NABLA_UNARY_STEPS(X) \
    X(Neg, -x) X(Abs, x.abs()) X(Square, x * x) X(Sqrt, x.sqrt()) X(Relu, V::select(x <= 0, 0, x)) \
    X(Exp, (costly<Code::Exp>(x))) X(Sigmoid, (costly<Code::Sigmoid>(x))) X(Tanh, (costly<Code::Tanh>(x)))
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
    NABLA_STEP(case_of(Code::Name, 1), V::load(at(i)), formula)                                                        \
    NABLA_STEP(case_of(Code::Name, 0), *start, formula)
#define NABLA_WHOLE_UNARY(Name, formula) NABLA_STEP(case_of(Code::Name, 0), x, formula)
#define NABLA_PART(Name, formula) NABLA_STEP(Code::Name, operand[i], formula)

struct AccumulatorSize {
    template <class V>
    NABLA_INLINE static Index run() {
        return V::registers / 2 * V::width;
    }
};

/// Runs the steps from `step` up to an End on a tile that is not empty. It returns that End, which always follows a
/// step that writes.
struct AccumulatorLoop {
    template <class V, class T = typename V::Element>
    NABLA_INLINE static const ChainStep* run(const ChainStep* step, const Tile* tiles, Index rows, Index columns,
                                             bool streams) {
        Bound<T> steps[Chain::max_steps], *end = steps;
        Index gaps = 0;
        for (; step->code != Code::End; ++step) {
            const Tile& x = tiles[step->inputs[0]];
            *end++ = {x.row<T>(0), x.row_stride, case_of(step->code, x.column_stride),
                      tiles[step->inputs[1]].row<T>(0)};
            gaps |= x.row_stride - x.column_stride * columns;
        }
        if (gaps == 0) columns *= std::exchange(rows, 1); // in all operands, each row begins where the last one ended

        constexpr int count = V::registers / 2;
        const Index rest = columns & (count * V::width - 1);
        const Index whole = rest > count / 2 * V::width ? columns : columns - rest;
        for (Index i = whole; i < columns; i += 4 * V::width) run_part<V, 4>(steps, end, rows, i, columns - i);
        if (whole > 0) run_whole<V, count>(steps, end, rows, whole, streams);
        return step;
    }

private:
    using Code = ChainStep::Code;

    /// A step with its operand looked up.
    template <class T>
    struct Bound {
        T* data;
        Index row_stride;
        Index which; ///< its `case_of`
        const T* factor;
    };

    static constexpr Index case_of(Code code, Index column_stride) {
        return 2 * static_cast<Index>(code) + column_stride;
    }

    /// In F64 their code would be too long, so there a chain calls their kernels instead.
    template <Code Which, class V>
    NABLA_INLINE static V costly(const V& x) {
        if constexpr (!vec::is_single<V>) return x;
        else if constexpr (Which == Code::Exp) return vec::exp(x);
        else if constexpr (Which == Code::Sigmoid) return vec::sigmoid(x);
        else return vec::tanh(x);
    }

    /// Jumps are what a step costs, so one switch decides all. The end of a row must fill at least half the
    /// accumulator. The second half then moves back and overlaps the first, so that no vector needs a mask. That is
    /// safe in place too, since a step is done with both halves before the next begins.
    template <class V, int Count, class T>
    NABLA_INLINE static void run_whole(Bound<T>* first, const Bound<T>* end, Index rows, Index columns, bool streams) {
        constexpr Index half = Count / 2 * V::width;
        V values[to_size(Count)], total = 0;
        NABLA_UNROLL
        for (V& value : values) value = 0;
        Index row = 0, position = 0, second = std::min(half, columns - half);
        for (const Bound<T>* next = first;;) {
            next = opaque(next + 1); // or each case would end in two jumps
            const Bound<T>& step = next[-1];
            T* const start = step.data;
            const auto at = [&](int i) NABLA_INLINE_LAMBDA {
                return opaque(start + (i < Count / 2 ? position : second)) + i * V::width % half;
            };
            // Most rows are not aligned, and a vector that straddles two cache lines is very slow to miss them.
            const auto prefetch_next_row = [&]() NABLA_INLINE_LAMBDA {
                if (rows == 1) return;
                NABLA_UNROLL
                for (Index i = 0; i < 2 * half; i += cache_line<T>) prefetch(at(0), step.row_stride + i);
            };
            switch (step.which) {
                NABLA_BINARY_STEPS(NABLA_WHOLE_BINARY)
                NABLA_UNARY_STEPS(NABLA_WHOLE_UNARY)
                NABLA_STEP(case_of(Code::Load, 0), *start, y)
            case case_of(Code::Load, 1):
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) values[i] = V::load(at(i));
                prefetch_next_row();
                continue;
            case case_of(Code::Total, 0):
                if (const Index overlap = position + half - second; overlap > 0) {
                    NABLA_UNROLL
                    for (int i = 0; i < Count / 2; ++i)
                        values[Count / 2 + i] = V::select(V::first(overlap - i * V::width), 0, values[Count / 2 + i]);
                }
                total = total + sum_of<Count>(values);
                if (second + half == columns) *start += total.sum(), total = 0;
                break;
            case case_of(Code::StoreLast, 1):
                if (streams && lane_of<V>(at(0)) == 0 && lane_of<V>(at(Count / 2)) == 0) {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) values[i].stream(at(i));
                    break;
                }
                prefetch_next_row();
                [[fallthrough]];
            case case_of(Code::Store, 1):
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) values[i].store(at(i));
                break;
            default: never_reached();
            }
            if (next != end) continue;
            next = first;
            position += 2 * half;
            if (position >= columns) {
                if (++row == rows) return;
                for (Bound<T>* each = first; each != end; ++each) each->data += each->row_stride;
                position = 0;
            }
            second = std::min(position + half, columns - half);
        }
    }

    /// In pairs. Without the fences, -ffast-math would make one long running total of them, which loses digits.
    template <int Count, class V>
    NABLA_INLINE static V sum_of(const V* values) {
        if constexpr (Count == 1) return values[0];
        else return (sum_of<Count / 2>(values) + sum_of<Count / 2>(values + Count / 2)).fenced();
    }

    /// For `Count` vectors of each row, from `position` on, of whose elements only `left` may be in range.
    template <class V, int Count, class T>
    NABLA_INLINE static void run_part(const Bound<T>* first, const Bound<T>* end, Index rows, Index position,
                                      Index left) {
        // With AVX-512 a mask costs less than a branch.
        using Span = std::conditional_t<sizeof(V) == 64, PartialSpan<V>, AnySpan<V>>;
        V values[to_size(Count)], operand[to_size(Count)];
        Span spans[to_size(Count)];
        NABLA_UNROLL
        for (int i = 0; i < Count; ++i) values[i] = 0, spans[i] = {std::clamp<Index>(left - i * V::width, 0, V::width)};
        Index row = 0;
        for (const Bound<T>* next = first;;) {
            const Bound<T>& step = *next++;
            T* const start = step.data + row * step.row_stride;
            if (step.which > case_of(Code::End, 0)) {
                if (step.which == case_of(Code::Total, 0)) {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) operand[i] = spans[i].padded(values[i], 0);
                    *start += sum_of<Count>(operand).sum();
                } else {
                    NABLA_UNROLL
                    for (int i = 0; i < Count; ++i) spans[i].store(start + position + i * V::width, values[i]);
                }
                if (next != end) continue;
                if (++row == rows) return;
                next = first;
                continue;
            }
            if ((step.which & 1) == 0) {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) operand[i] = *start;
            } else {
                NABLA_UNROLL
                for (int i = 0; i < Count; ++i) operand[i] = spans[i].load(start + position + i * V::width);
            }
            switch (static_cast<Code>(step.which >> 1)) {
                NABLA_PART(Load, y)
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

/// How many elements the accumulator holds. That is a power of two.
NABLA_LAZY Index accumulator_size(DType dtype) { return call_on_lanes<AccumulatorSize, Index>(dtype); }

} // namespace nabla::detail::NABLA_ISA
