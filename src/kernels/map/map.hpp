// Elementwise kernels. Each operation brings one loop, over rows of contiguous elements of one type.
#pragma once

#include "../simd/dispatch.hpp"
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

/// A base of the few binary operations that are broadcast often enough to be worth more code for it.
struct OftenBroadcast {};

using MapKernel = void (*)(const MapRun&);

/// What to compute: `kernel` works in `dtype`, and an element costs about `cost` additions.
struct MapTask {
    MapKernel kernel;
    DType dtype;
    Typing typing;
    int arity;
    int cost;

    /// What the kernel wants of the output (0) and of the inputs (1 and up).
    DType dtype_of(int array) const {
        return (array == 0 && typing == Typing::Comparison) || (array == 1 && typing == Typing::Selection) ? DType::Bool
                                                                                                           : dtype;
    }
};

namespace NABLA_ISA {

/// One input of a MapRun, a row at a time. `Reach` vectors are read from one position.
template <class V, class Stored, int Reach>
struct MapInput {
    const Stored* row;
    Index mask;
    const Stored* start = nullptr;

    /// `spare` has room for `Reach` vectors.
    NABLA_INLINE void begin_row(Stored* spare) {
        start = V::width == 1 || mask != 0 ? row : spare;
        if (V::width == 1 || mask != 0) return;
        using Raw = std::conditional_t<std::is_same_v<Stored, bool>, std::uint8_t, Stored>;
        const Raw element = *reinterpret_cast<const Raw*>(row);
        NABLA_UNROLL
        for (int i = 0; i < Reach; ++i) {
            if constexpr (std::is_same_v<Stored, bool>) std::memset(spare + i * V::width, element, V::width);
            else V(element).store(spare + i * V::width);
        }
    }
    NABLA_INLINE const Stored* at(Index position) const { return start + (position & mask); }
};

template <class Op, int Arity>
struct MapLoop {
    template <class V>
    NABLA_INLINE static void run(const MapRun* work) {
        using T = typename V::Element;
        using First = std::conditional_t<Op::typing == Typing::Selection, bool, T>;
        if constexpr (V::width > 1 && std::is_base_of_v<OftenBroadcast, Op>)
            if (work->rows > 1 && work->masks[0] != 0 && work->masks[1] == 0 && work->count <= 16 * V::width)
                return with_column<V>(*work);
        // In the cheapest operations, counting and branching would cost more than the arithmetic. F64 goes without,
        // to spare the compiler.
        constexpr int reach = V::width > 1 && sizeof(T) == 4 && Op::cost == 1 ? 4 : 1;
        alignas(V) First first_spare[to_size(reach * V::width)];
        alignas(V) T spares[2][to_size(reach * V::width)];
        auto* output = static_cast<std::conditional_t<Op::typing == Typing::Comparison, bool, T>*>(work->output);
        MapInput<V, First, reach> x{static_cast<const First*>(work->inputs[0]), Arity == 1 ? -1 : work->masks[0]};
        MapInput<V, T, reach> y{static_cast<const T*>(work->inputs[1]), work->masks[1]};
        MapInput<V, T, reach> z{static_cast<const T*>(work->inputs[2]), work->masks[2]};
        const auto result = [&](Index i, int offset, auto span) NABLA_INLINE_LAMBDA {
            const auto first = span.load(x.at(i) + offset);
            if constexpr (Arity == 1) return Op::forward(first);
            else if constexpr (Arity == 2) return Op::forward(first, span.load(y.at(i) + offset));
            else return Op::forward(first, span.load(y.at(i) + offset), span.load(z.at(i) + offset));
        };
        const auto body = [&](Index i, auto span) NABLA_INLINE_LAMBDA { span.store(output + i, result(i, 0, span)); };

        const Index count = work->count;
        for (Index rows_left = work->rows;;) {
            x.begin_row(first_spare);
            if constexpr (Arity > 1) y.begin_row(spares[0]);
            if constexpr (Arity > 2) z.begin_row(spares[1]);
            Index done = 0;
            if constexpr (reach > 1) done = by_fours<V>(output, count, work->streams, result);
            if constexpr (Op::cost >= 12) for_vectors_compactly<V>(count, body);
            else for_vectors<V>(count, body, done);

            if (--rows_left == 0) return;
            output += work->row_strides[0];
            x.row += work->row_strides[1];
            if constexpr (Arity > 1) y.row += work->row_strides[2];
            if constexpr (Arity > 2) z.row += work->row_strides[3];
        }
    }

private:
    /// Short rows that each have one number for the second operand, such as the channels of small images.
    template <class V>
    NABLA_INLINE static void with_column(const MapRun run) {
        using T = typename V::Element;
        const Index output_stride = run.row_strides[0], x_stride = run.row_strides[1], y_stride = run.row_strides[2];
        T* output = static_cast<T*>(run.output);
        const T *x = static_cast<const T*>(run.inputs[0]), *y = static_cast<const T*>(run.inputs[1]);
        for (Index row = 0; row < run.rows; ++row, output += output_stride, x += x_stride, y += y_stride) {
            const V number = *y;
            for_vectors<V>(run.count, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(output + i, Op::forward(span.load(x + i), number));
            });
        }
    }

    /// Returns how many elements it did.
    template <class V, class Output, class Result>
    NABLA_INLINE static Index by_fours(Output* output, Index count, bool streams, const Result& result) {
        constexpr WholeSpan<V> whole;
        if (count < 4 * V::width) return 0;
        // Vectors that straddle cache lines are slow, so in a long row the loop starts where the output is aligned. The
        // first vector is computed before it and stored after it, since the output may be an input.
        const auto past_boundary =
            static_cast<Index>(reinterpret_cast<std::uintptr_t>(output) / sizeof(Output) % V::width);
        const bool aligns = std::is_base_of_v<OftenBroadcast, Op> && past_boundary > 0 && count >= 32 * V::width;
        const auto first = result(0, 0, whole);
        Index done = aligns ? V::width - past_boundary : 0;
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
        if (aligns) whole.store(output, first);
        if (streams) V::finish_streams();
        return done;
    }
};

template <class Op, int Arity, class T>
void map_kernel(const MapRun& work) {
    simd_call<MapLoop<Op, Arity>, T>(&work);
}

/// An ordinary store first reads the cache line that it is about to replace. From this size on, that is a read from
/// memory, and the line will be gone before anyone wants it.
inline constexpr Index streamed_bytes = 24 << 20;

/// For arrays that are already contiguous and of the dtypes that the kernel wants.
inline void map_contiguous(const MapTask& task, const MapRun& whole) {
    if (whole.count * task.cost < 2 * work_per_task) return task.kernel(whole);
    constexpr Index unit = 64; // ranges start on a cache line
    const bool streams = has_vectors && whole.count * size_of(task.dtype) >= streamed_bytes &&
                         std::count(whole.inputs, whole.inputs + task.arity, whole.output) == 0 &&
                         reinterpret_cast<std::uintptr_t>(whole.output) % alignment == 0;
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

} // namespace NABLA_ISA
} // namespace nabla::detail
