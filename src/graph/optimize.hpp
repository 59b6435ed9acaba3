// The passes of `compile`, in their order. Each turns a trace into a faster one with the same results.
//
// The trace is run on Tensors afterwards, so nothing in it needs a gradient any more. A value that stays keeps its
// shape, dtype and strides, since the views of it count on those.
#pragma once

#include "batch_parts.hpp"
#include "fusion/fuse.hpp"
#include "passes.hpp"
#include "products/products.hpp"
#include "simplify/simplify.hpp"
#include "tiny/join.hpp"

namespace nabla::detail {

NABLA_LAZY void optimize(Trace& trace) {
    // Less work.
    drop_unused(trace);
    simplify(trace);

    // Less memory.
    cut_batches(trace);

    // Products and convolutions.
    optimize_products(trace);

    // Elementwise chains.
    fuse_chains(trace);

    // Tiny steps.
    join_tiny_steps(trace);

    drop_unused(trace);
}

} // namespace nabla::detail
