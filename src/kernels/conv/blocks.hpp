// What the methods of convolution share: the blocks into which they cut a batch of images, their scratch memory, and
// the way to their kernels. The methods work on untyped pointers (gemm/untyped.hpp), so each is compiled only once.
#pragma once

#include "../gemm/partial_sums.hpp"
#include "../gemm/plan.hpp"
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

/// Scratch memory for each worker of a team, in up to three pieces that start at cache lines.
class TeamScratch {
public:
    NABLA_NOINLINE TeamScratch(const Team& team, Index element_size, Index first, Index second = 0, Index third = 0)
        : memory_(team.size() * lay_out(64 / element_size, {first, second, third}), element_size) {}

    UntypedPointer operator()(int worker, int piece) const {
        return memory_.data() + (worker * starts_[pieces] + starts_[piece]);
    }

private:
    static constexpr int pieces = 3;

    /// Returns the elements that one worker needs.
    Index lay_out(Index line, const Index (&sizes)[pieces]) {
        for (int i = 0; i < pieces; ++i) starts_[i + 1] = starts_[i] + round_up(sizes[i], line);
        return starts_[pieces];
    }

    Index starts_[pieces + 1] = {};
    UntypedWorkspace memory_;
};

/// `sum_in_parts` for a weight gradient, which has a term for each block. A term is `tasks` tasks of this much work,
/// and adds to each element `additions` times.
NABLA_LAZY void sum_blocks(Index blocks, Index additions, Index tasks, Index work, const MatrixView<Untyped>& total,
                           const ComputeParts& compute) {
    const Index most_parts = divide_up(enough_tasks, tasks);
    const Index shared_out = std::max(divide_up(blocks, most_parts), divide_up(least_task_work, work + 1));
    sum_in_parts(0, blocks, std::min(divide_up(128, additions), shared_out), most_parts, total, compute);
}

template <class T>
NABLA_NOINLINE bool are_finite(const T* values, Index count) {
    return std::all_of(values, values + count, [](T value) { return is_finite_number(value); });
}

/// The same for weights, which may be narrow.
template <class T>
NABLA_NOINLINE bool has_finite_weights(const ConvGeometry& g, UntypedPointer weights) {
    constexpr Index piece = 64;
    T buffer[piece];
    for (Index left = weight_count(g); left > 0; left -= piece) {
        const Index count = std::min(piece, left);
        if (!are_finite(read_line(weights + (left - count), count, buffer), count)) return false;
    }
    return true;
}

/// Whether a method may rearrange all of the weights at once. Narrow ones are meant to save memory, and the copy would
/// be F32, so they get one only where the images take as much.
inline bool may_copy_weights(const ConvGeometry& g, UntypedPointer weights) {
    return !weights.is_narrow() || weight_count(g) <= g.batch * (input_size(g) + output_size(g));
}

/// A block of weights with contiguous rows: where it lies or, if it is narrow, widened into rows that are `pitch`
/// apart. That is a whole number of cache lines.
NABLA_LAZY NABLA_INLINE MatrixView<const Untyped> read_block(const MatrixView<const Untyped>& weights, Index pitch,
                                                             UntypedPointer buffer) {
    if (!weights.data.is_narrow()) return weights;
    widen_rows(weights, pitch, buffer.as<float>());
    return {buffer, weights.rows, weights.columns, pitch, 1};
}

/// Runs a kernel for F32 or F64, whichever has elements of this size. Networks are rarely run in F64, so that gets no
/// copy of the kernels for AVX-512, which would take a long time to compile.
template <class Kernel, class... Arguments>
NABLA_NOINLINE void call_for_size(Index element_size, Arguments... arguments) {
    if (element_size == sizeof(float)) widest_call<Kernel, float>(arguments...);
    else simd_call<Kernel, double>(arguments...);
}

/// The lanes of the vectors that `call_for_size` uses.
template <class T>
Index vector_width() {
    if constexpr (std::is_same_v<T, float>) return widest_call<GetTiling, T>().width;
    else return simd_call<GetTiling, T>().width;
}

/// What a method needs to know of its dtype.
struct ElementType {
    Index size;  ///< in bytes
    Index line;  ///< the elements in a cache line
    Index lanes; ///< the elements in a vector

    template <class T>
    NABLA_NOINLINE static ElementType of() {
        return {sizeof(T), cache_line<T>, vector_width<T>()};
    }

    Index padded(Index columns) const { return padded_stride(columns, line); }
};

} // namespace nabla::detail::NABLA_ISA
