// The name of a file, and what the operating systems do differently with one.
#pragma once

#include "../core/text.hpp"
#include "utf8.hpp"

#ifndef NABLA_NO_IO

#include <cerrno>

#if (defined(__unix__) && !defined(__CYGWIN__)) || defined(__APPLE__)
#define NABLA_POSIX_FILES
#include <sys/stat.h>
#endif

#ifdef _WIN32
// As <windows.h> declares it, without its thousands of macros.
extern "C" __declspec(dllimport) int __stdcall MultiByteToWideChar(unsigned, unsigned long, const char*, int, wchar_t*,
                                                                   int);
#endif

namespace nabla::detail {

/// In bytes, with the null at the end. Windows counts in characters, and its limit of 260 can be lifted.
#ifdef _WIN32
inline constexpr int max_path = 4096;
#else
inline constexpr int max_path = FILENAME_MAX;
#endif

/// The length of the part of a path that names its folder, with the last separator.
inline std::size_t folder_size(std::string_view path) {
#ifdef _WIN32
    return path.find_last_of("/\\:") + 1;
#else
    return path.rfind('/') + 1;
#endif
}

/// An argument that takes a literal, a string or a `std::filesystem::path`. It knows the last by its members, because
/// <filesystem> would slow the compilation of every program.
class Path {
public:
    template <class T, Require<is_text<T>> = 0>
    Path(const T& text) {
        if constexpr (std::is_pointer_v<T>) assign(text ? text : "");
        else assign(text);
    }

    template <class T, class = decltype(std::declval<const T&>().native())>
    Path(const T& path) {
        if constexpr (is_text<decltype(path.native())>) {
            assign(path.native());
        } else {
            const auto utf8 = path.u8string(); // of char8_t since C++20
            assign({reinterpret_cast<const char*>(utf8.data()), utf8.size()});
        }
    }

    const char* c_str() const { return text_; }

    /// The path of another file, from the folder of this one.
    Path beside(std::string_view name) const {
        Path path = *this;
        path.assign(name, folder_size(text_));
        return path;
    }

    /// Why no file can have this name, or null.
    const char* defect() const { return defect_; }

    /// Only the end of a long path, which leaves room in a message for the reason.
    friend void describe(Message& message, const Path& path) {
        const std::size_t size = std::strlen(path.text_), cut = size > 64 ? size - 64 : 0;
        message.add(cut > 0 ? "\"..." : "\"", Printable{path.text_ + cut}, "\"");
    }

private:
    void assign(std::string_view text, std::size_t start = 0) {
        if (text.size() >= sizeof text_ - start) defect_ = "the path is too long";
        if (text.find('\0') != std::string_view::npos) defect_ = "the path holds a null character";
        text_[start + text.copy(text_ + start, sizeof text_ - 1 - start)] = '\0';
    }

    char text_[max_path];
    const char* defect_ = nullptr;
};

#ifdef _WIN32

/// A name for the wide functions, which alone reach every file. What is not UTF-8, such as a word of `argv`, is taken
/// to be in the system's code page.
class WideName {
public:
    static constexpr unsigned utf8 = 65001;

    explicit WideName(const char* name) {
        constexpr unsigned code_page = 0, refuse_invalid = 8;
        if (MultiByteToWideChar(utf8, refuse_invalid, name, -1, text_, capacity) == 0 &&
            MultiByteToWideChar(code_page, 0, name, -1, text_, capacity) == 0)
            text_[0] = L'\0';
    }
    operator const wchar_t*() const { return text_; }

private:
    static constexpr int capacity = max_path + 32; // a temporary file's name is longer than its target's
    wchar_t text_[capacity];
};

inline std::FILE* open_file(const char* name, const char* mode) { return _wfopen(WideName(name), WideName(mode)); }

#else

inline std::FILE* open_file(const char* name, const char* mode) { return std::fopen(name, mode); }

#endif

/// Like fseek, but for files beyond 2 GiB too. Gives the new position, or -1.
inline Index seek(std::FILE* file, Index offset, int origin) {
#if defined(_WIN32)
    return _fseeki64(file, offset, origin) == 0 ? _ftelli64(file) : -1;
#elif defined(NABLA_POSIX_FILES)
    return fseeko(file, static_cast<off_t>(offset), origin) == 0 ? ftello(file) : -1;
#else
    return std::fseek(file, static_cast<long>(offset), origin) == 0 ? std::ftell(file) : -1;
#endif
}

} // namespace nabla::detail

#endif
