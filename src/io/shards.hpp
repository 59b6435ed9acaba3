// A model in several safetensors files, with a JSON index whose "weight_map" names the file of each tensor.
#pragma once

#include "../tensor/tensor_map.hpp"
#include "safetensors_header.hpp"

#ifndef NABLA_NO_IO

namespace nabla::detail {

/// Whether a path stays below the folder that it starts from, on every system. Only the text counts: a link in the
/// folder may lead anywhere, as those in the cache of Hugging Face do.
NABLA_LAZY bool stays_in_folder(std::string_view name) {
    if (name.empty() || name[0] == '/' || name[0] == '\\' || name.find(':') != std::string_view::npos) return false;
    while (!name.empty()) {
        const std::string_view part = name.substr(0, name.find_first_of("/\\"));
        // Windows ignores dots and spaces at the end of a name.
        if (part.size() > 1 && part.find_first_not_of(". ") == std::string_view::npos) return false;
        name.remove_prefix(std::min(part.size() + 1, name.size()));
    }
    return true;
}

/// Whatever is wrong with a shard becomes the failure of the index's input.
template <class Lazy = void>
class Shards {
public:
    using Header = SafetensorsHeader<std::conditional_t<true, InputStream, Lazy>>;

    explicit Shards(Input& index) : index_(index) {}

    /// Everything that can be wrong with the index and its shards. The other calls rely on it.
    bool check() {
        if (!read_index()) return false;
        TextMap found;
        for_each([&](Header& header, const Text& shard) {
            header.walk([&](const SafetensorsEntry& entry) {
                if (entry.note) return true;
                const Text name = header.text_of(entry.name);
                return !provides(shard, name) || found.emplace(name, {}).second ||
                       index_.refuse("tensor ", entry.name, " is in two shards, and the index names neither");
            });
        });
        for (const auto& [name, shard] : shard_of_)
            if (!found.contains(name)) return index_.refuse("tensor ", Word::of(name), " is not in ", Word::of(shard));
        return index_.ok();
    }

    /// Calls `visit(header, name)` for each shard, once its header has been checked.
    template <class Visit>
    void for_each(const Visit& visit) {
        for (auto shard = shards_.begin(); shard != shards_.end() && index_.ok(); ++shard) {
            const Path path = index_.path().beside(shard->first);
            Input input(path);
            Header header(input);
            if (header.check()) visit(header, shard->first);
            if (!input.ok()) index_.fail_with(input.failure());
        }
    }

    /// Whether a tensor of this shard belongs to the model: it does unless the index names another shard for it.
    bool provides(std::string_view shard, std::string_view name) const {
        const auto listed = shard_of_.find(name);
        return listed == shard_of_.end() || listed->second == shard;
    }

private:
    bool read_index() {
        if (index_.size() > max_safetensors_header)
            return index_.refuse("an index of ", index_.size(), " bytes is over the limit of ", max_safetensors_header);
        InputStream stream{index_, 0};
        Scanner<InputStream> scanner(stream, index_.size(), "the index of shards");
        const auto tensor = [&](const Word& name) {
            Word file;
            if (!scanner.json_string(file)) return false;
            const Text shard = json_text<Lazy>(index_, 0, file);
            if (!stays_in_folder(shard)) return index_.refuse("shard ", file, " must lie in the folder of the index");
            shards_.emplace(shard, {});
            return shard_of_.emplace(json_text<Lazy>(index_, 0, name), shard).second ||
                   index_.refuse(name, " is a duplicate name");
        };
        bool has_map = false;
        const auto member = [&](const Word& key) {
            if (!key.is("weight_map")) return scanner.skip_value(1);
            return std::exchange(has_map, true) ? index_.refuse(key, " is a duplicate name") : scanner.object(tensor);
        };
        if (!scanner.object(member) || !scanner.expect_end()) return false;
        return has_map || index_.refuse("it is JSON, but no index of shards: it lacks a \"weight_map\"");
    }

    Input& index_;
    TextMap shard_of_; ///< for the name of each tensor
    TextMap shards_;   ///< only the keys count
};

} // namespace nabla::detail

#endif
