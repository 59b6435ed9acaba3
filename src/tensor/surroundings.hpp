// A function does more than apply operations: it asks modules for their modes, draws from generators, and writes to
// leaves. These are the hooks by which a trace learns of that. All the work is in graph/state/, behind pointers, so a
// program without transforms has none of it.
#pragma once

#include "../core/sync.hpp"
#include "tracer.hpp"

namespace nabla {
class Dims;
class Scalar;
class Var;
namespace nn {
class Module;
} // namespace nn
} // namespace nabla

namespace nabla::detail {

struct Body;

/// Hears what the function that is being traced does to all that is around it.
class Surroundings : Pinned {
public:
    /// That of the innermost trace on this thread, or null.
    static Surroundings* current() { return Tracer::current ? Tracer::current->surroundings : nullptr; }

    /// `mode` is null unless the function has asked for it.
    virtual void uses_module(const nn::Module& module, const bool* mode) = 0;
    /// For an object that calls `note_change`.
    virtual void uses_object(const void* object) = 0;
    virtual void uses_handle(const Var& handle) = 0;
    virtual void reads(const Tensor& x) = 0;

    /// A Random has been made from a seed, or else as a copy of `original`.
    virtual void made_stream(StreamPosition& made, const StreamPosition* original) = 0;
    virtual void assigns_stream(StreamPosition& target, const StreamPosition& source) = 0;

    /// See `refuse_in_trace`.
    virtual void refuse(const char* call, const Tensor* operand) = 0;

    /// What the function is to write in place of the leaf's value.
    virtual Tensor& leaf_to_write(Node& leaf) = 0;

    // What is otherwise done by copying elements, as operations on placeholders.
    virtual Tensor storable(const Tensor& x, const Node& leaf) = 0;
    virtual Tensor with_slice(const Tensor& whole, int axis, std::int64_t first, const Tensor& values) = 0;
    virtual Tensor with_number(const Tensor& whole, const Dims& position, const Scalar& value) = 0;

protected:
    Surroundings() = default;
    ~Surroundings() = default;
};

/// For a call whose effect no trace can repeat. It is an Error under `compile`, and under `vmap` if `operand` is
/// traced.
NABLA_NOINLINE inline void refuse_in_trace(const char* call, const Tensor* operand = nullptr) {
    if (Surroundings* const around = Surroundings::current()) around->refuse(call, operand);
}

/// How the traces that `compile` keeps hear of changes between their calls.
struct TraceWatch {
    /// Null until the first function is traced.
    static inline Gauge<const TraceWatch*> installed{nullptr};

    void (*changes)(const void* object);
    void (*assigns)(const Var& target, const Var* source); ///< without a source for `+=` and its kin
    void (*writes)(const Body& old, const Tensor* fresh);  ///< the same for a Tensor
    int (*handles_to)(const Node& leaf);                   ///< how many of them belong to traces
};

/// The object at this address is about to be destroyed, or to become another, so no trace that used it holds any more.
NABLA_NOINLINE inline void note_change(const void* object) {
    if (const TraceWatch* const watch = TraceWatch::installed.load()) watch->changes(object);
}

} // namespace nabla::detail
