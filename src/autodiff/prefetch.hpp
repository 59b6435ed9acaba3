// Fetching nodes before a walk needs them. None of this changes a result, or is needed to understand differentiation.
//
// A long tape does not fit the processor's caches, so a walk along its edges would wait for memory at every node.
// Instead, a node notes one that was made a little earlier, which the walk is likely to reach soon (the jump pointers
// of Luk and Mowry, "Compiler-based prefetching for recursive data structures", 1996).
#pragma once

#include "node.hpp"

namespace nabla::detail {

/// The cache line at this address, which need not exist.
NABLA_INLINE void prefetch_line([[maybe_unused]] const void* address) {
#if defined(__GNUC__) && !defined(NABLA_NO_HEAP)
    __builtin_prefetch(address);
#endif
}

/// What a walk reads of a node that it only passes, such as a leaf: all from `home` to the end of the shape.
NABLA_INLINE void prefetch_outline(const Node& node) {
    prefetch_block(static_cast<const void*>(&node.home), 3 * alignment);
}

inline void prefetch_node(const Node* node) { prefetch_block(node, sizeof(Node) + 2 * sizeof(Edge)); }

#ifdef NABLA_NO_HEAP

inline bool ends_long_tape(const Node&) { return false; }
inline void note_earlier_node(Node&) {}
inline const Node* earlier_node(const Node&) { return nullptr; }

#else

/// A shorter tape is still in the caches, and prefetching would only cost time.
inline bool ends_long_tape(const Node& node) { return node.depth > 512; }

/// The last nodes that this thread has made, in a ring.
struct LatestNodes {
    const Node* ring[8];
    std::size_t count;
};
inline NABLA_THREAD_LOCAL LatestNodes latest_nodes = {};

inline void note_earlier_node(Node& node) {
    node.earlier = std::exchange(latest_nodes.ring[latest_nodes.count++ % std::size(latest_nodes.ring)], &node);
}

inline const Node* earlier_node(const Node& node) { return node.earlier; }

#endif

/// The header of a tensor or, once that has arrived, its elements. For their size the usual dtype is guess enough.
NABLA_NOINLINE inline void prefetch_value(const Tensor& x, bool has_header) {
    if (!x.defined()) return;
    if (has_header) prefetch_block(body(x).data, static_cast<std::size_t>(body(x).shape.numel()) * sizeof(float));
    else prefetch_block(&body(x), sizeof(Body));
}

} // namespace nabla::detail
