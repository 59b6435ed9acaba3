// The primitives of `Quantized`. A quantized matrix reaches them as two constant inputs, its codes and its scales.
#pragma once

#include "../kernels/quantized/dequantize.hpp"
#include "../kernels/quantized/product.hpp"
#include "../kernels/quantized/quantize.hpp"
#include "matmul.hpp"

namespace nabla::detail {

/// The rest of a quantized matrix, as attributes.
struct QuantizedExtents {
    Index rows, columns, bits;

    /// All axes but the last count as rows.
    static QuantizedExtents of(const Shape& shape, Index bits) {
        return {extent_of(shape, 0, shape.rank() - 1), shape[-1], bits};
    }

    QuantizedLayout layout() const { return {rows, columns, static_cast<int>(bits)}; }
};

/// Those inputs as the kernels take them. They are contiguous already, unless they are the placeholders of NoInit.
struct DenseCodes {
    Tensor codes, scales;
    QuantizedMatrix matrix;

    NABLA_LAZY DenseCodes(const QuantizedExtents& extents, const Tensor& given_codes, const Tensor& given_scales)
        : codes(dense(given_codes, DType::U8)),
          scales(dense(given_scales, DType::BF16)), matrix{extents.layout(), elements<std::uint8_t>(codes),
                                                           elements<BFloat16>(scales)} {}
};

/// `x` in this dtype, and so that `rows_of` can read it. It is copied only if need be.
NABLA_LAZY Tensor in_rows(const Tensor& x, DType dtype) {
    return shape_of(x).rank() == 2 ? cast(x, dtype) : dense(x, dtype);
}

template <class T>
MatrixView<T> rows_of(const Tensor& x) {
    const Shape& shape = shape_of(x);
    if (shape.rank() == 2) return matrix_of<T>(x);
    return {elements<T>(x), extent_of(shape, 0, shape.rank() - 1), shape[-1], shape[-1], 1};
}

/// Gives the codes and the scales.
struct Quantize : Discrete<1> {
    static constexpr const char* name = "quantize";
    static constexpr int outputs = 2;
    struct Attributes {
        Index bits;
    };

    NABLA_LAZY static std::array<Spec, 2> infer(Attributes a, const Tensor& weights) {
        if (shape_of(weights).rank() == 0) fail<ShapeError>("the weights need an axis to form groups along");
        const QuantizedLayout layout = QuantizedExtents::of(shape_of(weights), a.bits).layout();
        return {Spec(layout.code_bytes(), DType::U8), Spec(layout.scale_count(), DType::BF16)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& weights, const Tensor& codes, const Tensor& scales) {
        const DType dtype = is_float(body(weights).dtype) ? body(weights).dtype : DType::F32;
        const Tensor source = in_rows(weights, dtype);
        const auto run = [&](auto type) {
            quantize_rows(rows_of<const decltype(type)>(source), static_cast<int>(a.bits),
                          elements<std::uint8_t>(codes), elements<BFloat16>(scales));
        };
        if (dtype == DType::F16) run(Half{});
        else if (dtype == DType::BF16) run(BFloat16{});
        else with_float_type(dtype, run);
    }
};
NABLA_PRIMITIVE(Quantize);

/// The weights as F32. With indices, which are what ResolveIndices gives, only those parts along axis 0.
struct Dequantize : Discrete<3> {
    static constexpr const char* name = "dequantize";
    static constexpr int optional_inputs = 1;
    struct Attributes {
        Shape shape;
        Index bits;
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor&, const Tensor&, const Tensor& indices) {
        if (!indices.defined()) return {a.shape, DType::F32};
        Dims extents = shape_of(indices);
        for (int axis = 1; axis < a.shape.rank(); ++axis) extents.push_back(a.shape[axis]);
        return {extents, DType::F32};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& codes, const Tensor& scales, const Tensor& indices,
                                const Tensor& y) {
        if (shape_of(y).numel() == 0) return;
        const DenseCodes weights(QuantizedExtents::of(a.shape, a.bits), codes, scales);
        const Index columns = a.shape[-1], rows_of_a_part = extent_of(a.shape, 1, a.shape.rank() - 1);
        const Index* const parts = or_null<Index>(indices);
        float* const values = elements<float>(y);
        parallel_ranges(shape_of(y).numel() / columns, 2 * columns, [&](Index begin, Index end) {
            for (Index i = begin; i < end; ++i) {
                const Index row = parts ? parts[i / rows_of_a_part] * rows_of_a_part + i % rows_of_a_part : i;
                dequantize_row(weights.matrix, row, 0, columns, values + i * columns);
            }
        });
    }
    NABLA_LAZY static bool eval_on_device(const Attributes& a, const Tensor& codes, const Tensor& scales,
                                          const Tensor& indices, const Tensor& y);
};
NABLA_PRIMITIVE(Dequantize);

/// The product of `x` with a quantized matrix W, plus a bias.
struct QuantizedProduct : Linear<4> {
    static constexpr const char* name = "quantized_product";
    static constexpr int optional_inputs = 1, constant_inputs = 2;

    /// Each of the last two is the gradient of the other. Gradients are never rounded.
    enum class Form : std::uint8_t {
        Layer,      ///< x Wᵀ, where the CPU rounds x to 8 bits by groups, unless the result is F64
        Transposed, ///< x Wᵀ
        Plain,      ///< x W, which has no bias
    };
    struct Attributes {
        QuantizedExtents weights;
        Attribute<Form> form;
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& x, const Tensor& bias, const Tensor&,
                                 const Tensor&) {
        const Index out = a.form == Form::Plain ? a.weights.columns : a.weights.rows;
        require_bias(bias, out);
        const DType dtype = bias.defined() ? promote(body(x).dtype, body(bias).dtype) : body(x).dtype;
        return {shape_of(x).with(-1, out), float_type(dtype)};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& x, const Tensor& bias, const Tensor& codes,
                                const Tensor& scales, const Tensor& y) {
        const DenseCodes weights(a.weights, codes, scales);
        const DType dtype = body(y).dtype;
        const Tensor input = in_rows(x, dtype), offsets = bias.defined() ? dense(bias, dtype) : Tensor();
        if (dtype == DType::F32 && a.form == Form::Layer)
            return multiply_quantized(rows_of<const float>(input), weights.matrix, or_null<float>(offsets),
                                      elements<float>(y));
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            multiply_dequantized(rows_of<const T>(input), weights.matrix, elements<T>(y), a.form != Form::Plain,
                                 or_null<T>(offsets));
        });
    }
    NABLA_LAZY static bool eval_on_device(const Attributes& a, const Tensor& x, const Tensor& bias, const Tensor& codes,
                                          const Tensor& scales, const Tensor& y);

    NABLA_LAZY static void gradient(const Attributes& a, Step& step) {
        if (step.needs(1)) step.give(1, step.upstream);
        if (!step.needs(0)) return;
        const Form adjoint = a.form == Form::Plain ? Form::Transposed : Form::Plain;
        step.give(0, apply<QuantizedProduct>({a.weights, adjoint}, step.upstream, Tensor(), step.constant_input(2),
                                             step.constant_input(3)));
    }
};
NABLA_PRIMITIVE(QuantizedProduct);

} // namespace nabla::detail
