// What a trace that is kept has taken for granted about the world outside its function, and the way from that world
// into a call and back.
#pragma once

#include "../autodiff/node_set.hpp"
#include "trace.hpp"

namespace nabla::detail {

/// Whether a trace does what its function would do now. A new one is good for the call that made it in any case.
enum class Validity : std::uint8_t {
    Holds,
    NotNow, ///< it may hold again, as when a module goes back to its earlier mode
    Never,  ///< something that the function captures has been replaced or destroyed
};

template <class = void>
class Assumptions : Pinned {
public:
    /// As the bytes of a tensor, so that they stay where they are and copies of the trace share them.
    static Tensor make() {
        Tensor memory = uninitialized(sizeof(Assumptions), DType::U8);
        new (body(memory).data) Assumptions;
        Access::body(memory)->on_release = [](Body* owner) {
            reinterpret_cast<Assumptions*>(owner->data)->~Assumptions();
        };
        return memory;
    }

    static Assumptions& of(const Trace& trace) { return *reinterpret_cast<Assumptions*>(body(trace.assumptions).data); }

    void assume_layout(const Var& leaf, Tensor like) {
        leaves_.push_back({leaf.grad_fn(), Access::node(leaf), std::move(like), leaf.requires_grad()});
    }

    Validity validity() const {
        for (const Leaf& leaf : leaves_) {
            if (!leaf.node->value.defined()) return Validity::Never;
            const Body &now = body(leaf.node->value), &then = body(leaf.like);
            if (leaf.node->requires_grad != leaf.requires_grad || now.dtype != then.dtype ||
                Access::device(now) != Access::device(then) || now.strides != then.strides)
                return Validity::NotNow;
        }
        return Validity::Holds;
    }

private:
    struct Leaf {
        GradFn holder;
        const Node* node;
        Tensor like;
        bool requires_grad;
    };

    List<Leaf> leaves_;
};

/// Any thread may ask. It covers all that the function captures, but not its arguments or `is_recording`.
NABLA_LAZY Validity validity(const Trace& trace) { return Assumptions<>::of(trace).validity(); }

/// This call's value for `trace.captured[i]`, of a trace that holds. It has the shape, strides, dtype and device that
/// were traced. That of a random generator is made here, and `spare` keeps it alive.
NABLA_LAZY const Tensor& captured_value(const Trace& trace, std::size_t i, [[maybe_unused]] Tensor& spare) {
    return value_of(trace.captured[i]);
}

/// The same with its place on the tape.
NABLA_LAZY Var captured_var(const Trace& trace, std::size_t i) { return trace.captured[i]; }

/// For each of `trace.captured`, whether the next call is likely to see the same value, as it will not for a running
/// statistic or a random generator.
NABLA_LAZY List<bool> steady_captures(const Trace& trace) {
    List<bool> is_steady = repeated(trace.captured.size(), true);
    for (const Write& write : trace.writes) is_steady[write.leaf] = false;
    return is_steady;
}

/// Ends a call that has succeeded: takes one of `values` for each of `trace.writes`, and stores all or none. A leaf
/// is written in place if nobody else holds its value, so let go of the inputs first.
NABLA_LAZY void commit_writes(const Trace& trace, Tensor* values) {
    if (is_repeated_run()) return;
    const auto leaf = [&](std::size_t i) -> Node& { return *Access::node(trace.captured[trace.writes[i].leaf]); };
    for (std::size_t i = 0; i < trace.writes.size(); ++i) values[i] = storable_in(values[i], leaf(i));
    for (std::size_t i = 0; i < trace.writes.size(); ++i) assign(leaf(i).value, std::move(values[i]));
}

} // namespace nabla::detail
