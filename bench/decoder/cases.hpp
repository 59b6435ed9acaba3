// Whole decoders of the Llama family with narrow weights, which are random, so that nothing has to be downloaded.
#pragma once

#include "contender.hpp"

#include <cmath>
#include <filesystem>
#include <memory>

namespace bench {

/// The embedding is also the weight of the logits.
struct Architecture {
    std::string name;
    int layers = 0, width = 0, hidden = 0, heads = 0, key_heads = 0, vocabulary = 0;

    int head_size() const { return width / heads; }
    int key_width() const { return key_heads * head_size(); }
};

/// Norms are F32 in all. `Bits4` has 8 bits in the embedding, as llama-quantize chooses for Q4_0 at these widths. For a
/// multiple of 256 it would choose 6 bits, and the two libraries would not read the same number of bytes.
enum class Format : std::uint8_t { F16, BF16, Bits8, Bits4 };

struct Case : Row {
    Architecture model;
    Format format = Format::F16;
    std::string weights_name; ///< the same in rows that have the same weights
    bool is_prompt = false;   ///< otherwise it is the one token after the prompt
};

inline constexpr std::int64_t prompt_length = 128, cache_capacity = 256, group_size = 32;
inline constexpr float rotary_base = 100000, norm_epsilon = 1e-5F;

/// The prompt, and one more.
inline std::vector<std::int32_t> tokens(const Architecture& model) {
    std::mt19937 random(1);
    std::vector<std::int32_t> ids(prompt_length + 1);
    for (std::int32_t& id : ids) id = static_cast<std::int32_t>(random() % static_cast<unsigned>(model.vocabulary));
    return ids;
}

/// A weight by its name in the files of transformers, and in those of llama.cpp.
struct Weight {
    std::string name, gguf_name;
    Sizes sizes;
    unsigned seed = 0;

    bool is_embedding() const { return gguf_name == "token_embd.weight"; }
};

inline std::vector<Weight> weights_of(const Architecture& model) {
    std::vector<Weight> weights;
    const auto add = [&](const std::string& name, const std::string& gguf_name, const Sizes& sizes) {
        weights.push_back({"model." + name + ".weight", gguf_name + ".weight", sizes, unsigned(weights.size())});
    };
    add("embed_tokens", "token_embd", {model.vocabulary, model.width});
    add("norm", "output_norm", {model.width});
    for (int i = 0; i < model.layers; ++i) {
        const std::string layer = "layers." + std::to_string(i), block = "blk." + std::to_string(i);
        add(layer + ".input_layernorm", block + ".attn_norm", {model.width});
        add(layer + ".self_attn.q_proj", block + ".attn_q", {model.width, model.width});
        add(layer + ".self_attn.k_proj", block + ".attn_k", {model.key_width(), model.width});
        add(layer + ".self_attn.v_proj", block + ".attn_v", {model.key_width(), model.width});
        add(layer + ".self_attn.o_proj", block + ".attn_output", {model.width, model.width});
        add(layer + ".post_attention_layernorm", block + ".ffn_norm", {model.width});
        add(layer + ".mlp.gate_proj", block + ".ffn_gate", {model.hidden, model.width});
        add(layer + ".mlp.up_proj", block + ".ffn_up", {model.hidden, model.width});
        add(layer + ".mlp.down_proj", block + ".ffn_down", {model.width, model.hidden});
    }
    return weights;
}

/// Each group of a matrix is a scale of four bits times whole numbers from -8 to 7, with a -8 among them, which F16,
/// BF16 and 4 bits all hold exactly. With arbitrary weights, two correct quantizers to 4 bits would give logits as far
/// apart as those of a wrong model.
inline std::vector<float> values_of(const Weight& weight) {
    std::mt19937_64 random(weight.seed);
    std::vector<float> values(static_cast<std::size_t>(numel(weight.sizes)));
    if (weight.sizes.size() == 1) {
        // With one sign, a token's own logit would dwarf the others, and so loosen the comparison.
        for (float& value : values) {
            const std::uint64_t bits = random();
            value = static_cast<float>(8 + bits % 16) / (bits / 16 % 2 ? 16.0F : -16.0F);
        }
        return values;
    }
    // Embeddings and the results of products are about 1, and a group's values about 50 units.
    const float deviation = weight.is_embedding() ? 1 : 1 / std::sqrt(static_cast<float>(weight.sizes[1]));
    const float unit = std::exp2(std::floor(std::log2(deviation / 50)));
    for (float* group = values.data(); group != values.data() + values.size(); group += group_size) {
        const std::uint64_t bits = random(), codes[] = {random(), random()};
        const float scale = static_cast<float>(8 + bits % 8) * (bits / 8 % 2 ? unit : -unit);
        for (int i = 0; i < group_size; ++i)
            group[i] = scale * static_cast<float>(static_cast<int>(codes[i / 16] >> i % 16 * 4 & 15) - 8);
        group[bits / 16 % group_size] = -8 * scale;
    }
    return values;
}

/// What one token must read: every matrix, and the cache of 16-bit keys and values.
inline double bytes_for_token(const Architecture& model, double bits) {
    double bytes = static_cast<double>(2 * 2 * model.layers * (prompt_length + 1) * model.key_width());
    for (const Weight& weight : weights_of(model)) {
        const double its_bits = weight.is_embedding() ? std::max(bits, 8.5) : bits;
        if (weight.sizes.size() == 2) bytes += static_cast<double>(numel(weight.sizes)) * its_bits / 8;
    }
    return bytes;
}

inline std::vector<Case> cases() {
    const Architecture models[] = {{"SmolLM2-135M", 30, 576, 1536, 9, 3, 49152},
                                   {"5 layers of width 1152", 5, 1152, 4096, 9, 3, 16000},
                                   {"6 layers of width 288", 6, 288, 768, 6, 6, 32000}};
    const struct {
        Format format;
        const char* name;
        double bits, tolerance;
    } formats[] = {{Format::F16, "F16", 16, 0.01},
                   {Format::BF16, "BF16", 16, 0.02},
                   {Format::Bits8, "8 bits", 8.5, 0.06},
                   {Format::Bits4, "4 bits", 4.5, 0.06}};
    std::vector<Case> rows;
    for (const Architecture& model : models) {
        for (const auto& [format, format_name, bits, tolerance] : formats) {
            for (const bool is_prompt : {true, false}) {
                for (const int threads : {1, 2}) {
                    Case row{{}, model, format, model.name + ", " + format_name, is_prompt};
                    row.name = (is_prompt ? "prompt: " : "token: ") + row.weights_name +
                               (threads == 1 ? ", 1 thread" : ", 2 threads");
                    row.threads = threads;
                    row.tolerance = tolerance;
                    row.bytes = is_prompt ? 0 : bytes_for_token(model, bits);
                    row.compares_memory = is_prompt && threads == 2; // no other row needs more
                    rows.push_back(row);
                }
            }
        }
    }
    return rows;
}

/// The model of a row, which is kept for the next rows. `Model::write` makes a file in the row's format, and the
/// constructor loads it. A process that measures memory finds the file there, and so is not charged for making it.
template <class Model>
std::shared_ptr<Model> model_for(const Case& row, const std::string& extension) {
    static std::filesystem::path loaded;
    static std::shared_ptr<Model> model;
    const std::filesystem::path file = std::filesystem::temp_directory_path() / (row.weights_name + extension);
    if (file == loaded) return model;
    if (model) std::filesystem::remove(loaded);
    model.reset();
    if (!std::filesystem::exists(file)) Model::write(row, file.string());
    loaded = file;
    return model = std::make_shared<Model>(row, file.string());
}

/// `model->feed(ids, start)` forgets the tokens from `start` on, and computes the logits after the last of `ids`.
template <class Model>
Job job_for(const Case& row, const std::shared_ptr<Model>& model) {
    const std::vector<std::int32_t> all = tokens(row.model), prompt(all.begin(), all.end() - 1), next = {all.back()};
    if (!row.is_prompt && model->length() == 0) model->feed(prompt, 0);
    const auto run = [model, ids = row.is_prompt ? prompt : next, start = row.is_prompt ? 0 : prompt_length] {
        model->feed(ids, start);
    };
    return {run, [=] {
                run();
                return model->logits();
            }};
}

} // namespace bench
