// The Fourier transforms that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "reductions.hpp"

namespace nabla::detail {
namespace bases {

template <class Self>
class SignalMethods : public ReductionMethods<Self> {
public:
    // Along the last axis of the signal. A complex number is a further last axis of 2: its real and imaginary part.
    // With `n`, the signal is first cut to that length, or filled up with zeros. An inverse divides by the length.

    [[nodiscard]] Self fft() const;
    [[nodiscard]] Self fft(Integer n) const;
    [[nodiscard]] Self ifft() const;
    [[nodiscard]] Self ifft(Integer n) const;
    /// The bins 0 to n / 2 of a real signal.
    [[nodiscard]] Self rfft() const;
    [[nodiscard]] Self rfft(Integer n) const;
    /// `n` is the length of the result, by default 2 * (bins - 1).
    [[nodiscard]] Self irfft() const;
    [[nodiscard]] Self irfft(Integer n) const;

    // Along the last two axes of the signal.

    [[nodiscard]] Self fft2() const;
    [[nodiscard]] Self ifft2() const;
    [[nodiscard]] Self rfft2() const;
    [[nodiscard]] Self irfft2(Integer width) const;

    /// Moves frequency 0 to the middle of an axis; and back.
    [[nodiscard]] Self fftshift(Axis axis) const;
    [[nodiscard]] Self ifftshift(Axis axis) const;

    /// The spectra of frames of `n` samples that are `hop` apart, as (..., bins, frames, 2).
    [[nodiscard]] Self stft(Integer n, Integer hop) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> stft(Integer n, Integer hop, const W& window, Flag center = true) const;
    /// The signal whose centred `stft` is closest to this.
    template <class W>
    [[nodiscard]] Joint<Self, W> istft(Integer n, Integer hop, const W& window) const;
    template <class W>
    [[nodiscard]] Joint<Self, W> istft(Integer n, Integer hop, const W& window, Integer length) const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::SignalMethods;

} // namespace nabla::detail
