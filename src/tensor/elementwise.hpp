// From the operands of an elementwise operation to a call of its kernel: promotion, broadcasting, and the choice of
// a buffer for the result.
#pragma once

#include "../kernels/map/strided.hpp"
#include "creation.hpp"

namespace nabla::detail {

struct Node;
struct Operand;

/// An elementwise operation, with its type erased.
struct MapOp {
    const char* name;
    int arity;
    int cost;
    Typing typing;
    MapKernel f32;
    MapKernel f64;
    MapKernel i64;
    void (*check)(const Operand* operands, DType result);
    int shader_case = 0; ///< in vulkan/shaders/map.comp, if it has one
};

/// A Tensor, Var or number, for the length of one call.
struct Operand {
    const Tensor* tensor = nullptr;
    Node* node = nullptr;
    Scalar number;
    bool expiring = false; ///< the caller has no more use for the tensor

    Operand() = default;

    template <class X, Require<is_array<X> || is_number<X>> = 0>
    Operand(X&& x) { // NOLINT(bugprone-forwarding-reference-overload)
        if constexpr (is_number<X>) {
            number = x;
        } else {
            tensor = &value_of(x);
            expiring = std::is_same_v<X, Plain<X>>;
            if constexpr (is_var<X>) {
                node = Access::node(x);
                expiring = expiring && !(node && tensor == &Access::node(x)->value); // a leaf's value is the node's
            }
        }
    }
};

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
            fail<DTypeError>("Bool has no negative values; convert it with dtype(), or use eq or ne");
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

/// One application of an elementwise operation, checked and ready to run.
class Mapping : Pinned {
public:
    NABLA_NOINLINE Mapping(const MapOp& op, const Operand* operands) : call_(op.name), op_(op), operands_(operands) {
        // Most calls have nothing to promote or broadcast, and on a tiny tensor finding that out is most of the work.
        const Body* first = nullptr;
        bool are_alike = op.typing < Typing::Comparison;
        for (int i = 0; i < op.arity; ++i) {
            if (!operands[i].tensor) continue;
            call_.add(*operands[i].tensor);
            const Body& x = body(*operands[i].tensor);
            if (first) are_alike = are_alike && x.dtype == first->dtype && x.shape == first->shape;
            else first = &x;
        }
        if (are_alike && first->dtype == float_type(first->dtype)) {
            shape_ = &first->shape;
            types_ = {first->dtype, first->dtype};
        } else {
            promote_and_broadcast();
        }
        op.check(operands, types_.result);
    }

    const Shape& shape() const { return *shape_; }
    DType dtype() const { return types_.result; }

    /// With `may_consume`, the result takes over the buffer of an expiring operand that has it to itself.
    NABLA_LAZY NABLA_NOINLINE Tensor result(bool may_consume) const {
        for (int i = 0; may_consume && i < op_.arity; ++i) {
            if (!operands_[i].expiring) continue;
            Tensor& spare = const_cast<Tensor&>(*operands_[i].tensor);
            if (!body(spare).contiguous || body(spare).dtype != dtype() || !can_overwrite(spare)) continue;
            if (device_of(spare) != device()) continue;
            run(spare);
            return std::move(spare);
        }
        Tensor output = uninitialized(shape(), dtype(), device());
        run(output);
        return output;
    }

    /// Replaces the values of `target`, which keeps its shape and dtype.
    NABLA_LAZY NABLA_NOINLINE void write_to(Tensor& target) const {
        const Body& to = checked_target(target);
        // Integers are computed in 64 bits, and must wrap around in their own dtype before they reach a wider one.
        const bool widens = to.dtype != dtype() && dtype() != types_.compute && op_.typing != Typing::Comparison &&
                            promote(to.dtype, dtype()) != dtype();
        const auto fill = [&](const Tensor& output) { widens ? overwrite(output, result(false)) : run(output); };
        if (can_overwrite(target)) return fill(target);
        Tensor output = uninitialized(to.shape, to.dtype, device_of(target));
        fill(output);
        target = std::move(output);
    }

    /// Writes through `output`, which has the right shape, whoever else may see it.
    NABLA_LAZY NABLA_NOINLINE void run(const Tensor& output) const {
#ifdef NABLA_VULKAN
        if (!device_of(output).is_cpu() || !device().is_cpu()) return gpu::map(op_, types_, operands_, output);
#endif
        const DType dtype = types_.compute;
        const MapTask task{dtype == DType::F32   ? op_.f32
                           : dtype == DType::F64 ? op_.f64
                                                 : op_.i64,
                           dtype, op_.typing, op_.arity, op_.cost};
        const Body& out = body(output);
        Number numbers[max_arity];
        MapRun whole{out.data, {}, {}, out.shape.numel()};
        bool is_plain = out.contiguous && out.dtype == task.dtype_of(0);
        for (int i = 0; i < op_.arity; ++i) {
            if (!operands_[i].tensor) {
                whole.inputs[i] = numbers[i].bytes;
                store_operand(numbers[i], task.dtype_of(i + 1), operands_[i].number);
                continue;
            }
            const Body& x = body(*operands_[i].tensor);
            const bool is_whole = x.contiguous && x.shape.numel() == whole.count;
            whole.inputs[i] = x.data;
            whole.masks[i] = is_whole ? -1 : 0;
            is_plain &= x.dtype == task.dtype_of(i + 1) && (is_whole || x.shape.numel() == 1);
        }
        if (is_plain) map_contiguous(task, whole);
        else run_strided(task, output, numbers);
    }

private:
    struct Number {
        alignas(8) char bytes[8];
    };

    void store_operand(Number& to, DType dtype, Scalar number) const {
        if (dtype == DType::Bool) return store_number(to.bytes, dtype, number);
        if (types_.numbers != dtype) number = rounded_to(types_.numbers, number);
        with_compute_type(dtype, [&](auto type) {
            type = number.as<decltype(type)>();
            std::memcpy(to.bytes, &type, sizeof type);
        });
    }

    NABLA_NOINLINE void promote_and_broadcast() {
        Promotion promotion;
        for (int i = 0; i < op_.arity; ++i) {
            const Body* const x = operands_[i].tensor ? &body(*operands_[i].tensor) : nullptr;
            if (i == 0 && op_.typing == Typing::Selection) {
                require_mask(x ? x->dtype : operands_[i].number.dtype());
            } else if (x) {
                promotion.add_tensor(x->dtype, x->shape.rank() > 0);
            } else {
                promotion.add_number(operands_[i].number);
            }
            if (!x || (shape_ && fits_into(x->shape, *shape_))) continue;
            if (!shape_ || fits_into(*shape_, x->shape)) shape_ = &x->shape;
            else shape_ = new (&broadcast_) Shape(nabla::broadcast_shape(*shape_, x->shape));
        }
        types_ = promotion.types(op_.typing);
    }

    Device device() const {
        for (int i = 0; i < op_.arity; ++i)
            if (operands_[i].tensor && !device_of(*operands_[i].tensor).is_cpu())
                return device_of(*operands_[i].tensor);
        return {};
    }

    const Body& checked_target(const Tensor& target) const {
        const Call call(op_.name, target);
        const Body& to = body(target);
        if (to.shape != shape())
            fail<ShapeError>("the result, ", shape(), ", cannot be written to a tensor of shape ", to.shape);
        if (category(to.dtype) < category(dtype()))
            fail<DTypeError>("the result is ", dtype(), " and cannot be written to ", to.dtype,
                             "; convert the target first");
        for (int i = 0; i < op_.arity; ++i)
            if (operands_[i].tensor) require_one_device(target, *operands_[i].tensor);
        if (device_of(target).is_cpu() && !device().is_cpu())
            fail<DeviceError>("the result is on ", device(), " and cannot be written to the CPU; move one with on()");
        return to;
    }

    bool can_overwrite(const Tensor& target) const {
        for (int i = 0; i < op_.arity; ++i)
            if (operands_[i].tensor && borrows_from(*operands_[i].tensor, target)) return false;
        return is_writable(target) && shape_of(target) == shape();
    }

    NABLA_LAZY NABLA_NOINLINE void run_strided(const MapTask& task, const Tensor& output, Number* numbers) const {
        static constexpr Index no_strides[max_rank] = {};
        View views[max_arity + 1] = {view_of(output)};
        Strides strides[max_arity];
        Tensor copies[max_arity];
        for (int i = 0; i < op_.arity; ++i) {
            views[i + 1] = {numbers[i].bytes, task.dtype_of(i + 1), no_strides};
            if (!operands_[i].tensor) continue;
            const Tensor* x = operands_[i].tensor;
            // A large transposed input would miss the cache at every element; the copy works in small squares.
            if (body(output).contiguous && is_large_and_transposed(body(*x)))
                x = &(copies[i] = copy_of(*x, task.dtype_of(i + 1)));
            strides[i] = broadcast_strides(shape_of(*x), body(*x).strides, shape());
            views[i + 1] = {body(*x).data, body(*x).dtype, strides[i].begin()};
        }
        map_strided(task, shape(), views);
    }

    static bool is_large_and_transposed(const Body& x) {
        if (x.shape.numel() < 4096 || x.shape[-1] < 8 || x.strides[-1] < 8) return false;
        return std::count(x.strides.begin(), x.strides.end(), 0) == 0 &&
               std::count(x.strides.begin(), x.strides.end(), 1) > 0;
    }

    Call call_;
    const MapOp& op_;
    const Operand* operands_;
    const Shape* shape_ = nullptr;
    union {
        Shape broadcast_; ///< made only if no operand has the shape of the result
    };
    MapTypes types_{};
};

} // namespace nabla::detail
