// Convolutions with filters of one pixel. Each image is then its own patch matrix, so they are plain matrix products.
#pragma once

#include "../gemm/gemm.hpp"
#include "geometry.hpp"

namespace nabla::detail::NABLA_ISA {

/// Whether each output reads just the pixel at its own place.
inline bool is_pointwise(const ConvGeometry& g) {
    const auto is_identity = [](const WindowAxis& axis) {
        return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.input == axis.output;
    };
    return is_identity(g.y) && is_identity(g.x);
}

/// No extent is zero.
template <class T>
class PointwiseConvolution {
public:
    /// Small images do better where several share a product (direct.hpp).
    static bool suits(const ConvGeometry& g) {
        return is_pointwise(g) && g.groups == 1 && (g.batch == 1 || g.y.input * g.x.input >= 16);
    }

    explicit PointwiseConvolution(const ConvGeometry& g)
        : batch_(g.batch), channels_(g.in_channels), filters_(g.out_channels), pixels_(g.y.input * g.x.input) {}

    void forward(const T* input, const T* weights, const T* bias, T* output) const {
        multiply_images({weights, filters_, channels_, channels_, 1}, input, bias, output);
    }

    void backward_input(const T* upstream, const T* weights, T* gradient) const {
        multiply_images({weights, channels_, filters_, 1, channels_}, upstream, nullptr, gradient);
    }

    /// Returns false, with nothing done, if an image is too little work to keep the threads busy.
    bool backward_weights(const T* input, const T* upstream, T* gradient) const {
        if (batch_ > 1 && product_work(filters_, channels_, pixels_) < 2 * least_task_work) return false;
        const MatrixView<T> total{gradient, filters_, channels_, channels_, 1};
        sum_in_parts(0, batch_, 16, 1, total, [&](const PartialSums<T>& parts) {
            for (Index image = parts.begin; image < parts.end; ++image)
                gemm<T>({{upstream + image * filters_ * pixels_, filters_, pixels_, pixels_, 1},
                         {input + image * channels_ * pixels_, pixels_, channels_, 1, pixels_},
                         parts.total,
                         1,
                         image > parts.begin});
        });
        return true;
    }

private:
    /// result = weights * image + bias, for every image.
    void multiply_images(const MatrixView<const T>& weights, const T* images, const T* bias, T* result) const {
        const Index weights_stride = 0, image_stride = weights.columns * pixels_;
        ProductBatch<T> products{
            {weights, {images, weights.columns, pixels_, pixels_, 1}, {result, weights.rows, pixels_, pixels_, 1}},
            batch_,
            1,
            &batch_,
            &weights_stride,
            &image_stride};
        products.first.row_bias = bias;
        multiply_batch(products);
    }

    Index batch_, channels_, filters_, pixels_;
};

} // namespace nabla::detail::NABLA_ISA
