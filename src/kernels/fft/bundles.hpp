// The loops that fill a bundle (stages.hpp), sweep over it, and empty it.
//
// An order is a table of where in a bundle each point stands, counted in numbers. If it is null, they stand in turn.
#pragma once

#include "complex.hpp"

namespace nabla::detail::NABLA_ISA::fourier {

NABLA_INLINE Index place_of(Index point, const Index* order, Index width) {
    return order ? order[point] : 2 * point * width;
}

/// Signals of `size` numbers each, one behind the other. The numbers are pairs, or else real parts alone.
template <class T>
struct Rows {
    T* data;
    Index count, size;
    bool is_real;
};

/// Transposing a square of numbers puts each row in a lane. Lanes that are left over repeat the last row. The last
/// square is filled up with zeros, so the bundle has room for as many further points as it has lanes.
struct LoadRows {
    template <class V, class T>
    NABLA_INLINE static void run(const Rows<const T>* from, T* bundle) {
        const Rows<const T> rows = *from;
        const Index step = rows.is_real ? 2 * V::width : V::width;
        for (Index at = 0; at < rows.size; at += V::width) {
            const Index numbers = std::min<Index>(rows.size - at, V::width);
            V square[to_size(V::width)];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i)
                square[i] = V::load(rows.data + std::min<Index>(i, rows.count - 1) * rows.size + at, numbers);
            V::transpose(square);
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i, bundle += step) {
                square[i].store(bundle);
                if (rows.is_real) V(0).store(bundle + V::width);
            }
        }
    }
};

/// The order goes on to the end of the last square.
struct StoreRows {
    template <class V, class T>
    NABLA_INLINE static void run(const T* bundle, const Index* order, T scale, const Rows<T>* to) {
        const Rows<T> rows = *to;
        const int paired = rows.is_real ? 0 : 1;
        for (Index at = 0; at < rows.size; at += V::width) {
            V square[to_size(V::width)];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) {
                const Index place = V::width > 1 ? order[(at + i) >> paired] : place_of(at >> paired, order, 1);
                square[i] = V::load(bundle + place + ((at + i) & paired) * V::width) * V(scale);
            }
            V::transpose(square);
            if (rows.count == V::width && at + V::width <= rows.size) {
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i) square[i].store(rows.data + i * rows.size + at);
            } else {
                T numbers[to_size(V::width * V::width)]; // a copy, so that the square can stay in registers
                NABLA_UNROLL
                for (int i = 0; i < V::width; ++i) square[i].store(numbers + i * V::width);
                for (Index i = 0; i < rows.count; ++i)
                    AnySpan<V>{rows.size - at}.store(rows.data + i * rows.size + at, V::load(numbers + i * V::width));
            }
        }
    }
};

/// Signals that are neighbouring columns of a matrix of pairs, whose rows are `stride` numbers apart.
template <class T>
struct Columns {
    T* data;
    Index count, length, stride;
};

/// Two factors for each point: a bundle, and numbers that all lanes share. They are null if there are none.
template <class T>
struct Twiddles {
    const T* own;
    const Complex<T>* common;
};

struct LoadColumns {
    template <class V, class T>
    NABLA_INLINE static void run(const Columns<const T>* from, Twiddles<T> twiddles, T* bundle) {
        const Columns<const T> columns = *from;
        const Index front = std::min<Index>(2 * columns.count, V::width), back = 2 * columns.count - front;
        for (Index k = 0; k < columns.length; ++k) {
            const T* const pairs = columns.data + k * columns.stride;
            Complex<V> z{V::load(pairs, front), V::load(pairs + front, back)};
            V::unzip(z.re, z.im);
            if (twiddles.own) z = z * times(load_point<V>(twiddles.own + 2 * k * V::width), twiddles.common[k]);
            store_point(bundle + 2 * k * V::width, z);
        }
    }
};

struct StoreColumns {
    template <class V, class T>
    NABLA_INLINE static void run(const T* bundle, const Index* order, const Columns<T>* to) {
        const Columns<T> columns = *to;
        const Index back = 2 * columns.count - V::width;
        for (Index k = 0; k < columns.length; ++k) {
            T* const pairs = columns.data + k * columns.stride;
            Complex<V> z = load_point<V>(bundle + order[k]);
            V::zip(z.re, z.im);
            AnySpan<V>{2 * columns.count}.store(pairs, z.re);
            if (back > 0) AnySpan<V>{back}.store(pairs + V::width, z.im);
        }
    }
};

/// Multiplies each of `count` points by its weight. They stay in place, or else go to the bundle `to`, in turn.
struct Weigh {
    template <class V, class T>
    NABLA_INLINE static void run(T* bundle, const Index* order, const Complex<T>* weights, Index count, T* to) {
        for (Index k = 0; k < count; ++k) {
            T* const point = bundle + place_of(k, order, V::width);
            store_point(to ? to + 2 * k * V::width : point, times(load_point<V>(point), weights[k]));
        }
    }
};

/// Mixes each of the points from 0 to `last` with the conjugate of the opposite one. A weight of 1 would keep the
/// point, and one of 0 replace it. The upper half has the conjugates of the weights of the lower.
struct Blend {
    template <class V, class T>
    NABLA_INLINE static void run(T* bundle, const Index* order, const Complex<T>* weights, Index last) {
        for (Index k = 0; 2 * k <= last; ++k) {
            T *const low = bundle + place_of(k, order, V::width), *const high =
                                                                      bundle + place_of(last - k, order, V::width);
            const Complex<V> a = load_point<V>(low), b = load_point<V>(high);
            const Complex<V> shift = times(Complex<V>{a.re - b.re, a.im + b.im}, weights[k]);
            store_point(low, Complex<V>{b.re + shift.re, shift.im - b.im});
            store_point(high, Complex<V>{a.re - shift.re, shift.im - a.im});
        }
    }
};

/// Of the points k and n - k, for an odd n, takes the one that stands first, and gives the other its conjugate. With
/// `as_hartley` each of the two then becomes a real number: its real part less its imaginary part.
struct Mirror {
    template <class V, class T>
    NABLA_INLINE static void run(T* bundle, const Index* order, Index n, bool as_hartley) {
        for (Index k = 1; 2 * k < n; ++k) {
            const Index low = place_of(k, order, V::width), high = place_of(n - k, order, V::width);
            T *const known = bundle + std::min(low, high), *const image = bundle + std::max(low, high);
            const Complex<V> z = load_point<V>(known);
            if (as_hartley) {
                store_point(known, Complex<V>{z.re - z.im, 0});
                store_point(image, Complex<V>{z.re + z.im, 0});
            } else if (high < low) { // the upper half of a spectrum is left out anyway
                store_point(image, z.conjugate());
            }
        }
    }
};

} // namespace nabla::detail::NABLA_ISA::fourier
