// How `checkpoint` learns all that a function depends on, so that it can repeat the function, or tell that it cannot.
#pragma once

#include "inspection.hpp"

namespace nabla::detail {

struct Node;
struct Operand;

/// Where a Random stands.
struct StreamPosition {
    std::uint64_t seed;
    std::uint64_t counter;
};

class Witness : Pinned {
public:
    /// An operand that gets no gradient, such as indices or labels.
    virtual void saw_constant(const Tensor& x) = 0;
    /// The bytes of an axis, a stride or the like.
    virtual void saw_setting(const void* bytes, std::size_t count) = 0;
    virtual void saw_operation(Node& node, const Tensor& output, const Operand* inputs, std::size_t count) = 0;
    /// Returns whether the draw repeats an earlier one, and then sets `position` to where that one began.
    virtual bool saw_draw(StreamPosition& position) = 0;

    bool repeats = false; ///< the function has run before

protected:
    ~Witness() = default;
};

inline NABLA_THREAD_LOCAL Witness* current_witness = nullptr;

/// Whether this work is being done for the second time, so that a layer must not update its state again.
inline bool is_repeated_run() { return current_witness && current_witness->repeats; }

/// Opens every draw from a Random. A draw that is repeated leaves the generator where it was.
class Draw : Pinned {
public:
    explicit Draw(StreamPosition& position)
        : position_(position), before_(position), is_repeated_(current_witness && current_witness->saw_draw(position)) {
    }
    ~Draw() {
        if (is_repeated_) position_ = before_;
    }

private:
    StreamPosition& position_;
    StreamPosition before_;
    bool is_repeated_;
};

} // namespace nabla::detail
