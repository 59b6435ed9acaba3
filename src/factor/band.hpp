// The first stage on the way to approximate eigenvectors or singular vectors (Golub and Van Loan, "Matrix
// Computations", sections 8.3 and 8.6). Reflectors reduce the matrix to a band of two diagonals. QR steps, each a chain
// of plane rotations, can then shrink the second diagonal to nothing. This file has what the two kinds share;
// tridiagonal.hpp and bidiagonal.hpp have the reduction and the QR step of each.
#pragma once

#include "householder.hpp"
#include "scaling.hpp"

namespace nabla::detail::NABLA_ISA {

/// The type of the band. The work on it mostly waits for divisions, one after the other, and is about as fast in F64 as
/// in F32, so it is compiled for F64 alone. That also keeps the rounding errors of hundreds of QR steps from adding up
/// in F32. A microcontroller may have to emulate F64 in software, so there each type stays as it is.
template <class T>
using Precise = std::conditional_t<is_compact, T, double>;

/// In a matrix of norm about 1, what has a square below this is far below a rounding error, and is left alone. That
/// keeps the entries of a matrix of low rank from sinking, step by step, to slow subnormal numbers.
template <class T>
inline constexpr T negligible_square = two_to_the<T>(-2 * std::numeric_limits<T>::digits - 18);

/// The reflection of a matrix from the left by u and from the right by v, which is a -= u yᵀ + z vᵀ.
template <class T>
struct TwoSidedReflection {
    T *u, *y, *z, *v;
};

enum class BandKind : std::uint8_t { tridiagonal, bidiagonal };

/// What the one pass over the matrix in each step of a reduction works on.
template <class T>
struct ReductionPass {
    Columns<T> matrix;
    BandKind kind;
    TwoSidedReflection<T> last, next;
};

/// The pass of step k, through the columns after k. It applies `last`, and forms y = tau aᵀ u and z = a v for `next`.
/// On the way to a bidiagonal form, it first writes row k of a - u yᵀ to v.
///
/// Of a symmetric matrix it visits the squares along the diagonal and what is below them. Only the latter goes into z,
/// where it stands for its mirror image.
struct UpdateAndMultiply {
    template <class V, class T>
    NABLA_INLINE static void run(const ReductionPass<T>* pass, Index k, T tau) {
        constexpr int count = V::width == 1 ? 1 : 4; // columns at a time, which share the loads of the vectors
        constexpr Index square = std::max(V::width, count);
        const Columns<T> a = pass->matrix;
        const TwoSidedReflection<T> last = pass->last, next = pass->next;
        const bool is_symmetric = pass->kind == BandKind::tridiagonal;
        const Index start = register_start<V>(k);
        for (Index i = start; i < a.rows; i += V::width) V(0).store(next.z + i);
        // These registers may be wider than those that wrote the vectors, and reach rows that are finished.
        const auto is_finished = V::first(k - start);
        V::select(is_finished, 0, V::load(next.u + start)).store(next.u + start);
        V::select(is_finished, 0, V::load(last.z + start)).store(last.z + start);
        const Index first_group = (k + 1) & -Index{count}, last_group = (a.rows - 1) & -Index{count};
        for (Index forwards = first_group; forwards <= last_group; forwards += count) {
            // Every other step goes backwards, and so starts with the columns that are still in the cache.
            const Index j = k % 2 == 0 ? forwards : first_group + last_group - forwards;
            const Index top = is_symmetric ? j & -square : start;
            V sums[to_size(count)], y_j[to_size(count)], v_j[to_size(count)];
            NABLA_UNROLL
            for (int c = 0; c < count; ++c) sums[c] = 0, y_j[c] = last.y[j + c], v_j[c] = last.v[j + c];
            for (Index i = top; i < a.rows; i += V::width) {
                const V u_i = -V::load(last.u + i), z_i = -V::load(last.z + i), next_u = V::load(next.u + i);
                NABLA_UNROLL
                for (int c = 0; c < count; ++c) {
                    const V x = V::fma(u_i, y_j[c], V::fma(z_i, v_j[c], V::load(&a(i, j + c))));
                    x.store(&a(i, j + c));
                    sums[c] = V::fma(x, next_u, sums[c]);
                }
            }
            NABLA_UNROLL
            for (int c = 0; c < count; ++c) next.y[j + c] = tau * sums[c].sum();
            if (!is_symmetric)
                for (Index c = j; c < j + count; ++c) next.v[c] = c > k ? a(k, c) - next.y[c] : 0;
            NABLA_UNROLL
            for (int c = 0; c < count; ++c) v_j[c] = next.v[j + c];
            for (Index i = is_symmetric ? top + square : top; i < a.rows; i += V::width) {
                V total = V::load(next.z + i);
                NABLA_UNROLL
                for (int c = 0; c < count; ++c) total = V::fma(V::load(&a(i, j + c)), v_j[c], total);
                total.store(next.z + i);
            }
        }
    }
};

template <class T>
NABLA_NOINLINE void update_and_multiply(const ReductionPass<T>& pass, Index k, T tau) {
    widest_call<UpdateAndMultiply, T>(&pass, k, tau);
}

/// A Givens rotation, which takes (x, y) to (cosine x + sine y, cosine y - sine x).
template <class T>
struct Givens {
    T cosine;
    T sine;
};

/// Applies rotation k, from `first` up to `last`, to columns k and k + 1. The second column of one rotation is the
/// first of the next, and stays in registers.
struct ApplyRotations {
    template <class V, class T>
    NABLA_INLINE static void run(const Columns<T>* matrix, const Givens<T>* rotations, Index first, Index last) {
        constexpr int registers = V::width == 1 ? 1 : column_padding<T> / V::width;
        const Columns<T> a = *matrix;
        for (Index row = 0; row < a.rows; row += Index{registers} * V::width) {
            T* column = &a(row, first);
            V x[to_size(registers)];
            NABLA_UNROLL
            for (int j = 0; j < registers; ++j) x[j] = V::load(column + j * V::width);
            for (Index k = first; k < last; ++k, column += a.stride) {
                const V cosine = rotations[k].cosine, sine = rotations[k].sine;
                NABLA_UNROLL
                for (int j = 0; j < registers; ++j) {
                    const V y = V::load(column + a.stride + j * V::width);
                    V::fma(cosine, x[j], sine * y).store(column + j * V::width);
                    x[j] = V::fma(-sine, x[j], cosine * y);
                }
            }
            NABLA_UNROLL
            for (int j = 0; j < registers; ++j) x[j].store(column + j * V::width);
        }
    }
};

/// The two diagonals that a reduction leaves.
template <class T>
struct Band {
    T* diagonal;
    T* off_diagonal; ///< element k couples k and k + 1, and the last is 0
    T negligible;    ///< an off-diagonal element up to this counts as zero

    /// Calls `step(first, last)` for a QR step on those rows, whose off-diagonal elements all count, until the band is
    /// diagonal. Two or three steps for each value are usual; false if ten do not suffice.
    template <class Step>
    NABLA_NOINLINE bool diagonalize(Index size, const Step& step) const {
        for (Index last = size - 1, steps_left = 10 * size; last > 0;) {
            Index first = last;
            while (first > 0 && counts(first - 1)) --first;
            if (first == last) --last;
            else if (steps_left-- == 0) return false;
            else step(first, last);
        }
        return true;
    }

    /// Whether off-diagonal element k counts. One that is a rounding error of the diagonal beside it does not: it could
    /// not move the shift, and the steps would exchange two equal rows for ever.
    NABLA_INLINE bool counts(Index k) const {
        return std::abs(off_diagonal[k]) > std::max(negligible, JacobiRange<T>::epsilon / 2 * std::abs(diagonal[k]));
    }
};

/// A square matrix on its way to a band.
template <class T>
class BandReduction {
    OwnedColumns<T> memory_;
    OwnedColumns<Precise<T>> diagonals_;

public:
    Columns<T> reflectors; ///< stored as by `householder_qr`; the first is the identity
    Columns<T> work;       ///< five columns
    T* tau;
    Columns<T> matrix; ///< followed by columns of zeros up to a multiple of four
    Band<Precise<T>> band;

    /// Reduces a copy of `a` times `factor`, which brings its largest entry to about 1.
    NABLA_COLD BandReduction(const Columns<T>& a, T factor, void (*reduce)(const BandReduction&))
        : memory_(a.rows, round_up(a.rows, 4) + a.rows + 6), diagonals_(2 * a.rows, 1),
          reflectors(memory_.slice(0, a.rows)), work(memory_.slice(a.rows, a.rows + 5)), tau(work.column(5)),
          matrix(memory_.slice(a.rows + 6, 2 * a.rows + 6)), band{diagonals_.data, diagonals_.data + a.rows, 0} {
        scale_vector(matrix.data, factor, a.data, 0, a.stride * a.rows);
        reduce(*this);
        band.negligible = JacobiRange<T>::epsilon / 2 * spread_of(diagonals_.data, 2 * a.rows).largest;
    }

    /// Makes a reflector k from x and returns its tau. The element of the band that it leaves goes to `beta`, and the 1
    /// of v is written out in its place.
    NABLA_NOINLINE T reflector_from(T* x, Index k, Precise<T>& beta) const {
        const T result = make_reflector(x, k, matrix.rows, negligible_square<T>);
        beta = std::exchange(x[k], T{1});
        return result;
    }
};

} // namespace nabla::detail::NABLA_ISA
