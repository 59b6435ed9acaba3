// The primitives of `integer_matmul` and the integer convolutions.
#pragma once

#include "../kernels/integer/convolution.hpp"
#include "convolution.hpp"

namespace nabla::detail {

/// The options that were given as numbers. Each counts only if the input of the same name is undefined.
struct IntegerNumbers {
    Index left_zero = 0, right_zero = 0, output_zero = 0;
    Attribute<float> scale;
    Index lowest = -128, highest = 255; ///< the dtype limits them further
    Attribute<DType> dtype = DType::I32;
};

inline bool is_byte(DType dtype) { return dtype == DType::I8 || dtype == DType::U8; }
inline int lowest_byte(DType dtype) { return dtype == DType::I8 ? -128 : 0; }

/// Whether an option is a number, or a tensor of one element.
inline bool is_single(const Tensor& option) { return !option.defined() || shape_of(option).numel() == 1; }

NABLA_LAZY void require_zero_point(Index zero_point, DType dtype) {
    if (zero_point < lowest_byte(dtype) || zero_point > lowest_byte(dtype) + 255)
        fail<Error>("a zero point of ", zero_point, " is outside the range of ", dtype);
}

/// Both primitives have these inputs, of which all but the first two may be undefined.
struct IntegerInputs {
    const Tensor &left, &right, &left_zero, &right_zero, &bias, &scale, &output_zero;

    /// All but the shapes that depend on the operation.
    NABLA_LAZY void check(const IntegerNumbers& numbers) const {
        for (const Tensor* const factor : {&left, &right})
            if (!is_byte(body(*factor).dtype))
                fail<DTypeError>("the factors must be I8 or U8, not ", body(*factor).dtype);
        for (const Tensor* const zero : {&left_zero, &right_zero, &output_zero})
            if (zero->defined() && (is_float(body(*zero).dtype) || body(*zero).dtype == DType::Bool))
                fail<DTypeError>("a zero point must be an integer, not ", body(*zero).dtype);
        if (bias.defined() && body(bias).dtype != DType::I32)
            fail<DTypeError>("the bias must be I32, not ", body(bias).dtype);
        if (!is_single(output_zero)) fail<ShapeError>("the output has one zero point, not ", shape_of(output_zero));
        require_zero_point(numbers.left_zero, body(left).dtype);
        require_zero_point(numbers.right_zero, body(right).dtype);
        if (numbers.dtype != DType::I32) require_zero_point(numbers.output_zero, numbers.dtype);
    }
};

/// Zero points as contiguous bytes of their factor's dtype.
class ZeroPoints : Pinned {
public:
    NABLA_LAZY ZeroPoints(const Tensor& given, Index number, DType dtype)
        : number_(static_cast<std::uint8_t>(number)), is_signed_(dtype == DType::I8) {
        if (!given.defined()) return;
        if (body(given).dtype != dtype) {
            const Tensor wide = dense(given, DType::I64);
            for (Index i = 0; i < shape_of(wide).numel(); ++i) require_zero_point(elements<Index>(wide)[i], dtype);
        }
        tensor_ = dense(given, dtype);
    }

    const std::uint8_t* data() const { return tensor_.defined() ? elements<std::uint8_t>(tensor_) : &number_; }
    int first() const { return is_signed_ ? (*data() ^ 128) - 128 : *data(); }
    ByteFactor with(const MatrixView<const std::uint8_t>& bytes) const {
        return {bytes, is_signed_, data(), is_single(tensor_) ? 0 : 1};
    }

private:
    Tensor tensor_;
    std::uint8_t number_;
    bool is_signed_;
};

/// The options as the kernels take them. It checks their values.
struct DenseIntegerOptions : Pinned {
    ZeroPoints left_zero, right_zero;
    Tensor bias, scale;
    float single_scale;
    IntegerOutput output; ///< with no strides yet

    NABLA_LAZY DenseIntegerOptions(const IntegerNumbers& numbers, const IntegerInputs& inputs, const Tensor& result)
        : left_zero(inputs.left_zero, numbers.left_zero, body(inputs.left).dtype),
          right_zero(inputs.right_zero, numbers.right_zero, body(inputs.right).dtype),
          bias(inputs.bias.defined() ? dense(inputs.bias, DType::I32) : Tensor()),
          scale(inputs.scale.defined() ? dense(inputs.scale, DType::F32) : Tensor()), single_scale(numbers.scale),
          output{elements<char>(result), 0, {or_null<std::int32_t>(bias), 0, 0, 0, 0}, {}, {}} {
        if (numbers.dtype == DType::I32) return;
        output.scale.data = scale.defined() ? elements<float>(scale) : &single_scale;
        for (Index i = 0, count = scale.defined() ? shape_of(scale).numel() : 1; i < count; ++i)
            if (!is_finite_number(output.scale.data[i])) fail<Error>("a scale must be finite in F32");
        const Index lowest = lowest_byte(numbers.dtype);
        output.range = {ZeroPoints(inputs.output_zero, numbers.output_zero, numbers.dtype).first(),
                        static_cast<int>(std::max(numbers.lowest, lowest)),
                        static_cast<int>(std::min(numbers.highest, lowest + 255))};
    }
};

struct IntegerMatmul : Discrete<7> {
    static constexpr const char* name = "integer_matmul";
    static constexpr int optional_inputs = 5;
    static constexpr bool checks_values = true;
    using Attributes = IntegerNumbers;

    NABLA_LAZY static Spec infer(const Attributes& numbers, const Tensor& a, const Tensor& b, const Tensor& a_zero,
                                 const Tensor& b_zero, const Tensor& bias, const Tensor& scale, const Tensor& c_zero) {
        IntegerInputs{a, b, a_zero, b_zero, bias, scale, c_zero}.check(numbers);
        const Shape shape = product_spec(a, b).shape;
        if (!is_single(a_zero) &&
            (shape_of(a).rank() == 1 || !spreads(row_zero_shape(a_zero), shape_of(a).with(-1, 1))))
            fail<ShapeError>("the left factor has one zero point, or one for each row, not ", shape_of(a_zero));
        if (!is_single(b_zero) && (shape_of(b).rank() == 1 || !spreads(shape_of(b_zero), shape_of(b).with(-2, 1))))
            fail<ShapeError>("the right factor has one zero point, or one for each column, not ", shape_of(b_zero));
        for (const Tensor* const option : {&bias, &scale})
            if (!is_single(*option) && !spreads(shape_of(*option), shape))
                fail<ShapeError>(option == &bias ? "the bias, " : "the scale, ", shape_of(*option),
                                 ", does not broadcast to the result, ", shape);
        return {shape, numbers.dtype};
    }

    NABLA_LAZY static void eval(const Attributes& numbers, const Tensor& a, const Tensor& b, const Tensor& a_zero,
                                const Tensor& b_zero, const Tensor& bias, const Tensor& scale, const Tensor& c_zero,
                                const Tensor& c) {
        const DenseIntegerOptions options(numbers, {a, b, a_zero, b_zero, bias, scale, c_zero}, c);
        if (shape_of(c).numel() == 0) return;
        IntegerProduct first{options.left_zero.with(factor_of<std::uint8_t>(a, true)),
                             options.right_zero.with(factor_of<std::uint8_t>(b, false)), options.output};

        // Everything gets strides along the batch axes, the rows and the columns of the result.
        const Shape batch = common_batch(a, b);
        Dims extents = batch;
        extents.push_back(first.rows());
        extents.push_back(first.columns());
        const auto spread = [&](const Tensor& option, const Shape& shape) {
            const Shape own = is_single(option) ? Shape() : shape;
            return broadcast_strides(own, contiguous_strides(own), extents);
        };
        const auto spread_over_result = [&](const Tensor& option) {
            if (is_single(option)) return spread(option, {});
            Dims own = shape_of(option);
            if (shape_of(b).rank() == 1) own.push_back(1);
            return spread(option, shape_of(a).rank() == 1 ? own.inserted(-2, 1) : own);
        };
        const Strides lefts = batch_strides(a, batch), rights = batch_strides(b, batch);
        const Strides left_zeros = spread(a_zero, is_single(a_zero) ? Shape() : row_zero_shape(a_zero));
        const Strides right_zeros = spread(b_zero, is_single(b_zero) ? Shape() : shape_of(b_zero));
        const Strides biases = spread_over_result(bias), scales = spread_over_result(scale);
        first.left.zero_stride = left_zeros[-2];
        first.right.zero_stride = right_zeros[-1];
        first.output.row_stride = first.columns();
        first.output.bias = {first.output.bias.data, 0, 0, biases[-2], biases[-1]};
        first.output.scale = {first.output.scale.data, 0, 0, scales[-2], scales[-1]};

        // Items that share their right factor become more rows of one product, where the strides allow it.
        Index joined = 1;
        for (int axis = batch.rank() - 1; axis >= 0; joined *= batch[axis--]) {
            if (batch[axis] == 1) continue;
            if (rights[axis] != 0 || right_zeros[axis] != 0) break;
            const Index rows = first.rows();
            Index* const steps[] = {&first.left.bytes.row_stride, &first.left.zero_stride,
                                    &first.output.bias.row_stride, &first.output.scale.row_stride};
            const Index jumps[] = {lefts[axis], left_zeros[axis], biases[axis], scales[axis]};
            bool follows = true;
            for (int i = 0; i < 4; ++i) {
                if (rows == 1) *steps[i] = jumps[i];
                follows = follows && jumps[i] == rows * *steps[i];
            }
            if (!follows) break;
            first.left.bytes.rows *= batch[axis];
        }

        multiply_bytes(first, batch.numel() / joined, [&](Index item, IntegerProduct* product) {
            if (item == 0) return;
            const auto offset = [&](const Strides& strides) { return strided_offset(item * joined, batch, strides); };
            if (first.depth() > 0) {
                product->left.bytes.data += offset(lefts);
                product->right.bytes.data += offset(rights);
            }
            product->left.zero_points += offset(left_zeros);
            product->right.zero_points += offset(right_zeros);
            product->output.bias.data += offset(biases);
            product->output.scale.data += offset(scales);
            product->output.data = first.output.at(item * first.rows(), 0);
        });
    }

private:
    /// As in ONNX, a vector has a zero point for each row.
    NABLA_LAZY static Shape row_zero_shape(const Tensor& zero_points) {
        const Shape& shape = shape_of(zero_points);
        return shape.rank() == 1 ? Shape(shape[0], 1) : shape;
    }

    NABLA_LAZY static bool spreads(const Shape& from, const Shape& to) {
        Dims extents;
        return broadcast_extents(from, to, extents) && Shape(extents) == to;
    }
};
NABLA_PRIMITIVE(IntegerMatmul);

struct IntegerConv : Discrete<7> {
    static constexpr const char* name = "integer_conv2d";
    static constexpr int optional_inputs = 5;
    static constexpr bool checks_values = true;
    struct Attributes {
        ConvAttributes convolution;
        IntegerNumbers numbers;
    };

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& x, const Tensor& w, const Tensor& x_zero,
                                 const Tensor& w_zero, const Tensor& bias, const Tensor& scale, const Tensor& y_zero) {
        IntegerInputs{x, w, x_zero, w_zero, bias, scale, y_zero}.check(a.numbers);
        if (!is_single(x_zero)) fail<ShapeError>("the input has one zero point, not ", shape_of(x_zero));
        const Shape channels(a.convolution.geometry.out_channels);
        for (const Tensor* const option : {&w_zero, &bias, &scale})
            if (!is_single(*option) && shape_of(*option) != channels)
                fail<ShapeError>(option == &bias    ? "the bias"
                                 : option == &scale ? "the scale"
                                                    : "the weights' zero point",
                                 " must have one element or shape ", channels, ", not ", shape_of(*option));
        return {a.convolution.shape, a.numbers.dtype};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& x, const Tensor& w, const Tensor& x_zero,
                                const Tensor& w_zero, const Tensor& bias, const Tensor& scale, const Tensor& y_zero,
                                const Tensor& y) {
        const DenseIntegerOptions options(a.numbers, {x, w, x_zero, w_zero, bias, scale, y_zero}, y);
        if (shape_of(y).numel() == 0) return;
        const ConvGeometry& g = a.convolution.geometry;
        const Tensor input = dense(x, body(x).dtype), weights = dense(w, body(w).dtype);
        const Index area = g.y.input * g.x.input, depth = weight_count(g) / g.out_channels;
        IntegerConvolution problem{
            g, options.left_zero.with({elements<std::uint8_t>(input), g.batch * g.in_channels, area, area, 1}),
            options.right_zero.with({elements<std::uint8_t>(weights), g.out_channels, depth, depth, 1}),
            options.output};
        problem.output.row_stride = g.y.output * g.x.output;
        problem.output.bias.row_stride = is_single(bias) ? 0 : 1;
        problem.output.scale.row_stride = is_single(scale) ? 0 : 1;
        convolve_bytes(problem);
    }
};
NABLA_PRIMITIVE(IntegerConv);

} // namespace nabla::detail
