// Approximate eigenvectors or singular vectors, as a start for Jacobi's method. Only their orthogonality matters for
// the answer; how good they are decides how much is left for Jacobi's sweeps to do.
//
// Those of the band come from Cuppen's method ("A divide and conquer method for the symmetric tridiagonal
// eigenproblem", 1981). A tridiagonal matrix is two independent halves plus w wᵀ, where w has two elements that are not
// zero. So is BᵀB for a bidiagonal B, with the middle row of B as w. In the basis of the halves' vectors, that is the
// D + z zᵀ of secular.hpp, and a matrix product with its vectors gives those of the whole.
//
// The halves of BᵀB have no negative value and w wᵀ only adds to them, so small values keep their digits. BᵀB itself is
// formed only for small parts that are well conditioned.
#pragma once

#include "secular.hpp"
#include "tridiagonal.hpp"

namespace nabla::detail::NABLA_ISA {

/// QR steps are faster up to this size.
inline constexpr Index largest_undivided = 40;

/// The part of the method that never touches the basis, and so serves both of its types.
template <class T>
struct BandHalves {
    /// The rows in which a column of the basis is not zero, unless it takes no part in the equation.
    static constexpr Index upper_rows = 0, all_rows = 1, lower_rows = 2, deflated = 3;

    Band<T> band; ///< its diagonal turns into the eigenvalues, or the squares of the singular values
    BandKind kind;
    OwnedColumns<T> numbers;
    Workspace<Index> indices;
    SecularEquation<T> equation;
    T* z;            ///< for each column; the caller of `join` fills it in
    Index* rows;     ///< likewise for each column
    Index* columns;  ///< for each pole of the equation; they are grouped by their rows
    Index ends[3]{}; ///< of those groups

    NABLA_COLD BandHalves(const Band<T>& whole, Index n, BandKind band_kind, T epsilon)
        : band(whole), kind(band_kind), numbers(n, 6 + std::min(n, largest_undivided)),
          indices(3 * n), equation{0,
                                   numbers.column(0),
                                   numbers.column(1),
                                   indices.data(),
                                   numbers.column(2),
                                   numbers.column(3),
                                   numbers.column(4),
                                   epsilon / 16},
          z(numbers.column(5)), rows(&indices[n]), columns(&indices[2 * n]) {}

    /// Where `solve_undivided` leaves its vectors.
    Columns<T> small_basis(Index size) const {
        return {numbers.column(6), size, size, round_up(size, column_padding<T>)};
    }

    /// Takes w wᵀ out of the band, between the rows before `middle` and the rest, and writes the two elements of w.
    NABLA_COLD void divide(Index middle, T* w) const {
        T* const d = band.diagonal + middle - 1;
        const T off = std::exchange(band.off_diagonal[middle - 1], T{0});
        if (kind == BandKind::bidiagonal) {
            w[0] = std::exchange(d[0], T{0});
            w[1] = off;
        } else {
            w[0] = std::sqrt(std::abs(off));
            w[1] = std::copysign(w[0], off);
            d[0] -= std::abs(off);
            d[1] -= std::abs(off);
        }
    }

    /// Diagonalizes a small part by QR steps; if those give up, it only costs time, in Jacobi's sweeps. False, with
    /// nothing done, for a bidiagonal part whose BᵀB would lose its small values.
    NABLA_COLD bool solve_undivided(Index first, Index size) const {
        Band<T> part{band.diagonal + first, band.off_diagonal + first, band.negligible};
        T *const d = part.diagonal, *const e = part.off_diagonal;
        const bool is_singular = d[size - 1] == 0; // as `divide` leaves an upper half
        T scale = 0;
        if (kind == BandKind::bidiagonal) {
            // The recurrence estimates the smallest singular value but for that zero (Demmel and Kahan, "Accurate
            // singular values of bidiagonal matrices", 1990).
            T largest = band.negligible, smallest = std::numeric_limits<T>::max(), share = 1;
            for (Index j = 0; j < size - Index{is_singular}; ++j) {
                const T estimate = std::max(std::abs(d[j]) * share, band.negligible);
                share = estimate / (estimate + std::abs(e[j]));
                smallest = std::min(smallest, estimate);
                largest = std::max(largest, std::abs(d[j]) + std::abs(e[j]));
            }
            constexpr T epsilon = JacobiRange<T>::epsilon;
            constexpr T most_loss = two_to_the<T>(std::numeric_limits<T>::digits / 4);
            // An error of `band.negligible` in B would change BᵀB by that times a singular value. Forming BᵀB errs by a
            // rounding error of its largest entry. A moderate excess costs the sweeps only a few tiny rotations.
            scale = largest * largest;
            part.negligible = band.negligible * std::min(smallest, largest) / scale;
            if (part.negligible < epsilon / most_loss && size > 1) return false;
            part.negligible = std::max(part.negligible, epsilon / 8);
            T above = 0;
            for (Index j = 0; j < size; ++j) {
                const T entry = d[j];
                d[j] = (entry * entry + above * above) / scale;
                above = std::exchange(e[j], entry * e[j] / scale);
            }
        }

        const Columns<T> vectors = small_basis(size);
        std::memset(vectors.data, 0, to_size(vectors.stride * size) * sizeof(T));
        for (Index j = 0; j < size; ++j) vectors(j, j) = 1;
        Givens<T> rotations[largest_undivided];
        part.diagonalize(size, [&](Index top, Index bottom) {
            tridiagonal_qr_step(part, top, bottom, rotations);
            simd_call<ApplyRotations, T>(&vectors, rotations, top, bottom);
        });
        if (kind == BandKind::bidiagonal) {
            for (Index j = 0; j < size; ++j) d[j] = std::abs(d[j]) * scale;
            if (is_singular) *std::min_element(d, d + size) = 0;
        }
        return true;
    }

    /// Sets up and solves the equation for the `size` columns from `first` on, counted from there. Some are
    /// eigenvectors already, and are left out, or deflated: those with a negligible z, and one of each two with nearly
    /// equal values, after a rotation has moved its z to the other. `rotate` does that to the basis.
    NABLA_COLD void join(Index first, Index upper_size, Index size, Callback<Index, Index, T, T> rotate) {
        T* const d = band.diagonal + first;
        const Workspace<Index> order = order_by<T>(d, size, -1);
        T square = 0;
        for (Index j = 0; j < size; ++j) square += z[j] * z[j];
        const T length = std::sqrt(square), negligible = negligible_beside(square);
        Index count = 0; // the columns that stay move to the front of `order`
        for (Index i = 0; i < size; ++i) {
            const Index q = order[i];
            rows[q] = deflated;
            if (std::abs(z[q]) * length <= negligible) continue;
            rows[q] = q < upper_size ? upper_rows : lower_rows;
            if (count > 0) {
                const Index p = order[count - 1];
                const T gap = d[q] - d[p], both = z[p] * z[p] + z[q] * z[q];
                if (std::abs(gap * z[p] * z[q]) <= negligible_beside(d[q]) * both) {
                    const T joined = std::sqrt(both), sine = z[p] / joined, shift = gap * sine * sine;
                    rotate(p, q, z[q] / joined, sine);
                    z[q] = joined;
                    d[q] = std::max(d[p], d[q] - shift); // rounding must not take it to the pole before
                    d[p] += shift;
                    if (std::exchange(rows[p], deflated) != rows[q]) rows[q] = all_rows;
                    --count;
                }
            }
            order[count++] = q;
        }

        Index place = 0;
        for (Index group = 0; group < 3; ends[group++] = place) {
            for (Index i = 0; i < count; ++i) {
                const Index j = order[i];
                if (rows[j] != group) continue;
                columns[place] = j;
                equation.poles[place] = d[j];
                equation.z[place] = z[j];
                equation.ascending[i] = place++;
            }
        }
        equation.count = count;
        if (count > 0) equation.solve();
    }

private:
    /// The error that D + z zᵀ may take where it is this large. In BᵀB, an error of B comes multiplied by B.
    T negligible_beside(T value) const {
        return kind == BandKind::bidiagonal ? band.negligible * std::sqrt(value) : band.negligible;
    }
};

/// Writes the vectors of the rows from `first` up to `last` to that square of `basis`, which holds zeros. `old` is
/// scratch memory of the same size.
template <class T>
NABLA_COLD void divide_and_conquer(BandHalves<Precise<T>>& halves, Index first, Index last, const Columns<T>& basis,
                                   const Columns<T>& old) {
    using P = Precise<T>;
    const Index size = last - first, upper_size = size < 32 ? size / 2 : (size + 8) / 16 * 8, stride = basis.stride;
    const Columns<T> square{&basis(first, first), size, size, stride};
    if (size <= largest_undivided && halves.solve_undivided(first, size))
        return copy_columns(halves.small_basis(size), square);
    P w[2];
    halves.divide(first + upper_size, w);
    divide_and_conquer(halves, first, first + upper_size, basis, old);
    divide_and_conquer(halves, first + upper_size, last, basis, old);

    for (Index j = 0; j < size; ++j) halves.z[j] = w[0] * square(upper_size - 1, j) + w[1] * square(upper_size, j);
    halves.join(first, upper_size, size, [&](Index p, Index q, P cosine, P sine) {
        const Index above = first % column_padding<T>; // zeros, up to the start of a register
        rotate_vectors(square.column(p) - above, square.column(q) - above, above + size, static_cast<T>(cosine),
                       static_cast<T>(sine));
    });

    // The new vectors will be the first columns. Deflated ones move out of their way, into the places of old ones.
    const SecularEquation<P>& equation = halves.equation;
    const Index count = equation.count;
    P* const values = halves.band.diagonal + first;
    for (Index i = 0, in_the_way = 0; i < count; ++i) {
        const Index j = halves.columns[i];
        std::copy_n(square.column(j), size, old.column(i));
        if (j < count) continue;
        while (halves.rows[in_the_way] != BandHalves<P>::deflated) ++in_the_way;
        std::copy_n(square.column(in_the_way), size, square.column(j));
        values[j] = values[in_the_way++];
    }

    constexpr Index block = 240;
    const OwnedColumns<T> mix(count, std::min(count, block));
    for (Index start = 0; start < count; start += block) {
        const Index width = std::min(block, count - start);
        for (Index j = 0; j < width; ++j) {
            values[start + j] = equation.origins[start + j] + equation.offsets[start + j];
            equation.form_vector(start + j);
            copy_rows<P>(equation.vector, 0, 1, count, mix.column(j), 0);
        }
        // Each half of the rows is zero in about half of the old vectors.
        for (int half = 0; half < 2; ++half) {
            const Index top = half * upper_size, height = half == 0 ? upper_size : size - upper_size;
            const Index skipped = half * halves.ends[0], depth = halves.ends[half + 1] - skipped;
            multiply_columns<T>({&old(top, skipped), height, depth, old.stride}, false,
                                {mix.data + skipped, depth, width, mix.stride},
                                {&square(top, start), height, width, stride});
        }
    }
}

/// Writes the approximate vectors of the square `a` to `basis`, which holds zeros. `largest` is the largest magnitude
/// in `a`, and not 0.
template <class T>
NABLA_COLD void approximate_basis(const Columns<T>& a, T largest, BandKind kind,
                                  void (*reduce)(const BandReduction<T>&), const Columns<T>& basis) {
    const BandReduction<T> reduction(a, 1 / largest, reduce);
    {
        BandHalves<Precise<T>> halves(reduction.band, a.rows, kind, JacobiRange<T>::epsilon);
        divide_and_conquer(halves, 0, a.rows, basis, reduction.matrix);
    }
    apply_q(reduction.reflectors, reduction.tau, basis);
}

} // namespace nabla::detail::NABLA_ISA
