// A tiny matrix cannot fill a vector, but a batch can: each lane takes one matrix, and all run the textbook algorithm
// in step. With vectors of one lane, the same code serves a lone tiny matrix.
#pragma once

#include "../core/memory.hpp"
#include "../core/parallel.hpp"
#include "copies.hpp"
#include "outcome.hpp"

namespace nabla::detail::NABLA_ISA {

/// Fewer matrices than this go one at a time.
inline constexpr Index least_matrices_for_lanes = 4;
/// Scratch memory for one matrix is on the stack up to this many elements: allocating takes as long as a 4 x 4 does.
inline constexpr Index most_lone_scratch = 64;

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

struct GetWidth {
    template <class V>
    NABLA_INLINE static Index run() {
        return V::width;
    }
};

/// How many matrices of a batch of `count` go side by side.
template <class T>
Index lanes_for(Index count) {
    return count < least_matrices_for_lanes ? 1 : simd_call<GetWidth, T>();
}

/// The `count` matrices of a batch from number `first` on, in vectors of `width` lanes.
template <class T>
struct LaneGroup {
    Index first;
    Index count;
    Index width;

    /// Writes `size` vectors, the entries of matrices of that size. Spare lanes repeat the first matrix.
    void pack(const T* batch, Index size, T* lanes) const {
        const T* const from = batch + first * size;
        if (width == 1) return static_cast<void>(std::copy_n(from, size, lanes));
        simd_call<CopyTransposed, T>(from, size, count, size, lanes, width);
        for (Index lane = count; lane < width; ++lane)
            for (Index i = 0; i < size; ++i) lanes[i * width + lane] = from[i];
    }

    void unpack(const T* lanes, Index size, T* batch) const {
        if (width == 1) std::copy_n(lanes, size, batch + first * size);
        else simd_call<CopyTransposed, T>(lanes, width, size, count, batch + first * size, size);
    }

    /// `Kernel::run<V>(arguments...)` for vectors of this width.
    template <class Kernel, class... Arguments>
    auto call(Arguments... arguments) const {
        return width == 1 ? enter<Kernel, Lane<T>>(arguments...) : vector_call<Kernel, T>(arguments...);
    }
};

/// Calls `body(group, scratch)` on the threads, for groups that cover the batch. `scratch` has room for
/// `scratch_vectors` vectors, and a group takes about `work` vector operations.
template <class T, class Body>
void for_lane_groups(Index count, Index scratch_vectors, Index work, const Body& body) {
    const Index width = lanes_for<T>(count);
    if (count == 1) {
        T few[most_lone_scratch];
        const bool fits = scratch_vectors <= most_lone_scratch;
        const Workspace<T> many = fits ? Workspace<T>() : Workspace<T>(scratch_vectors);
        return body(LaneGroup<T>{0, 1, 1}, fits ? few : many.data());
    }
    const Index task_size = divide_up(work_per_task, 4 * work + 64) * width;
    const Index scratch_of_each = round_up(scratch_vectors * width, 16);
    const Team team(divide_up(count, task_size), work_per_task);
    const Workspace<T> scratch(team.size() * scratch_of_each);
    team.run([&](Index task, int worker) {
        for (Index first = task * task_size; first < std::min(count, (task + 1) * task_size); first += width)
            body(LaneGroup<T>{first, std::min(width, count - first), width}, scratch.data() + worker * scratch_of_each);
    });
}

/// Where lanes beat the code for one large matrix: up to this size for a batch or without SIMD, and for a lone matrix.
struct LaneLimits {
    Index batch;
    Index lone;

    template <class T>
    bool allow(Index count, Index size) const {
        return size <= lone || (size <= batch && (count >= least_matrices_for_lanes || simd_call<GetWidth, T>() == 1));
    }
};

/// Runs `careful(item)`, which returns an Outcome, on every matrix until one fails.
template <class Careful>
Outcome for_each_matrix(Index count, const Careful& careful) {
    for (Index item = 0; item < count; ++item)
        if (const Outcome outcome = careful(item); outcome.failed()) return {outcome.fault, item, outcome.pivot};
    return {};
}

/// Lanes cannot branch, so they handle only the ordinary case. `quick(group, scratch, health)` stores a vector at
/// `health` that is not finite for any matrix that it has doubts about, and `careful` does those again.
template <class T, class Quick, class Careful>
Outcome try_in_lanes(Index count, Index scratch_vectors, Index work, const Quick& quick, const Careful& careful) {
    constexpr Index most_lanes = 64 / sizeof(T);
    T lone_health;
    const Workspace<T> memory = count > 1 ? Workspace<T>(round_up(count, most_lanes)) : Workspace<T>();
    T* const health = count > 1 ? memory.data() : &lone_health;
    for_lane_groups<T>(count, scratch_vectors, work,
                       [&](const LaneGroup<T>& group, T* scratch) { quick(group, scratch, health + group.first); });
    return for_each_matrix(count,
                           [&](Index item) { return is_finite_number(health[item]) ? Outcome{} : careful(item); });
}

/// `health`, made infinite in the lanes where `fine` is false.
template <class V>
NABLA_INLINE V doubt_unless(const typename V::Mask& fine, const V& health) {
    return V::select(fine, health, V(positive_infinity<typename V::Element>()));
}

} // namespace nabla::detail::NABLA_ISA
