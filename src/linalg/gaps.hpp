// The gradients of eigenvectors and singular vectors divide by gaps between the values. This is what happens where a
// gap closes.
//
// The vectors of a repeated value are any basis of their subspace, and a numerator measures how the loss changes when
// that basis rotates. If it does change, there is no gradient. If it does not, the quotient is 0 / 0, and there are two
// cases. A loss that ignores these vectors, or uses only their subspace, needs no such term. A loss that weights them
// with the values, as V f(values) V^T does, needs the limit of the quotient, which upstream gradients do not reveal.
// So the term is dropped in the first case, and whatever may be the second is an error.
#pragma once

#include "matrices.hpp"

namespace nabla::detail {

/// Eigenvectors or singular vectors, in columns, and their gradient. That is undefined if the loss does not use them.
struct Basis {
    Var vectors;
    Var gradient;

    /// B^T G - G^T B. At (i, j), how the loss changes as vectors i and j rotate in their plane.
    NABLA_LAZY Var rotation_gradient() const {
        if (!gradient.defined()) return {};
        const Var product = vectors.transpose().matmul(gradient);
        return product - product.transpose();
    }
};

/// What the term at (i, j) is divided by.
enum class Divisor : std::uint8_t {
    Difference, ///< values[j] - values[i]
    Sum,        ///< values[j] + values[i]
    Value,      ///< values[j]
};

/// For numbers and for Vars.
template <class X>
X gap_between(Divisor divisor, const X& at_row, const X& at_column) {
    if (divisor == Divisor::Value) return at_column;
    return divisor == Divisor::Sum ? at_column + at_row : at_column - at_row;
}

/// The total magnitude of the terms that were summed to a numerator, which its rounding error is proportional to. The
/// numerator is the `rotation_gradient` of a basis B or, for Divisor::Value, G - B B^T G.
NABLA_LAZY Tensor size_of_terms(Divisor divisor, const Tensor& basis, const Tensor& gradient) {
    if (!gradient.defined()) return Tensor::zeros({}, body(basis).dtype);
    if (divisor == Divisor::Value) return gradient.abs() + basis.abs().matmul(basis.transpose().matmul(gradient).abs());
    const Tensor product = basis.abs().transpose().matmul(gradient.abs());
    return product + product.transpose();
}

/// Marks the terms to drop from a quotient by the gaps, and raises the error where there is no gradient. The inputs
/// are the numerator, the values and their gradient, and the one or two bases that the numerator comes from, each with
/// its gradient.
struct DroppedTerms : Discrete<7> {
    static constexpr const char* name = "dropped_terms";
    static constexpr int optional_inputs = 5;
    static constexpr bool checks_values = true;
    struct Attributes {
        Attribute<Divisor> divisor;
        Attribute<const char*> complaint;
    };

    template <class... Rest>
    static Spec infer(Attributes, const Tensor& numerator, const Rest&...) {
        return {shape_of(numerator), DType::Bool};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& numerator, const Tensor& values, const Tensor& of_values,
                                const Tensor& u, const Tensor& of_u, const Tensor& v, const Tensor& of_v,
                                const Tensor& is_dropped) {
        with_float_type(body(values).dtype, [&](auto type) {
            using T = decltype(type);
            const Shape& shape = shape_of(numerator);
            if (!mark_closed_gaps(a.divisor, shape, Matrices<>(values).data<T>(), elements<bool>(is_dropped))) return;
            Tensor sizes = size_of_terms(a.divisor, u, of_u);
            if (v.defined()) sizes = sizes + size_of_terms(a.divisor, v, of_v);
            const Tensor weights = of_values.defined() ? dense(of_values, dtype_of<T>()) : of_values;
            judge_closed_gaps(a, shape, Matrices<>(values).data<T>(), or_null<T>(weights),
                              Matrices<>(numerator).data<T>(), Matrices<>(sizes).data<T>(), elements<bool>(is_dropped));
        });
    }

private:
    /// What rounding can leave of a zero, in units of epsilon: of a gap, relative to the largest value and the root of
    /// their number, and of a numerator, relative to its terms.
    static constexpr double gap_noise = 8;
    static constexpr double numerator_noise = 16;

    /// A vector does not rotate against itself, so that term is zero whatever the values are.
    static bool is_always_zero(Divisor divisor, Index i, Index j) { return i == j && divisor != Divisor::Value; }

    /// Marks the gaps that are within rounding of zero. Returns whether any of them needs a closer look, which is rare.
    template <class T>
    static bool mark_closed_gaps(Divisor divisor, const Shape& shape, const T* values, bool* is_closed) {
        const Index rows = shape[-2], n = shape[-1];
        const auto noise = static_cast<T>(gap_noise * std::sqrt(static_cast<double>(n)) * epsilon_of(dtype_of<T>()));
        bool has_closed = false;
        for (const bool* const end = is_closed + shape.numel(); is_closed < end; values += n) {
            const T limit = std::max(std::abs(values[0]), std::abs(values[n - 1])) * noise; // the values are sorted
            for (Index i = 0; i < rows; ++i)
                for (Index j = 0; j < n; ++j, ++is_closed) {
                    *is_closed = std::abs(gap_between(divisor, values[i < n ? i : 0], values[j])) <= limit;
                    has_closed |= *is_closed && !is_always_zero(divisor, i, j);
                }
        }
        return has_closed;
    }

    /// Of the terms that are marked, leaves only those marked that are to be dropped.
    template <class T>
    static void judge_closed_gaps(Attributes a, const Shape& shape, const T* values, const T* of_values,
                                  const T* numerators, const T* sizes, bool* is_marked) {
        const Index n = shape[-1], area = shape[-2] * n;
        const auto noise = static_cast<T>(numerator_noise * epsilon_of(dtype_of<T>()));
        for (Index item = 0; item < shape.numel() / area; ++item) {
            const Index start = item * area;
            const bool vectors_got_zeros = std::count(sizes + start, sizes + start + area, T{0}) == area;
            for (Index at = start; at < start + area; ++at) {
                const Index i = (at - start) / n, j = at % n;
                if (!is_marked[at] || is_always_zero(a.divisor, i, j)) continue;
                const Index row = item * n + (i < n ? i : 0), column = item * n + j;
                const bool is_zero = gap_between(a.divisor, values[row], values[column]) == 0;
                const bool is_noise = std::abs(numerators[at]) <= sizes[at] * noise;
                // The small values of a graded matrix are accurate, however close. So a gap that is not quite zero is
                // distrusted only if its numerator is rounding error too.
                const bool cancels = is_noise && sizes[at] > 0;
                is_marked[at] = is_zero || cancels;

                // Where f is 0 at a repeated value, as log is at 1, its vectors get a gradient of zeros. Then only
                // the gradient of the values can show that the loss is V f(values) V^T.
                const bool values_show_it = of_values && is_zero &&
                                            (gap_between(a.divisor, of_values[row], of_values[column]) != 0 ||
                                             (vectors_got_zeros && of_values[column] != 0));
                if ((is_zero && !is_noise) || (of_values && cancels) || values_show_it)
                    refuse_matrix(shape, item, a.complaint);
            }
        }
    }
};
NABLA_PRIMITIVE(DroppedTerms);

/// Eigenvalues or singular values, and their gradient. That is undefined if the loss does not use them.
struct Spectrum {
    Var values;
    Var gradient;
    const char* complaint; ///< for the error where there is no gradient

    /// Divides each term of a `numerator`, which comes from one basis or two, by its gap.
    NABLA_LAZY Var divide(const Var& numerator, Divisor divisor, const Basis& u, const Basis& v = {}) const {
        const Tensor is_dropped = apply<DroppedTerms>({divisor, complaint}, numerator, values, gradient, u.vectors,
                                                      u.gradient, v.vectors, v.gradient);
        const Var gaps = gap_between(divisor, values.unsqueeze(-1), values.unsqueeze(-2));
        return where(is_dropped, 0, numerator) / where(is_dropped, 1, gaps);
    }
};

} // namespace nabla::detail
