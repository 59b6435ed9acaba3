// Turns floats into codes and scales.
//
// Zero stays exactly zero. A group that holds a NaN or an infinity gets NaN as its scale, so all of it reads back as
// NaN. No scale but 0 is below the smallest normal float, so weights under 1e-36 have fewer digits.
#pragma once

#include "../../core/parallel.hpp"
#include "../gemm/matrix_view.hpp"
#include "../simd/dispatch.hpp"
#include "layout.hpp"

namespace nabla::detail::NABLA_ISA {

/// One group of one panel, column by column, so that each lane of a vector works on a row of its own.
struct WeightGroup {
    float values[QuantizedLayout::group_columns][QuantizedLayout::panel_rows];
    BFloat16 scales[QuantizedLayout::panel_rows];
};

/// Finds the scales of a group, and replaces its values by their codes.
///
/// The usual scale gives the weight of largest magnitude the code -127, or -8 with 4 bits. Scales near that one round
/// the other weights differently, and some of them better. So several are tried, as they would be stored. The one with
/// the least squared error wins, but it counts heavily against a scale if its largest error is above that of the usual
/// one. If all weights but zeros have one magnitude, rounding the scale is the only error, so more scales are tried.
struct ChooseCodes {
    template <class V>
    NABLA_INLINE static void run(WeightGroup* group, int bits) {
        for (int row = 0; row < QuantizedLayout::panel_rows; row += V::width) choose<V>(*group, row, bits);
    }

private:
    static constexpr int columns = QuantizedLayout::group_columns, trials = 16, trials_if_flat = 64;

    /// What the largest weight is divided by. Whole numbers suit weights that already lie on a grid.
    static float divisor(int bits, int trial) {
        if (bits == 8) return static_cast<float>(128 - trial);
        return trial < 14 ? 8.625F - 0.125F * static_cast<float>(trial) : static_cast<float>(20 - trial);
    }

    template <class V>
    NABLA_INLINE static void choose(WeightGroup& group, int row, int bits) {
        const float lowest = bits == 8 ? -128 : -8, smallest_scale = std::numeric_limits<float>::min();
        const auto code_of = [&](const V& ratio)
                                 NABLA_INLINE_LAMBDA { return ratio.at_least(lowest).at_most(-lowest - 1).round(); };
        V least = 0, most = 0, is_spoiled = 0;
        for (int i = 0; i < columns; ++i) {
            const V value = V::load(&group.values[i][row]), finite = V::select(value.is_finite(), value, 0);
            is_spoiled = V::select(value.is_finite(), is_spoiled, 1);
            least = least.at_most(finite);
            most = most.at_least(finite);
            finite.store(&group.values[i][row]);
        }
        // Errors are measured in units of the largest weight, where their squares neither overflow nor vanish.
        const V largest = most.at_least(-least), unit = largest.at_least(smallest_scale);
        const V signed_unit = V::select(most > -least, -unit, unit);
        V relative[columns];
        auto is_flat = largest > 0;
        for (int i = 0; i < columns; ++i) {
            const V value = V::load(&group.values[i][row]);
            is_flat = is_flat && (value.abs() == largest || value == 0);
            relative[i] = value / signed_unit;
        }
        const int end = bits == 8 && V::any(is_flat) ? trials_if_flat : trials; // 4 bits have no more divisors

        V best = 0, least_cost = 0, usual_error = 0;
        for (int trial = -1; trial < end; ++trial) { // the first turn only measures the usual scale
            V scale = (unit / V(trial >= 0 ? divisor(bits, trial) : bits == 8 ? 127 : 8)).at_least(smallest_scale);
            if (trial >= 0) scale = as_stored(scale);
            const V step = scale / unit, steps = unit / scale;
            V squares = 0, largest_error = 0;
            for (int i = 0; i < columns; ++i) {
                const V error = V::fma(code_of(relative[i] * steps), -step, relative[i]);
                squares = V::fma(error, error, squares);
                largest_error = largest_error.at_least(error.abs());
            }
            if (trial < 0) usual_error = largest_error;
            V cost = squares + (largest_error - usual_error).at_least(0) * largest_error * 400;
            cost = V::select((code_of(-steps) * scale).is_finite(), cost, columns); // it may round up beyond all floats
            if (trial >= trials) cost = V::select(is_flat, cost, least_cost);       // other lanes make no difference
            best = trial <= 0 ? scale : V::select(cost < least_cost, scale, best);
            least_cost = trial <= 0 ? cost : least_cost.at_most(cost);
        }

        best = best.with_sign_of(signed_unit);
        for (int i = 0; i < columns; ++i) code_of(V::load(&group.values[i][row]) / best).store(&group.values[i][row]);
        float scales[to_size(V::width)];
        V::select(is_spoiled > 0, quiet_nan<float>(), V::select(largest > 0, best, 0)).store(scales);
        for (int i = 0; i < V::width; ++i) group.scales[row + i] = bit_cast<BFloat16>(upper_half(scales[i]));
    }

    static std::uint16_t upper_half(float value) {
        return static_cast<std::uint16_t>(bit_cast<std::uint32_t>(value) >> 16);
    }

    /// Rounds finite numbers to BF16.
    template <class V>
    NABLA_INLINE static V as_stored(const V& scale) {
        float lanes[to_size(V::width)];
        scale.store(lanes);
        for (float& lane : lanes) lane = bit_cast<float>((bit_cast<std::uint32_t>(lane) + 0x8000U) & 0xFFFF0000U);
        return V::load(lanes);
    }
};

NABLA_LAZY NABLA_NOINLINE void write_group(WeightGroup& group, int bits, int height, int width, std::uint8_t* codes,
                                           BFloat16* scales) {
    simd_call<ChooseCodes, float>(&group, bits);
    std::copy_n(group.scales, height, scales);
    if (width == QuantizedLayout::group_columns) {
        for (int run = 0; run < bits; ++run) {
            std::uint8_t words[QuantizedLayout::panel_rows][4];
            for (int row = 0; row < QuantizedLayout::panel_rows; ++row) {
                const auto code = [&](int column)
                                      NABLA_INLINE_LAMBDA { return static_cast<int>(group.values[column][row]); };
                NABLA_UNROLL
                for (int i = 0; i < 4; ++i)
                    words[row][i] = static_cast<std::uint8_t>(
                        bits == 8 ? code(4 * run + i) : code(8 * run + i) + 8 + 16 * (code(8 * run + 4 + i) + 8));
            }
            std::memcpy(codes + run * height * 4, words, to_size(height * 4));
        }
        return;
    }
    for (int column = 0, place = 0; column < width; ++column)
        for (int row = 0; row < height; ++row, ++place) {
            const int code = static_cast<int>(group.values[column][row]);
            if (bits == 8) codes[place] = static_cast<std::uint8_t>(code);
            else if (place % 2 == 0) codes[place / 2] = static_cast<std::uint8_t>(code + 8);
            else codes[place / 2] |= static_cast<std::uint8_t>(16 * (code + 8));
        }
}

/// Fills the `code_bytes()` and `scale_count()` of the layout for `weights`, which may have any strides and any
/// floating-point type. Rows that start at a multiple of 16 are laid out like a matrix of their own, so a large one can
/// be done in parts.
template <class T>
void quantize_rows(const MatrixView<const T>& weights, int bits, std::uint8_t* codes, BFloat16* scales) {
    const QuantizedLayout layout{weights.rows, weights.columns, bits};
    const Index groups = layout.groups();
    parallel_ranges(layout.panels() * groups, 32 * Index{sizeof(WeightGroup) / sizeof(float)},
                    [&](Index begin, Index end) {
                        for (Index unit = begin; unit < end; ++unit) {
                            const Index row = unit / groups * QuantizedLayout::panel_rows;
                            const Index column = unit % groups * QuantizedLayout::group_columns;
                            const int height = static_cast<int>(layout.height_at(row)),
                                      width = static_cast<int>(layout.width_at(column));
                            WeightGroup group{};
                            for (int i = 0; i < height; ++i)
                                for (int j = 0; j < width; ++j) {
                                    if constexpr (is_float16<T>)
                                        group.values[j][i] = weights(row + i, column + j).widened();
                                    else group.values[j][i] = static_cast<float>(weights(row + i, column + j));
                                }
                            write_group(group, bits, height, width, codes + layout.codes_at(row, column),
                                        scales + layout.scales_at(row, column));
                        }
                    });
}

} // namespace nabla::detail::NABLA_ISA
