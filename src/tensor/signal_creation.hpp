// The constant tensors that go with Fourier transforms: a window, and the frequencies of the bins.
#pragma once

#include "creation.hpp"

namespace nabla {
namespace detail {

NABLA_LAZY void require_float_result(DType dtype) {
    if (!is_float(dtype)) fail<DTypeError>("the dtype must be a float, not ", dtype);
}

/// The frequencies of the first `count` bins of a transform of length n. Those from `negative` on are below 0.
NABLA_LAZY Tensor bin_frequencies(Index n, double spacing, DType dtype, Index count, Index negative) {
    require_float_result(dtype);
    if (n < 1) fail<ShapeError>("the length must be positive, not ", n);
    const double duration = static_cast<double>(n) * spacing;
    return generate(count, dtype, [&](Index k) { return static_cast<double>(k < negative ? k : k - n) / duration; });
}

} // namespace detail

/// The frequency of each bin of `fft`, for n samples that are `spacing` apart.
NABLA_LAZY [[nodiscard]] Tensor fftfreq(Integer n, double spacing = 1, DType dtype = DType::F32) {
    const detail::Call call("fftfreq");
    return detail::bin_frequencies(n, spacing, dtype, n, n - n / 2);
}

/// The same for `rfft`.
NABLA_LAZY [[nodiscard]] Tensor rfftfreq(Integer n, double spacing = 1, DType dtype = DType::F32) {
    const detail::Call call("rfftfreq");
    return detail::bin_frequencies(n, spacing, dtype, n / 2 + 1, n / 2 + 1);
}

template <class>
Tensor Tensor::hann_window(Integer length, Flag periodic, DType dtype) {
    const detail::Call call("hann_window");
    detail::require_float_result(dtype);
    if (length < 0) detail::fail<ShapeError>("the length must not be negative, as ", length.value, " is");
    const detail::Index period = periodic ? length.value : length - 1;
    // As a squared sine, counted from the nearer end, it is exactly symmetric and its small values keep their digits.
    return detail::generate(length.value, dtype, [&](detail::Index i) {
        if (length == 1) return 1.0;
        const double share = static_cast<double>(std::min(i, period - i)) / static_cast<double>(period);
        const double sine = std::sin(3.141592653589793 * share);
        return sine * sine;
    });
}

} // namespace nabla
