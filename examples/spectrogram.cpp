// A log-mel spectrogram, which is what most models of speech and music take in: how loud each band of pitch is, a
// hundred times a second.
//
//     spectrogram [FOLDER]             of a signal that it makes; writes FOLDER/spectrogram.svg
//     spectrogram SOUND.wav [FOLDER]   of a recording; also writes the decibels to FOLDER/spectrogram.npy
#include "nablatensor.hpp"
#include "plot.hpp"
#include "wav.hpp"

#include <filesystem>
#include <iostream>

using namespace nabla;

namespace {

constexpr int bands = 64;
constexpr double two_pi = 6.283185307179586;

/// The mel scale follows the ear: it is linear for low frequencies, and logarithmic for high ones.
Tensor to_mel(const Tensor& hertz) { return 1127 * (hertz / 700).log1p(); }
Tensor to_hertz(const Tensor& mel) { return 700 * (mel / 1127).expm1(); }

struct Spectrogram {
    Tensor decibels; ///< (bands, frames)
    Tensor centres;  ///< of the bands, in mel
    double seconds;
};

Spectrogram log_mel(const wav::Sound& sound) {
    if (sound.rate < 4000 || sound.rate > 1000000)
        throw Error("the sample rate is " + std::to_string(sound.rate) + " Hz, and must be from 4 kHz to 1 MHz");
    const auto rate = static_cast<double>(sound.rate);
    const std::uint64_t n = sound.rate / 40, hop = sound.rate / 100; // 25 ms, every 10 ms
    const Tensor signal = sound.samples.mean(0);
    const Tensor power = signal.stft(n, hop, Tensor::hann_window(n)).square().sum(-1);

    // Each band is a triangle over the bins, which falls to 0 at the centres of its neighbours.
    const double gap = to_mel(tensor(std::min(rate / 2, 8000.0))).item() / (bands + 1);
    const Tensor centres = gap * Tensor::arange(1, bands + 1);
    const Tensor filters = (1 - (to_mel(rfftfreq(n, 1 / rate)) - centres.unsqueeze(1)).abs() / gap).relu();
    const Tensor decibels = 10 * filters.matmul(power).clamp_min(1e-10).log10();
    return {decibels, centres, static_cast<double>(signal.numel()) / rate};
}

// The signal that the program makes is a whistle that rises steadily for two seconds, over a note with vibrato.

Tensor whistle_hertz(const Tensor& time) { return 500 + 3000 * time; }

wav::Sound synthesize() {
    const Tensor time = Tensor::arange(32000, DType::F64) / 16000;
    const Tensor whistle = (two_pi * time * whistle_hertz(time / 2)).sin(); // the phase is the integral of the pitch
    const Tensor phase = two_pi * 440 * time + 8 * (two_pi * 4 * time).sin(), overtones = tensor({{1}, {2}, {3}, {4}});
    const Tensor note = ((overtones * phase).sin() / overtones).sum(0) * (two_pi * time / 4).sin().pow(4);
    return {(0.6 * whistle + 0.15 * note).f32().unsqueeze(0), 16000};
}

void check_whistle(const Spectrogram& result) {
    const Tensor heard = result.centres[result.decibels.argmax(0)];
    const Tensor played = to_mel(whistle_hertz(Tensor::linspace(0, result.seconds, heard.numel())));
    // The first and the last frame are half made of the signal's mirror image.
    const double miss = (heard - played)[Slice(1, -1)].abs().max().item() / result.centres.at({0});
    std::cout << "the loudest band follows the whistle to within " << miss << " bands\n";
    if (!(miss < 1)) throw Error("that is too far");
}

void draw(const Spectrogram& result, const std::string& path) {
    const std::int64_t frames_per_column = result.decibels.size(1) / plot::Panel::side + 1;
    const Tensor shown = result.decibels(Slice(), Slice({}, {}, frames_per_column)).flip(0);
    const Tensor strengths = (1 + (shown - shown.max()) / 50).relu(); // the top 50 dB
    const plot::Range seconds{0, std::round(100 * result.seconds) / 100},
        mel{0, std::round(result.centres.max().item())};
    plot::save(path, {plot::Panel("loudness, by seconds and mel", seconds, mel).shade(strengths, plot::blue).svg()});
}

} // namespace

int main(int argc, char** argv) try {
    const bool has_file = argc > 1 && !std::filesystem::is_directory(argv[1]);
    const int folder = has_file ? 2 : 1;
    if (argc > folder + 1) throw Error("usage: spectrogram [SOUND.wav] [FOLDER]");

    const Spectrogram result = log_mel(has_file ? wav::load(argv[1]) : synthesize());
    const Tensor loudest = result.centres[result.decibels.max(1).argmax()];
    std::cout << result.seconds << " s give " << bands << " bands by " << result.decibels.size(1)
              << " frames; the loudest is at " << std::round(to_hertz(loudest).item()) << " Hz\n";

    if (argc > folder) draw(result, std::string(argv[folder]) + "/spectrogram.svg");
    if (argc > folder && has_file) save_npy(std::string(argv[folder]) + "/spectrogram.npy", result.decibels);
    if (!has_file) check_whistle(result);
    return 0;
} catch (const std::exception& error) {
    std::cerr << "spectrogram: " << error.what() << '\n';
    return 1;
}
