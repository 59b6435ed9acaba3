// The nodes that a walk over a graph has met, numbered in that order.
#pragma once

#include "var.hpp"

namespace nabla::detail {

/// What one pass knows of one node. It is kept apart from the graph, so that threads can share that.
struct Visit {
    Node* node;
    Var gradient;
    bool is_target;        ///< its gradient was asked for
    bool is_wanted;        ///< it is a target, or leads to one
    bool leads_on = false; ///< one of its inputs is wanted, so its rule must run
    Seen gradient_seen = Seen::Not;
    Glimpse glimpse = {}; ///< of a gradient that was handed on
};

/// Finds a node's Visit: a hash table with linear probing.
class Visits {
public:
    Visit& operator[](std::size_t number) { return visits_[number]; }
    std::size_t size() const { return visits_.size(); }

    NABLA_NOINLINE Visit* find(const Node* node) {
        const std::size_t entry = node && !table_.empty() ? slot(node) : 0;
        return entry == 0 ? nullptr : &visits_[entry - 1];
    }

    /// Returns its number.
    std::size_t add(Node* node) {
        if (2 * size() >= table_.size()) grow();
        visits_.push_back({node, {}, false, false});
        return (slot(node) = size()) - 1;
    }

private:
    /// One more than the number of the node's Visit, or the 0 where that belongs.
    std::size_t& slot(const Node* node) {
        auto at = static_cast<std::size_t>((reinterpret_cast<std::uintptr_t>(node) * 0x9E3779B97F4A7C15ULL) >> 32);
        for (;; ++at) {
            std::size_t& entry = table_.begin()[at & (table_.size() - 1)];
            if (entry == 0 || visits_.begin()[entry - 1].node == node) return entry;
        }
    }

    NABLA_NOINLINE void grow() {
        const std::size_t capacity = std::max<std::size_t>(4 * size(), 32);
        List<std::size_t> larger;
        larger.reserve(capacity);
        while (larger.size() < capacity) larger.push_back(0);
        table_ = std::move(larger);
        for (std::size_t number = 0; number < size(); ++number) slot(visits_[number].node) = number + 1;
    }

    List<Visit> visits_;
    List<std::size_t> table_;
};

} // namespace nabla::detail
