// The `infer` and `eval` that all elementwise operations share: promotion, broadcasting, and the call of the kernel.
#pragma once

#include "../kernels/map/strided.hpp"
#include "apply.hpp"
#include "creation.hpp"

namespace nabla::detail {

template <class X>
struct Saved;

/// An elementwise primitive. They differ only in these fields.
struct MapOp : Primitive {
    int arity;
    int cost;
    Typing typing;
    bool is_often_broadcast;
    MapKernel f32;
    MapKernel f64;
    MapKernel i64;
    void (*check)(const Operand* operands, DType result);
    Var (*gradient_by_operand)(Saved<Var>&);
#ifdef NABLA_VULKAN
    int shader_case = 0; ///< in vulkan/shaders/map.comp, if it has one
#endif
};

inline const MapOp& map_op_of(const Application& a) { return static_cast<const MapOp&>(a.primitive); }

struct MapTypes {
    DType compute;
    DType result;
    DType numbers = compute; ///< a number is rounded to this, so that an F16 0.1 equals 0.1
};

/// PyTorch's rule. Tensors with axes outrank those without, and those outrank numbers: a lower rank counts only if it
/// brings a higher category, as a float does to integers.
class Promotion {
public:
    void add_tensor(DType dtype, bool has_axes) { add(has_axes ? 0 : 1, dtype); }
    void add_number(Scalar number) { add(2, number.dtype()); }

    NABLA_NOINLINE MapTypes types(Typing typing) const {
        DType common = ranks_[0];
        for (const DType lower : {ranks_[1], ranks_[2]})
            if (category(lower) > category(common)) common = lower;
        if (typing == Typing::Signed && common == DType::Bool)
            fail<DTypeError>("Bool has no negative values; convert it with dtype(), or use == or !=");
        if (typing == Typing::Comparison) {
            // F32 would round the integers, and call 2^24 + 1 equal to 2^24.
            const bool has_float_tensor = is_float(ranks_[0]) || is_float(ranks_[1]);
            if (has_float_tensor) return {compute_type(common), DType::Bool, common};
            return {is_float(common) ? DType::F64 : DType::I64, DType::Bool};
        }
        if (typing == Typing::Float) common = float_type(common);
        return {compute_type(common), typing == Typing::Selection ? common : arithmetic_type(common)};
    }

private:
    void add(int rank, DType dtype) { ranks_[rank] = promote(ranks_[rank], dtype); }

    DType ranks_[3] = {DType::Bool, DType::Bool, DType::Bool};
};

NABLA_NOINLINE inline float rounded_to(DType narrow_float, Scalar number) {
    return narrow_float == DType::F16 ? number.as<Half>().widened() : number.as<BFloat16>().widened();
}

inline void require_mask(DType dtype) {
    if (dtype != DType::Bool) fail<DTypeError>("the mask must be Bool, not ", dtype, "; make one with ne(0)");
}

NABLA_LAZY NABLA_NOINLINE MapTypes map_types(const Application& a) {
    const Typing typing = map_op_of(a).typing;
    Promotion promotion;
    for (const Operand& x : a.inputs) {
        if (&x == a.inputs.begin() && typing == Typing::Selection)
            require_mask(x.tensor ? body(*x.tensor).dtype : x.number.dtype());
        else if (x.tensor) promotion.add_tensor(body(*x.tensor).dtype, shape_of(*x.tensor).rank() > 0);
        else promotion.add_number(x.number);
    }
    return promotion.types(typing);
}

NABLA_LAZY NABLA_NOINLINE void broadcast_with(Shape& shape, const Shape& other) {
    if (!fits_into(other, shape)) shape = fits_into(shape, other) ? other : nabla::broadcast_shape(shape, other);
}

/// Whether operands that all have this dtype give it too, and are computed in it. That is the usual case, and on a tiny
/// tensor finding it out through `map_types` would be much of the work.
inline bool needs_no_promotion(const MapOp& op, DType dtype) {
    return op.typing < Typing::Comparison && (dtype == DType::F32 || dtype == DType::F64);
}

NABLA_LAZY void infer_map(const Application& a, Spec* output) {
    const Operand* x = a.inputs.begin();
    while (!x->tensor) ++x;
    const Body& first = body(*x->tensor);
    new (output) Spec(first.shape, first.dtype);
    bool is_usual = needs_no_promotion(map_op_of(a), first.dtype);
    while (++x != a.inputs.end()) {
        if (!x->tensor) continue;
        const Body& next = body(*x->tensor);
        is_usual &= next.dtype == first.dtype;
        if (next.shape != first.shape) broadcast_with(output->shape, next.shape);
    }
    if (!is_usual) output->dtype = map_types(a).result;
}

/// A C++ number, stored as an element for the kernel to read.
struct StoredNumber {
    alignas(8) char bytes[8];

    template <class T>
    void store(T number) {
        std::memcpy(bytes, &number, sizeof number);
    }
};

inline bool is_large_and_transposed(const Body& x) {
    if (x.shape.numel() < 4096 || x.shape.end()[-1] < 8 || x.strides.end()[-1] < 8) return false;
    bool has_unit_stride = false;
    for (const Index stride : x.strides) {
        if (stride == 0) return false;
        has_unit_stride |= stride == 1;
    }
    return has_unit_stride;
}

/// For operands that must be broadcast, converted or read with strides.
NABLA_LAZY NABLA_NOINLINE void eval_strided_map(const MapTask& task, const Application& a, StoredNumber* numbers) {
    static constexpr Index no_strides[max_rank] = {};
    const Tensor& output = a.outputs[0];
    View views[max_arity + 1] = {view_of(output)};
    Strides strides[max_arity];
    Tensor copies[max_arity];
    for (int i = 0; i < a.inputs.count; ++i) {
        views[i + 1] = {numbers[i].bytes, task.dtype_of(i + 1), no_strides};
        const Tensor* x = a.inputs.operands[i].tensor;
        if (!x) continue;
        // A large transposed input would miss the cache at every element; the copy works in small squares.
        if (body(output).contiguous && is_large_and_transposed(body(*x)))
            x = &(copies[i] = copy_of(*x, task.dtype_of(i + 1)));
        strides[i] = broadcast_strides(shape_of(*x), body(*x).strides, shape_of(output));
        views[i + 1] = {body(*x).data, body(*x).dtype, strides[i].begin()};
    }
    map_strided(task, shape_of(output), views);
}

/// For any operands and output. It has a path for those that can be read as one run of elements.
NABLA_LAZY NABLA_NOINLINE void eval_any_map(const Application& a, const MapTypes& types) {
    const MapOp& op = map_op_of(a);
    if (op.check) op.check(a.inputs.operands, types.result);
    const DType dtype = types.compute;
    const MapKernel kernel = dtype == DType::F32 ? op.f32 : dtype == DType::F64 ? op.f64 : op.i64;
    const MapTask task{kernel, dtype, op.typing, op.arity, op.cost, op.is_often_broadcast};

    const Body& output = body(a.outputs[0]);
    StoredNumber numbers[max_arity];
    MapRun whole{output.data, {}, {}, output.shape.numel()};
    bool is_one_run = output.contiguous && output.dtype == task.dtype_of(0);
    for (int i = 0; i < op.arity; ++i) {
        const Operand& input = a.inputs.operands[i];
        if (!input.tensor) {
            const bool is_rounded = types.numbers != dtype && task.dtype_of(i + 1) == dtype;
            store_number(numbers[i].bytes, task.dtype_of(i + 1),
                         is_rounded ? rounded_to(types.numbers, input.number) : input.number);
            whole.inputs[i] = numbers[i].bytes;
            continue;
        }
        const Body& x = body(*input.tensor);
        const bool is_whole = x.contiguous && x.shape.numel() == whole.count;
        whole.inputs[i] = x.data;
        whole.masks[i] = is_whole ? -1 : 0;
        is_one_run &= x.dtype == task.dtype_of(i + 1) && (is_whole || x.shape.numel() == 1);
    }
    if (is_one_run) map_contiguous(task, whole);
    else eval_strided_map(task, a, numbers);
}

/// The output may have any strides and dtype, and may be one of the inputs. Small contiguous operands of one float
/// dtype go straight to the kernel, since for them the planning would take longer than the arithmetic.
NABLA_LAZY void eval_map(const Application& a) {
    const MapOp& op = map_op_of(a);
    const Body& output = body(a.outputs[0]);
    const DType dtype = output.dtype;
    if (is_compact || !needs_no_promotion(op, dtype)) return eval_any_map(a, map_types(a));
    StoredNumber numbers[max_arity];
    MapRun whole{output.data, {}, {}, output.shape.numel()};
    bool is_direct = output.contiguous && whole.count * op.cost < work_per_task;
    for (int i = 0; i < op.arity; ++i) {
        const Operand& input = a.inputs.operands[i];
        if (!input.tensor) {
            if (dtype == DType::F32) numbers[i].store(input.number.as<float>());
            else numbers[i].store(input.number.as<double>());
            whole.inputs[i] = numbers[i].bytes;
            continue;
        }
        const Body& x = body(*input.tensor);
        if (x.dtype != dtype) return eval_any_map(a, map_types(a));
        whole.inputs[i] = x.data;
        whole.masks[i] = x.shape.numel() == 1 && op.arity > 1 ? 0 : -1;
        is_direct &= whole.masks[i] == 0 || (x.contiguous && x.shape.numel() == whole.count);
    }
    if (is_direct) (dtype == DType::F32 ? op.f32 : op.f64)(whole);
    else eval_any_map(a, {dtype, dtype});
}

/// Replaces the values of `target`, which keeps its shape and dtype, by the result of an elementwise operation. It is
/// `apply` for `+=` and `Op::into`, where the caller and not `infer` decides what the output looks like.
NABLA_LAZY NABLA_NOINLINE void apply_map_to(Tensor& target, const MapOp& op, const Operand* operands) {
    note_write(target);
    Application a{op, {}, {operands, op.arity}, &target};
    Call call(op.name);
    check_inputs(call, a);
    if (!target.defined()) call.add(target);
    Spec result;
    infer_map(a, &result);

    const Body& to = body(target);
    if (to.shape != result.shape)
        fail<ShapeError>("the result, ", result.shape, ", cannot be written to a tensor of shape ", to.shape);
    if (category(to.dtype) < category(result.dtype))
        fail<DTypeError>("the result is ", result.dtype, " and cannot be written to ", to.dtype,
                         "; convert the target first");
    for (const Operand& input : a.inputs)
        if (input.tensor) require_one_device(target, *input.tensor);
    if (const Device device = device_of_inputs(a.inputs); device_of(target).is_cpu() && !device.is_cpu())
        fail<DeviceError>("the result is on ", device, " and cannot be written to the CPU; move one with on()");

    Tensor fresh;
    if (Tracer::current) {
        Application traced{op, {}, a.inputs, &fresh};
        traced.target = &to;
        if (Tracer::current->takes_over(traced)) {
            target = std::move(fresh);
            return;
        }
    }
    if (!can_overwrite(target, a.inputs)) a.outputs = &(fresh = uninitialized(to.shape, to.dtype, device_of(target)));
    // Integers are computed in 64 bits, and must wrap around in their own dtype before they reach a wider one.
    if (to.dtype != result.dtype && result.dtype != compute_type(result.dtype) && op.typing != Typing::Comparison &&
        promote(to.dtype, result.dtype) != result.dtype) {
        Tensor narrow = uninitialized(to.shape, result.dtype, device_of(target));
        evaluate({op, {}, a.inputs, &narrow});
        overwrite(a.outputs[0], narrow);
    } else {
        evaluate(a);
    }
    announce(a);
    if (fresh.defined()) target = std::move(fresh);
}
NABLA_COMPILED_ONCE(void apply_map_to(Tensor&, const MapOp&, const Operand*));

} // namespace nabla::detail
