// Rounds the other factor of a quantized product to 8 bits, so that the product can be summed in integers. Each group
// of 32 has a scale of its own, so an outlier costs only its neighbours their digits.
#pragma once

#include "../gemm/matrix_view.hpp"
#include "../simd/bytes.hpp"
#include "layout.hpp"

namespace nabla::detail::NABLA_ISA {

struct RoundedGroup {
    std::int8_t codes[QuantizedLayout::group_columns]; ///< from -127 to 127, and 0 past the end of the row
    float scale;                                       ///< NaN if a number of the group is not finite
    /// Where a dot product with the codes starts. It cancels the offset that makes the codes of weights unsigned.
    std::int32_t start;
};

/// Rounds the group of one row of x that starts at `column`.
template <class B>
NABLA_INLINE void round_group(const MatrixView<const float>& x, Index row, Index column, int offset, RoundedGroup& to) {
    using V = typename B::Floats;
    constexpr int count = QuantizedLayout::group_columns;
    const float* from = &x(row, column);
    float gathered[count];
    if (x.column_stride != 1 || x.columns - column < count) {
        for (int i = 0; i < count; ++i) gathered[i] = column + i < x.columns ? from[i * x.column_stride] : 0;
        from = gathered;
    }
    V most = V::load(from).abs();
    auto is_finite = most.is_finite();
    for (int i = V::width; i < count; i += V::width) {
        const V magnitude = V::load(from + i).abs();
        most = most.at_least_number(magnitude);
        is_finite = is_finite && magnitude.is_finite();
    }
    const float largest = most.largest();
    if (!V::all(is_finite) || largest == 0) {
        to = {{}, V::all(is_finite) ? 0 : quiet_nan<float>(), 0};
        return;
    }
    // The reciprocal of a tiny number would overflow.
    const Lane<float> boost = largest < 0x1p-64F ? 0x1p64F : 1;
    const V factor = (Lane<float>(127) / (boost * largest)).fenced().value;
    B sum(0);
    for (int i = 0; i < count; i += V::width) {
        const B codes = B::rounded((V::load(from + i) * boost.value).fenced() * factor);
        codes.store_bytes(to.codes + i);
        sum = sum + codes;
    }
    to.scale = largest * (1.0F / 127);
    to.start = -offset * static_cast<std::int32_t>(sum.to_floats().sum());
}

} // namespace nabla::detail::NABLA_ISA
