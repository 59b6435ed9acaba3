// Who keeps a node alive, where its memory comes from, and how threads share it. None of this is needed to understand
// differentiation. lifetime.hpp and saved_values.hpp have the functions that use it.
#pragma once

#include "../core/memory.hpp"

namespace nabla::detail {

struct Node;

/// The nodes that were made during one AutoDiff scope, as a linked list. It does not keep them alive, but they keep it.
struct Recording {
    Block block;
    Owners owners;
    SpinLock lock;
    Node* first = nullptr;
};

struct Ownership {
    Ownership() = default;

    Block block;
    void (*release_handle)(Node*) = nullptr; ///< a pointer, for the reason in core/flags.hpp
    Recording* recording = nullptr;
    Node* next = nullptr;  ///< in the recording; after death, in the queue of `release`
    Node** link = nullptr; ///< what points to this node in the recording

    Arena* home = nullptr;     ///< where the gradient and a leaf's later values are allocated; null for the heap
    Atomic<int> handles{1};    ///< the Vars that point to the node
    Atomic<int> references{1}; ///< the edges and GradFns that do, and one more for all the Vars together

    SpinLock lock;                   ///< guards `grad`, `running_rules`, and dropping values and edges
    bool is_freed = false;           ///< its AutoDiff scope has ended, and taken its edges away
    std::uint16_t running_rules = 0; ///< how many passes, on any thread, are running its rule just now
    Gauge<bool> is_spent{false};     ///< `backward` has freed the values that its rule needs; the edges stay

    // What modules note about their leaves.
    Atomic<bool> is_member{false}; ///< a module has named it as a parameter or buffer
    std::uint16_t clones = 0;      ///< of a dropout's random stream since its last draw, so that each gets another seed
    bool may_borrow = false;       ///< it was made under NoInit, so `load_state_dict` may leave it in the user's memory
};

} // namespace nabla::detail
