// The methods of tensor/methods/signals.hpp as free functions.
#pragma once

#include "../fourier.hpp"

namespace nabla {

template <class X>
[[nodiscard]] detail::Joint<X> fft(const X& x) {
    return x.fft();
}

template <class X>
[[nodiscard]] detail::Joint<X> fft(const X& x, Integer n) {
    return x.fft(n);
}

template <class X>
[[nodiscard]] detail::Joint<X> ifft(const X& x) {
    return x.ifft();
}

template <class X>
[[nodiscard]] detail::Joint<X> ifft(const X& x, Integer n) {
    return x.ifft(n);
}

template <class X>
[[nodiscard]] detail::Joint<X> rfft(const X& x) {
    return x.rfft();
}

template <class X>
[[nodiscard]] detail::Joint<X> rfft(const X& x, Integer n) {
    return x.rfft(n);
}

template <class X>
[[nodiscard]] detail::Joint<X> irfft(const X& x) {
    return x.irfft();
}

template <class X>
[[nodiscard]] detail::Joint<X> irfft(const X& x, Integer n) {
    return x.irfft(n);
}

template <class X>
[[nodiscard]] detail::Joint<X> fft2(const X& x) {
    return x.fft2();
}

template <class X>
[[nodiscard]] detail::Joint<X> ifft2(const X& x) {
    return x.ifft2();
}

template <class X>
[[nodiscard]] detail::Joint<X> rfft2(const X& x) {
    return x.rfft2();
}

template <class X>
[[nodiscard]] detail::Joint<X> irfft2(const X& x, Integer width) {
    return x.irfft2(width);
}

template <class X>
[[nodiscard]] detail::Joint<X> fftshift(const X& x, Axis axis) {
    return x.fftshift(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> ifftshift(const X& x, Axis axis) {
    return x.ifftshift(axis);
}

template <class X>
[[nodiscard]] detail::Joint<X> stft(const X& x, Integer n, Integer hop) {
    return x.stft(n, hop);
}

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> stft(const X& x, Integer n, Integer hop, const W& window, Flag center = true) {
    return x.stft(n, hop, window, center);
}

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> istft(const X& x, Integer n, Integer hop, const W& window) {
    return x.istft(n, hop, window);
}

template <class X, class W>
[[nodiscard]] detail::Joint<X, W> istft(const X& x, Integer n, Integer hop, const W& window, Integer length) {
    return x.istft(n, hop, window, length);
}

} // namespace nabla
