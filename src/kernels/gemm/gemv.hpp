// Products of a matrix with one vector or very few, which would leave most of a tile empty. There is a kernel for each
// way in which the matrix can lie in memory.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

#ifdef NABLA_DISPATCH_WIDE
inline constexpr bool has_two_widths = true;
#else
inline constexpr bool has_two_widths = false;
#endif

/// Each element of c is a dot product. The rows of `a` and the columns of b are contiguous; c has any strides.
struct MultiplyDots {
    /// Tasks start at multiples of this, so that the cut does not decide which code sums a row.
    static constexpr int rows = 8;

    /// Three columns at once share the loads of `a`. To keep programs small, F64 leaves that to AVX2 where it has both.
    template <class V>
    static constexpr bool joins_columns = V::width > 1 && (V::width != 8 || sizeof(V) < 64 || !has_two_widths);

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const UntypedProduct* product) {
        for (Index row = 0, height = 0; row < product->c.rows; row += height) {
            height = std::min<Index>(rows, product->c.rows - row);
            if (height == 2) height = 1;
            for (Index column = 0, width = 0; column < product->c.columns; column += width) {
                width = joins_columns<V> && height == rows && product->c.columns - column >= 3 ? 3 : 1;
                const Index piece = width > 1 ? rows / 2 : height; // three columns leave registers for half of the rows
                Index i = row;
                do {
                    T totals[to_size(round_up(rows / 2 * 3, V::width))];
                    if (height == 1) dots<V, 1, 1, 4>(*product, i, 1, column, totals);
                    else if (width == 1) dots<V, rows, 1, 1>(*product, i, height, column, totals);
                    else if constexpr (joins_columns<V>) dots<V, rows / 2, 3, 1>(*product, i, rows / 2, column, totals);
                    for (Index j = 0; j < width; ++j) store<V>(*product, i, piece, column + j, totals + j * piece);
                } while (joins_columns<V> && (i += piece) < row + height);
            }
        }
    }

private:
    /// `Rows` rows against `Columns` columns. Each addition to a lone sum would wait for the one before, so that is
    /// split into `Chains` independent sums. The last of `height` rows stands in for the missing ones. The totals
    /// come column by column.
    template <class V, int Rows, int Columns, int Chains, class T>
    NABLA_INLINE static void dots(const UntypedProduct& product, Index row, Index height, Index column, T* totals) {
        row = opaque(row); // or else GCC keeps running addresses for each row, in far more code
        column = opaque(column);
        const T *a[to_size(Rows)] = {&typed<T>(product.a)(row, 0)}, *const b = &typed<T>(product.b)(0, column);
        NABLA_UNROLL
        for (int i = 1; i < Rows; ++i) a[i] = opaque(a[i - 1] + (i < height ? product.a.row_stride : 0));
        const Index b_stride = product.b.column_stride, depth = product.depth();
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
                V terms = span.load(a[i] + k);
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
        for (k = opaque(k); k < depth; k = opaque(k + V::width)) {
            add_terms(0, k, PartialSpan<V>{Chains == 1 ? depth - k : std::min<Index>(V::width, depth - k)});
            if (Chains == 1) break;
        }

        NABLA_UNROLL
        for (int i = 0; i < (Chains - 1) * count; ++i) sums[i % count] = sums[i % count] + sums[count + i];
        NABLA_UNROLL
        for (int first = 0; first < count; first += V::width) {
            V square[V::width];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = first + i < count ? sums[first + i] : V(0);
            if constexpr (count == 1) totals[0] = square[0].sum();
            else V::sums(square).store(totals + first);
        }
    }

    /// Scales `count` totals, adds the biases, and stores them in a column of c.
    template <class V, class T>
    NABLA_INLINE static void store(const UntypedProduct& product, Index row, Index count, Index column,
                                   const T* totals) {
        const Index stride = product.c.row_stride;
        T* const c = &typed<T>(product.c)(row, column);
        const T alpha = static_cast<T>(product.alpha);
        const T bias = product.column_bias ? product.column_bias.as<T>()[column] : T{0};
        const auto store_at = [&](Index i, Index in_c, auto span) NABLA_INLINE_LAMBDA {
            using U = decltype(span.load(totals));
            U value = U::fma(U(alpha), U::load(totals + i), U(bias));
            if (product.row_bias) value = value + span.load(product.row_bias.as<T>() + row + i);
            if (product.accumulate) value = value + span.load(c + in_c);
            span.store(c + in_c, value);
        };
        if (V::width > 1 && count == rows && stride == 1) {
            if constexpr (V::width > rows) store_at(0, 0, PartialSpan<V>{rows});
            else
                for (Index i = 0; i < rows; i += V::width) store_at(i, i, WholeSpan<V>{});
        } else {
            for (Index i = 0; i < count; ++i) store_at(i, i * stride, WholeSpan<Lane<T>>{});
        }
    }
};

/// Adds a weighted sum of the rows of b to each row of c. All of these rows are contiguous. The weights stay in
/// registers, so b is read once, along a few whole rows at a time, which is the order in which memory is fastest.
struct CombineRows {
    /// The kernel takes the last terms of each sum in groups of this many. Its caller starts c with those left over at
    /// the front, and with the biases.
    static constexpr int terms = 8;

    template <class V, class T = typename V::Element>
    NABLA_INLINE static void run(const UntypedProduct* product) {
        const BlockProduct<T> local{typed<const T>(product->a), typed<const T>(product->b), typed<T>(product->c),
                                    static_cast<T>(product->alpha)};
        // Three rows at once share the loads of b. The columns that do not fill a vector go one row at a time.
        const Index rows = local.c.rows, in_threes = V::width > 1 ? rows / 3 * 3 : 0;
        const Index in_vectors = local.c.columns / V::width * V::width;
        for (Index k = local.depth() % terms; k < local.depth(); k += terms) {
            for (Index first = k; first < k + terms; first += terms / 2)
                for (Index row = 0; row < in_threes; row += 3) add_terms<V, 3, terms / 2>(local, row, first, 0);
            for (Index row = in_vectors < local.c.columns ? 0 : in_threes; row < rows; ++row)
                add_terms<V, 1, terms>(local, row, k, row < in_threes ? in_vectors : 0);
        }
    }

private:
    template <class V, int Rows, int Terms, class T>
    NABLA_INLINE static void add_terms(const BlockProduct<T>& product, Index row, Index first, Index column) {
        V weights[to_size(Rows * Terms)];
        Index in_a = opaque(row) * product.a.row_stride + opaque(first) * product.a.column_stride;
        NABLA_UNROLL
        for (int k = 0; k < Terms; ++k, in_a = opaque(in_a + product.a.column_stride)) {
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i)
                weights[i * Terms + k] = V(product.alpha) * V(product.a.data[in_a + i * product.a.row_stride]);
        }
        const T* const b = opaque(product.b.data + first * product.b.row_stride);
        T* const c = opaque(&product.c(row, 0));
        const auto add_vector = [&](Index j, auto span) NABLA_INLINE_LAMBDA {
            V sums[to_size(Rows)];
            NABLA_UNROLL
            for (int k = 0; k < Terms; ++k) {
                V values = span.load(b + k * product.b.row_stride + j);
                if constexpr (Rows > 1) values = in_register(values);
                NABLA_UNROLL
                for (int i = 0; i < Rows; ++i)
                    sums[i] = k == 0 ? weights[i * Terms] * values : V::fma(weights[i * Terms + k], values, sums[i]);
            }
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) sums[i] = sums[i] + span.load(c + i * product.c.row_stride + j);
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) span.store(c + i * product.c.row_stride + j, sums[i]);
        };
        if constexpr (Rows == 1) for_vectors<V>(product.c.columns, add_vector, column);
        else
            for (; column + V::width <= product.c.columns; column += V::width) add_vector(column, WholeSpan<V>{});
    }
};

} // namespace nabla::detail::NABLA_ISA
