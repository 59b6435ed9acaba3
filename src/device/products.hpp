// Matrix products on a device.
#pragma once

#include "../nn/linear.hpp"
#include "tiling.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// Whether a factor can be read four elements at a time along one of its loops.
inline bool is_aligned(const Space& piece, std::uint32_t factor, int along) {
    for (int loop = 0; loop < piece.loop_count; ++loop)
        if (loop != along && piece.loops[loop].extent > 1 && piece.loops[loop].strides[factor] % 4 != 0) return false;
    return piece.loops[along].strides[factor] == 1 && piece.loops[along].extent % 4 == 0 &&
           piece.offset(factor) % 4 == 0;
}

/// The loops of a product are the depth, the columns, the rows, and then the batch.
inline Space product_space(const Tensor& a, const Tensor& b, const Shape& batch) {
    const Body &left = body(a), &right = body(b);
    const bool has_rows = left.shape.rank() > 1, has_columns = right.shape.rank() > 1;
    const Index rows = has_rows ? left.shape[-2] : 1, columns = has_columns ? right.shape[-1] : 1;
    Space space{{{}, read(a), read(b)}, {}};
    space.add({left.shape[-1], {0, left.strides[-1], right.strides[has_columns ? -2 : -1], 0}});
    space.add({columns, {1, 0, has_columns ? right.strides[-1] : 0, 1}});
    space.add({rows, {columns, has_rows ? left.strides[-2] : 0, 0, 0}});
    const Strides lefts = batch_strides(a, batch), rights = batch_strides(b, batch),
                  results = contiguous_strides(batch);
    for (int axis = batch.rank() - 1; axis >= 0; --axis)
        space.add_or_merge({batch[axis], {results[axis] * rows * columns, lefts[axis], rights[axis], 0}}, 2);
    return space;
}

inline ProductSizes sizes_of(const Space& product) {
    return {product.points(3), product.loops[2].extent, product.loops[1].extent, product.loops[0].extent};
}

/// Whether the neighbours in memory of a factor's elements differ in depth, rather than along its other loop.
inline bool runs_deep(const Space& product, std::uint32_t factor) {
    const vulkan::Loop& other = product.loops[factor == 1 ? 2 : 1];
    return other.extent == 1 || std::abs(product.loops[0].strides[factor]) < std::abs(other.strides[factor]);
}

inline void multiply_in_tiles(const Space& space, FactorTypes types, const Tiling& tiling, Index part_stride) {
    space.for_pieces(3, 4, [&](const Space& piece) {
        const bool left_runs_deep = runs_deep(piece, 1), right_runs_deep = runs_deep(piece, 2);
        const Shader shader(spirv::product, tiling.across, tiling.blocks, left_runs_deep, right_runs_deep,
                            is_aligned(piece, 1, left_runs_deep ? 0 : 2),
                            is_aligned(piece, 2, right_runs_deep ? 0 : 1));
        Parameters parameters;
        piece.add_offsets(parameters);
        for (int loop = 3; loop >= 0; --loop) piece.add_strides(parameters, loop);
        tiling.add_sizes(parameters, sizes_of(piece), part_stride, piece.places[3].segment != nullptr,
                         piece.loops[0].origin > 0);
        tiling.dispatch(piece, types.given_to(shader), parameters, sizes_of(piece));
    });
}

inline void multiply_by_dot_products(const Space& space, FactorTypes types, const Tiling& tiling, Index part_stride) {
    space.for_pieces(3, 5, [&](const Space& piece) {
        const vulkan::Loop& depth = piece.loops[0];
        const bool by_quads = is_aligned(piece, 1, 0) && is_aligned(piece, 2, 0);
        const Shader shader = lanes_shader(piece, spirv::matvec, spirv::matvec_by_subgroups, by_quads, tiling.lanes,
                                           tiling.lanes > 1 && !runs_deep(space, 2));
        Parameters parameters = strided_parameters(piece, 1, piece.points(1) * tiling.parts);
        parameters.add(depth.extent, depth.strides[1], depth.strides[2], part_stride,
                       piece.places[3].segment != nullptr, depth.origin > 0);
        tiling.dispatch(piece, types.given_to(shader), parameters, sizes_of(piece));
    });
}

/// c = a b + bias. False, with nothing done, unless c is F32.
NABLA_LAZY bool multiply(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c) {
    const Device device = require_one_device(a, b, bias);
    const Shape& shape = shape_of(c);
    if (body(c).dtype != DType::F32) return false;
    if (shape.numel() == 0 || shape_of(a)[-1] == 0) {
        overwrite(c, bias.defined() ? bias : Tensor::zeros({}));
        return true;
    }
    FactorTypes types{factor_type(a), factor_type(b)};
    const Tensor left = cast(placed(a, device), types.left), right = cast(placed(b, device), types.right),
                 biases = packed(bias, device);
    Space space = product_space(left, right, common_batch(a, b));
    space.places[3] = read(biases);
    // The tiles are wider than high, so a result with few columns is computed as its transpose.
    if (space.loops[1].extent <= 32 && space.loops[1].extent < space.loops[2].extent) {
        std::swap(space.loops[1], space.loops[2]);
        std::swap(space.places[1], space.places[2]);
        std::swap(types.left, types.right);
        for (vulkan::Loop& loop : space.loops) std::swap(loop.strides[1], loop.strides[2]);
    }
    const ProductSizes sizes = sizes_of(space);
    Tiling tiling(sizes);
    // Neighbouring invocations read neighbouring elements of the right factor, which is the larger one.
    if (tiling.is_mostly_padding(sizes)) tiling.lanes = lanes_for(sizes.depth, !runs_deep(space, 2));
    tiling.split(sizes, device);
    const Tensor results = tiling.room_for_parts(c);
    space.places[0] = written(results, (tiling.parts - 1) * shape.numel() + 1);
    space.loops[0].longest = tiling.parts * tiling.deepest_part(sizes, device);
    if (tiling.lanes > 0) multiply_by_dot_products(space, types, tiling, shape.numel());
    else multiply_in_tiles(space, types, tiling, shape.numel());
    tiling.add_up_parts(results, c);
    return true;
}

} // namespace gpu

template <class>
bool Matmul::eval_on_device(Attributes, const Tensor& a, const Tensor& b, const Tensor& c) {
    return gpu::multiply(a, b, {}, c);
}

template <class>
bool FullyConnected::eval_on_device(Attributes, const Tensor& x, const Tensor& weights, const Tensor& bias,
                                    const Tensor& y) {
    return gpu::multiply(x, weights.transpose(), bias, y);
}

} // namespace nabla::detail
#endif
