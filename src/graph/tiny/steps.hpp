// Runs a program of tiny steps: one loop, whose every turn computes a vector or a tile of them.
#pragma once

#include "../../factor/cholesky.hpp"
#include "../../kernels/map/map.hpp"
#include "../../kernels/simd/hints.hpp"
#include "../../kernels/simd/transcendental.hpp"
#include "solve.hpp"

namespace nabla::detail::NABLA_ISA {

// Steps of one code mostly follow each other, and then need no jump through the table.
#define NABLA_X(Code, fields, ...)                                                                                     \
    case TinyCode::Code:                                                                                               \
        do V(__VA_ARGS__).store(scratch + step[1]);                                                                    \
        while (*(step += 2 + (fields)) == TinyField(TinyCode::Code));                                                  \
        break

struct TinySteps {
    /// A tile has up to so many rows of one vector, or one row of up to so many vectors, which from 4 on are even.
    static constexpr int most_rows = 6, most_vectors = 12;
    /// Where the kernel stands in a step that calls one, and the length of such a step.
    static constexpr int kernel_field = 9, map_fields = kernel_field + fields_in<MapKernel>;

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const TinyField* step, char* const* bases) {
        T* const scratch = reinterpret_cast<T*>(bases[0]);
        const auto x = [&](int i) NABLA_INLINE_LAMBDA { return V::load(scratch + step[2 + i]); };
        const auto in_base = [&]() NABLA_INLINE_LAMBDA { return reinterpret_cast<T*>(bases[step[2]]) + step[3]; };
        const auto flags = [&]() NABLA_INLINE_LAMBDA { return reinterpret_cast<bool*>(bases[step[2]]) + step[3]; };
        const auto span = [&]() NABLA_INLINE_LAMBDA { return AnySpan<V>{V::width == 1 ? 1 : step[4]}; };

        for (;;) {
            switch (static_cast<TinyCode>(*step)) {
                NABLA_X(Constant, fields_in<T> * V::width, constant<V>(step + 2));
                NABLA_X(Broadcast, 2, *in_base());
                NABLA_X(Load, 3, span().load(in_base()));
                NABLA_X(LoadFlags, 3, V::select(span().load(flags()), 1, 0));
                NABLA_X(Gather, 2 + step[3], gathered<V>(reinterpret_cast<T*>(bases[step[2]]), step + 4, step[3]));
                NABLA_X(Neg, 1, -x(0));
                NABLA_X(Sqrt, 1, x(0).sqrt());
                NABLA_X(Relu, 1, V::select(x(0) <= 0, 0, x(0)));
                NABLA_X(Sigmoid, 1, vec::sigmoid(x(0)));
                NABLA_X(Tanh, 1, vec::tanh(x(0)));
                NABLA_X(Add, 2, x(0) + x(1));
                NABLA_X(Sub, 2, x(0) - x(1));
                NABLA_X(Mul, 2, x(0) * x(1));
                NABLA_X(Div, 2, x(0) / x(1));
                NABLA_X(Eq, 2, V::select(x(0) == x(1), 1, 0));
                NABLA_X(Where, 3, V::select(x(0) > 0, x(1), x(2)));
                NABLA_X(MulAdd, 3, (x(0) * x(1)).fenced() + x(2));
                NABLA_X(MulsAdd, 4, (x(0) * x(1)).fenced() + (x(2) * x(3)).fenced());
            case TinyCode::Sin:
                if constexpr (V::width > 1) {
                    const V angle = x(0);
                    const vec::ReducedAngle<V> reduced(angle);
                    vec::shifted_sin<0>(angle, reduced).store(scratch + step[1]);
                    vec::shifted_sin<1>(angle, reduced).store(scratch + step[1] + V::width);
                }
                step += 3;
                break;
            case TinyCode::Map: step = map(step, scratch, scratch + step[1], step[2]); break;
            case TinyCode::Scalars: step = scalars<V>(step, scratch); break;
            case TinyCode::Test: {
                bool results[to_size(V::width)];
                T* const to = scratch + step[1];
                step = map(step, scratch, results, V::width);
                V::select(V::load_mask(results), 1, 0).store(to);
                break;
            }
            case TinyCode::Tile: step = any_tile<V>(step, bases, scratch + step[1]); break;
            case TinyCode::Dot: step = dot<V>(step, scratch); break;
            case TinyCode::Finite:
            case TinyCode::Solve:
            case TinyCode::Cholesky: step = checked<V>(step, bases, scratch); break;
            case TinyCode::Store:
                do span().store(in_base(), x(3));
                while (*(step += 6) == TinyField(TinyCode::Store));
                break;
            case TinyCode::StoreFlags:
                span().store(flags(), x(3) > 0);
                step += 6;
                break;
            case TinyCode::End: return;
            default: assume_unreachable();
            }
        }
    }

private:
    template <class V, class T = typename V::Element>
    NABLA_INLINE static V constant(const TinyField* fields) {
        if constexpr (V::width == 1) return from_fields<T>(fields);
        else return V::load(reinterpret_cast<const T*>(fields));
    }

    /// The lanes that are left over repeat the last element.
    template <class V, int Stride = 1, class T>
    NABLA_INLINE static V gathered(const T* from, const TinyField* offsets, TinyField count) {
        V result = from[offsets[0]];
        NABLA_UNROLL
        for (int i = 1; i < V::width; ++i) {
            if (i == count) break;
            result = V::select(V::first(i), result, from[offsets[i * Stride]]);
        }
        return result;
    }

    // These return the next step.

    template <class T>
    NABLA_INLINE static const TinyField* map(const TinyField* step, T* scratch, void* to, Index count) {
        from_fields<MapKernel>(step + kernel_field)(
            {to, {scratch + step[3], scratch + step[4], scratch + step[5]}, {step[6], step[7], step[8]}, count});
        return step + map_fields;
    }

    template <class V, class T>
    NABLA_INLINE static const TinyField* scalars(const TinyField* step, T* scratch) {
        const TinyField count = step[2];
        if (sizeof(V) < 64 && count == 1) return map(step, scratch, scratch + step[1], V::width);
        alignas(V) T lanes[max_arity + 1][to_size(V::width)];
        NABLA_UNROLL
        for (int k = 0; k < max_arity; ++k) gathered<V, map_fields>(scratch, step + 3 + k, count).store(lanes[k]);
        // Most kernels have no copy for AVX-512, and would go round twice.
        const TinyField enough = sizeof(V) == 64 && 2 * count <= V::width ? V::width / 2 : V::width;
        from_fields<MapKernel>(step +
                               kernel_field)({lanes[max_arity], {lanes[0], lanes[1], lanes[2]}, {-1, -1, -1}, enough});
        for (TinyField i = 0; i < count; ++i, step += map_fields) V(lanes[max_arity][i]).store(scratch + step[1]);
        return step;
    }

    template <class V, class T>
    NABLA_INLINE static const TinyField* any_tile(const TinyField* step, char* const* bases, T* to) {
        switch (step[3] > 1 ? most_rows + step[3] : step[2]) {
        case 1: return tile<V, 1, 1>(step, bases, to);
        case 2: return tile<V, 2, 1>(step, bases, to);
        case 3: return tile<V, 3, 1>(step, bases, to);
        case 4: return tile<V, 4, 1>(step, bases, to);
        case 5: return tile<V, 5, 1>(step, bases, to);
        case 6: return tile<V, 6, 1>(step, bases, to);
        case most_rows + 2: return tile<V, 1, 2>(step, bases, to);
        case most_rows + 3: return tile<V, 1, 3>(step, bases, to);
        case most_rows + 4: return tile<V, 1, 4>(step, bases, to);
        case most_rows + 6: return tile<V, 1, 6>(step, bases, to);
        case most_rows + 8: return tile<V, 1, 8>(step, bases, to);
        case most_rows + 10: return tile<V, 1, 10>(step, bases, to);
        default: return tile<V, 1, most_vectors>(step, bases, to);
        }
    }

    /// Each row is a sum of the rows of b, weighted by the elements of a row of `a`.
    template <class V, int Rows, int Vectors, class T>
    NABLA_INLINE static const TinyField* tile(const TinyField* step, char* const* bases, T* to) {
        step = opaque(step); // or GCC reads the fields of all sizes of tile before it picks one
        const T *const a = reinterpret_cast<T*>(bases[step[4]]), *const b = reinterpret_cast<T*>(bases[step[5]]);
        const TinyField bias = step[6], *term = step + 8 + Rows, *const end = term + 2 * step[7];
        const T* rows[to_size(Rows)];
        V sums[to_size(Rows * Vectors)];
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) {
            if (i < Rows) rows[i] = opaque(a + step[8 + i]);
            sums[i] = V(0);
        }
        do {
            const T* const weighted = Vectors > 1 ? opaque(b + term[1]) : b + term[1];
            NABLA_UNROLL
            for (int i = 0; i < Rows * Vectors; ++i)
                sums[i] = V::fma(V(rows[i % Rows][term[0]]), V::load(weighted + i / Rows * V::width), sums[i]);
        } while ((term += 2) != end);
        if (bias >= 0) {
            NABLA_UNROLL
            for (int i = 0; i < Rows * Vectors; ++i) sums[i] = sums[i] + V::load(b + bias + i / Rows * V::width);
        }
        NABLA_UNROLL
        for (int i = 0; i < Rows * Vectors; ++i) sums[i].store(to + i * V::width);
        return end;
    }

    template <class V, class T>
    NABLA_INLINE static const TinyField* dot(const TinyField* step, T* scratch) {
        const TinyField* pair = step + 3;
        V sum = 0;
        for (TinyField left = step[2]; left > 0; left -= V::width, pair += 2) {
            const V more = V::fma(V::load(scratch + pair[0]), V::load(scratch + pair[1]), sum);
            sum = left >= V::width ? more : V::select(V::first(left), more, sum);
        }
        V(sum.sum()).store(scratch + step[1]);
        return pair;
    }

    template <class V, class T>
    NABLA_INLINE static const TinyField* checked(const TinyField* step, char* const* bases, T* scratch) {
        const TinyField* rest = step + 3 + step[2];
        const TinyField n = *rest;
        T* to = scratch + step[1];
        bool is_fine = true;
        if (*step == TinyField(TinyCode::Solve)) {
            is_fine = enter_with<TinySolve, V>(rest, bases, to);
            rest += 3 + n * (n + (rest[1] + V::width - 1) / V::width);
        } else if (*step == TinyField(TinyCode::Cholesky)) {
            const T* const from = reinterpret_cast<T*>(bases[rest[1]]);
            V(0).store(to + (n * n - 1) / V::width * V::width);
            for (TinyField i = 0; i < n * n; ++i) to[i] = from[rest[2 + i]];
            enter<CholeskyLanes, Lane<T>>(static_cast<const T*>(to), to, Index{n}, &is_fine);
            rest += 2 + n * n;
        } else {
            for (TinyField done = 0; ++rest, done < n; done += V::width) {
                const V copy = V::load(scratch + *rest);
                copy.store(to + done);
                is_fine &= V::all(copy.is_finite() || !V::first(n - done));
            }
        }
        if (!is_fine) from_fields<TinyRedo>(step + 3)(step + 3, bases, to);
        return rest;
    }
};

#undef NABLA_X

/// The loop for one type of vector.
struct TinyMachine {
    void (*steps)(const TinyField* program, char* const* bases);
    TinyField width;

    template <class V>
    NABLA_INLINE static TinyMachine run() {
        return {enter_steps<V>, V::width};
    }

private:
    template <class V>
    static void enter_steps(const TinyField* program, char* const* bases) {
        enter_with<TinySteps, V>(program, bases);
    }
};

} // namespace nabla::detail::NABLA_ISA
