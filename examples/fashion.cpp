// Trains a small convolutional network on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), and saves it for PyTorch.
// It needs zlib, and the four IDX files, gzipped or not (Debian: zlib1g-dev and dataset-fashion-mnist).
//
//     fashion [--data FOLDER] [--output STEM] [--epochs N] [--limit IMAGES]
//
// It writes STEM.safetensors, and the test logits for tools/check_fashion.py to STEM.npy.
#include "nablatensor.hpp"

#include <chrono>
#include <iomanip>
#include <iostream>
#include <memory>
#include <numeric>
#include <sstream>
#include <zlib.h>

using namespace nabla;

namespace {

constexpr int side = 28;
constexpr int batch_size = 64;
constexpr int most_images = 1'000'000;

struct Settings {
    std::string data = "/usr/share/datasets/fashion-mnist";
    std::string output = "fashion";
    int epochs = 5;
    int limit = most_images; // of each file, for a quick trial
};

struct Clothes {
    Tensor images; // (N, 1, 28, 28), as bytes
    Tensor labels; // (N)

    std::int64_t size() const { return labels.numel(); }
    Clothes part(const Slice& rows) const { return {images[rows], labels[rows]}; }
};

/// An IDX file holds the code 0x0800 + rank, the extents, all as big-endian 32-bit numbers, and then the bytes.
Tensor read_idx(const std::string& path, const Shape& item, int limit) {
    std::unique_ptr<gzFile_s, int (*)(gzFile)> file(gzopen(path.c_str(), "rb"), gzclose); // also reads plain files
    if (!file) file.reset(gzopen((path + ".gz").c_str(), "rb"));
    if (!file) throw IoError("cannot open " + path + "[.gz]; install dataset-fashion-mnist, or give --data FOLDER");
    const auto read = [&](std::uint8_t* bytes, std::int64_t count) {
        if (gzread(file.get(), bytes, static_cast<unsigned>(count)) != count)
            throw IoError(path + " is truncated or damaged");
    };
    const auto number = [&] {
        std::uint8_t bytes[4];
        read(bytes, 4);
        return std::accumulate(bytes, bytes + 4, std::int64_t{0}, [](auto high, auto low) { return high * 256 + low; });
    };
    bool is_right = number() == 0x801 + item.rank();
    const std::int64_t count = number();
    for (const std::int64_t extent : item) is_right = is_right && number() == extent;
    if (!is_right || count < 2 || count > most_images) throw IoError(path + " is not a file of Fashion-MNIST");
    Tensor items = Tensor::zeros(item.inserted(0, count), DType::U8);
    read(items.mutable_data<std::uint8_t>(), items.numel());
    return items[Slice(0, limit)];
}

Clothes read_clothes(const Settings& settings, const std::string& set) {
    const std::string stem = settings.data + "/" + set;
    const Tensor images = read_idx(stem + "-images-idx3-ubyte", {side, side}, settings.limit);
    const Tensor labels = read_idx(stem + "-labels-idx1-ubyte", {}, settings.limit);
    if (images.size(0) != labels.numel()) throw IoError(stem + " has not one label for each image");
    return {images.unsqueeze(1), labels};
}

nn::Sequential make_model(Random& random) {
    const ConvOptions same_size = ConvOptions().padding(1);
    // clang-format off
    return {nn::Conv2d(1, 16, 3, random, same_size), nn::BatchNorm2d(16), nn::MaxPool2d(2), nn::ReLU(),
            nn::Conv2d(16, 32, 3, random, same_size), nn::BatchNorm2d(32), nn::MaxPool2d(2), nn::ReLU(),
            nn::Flatten(), nn::Linear(32 * 7 * 7, 128, random), nn::ReLU(),
            nn::Dropout(0.25, random), nn::Linear(128, 10, random)};
    // clang-format on
}

Tensor predict(nn::Sequential& model, const Clothes& clothes) {
    const NoGrad inference;
    model.eval();
    std::vector<Tensor> logits;
    for (const Tensor& images : clothes.images.split(batch_size)) logits.push_back(model(images / 255).value());
    return concat(logits);
}

double percent_right(const Tensor& logits, const Clothes& clothes) {
    return 100 * (logits.argmax(1) == clothes.labels).mean().item();
}

/// Gives the loss of every step.
std::vector<double> train(nn::Sequential& model, const Clothes& all, int epochs, Random& random) {
    constexpr int bar_width = 30;
    const std::int64_t cut = all.size() * 11 / 12;
    const Clothes training = all.part(Slice(0, cut)), validation = all.part(Slice(cut, {}));
    std::cout << "training on " << training.size() << " images, validating on " << validation.size() << "\n\n";

    const std::int64_t steps = batches(batch_size, training.labels).size(); // in each epoch
    optim::Adam adam(model.parameters(), 2e-3);
    optim::LinearLR decay(adam, /*start_factor=*/1, /*end_factor=*/0, epochs * steps);
    std::vector<double> losses;
    for (int epoch = 0; epoch < epochs; ++epoch) {
        model.train();
        std::cout << "epoch " << epoch + 1 << '/' << epochs << " [";
        double total = 0;
        std::int64_t done = 0, drawn = 0;
        for (const auto& [images, labels] : batches(batch_size, random, training.images, training.labels)) {
            const Var loss = nn::cross_entropy(model(images / 255), labels);
            adam.zero_grad();
            loss.backward();
            adam.step();
            decay.step();
            total += losses.emplace_back(loss.item());
            for (++done; drawn < done * bar_width / steps; ++drawn) std::cout << '#' << std::flush;
        }
        std::cout << "] loss " << std::setprecision(3) << total / static_cast<double>(steps) << ", validation "
                  << std::setprecision(2) << percent_right(predict(model, validation), validation) << "%\n";
    }
    return losses;
}

/// Each column is the mean of a run of steps.
void plot(const std::vector<double>& losses) {
    constexpr int rows = 10, columns = 60;
    const Tensor means = Tensor::from(losses)[new_axis].adaptive_avg_pool1d(columns);
    const double top = means.max().item();
    std::cout << "\n loss\n";
    for (int row = rows; row > 0; --row) {
        std::cout << std::setprecision(2) << std::setw(5) << top * row / rows << " |";
        for (const double mean : means.to_vector<double>()) std::cout << (mean > top * (row - 0.5) / rows ? '#' : ' ');
        std::cout << '\n';
    }
    std::cout << "      +" << std::string(columns, '-') << ' ' << losses.size() << " steps\n\n";
}

Settings parse(const std::vector<std::string>& arguments) {
    Settings settings;
    bool is_right = arguments.size() % 2 == 0;
    for (std::size_t i = 0; is_right && i < arguments.size(); i += 2) {
        std::istringstream value(arguments[i + 1]);
        if (arguments[i] == "--data") settings.data = value.str();
        else if (arguments[i] == "--output") settings.output = value.str();
        else if (arguments[i] == "--epochs") is_right = value >> settings.epochs && value.eof() && settings.epochs > 0;
        else if (arguments[i] == "--limit") is_right = value >> settings.limit && value.eof() && settings.limit > 1;
        else is_right = false;
    }
    if (!is_right) throw Error("usage: fashion [--data FOLDER] [--output STEM] [--epochs N] [--limit IMAGES]");
    return settings;
}

} // namespace

int main(int argc, char** argv) try {
    const Settings settings = parse({argv + 1, argv + argc});
    const Clothes training = read_clothes(settings, "train"), test = read_clothes(settings, "t10k");
    std::cout << std::fixed << build_info() << '\n';

    Random random(0);
    nn::Sequential model = make_model(random);
    const auto start = std::chrono::steady_clock::now();
    plot(train(model, training, settings.epochs, random));
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;

    const Tensor logits = predict(model, test);
    const double accuracy = percent_right(logits, test);
    std::cout << "test accuracy " << std::setprecision(2) << accuracy << "% after " << std::setprecision(0)
              << elapsed.count() << " s of training\n";
    save_safetensors(settings.output + ".safetensors", model.state_dict());
    save_npy(settings.output + ".npy", logits);
    std::cout << "saved " << settings.output << ".safetensors\n";

    const bool is_trial = settings.epochs < Settings().epochs || settings.limit < 60'000;
    return (is_trial ? static_cast<bool>(logits.isfinite().all()) : accuracy >= 90) ? 0 : 1;
} catch (const std::exception& error) {
    std::cerr << "fashion: " << error.what() << '\n';
    return 1;
}
