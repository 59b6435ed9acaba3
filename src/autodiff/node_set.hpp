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
        if (size() == 0 || 2 * size() >= capacity_) grow(); // one that was moved from is empty, and has no table
        std::size_t* const entry = slot(node);
        if (*entry != absent) return false;
        nodes_.push_back(const_cast<Node*>(node));
        *entry = size() - 1;
        return true;
    }

    /// Where the search for a node begins, in a set that is not empty.
    const std::size_t* first_slot(const Node* node) const {
        const auto hash = (reinterpret_cast<std::uintptr_t>(node) * 0x9E3779B97F4A7C15ULL) >> 32;
        return table_.data() + (static_cast<std::size_t>(hash) & (capacity_ - 1));
    }

private:
    /// The entry that holds the node's number, or the empty one where that belongs.
    std::size_t* slot(const Node* node) const {
        const std::size_t* entry = first_slot(node);
        while (*entry != absent && (*this)[*entry] != node)
            if (++entry == table_.data() + capacity_) entry = table_.data();
        return const_cast<std::size_t*>(entry);
    }

    NABLA_NOINLINE void grow() {
        const std::size_t capacity = std::max<std::size_t>(4 * size(), 32);
        nodes_.reserve(capacity / 2);
        table_ = Workspace<std::size_t>(static_cast<Index>(capacity));
        capacity_ = capacity;
        for (std::size_t i = 0; i < capacity; ++i) table_.data()[i] = absent;
        for (std::size_t number = 0; number < size(); ++number) *slot((*this)[number]) = number;
    }

    List<Node*> nodes_;
    Workspace<std::size_t> table_;
    std::size_t capacity_ = 0; ///< of the table; a power of two
};

} // namespace nabla::detail
