// The network of classify.cpp as layers, with weights of 8 bits. They too are read where they lie, in flash.
#include "board.hpp"
#include "score.hpp"

using namespace nabla;

namespace {

char memory[16 * 1024];

} // namespace

int main() {
    set_error_handler([](const char* message) { board::print(message); });
    Arena arena(memory, sizeof memory);
    const Arena::Use use(arena);

    const nn::NoInit no_init;
    Random random(0);
    nn::Sequential model{nn::Linear(64, 32, random), nn::ReLU(), nn::Linear(32, 10, random)};
    model.quantize(8);
    model.load_state_dict(view_safetensors(quantized_file, quantized_size));

    const NoGrad no_grad;
    const auto classify = [&](const Tensor& image) { return model(image / 16).value(); };
    const Score result = score(classify, view_safetensors(samples_file, samples_size), "pytorch.logits", 0.2);
    board::print("of ", result.digits, " held-out digits, ", result.correct, " are right and ", result.like_pytorch,
                 " are near the logits of the floats");
    board::print("arena: ", arena.peak(), " bytes");

    const TensorMap state = model.state_dict();
    const char* const codes = reinterpret_cast<const char*>(state.at("0.weight.codes").data<std::uint8_t>());
    const bool is_in_flash = codes >= quantized_file && codes < quantized_file + quantized_size;
    return is_in_flash && result.like_pytorch == result.digits && result.correct * 100 >= result.digits * 95 ? 0 : 1;
}
