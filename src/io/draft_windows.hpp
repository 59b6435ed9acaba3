// The draft of a save on Windows.
#pragma once

#include "draft.hpp"

#if defined(_WIN32) && !defined(NABLA_NO_IO)

// As <windows.h> declares them, without its thousands of macros.
struct _SECURITY_ATTRIBUTES;
extern "C" {
__declspec(dllimport) int __stdcall CloseHandle(void*);
__declspec(dllimport) void* __stdcall CreateFileW(const wchar_t*, unsigned long, unsigned long, _SECURITY_ATTRIBUTES*,
                                                  unsigned long, unsigned long, void*);
__declspec(dllimport) int __stdcall FlushFileBuffers(void*);
__declspec(dllimport) unsigned long __stdcall GetFileAttributesW(const wchar_t*);
__declspec(dllimport) unsigned long __stdcall GetFinalPathNameByHandleW(void*, wchar_t*, unsigned long, unsigned long);
__declspec(dllimport) unsigned long __stdcall GetLastError();
__declspec(dllimport) int __stdcall MoveFileExW(const wchar_t*, const wchar_t*, unsigned long);
__declspec(dllimport) void __stdcall Sleep(unsigned long);
__declspec(dllimport) int __stdcall WideCharToMultiByte(unsigned, unsigned long, const wchar_t*, int, char*, int,
                                                        const char*, int*);
}

namespace nabla::detail {

/// The lock is an open handle: while there is one, nobody can open the file for themselves alone.
template <class Lazy = void>
class Draft : public DraftBase<Lazy> {
public:
    using DraftBase<Lazy>::file;

    bool open(const char* path) {
        std::snprintf(target_, sizeof target_, "%s", path);
        if (attributes_of(target_) & is_link) follow_link();
        if (attributes_of(target_) & (is_read_only | is_folder)) return errno = EACCES, false;
        this->sweep([&] { return remove_if_abandoned(); });
        int denials = 0;
        const auto create = [&] {
            lock_ = open_handle(name_, write_access, share_all, create_new);
            if (lock_) return true;
            set_errno();
            if (errno == EACCES && ++denials < 16) errno = EEXIST; // as for a file that is about to be deleted
            return false;
        };
        if (this->take_name(create)) file = open_file(name_, "r+b");
        return file != nullptr;
    }

    bool commit() {
        if (!this->close_file()) return false;
        if (!FlushFileBuffers(lock_) && GetLastError() != not_implemented) return set_errno();
        // A file cannot be replaced while it is open, as it often is for a moment: in a virus scanner, or another save.
        for (unsigned long wait = 1; !MoveFileExW(WideName(name_), WideName(target_), replace_on_disk); ++wait) {
            set_errno();
            if (errno != EACCES && errno != EEXIST) return false;
            if (wait > 60) return errno = EACCES, false;
            Sleep(wait);
        }
        has_name_ = false;
        return true;
    }

    void discard() {
        this->close_file();
        if (std::exchange(has_name_, false)) _wremove(WideName(name_));
        if (lock_) CloseHandle(std::exchange(lock_, nullptr));
    }

private:
    using DraftBase<Lazy>::target_;
    using DraftBase<Lazy>::name_;
    using DraftBase<Lazy>::has_name_;

    static constexpr unsigned long write_access = 0x40000000, share_nothing = 0, share_all = 7;
    static constexpr unsigned long create_new = 1, open_existing = 3, open_or_create = 4;
    static constexpr unsigned long is_read_only = 1, is_folder = 0x10, is_link = 0x400, no_attributes = 0xffffffff;
    static constexpr unsigned long delete_on_close = 0x4000000, not_through_link = 0x200000;
    static constexpr unsigned long replace_on_disk = 1 | 8; ///< MOVEFILE_REPLACE_EXISTING | MOVEFILE_WRITE_THROUGH
    static constexpr unsigned long not_implemented = 1, already_exists = 183;

    /// Null if it fails.
    static void* open_handle(const char* name, unsigned long access, unsigned long sharing, unsigned long creation,
                             unsigned long flags = 0) {
        void* const handle = CreateFileW(WideName(name), access, sharing, nullptr, creation, flags, nullptr);
        return reinterpret_cast<std::intptr_t>(handle) == -1 ? nullptr : handle;
    }

    static unsigned long attributes_of(const char* name) {
        const unsigned long attributes = GetFileAttributesW(WideName(name));
        return attributes == no_attributes ? 0 : attributes;
    }

    /// Translates the last error. Always false.
    static bool set_errno() {
        switch (GetLastError()) {
        case 2:
        case 3: errno = ENOENT; break;
        case 5:
        case 32: errno = EACCES; break;
        case 8:
        case 14: errno = ENOMEM; break;
        case 19: errno = EROFS; break;
        case 39:
        case 112: errno = ENOSPC; break;
        case 80:
        case already_exists: errno = EEXIST; break;
        case 123: errno = EINVAL; break;
        case 206: errno = ENAMETOOLONG; break;
        default: errno = EIO;
        }
        return false;
    }

    /// Only an open file tells where its link leads, so the target of a dangling link is made, and removed again.
    void follow_link() {
        void* const handle = open_handle(target_, 0, share_all, open_or_create);
        if (!handle) return;
        const bool is_new = GetLastError() != already_exists;
        wchar_t wide[max_path];
        const unsigned long size = GetFinalPathNameByHandleW(handle, wide, max_path, 0);
        CloseHandle(handle);
        if (size == 0 || size >= max_path) return;
        if (is_new) _wremove(wide);
        if (WideCharToMultiByte(WideName::utf8, 0, wide, -1, name_, max_path, nullptr, nullptr) > 0)
            std::memcpy(target_, name_, sizeof target_);
    }

    /// Gives whether anything had the name.
    bool remove_if_abandoned() const {
        if (GetFileAttributesW(WideName(name_)) == no_attributes) return false;
        void* const other =
            open_handle(name_, write_access, share_nothing, open_existing, delete_on_close | not_through_link);
        if (other) CloseHandle(other);
        return true;
    }

    void* lock_ = nullptr;
};

} // namespace nabla::detail

#endif
