// The header of a safetensors file: its length in 8 bytes, then a JSON object that says where each tensor's bytes are.
#pragma once

#include "catalog.hpp"
#include "formats.hpp"
#include "scanner.hpp"
#include "stored_array.hpp"

namespace nabla::detail {

/// The limit of the format's own implementation.
inline constexpr Index max_safetensors_header = 100'000'000;

/// A tensor, or a note of the metadata.
struct SafetensorsEntry {
    const Word& name;
    const Word* note = nullptr;
    StoredArray array = {};
    Index begin = 0, end = 0; ///< counted from the end of the header
};

/// Keeps nothing but the length, and parses the text again for each walk.
template <class Stream = InputStream>
class SafetensorsHeader {
public:
    explicit SafetensorsHeader(Input& input) : input_(input) {}

    Input& input() const { return input_; }

    /// Where the tensors' bytes start.
    Index data() const { return 8 + size_; }

    /// Everything that can be wrong with the file. The other calls rely on it.
    bool check() {
        if (!read_size()) return false;
        const Index available = input_.size() - data();
        Index count = 0, used = 0;
        const bool parsed = walk([&](const SafetensorsEntry& entry) {
            ++count;
            used = std::min(used + (entry.end - entry.begin), available + 1);
            Stream stream{input_, data() + entry.begin};
            // Once more bytes are claimed than there are, they overlap, and are not worth reading again and again.
            return entry.note || used > available || check_elements(stream, entry.array);
        });
        if (!parsed) return false;
        if (used < available) return input_.refuse("it has a gap: no tensor owns ", available - used, " of its bytes");

        Catalog<Stream> catalog(count);
        walk([&](const SafetensorsEntry& entry) {
            const std::uint64_t hash = entry.note ? ~entry.name.hash : entry.name.hash; // the two may share a name
            catalog.add({hash, entry.begin, entry.end, entry.name.position});
            return true;
        });
        return input_.ok() && catalog.check([&](Index position, const char* reason) {
            return input_.refuse(json_word_at<Stream>(input_, 8 + position), reason);
        });
    }

    /// Calls `visit(entry)` for each entry until one gives false.
    template <class Visit>
    bool walk(const Visit& visit) {
        // Behind a plain pointer, so that all walks share the code of one parser.
        return walk(&visit, [](const void* erased, const SafetensorsEntry& entry) -> bool {
            return (*static_cast<const Visit*>(erased))(entry);
        });
    }

    /// The whole of a string that a walk has met.
    Text text_of(const Word& word) { return json_text<Stream>(input_, 8, word); }

private:
    bool read_size() {
        char start[9] = {};
        if (!input_.read(0, start, std::min<Index>(input_.size(), 9))) return false;
        size_ = little_endian(start, 8);
        if (size_ > 0 && size_ <= std::min(max_safetensors_header, input_.size() - 8)) return true;
        const Format format = format_of(input_);
        if (format != Format::Safetensors && (format != Format::Unknown || start[8] != '{'))
            return refuse_format(input_, "a safetensors");
        if (size_ > max_safetensors_header)
            return input_.refuse("its header of ", size_, " bytes is over the limit of ", max_safetensors_header);
        return input_.refuse("it is truncated inside its header of ", size_, " bytes");
    }

    NABLA_NOINLINE bool walk(const void* visitor, bool (*visit)(const void*, const SafetensorsEntry&)) {
        Stream stream{input_, 8};
        Scanner<Stream> scanner(stream, size_);
        const auto note = [&](const Word& key) {
            Word value;
            if (scanner.peek() != '"') return input_.refuse("the metadata under ", key, " is not a string");
            return scanner.json_string(value) && visit(visitor, {key, &value});
        };
        bool has_metadata = false;
        const auto member = [&](const Word& name) {
            if (name.is("__metadata__")) {
                if (std::exchange(has_metadata, true)) return input_.refuse(name, " is a duplicate name");
                return scanner.peek() == 'n' ? scanner.keyword("null") : scanner.object(note);
            }
            const Override<const Word*> subject(input_.subject, &name);
            SafetensorsEntry entry{name};
            return parse_tensor(scanner, entry) && check_offsets(entry) && visit(visitor, entry);
        };
        return scanner.object(member) && scanner.expect_end();
    }

    bool parse_tensor(Scanner<Stream>& scanner, SafetensorsEntry& entry) {
        const auto extent = [&] {
            Index value = 0;
            return scanner.whole_number(value) && entry.array.add_extent(input_, value);
        };
        int seen = 0;
        const bool parsed = scanner.object([&](const Word& key) {
            const int field = key.is("dtype") ? 1 : key.is("shape") ? 2 : key.is("data_offsets") ? 4 : 0;
            if (std::exchange(seen, seen | field) & field) return input_.refuse(key, " is a duplicate name");
            if (field == 0) return scanner.skip_value(2); // as the format's own implementation does
            if (field == 1) return parse_type(scanner, entry.array);
            if (field == 2) return scanner.sequence('[', ']', false, extent);
            return scanner.expect('[') && scanner.whole_number(entry.begin) && scanner.expect(',') &&
                   scanner.whole_number(entry.end) && scanner.expect(']');
        });
        return parsed && (seen == 7 || input_.refuse("it lacks dtype, shape or data_offsets"));
    }

    bool parse_type(Scanner<Stream>& scanner, StoredArray& array) {
        Word name;
        if (!scanner.json_string(name)) return false;
        for (const StoredType& type : stored_types)
            if (name.is(type.name)) array.type = &type;
        return array.type || input_.refuse("dtype ", name, name.is("C64") ? " (complex)" : "", " is not supported");
    }

    bool check_offsets(const SafetensorsEntry& entry) {
        if (entry.end - entry.begin != entry.array.bytes())
            return input_.refuse("shape ", entry.array.extents, " needs ", entry.array.bytes(),
                                 " bytes, and its offsets span ", entry.end - entry.begin);
        const Index missing = entry.end - (input_.size() - data());
        return missing <= 0 || input_.refuse("the file is truncated: this ends ", missing, " bytes past its end");
    }

    Input& input_;
    Index size_ = 0;
};

} // namespace nabla::detail
