// The bytes that a loader reads, from a file or from memory, and how it says that they are wrong.
//
// A loader goes over its input twice: once to check it, which allocates nothing, and once to build the tensors.
#pragma once

#include "../core/shape.hpp"
#include "path.hpp"

namespace nabla::detail {

/// A string from a header, of any length, in constant space: enough to recognize it, name it and find it again.
struct Word {
    char start[64] = {};
    Index size = 0;
    Index position = 0;
    std::uint64_t hash = 0xcbf29ce484222325; ///< FNV-1a, by Fowler, Noll and Vo

    static Word of(std::string_view text) {
        Word word;
        for (const char byte : text) word.add(byte);
        return word;
    }

    void add(char byte) {
        if (size < Index{sizeof start}) start[size] = byte;
        ++size;
        hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
    }

    bool is_whole() const { return size <= Index{sizeof start}; }
    std::string_view text() const { return {start, is_whole() ? to_size(size) : sizeof start}; }
    bool is(std::string_view other) const { return text() == other; }

    NABLA_COLD friend void describe(Message& message, const Word& word) {
        message.add("\"", Printable{word.text()}, word.is_whole() ? "\"" : "...\"");
    }
};

/// A number of up to 8 bytes. One beyond 63 bits becomes the largest Index, which no size or offset can match.
inline Index little_endian(const char* bytes, int count) {
    std::uint64_t value = 0;
    while (count-- > 0) value = value << 8 | static_cast<unsigned char>(bytes[count]);
    return to_index(value);
}

/// A failure that concerns one member of an archive, and not the whole.
struct NABLA_TAG Declined : Failure {};

/// Remembers the first thing that went wrong. From then on every read fails, so parsers stop by themselves.
class Input : Pinned {
public:
    Input(const void* data, std::size_t size) : memory_(static_cast<const char*>(data)), size_(to_index(size)) {
        if (!data && size > 0) refuse("the pointer is null");
    }

#ifndef NABLA_NO_IO
    explicit Input(const Path& path) : path_(&path), file_(path.defect() ? nullptr : open_file(path.c_str(), "rb")) {
        if (!file_ && !path.defect() && errno == ENOMEM) fail<MemoryError>(path, ": out of memory to open it");
        position_ = size_ = file_ ? seek(file_, 0, SEEK_END) : -1;
        if (size_ < 0) refuse("cannot read it: ", path.defect() ? path.defect() : std::strerror(errno));
        size_ = std::max<Index>(size_, 0);
    }
    ~Input() {
        if (file_) std::fclose(file_);
    }

    /// Only for the input from a file.
    const Path& path() const { return *path_; }
#endif

    Index size() const { return size_; }
    const char* memory() const { return memory_; }
    bool ok() const { return failure_.raise == nullptr; }
    const Failure& failure() const { return failure_; }

    /// The tensor that messages are about, if any.
    const Word* subject = nullptr;

    /// Always false.
    template <class... Parts>
    NABLA_COLD bool refuse(Parts... parts) { // NOLINT(performance-unnecessary-value-param)
        if (ok()) start_failure().add(parts...);
        return false;
    }

    /// Refuses an array that is sound, but that no Tensor can hold. An archive may go on without it.
    template <class... Parts>
    bool decline(Parts... parts) { // NOLINT(performance-unnecessary-value-param)
        if (ok()) is_declined_ = true;
        return refuse(parts...);
    }

    /// If the failure came from `decline`, forgets it and gives it.
    std::optional<Declined> take_declined() {
        if (!std::exchange(is_declined_, false)) return {};
        return Declined{std::exchange(failure_, {})};
    }

    void fail_with(const Failure& failure) {
        if (ok()) failure_ = failure;
    }

    NABLA_NOINLINE bool read(Index offset, void* target, Index count) {
        if (!ok()) return false;
        if (offset > size_ || count > size_ - offset) return refuse("it is truncated: it ends after ", size_, " bytes");
        if (count == 0) return true;
#ifndef NABLA_NO_IO
        if (file_) {
            const bool placed = position_ == offset || seek(file_, offset, SEEK_SET) == offset;
            position_ = offset + count;
            return (placed && std::fread(target, 1, to_size(count), file_) == to_size(count)) ||
                   refuse("cannot read it: ", std::feof(file_) ? "it has become shorter" : std::strerror(errno));
        }
#endif
        std::memcpy(target, memory_ + offset, to_size(count));
        return true;
    }

    /// How the plain loaders end.
    template <class T>
    T value_or_raise(T value) const {
        if (!ok()) failure_.raise(failure_.message.c_str());
        return value;
    }

    /// How the `try_` loaders end.
    template <class T>
    Result<T> result(T value) const {
        if (!ok()) return failure_;
        return value;
    }

private:
    NABLA_COLD Message& start_failure() {
        failure_ = Failure::of<IoError>();
#ifndef NABLA_NO_IO
        if (path_) failure_.message.add(*path_, ": ");
#endif
        return subject ? failure_.message.add("tensor ", *subject, ": ") : failure_.message;
    }

    const char* memory_ = nullptr;
    Index size_ = 0;
#ifndef NABLA_NO_IO
    const Path* path_ = nullptr;
    std::FILE* file_ = nullptr;
    Index position_ = 0;
#endif
    Failure failure_;
    bool is_declined_ = false;
};

/// A stream: the input from some position on, read in order. A member of a zip archive is the other kind.
struct InputStream {
    Input& input;
    Index position;

    Index remaining() const { return input.size() - position; }
    bool read(void* target, Index count) {
        return input.read(std::exchange(position, position + count), target, count);
    }
    bool skip(Index count) {
        position += count;
        return input.ok();
    }
};

} // namespace nabla::detail
