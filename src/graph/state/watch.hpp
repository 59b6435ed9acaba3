// Finding the traces that a change has made stale.
//
// A function reaches what it captures through references, and a trace cannot follow those again. So it lists the
// addresses of all that it used, and whatever is replaced or destroyed gives its address to `note_change`. Objects hold
// no pointer to a trace, and a trace looks at an object only while it is alive.
#pragma once

#include "../../autodiff/node_set.hpp"
#include "../../autodiff/var.hpp"

namespace nabla::detail {

/// Any address, as a member of a NodeSet. `tag` tells apart what may lie at one address at different times.
inline const Node* address_key(const void* address, int tag = 0) {
    return reinterpret_cast<const Node*>(reinterpret_cast<std::uintptr_t>(address) + static_cast<unsigned>(tag));
}

/// The tag for the address of a Var that a function used. That may have been a temporary, so all that counts as a
/// change is a leaf that is put there while it is undefined: a bias that was left out, or a weight in the midst of a
/// std::swap.
inline constexpr int handle_tag = 1;

/// The addresses that one trace depends on.
struct Watcher : Pinned {
    NodeSet addresses;
    NodeSet leaves;                      ///< to each of which the trace has one handle
    Workspace<Gauge<int>> trace_handles; ///< for each of `leaves`: how many handles all traces together have
    Gauge<bool> is_stale{false};
    Watcher* next = nullptr;
};

/// How many watched addresses have one hash. Most changes concern no trace, and find a zero here without a lock.
struct WatchCount {
    Gauge<std::uint32_t> count{0};
};

inline SpinLock watchers_lock;
inline Watcher* first_watcher = nullptr;
inline WatchCount watch_counts[sizeof(void*) == 4 ? 64 : 4096];

NABLA_LAZY Gauge<std::uint32_t>& watch_count(const Node* key) {
    const std::uint64_t hash = (reinterpret_cast<std::uintptr_t>(key) * 0x9E3779B97F4A7C15ULL) >> 40;
    return watch_counts[hash % std::size(watch_counts)].count;
}

/// With `step` 1 the watcher joins the list, and with -1 it leaves.
NABLA_LAZY void update_watchers(Watcher& watcher, int step) {
    const Locked locked(watchers_lock);
    Watcher** link = &first_watcher;
    while (*link && *link != &watcher) link = &(*link)->next;
    if (step < 0 && !*link) return;
    *link = step < 0 ? watcher.next : &watcher;
    for (std::size_t i = 0; i < watcher.addresses.size(); ++i)
        watch_count(watcher.addresses[i]) += static_cast<std::uint32_t>(step);
    for (Watcher* other = first_watcher; other; other = other->next) {
        for (std::size_t i = 0; i < watcher.leaves.size() && other != &watcher; ++i) {
            const std::size_t number = other->leaves.number_of(watcher.leaves[i]);
            if (number == NodeSet::absent) continue;
            other->trace_handles.data()[number] += step;
            watcher.trace_handles.data()[i] += step;
        }
    }
}

NABLA_LAZY void make_traces_stale(const Node* key) {
    if (watch_count(key).load() == 0) return;
    const Locked locked(watchers_lock);
    for (Watcher* watcher = first_watcher; watcher; watcher = watcher->next)
        if (watcher->addresses.contains(key)) watcher->is_stale.store(true);
}

NABLA_LAZY int handles_of_traces(const Node& leaf) {
    const Locked locked(watchers_lock);
    for (const Watcher* watcher = first_watcher; watcher; watcher = watcher->next)
        if (const std::size_t number = watcher->leaves.number_of(&leaf); number != NodeSet::absent)
            return watcher->trace_handles.data()[number].load();
    return 0;
}

/// `target` is about to be given `source`. That may be the very handle through which a function reaches its old value.
NABLA_LAZY void note_replacement(const Var& target, const Var* source) {
    const Tensor& old = Access::own_value(target);
    const Node* const node = Access::node(target);
    if (source && node == Access::node(*source) && Access::body(old) == Access::body(Access::own_value(*source)))
        return;
    if (old.defined()) make_traces_stale(address_key(&body(old)));
    else if (node) make_traces_stale(node);
    else if (source && Access::node(*source) && source->is_leaf()) make_traces_stale(address_key(&old, handle_tag));
}

} // namespace nabla::detail
