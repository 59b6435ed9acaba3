// Determinants as the product of the pivots of LU, kept from overflowing and underflowing on the way, and `slogdet`.
#pragma once

#include "../core/callback.hpp"
#include "balance.hpp"
#include "lu.hpp"

namespace nabla::detail {

/// Whether elimination, which multiplies two entries and divides by a third, could leave the range of T.
template <class T>
bool has_extreme_entries(const T* entries, Index count) {
    const T large = std::ldexp(T{1}, std::numeric_limits<T>::max_exponent / 4);
    return std::any_of(entries, entries + count,
                       [&](T x) { return std::abs(x) > large || (x != 0 && std::abs(x) < 1 / large); });
}

/// Whether a permutation is odd. It is sorted to find out.
inline bool sort_is_odd(Index* permutation, Index n) {
    bool is_odd = false;
    for (Index i = 0; i < n; ++i)
        for (; permutation[i] != i; is_odd = !is_odd) std::swap(permutation[i], permutation[permutation[i]]);
    return is_odd;
}

/// Calls `use(item, determinant)` for each matrix.
NABLA_LAZY void for_each_determinant(const Tensor& x, Callback<Index, Unbounded> use) {
    const Matrices<> a(x);
    const Index n = a.rows(), count = a.count();
    const Workspace<Index> pivots(count * n);
    with_float_type(a.dtype(), [&](auto type) {
        using T = decltype(type);
        const bool is_extreme = has_extreme_entries(a.data<T>(), a.shape().numel());
        const Tensor exponents = is_extreme ? apply<BalancingExponents>({}, x) : Tensor();
        const Tensor packed =
            is_extreme ? packed_lu(Matrices<>(shifted(x, exponents)), pivots.data()) : packed_lu(a, pivots.data());
        for (Index item = 0; item < count; ++item) {
            Unbounded product{sort_is_odd(pivots.data() + item * n, n) ? -1.0 : 1.0};
            for (Index i = 0; i < n; ++i) {
                const Index at = item * n * n + i * (n + 1);
                const Index gained = is_extreme ? elements<Index>(exponents)[at] : 0;
                product = product * Unbounded::of(elements<T>(packed)[at], -gained);
            }
            use(item, product);
        }
    });
}

/// Sets one element of a contiguous tensor in F32 or F64.
inline void store_at(const Tensor& y, Index position, double value) {
    if (body(y).dtype == DType::F64) elements<double>(y)[position] = value;
    else elements<float>(y)[position] = static_cast<float>(value);
}

/// One number for each matrix, lined up with the matrices.
template <class X>
X per_matrix(const X& numbers) {
    return numbers.unsqueeze(-1).unsqueeze(-1);
}

/// log |det A|, and the sign of det A.
struct LogDeterminant : Nonlinear<1, Keep::Inputs> {
    static constexpr const char* name = "slogdet";
    static constexpr int outputs = 2;
    static constexpr int constant_outputs = 1;

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes, const Tensor& a) {
        check_square(shape_of(a));
        return {array_for_each(a, {}), array_for_each(a, {})};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& logarithm, const Tensor& sign) {
        for_each_determinant(a, [&](Index item, Unbounded determinant) {
            store_at(logarithm, item, determinant.log_magnitude());
            store_at(sign, item, determinant.sign());
        });
    }

    /// The gradient of log |det A| is A^-T, by Jacobi's formula.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        refuse_any(per_matrix(step.saved_output(1)).eq(0), " is singular, where slogdet has no gradient");
        const Tensor exponents = apply<BalancingExponents>({}, step.input(0));
        const Var inverted = shifted(step.input(0), exponents).inv();
        return shifted(per_matrix(step.upstream) * inverted.transpose(), exponents);
    }
};
NABLA_PRIMITIVE(LogDeterminant);

template <class Self>
Slogdet<Self> LinearAlgebra<Self>::slogdet() const {
    auto [logarithm, sign] = apply<LogDeterminant>({}, self());
    return {value_of(sign), std::move(logarithm)};
}

} // namespace nabla::detail
