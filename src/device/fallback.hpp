// What has no shader goes through the CPU. `on` is differentiable, so the gradient takes the same way back.
#pragma once

#include "../ops/conversion.hpp"
#include "transfer.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

inline void count_fallback(Device device) { ++gpu_of(device).fallbacks; }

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

template <class X>
X moved(const X& x, [[maybe_unused]] Device device) {
    if constexpr (is_array<X>) return x.defined() ? x.on(device) : x;
    else return x;
}

template <class X>
Result<X> moved(const Result<X>& result, Device device) {
    return result ? Result<X>(moved(result.value(), device)) : result;
}

template <class X>
Lu<X> moved(const Lu<X>& lu, Device device) {
    return {lu.l.on(device), lu.u.on(device), lu.pivots.on(device)};
}

template <class X>
Svd<X> moved(const Svd<X>& svd, Device device) {
    return {svd.u.on(device), svd.s.on(device), svd.v.on(device)};
}

template <class Pair>
Pair both_moved(const Pair& pair, Device device) {
    const auto& [first, second] = pair;
    return {first.on(device), second.on(device)};
}

template <class X>
Qr<X> moved(const Qr<X>& pair, Device device) {
    return both_moved(pair, device);
}

template <class X>
Eigh<X> moved(const Eigh<X>& pair, Device device) {
    return both_moved(pair, device);
}

template <class X>
Slogdet<X> moved(const Slogdet<X>& pair, Device device) {
    return both_moved(pair, device);
}

template <class X>
Sorted<X> moved(const Sorted<X>& pair, Device device) {
    return both_moved(pair, device);
}

template <class Function>
template <class... Xs>
std::invoke_result_t<Function, const Xs&...> ThroughCpu<Function>::operator()(const Xs&... operands) const {
    const Device device = common_device(operands...);
    count_fallback(device);
    return moved(function(moved(operands, Device::cpu())...), device);
}

/// Whether an operation on these, of which some may be undefined, computes in F32.
template <class... Xs>
bool are_single(const Xs&... operands) {
    return ((!operands.defined() || body(operands).dtype != DType::F64) && ...);
}

} // namespace nabla::detail::gpu
#endif
