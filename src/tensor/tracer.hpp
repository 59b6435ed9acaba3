// Watching operations as they happen. `checkpoint` does so to learn all that a function depends on, and `vmap` and
// `compile` to write them down in place of running them (graph/tracing.hpp).
#pragma once

#include "../core/config.hpp"

namespace nabla {
class Tensor;
class Var;
} // namespace nabla

namespace nabla::detail {

struct Application;
struct DrawRequest;
struct Node;
class Surroundings;

/// Where a Random stands in its stream of numbers.
struct StreamPosition {
    std::uint64_t seed;
    std::uint64_t counter;
};

/// While a tracer lives, it hears of every operation and random draw on its thread. Tracers nest, and all of them hear.
class Tracer : Pinned {
public:
    static inline NABLA_THREAD_LOCAL Tracer* current = nullptr;

    /// Called after each operation, with its inputs and outputs, and its node if it was put on the tape.
    virtual void applied(const Application& application) = 0;

    /// Called before each random draw. A tracer that repeats an earlier run sets `position` to where that run's draw
    /// began, and returns true.
    virtual bool repeats_draw(StreamPosition& position) = 0;

    /// Called before each operation. A tracer that makes the outputs itself returns true, and nothing is computed.
    virtual bool takes_over(Application& application) { return outer && outer->takes_over(application); }

    /// What a handle to this leaf is to read and write in place of the leaf's value, or null.
    virtual Tensor* stand_in_for(Node& leaf) { return outer ? outer->stand_in_for(leaf) : nullptr; }

    virtual void made_leaf(Node& leaf) {
        if (outer) outer->made_leaf(leaf);
    }

    /// Called before the node of `result` gets a rule that the user wrote.
    virtual void gives_rule(const Var& result, const Tensor& rule) {
        if (outer) outer->gives_rule(result, rule);
    }

    /// Called before `repeats_draw`, and only for the innermost tracer. One that makes the result itself returns true.
    virtual bool traces_draw(StreamPosition&, const DrawRequest&, Tensor&) { return false; }

    Tracer* const outer = current;
    Surroundings* surroundings = outer ? outer->surroundings : nullptr;
    bool makes_trace = false;
    bool is_repeating = outer && outer->is_repeating; ///< the work that it hears of has been done before

protected:
    Tracer() { current = this; }
    ~Tracer() { current = outer; }
};

/// Whether this work is being done for the second time, so that a layer must not update its state again.
inline bool is_repeated_run() { return Tracer::current && Tracer::current->is_repeating; }

/// Opens every draw from a Random. A draw that is repeated leaves the generator where it was.
class Draw : Pinned {
public:
    explicit Draw(StreamPosition& position)
        : position_(position), before_(position),
          is_repeated_(Tracer::current && Tracer::current->repeats_draw(position)) {}
    ~Draw() {
        if (is_repeated_) position_ = before_;
    }

private:
    StreamPosition& position_;
    StreamPosition before_;
    bool is_repeated_;
};

} // namespace nabla::detail
