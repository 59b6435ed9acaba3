// Classifies handwritten digits with a network that PyTorch trained. The weights are read where they lie, in flash.
#include "board.hpp"
#include "score.hpp"

using namespace nabla;

namespace {

char memory[8 * 1024];

} // namespace

int main() {
    set_error_handler([](const char* message) { board::print(message); });
    Arena arena(memory, sizeof memory);
    const Arena::Use use(arena);
    const TensorMap weights = view_safetensors(weights_file, weights_size);
    const TensorMap samples = view_safetensors(samples_file, samples_size);

    const auto classify = [&](const Tensor& image) {
        const Tensor hidden = nn::linear(image / 16, weights.at("0.weight"), weights.at("0.bias")).relu();
        return nn::linear(hidden, weights.at("2.weight"), weights.at("2.bias"));
    };

    const Score result = score(classify, samples, "pytorch.logits", 1e-5);
    board::print("of ", result.digits, " held-out digits, ", result.correct, " are right and ", result.like_pytorch,
                 " have PyTorch's logits");
    board::print("arena: ", arena.peak(), " bytes");
    return result.like_pytorch == result.digits && result.correct * 100 >= result.digits * 95 ? 0 : 1;
}
