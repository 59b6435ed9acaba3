// The tape. It is a graph with a node for each leaf, and one for each operation on Vars that need a gradient:
//
//     Var y = x.matmul(w).sum();        x <-+
//                                           +- matmul <- sum <- y
//                                       w <-+
//
// An operation's node is its primitive, its attributes and an edge to each input. Edges point backwards, so the graph
// lives exactly as long as someone holds a Var at its end. record.hpp makes nodes, and backward.hpp walks them.
#pragma once

#include "../tensor/primitive.hpp"
#include "annotations.hpp"
#include "ownership.hpp"

namespace nabla::detail {

/// One input of a node, as it was when the operation ran: a leaf may have been given another value since.
struct Edge {
    enum class Kind : std::uint8_t {
        Input,   ///< a Tensor or Var that the user passed
        Number,  ///< a C++ number, as in `x * 2`
        Omitted, ///< an optional input that was left out, before one that was not
        Hidden,  ///< what only the rule sees, such as indices or a further output
    };

    Node* node;    ///< what made the input; null for a constant
    Tensor value;  ///< undefined once it has been freed
    double number; ///< the C++ number, or for `to_dot` a constant's only element
    Kind kind;
    bool is_read;    ///< by the gradient rule
    bool has_number; ///< whether `number` means anything
    bool was_frozen; ///< the input required no gradient, so what its gradient would need was not kept

    /// Where a gradient may go.
    Node* target() const { return was_frozen ? nullptr : node; }
};

/// What every walk reads stands in one cache line, from `Ownership::home` to `depth`.
struct Node : Ownership {
    Node() = default;

    DType dtype = DType::F32; ///< with `device` and `shape`, it describes the value and the gradient, kept or not
    Device device;
    bool requires_grad = true;
    int edge_count = 0;
    const Primitive* primitive = nullptr; ///< null for a leaf
    Tensor value;                         ///< a leaf's current value, or an operation's output if its rule reads that
    Tensor grad;                          ///< the sum of what `backward` has left here
    Index depth = 0;                      ///< the length of the longest path to a leaf

    Shape shape;
    Tensor closure; ///< a rule that the user wrote (custom.hpp), or what a leaf was quantized to (nn/quantization.hpp)
#ifndef NABLA_NO_HEAP
    const Node* earlier = nullptr; ///< only for prefetch.hpp, since it may be gone
#endif

    // These are only for errors and for `to_dot`.
    const char* name = "leaf"; ///< of the operation
    Tensor label;              ///< the text that `Var::named` set
    Preview value_preview;
    Preview gradient_preview; ///< the sum of all gradients that reached the node and are not in its `grad`

    bool is_leaf() const { return !primitive; }

    // The edges stand right behind the node, in the same block of memory, and the attributes behind them.
    Edge* begin() { return reinterpret_cast<Edge*>(this + 1); }
    Edge* end() { return begin() + edge_count; }
    void* attributes() { return end(); }
};

inline bool requires_grad(const Node* node) { return node && node->requires_grad; }

/// Whether operations on this thread go on the tape. It is false under NoGrad, and during a plain backward pass.
inline NABLA_THREAD_LOCAL bool is_recording = true;

} // namespace nabla::detail
