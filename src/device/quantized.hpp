// Quantized weights on a device. The shaders read their codes and scales as they lie, and round no activations.
#pragma once

#include "../ops/quantized_primitives.hpp"
#include "elementwise.hpp"
#include "tiling.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// The constants of shaders/quantized_rows.comp.
enum class QuantizedTask : std::uint8_t { Multiply, Widen, Take };

/// A part of a quantized matrix that fits the bindings.
struct QuantizedBlock {
    Index row, column; ///< where it starts in the whole
    QuantizedLayout layout;
    Place codes, scales;

    /// The parameters of shaders/quantized.glsl, as far as they tell of the weights.
    Parameters parameters(const Space& piece, Index row_origin, Index column_origin) const {
        Parameters result;
        piece.add_offsets(result);
        return result.add(layout.rows, layout.columns, row_origin, column_origin);
    }
};

/// Calls `function(block)` for blocks that cover a matrix that is not empty. Each is a quantized matrix of its own:
/// some whole panels, or else some whole groups of one panel.
template <class Function>
void for_blocks(const QuantizedLayout& whole, const Tensor& given_codes, const Tensor& given_scales,
                const Function& function) {
    const Tensor codes =
        body(given_codes).offset % 4 == 0 ? dense(given_codes, DType::U8) : detail::copy_of(given_codes, DType::U8);
    const Tensor scales = dense(given_scales, DType::BF16);
    const auto fits = [&](Index rows, Index columns) {
        const QuantizedLayout block{rows, columns, whole.bits};
        const Index bytes = std::max(block.code_bytes(), 2 * block.scale_count());
        return vulkan::fits_binding(gpu_of(device_of(codes)), divide_up(bytes, 4));
    };
    constexpr Index panel = QuantizedLayout::panel_rows, group = QuantizedLayout::group_columns;
    Index height = whole.rows, width = whole.columns;
    while (height > panel && !fits(height, width)) height = round_up(divide_up(height, 2), panel);
    while (width > group && !fits(height, width)) width = round_up(divide_up(width, 2), group);
    for (Index row = 0; row < whole.rows; row += height)
        for (Index column = 0; column < whole.columns; column += width) {
            const QuantizedLayout layout{std::min(height, whole.rows - row), std::min(width, whole.columns - column),
                                         whole.bits};
            QuantizedBlock block{row, column, layout, read(codes, layout.code_bytes()),
                                 read(scales, layout.scale_count())};
            block.codes.offset += whole.codes_at(row, column);
            block.scales.offset += whole.scales_at(row, column);
            function(block);
        }
}

/// y = x W, or x Wᵀ. Both x and y are contiguous F32, and not empty.
NABLA_LAZY void multiply_quantized(const Tensor& x, const QuantizedLayout& weights, const Tensor& codes,
                                   const Tensor& scales, bool transposed, const Tensor& y) {
    const Device device = device_of(y);
    const Index depth = shape_of(x)[-1], columns = shape_of(y)[-1], count = shape_of(y).numel();
    const ProductSizes sizes{1, count / columns, columns, depth};
    Tiling tiling(sizes);
    if (transposed && tiling.is_mostly_padding(sizes)) tiling.lanes = 8;
    tiling.split(sizes, device);
    const Tensor results = tiling.room_for_parts(y);
    const Shader shader =
        tiling.lanes > 0
            ? Shader(spirv::quantized_rows, QuantizedTask::Multiply, tiling.lanes, true, 0, weights.bits)
            : Shader(spirv::quantized_product, tiling.across, tiling.blocks, true, transposed, weights.bits);
    for_blocks(weights, codes, scales, [&](const QuantizedBlock& block) {
        const Index first_depth = transposed ? block.column : block.row;
        Space space{{written(results, (tiling.parts - 1) * count + 1), read(x), block.codes, block.scales}, {}};
        space.places[0].offset += transposed ? block.row : block.column;
        space.places[1].offset += first_depth;
        space.add({transposed ? block.layout.columns : block.layout.rows,
                   {0, 1},
                   tiling.parts * tiling.deepest_part(sizes, device)});
        space.add({transposed ? block.layout.rows : block.layout.columns, {1, 0}});
        space.add({sizes.rows, {columns, depth}});
        // The rows are halved first, so the other two loops are cut only while they are long, and so at whole quads.
        space.for_pieces(0, 3, [&](const Space& piece) {
            const vulkan::Loop &deep = piece.loops[0], &across = piece.loops[1];
            const ProductSizes own{1, piece.loops[2].extent, across.extent, deep.extent};
            Parameters parameters = transposed ? block.parameters(piece, across.origin, deep.origin)
                                               : block.parameters(piece, deep.origin, across.origin);
            parameters.add(own.rows, own.columns, own.depth, tiling.parts, count, first_depth + deep.origin > 0,
                           columns, depth);
            tiling.dispatch(piece, shader, parameters, own);
        });
    });
    tiling.add_up_parts(results, y);
}

} // namespace gpu

template <class>
bool QuantizedProduct::eval_on_device(const Attributes& a, const Tensor& x, const Tensor& bias, const Tensor& codes,
                                      const Tensor& scales, const Tensor& y) {
    const Device device = require_one_device(x, bias, codes);
    if (body(y).dtype != DType::F32) return false;
    if (shape_of(y).numel() == 0 || shape_of(x).numel() == 0) {
        overwrite(y, bias.defined() ? bias : Tensor::zeros({}));
        return true;
    }
    gpu::multiply_quantized(gpu::packed(x, device), a.weights.layout(), codes, scales, a.form != Form::Plain, y);
    if (bias.defined()) map_into<op::Add>(y, y, bias); // the product has no binding left for it
    return true;
}

template <class>
bool Dequantize::eval_on_device(const Attributes& a, const Tensor& codes, const Tensor& scales, const Tensor& indices,
                                const Tensor& y) {
    using namespace gpu;
    if (shape_of(y).numel() == 0) return true;
    const QuantizedLayout weights = QuantizedExtents::of(a.shape, a.bits).layout();
    const bool takes = indices.defined();
    if (takes && weights.rows > Index{1} << 30) return false;
    const Tensor positions = takes ? dense(placed(indices, device_of(y)), DType::I64) : indices;
    const Index part_rows = extent_of(a.shape, 1, a.shape.rank() - 1), part_stride = part_rows * weights.columns;
    const Shader shader(spirv::quantized_rows, takes ? QuantizedTask::Take : QuantizedTask::Widen, 1, false, 0, a.bits);
    for_blocks(weights, codes, scales, [&](const QuantizedBlock& block) {
        Space space{{written(y), read(positions), block.codes, block.scales}, {}};
        space.places[0].offset += block.column + (takes ? 0 : block.row * weights.columns);
        space.add({block.layout.columns, {1}});
        space.add({takes ? part_rows : block.layout.rows, {weights.columns}});
        space.add({takes ? shape_of(positions).numel() : 1, {part_stride, 2}});
        space.for_pieces(0, 3, [&](const Space& piece) {
            const vulkan::Loop &columns = piece.loops[0], &rows = piece.loops[1];
            Parameters parameters = block.parameters(piece, rows.origin - (takes ? block.row : 0), columns.origin);
            parameters.add(rows.extent, columns.extent, part_rows, piece.loops[2].extent, part_stride, false,
                           weights.columns);
            piece.dispatch_each(shader, parameters, piece.points(), 2);
        });
    });
    return true;
}

} // namespace nabla::detail
#endif
