// The value of a determinant: the product of the pivots of LU, kept from overflowing and underflowing on the way.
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
    check_square(shape_of(x));
    const Matrices<> a(x);
    const Index n = a.rows();
    List<Unbounded> results;
    results.reserve(to_size(a.count()));
    with_float_type(a.dtype(), [&](auto type) {
        using T = decltype(type);
        const Tensor exponents = has_extreme_entries(a.data<T>(), a.shape().numel()) ? balancing(x) : Tensor();
        const PackedLu lu = exponents.defined() ? packed_lu(Matrices<>(shifted(x, exponents))) : packed_lu(a);
        for (Index item = 0; item < a.count(); ++item) {
            Unbounded product{sort_is_odd(elements<Index>(lu.pivots) + item * n, n) ? -1.0 : 1.0};
            for (Index i = 0; i < n; ++i) {
                const Index at = item * n * n + i * (n + 1);
                const Index gained = exponents.defined() ? elements<Index>(exponents)[at] : 0;
                product = product * Unbounded::of(elements<T>(lu.packed)[at], -gained);
            }
            results.push_back(product);
        }
    });
    return results;
}

/// One `part` of each of the determinants of `a`, in the shape of its batch.
template <class Part>
Tensor tensor_of(const List<Unbounded>& numbers, const Tensor& a, const Part& part) {
    Tensor result = uninitialized(batch_shape(shape_of(a)), float_type(body(a).dtype));
    with_float_type(body(result).dtype, [&](auto type) {
        using T = decltype(type);
        std::transform(numbers.begin(), numbers.end(), elements<T>(result),
                       [&](const Unbounded& number) { return static_cast<T>(part(number)); });
    });
    return result;
}

} // namespace nabla::detail
