// Exact products of matrices of bytes.
#pragma once

#include "../../core/parallel.hpp"
#include "compact.hpp"

namespace nabla::detail::NABLA_ISA {

/// Given the number of an item in a batch and a copy of the first product, moves that copy's pointers to the item.
using LocateProduct = Callback<Index, IntegerProduct*>;

/// `count` products of the shape of `first`, which has at least one result.
NABLA_LAZY void multiply_bytes(const IntegerProduct& first, Index count, LocateProduct locate) {
    for (Index item = 0; item < count; ++item) {
        IntegerProduct product = first;
        locate(item, &product);
        multiply_bytes_compactly(product);
    }
}

} // namespace nabla::detail::NABLA_ISA
