// llama.cpp, through its C interface.
#include "cases.hpp"

#include <gguf.h>
#include <llama.h>

namespace {

using namespace bench;

void require(bool holds, const char* action) {
    if (!holds) throw std::runtime_error(std::string("llama.cpp could not ") + action);
}

ggml_type type_of(const Weight& weight, Format format) {
    if (weight.sizes.size() == 1) return GGML_TYPE_F32;
    if (format == Format::F16) return GGML_TYPE_F16;
    if (format == Format::BF16) return GGML_TYPE_BF16;
    return format == Format::Bits8 || weight.is_embedding() ? GGML_TYPE_Q8_0 : GGML_TYPE_Q4_0;
}

/// llama.cpp rotates neighbours in a head, where transformers pairs its two halves.
std::vector<float> with_halves_interleaved(const std::vector<float>& values, std::int64_t columns, std::int64_t head) {
    std::vector<float> result(values.size());
    for (std::int64_t row = 0; row * columns < values.size(); ++row) {
        const std::int64_t i = row % head, source = row - i + i / 2 + i % 2 * (head / 2);
        std::copy_n(&values[source * columns], columns, &result[row * columns]);
    }
    return result;
}

void describe(gguf_context* file, const Architecture& model) {
    gguf_set_val_str(file, "general.architecture", "llama");
    gguf_set_val_str(file, "tokenizer.ggml.model", "none");
    gguf_set_val_u32(file, "llama.vocab_size", model.vocabulary);
    gguf_set_val_u32(file, "llama.context_length", cache_capacity);
    gguf_set_val_u32(file, "llama.block_count", model.layers);
    gguf_set_val_u32(file, "llama.embedding_length", model.width);
    gguf_set_val_u32(file, "llama.feed_forward_length", model.hidden);
    gguf_set_val_u32(file, "llama.attention.head_count", model.heads);
    gguf_set_val_u32(file, "llama.attention.head_count_kv", model.key_heads);
    gguf_set_val_f32(file, "llama.attention.layer_norm_rms_epsilon", norm_epsilon);
    gguf_set_val_f32(file, "llama.rope.freq_base", rotary_base);
}

class Model {
public:
    static void write(const Case& row, const std::string& path) {
        const std::vector<Weight> weights = weights_of(row.model);
        const Owned<gguf_context> file(gguf_init_empty(), gguf_free);
        describe(file.get(), row.model);
        std::size_t bytes = 0;
        for (const Weight& weight : weights)
            bytes += ggml_tensor_overhead() + ggml_row_size(type_of(weight, row.format), numel(weight.sizes)) + 64;
        const Owned<ggml_context> tensors(ggml_init({bytes, nullptr, false}), ggml_free);
        for (const Weight& weight : weights) {
            const std::int64_t columns = weight.sizes.back(), rows = numel(weight.sizes) / columns;
            const auto is = [&](const char* part) { return weight.gguf_name.find(part) != std::string::npos; };
            std::vector<float> values = values_of(weight);
            if (is("attn_q") || is("attn_k")) values = with_halves_interleaved(values, columns, row.model.head_size());
            ggml_tensor* const tensor = ggml_new_tensor_2d(tensors.get(), type_of(weight, row.format), columns, rows);
            ggml_quantize_chunk(tensor->type, values.data(), tensor->data, 0, rows, columns, nullptr);
            gguf_add_tensor(file.get(), ggml_set_name(tensor, weight.gguf_name.c_str()));
        }
        require(gguf_write_to_file(file.get(), path.c_str(), false), "write the model");
    }

    Model(const Case& row, const std::string& path) : vocabulary_(row.model.vocabulary) {
        llama_model_params loading = llama_model_default_params();
        // A mapped file would stay resident beside the repacked weights, and would not count as the process's memory.
        loading.load_mode = LLAMA_LOAD_MODE_NONE;
        model_.reset(llama_model_load_from_file(path.c_str(), loading));
        require(model_ != nullptr, "load the model");
        llama_context_params options = llama_context_default_params();
        options.n_ctx = cache_capacity;
        options.n_batch = options.n_ubatch = prompt_length;
        options.n_outputs_max = 1;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED; // the faster, for one token too
        context_.reset(llama_init_from_model(model_.get(), options));
        require(context_ != nullptr, "make a context");
        batch_.reset(llama_batch_ext_init(context_.get()));
    }

    void set_threads(int threads) { llama_set_n_threads(context_.get(), threads, threads); }

    std::int64_t length() const { return llama_memory_seq_pos_max(llama_get_memory(context_.get()), 0) + 1; }

    void feed(const std::vector<std::int32_t>& ids, llama_pos position) {
        llama_memory_seq_rm(llama_get_memory(context_.get()), 0, position, -1);
        llama_batch_ext_clear(batch_.get());
        for (const std::int32_t id : ids) {
            llama_batch_ext_set_pos(batch_.get(), llama_batch_ext_add_token(batch_.get(), 0, id), &position);
            ++position;
        }
        llama_batch_ext_set_output_logits(batch_.get(), ids.size() - 1, true);
        require(llama_process(context_.get(), LLAMA_PROCESS_TYPE_DECODE, batch_.get()) == 0, "decode");
        logits_ = llama_get_logits_ith(context_.get(), -1);
    }

    Values logits() const { return Values(logits_, logits_ + vocabulary_); }

private:
    template <class T>
    using Owned = std::unique_ptr<T, void (*)(T*)>;

    Owned<llama_model> model_{nullptr, llama_model_free};
    Owned<llama_context> context_{nullptr, llama_free};
    Owned<llama_batch_ext> batch_{nullptr, llama_batch_ext_free};
    std::int64_t vocabulary_;
    const float* logits_ = nullptr;
};

void log_errors(ggml_log_level level, const char* text, void*) {
    if (level == GGML_LOG_LEVEL_ERROR) std::fputs(text, stderr);
}

} // namespace

int main() {
    llama_log_set(log_errors, nullptr);
    llama_backend_init();
    return serve(std::string("llama.cpp of llama-cpp-python " PACKAGE_VERSION "; ") + llama_print_system_info(),
                 cases(), [](const Case& row) {
                     const auto model = model_for<Model>(row, ".gguf");
                     model->set_threads(row.threads);
                     return job_for(row, model);
                 });
}
