// The steps that `compile` makes of a product or a convolution: one that packs its weights, and one that computes it
// from those and runs an elementwise chain on each block of the result.
#pragma once

#include "../../kernels/conv/few_pixels.hpp"
#include "../../kernels/conv/winograd_packed.hpp"
#include "../../kernels/map/chain_tiles.hpp"
#include "../../nn/linear.hpp"
#include "../../ops/convolution.hpp"

namespace nabla::detail {

NABLA_LAZY NABLA_NOINLINE const ProductKernels& product_kernels_for(DType dtype) {
    return dtype == DType::F32 ? product_kernels<float>() : product_kernels<double>();
}

/// Reads F32 or F64 weights as a matrix with these extents and strides, and gives that to `pack_whole`.
struct PackWeights : Discrete<1> {
    static constexpr const char* name = "pack_weights";
    struct Attributes {
        Index rows, columns, row_stride, column_stride;
        Index taps = 1;
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& weights) {
        const Index width = product_kernels_for(body(weights).dtype).tiles.tiling.panel_width();
        return {{divide_up(a.columns, width), a.rows, width}, body(weights).dtype};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& weights, const Tensor& packed) {
        pack_whole(product_kernels_for(body(packed).dtype),
                   {pointer_to(weights), a.rows, a.columns, a.row_stride, a.column_stride}, a.taps, pointer_to(packed));
    }
};
template <>
inline constexpr std::uint32_t primitive_id<PackWeights> = id_of_name("PackWeights");

/// Contiguous 3x3 filters in F32, for Winograd's method.
struct PackFilters : Discrete<1> {
    static constexpr const char* name = "pack_filters";
    struct Attributes {
        Index filters, channels;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor&) {
        return {PackedFilters{nullptr, a.filters, a.channels}.size(), DType::F32};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& weights, const Tensor& packed) {
        pack_filters(elements<float>(weights), {elements<float>(packed), a.filters, a.channels});
    }
};
template <>
inline constexpr std::uint32_t primitive_id<PackFilters> = id_of_name("PackFilters");

/// The inputs are those of `FullyConnected`, `Matmul` or `ConvForward`, the packed weights, and the operands of the
/// chain. With `PackWeights` it does without the plain weights.
struct FusedProduct {
    enum Input : int { X, Weights, Bias, Packed, Operands };

    struct Attributes {
        const Primitive* original; ///< `FullyConnected`, `Matmul` or `ConvForward`
        ConvAttributes convolution;
        Shape shape;
        DType dtype;
        /// The result is a stack of matrices with these extents. Those of a convolution have a row for each filter.
        Index rows, columns;
        bool has_chain;
        Index operand_strides[Chain::max_inputs][3]; ///< from one matrix, row and column to the next
        Chain chain;
    };

    NABLA_LAZY static const Primitive& primitive() {
        static constexpr Primitive table = [] {
            Primitive result{"fused_product", infer<>, eval<>};
            result.id = id_of_name("FusedProduct");
            return result;
        }();
        return table;
    }

private:
    static const Attributes& attributes_of(const Application& a) {
        return *static_cast<const Attributes*>(a.attributes.data);
    }

    NABLA_LAZY static void infer(const Application& a, Spec* spec) {
        new (spec) Spec(attributes_of(a).shape, attributes_of(a).dtype);
    }

    NABLA_LAZY static void eval(const Application& a) {
        const Attributes& step = attributes_of(a);
        const Index count = step.shape.numel();
        const MatrixView<Untyped> whole{pointer_to(a.outputs[0]), count / step.columns, step.columns, step.columns, 1};
        const auto finish = [&](const MatrixView<Untyped>& block) { run_chain_on(a, block); };
        const BlockEpilogue callback = finish, *const epilogue = step.has_chain ? &callback : nullptr;
        const bool is_convolution = step.original->id == primitive_id<ConvForward>;
        if (!a.inputs[Weights].defined()) run_packed(a, is_convolution, whole, epilogue);
        else if (is_convolution) convolve(a, whole, epilogue);
        else multiply(a, epilogue);
    }

    NABLA_LAZY static void run_packed(const Application& a, bool is_convolution, const MatrixView<Untyped>& c,
                                      const BlockEpilogue* epilogue) {
        const Attributes& step = attributes_of(a);
        const ProductKernels& kernels = product_kernels_for(step.dtype);
        const Tensor biases = dense_bias(a);
        const UntypedPointer bias = biases.defined() ? pointer_to(biases) : nullptr, b = pointer_to(a.inputs[Packed]);
        if (is_convolution)
            convolve_few_pixels(kernels, step.convolution.geometry, pointer_to(dense(a.inputs[X], step.dtype)), b, bias,
                                c.data, epilogue);
        else
            multiply_packed(kernels,
                            {plain_matrix<const Untyped>(a.inputs[X], false), {b, 0, 0, 0, 0}, c, 1, false, bias},
                            epilogue);
    }

    NABLA_LAZY NABLA_NOINLINE static Tensor dense_bias(const Application& a) {
        return a.inputs[Bias].defined() ? dense(a.inputs[Bias], attributes_of(a).dtype) : Tensor();
    }

    /// It goes through the original primitive, so that only a function with a convolution has the kernels for one.
    NABLA_LAZY static void convolve(const Application& a, const MatrixView<Untyped>& whole,
                                    const BlockEpilogue* epilogue) {
        const Attributes& step = attributes_of(a);
        const ConvGeometry& g = step.convolution.geometry;
        const PackedFilters filters{or_null<float>(a.inputs[Packed]), g.out_channels, g.in_channels};
        const auto multiply_share = [&](const FilterShare& share) { multiply_packed_filters(filters, share); };
        const Callback<const FilterShare&> callback = multiply_share;
        ConvExtras extras{epilogue, filters.data ? &callback : nullptr};
        const ExtendedConvAttributes extended{step.convolution, &extras};
        const auto run_original = [&](Bytes attributes) {
            step.original->eval({*step.original, attributes, {a.inputs.operands, Packed}, a.outputs});
        };
        run_original({&extended, sizeof extended});
        if (!extras.has_failed) return;
        run_original({&step.convolution, sizeof step.convolution});
        if (epilogue) (*epilogue)(whole);
    }

    NABLA_LAZY static void multiply(const Application& a, const BlockEpilogue* epilogue) {
        const Attributes& step = attributes_of(a);
        const Tensor &x = a.inputs[X], bias = dense_bias(a);
        const Tensor b =
            step.original->id == primitive_id<Matmul> ? a.inputs[Weights] : permuted(a.inputs[Weights], {1, 0});
        const Shape batch = common_batch(x, b);
        const Strides lefts = batch_strides(x, batch), rights = batch_strides(b, batch);
        ProductBatch products{product_of(x, b, or_null<char>(bias), a.outputs[0]),
                              batch.numel(),
                              batch.rank(),
                              batch.begin(),
                              lefts.begin(),
                              rights.begin()};
        products.epilogue = epilogue;
        products.join_items();
        multiply_batch(product_kernels_for(step.dtype), products);
    }

    /// The block may reach from one matrix of the stack into the next.
    NABLA_LAZY NABLA_NOINLINE static void run_chain_on(const Application& a, const MatrixView<Untyped>& block) {
        const Attributes& step = attributes_of(a);
        const Index offset = (block.data.as<char>() - body(a.outputs[0]).data) / block.data.element_size();
        const Index column = offset % step.columns;
        Index matrix = offset / step.columns / step.rows, row = offset / step.columns % step.rows;
        for (Index done = 0; done < block.rows; ++matrix, row = 0) {
            const Index rows = std::min(block.rows - done, step.rows - row);
            Tile operands[Chain::max_inputs];
            for (int i = 0; Operands + i < a.inputs.count; ++i) {
                const Body& x = body(a.inputs[Operands + i]);
                const Index* const strides = step.operand_strides[i];
                const Index first = matrix * strides[0] + row * strides[1] + column * strides[2];
                operands[i] = {x.data + first * size_of(x.dtype), strides[1], strides[2]};
            }
            run_chain_in_place(step.chain, (block.data + done * step.columns).as<void>(), step.columns, operands, rows,
                               block.columns);
            done += rows;
        }
    }
};

} // namespace nabla::detail
