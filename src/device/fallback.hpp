// What has no shader goes through the CPU.
#pragma once

#include "../tensor/apply.hpp"
#include "transfer.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

inline void count_fallback(Device device) { ++gpu_of(device).fallbacks; }

/// `x` on the CPU, for work that is counted as a fallback.
template <class>
Tensor fall_back(const Tensor& x) {
    if (!device_of(x).is_cpu()) count_fallback(device_of(x));
    return on_host(x);
}

/// Evaluates a primitive on copies of its inputs, and sends the results to its outputs.
template <class>
void eval_through_cpu(const Application& a) {
    const Device device = device_of_inputs(a.inputs);
    count_fallback(device.is_cpu() ? device_of(a.outputs[0]) : device);
    List<Tensor> copies;
    List<Operand> operands;
    copies.reserve(to_size(a.inputs.count)); // the operands point into it
    for (const Operand& input : a.inputs) {
        operands.push_back(input);
        if (!input.tensor) continue;
        copies.push_back(on_host(*input.tensor));
        operands.back() = copies.back();
    }
    Tensor results[max_outputs];
    for (int i = 0; i < a.primitive.outputs; ++i)
        if (const Tensor& y = a.outputs[i]; y.defined()) results[i] = uninitialized(shape_of(y), body(y).dtype);
    a.primitive.eval({a.primitive, a.attributes, {operands.begin(), a.inputs.count}, results});
    for (int i = 0; i < a.primitive.outputs; ++i) {
        const Tensor& y = a.outputs[i];
        if (!y.defined()) continue;
        if (body(y).base) detail::overwrite(y, results[i]);
        else detail::fill_from(y, results[i]);
    }
}

/// Whether an operation on these, of which some may be undefined, computes in F32.
template <class... Xs>
bool are_single(const Xs&... operands) {
    return ((!operands.defined() || body(operands).dtype != DType::F64) && ...);
}

} // namespace nabla::detail::gpu
#endif
