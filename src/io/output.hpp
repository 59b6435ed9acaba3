// Writing a file so that it is either all new or left as it was.
#pragma once

#include "../tensor/storage.hpp"
#include "draft_posix.hpp"
#include "draft_windows.hpp"

#ifndef NABLA_NO_IO

namespace nabla::detail {

/// Without exceptions nothing would remove the temporary file, so memory must run out before there is one.
NABLA_LAZY void require_memory_to_write([[maybe_unused]] const Tensor& x) {
#ifndef NABLA_EXCEPTIONS
    if (!body(x).contiguous || !device_of(x).is_cpu() || body(x).dtype == DType::Bool)
        uninitialized(shape_of(x), body(x).dtype);
#endif
}

/// For a tensor that is `readable`.
inline std::string_view bytes_of_elements(const Tensor& packed) {
    return {body(packed).data, to_size(shape_of(packed).numel() * size_of(body(packed).dtype))};
}

/// Writes to a draft, and turns whatever goes wrong into an error.
template <class Lazy = void>
class Output : Pinned {
public:
    explicit Output(const Path& path) : path_(path) {
        refuse_in_trace("save");
        if (path.defect()) refuse(path.defect());
        check(draft_.open(path.c_str()));
    }

    ~Output() { draft_.discard(); }

    void write(std::string_view bytes) {
        check(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), draft_.file) == bytes.size());
    }

    void write_little_endian(Index value, int count) {
        for (int i = 0; i < count; ++i)
            check(std::fputc(static_cast<int>(value >> (8 * i) & 0xff), draft_.file) != EOF);
    }

    void write_elements(const Tensor& x) { write(bytes_of_elements(readable(x, body(x).dtype))); }

    void commit() { check(draft_.commit()); }

private:
    void check(bool succeeded) {
        if (succeeded) return;
        if (errno != ENOMEM) refuse(std::strerror(errno));
        draft_.discard();
        fail<MemoryError>(path_, ": out of memory to write it");
    }

    /// Tidies up first, since without exceptions no destructor will run.
    [[noreturn]] void refuse(const char* reason) {
        draft_.discard();
        fail<IoError>(Message().add(path_, ": cannot write it: ", reason).c_str());
    }

    const Path& path_;
    Draft<Lazy> draft_;
};

} // namespace nabla::detail

#endif
