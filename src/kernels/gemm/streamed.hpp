// Products of a large matrix with one vector or very few, as in a language model that writes one token at a time. They
// wait for memory, so the matrix is read once, where it lies, and 16-bit floats are widened as they are loaded.
//
// A core fetches most when it follows several streams that lie in different pages. So rows that are read together are
// not neighbours: the matrix is cut into bands, and each band gives one.
#pragma once

#include "block.hpp"

namespace nabla::detail::NABLA_ISA {

/// Each element of c is a dot product. The rows of `a` and the columns of b are contiguous; c has any strides. `a` is
/// F32, F16 or BF16, and all else F32. The depth is at least 1.
struct StreamDots {
    template <class V>
    NABLA_INLINE static void run(const UntypedProduct* product) {
        if (V::width == 1 || product->c.columns == 1) multiply<V, V::width == 1 ? 4 : 8, 1>(*product);
        else if constexpr (V::width > 1) multiply<V, V::registers == 32 ? 6 : 4, V::registers == 32 ? 4 : 3>(*product);
    }

private:
    /// Says when to ask for the next cache line of each band. Columns that take several passes over a row spread the
    /// requests over all of them, so that memory is never idle.
    struct Lookahead {
        Index offset; ///< in bytes, from the start of a row
        Index period, left = 0;
    };

    template <class V, int Rows, int Columns>
    NABLA_INLINE static void multiply(const UntypedProduct& product) {
        const Index rows = product.c.rows, columns = product.c.columns, depth = product.depth();
        const Index size = product.a.data.element_size(), row_bytes = product.a.row_stride * size;
        const Index band = (rows + Rows - 1) / Rows, passes = Columns == 1 ? 1 : (columns + Columns - 1) / Columns;
        const Index period = passes * (size == 2 ? 32 : 16) / V::width;
        for (Index first = 0; first < band; ++first) {
            // The last row and the last column stand in for those that are missing.
            const char* a[to_size(Rows)];
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i)
                a[i] = product.a.data.as<char>() + std::min(opaque(first) + i * band, rows - 1) * row_bytes;
            Lookahead ahead{passes == 1 && product.a.row_stride == depth ? 768 : row_bytes, period};
            for (Index column = 0; column < (Columns == 1 ? 1 : columns); column += Columns) {
                const float* b[to_size(Columns)];
                NABLA_UNROLL
                for (int j = 0; j < Columns; ++j)
                    b[j] = product.b.data.as<float>() + std::min(column + j, columns - 1) * product.b.column_stride;
                float totals[to_size(round_up(Rows * Columns, V::width))];
                dots<V, Rows, Columns>(a, product.a.data.dtype(), b, depth, ahead, totals);
                for (Index j = 0; j < std::min<Index>(Columns, columns - column); ++j)
                    store<V>(product, first, band, column + j, totals + j * Rows);
            }
        }
    }

    /// The totals come column by column.
    template <class V, int Rows, int Columns>
    NABLA_INLINE static void dots(const char* const* a, DType dtype, const float* const* b, Index depth,
                                  Lookahead& ahead, float* totals) {
        constexpr int count = Rows * Columns;
        V sums[to_size(count)];
        const Index whole = depth & -Index{V::width};
        NABLA_UNROLL
        for (int i = 0; i < count; ++i) sums[i] = V(0);
        if (dtype == DType::BF16) add_terms<V, Rows, Columns, BFloat16>(a, b, whole, ahead, sums);
        else if (dtype == DType::F16) add_terms<V, Rows, Columns, Half>(a, b, whole, ahead, sums);
        else add_terms<V, Rows, Columns, float>(a, b, whole, ahead, sums);
        NABLA_UNROLL
        for (int first = 0; first < count; first += V::width) {
            V square[V::width];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = first + i < count ? sums[first + i] : V(0);
            V::sums(square).store(totals + first);
        }
        if (V::width > 1 && whole < depth) {
            const char* rows[to_size(Rows)];
            const float* columns[to_size(Columns)];
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) rows[i] = a[i];
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) columns[j] = b[j];
            enter_with<AddLastTerms, V>(&rows[0], Rows, dtype, &columns[0], Columns, depth, totals);
        }
    }

    template <class V, int Rows, int Columns, class Stored>
    NABLA_INLINE static void add_terms(const char* const* a, const float* const* b, Index depth, Lookahead& ahead,
                                       V* sums) {
        for (Index k = 0; k < depth; k = opaque(k + V::width)) {
            if (V::width > 1 && --ahead.left < 0) {
                NABLA_UNROLL
                for (int i = 0; i < Rows; ++i) prefetch(a[i], ahead.offset);
                ahead.offset += 64;
                ahead.left = ahead.period - 1;
            }
            V factors[to_size(Columns)];
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) factors[j] = in_register(V::load(b[j] + k));
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                V terms = V::load(reinterpret_cast<const Stored*>(a[i]) + k);
                if constexpr (Columns > 1) terms = in_register(terms);
                NABLA_UNROLL
                for (int j = 0; j < Columns; ++j) sums[j * Rows + i] = V::fma(terms, factors[j], sums[j * Rows + i]);
            }
        }
    }

    /// Adds the terms that do not fill a vector.
    struct AddLastTerms {
        template <class V>
        NABLA_INLINE static void run(const char* const* a, int rows, DType dtype, const float* const* b, int columns,
                                     Index depth, float* totals) {
            // A whole vector that ends with the row is quicker to load than a part of one.
            const Index count = std::min<Index>(depth, V::width), k = depth - count;
            const auto is_summed = V::first(count - depth % V::width);
            for (int i = 0; i < rows; ++i) {
                const V terms = V::select(is_summed, V(0), load_as<V>(a[i] + k * size_of(dtype), dtype, count));
                for (int j = 0; j < columns; ++j)
                    totals[j * rows + i] += (terms * V::select(is_summed, V(0), V::load(b[j] + k, count))).sum();
            }
        }
    };

    template <class V>
    NABLA_INLINE static V load_as(const char* from, DType dtype, Index count) {
        if (dtype == DType::BF16) return V::load(reinterpret_cast<const BFloat16*>(from), count);
        if (dtype == DType::F16) return V::load(reinterpret_cast<const Half*>(from), count);
        return V::load(reinterpret_cast<const float*>(from), count);
    }

    /// Scales a total from each band, adds the biases, and stores them in a column of c.
    template <class V>
    NABLA_INLINE static void store(const UntypedProduct& product, Index row, Index band, Index column,
                                   const float* totals) {
        const auto alpha = static_cast<float>(product.alpha);
        const float bias = product.column_bias ? product.column_bias.as<float>()[column] : 0.0F;
        const float* const row_bias = product.row_bias.as<float>();
        float* const c = product.c.data.as<float>() + column * product.c.column_stride;
        for (; row < product.c.rows; row += band) {
            float value = alpha * *totals++ + bias;
            if (row_bias) value += row_bias[row];
            if (product.accumulate) value += c[row * product.c.row_stride];
            c[row * product.c.row_stride] = value;
        }
    }
};

/// Adds a weighted sum of the rows of b to each row of c. All of these rows are contiguous. b is F16 or BF16, and all
/// else F32. The caller starts c with the biases.
struct StreamRows {
    template <class V>
    NABLA_INLINE static void run(const UntypedProduct* product) {
        if (product->b.data.dtype() == DType::BF16) combine<V, BFloat16>(*product);
        else combine<V, Half>(*product);
    }

private:
    template <class V, class Stored>
    NABLA_INLINE static void combine(const UntypedProduct& product) {
        constexpr int bands = V::width == 1 ? 4 : 8;
        const Index band = product.depth() / bands;
        for (Index k = 0; k < band; ++k)
            for (Index row = 0; row < product.c.rows; ++row) add_terms<V, bands, Stored>(product, row, k, band);
        for (Index k = band * bands; k < product.depth(); ++k)
            for (Index row = 0; row < product.c.rows; ++row) add_terms<V, 1, Stored>(product, row, k, 0);
    }

    /// The terms are `band` apart.
    template <class V, int Terms, class Stored>
    NABLA_INLINE static void add_terms(const UntypedProduct& product, Index row, Index first, Index band) {
        const V alpha(static_cast<float>(product.alpha));
        const float* in_a = &typed<const float>(product.a)(opaque(row), opaque(first));
        V weights[to_size(Terms)];
        NABLA_UNROLL
        for (int i = 0; i < Terms; ++i) {
            weights[i] = alpha * V(*in_a);
            if (i + 1 < Terms) in_a = opaque(in_a + band * product.a.column_stride);
        }
        const Stored* const b = &typed<const Stored>(product.b)(first, 0);
        const Index columns = product.c.columns, next = product.b.row_stride, gap = band * next;
        float* const c = &typed<float>(product.c)(row, 0);
        const auto sum_at = [&](const Stored* from, Index step) NABLA_INLINE_LAMBDA {
            V sum = weights[0] * V::load(from);
            NABLA_UNROLL
            for (int i = 1; i < Terms; ++i) sum = V::fma(weights[i], V::load(from + i * step), sum);
            return sum;
        };
        // The rows of c take turns to ask for the next row of each band.
        const Index period = product.c.rows * cache_line<Stored>;
        Index j = 0, ahead = row * cache_line<Stored>;
        for (; j + V::width <= columns; j += V::width) {
            if (V::width > 1 && Terms > 1 && j == ahead) {
                NABLA_UNROLL
                for (int i = 0; i < Terms; ++i) prefetch_far(b + j, i * gap + next);
                ahead += period;
            }
            (V::load(c + j) + sum_at(b + j, gap)).store(c + j);
        }
        if (V::width == 1 || j == columns) return;
        Stored padded[to_size(Terms * V::width)] = {};
        for (Index i = 0; i < Terms; i = opaque(i + 1))
            copy_fewer_than<V::width>(padded + i * V::width, b + i * gap + j, columns - j);
        (V::load(c + j, columns - j) + sum_at(padded, V::width)).store(c + j, columns - j);
    }
};

} // namespace nabla::detail::NABLA_ISA
