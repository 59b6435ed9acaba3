// Gaussian elimination with partial pivoting. `eliminate_lanes` is the plain algorithm. A large matrix is cut in two
// recursively (Toledo, "Locality of reference in LU decomposition with partial pivoting", 1997) down to narrow panels.
#pragma once

#include "lanes.hpp"
#include "substitute.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr LaneLimits lu_lane_limits{16, 5};
/// The columns that are eliminated without a matrix product.
template <class T>
inline constexpr Index lu_panel_width = 16;

template <class V>
NABLA_INLINE void swap_rows_where(const typename V::Mask& mask, const LaneMatrix<V>& a, Index upper, Index lower) {
    for (Index j = 0; j < a.columns; ++j) {
        const V above = a(upper, j), below = a(lower, j);
        a.set(upper, j, V::select(mask, below, above));
        a.set(lower, j, V::select(mask, above, below));
    }
}

/// Overwrites `a` with L and U. The rows of `companion` are swapped alike. A zero pivot leaves NaN below it.
template <class V>
NABLA_INLINE void eliminate_lanes(const LaneMatrix<V>& a, const LaneMatrix<V>& companion) {
    for (Index k = 0; k < std::min(a.rows - 1, a.columns); ++k) {
        V largest = a(k, k).abs(), chosen(k);
        for (Index i = k + 1; i < a.rows; ++i) {
            chosen = V::select(a(i, k).abs() > largest, V(i), chosen);
            largest = larger(largest, a(i, k).abs());
        }
        for (Index i = k + 1; i < a.rows; ++i) {
            if (V::width == 1 && !V::any(chosen == V(i))) continue;
            swap_rows_where<V>(chosen == V(i), a, k, i);
            swap_rows_where<V>(chosen == V(i), companion, k, i);
        }
        for (Index i = k + 1; i < a.rows; ++i) {
            const V multiplier = a(i, k) / a(k, k);
            a.set(i, k, multiplier);
            for (Index j = k + 1; j < a.columns; ++j) a.set(i, j, V::fma(-multiplier, a(k, j), a(i, j)));
        }
    }
}

struct LuLanes {
    template <class V, class T>
    NABLA_INLINE static void run(T* lanes, Index rows, Index columns, T* order_lanes, bool* is_done) {
        const LaneMatrix<V> a{lanes, rows, columns}, order{order_lanes, rows, 1};
        for (Index i = 0; i < rows; ++i) order.set(i, 0, V(i));
        eliminate_lanes(a, order);
        V::store_mask(is_done, a.sum().is_finite());
    }
};

/// Eliminates in the panel that starts at row and column `first`. A row of it is a few vectors, and one pass over the
/// rows both updates them and finds the next pivot. Whole rows of `a` are swapped.
struct EliminatePanel {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<T>* matrix, Index first, Index* order) {
        constexpr int width = lu_panel_width<T>, vectors = width / V::width;
        const MatrixView<T> a = *matrix;
        const Index rows = a.rows - first, stride = a.row_stride;
        T* const panel = &a(first, first);
        Candidate<T> best{0};
        for (Index i = 0; i < rows; ++i) best.consider(i, panel[i * stride]);

        for (Index k = 0; k < std::min<Index>(width, std::min(rows - 1, a.columns - first)); ++k) {
            const T* const pivot_row = panel + best.row * stride;
            const T pivot = pivot_row[k] == 0 ? 1 : pivot_row[k]; // then there are only zeros to eliminate
            [[maybe_unused]] V u[to_size(vectors)], distance[to_size(vectors)]; // from column k
            if constexpr (V::width > 1) {
                NABLA_UNROLL
                for (int j = 0; j < vectors; ++j) {
                    distance[j] = V::lane_numbers() + V(j * V::width - k);
                    u[j] = V::select(distance[j] > V(0), V::load(pivot_row + j * V::width), V(0));
                }
            }
            swap_rows<V>(&a(first + k, 0), &a(first + best.row, 0), a.columns);
            std::swap(order[first + k], order[first + best.row]);

            // The reciprocal is faster to apply, but near the ends of the range it overflows or loses digits.
            constexpr T least = std::numeric_limits<T>::min();
            const bool has_reciprocal = std::abs(pivot) >= least && std::abs(pivot) <= 1 / least;
            if (!has_reciprocal)
                for (Index i = k + 1; i < rows; ++i) panel[i * stride + k] /= pivot;
            const V reciprocal(has_reciprocal ? 1 / pivot : 1);

            const Index next = std::min<Index>(k + 1, width - 1);
            best = {k + 1};
            for (Index i = k + 1; i < rows; ++i) {
                T* const row = panel + i * stride;
                const V multiplier = V(row[k]) * reciprocal;
                if constexpr (V::width > 1) {
                    NABLA_UNROLL
                    for (int j = 0; j < vectors; ++j) {
                        const V rest = V::fma(-multiplier, u[j], V::load(row + j * V::width));
                        V::select(distance[j] == V(0), multiplier, rest).store(row + j * V::width);
                    }
                } else {
                    row[k] = multiplier.value;
                    for (Index j = k + 1; j < width; ++j) row[j] -= multiplier.value * panel[k * stride + j];
                }
                best.consider(i, row[next]);
            }
        }
    }

private:
    /// The first of the largest magnitudes. Those are ordered like their bits, and integers compare faster.
    template <class T>
    struct Candidate {
        Index row;
        BitsOf<T> magnitude = 0;

        NABLA_INLINE void consider(Index number, const T& entry) {
            const BitsOf<T> without_sign = bit_cast<BitsOf<T>>(entry) << 1;
            row = without_sign > magnitude ? number : row;
            magnitude = std::max(magnitude, without_sign);
        }
    };

    template <class V, class T>
    NABLA_INLINE static void swap_rows(T* x, T* y, Index length) {
        for (Index j = 0; j < length; j += V::width) {
            const V from_x = V::load(x + j), from_y = V::load(y + j);
            from_y.store(x + j);
            from_x.store(y + j);
        }
    }
};

/// Factors `count` columns from number `first` on, which is on the diagonal, and updates none after them.
template <class T>
NABLA_NOINLINE void eliminate_columns(const MatrixView<T>& a, Index first, Index count, Index* order) {
    if (count <= lu_panel_width<T>) return simd_call<EliminatePanel, T>(&a, first, order);
    const Index left = std::min(cut_point(count, lu_panel_width<T>), round_up(a.rows - first, lu_panel_width<T>));
    const Index middle = first + left, right = count - left, finished = std::min(left, a.rows - first);
    eliminate_columns(a, first, left, order);
    const MatrixView<T> u = a.block(first, middle, finished, right);
    substitute_forward(a.block(first, first, finished, finished).as_const(), Diagonal::unit, u);
    if (middle >= a.rows) return;
    subtract_product(a.block(middle, first, a.rows - middle, left).as_const(), u.as_const(),
                     a.block(middle, middle, a.rows - middle, right));
    eliminate_columns(a, middle, right, order);
}

/// Copies a matrix, and fills up each row with zeros to a whole number of panels.
struct CopyToPanels {
    template <class V, class T>
    NABLA_INLINE static void run(const T* from, const MatrixView<T>* matrix) {
        const MatrixView<T> to = *matrix;
        for (Index i = 0; i < to.rows; ++i, from += to.columns) {
            T* const row = &to(i, 0);
            for_vectors<V>(to.columns,
                           [&](Index j, auto span) NABLA_INLINE_LAMBDA { span.load(from + j).store(row + j); });
            for (Index j = round_up(to.columns, V::width); j % lu_panel_width<T> != 0; j += V::width)
                V(0).store(row + j);
        }
    }
};

/// The row stride that `copy_for_elimination` needs.
template <class T>
constexpr Index lu_stride(Index columns) {
    const Index padded = round_up(columns, lu_panel_width<T>);
    return padded <= 2 * lu_panel_width<T> ? padded : padded_stride<T>(padded);
}

template <class T>
void copy_for_elimination(const T* a, const MatrixView<T>& copy) {
    simd_call<CopyToPanels, T>(a, &copy);
}

/// Overwrites such a copy with L and U. Row i of L U was row order[i].
template <class T>
void eliminate(const MatrixView<T>& copy, Index* order) {
    for (Index i = 0; i < copy.rows; ++i) order[i] = i;
    eliminate_columns(copy, 0, copy.columns, order);
}

/// `packed` holds U and, without its unit diagonal, L. Row i of L U is row pivots[i] of `a`, which may be singular.
template <class T>
Outcome lu_batch(MatrixBatch batch, const T* a, T* packed, Index* pivots) {
    const Index rows = batch.rows, columns = batch.columns, size = rows * columns;
    const auto general = [=](Index item) {
        const Workspace<T> memory(rows * lu_stride<T>(columns));
        const MatrixView<T> factors{memory.data(), rows, columns, lu_stride<T>(columns), 1};
        copy_for_elimination(a + item * size, factors);
        eliminate(factors, pivots + item * rows);
        copy_rows<T>(factors.data, factors.row_stride, rows, columns, packed + item * size, columns);
        if (all_finite(packed + item * size, size)) return Outcome{};
        return Outcome{all_finite(a + item * size, size) ? Fault::Overflow : Fault::NonFinite};
    };
    const auto in_lanes = [=](const LaneGroup& group, T* lanes, bool* is_done) {
        T* const order = lanes + size * group.width;
        group.pack(a, size, lanes);
        group.call<LuLanes, T>(lanes, rows, columns, order, is_done);
        group.unpack(lanes, size, packed);
        for (Index lane = 0; lane < group.count; ++lane)
            for (Index i = 0; i < rows; ++i)
                pivots[(group.first + lane) * rows + i] = static_cast<Index>(order[i * group.width + lane]);
    };
    return factor_batch<T>(batch.count, lu_lane_limits.lanes_for<T>(batch.count, std::max(rows, columns)), size + rows,
                           size * rows, in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
