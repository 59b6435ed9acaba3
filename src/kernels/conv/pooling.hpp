// Max and average pooling of contiguous planes.
#pragma once

#include "../reduce/reduce.hpp"
#include "pooling_halves.hpp"

namespace nabla::detail {

/// The input positions that one output's window covers, padding left out.
struct WindowRange {
    Index first;
    Index last;

    WindowRange(const WindowAxis& axis, Index output)
        : first(std::max<Index>(output * axis.stride - axis.pad, 0)),
          last(std::min(output * axis.stride - axis.pad + axis.kernel, axis.input)) {}
};

/// How a forward pass goes, whatever its dtype.
struct PoolPlan {
    WindowAxis y, x;
    Index margin; ///< the padding that is written out on both sides of a row
    bool
        holds_windows; ///< whether that is all that they reach. More than the row itself would cost more than it saves.
    Index planes_per_task, scratch_size = 0;
    Team team;

    NABLA_NOINLINE PoolPlan(Index planes, const WindowAxis& down, const WindowAxis& across)
        : y(down), x(across), margin(std::max(x.pad, (x.output - 1) * x.stride + x.kernel - x.pad - x.input)),
          holds_windows(margin <= x.input), planes_per_task(divide_up(work_per_task, 2 * y.input * x.input)),
          team(divide_up(planes, planes_per_task), work_per_task) {
        if (!holds_windows) margin = 0;
        scratch_size = round_up(y.output * (x.input + 2 * margin), 16) + (has_vectors ? 32 : 0); // two vectors more
    }
};

namespace NABLA_ISA {

/// Runs `Kernel::Halves` if that suits, or else the kernel for any window. That one is compiled for vectors only if it
/// `has_vector_code`.
template <class Kernel, class T, class... Arguments>
NABLA_INLINE void call_pooling(bool in_halves, Arguments... arguments) {
    if constexpr (has_simd<T>)
        if (in_halves) return vector_call<typename Kernel::Halves, T>(arguments...);
    if constexpr (Kernel::has_vector_code) simd_call<Kernel, T>(arguments...);
    else enter<Kernel, Lane<T>>(arguments...);
}

/// A window's maximum or sum is separable: reduce its rows into one, in vectors, and then along that row.
template <class Reducer>
struct PoolKernel {
    static constexpr bool has_vector_code = true;

    struct Halves {
        template <class V, class T>
        NABLA_INLINE static void run(const T* plane, T* result, Index planes, const PoolPlan* plan, T divisor,
                                     T* /* scratch */) {
            HalvedPlanes<V>(planes, plan->y, plan->x).template pool<Reducer>(plane, result, divisor);
        }
    };

    /// `scratch` has y.output padded rows.
    template <class V, class T>
    NABLA_INLINE static void run(const T* plane, T* result, Index planes, const PoolPlan* plan, T divisor, T* scratch) {
        const WindowAxis y = plan->y, x = plan->x;
        const Index margin = plan->margin;
        const Index padded = x.input + 2 * margin;
        for (; planes > 0; --planes, plane += y.input * x.input, result += y.output * x.output) {
            for (Index row = 0; row < y.output; ++row) {
                const WindowRange rows(y, row);
                T* const line = scratch + row * padded;
                for (Index i = 0; i < margin; ++i) line[i] = line[padded - 1 - i] = Reducer::template identity<T>();
                reduce_rows_into<Reducer, V>(line + margin, plane + rows.first * x.input, rows.last - rows.first,
                                             x.input, x.input);
            }
            if constexpr (V::width > 1) {
                // A few long windows are summed faster, and more accurately, one at a time.
                if (plan->holds_windows && x.stride <= 2 && x.output > 1 && x.kernel <= x.output * V::width) {
                    for (Index row = 0; row < y.output; ++row)
                        reduce_along<V>(scratch + row * padded + margin - x.pad, x, divisor, result + row * x.output);
                    continue;
                }
            }
            // Where windows are close together, reducing at every position beats picking out the wanted ones first.
            const bool everywhere = plan->holds_windows && x.output * V::width > padded;
            if (everywhere) {
                for_vectors<V>(y.output * padded - x.kernel + 1, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    V total = span.load(scratch + i);
                    for (Index tap = 1; tap < x.kernel; ++tap)
                        total = Reducer::combine(total, span.load(scratch + i + tap));
                    span.store(scratch + i, divisor == 1 ? total : total / divisor);
                });
            }
            for (Index row = 0; row < y.output; ++row) {
                for (Index column = 0; column < x.output; ++column) {
                    const T* const line = scratch + row * padded + margin;
                    const WindowRange range(x, column);
                    result[row * x.output + column] =
                        everywhere ? line[column * x.stride - x.pad]
                                   : reduce_run<Reducer, V>(line + range.first, range.last - range.first) / divisor;
                }
            }
        }
    }

private:
    /// A vector of windows at a time, for a stride of 1 or 2. It reads up to two vectors past the end of the line.
    template <class V, class T>
    NABLA_INLINE static void reduce_along(const T* line, const WindowAxis& x, T divisor, T* result) {
        for_vectors_compactly<V>(x.output, [&](Index column, auto span) NABLA_INLINE_LAMBDA {
            const auto reduced = [&](const T* first) NABLA_INLINE_LAMBDA {
                V total = V::load(first);
                for (Index tap = 1; tap < x.kernel; ++tap) total = Reducer::combine(total, V::load(first + tap));
                return total;
            };
            V total = reduced(line + column * x.stride);
            if (x.stride == 2) {
                V next = reduced(line + 2 * column + V::width);
                V::unzip(total, next);
            }
            span.store(result + column, divisor == 1 ? total : total / divisor);
        });
    }
};

template <class Reducer, class T>
void pool_compactly(const T* plane, T* output, Index planes, const WindowAxis& y, const WindowAxis& x, T divisor) {
    for (; planes > 0; --planes, plane += y.input * x.input)
        for (Index row = 0; row < y.output; ++row)
            for (Index column = 0; column < x.output; ++column) {
                const WindowRange rows(y, row), columns(x, column);
                Lane<T> total = Reducer::template identity<T>();
                for (Index i = rows.first; i < rows.last; ++i)
                    total =
                        Reducer::combine(total, reduce_line<Reducer, T>(plane + i * x.input + columns.first,
                                                                        to_size(columns.last - columns.first), 1, 0));
                *output++ = total.value / divisor;
            }
}

template <class Reducer, class T>
void pool_planes(const T* input, T* output, Index planes, const WindowAxis& y, const WindowAxis& x, T divisor) {
    if constexpr (is_compact) return pool_compactly<Reducer>(input, output, planes, y, x, divisor);
    const PoolPlan plan(planes, y, x);
    const Workspace<T> scratch(plan.team.size() * plan.scratch_size);
    plan.team.run([&](Index task, int worker) {
        const Index first = task * plan.planes_per_task;
        call_pooling<PoolKernel<Reducer>, T>(has_simd<T> && can_pool_halves<T>(y, x), input + first * y.input * x.input,
                                             output + first * y.output * x.output,
                                             std::min(plan.planes_per_task, planes - first), &plan, divisor,
                                             &scratch[worker * plan.scratch_size]);
    });
}

/// Contiguous planes on both sides of a pooling, for its gradient. Average pooling has no `input` and no `maxima`.
template <class T>
struct PoolGradients {
    const T* input;
    const T* maxima;
    const T* upstream;
    T* gradient;      ///< of the input; or null, and then
    Index* positions; ///< gets where in its plane each maximum first stands
};

struct MaxPoolBackwardKernel {
    static constexpr bool has_vector_code = true;

    struct Halves {
        template <class V, class T>
        NABLA_INLINE static void run(const PoolGradients<T>* at, Index planes, const WindowAxis* y,
                                     const WindowAxis* x) {
            HalvedPlanes<V>(planes, *y, *x).route(at->input, at->maxima, at->upstream, at->gradient);
        }
    };

    template <class V, class T>
    NABLA_INLINE static void run(const PoolGradients<T>* arrays, Index planes, const WindowAxis* down,
                                 const WindowAxis* across) {
        const PoolGradients<T> at = *arrays;
        const WindowAxis y = *down, x = *across;
        const Index area = y.input * x.input;
        for (Index plane = 0, output = 0; plane < planes * area; plane += area) {
            if (at.gradient) std::fill_n(at.gradient + plane, area, T{0});
            const auto found = [&](Index position) NABLA_INLINE_LAMBDA {
                if (at.gradient) at.gradient[plane + position] += at.upstream[output++];
                else at.positions[output++] = position;
            };
            for (Index row = 0; row < y.output; ++row) {
                const WindowRange rows(y, row);
                for (Index column = 0; column < x.output;) {
                    if constexpr (V::width > 1) {
                        const Index left = column * x.stride - x.pad, corner = rows.first * x.input + left;
                        const Index end = (rows.last - 1) * x.input + left + x.kernel + 2 * V::width;
                        if (suits_vectors(y, x) && plane + corner >= 0 && plane + end <= planes * area) {
                            const Index count = std::min<Index>(V::width, x.output - column);
                            T offsets[V::width];
                            locate(at.input + plane + corner, rows.last - rows.first, left, x,
                                   V::load(at.maxima + output, count))
                                .store(offsets);
                            for (Index i = 0; i < count; ++i, ++column)
                                found(corner + i * x.stride + static_cast<Index>(offsets[i]));
                            continue;
                        }
                    }
                    found(locate(at.input + plane, rows, WindowRange(x, column++), x.input, at.maxima[output]));
                }
            }
        }
    }

private:
    /// An offset within a window must be exact as a float.
    NABLA_INLINE static bool suits_vectors(const WindowAxis& y, const WindowAxis& x) {
        return x.stride <= 2 && x.output > 1 && y.kernel + x.kernel <= 128 && x.input <= 1 << 16;
    }

    /// Backwards and without a branch, which would be unpredictable. Nothing in the window is greater, so whatever is
    /// not less is the maximum, unless that is NaN.
    template <class T>
    NABLA_INLINE static Index locate(const T* plane, WindowRange rows, WindowRange columns, Index width, T maximum) {
        Index found = rows.first * width + columns.first;
        const bool seeks_nan = is_not_a_number(maximum);
        for (Index row = rows.last - 1; row >= rows.first; --row)
            for (Index at = row * width + columns.last - 1; at >= row * width + columns.first; --at)
                found += (at - found) & -Index{seeks_nan ? is_not_a_number(plane[at]) : plane[at] >= maximum};
        return found;
    }

    /// The same for a vector of windows, the first of which starts in column `left`. Gives offsets from their corners.
    template <class V, class T>
    NABLA_INLINE static V locate(const T* corner, Index rows, Index left, const WindowAxis& x, const V& maxima) {
        const V lefts = V::fma(V::lane_numbers(), x.stride, left), width = x.input;
        V found = (-lefts).at_least(0);
        for (Index row = rows - 1; row >= 0; --row) {
            V tap = x.kernel - 1;
            const V start = row * x.input;
            for (Index at = row * x.input + x.kernel - 1; at >= row * x.input; --at, tap = tap - 1) {
                V values = V::load(corner + at), next = V::load(corner + at + V::width);
                if (x.stride == 2) V::unzip(values, next);
                const auto is_inside = lefts + tap >= 0 && lefts + tap < width;
                found = V::select(is_inside && (values >= maxima || values.is_nan()), start + tap, found);
            }
        }
        return found;
    }
};

/// These two serve `compile`, and only where `can_pool_halves`.
struct MarkMaximaKernel {
    template <class V, class T>
    NABLA_INLINE static void run(T* input, T* maxima, T* marks, Index planes, const WindowAxis* y,
                                 const WindowAxis* x) {
        HalvedPlanes<V>(planes, *y, *x).template mark<MaxReducer>(input, maxima, marks);
    }
};

struct RouteByMarksKernel {
    template <class V, class T>
    NABLA_INLINE static void run(T* gradient, T* upstream, T* marks, Index planes, const WindowAxis* y,
                                 const WindowAxis* x) {
        HalvedPlanes<V>(planes, *y, *x).route_by_marks(marks, upstream, gradient);
    }
};

/// The adjoint of average pooling: adds an equal share of each output to its window.
struct AveragePoolBackwardKernel {
    static constexpr bool has_vector_code = false;

    struct Halves {
        template <class V, class T>
        NABLA_INLINE static void run(const PoolGradients<T>* at, Index planes, const WindowAxis* y, const WindowAxis* x,
                                     T divisor) {
            HalvedPlanes<V>(planes, *y, *x).spread(at->upstream, at->gradient, divisor);
        }
    };

    template <class V, class T>
    NABLA_INLINE static void run(const PoolGradients<T>* arrays, Index planes, const WindowAxis* down,
                                 const WindowAxis* across, T divisor) {
        PoolGradients<T> at = *arrays;
        const WindowAxis y = *down, x = *across;
        for (; planes > 0; --planes, at.gradient += y.input * x.input) {
            std::fill_n(at.gradient, y.input * x.input, T{0});
            for (Index row = 0; row < y.output; ++row) {
                const WindowRange rows(y, row);
                for (Index column = 0; column < x.output; ++column) {
                    const WindowRange columns(x, column);
                    const T share = *at.upstream++ / divisor;
                    for (Index i = rows.first; i < rows.last; ++i)
                        for (Index j = columns.first; j < columns.last; ++j) at.gradient[i * x.input + j] += share;
                }
            }
        }
    }
};

/// Only an average has a `divisor`.
template <class Kernel, class T, class... Divisor>
void pool_backward(const PoolGradients<T>& all, Index planes, const WindowAxis& y, const WindowAxis& x,
                   Divisor... divisor) {
    parallel_ranges(planes, 2 * y.input * x.input, [&](Index begin, Index end) {
        const Index in = begin * y.input * x.input, out = begin * y.output * x.output;
        const auto from = [](auto* array, Index first) { return array ? array + first : nullptr; };
        const PoolGradients<T> some{from(all.input, in), from(all.maxima, out), from(all.upstream, out),
                                    from(all.gradient, in), from(all.positions, out)};
        call_pooling<Kernel, T>(all.gradient && has_simd<T> && can_pool_halves<T>(y, x), &some, end - begin, &y, &x,
                                divisor...);
    });
}

} // namespace NABLA_ISA
} // namespace nabla::detail
