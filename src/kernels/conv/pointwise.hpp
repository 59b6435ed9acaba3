// Convolutions with filters of one pixel. Each image is then its own patch matrix, so they are plain matrix products.
#pragma once

#include "../gemm/gemm.hpp"
#include "lanes.hpp"

namespace nabla::detail::NABLA_ISA {

/// Whether each output reads just the pixel at its own place.
NABLA_NOINLINE inline bool is_pointwise(const ConvGeometry& g) {
    const auto is_identity = [](const WindowAxis& axis) {
        return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
    };
    return is_identity(g.y) && is_identity(g.x);
}

/// No extent is zero.
NABLA_LAZY class PointwiseConvolution {
public:
    /// Small images do better where several share a product (direct.hpp).
    static bool suits(const ConvGeometry& g) {
        return is_pointwise(g) && g.groups == 1 && (g.batch == 1 || g.y.input * g.x.input >= 16);
    }

    /// The same for a product that sums over `depth` planes. Many short planes are better copied (direct.hpp) if almost
    /// every vector of them would straddle two cache lines.
    NABLA_NOINLINE static bool suits(const ConvGeometry& g, Index depth, const ElementType& type) {
        const Index pixels = g.y.input * g.x.input;
        const bool straddles = type.lanes == type.line && pixels % type.line != 0;
        return suits(g) && !(straddles && depth >= 384 && pixels >= 32 && pixels < 100);
    }

    PointwiseConvolution(const ConvGeometry& g, const ProductKernels& kernels)
        : kernels_(kernels), batch_(g.batch), channels_(g.in_channels), filters_(g.out_channels),
          pixels_(g.y.input * g.x.input) {}

    void forward(UntypedPointer input, UntypedPointer weights, UntypedPointer bias, UntypedPointer output,
                 const BlockEpilogue* epilogue) const {
        multiply_images({weights, filters_, channels_, channels_, 1}, input, bias, output, epilogue);
    }

    NABLA_NOINLINE void backward_input(UntypedPointer upstream, UntypedPointer weights, UntypedPointer gradient,
                                       bool may_copy) const {
        if (batch_ == 1 || pixels_ > 256 || filters_ < 32 || !may_copy)
            return multiply_images({weights, channels_, filters_, 1, channels_}, upstream, nullptr, gradient);
        // Each image's product would transpose the weights again, which a small image does not repay.
        const Index pitch = padded_stride(filters_, kernels_.cache_line);
        const UntypedWorkspace transposed(channels_ * pitch, kernels_.element_size);
        if (weights.is_narrow()) kernels_.pack({weights, channels_, filters_, 1, channels_}, pitch, transposed.data());
        else gather_runs(weights, filters_, channels_, channels_, transposed.data(), pitch);
        multiply_images({transposed.data(), channels_, filters_, pitch, 1}, upstream, nullptr, gradient);
    }

    /// Returns false, with nothing done, if an image is too little work to keep the threads busy.
    NABLA_NOINLINE bool backward_weights(UntypedPointer input, UntypedPointer upstream, UntypedPointer gradient) const {
        if (batch_ > 1 && product_work(filters_, channels_, pixels_) < 2 * least_task_work) return false;
        const MatrixView<Untyped> total{gradient, filters_, channels_, channels_, 1};
        sum_in_parts(0, batch_, 16, 1, total, [&](const PartialSums& parts) {
            for (Index image = parts.begin; image < parts.end; ++image)
                multiply_single(kernels_, {{upstream + image * filters_ * pixels_, filters_, pixels_, pixels_, 1},
                                           {input + image * channels_ * pixels_, pixels_, channels_, 1, pixels_},
                                           parts.total,
                                           1,
                                           image > parts.begin});
        });
        return true;
    }

private:
    /// result = weights * image + bias, for every image.
    NABLA_NOINLINE void multiply_images(const MatrixView<const Untyped>& weights, UntypedPointer images,
                                        UntypedPointer bias, UntypedPointer result,
                                        const BlockEpilogue* epilogue = nullptr) const {
        const Index weights_stride = 0, image_stride = weights.columns * pixels_;
        ProductBatch products{
            {weights, {images, weights.columns, pixels_, pixels_, 1}, {result, weights.rows, pixels_, pixels_, 1}},
            batch_,
            1,
            &batch_,
            &weights_stride,
            &image_stride};
        products.first.row_bias = bias;
        products.epilogue = epilogue;
        multiply_batch(kernels_, products);
    }

    const ProductKernels& kernels_;
    Index batch_, channels_, filters_, pixels_;
};

} // namespace nabla::detail::NABLA_ISA
