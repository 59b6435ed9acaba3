// What the kernels for exact products of bytes are given, already checked.
//
// A result is the sum of (left - its zero point) (right - its zero point), plus a bias. All of that is computed modulo
// 2^32, so it is exact whenever the true sum fits in an int32_t, whatever happens on the way.
#pragma once

#include "../conv/geometry.hpp"
#include "../gemm/matrix_view.hpp"
#include "../simd/bytes.hpp"

namespace nabla::detail::NABLA_ISA {

/// A matrix of I8 or U8. A left factor has a zero point for each row, and a right one for each column.
struct ByteFactor {
    MatrixView<const std::uint8_t> bytes;
    bool is_signed;
    const std::uint8_t* zero_points; ///< signed if the bytes are
    Index zero_stride;               ///< 0 if all share one

    /// `^` with this gives unsigned bytes for an offset of 128, and signed ones for 0. That moves all elements and zero
    /// points by the same amount, so their differences stay.
    std::uint8_t flip_for(int offset) const { return static_cast<std::uint8_t>(is_signed ? offset : 128 - offset); }

    /// A zero point after that change.
    int zero_point(Index line, int offset) const {
        return (zero_points[line * zero_stride] ^ flip_for(128)) + offset - 128;
    }

    ByteFactor transposed() const { return {bytes.transposed(), is_signed, zero_points, zero_stride}; }
};

/// The bytes that a scaled sum may become.
struct ByteRange {
    int zero_point, lowest, highest;
};

/// Where the sums go, and what happens to them on the way. The column strides of `bias` and `scale` are 0 or 1.
struct IntegerOutput {
    void* data; ///< bytes if there is a scale, and else int32_t
    Index row_stride;
    MatrixView<const std::int32_t> bias; ///< may be null, with strides of 0
    MatrixView<const float> scale;       ///< the same; finite
    ByteRange range;

    Index element_size() const { return scale.data ? 1 : 4; }
    char* at(Index row, Index column) const {
        return static_cast<char*>(data) + (row * row_stride + column) * element_size();
    }
};

struct IntegerProduct {
    ByteFactor left, right;
    IntegerOutput output;

    Index rows() const { return left.bytes.rows; }
    Index depth() const { return left.bytes.columns; }
    Index columns() const { return right.bytes.columns; }
};

/// The padding counts as the input's zero point, and so adds nothing.
struct IntegerConvolution {
    ConvGeometry geometry;
    ByteFactor input;     ///< contiguous, with one zero point and a row for each channel of each image
    ByteFactor weights;   ///< contiguous, with a row for each filter
    IntegerOutput output; ///< of the first image, with a row for each filter

    IntegerOutput output_of(Index image) const {
        IntegerOutput result = output;
        result.data = output.at(image * geometry.out_channels, 0);
        return result;
    }
};

/// round(sum * scale) + zero point, within the range. The product is formed in F32, and halves go to the even
/// neighbour.
template <class B>
NABLA_INLINE B rescaled(const B& sums, const typename B::Floats& scale, const ByteRange& range) {
    using V = typename B::Floats;
    const V lowest = range.lowest - range.zero_point, highest = range.highest - range.zero_point;
    return B::rounded((sums.to_floats() * scale).at_least_number(lowest).at_most_number(highest)) + B(range.zero_point);
}

} // namespace nabla::detail::NABLA_ISA
