// cdist. kernels/reduce/distances.hpp tells how it is both fast and accurate.
#pragma once

#include "../kernels/reduce/distances.hpp"
#include "math.hpp"
#include "matmul.hpp"
#include "search.hpp"

namespace nabla::detail {

/// Two batches of points, of one float dtype and one batch shape, as the kernels want them.
struct Points {
    Tensor a, b;
    Tensor centred_a, centred_b, a_squares, b_squares; ///< defined if a matrix product is to be taken
    Tensor b_columns;

    NABLA_LAZY void centre() {
        const DType dtype = body(a).dtype;
        const auto squares_of = [&](const Tensor& x) {
            return reduce_as<SquareSumReducer>(x, Reduction(shape_of(x), -1, false), dtype, dtype);
        };
        const Tensor middle = b.mean(-2, true);
        centred_a = a - middle, centred_b = b - middle;
        a_squares = squares_of(centred_a), b_squares = squares_of(centred_b);
        // A product would spread an infinity or a NaN to points that have no part in it.
        if (!is_finite_number((a_squares.sum() + b_squares.sum()).item())) a_squares = b_squares = Tensor();
    }

    template <class T>
    PointSets<T> sets(double p) const {
        return {elements<T>(a),        elements<T>(b),        shape_of(a)[-2],      shape_of(b)[-2], shape_of(a)[-1], p,
                or_null<T>(a_squares), or_null<T>(b_squares), or_null<T>(b_columns)};
    }
};

struct DistanceNorm {
    Attribute<double> p;
};

/// The gradients by both sets of points. Unlike the kernel, the formula holds the differences of all pairs.
struct CdistBackward : Fused<4> {
    static constexpr const char* name = "cdist_backward";
    static constexpr int outputs = 2;
    using Attributes = DistanceNorm;

    NABLA_LAZY static std::array<Spec, 2> infer(DistanceNorm, const Tensor& a, const Tensor& b, const Tensor&,
                                                const Tensor&) {
        return {Spec(shape_of(a), body(a).dtype), Spec(shape_of(b), body(b).dtype)};
    }

    NABLA_LAZY static void eval(DistanceNorm norm, const Tensor& a, const Tensor& b, const Tensor& distances,
                                const Tensor& upstream, const Tensor& by_a, const Tensor& by_b) {
        const DType dtype = body(a).dtype;
        const Shape& shape = shape_of(distances);
        Points points;
        points.a = a.contiguous(), points.b = b.contiguous();
        if (norm.p == 2.0 && shape.numel() > 0) points.centre();
        const Tensor ratios = points.a_squares.defined() ? uninitialized(shape, dtype) : Tensor();
        const Tensor near_a = Tensor::zeros(shape_of(a), DType::F64), near_b = Tensor::zeros(shape_of(b), DType::F64);
        with_float_type(dtype, [&](auto type) {
            using T = decltype(type);
            split_distance_gradient(points.sets<T>(norm.p), shape.numel() == 0 ? 0 : shape.numel() / shape[-1],
                                    elements<T>(dense(distances, dtype)), elements<T>(dense(upstream, dtype)),
                                    or_null<T>(ratios), elements<double>(near_a), elements<double>(near_b));
        });
        overwrite(by_a, near_a);
        overwrite(by_b, near_b);
        if (!ratios.defined()) return;
        const auto add_far = [](const Tensor& total, const Tensor& own, const Tensor& weights, const Tensor& others) {
            map_into<op::Add>(total, total, own * weights.sum(-1, true) - weights.matmul(others));
        };
        add_far(by_a, points.centred_a, ratios, points.centred_b);
        add_far(by_b, points.centred_b, ratios.transpose(), points.centred_a);
    }

    NABLA_LAZY static std::array<Var, 2> formula(DistanceNorm norm, const Var& a, const Var& b, const Var& distances,
                                                 const Var& upstream) {
        const double p = norm.p;
        const Tensor is_zero = distances.eq(0);
        const Var gaps = a.unsqueeze(-2) - b.unsqueeze(-3), weights = where(is_zero, 0, upstream).unsqueeze(-1);
        const Var lengths = where(is_zero, 1, distances).unsqueeze(-1);
        Var terms;
        if (p == 2) terms = gaps / lengths * weights;
        else if (p == 1 || shape_of(gaps).numel() == 0) terms = gaps.sign() * weights;
        else if (!is_finite_number(p)) terms = gaps.sign() * gaps.abs().max_axis_backward(weights, -1);
        else terms = gaps.sign() * where(gaps.eq(0), 1, gaps.abs() / lengths).pow(p - 1) * weights;
        return {terms.sum(-2), -terms.sum(-3)};
    }
};
NABLA_PRIMITIVE(CdistBackward);

struct Cdist : Nonlinear<2, Keep::Both> {
    static constexpr const char* name = "cdist";
    using Attributes = DistanceNorm;

    NABLA_LAZY static Spec infer(DistanceNorm, const Tensor& a, const Tensor& b) {
        return {shape_of(a).with(-1, shape_of(b)[-2]), body(a).dtype};
    }

    NABLA_LAZY static void eval(DistanceNorm norm, const Tensor& a, const Tensor& b, const Tensor& y) {
        if (shape_of(y).numel() == 0) return;
        const Index n = shape_of(a)[-2], m = shape_of(b)[-2], width = shape_of(a)[-1];
        Points points;
        points.a = a.contiguous(), points.b = b.contiguous();
        // Narrow points fill a vector only side by side, and a product pays only if each point is used several times.
        const bool takes_product = norm.p == 2.0 && width > 6 && std::min(n, m) >= 8;
        if (takes_product) points.centre();
        else if (width <= 16 && m >= width) points.b_columns = b.transpose().contiguous();
        if (points.a_squares.defined()) Matmul::eval({}, points.centred_a, points.centred_b.transpose(), y);
        with_float_type(body(y).dtype, [&](auto type) {
            using T = decltype(type);
            const PointSets<T> sets = points.sets<T>(norm.p);
            T* const distances = elements<T>(y);
            parallel_ranges(shape_of(y).numel() / m, m * (takes_product ? 4 : 4 + width), [&](Index begin, Index end) {
                simd_call<DistanceKernel, T>(&sets, distances, begin, end);
            });
        });
    }

    NABLA_LAZY static void gradient(DistanceNorm norm, Step& step) {
        std::array<Var, 2> both =
            apply<CdistBackward>(norm, step.input(0), step.input(1), step.output(), step.upstream);
        for (const int i : {0, 1})
            if (step.needs(i)) step.give(i, std::move(both[to_size(i)]));
    }
};
NABLA_PRIMITIVE(Cdist);

template <class Self>
template <class Other>
Joint<Self, Other> ReductionMethods<Self>::cdist(const Other& other, double p) const {
    const Call call("cdist", self(), other);
    const Shape &own = shape_of(self()), &others = shape_of(other);
    if (own.rank() < 2 || others.rank() < 2)
        fail<ShapeError>("both operands must be matrices, with a point in each row");
    if (own[-1] != others[-1]) fail<ShapeError>("the points have ", own[-1], " and ", others[-1], " coordinates");
    if (is_not_a_number(p) || p <= 0) fail<Error>("p must be positive");
    const Shape batch = broadcast_shape(own.without(-1).without(-1), others.without(-1).without(-1));
    // Large integers that are near each other would become equal in F32.
    const DType result = float_type(promote(body(self()).dtype, body(other).dtype));
    const DType real = promote(real_type(body(self()).dtype), real_type(body(other).dtype));
    const auto prepared = [&](const auto& x) {
        const Shape target = batch.inserted(-1, shape_of(x)[-2]).inserted(-1, own[-1]);
        return shape_of(x) == target ? x.dtype(real) : x.dtype(real).broadcast_to(target);
    };
    return apply<Cdist>({p}, prepared(self()), prepared(other)).dtype(result);
}

} // namespace nabla::detail
