// The gradients of eigenvectors and singular vectors divide by gaps between the values. This is what happens where a
// gap closes.
//
// The vectors of a repeated value are any basis of their subspace, and a numerator measures how the loss changes when
// that basis turns. If it does change, there is no gradient. If it does not, the quotient is 0 / 0, and there are two
// cases. A loss that ignores these vectors, or uses only their subspace, needs no such term. A loss that weights them
// with the values, as V f(values) V^T does, needs the limit of the quotient, which upstream gradients do not reveal.
// So the term is dropped in the first case, and whatever may be the second is an error.
#pragma once

#include "matrices.hpp"

namespace nabla::detail {

/// At (i, j), values[j] - values[i].
template <class X>
X differences(const X& values) {
    return values.unsqueeze(-2) - values.unsqueeze(-1);
}

/// B^T G - G^T B: how the loss changes as pairs of columns of the basis B turn, if G is its gradient.
template <class X>
X turning(const X& basis, const X& gradient) {
    if (!gradient.defined()) return {};
    const X product = basis.transpose().matmul(gradient);
    return product - product.transpose();
}

/// The size of the terms that are summed in `turning`, which its rounding error is proportional to.
template <class X>
Tensor turning_size(const X& basis, const X& gradient) {
    if (!gradient.defined()) return {};
    const Tensor product = value_of(basis).abs().transpose().matmul(value_of(gradient).abs());
    return product + product.transpose();
}

template <class X>
class Spectrum {
public:
    /// `of_values` is undefined if the loss does not use the values.
    Spectrum(const X& values, const X& of_values, const char* complaint)
        : values_(values), of_values_(value_of(of_values)), complaint_(complaint) {
        const Tensor largest = value_of(values).abs().max(-1, true).unsqueeze(-1);
        scale_ = where(largest.eq(0), 1, largest);
    }

    /// numerator / gaps_of(values). `size_of_terms()` is called only if a gap closes.
    template <class Gaps, class Size>
    X divide(const X& numerator, const Gaps& gaps_of, const Size& size_of_terms) const {
        return quotient(numerator, gaps_of(values_), gaps_of, size_of_terms);
    }

    /// The same for a numerator from `turning`, whose diagonal is zero whatever the values are.
    template <class Gaps, class Size>
    X divide_pairs(const X& numerator, const Gaps& gaps_of, const Size& size_of_terms) const {
        const Tensor diagonal = Tensor::eye(values_.shape()[-1], DType::Bool);
        return quotient(numerator, where(diagonal, scale_, gaps_of(values_)), gaps_of, size_of_terms);
    }

private:
    /// What rounding can leave of a zero, in units of epsilon: of a gap, relative to the largest value and the root of
    /// their number, and of a numerator, relative to its terms.
    static constexpr double gap_noise = 8;
    static constexpr double numerator_noise = 16;

    template <class Gaps, class Size>
    X quotient(const X& numerator, const X& gaps, const Gaps& gaps_of, const Size& size_of_terms) const {
        const double epsilon = epsilon_of(values_.dtype());
        const double closed = gap_noise * std::sqrt(static_cast<double>(values_.shape()[-1])) * epsilon;
        const Tensor is_closed = value_of(gaps).abs().le(scale_ * closed);
        if (!any_of(is_closed)) return numerator / gaps;

        // The small values of a graded matrix are accurate, however close. So a gap that is not quite zero is
        // distrusted only if its numerator is rounding error too.
        const Tensor size = size_of_terms();
        const Tensor is_zero = gaps.eq(0);
        const Tensor is_noise = value_of(numerator).abs().le(size * (numerator_noise * epsilon));
        const Tensor cancels = is_closed * is_noise * size.gt(0);
        refuse_any(is_zero * is_noise.eq(0), complaint_);
        if (of_values_.defined()) {
            // Where f is 0 at every value, as log is at the identity, the vectors get a gradient of zeros.
            const Tensor is_weightless = size.max({-2, -1}, true).eq(0) * of_values_.unsqueeze(-2).ne(0);
            refuse_any(cancels + is_zero * (gaps_of(of_values_).ne(0) + is_weightless), complaint_);
        }
        const Tensor is_dropped = is_zero + cancels;
        return where(is_dropped, 0, numerator) / where(is_dropped, 1, gaps);
    }

    X values_;
    Tensor of_values_;
    Tensor scale_; ///< of each matrix, and never zero
    const char* complaint_;
};

} // namespace nabla::detail
