// The Cholesky factorization A = L Lᵀ. See Golub and Van Loan, "Matrix Computations", section 4.2. `CholeskyLanes` is
// the plain algorithm. A large matrix goes a band of rows at a time, which follow by substitution from those above.
#pragma once

#include "lanes.hpp"
#include "substitute.hpp"

namespace nabla::detail::NABLA_ISA {

template <class T>
inline constexpr LaneLimits cholesky_lane_limits{sizeof(T) == 4 ? 26 : 20, 15};
/// The rows of L that are found together. They are as many as the widest tile of a matrix product has columns.
template <class T>
inline constexpr Index cholesky_band_height = has_vectors ? 4 * cache_line<T> : 16;

/// The input may be the output itself.
struct CholeskyLanes {
    template <class V, class T>
    NABLA_INLINE static void run(const T* input, T* output, Index n, bool* is_done) {
        const auto a = [&](Index i, Index j) NABLA_INLINE_LAMBDA { return V::load(input + (i * n + j) * V::width); };
        const LaneMatrix<V> l{output, n, n};
        V total(0);
        auto fine = V::first(V::width);
        for (Index j = 0; j < n; ++j) {
            V pivot = a(j, j);
            for (Index k = 0; k < j; ++k) pivot = V::fma(-l(j, k), l(j, k), pivot);
            const V root = pivot.abs().sqrt();
            fine = fine && pivot > V(0);
            total = total + root;
            l.set(j, j, root);
            for (Index i = j + 1; i < n; ++i) {
                V rest = a(i, j);
                for (Index k = 0; k < j; ++k) rest = V::fma(-l(i, k), l(j, k), rest);
                l.set(i, j, rest / root);
                l.set(j, i, V(0));
            }
        }
        V::store_mask(is_done, fine && total.is_finite());
    }
};

/// The rows that `CholeskyRows` takes at a time, at most.
inline constexpr int cholesky_group = 4;

/// Overwrites a square with Lᵀ, a group of rows at a time. Only its upper triangle counts. It has whole groups, and its
/// rows are padded to whole vectors. `corners` is scratch memory for one more group. Returns the first pivot that is
/// not a positive number, or n.
struct CholeskyRows {
    template <class V, class T>
    NABLA_INLINE static Index run(T* u, Index n, Index stride, T* corners) {
        constexpr int rows = std::min(cholesky_group, V::width); // so the corner on their diagonal lies in one vector
        for (Index first = 0; first < n; first += rows) {
            const Index head = register_start<V>(first);
            T *const group = u + first * stride, *const corner = corners + first * rows;
            T reciprocals[to_size(rows)] = {};
            for (Index column = head; column < n; column += V::width) {
                V rest[to_size(rows)];
                subtract_rows_above<rows>(u, stride, first, column, rest);
                if (column == head) {
                    NABLA_UNROLL
                    for (int i = 0; i < rows; ++i) rest[i].store(group + i * stride + head);
                    factor_corner<rows>(group + first, stride, corner, reciprocals);
                }
                const auto is_left = V::first(first + rows - column);
                NABLA_UNROLL
                for (int i = 0; i < rows; ++i) {
                    const V solved = quotient(V::select(is_left, V(0), rest[i]), corner[i * rows + i], reciprocals[i]);
                    solved.store(group + i * stride + column);
                    NABLA_UNROLL
                    for (int j = i + 1; j < rows; ++j) rest[j] = V::fma(-V(corner[i * rows + j]), solved, rest[j]);
                }
            }
        }
        // The corners come last, because loading a vector would have to wait for the small stores into it.
        for (Index i = 0; i < n; ++i) {
            const T root = corners[i * rows + (i & (rows - 1))];
            if (!is_finite_number(root) || root <= 0) return i;
            for (Index j = 0; j + V::width <= i; j += V::width) in_register(V(0)).store(u + i * stride + j);
            std::memcpy(u + i * stride + (i & -rows), corners + i * rows, rows * sizeof(T));
        }
        return n;
    }

private:
    /// One vector of each row of a group, less what the finished rows account for.
    template <int Rows, class V, class T>
    NABLA_INLINE static void subtract_rows_above(const T* row, Index stride, Index first, Index column, V* rest) {
        NABLA_UNROLL
        for (int i = 0; i < Rows; ++i) rest[i] = V(0);
        for (Index k = 0; k < first; ++k, row += stride) {
            const V above = in_register(V::load(row + column));
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) rest[i] = V::fma(V(row[first + i]), above, rest[i]);
        }
        NABLA_UNROLL
        for (int i = 0; i < Rows; ++i) rest[i] = V::load(row + i * stride + column) - rest[i];
    }

    /// Each pivot waits for the one before, and scalars make that wait shortest. A root takes the sign of its pivot.
    template <int Rows, class T>
    NABLA_INLINE static void factor_corner(const T* from, Index stride, T* corner, T* reciprocals) {
        T u[to_size(Rows)][to_size(Rows)] = {};
        NABLA_UNROLL
        for (int i = 0; i < Rows; ++i) {
            NABLA_UNROLL
            for (int j = i; j < Rows; ++j) {
                T rest = from[i * stride + j];
                NABLA_UNROLL
                for (int k = 0; k < i; ++k) rest -= u[k][i] * u[k][j];
                u[i][j] = j == i ? square_root(std::abs(rest)) : (Lane<T>(rest) / u[i][i]).value;
                corner[i * Rows + j] = j == i ? std::copysign(u[i][i], rest) : u[i][j];
            }
            reciprocals[i] = 1 / u[i][i];
            NABLA_UNROLL
            for (int j = 0; j < i; ++j) corner[i * Rows + j] = 0;
        }
    }
};

/// Both matrices are contiguous, row by row. A band is transposed, so that each of its rows has a lane of a vector.
template <class T>
Outcome cholesky_matrix(const MatrixView<const T>& a, const MatrixView<T>& l) {
    // The first band has no rows above it to be solved against, so it is the one that may leave lanes empty.
    constexpr Index band = cholesky_band_height<T>, strip = 16;
    const Index n = a.rows, leftover = n % band;
    Index height = std::min(n, leftover <= band / 2 ? band + leftover : leftover);
    Index stride = round_up(height, column_padding<T>), padded = round_up(height, cholesky_group);
    const Index size = std::max(padded * stride, n > height ? n * band : 0);
    const Workspace<T> memory(size + cholesky_group * std::min(n + cholesky_group, 2 * band));
    if (stride > height) std::fill_n(memory.data(), padded * stride, T{0});
    for (Index i = height; i < padded; ++i) memory[i * stride + i] = 1;

    for (Index first = 0; first < n; first += height, height = padded = stride = band) {
        const Index end = first + height;
        const MatrixView<T> left{memory.data(), first, height, stride, 1};
        const MatrixView<T> square = left.block(first, 0, height, height);
        transpose_widest(&a(first, 0), n, height, end, left.data, stride);
        if (first > 0) {
            substitute_forward(l.block(0, 0, first, first).as_const(), Diagonal::stored, left);
            // Only the upper triangle of the square is needed, and these strips cover little more.
            for (Index row = 0; row < band; row += strip)
                subtract_product(left.block(0, row, first, strip).transposed().as_const(),
                                 left.block(0, row, first, band - row).as_const(),
                                 square.block(row, row, strip, band - row));
        }
        // NaN or Inf anywhere in a row reaches that row's pivot.
        const Index pivot = widest_call<CholeskyRows, T>(square.data, padded, stride, &memory[size]);
        if (pivot < height)
            return {triangle_is_finite(a, true) ? Fault::NotPositiveDefinite : Fault::NonFinite, 0, first + pivot};
        // Zeroing whole rows also brings them into the cache, far faster than the transposition would.
        if (n > height) std::fill_n(&l(first, 0), height * n, T{0});
        transpose_widest<T>(left.data, stride, end, height, &l(first, 0), n);
    }
    return {};
}

/// Only the lower triangle of `a` counts, and l has zeros above its diagonal.
template <class T>
Outcome cholesky_batch(MatrixBatch batch, const T* a, T* l) {
    const Index n = batch.rows;
    if (batch.count == 1 && n <= cholesky_lane_limits<T>.lone) { // a lone matrix already lies as one lane does
        bool is_done = false;
        enter<CholeskyLanes, Lane<T>>(a, l, n, &is_done);
        if (is_done) return {};
    }
    const auto in_lanes = [=](const LaneGroup& group, T* lanes, bool* is_done) {
        group.pack(a, n * n, lanes);
        group.call<CholeskyLanes, T>(static_cast<const T*>(lanes), lanes, n, is_done);
        group.unpack(lanes, n * n, l);
    };
    const auto general = [=](Index item) {
        return cholesky_matrix(matrix_at(a, item, n, n), matrix_at(l, item, n, n));
    };
    return factor_batch<T>(batch.count, cholesky_lane_limits<T>.template lanes_for<T>(batch.count, n), n * n,
                           n * n * (n / 6 + 2), in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
