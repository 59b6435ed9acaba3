// A small transformer learns to predict the next character of a text, and then writes by feeding on its own output.
// With so little to read it learns the text by heart; a language model is the same thing, with far more of both.
//
//     transformer [FOLDER]           writes FOLDER/transformer.svg
//     transformer --device vulkan    trains there, if it was built with NABLA_VULKAN
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

// Lewis Carroll, "Alice's Adventures in Wonderland", 1865.
constexpr std::string_view text =
    "Alice was beginning to get very tired of sitting by her sister on the bank, and of having nothing to do: once or "
    "twice she had peeped into the book her sister was reading, but it had no pictures or conversations in it, \"and "
    "what is the use of a book,\" thought Alice, \"without pictures or conversations?\"";

constexpr int characters = 128; // ASCII
constexpr int context = 16, width = 48, heads = 4, batch = 16;

/// Attention lets each position read the earlier ones, and a small network then works on each position alone.
struct Block : nn::Module {
    nn::LayerNorm norm{width};
    nn::MultiheadAttention attention;
    nn::Sequential network;

    explicit Block(Random& random)
        : attention(width, heads, random, nn::MultiheadAttentionOptions().batch_first()),
          network{nn::LayerNorm(width), nn::Linear(width, 2 * width, random), nn::GELU(),
                  nn::Linear(2 * width, width, random)} {}

    Var forward(const Var& x) const {
        const Var mixed = x + attention(norm(x), /*causal=*/true);
        return mixed + network(mixed);
    }

    void members(nn::Members& add) override { add("norm", norm)("attention", attention)("network", network); }
};

struct Transformer : nn::Module {
    nn::Embedding character, position;
    nn::Sequential layers;
    Tensor positions = Tensor::arange(context, DType::I64);

    explicit Transformer(Random& random)
        : character(characters, width, random),
          position(context, width, random), layers{Block(random), Block(random), nn::LayerNorm(width),
                                                   nn::Linear(width, characters, random)} {}

    /// From codes (N, length) to a score for each character that may come next, (N, length, characters).
    Var forward(const Tensor& codes) const {
        return layers(character(codes.on(positions.device())) + position(positions[Slice(0, codes.size(1))]));
    }

    void members(nn::Members& add) override {
        add("character", character)("position", position)("layers", layers).buffer("positions", positions);
    }
};

Tensor encode(std::string_view words) { return Tensor::from(std::vector<std::int64_t>(words.begin(), words.end())); }

std::string continued(std::string words, std::size_t length, const Transformer& model, Random& random) {
    const NoGrad no_grad;
    constexpr double temperature = 0.5; // lower sticks closer to the likeliest character
    while (words.size() < length) {
        const Tensor recent = encode(words)(new_axis, Slice(-context, {})); // a batch of one
        const Tensor scores = model.forward(recent).value()(0, -1);
        words += static_cast<char>(random.categorical(scores / temperature).item());
    }
    return words;
}

} // namespace

int main(int argc, char** argv) try {
    Random random(0);
    const bool names_device = argc == 3 && std::string_view(argv[1]) == "--device";
    const Device device = Device::parse(names_device ? argv[2] : "cpu");
    Transformer model(random);
    model.on(device);

    const Tensor passages = encode(text).unfold(0, context + 1, 1); // one starts at each character
    optim::Adam optimizer(model.parameters(), 0.005);
    std::vector<double> losses;
    for (int step = 0; step < 400; ++step) {
        const Tensor drawn = passages[random.randint(0, passages.size(0), {batch})];
        const Tensor given = drawn(Slice(), Slice(0, -1)), next = drawn(Slice(), Slice(1, {}));
        const Var loss = nn::cross_entropy(model.forward(given).reshape(-1, characters), next.flatten().on(device));
        optimizer.zero_grad();
        loss.backward();
        optimizer.step();
        losses.push_back(loss.item());
        if (step % 100 == 0) std::cout << "step " << step << ", loss " << losses.back() << '\n';
    }
    if (!device.is_cpu()) std::cout << device << ": " << device_stats(device) << '\n';

    const std::string written = continued("Alice was ", 200, model, random);
    std::cout << written << '\n';

    if (argc == 2) plot::save(std::string(argv[1]) + "/transformer.svg", {plot::losses(losses, 5)});
    int quotations = 0;
    for (std::size_t at = 0; at < 190; ++at) quotations += text.find(written.substr(at, 6)) != std::string_view::npos;
    if (!(losses.back() < 0.5) || quotations < 140) throw Error("the text was not learned");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "transformer: " << error.what() << '\n';
    return 1;
}
