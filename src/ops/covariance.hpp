// Covariances and correlations of variables, each of which is a row of observations.
#pragma once

#include "matmul.hpp"
#include "spread.hpp"

namespace nabla::detail {

/// Rows less their means, each in a `unit` in which its products stay in range.
template <class X>
struct Deviations {
    X rows;
    Tensor unit;

    explicit Deviations(const X& x) : rows(x.reshape(shape_of(x).padded(std::max(shape_of(x).rank(), 2)))) {
        const ReducedAxes last{1, ReducedAxes::Form::Kept};
        const auto [units, middle] = apply<Rescaling>({last, 0, true, false}, rows);
        rows = (rows - middle) / units;
        // The second mean is the rounding error of the first.
        for (int pass = 0; pass < 2; ++pass) rows = rows - apply<MeanOver>(last, rows);
        unit = units;
    }
};

/// As in NumPy and PyTorch, a single variable gives a single number.
template <class X>
X as_moments_of(const X& x, const X& matrix) {
    const bool is_single = shape_of(matrix) == Shape(1, 1);
    return (is_single ? matrix.squeeze() : matrix).dtype(float_type(body(x).dtype));
}

template <class Self>
Self ReductionMethods<Self>::cov(double correction) const {
    const Call call("cov", self());
    const auto [rows, unit] = Deviations<Self>(self());
    const double divisor = static_cast<double>(shape_of(rows)[-1]) - correction;
    return as_moments_of(self(), rows.matmul(rows.transpose()) / (divisor < 0 ? 0 : divisor) * unit * unit.transpose());
}

template <class Self>
Self ReductionMethods<Self>::corrcoef() const {
    const Call call("corrcoef", self());
    const Self rows = Deviations<Self>(self()).rows, products = rows.matmul(rows.transpose());
    // Lengths from the same products share their rounding errors. `clamp` removes what is left.
    const Self lengths = products.diagonal().sqrt();
    return as_moments_of(self(), (products / (lengths.unsqueeze(-1) * lengths.unsqueeze(-2))).clamp(-1, 1));
}

} // namespace nabla::detail
