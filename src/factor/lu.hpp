// Gaussian elimination with partial pivoting. `eliminate_lanes` is the plain algorithm. A large matrix is cut in two
// recursively (Toledo, "Locality of reference in LU decomposition with partial pivoting", 1997) down to narrow panels.
#pragma once

#include "lanes.hpp"
#include "substitute.hpp"

namespace nabla::detail::NABLA_ISA {

template <class T>
inline constexpr LaneLimits lu_lane_limits{sizeof(T) == 4 ? 20 : 16, 7};
/// The columns that are eliminated without a matrix product.
template <class T>
inline constexpr Index lu_panel_width = 16;
inline constexpr Index most_rows_in_short_panel = 48;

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

template <class V, class T>
NABLA_INLINE void swap_rows(T* x, T* y, Index length) {
    for (Index j = 0; j < length; j += V::width) {
        const V from_x = V::load(x + j), from_y = V::load(y + j);
        from_y.store(x + j);
        from_x.store(y + j);
    }
}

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

            if (!has_reciprocal(pivot))
                for (Index i = k + 1; i < rows; ++i) panel[i * stride + k] /= pivot;
            const V reciprocal(has_reciprocal(pivot) ? 1 / pivot : 1);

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
};

/// The same on a copy of the panel whose columns are contiguous, and end in zeros. Each step takes longer to find and
/// move its pivot, but then all lanes do useful work, which repays that in a tall panel.
struct EliminateTallPanel {
    template <class V, class T>
    NABLA_INLINE static void run(const MatrixView<T>* matrix, Index first, Index* order, const Columns<T>* copy) {
        const MatrixView<T> a = *matrix;
        const Columns<T> panel = *copy;
        V largest(0);
        for (Index i = 0; i < panel.rows; i += V::width) largest = larger(largest, V::load(panel.data + i).abs());

        for (Index k = 0; k < panel.columns; ++k) {
            T* const column = panel.column(k);
            const Index chosen = find_magnitude<V>(column, k, panel.rows, largest.largest());
            const T pivot = column[chosen] == 0 ? 1 : column[chosen]; // then there are only zeros to eliminate
            T u[lu_panel_width<T>];
            for (Index j = 0; j < panel.columns; ++j) {
                u[j] = panel(chosen, j);
                panel(chosen, j) = panel(k, j);
                panel(k, j) = u[j];
            }
            if (!has_reciprocal(pivot))
                for (Index i = k + 1; i < panel.rows; ++i) column[i] /= pivot;
            const V reciprocal(has_reciprocal(pivot) ? 1 / pivot : 1);

            largest = V(0);
            for (Index i = (k + 1) & -Index{2 * V::width}; i < panel.rows; i += 2 * V::width) {
                V multipliers[2]; // negated, and zero in the rows that are finished
                NABLA_UNROLL
                for (int half = 0; half < 2; ++half) {
                    T* const entries = column + i + half * V::width;
                    const auto is_finished = V::first(std::max<Index>(0, k + 1 - i - half * V::width));
                    const V old = V::load(entries), multiplier = old * reciprocal;
                    V::select(is_finished, old, multiplier).store(entries);
                    multipliers[half] = V::select(is_finished, V(0), -multiplier);
                    if (k + 1 == panel.columns) continue;
                    const V next = V::fma(multipliers[half], V(u[k + 1]), V::load(entries + panel.stride));
                    next.store(entries + panel.stride);
                    largest = larger(largest, V::select(is_finished, V(0), next.abs()));
                }
                for (Index j = k + 2; j < panel.columns; ++j) {
                    T* const entries = &panel(i, j);
                    const V factor(u[j]);
                    V::fma(multipliers[0], factor, V::load(entries)).store(entries);
                    V::fma(multipliers[1], factor, V::load(entries + V::width)).store(entries + V::width);
                }
            }
            swap_rows<V>(&a(first + k, 0), &a(first + chosen, 0), a.columns);
            std::swap(order[first + k], order[first + chosen]);
        }
    }

private:
    /// The first entry from `begin` on that has this magnitude. Only NaN can hide it, and then any will do.
    template <class V, class T>
    NABLA_INLINE static Index find_magnitude(const T* column, Index begin, Index end, T magnitude) {
        for (Index start = register_start<V>(begin); start < end; start += V::width) {
            if (!V::any(V::load(column + start).abs() == V(magnitude))) continue;
            for (Index i = std::max(start, begin); i < std::min(end, start + V::width); ++i)
                if (std::abs(column[i]) == magnitude) return i;
        }
        return begin;
    }
};

template <class T>
void eliminate_panel(const MatrixView<T>& a, Index first, Index* order) {
    if constexpr (has_simd<T>) {
        const Index rows = a.rows - first, columns = std::min(lu_panel_width<T>, a.columns - first);
        if (rows > most_rows_in_short_panel && uses_vectors<T>()) {
            constexpr Index step = 2 * cache_line<T>; // two of the widest vectors
            const Index padded = round_up(rows, step), stride = padded_stride<T>(padded);
            const Workspace<T> memory(columns * stride);
            const Columns<T> copy{memory.data(), rows, columns, stride};
            for (Index j = 0; j < columns; ++j) std::fill_n(&copy(padded - step, j), step, T{0});
            transpose_widest<T>(&a(first, first), a.row_stride, rows, columns, copy.data, stride);
            vector_call<EliminateTallPanel, T>(&a, first, order, &copy);
            return transpose_widest<T>(copy.data, stride, columns, rows, &a(first, first), a.row_stride);
        }
    }
    simd_call<EliminatePanel, T>(&a, first, order);
}

/// Factors `count` columns from number `first` on, which is on the diagonal, and updates none after them.
template <class T>
NABLA_NOINLINE void eliminate_columns(const MatrixView<T>& a, Index first, Index count, Index* order) {
    if (count <= lu_panel_width<T>) return eliminate_panel(a, first, order);
    const Index left = std::min(cut_point(count, lu_panel_width<T>), round_up(a.rows - first, lu_panel_width<T>));
    const Index middle = first + left, finished = std::min(left, a.rows - first);
    const Index right = round_up(count - left, has_vectors ? cache_line<T> : 1); // whole vectors, into the padding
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
            // Stores that miss the cache would wait for each other.
            for (Index j = 0; has_vectors && j < to.columns; j += cache_line<T>) prefetch(row, j + to.row_stride);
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
    return factor_batch<T>(batch.count, lu_lane_limits<T>.template lanes_for<T>(batch.count, std::max(rows, columns)),
                           size + rows, size * rows, in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
