// Fetches the operands of the next product into the cache while this one runs.
#pragma once

#include "blocks.hpp"

namespace nabla::detail::NABLA_ISA {

/// Runs of memory that are needed after a product, during which memory has little to do. But it takes only a few
/// requests at once, and the processor waits if there are more, so they are spread over the whole product.
class Upcoming {
public:
    Upcoming() = default;
    Upcoming(UntypedPointer first, Index runs, Index length, Index stride)
        : data_(first.as<char>()), length_(length * first.element_size()), stride_(stride * first.element_size()),
          runs_(runs) {}

    /// Plans to be done after so many calls of `fetch_some`, as far as that is possible.
    NABLA_NOINLINE void spread_over(Index calls) {
        lines_ = std::min<Index>(divide_up(runs_ * divide_up(length_, 64), calls), 16);
    }

    NABLA_INLINE void fetch_some() {
        if (runs_ == 0) return;
        Index done = done_;
        for (Index i = 0; i < lines_; ++i) {
            prefetch(data_, start_ + done);
            if ((done += 64) < length_) continue;
            done = 0;
            start_ += stride_;
            if (--runs_ == 0) break;
        }
        done_ = done;
    }

private:
    const char* data_ = nullptr;
    Index length_ = 0, stride_ = 0, start_ = 0, done_ = 0; ///< in bytes
    Index runs_ = 0, lines_ = 0;
};

/// Some rows of `count` planes that follow each other, in images that have `planes` planes. The rows may reach into the
/// padding, and are all of them if there are several images.
NABLA_LAZY NABLA_NOINLINE Upcoming rows_of_planes(UntypedPointer first, Index images, Index planes, Index count,
                                                  Index height, Index width, Index top, Index rows) {
    const Inside inside(top, 1, rows, height);
    if (inside.size() == 0) return {};
    if (images > 1) return {first, images, count * height * width, planes * height * width};
    return {first + (top + inside.begin) * width, count, inside.size() * width, height * width};
}

} // namespace nabla::detail::NABLA_ISA
