// Whole powers of a square matrix, and its exponential.
#pragma once

#include "../ops/joining.hpp"
#include "least_squares.hpp"

namespace nabla::detail {

/// The product of A, A^2, A^4 and so on, for each bit of the exponent.
template <class Self>
Self LinearAlgebra<Self>::matrix_power(Integer exponent) const {
    const Call call("matrix_power", self());
    check_square(shape_of(self()));
    Self square = exponent < 0 ? inv() : self().dtype(arithmetic_type(body(self()).dtype)), power;
    if (exponent == 0) { // the zeros above the matrix keep the result on the tape
        const Index n = shape_of(square)[-1];
        const Self zeros = square.triu(n);
        return zeros.numel() == 0 ? zeros : zeros + Tensor::eye(n, square.dtype()).on(device_of(square));
    }
    const auto as_unsigned = static_cast<std::uint64_t>(exponent.value);
    for (std::uint64_t bits = exponent < 0 ? 0 - as_unsigned : as_unsigned; bits != 0; bits >>= 1) {
        if ((bits & 1) != 0) power = power.defined() ? power.matmul(square) : square;
        if (bits > 1) square = square.matmul(square);
    }
    return power;
}

/// Scaling and squaring: exp(A) is exp(A / 2^s), squared s times, and for a small matrix a few terms of the series do
/// (Moler and Van Loan, "Nineteen dubious ways to compute the exponential of a matrix", 1978).
struct MatrixExponential : Nonlinear<1, Keep::Inputs> {
    static constexpr const char* name = "matrix_exp";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a) { return Inverse::infer({}, a); }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& y) {
        if (shape_of(y).numel() == 0) return;
        const Index n = shape_of(a)[-1];
        const Tensor scaled = copy_of(a, body(y).dtype);
        const Tensor halvings = uninitialized(matrix_for_each(a, 1, 1).shape, DType::I64);
        const Workspace<double> scratch(2 * n);
        Index most = 0;
        with_float_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            for (Index item = 0; item < shape_of(halvings).numel(); ++item) {
                T* const matrix = elements<T>(scaled) + item * n * n;
                if (!all_finite(matrix, n * n)) refuse_matrix(shape_of(a), item, " holds NaN or Inf");
                const double size = size_of_powers(matrix, n, scratch.data());
                if (!is_finite_number(size)) refuse_matrix(shape_of(a), item, " has a norm that overflows");
                const int count = size > largest_size ? std::ilogb(size / largest_size) + 1 : 0;
                const double factor = std::ldexp(1.0, -count);
                for (Index i = 0; i < n * n; ++i) matrix[i] = static_cast<T>(matrix[i] * factor);
                elements<Index>(halvings)[item] = count;
                if (count > most) most = count;
            }
        });
        const Tensor excess = taylor_excess(scaled, body(y).dtype == DType::F64 ? 20 : 12);
        overwrite(y, finite_result(squared(excess, halvings, most), body(y).dtype));
    }

    /// The exponential of [A^T, G; 0, A^T] has the gradient in its upper right block (Mathias, "A chain rule for matrix
    /// functions and applications", 1996). That is linear in G, which is scaled so that it adds no squarings.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        if (step.input_shape(0).numel() == 0) return empty_gradient(step);
        const Var a = step.input(0).transpose().dtype(step.output_dtype());
        const Index n = shape_of(a)[-1];
        const Tensor scale = apply<MatrixScale>({}, step.upstream);
        const Var blocks = concat({concat({a, step.upstream / scale}, -1), a.pad(-1, n, 0)}, -2);
        return blocks.matrix_exp().narrow(-2, 0, n).narrow(-1, n, n) * scale;
    }

private:
    /// Up to this size, the series of degree 12 is right in F32, and that of degree 20 in F64.
    static constexpr double largest_size = 1.25;

    /// A number r such that the norm of A^k is at most r^k for all high k. It can be far below the norm of A, which
    /// would call for needless squarings, each with its loss of accuracy (Al-Mohy and Higham, "A new scaling and
    /// squaring algorithm for the matrix exponential", 2009). The row sums of |A|^k take k products with a vector.
    template <class T>
    static double size_of_powers(const T* a, Index n, double* scratch) {
        double *sums = scratch, *next = scratch + n, norms[4] = {};
        std::fill_n(sums, n, 1.0);
        for (double& norm : norms) {
            for (Index i = 0; i < n; ++i) {
                double sum = 0;
                for (Index j = 0; j < n; ++j) sum += std::abs(static_cast<double>(a[i * n + j])) * sums[j];
                next[i] = sum;
                if (sum > norm) norm = sum;
            }
            if (norms[0] <= largest_size || norms[0] > 1e70) return norms[0]; // higher powers are needless, or overflow
            std::swap(sums, next);
        }
        const double third = std::cbrt(norms[2]), fourth = std::sqrt(std::sqrt(norms[3]));
        return third > fourth ? third : fourth;
    }

    /// exp(A) - I by its Taylor series, up to a degree that is a multiple of 4. Horner's rule in A^4 takes few products
    /// (Paterson and Stockmeyer, "On the number of nonscalar multiplications necessary to evaluate polynomials", 1973).
    /// A Pade approximant would take a solve instead, whose pivoting spoils triangular and badly scaled matrices.
    NABLA_LAZY static Tensor taylor_excess(const Tensor& a, int degree) {
        const Tensor square = a.matmul(a), powers[] = {a, square, square.matmul(a), square.matmul(square)};
        double factorial = 1;
        for (int k = 2; k <= degree; ++k) factorial *= k;
        Tensor sum = a.zeros_like();
        for (int k = degree; k > 0; factorial /= k--) {
            if (k < degree && k % 4 == 0) sum = sum.matmul(powers[3]);
            sum += powers[(k - 1) % 4] * (1 / factorial);
        }
        return sum;
    }

    /// I + excess, with each matrix squared as often as its count says. If A has rates of very different sizes, the
    /// slow ones would vanish in that sum. So each 1 of the diagonal is kept apart, until its entry has decayed to
    /// half.
    NABLA_LAZY static Tensor squared(Tensor excess, const Tensor& counts, Index most) {
        Tensor ones = excess.diagonal().ones_like();
        for (Index done = 0; done < most; ++done) {
            const Tensor joining = where(excess.diagonal().lt(-0.5), ones, 0);
            ones -= joining;
            excess += joining.diag_embed();
            const Tensor cross_terms = (ones.unsqueeze(-1) + ones.unsqueeze(-2)) * excess;
            excess = where(counts.gt(done), excess.matmul(excess) + cross_terms, excess);
        }
        return excess + ones.diag_embed();
    }
};
NABLA_PRIMITIVE(MatrixExponential);

template <class Self>
Self LinearAlgebra<Self>::matrix_exp() const {
    return apply<MatrixExponential>({}, self());
}

} // namespace nabla::detail
