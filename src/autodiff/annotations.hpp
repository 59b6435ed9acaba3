// What a node remembers only so that it can be named in an error, and drawn by `to_dot`.
#pragma once

#include "../tensor/storage.hpp"

namespace nabla::detail {

/// The elements of a tiny F32 or F64 tensor, precise enough to be shown. With it a drawing has values and gradients
/// although the tensors that held them have been freed.
struct Preview {
    static constexpr int capacity = 4;
    enum class State : std::uint8_t { Empty, Known, Unavailable };

    Preview() = default;

    /// Adds the elements of `x`. If it is too large, or a float would misrepresent one of them, nothing will be shown.
    NABLA_NOINLINE void add(const Tensor& x) {
        const Body& b = body(x);
        if (std::exchange(state, State::Unavailable) == State::Unavailable) return;
        if (b.shape.numel() > capacity || b.dtype != float_type(b.dtype) || !b.data)
            return; // a device tensor and a placeholder have no data
        for (Index i = 0; i < b.shape.numel(); ++i) {
            const Index offset = b.contiguous ? i : strided_offset(i, b.shape, b.strides);
            const double number = b.dtype == DType::F32 ? reinterpret_cast<const float*>(b.data)[offset]
                                                        : reinterpret_cast<const double*>(b.data)[offset];
            const auto rounded = static_cast<float>(number);
            if (!std::isnormal(rounded) && rounded != number && !is_not_a_number(number)) return;
            numbers[i] += rounded;
        }
        state = State::Known;
    }

    void add(const Preview& other) {
        state = std::max(state, other.state);
        for (int i = 0; i < capacity; ++i) numbers[i] += other.numbers[i];
    }

    bool is_known() const { return state == State::Known; }

    float numbers[capacity] = {};
    State state = State::Empty;
};

/// A copy of a user's text, with a terminating zero.
NABLA_LAZY Tensor copy_text(std::string_view text) {
    Tensor copy = uninitialized(text.size() + 1, DType::U8);
    *std::copy(text.begin(), text.end(), elements<char>(copy)) = '\0';
    return copy;
}

} // namespace nabla::detail
