// What `compile` may add to the forward pass of a convolution.
#pragma once

#include "blocks.hpp"

namespace nabla::detail::NABLA_ISA {

struct FilterShare;

struct ConvExtras {
    const BlockEpilogue* epilogue = nullptr;
    /// Takes the place of Winograd's filter transforms and products, with those of winograd_packed.hpp.
    const Callback<const FilterShare&>* multiply_packed = nullptr;
    /// Set if Winograd's method made outputs that are not finite. The epilogue has already changed them, so the caller
    /// must run the whole convolution again without extras.
    bool has_failed = false;
};

/// Hands `count` runs of `length` outputs to the epilogue, if there is one.
NABLA_NOINLINE inline void finish_runs(const BlockEpilogue* epilogue, UntypedPointer first, Index count, Index length,
                                       Index stride) {
    if (epilogue) (*epilogue)({first, count, length, stride, 1});
}

} // namespace nabla::detail::NABLA_ISA
