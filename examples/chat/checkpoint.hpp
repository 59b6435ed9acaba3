// Making a decoder from a published config.json and model.safetensors, with no second copy of the weights.
#pragma once

#include "decoder.hpp"
#include "json_file.hpp"

#include <cerrno>
#include <cstring>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

namespace chat {

inline Config read_config(const Json& file) {
    if (!file.contains("model_type")) throw Error("there is no model_type");
    require_setting(file, "model_type", "llama");
    require_setting(file, "hidden_act", "silu");
    for (const char* const name : {"attention_bias", "mlp_bias", "rope_interleaved"})
        require_setting(file, name, false);
    for (const char* const name : {"rope_scaling", "quantization_config"}) require_setting(file, name, nullptr);
    // Version 5 of transformers has moved these settings into an object of their own.
    const Json& rope = file.contains("rope_parameters") ? file.at("rope_parameters") : file;
    require_setting(rope, "rope_type", "default");
    require_setting(rope, "partial_rotary_factor", 1);

    const auto size = [&](const std::string& name, int most, int otherwise = 0) {
        const Json value = file.value(name, Json());
        if (value.is_null() && otherwise > 0) return otherwise;
        if (!value.is_number_integer() || value < 1 || value > most)
            throw Error(name + " must be a whole number from 1 to " + std::to_string(most) + ", not " + value.dump());
        return value.get<int>();
    };
    Config c;
    c.vocabulary = size("vocab_size", 1 << 24);
    c.width = size("hidden_size", 1 << 20);
    c.mlp_width = size("intermediate_size", 1 << 20);
    c.layers = size("num_hidden_layers", 1 << 10);
    c.heads = size("num_attention_heads", 1 << 10);
    c.key_heads = size("num_key_value_heads", 1 << 10, c.heads);
    c.head_width = size("head_dim", 1 << 20, c.width / c.heads);
    c.context = size("max_position_embeddings", 1 << 30);
    c.norm_eps = file.value("rms_norm_eps", 1e-6);
    c.rope_base = rope.value("rope_theta", 10000.0);
    c.is_tied = file.value("tie_word_embeddings", false);
    if (c.heads % c.key_heads != 0) throw Error("num_key_value_heads must divide num_attention_heads");
    return c;
}

/// The tokens with which the model ends its answer. The file names one, several or none.
inline std::vector<int> read_end_tokens(const Json& file) {
    const Json ends = file.value("eos_token_id", Json());
    return {ends.begin(), ends.end()}; // to iterate over a number gives that number, and over null nothing
}

/// A file that is read as memory. Only the pages that are touched are loaded.
class MappedFile {
public:
    explicit MappedFile(const std::string& path) {
        const int file = open(path.c_str(), O_RDONLY);
        if (file < 0) throw IoError("cannot open " + path + ": " + std::strerror(errno));
        struct stat status {};
        if (fstat(file, &status) == 0) size_ = static_cast<std::size_t>(status.st_size);
        data_ = mmap(nullptr, size_, PROT_READ, MAP_PRIVATE, file, 0);
        close(file);
        if (data_ == MAP_FAILED) throw IoError("cannot map " + path + (size_ == 0 ? ": it is empty" : " into memory"));
    }
    MappedFile(const MappedFile&) = delete;
    MappedFile& operator=(const MappedFile&) = delete;
    ~MappedFile() { munmap(data_, size_); }

    [[nodiscard]] const void* data() const { return data_; }
    [[nodiscard]] std::size_t size() const { return size_; }

    /// Gives the pages back to the system. One that is touched later is loaded again.
    void release_pages() const { madvise(data_, size_, MADV_DONTNEED); }

private:
    void* data_ = nullptr;
    std::size_t size_ = 0;
};

/// A decoder that shares these weights, and neither copies nor reads the matrices among them.
inline Decoder decoder_with(const Config& config, const TensorMap& weights) {
    const DType dtype = weights.at("model.embed_tokens.weight").dtype();
    for (const auto& [name, weight] : weights)
        if (weight.rank() == 2 && weight.dtype() != dtype) throw Error(name + " has another dtype than the embeddings");

    const nn::NoInit no_init; // the layers draw no weights, and may borrow those that they are given
    Random random(0);
    Decoder decoder(config, random);
    // Loading converts each weight to the dtype of its layer. The norms are small, and stay F32 like the activations.
    decoder.vocabulary.dtype(dtype);
    for (DecoderLayer& layer : decoder.layers) {
        layer.self_attn.dtype(dtype);
        layer.mlp.dtype(dtype);
    }
    decoder.load_state_dict(weights);
    return decoder;
}

inline Decoder load_decoder(const Config& config, const std::string& path) {
    return decoder_with(config, load_safetensors(path));
}

/// It quantizes a part at a time, so that the whole file is never in memory.
inline Decoder load_quantized_decoder(const Config& config, const std::string& path, int bits) {
    const MappedFile file(path);
    const Result<TensorMap> contents = try_view_safetensors(file.data(), file.size());
    if (!contents) throw IoError(path + ": " + contents.error());
    TensorMap weights = contents.value();
    for (auto& [name, weight] : weights) {
        if (weight.rank() == 2) continue;
        weight = weight.clone(); // a norm's weight is not quantized, and must outlive the mapping
        file.release_pages();    // to read a few bytes, the system may have loaded megabytes around them
    }
    Decoder decoder = decoder_with(config, weights);

    // The largest part comes first, while little else takes memory. Its errors go straight into the logits, so it
    // always gets 8 bits.
    decoder.vocabulary.quantize(8);
    for (DecoderLayer& layer : decoder.layers) {
        file.release_pages();
        layer.quantize(bits);
    }
    return decoder;
}

} // namespace chat
