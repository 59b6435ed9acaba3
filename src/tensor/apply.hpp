// The one door through which every operation goes. It checks the inputs, finds memory for the outputs, computes them
// on the right device, puts the operation on the tape and tells the tracers.
#pragma once

#include "primitive.hpp"
#include "storage.hpp"

namespace nabla::detail {

/// The first device other than the CPU that holds an input.
inline Device device_of_inputs(const Inputs& inputs) {
    for (const Operand& input : inputs)
        if (input.tensor && !device_of(*input.tensor).is_cpu()) return device_of(*input.tensor);
    return {};
}

/// Checks that the inputs are defined and on one device, and names their shapes in errors from here on.
NABLA_INLINE void check_inputs(Call& call, const Application& a) {
    for (const Operand& x : a.inputs)
        if (x.tensor && (x.tensor->defined() || a.inputs.end() - &x > a.primitive.optional_inputs))
            call.check(*x.tensor);
}

/// Whether a result can be written over `target` while the inputs are still being read.
inline bool can_overwrite(const Tensor& target, const Inputs& inputs) {
    for (const Operand& input : inputs)
        if (input.tensor && input.tensor->defined() && borrows_from(*input.tensor, target)) return false;
    return is_writable(target);
}

/// An input whose memory can take the first output, or null. So `(a * b).relu()` allocates once and not twice. The tape
/// and the tracers may still want the input's value, so with them there is none.
NABLA_INLINE Tensor* reusable_input(const Application& a, const Spec& spec) {
    const Operand* input = a.inputs.begin();
    for (unsigned left = a.primitive.reusable_inputs; left != 0 && input != a.inputs.end(); left >>= 1, ++input) {
        if (!input->expiring || (left & 1) == 0 || a.record || Tracer::current || !input->tensor->defined()) continue;
        const Tensor& x = *input->tensor;
        if (body(x).contiguous && body(x).dtype == spec.dtype && shape_of(x) == spec.shape &&
            spec.memory == Spec::Memory::New && device_of(x) == device_of_inputs(a.inputs) &&
            can_overwrite(x, a.inputs))
            return const_cast<Tensor*>(&x);
    }
    return nullptr;
}

/// Passes the memory of an input on to an output. While `eval` runs, both handles point to it, although it counts only
/// one owner. Then the input gives it up, or the output does if there was an error.
class Handover : Pinned {
public:
    Handover(Tensor* input, Tensor& output) : input_(input), loser_(input ? &output : nullptr) {
        if (input) Access::body(output) = Access::body(*input);
    }
    ~Handover() {
        if (loser_) Access::body(*loser_) = nullptr;
    }
    void complete() { loser_ = input_; }

private:
    Tensor* input_;
    Tensor* loser_;
};

NABLA_LAZY NABLA_INLINE Tensor view(const Tensor& source, const Spec& spec) {
    return view(source, spec.shape, spec.strides, spec.offset);
}

NABLA_LAZY NABLA_INLINE Tensor make_output(const Spec& spec, const Inputs& inputs) {
    if (spec.memory == Spec::Memory::Omitted) return {};
    if (spec.memory != Spec::Memory::New) return view(inputs[0], spec);
    return uninitialized(spec.shape, spec.dtype, spec.device.value_or(device_of_inputs(inputs)));
}

/// Computes the outputs, whose memory exists. Tracers do not hear of the operations that an `eval` uses on the way.
NABLA_LAZY NABLA_INLINE void evaluate(const Application& a) {
    const Override<Tracer*> unheard(Tracer::current, nullptr);
#ifdef NABLA_VULKAN
    if (!device_of_inputs(a.inputs).is_cpu() || !device_of(a.outputs[0]).is_cpu()) {
        if (!a.primitive.eval_on_device(a)) gpu::eval_through_cpu(a);
        return;
    }
#endif
    a.primitive.eval(a);
}

/// Puts an operation whose outputs have been computed on the tape, and tells the tracers.
inline void announce(Application& a) {
    if (a.record) a.node = a.record(a);
    for (Tracer* tracer = Tracer::current; tracer; tracer = tracer->outer) tracer->applied(a);
}

/// The outputs must be undefined.
NABLA_LAZY NABLA_NOINLINE void apply(Application& a) {
    Call call(a.name);
    check_inputs(call, a);
    if (Tracer::current && Tracer::current->takes_over(a)) return;

    alignas(Spec) char room[max_outputs * sizeof(Spec)]; // left uninitialized, since most operations need a third of it
    Spec* const specs = reinterpret_cast<Spec*>(room);
    a.primitive.infer(a, specs);

    Tensor* const reused = reusable_input(a, specs[0]);
    Handover handover(reused, a.outputs[0]);
    for (int i = reused ? 1 : 0; i < a.primitive.outputs; ++i)
        new (&a.outputs[i]) Tensor(make_output(specs[i], a.inputs));
    if (specs[0].memory != Spec::Memory::View) evaluate(a);
    handover.complete();
    announce(a);
}
NABLA_COMPILED_ONCE(void apply(Application&));

/// Whether `apply` would only check these inputs, allocate and compute: they are on the CPU, and no tracer listens.
inline bool is_plain_call(const Tensor& a, const Tensor& b) { return !Tracer::current && common_device(a, b).is_cpu(); }

/// What is left of `apply` in that case, for a primitive P with no attributes and one new output. It saves a third of
/// the cost of a call, but is compiled again for each P.
template <class P>
NABLA_INLINE Tensor apply_plainly(const Tensor& a, const Tensor& b) {
    Call call(P::name);
    call.check(a);
    call.check(b);
    const Spec spec = P::infer({}, a, b);
    Tensor output = uninitialized(spec.shape, spec.dtype);
    P::eval({}, a, b, output);
    return output;
}

} // namespace nabla::detail
