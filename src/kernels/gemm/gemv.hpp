// Products of a matrix with one vector or very few, which would leave most of a tile empty. There is a kernel for each
// way in which the matrix can lie in memory.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Each element of c is a dot product. The rows of `a` and the columns of b are contiguous; c has any strides.
struct MultiplyDots {
    /// Tasks start at multiples of this, so that the cut does not decide which code sums a row.
    static constexpr int rows = 8;

    template <class V, class T>
    NABLA_INLINE static void run(const BlockProduct<T>* product) {
        constexpr int together = 3, rows_together = V::registers == 32 ? rows : rows / 2;
        const Index columns = product->c.columns;
        Index row = 0;
        for (; row + rows <= product->c.rows; row += rows) {
            Index column = 0;
            if constexpr (V::width > 1)
                for (; column + together <= columns; column += together)
                    for (Index i = row; i < row + rows; i += rows_together)
                        dots<V, rows_together, together, 1>(*product, i, column);
            for (; column < columns; ++column) dots<V, rows, 1, 1>(*product, row, column);
        }
        for (; row < product->c.rows; ++row)
            for (Index column = 0; column < columns; ++column) dots<V, 1, 1, 4>(*product, row, column);
    }

private:
    /// `Rows` rows against `Columns` columns. A lone sum would wait for itself, so it is split into `Chains`.
    template <class V, int Rows, int Columns, int Chains, class T>
    NABLA_INLINE static void dots(const BlockProduct<T>& product, Index row, Index column) {
        const T *const a = &product.a(row, 0), *const b = &product.b(0, column);
        const Index a_stride = product.a.row_stride, b_stride = product.b.column_stride, depth = product.depth();
        constexpr int count = Rows * Columns;
        V sums[to_size(Chains * count)];
        NABLA_UNROLL
        for (int i = 0; i < Chains * count; ++i) sums[i] = V(0);
        const auto add_terms = [&](int chain, Index k, auto span) NABLA_INLINE_LAMBDA {
            V factors[to_size(Columns)];
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) factors[j] = in_register(span.load(b + j * b_stride + k));
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                V terms = span.load(a + i * a_stride + k);
                if constexpr (Columns > 1) terms = in_register(terms);
                V* const row_sums = sums + chain * count + i;
                NABLA_UNROLL
                for (int j = 0; j < Columns; ++j) row_sums[j * Rows] = V::fma(terms, factors[j], row_sums[j * Rows]);
            }
        };

        Index k = 0;
        for (; k + Chains * V::width <= depth; k += Chains * V::width) {
            NABLA_UNROLL
            for (int chain = 0; chain < Chains; ++chain) add_terms(chain, k + chain * V::width, WholeSpan<V>{});
        }
        for (; k < depth; k += V::width) add_terms(0, k, PartialSpan<V>{std::min<Index>(V::width, depth - k)});

        NABLA_UNROLL
        for (int i = 0; i < (Chains - 1) * count; ++i) sums[i % count] = sums[i % count] + sums[count + i];
        constexpr auto padded_count = static_cast<int>(round_up(count, V::width));
        T totals[to_size(padded_count)]; // column by column
        NABLA_UNROLL
        for (int first = 0; first < count; first += V::width) {
            V square[V::width];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = first + i < count ? sums[first + i] : V(0);
            if constexpr (count == 1) totals[0] = square[0].sum();
            else V::sums(square).store(totals + first);
        }
        for (int j = 0; j < Columns; ++j) store<V, Rows>(product, row, column + j, totals + j * Rows);
    }

    /// Into `Rows` elements of a column of c.
    template <class V, int Rows, class T>
    NABLA_INLINE static void store(const BlockProduct<T>& product, Index row, Index column, const T* totals) {
        T* const c = &product.c(row, column);
        const T bias = product.column_bias ? product.column_bias[column] : T{0};
        const auto store_vector = [&](const auto& type, Index i, Index stride) NABLA_INLINE_LAMBDA {
            using U = std::decay_t<decltype(type)>;
            U value = U::fma(U(product.alpha), U::load(totals + i), U(bias));
            if (product.row_bias) value = value + U::load(product.row_bias + row + i);
            if (product.accumulate) value = value + U::load(c + i * stride);
            value.store(c + i * stride);
        };
        if (V::width > 1 && Rows % V::width == 0 && product.c.row_stride == 1)
            for (Index i = 0; i < Rows; i += V::width) store_vector(V(0), i, 1);
        else
            for (Index i = 0; i < Rows; ++i) store_vector(Lane<T>(0), i, product.c.row_stride);
    }
};

/// Each row of c is a weighted sum of the rows of b. All of these rows are contiguous. The weights stay in registers,
/// so b is read once, along a few whole rows at a time, which is the order in which memory is fastest.
struct CombineRows {
    template <class V, class T>
    NABLA_INLINE static void run(const BlockProduct<T>* pointer) {
        const BlockProduct<T> product = *pointer;
        const Index rows = product.c.rows;
        for (Index row = 0; row < rows; ++row) start_row<V>(product, row);
        Index k = 0;
        for (; k + 8 <= product.depth(); k += 8) {
            Index row = 0;
            if constexpr (V::width > 1)
                for (Index first = k; first < k + 8; first += 4)
                    for (row = 0; row + 3 <= rows; row += 3) add_terms<V, 3, 4>(product, row, first);
            for (; row < rows; ++row) add_terms<V, 1, 8>(product, row, k);
        }
        for (; k < product.depth(); ++k)
            for (Index row = 0; row < rows; ++row) add_terms<V, 1, 1>(product, row, k);
    }

private:
    template <class V, class T>
    NABLA_INLINE static void start_row(const BlockProduct<T>& product, Index row) {
        T* const c = &product.c(row, 0);
        const V row_bias(product.row_bias ? product.row_bias[row] : T{0});
        for_vectors<V>(product.c.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
            V value = row_bias;
            if (product.column_bias) value = value + span.load(product.column_bias + j);
            if (product.accumulate) value = value + span.load(c + j);
            span.store(c + j, value);
        });
    }

    template <class V, int Rows, int Terms, class T>
    NABLA_INLINE static void add_terms(const BlockProduct<T>& product, Index row, Index first) {
        V weights[to_size(Rows * Terms)];
        NABLA_UNROLL
        for (int i = 0; i < Rows * Terms; ++i)
            weights[i] = V(product.alpha * product.a(row + i / Terms, first + i % Terms));
        const T* const b = product.b.data + first * product.b.row_stride;
        T* const c = &product.c(row, 0);
        for_vectors<V>(product.c.columns, [&](Index j, auto span) NABLA_INLINE_LAMBDA {
            V sums[to_size(Rows)];
            NABLA_UNROLL
            for (int k = 0; k < Terms; ++k) {
                V terms = span.load(b + k * product.b.row_stride + j);
                if constexpr (Rows > 1) terms = in_register(terms);
                NABLA_UNROLL
                for (int i = 0; i < Rows; ++i)
                    sums[i] = k == 0 ? weights[i * Terms] * terms : V::fma(weights[i * Terms + k], terms, sums[i]);
            }
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) sums[i] = sums[i] + span.load(c + i * product.c.row_stride + j);
            if constexpr (Rows == 1 && std::is_same_v<decltype(span), PartialSpan<V>>) {
                store_lanes<1>(sums, span.count, [&](int) NABLA_INLINE_LAMBDA { return c + j; });
            } else {
                NABLA_UNROLL
                for (int i = 0; i < Rows; ++i) span.store(c + i * product.c.row_stride + j, sums[i]);
            }
        });
    }
};

} // namespace nabla::detail::NABLA_ISA
