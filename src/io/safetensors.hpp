// Loading, borrowing and saving the tensors and the metadata of a safetensors file.
#pragma once

#include "../tensor/tensor_map.hpp"
#include "output.hpp"
#include "safetensors_header.hpp"
#include "shards.hpp"

namespace nabla {
namespace detail {

NABLA_LAZY TensorMap read_safetensors(Input& input, bool borrows) {
    SafetensorsHeader<> header(input);
    TensorMap tensors;
    const auto tensor_of = [&](const StoredArray& array, Index position) {
        const char* const place = borrows ? input.memory() + position : nullptr;
        if (!place || !array.is_as_in_memory() || reinterpret_cast<std::uintptr_t>(place) % array.type->size != 0) {
            InputStream stream{input, position};
            return read_elements(stream, array);
        }
        Tensor result = new_tensor(array.extents, array.type->dtype, 0);
        Access::body(result)->data = const_cast<char*>(place);
        Access::body(result)->borrowed = true;
        return result;
    };
    if (!header.check()) return tensors;
    header.walk([&](const SafetensorsEntry& entry) {
        if (!entry.note)
            tensors.emplace(header.text_of(entry.name), tensor_of(entry.array, header.data() + entry.begin));
        return input.ok();
    });
    return tensors;
}
NABLA_COMPILED_ONCE(TensorMap read_safetensors(Input&, bool));

template <class Header>
void add_notes(Header& header, TextMap& metadata) {
    header.walk([&](const SafetensorsEntry& entry) {
        if (entry.note) metadata.emplace(header.text_of(entry.name), header.text_of(*entry.note));
        return header.input().ok();
    });
}

NABLA_LAZY TextMap read_safetensors_metadata(Input& input) {
    SafetensorsHeader<> header(input);
    TextMap metadata;
    if (header.check()) add_notes(header, metadata);
    return metadata;
}
NABLA_COMPILED_ONCE(TextMap read_safetensors_metadata(Input&));

#ifndef NABLA_NO_IO

/// From one file, or from the shards that it is the index of.
NABLA_LAZY TensorMap read_model(Input& input) {
    if (format_of(input) != Format::Json) return read_safetensors(input, false);
    Shards<> shards(input);
    TensorMap tensors;
    if (!shards.check()) return tensors;
    shards.for_each([&](auto& header, const Text& shard) {
        header.walk([&](const SafetensorsEntry& entry) {
            const Text name = header.text_of(entry.name);
            InputStream stream{header.input(), header.data() + entry.begin};
            if (!entry.note && shards.provides(shard, name)) tensors.emplace(name, read_elements(stream, entry.array));
            return stream.input.ok();
        });
    });
    return tensors;
}
NABLA_COMPILED_ONCE(TensorMap read_model(Input&));

NABLA_LAZY TextMap read_model_metadata(Input& input) {
    if (format_of(input) != Format::Json) return read_safetensors_metadata(input);
    Shards<> shards(input);
    TextMap metadata;
    if (shards.check()) shards.for_each([&](auto& header, const Text&) { add_notes(header, metadata); });
    return metadata;
}
NABLA_COMPILED_ONCE(TextMap read_model_metadata(Input&));

/// The widest elements first, so that every tensor is aligned although the format allows no gaps.
template <class Visit>
void for_tensors_in_file_order(const TensorMap& tensors, const Visit& visit) {
    for (const Index size : {8, 4, 2, 1})
        for (const auto& entry : tensors)
            if (size_of(body(entry.second).dtype) == size) visit(entry.first, entry.second);
}

template <class Write>
void write_json_string(std::string_view text, const Write& write) {
    Utf8Check utf8;
    write("\"");
    for (const char& letter : text) {
        const auto byte = static_cast<unsigned char>(letter);
        const char escape[] = {'\\', 'u', '0', '0', byte < 16 ? '0' : '1', "0123456789abcdef"[byte % 16]};
        if (letter == '"' || letter == '\\') write("\\");
        write(byte < ' ' ? std::string_view(escape, sizeof escape) : std::string_view(&letter, 1));
        utf8.add(letter);
    }
    write("\"");
    if (!utf8.passed()) fail<IoError>(Word::of(text), " is not valid UTF-8, as names and metadata must be");
}

template <class Write>
void write_safetensors_header(const TensorMap& tensors, const TextMap& metadata, const Write& write) {
    write("{");
    const char* separator = "\"__metadata__\":{";
    for (const auto& note : metadata) {
        write(std::exchange(separator, ","));
        write_json_string(note.first, write);
        write(":");
        write_json_string(note.second, write);
    }
    write(metadata.empty() ? "" : "}");
    separator = metadata.empty() ? "" : ",";
    Index offset = 0;
    for_tensors_in_file_order(tensors, [&](std::string_view name, const Tensor& x) {
        write(std::exchange(separator, ","));
        write_json_string(name, write);
        const StoredType& type = stored_type<Write>(body(x).dtype);
        const Shape& shape = shape_of(x);
        if (shape.numel() > (max_index - offset) / type.size) fail<IoError>(Word::of(name), " is too large for a file");
        Message fields;
        fields.add(":{\"dtype\":\"", type.name, "\",\"shape\":[");
        for (int axis = 0; axis < shape.rank(); ++axis) fields.add(axis > 0 ? "," : "", shape[axis]);
        const Index begin = std::exchange(offset, offset + shape.numel() * type.size);
        write(fields.add("],\"data_offsets\":[", begin, ",", offset, "]}").c_str());
    });
    write("}");
}

#endif

} // namespace detail

/// Reads every tensor of a safetensors file into a buffer of its own.
NABLA_LAZY [[nodiscard]] TensorMap load_safetensors(const void* data, std::size_t size) {
    const detail::CallSite call("load_safetensors");
    detail::Input input(data, size);
    return input.value_or_raise(detail::read_safetensors(input, false));
}

NABLA_LAZY Result<TensorMap> try_load_safetensors(const void* data, std::size_t size) {
    const detail::CallSite call("load_safetensors");
    detail::Input input(data, size);
    return input.result(detail::read_safetensors(input, false));
}

/// Borrows the memory, which is never written and must outlive the tensors and their views. Only a tensor that is not
/// aligned to the size of its elements, or has to be widened, is copied.
NABLA_LAZY [[nodiscard]] TensorMap view_safetensors(const void* data, std::size_t size) {
    const detail::CallSite call("view_safetensors");
    detail::Input input(data, size);
    return input.value_or_raise(detail::read_safetensors(input, true));
}

NABLA_LAZY Result<TensorMap> try_view_safetensors(const void* data, std::size_t size) {
    const detail::CallSite call("view_safetensors");
    detail::Input input(data, size);
    return input.result(detail::read_safetensors(input, true));
}

/// Reads the notes under `__metadata__`, and loads no tensor.
NABLA_LAZY [[nodiscard]] TextMap load_safetensors_metadata(const void* data, std::size_t size) {
    const detail::CallSite call("load_safetensors_metadata");
    detail::Input input(data, size);
    return input.value_or_raise(detail::read_safetensors_metadata(input));
}

NABLA_LAZY Result<TextMap> try_load_safetensors_metadata(const void* data, std::size_t size) {
    const detail::CallSite call("load_safetensors_metadata");
    detail::Input input(data, size);
    return input.result(detail::read_safetensors_metadata(input));
}

#ifndef NABLA_NO_IO

/// The path may also be that of a `model.safetensors.index.json`, which gives the tensors of all its shards.
NABLA_LAZY [[nodiscard]] TensorMap load_safetensors(const detail::Path& path) {
    const detail::CallSite call("load_safetensors");
    detail::Input input(path);
    return input.value_or_raise(detail::read_model(input));
}

NABLA_LAZY Result<TensorMap> try_load_safetensors(const detail::Path& path) {
    const detail::CallSite call("load_safetensors");
    detail::Input input(path);
    return input.result(detail::read_model(input));
}

NABLA_LAZY [[nodiscard]] TextMap load_safetensors_metadata(const detail::Path& path) {
    const detail::CallSite call("load_safetensors_metadata");
    detail::Input input(path);
    return input.value_or_raise(detail::read_model_metadata(input));
}

NABLA_LAZY Result<TextMap> try_load_safetensors_metadata(const detail::Path& path) {
    const detail::CallSite call("load_safetensors_metadata");
    detail::Input input(path);
    return input.result(detail::read_model_metadata(input));
}

/// If it fails, a file that was there is left as it was.
NABLA_LAZY void save_safetensors(const detail::Path& path, const TensorMap& tensors, const TextMap& metadata = {}) {
    using namespace detail;
    const CallSite call("save_safetensors");
    for (const auto& entry : tensors)
        if (!entry.second.defined()) fail<Error>("tensor \"", entry.first.c_str(), "\" is undefined");
    if (tensors.contains("__metadata__")) fail<IoError>("the format reserves the name \"__metadata__\"");
    Index size = 0;
    write_safetensors_header(tensors, metadata, [&](std::string_view text) { size += to_index(text.size()); });
    const Index padded = round_up(size, 8);
    if (padded > max_safetensors_header)
        fail<IoError>("a header of ", padded, " bytes is over the limit of ", max_safetensors_header);

    for (const auto& entry : tensors) require_memory_to_write(entry.second);
    Output<> output(path);
    output.write_little_endian(padded, 8);
    write_safetensors_header(tensors, metadata, [&](std::string_view text) { output.write(text); });
    for (; size < padded; ++size) output.write(" ");
    for_tensors_in_file_order(tensors, [&](std::string_view, const Tensor& x) { output.write_elements(x); });
    output.commit();
}
NABLA_COMPILED_ONCE(void save_safetensors(const detail::Path&, const TensorMap&, const TextMap&));

#endif

} // namespace nabla
