// What simplification needs to know of values: which are views of which, and which constants are one number.
#pragma once

#include "../../autodiff/custom.hpp"
#include "../../ops/regions.hpp"
#include "../passes.hpp"

namespace nabla::detail {

/// Any view, told by its strides. It takes the place of a chain of views.
struct StridedView : Linear<1> {
    static constexpr const char* name = "view";
    struct Attributes {
        Shape shape;
        Strides strides;
        Index offset;
    };
    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& x) { return {x, a.shape, a.strides, a.offset}; }
};
template <>
inline constexpr std::uint32_t primitive_id<StridedView> = id_of_name("StridedView");

/// A view of `source` in this layout, as a new value.
NABLA_LAZY Instruction new_view(Trace& trace, ValueId source, const StridedView::Attributes& layout) {
    return new_instruction(trace, primitive_of<StridedView, Tensor>(), {&layout, sizeof layout}, {Use{source}});
}

/// Whether the instruction does nothing but show its first input in another layout. So does a `custom_op`, now that no
/// gradient is taken.
inline bool is_plain_view(const Instruction& x) {
    if (x.primitive->id == user_rule_id) return true;
    return x.is_view && (x.is<StridedView>() || x.is<Reshape>() || x.is<Transpose>() || x.is<Permute>() ||
                         x.is<BroadcastTo>() || x.is<Flip>() || x.is<Extract>() || x.is<Pick>());
}

/// Whether two tensors have their elements in the same places. The stride of an axis of extent 1 leads nowhere.
inline bool have_same_layout(const Body& a, const Body& b) {
    if (a.shape != b.shape || a.dtype != b.dtype || Access::device(a) != Access::device(b)) return false;
    for (int axis = 0; axis < a.shape.rank(); ++axis)
        if (a.shape.begin()[axis] > 1 && a.strides.begin()[axis] != b.strides.begin()[axis]) return false;
    return true;
}

/// Whether a constant holds plain numbers that a pass may read. Some are bytes of a closure or are on a device.
inline bool is_plain_constant(const Trace& trace, ValueId id) {
    return trace.is_constant(id) && trace[id].defined() && device_of(trace[id]).is_cpu() &&
           !owner_of(trace[id]).on_release;
}

/// Whether a value is a constant of F32 or F64 whose elements all have the same bits.
NABLA_LAZY bool is_uniform_constant(const Trace& trace, ValueId id) {
    if (!is_plain_constant(trace, id)) return false;
    const Body& x = body(trace[id]);
    if (x.dtype != float_type(x.dtype) || x.shape.numel() == 0) return false;
    const Index size = size_of(x.dtype);
    Index count = 1; // of the elements in memory, which may be broadcast
    for (int axis = x.shape.rank() - 1; axis >= 0; --axis) {
        if (x.shape.begin()[axis] == 1 || x.strides.begin()[axis] == 0) continue;
        if (x.strides.begin()[axis] != count) return false;
        count *= x.shape.begin()[axis];
    }
    return std::memcmp(x.data, x.data + size, to_size((count - 1) * size)) == 0;
}

/// The element of such a constant.
inline double uniform_element(const Tensor& x) {
    return body(x).dtype == DType::F32 ? double{*elements<float>(x)} : *elements<double>(x);
}

/// Unlike `==`, this tells 0 from -0.
inline std::uint64_t bits_of_number(double number) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, &number, sizeof bits);
    return bits;
}

inline Use number_use(Scalar number) { return {no_value, false, true, number}; }

/// A constant of this shape that takes the memory of one element.
NABLA_LAZY ValueId add_uniform_constant(Trace& trace, const Shape& shape, double element, DType dtype) {
    return trace.add_value(view(Tensor::full({}, element, dtype), shape, broadcast_strides({}, {}, shape)),
                           Value::Source::Constant);
}

} // namespace nabla::detail
