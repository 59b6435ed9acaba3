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

namespace nabla::detail {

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
        if constexpr (is_text<decltype(path.native())>) assign(path.native());
        else assign(path.string());
    }

    const char* c_str() const { return text_; }

    /// Why no file can have this name, or null.
    const char* defect() const { return defect_; }

    /// Only the end of a long path, which leaves room in a message for the reason.
    friend void describe(Message& message, const Path& path) {
        const std::size_t size = std::strlen(path.text_), cut = size > 64 ? size - 64 : 0;
        message.add(cut > 0 ? "\"..." : "\"", Printable{path.text_ + cut}, "\"");
    }

private:
    void assign(std::string_view text) {
        if (text.size() >= sizeof text_) defect_ = "the path is too long";
        if (text.find('\0') != std::string_view::npos) defect_ = "the path holds a null character";
        text_[text.copy(text_, sizeof text_ - 1)] = '\0';
    }

    char text_[FILENAME_MAX];
    const char* defect_ = nullptr;
};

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
