// Which instructions of a trace a chain can hold, and as what steps.
#pragma once

#include "../../kernels/map/chain_tiles.hpp"
#include "../../ops/activations.hpp"
#include "../../ops/conversion.hpp"
#include "../../ops/logic.hpp"
#include "../../ops/math.hpp"
#include "../../ops/operators.hpp"
#include "../passes.hpp"

namespace nabla::detail {

/// The kernel on bytes for an operation on truth values that has one, or else null.
NABLA_LAZY MapKernel kernel_on_masks(const Trace& trace, const Instruction& instruction) {
    if (body(trace[instruction.outputs[0]]).dtype != DType::Bool) return nullptr;
    if (instruction.is_op<op::BitwiseAnd>() || instruction.is_op<op::Mul>()) return mask_kernel<op::BitwiseAnd>;
    if (instruction.is_op<op::BitwiseOr>() || instruction.is_op<op::Add>()) return mask_kernel<op::BitwiseOr>;
    return instruction.is_op<op::BitwiseXor>() ? mask_kernel<op::BitwiseXor> : nullptr;
}

/// Whether a chain can hold the instruction. Steps run on threads, so one that may raise an error stays outside.
NABLA_LAZY bool is_chainable(const Trace& trace, const Instruction& instruction) {
    if (!instruction.primitive->is_elementwise && !instruction.is<Copy>()) return false;
    const Tensor& y = trace[instruction.outputs[0]];
    if (!device_of(y).is_cpu() || shape_of(y).numel() == 0) return false;
    for (const Use& input : instruction.inputs) {
        if (input.is_number) continue;
        // A transposed input is copied in small squares, which is far quicker than a row at a time.
        const Tensor& x = trace[input.value];
        if (!device_of(x).is_cpu() || is_large_and_transposed(body(x))) return false;
    }
    if (instruction.is<Copy>() || kernel_on_masks(trace, instruction)) return true;
    return static_cast<const MapOp*>(instruction.primitive)->typing != Typing::Bits &&
           !checks_values(trace, instruction);
}

/// How the accumulator computes an operation, or Call if it cannot.
NABLA_LAZY ChainStep::Code chain_code_of(std::uint32_t operation, DType dtype) {
    using Code = ChainStep::Code;
    if (!has_accumulator(dtype)) return Code::Call;
    switch (operation) {
    case op::Add::names.number: return Code::Add;
    case op::Sub::names.number: return Code::Sub;
    case op::Mul::names.number: return Code::Mul;
    case op::Div::names.number: return Code::Div;
    case op::Maximum::names.number: return Code::Maximum;
    case op::Minimum::names.number: return Code::Minimum;
    case op::ReluBackward::names.number: return Code::ReluBackward;
    case op::Neg::names.number: return Code::Neg;
    case op::Abs::names.number: return Code::Abs;
    case op::Square::names.number: return Code::Square;
    case op::Sqrt::names.number: return Code::Sqrt;
    case op::Relu::names.number: return Code::Relu;
    case op::Exp::names.number: return dtype == DType::F32 ? Code::Exp : Code::Call;
    case op::Sigmoid::names.number: return dtype == DType::F32 ? Code::Sigmoid : Code::Call;
    case op::Tanh::names.number: return dtype == DType::F32 ? Code::Tanh : Code::Call;
    default: return Code::Call;
    }
}

} // namespace nabla::detail
