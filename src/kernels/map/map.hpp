// Elementwise kernels. Each operation brings one loop, over a row of contiguous elements of one type.
#pragma once

#include "../simd/hints.hpp"
#include "grid.hpp"

namespace nabla::detail {

inline constexpr int max_arity = 3;

/// How an elementwise operation's dtype follows from those of its operands.
enum class Typing : std::uint8_t {
    Arithmetic, ///< their common type
    Signed,     ///< the same, but not for Bool
    Float,      ///< the same, but integers give F32
    Comparison, ///< Bool, which `forward` gives as a Mask
    Selection,  ///< the first is Bool, which `forward` takes as a Mask; the common type of the rest
    Bits,       ///< their common type, which `check` does not let be a float
};

/// Rows of `count` elements. Input `i` is read at `position & masks[i]`: a mask of 0 repeats one element.
/// The input of a unary operation is never repeated.
struct MapRun {
    void* output;
    const void* inputs[max_arity];
    Index masks[max_arity];
    Index count;
    bool streams = false; ///< the output is aligned, and would only push everything else out of the caches
    Index rows = 1;
    const Index* row_strides = nullptr; ///< of the output and then the inputs, if there are several rows
};

/// A base of the few binary operations that are broadcast so often that their F32 kernels get a loop over rows too.
struct OftenBroadcast {};

/// A base of the costly operations in which few programs spend their time. They get no copy for AVX-512.
struct SeldomHot {};

/// A base of those in which many do. They get one in F64 too.
struct OftenHot {};

/// Computes either the first row or all of them, and returns whether it did all.
using MapKernel = bool (*)(const MapRun&);

/// What to compute: `kernel` works in `dtype`, and an element costs about `cost` additions.
struct MapTask {
    MapKernel kernel;
    DType dtype;
    Typing typing;
    int arity;
    int cost;
    bool is_often_broadcast;

    /// What the kernel wants of the output (0) and of the inputs (1 and up).
    DType dtype_of(int array) const {
        return (array == 0 && typing == Typing::Comparison) || (array == 1 && typing == Typing::Selection) ? DType::Bool
                                                                                                           : dtype;
    }
};

namespace NABLA_ISA {

/// A row of one input. An element that repeats is written out `Unroll` vectors wide, and read at position 0, so one
/// loop without branches serves both cases.
template <class V, class Stored, int Unroll>
struct MapInput {
    const Stored* start;
    Index mask;

    NABLA_INLINE MapInput(const void* row, Index position_mask, Stored* spare)
        : start(static_cast<const Stored*>(row)), mask(position_mask) {
        if (V::width == 1 || mask != 0) return;
        if constexpr (std::is_same_v<Stored, bool>) {
            std::memset(spare, *static_cast<const std::uint8_t*>(row), to_size(Unroll * V::width));
        } else {
            const V element = *start;
            NABLA_UNROLL
            for (int i = 0; i < Unroll; ++i) element.store(spare + i * V::width);
        }
        start = spare;
    }
    NABLA_INLINE const Stored* at(Index position) const { return start + (position & mask); }

    /// Goes on with a copy of the last `count` elements, from `position` on, which is padded to a whole vector.
    NABLA_INLINE void move_to_tail(Index position, Index count, Stored* spare) {
        WholeSpan<V>{}.store(spare, PartialSpan<V>{count}.load(at(position)));
        start = spare;
    }
};

/// Every copy of an operation's body costs compile time, so most loops have a single one.
template <class Op, int Arity>
struct MapLoop {
    static constexpr bool is_often_broadcast = std::is_base_of_v<OftenBroadcast, Op>;

    template <class V>
    NABLA_INLINE static bool run(const MapRun* work) {
        if constexpr (V::width > 1 && sizeof(typename V::Element) == 4 && is_often_broadcast) {
            const MapRun all = *work;
            auto* output = static_cast<float*>(all.output);
            const auto *x = static_cast<const float*>(all.inputs[0]), *y = static_cast<const float*>(all.inputs[1]);
            if (all.rows > 1 && all.masks[0] != 0 && all.masks[1] == 0 && all.count >= V::width &&
                all.count <= 16 * V::width)
                return with_column<V>(all, output, x, y);
            for (Index rows_left = all.rows;; output += all.row_strides[0]) {
                one_row<V>(all, output, x, y, nullptr);
                if (--rows_left == 0) return true;
                x += all.row_strides[1];
                y += all.row_strides[2];
            }
        } else {
            one_row<V>(*work, work->output, work->inputs[0], work->inputs[1], work->inputs[2]);
            return false;
        }
    }

private:
    template <class V>
    NABLA_INLINE static void one_row(const MapRun& work, void* to, const void* x_row, const void* y_row,
                                     const void* z_row) {
        using T = typename V::Element;
        using First = std::conditional_t<Op::typing == Typing::Selection, bool, T>;
        using Output = std::conditional_t<Op::typing == Typing::Comparison, bool, T>;
        // In the cheapest operations, counting and branching would cost more than the arithmetic. Only F32 is used
        // often enough to be worth unrolling for that.
        constexpr int unroll = V::width > 1 && sizeof(T) == 4 && Op::cost == 1 ? 4 : 1;
        alignas(V) First first_spare[to_size(unroll * V::width)];
        alignas(V) T spares[2][to_size(unroll * V::width)];
        MapInput<V, First, unroll> x(x_row, Arity > 1 ? work.masks[0] : -1, first_spare);
        MapInput<V, T, unroll> y(y_row, Arity > 1 ? work.masks[1] : -1, spares[0]);
        MapInput<V, T, unroll> z(z_row, Arity > 2 ? work.masks[2] : -1, spares[1]);
        auto* output = static_cast<Output*>(to);
        const auto result = [&](Index i, int offset, auto span) NABLA_INLINE_LAMBDA {
            const auto first = span.load(x.at(i) + offset);
            if constexpr (Arity == 1) return Op::forward(first);
            else if constexpr (Arity == 2) return Op::forward(first, span.load(y.at(i) + offset));
            else return Op::forward(first, span.load(y.at(i) + offset), span.load(z.at(i) + offset));
        };
        const auto body = [&](Index i, auto span) NABLA_INLINE_LAMBDA { span.store(output + i, result(i, 0, span)); };

        const Index count = work.count;
        if constexpr (unroll > 1) {
            for_vectors<V>(count, body, by_fours<V>(output, count, work.streams, result));
        } else if constexpr (V::width == 1 || Op::cost == 1 || is_often_broadcast) {
            for_vectors<V>(count, body);
        } else {
            // The same loop runs once more for the elements that do not fill a vector, on padded copies of them.
            const Index rest = count & (V::width - 1);
            alignas(V) Output last[to_size(V::width)];
            for (Index end = count - rest;; end = V::width, output = last) {
                for (Index i = 0; i < end; i += V::width) {
                    if constexpr (sizeof(V) == 64) { // so much arithmetic keeps the processor from looking far ahead
                        prefetch(x.at(i), 16 * V::width);
                        prefetch(output + i, 16 * V::width);
                    }
                    body(i, WholeSpan<V>{});
                }
                if (rest == 0) return;
                if (output == last) break;
                x.move_to_tail(end, rest, first_spare);
                if constexpr (Arity > 1) y.move_to_tail(end, rest, spares[0]);
                if constexpr (Arity > 2) z.move_to_tail(end, rest, spares[1]);
            }
            copy_fewer_than<V::width>(static_cast<Output*>(to) + count - rest, last, rest);
        }
    }

    /// Short rows that each have one number for the second operand, such as the channels of small images.
    template <class V>
    NABLA_INLINE static bool with_column(const MapRun& run, float* output, const float* x, const float* y) {
        const Index output_stride = run.row_strides[0], x_stride = run.row_strides[1], y_stride = run.row_strides[2];
        const Index last_start = run.count - V::width;
        for (Index row = 0; row < run.rows; ++row, output += output_stride, x += x_stride, y += y_stride) {
            const V number = *y;
            // The last vector overlaps the one before. It is computed first, since the output may be an input.
            const V last = Op::forward(V::load(x + last_start), number);
            for (Index i = 0; i < last_start; i += V::width) Op::forward(V::load(x + i), number).store(output + i);
            last.store(output + last_start);
        }
        return true;
    }

    /// Computes the start of a row four vectors at a time, and returns how many elements that was.
    template <class V, class Output, class Result>
    NABLA_INLINE static Index by_fours(Output* output, Index count, bool streams, const Result& result) {
        constexpr WholeSpan<V> whole;
        if (count < 4 * V::width) return 0;
        Index done = 0;
        [[maybe_unused]] V first = 0;
        if constexpr (is_often_broadcast) {
            // Vectors that straddle cache lines are slow, so in a long row the loop starts where the output is aligned.
            // The first vector is computed before it and stored after it, since the output may be an input.
            const auto misalignment = (0 - reinterpret_cast<std::uintptr_t>(output)) / sizeof(Output) % V::width;
            if (count >= 32 * V::width) done = static_cast<Index>(misalignment);
            first = result(0, 0, whole);
        }
        for (; done + 4 * V::width <= count; done += 4 * V::width) {
            const decltype(result(done, 0, whole)) four[] = {result(done, 0, whole), result(done, V::width, whole),
                                                             result(done, 2 * V::width, whole),
                                                             result(done, 3 * V::width, whole)};
            if constexpr (std::is_same_v<Output, bool>) {
                V::store_four_masks(output + done, four);
            } else if (streams) {
                NABLA_UNROLL
                for (int i = 0; i < 4; ++i) four[i].stream(output + done + i * V::width);
            } else {
                NABLA_UNROLL
                for (int i = 0; i < 4; ++i) four[i].store(output + done + i * V::width);
            }
        }
        if constexpr (is_often_broadcast)
            if (done % V::width != 0) first.store(output);
        if (streams) V::finish_streams();
        return done;
    }
};

template <class Op, int Arity, class T>
bool map_kernel(const MapRun& work) {
    // AVX-512 speeds up arithmetic and not memory, so it is worth another copy only of the costly loops.
    if constexpr (std::is_base_of_v<OftenHot, Op> ||
                  (std::is_same_v<T, float> && Op::cost >= 4 && !std::is_base_of_v<SeldomHot, Op>))
        return widest_call<MapLoop<Op, Arity>, T>(&work);
    else return simd_call<MapLoop<Op, Arity>, T>(&work);
}

/// Computes all rows of `run`, and uses it up.
inline void map_rows(const MapTask& task, MapRun& run) {
    if (task.kernel(run) || run.rows == 1) return;
    std::ptrdiff_t steps[max_arity + 1] = {};
    for (int i = 0; i <= task.arity; ++i)
        steps[i] = static_cast<std::ptrdiff_t>(run.row_strides[i] * size_of(task.dtype_of(i)));
    while (--run.rows > 0) {
        run.output = static_cast<char*>(run.output) + steps[0];
        for (int i = 0; i < task.arity; ++i) run.inputs[i] = static_cast<const char*>(run.inputs[i]) + steps[i + 1];
        task.kernel(run);
    }
}

/// An ordinary store first reads the cache line that it is about to replace. From this size on, that is a read from
/// memory, and the line will be gone before anyone wants it.
inline constexpr Index streamed_bytes = 24 << 20;

NABLA_NOINLINE inline void map_in_parallel(const MapTask& task, const MapRun& whole) {
    constexpr Index unit = 64; // ranges start on a cache line
    bool streams = has_vectors && whole.count * size_of(task.dtype) >= streamed_bytes &&
                   reinterpret_cast<std::uintptr_t>(whole.output) % alignment == 0;
    for (int i = 0; i < task.arity; ++i) streams = streams && whole.inputs[i] != whole.output;
    parallel_ranges(divide_up(whole.count, unit), unit * task.cost, [&](Index begin, Index end) {
        MapRun part = whole;
        part.output = static_cast<char*>(whole.output) + begin * unit * size_of(task.dtype_of(0));
        for (int i = 0; i < task.arity; ++i)
            part.inputs[i] = static_cast<const char*>(whole.inputs[i]) +
                             (begin * unit & whole.masks[i]) * size_of(task.dtype_of(i + 1));
        part.count = std::min(end * unit, whole.count) - begin * unit;
        part.streams = streams;
        task.kernel(part);
    });
}

/// For arrays that are already contiguous and of the dtypes that the kernel wants.
inline void map_contiguous(const MapTask& task, const MapRun& whole) {
    if ((has_workers || has_vectors) && whole.count * task.cost >= 2 * work_per_task) map_in_parallel(task, whole);
    else task.kernel(whole);
}

} // namespace NABLA_ISA
} // namespace nabla::detail
