// The driver that takes every factorization through a batch of matrices.
//
// A tiny matrix cannot fill a SIMD register, but a batch can: each lane takes one matrix, and all lanes run the
// textbook algorithm in step. Lanes cannot branch apart, so they handle only the ordinary case. They mark any matrix
// that needs more, such as one that is singular or close to overflow, and the general method for one matrix does that
// again. With vectors of one lane, the same code serves a lone tiny matrix.
#pragma once

#include "../core/memory.hpp"
#include "../core/parallel.hpp"
#include "columns.hpp"
#include "outcome.hpp"

namespace nabla::detail::NABLA_ISA {

/// `copy_rows_to_columns` with AVX-512 too, for the factorizations that are over so soon that their copies show.
template <class T>
NABLA_NOINLINE void transpose_widest(const T* from, Index from_stride, Index rows, Index columns, T* to,
                                     Index to_stride) {
    // Squares that overlap waste too much of a small matrix, so what sticks out of whole ones is copied apart.
    const auto in_squares = [](Index extent) { return extent > 3 * cache_line<T> ? extent : extent & -cache_line<T>; };
    const Index height = in_squares(rows), width = in_squares(columns);
    if (std::min(height, width) == 0 || std::max(rows - height, columns - width) > 3)
        return copy_rows_to_columns(from, from_stride, rows, columns, to, to_stride);
    widest_call<CopyTransposed, T>(from, from_stride, height, width, to, to_stride);
    for (Index i = height; i < rows; ++i)
        for (Index j = 0; j < columns; ++j) to[j * to_stride + i] = from[i * from_stride + j];
    for (Index j = width; j < columns; ++j)
        for (Index i = 0; i < height; ++i) to[j * to_stride + i] = from[i * from_stride + j];
}

/// A matrix whose entries are vectors, row by row.
template <class V>
struct LaneMatrix {
    typename V::Element* data;
    Index rows;
    Index columns;

    NABLA_INLINE V operator()(Index row, Index column) const {
        return V::load(data + (row * columns + column) * V::width);
    }
    NABLA_INLINE void set(Index row, Index column, const V& value) const {
        value.store(data + (row * columns + column) * V::width);
    }

    /// Not finite if any entry is not.
    NABLA_INLINE V sum() const {
        V total(0);
        for (Index i = 0; i < rows * columns; ++i) total = total + V::load(data + i * V::width);
        return total;
    }
};

struct CountLanes {
    template <class V>
    NABLA_INLINE static Index run() {
        return V::width;
    }
};

/// How many matrices of a batch of `count` go side by side. Fewer than four are faster one at a time.
template <class T>
Index lane_count(Index count) {
    return count >= 4 && uses_vectors<T>() ? vector_call<CountLanes, T>() : 1;
}

/// The largest sizes at which lanes beat the general method: for a batch or without SIMD, and for a lone matrix.
struct LaneLimits {
    Index batch;
    Index lone;

    /// How many matrices go side by side, or 0 where the general method is faster.
    template <class T>
    Index lanes_for(Index count, Index size) const {
        const Index width = lane_count<T>(count);
        return size <= (width > 1 || !uses_vectors<T>() ? batch : lone) ? width : 0;
    }
};

/// The `count` matrices of a batch from number `first` on, which share vectors of `width` lanes.
struct LaneGroup {
    Index first;
    Index count;
    Index width;

    /// Writes the `size` entries of these matrices as vectors.
    template <class T>
    NABLA_NOINLINE void pack(const T* batch, Index size, T* lanes) const {
        if (width == 1) std::copy_n(batch + first * size, size, lanes);
        else if (count == width) vector_call<CopyTransposed, T>(batch + first * size, size, count, size, lanes, width);
        else pack_entries(batch, size, size, lanes, 1);
    }

    /// The same for only the first `entries` of each, and with the vectors `step` apart. Spare lanes repeat the first
    /// matrix.
    template <class T>
    NABLA_NOINLINE void pack_entries(const T* batch, Index size, Index entries, T* lanes, Index step) const {
        const T* const from = batch + first * size;
        for (Index lane = count; lane < width; ++lane)
            for (Index i = 0; i < entries; ++i) lanes[i * step * width + lane] = from[i];
        copy_rows_to_columns(from, size, count, entries, lanes, step * width);
    }

    template <class T>
    NABLA_NOINLINE void unpack(const T* lanes, Index size, T* batch) const {
        if (width == 1) std::copy_n(lanes, size, batch + first * size);
        else vector_call<CopyTransposed, T>(lanes, width, size, count, batch + first * size, size);
    }

    /// `Kernel::run<V>(arguments...)` for vectors of this width.
    template <class Kernel, class T, class... Arguments>
    void call(Arguments... arguments) const {
        if (has_simd<T> && width > 1) vector_call<Kernel, T>(arguments...);
        else enter<Kernel, Lane<T>>(arguments...);
    }
};

/// One factorization of one batch, with the types erased so that `run_batch` is compiled once for all of them.
struct BatchJob {
    Index count;
    Index width;         ///< of a lane group, or 0 to use the general method alone
    Index scratch_bytes; ///< for one lane group
    Index work;          ///< about how many vector operations a lane group takes
    const void* in_lanes;
    void (*call_in_lanes)(const void* in_lanes, const LaneGroup& group, void* scratch, bool* is_done);
    const void* general;
    Outcome (*call_general)(const void* general, Index item);
};

/// Runs the general method on each matrix that is not done yet, until one fails. A null `is_done` means none is.
inline Outcome finish_batch(const BatchJob& job, const bool* is_done) {
    for (Index item = 0; item < job.count; ++item) {
        if (is_done && is_done[item]) continue;
        const Outcome outcome = job.call_general(job.general, item);
        if (outcome.failed()) return {outcome.fault, item, outcome.pivot};
    }
    return {};
}

NABLA_LAZY NABLA_NOINLINE Outcome run_lane_groups(const BatchJob& job) {
    const Index task_size = divide_up(work_per_task, 4 * job.work + 64) * job.width;
    const Index scratch_bytes = round_up(job.scratch_bytes, alignment);
    const Team team(divide_up(job.count, task_size), work_per_task);
    const Workspace<bool> is_done(job.count + job.width);
    const Workspace<char> scratch(team.size() * scratch_bytes);
    team.run([&](Index task, int worker) {
        for (Index first = task * task_size; first < std::min(job.count, (task + 1) * task_size); first += job.width)
            job.call_in_lanes(job.in_lanes, {first, std::min(job.width, job.count - first), job.width},
                              &scratch[worker * scratch_bytes], &is_done[first]);
    });
    const bool all_done = std::memchr(is_done.data(), 0, to_size(job.count)) == nullptr;
    return all_done ? Outcome{} : finish_batch(job, is_done.data());
}

NABLA_LAZY NABLA_NOINLINE Outcome run_batch(const BatchJob& job) {
    if (job.width == 0) return finish_batch(job, nullptr);
    // Allocating takes as long as factoring a 4 x 4 matrix does, so a lone tiny matrix works on the stack.
    alignas(double) char scratch[512];
    if (job.count > 1 || job.scratch_bytes > Index{sizeof scratch}) return run_lane_groups(job);
    bool is_done = false;
    job.call_in_lanes(job.in_lanes, {0, 1, 1}, scratch, &is_done);
    return is_done ? Outcome{} : finish_batch(job, nullptr);
}

/// Factors `count` matrices, `width` of them side by side.
///
/// `in_lanes(group, scratch, is_done)` runs on any thread. It has room for `scratch_vectors` vectors of T, takes about
/// `work` vector operations, and writes for each lane whether its result is final. `general(item)` factors one matrix
/// on the caller's thread and returns an Outcome.
template <class T, class InLanes, class General>
Outcome factor_batch(Index count, Index width, Index scratch_vectors, Index work, const InLanes& in_lanes,
                     const General& general) {
    const auto call_in_lanes = [](const void* function, const LaneGroup& group, void* scratch, bool* is_done) {
        (*static_cast<const InLanes*>(function))(group, static_cast<T*>(scratch), is_done);
    };
    const auto call_general = [](const void* function, Index item) -> Outcome {
        return (*static_cast<const General*>(function))(item);
    };
    return run_batch({count, width, scratch_vectors * width * Index{sizeof(T)}, work, &in_lanes, call_in_lanes,
                      &general, call_general});
}

} // namespace nabla::detail::NABLA_ISA
