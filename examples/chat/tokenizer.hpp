// A tokenizer that reads the tokenizer.json of a model with byte-level byte-pair encoding (Sennrich et al., "Neural
// machine translation of rare words with subword units", 2016; Radford et al., "Language models are unsupervised
// multitask learners", 2019). A text is cut at its special tokens, and then into words. A word starts as a token for
// each of its bytes, and neighbours are merged by rules that were learned with the vocabulary.
#pragma once

#include "json_file.hpp"
#include "unicode.hpp"

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <queue>
#include <unordered_map>
#include <vector>

namespace chat {

using Token = std::int32_t;
using Tokens = std::vector<Token>;

class Tokenizer {
public:
    explicit Tokenizer(const Json& file) {
        require_setting(file, "normalizer", nullptr);
        require_setting(file.at("decoder"), "type", "ByteLevel");
        require_setting(file.value("post_processor", Json()), "type", "ByteLevel");
        read_word_patterns(file.at("pre_tokenizer"));
        read_vocabulary(file.at("model"), file.at("added_tokens"));
        read_merges(file.at("model"));
    }

    [[nodiscard]] Tokens encode(std::string_view text) const {
        if (!is_utf8(text)) throw std::runtime_error("the text is not valid UTF-8");
        Tokens tokens;
        std::size_t start = 0;
        for (std::size_t at = 0; at < text.size();) {
            const Token special = special_at_start(text.substr(at));
            if (special == none) {
                ++at;
                continue;
            }
            add_words(text.substr(start, at - start), 0, tokens);
            tokens.push_back(special);
            start = at += bytes_of(special).size();
        }
        add_words(text.substr(start), 0, tokens);
        return tokens;
    }

    /// They may begin or end in the middle of a character. A model may have spare tokens, which have no bytes.
    [[nodiscard]] std::string_view bytes_of(Token token) const {
        return token < size() ? bytes_[static_cast<std::size_t>(token)] : std::string_view();
    }

    [[nodiscard]] Token size() const { return static_cast<Token>(bytes_.size()); }

    [[nodiscard]] bool is_special(std::string_view text) const {
        return std::any_of(specials_.begin(), specials_.end(), [&](Token token) { return bytes_of(token) == text; });
    }

private:
    static constexpr Token none = -1;

    struct Merge {
        int rank; ///< the lowest applies first
        Token result;
    };

    static std::int64_t pair_key(Token left, Token right) { return left * (std::int64_t{1} << 32) + right; }

    /// The longest special token that `text` starts with, or `none`.
    Token special_at_start(std::string_view text) const {
        for (const Token token : specials_)
            if (const std::string_view special = bytes_of(token); text.substr(0, special.size()) == special)
                return token;
        return none;
    }

    /// Each pattern cuts the pieces that the one before it has made.
    void add_words(std::string_view text, std::size_t stage, Tokens& tokens) const {
        if (stage == patterns_.size()) return add_word(text, tokens);
        for (const std::string_view piece : patterns_[stage].matches(text)) add_words(piece, stage + 1, tokens);
    }

    /// Applies the merge of the lowest rank, the leftmost first, until none is left. The word is a linked list and the
    /// candidates wait in a heap, so that a word of n bytes takes n log n steps.
    void add_word(std::string_view word, Tokens& tokens) const {
        struct Link {
            Token token;
            std::size_t previous, next;
        };
        // A link without a token stands at each end. A byte that the vocabulary lacks is dropped, as the tokenizers
        // package drops it.
        std::vector<Link> links{{none, 0, 1}};
        for (const char byte : word)
            if (const Token token = byte_tokens_[static_cast<unsigned char>(byte)]; token != none)
                links.push_back({token, links.size() - 1, links.size() + 1});
        links.push_back({none, links.size() - 1, 0});

        using Candidate = std::pair<int, std::size_t>; // a rank, and the left link of the pair
        std::priority_queue<Candidate, std::vector<Candidate>, std::greater<>> candidates;
        const auto merge_at = [&](std::size_t at) {
            return merges_.find(pair_key(links[at].token, links[links[at].next].token));
        };
        const auto consider = [&](std::size_t at) {
            if (const auto merge = merge_at(at); merge != merges_.end()) candidates.emplace(merge->second.rank, at);
        };
        for (std::size_t at = 0; at < links.size(); ++at) consider(at);

        while (!candidates.empty()) {
            const auto [rank, at] = candidates.top();
            candidates.pop();
            const auto merge = merge_at(at);
            if (merge == merges_.end() || merge->second.rank != rank) continue; // an earlier merge has changed the pair
            Link &left = links[at], &right = links[left.next];
            left.token = merge->second.result;
            right.token = none;
            left.next = right.next;
            links[right.next].previous = at;
            consider(left.previous);
            consider(at);
        }
        for (const Link& link : links)
            if (link.token != none) tokens.push_back(link.token);
    }

    void read_word_patterns(const Json& pre_tokenizer) {
        const Json steps = pre_tokenizer.value("pretokenizers", Json::array({pre_tokenizer}));
        for (std::size_t i = 0; i + 1 < steps.size(); ++i) {
            require_setting(steps[i], "type", "Digits");
            patterns_.emplace_back(steps[i].at("individual_digits") ? R"(\p{N}|\P{N}+)" : R"(\p{N}+|\P{N}+)");
        }
        const Json& last = steps.at(steps.size() - 1);
        require_setting(last, "type", "ByteLevel");
        require_setting(last, "add_prefix_space", false);
        require_setting(last, "use_regex", true);
        // GPT-2's words: an English contraction; a run of letters, of numbers or of other signs, with the space before
        // it; white space, but for the last one before a word.
        patterns_.emplace_back(R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)");
    }

    void read_vocabulary(const Json& model, const Json& added) {
        require_setting(model, "type", "BPE");
        for (const char* const name : {"unk_token", "dropout"}) require_setting(model, name, nullptr);
        for (const char* const name : {"continuing_subword_prefix", "end_of_word_suffix"})
            require_setting(model, name, "");
        for (const char* const name : {"byte_fallback", "ignore_merges"}) require_setting(model, name, false);

        // The file spells each byte as a visible character: as itself if Latin-1 shows it, or else as the next free
        // character from U+0100 on. So a space is U+0120.
        std::map<char32_t, char> byte_of;
        for (char32_t byte = 0, spare = 0x100; byte < 256; ++byte) {
            const bool is_visible = (byte > ' ' && byte < 0x7f) || (byte > 0xa0 && byte != 0xad);
            byte_of[is_visible ? byte : spare++] = static_cast<char>(byte);
        }

        const Json& vocabulary = model.at("vocab");
        const auto set_bytes = [&](const Json& id, std::string bytes) {
            if (!id.is_number_unsigned() || id >= vocabulary.size() + added.size() || bytes.empty())
                throw std::runtime_error("the token " + id.dump() + " is out of range, or empty");
            bytes_.resize(std::max(bytes_.size(), id.get<std::size_t>() + 1));
            bytes_[id.get<std::size_t>()] = std::move(bytes);
        };
        byte_tokens_.fill(none);
        for (const auto& entry : vocabulary.items()) {
            std::string bytes;
            for (const char32_t letter : code_points(entry.key()))
                if (const auto found = byte_of.find(letter); found != byte_of.end()) bytes += found->second;
            if (bytes.size() == 1) byte_tokens_[static_cast<unsigned char>(bytes[0])] = entry.value();
            set_bytes(entry.value(), bytes.empty() ? entry.key() : bytes);
        }
        for (const Json& token : added) {
            for (const char* const name : {"single_word", "lstrip", "rstrip"}) require_setting(token, name, false);
            set_bytes(token.at("id"), token.at("content"));
            specials_.push_back(token.at("id"));
        }
        std::sort(specials_.begin(), specials_.end(),
                  [&](Token a, Token b) { return bytes_of(a).size() > bytes_of(b).size(); });
    }

    void read_merges(const Json& model) {
        const Json& vocabulary = model.at("vocab");
        int rank = 0;
        for (const Json& rule : model.at("merges")) {
            // Older files have "a b", and newer ones ["a", "b"].
            const std::string text = rule.is_string()
                                         ? rule.get<std::string>()
                                         : rule.at(0).get<std::string>() + ' ' + rule.at(1).get<std::string>();
            const std::size_t space = text.find(' ');
            const std::string left = text.substr(0, space), right = text.substr(space + 1);
            merges_[pair_key(vocabulary.at(left), vocabulary.at(right))] = {rank++, vocabulary.at(left + right)};
        }
    }

    std::vector<std::string> bytes_; ///< of each token
    std::array<Token, 256> byte_tokens_{};
    Tokens specials_; ///< the longest first
    std::unordered_map<std::int64_t, Merge> merges_;
    std::vector<Pattern> patterns_;
};

inline Tokenizer load_tokenizer(const std::string& folder) {
    return read_json(folder + "/tokenizer.json", [](const Json& file) { return Tokenizer(file); });
}

} // namespace chat
