// Applies the many plane rotations of a QR iteration to a matrix, in an order that suits the cache (after Van Zee,
// van de Geijn and Quintana-Ortí, "Restructuring the tridiagonal and bidiagonal QR algorithms for performance", 2014).
#pragma once

#include "../core/memory.hpp"
#include "../core/parallel.hpp"
#include "../kernels/gemm/matrix_view.hpp"
#include "../kernels/simd/dispatch.hpp"

namespace nabla::detail::NABLA_ISA {

/// Takes (x, y) to (cosine x + sine y, cosine y - sine x).
template <class T>
struct Givens {
    T cosine = 1;
    T sine = 0;

    /// The one that takes (x, y) to (length, 0). Both are at most about 1, and what underflows does not matter.
    NABLA_INLINE static Givens onto_axis(T x, T y, T& length) {
        const T square = x * x + y * y;
        if (square < std::numeric_limits<T>::min() / std::numeric_limits<T>::epsilon()) return length = x, Givens{};
        length = std::sqrt(square);
        return {x / length, y / length};
    }
};

/// Rotation `i` of a chain, from `first` up to `last`, mixes columns i and i + 1.
template <class T>
struct Chain {
    Index first;
    Index last;
    const Givens<T>* rotations;
};

struct ApplyChains {
    /// The rows come in whole vectors.
    template <class V, class T>
    NABLA_INLINE static void run(MatrixView<T> matrix, const Chain<T>* chains, Index count) {
        Index row = 0;
        for (; row + 4 * V::width <= matrix.rows; row += 4 * V::width) apply_all<V, 4>(matrix, row, chains, count);
        for (; row + 2 * V::width <= matrix.rows; row += 2 * V::width) apply_all<V, 2>(matrix, row, chains, count);
        for (; row < matrix.rows; row += V::width) apply_all<V, 1>(matrix, row, chains, count);
    }

private:
    /// All chains pass through a window of columns while it is in the cache. Each stays one column behind the one
    /// before it, so the result is that of applying them in turn.
    template <class V, int Vectors, class T>
    NABLA_INLINE static void apply_all(const MatrixView<T>& matrix, Index row, const Chain<T>* chains, Index count) {
        const Index window = matrix.columns <= 96 ? matrix.columns + count : 64;
        for (Index start = 0; start < matrix.columns + count; start += window) {
            for (Index k = 0; k < count; ++k) {
                const Index first = std::max(chains[k].first, start - k);
                const Index last = std::min(chains[k].last, start - k + window);
                if (first < last)
                    apply<V, Vectors>(&matrix(row, first), matrix.column_stride,
                                      chains[k].rotations + (first - chains[k].first), last - first);
            }
        }
    }

    /// The second column of one rotation is the first of the next, and stays in registers.
    template <class V, int Vectors, class T>
    NABLA_INLINE static void apply(T* column, Index stride, const Givens<T>* rotations, Index count) {
        V x[to_size(Vectors)];
        NABLA_UNROLL
        for (int j = 0; j < Vectors; ++j) x[j] = V::load(column + j * V::width);
        for (Index i = 0; i < count; ++i, column += stride) {
            const V cosine = rotations[i].cosine, sine = rotations[i].sine;
            NABLA_UNROLL
            for (int j = 0; j < Vectors; ++j) {
                const V y = V::load(column + stride + j * V::width);
                V::fma(cosine, x[j], sine * y).store(column + j * V::width);
                x[j] = V::fma(-sine, x[j], cosine * y);
            }
        }
        NABLA_UNROLL
        for (int j = 0; j < Vectors; ++j) x[j].store(column + j * V::width);
    }
};

/// Collects chains of rotations for the columns of a matrix, and applies them whenever it is full.
template <class T>
class RotationLog {
public:
    /// The columns are contiguous, and padded to whole cache lines.
    explicit RotationLog(MatrixView<T> matrix)
        : matrix_(matrix), capacity_(std::min<Index>(matrix.columns, 32)), chains_(capacity_),
          rotations_(capacity_ * matrix.columns) {
        matrix_.rows = round_up(matrix.rows, Index{alignment / sizeof(T)});
    }

    /// Where to write the `last - first` rotations of the next chain.
    Givens<T>* add(Index first, Index last) {
        if (count_ == capacity_) flush();
        Givens<T>* const rotations = &rotations_[used_];
        chains_[count_++] = {first, last, rotations};
        used_ += last - first;
        return rotations;
    }

    NABLA_NOINLINE void flush() {
        constexpr Index strip = 4 * alignment / sizeof(T);
        parallel_ranges(divide_up(matrix_.rows, strip), used_ * strip / 4, [&](Index begin, Index end) {
            const Index rows = std::min(end * strip, matrix_.rows) - begin * strip;
            simd_call<ApplyChains, T>(matrix_.block(begin * strip, 0, rows, matrix_.columns), chains_.data(), count_);
        });
        count_ = used_ = 0;
    }

private:
    MatrixView<T> matrix_;
    Index capacity_;
    Index count_ = 0;
    Index used_ = 0;
    Workspace<Chain<T>> chains_;
    Workspace<Givens<T>> rotations_;
};

} // namespace nabla::detail::NABLA_ISA
