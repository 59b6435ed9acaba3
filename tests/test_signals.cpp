// Fourier transforms at the lengths and counts that take each method, their edges, and the example's reader of WAV
// files.
#include "nablatensor.hpp"

#include "../examples/wav.hpp"
#include "support.hpp"

namespace test_signals {

using namespace support;

/// Compares bins of the first and the last row with their defining sums: all of a short spectrum, and a few of a long
/// one. Errors count against the typical size of a bin.
void check_bins(const Tensor& pairs, const Tensor& spectrum, double tolerance) {
    const Int rows = pairs.shape()[0], n = pairs.shape()[1], bins = spectrum.shape()[1];
    const std::vector<double> values = pairs.to_vector<double>();
    double worst = 0;
    for (const Int row : {Int{0}, rows - 1})
        for (Int k = bins - 1; k >= 0; k -= n < 64 ? 1 : bins / 3 + 1) {
            long double re = 0, im = 0;
            const double* x = values.data() + 2 * row * n;
            for (Int j = 0; j < n; ++j, x += 2) {
                const Int steps = (j * k + n / 2) % n - n / 2;
                const double angle = 2 * std::acos(-1.0) * (static_cast<double>(steps) / static_cast<double>(n));
                re += x[0] * std::cos(angle) + x[1] * std::sin(angle);
                im += x[1] * std::cos(angle) - x[0] * std::sin(angle);
            }
            const double error = std::hypot(spectrum.at({row, k, 0}) - static_cast<double>(re),
                                            spectrum.at({row, k, 1}) - static_cast<double>(im));
            if (!(error <= worst)) worst = std::isnan(error) ? inf : error;
        }
    CHECK(worst / std::sqrt(static_cast<double>(n)) < tolerance);
}

void check_transforms(Int rows, Int n, DType dtype) {
    INFO(text(rows, " signals of ", n, " in ", dtype));
    const double tolerance = dtype == F32 ? 1.5e-6 : 4e-15;
    const Tensor pairs = Inputs().reals({rows, n, 2}).dtype(dtype), spectrum = pairs.fft();
    check_bins(pairs, spectrum, tolerance);
    CHECK_CLOSE(spectrum.ifft(), pairs, tolerance);
    const Tensor real = pairs.narrow(2, 0, 1), bins = real.squeeze(2).rfft();
    check_bins(real.pad(2, 0, 1), bins, tolerance);
    CHECK_CLOSE(bins.irfft(n), real.squeeze(2), tolerance);
}

TEST_CASE("Fourier transforms of every radix and method, in whole and partial bundles and singly") {
    for (const DType dtype : {F32, F64}) {
        for (const Int n :
             {1, 2, 3, 4, 5, 7, 8, 11, 13, 15, 16, 17, 18, 30, 49, 127, 131, 143, 165, 262, 400, 441, 1024})
            for (const Int rows : {1, 19}) check_transforms(rows, n, dtype);
        check_transforms(9, 1125, dtype);
        check_transforms(6, 1009, dtype);
        check_transforms(1, 10007, dtype);
    }
}

TEST_CASE("threads do not change a Fourier transform, whether they share the signals or each one") {
    for (const Shape& shape : {Shape(70, 400), Shape(40, 263), Shape(5, 8400), Shape(1, 72000)}) {
        const Tensor x = Inputs().reals(shape).f32();
        const auto with_threads = [&](int count) {
            const Threads threads(count);
            return x.rfft();
        };
        const Tensor bins = with_threads(3);
        CHECK_SAME(bins, with_threads(1));
        check_bins(x.unsqueeze(2).pad(2, 0, 1), bins, 1.5e-6);
    }
}

TEST_CASE("a NaN spoils only the transform of its own signal") {
    for (const Int n : {15, 256, 263})
        for (const Int rows : {3, 20}) {
            const Tensor clean = Inputs().reals({rows, n}).f32();
            Tensor spoiled = clean;
            spoiled.set({0, n - 1}, not_a_number);
            const Tensor bins = spoiled.rfft();
            CHECK(std::isnan(bins.at({0, 1, 0})));
            CHECK_SAME(bins.narrow(0, 1, rows - 1), clean.rfft().narrow(0, 1, rows - 1));
            CHECK_SAME(bins.irfft(n).narrow(0, 1, rows - 1), clean.rfft().irfft(n).narrow(0, 1, rows - 1));
        }
}

TEST_CASE("the bins of a real signal that are their own mirror images have no imaginary part") {
    for (const Int n : {6, 9, 131, 262, 512}) {
        const Tensor bins = Inputs().reals(n).rfft();
        Tensor spoiled = bins;
        for (const Int bin : {Int{0}, n % 2 == 0 ? n / 2 : 0}) {
            CHECK((bins.at({bin, 1}) == 0 && !std::signbit(bins.at({bin, 1}))));
            spoiled.set({bin, 1}, not_a_number);
        }
        CHECK_SAME(spoiled.irfft(n), bins.irfft(n));
    }
}

TEST_CASE("a Fourier transform runs in an arena, and leaves nothing there") {
    std::vector<unsigned char> buffer(1 << 17, 0xFF); // as floats, NaN
    const Tensor x = Inputs().reals({2, 131}).f32(), expected = x.rfft();
    Arena arena(buffer.data(), buffer.size());
    {
        const Arena::Use use(arena);
        CHECK_SAME(x.rfft(), expected);
    }
    CHECK(arena.used() == 0);
}

TEST_CASE("istft undoes stft") {
    const Tensor x = Inputs().reals({2, 301}), window = Tensor::hann_window(50, true, F64);
    CHECK_CLOSE(x.stft(64, 16, window).istft(64, 16, window, 301), x, 1e-14);
    CHECK_CLOSE(x.stft(51, 20, window).istft(51, 20, window), x, 1e-14);
}

TEST_CASE("windows and frequencies") {
    CHECK_CLOSE(Tensor::hann_window(6), tensor({0, 0.25, 0.75, 1, 0.75, 0.25}), 1e-7);
    CHECK_CLOSE(Tensor::hann_window(5, false, F64), tensor({0, 0.5, 1, 0.5, 0}), 1e-15);
    CHECK_SAME(Tensor::hann_window(1), tensor({1}));
    CHECK_SAME(Tensor::hann_window(0), Tensor::zeros(0));
    CHECK_SAME(fftfreq(4), tensor({0, 0.25, -0.5, -0.25}));
    CHECK_SAME(fftfreq(5, 0.1), tensor({0, 2, 4, -4, -2}));
    CHECK_SAME(rfftfreq(4, 0.25), tensor({0, 1, 2}));
}

TEST_CASE("errors of the Fourier transforms name the call and the cause") {
    const Tensor x = Tensor::ones(8), window = Tensor::ones(4), spectra = x.stft(4, 2);
    CHECK_ERROR(ShapeError, x.fft(), "fft: ", "last axis of 2", "rfft");
    CHECK_ERROR(ShapeError, Tensor::ones(2).ifft(), "ifft: ", "an axis before the last");
    CHECK_ERROR(ShapeError, tensor(1).rfft(), "rfft: ", "needs an axis");
    CHECK_ERROR(ShapeError, x.rfft2(), "rfft2: ", "two axes");
    CHECK_ERROR(ShapeError, Tensor::ones({3, 0}).rfft(), "rfft: ", "positive, not 0");
    CHECK_ERROR(ShapeError, x.rfft().irfft(-3), "irfft: ", "positive, not -3");
    CHECK_ERROR(MemoryError, x.rfft(Int{1} << 60), "rfft: ");
    CHECK_ERROR(ShapeError, x.stft(4, 0, window), "stft: ", "hop");
    CHECK_ERROR(ShapeError, x.stft(16, 1, window), "stft: ", "at least 9 samples");
    CHECK_ERROR(ShapeError, x.stft(3, 1, window), "stft: ", "1 to 3 values");
    CHECK_ERROR(ShapeError, spectra.istft(6, 2, window), "istft: ", "(..., 4, frames, 2)");
    CHECK_ERROR(ShapeError, spectra.istft(4, 5, window), "istft: ", "gaps");
    CHECK_ERROR(ShapeError, spectra.istft(4, 4, Tensor::hann_window(4)), "istft: ", "0 at sample 2", "shorter hop");
    CHECK_ERROR(ShapeError, spectra.istft(4, 4, tensor({1, 1, 1, -3e-8})), "istft: ", "0 at sample 1");
    CHECK_ERROR(ShapeError, Tensor::hann_window(-1), "hann_window: ", "negative");
    CHECK_ERROR(DTypeError, Tensor::hann_window(4, true, I32), "hann_window: ", "float");
    CHECK_ERROR(ShapeError, fftfreq(0), "fftfreq: ", "positive");
}

std::string bytes_of(Int number, int size) {
    std::string bytes;
    for (int i = 0; i < size; ++i) bytes += static_cast<char>(number >> 8 * i);
    return bytes;
}

/// Two channels with an extensible header, behind a chunk of odd size. The sizes are left open.
std::string wav_file(Int encoding, int size, std::initializer_list<Int> samples) {
    std::string file = "RIFF" + bytes_of(0, 4) + "WAVELIST" + bytes_of(1, 6) + "fmt " + bytes_of(40, 4);
    for (const Int word : {0xFFFE, 2, 8000, 0, 0, 0, 2 * size, 8 * size, 22, 8 * size, 3, 0}) file += bytes_of(word, 2);
    file += bytes_of(encoding, 8) + bytes_of(0, 8) + "data" + bytes_of(0, 4);
    for (const Int sample : samples) file += bytes_of(sample, size);
    return file;
}

TEST_CASE("the example's WAV reader") {
    const Tensor expected = tensor({{0, -1}, {0.5, -0.25}});
    CHECK_SAME(wav::parse(wav_file(1, 1, {128, 192, 0, 96})).samples, expected);
    for (const int size : {2, 3, 4}) {
        const Int one = Int{1} << (8 * size - 1);
        CHECK_SAME(wav::parse(wav_file(1, size, {0, one / 2, one, 2 * one - one / 4})).samples, expected);
    }
    const std::string floats = wav_file(3, 4, {0, 0x3F000000, 0xBF800000, 0xBE800000});
    CHECK_SAME(wav::parse(floats).samples, expected);
    CHECK(wav::parse(floats).rate == 8000);
    for (std::size_t size = 0; size + 8 < floats.size(); ++size)
        CHECK_ERROR(IoError, wav::parse(floats.substr(0, size)), "it");
    CHECK_ERROR(IoError, wav::parse(wav_file(7, 1, {0, 0})), "number 7");
}

} // namespace test_signals
