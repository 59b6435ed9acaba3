// Cuts a batch of images into the blocks that a convolution works on.
#pragma once

#include "../gemm/plan.hpp"
#include "../reduce/partial_sums.hpp"
#include "geometry.hpp"

namespace nabla::detail::NABLA_ISA {

struct PixelBlock {
    Index image, images, top, rows, left, columns;

    Index size() const { return images * rows * columns; }
};

/// A block is some whole images, or some whole rows of one image, or a piece of one row. So its share of a plane is
/// always contiguous.
class PixelBlocks {
public:
    /// Blocks of at most `most` pixels. No extent is zero.
    NABLA_NOINLINE PixelBlocks(Index batch, Index height, Index width, Index most)
        : batch_(batch), height_(height), width_(width), images_(piece(batch, most / (height * width))),
          rows_(piece(height, most / width)), columns_(piece(width, most)), down_(divide_up(height, rows_)),
          across_(divide_up(width, columns_)) {}

    /// The blocks of one image follow each other.
    Index per_image() const { return down_ * across_; }
    Index count() const { return divide_up(batch_, images_) * per_image(); }
    PixelBlock largest() const { return {0, images_, 0, rows_, 0, columns_}; }

    NABLA_NOINLINE PixelBlock operator[](Index number) const {
        const Index image = number / per_image() * images_, top = number / across_ % down_ * rows_;
        const Index left = number % across_ * columns_;
        return {image, std::min(images_, batch_ - image), top, std::min(rows_, height_ - top),
                left,  std::min(columns_, width_ - left)};
    }

private:
    static Index piece(Index count, Index most) { return even_piece(count, std::max<Index>(most, 1), 1); }

    Index batch_, height_, width_, images_, rows_, columns_, down_, across_;
};

/// The `i` from `begin` to `end` are those below `count` for which `start + i * step` lies in 0 to `extent`.
struct Inside {
    Index begin, end;

    NABLA_INLINE Inside(Index start, Index step, Index count, Index extent)
        : begin(steps_to(-start, step, count)), end(steps_to(extent - start, step, count)) {}

    Index size() const { return end - begin; }

private:
    NABLA_INLINE static Index steps_to(Index distance, Index step, Index most) {
        if (distance <= 0) return 0;
        return std::min(most, step == 1 ? distance : step == 2 ? (distance + 1) / 2 : divide_up(distance, step));
    }
};

/// Scratch memory for each worker of a team, in pieces that start at cache lines.
template <class T, int Pieces>
class TeamScratch {
public:
    TeamScratch(const Team& team, const Index (&sizes)[to_size(Pieces)]) {
        for (int i = 0; i < Pieces; ++i) starts_[i + 1] = starts_[i] + round_up(sizes[i], cache_line<T>);
        memory_ = Workspace<T>(team.size() * starts_[Pieces]);
    }

    T* operator()(int worker, int piece) const { return memory_.data() + worker * starts_[Pieces] + starts_[piece]; }

private:
    Index starts_[to_size(Pieces + 1)] = {};
    Workspace<T> memory_;
};

/// `sum_in_parts` for a weight gradient, which has a term for each block. A term is `tasks` tasks of this much work,
/// and adds to each element `additions` times.
template <class T, class Compute>
void sum_blocks(Index blocks, Index additions, Index tasks, Index work, const MatrixView<T>& total,
                const Compute& compute) {
    const Index most_parts = divide_up(enough_tasks, tasks);
    const Index shared_out = std::max(divide_up(blocks, most_parts), divide_up(least_task_work, work + 1));
    sum_in_parts(0, blocks, std::min(divide_up(128, additions), shared_out), most_parts, total, compute);
}

/// The same pointer, but the compiler cannot know that. GCC would take it apart, and keep a counter in memory for each
/// address of an unrolled loop, which can double the instructions.
template <class T>
NABLA_INLINE T* opaque(T* pointer) {
#ifdef __GNUC__
    __asm__("" : "+r"(pointer));
#endif
    return pointer;
}

template <class T>
bool are_finite(const T* values, Index count) {
    return std::all_of(values, values + count, [](T value) { return is_finite_number(value); });
}

/// The lanes of the vectors that the convolution kernels use.
template <class T>
Index vector_width() {
    return widest_call<GetTiling, T>().width;
}

} // namespace nabla::detail::NABLA_ISA
