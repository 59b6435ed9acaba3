// Errors: their types, their text, and how they are raised with and without exceptions.
#pragma once

#include "config.hpp"

#include <optional>

namespace nabla {

class Error : public std::runtime_error {
public:
    using std::runtime_error::runtime_error;
};
class ShapeError : public Error {
public:
    using Error::Error;
};
class DTypeError : public Error {
public:
    using Error::Error;
};
class LinalgError : public Error {
public:
    using Error::Error;
};
class DeviceError : public Error {
public:
    using Error::Error;
};
class IoError : public Error {
public:
    using Error::Error;
};
class MemoryError : public Error {
public:
    using Error::Error;
};

namespace detail {

/// Text in a fixed buffer, so that an error can be described when there is no memory. What does not fit is cut.
/// A type joins in by having a function `describe(Message&, const Type&)`.
class Message {
public:
    Message() { text_[0] = '\0'; }

    template <class... Parts>
    Message& add(const Parts&... parts) {
        (add_one(parts), ...);
        return *this;
    }

    const char* c_str() const { return text_; }

private:
    template <class Part>
    void add_one(const Part& part) {
        if constexpr (std::is_convertible_v<Part, const char*>) add_c_string(part);
        else if constexpr (std::is_convertible_v<Part, std::string_view>) add_text(part);
        else if constexpr (std::is_signed_v<Part> && std::is_integral_v<Part>) add_signed(part);
        else if constexpr (std::is_integral_v<Part>) add_unsigned(part);
        else describe(*this, part);
    }

    NABLA_NOINLINE void add_text(std::string_view text) {
        for (std::size_t i = 0; i < text.size() && length_ + 1 < sizeof text_; ++i) text_[length_++] = text[i];
        text_[length_] = '\0';
    }

    NABLA_NOINLINE void add_c_string(const char* text) { add_text(text); }

    NABLA_NOINLINE void add_unsigned(std::uint64_t value) {
        if (value >= 10) add_unsigned(value / 10);
        add_text({&"0123456789"[value % 10], 1});
    }

    NABLA_NOINLINE void add_signed(std::int64_t value) {
        if (value < 0) add_c_string("-");
        add_unsigned(value < 0 ? 0 - static_cast<std::uint64_t>(value) : static_cast<std::uint64_t>(value));
    }

    char text_[384];
    std::size_t length_ = 0;
};

/// Extents or axes, to be shown as Python shows a tuple, but without the comma after a single value.
struct Tuple {
    const Index* values;
    int size;

    NABLA_COLD friend void describe(Message& message, const Tuple& tuple) {
        message.add("(");
        for (int i = 0; i < tuple.size; ++i) message.add(i > 0 ? ", " : "", tuple.values[i]);
        message.add(")");
    }
};

/// Set while this thread is inside a model that can say where, for the start of an error's text. See nn/sequential.hpp.
inline NABLA_THREAD_LOCAL void (*describe_place)(Message&) = nullptr;

/// The public call in progress on this thread. Every error raised under it, however deep, names it and its operands'
/// shapes. Where one operation is built from others, the outermost counts: that is the one the user wrote.
class CallSite : Pinned {
public:
    static inline NABLA_THREAD_LOCAL const CallSite* current = nullptr;

    /// During a backward pass, the operation whose gradient is being taken.
    mutable const char* differentiated = nullptr;

    explicit CallSite(const char* name) : name_(name) {
        if (!current) current = this;
    }
    ~CallSite() {
        if (current == this) current = nullptr;
    }

    const char* name() const { return name_; }

    /// The extents must outlive the call.
    void add_shape(Tuple shape) {
        if (shape_count_ < 3) shapes_[shape_count_++] = shape;
    }

    NABLA_COLD static Message with_context(const Message& reason) {
        Message message;
        if (describe_place) describe_place(message);
        if (!current) return message.add(reason.c_str());
        message.add(current->name_);
        if (current->differentiated) message.add(" through ", current->differentiated);
        message.add(": ", reason.c_str());
        const int count = current->shape_count_;
        for (int i = 0; i < count; ++i)
            message.add(i > 0 ? ", " : count > 1 ? " [shapes " : " [shape ", current->shapes_[i]);
        return message.add(count > 0 ? "]" : "");
    }

private:
    const char* name_;
    Tuple shapes_[3];
    int shape_count_ = 0;
};

inline void (*error_handler)(const char*) = nullptr;

/// Ends the program for an error that cannot be thrown.
[[noreturn]] NABLA_COLD inline void fatal(const char* text) {
    if (error_handler) error_handler(text);
#ifndef NABLA_NO_IO
    else std::fprintf(stderr, "nablatensor: %s\n", text);
#endif
    std::abort();
}

/// For when the system has no room even for the copy that std::runtime_error makes of its text.
class SelfContainedMemoryError : public MemoryError {
public:
    explicit SelfContainedMemoryError(const char* text) : MemoryError("") { message_.add(text); }
    const char* what() const noexcept override { return message_.c_str(); }

private:
    Message message_;
};

template <class Kind>
[[noreturn]] NABLA_COLD void raise_error(const char* text) {
#ifdef NABLA_EXCEPTIONS
    try {
        throw Kind(text);
    } catch (const std::bad_alloc&) {
        throw SelfContainedMemoryError(text);
    }
#else
    fatal(text);
#endif
}

/// Apart from `fail`, of which a program has many forms, so that each of those is short.
template <class Kind>
[[noreturn]] NABLA_COLD void raise_in_context(const Message& reason) {
    raise_error<Kind>(CallSite::with_context(reason).c_str());
}

/// Raises an error of this kind. The parts are taken by value so that all string literals share one instantiation.
template <class Kind, class... Parts>
[[noreturn]] NABLA_COLD void fail(Parts... parts) { // NOLINT(performance-unnecessary-value-param)
    raise_in_context<Kind>(Message().add(parts...));
}

/// An error that has not been raised.
struct Failure {
    Message message;
    void (*raise)(const char*) = nullptr;

    template <class Kind, class... Parts>
    NABLA_COLD static Failure of(Parts... parts) { // NOLINT(performance-unnecessary-value-param)
        return {CallSite::with_context(Message().add(parts...)), &raise_error<Kind>};
    }
};

#ifndef NABLA_NO_IO
template <class T>
std::ostream& print(std::ostream& stream, const T& value) {
    return stream << Message().add(value).c_str();
}
#endif

} // namespace detail

/// Names the function that hears of errors when there are no exceptions, and of fatal ones always.
/// The program is aborted if it returns.
inline void set_error_handler(void (*handler)(const char*)) { detail::error_handler = handler; }

/// What a `try_` call returns: a value, or the reason why there is none.
template <class T>
class [[nodiscard]] Result {
public:
    Result(T value) : value_(std::move(value)) {}
    Result(const detail::Failure& failure) : failure_(failure) {}

    explicit operator bool() const { return value_.has_value(); }

    /// The value. If there is none, raises the error that the plain call would have raised.
    T value() const {
        if (!value_) failure_.raise(error());
        return *value_;
    }

    /// The reason for the failure, or "". The text lives as long as this object.
    const char* error() const { return failure_.message.c_str(); }

private:
    std::optional<T> value_;
    detail::Failure failure_;
};

} // namespace nabla
