// What a program of tiny steps looks like.
//
// A program is a list of 32-bit fields. A step is its code, the offset of its result, and then what the code lists
// below. Results are whole vectors in a scratch area, each with a slot of its own. So the processor can hand a stored
// vector straight to the load that follows, and can overlap all steps that do not depend on each other.
//
// An offset counts elements from a base. Base 0 is the scratch area, which is meant where none is named, and the others
// are the tensors that the program reads and writes. In the scratch area a Bool is the float 0 or 1.
#pragma once

#include "../../core/config.hpp"

namespace nabla::detail {

using TinyField = std::int32_t;

// clang-format off
enum class TinyCode : std::uint8_t {
    Constant,  ///< the vector itself; these steps come first, so that its elements are aligned
    Broadcast, ///< base, offset
    Load, LoadFlags, ///< base, offset, count
    Gather,    ///< base, count, the offsets
    Neg, Sqrt, Relu, Sigmoid, Tanh, Add, Sub, Mul, Div, Eq, Where, ///< the operands
    Sin, Cos,  ///< the operand; the step for either is Sin, which gives both
    MulAdd, MulsAdd, ///< the operands of a b + c and of a b + c d, whose products are rounded
    Map,       ///< count, three operands, their masks (see MapRun), a MapKernel
    Scalars,   ///< the same for uniform vectors; the count says how many steps from this one on share a call
    Test,      ///< the same for one vector, and a kernel that gives Bool
    Tile,      ///< rows, vectors, a's base, b's base, the bias in b or -1, depth, a's rows, and for each term a's column and b's row
    Dot,       ///< count, pairs of vectors
    // These three start with the length of a record for TinyRedo, and that record.
    Finite,    ///< count, the vectors to be copied
    Solve,     ///< n, columns, a's base, a's offsets, b's vectors row by row
    Cholesky,  ///< n, a's base, a's offsets
    Store, StoreFlags, ///< base, offset, count, the vector
    End,
};
// clang-format on

/// A record starts with this function. A step that doubts its results calls it to compute them again, or to fail.
using TinyRedo = void (*)(const TinyField* record, char* const* bases, void* results);

/// The largest matrix that a step factors.
inline constexpr int tiny_matrix = 8;

/// For what takes several fields.
template <class X>
inline constexpr int fields_in = (sizeof(X) + sizeof(TinyField) - 1) / sizeof(TinyField);

template <class X>
NABLA_INLINE X from_fields(const TinyField* fields) {
    X x;
    std::memcpy(static_cast<void*>(&x), fields, sizeof x);
    return x;
}

} // namespace nabla::detail
