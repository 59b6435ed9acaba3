// The products of Winograd's method, one at each point of a tile. They are small and many, so one kernel does all 16,
// on matrices that are laid out for it.
#pragma once

#include "product.hpp"
#include "winograd_tile.hpp"

namespace nabla::detail::NABLA_ISA {

/// A matrix for each point of a tile. Each is cut into panels that are one cache line wide, so the rows of a panel are
/// a constant apart.
struct PointMatrices {
    static constexpr Index side = InputTransform::outputs, points = side * side;

    Index columns, line, panel, stride;
    UntypedPointer data = nullptr;

    /// The columns are whole cache lines.
    PointMatrices(Index rows, Index width, const ElementType& type)
        : columns(width), line(type.line), panel(type.padded(rows * line)), stride(type.padded(width / line * panel)) {}
    Index size() const { return points * stride; }

    /// The `number`th of those that follow each other from `first` on.
    PointMatrices at(UntypedPointer first, Index number = 0) const {
        PointMatrices placed = *this;
        placed.data = first + number * size();
        return placed;
    }

    /// The rows of a panel from `row` on as tiles, `across` of them side by side.
    TileGrid tiles(Index row, Index number, Index across = 0) const {
        return {data + (number * panel + row * line), side * stride, stride, across * line, line};
    }
};

/// c = a * b + (accumulate ? c : 0), at the points whose bits are set.
struct PointProducts {
    PointMatrices a, b, c;
    Index rows, columns, depth;
    unsigned points;
    bool accumulate;
    Upcoming first, second; ///< for each half of the points
};

/// Covers a strip of c that is `Vectors` wide with tiles of `Rows` rows, and as many of one row less as it takes to end
/// at the last row.
template <int Rows, int Vectors>
struct MultiplyPanels {
    template <class V, class T>
    NABLA_INLINE static void run(const PointProducts* products, const T* a, const T* b, T* c, Upcoming* upcoming) {
        for (Index left = products->rows; left > 0;) {
            const Index rows = left % Rows == 0 ? Rows : Rows - 1;
            if (rows == Rows) multiply_tile<V, Rows>(*products, a, b, c, *upcoming);
            else multiply_tile<V, Rows - 1>(*products, a, b, c, *upcoming);
            a += rows * cache_line<T>;
            c += rows * cache_line<T>;
            left -= rows;
        }
    }

private:
    template <class V, int Height, class T>
    NABLA_INLINE static void multiply_tile(const PointProducts& products, const T* a, const T* b, T* c,
                                           Upcoming& upcoming) {
        constexpr Index line = cache_line<T>;
        const auto across = [](int vector, Index panel) NABLA_INLINE_LAMBDA {
            return vector * V::width / line * panel + vector * V::width % line;
        };
        V sums[to_size(Height * Vectors)];
        NABLA_UNROLL
        for (int i = 0; i < Height * Vectors; ++i) sums[i] = V(0);
        const Index b_panel = products.b.panel;
        Index left = products.depth;
        do {
            upcoming.fetch_some();
            const T *column = a, *const end = a + std::min(left, line);
            do {
                V b_row[to_size(Vectors)];
                NABLA_UNROLL
                for (int j = 0; j < Vectors; ++j) b_row[j] = in_register(V::load(b + across(j, b_panel)));
                NABLA_UNROLL
                for (int i = 0; i < Height; ++i) {
                    split_loads<V, Height, Vectors>(i);
                    const V factor(column[i * line]);
                    NABLA_UNROLL
                    for (int j = 0; j < Vectors; ++j)
                        sums[i * Vectors + j] = V::fma(factor, b_row[j], sums[i * Vectors + j]);
                }
                b += line;
            } while (++column < end);
            a += products.a.panel;
            left -= line;
        } while (left > 0);
        const auto place = [&, panel = products.c.panel](int i)
                               NABLA_INLINE_LAMBDA { return c + across(i % Vectors, panel) + i / Vectors * line; };
        if (products.accumulate) {
            NABLA_UNROLL
            for (int i = 0; i < Height * Vectors; ++i) sums[i] = sums[i] + V::load(place(i));
        }
        NABLA_UNROLL
        for (int i = 0; i < Height * Vectors; ++i) sums[i].store(place(i));
    }
};

struct MultiplyPoints {
    static constexpr int wide_rows = 6, narrow_rows = 8;

    /// The rows that tiles cover, which for a low matrix are more than it has. `a` and c need room for them.
    static Index covered(Index rows) {
        return std::max(
            {rows, divide_up(rows, wide_rows) * (wide_rows - 1), divide_up(rows, narrow_rows) * (narrow_rows - 1)});
    }

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(PointProducts* products) {
        if constexpr (V::width > 1) {
            constexpr int most = V::registers / 8;
            constexpr Index half = PointMatrices::points / 2;
            const Index vectors = divide_up(products->columns, V::width);
            const Index calls = (half - 1) * divide_up(vectors, most) * divide_up(products->rows, narrow_rows - 1) *
                                divide_up(products->depth, cache_line<T>);
            products->first.spread_over(calls);
            products->second.spread_over(calls);
            for (Index point = 0; point < PointMatrices::points; ++point) {
                if ((products->points >> point & 1U) == 0) continue;
                for (Index first = 0; first < vectors; first += most) {
                    const Index panel = first * V::width / cache_line<T>, lane = first * V::width % cache_line<T>;
                    const auto start = [&](const PointMatrices& m) NABLA_INLINE_LAMBDA {
                        return m.data.as<T>() + point * m.stride + panel * m.panel + lane;
                    };
                    multiply_strip<V, most, T>(
                        vectors - first, products, products->a.data.as<T>() + point * products->a.stride,
                        start(products->b), start(products->c), point < half ? &products->first : &products->second);
                }
            }
        }
    }

private:
    template <class V, int Vectors, class T>
    NABLA_INLINE static void multiply_strip(Index vectors, const PointProducts* products, const T* a, const T* b, T* c,
                                            Upcoming* upcoming) {
        if constexpr (Vectors > 1)
            if (vectors < Vectors) return multiply_strip<V, Vectors - 1>(vectors, products, a, b, c, upcoming);
        constexpr int rows = Vectors == V::registers / 8 ? wide_rows : narrow_rows;
        enter<MultiplyPanels<rows, Vectors>, V>(products, a, b, c, upcoming);
    }
};

} // namespace nabla::detail::NABLA_ISA
