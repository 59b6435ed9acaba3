// The reductions, searches and statistics that Tensor and Var share. This file declares; ops/ defines each one once,
// for both.
#pragma once

#include "indexing.hpp"

namespace nabla {

/// What `sort` and `topk` return. The indices are I64.
template <class Values, class Indices = Tensor>
struct Sorted {
    Values values;
    Indices indices;
};

namespace detail {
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
    [[nodiscard]] Self sum_axis0() const { return sum(0); }
    [[nodiscard]] Self cumsum(Axis axis) const;

    // Search.

    [[nodiscard]] Tensor argmax(Axis axis, DType dtype = DType::F32) const;
    [[nodiscard]] Tensor argmin(Axis axis, DType dtype = DType::F32) const;
    [[nodiscard]] Sorted<Self> sort(Axis axis = -1, Flag descending = false) const;
    [[nodiscard]] Sorted<Self> topk(Integer k, Axis axis = -1) const;

    template <class Upstream>
    [[nodiscard]] Joint<Self, Upstream> max_axis_backward(const Upstream& upstream, Axis axis) const;

protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::ReductionMethods;

} // namespace detail
} // namespace nabla
