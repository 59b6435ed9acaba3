// Approximate eigenvectors or singular vectors, as a start for Jacobi's method. Only their orthogonality matters for
// the answer; how good they are decides how much is left for Jacobi's sweeps to do.
//
// Both kinds are found in two stages (Golub and Van Loan, "Matrix Computations", sections 8.3 and 8.6). Reflectors
// reduce the matrix to a band of two diagonals, and then QR steps, each a chain of plane rotations, shrink the second
// diagonal to nothing. The product of the reflectors and the rotations is the basis. This file has what the two kinds
// share; tridiagonal.hpp and bidiagonal.hpp have the reduction and the QR step of each.
#pragma once

#include "householder.hpp"
#include "scaling.hpp"

namespace nabla::detail::NABLA_ISA {

/// The type of the band. QR steps are scalar code, which is about as fast in F64 as in F32, so they are compiled for
/// F64 alone. A machine without SIMD may have to emulate F64 in software, so there each type stays as it is.
template <class T>
using Precise = std::conditional_t<has_vectors, double, T>;

/// In a matrix of norm about 1, what has a square below this is far below a rounding error, and is left alone. That
/// keeps the entries of a matrix of low rank from sinking, step by step, to slow subnormal numbers.
template <class T>
inline constexpr T negligible_square = two_to_the<T>(-2 * std::numeric_limits<T>::digits - 18);

/// A reduction passes over this many columns at a time, so that it loads each of its vectors once for all of them.
template <class V>
inline constexpr int columns_per_pass = V::width == 1 ? 1 : 4;

/// A Givens rotation, which takes (x, y) to (cosine x + sine y, cosine y - sine x).
template <class T>
struct Givens {
    T cosine;
    T sine;
};

/// The two diagonals that a reduction leaves.
template <class T>
struct Band {
    T* diagonal;
    T* off_diagonal; ///< element k couples k and k + 1, and the last is 0
    T negligible;    ///< an off-diagonal element up to this counts as zero

    /// One QR step on the rows from `first` to `last`, whose off-diagonal elements all count. It writes the rotation of
    /// columns k and k + 1 to `rotations[k - first]`, for k from `first` up to the number that it returns.
    using Step = Index (*)(const Band& band, Index first, Index last, Givens<T>* rotations);
};

/// What a reduction works on. It starts with the matrix, and zeros in all the rest.
template <class T>
struct BandReduction {
    Columns<T> matrix;     ///< square, and followed by columns of zeros up to a whole pass
    Columns<T> reflectors; ///< stored as by `householder_qr`; the first is the identity
    Columns<T> work;       ///< five columns
    T* tau;
    Band<Precise<T>> band;

    /// Makes a reflector k from x and returns its tau. The element of the band that it leaves goes to `beta`, and the 1
    /// of v is written out in its place.
    NABLA_NOINLINE T reflector_from(T* x, Index k, Precise<T>& beta) const {
        const T result = make_reflector(x, k, matrix.rows, negligible_square<T>);
        beta = std::exchange(x[k], T{1});
        return result;
    }
};

/// The rotations of one QR step. Rotation k, from `first` up to `last`, mixes columns k and k + 1.
template <class T>
struct Chain {
    Index first;
    Index last;
    const Givens<T>* rotations;
};

/// Applies chains of rotations to some rows of a matrix, in an order that suits the cache (after Van Zee, van de Geijn
/// and Quintana-Ortí, "Restructuring the tridiagonal and bidiagonal QR algorithms for performance", 2014). All chains
/// pass through a window of columns while it is in the cache. Each stays one column behind the one before it, so the
/// result is that of applying them in turn.
struct ApplyChains {
    template <class V, class T>
    NABLA_INLINE static void run(const Columns<T>* matrix, Index begin, Index end, const Chain<T>* chains,
                                 Index count) {
        constexpr int fewest = std::min<int>(column_padding<T> / V::width, 4); // registers that the padding allows
        const Columns<T> a = *matrix;
        const Index window = a.columns <= 96 ? a.columns + count : 64;
        for (Index row = begin; row < end;) {
            const bool has_four = fewest == 4 || end - row > (4 - fewest) * V::width;
            for (Index start = 0; start < a.columns + count; start += window) {
                for (Index k = 0; k < count; ++k) {
                    const Index first = std::max(chains[k].first, start - k);
                    const Index length = std::min(chains[k].last, start - k + window) - first;
                    if (length <= 0) continue;
                    const Givens<T>* const rotations = chains[k].rotations + (first - chains[k].first);
                    if (has_four) apply<V, 4>(&a(row, first), a.stride, rotations, length);
                    else apply<V, fewest>(&a(row, first), a.stride, rotations, length);
                }
            }
            row += (has_four ? 4 : fewest) * V::width;
        }
    }

private:
    /// The second column of one rotation is the first of the next, and stays in registers.
    template <class V, int Registers, class T>
    NABLA_INLINE static void apply(T* column, Index stride, const Givens<T>* rotations, Index count) {
        V x[to_size(Registers)];
        NABLA_UNROLL
        for (int j = 0; j < Registers; ++j) x[j] = V::load(column + j * V::width);
        for (Index i = 0; i < count; ++i, column += stride) {
            const V cosine = rotations[i].cosine, sine = rotations[i].sine;
            NABLA_UNROLL
            for (int j = 0; j < Registers; ++j) {
                const V y = V::load(column + stride + j * V::width);
                V::fma(cosine, x[j], sine * y).store(column + j * V::width);
                x[j] = V::fma(-sine, x[j], cosine * y);
            }
        }
        NABLA_UNROLL
        for (int j = 0; j < Registers; ++j) x[j].store(column + j * V::width);
    }
};

/// Finds the last stretch of rows, at or before `last`, whose off-diagonal elements all count. Returns its first row
/// and moves `last` to its last, which is 0 if the matrix is diagonal.
template <class T>
NABLA_NOINLINE Index find_unreduced_rows(const Band<T>& band, Index& last) {
    while (last > 0 && std::abs(band.off_diagonal[last - 1]) <= band.negligible) --last;
    Index first = last;
    while (first > 0 && std::abs(band.off_diagonal[first - 1]) > band.negligible) --first;
    return first;
}

/// Takes QR steps until the band is diagonal, and rotates the columns of `basis` along, many chains at a time.
template <class T>
NABLA_NOINLINE void diagonalize_band(const Band<Precise<T>>& band, typename Band<Precise<T>>::Step step,
                                     const Columns<T>& basis) {
    const Index n = basis.columns, most_chains = std::min<Index>(n, 32);
    const Workspace<Chain<T>> chains(most_chains);
    const Workspace<Givens<T>> log(most_chains * n);
    const Workspace<Givens<Precise<T>>> precise(std::is_same_v<T, Precise<T>> ? 0 : n);
    // Two or three steps for each value are usual. Giving up costs only time, in Jacobi's sweeps.
    for (Index last = n - 1, steps = 0; last > 0 && steps < 10 * n; steps += most_chains) {
        Index count = 0, logged = 0;
        for (; count < most_chains; ++count) {
            const Index first = find_unreduced_rows(band, last);
            if (last == 0) break;
            Givens<T>* const rotations = &log[logged];
            Index end = 0;
            if constexpr (std::is_same_v<T, Precise<T>>) {
                end = step(band, first, last, rotations);
            } else {
                end = step(band, first, last, precise.data());
                for (Index k = 0; k < end - first; ++k)
                    rotations[k] = {static_cast<T>(precise[k].cosine), static_cast<T>(precise[k].sine)};
            }
            chains[count] = {first, end, rotations};
            logged += end - first;
        }
        constexpr Index strip = 4 * column_padding<T>; // the rows of one task
        Team(divide_up(n, strip), logged * strip / 4).run([&](Index task, int) {
            simd_call<ApplyChains, T>(&basis, task * strip, std::min(n, (task + 1) * strip), chains.data(), count);
        });
    }
}

/// Writes the approximate vectors of the square `a` to `basis`, which holds zeros. `largest` is the largest magnitude
/// in `a`, and not 0.
template <class T>
NABLA_COLD void approximate_basis(const Columns<T>& a, T largest, void (*reduce)(const BandReduction<T>&),
                                  typename Band<Precise<T>>::Step step, const Columns<T>& basis) {
    const Index n = a.rows, padded = round_up(n, 4);
    const OwnedColumns<T> memory(n, padded + n + 6);
    const OwnedColumns<Precise<T>> diagonals(2 * n, 1);
    BandReduction<T> reduction{memory.slice(0, n),
                               memory.slice(padded, padded + n),
                               memory.slice(padded + n, padded + n + 5),
                               memory.column(padded + n + 5),
                               {diagonals.data, diagonals.data + n, 0}};
    scale_vector(memory.data, 1 / largest, a.data, 0, a.stride * n);
    reduce(reduction);
    form_q(reduction.reflectors, reduction.tau, basis);
    reduction.band.negligible = JacobiRange<T>::epsilon / 2 * spread_of(diagonals.data, 2 * n).largest;
    diagonalize_band(reduction.band, step, basis);
}

} // namespace nabla::detail::NABLA_ISA
