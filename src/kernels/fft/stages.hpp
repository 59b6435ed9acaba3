// The stages of the fast Fourier transform: Gentleman and Sande's decimation in frequency ("Fast Fourier Transforms,
// for Fun and Profit", 1966).
//
// A stage of radix r turns a transform into r transforms that are r times as short, in place. It takes r points that
// are evenly spread, replaces them with their own small transform (a butterfly), and multiplies each by a root of unity
// (its twiddle factor). After the last stage the results stand in a scrambled order.
//
// All of this works on a bundle: as many separate signals as a vector has lanes. For each point it holds a vector of
// real parts and one of imaginary parts. So the code is that of a single signal, and lanes never meet.
#pragma once

#include "complex.hpp"

namespace nabla::detail::NABLA_ISA::fourier {

struct Stage {
    Index radix;
    Index blocks; ///< the separate transforms that earlier stages have left, side by side
    Index span;   ///< the distance between the points of a butterfly, which is also the butterflies in a block
};

/// The transform of `Radix` points, in place.
template <int Radix, class V>
NABLA_INLINE void butterfly(Complex<V>* z) {
    const Complex<V> first = z[0];
    if constexpr (Radix == 2) {
        z[0] = first + z[1];
        z[1] = first - z[1];
    } else if constexpr (Radix == 4) {
        const Complex<V> sum0 = first + z[2], sum1 = z[1] + z[3], even = first - z[2], odd = z[1] - z[3];
        z[0] = sum0 + sum1;
        z[1] = even.minus_i(odd);
        z[2] = sum0 - sum1;
        z[3] = even.plus_i(odd);
    } else if constexpr (Radix == 8) { // one of 2, the twiddle factors of eighths of a turn, and two of 4
        Complex<V> sums[4], gaps[4];
        NABLA_UNROLL
        for (int j = 0; j < 4; ++j) {
            sums[j] = z[j] + z[j + 4];
            gaps[j] = z[j] - z[j + 4];
        }
        gaps[1] = gaps[1].minus_i(gaps[1]) * V(0.7071067811865476);
        gaps[2] = {gaps[2].im, z[6].re - z[2].re};
        gaps[3] = gaps[3].plus_i(gaps[3]) * V(-0.7071067811865476);
        butterfly<4>(sums);
        butterfly<4>(gaps);
        NABLA_UNROLL
        for (int q = 0; q < 4; ++q) {
            z[2 * q] = sums[q];
            z[2 * q + 1] = gaps[q];
        }
    } else {
        // Cosines weigh the sums of opposite points, and sines their differences. That gives two results at once.
        constexpr int half = Radix / 2;
        // The cosines and sines of the multiples of a third, a fifth, a seventh and an eleventh of a turn.
        constexpr Complex<double> all_turns[4][5] = {
            {{-0.5, 0.8660254037844386}},
            {{0.30901699437494745, 0.9510565162951535}, {-0.8090169943749475, 0.5877852522924731}},
            {{0.6234898018587335, 0.7818314824680298},
             {-0.2225209339563144, 0.9749279121818236},
             {-0.9009688679024191, 0.4338837391175581}},
            {{0.8412535328311812, 0.5406408174555976},
             {0.41541501300188644, 0.9096319953545183},
             {-0.14231483827328514, 0.9898214418809327},
             {-0.6548607339452851, 0.7557495743542583},
             {-0.9594929736144974, 0.28173255684142967}}};
        const Complex<double>* const turns = all_turns[Radix == 11 ? 3 : half - 1];
        Complex<V> sums[to_size(half)], gaps[to_size(half)];
        NABLA_UNROLL
        for (int j = 0; j < half; ++j) {
            sums[j] = z[j + 1] + z[Radix - 1 - j];
            gaps[j] = z[j + 1] - z[Radix - 1 - j];
            z[0] = z[0] + sums[j];
        }
        NABLA_UNROLL
        for (int q = 1; q <= half; ++q) {
            Complex<V> even = first.plus(sums[0], turns[q - 1].re), odd = gaps[0] * V(turns[q - 1].im);
            NABLA_UNROLL
            for (int j = 1; j < half; ++j) {
                const int angle = (j + 1) * q % Radix;
                const Complex<double> turn = turns[(angle > half ? Radix - angle : angle) - 1];
                even = even.plus(sums[j], turn.re);
                odd = odd.plus(gaps[j], angle > half ? -turn.im : turn.im);
            }
            z[q] = even.minus_i(odd);
            z[Radix - q] = even.plus_i(odd);
        }
    }
}

/// Runs a stage on the whole blocks from `begin` to `end`. `spare` has room for the points of one butterfly.
struct RunStage {
    template <class V, class T>
    NABLA_INLINE static void run(const Stage* stage, const Complex<T>* roots, T* begin, T* end, T* spare) {
        if constexpr (V::width > 1) // without vectors it would not be worth its code
            if (stage->radix == 11) return run_unrolled<11, V>(*stage, roots, begin, end);
        switch (stage->radix) {
        case 2: return run_unrolled<2, V>(*stage, roots, begin, end);
        case 3: return run_unrolled<3, V>(*stage, roots, begin, end);
        case 4: return run_unrolled<4, V>(*stage, roots, begin, end);
        case 5: return run_unrolled<5, V>(*stage, roots, begin, end);
        case 7: return run_unrolled<7, V>(*stage, roots, begin, end);
        case 8: return run_unrolled<8, V>(*stage, roots, begin, end);
        default: return run_odd<V>(*stage, roots, begin, end, spare);
        }
    }

private:
    /// Calls `body(first, leg, turn)` for each butterfly. Its point q is at `first + q * leg`, and has the twiddle
    /// factor `roots[q * turn]`.
    template <class V, class T, class Body>
    NABLA_INLINE static void for_butterflies(const Stage stage, T* first, T* end, const Body& body) {
        const Index leg = stage.span * 2 * V::width, turns = stage.blocks * stage.span;
        for (Index turn = 0; first != end;) {
            body(first, leg, turn);
            first += 2 * V::width;
            turn += stage.blocks;
            if (turn < turns) continue;
            first += (stage.radix - 1) * leg; // on to the next block
            turn = 0;
        }
    }

    template <int Radix, class V, class T>
    NABLA_INLINE static void run_unrolled(const Stage& stage, const Complex<T>* roots, T* begin, T* end) {
        for_butterflies<V>(stage, begin, end, [&](T* first, Index leg, Index turn) NABLA_INLINE_LAMBDA {
            Complex<V> z[to_size(Radix)];
            NABLA_UNROLL
            for (int q = 0; q < Radix; ++q) z[q] = load_point<V>(first + q * leg);
            butterfly<Radix>(z);
            if (turn > 0) {
                NABLA_UNROLL
                for (int q = 1; q < Radix; ++q) z[q] = times(z[q], roots[q * turn]);
            }
            NABLA_UNROLL
            for (int q = 0; q < Radix; ++q) store_point(first + q * leg, z[q]);
        });
    }

    /// The odd butterfly as loops. They form two pairs of results at a time, which halves the loads.
    template <class V, class T>
    NABLA_INLINE static void run_odd(const Stage& stage, const Complex<T>* roots, T* begin, T* end, T* spare) {
        constexpr Index point = 2 * V::width;
        const Index radix = stage.radix, unit = stage.blocks * stage.span, length = radix * unit;
        for_butterflies<V>(stage, begin, end, [&](T* first, Index leg, Index turn) NABLA_INLINE_LAMBDA {
            const Complex<V> start = load_point<V>(first);
            Complex<V> total = start;
            T* terms_end = spare;
            for (Index j = 1; 2 * j < radix; ++j, terms_end += 2 * point) {
                const Complex<V> a = load_point<V>(first + j * leg), b = load_point<V>(first + (radix - j) * leg);
                store_point(terms_end, a + b);
                store_point(terms_end + point, a - b);
                total = total + (a + b);
            }
            store_point(first, total);
            for (Index q = 1; 2 * q < radix; q += 2) {
                Complex<V> even[2] = {start, start}, odd[2] = {{0, 0}, {0, 0}};
                Index angles[2] = {0, 0};
                for (const T* term = spare; term != terms_end; term += 2 * point) {
                    const Complex<V> sum = load_point<V>(term), gap = load_point<V>(term + point);
                    NABLA_UNROLL
                    for (int i = 0; i < 2; ++i) {
                        angles[i] += (q + i) * unit;
                        if (angles[i] >= length) angles[i] -= length;
                        even[i] = even[i].plus(sum, roots[angles[i]].re);
                        odd[i] = odd[i].plus(gap, roots[angles[i]].im);
                    }
                }
                NABLA_UNROLL
                for (int i = 0; i < 2; ++i) {
                    const Index low = q + i, high = radix - low;
                    if (low > high) break;
                    store_point(first + low * leg, times(even[i].plus_i(odd[i]), roots[low * turn]));
                    store_point(first + high * leg, times(even[i].minus_i(odd[i]), roots[high * turn]));
                }
            }
        });
    }
};

} // namespace nabla::detail::NABLA_ISA::fourier
