// What a node remembers for `to_dot`, in room that its block has to spare anyway.
#pragma once

#include "../tensor/storage.hpp"

namespace nabla::detail {

/// The elements of a tiny F32 or F64 tensor, precise enough to be shown.
struct Glimpse {
    static constexpr int capacity = 4;

    Glimpse() = default;

    /// Returns false if `x` is too large, or holds a number that a float would misrepresent.
    NABLA_NOINLINE bool add(const Tensor& x) {
        const Body& b = body(x);
        if (b.shape.numel() > capacity || b.dtype != float_type(b.dtype) || !device_of(x).is_cpu()) return false;
        for (Index i = 0; i < b.shape.numel(); ++i) {
            const Index offset = b.contiguous ? i : strided_offset(i, b.shape, b.strides);
            const double number = b.dtype == DType::F32 ? elements<float>(x)[offset] : elements<double>(x)[offset];
            const auto rounded = static_cast<float>(number);
            if (!std::isnormal(rounded) && rounded != number && !is_not_a_number(number)) return false;
            numbers[i] += rounded;
        }
        return true;
    }

    float numbers[capacity] = {};
};

enum class Seen : std::uint8_t { Not, Glimpsed, TooLarge };

} // namespace nabla::detail
