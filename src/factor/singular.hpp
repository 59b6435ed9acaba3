// Decides whether a matrix is exactly singular, which rounding hides: eliminating [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
// leaves a pivot of 1e-16, as a regular matrix might. Every float is an integer times a power of two, so it has a
// residue modulo an odd prime, and elimination on residues is exact. The residues are held in doubles, so that vectors
// can work on them, as in Dumas, Giorgi and Pernet, "Dense linear algebra over word-size prime fields" (2008).
#pragma once

#include "../core/memory.hpp"
#include "../kernels/gemm/matrix_view.hpp"
#include "vectors.hpp"

namespace nabla::detail::NABLA_ISA {

/// Arithmetic modulo a prime below 2^23, on residues of either sign that are at most about half of it.
class Residues {
public:
    /// A sum of so many products of residues stays below 2^53, where doubles count exactly.
    static constexpr Index products_per_sum = 256;

    explicit Residues(std::uint32_t prime) : prime_(prime), reciprocal_(1.0 / prime) {}

    /// Exactly 0 for a multiple of the prime.
    template <class V>
    NABLA_INLINE V reduce(const V& whole) const {
        return V::fma((whole * V(reciprocal_)).round(), -V(prime_), whole);
    }

    /// By Fermat's little theorem.
    template <class V>
    NABLA_INLINE V inverse(V base) const {
        V result(1);
        for (std::uint32_t exponent = prime_ - 2; exponent > 0; exponent /= 2, base = reduce(base * base))
            if (exponent % 2 == 1) result = reduce(result * base);
        return result;
    }

    /// Writes the columns of `a`, `stride` apart, times the power of two that makes every finite T an integer. The
    /// results are congruent to those integers, and below 2^47.
    template <class T>
    void convert(const MatrixView<const T>& a, double* to, Index stride) const {
        constexpr int step = 32, digits = std::numeric_limits<T>::digits;
        std::uint64_t powers[2 * std::numeric_limits<T>::max_exponent / step] = {1}; // of 2^step
        for (std::size_t i = 1; i < std::size(powers); ++i) powers[i] = (powers[i - 1] << step) % prime_;
        for (Index j = 0; j < a.columns; ++j) {
            for (Index i = 0; i < a.rows; ++i) {
                constexpr std::uint64_t hidden_bit = std::uint64_t{1} << (digits - 1);
                const std::uint64_t bits = bit_cast<BitsOf<T>>(std::abs(a(i, j))), exponent = bits / hidden_bit;
                const std::uint64_t mantissa = exponent == 0 ? 2 * bits : hidden_bit + bits % hidden_bit;
                const std::uint64_t power = (powers[exponent / step] << exponent % step) % prime_;
                to[j * stride + i] = std::copysign(static_cast<double>(mantissa % prime_ * power), double{a(i, j)});
            }
            std::fill(to + j * stride + a.rows, to + (j + 1) * stride, 0.0);
        }
    }

private:
    std::uint32_t prime_;
    double reciprocal_;
};

/// Returns the first column that is a combination of those before it, or else n. Any pivot but 0 is as good as another.
struct EliminateResidues {
    template <class V>
    NABLA_INLINE static Index run(Residues field, double* a, Index n, Index stride) {
        for (Index k = 0; k < n; ++k) {
            double* const column = a + k * stride;
            const Index top = k / V::width * V::width;
            reduce_column<V>(field, column, top, n, V(1));
            Index pivot = k;
            while (pivot < n && column[pivot] == 0) ++pivot;
            if (pivot == n) return k;
            for (Index j = k; j < n && pivot != k; ++j) std::swap(a[j * stride + k], a[j * stride + pivot]);
            reduce_column<V>(field, column, top, n, field.inverse(V(column[k])));
            for (Index j = k + 1; j < n; ++j) {
                double* const later = a + j * stride;
                const V factor = -field.reduce(V(later[k]));
                for (Index i = top; i < n; i += V::width)
                    V::fma(factor, V::load(column + i), V::load(later + i)).store(later + i);
                if ((k + 1) % Residues::products_per_sum == 0) reduce_column<V>(field, later, top, n, V(1));
            }
        }
        return n;
    }

private:
    template <class V>
    NABLA_INLINE static void reduce_column(Residues field, double* column, Index top, Index n, const V& factor) {
        for (Index i = top; i < n; i += V::width)
            field.reduce(field.reduce(V::load(column + i)) * factor).store(column + i);
    }
};

/// The first pivot that exact elimination finds to be zero, or else n. The answer "regular" is certain. "Singular" is
/// wrong only if all three primes divide the determinant, as they do for one regular matrix in 10^20.
template <class T>
NABLA_NOINLINE Index first_zero_pivot(const MatrixView<const T>& a) {
    using Double = std::conditional_t<true, double, T>; // or the kernel would be compiled even if nobody calls this
    const Index n = a.rows, stride = round_up(n, 8);
    const Workspace<double> residues(n * stride);
    Index pivot = 0;
    for (const std::uint32_t prime : {8'135'927U, 7'654'499U, 6'802'787U}) {
        const Residues field(prime);
        field.convert(a, residues.data(), stride);
        pivot = std::max(pivot, simd_call<EliminateResidues, Double>(field, residues.data(), n, stride));
        if (pivot == n) break;
    }
    return pivot;
}

} // namespace nabla::detail::NABLA_ISA
