// How a batch of matrix products is shared among a device's groups. Convolutions are such batches too.
#pragma once

#include "reduction.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

struct ProductSizes {
    Index items, rows, columns, depth;

    Index results() const { return items * rows * columns; }
};

/// The dtype in which shaders/factors.glsl takes `x`.
inline DType factor_type(const Tensor& x) { return size_of(body(x).dtype) == 2 ? body(x).dtype : DType::F32; }

/// The dtypes of the two factors, which are the last constants of a shader that includes that file.
struct FactorTypes {
    DType left, right;

    Shader given_to(Shader shader) const {
        shader.constants[9] = static_cast<std::uint32_t>(left);
        shader.constants[10] = static_cast<std::uint32_t>(right);
        return shader;
    }
};

/// A group computes either one tile of the results, by shaders/tiles.glsl, or a few dot products.
class Tiling {
public:
    Index across = 16, blocks = 2; ///< the shape of a tile
    Index lanes = 0;               ///< how many invocations share a dot product; 0 if there are tiles
    Index parts = 1;               ///< of the depth, each with results of its own

    explicit Tiling(const ProductSizes& sizes) {
        if (sizes.rows <= 16) across = 32;
        if (sizes.rows <= 32 || groups(sizes) < enough_groups / 2) blocks = 1;
    }

    /// Whether tiles would hold almost nothing but zeros.
    bool is_mostly_padding(const ProductSizes& sizes) const {
        const auto growth = [](Index size, Index unit) {
            return static_cast<double>(round_up(size, unit)) / static_cast<double>(size);
        };
        return growth(sizes.rows, height()) * growth(sizes.columns, width()) * growth(sizes.depth, slice) > 12;
    }

    /// The depth that one group may cover. A longer running sum would be inaccurate.
    Index deepest_part() const { return lanes > 0 ? 1024 * lanes : 8192; }

    /// The same, or less, so that the work that one dispatch may have is spread over enough groups.
    Index deepest_part(const ProductSizes& sizes, Device device) const {
        const double each = gpu_of(device).connection.limits.dispatch_work /
                            static_cast<double>(std::min(groups(sizes), enough_groups / 2));
        Index depth = deepest_part();
        while (depth > 256 && group_work(depth) > each) depth /= 2;
        return depth;
    }

    /// Cuts the depth into parts if the results alone would leave most of a GPU idle.
    void split(const ProductSizes& sizes, Device device, Index least = 1) {
        const Index shallowest = lanes > 0 ? 32 * lanes : 512;
        parts = std::max(std::min(enough_groups / groups(sizes), sizes.depth / shallowest), least);
        while (parts > 1 && !can_reach(device, parts * sizes.results())) parts /= 2;
    }

    void dispatch(const Space& piece, const Shader& shader, const Parameters& parameters,
                  const ProductSizes& sizes) const {
        piece.dispatch(shader, parameters, groups(sizes), group_work(divide_up(sizes.depth, parts)));
    }

    /// Adds the parameters that product.comp and convolution.glsl end with.
    Parameters& add_sizes(Parameters& parameters, const ProductSizes& sizes, Index part_stride, bool has_bias,
                          bool accumulates) const {
        return parameters.add(sizes.items, sizes.rows, sizes.columns, sizes.depth, parts, part_stride, has_bias,
                              accumulates);
    }

    /// Where the shader is to write: `result` itself, unless the depth is split into parts.
    NABLA_LAZY Tensor room_for_parts(const Tensor& result) const {
        return parts > 1 ? allocate(Shape(parts, shape_of(result).numel()), DType::F32, device_of(result)) : result;
    }

    NABLA_LAZY void add_up_parts(const Tensor& room, const Tensor& result) const {
        if (parts == 1) return;
        const Shape& shape = shape_of(result);
        gpu::overwrite(result,
                       reshaped(reduce_axis(ReducePass::OfValues, {room}, {1, parts, shape.numel()}).values, shape));
    }

private:
    static constexpr Index enough_groups = 256;
    static constexpr Index slice = 16; ///< the depth that a tile takes at once

    Index height() const { return vulkan::group_size / across * 4 * blocks; }
    Index width() const { return across * 4 * blocks; }

    Index groups(const ProductSizes& sizes) const {
        if (lanes > 0) return divide_up(sizes.results() * parts * lanes, vulkan::group_size);
        return sizes.items * divide_up(sizes.rows, height()) * divide_up(sizes.columns, width()) * parts;
    }

    /// A tile costs the same however little of it lies inside the result. Fetching and storing count too.
    double group_work(Index depth) const {
        constexpr Index access = vulkan::element_work / 2;
        if (lanes > 0) return static_cast<double>(vulkan::group_size * (divide_up(depth, lanes) + 4) * access);
        const Index area = height() * width();
        return static_cast<double>(round_up(depth, slice) * (area + (height() + width()) * access) + area * access);
    }
};

} // namespace nabla::detail::gpu
#endif
