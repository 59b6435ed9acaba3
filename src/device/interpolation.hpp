// Resizing on a device, made of operations that have shaders.
#pragma once

#include "../nn/interpolation.hpp"
#include "../ops/pieces.hpp"
#include "../ops/sums.hpp"
#include "indexing.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// Multiplies the last or the last but one axis by a matrix: takes the elements that each row reads, weighs them and
/// adds them up. Rows that are short of entries read a zero behind the input, and not an element that may be infinite.
NABLA_LAZY Tensor resampled(const Tensor& x, const SparseMatrix<float>& matrix, int axis) {
    Index longest = 1;
    for (Index row = 0; row < matrix.rows; ++row)
        longest = std::max(longest, matrix.starts[row + 1] - matrix.starts[row]);
    const Tensor columns = Tensor::full({longest, matrix.rows}, matrix.columns, DType::I64);
    const Tensor weights = Tensor::zeros({longest, matrix.rows});
    for (Index row = 0; row < matrix.rows; ++row) {
        Index at = row;
        for (const auto* entry = matrix.row(row); entry != matrix.row(row + 1); ++entry, at += matrix.rows) {
            elements<Index>(columns)[at] = entry->column;
            elements<float>(weights)[at] = entry->weight;
        }
    }
    const Tensor source = matrix.size() < longest * matrix.rows ? x.pad(axis, 0, 1) : x;
    const Tensor taken = take_in_range(source, placed(columns, device_of(x)), x.rank() + axis);
    const Tensor terms = taken.mul(placed(axis == -2 ? weights.unsqueeze(-1) : weights, device_of(x)));
    return longest == 1 ? terms.squeeze(axis - 1) : terms.sum(axis - 1);
}

NABLA_LAZY Tensor picked(const Tensor& x, const Picks& picks, int axis) {
    const Tensor positions = uninitialized(Shape(picks.outputs), DType::I64);
    for (Index i = 0; i < picks.outputs; ++i) elements<Index>(positions)[i] = picks.sources[i];
    return take_in_range(x, placed(positions, device_of(x)), x.rank() + axis);
}

} // namespace gpu

template <class>
bool Resize::eval_on_device(const Resizing& r, const Tensor& x, const Tensor& y) {
    if (r.channels_last || (!r.only_copies() && !gpu::are_single(y))) return false;
    if (shape_of(y).numel() == 0) return true;
    const auto along = [&](const Tensor& from, const ResizedAxis& resized, int axis) {
        return r.only_copies() ? gpu::picked(from, r.picks(resized), axis)
                               : gpu::resampled(cast(from, DType::F32), r.matrix<float>(resized), axis);
    };
    const Tensor wide = along(x, r.x, -1);
    overwrite(y, r.axes == 1 ? wide : along(wide, r.y, -2));
    return true;
}

} // namespace nabla::detail
#endif
