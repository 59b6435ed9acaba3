// Rotary position embedding (Su et al., "RoFormer: enhanced transformer with rotary position embedding", 2021).
#pragma once

#include "../ops/conversion.hpp"
#include "../ops/math.hpp"
#include "../ops/operators.hpp"
#include "../ops/shapes.hpp"

namespace nabla::nn {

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
    using namespace detail;
    const Call call("rope", x);
    const Shape& shape = shape_of(x);
    if (shape.rank() < 2 || shape[-1] % 2 != 0)
        fail<ShapeError>("the input must be (..., length, depth), with an even depth");
    // Positions (N, length) would broadcast against the heads of an input (N, heads, length, depth).
    const Shape given = positions.shape(), rows = shape.without(-1);
    if ((given.rank() != 1 && given.rank() != rows.rank()) || given[-1] != rows[-1] || !fits_into(given, rows))
        fail<ShapeError>("the positions must be (", rows[-1], "), or ", rows, " with 1 for any leading extent, not ",
                         given);
    if (!(options.base() > 0 && is_finite_number(options.base()))) fail<Error>("the base must be positive and finite");

    // A pair (a, b) becomes (a, b) cos + (b, a) sin, if the angle of its first element is taken as negative.
    const Index half = shape[-1] / 2;
    const bool is_interleaved = options.is_interleaved();
    const Tensor frequencies = generate(shape[-1], DType::F64, [&](Index i) {
        const Index pair = is_interleaved ? i / 2 : i % half, side = is_interleaved ? i % 2 : i / half;
        return (side == 0 ? -1 : 1) * std::pow(options.base(), -static_cast<double>(pair) / static_cast<double>(half));
    });
    // In F32 an angle at position 100,000 would be off by 0.004. So the angles are F64, which only the CPU has.
    const Tensor angles = value_of(positions).on(Device::cpu()).f64().unsqueeze(-1) * frequencies;
    const DType dtype = float_type(body(x).dtype);
    const Tensor cosines = angles.cos().dtype(dtype).on(device_of(x)),
                 sines = angles.sin().dtype(dtype).on(device_of(x));
    const Dims pairs =
        is_interleaved ? rows.inserted(-1, half).inserted(-1, 2) : rows.inserted(-1, 2).inserted(-1, half);
    X partners = x.reshape(pairs).flip(is_interleaved ? -1 : -2).reshape(shape);
    return std::move(partners) * sines + x * cosines;
}

/// The same for the positions from `offset` on. In decoding that is the length of the cache.
template <class X>
[[nodiscard]] detail::Joint<X> rope(const X& x, Integer offset = 0, const RopeOptions& options = {}) {
    const detail::Call call("rope", x);
    const std::int64_t length = x.rank() < 2 ? 0 : x.shape()[-2];
    return rope(x, Tensor::arange(0, length, DType::F64) + offset.value, options);
}

template <class X>
[[nodiscard]] detail::Joint<X> rope(const X& x, const RopeOptions& options) {
    return rope(x, 0, options);
}

} // namespace nabla::nn
