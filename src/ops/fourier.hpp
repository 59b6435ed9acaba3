// Fourier transforms, and the short-time transform that is built from them.
#pragma once

#include "../kernels/fft/fft.hpp"
#include "../tensor/signal_creation.hpp"
#include "conversion.hpp"
#include "repetition.hpp"
#include "unfold.hpp"

namespace nabla::detail {

/// All four of `fft`, `ifft`, `rfft` and `irfft`. The input has the length that the transform takes.
struct Fourier : Linear<1> {
    static constexpr const char* name = "fft";
    struct Attributes {
        Index n;
        Attribute<bool> is_inverse, is_real;
        Index divisor;

        FourierProblem problem() const { return {n, is_inverse, is_real}; }
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) {
        const FourierProblem problem = a.problem();
        const Dims points = problem.is_from_real() ? Dims(shape_of(x)) : shape_of(x).without(-1);
        const Dims result = points.with(-1, problem.outputs());
        return {problem.is_to_real() ? result : result.inserted(-1, 2), float_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        if (shape_of(y).numel() == 0) return;
        const Tensor input = dense(x, body(y).dtype);
        const Index count = shape_of(y).numel() / a.problem().output_size();
        with_float_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            fourier::Transform<T> transform(a.problem(), count, 1 / static_cast<double>(a.divisor));
            transform.run(elements<T>(input), elements<T>(y));
        });
    }

    /// The transpose of a transform is the one in the other direction. But the inverse of a real transform counts most
    /// bins twice, for their mirror images, and the forward one does not.
    NABLA_LAZY static Var gradient(Attributes a, Step& step) {
        const FourierProblem problem = a.problem();
        const Attributes back{a.n, !problem.is_inverse, a.is_real, a.divisor};
        if (!problem.is_real || shape_of(step.upstream).numel() == 0) return apply<Fourier>(back, step.upstream);
        const double factor = problem.is_inverse ? 2 : 0.5;
        const auto weight = [&](Index i) { return problem.is_own_image(i / 2) ? 1 : factor; };
        const Tensor weights = generate({problem.bins(), 2}, step.output_dtype(), weight).on(device_of(step.upstream));
        if (problem.is_inverse) return apply<Fourier>(back, step.upstream).mul(weights);
        return apply<Fourier>(back, std::move(step.upstream).mul(weights));
    }
};
NABLA_PRIMITIVE(Fourier);

/// The length of the last of the `axes` that a signal must have, before that of its complex numbers.
NABLA_LAZY Index signal_length(const Shape& shape, bool is_complex, int axes = 1) {
    if (is_complex && (shape.rank() == 0 || shape[-1] != 2))
        fail<ShapeError>(
            "complex numbers need a last axis of 2, for their real and imaginary parts; rfft takes real ones");
    if (shape.rank() < axes + (is_complex ? 1 : 0))
        fail<ShapeError>("the signal needs ", axes == 1 ? "an axis" : "two axes", is_complex ? " before the last" : "");
    return shape[is_complex ? -2 : -1];
}

/// `x` cut or filled up with zeros at the end of an axis.
template <class X>
X with_extent(const X& x, Index axis, Index extent) {
    const Index own = shape_of(x)[axis];
    return own == extent ? x : own > extent ? x.narrow(axis, 0, extent) : x.pad(axis, 0, extent - own);
}

/// Without `wanted`, the length is the one that `x` suggests.
template <class X>
X fourier_transform(const char* name, const X& x, const Integer* wanted, bool is_inverse, bool is_real) {
    const Call call(name, x);
    const bool is_complex = is_inverse || !is_real;
    const Index points = signal_length(shape_of(x), is_complex);
    const Index n = wanted ? wanted->value : is_inverse && is_real ? 2 * (points - 1) : points;
    if (n < 1) fail<ShapeError>("the length of the transform must be positive, not ", n);
    const Fourier::Attributes a{n, is_inverse, is_real, is_inverse ? n : 1};
    return apply_as<Fourier>(name, a, with_extent(x, is_complex ? -2 : -1, a.problem().inputs()));
}

#define NABLA_X(name, is_inverse, is_real)                                                                             \
    template <class Self>                                                                                              \
    Self SignalMethods<Self>::name() const {                                                                           \
        return fourier_transform(#name, self(), nullptr, is_inverse, is_real);                                         \
    }                                                                                                                  \
    template <class Self>                                                                                              \
    Self SignalMethods<Self>::name(Integer n) const {                                                                  \
        return fourier_transform(#name, self(), &n, is_inverse, is_real);                                              \
    }
NABLA_X(fft, false, false)
NABLA_X(ifft, true, false)
NABLA_X(rfft, false, true)
NABLA_X(irfft, true, true)
#undef NABLA_X

template <class Self>
Self SignalMethods<Self>::fft2() const {
    const Call call("fft2", self());
    signal_length(shape_of(self()), true, 2);
    return self().transpose(-3, -2).fft().transpose(-3, -2).fft();
}

template <class Self>
Self SignalMethods<Self>::ifft2() const {
    const Call call("ifft2", self());
    signal_length(shape_of(self()), true, 2);
    return self().transpose(-3, -2).ifft().transpose(-3, -2).ifft();
}

template <class Self>
Self SignalMethods<Self>::rfft2() const {
    const Call call("rfft2", self());
    signal_length(shape_of(self()), false, 2);
    return rfft().transpose(-3, -2).fft().transpose(-3, -2);
}

template <class Self>
Self SignalMethods<Self>::irfft2(Integer width) const {
    const Call call("irfft2", self());
    signal_length(shape_of(self()), true, 2);
    return self().transpose(-3, -2).ifft().transpose(-3, -2).irfft(width);
}

template <class Self>
Self SignalMethods<Self>::fftshift(Axis axis) const {
    const Call call("fftshift", self());
    return self().roll(is_scalar_along(self(), axis) ? 0 : shape_of(self())[axis] / 2, axis);
}

template <class Self>
Self SignalMethods<Self>::ifftshift(Axis axis) const {
    const Call call("ifftshift", self());
    return self().roll(is_scalar_along(self(), axis) ? 0 : -(shape_of(self())[axis] / 2), axis);
}

NABLA_LAZY void require_frames(Index n, Index hop) {
    if (n < 1 || hop < 1) fail<ShapeError>("the length of a frame and the hop must be positive, not ", n, " and ", hop);
}

/// The frames of a real signal, as (..., frames, n). Centred ones reach into its mirror image at both ends.
template <class X>
X frames_of(const X& x, Index n, Index hop, bool is_centred) {
    require_frames(n, hop);
    const Index samples = signal_length(shape_of(x), false), least = is_centred ? n / 2 + 1 : n;
    if (samples < least) fail<ShapeError>("frames of ", n, " need a signal of at least ", least, " samples");
    return (is_centred ? x.pad(-1, n / 2, n / 2, PadMode::Reflect) : x).unfold(-1, n, hop);
}

/// A window in the middle of `n` samples, as floats that are no narrower than `dtype`.
template <class W>
W fitted_window(const W& window, Index n, DType dtype) {
    const Index size = shape_of(window).numel();
    if (shape_of(window).rank() != 1 || size < 1 || size > n)
        fail<ShapeError>("the window must be a vector of 1 to ", n, " values");
    const W values = window.dtype(float_type(promote(dtype, body(window).dtype)));
    return size == n ? values : values.pad(0, (n - size) / 2, n - size - (n - size) / 2);
}

template <class Self>
Self SignalMethods<Self>::stft(Integer n, Integer hop) const {
    const Call call("stft", self());
    return frames_of(self(), n, hop, true).rfft().transpose(-3, -2);
}

template <class Self>
template <class W>
Joint<Self, W> SignalMethods<Self>::stft(Integer n, Integer hop, const W& window, Flag center) const {
    const Call call("stft", self(), window);
    const Self frames = frames_of(self(), n, hop, center);
    return frames.mul(fitted_window(window, n, body(self()).dtype)).rfft().transpose(-3, -2);
}

/// Takes each sample's sum of squared weights, and refuses one that is only rounding error. It has no output.
struct RequireCoverage : Discrete<1> {
    static constexpr const char* name = "require_coverage";
    static constexpr bool checks_values = true;

    NABLA_LAZY static Spec infer(Attributes, const Tensor&) { return {}; }

    NABLA_LAZY static void eval(Attributes, const Tensor& coverage, const Tensor&) {
        const Tensor sums = dense(coverage, DType::F64);
        const double *const first = elements<double>(sums), *const last = first + shape_of(sums).numel();
        double largest = 0;
        for (const double* sum = first; sum != last; ++sum)
            if (*sum > largest && is_finite_number(*sum)) largest = *sum;
        const double noise = largest * (body(coverage).dtype == DType::F64 ? 0x1p-104 : 0x1p-46); // epsilon squared
        for (const double* sum = first; sum != last; ++sum)
            if (*sum <= noise)
                fail<ShapeError>("every window is 0 at sample ", sum - first,
                                 ", which so cannot be recovered; use a shorter hop, or another window");
    }
};
NABLA_PRIMITIVE(RequireCoverage);

/// The least-squares estimate of Griffin and Lim, "Signal Estimation from Modified Short-Time Fourier Transform"
/// (1984): the frames are windowed once more and added up, and each sample is divided by the sum of its squared
/// weights.
template <class X, class W>
Joint<X, W> inverse_stft(const X& spectra, Index n, Index hop, const W& window, const Integer* wanted) {
    const Call call("istft", spectra, window);
    require_frames(n, hop);
    const Shape& shape = shape_of(spectra);
    const Index frames = signal_length(shape, true, 2);
    if (frames < 1 || shape[-3] != n / 2 + 1)
        fail<ShapeError>("the spectra must be (..., ", n / 2 + 1, ", frames, 2), with at least one frame");
    if (wanted && *wanted < 0) fail<ShapeError>("the length must not be negative, as ", wanted->value, " is");
    const W weights = fitted_window(window, n, body(spectra).dtype);
    if (hop > shape_of(window)[0]) fail<ShapeError>("a hop of ", hop, " leaves gaps between the windows");

    const Joint<X, W> pieces = spectra.dtype(body(weights).dtype).transpose(-3, -2).irfft(n).mul(weights);
    const Index extent = n + (frames - 1) * hop, length = wanted ? wanted->value : extent - n / 2 * 2;
    const auto overlapped = [&](const auto& parts) {
        const SlidingWindows windows{shape_of(parts).rank() - 2, extent, n, hop};
        return apply<OverlapAdd>(windows, parts).narrow(-1, n / 2, std::min(length, extent - n / 2));
    };
    const W coverage = overlapped(weights.square().broadcast_to({frames, n}));
    apply<RequireCoverage>({}, coverage);
    return with_extent(overlapped(pieces).div(coverage), -1, length);
}

template <class Self>
template <class W>
Joint<Self, W> SignalMethods<Self>::istft(Integer n, Integer hop, const W& window) const {
    return inverse_stft(self(), n, hop, window, nullptr);
}

template <class Self>
template <class W>
Joint<Self, W> SignalMethods<Self>::istft(Integer n, Integer hop, const W& window, Integer length) const {
    return inverse_stft(self(), n, hop, window, &length);
}

} // namespace nabla::detail
