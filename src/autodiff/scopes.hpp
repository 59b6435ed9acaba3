// Scopes that control the tape.
#pragma once

#include "lifetime.hpp"

namespace nabla {

/// While it lives, nothing is recorded on this thread.
class NoGrad {
public:
    NoGrad() : recording_(detail::is_recording, false) {}

private:
    detail::Override<bool> recording_;
};

/// At its end, the graph that this thread made during its life is freed, whoever still holds the root. Leaves are
/// untouched. A Var still held keeps its value and gradient, and `backward` through it is an Error.
class AutoDiff : detail::Pinned {
public:
    AutoDiff() : recording_(detail::create<detail::Recording>()), scope_(detail::current_recording, recording_) {}

    ~AutoDiff() {
        while (detail::Node* const node = next_living()) {
            node->value.close();
            detail::release_edges(node, hide_edges(*node));
            detail::release(node);
        }
        detail::release(recording_);
    }

private:
    /// Gives their number. Another thread goes over the edges if it drops the node's last handle just now.
    static int hide_edges(detail::Node& node) {
        const detail::Locked locked(node.lock);
        node.is_freed = true;
        return std::exchange(node.edge_count, 0);
    }

    /// Takes a node out of the recording, with a reference to it.
    detail::Node* next_living() {
        const detail::Locked locked(recording_->lock);
        while (detail::Node* const node = recording_->first) {
            detail::unlink(node);
            // No references means that another thread is freeing it just now.
            for (int count = node->references.load(); count > 0;)
                if (node->references.compare_exchange_weak(count, count + 1)) return node;
        }
        return nullptr;
    }

    detail::Recording* recording_;
    detail::Override<detail::Recording*> scope_;
};

} // namespace nabla
