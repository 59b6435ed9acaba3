// Determinants as the product of the pivots of LU, kept from overflowing and underflowing on the way, and `slogdet`.
#pragma once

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

/// The determinant of each matrix.
NABLA_LAZY List<Unbounded> determinants(const Tensor& x) {
    const Matrices<> a(x);
    const Index n = a.rows();
    const Tensor pivots = uninitialized(a.shape().without(-1), DType::I64);
    List<Unbounded> results;
    results.reserve(to_size(a.count()));
    with_float_type(a.dtype(), [&](auto type) {
        using T = decltype(type);
        const bool is_extreme = has_extreme_entries(a.data<T>(), a.shape().numel());
        const Tensor exponents = is_extreme ? apply<BalancingExponents>({}, x) : Tensor();
        const Tensor packed = is_extreme ? packed_lu(Matrices<>(shifted(x, exponents)), pivots) : packed_lu(a, pivots);
        for (Index item = 0; item < a.count(); ++item) {
            Unbounded product{sort_is_odd(elements<Index>(pivots) + item * n, n) ? -1.0 : 1.0};
            for (Index i = 0; i < n; ++i) {
                const Index at = item * n * n + i * (n + 1);
                product =
                    product * Unbounded::of(elements<T>(packed)[at], is_extreme ? -elements<Index>(exponents)[at] : 0);
            }
            results.push_back(product);
        }
    });
    return results;
}

/// Writes one `part` of each number to `y`, and returns that.
template <class Part>
Tensor store_each(const List<Unbounded>& numbers, const Part& part, Tensor y) {
    with_float_type(body(y).dtype, [&](auto type) {
        using T = decltype(type);
        std::transform(numbers.begin(), numbers.end(), elements<T>(y),
                       [&](const Unbounded& number) { return static_cast<T>(part(number)); });
    });
    return y;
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
        const Spec numbers = number_for_each(a, float_type(body(a).dtype));
        return {numbers, numbers};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& logarithm, const Tensor& sign) {
        const List<Unbounded> numbers = determinants(a);
        store_each(
            numbers, [](Unbounded x) { return x.log_magnitude(); }, logarithm);
        store_each(
            numbers, [](Unbounded x) { return x.sign(); }, sign);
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
