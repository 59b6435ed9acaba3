// Products of a large matrix with one vector or very few, as in a language model that writes one token at a time. They
// wait for memory, so the matrix is read once, where it lies, and 16-bit floats are widened as they are loaded.
//
// A core fetches most when it follows several streams that lie in different pages. So rows that are read together are
// not neighbours: the matrix is cut into bands, and each band gives one.
#pragma once

#include "widen.hpp"

namespace nabla::detail::NABLA_ISA {

/// The dot products of a few rows with a few columns, which are all contiguous. The rows are F32, F16 or BF16.
struct DotGroup {
    static constexpr int most_rows = 8, most_columns = 4;

    const char* rows[most_rows];
    const float* columns[most_columns];
    DType dtype;
    Index depth;
    /// Each time that `period` more terms are summed, the line that is `ahead` bytes into each row is prefetched.
    Index ahead, period, until_prefetch;
    float totals[most_rows * most_columns]; ///< column by column
};

/// Sums the terms that fill whole vectors.
template <int Rows, int Columns>
struct SumDotGroup {
    template <class V>
    NABLA_INLINE static void run(DotGroup* group) {
        constexpr int count = Rows * Columns;
        V sums[to_size(count)];
        NABLA_UNROLL
        for (int i = 0; i < count; ++i) sums[i] = V(0);
        if (group->dtype == DType::BF16) add_terms<BFloat16>(*group, sums);
        else if (group->dtype == DType::F16) add_terms<Half>(*group, sums);
        else add_terms<float>(*group, sums);
        NABLA_UNROLL
        for (int first = 0; first < count; first += V::width) {
            V square[V::width];
            NABLA_UNROLL
            for (int i = 0; i < V::width; ++i) square[i] = first + i < count ? sums[first + i] : V(0);
            V::sums(square).store(group->totals + first);
        }
    }

private:
    template <class Stored, class V>
    NABLA_INLINE static void add_terms(DotGroup& group, V* sums) {
        Index k = 0, until_prefetch = group.until_prefetch;
        do {
            if (V::width > 1 && (until_prefetch -= V::width) < 0) {
                NABLA_UNROLL
                for (int i = 0; i < Rows; ++i) prefetch(group.rows[i], group.ahead);
                group.ahead += 64;
                until_prefetch += group.period;
            }
            V factors[to_size(Columns)];
            NABLA_UNROLL
            for (int j = 0; j < Columns; ++j) factors[j] = in_register(V::load(group.columns[j] + k));
            NABLA_UNROLL
            for (int i = 0; i < Rows; ++i) {
                V terms = V::load(reinterpret_cast<const Stored*>(group.rows[i]) + k);
                if constexpr (Columns > 1) terms = in_register(terms);
                NABLA_UNROLL
                for (int j = 0; j < Columns; ++j) sums[j * Rows + i] = V::fma(terms, factors[j], sums[j * Rows + i]);
            }
            k = opaque(k + V::width);
        } while (k + V::width <= group.depth);
        group.until_prefetch = until_prefetch;
    }
};

struct DotKernel {
    void (*sum)(DotGroup*);
    Index rows, columns, width; ///< of a group, and of a vector
};

/// Adds the terms from `first` on, which fill no vector. The kernel takes a copy of them that is padded with zeros.
NABLA_LAZY NABLA_NOINLINE void add_last_terms(const DotKernel& kernel, DotGroup& group, Index first, Index element_size,
                                              char (*padded)[64]) {
    const Index count = group.depth - first;
    DotGroup last;
    last.dtype = group.dtype;
    last.depth = last.until_prefetch = kernel.width; // one step, with no prefetch
    for (Index i = 0; i < kernel.rows; ++i)
        last.rows[i] = static_cast<char*>(
            std::memcpy(*padded++, group.rows[i] + first * element_size, to_size(count * element_size)));
    for (Index j = 0; j < kernel.columns; ++j)
        last.columns[j] =
            static_cast<float*>(std::memcpy(*padded++, group.columns[j] + first, to_size(count) * sizeof(float)));
    kernel.sum(&last);
    for (Index i = 0; i < kernel.rows * kernel.columns; ++i)
        group.totals[i] = first > 0 ? group.totals[i] + last.totals[i] : last.totals[i];
}

/// Each element of c is a dot product. The rows of `a` and the columns of b are contiguous; c has any strides. `a` is
/// F32, F16 or BF16, and all else F32.
NABLA_LAZY NABLA_NOINLINE void multiply_dot_groups(const DotKernel kernel, const UntypedProduct& product) {
    const Index rows = product.c.rows, columns = product.c.columns, band = divide_up(rows, kernel.rows);
    const Index row_bytes = product.a.row_stride * product.a.data.element_size();
    const Index in_vectors = product.depth() & -kernel.width, passes = divide_up(columns, kernel.columns);
    const auto alpha = static_cast<float>(product.alpha);
    const float* const row_bias = product.row_bias.as<float>();
    const bool has_rest = has_vectors && in_vectors < product.depth();
    alignas(64) char padded[DotGroup::most_rows + DotGroup::most_columns][64];
    if (has_rest) std::memset(padded, 0, sizeof padded);
    DotGroup group;
    group.dtype = product.a.data.dtype();
    group.depth = product.depth();
    // Where the columns take several passes over a row, all of them share in fetching the next one.
    group.period = passes * (product.a.data.is_narrow() ? cache_line<Half> : cache_line<float>);
    for (Index first = 0; first < band; ++first) {
        // The last row and the last column stand in for those that are missing.
        for (Index i = 0; i < kernel.rows; ++i)
            group.rows[i] = product.a.data.as<char>() + std::min(first + i * band, rows - 1) * row_bytes;
        group.ahead = passes == 1 && product.a.row_stride == group.depth ? 768 : row_bytes;
        group.until_prefetch = 0;
        for (Index column = 0; column < columns; column += kernel.columns) {
            const Index count = std::min(kernel.columns, columns - column);
            for (Index j = 0; j < kernel.columns; ++j)
                group.columns[j] = &typed<const float>(product.b)(0, column + std::min(j, count - 1));
            if (in_vectors > 0) kernel.sum(&group);
            if (has_rest) add_last_terms(kernel, group, in_vectors, product.a.data.element_size(), padded);
            for (Index j = 0; j < count; ++j) {
                const float bias = product.column_bias ? product.column_bias.as<float>()[column + j] : 0.0F;
                const float* total = group.totals + j * kernel.rows;
                for (Index row = first; row < rows; row += band) {
                    float& target = typed<float>(product.c)(row, column + j);
                    float value = alpha * *total++ + bias;
                    if (row_bias) value += row_bias[row];
                    target = product.accumulate ? target + value : value;
                }
            }
        }
    }
}

template <class V, int Rows, int Columns>
void sum_dot_group(DotGroup* group) {
    enter_with<SumDotGroup<Rows, Columns>, V>(group);
}

/// One column waits for memory alone, so AVX-512 would only add code for it.
template <class V>
void multiply_streamed_dots(const UntypedProduct* product) {
    constexpr int rows = V::registers == 32 ? 6 : 4, columns = V::width == 1 ? 1 : V::registers == 32 ? 4 : 3;
    DotKernel kernel{sum_dot_group<V, rows, columns>, rows, columns, V::width};
#ifdef NABLA_VECTORS
    if (product->c.columns == 1) kernel = {sum_dot_group<Vec<float>, 8, 1>, 8, 1, Vec<float>::width};
#endif
    multiply_dot_groups(kernel, *product);
}

/// Adds a weighted sum of the rows of b to each row of c. All of these rows are contiguous. b is F16 or BF16, and all
/// else F32. The caller starts c with the biases.
struct StreamRows {
    template <class V>
    NABLA_INLINE static void run(const UntypedProduct* product) {
        const Index depth = product->depth(), columns = product->c.columns, band = depth / bands;
        const Index next = product->b.row_stride;
        const DType dtype = product->b.data.dtype();
        // One more step takes the terms that are left over, which are neighbours.
        for (Index step = 0; step < band + (depth % bands > 0 ? 1 : 0); ++step)
            for (Index row = 0; row < product->c.rows; ++row) {
                const Index first = step < band ? step : band * bands, apart = step < band ? band : 1;
                const Index terms = step < band ? bands : depth % bands, gap = apart * next;
                float weights[bands];
                for (Index i = 0; i < terms; ++i)
                    weights[i] =
                        static_cast<float>(product->alpha) * typed<const float>(product->a)(row, first + i * apart);
                const Half* const b = product->b.data.as<Half>() + first * next;
                float* const c = &typed<float>(product->c)(row, 0);
                Index j = 0;
                if (terms == bands) {
                    // The rows of c take turns to ask for the next row of each band.
                    const Rows rows{b, gap, next, row * cache_line<Half>, product->c.rows * cache_line<Half>};
                    j = add_vectors<V>(weights, rows, dtype, c, columns);
                }
                for (; j < columns; j += V::width) {
                    const Index count = std::min<Index>(V::width, columns - j);
                    V sum(0);
                    for (Index i = 0; i < terms; ++i)
                        sum = V::fma(V(weights[i]), load_narrow<V>(b + i * gap + j, dtype, count), sum);
                    (V::load(c + j, count) + sum).store(c + j, count);
                }
            }
    }

private:
    static constexpr int bands = 8;

    struct Rows {
        const Half* first;
        Index gap, next, prefetch_at, period;
    };

    /// Returns how many columns fill whole vectors.
    template <class V>
    NABLA_INLINE static Index add_vectors(const float* weights, Rows b, DType dtype, float* c, Index columns) {
        V factors[bands];
        NABLA_UNROLL
        for (int i = 0; i < bands; ++i) factors[i] = V(weights[i]);
        const auto sum_of = [&](const auto* from) NABLA_INLINE_LAMBDA {
            V sum(0);
            NABLA_UNROLL
            for (int i = 0; i < bands; ++i) sum = V::fma(factors[i], V::load(from + i * b.gap), sum);
            return sum;
        };
        Index j = 0;
        for (; j + V::width <= columns; j += V::width) {
            const Half* const from = opaque(b.first + j);
            if (V::width > 1 && j == b.prefetch_at) {
                NABLA_UNROLL
                for (int i = 0; i < bands; ++i) prefetch_far(from + i * b.gap, b.next);
                b.prefetch_at += b.period;
            }
            const V sum = dtype == DType::F16 ? sum_of(from) : sum_of(reinterpret_cast<const BFloat16*>(from));
            (V::load(c + j) + sum).store(c + j);
        }
        return j;
    }
};

} // namespace nabla::detail::NABLA_ISA
