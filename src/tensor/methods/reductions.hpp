// The reductions, searches and statistics that Tensor and Var share. This file declares; ops/ defines each one once,
// for both.
#pragma once

#include "indexing.hpp"

namespace nabla {

/// What `sort`, `topk`, `cummax` and `cummin` return. The indices are I64.
template <class Values, class Indices = Tensor>
struct Sorted {
    Values values;
    Indices indices;
};

/// What `unique_all` returns, in NumPy's order. All but the values are I64.
template <class Values, class Indices = Tensor>
struct Unique {
    Values values;
    Indices indices; ///< where each value first stands among the flattened elements
    Indices inverse; ///< for each element, the place of its value
    Indices counts;
};

/// What `histogram` returns: I64 counts, and one more edge than there are bins.
template <class Values = Tensor>
struct Histogram {
    Values counts;
    Values edges;
};

namespace detail {

/// Tensor or Var, for several `q` of `quantile`: one of those, braces or a vector.
template <class Q>
using Levels =
    std::conditional_t<std::is_same_v<Q, std::initializer_list<double>> || std::is_same_v<Q, std::vector<double>>,
                       Tensor, Q>;

namespace bases {

template <class Self>
class ReductionMethods : public IndexMethods<Self> {
public:
    // Reductions: over everything, giving shape (1); or over one axis, or several in braces.

    [[nodiscard]] Self sum() const;
    [[nodiscard]] Self sum(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self mean() const;
    [[nodiscard]] Self mean(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self max() const;
    [[nodiscard]] Self max(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self min() const;
    [[nodiscard]] Self min(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self product() const;
    [[nodiscard]] Self product(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self variance() const;
    [[nodiscard]] Self variance(const Axes& axes, Flag keep_dims = false, double correction = 0) const;
    [[nodiscard]] Self stddev() const;
    [[nodiscard]] Self stddev(const Axes& axes, Flag keep_dims = false, double correction = 0) const;
    [[nodiscard]] Self norm() const;
    [[nodiscard]] Self norm(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self logsumexp() const;
    [[nodiscard]] Self logsumexp(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Tensor any() const;
    [[nodiscard]] Tensor any(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Tensor all() const;
    [[nodiscard]] Tensor all(const Axes& axes, Flag keep_dims = false) const;
    /// NumPy's: of an even count, the mean of the middle two.
    [[nodiscard]] Self median() const;
    [[nodiscard]] Self median(const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self quantile(double q) const;
    [[nodiscard]] Self quantile(double q, const Axes& axes, Flag keep_dims = false) const;
    /// Several at once, along a new first axis.
    template <class Q = std::initializer_list<double>>
    [[nodiscard]] Joint<Self, Levels<Q>> quantile(const Q& q) const;
    template <class Q = std::initializer_list<double>>
    [[nodiscard]] Joint<Self, Levels<Q>> quantile(const Q& q, const Axes& axes, Flag keep_dims = false) const;
    [[nodiscard]] Self sum_axis0() const { return sum(0); }

    // Scans.

    [[nodiscard]] Self cumsum(Axis axis) const;
    [[nodiscard]] Self cumprod(Axis axis) const;
    [[nodiscard]] Self logcumsumexp(Axis axis) const;
    [[nodiscard]] Sorted<Self> cummax(Axis axis) const;
    [[nodiscard]] Sorted<Self> cummin(Axis axis) const;
    [[nodiscard]] Self diff(Axis axis = -1, Integer order = 1) const;

    // Search.

    [[nodiscard]] Tensor argmax(DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmax(Axis axis, DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmax(Axis axis, Flag keep_dims, DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmin(DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmin(Axis axis, DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmin(Axis axis, Flag keep_dims, DType dtype = DType::F32) const;
    [[nodiscard]] Sorted<Self> sort(Axis axis = -1, Flag descending = false) const;
    [[nodiscard]] Sorted<Self> topk(Integer k, Axis axis = -1, Flag largest = true) const;
    [[nodiscard]] Tensor argsort(Axis axis = -1, Flag descending = false) const;
    /// Where `values` would go in these sorted rows: before their equals, or with `right` after them.
    template <class Values>
    [[nodiscard]] For<Tensor, Self, Values> searchsorted(const Values& values, Flag right = false) const;

    // Counting, over all elements.

    [[nodiscard]] Self unique() const;
    [[nodiscard]] Unique<Self> unique_all() const;
    [[nodiscard]] Tensor bincount(Integer min_length = 0) const;
    template <class Weights>
    [[nodiscard]] Joint<Self, Weights> bincount(const Weights& weights, Integer min_length = 0) const;
    [[nodiscard]] Histogram<> histogram(Integer bins = 10) const;
    [[nodiscard]] Histogram<> histogram(Integer bins, double lo, double hi) const;

    // Each row is a variable for `cov` and `corrcoef`, and a point for `cdist`.

    [[nodiscard]] Self cov(double correction = 1) const;
    [[nodiscard]] Self corrcoef() const;
    template <class Other>
    [[nodiscard]] Joint<Self, Other> cdist(const Other& other, double p = 2) const;

    /// At each of these elements, the broken line that has `values` at the ascending `knots`, and is level outside
    /// them.
    template <class Knots, class Values>
    [[nodiscard]] Joint<Self, Knots, Values> interp(const Knots& knots, const Values& values) const;

    template <class Upstream>
    [[nodiscard]] Joint<Self, Upstream> max_axis_backward(const Upstream& upstream, Axis axis) const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::ReductionMethods;

} // namespace detail
} // namespace nabla
