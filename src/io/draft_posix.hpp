// The draft of a save on Linux, macOS and their kin.
#pragma once

#include "draft.hpp"

#ifdef NABLA_POSIX_FILES

// <unistd.h> and <fcntl.h> would take names such as `read`, `link` and `open` from every program. These declarations
// give the linker's name instead, so they clash neither with the program's names nor with those headers.
namespace nabla::detail::posix {

#ifdef __APPLE__
#define NABLA_SYMBOL(name) __asm__("_" name)
#else
#define NABLA_SYMBOL(name) __asm__(name)
#endif
int close(int descriptor) NABLA_SYMBOL("close");
int dup(int descriptor) NABLA_SYMBOL("dup");
int flock(int descriptor, int operation) NABLA_SYMBOL("flock");
int fsync(int descriptor) NABLA_SYMBOL("fsync");
int linkat(int from_folder, const char* from, int to_folder, const char* to, int flags) NABLA_SYMBOL("linkat");
int openat(int folder, const char* path, int flags, ...) NABLA_SYMBOL("openat");
std::ptrdiff_t readlink(const char* path, char* text, std::size_t room) NABLA_SYMBOL("readlink");
#undef NABLA_SYMBOL

inline constexpr int lock_or_fail = 2 | 4; ///< LOCK_EX | LOCK_NB

// These are Linux's. The last is O_TMPFILE | O_WRONLY | O_CLOEXEC, or 0 where we do not know it. Android forbids the
// link that gives such a file its name.
inline constexpr int current_folder = -100, follow_link = 0x400;
#if !defined(__linux__) || defined(__ANDROID__) || !defined(__LP64__)
inline constexpr int nameless_file = 0;
#elif defined(__x86_64__) || defined(__riscv)
inline constexpr int nameless_file = 022200001;
#elif defined(__aarch64__)
inline constexpr int nameless_file = 022040001;
#else
inline constexpr int nameless_file = 0;
#endif

} // namespace nabla::detail::posix

namespace nabla::detail {

/// Only whoever holds the lock on a draft renames or removes it. Where Linux allows it, a draft has no name until it is
/// complete, so that a killed program leaves nothing at all.
template <class Lazy = void>
class Draft : public DraftBase<Lazy> {
public:
    using DraftBase<Lazy>::file;

    bool open(const char* path) {
        struct stat old = {}, resolved = {};
        const bool exists = stat(path, &old) == 0;
        if ((!exists && errno != ENOENT) || !follow_links(path)) return false;
        // A pipe or a device must not be replaced. Nor can a file be that only a link such as /dev/fd/3 leads to.
        if (exists && (!S_ISREG(old.st_mode) || (std::strcmp(path, target_) != 0 && stat(target_, &resolved) != 0))) {
            is_direct_ = true;
            file = open_file(path, "wb");
            return file != nullptr;
        }
        if (!this->may_write(path)) return false;
        this->sweep([&] { return remove_if_abandoned(); });
        if (!create_nameless() && !this->take_name([&] { return create_named(); })) return false;
        if (exists) fchmod(fileno(file), old.st_mode & 0777);
        return true;
    }

    bool commit() {
        if (is_direct_) return this->close_file();
        const int descriptor = fileno(file);
        // Without fsync, a power cut could leave the new name on a file whose contents never reached the disk.
        if (std::fflush(file) != 0 || (posix::fsync(descriptor) != 0 && errno != EINVAL && errno != ENOTSUP))
            return false;
        if (!has_name_ && !link_nameless(descriptor)) return false;
        has_name_ = is_named(descriptor); // a machine that cannot see our lock may have taken the name
        if (!has_name_) return errno = EBUSY, false;
        // Closing may still report an error, so it comes first. A lock lasts until its last descriptor is closed.
        lock_ = posix::dup(descriptor);
        if (!this->close_file() || !rename_to_target()) return false;
        has_name_ = false;
        return true;
    }

    void discard() {
        if (std::exchange(has_name_, false)) std::remove(name_);
        this->close_file();
        unlock();
    }

private:
    using DraftBase<Lazy>::target_;
    using DraftBase<Lazy>::name_;
    using DraftBase<Lazy>::has_name_;

    /// Finds the name at the end of a chain of symbolic links, whether or not a file has it.
    bool follow_links(const char* path) {
        std::snprintf(target_, sizeof target_, "%s", path);
        for (int depth = 0; depth < 64; ++depth) {
            const std::ptrdiff_t size = posix::readlink(target_, name_, sizeof name_);
            if (size <= 0) return true;
            const std::size_t folder = name_[0] == '/' ? 0 : folder_size(target_), end = folder + to_size(size);
            if (end >= sizeof target_) return errno = ENAMETOOLONG, false;
            std::memcpy(target_ + folder, name_, to_size(size));
            target_[end] = '\0';
        }
        return errno = ELOOP, false;
    }

    /// Whether the draft's name leads to this open file.
    bool is_named(int descriptor) const {
        struct stat named = {}, opened = {};
        return lstat(name_, &named) == 0 && fstat(descriptor, &opened) == 0 && named.st_ino == opened.st_ino;
    }

    /// Gives whether anything had the name.
    bool remove_if_abandoned() const {
        struct stat found = {};
        if (lstat(name_, &found) != 0) return false;
        if (std::FILE* const other = S_ISREG(found.st_mode) ? open_file(name_, "r+b") : nullptr) {
            if (posix::flock(fileno(other), posix::lock_or_fail) == 0 && is_named(fileno(other))) std::remove(name_);
            std::fclose(other);
        }
        return true;
    }

    /// Until it is locked, another save may take the new file for abandoned. A drive without locks is no obstacle.
    bool create_named() {
        file = open_file(name_, "wbx");
        if (!file) return false;
        const bool is_ours = posix::flock(fileno(file), posix::lock_or_fail) == 0 || errno != EWOULDBLOCK;
        if (is_ours && is_named(fileno(file))) return true;
        this->close_file();
        return errno = EEXIST, false;
    }

    /// The only path to a file without a name.
    static Message path_of(int descriptor) { return Message().add("/proc/self/fd/", descriptor); }

    bool create_nameless() {
        if constexpr (posix::nameless_file != 0) {
            std::snprintf(name_, sizeof name_, "%.*s.", static_cast<int>(folder_size(target_)), target_);
            const int descriptor = posix::openat(posix::current_folder, name_, posix::nameless_file, 0666);
            if (descriptor < 0) return false;
            posix::flock(descriptor, posix::lock_or_fail);
            struct stat reachable = {};
            if (stat(path_of(descriptor).c_str(), &reachable) == 0) file = fdopen(descriptor, "wb");
            if (!file) posix::close(descriptor);
        }
        return file != nullptr;
    }

    /// A link cannot replace a file, so the draft does get a name of its own for a moment.
    bool link_nameless([[maybe_unused]] int descriptor) {
        if constexpr (posix::nameless_file != 0) {
            this->take_name([&] {
                return posix::linkat(posix::current_folder, path_of(descriptor).c_str(), posix::current_folder, name_,
                                     posix::follow_link) == 0;
            });
        }
        return has_name_;
    }

    bool rename_to_target() {
        if (std::rename(name_, target_) == 0) return true;
        if (errno != ETXTBSY && errno != EBUSY) return false;
        unlock(); // a folder that a Windows machine shares may refuse to rename an open file
        return std::rename(name_, target_) == 0;
    }

    void unlock() {
        if (lock_ >= 0) posix::close(std::exchange(lock_, -1));
    }

    int lock_ = -1;
    bool is_direct_ = false;
};

} // namespace nabla::detail

#endif
