// Rotary position embedding (Su et al., "RoFormer: enhanced transformer with rotary position embedding", 2021).
#pragma once

#include "../kernels/nn/rope.hpp"
#include "../ops/conversion.hpp"
#include "../ops/math.hpp"
#include "../ops/matmul.hpp"
#include "../ops/operators.hpp"
#include "../ops/shapes.hpp"

namespace nabla {
namespace detail {

/// Rotary position embedding on the CPU. Without positions, the rows have those from `offset` on.
struct Rope : Linear<2> {
    static constexpr const char* name = "rope";
    static constexpr int constant_inputs = 1;
    struct Attributes {
        Attribute<double> base;
        Attribute<bool> is_interleaved;
        Index offset;
        Index direction; ///< -1 turns the pairs back, which is the gradient
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x, const Tensor&) {
        return {shape_of(x), float_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& positions, const Tensor& y) {
        if (shape_of(y).numel() == 0) return;
        const DType dtype = body(y).dtype;
        const Tensor input = body(x).strides[-1] == 1 ? cast(x, dtype) : copy_of(x, dtype);
        const Tensor given = positions.defined() ? dense(positions, DType::F64) : positions;
        with_float_type(dtype, [&](auto type) { turn<decltype(type)>(a, input, given, y); });
    }

    NABLA_LAZY static Var gradient(Attributes a, Step& step) {
        a.direction = -a.direction;
        return apply<Rope>(a, step.upstream, step.constant_input(1));
    }

private:
    /// The sines of a position are computed once, for all heads.
    template <class T>
    static void turn(Attributes a, const Tensor& x, const Tensor& positions, const Tensor& y) {
        const MatrixView<const T> first = matrix_of<const T>(x);
        const Index length = first.rows, depth = first.columns, pairs = depth / 2;
        // It is double. As it depends on T, a program without rope does not compile the kernel.
        using Angle = std::common_type_t<T, double>;
        const Workspace<Angle> frequencies(pairs);
        widest_call<FrequenciesKernel, Angle>(double{a.base}, pairs, frequencies.data());

        const double* const given = or_null<double>(positions);
        const Index count = given ? shape_of(positions).numel() : length;
        const Workspace<T> turns(count * depth);
        parallel_ranges(count, 16 * depth, [&](Index begin, Index end) {
            for (Index i = begin; i < end; ++i) {
                const double position = given ? given[i] : static_cast<double>(a.offset) + static_cast<double>(i);
                widest_call<TurnsKernel, Angle>(position * static_cast<double>(a.direction),
                                                static_cast<const double*>(frequencies.data()), pairs,
                                                turns.data() + i * depth);
            }
        });

        const Shape batch = batch_shape(shape_of(x)), of_positions = given ? shape_of(positions).without(-1) : Dims();
        const Strides x_strides = batch_strides(x, batch);
        const Strides turn_strides = broadcast_strides(of_positions, contiguous_strides(of_positions), batch);
        parallel_ranges(batch.numel() * length, depth, [&](Index begin, Index end) {
            for (Index item = begin / length, row = begin % length; begin < end; ++item, row = 0) {
                MatrixView<const T> rows = first.block(row, 0, std::min(length - row, end - begin), depth);
                rows.data += strided_offset(item, batch, x_strides);
                const T* const own = turns.data() + (strided_offset(item, batch, turn_strides) * length + row) * depth;
                simd_call<TurnPairsKernel, T>(rows, MatrixView<const T>{own, rows.rows, depth, depth, 1},
                                              bool{a.is_interleaved}, elements<T>(y) + begin * depth);
                begin += rows.rows;
            }
        });
    }
};
NABLA_PRIMITIVE(Rope);

/// The same in operations that a device has. Only the CPU has F64, so it works out the cosines and sines.
template <class X>
X rope_on_device(const Rope::Attributes& a, const X& x, const Tensor& given) {
    const Shape shape = shape_of(x), rows = shape.without(-1);
    const Tensor positions = given.defined() ? given : Tensor::arange(0, rows[-1], DType::F64) + a.offset;
    // A pair (a, b) becomes (a, b) cos + (b, a) sin, if the angle of its first element is taken as negative.
    const Index half = shape[-1] / 2;
    const bool is_interleaved = a.is_interleaved;
    const Tensor frequencies = generate(shape[-1], DType::F64, [&](Index i) {
        const Index pair = is_interleaved ? i / 2 : i % half, side = is_interleaved ? i % 2 : i / half;
        return (side == 0 ? -1 : 1) * std::pow(double{a.base}, -static_cast<double>(pair) / static_cast<double>(half));
    });
    const Tensor angles = positions.f64().unsqueeze(-1) * frequencies;
    const DType dtype = float_type(body(x).dtype);
    const Tensor cosines = angles.cos().dtype(dtype).on(device_of(x)),
                 sines = angles.sin().dtype(dtype).on(device_of(x));
    const Dims pairs =
        is_interleaved ? rows.inserted(-1, half).inserted(-1, 2) : rows.inserted(-1, 2).inserted(-1, half);
    X partners = x.reshape(pairs).flip(is_interleaved ? -1 : -2).reshape(shape);
    return std::move(partners) * sines + x * cosines;
}

/// Checks the arguments of `rope`, and applies it. The positions are on the CPU, or undefined.
template <class X>
X turn_pairs(const Rope::Attributes& a, const X& x, const Tensor& positions) {
    const Shape& shape = shape_of(x);
    if (shape.rank() < 2 || shape[-1] % 2 != 0)
        fail<ShapeError>("the input must be (..., length, depth), with an even depth");
    if (positions.defined()) {
        // Positions (N, length) would broadcast against the heads of an input (N, heads, length, depth).
        const Shape given = shape_of(positions), rows = shape.without(-1);
        if ((given.rank() != 1 && given.rank() != rows.rank()) || given[-1] != rows[-1] || !fits_into(given, rows))
            fail<ShapeError>("the positions must be (", rows[-1], "), or ", rows,
                             " with 1 for any leading extent, not ", given);
    }
    if (!(a.base > 0 && is_finite_number(double{a.base}))) fail<Error>("the base must be positive and finite");
    NABLA_ON_DEVICE((value_of(x)), rope_on_device(a, x, positions));
    return apply<Rope>(a, x, positions);
}

} // namespace detail

namespace nn {

/// `RopeOptions().base(500000).interleaved(true)`.
class RopeOptions {
public:
    /// Pair i turns by `position / base^(2 i / depth)`. The default is 10,000.
    [[nodiscard]] RopeOptions base(double value) const {
        RopeOptions result = *this;
        result.base_ = value;
        return result;
    }
    /// Pair i is the elements 2 i and 2 i + 1, as in the paper. By default it is i and i + depth / 2, as in GPT-NeoX.
    [[nodiscard]] RopeOptions interleaved(Flag on = true) const {
        RopeOptions result = *this;
        result.interleaved_ = on;
        return result;
    }

    [[nodiscard]] double base() const { return base_; }
    [[nodiscard]] bool is_interleaved() const { return interleaved_; }

private:
    double base_ = 10000;
    bool interleaved_ = false;
};

/// Turns the pairs of elements in each row of `x`, which is (..., length, depth), by angles in proportion to the row's
/// position. The positions are (length), or have all axes of `x` but the last and broadcast. They get no gradient.
template <class X, class Positions>
[[nodiscard]] detail::For<detail::Joint<X>, detail::Joint<Positions>> rope(const X& x, const Positions& positions,
                                                                           const RopeOptions& options = {}) {
    const detail::Call call("rope", x);
    return detail::turn_pairs({options.base(), options.is_interleaved(), 0, 1}, x,
                              detail::value_of(positions).on(Device::cpu()));
}

/// The same for the positions from `offset` on. In decoding that is the length of the cache.
template <class X>
[[nodiscard]] detail::Joint<X> rope(const X& x, Integer offset = 0, const RopeOptions& options = {}) {
    const detail::Call call("rope", x);
    return detail::turn_pairs({options.base(), options.is_interleaved(), offset.value, 1}, x, Tensor());
}

template <class X>
[[nodiscard]] detail::Joint<X> rope(const X& x, const RopeOptions& options) {
    return rope(x, 0, options);
}

} // namespace nn
} // namespace nabla
