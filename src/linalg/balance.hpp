// Scaling rows and columns by powers of two. It is exact, and a matrix that was only badly scaled is then neither
// ill-conditioned nor near the ends of the range.
#pragma once

#include "../factor/vectors.hpp"
#include "../ops/unbounded.hpp"
#include "matrices.hpp"

namespace nabla::detail {

/// The exponents that bring the largest entry of each row, and then of each column, near 1. The two steps are added
/// up, not carried out: a small entry might vanish between them.
template <class T>
void balancing_exponents(const T* a, Index n, Index* exponents) {
    const auto balance_line = [&](Index first, Index stride) {
        Index largest = -max_index;
        for (Index at = first; at < first + n * stride; at += stride)
            if (a[at] != 0 && is_finite_number(a[at])) largest = std::max(largest, std::ilogb(a[at]) + exponents[at]);
        if (largest == -max_index) return;
        for (Index at = first; at < first + n * stride; at += stride) exponents[at] -= largest;
    };
    std::fill_n(exponents, n * n, 0);
    for (Index row = 0; row < n; ++row) balance_line(row * n, 1);
    for (Index column = 0; column < n; ++column) balance_line(column, n);
}

/// For square matrices A, the E that makes `shifted(A, E)` balanced. Its determinant is det(A) 2^trace(E), and A^-T is
/// its inverse, transposed and shifted by E.
struct BalancingExponents : Discrete<1> {
    static constexpr const char* name = "balancing_exponents";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x) { return {shape_of(x), DType::I64}; }

    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& exponents) {
        const Matrices<> a(x);
        const Index n = a.rows();
        with_float_type(a.dtype(), [&](auto type) {
            for (Index start = 0; start < a.shape().numel(); start += n * n)
                balancing_exponents(a.data<decltype(type)>() + start, n, elements<Index>(exponents) + start);
        });
    }
};
NABLA_PRIMITIVE(BalancingExponents);

} // namespace nabla::detail
