// Making and freeing nodes. They are counted, so a graph dies with its last handle, or at the end of its AutoDiff
// scope.
#pragma once

#include "prefetch.hpp"

namespace nabla::detail {

/// That of the innermost AutoDiff scope on this thread.
inline NABLA_THREAD_LOCAL Recording* current_recording = nullptr;

NABLA_LAZY NABLA_NOINLINE void join_recording(Node* node, Recording* recording) {
    recording->owners.add();
    node->recording = recording;
    const Locked locked(recording->lock);
    node->link = &recording->first;
    node->next = std::exchange(recording->first, node);
    if (node->next) node->next->link = &node->next;
}

/// With the recording's lock held.
inline void unlink(Node* node) {
    if (!node->link) return;
    if (node->next) node->next->link = node->link;
    *std::exchange(node->link, nullptr) = node->next;
}

NABLA_LAZY void release(Recording* recording) {
    if (recording->owners.remove()) destroy(recording);
}

NABLA_LAZY void release_edges(Node* node, int count);

/// Drops one reference. A node that dies joins a queue, which only the outermost call empties: recursion would
/// overflow the stack on a long chain.
NABLA_LAZY NABLA_NOINLINE void release(Node* node) {
    static NABLA_THREAD_LOCAL Node* dying = nullptr;
    static NABLA_THREAD_LOCAL bool is_emptying = false;
    if (add_to_count(node->references, -1) > 0) return;
    if (node->recording) {
        {
            const Locked locked(node->recording->lock);
            unlink(node);
        }
        release(node->recording);
    }
    node->next = std::exchange(dying, node);
    if (is_emptying) return;
    const Override<bool> emptying(is_emptying, true);
    for (const bool is_long = ends_long_tape(*node); dying;) {
        Node* const dead = std::exchange(dying, dying->next);
        if (is_long) prefetch_node(earlier_node(*dead));
        release_edges(dead, dead->edge_count);
        destroy(dead);
    }
}
NABLA_COMPILED_ONCE(void release(Node*));

/// Cuts a node off from the graph behind it. Nobody may look at its `count` edges any more.
template <class>
void release_edges(Node* node, int count) {
    while (count > 0) {
        Edge& edge = node->begin()[--count];
        if (edge.node) release(edge.node);
        edge.~Edge();
    }
    node->closure.close();
}

NABLA_NOINLINE inline void add_handle(Node* node) {
    if (add_to_count(node->handles, 1) == 1) add_to_count(node->references, 1);
}

/// Once no Var points to a node, nobody can ask for its gradient or replace its rule, so only what the rule reads
/// stays. A leaf's value goes too, unless `to_dot` shows it: the edges that need it have their own handles to it.
NABLA_LAZY NABLA_NOINLINE void release_handle(Node* node) {
    if (add_to_count(node->handles, -1) > 0) return;
    {
        const Locked locked(node->lock);
        if (node->grad.defined()) node->gradient_preview.add(node->grad);
        node->grad.close();
        if (node->is_leaf() && node->shape.numel() > Preview::capacity) node->value.close();
        for (Edge& edge : *node)
            if (!edge.is_read) edge.value.close();
    }
    release(node);
}
NABLA_COMPILED_ONCE(void release_handle(Node*));

/// A node for `value`, with one handle, and room for `extra_bytes` behind it.
NABLA_LAZY NABLA_NOINLINE Node* new_node(const Tensor& value, Index extra_bytes = 0) {
    Node* const node = create<Node>(extra_bytes);
    note_earlier_node(*node);
    node->release_handle = release_handle<>;
    node->shape = shape_of(value);
    node->dtype = body(value).dtype;
    node->device = device_of(value);
    return node;
}
NABLA_COMPILED_ONCE(Node* new_node(const Tensor&, Index));

/// `x` as it may be kept for as long as `node`: in its dtype, on its device, from its allocator, and holding no larger
/// buffer alive. It is copied only if need be.
NABLA_LAZY NABLA_NOINLINE Tensor storable_in(const Tensor& x, const Node& node) {
    if (body(x).is_placeholder && Surroundings::current()) return Surroundings::current()->storable(x, node);
    const Body& owner = owner_of(x);
    const bool stays = body(x).dtype == node.dtype && body(x).contiguous && !owner.borrowed &&
                       owner.shape.numel() == node.shape.numel() && owner.block.arena() == node.home &&
                       body(x).block.arena() == node.home;
    const AllocateFrom allocator(node.home);
    if (device_of(x) != node.device) return cast(placed(x, node.device), node.dtype);
    return stays ? x : copy_of(x, node.dtype);
}
NABLA_COMPILED_ONCE(Tensor storable_in(const Tensor&, const Node&));

} // namespace nabla::detail
