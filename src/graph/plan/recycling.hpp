// Making and freeing its results is a third of the cost of a small call. So a call fills those of an earlier one again,
// once their user has dropped them.
#pragma once

#include "../../tensor/storage.hpp"

namespace nabla::detail {

/// Gives each call the tensor for one of its results. It stays an owner of the last two, since a call that steps a
/// state reads the last while it writes the next. To the user they are values like any other that is shared: a write
/// goes to a copy.
class ResultSource {
public:
    /// Only a plan whose results together are no larger recycles them.
    static constexpr Index most_bytes = 16384;

    ResultSource(const Body& like, bool recycles) : like_(&like), recycles_(recycles) {}

    NABLA_INLINE Tensor next() {
        if (current_arena) return allocate();
        if (!is_dropped(recent_[0])) {
            std::swap(Access::body(recent_[0]), Access::body(recent_[1]));
            if (!is_dropped(recent_[0])) return allocate();
        }
        Body* const result = Access::body(recent_[0]);
        if (result->stamp.load() != 0) result->stamp.store(0); // as for any write
        result->owners.add_second();
        return adopt(result);
    }

private:
    static bool is_dropped(const Tensor& x) { return x.defined() && body(x).owners.is_one(); }

    /// What comes from an Arena is not kept, since that may end before the plan does.
    NABLA_LAZY NABLA_NOINLINE Tensor allocate() {
        const CallSite site("compile");
        Tensor result = uninitialized(like_->shape, like_->dtype);
        if (recycles_ && !current_arena) recent_[0] = result;
        return result;
    }

    const Body* like_;
    bool recycles_;
    Tensor recent_[2];
};

} // namespace nabla::detail
