// Complex numbers, singly and a vector at a time, and the roots of unity.
#pragma once

#include "../../core/memory.hpp"
#include "../simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA::fourier {

/// V is a number, or a vector of them.
template <class V>
struct Complex {
    V re, im;

    NABLA_INLINE Complex operator+(const Complex& z) const { return {re + z.re, im + z.im}; }
    NABLA_INLINE Complex operator-(const Complex& z) const { return {re - z.re, im - z.im}; }
    NABLA_INLINE Complex operator*(const Complex& z) const { return {re * z.re - im * z.im, re * z.im + im * z.re}; }
    NABLA_INLINE Complex operator*(const V& factor) const { return {re * factor, im * factor}; }
    NABLA_INLINE Complex conjugate() const { return {re, -im}; }
    /// This plus z times a real number.
    NABLA_INLINE Complex plus(const Complex& z, const V& factor) const {
        return {V::fma(z.re, factor, re), V::fma(z.im, factor, im)};
    }
    /// This plus or minus i times z.
    NABLA_INLINE Complex plus_i(const Complex& z) const { return {re - z.im, im + z.re}; }
    NABLA_INLINE Complex minus_i(const Complex& z) const { return {re + z.im, im - z.re}; }
};

/// A vector of real parts, and then one of imaginary parts.
template <class V, class T>
NABLA_INLINE Complex<V> load_point(const T* from) {
    return {V::load(from), V::load(from + V::width)};
}

template <class V, class T>
NABLA_INLINE void store_point(T* to, const Complex<V>& z) {
    z.re.store(to);
    z.im.store(to + V::width);
}

/// Every lane times the same number.
template <class V, class T>
NABLA_INLINE Complex<V> times(const Complex<V>& z, const Complex<T>& factor) {
    return z * Complex<V>{factor.re, factor.im};
}

template <class T>
NABLA_INLINE Complex<T> rounded(const Complex<double>& z) {
    return {static_cast<T>(z.re), static_cast<T>(z.im)};
}

/// The numbers exp(-2 pi i k / n). Each is the product of two entries of short tables, so about 2 sqrt(n) sines serve
/// for all of them, and no error builds up from one to the next. That is cheap enough to do anew for every call.
template <class Real = double>
class Roots {
public:
    explicit Roots(Index n) : n_(n) {
        while (n >> 2 * fine_bits_ > 1) ++fine_bits_;
        const Index fine = Index{1} << fine_bits_, coarse = (n >> fine_bits_) + 1;
        table_ = Workspace<Complex<Real>>(fine + coarse);
        for (Index k = 0; k < fine; ++k) table_[k] = from_angle(k);
        for (Index k = 0; k < coarse; ++k) table_[fine + k] = from_angle(k << fine_bits_);
    }

    Index count() const { return n_; }

    /// For k from 0 to n.
    NABLA_INLINE Complex<Real> operator[](Index k) const {
        const Index fine = Index{1} << fine_bits_;
        return table_[k & (fine - 1)] * table_[fine + (k >> fine_bits_)];
    }

private:
    /// Whole quarter turns are taken off in integers, so that the angle that is rounded is small.
    NABLA_NOINLINE Complex<Real> from_angle(Index k) const {
        Index rest = 4 * k;
        int quarters = 0;
        for (; 2 * rest > n_; rest -= n_) ++quarters;
        const Real angle = 1.5707963267948966 * (static_cast<Real>(rest) / static_cast<Real>(n_));
        Complex<Real> z{std::cos(angle), -std::sin(angle)};
        for (; quarters > 0; --quarters) z = {z.im, -z.re};
        return z;
    }

    Index n_;
    int fine_bits_ = 0;
    Workspace<Complex<Real>> table_;
};

} // namespace nabla::detail::NABLA_ISA::fourier
