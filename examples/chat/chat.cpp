// Answers a prompt with a language model, from the config.json, model.safetensors and tokenizer.json of
// HuggingFaceTB/SmolLM2-135M-Instruct as they are published. It always takes the likeliest token.
#include "checkpoint.hpp"
#include "tokenizer.hpp"

#include <charconv>
#include <chrono>
#include <iomanip>
#include <iostream>

#include <sys/resource.h>
#ifdef __GLIBC__
#include <malloc.h>
#endif

using namespace chat;

namespace {

const char* const usage = R"(usage: chat FOLDER "PROMPT" [OPTION...]
  FOLDER        has config.json, model.safetensors and tokenizer.json
  --bits 8|4    quantize the weights while loading them; the embeddings always get 8 bits
  --tokens N    stop after N tokens; the default is 256
  --raw         continue the prompt, and do not answer it as a message
  --perplexity  print the perplexity of the prompt, and generate nothing
  --dump FILE   save the tokens and the logits of each step as safetensors
  --            what follows is no option)";

struct Options {
    std::string folder, prompt, dump;
    int bits = 0, tokens = 256;
    bool is_raw = false, wants_perplexity = false;
};

Options parse_options(const std::vector<std::string>& arguments) {
    Options options;
    std::vector<std::string> plain;
    bool takes_options = true;
    for (std::size_t i = 0; i < arguments.size(); ++i) {
        const std::string& argument = arguments[i];
        const auto value = [&] {
            if (++i == arguments.size()) throw Error(argument + " needs a value");
            return arguments[i];
        };
        const auto number = [&] {
            const std::string text = value();
            int result = 0;
            const char* const end = text.data() + text.size();
            if (std::from_chars(text.data(), end, result).ptr != end || result < 1)
                throw Error(argument + " needs a positive whole number");
            return result;
        };
        if (!takes_options || argument.rfind("--", 0) != 0) plain.push_back(argument);
        else if (argument == "--") takes_options = false;
        else if (argument == "--bits") options.bits = number();
        else if (argument == "--tokens") options.tokens = number();
        else if (argument == "--raw") options.is_raw = true;
        else if (argument == "--perplexity") options.is_raw = options.wants_perplexity = true;
        else if (argument == "--dump") options.dump = value();
        else throw Error("there is no option " + argument + '\n' + usage);
    }
    if (plain.size() != 2) throw Error(std::string("give a folder, and one prompt in quotes\n") + usage);
    if (options.bits != 0 && options.bits != 8 && options.bits != 4) throw Error("--bits must be 8 or 4");
    options.folder = plain[0];
    options.prompt = plain[1];
    if (options.prompt.empty()) throw Error("the prompt is empty");
    return options;
}

/// A conversation as SmolLM2 was trained to see one, up to where its own turn begins.
std::string as_conversation(const std::string& message, const Tokenizer& tokenizer) {
    if (!tokenizer.is_special("<|im_start|>") || !tokenizer.is_special("<|im_end|>"))
        throw Error("this model does not mark messages with <|im_start|> and <|im_end|>; use --raw");
    return "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
           "<|im_start|>user\n" +
           message + "<|im_end|>\n<|im_start|>assistant\n";
}

/// A long text is read this many tokens at a time, which bounds the memory of the activations.
constexpr std::int64_t batch = 256;

double seconds() { return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count(); }

void report_speed(const char* what, std::int64_t tokens, double time) {
    std::cerr << what << ": " << tokens << " tokens, " << static_cast<double>(tokens) / time << " a second\n";
}

double peak_memory_in_mib() {
    rusage resources{};
    getrusage(RUSAGE_SELF, &resources);
#ifdef __APPLE__
    resources.ru_maxrss /= 1024; // it counts bytes, where the others count KiB
#endif
    return static_cast<double>(resources.ru_maxrss) / 1024;
}

/// Prints up to `most` tokens that follow the prompt, each as soon as it is known.
void generate(const Decoder& decoder, const Tokenizer& tokenizer, const Tensor& prompt, std::int64_t most,
              const std::vector<int>& end_tokens, const std::string& dump) {
    const std::int64_t length = prompt.size(0);
    Cache cache = decoder.new_cache(length + most);
    const double start = seconds();
    Tensor logits;
    for (std::int64_t at = 0; at < length; at += batch)
        logits = decoder.forward(prompt.slice(0, at, std::min(at + batch, length)), cache);
    const double prompt_end = seconds();

    Tokens answer;
    std::vector<Tensor> all_logits;
    Utf8Stream stream;
    std::int64_t steps = 0;
    for (;; ++steps) {
        const auto token = static_cast<Token>(logits.argmax().item());
        if (!std::isfinite(logits.at({0, token}))) throw Error("the logits are not finite");
        answer.push_back(token);
        if (!dump.empty()) all_logits.push_back(logits);
        if (std::count(end_tokens.begin(), end_tokens.end(), token) > 0) break;
        std::cout << stream.add(tokenizer.bytes_of(token)) << std::flush;
        if (steps + 1 == most) break;
        logits = decoder.forward(Tensor::from(Tokens{token}), cache);
    }
    const double end = seconds();
    std::cout << stream.end() << '\n';

    report_speed("\nprompt", length, prompt_end - start);
    if (steps > 0) report_speed("generation", steps, end - prompt_end);
    if (!dump.empty())
        save_safetensors(dump,
                         {{"prompt", prompt}, {"answer", Tensor::from(answer)}, {"logits", concat(all_logits, 0)}});
}

/// How surprised the model is by each token after the first: as much as by a fair choice among this many.
double perplexity(const Decoder& decoder, const Tensor& text) {
    const std::int64_t count = text.size(0) - 1;
    if (count == 0) throw Error("a perplexity needs at least two tokens");
    Cache cache = decoder.new_cache(count);
    double loss = 0;
    for (std::int64_t at = 0; at < count; at += batch) {
        const std::int64_t size = std::min(batch, count - at);
        const Tensor logits = decoder.forward(text.slice(0, at, at + size), cache, size);
        loss += nn::cross_entropy(logits, text.slice(0, at + 1, at + 1 + size)).item() * static_cast<double>(size);
    }
    return std::exp(loss / static_cast<double>(count));
}

} // namespace

int main(int argc, char** argv) try {
    const Options options = parse_options({argv + 1, argv + argc});
    const Config config = read_json(options.folder + "/config.json", read_config);
    const std::vector<int> end_tokens = read_json(options.folder + "/config.json", read_end_tokens);
    const Tokenizer tokenizer = load_tokenizer(options.folder);
#ifdef __GLIBC__
    malloc_trim(0); // by itself, glibc keeps the megabytes that the parsed JSON took
#endif
    if (tokenizer.size() > config.vocabulary)
        throw Error("tokenizer.json has more tokens than config.json's vocab_size");

    const Tokens tokens =
        tokenizer.encode(options.is_raw ? options.prompt : as_conversation(options.prompt, tokenizer));
    const std::int64_t room = config.context - static_cast<std::int64_t>(tokens.size());
    if (tokens.empty()) throw Error("the vocabulary has no token for the prompt");
    if (room < 1)
        throw Error("the prompt has " + std::to_string(tokens.size()) +
                    " tokens, and must be shorter than the model's context of " + std::to_string(config.context));

    const std::string weights = options.folder + "/model.safetensors";
    const Decoder decoder =
        options.bits == 0 ? load_decoder(config, weights) : load_quantized_decoder(config, weights, options.bits);
    const Tensor prompt = Tensor::from(tokens);
    std::cerr << std::fixed << std::setprecision(1);
    if (options.wants_perplexity) std::cout << perplexity(decoder, prompt) << '\n';
    else generate(decoder, tokenizer, prompt, std::min<std::int64_t>(options.tokens, room), end_tokens, options.dump);
    std::cerr << "peak memory: " << peak_memory_in_mib() << " MiB\n";
    return 0;
} catch (const std::exception& error) {
    std::cerr << "chat: " << error.what() << '\n';
    return 1;
}
