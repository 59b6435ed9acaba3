// Running products, extremes and logarithms of sums, and differences of neighbours. The primitives work on the last
// axis, in F64 or I64, so that rounding errors do not pile up along a long row of F32.
#pragma once

#include "math.hpp"
#include "pieces.hpp"
#include "product.hpp"
#include "sorting.hpp"

namespace nabla::detail {

constexpr DType widest_type(DType dtype) { return is_float(dtype) ? DType::F64 : DType::I64; }

/// Runs `scan`, which works on the last axis, along another.
template <class X, class Scan>
auto scanned_along(const X& x, Axis axis, const Scan& scan) {
    if (is_scalar_along(x, axis)) return scan(x.unsqueeze(0)).squeeze(0);
    return scan(x.transpose(axis, -1)).transpose(axis, -1).contiguous();
}

/// Calls `scan(begin, end)` with the range of the elements of each row of a contiguous tensor.
NABLA_LAZY void scan_rows(const Tensor& y, Callback<Index, Index> scan) {
    const Index length = shape_of(y)[-1];
    parallel_ranges(length == 0 ? 0 : shape_of(y).numel() / length, 8 * length, [&](Index begin, Index end) {
        for (Index row = begin; row < end; ++row) scan(row * length, (row + 1) * length);
    });
}

/// Each element's predecessor along the last axis.
template <class X>
X delayed(const X& x, double first) {
    return x.pad(-1, 1, 0, first).narrow(-1, 0, shape_of(x)[-1]);
}

/// y[i] = factors[i] y[i - 1] + terms[i], from y[0] = terms[0]. Both inputs are F64 of one shape. Its gradient is such
/// a recurrence too, and divides by nothing, so zeros are no special case in a derivative of any order.
struct Recurrence : Nonlinear<2, Keep::Both> {
    static constexpr const char* name = "recurrence";

    NABLA_LAZY static Spec infer(Attributes, const Tensor&, const Tensor& terms) {
        return {shape_of(terms), DType::F64};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& factors, const Tensor& terms, const Tensor& y) {
        const Tensor packed = dense(factors, DType::F64);
        const double* const factor = elements<double>(packed);
        double* const total = elements<double>(y);
        overwrite(y, terms);
        scan_rows(y, [&](Index begin, Index end) {
            double running = total[begin];
            for (Index i = begin + 1; i < end; ++i) total[i] = running = factor[i] * running + total[i];
        });
    }

    NABLA_LAZY static void gradient(Attributes, Step& step);
};
NABLA_PRIMITIVE(Recurrence);

/// The gradient by the terms of a recurrence: the same recurrence, from the end backwards.
NABLA_LAZY Var carried_back(const Var& factors, const Var& upstream) {
    return apply<Recurrence>({}, delayed(factors.flip(-1), 0), upstream.flip(-1)).flip(-1);
}

template <class>
void Recurrence::gradient(Attributes, Step& step) {
    Var carried = carried_back(step.input(0), step.upstream);
    if (step.needs(0)) step.give(0, carried * delayed(step.output(), 0));
    if (step.needs(1)) step.give(1, std::move(carried));
}

struct Cumprod : Nonlinear<1, Keep::Both> {
    static constexpr const char* name = "cumprod";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x) { return {shape_of(x), body(x).dtype}; }

    NABLA_LAZY static void eval(Attributes, const Tensor& x, const Tensor& y) {
        overwrite(y, x);
        Index* const whole = elements<Index>(y);
        double* const real = elements<double>(y);
        scan_rows(y, [&](Index begin, Index end) {
            if (body(y).dtype == DType::I64) {
                for (Index i = begin + 1; i < end; ++i) whole[i] = (Lane<Index>(whole[i - 1]) * whole[i]).value;
                return;
            }
            UnboundedProduct running; // it can come back from beyond the range
            for (Index i = begin; i < end; ++i) {
                running.add(real + i, 1);
                real[i] = running.product.exponent == 0 ? running.product.fraction : running.value();
            }
        });
    }

    /// It is a recurrence whose factors are the input.
    NABLA_LAZY static Var gradient(Attributes, Step& step) {
        return carried_back(step.input(0), step.upstream) * delayed(step.output(), 1);
    }
};
NABLA_PRIMITIVE(Cumprod);

template <class Self>
Self ReductionMethods<Self>::cumprod(Axis axis) const {
    const Call call("cumprod", self());
    const DType dtype = body(self()).dtype;
    return scanned_along(self(), axis, [&](const Self& x) {
        return apply<Cumprod>({}, x.dtype(widest_type(dtype))).dtype(compute_type(dtype));
    });
}

/// Where the extreme so far stands. As in PyTorch, that is the last of equal ones, and NaN beats any number.
struct RunningExtremes : Discrete<1> {
    static constexpr const char* name = "running_extremes";
    struct Attributes {
        Attribute<bool> largest;
    };

    NABLA_LAZY static Spec infer(Attributes, const Tensor& x) { return {shape_of(x), DType::I64}; }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        const Tensor wide = dense(x, widest_type(body(x).dtype));
        Index* const positions = elements<Index>(y);
        const bool largest = a.largest;
        const auto locate = [&](const auto* value) {
            scan_rows(y, [&](Index begin, Index end) {
                for (Index i = begin, best = begin; i < end; ++i) {
                    const bool is_nan = is_float(body(x).dtype) && is_not_a_number(value[i]);
                    if (is_nan || (largest ? value[i] >= value[best] : value[i] <= value[best])) best = i;
                    positions[i] = best - begin;
                }
            });
        };
        if (is_float(body(x).dtype)) locate(elements<double>(wide));
        else locate(elements<Index>(wide));
    }
};
NABLA_PRIMITIVE(RunningExtremes);

template <class X>
Sorted<X> running_extremes(const char* name, const X& x, Axis axis, bool largest) {
    const Call call(name, x);
    const auto locate = [&](const Tensor& rows) { return apply<RunningExtremes>({largest}, rows); };
    return picked_along(name, x, scanned_along(value_of(x), axis, locate), axis);
}

template <class Self>
Sorted<Self> ReductionMethods<Self>::cummax(Axis axis) const {
    return running_extremes("cummax", self(), axis, true);
}

template <class Self>
Sorted<Self> ReductionMethods<Self>::cummin(Axis axis) const {
    return running_extremes("cummin", self(), axis, false);
}

/// The sum of powers is kept relative to the largest so far, and scaled down whenever that grows (Milakov and
/// Gimelshein, "Online normalizer calculation for softmax", 2018). The largest itself brings a 1, which is left out so
/// that it does not round the small ones away. Where the largest is infinite, it is the result, and has no gradient.
template <class Self>
Self ReductionMethods<Self>::logcumsumexp(Axis axis) const {
    const Call call("logcumsumexp", self());
    return scanned_along(self(), axis, [](const Self& given) {
        const Self x = given.f64();
        const Tensor largest = value_of(x).cummax(-1).values, before = delayed(largest, -positive_infinity<double>());
        const Tensor is_infinite = largest.abs().eq(positive_infinity<double>());
        const Tensor scales = where(is_infinite, 0, (before - largest).exp());
        const Self powers = where(is_infinite, 0, x - largest).exp();
        const Self rest = apply<Recurrence>({}, scales, where(largest.eq(before), powers, powers - 1 + scales));
        return (rest.log1p() + largest).dtype(float_type(body(given).dtype));
    });
}

template <class Self>
Self ReductionMethods<Self>::diff(Axis axis, Integer order) const {
    const Call call("diff", self());
    if (order < 0) fail<ShapeError>("the order, ", order.value, ", is negative");
    const Index length = shape_of(self())[axis], kept = std::max<Index>(length - order, 0);
    Self x = self().dtype(arithmetic_type(body(self()).dtype));
    if (kept == 0 || shape_of(x).numel() == 0) return x.narrow(axis, 0, kept);
    for (Index left = length - 1; left >= kept; --left) {
        const Self later = x.narrow(axis, 1, left), earlier = x.narrow(axis, 0, left);
        x = body(x).dtype == DType::Bool ? Self(later.ne(earlier)) : later - earlier;
    }
    return x;
}

} // namespace nabla::detail
