// The rows of the Fourier transforms.
#pragma once

#include "shapes.hpp"

namespace operations {

inline Array resized(const Array& x, Int axis, Int n) { return padded(x, axis, 0, n - x.shape[axis], 0); }
inline Array as_pairs(const Array& x) { return padded(with_axis(x, -1), -1, 0, 1, 0); }

/// The sum that defines the transform of pairs along an axis. `sign` is -1, or 1 for the inverse.
inline Array dft(const Array& x, int sign, Int axis = -2) {
    const Int n = x.shape[axis];
    return tabulated(x.shape, [&](const Dims& i) {
        Real total = 0;
        for (Int j = 0; j < n; ++j) {
            const Real angle = sign * 2 * std::acos(-1.0L) * static_cast<Real>(j * i[axis] % n) / static_cast<Real>(n);
            const Real re = x[i.with(axis, j).with(-1, 0)], im = x[i.with(axis, j).with(-1, 1)];
            total +=
                i[-1] == 0 ? re * std::cos(angle) - im * std::sin(angle) : re * std::sin(angle) + im * std::cos(angle);
        }
        return static_cast<double>(total / static_cast<Real>(sign > 0 ? n : 1));
    });
}

inline Array real_dft(const Array& x) { return sliced(dft(as_pairs(x), -1), -2, 0, x.shape[-1] / 2 + 1); }

inline Array inverse_real_dft(const Array& x, Int n) {
    const Array bins = resized(x, -2, n / 2 + 1);
    const Array whole =
        EACH(x.shape.with(-2, n), 2 * i[-2] <= n ? bins[i] : bins[i.with(-2, n - i[-2])] * (i[-1] == 0 ? 1 : -1));
    const Array signal = dft(whole, 1);
    return EACH(whole.shape.without(-1), signal[i.inserted(-1, 0)]);
}

inline Array turned(const Array& x, Int axis, Int by) {
    return EACH(x.shape, x[i.with(axis, (i[axis] + by) % x.shape[axis])]);
}

inline Array centred_window(const Array& window, Int n) {
    return resized(padded(window, 0, (n - window.shape[0]) / 2, 0, 0), 0, n);
}

/// Frames start `margin` samples before the signal does.
inline Array short_time_dft(const Array& x, Int n, Int hop, const Array& window, Int margin) {
    const Int last = x.shape[-1] - 1, count = (last + 1 + 2 * margin - n) / hop + 1;
    const auto mirrored = [&](Int at) { return last - std::abs(last - std::abs(at)); };
    const Array frames = EACH(x.shape.with(-1, count).inserted(-1, n),
                              x[i.without(-1).with(-1, mirrored(i[-2] * hop + i[-1] - margin))]);
    return transposed(real_dft(frames * centred_window(window, n)), -3, -2);
}

inline Array inverse_short_time_dft(const Array& x, Int n, Int hop, const Array& window, Int length) {
    const Array frames = inverse_real_dft(transposed(x, -3, -2), n), weights = centred_window(window, n);
    return tabulated(frames.shape.without(-1).with(-1, length), [&](const Dims& i) {
        double total = 0, weight = 0;
        for (Int frame = 0; frame < frames.shape[-2]; ++frame) {
            const Int at = i[-1] + n / 2 - frame * hop;
            if (at < 0 || at >= n) continue;
            total += frames[i.with(-1, frame).inserted(-1, at)] * weights[at];
            weight += weights[at] * weights[at];
        }
        return weight > 0 ? total / weight : 0;
    });
}

inline std::vector<Row> signal_rows() {
    constexpr unsigned traits = many_roundings | falls_back;
    static constexpr Row rows[] = {
        ROW(fft, fft(x), dft(x, -1), "(b,6,2) | (1,2) | (2,2,11,2)", Gives::Float, traits),
        ROW(fft, fft(x, s[0]), dft(resized(x, -2, s[0]), -1), "(2,m,2) [4] | (7,2) [5]", Gives::Float, traits),
        ROW(ifft, ifft(x), dft(x, 1), "(b,8,2) | (7,2)", Gives::Float, traits),
        ROW(rfft, rfft(x), real_dft(x), "(b,6) | (1) | (2) | (2,9)", Gives::Float, traits),
        ROW(rfft, rfft(x, s[0]), real_dft(resized(x, -1, s[0])), "(2,m) [8] | (7) [5]", Gives::Float, traits),
        ROW(irfft, irfft(x), inverse_real_dft(x, 2 * x.shape[-2] - 2), "(b,4,2) | (2,2)", Gives::Float, traits),
        ROW(irfft, irfft(x, s[0]), inverse_real_dft(x, s[0]), "(2,m,2) [7] | (5,2) [4] | (1,2) [1]", Gives::Float,
            traits),
        ROW(fft2, fft2(x), dft(dft(x, -1), -1, -3), "(b,3,4,2)", Gives::Float, traits),
        ROW(ifft2, ifft2(x), dft(dft(x, 1), 1, -3), "(3,2,2)", Gives::Float, traits),
        ROW(rfft2, rfft2(x), dft(real_dft(x), -1, -3), "(b,3,4)", Gives::Float, traits),
        ROW(irfft2, irfft2(x, s[0]), inverse_real_dft(dft(x, 1, -3), s[0]), "(4,3,2) [5]", Gives::Float, traits),
        ROW(fftshift, fftshift(x, s[0]), turned(x, s[0], (x.shape[s[0]] + 1) / 2), "(m,n) [0] | (4) [-1]", Gives::Same),
        ROW(ifftshift, ifftshift(x, s[0]), turned(x, s[0], x.shape[s[0]] / 2), "(m,n) [0] | (4) [-1]", Gives::Same),

        ROW(stft, stft(x, s[0], s[1], y), short_time_dft(x, s[0], s[1], y, s[0] / 2), "(b,7) (4) [4,2] | (6) (2) [5,3]",
            Gives::Float, traits),
        ROW(stft, stft(x, 4, 3, y, false), short_time_dft(x, 4, 3, y, 0), "(8) (3)", Gives::Float, traits),
        ROW(stft, stft(x, 4, 1), short_time_dft(x, 4, 1, Array(4, 1), 2), "(3)", Gives::Float, traits),
        ROW(istft, istft(x, s[0], s[1], y), inverse_short_time_dft(x, s[0], s[1], y, s[2]),
            "(b,3,3,2) fraction(4) [4,2,4] | (3,2,2) positive(4) [5,2,3]", Gives::Float, traits),
        ROW(istft, istft(x, 4, 1, y, s[0]), inverse_short_time_dft(x, 4, 1, y, s[0]),
            "(3,3,2) fraction(4) [3] | (3,2,2) positive(4) [6]", Gives::Float, traits),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
