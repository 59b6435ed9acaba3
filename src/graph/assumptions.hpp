// What a trace that is kept has taken for granted about the world outside its function, and the way from that world
// into a call and back. state/uses.hpp finds it out.
#pragma once

#include "../nn/dropout.hpp"
#include "../nn/module.hpp"
#include "state/watch.hpp"
#include "trace.hpp"

namespace nabla::detail {

/// Whether a trace does what its function would do now. A new one is good for the call that made it in any case.
enum class Validity : std::uint8_t {
    Holds,
    NotNow, ///< it may hold again, as when a module goes back to its earlier mode
    Never,  ///< something that the function captures has been replaced or destroyed
};

/// Calls `function(owner, buffer)` for each buffer in the module that is a Tensor, with the module that holds it.
template <class Function>
void for_each_tensor_buffer(const nn::Module& module, const Function& function) {
    const auto visit = [&](const Member& member) {
        if (!member.tensor) return;
        const Member* owner = member.parent;
        while (!owner->module) owner = owner->parent;
        function(*owner->module, *member.tensor);
    };
    module.visit(visit, "", true);
}

template <class = void>
class Assumptions : Pinned {
public:
    /// As the bytes of a tensor, so that they stay where they are and copies of the trace share them.
    static Tensor make() {
        Tensor memory = uninitialized(sizeof(Assumptions), DType::U8);
        new (body(memory).data) Assumptions;
        Access::body(memory)->on_release = [](Body* owner) {
            auto* const self = reinterpret_cast<Assumptions*>(owner->data);
            update_watchers(self->watcher_, -1);
            self->~Assumptions();
        };
        return memory;
    }

    static Assumptions& of(const Trace& trace) { return *reinterpret_cast<Assumptions*>(body(trace.assumptions).data); }

    /// Nothing changes at this address. A tensor is kept alive, so that no other gets its address.
    void assume_unchanged(const Node* key, const Tensor& tensor = {}) {
        if (watcher_.addresses.add(key) && tensor.defined()) tensors_.push_back(tensor);
    }

    /// The leaf keeps the layout of `like`. That is undefined for a quantized weight, which is no input of the trace.
    void assume_leaf(const Var& leaf, const Tensor& like) {
        const Node* const node = Access::node(leaf);
        if (!watcher_.leaves.add(node)) return;
        assume_unchanged(node);
        leaves_.push_back({node, like, node->requires_grad, leaf.grad_fn(), like.defined() ? Var() : leaf});
    }

    void assume_mode(const bool& mode) { modes_.push_back({&mode, mode}); }

    /// Nothing tells of a Tensor that is swapped, closed or given its first value, so each call asks the module again.
    void assume_buffers(const nn::Module& module) {
        for_each_tensor_buffer(module, [&](const nn::Module& owner, const Tensor&) {
            if (!owners_.add(address_key(&owner))) return;
            assume_unchanged(address_key(&owner));
            for_each_tensor_buffer(owner, [&](const nn::Module&, const Tensor& x) { buffers_.push_back(x); });
        });
    }

    /// The captured value at `position` is where this generator stands.
    void assume_generator(std::size_t position, StreamPosition& generator) {
        assume_unchanged(address_key(&generator));
        while (generators_.size() <= position) generators_.push_back(nullptr);
        generators_[position] = &generator;
    }

    /// The function writes to this captured leaf, or with null to one of its arguments.
    void note_write(const Node* leaf) {
        if (leaf) written_.add(leaf);
        else writes_argument_ = true;
    }

    bool has_writes() const { return writes_argument_ || written_.size() > 0; }

    /// A trace takes its arguments for values, so it cannot serve a call that passes it such a leaf.
    bool may_write(const Node* leaf) const {
        return written_.contains(leaf) || (writes_argument_ && !leaf->requires_grad);
    }

    /// The trace is good only for the call that makes it.
    void expire() { watcher_.is_stale.store(true); }

    /// Follows all that is assumed.
    void start_watching() {
        watcher_.trace_handles = Workspace<Gauge<int>>(static_cast<Index>(leaves_.size()));
        for (std::size_t i = 0; i < leaves_.size(); ++i) new (watcher_.trace_handles.data() + i) Gauge<int>(1);
        update_watchers(watcher_, 1);
    }

    StreamPosition* generator_at(std::size_t position) const {
        return position < generators_.size() ? generators_.begin()[position] : nullptr;
    }

    Validity validity() const {
        if (watcher_.is_stale.load()) return Validity::Never;
        bool holds = true;
        const Gauge<int>* trace_handles = watcher_.trace_handles.data();
        for (const Leaf& leaf : leaves_) {
            const Node& node = *leaf.node;
            const Body *const now = Access::body(node.value), *const then = Access::body(leaf.like);
            // If only traces still point to a leaf, whatever held it is gone.
            if (node.handles.load() <= trace_handles++->load()) return Validity::Never;
            if (now && then) holds &= has_layout_of(*now, *then);
            else if (now || then) return Validity::Never;
            holds &= node.requires_grad == leaf.requires_grad;
        }
        for (const Mode& mode : modes_) holds &= *mode.now == mode.then;
        if (owners_.size() > 0 && !has_same_buffers()) return Validity::Never;
        if (holds && LeafObserver::current) tell(*LeafObserver::current);
        return holds ? Validity::Holds : Validity::NotNow;
    }

private:
    struct Leaf {
        const Node* node;
        Tensor like;
        bool requires_grad;
        GradFn holder;
        Var handle; ///< for one that is not in `Trace::captured`
    };

    struct Mode {
        const bool* now;
        bool then;
    };

    /// A leaf never changes its shape.
    static bool has_layout_of(const Body& now, const Body& then) {
        return now.dtype == then.dtype && Access::device(now) == Access::device(then) &&
               ((now.contiguous && then.contiguous) || now.strides == then.strides);
    }

    NABLA_NOINLINE bool has_same_buffers() const {
        std::size_t count = 0;
        bool is_same = true;
        const auto compare = [&](const nn::Module&, const Tensor& x) {
            is_same &= count < buffers_.size() && Access::body(x) == Access::body(buffers_[count]);
            ++count;
        };
        for (std::size_t i = 0; i < owners_.size(); ++i)
            for_each_tensor_buffer(*reinterpret_cast<const nn::Module*>(owners_[i]), compare);
        return is_same && count == buffers_.size();
    }

    /// The function will not run, so it cannot say this itself.
    NABLA_COLD void tell(LeafObserver& observer) const {
        for (const Leaf& leaf : leaves_) observer.used(*leaf.node);
        for (const Mode& mode : modes_) observer.asked_mode(mode.then);
    }

    Watcher watcher_;
    List<Leaf> leaves_;
    List<Mode> modes_;
    NodeSet written_;
    bool writes_argument_ = false;
    NodeSet owners_;       ///< the modules that have Tensors as buffers
    List<Tensor> buffers_; ///< of all of them in turn
    List<Tensor> tensors_;
    List<StreamPosition*> generators_; ///< for the first of `Trace::captured`; null for a Var
};

/// Any thread may ask. It covers all that the function captures, but not its arguments or `is_recording`.
NABLA_LAZY Validity validity(const Trace& trace) { return Assumptions<>::of(trace).validity(); }

/// This call's value for `trace.captured[i]`, of a trace that holds. It has the shape, dtype, device and layout that
/// were traced. That of a random generator is made here, and `spare` keeps it alive.
NABLA_LAZY const Tensor& captured_value(const Trace& trace, std::size_t i, Tensor& spare) {
    if (const StreamPosition* const generator = Assumptions<>::of(trace).generator_at(i))
        return spare = stream_tensor(*generator);
    return value_of(trace.captured[i]);
}

/// The same with its place on the tape.
NABLA_LAZY Var captured_var(const Trace& trace, std::size_t i) {
    const StreamPosition* const generator = Assumptions<>::of(trace).generator_at(i);
    return generator ? Var(stream_tensor(*generator)) : trace.captured[i];
}

/// For each of `trace.captured`, whether the next call is likely to see the same value, as it will not for a running
/// statistic or a random generator.
NABLA_LAZY List<bool> steady_captures(const Trace& trace) {
    List<bool> is_steady;
    for (std::size_t i = 0; i < trace.captured.size(); ++i)
        is_steady.push_back(!Assumptions<>::of(trace).generator_at(i));
    for (const Write& write : trace.writes) is_steady[write.leaf] = false;
    return is_steady;
}

/// Ends a call that has succeeded: takes one of `values` for each of `trace.writes`, and stores all or none. A leaf
/// is written in place if nobody else holds its value, so let go of the inputs first.
NABLA_LAZY void commit_writes(const Trace& trace, Tensor* values) {
    if (is_repeated_run()) return;
    const auto leaf = [&](std::size_t i) -> Node& { return *Access::node(trace.captured[trace.writes[i].leaf]); };
    const auto generator = [&](std::size_t i) { return Assumptions<>::of(trace).generator_at(trace.writes[i].leaf); };
    for (std::size_t i = 0; i < trace.writes.size(); ++i)
        if (!generator(i)) values[i] = storable_in(values[i], leaf(i));
    for (std::size_t i = 0; i < trace.writes.size(); ++i) {
        if (StreamPosition* const position = generator(i)) {
            *position = position_in(values[i]);
        } else {
            assign(leaf(i).value, std::move(values[i]));
            leaf(i).clones = 0;
        }
    }
}

} // namespace nabla::detail
