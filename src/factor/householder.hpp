// Householder QR of one matrix, and products with its Q. The reflectors of reflector.hpp are applied in groups of four
// to small matrices, and in blocks, by matrix products, to large ones.
#pragma once

#include "reflector.hpp"

namespace nabla::detail::NABLA_ISA {

inline constexpr Index reflectors_per_block = 32;
/// A block repays its preparation only if it is applied to this many columns, of this many rows. Against the
/// widest groups it takes twice as many.
inline constexpr Index least_size_for_block = 64;

/// c = alpha a b, or with `accumulate` c += alpha a b. The rows of b and c are contiguous, `columns` long and the given
/// strides apart. The columns of b come in panels that are `panel_stride` apart, as `pack` leaves them.
template <class T>
NABLA_NOINLINE void multiply_packed(const MatrixView<const T>& a, const T* b, Index b_stride, Index panel_stride, T* c,
                                    Index c_stride, Index columns, T alpha, bool accumulate) {
    multiply_tiles<T>({a, {b, a.columns, columns, b_stride, 1}, {c, a.rows, columns, c_stride, 1}, alpha, accumulate},
                      panel_stride);
}

/// Applies a block of reflectors at once, in the compact WY form: their product is I - V T Vᵀ, where the columns of V
/// are the reflectors and T is triangular (Schreiber and Van Loan, "A storage-efficient WY representation for products
/// of Householder transformations", 1989). The columns of c are contiguous, so they serve as the rows of the
/// transposed product cᵀ -= ((cᵀ V) Tᵀ) Vᵀ.
template <class T>
class BlockReflector {
public:
    /// For the `count` reflectors from number `first` on, which leave the rows before that one alone.
    NABLA_COLD BlockReflector(const Columns<T>& reflectors, const T* tau, Index first, Index count,
                              Reflection reflection)
        : first_(first), rows_(reflectors.rows - first), count_(count),
          panel_(widest_call<GetTiling, T>().panel_width()),
          memory_(block * (2 * block + rows_ + round_up(rows_, panel_))), t_(memory_.data()),
          v_(t_ + 2 * block * block), v_transposed_(v_ + block * rows_) {
        // V and Vᵀ are packed once, and then get the zeros and ones that are not stored.
        const MatrixView<const T> stored = reflectors.view().block(first, first, rows_, count).as_const();
        pack(stored, block, v_);
        pack(stored.transposed(), panel_, v_transposed_);
        for (Index i = 0; i < count; ++i) {
            T* const in_panel = v_transposed_ + i / panel_ * panel_ * count + i % panel_;
            for (Index j = i; j < count; ++j) v_[i * block + j] = in_panel[j * panel_] = j == i ? 1 : 0;
        }

        // Row i of Tᵀ says how much of each reflector a column loses for its dot product with reflector i. That is tau
        // of reflector i itself, which changes the dot products with those that apply later, by its overlaps with them.
        T* const overlaps = t_ + block * block;
        times_v({v_, count, rows_, 1, block}, overlaps);
        std::fill_n(t_, block * block, T{0});
        for (Index later = 0; later < count; ++later) {
            const Index i = reflection == Reflection::q ? later : count - 1 - later;
            const Index first_later = reflection == Reflection::q ? 0 : i + 1;
            if (later > 0)
                multiply_packed<T>({overlaps + i * block + first_later, 1, later, block, 1}, t_ + first_later * block,
                                   block, panel_, t_ + i * block, block, count, -tau[first + i], false);
            t_[i * block + i] = tau[first + i];
        }
    }

    /// A few columns at a time take all three products while they are in the cache.
    void apply(const Columns<T>& c) const {
        constexpr Index per_task = 24;
        const Team team(divide_up(c.columns, per_task), product_work(per_task, rows_, 2 * count_));
        const Workspace<T> scratch(team.size() * 2 * per_task * block);
        team.run([&](Index task, int worker) {
            const Index columns = std::min(per_task, c.columns - task * per_task);
            T* const part = &c(first_, task * per_task);
            T *const dots = &scratch[worker * 2 * per_task * block], *const weights = dots + per_task * block;
            times_v({part, columns, rows_, c.stride, 1}, dots);
            multiply_packed<T>({dots, columns, count_, block, 1}, t_, block, panel_, weights, block, count_, 1, false);
            multiply_packed<T>({weights, columns, count_, block, 1}, v_transposed_, panel_, panel_ * count_, part,
                               c.stride, rows_, -1, true);
        });
    }

private:
    static constexpr Index block = reflectors_per_block, rows_per_sum = 512;

    NABLA_NOINLINE void times_v(const MatrixView<const T>& a, T* result) const {
        for (Index row = 0; row < rows_; row += rows_per_sum)
            multiply_packed<T>(a.block(0, row, a.rows, std::min(rows_per_sum, rows_ - row)), v_ + row * block, block,
                               panel_, result, block, count_, 1, row > 0);
    }

    Index first_, rows_, count_, panel_;
    Workspace<T> memory_;
    T *t_, *v_, *v_transposed_; ///< Tᵀ and V row by row, and Vᵀ in panels
};

/// The reflectors in the columns of one matrix, to be applied to the columns of others that have as many rows.
/// `IsWidest` adds a kernel for AVX-512, which is worth its code where the reflectors are most of the work.
template <class T, bool IsWidest = false>
class Reflectors {
public:
    Reflectors(const Columns<T>& vectors, const T* tau)
        : vectors_(vectors), tau_(tau), scratch_(has_simd<T> ? reflectors_per_group * vectors.stride : 0) {}

    /// c = Q c or Qᵀ c, for the Q of the reflectors from `first` up to `last`, which are at most a block.
    NABLA_NOINLINE void apply(Index first, Index last, Reflection reflection, const Columns<T>& c) const {
        const Index count = last - first;
        if (c.columns == 0) return;
        if constexpr (!is_compact) {
            if (count > 2 * reflectors_per_group &&
                std::min(c.columns, c.rows - first) >= (IsWidest ? 2 : 1) * least_size_for_block)
                return BlockReflector<T>(vectors_, tau_, first, count, reflection).apply(c);
        }
        const Index size = uses_vectors<T>() ? reflectors_per_group : 1; // groups pay only with SIMD
        for (Index done = 0; done < count; done += size) {
            const Index now = std::min(size, count - done);
            const Index k = reflection == Reflection::q ? last - done - now : first + done;
            if (size == 1) reflect(vectors_.column(k), tau_[k], k, c);
            else if constexpr (has_simd<T>) apply_group(k, now, reflection, c);
        }
    }

private:
    NABLA_INLINE void apply_group(Index first, Index count, Reflection reflection, const Columns<T>& c) const {
        T* const scratch = scratch_.data();
#ifdef NABLA_DISPATCH_WIDE
        if constexpr (IsWidest)
            if (c.rows - first > 2 * cache_line<T> && cpu_vector_bits() == 512)
                return enter<ReflectGroup, WideVec<T>>(&vectors_, tau_, first, count, reflection, &c, scratch);
#endif
        vector_call<ReflectGroup, T>(&vectors_, tau_, first, count, reflection, &c, scratch);
    }

    Columns<T> vectors_;
    const T* tau_;
    Workspace<T> scratch_;
};

/// Leaves R on and above the diagonal and the reflectors below it, like LAPACK's geqrf. `tau` has min(rows, columns)
/// elements. The entries are finite, and their squares do not overflow.
///
/// Reflector k clears column k below the diagonal, and then applies to all later columns. Those of its own group get it
/// at once, those of its block with the whole group, and the rest with the whole block.
template <class T, bool IsWidest = false>
NABLA_NOINLINE void householder_qr(const Columns<T>& a, T* tau) {
    const Reflectors<T, IsWidest> reflectors(a, tau);
    const Index count = std::min(a.rows, a.columns);
    for (Index block = 0; block < count; block += reflectors_per_block) {
        const Index block_end = std::min(count, block + reflectors_per_block);
        for (Index group = block; group < block_end; group += reflectors_per_group) {
            const Index group_end = std::min(block_end, group + reflectors_per_group);
            for (Index k = group; k < group_end; ++k) {
                tau[k] = make_reflector(a.column(k), k, a.rows);
                if (k + 1 < group_end) reflect(a.column(k), tau[k], k, a.slice(k + 1, group_end));
            }
            reflectors.apply(group, group_end, Reflection::q_transposed, a.slice(group_end, block_end));
        }
        reflectors.apply(block, block_end, Reflection::q_transposed, a.slice(block_end, a.columns));
    }
}

/// QR with column pivoting: each step takes the longest column that is left (Businger and Golub, "Linear least squares
/// solutions by Householder transformations", 1965). So the rows of R fall in size, which turns any scaling of a matrix
/// into one that Jacobi's method likes. `a` is not wide, and its column j ends up from what was column `origins[j]`.
/// `squares` is scratch memory for one number a column.
template <class T>
NABLA_COLD void pivoted_qr(const Columns<T>& a, T* tau, Index* origins, T* squares) {
    for (Index j = 0; j < a.columns; ++j) {
        origins[j] = j;
        squares[j] = dot(a.column(j), a.column(j), 0, a.rows);
    }
    for (Index k = 0; k < a.columns; ++k) {
        const Index longest = std::max_element(squares + k, squares + a.columns) - squares;
        if (longest != k) std::swap_ranges(a.column(k), a.column(k) + a.rows, a.column(longest));
        std::swap(origins[k], origins[longest]);
        tau[k] = make_reflector(a.column(k), k, a.rows);
        for (Index j = k + 1; j < a.columns; ++j) {
            reflect(a.column(k), tau[k], k, a.slice(j, j + 1));
            // Summed afresh, since subtracting the square of a(k, j) from the old sum would cancel.
            squares[j] = dot(a.column(j), a.column(j), k + 1, a.rows);
        }
    }
}

/// c = Q c, where each column of `vectors` holds a reflector.
template <class T>
NABLA_NOINLINE void apply_q(const Columns<T>& vectors, const T* tau, const Columns<T>& c) {
    const Reflectors<T> reflectors(vectors, tau);
    for (Index end = vectors.columns, block = 0; end > 0; end = block) {
        block = (end - 1) / reflectors_per_block * reflectors_per_block;
        reflectors.apply(block, end, Reflection::q, c);
    }
}

/// Makes some columns of q those of the identity.
template <class T>
void set_to_identity(const Columns<T>& q, Index begin, Index end) {
    std::fill(q.column(begin), q.column(end), T{0});
    for (Index j = begin; j < end; ++j) q(j, j) = 1;
}

/// Writes the first columns of Q to q, which has at least as many columns as there are reflectors. This is `apply_q` on
/// the identity, but for the columns before a reflector's own, which that reflector cannot change. The reflectors are
/// used up from the last, so q may overwrite them if it starts a group of columns after they do.
template <class T, bool IsWidest = false>
NABLA_NOINLINE void form_q(const Columns<T>& vectors, const T* tau, const Columns<T>& q) {
    set_to_identity(q, vectors.columns, q.columns);
    const Reflectors<T, IsWidest> reflectors(vectors, tau);
    for (Index end = vectors.columns, block = 0; end > 0; end = block) {
        block = (end - 1) / reflectors_per_block * reflectors_per_block;
        reflectors.apply(block, end, Reflection::q, q.slice(end, q.columns));
        for (Index group_end = end, group = 0; group_end > block; group_end = group) {
            group = (group_end - 1) / reflectors_per_group * reflectors_per_group;
            set_to_identity(q, group, group_end);
            reflectors.apply(group, group_end, Reflection::q, q.slice(group, end));
        }
    }
}

} // namespace nabla::detail::NABLA_ISA
