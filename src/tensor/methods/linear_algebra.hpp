// The linear algebra that Tensor and Var share. This file declares; linalg/ defines each call once, for both.
#pragma once

#include "inspection.hpp"

#include <optional>

namespace nabla {

enum class Triangle : std::uint8_t { Lower, Upper };

enum class QrMode : std::uint8_t { Reduced, Full };

// `X` is Tensor or Var, and is deduced in `Svd r = x.svd();`. Matrices are (m, n), and k is the smaller of the two.

/// Row i of L U is row `pivots[i]` of A.
template <class X = Tensor, class Indices = Tensor>
struct Lu {
    X l;            ///< (m, k), with ones on the diagonal
    X u;            ///< (k, n)
    Indices pivots; ///< (m), I64
};

/// A = Q R.
template <class X = Tensor>
struct Qr {
    X q; ///< (m, k), or in full (m, m)
    X r; ///< (k, n), or in full (m, n)
};

/// A = V diag(values) V^T.
template <class X = Tensor>
struct Eigh {
    X values;  ///< ascending
    X vectors; ///< in columns
};

/// A = U diag(s) V^T.
template <class X = Tensor>
struct Svd {
    X u; ///< (m, k)
    X s; ///< (k), descending
    X v; ///< (n, k)
};

/// A = U P.
template <class X = Tensor>
struct Polar {
    X u; ///< (m, n), with orthonormal columns, or rows if it is wide
    X p; ///< (n, n), symmetric and positive semidefinite
};

/// det A = sign exp(logabsdet).
template <class X = Tensor, class Sign = Tensor>
struct Slogdet {
    Sign sign;
    X logabsdet;
};

namespace detail {

/// A Var if X is one, or if the function gives one for an X.
template <class X, class Function>
using JointWithResult = Joint<X, Plain<std::invoke_result_t<Function&, const X&>>>;

namespace bases {

/// The last two axes hold the matrices, and any others are a batch. Results are F64 if an operand is, and else F32.
template <class Self>
class LinearAlgebra : public Inspection<Self> {
public:
    // Products.

    template <class Other>
    [[nodiscard]] Joint<Self, Other> matmul(const Other& other) const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> batched_matmul(const Other& other) const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> dot(const Other& other) const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> outer(const Other& other) const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> cross(const Other& other, Axis axis = -1) const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> kron(const Other& other) const;

    // Factorizations. `cholesky`, `eigh` and `eigvalsh` read only the lower triangle.

    [[nodiscard]] Self cholesky() const;
    [[nodiscard]] Lu<Self> lu() const;
    [[nodiscard]] Qr<Self> qr(QrMode mode = QrMode::Reduced) const;
    [[nodiscard]] Eigh<Self> eigh() const;
    [[nodiscard]] Self eigvalsh() const;
    [[nodiscard]] Svd<Self> svd() const;
    [[nodiscard]] Self svdvals() const;
    [[nodiscard]] Polar<Self> polar() const;

    // Functions of square matrices.

    [[nodiscard]] Self matrix_power(Integer exponent) const;
    [[nodiscard]] Self matrix_exp() const;

    // Functions of symmetric matrices, of which they read only the lower triangle.

    [[nodiscard]] Self matrix_sqrt() const;
    [[nodiscard]] Self matrix_rsqrt() const;
    [[nodiscard]] Self matrix_log() const;
    /// V f(values) V^T. `f` is called once, on the eigenvalues in F64, and must work elementwise.
    template <class Function>
    [[nodiscard]] JointWithResult<Self, Function> matrix_function(Function f) const;

    // Systems A x = b. The batch axes of A and b broadcast.

    template <class B>
    [[nodiscard]] Joint<Self, B> solve(const B& b) const;
    /// Reads only that triangle.
    template <class B>
    [[nodiscard]] Joint<Self, B> solve_triangular(const B& b, Triangle triangle) const;
    /// Called on the L that `cholesky` gave for A.
    template <class B>
    [[nodiscard]] Joint<Self, B> cholesky_solve(const B& b) const;
    /// The shortest x among those with the smallest residual. Here, in `pinv` and in `matrix_rank`, singular values up
    /// to `rcond` times the largest count as zero; by default, those that rounding could have made.
    template <class B>
    [[nodiscard]] Joint<Self, B> lstsq(const B& b, std::optional<double> rcond = {}) const;
    [[nodiscard]] Self inv() const;
    [[nodiscard]] Self pinv(std::optional<double> rcond = {}) const;

    // One number for each matrix.

    /// On a Tensor, which must be a single matrix, a `double`. The free `det` takes batches of either type.
    [[nodiscard]] std::conditional_t<is_var<Self>, Self, double> det() const;
    [[nodiscard]] Slogdet<Self> slogdet() const;
    /// I64.
    [[nodiscard]] Tensor matrix_rank(std::optional<double> rcond = {}) const;
    /// In the 2-norm.
    [[nodiscard]] Self cond() const;

    // These return the ShapeError or LinalgError that the plain call would raise.

    Result<Self> try_cholesky() const;
    template <class B>
    Result<Joint<Self, B>> try_solve(const B& b) const;
    Result<Self> try_inv() const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::LinearAlgebra;

} // namespace detail
} // namespace nabla
