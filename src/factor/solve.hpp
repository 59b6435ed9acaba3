// Solves square systems through LU, and tells singular matrices from ill-conditioned ones.
#pragma once

#include "lu.hpp"
#include "singular.hpp"
#include "triangular.hpp"

namespace nabla::detail::NABLA_ISA {

/// A pivot no larger than this, times the largest entry in its column of U, may be nothing but rounding error. That
/// error has a long tail, so the bound is as generous as it can be while regular matrices rarely fall below it.
template <class T>
constexpr T rounding_level(Index n) {
    return sizeof(T) == 4 ? std::max(T{0x1p-11}, static_cast<T>(n) * T{0x1p-19}) : T{0x1p-26};
}

/// With smaller pivots, underflow costs digits.
template <class T>
inline constexpr T least_safe_pivot = std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon();

struct SolveLanes {
    template <class V, class T>
    NABLA_INLINE static void run(T* a_lanes, Index n, T* x_lanes, Index right_sides, bool* is_done) {
        const LaneMatrix<V> a{a_lanes, n, n}, x{x_lanes, n, right_sides};
        eliminate_lanes(a, x);
        substitute_lanes(a, true, Diagonal::unit, x);
        substitute_lanes(a, false, Diagonal::stored, x);
        V total = x.sum();
        auto fine = V::first(V::width);
        for (Index k = 0; k < n; ++k) {
            V largest(0);
            for (Index i = 0; i < k; ++i) largest = larger(largest, a(i, k).abs());
            const V least = V::fma(largest, V(rounding_level<T>(n)), V(least_safe_pivot<T>));
            fine = fine && a(k, k).abs() > least;
            total = total + a(k, k);
        }
        V::store_mask(is_done, fine && total.is_finite());
    }
};

/// Finds the largest magnitude above the diagonal in each column. Rows, and `largest`, are padded to whole vectors.
struct LargestAboveDiagonal {
    template <class V, class T>
    NABLA_INLINE static void run(const T* u, Index n, Index stride, T* largest) {
        for (Index j = 0; j < n; j += V::width) {
            V so_far(0);
            for (Index i = j; i < std::min(n, j + V::width) - 1; ++i)
                so_far = larger(so_far, V::select(V::first(i - j + 1), V(0), V::load(u + i * stride + j).abs()));
            so_far.store(largest + j);
        }
        // The rest lies to the right of those squares on the diagonal, and is read along its rows.
        for (Index i = 0; i + V::width < n; i += V::width) {
            for (Index j = i + V::width; j < n; j += V::width) {
                V so_far = V::load(largest + j);
                NABLA_UNROLL
                for (int k = 0; k < V::width; ++k) so_far = larger(so_far, V::load(u + (i + k) * stride + j).abs());
                so_far.store(largest + j);
            }
        }
    }
};

/// One attempt at a system, with both sides multiplied by a power of two, which does not change the solution.
template <class T>
class ScaledSystem : Pinned {
public:
    explicit ScaledSystem(const MatrixView<const T>& a)
        : a_(a), stride_(lu_stride<T>(a.rows)), memory_((a.rows + 1) * stride_), order_(a.rows) {}

    /// Whether the last attempt met a pivot near underflow.
    bool has_tiny_pivot() const { return has_tiny_pivot_; }

    /// Any NaN or Inf is reported as Overflow.
    NABLA_NOINLINE Outcome solve(const T* b, T scale, const MatrixView<T>& x) {
        const Index n = a_.rows;
        const MatrixView<T> factors{memory_.data(), n, n, stride_, 1};
        copy_for_elimination(a_.data, factors);
        if (scale != 1) multiply(factors, scale);
        eliminate(factors, order_.data());
        if (const Outcome outcome = inspect_pivots(factors); outcome.failed()) return outcome;

        if (x.columns == 1)
            for (Index i = 0; i < n; ++i) x.data[i] = b[order_[i]];
        else
            for (Index i = 0; i < n; ++i) std::copy_n(b + order_[i] * x.columns, x.columns, &x(i, 0));
        if (scale != 1) multiply(x, scale);
        substitute(factors.as_const(), true, Diagonal::unit, x);
        substitute(factors.as_const(), false, Diagonal::stored, x);
        return {all_finite(x.data, n * x.columns) ? Fault::None : Fault::Overflow};
    }

private:
    NABLA_COLD static void multiply(const MatrixView<T>& matrix, T scale) {
        for (Index i = 0; i < matrix.rows; ++i)
            for (Index j = 0; j < matrix.columns; ++j) matrix(i, j) *= scale;
    }

    Outcome inspect_pivots(const MatrixView<T>& factors) {
        const Index n = factors.rows;
        T* const largest = factors.data + n * stride_;
        simd_call<LargestAboveDiagonal, T>(factors.as_const().data, n, stride_, largest);
        Index first_zero = n;
        bool doubtful = false;
        has_tiny_pivot_ = false;
        for (Index k = n - 1; k >= 0; --k) {
            const T pivot = std::abs(factors(k, k));
            // NaN or Inf anywhere in the factors reaches a pivot.
            if (!is_finite_number(pivot)) return {Fault::Overflow};
            if (pivot == 0) first_zero = k;
            has_tiny_pivot_ |= pivot < least_safe_pivot<T>;
            doubtful |= pivot <= rounding_level<T>(n) * largest[k];
        }
        if (first_zero == n && doubtful) first_zero = first_zero_pivot(a_);
        return first_zero < n ? Outcome{Fault::Singular, 0, first_zero} : Outcome{};
    }

    MatrixView<const T> a_;
    Index stride_;
    Workspace<T> memory_;
    Workspace<Index> order_;
    bool has_tiny_pivot_ = false;
};

template <class T>
Outcome solve_matrix(const MatrixView<const T>& a, const T* b, const MatrixView<T>& x) {
    ScaledSystem<T> system(a);
    const Outcome outcome = system.solve(b, 1, x);
    if (!outcome.failed() && !system.has_tiny_pivot()) return outcome;
    if (!all_finite(a.data, a.rows * a.rows) || !all_finite(b, x.rows * x.columns)) return {Fault::NonFinite};

    // Away from the ends of the range of T, the same system may do better.
    constexpr T epsilon = std::numeric_limits<T>::epsilon();
    if (outcome.fault != Fault::Overflow && !system.has_tiny_pivot()) return outcome;
    const Outcome second = system.solve(b, outcome.fault == Fault::Overflow ? epsilon : 1 / (epsilon * epsilon), x);
    if (!second.failed() || (second.fault == Fault::Singular && outcome.fault != Fault::Overflow)) return second;
    return outcome.failed() ? outcome : system.solve(b, 1, x);
}

/// Solves a * x = b, where b and x are rows x right_sides.
template <class T>
Outcome solve_batch(MatrixBatch batch, const T* a, const T* b, T* x, Index right_sides) {
    const Index n = batch.rows;
    const auto general = [=](Index item) {
        return solve_matrix(matrix_at(a, item, n, n), b + item * n * right_sides, matrix_at(x, item, n, right_sides));
    };
    const auto in_lanes = [=](const LaneGroup& group, T* a_lanes, bool* is_done) {
        T* const x_lanes = a_lanes + n * n * group.width;
        group.pack(a, n * n, a_lanes);
        group.pack(b, n * right_sides, x_lanes);
        group.call<SolveLanes, T>(a_lanes, n, x_lanes, right_sides, is_done);
        group.unpack(x_lanes, n * right_sides, x);
    };
    return factor_batch<T>(batch.count, lu_lane_limits<T>.template lanes_for<T>(batch.count, std::max(n, right_sides)),
                           n * (n + right_sides), n * n * (n + right_sides), in_lanes, general);
}

} // namespace nabla::detail::NABLA_ISA
