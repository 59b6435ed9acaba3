// The nodes that a walk over a graph has met. What the walk knows of each is kept in lists of its own, under the node's
// number, and not in the node. So several threads can walk one graph at once.
#pragma once

#include "../core/list.hpp"

namespace nabla::detail {

struct Node;

/// Numbers nodes from 0, in the order in which they are added. It is a hash table with linear probing.
class NodeSet {
public:
    static constexpr std::size_t absent = ~std::size_t{0};

    std::size_t size() const { return nodes_.size(); }
    Node* operator[](std::size_t number) const { return nodes_.begin()[number]; }

    /// `absent` for a node that was not added, and for null.
    NABLA_NOINLINE std::size_t number_of(const Node* node) const { return node && size() > 0 ? *slot(node) : absent; }
    bool contains(const Node* node) const { return number_of(node) != absent; }

    /// Returns whether the node is new.
    NABLA_NOINLINE bool add(const Node* node) {
        if (2 * size() >= table_.size()) grow();
        std::size_t* const entry = slot(node);
        if (*entry != absent) return false;
        nodes_.push_back(const_cast<Node*>(node));
        *entry = size() - 1;
        return true;
    }

private:
    /// The entry that holds the node's number, or the empty one where that belongs.
    std::size_t* slot(const Node* node) const {
        auto at = static_cast<std::size_t>((reinterpret_cast<std::uintptr_t>(node) * 0x9E3779B97F4A7C15ULL) >> 32);
        for (;; ++at) {
            const std::size_t* const entry = table_.begin() + (at & (table_.size() - 1));
            if (*entry == absent || (*this)[*entry] == node) return const_cast<std::size_t*>(entry);
        }
    }

    NABLA_NOINLINE void grow() {
        const std::size_t capacity = std::max<std::size_t>(4 * size(), 32);
        nodes_.reserve(capacity / 2);
        List<std::size_t> larger;
        larger.reserve(capacity);
        while (larger.size() < capacity) larger.push_back(absent);
        table_ = std::move(larger);
        for (std::size_t number = 0; number < size(); ++number) *slot((*this)[number]) = number;
    }

    List<Node*> nodes_;
    List<std::size_t> table_;
};

} // namespace nabla::detail
