// Sliding windows along an axis. `Unfold` shows them without a copy, and `OverlapAdd` sums them back into place.
#pragma once

#include "pieces.hpp"

namespace nabla::detail {

struct SlidingWindows {
    Index axis;
    Index extent; ///< of that axis
    Index size;
    Index step;

    Index count() const { return (extent - size) / step + 1; }

    /// Positions `first` to `first + width` of every window.
    NABLA_LAZY Spec spec_in(const Tensor& whole, Index first, Index width) const {
        const Body& x = body(whole);
        const Index stride = x.strides[axis];
        return {whole, x.shape.with(axis, count()).inserted(-1, width),
                x.strides.with(axis, count() > 1 ? stride * step : stride).inserted(-1, stride), first * stride};
    }
};

struct Unfold : Linear<1> {
    static constexpr const char* name = "unfold";
    static constexpr bool evals_anywhere = true;
    using Attributes = SlidingWindows;

    NABLA_LAZY static Spec infer(const SlidingWindows& windows, const Tensor& x) {
        Spec spec = windows.spec_in(x, 0, windows.size);
        if (windows.step < windows.size && windows.count() > 1) spec.memory = Spec::Memory::OverlappingView;
        return spec;
    }

    /// A write to a window would show in those that overlap it. What is borrowed is never written, nor are its views.
    NABLA_LAZY static void eval(const SlidingWindows&, const Tensor&, Tensor& y) { Access::body(y)->borrowed = true; }

    NABLA_LAZY static Var gradient(const SlidingWindows& windows, Step& step);
};
NABLA_PRIMITIVE(Unfold);

struct OverlapAdd : Linear<1> {
    static constexpr const char* name = "overlap_add";
    static constexpr bool evals_anywhere = true;
    using Attributes = SlidingWindows;

    NABLA_LAZY static Spec infer(const SlidingWindows& windows, const Tensor& x) {
        return {shape_of(x).without(-1).with(windows.axis, windows.extent), arithmetic_type(body(x).dtype)};
    }

    /// Stretches of `step` positions, one from each window, do not overlap, so one vector addition takes them all.
    /// Where the windows are fewer than such passes, it takes a window at a time.
    NABLA_LAZY static void eval(const SlidingWindows& windows, const Tensor& x, const Tensor& y) {
        const Index axis = windows.axis, size = windows.size, step = windows.step;
        const Index passes = std::min(divide_up(size, step), windows.count());
        const bool is_long_sum = passes > 4096 && body(y).dtype == DType::F32 && device_of(y).is_cpu();
        const Tensor total = is_long_sum ? uninitialized(shape_of(y), DType::F64) : y;
        overwrite(total, Tensor::zeros({}, body(total).dtype));
        for (Index i = 0; i < passes && shape_of(x).numel() > 0; ++i) {
            if (passes == windows.count()) {
                const Tensor place = slice_part(axis, i * step, size).view_in(total);
                map_into<op::Add>(place, place, x.select(axis, i).movedim(-1, axis));
            } else {
                const Index width = std::min(step, size - i * step);
                const Tensor place = view(total, windows.spec_in(total, i * step, width));
                map_into<op::Add>(place, place, x.narrow(-1, i * step, width));
            }
        }
        if (is_long_sum) overwrite(y, total);
    }

    NABLA_LAZY static Var gradient(const SlidingWindows& windows, Step& step) {
        return apply<Unfold>(windows, step.upstream);
    }
};
NABLA_PRIMITIVE(OverlapAdd);

template <class>
Var Unfold::gradient(const SlidingWindows& windows, Step& step) {
    return apply<OverlapAdd>(windows, step.upstream);
}

template <class Self>
Self ShapeMethods<Self>::unfold(Axis axis, Integer size, Integer step) const {
    const Call call("unfold", self());
    if (is_scalar_along(self(), axis)) return unsqueeze(0).unfold(0, size, step).select(0, 0);
    const int along = resolve_axis(axis, shape_of(self()).rank());
    const Index extent = shape_of(self())[along];
    if (step < 1) fail<ShapeError>("the step must be positive, not ", step.value);
    if (size < 0 || size > extent || extent - size == max_index)
        fail<ShapeError>("a window of size ", size.value, " does not fit axis ", along);
    return apply<Unfold>({along, extent, size, step}, self());
}

} // namespace nabla::detail
