// Reductions and scans along the middle axis of a contiguous (outer, length, inner) array.
#pragma once

#include "../../core/memory.hpp"
#include "../../core/parallel.hpp"
#include "../simd/hints.hpp"
#include "../simd/transcendental.hpp"
#include "short_rows.hpp"

namespace nabla::detail {

/// Any contiguous array, seen from one of its axes.
struct AxisSplit {
    Index outer;
    Index length;
    Index inner;
};

// A reducer maps each element with `lift`, and folds with `combine` from `identity`. `Next` is the reducer for partial
// results. If it `is_centred`, each result comes with a centre, which is first subtracted from its elements. If it
// `selects` one of its elements, the order in which it meets them cannot change the result.

struct SumReducer {
    using Next = SumReducer;
    static constexpr bool is_centred = false;
    static constexpr bool selects = false;
    static constexpr bool watches_for_nan = false;
    template <class T>
    NABLA_INLINE static T identity() {
        return 0;
    }
    template <class V>
    NABLA_INLINE static V lift(const V& x) {
        return x;
    }
    template <class V>
    NABLA_INLINE static V combine(const V& a, const V& b) {
        return a + b;
    }
};

struct SquareSumReducer : SumReducer {
    template <class V>
    NABLA_INLINE static V lift(const V& x) {
        return x * x;
    }
};

struct DeviationReducer : SquareSumReducer {
    static constexpr bool is_centred = true;
};

struct ProductReducer : SumReducer {
    using Next = ProductReducer;
    template <class T>
    NABLA_INLINE static T identity() {
        return 1;
    }
    template <class V>
    NABLA_INLINE static V combine(const V& a, const V& b) {
        using T = typename V::Element;
        const V product = a * b;
        // A subnormal product has lost digits, which later factors could bring into view. A 0 stays to be noticed.
        if constexpr (is_integer<T>) return product;
        else return V::select(product.abs() < std::numeric_limits<T>::min(), 0, product);
    }
};

template <bool Largest>
struct ExtremeReducer : SumReducer {
    using Next = ExtremeReducer;
    static constexpr bool selects = true;
    static constexpr bool watches_for_nan = true;

    template <class T>
    NABLA_INLINE static T identity() {
        if constexpr (is_integer<T>) return Largest ? std::numeric_limits<T>::min() : std::numeric_limits<T>::max();
        else return Largest ? -positive_infinity<T>() : positive_infinity<T>();
    }

    template <class V>
    NABLA_INLINE static V combine(const V& a, const V& b) {
        if constexpr (Largest) return vec::maximum(b, a);
        else return vec::minimum(b, a);
    }

    /// A third of the work, but the result is unspecified if there is a NaN.
    template <class V>
    NABLA_INLINE static V combine_numbers(const V& a, const V& b) {
        return Largest ? b.at_least_number(a) : b.at_most_number(a);
    }
};

using MaxReducer = ExtremeReducer<true>;
using MinReducer = ExtremeReducer<false>;

/// For callers that will meet any NaN again.
struct LooseMaxReducer : MaxReducer {
    static constexpr bool watches_for_nan = false;
    template <class V>
    NABLA_INLINE static V combine(const V& a, const V& b) {
        return combine_numbers(a, b);
    }
};

namespace NABLA_ISA {

// No running total takes in more than one block; then the blocks' results are reduced in the same way. Rounding
// error so grows with the logarithm of the length (Higham, "The accuracy of floating point summation", 1993).
#ifdef NABLA_VECTORS
inline constexpr Index row_block = Index{256} * std::min(Vec<float>::width, 8); // fewer lanes make longer running sums
#else
inline constexpr Index row_block = 256;
#endif
inline constexpr Index column_block = 64;

/// Asks the cache for `Count` vectors, which start `ahead` elements after `x`.
template <class V, int Count = 1, class T>
NABLA_INLINE void prefetch_vectors([[maybe_unused]] const T* x, [[maybe_unused]] Index ahead) {
    if constexpr (V::width > 1) {
        NABLA_UNROLL
        for (Index i = 0; i < Index{Count} * V::width; i += cache_line<T>) prefetch(x, ahead + i);
    }
}

template <class Reducer, class V>
NABLA_INLINE V lifted(const V& x, const V& centre) {
    return Reducer::lift(Reducer::is_centred ? (x - centre).fenced() : x);
}

/// The extreme of at least four vectors' worth of elements. It returns false if it may have passed over a NaN.
template <class Reducer, class V, class T>
NABLA_INLINE bool find_extreme_number(const T* x, Index count, T& extreme) {
    const auto combine = [](const V& a, const V& b) NABLA_INLINE_LAMBDA { return Reducer::combine_numbers(a, b); };
    const V start = *x;
    V totals[4] = {start, start, start, start}; // independent, to hide the latency of `combine`
    // A sum of products notices a NaN in two vectors at once. It also raises false alarms, which only cost time.
    V alarms[2] = {0, 0};
    const auto take_in = [&](const T* from) NABLA_INLINE_LAMBDA {
        NABLA_UNROLL
        for (int i = 0; i < 2; ++i) {
            const V a = in_register(V::load(from + 2 * i * V::width));
            const V b = in_register(V::load(from + (2 * i + 1) * V::width));
            totals[2 * i] = combine(totals[2 * i], a);
            totals[2 * i + 1] = combine(totals[2 * i + 1], b);
            if constexpr (Reducer::watches_for_nan) alarms[i] = V::fma(a, b, alarms[i]);
        }
    };
    // Meeting an element twice does no harm. So the ends overlap the middle, whose vectors straddle no cache lines.
    take_in(x);
    for (Index i = 4 * V::width - lane_of<V>(x); i + 4 * V::width < count; i += 4 * V::width) take_in(x + i);
    take_in(x + count - 4 * V::width);
    extreme = combine(combine(totals[0], totals[1]), combine(totals[2], totals[3])).folded(combine).first_lane();
    return !Reducer::watches_for_nan || !V::any(alarms[0].is_nan() || alarms[1].is_nan());
}

template <class Reducer, class V, bool MayBeLong = true, class T>
NABLA_INLINE T reduce_run(const T* x, Index count, T centre = 0) {
    const V identity = Reducer::template identity<T>();
    V total = identity;
    Index done = 0;
    if constexpr (MayBeLong && Reducer::selects && V::width > 1) {
        if (T extreme; count >= 4 * V::width && find_extreme_number<Reducer, V>(x, count, extreme)) return extreme;
    } else if (MayBeLong && !Reducer::selects && count >= 4 * V::width) {
        // Several totals hide the latency of `combine`, and also keep its rounding errors small.
        V totals[4] = {identity, identity, identity, identity};
        for (; done + 4 * V::width <= count; done += 4 * V::width) {
            prefetch_vectors<V, 4>(x + done, 4096 / sizeof(T)); // the processor's own prefetcher stops at each page
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i)
                totals[i] = Reducer::combine(totals[i], lifted<Reducer, V>(V::load(x + done + i * V::width), centre));
        }
        total = Reducer::combine(Reducer::combine(totals[0], totals[1]), Reducer::combine(totals[2], totals[3]));
    }
    for_vectors<V>(count - done, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
        total = Reducer::combine(total, span.padded(lifted<Reducer, V>(span.load(x + done + i), centre), identity));
    });
    return total.folded([](const V& a, const V& b) NABLA_INLINE_LAMBDA { return Reducer::combine(a, b); }).first_lane();
}

/// Reduces `count` rows of `width` elements, `stride` apart, into one row.
template <class Reducer, class V, class T>
NABLA_INLINE void reduce_rows_into(T* result, const T* x, Index count, Index width, Index stride,
                                   const T* centres = nullptr) {
    const auto fold_in = [&](bool is_first, const auto& rows_at) NABLA_INLINE_LAMBDA {
        for_vectors<V>(width, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            const V centre = Reducer::is_centred ? span.load(centres + i) : V(0);
            const V total = rows_at(
                [&](Index offset) NABLA_INLINE_LAMBDA { return lifted<Reducer>(span.load(x + offset + i), centre); });
            span.store(result + i, is_first ? total : Reducer::combine(span.load(result + i), total));
        });
    };
    // Each step takes a row from each eighth of the block, so that the prefetcher sees eight long streams.
    const Index steps = V::width > 1 ? count / 8 : 0, gap = steps * stride;
    if constexpr (V::width > 1)
        for (Index step = 0; step < steps; ++step, x += stride)
            fold_in(step == 0, [&](const auto& term) NABLA_INLINE_LAMBDA {
                const auto pair = [&](int first) NABLA_INLINE_LAMBDA {
                    return Reducer::combine(term(first * gap), term((first + 1) * gap));
                };
                return Reducer::combine(Reducer::combine(pair(0), pair(2)), Reducer::combine(pair(4), pair(6)));
            });
    if (count == 8 * steps && steps > 0) return;
    x += 7 * gap;
    fold_in(steps == 0, [&](const auto& term) NABLA_INLINE_LAMBDA {
        V total = Reducer::template identity<T>();
        for (Index row = 0; row < count - 8 * steps; ++row) total = Reducer::combine(total, term(row * stride));
        return total;
    });
}

/// Rows narrower than this would leave most lanes idle, so `joined_rows` of them are reduced side by side.
inline constexpr Index narrow_row = 16;
inline constexpr Index joined_rows = 8;

/// Like `reduce_rows_into`, but faster for narrow rows, which must have no gaps.
template <class Reducer, class V, class T>
NABLA_INLINE void reduce_block(T* result, const T* x, Index count, Index width, Index stride, const T* centres) {
    if constexpr (V::width == 1) {
        reduce_rows_into<Reducer, V>(result, x, count, width, stride, centres);
    } else {
        T wide_result[narrow_row * joined_rows], wide_centres[narrow_row * joined_rows];
        const bool joins = stride < narrow_row && count >= 4 * joined_rows;
        const Index side_by_side = joins ? joined_rows : 1;
        for (Index row = 0; Reducer::is_centred && joins && row < joined_rows; ++row)
            std::copy_n(centres, width, wide_centres + row * width);
        reduce_rows_into<Reducer, V>(joins ? wide_result : result, x, joins ? count / joined_rows : count,
                                     width * side_by_side, stride * side_by_side, joins ? wide_centres : centres);
        for (Index column = 0; joins && column < width; ++column) {
            Lane<T> total = wide_result[column];
            for (Index row = 1; row < joined_rows; ++row)
                total = Reducer::combine(total, Lane<T>(wide_result[row * width + column]));
            for (Index row = count - count % joined_rows; row < count; ++row)
                total = Reducer::combine(total, lifted<Reducer, Lane<T>>(x[row * width + column],
                                                                         Reducer::is_centred ? centres[column] : 0));
            result[column] = total.value;
        }
    }
}

/// One pass, from (outer, length, inner) to (outer, blocks, inner). A task is one block of one strip of columns.
struct ReducePass {
    static constexpr Index strip = 1024;
    const void* x;
    const void* centres; ///< (outer, inner), or null
    void* result;
    AxisSplit split;
    Index block;
    Index blocks;
};

/// Tasks `begin` up to `end` of a pass, and where the first of them stands.
struct ReduceTasks {
    Index begin, end;
    Index outer = 0, block = 0, column = 0;
};

template <class Reducer>
struct ReduceLoop {
    template <class V>
    NABLA_INLINE static void run(const ReducePass* shared, const ReduceTasks* tasks) {
        using T = typename V::Element;
        const ReducePass pass = *shared;
        const auto* const x = static_cast<const T*>(pass.x);
        const auto* const centres = static_cast<const T*>(pass.centres);
        auto* const result = static_cast<T*>(pass.result);
        const Index length = pass.split.length, inner = pass.split.inner;
        auto [task, end, outer, block, column] = *tasks;
        if constexpr (V::width > 1 && Reducer::selects && vec::is_single<V>) {
            if (inner == 1 && are_short_rows<T>(end - task, length))
                return in_lanes<V>(x + task * length, result + task, end - task, length);
        } else if constexpr (V::width > 1) {
            if (inner == 1 && length <= 3) return short_runs<Lane<T>>(x, centres, result, length, task, end);
            if (inner == 1 && length < 4 * V::width) return short_runs<V>(x, centres, result, length, task, end);
        }
        if (inner == 1) {
            for (Index first = block * pass.block; task < end; ++task) {
                result[task] = reduce_run<Reducer, V>(x + outer * length + first, std::min(pass.block, length - first),
                                                      Reducer::is_centred ? centres[outer] : 0);
                first += pass.block;
                if (first >= length) first = 0, ++outer;
            }
            return;
        }
        for (; task < end; ++task) {
            const Index first = block * pass.block;
            reduce_block<Reducer, V>(result + (outer * pass.blocks + block) * inner + column,
                                     x + (outer * length + first) * inner + column,
                                     std::min(pass.block, length - first), std::min(pass.strip, inner - column), inner,
                                     Reducer::is_centred ? centres + outer * inner + column : nullptr);
            column += pass.strip;
            if (column < inner) continue;
            column = 0;
            if (++block == pass.blocks) block = 0, ++outer;
        }
    }

private:
    template <class V, class T>
    NABLA_INLINE static void in_lanes(const T* x, T* result, Index rows, Index length) {
        const auto reduce = [&](Index row, Index count, const V* columns) NABLA_INLINE_LAMBDA {
            V total = columns[0];
            for (Index i = 1; i < length; ++i) total = Reducer::combine(total, columns[i]);
            AnySpan<V>{count}.store(result + row, total);
        };
        for_rows_in_lanes<V, false>(x, result, rows, length, reduce);
    }

    /// Rows so short that counting blocks would be most of the work. In the shortest, even a vector does not pay.
    template <class V, class T>
    NABLA_INLINE static void short_runs(const T* x, const T* centres, T* result, Index length, Index row, Index end) {
        for (; row < end; ++row)
            result[row] =
                reduce_run<Reducer, V, false>(x + row * length, length, Reducer::is_centred ? centres[row] : 0);
    }
};

using ReduceTaskKernel = void (*)(const ReducePass&, const ReduceTasks&);

template <class Reducer, class T>
void reduce_tasks(const ReducePass& pass, const ReduceTasks& tasks) {
    // Sums wait for memory, but the search for NaN makes extremes wait for arithmetic.
    if constexpr (Reducer::selects && std::is_same_v<T, float>) widest_call<ReduceLoop<Reducer>, T>(&pass, &tasks);
    else simd_call<ReduceLoop<Reducer>, T>(&pass, &tasks);
}

/// What the one driver of all reductions needs to know of a reducer and an element type.
struct ReduceKernels {
    ReduceTaskKernel first;
    ReduceTaskKernel next; ///< for the results of blocks
    Index element_size;
    bool has_lanes; ///< whether the kernels work on vectors of several elements
};

/// Cuts the axis into blocks and reduces each, and then their results in the same way, until one is left.
NABLA_LAZY NABLA_NOINLINE void reduce_in_passes(const ReduceKernels& kernels, const void* x, const void* centres,
                                                void* result, const AxisSplit& split) {
    constexpr Index strip = ReducePass::strip;
    // With vectors, eight rows are combined before the total takes them in, so blocks may be longer.
    const Index long_block = split.inner < narrow_row ? row_block
                             : split.inner <= 256     ? 4 * column_block
                                                      : column_block;
    const Index rows_in_block = kernels.has_lanes ? long_block : column_block;
    const Index block = std::min(split.inner == 1 ? row_block : rows_in_block, split.length);
    const Index blocks = block == split.length ? 1 : divide_up(split.length, block);
    const Index strips = divide_up(split.inner, strip);
    const Block partials = blocks > 1 ? Block(split.outer * blocks * split.inner, kernels.element_size) : Block();
    const ReducePass pass{x, centres, blocks > 1 ? partials.data() : result, split, block, blocks};
    parallel_ranges(split.outer * blocks * strips, block * std::min(split.inner, strip), [&](Index begin, Index end) {
        if (begin == 0) kernels.first(pass, {0, end}); // small work is spared the divisions
        else
            kernels.first(pass, {begin, end, begin / strips / blocks, begin / strips % blocks, begin % strips * strip});
    });
    if (blocks > 1)
        reduce_in_passes({kernels.next, kernels.next, kernels.element_size, kernels.has_lanes}, pass.result, nullptr,
                         result, {split.outer, blocks, split.inner});
}

/// One result of a compact build, which halves a long line instead of keeping partial results.
template <class Reducer, class T>
NABLA_NOINLINE Lane<T> reduce_line(const T* x, std::size_t count, std::size_t stride, Lane<T> centre) {
    if (count > to_size(column_block)) {
        const std::size_t half = count / 2;
        return Reducer::combine(reduce_line<Reducer>(x, half, stride, centre),
                                reduce_line<Reducer>(x + half * stride, count - half, stride, centre));
    }
    Lane<T> total = Reducer::template identity<T>();
    for (std::size_t i = 0; i < count; ++i)
        total = Reducer::combine(total, lifted<Reducer, Lane<T>>(x[i * stride], centre));
    return total;
}

template <class Reducer, class T>
void reduce_compactly(const T* x, T* result, const AxisSplit& split, const T* centres) {
    const std::size_t length = to_size(split.length), inner = to_size(split.inner);
    for (std::size_t i = 0; i < to_size(split.outer) * inner; ++i)
        result[i] = reduce_line<Reducer, T>(x + i / inner * length * inner + i % inner, length, inner,
                                            Reducer::is_centred ? centres[i] : 0)
                        .value;
}

/// `result` is (outer, inner), and not empty. So are the `centres`, if there are any.
template <class Reducer, class T>
void reduce_axis(const T* x, T* result, const AxisSplit& split, const T* centres = nullptr) {
    if constexpr (is_compact) reduce_compactly<Reducer>(x, result, split, centres);
    else if (split.length == 0) std::fill_n(result, split.outer * split.inner, Reducer::template identity<T>());
    else
        reduce_in_passes(
            {reduce_tasks<Reducer, T>, reduce_tasks<typename Reducer::Next, T>, Index{sizeof(T)}, uses_vectors<T>()}, x,
            centres, result, split);
}

/// Running sums cannot be formed in blocks, so they are kept in double instead. `result` may be `x`.
template <class T>
void cumulative_sum(const T* x, T* result, const AxisSplit& split) {
    using Total = std::conditional_t<is_integer<T>, std::uint64_t, double>;
    constexpr Index strip = 32;
    const Index strips = divide_up(split.inner, strip);
    parallel_ranges(split.outer * strips, split.length * std::min(strip, split.inner) * 4, [&](Index begin, Index end) {
        for (Index task = begin; task < end; ++task) {
            const Index column = task % strips * strip;
            const Index width = std::min(strip, split.inner - column);
            Index at = task / strips * split.length * split.inner + column;
            if (split.inner == 1) { // with the total in a register
                Total total = 0;
                for (Index i = at; i < at + split.length; ++i)
                    result[i] = static_cast<T>(total += static_cast<Total>(x[i]));
                continue;
            }
            Total totals[strip] = {};
            for (Index row = 0; row < split.length; ++row, at += split.inner)
                for (Index i = 0; i < width; ++i)
                    result[at + i] = static_cast<T>(totals[i] += static_cast<Total>(x[at + i]));
        }
    });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
