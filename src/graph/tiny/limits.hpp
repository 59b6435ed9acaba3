// How small an instruction must be for `compile` to join it with its neighbours into a program of tiny steps. The
// passes before that one leave such instructions alone.
#pragma once

#include "../../kernels/simd/dispatch.hpp"

namespace nabla::detail {

/// The most elements in an F32 or F64 value on the CPU. A microcontroller is spared the code for all of this.
inline constexpr Index tiny_elements = is_compact ? 0 : 256;

/// For (rows, depth) times (depth, columns), with any batch counted among the rows. The right factor may be far larger
/// if it is steady, since it is then laid out for the kernel ahead of the calls.
constexpr bool is_tiny_product(Index rows, Index depth, Index columns, bool is_right_steady) {
    if (std::max({rows, depth, columns}) > tiny_elements || rows * std::max(depth, columns) > tiny_elements)
        return false;
    if (!is_right_steady) return depth * columns <= tiny_elements;
    return rows * depth * columns <= (rows == 1 ? 128 : 32) * tiny_elements;
}

} // namespace nabla::detail
