// Pooling over 2x2 windows that do not overlap, which is by far the commonest kind, a vector of windows at a time.
#pragma once

#include "../simd/dispatch.hpp"
#include "geometry.hpp"

namespace nabla::detail::NABLA_ISA {

/// Whether this file's kernels can do a pooling.
template <class T>
NABLA_NOINLINE bool can_pool_halves(const WindowAxis& y, const WindowAxis& x) {
    for (const WindowAxis* axis : {&y, &x})
        if (axis->kernel != 2 || axis->stride != 2 || axis->pad != 0 || 2 * axis->output > axis->input) return false;
    return uses_vectors<T>();
}

/// Rows are often shorter than a few vectors, and partial stores are slow. So a vector may run over the end of its
/// row, as long as it stays within the planes: whatever it spoils there is written later.
template <class V>
class HalvedPlanes {
public:
    using T = typename V::Element;

    NABLA_INLINE HalvedPlanes(Index planes, const WindowAxis& y, const WindowAxis& x)
        : planes_(planes), y_(y), x_(x), inputs_(planes * y.input * x.input), outputs_(planes * y.output * x.output) {}

    template <class Reducer>
    NABLA_INLINE void pool(const T* input, T* output, T divisor) const {
        const T share = 1 / divisor; // exact, for 1 and for 4
        for_windows([=](auto windows) NABLA_INLINE_LAMBDA {
            V left = Reducer::combine(windows.load_input(input, 0), windows.load_input(input, 2));
            V right = Reducer::combine(windows.load_input(input, 1), windows.load_input(input, 3));
            V::unzip(left, right);
            windows.store_output(output, Reducer::combine(left, right) * share);
        });
    }

    /// Gives each of `upstream` to the first element of its window that equals its maximum, or is NaN.
    NABLA_INLINE void route(const T* input, const T* maxima, const T* upstream, T* gradient) const {
        for_windows([=](auto windows) NABLA_INLINE_LAMBDA {
            V corners[4];
            windows.load_corners(input, corners);
            V maximum = windows.load_output(maxima), unclaimed = windows.load_output(upstream);
            NABLA_UNROLL
            for (int i = 0; i < 3; ++i) {
                auto claims = corners[i] == maximum || corners[i].is_nan();
                corners[i] = V::select(claims, unclaimed, 0);
                unclaimed = V::select(claims, 0, unclaimed);
            }
            corners[3] = unclaimed;
            windows.store_corners(gradient, corners);
        });
        clear_uncovered(gradient);
    }

    /// `pool` for maxima. Each of `marks` is the corner, from 0 to 3, to which `route` would give the gradient.
    template <class Reducer>
    NABLA_INLINE void mark(const T* input, T* maxima, T* marks) const {
        for_windows([=](auto windows) NABLA_INLINE_LAMBDA {
            V corners[4];
            windows.load_corners(input, corners);
            const V maximum =
                Reducer::combine(Reducer::combine(corners[0], corners[2]), Reducer::combine(corners[1], corners[3]));
            V corner = 3;
            NABLA_UNROLL
            for (int i = 2; i >= 0; --i) corner = V::select(corners[i] == maximum || corners[i].is_nan(), i, corner);
            windows.store_output(maxima, maximum);
            windows.store_output(marks, corner);
        });
    }

    /// `route`, from the marks in place of the input and the maxima.
    NABLA_INLINE void route_by_marks(const T* marks, const T* upstream, T* gradient) const {
        for_windows([=](auto windows) NABLA_INLINE_LAMBDA {
            const V corner = windows.load_output(marks), value = windows.load_output(upstream);
            V corners[4];
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) corners[i] = V::select(corner == i, value, 0);
            windows.store_corners(gradient, corners);
        });
        clear_uncovered(gradient);
    }

    /// Gives a share of each of `upstream` to every element of its window.
    NABLA_INLINE void spread(const T* upstream, T* gradient, T divisor) const {
        const T fraction = 1 / divisor;
        for_windows([=](auto windows) NABLA_INLINE_LAMBDA {
            V share = windows.load_output(upstream) * fraction;
            V corners[] = {share, share, share, share};
            windows.store_corners(gradient, corners);
        });
        clear_uncovered(gradient);
    }

private:
    /// A vector of windows. It covers four vectors of the input: 0 and 1 in the top row, 2 and 3 in the bottom one.
    template <bool NearEnd>
    struct Windows {
        Index in, out, row_length, inputs, outputs;

        NABLA_INLINE V load_input(const T* array, int vector) const { return load(array, position(vector), inputs); }
        NABLA_INLINE V load_output(const T* array) const { return load(array, out, outputs); }
        NABLA_INLINE void store_output(T* array, const V& value) const { store(array, out, outputs, value); }

        /// These two have a vector for each corner of the windows.
        NABLA_INLINE void load_corners(const T* array, V* corners) const {
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) corners[i] = load_input(array, i);
            V::unzip(corners[0], corners[1]);
            V::unzip(corners[2], corners[3]);
        }
        NABLA_INLINE void store_corners(T* array, V* corners) const {
            V::zip(corners[0], corners[1]);
            V::zip(corners[2], corners[3]);
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) store(array, position(i), inputs, corners[i]);
        }

    private:
        NABLA_INLINE Index position(int vector) const { return in + vector / 2 * row_length + vector % 2 * V::width; }

        NABLA_INLINE static V load(const T* array, Index at, Index size) {
            if constexpr (NearEnd) return V::load(array + std::min(at, size), lanes_inside(at, size));
            else return V::load(array + at);
        }

        NABLA_INLINE static void store(T* array, Index at, Index size, const V& value) {
            if constexpr (NearEnd) value.store(array + std::min(at, size), lanes_inside(at, size));
            else value.store(array + at);
        }

        NABLA_INLINE static Index lanes_inside(Index at, Index size) {
            return std::clamp<Index>(size - at, 0, V::width);
        }
    };

    template <class Function>
    NABLA_INLINE void for_windows(const Function& function) const {
        const Index last = (x_.output - 1) / V::width * V::width;
        for (Index plane = 0, out = 0; plane < planes_; ++plane) {
            Index in = plane * y_.input * x_.input;
            for (Index row = 0; row < y_.output; ++row, in += 2 * x_.input, out += x_.output) {
                const bool near_end =
                    out + last + V::width > outputs_ || in + x_.input + 2 * (last + V::width) > inputs_;
                // The top row runs over into the bottom one, so the last vector goes first.
                for (Index column = last; near_end && column >= 0; column -= V::width)
                    function(Windows<true>{in + 2 * column, out + column, x_.input, inputs_, outputs_});
                for (Index column = last; !near_end && column >= 0; column -= V::width)
                    function(Windows<false>{in + 2 * column, out + column, x_.input, inputs_, outputs_});
            }
        }
    }

    /// No window covers an odd last column or row.
    NABLA_INLINE void clear_uncovered(T* gradient) const {
        if (x_.input % 2 == 1)
            for (Index at = x_.input - 1; at < inputs_; at += x_.input) gradient[at] = 0;
        if (y_.input % 2 == 1)
            for (Index plane = 1; plane <= planes_; ++plane)
                std::fill_n(gradient + (plane * y_.input - 1) * x_.input, x_.input, T{0});
    }

    Index planes_;
    WindowAxis y_, x_;
    Index inputs_, outputs_;
};

} // namespace nabla::detail::NABLA_ISA
