// The sensor has slipped by one pixel, and the network in flash no longer knows its digits. The device trains the last
// layer again on 240 labelled images, and is tested on others.
#include "board.hpp"
#include "score.hpp"

using namespace nabla;

namespace {

char memory[32 * 1024];

/// Moves images of 8 by 8 pixels one column to the right.
Tensor slipped(const Tensor& images) {
    return images.reshape({-1, 8}).narrow(1, 0, 7).pad(1, 1, 0).reshape(images.shape());
}

} // namespace

int main() {
    set_error_handler([](const char* message) { board::print(message); });
    Arena arena(memory, sizeof memory);
    const Arena::Use use(arena);
    const TensorMap weights = view_safetensors(weights_file, weights_size);
    const TensorMap samples = view_safetensors(samples_file, samples_size);

    // The first layer stays in flash. The last moves to RAM when the optimizer first changes it.
    const Var weight = Var::leaf(weights.at("2.weight")), bias = Var::leaf(weights.at("2.bias"));
    const auto features = [&](const Tensor& images) {
        return nn::linear(slipped(images) / 16, weights.at("0.weight"), weights.at("0.bias")).relu();
    };
    const auto classify = [&](const Tensor& image) {
        return nn::linear(features(image), weight.value(), bias.value());
    };
    const auto test = [&] { return score(classify, samples, "pytorch.tuned_logits", 1e-4); };
    const Score before = test();

    const Tensor &images = samples.at("tuning.images"), &labels = samples.at("tuning.labels");
    constexpr int batch = 16;
    optim::Adam adam({weight, bias}, 0.03);
    for (int epoch = 0; epoch < 20; ++epoch)
        for (int first = 0; first < labels.numel(); first += batch) {
            adam.zero_grad();
            const Var logits = nn::linear(features(images.narrow(0, first, batch)), weight, bias);
            nn::cross_entropy(logits, labels.narrow(0, first, batch)).backward();
            adam.step();
        }

    const Score after = test();
    board::print("of ", after.digits, " held-out digits, ", before.correct, " were right before tuning");
    board::print("now ", after.correct, " are right and ", after.like_pytorch, " have the logits of PyTorch's tuning");
    board::print("arena: ", arena.peak(), " bytes");
    return after.like_pytorch == after.digits && after.correct >= before.correct + after.digits / 4 ? 0 : 1;
}
