// Running sums along an axis.
#pragma once

#include "reduction.hpp"

namespace nabla::detail {

struct Cumsum : Linear<1> {
    static constexpr const char* name = "cumsum";
    struct Attributes {
        Index axis;
    };

    NABLA_LAZY static Spec infer(Attributes a, const Tensor& x) {
        resolve_axis_or_scalar(a.axis, shape_of(x).rank());
        return {shape_of(x), compute_type(body(x).dtype)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& y) {
        const Shape& shape = shape_of(x);
        // The kernel reads contiguous elements of the output's dtype. Others are first copied to where their sums go.
        const bool is_ready = shape.rank() > 0 && body(x).contiguous && body(x).dtype == body(y).dtype;
        if (!is_ready) overwrite(y, x);
        if (shape.rank() == 0 || shape.numel() == 0) return;
        const int axis = resolve_axis(a.axis, shape.rank());
        with_compute_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            cumulative_sum(elements<T>(is_ready ? x : y), elements<T>(y), split_at(shape, axis, axis + 1));
        });
    }

    /// An element is a term of its own sum and of all later ones.
    NABLA_LAZY static Var gradient(Attributes a, Step& step) {
        return step.upstream.flip(a.axis).cumsum(a.axis).flip(a.axis);
    }
};
NABLA_PRIMITIVE(Cumsum);

template <class Self>
Self ReductionMethods<Self>::cumsum(Axis axis) const {
    return apply<Cumsum>({axis}, self());
}

} // namespace nabla::detail
