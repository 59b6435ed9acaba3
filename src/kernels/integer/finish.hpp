// From sums of raw products to results. The fast kernels multiply the bytes as they are, and the zero points enter
// here:
//
//     sum (a - p)(b - q) = sum a b - p sum b - q sum (a - p)
//
// (Jacob et al., "Quantization and Training of Neural Networks for Efficient Integer-Arithmetic-Only Inference", 2018).
// The kernels read the left factor as signed bytes, and the right one as `B::dot` takes its first.
#pragma once

#include "problem.hpp"

namespace nabla::detail::NABLA_ISA {

/// Some neighbouring columns of the right factor. Those of a convolution come in lines of `pitch`, of which only the
/// first `width` have a result: see planes.hpp.
struct ColumnRange {
    Index first, count;
    Index pitch, width;
    Index place_in_line;         ///< of the first
    Index first_result, results; ///< as columns of the output

    static ColumnRange without_gaps(Index begin, Index end) {
        const Index length = end - begin;
        return {begin, length, length, length, 0, begin, length};
    }

    static ColumnRange in_lines(Index begin, Index end, Index line_pitch, Index line_width) {
        if (line_pitch == line_width) return without_gaps(begin, end);
        const auto results_before = [&](Index column) {
            return column / line_pitch * line_width + std::min(column % line_pitch, line_width);
        };
        const Index start = results_before(begin);
        return {begin, end - begin, line_pitch, line_width, begin % line_pitch, start, results_before(end) - start};
    }
};

/// The sums for a range of columns and a few rows. A whole vector can be read from any place in these arrays.
struct RawSums {
    Index first_row, rows;
    const std::int32_t* products;
    Index pitch; ///< between rows of `products`
    const std::int32_t* row_sums;
    const std::int32_t* column_sums;  ///< not read for a row whose zero point is 0
    Index column_sums_pitch;          ///< 0 if the rows share them
    const std::int32_t* column_zeros; ///< null if all columns share their zero point
};

/// Fills `zeros` for RawSums and returns it, or returns null.
NABLA_LAZY const std::int32_t* column_zeros_of(const ByteFactor& right, const ColumnRange& columns, int offset,
                                               std::int32_t* zeros) {
    if (right.zero_stride == 0) return nullptr;
    for (Index i = 0; i < columns.count; ++i) zeros[i] = right.zero_point(columns.first + i, offset);
    return zeros;
}

struct FinishSums {
    template <class B>
    NABLA_INLINE static void run(const IntegerProduct* product, const ColumnRange* columns, const RawSums* sums) {
        const IntegerOutput& output = product->output;
        // Most convolutions have nothing that changes along a row.
        const bool is_uniform =
            !sums->column_zeros && output.bias.column_stride == 0 && output.scale.column_stride == 0;
        for (Index i = 0; i < sums->rows; ++i) {
            const int row_zero = product->left.zero_point(sums->first_row + i, 0);
            const auto finish = [&](auto is_scaled) NABLA_INLINE_LAMBDA {
                constexpr bool scales = decltype(is_scaled)::value;
                if (is_uniform && row_zero == 0) finish_row<B, scales, true>(*product, *columns, *sums, i, 0);
                else finish_row<B, scales, false>(*product, *columns, *sums, i, row_zero);
            };
            if (output.scale.data) finish(std::true_type());
            else finish(std::false_type());
        }
    }

private:
    /// It works on copies, since a store of bytes could change anything else for all the compiler knows.
    template <class B, bool IsScaled, bool IsUniform>
    NABLA_INLINE static void finish_row(const IntegerProduct& product, const ColumnRange columns, const RawSums sums,
                                        Index i, int row_zero) {
        using V = typename B::Floats;
        constexpr Index size = IsScaled ? 1 : 4;
        const IntegerOutput output = product.output;
        const Index row = sums.first_row + i;
        const bool has_biases = !IsUniform && output.bias.column_stride != 0,
                   has_scales = !IsUniform && output.scale.column_stride != 0;
        const std::int32_t* const biases = output.bias.data ? &output.bias(row, columns.first_result) : nullptr;
        const float* const scales = IsScaled ? &output.scale(row, has_scales ? columns.first_result : 0) : nullptr;
        const B row_zeros(row_zero),
            row_sums = B(sums.row_sums[i]) - B(static_cast<std::int32_t>(product.depth())) * row_zeros;
        const B constant = B(biases && !has_biases ? *biases : 0) -
                           B(sums.column_zeros ? 0 : product.right.zero_point(0, B::dot_offset)) * row_sums;
        const V row_scale = IsScaled && !has_scales ? *scales : 0;
        const std::int32_t *const products = sums.products + i * sums.pitch, *const column_sums =
                                                                                 sums.column_sums +
                                                                                 i * sums.column_sums_pitch;

        const auto store = [&](Index from, Index to, Index count, char* target) NABLA_INLINE_LAMBDA {
            B total = B::load(products + from) + constant;
            if (row_zero != 0) total = total - row_zeros * B::load(column_sums + from);
            if (!IsUniform && sums.column_zeros) total = total - row_sums * B::load(sums.column_zeros + from);
            if (has_biases) total = total + load_first<B>(biases + to, count);
            if constexpr (IsScaled) {
                const V scale = !has_scales         ? row_scale
                                : count == B::width ? V::load(scales + to)
                                                    : V::load(scales + to, count);
                rescaled(total, scale, output.range).store_bytes(target);
            } else {
                total.store(target);
            }
        };

        // A vector may run over the end of a line, since the next line overwrites that. So may the next row.
        const bool runs_on = columns.results == output.row_stride && !has_biases && !has_scales;
        const Index last_whole = columns.results * (runs_on ? sums.rows - i : 1) - B::width;
        char* const results = static_cast<char*>(output.data) + (row * output.row_stride + columns.first_result) * size;
        Index done = 0;
        for (Index line = -columns.place_in_line; line < columns.count; line += columns.pitch) {
            const Index end = std::min(line + columns.width, columns.count);
            Index from = std::max<Index>(line, 0);
            if (from >= end) continue;
            for (; from < end && done <= last_whole; from += B::width, done += B::width)
                store(from, done, B::width, results + done * size);
            if (B::width > 1 && from < end) {
                char last[to_size(B::width * size)];
                store(from, done, end - from, last);
                copy_fewer_than<B::width * size>(results + done * size, last, (end - from) * size);
            }
            done += end - from;
        }
    }

    template <class B>
    NABLA_INLINE static B load_first(const std::int32_t* from, Index count) {
        if (count >= B::width) return B::load(from);
        std::int32_t padded[to_size(B::width)] = {};
        copy_fewer_than<B::width>(padded, from, count);
        return B::load(padded);
    }
};

} // namespace nabla::detail::NABLA_ISA
