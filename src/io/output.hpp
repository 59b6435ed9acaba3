// Writing a file so that it is either all new or left as it was.
#pragma once

#include "../tensor/storage.hpp"
#include "path.hpp"

#ifndef NABLA_NO_IO

namespace nabla::detail {

#ifdef NABLA_POSIX_FILES
// Declared here because <unistd.h> would take names such as `read`, `link` and `pause` from every program.
extern "C" int fsync(int);
#endif

/// Without exceptions nothing would remove the temporary file, so memory must run out before there is one.
NABLA_LAZY void require_memory_to_write([[maybe_unused]] const Tensor& x) {
#ifndef NABLA_EXCEPTIONS
    if (!body(x).contiguous || !device_of(x).is_cpu()) uninitialized(shape_of(x), body(x).dtype);
#endif
}

/// Writes to a temporary file beside the target, which takes the target's name once it is complete.
template <class = void>
class Output : Pinned {
public:
    explicit Output(const Path& path) : path_(path), target_(path.c_str()) {
        if (path.defect()) refuse(path.defect());
#ifdef NABLA_POSIX_FILES
        struct stat old = {};
        const bool exists = stat(target_, &old) == 0;
        if (exists && !S_ISREG(old.st_mode)) { // a pipe or a device must not be replaced
            file_ = open_file(target_, "wb");
            check(file_ != nullptr);
            return;
        }
        if (exists && realpath(target_, resolved_)) target_ = resolved_; // nor must a symbolic link
#endif
        // Renaming would get past the protection of a read-only file.
        if (std::FILE* const probe = open_file(target_, "r+b")) std::fclose(probe);
        else check(errno == ENOENT);
        create_temporary();
#ifdef NABLA_POSIX_FILES
        if (exists) fchmod(fileno(file_), old.st_mode & 0777);
#endif
    }

    ~Output() { discard(); }

    void write(std::string_view bytes) {
        check(bytes.empty() || std::fwrite(bytes.data(), 1, bytes.size(), file_) == bytes.size());
    }

    void write_little_endian(Index value, int count) {
        for (int i = 0; i < count; ++i) check(std::fputc(static_cast<int>(value >> (8 * i) & 0xff), file_) != EOF);
    }

    void write_elements(const Tensor& x) {
        const Tensor packed = readable(x, body(x).dtype);
        write({body(packed).data, to_size(shape_of(x).numel() * size_of(body(x).dtype))});
    }

    void commit() {
        check(std::fflush(file_) == 0);
#ifdef NABLA_POSIX_FILES
        // Without this, a power cut could leave the new name on a file whose contents never reached the disk.
        check(!is_temporary_ || fsync(fileno(file_)) == 0 || errno == EINVAL || errno == ENOTSUP);
#endif
        check(std::fclose(std::exchange(file_, nullptr)) == 0);
        if (is_temporary_) check(replace_target());
        is_temporary_ = false;
    }

private:
    /// The name does not grow from the target's, which may be as long as a name can be.
    void create_temporary() {
#if defined(__MINGW32__) && !defined(_UCRT)
        const char* const mode = "wb"; // its C library cannot create a file exclusively
#else
        const char* const mode = "wbx";
#endif
        const int folder = static_cast<int>(std::string_view(target_).find_last_of(separators) + 1);
        const auto first = static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(this));
        for (unsigned attempt = 0; !file_; ++attempt) {
            std::snprintf(temporary_, sizeof temporary_, "%.*s.nabla-%x.tmp", folder, target_, first + attempt);
            file_ = open_file(temporary_, mode);
            check(file_ || (errno == EEXIST && attempt < 1000));
        }
        is_temporary_ = true;
    }

    bool replace_target() {
        bool replaced = rename_file(temporary_, target_);
#ifndef NABLA_POSIX_FILES
        // Here rename may refuse to replace a file, so the old one steps aside, and comes back if need be.
        std::snprintf(resolved_, sizeof resolved_, "%s~", temporary_);
        if (!replaced && rename_file(target_, resolved_)) {
            replaced = rename_file(temporary_, target_);
            if (replaced) remove_file(resolved_);
            else rename_file(resolved_, target_);
        }
#endif
        return replaced;
    }

    void check(bool succeeded) {
        if (succeeded) return;
        if (errno != ENOMEM) refuse(std::strerror(errno));
        discard();
        fail<MemoryError>(path_, ": out of memory to write it");
    }

    /// Tidies up first, since without exceptions no destructor will run.
    [[noreturn]] void refuse(const char* reason) {
        discard();
        fail<IoError>(Message().add(path_, ": cannot write it: ", reason).c_str());
    }

    void discard() {
        if (file_) std::fclose(std::exchange(file_, nullptr));
        if (std::exchange(is_temporary_, false)) remove_file(temporary_);
    }

#ifdef _WIN32
    static constexpr const char* separators = "/\\:";
#else
    static constexpr const char* separators = "/";
#endif

    const Path& path_;
    const char* target_;
    std::FILE* file_ = nullptr;
    bool is_temporary_ = false;
    char temporary_[max_path + 24] = {};
    char resolved_[max_path + 32] = {};
};

} // namespace nabla::detail

#endif
