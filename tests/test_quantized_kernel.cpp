// The kernels of quantized weights, and the dot products of bytes under them, on every instruction set of this
// processor.
#include "support.hpp"

#include "byte_checks.hpp"

namespace quantized_kernel {

using namespace byte_checks;
using support::same_values;

template <class T>
std::vector<float> round_trip(const MatrixView<const T>& weights, int bits) {
    const QuantizedLayout layout{weights.rows, weights.columns, bits};
    std::vector<std::uint8_t> codes(to_size(layout.code_bytes()));
    std::vector<BFloat16> scales(to_size(layout.scale_count()));
    quantize_rows(weights, bits, codes.data(), scales.data());
    std::vector<float> values(to_size(weights.rows * weights.columns));
    dequantize_block({layout, codes.data(), scales.data()}, 0, 0,
                     {values.data(), weights.rows, weights.columns, weights.columns, 1});
    return values;
}

std::vector<float> round_trip(const std::vector<float>& weights, Index columns, int bits) {
    return round_trip<float>({weights.data(), static_cast<Index>(weights.size()) / columns, columns, columns, 1}, bits);
}

/// What the formats Q8_0 and Q4_0 make of whole groups: the largest weight sets the step, which is stored as F16.
std::vector<float> plainly_rounded(std::vector<float> weights, int bits) {
    for (auto group = weights.begin(); group != weights.end(); group += 32) {
        const float largest =
            *std::max_element(group, group + 32, [](float a, float b) { return std::abs(a) < std::abs(b); });
        const float step = largest / (bits == 8 ? 127.0F : -8.0F), highest = bits == 8 ? 127 : 7;
        for (auto weight = group; weight != group + 32; ++weight)
            *weight = std::min(std::round(*weight / step), highest) * Half::nearest(step).widened();
    }
    return weights;
}

struct Errors {
    double squares = 0, largest = 0;

    Errors(const std::vector<float>& actual, const std::vector<float>& exact) {
        for (std::size_t i = 0; i < exact.size(); ++i) {
            const double error = static_cast<double>(actual[i]) - exact[i];
            squares += error * error;
            largest = std::max(largest, std::abs(error));
        }
    }
};

TEST_CASE("dot products of bytes are exact, and quantized products right, on each instruction set") {
    for (const ByteSet set : byte_sets) {
        if (!has_byte_set(set)) continue;
        CAPTURE(static_cast<int>(set));
        CHECK(wrong_lanes(set) == 0);
        CHECK(wrong_products(set) == 0);
    }
    CHECK(wrong_products(multiply_quantized_compactly<>) == 0);
}

TEST_CASE("a row of a quantized product depends on no other row, and not on the threads") {
    constexpr Index tokens = 70, rows = 150, columns = 200;
    std::minstd_rand random(4);
    std::vector<float> x(tokens * columns), together(tokens * rows), alone(tokens * rows);
    for (float& value : x) value = std::normal_distribution<float>()(random);
    for (const int bits : {8, 4}) {
        const RandomWeights weights(rows, columns, bits);
        for (Index i = 0; i < tokens; ++i)
            multiply_quantized({x.data() + i * columns, 1, columns, columns, 1}, weights.matrix, nullptr,
                               alone.data() + i * rows);
        const support::Threads threads(3);
        multiply_quantized({x.data(), tokens, columns, columns, 1}, weights.matrix, nullptr, together.data());
        CHECK(same_values(together, alone));
    }
}

TEST_CASE("dequantizing follows the layout, in a product too") {
    for (const int bits : {8, 4})
        for (const auto& [rows, columns] : {std::pair<Index, Index>{0, 5}, {5, 0}, {1, 1}, {19, 77}, {260, 545}}) {
            const RandomWeights weights(rows, columns, bits);
            CHECK(weights.matrix.code_bytes() == static_cast<Index>(weights.codes.size()));
            CHECK(weights.matrix.scale_count() == static_cast<Index>(weights.scales.size()));
            std::vector<float> values(weights.values.size());
            dequantize_block(weights.matrix, 0, 0, {values.data(), rows, columns, columns, 1});
            CHECK(values == weights.values);

            // With factors of -1, 0 and 1 every sum is exact.
            std::vector<float> x(to_size(2 * rows)), expected(to_size(2 * columns)), y(expected.size(), 7);
            for (std::size_t i = 0; i < x.size(); ++i) {
                x[i] = static_cast<float>(i % 3) - 1;
                for (std::size_t j = 0; j < to_size(columns); ++j)
                    expected[i % 2 * to_size(columns) + j] += x[i] * values[i / 2 * to_size(columns) + j];
            }
            multiply_dequantized({x.data(), 2, rows, 1, 2}, weights.matrix, y.data());
            CHECK(y == expected);

            const std::vector<double> ones(to_size(columns), 1), bias(to_size(rows), 0.5);
            std::vector<double> row_sums = bias, actual(bias.size(), 7);
            for (std::size_t i = 0; i < values.size(); ++i) row_sums[i / to_size(columns)] += values[i];
            multiply_dequantized({ones.data(), 1, columns, columns, 1}, weights.matrix, actual.data(), true,
                                 bias.data());
            CHECK(actual == row_sums);
        }
}

TEST_CASE("the search for scales does better than plain rounding") {
    std::minstd_rand random(5);
    const auto uniform = [&] { return static_cast<float>(random() % 20001) / 10000 - 1; };
    for (const int bits : {8, 4})
        for (int kind = 0; kind < 4; ++kind) {
            CAPTURE(bits);
            CAPTURE(kind);
            std::vector<float> weights(40 * 128);
            for (float& weight : weights) {
                weight = uniform();
                for (int i = 0; kind == 1 && i < 5; ++i) weight += uniform(); // nearly normal
                if (kind == 2) weight /= 1.02F + uniform();                   // heavy tails
                if (kind == 3) weight += 1;
            }
            const Errors ours(round_trip(weights, 128, bits), weights), plain(plainly_rounded(weights, bits), weights);
            CHECK(ours.squares < plain.squares);
            CHECK(ours.largest < 1.03 * plain.largest);
        }
}

TEST_CASE("ternary weights lose less than with an F16 scale, and do not change the rows beside them") {
    std::vector<float> ternary, mixed;
    for (int row = 0; row < 200; ++row) {
        for (int i = 0; i < 32; ++i)
            ternary.push_back(static_cast<float>(i % 3 - 1) * std::sqrt(static_cast<float>(row + 2)));
        mixed.insert(mixed.end(), ternary.end() - 32, ternary.end());
        for (int i = 0; i < 32; ++i) mixed.push_back(std::sin(static_cast<float>(row * 32 + i)));
    }
    for (const int bits : {8, 4})
        CHECK(Errors(round_trip(ternary, 32, bits), ternary).squares <
              Errors(plainly_rounded(ternary, bits), ternary).squares / 2);
    CHECK(round_trip(mixed, 32, 8) == round_trip(mixed, 64, 8));
}

TEST_CASE("quantizing keeps zeros, any magnitude, its own results and NaN") {
    constexpr Index rows = 19, columns = 45;
    std::vector<float> weights(rows * columns);
    for (std::size_t i = 0; i < weights.size(); ++i) weights[i] = i < columns ? 0 : static_cast<float>(i * 7 % 23) - 9;
    for (const int bits : {8, 4}) {
        const std::vector<float> rounded = round_trip(weights, columns, bits);
        CHECK(Errors(rounded, weights).largest < (bits == 8 ? 0.055 : 0.85));
        CHECK(round_trip(rounded, columns, bits) == rounded);
        for (std::size_t i = 0; i < weights.size(); ++i)
            if (weights[i] == 0) CHECK(bit_cast<std::uint32_t>(rounded[i]) == 0);

        for (const int exponent : {-100, -40, 40, 120}) {
            std::vector<double> transposed(weights.size());
            std::vector<float> expected = rounded;
            for (std::size_t i = 0; i < weights.size(); ++i) {
                transposed[i % columns * rows + i / columns] = std::ldexp(weights[i], exponent);
                expected[i] = std::ldexp(rounded[i], exponent);
            }
            CHECK(round_trip<double>({transposed.data(), rows, columns, 1, rows}, bits) == expected);
        }
        const float most = std::numeric_limits<float>::max();
        for (const float value : round_trip({most, -most}, 2, bits)) CHECK(std::abs(std::abs(value) / most - 1) < 0.01);

        for (const float special : {quiet_nan<float>(), positive_infinity<float>()}) {
            std::vector<float> spoiled = weights, expected = rounded;
            spoiled[columns + 3] = special;
            std::fill_n(expected.begin() + columns, 32, quiet_nan<float>());
            CHECK(same_values(round_trip(spoiled, columns, bits), expected));
        }
    }
}

} // namespace quantized_kernel
