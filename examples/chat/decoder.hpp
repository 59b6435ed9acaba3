// A decoder in the style of Llama (Touvron et al., "LLaMA: open and efficient foundation language models", 2023). Its
// members have the names of LlamaForCausalLM in the transformers package, so published weights load as they are.
// The weights may be F32, F16, BF16 or quantized. Activations are always F32.
#pragma once

#include "nablatensor.hpp"

#include <vector>

namespace chat {

using namespace nabla;

struct Config {
    int vocabulary = 0;
    int width = 0;     ///< of the vector that stands for a token
    int mlp_width = 0; ///< inside the feed-forward network
    int layers = 0;
    int heads = 0;
    int key_heads = 0; ///< a divisor of `heads`: several queries share a key and a value, so the cache is smaller
    int head_width = 0;
    int context = 0; ///< the most tokens that the model was trained to see
    double norm_eps = 1e-5;
    double rope_base = 10000;
    bool is_tied = true; ///< whether the embeddings are also the weights of the head
};

/// The last `count` rows.
inline Var last_rows(const Var& x, std::int64_t count) {
    return count == x.size(0) ? x : x.slice(0, x.size(0) - count, x.size(0));
}

struct SelfAttention : nn::Module {
    nn::Linear q_proj, k_proj, v_proj, o_proj;
    int head_width;
    nn::RopeOptions rope;

    SelfAttention(const Config& c, Random& random)
        : q_proj(c.width, c.heads * c.head_width, random, false),
          k_proj(c.width, c.key_heads * c.head_width, random, false),
          v_proj(c.width, c.key_heads * c.head_width, random, false),
          o_proj(c.heads * c.head_width, c.width, random, false), head_width(c.head_width),
          rope(nn::RopeOptions().base(c.rope_base)) {}

    void members(nn::Members& add) override {
        add("q_proj", q_proj)("k_proj", k_proj)("v_proj", v_proj)("o_proj", o_proj);
    }

    /// Every token of `x` adds its key and value to the cache. Only the last `outputs` tokens ask a query.
    Var forward(const Var& x, nn::KVCache& cache, std::int64_t outputs) const {
        const Var k = nn::rope(split_heads(k_proj(x)), cache.length(), rope), v = split_heads(v_proj(x));
        const auto [keys, values] = cache.append(k.dtype(DType::F16), v.dtype(DType::F16));
        const Var q = nn::rope(split_heads(q_proj(last_rows(x, outputs))), cache.length() - outputs, rope);
        return o_proj(nn::attention(q, keys, values, true).transpose(0, 1).reshape(outputs, -1));
    }

    /// From (tokens, heads * head_width) to (heads, tokens, head_width), as a view.
    Var split_heads(const Var& x) const { return x.reshape(x.size(0), -1, head_width).transpose(0, 1); }
};

/// SwiGLU (Shazeer, "GLU variants improve transformer", 2020).
struct FeedForward : nn::Module {
    nn::Linear gate_proj, up_proj, down_proj;

    FeedForward(const Config& c, Random& random)
        : gate_proj(c.width, c.mlp_width, random, false), up_proj(c.width, c.mlp_width, random, false),
          down_proj(c.mlp_width, c.width, random, false) {}

    void members(nn::Members& add) override { add("gate_proj", gate_proj)("up_proj", up_proj)("down_proj", down_proj); }

    Var forward(const Var& x) const {
        const Var gated = gate_proj(x).silu() * up_proj(x); // on a line of its own, so that the factors are freed here
        return down_proj(gated);
    }
};

struct DecoderLayer : nn::Module {
    nn::RMSNorm input_layernorm, post_attention_layernorm;
    SelfAttention self_attn;
    FeedForward mlp;

    DecoderLayer(const Config& c, Random& random)
        : input_layernorm(c.width, c.norm_eps), post_attention_layernorm(c.width, c.norm_eps), self_attn(c, random),
          mlp(c, random) {}

    void members(nn::Members& add) override {
        add("input_layernorm", input_layernorm)("self_attn", self_attn);
        add("post_attention_layernorm", post_attention_layernorm)("mlp", mlp);
    }

    Var forward(Var x, nn::KVCache& cache, std::int64_t outputs) const {
        x = self_attn.forward(input_layernorm(x), cache, outputs) + last_rows(x, outputs);
        return mlp.forward(post_attention_layernorm(x)) + x;
    }
};

/// The way from tokens to vectors, and back. The two may share their matrix.
struct Vocabulary : nn::Module {
    nn::Embedding embed_tokens;
    nn::Linear lm_head;

    Vocabulary(const Config& c, Random& random)
        : embed_tokens(c.vocabulary, c.width, random), lm_head(c.width, c.is_tied ? 1 : c.vocabulary, random, false) {
        if (c.is_tied) lm_head.weight = embed_tokens.weight; // in place of the one row that it was made with
    }

    void members(nn::Members& add) override { add("model.embed_tokens", embed_tokens)("lm_head", lm_head); }
};

/// What the decoder remembers of a text: the keys and values of each layer.
using Cache = std::vector<nn::KVCache>;

struct Decoder : nn::Module {
    Vocabulary vocabulary;
    std::vector<DecoderLayer> layers;
    nn::RMSNorm norm;

    Decoder(const Config& c, Random& random) : vocabulary(c, random), norm(c.width, c.norm_eps) {
        for (int i = 0; i < c.layers; ++i) layers.emplace_back(c, random);
    }

    void members(nn::Members& add) override {
        vocabulary.members(add);
        add("model.layers", layers)("model.norm", norm);
    }

    /// An empty cache with room for `tokens`.
    Cache new_cache(std::int64_t tokens) const { return Cache(layers.size(), nn::KVCache(tokens)); }

    /// Reads the tokens `ids`, which follow those in the cache. For each of the last `outputs` of them it gives the
    /// logits of the next token, so the result is (outputs, vocabulary).
    Tensor forward(const Tensor& ids, Cache& cache, std::int64_t outputs = 1) const {
        const NoGrad inference;
        Var x = vocabulary.embed_tokens(ids).f32();
        const std::int64_t tokens = x.size(0);
        // A layer needs all tokens of the one before it. Nothing follows the last layer but the head.
        for (std::size_t i = 0; i < layers.size(); ++i)
            x = layers[i].forward(std::move(x), cache[i], i + 1 < layers.size() ? tokens : outputs);
        return vocabulary.lm_head(norm(x)).value();
    }
};

} // namespace chat
