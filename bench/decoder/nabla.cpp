// The decoder of examples/chat, which uses only the public interface.
#include "nabla.hpp"
#include "../../examples/chat/decoder.hpp"
#include "cases.hpp"

namespace {

using namespace bench;
using namespace nabla;

DType dtype_of(Format format) { return format == Format::F16 ? DType::F16 : DType::BF16; }

/// Its weights are placeholders.
chat::Decoder empty_decoder(const Case& row) {
    const Architecture& model = row.model;
    chat::Config config;
    config.vocabulary = model.vocabulary;
    config.width = model.width;
    config.mlp_width = model.hidden;
    config.layers = model.layers;
    config.heads = model.heads;
    config.key_heads = model.key_heads;
    config.head_width = model.head_size();
    config.norm_eps = norm_epsilon;
    config.rope_base = rotary_base;
    const nn::NoInit no_init;
    Random random(0);
    chat::Decoder decoder(config, random);
    decoder.vocabulary.dtype(dtype_of(row.format));
    for (chat::DecoderLayer& layer : decoder.layers) {
        layer.self_attn.dtype(dtype_of(row.format));
        layer.mlp.dtype(dtype_of(row.format));
    }
    return decoder;
}

void quantize(chat::Decoder& decoder, Format format) {
    if (format != Format::Bits8 && format != Format::Bits4) return;
    decoder.vocabulary.quantize(8);
    for (chat::DecoderLayer& layer : decoder.layers) layer.quantize(format == Format::Bits8 ? 8 : 4);
}

class Model {
public:
    static void write(const Case& row, const std::string& path) {
        TensorMap weights;
        for (const Weight& weight : weights_of(row.model))
            weights[weight.name] = Tensor::from(values_of(weight), weight.sizes).dtype(dtype_of(row.format));
        chat::Decoder decoder = empty_decoder(row);
        decoder.load_state_dict(weights);
        quantize(decoder, row.format);
        TensorMap state;
        for (const auto& [name, value] : decoder.state_dict())
            if (!name.starts_with("lm_head.")) state[name] = value; // the head is the embedding
        save_safetensors(path, state);
    }

    /// As in the example, the weights are read where the file has them. It is copied, as llama.cpp's is, not mapped.
    Model(const Case& row, const std::string& path)
        : file_(std::filesystem::file_size(path)), decoder_(empty_decoder(row)),
          cache_(decoder_.new_cache(cache_capacity)) {
        std::ifstream(path, std::ios::binary).read(file_.data(), static_cast<std::streamsize>(file_.size()));
        quantize(decoder_, row.format);
        decoder_.load_state_dict(view_safetensors(file_.data(), file_.size()));
    }

    std::int64_t length() const { return cache_[0].length(); }

    void feed(const std::vector<std::int32_t>& ids, std::int64_t start) {
        for (nn::KVCache& layer : cache_) layer.truncate(start);
        logits_ = decoder_.forward(Tensor::from(ids), cache_);
    }

    Values logits() const { return values_of(logits_); }

private:
    std::vector<char> file_;
    chat::Decoder decoder_;
    chat::Cache cache_;
    Tensor logits_;
};

Job prepare(const Case& row) { return device().is_cpu() ? job_for(row, model_for<Model>(row, ".safetensors")) : Job{}; }

} // namespace

int main() { return serve_nabla(cases(), prepare); }
