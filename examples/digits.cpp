// Trains a small convolutional network to read handwritten digits (data/README.md).
//
//     digits examples/data/digits.csv [--epochs N] [--device vulkan]
#include "nablatensor.hpp"

#include <chrono>
#include <iomanip>
#include <iostream>
#include <sstream>

using namespace nabla;

namespace {

constexpr int side = 8;
constexpr int pixels = side * side;
constexpr int classes = 10;
constexpr int brightest = 16;

struct Digits {
    Tensor images; // (N, 1, 8, 8), from 0 to 1
    Tensor labels; // (N)

    Digits pick(const Tensor& rows) const { return {images.take(rows, 0), labels.take(rows, 0)}; }
};

Digits read_digits(const std::string& path) {
    const Tensor table = load_csv(path).values;
    if (table.size(1) != pixels + 1 || std::isnan(table.sum().item()))
        throw IoError(path + " must have 64 pixels and a label in each row");
    if (table.size(0) < 5) throw IoError(path + " has too few digits to hold out a fifth");
    return {table.narrow(1, 0, pixels).reshape(-1, 1, side, side) / brightest, table.select(1, pixels)};
}

/// He's initialization, which keeps the size of activations steady from one ReLU layer to the next.
Var random_weights(Random& random, const Shape& shape, Device device) {
    const std::int64_t fan_in = shape.numel() / shape[0];
    return Var::leaf(random.normal(shape, device) * std::sqrt(2.0 / static_cast<double>(fan_in)));
}

Var zero_biases(int count, Device device) { return Var::leaf(Tensor::zeros({count}).on(device)); }

struct Network {
    Var w1, w2, w3, b1, b2, b3;

    Network(Random& random, Device device)
        : w1(random_weights(random, {16, 1, 3, 3}, device)), w2(random_weights(random, {32, 16, 3, 3}, device)),
          w3(random_weights(random, {classes, 32 * 4 * 4}, device)), b1(zero_biases(16, device)),
          b2(zero_biases(32, device)), b3(zero_biases(classes, device)) {}

    Var logits(const Tensor& images) const {
        const ConvOptions same_size = ConvOptions().padding(1);
        const Var first = images.conv2d(w1, b1, same_size).relu();
        const Var second = first.conv2d(w2, b2, same_size).relu().max_pool2d(2, 2);
        return nn::linear(second.flatten(1), w3, b3);
    }

    Tensor predict(const Tensor& images) const {
        const NoGrad inference;
        return logits(images.on(w1.device())).argmax(1).on(Device::cpu());
    }
};

void train(const Network& network, const Digits& digits, int epochs, Random& random) {
    constexpr double top_rate = 3e-3;
    constexpr int batch_size = 32;
    const Device device = network.w1.device();
    optim::Adam adam({network.w1, network.b1, network.w2, network.b2, network.w3, network.b3}, top_rate);
    for (int epoch = 0; epoch < epochs; ++epoch) {
        adam.set_lr(top_rate * (epochs - epoch) / epochs);
        double total_loss = 0;
        for (const auto& [images, labels] : batches(batch_size, random, digits.images, digits.labels)) {
            const Var loss = nn::cross_entropy(network.logits(images.on(device)), labels.on(device));
            adam.zero_grad();
            loss.backward();
            adam.step();
            total_loss += loss.item() * static_cast<double>(labels.numel());
        }
        const auto done = static_cast<std::size_t>(20.0 * (epoch + 1) / epochs);
        std::cout << "epoch " << std::setw(2) << epoch + 1 << '/' << epochs << " [" << std::string(done, '#')
                  << std::string(20 - done, '.') << "] loss " << std::setprecision(4)
                  << total_loss / static_cast<double>(digits.labels.numel()) << '\n'
                  << std::flush;
    }
}

void draw(const Digits& digits, const Tensor& predictions) {
    const std::string shades = " .:-=+*#@";
    const Tensor levels = (digits.images.clamp(0, 1) * (shades.size() - 1)).round();
    const std::int64_t shown = std::min<std::int64_t>(predictions.numel(), 4);
    for (int y = 0; y < side; ++y) {
        for (int i = 0; i < shown; ++i) {
            for (int x = 0; x < side; ++x)
                std::cout << std::string(2, shades[static_cast<std::size_t>(levels.at({i, 0, y, x}))]);
            std::cout << "   ";
        }
        std::cout << '\n';
    }
    for (int i = 0; i < shown; ++i)
        std::cout << "  read " << std::setprecision(0) << predictions.at({i}) << ", is " << digits.labels.at({i})
                  << "     ";
    std::cout << '\n';
}

} // namespace

int main(int argc, char** argv) try {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    constexpr int default_epochs = 15;
    int epochs = default_epochs;
    Device device;
    for (std::size_t i = 1; i + 1 < arguments.size(); i += 2) {
        if (arguments[i] == "--device") device = Device::parse(arguments[i + 1]);
        else if (arguments[i] != "--epochs" || !(std::istringstream(arguments[i + 1]) >> epochs)) epochs = 0;
    }
    if (epochs < 1 || arguments.size() % 2 == 0) throw Error("usage: digits FILE.csv [--epochs N] [--device NAME]");

    Random random(0);
    const Digits all = read_digits(arguments[0]);
    const Tensor order = random.permutation(all.labels.numel());
    const std::int64_t fifth = (order.numel() + 4) / 5;
    const Digits held_out = all.pick(order.narrow(0, 0, fifth));
    const Digits training = all.pick(order.narrow(0, fifth, order.numel() - fifth));
    std::cout << std::fixed << build_info() << "\ntraining on " << training.labels.numel() << " digits, holding out "
              << fifth << "\n\n";

    const Network network(random, device);
    const auto start = std::chrono::steady_clock::now();
    train(network, training, epochs, random);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    const Tensor predictions = network.predict(held_out.images);
    const double accuracy = (predictions == held_out.labels).mean().item();
    std::cout << '\n';
    draw(held_out, predictions);
    std::cout << "\nheld-out accuracy " << std::setprecision(1) << 100 * accuracy << "% after " << std::setprecision(2)
              << elapsed.count() << " s of training\n";
    if (!device.is_cpu()) std::cout << device << ": " << device_stats(device) << '\n';
    return epochs < default_epochs || accuracy >= 0.97 ? 0 : 1;
} catch (const std::exception& error) {
    std::cerr << "digits: " << error.what() << '\n';
    return 1;
}
