// Classifies a photograph with ResNet-18 (He et al., "Deep residual learning for image recognition", 2016), from the
// model.safetensors of timm/resnet18.a1_in1k as it is published. It needs stb_image (Debian: libstb-dev).
//
//     resnet18 model.safetensors PHOTO [--names FILE] [--dump FILE.safetensors]
//
// The names are those of the 1,000 classes, one a line. --dump saves the input and logits for tools/check_resnet18.py.
#include "nablatensor.hpp"

#include <fstream>
#include <iomanip>
#include <iostream>
#include <memory>

#ifndef __clang_analyzer__ // the decoder is not ours to analyze
#define STB_IMAGE_IMPLEMENTATION
#endif
#include <stb/stb_image.h>

using namespace nabla;

namespace {

constexpr int classes = 1000;

nn::Conv2d convolution(int in, int out, int kernel, int stride, Random& random) {
    return nn::Conv2d(in, out, kernel, random, ConvOptions().stride(stride).padding(kernel / 2), false);
}

struct Residual : nn::Module {
    nn::Conv2d conv1, conv2;
    nn::BatchNorm2d bn1, bn2;
    nn::Sequential downsample; // an empty one changes nothing

    Residual(int in, int out, int stride, Random& random)
        : conv1(convolution(in, out, 3, stride, random)), conv2(convolution(out, out, 3, 1, random)), bn1(out),
          bn2(out) {
        if (stride > 1) downsample = nn::Sequential{convolution(in, out, 1, stride, random), nn::BatchNorm2d(out)};
    }

    void members(nn::Members& add) override {
        add("conv1", conv1)("bn1", bn1)("conv2", conv2)("bn2", bn2)("downsample", downsample);
    }

    Var forward(const Var& x) const { return (bn2(conv2(bn1(conv1(x)).relu())) + downsample(x)).relu(); }
};

nn::Sequential stage(int in, int out, int stride, Random& random) {
    return {Residual(in, out, stride, random), Residual(out, out, 1, random)};
}

struct ResNet18 : nn::Module {
    nn::Conv2d conv1;
    nn::BatchNorm2d bn1{64};
    nn::Sequential layer1, layer2, layer3, layer4;
    nn::Linear fc;

    explicit ResNet18(Random& random)
        : conv1(convolution(3, 64, 7, 2, random)), layer1(stage(64, 64, 1, random)), layer2(stage(64, 128, 2, random)),
          layer3(stage(128, 256, 2, random)), layer4(stage(256, 512, 2, random)), fc(512, classes, random) {}

    void members(nn::Members& add) override {
        add("conv1", conv1)("bn1", bn1)("layer1", layer1)("layer2", layer2)("layer3", layer3)("layer4", layer4);
        add("fc", fc);
    }

    Var forward(const Var& images) const {
        const Var stem = bn1(conv1(images)).relu().max_pool2d(3, 2, 1);
        return fc(layer4(layer3(layer2(layer1(stem)))).mean({2, 3}));
    }
};

ResNet18 load_model(const std::string& path) {
    const nn::NoInit no_init; // random weights would double the memory, only to be replaced
    Random random(0);
    ResNet18 model(random);
    model.load_state_dict(load_safetensors(path));
    model.eval();
    return model;
}

/// Keys, "Cubic convolution interpolation for digital image processing", 1981.
double cubic(double distance) {
    const double x = std::abs(distance);
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

/// The middle 224 positions that resizing the last axis to `size` gives. As in Pillow, shrinking widens the filter.
Tensor resize_and_crop(const Tensor& image, double size) {
    constexpr int side = 224;
    const std::int64_t extent = image.size(-1);
    const double scale = static_cast<double>(extent) / size, width = std::max(scale, 1.0);
    const double margin = std::nearbyint((size - side) / 2);
    std::vector<Tensor> lines;
    for (int i = 0; i < side; ++i) {
        const double centre = (margin + i + 0.5) * scale;
        const std::int64_t first = std::max<std::int64_t>(std::llround(centre - 2 * width), 0);
        const std::int64_t last = std::min<std::int64_t>(std::llround(centre + 2 * width), extent);
        std::vector<double> filter;
        for (std::int64_t at = first; at < last; ++at)
            filter.push_back(cubic((static_cast<double>(at) + 0.5 - centre) / width));
        const Tensor weights = Tensor::from(filter).f32();
        lines.push_back(image.slice(-1, first, last).f32().matmul(weights / weights.sum()));
    }
    return stack(lines, -1).round().clamp(0, 255);
}

/// As timm prepares it for this model: the shorter side becomes 224 / 0.95, and the middle is cut out and normalized.
Tensor read_photograph(const std::string& path) {
    int width = 0, height = 0;
    const std::unique_ptr<stbi_uc, void (*)(void*)> pixels(stbi_load(path.c_str(), &width, &height, nullptr, 3),
                                                           stbi_image_free);
    if (!pixels) throw IoError("cannot read " + path + ": " + stbi_failure_reason());
    const auto resized = [&](int extent) { return std::floor(235.0 * extent / std::min(width, height)); };
    const Tensor image = Tensor::wrap(pixels.get(), {height, width, 3}).permute({2, 0, 1});
    const Tensor square = resize_and_crop(resize_and_crop(image, resized(width)).transpose(), resized(height));
    const Tensor mean = tensor({0.485, 0.456, 0.406}), deviation = tensor({0.229, 0.224, 0.225});
    return ((square.transpose() / 255 - mean.reshape(3, 1, 1)) / deviation.reshape(3, 1, 1)).unsqueeze(0);
}

std::vector<std::string> read_names(const std::string& path) {
    std::ifstream file(path);
    if (!file) throw IoError("cannot open " + path);
    std::vector<std::string> names;
    for (std::string line; std::getline(file, line);) names.push_back(line);
    if (names.size() != classes) throw IoError(path + " has " + std::to_string(names.size()) + " lines, not 1000");
    return names;
}

} // namespace

int main(int argc, char** argv) try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    const char* const usage = "usage: resnet18 model.safetensors PHOTO [--names FILE] [--dump FILE.safetensors]";
    if (arguments.size() < 2 || arguments.size() % 2 != 0) throw Error(usage);
    std::vector<std::string> names;
    std::string dump;
    for (std::size_t i = 2; i < arguments.size(); i += 2) {
        if (arguments[i] == "--names") names = read_names(arguments[i + 1]);
        else if (arguments[i] == "--dump") dump = arguments[i + 1];
        else throw Error(usage);
    }

    const Tensor input = read_photograph(arguments[1]);
    const ResNet18 model = load_model(arguments[0]);
    const NoGrad inference;
    const Tensor logits = model.forward(input).value();
    if (!logits.isfinite().all()) throw Error("the logits are not finite");

    const auto [probabilities, best] = logits[0].softmax().topk(5);
    for (int rank = 0; rank < 5; ++rank) {
        const auto number = static_cast<std::size_t>(best.at({rank}));
        std::cout << std::fixed << std::setprecision(1) << std::setw(5) << 100 * probabilities.at({rank}) << "%  class "
                  << std::setw(3) << number << (names.empty() ? "" : "  " + names[number]) << '\n';
    }
    if (!dump.empty()) save_safetensors(dump, {{"input", input}, {"logits", logits}});
    return 0;
} catch (const std::exception& error) {
    std::cerr << "resnet18: " << error.what() << '\n';
    return 1;
}
