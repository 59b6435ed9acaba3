// NumPy's file of named arrays: a zip archive of npy files.
#pragma once

#include "../tensor/tensor_map.hpp"
#include "catalog.hpp"
#include "npy.hpp"
#include "zip_writer.hpp"

namespace nabla {
namespace detail {

/// The name under which NumPy gives a member: its own, less any ".npy".
NABLA_LAZY Word npz_key(Input& input, const ZipMember& member) {
    const Word& name = member.name;
    char last[5] = {};
    if (name.size >= 4) input.read(name.position + name.size - 4, last, 4);
    Word key;
    read_zip_name(input, name.position, name.size - (std::strcmp(last, ".npy") == 0 ? 4 : 0), key);
    return key;
}

NABLA_LAZY bool check_npz_name(Input& input, const Word& name) {
    Utf8Check utf8;
    char last[10] = {};
    for (Index i = 0; i < name.size; ++i) {
        std::memmove(last, last + 1, 8);
        if (!input.read(name.position + i, last + 8, 1)) return false;
        utf8.add(last[8]);
    }
    if (std::strcmp(last, "/data.pkl") == 0) return input.refuse(+pickle_refusal); // as torch.save writes
    return utf8.passed() || input.refuse("the name of a member is not valid UTF-8");
}

/// Members that share their bytes are how a small archive claims to be a vast one (Fifield, "A better zip bomb", 2019).
NABLA_LAZY bool check_npz_directory(Input& input, const ZipDirectory& directory) {
    const auto check = [&](const ZipMember& member, Index) {
        if (!check_npz_name(input, member.name)) return false;
        const Override<const Word*> subject(input.subject, &member.name);
        return check_zip_method(input, member);
    };
    if (!for_zip_members(input, directory, check)) return false;
    Catalog<> catalog(directory.count);
    for_zip_members(input, directory, [&](const ZipMember& member, Index position) {
        catalog.add({npz_key(input, member).hash, member.header, member.data + member.packed_size, position});
        return true;
    });
    return input.ok() && catalog.check([&](Index position, const char* reason) {
        ZipMember member;
        read_zip_member(input, directory, position, member);
        return input.refuse(member.name, reason);
    });
}

/// Only by inflating a member can one know that it is as large as it claims, so that is done before it is loaded too.
/// An archive with members, none of which can be a tensor, is refused for the first one's reason.
NABLA_LAZY bool check_npz_members(Input& input, const ZipDirectory& directory) {
    std::optional<Declined> first_declined;
    bool has_tensor = false;
    for_zip_members(input, directory, [&](const ZipMember& member, Index) {
        const Override<const Word*> subject(input.subject, &member.name);
        ZipStream<> stream(input, member, true);
        StoredArray array;
        if (parse_npy_header(stream, array) && check_elements(stream, array)) has_tensor = true;
        if (const std::optional<Declined> declined = input.take_declined(); !first_declined) first_declined = declined;
        // The CRC of a declined member counts too, since damage to a header could look like a foreign dtype.
        return input.ok() && stream.skip(stream.remaining()) && stream.check_end();
    });
    if (first_declined && !has_tensor) input.fail_with(*first_declined);
    return input.ok();
}

NABLA_LAZY TensorMap read_npz(Input& input) {
    ZipDirectory directory;
    TensorMap tensors;
    if (!find_zip_directory(input, directory) || !check_npz_directory(input, directory) ||
        !check_npz_members(input, directory))
        return tensors;
    for_zip_members(input, directory, [&](const ZipMember& member, Index) {
        const Override<const Word*> subject(input.subject, &member.name);
        ZipStream<> stream(input, member, false);
        const Word key = npz_key(input, member);
        const Workspace<char> letters(key.size);
        if (!input.read(key.position, letters.data(), key.size)) return false;
        const std::string_view name(letters.data(), to_size(key.size));
        StoredArray array;
        Tensor x = parse_npy_header(stream, array) ? read_elements(stream, array) : Tensor();
        if (const std::optional<Declined> declined = input.take_declined())
            Omissions::add(tensors, name, declined->message.c_str());
        else tensors.emplace(name, std::move(x));
        return input.ok();
    });
    return tensors;
}
NABLA_COMPILED_ONCE(TensorMap read_npz(Input&));

#ifndef NABLA_NO_IO

/// Sizes and offsets from `narrow_limit` on take the fields of Zip64.
NABLA_LAZY void write_npz(const Path& path, const TensorMap& tensors, Index narrow_limit = 0xffffffff) {
    for (const auto& [name, x] : tensors) {
        if (!x.defined()) fail<Error>("tensor ", Word::of(name), " is undefined");
        if (body(x).dtype == DType::BF16)
            fail<DTypeError>("tensor ", Word::of(name),
                             " is BF16, which NumPy lacks; convert it with f32(), or use save_safetensors");
        if (!is_utf8(name) || name.find('\0') != Text::npos || name.size() > 0xffff - 4)
            fail<IoError>("the name ", Word::of(name), " must be UTF-8 of at most 65531 bytes, with no null");
    }
    ZipWriter<> archive(static_cast<Index>(tensors.size()), narrow_limit);
    for (const auto& entry : tensors) require_memory_to_write(entry.second);
    Output<> output(path);
    for (const auto& [name, x] : tensors) {
        const Tensor packed = readable(x, body(x).dtype);
        archive.add(output, name, ".npy", NpyHeader<>(x).bytes(), bytes_of_elements(packed));
    }
    archive.finish(output);
    output.commit();
}
NABLA_COMPILED_ONCE(void write_npz(const Path&, const TensorMap&, Index));

#endif

} // namespace detail

/// Reads the arrays that `numpy.savez` or `numpy.savez_compressed` wrote, under their names. A member that no Tensor
/// can hold, such as an array of strings, is left out, and asking the map for it raises an IoError that says why.
NABLA_LAZY [[nodiscard]] TensorMap load_npz(const void* data, std::size_t size) {
    const detail::CallSite call("load_npz");
    detail::Input input(data, size);
    return input.value_or_raise(detail::read_npz(input));
}

NABLA_LAZY Result<TensorMap> try_load_npz(const void* data, std::size_t size) {
    const detail::CallSite call("load_npz");
    detail::Input input(data, size);
    return input.result(detail::read_npz(input));
}

#ifndef NABLA_NO_IO

NABLA_LAZY [[nodiscard]] TensorMap load_npz(const detail::Path& path) {
    const detail::CallSite call("load_npz");
    detail::Input input(path);
    return input.value_or_raise(detail::read_npz(input));
}

NABLA_LAZY Result<TensorMap> try_load_npz(const detail::Path& path) {
    const detail::CallSite call("load_npz");
    detail::Input input(path);
    return input.result(detail::read_npz(input));
}

/// Writes the tensors as `numpy.savez` does, without compression. If it fails, a file that was there is left as it was.
NABLA_LAZY void save_npz(const detail::Path& path, const TensorMap& tensors) {
    const detail::CallSite call("save_npz");
    detail::write_npz(path, tensors);
}

#endif

} // namespace nabla
