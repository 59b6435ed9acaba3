// Resizing of signals and images. It is linear, and along each axis it is a product with a sparse matrix.
#pragma once

#include "../kernels/conv/resampling.hpp"
#include "../ops/conversion.hpp"
#include "../ops/shapes.hpp"
#include "initialization.hpp"
#include "module.hpp"

namespace nabla {

/// `Linear` is for one axis, `Bilinear` and `Bicubic` for two, and the others for either. `Nearest` takes the element
/// at an output's first edge, and `NearestExact` the one at its centre.
enum class Interpolation : std::uint8_t { Nearest, NearestExact, Linear, Bilinear, Bicubic };

/// In place of a size: each extent is multiplied by its factor, and rounded down. One axis uses that of the width.
struct ScaleFactor {
    explicit ScaleFactor(double both) : ScaleFactor(both, both) {}
    explicit ScaleFactor(double h, double w) : height(h), width(w) {}
    double height, width;
};

namespace detail {

struct ResizedAxis {
    Index input = 1, output = 1;
    Attribute<double> factor; ///< or 0, and then the two extents tell the scale
};

/// A checked resizing of the last one or two axes. With one, `y` is a single row.
struct Resizing {
    Index axes;
    Attribute<Interpolation> mode;
    Attribute<bool> align_corners;
    ResizedAxis y, x;
    Attribute<bool> is_transposed; ///< it then leads from the output's gradient to the input's
    Attribute<bool> channels_last; ///< one more axis follows those that are resized

    bool is_nearest() const { return Interpolation(mode) <= Interpolation::NearestExact; }
    /// It then keeps any dtype, as a map of class numbers needs.
    bool only_copies() const { return is_nearest() && !is_transposed; }

    /// For the nearest modes. The arithmetic is PyTorch's, in F32, since its rounding decides between two neighbours.
    NABLA_LAZY Picks picks(const ResizedAxis& axis) const {
        const Index inputs = axis.input, outputs = axis.output;
        const bool is_centred = mode == Interpolation::NearestExact;
        const bool is_exact = !is_centred && (outputs == inputs || outputs == 2 * inputs);
        const double factor = axis.factor;
        // Volatile, so that no compiler keeps more digits or regroups the product.
        const volatile auto step =
            static_cast<float>(factor > 0 ? 1 / factor : static_cast<double>(inputs) / static_cast<double>(outputs));
        Picks result{inputs, outputs, Workspace<std::int32_t>(outputs)};
        for (Index i = 0; i < outputs; ++i) {
            const volatile float place = (static_cast<float>(i) + (is_centred ? 0.5F : 0.0F)) * step;
            const Index source = is_exact ? i >> (outputs == inputs ? 0 : 1) : static_cast<Index>(place);
            result.sources[i] = static_cast<std::int32_t>(std::min(source, inputs - 1));
        }
        return result;
    }

    /// A row for each element of the result.
    template <class T>
    SparseMatrix<T> matrix(const ResizedAxis& axis) const {
        const Index taps = is_nearest() ? 1 : mode == Interpolation::Bicubic ? 4 : 2;
        SparseMatrix<T> result(axis.output, axis.input, taps * axis.output);
        if (taps == 1) {
            const Picks all = picks(axis);
            for (Index i = 0; i <= axis.output; ++i) result.starts[i] = i;
            for (Index i = 0; i < axis.output; ++i) result.entries[i] = {all.sources[i], 1};
        } else if (taps == 2) {
            write_weights<2>(result, axis.factor);
        } else {
            write_weights<4>(result, axis.factor);
        }
        return is_transposed ? result.transposed() : std::move(result);
    }

private:
    /// Taps beyond an end read the element at that end.
    template <int Taps, class T>
    void write_weights(const SparseMatrix<T>& matrix, double factor) const {
        const Index rows = matrix.rows, last = matrix.columns - 1;
        // Output i lies at (i + shift) * over / under - shift. Dividing last makes that exactly whole where it falls on
        // an input. As in PyTorch, a factor that changes no extent changes nothing in the linear modes.
        const double shift = align_corners ? 0 : 0.5;
        const bool has_factor = factor > 0 && !align_corners && last > 0 && (Taps == 4 || rows != matrix.columns);
        const double over = has_factor ? 1 : static_cast<double>(align_corners ? last : last + 1);
        const double under = has_factor ? factor : static_cast<double>(align_corners && rows > 1 ? rows - 1 : rows);
        Index size = matrix.starts[0] = 0;
        const auto add = [&](Index column, double weight) {
            matrix.entries[size++] = {static_cast<std::int32_t>(column), static_cast<T>(weight)};
        };
        for (Index row = 0; row < rows; matrix.starts[++row] = size) {
            const double place = last > 0 ? (static_cast<double>(row) + shift) * over / under - shift : 0;
            const Index left = place < 0 ? -1 : static_cast<Index>(place), first = left + 1 - Taps / 2;
            const double t = place - static_cast<double>(left), u = 1 - t;
            // Keys, "Cubic Convolution Interpolation for Digital Image Processing", 1981, with a = -3/4.
            const double linear[] = {u, t}, cubic[] = {-0.75 * t * u * u, u * (1 + t - 1.25 * t * t),
                                                       t * (1 + u - 1.25 * u * u), -0.75 * u * t * t};
            const double* const weights = Taps == 4 ? +cubic : +linear;
            if (first >= 0 && first + Taps - 1 <= last && t > 0) {
                NABLA_UNROLL
                for (int tap = 0; tap < Taps; ++tap) add(first + tap, weights[tap]);
                continue;
            }
            double weight = 0;
            NABLA_UNROLL
            for (int tap = 0; tap < Taps; ++tap) {
                const Index position = first + tap;
                weight += weights[tap];
                if (tap + 1 < Taps && (position < 0 || position >= last)) continue; // the next reads the same
                if (weight != 0) add(std::clamp<Index>(position, 0, last), weight);
                weight = 0;
            }
        }
    }
};

struct Resize : Linear<1> {
    static constexpr const char* name = "interpolate";
    using Attributes = Resizing;

    NABLA_LAZY static Spec infer(const Resizing& r, const Tensor& x) {
        const int last = r.channels_last ? -2 : -1;
        const Dims wide = shape_of(x).with(last, r.is_transposed ? r.x.input : r.x.output);
        return {r.axes == 1 ? wide : wide.with(last - 1, r.is_transposed ? r.y.input : r.y.output),
                r.only_copies() ? body(x).dtype : float_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(const Resizing& r, const Tensor& x, const Tensor& y) {
        const Shape& shape = shape_of(y);
        if (shape.numel() == 0) return;
        const Index planes = extent_of(shape, 0, shape.rank() - static_cast<int>(r.axes) - r.channels_last);
        const Index channels = r.channels_last ? shape[-1] : 1;
        const DType dtype = has_long_sums(r) ? DType::F64 : body(y).dtype;
        const Tensor input = dense(x, dtype), result = dtype == body(y).dtype ? y : uninitialized(shape, dtype);
        if (r.only_copies()) {
            const Index size = channels * size_of(dtype);
            const auto pick = size == 1   ? pick_from_planes<1>
                              : size == 2 ? pick_from_planes<2>
                              : size == 4 ? pick_from_planes<4>
                              : size == 8 ? pick_from_planes<8>
                                          : pick_from_planes<0>;
            return pick(elements<char>(input), elements<char>(y), planes, size, r.picks(r.y), r.picks(r.x));
        }
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            const SparseMatrix<T> down = r.matrix<T>(r.y), across = r.matrix<T>(r.x);
            if (r.channels_last)
                resample_pixels<T>(elements<T>(input), elements<T>(result), planes, channels, down, across);
            else resample_planes<T>(elements<T>(input), elements<T>(result), planes, down, across);
        });
        if (dtype != body(y).dtype) overwrite(y, result);
    }
    NABLA_LAZY static bool eval_on_device(const Resizing& r, const Tensor& x, const Tensor& y);

    NABLA_LAZY static Var gradient(Resizing r, Step& step) {
        r.is_transposed = !r.is_transposed;
        return apply<Resize>(r, step.upstream);
    }

private:
    /// The gradient of a great enlargement adds more terms in a row than F32 can.
    static bool has_long_sums(const Resizing& r) {
        const Index down = divide_up(r.y.output, r.y.input), across = divide_up(r.x.output, r.x.input);
        return r.is_transposed && (r.channels_last ? down * across : std::max(down, across)) > 1024;
    }
};
NABLA_PRIMITIVE(Resize);

/// Checks one axis. It has an `output`, or else a `factor`.
NABLA_LAZY ResizedAxis resized_axis(Index input, Index output, const double* factor) {
    constexpr Index limit = (Index{1} << 31) - 1;
    if (factor) {
        const double scaled = static_cast<double>(input) * *factor;
        if (!is_finite_number(scaled) || *factor <= 0 || scaled > static_cast<double>(limit))
            fail<ShapeError>("a scale factor must be positive, and give an extent below 2^31");
        output = static_cast<Index>(scaled);
    }
    if (std::min(input, output) < 1 || std::max(input, output) > limit)
        fail<ShapeError>("an extent of ", input, " cannot become ", output, "; both must be positive and below 2^31");
    return {input, output, factor ? *factor : 0};
}

/// Checks a call that has a `size`, or else `factors`.
NABLA_LAZY Resizing resizing(const Shape& input, const Dims& size, const ScaleFactor* factors, Interpolation mode,
                             bool align_corners) {
    if (input.rank() != 3 && input.rank() != 4)
        fail<ShapeError>("the input must be (N, C, L) or (N, C, H, W), or (C, H, W) with a size of {height, width}");
    if (size.rank() != 1 && size.rank() != 2) fail<ShapeError>("the size cannot be ", size);
    Resizing r{input.rank() == 4 || size.rank() == 2 ? 2 : 1, mode, align_corners, {}, {}, false, false};
    if (!r.is_nearest() && (mode == Interpolation::Linear) != (r.axes == 1))
        fail<ShapeError>("Linear resizes one axis, and Bilinear and Bicubic two; this call resizes ", r.axes);
    if (r.is_nearest() && align_corners) fail<Error>("align_corners is only for Linear, Bilinear and Bicubic");
    if (r.axes == 2) r.y = resized_axis(input[-2], size[0], factors ? &factors->height : nullptr);
    r.x = resized_axis(input[-1], size[-1], factors ? &factors->width : nullptr);
    return r;
}

/// Where the channels of a pixel lie side by side in memory, sorting them into planes can cost more than the resizing.
/// Eight or more stay side by side, as in PyTorch. Fewer are sorted afterwards if the result is much the smaller.
template <class X>
X resized(Resizing r, const X& x) {
    const Body& b = body(x);
    const Index axis = -1 - r.axes, channels = b.shape[axis], pixels = r.y.input * r.x.input;
    const bool is_many = channels >= 8, shrinks = pixels / 8 >= r.y.output * r.x.output;
    r.channels_last = (is_many || shrinks) && channels > 1 && b.strides[axis] == 1 && b.strides[-1] == channels &&
                      std::max(pixels, r.y.output * r.x.output) >> 31 == 0 && device_of(x).is_cpu();
    if (!r.channels_last) return apply<Resize>(r, x);
    const X y = apply<Resize>(r, x.movedim(axis, -1)).movedim(-1, axis);
    return is_many ? y : y.contiguous();
}

} // namespace detail

namespace nn {

using nabla::Interpolation;
using nabla::ScaleFactor;

/// Resizes the last axis of (N, C, L), or the last two of (N, C, H, W). `size` is a number, or `{height, width}`.
/// With `align_corners` the centres of the first and last elements stay where they are, and else their outer edges.
template <class X>
[[nodiscard]] detail::Joint<X> interpolate(const X& x, const Dims& size, Interpolation mode = Interpolation::Nearest,
                                           Flag align_corners = false) {
    const detail::Call call("interpolate", x);
    return detail::resized(detail::resizing(detail::shape_of(x), size, nullptr, mode, align_corners), x);
}

/// `Factor` is deduced, so that braces always mean a size.
template <class X, class Factor, detail::Require<std::is_same_v<Factor, ScaleFactor>> = 0>
[[nodiscard]] detail::Joint<X> interpolate(const X& x, const Factor& factor,
                                           Interpolation mode = Interpolation::Nearest, Flag align_corners = false) {
    const detail::Call call("interpolate", x);
    return detail::resized(detail::resizing(detail::shape_of(x), 0, &factor, mode, align_corners), x);
}

/// `interpolate` as a layer.
class Upsample : public detail::Layer<Upsample> {
public:
    explicit Upsample(const Dims& size, Interpolation mode = Interpolation::Nearest, Flag align_corners = false)
        : size_(size), mode_(mode), align_corners_(align_corners) {}
    // Without this, `Upsample({8})` could also mean a copy of `Upsample(8)`.
    NABLA_LAZY explicit Upsample(std::initializer_list<Integer> size) : Upsample(detail::listed_extents(size)) {}
    template <class Factor, detail::Require<std::is_same_v<Factor, ScaleFactor>> = 0>
    explicit Upsample(const Factor& factor, Interpolation mode = Interpolation::Nearest, Flag align_corners = false)
        : factor_(factor), has_factor_(true), mode_(mode), align_corners_(align_corners) {}

    template <class X>
    [[nodiscard]] detail::Joint<X> forward(const X& x) const {
        detail::note_module(*this);
        const detail::Call call("Upsample", x);
        return has_factor_ ? nn::interpolate(x, factor_, mode_, align_corners_)
                           : nn::interpolate(x, size_, mode_, align_corners_);
    }

private:
    Dims size_;
    ScaleFactor factor_{1};
    bool has_factor_ = false;
    Interpolation mode_;
    Flag align_corners_;
};

} // namespace nn
} // namespace nabla
