// Dot products of bytes and quantized products against plain loops, for one instruction set. It needs no test
// framework, so that portability/bytes.cpp can run it under an emulator in seconds. Include the library first.
#pragma once

#include <random>

namespace byte_checks {

using namespace nabla::detail;

inline constexpr ByteSet byte_sets[] = {ByteSet::Plain, ByteSet::Vectors, ByteSet::Dot, ByteSet::WideDot};

inline int byte_value(int byte, int offset) { return offset == 0 && byte > 127 ? byte - 256 : byte; }

/// Counts the lanes that are wrong. `a` has 512 bytes and b has 64.
struct CheckLanes {
    template <class B>
    [[gnu::always_inline]] static int run(const std::uint8_t* a, const std::int8_t* b) {
        std::int8_t above_lowest[32];
        for (int i = 0; i < 32; ++i) above_lowest[i] = std::max<std::int8_t>(b[i], -127);
        B whole[8], low[8], high[8];
        for (int i = 0; i < 8; ++i) {
            whole[i] = B::load(a + 64 * i);
            low[i] = whole[i].low_nibbles();
            high[i] = whole[i].high_nibbles();
        }
        std::int32_t actual[6][16];
        B::dot(B(-7), whole[0], B::load(b)).store(actual[0]);
        B::dot(B(1 << 30), whole[0], B::broadcast(b + 1)).store(actual[1]);
        B::template dot_32<8>(B(5), whole, above_lowest).store(actual[2]);
        B::template dot_32<4>(B(5), low, above_lowest).store(actual[3]);
        B::template dot_32<4>(B(5), high, above_lowest).store(actual[4]);
        (((whole[0] * whole[1] - whole[2]) ^ whole[3]) + (whole[4] & whole[5])).store(actual[5]);
        int wrong = 0;
        for (int lane = 0; lane < B::width; ++lane) {
            std::int32_t expected[6] = {-7, 1 << 30, 5, 5, 5};
            for (int i = 0; i < 4; ++i) {
                expected[0] += byte_value(a[4 * lane + i], B::dot_offset) * b[4 * lane + i];
                expected[1] += byte_value(a[4 * lane + i], B::dot_offset) * b[1 + i];
            }
            for (int i = 0; i < 32; ++i) {
                const int byte = a[i / 4 * 64 + 4 * lane + i % 4];
                expected[2] += byte_value(byte, B::dot_32_offset) * above_lowest[i];
                expected[3] += byte % 16 * above_lowest[i];
                expected[4] += byte / 16 * above_lowest[i];
            }
            std::uint32_t words[6];
            for (int i = 0; i < 6; ++i) std::memcpy(words + i, a + 64 * i + 4 * lane, 4);
            expected[5] =
                static_cast<std::int32_t>(((words[0] * words[1] - words[2]) ^ words[3]) + (words[4] & words[5]));
            for (int i = 0; i < 6; ++i) wrong += actual[i][lane] != expected[i];
        }
        return wrong;
    }
};

/// Each pair of extreme bytes, where sums of 16 bits would overflow, and then random ones.
inline int wrong_lanes(ByteSet set) {
    std::minstd_rand random(1);
    const int extremes[] = {0, 127, 128, 129, 255};
    int wrong = 0;
    for (int turn = 0; turn < 50; ++turn) {
        std::uint8_t a[512];
        std::int8_t b[64];
        for (auto& byte : a)
            byte = static_cast<std::uint8_t>(turn < 25 ? extremes[turn / 5] : static_cast<int>(random()));
        for (auto& byte : b)
            byte = static_cast<std::int8_t>(turn < 25 ? extremes[turn % 5] : static_cast<int>(random()));
        wrong += byte_call_as<CheckLanes>(set, &std::as_const(a)[0], &std::as_const(b)[0]);
    }
    return wrong;
}

/// Random codes and scales, in memory that ends with them. `values` has what they stand for, found by walking through
/// the layout as it is documented.
struct RandomWeights {
    std::vector<std::uint8_t> codes;
    std::vector<BFloat16> scales;
    std::vector<float> values;
    QuantizedMatrix matrix;

    RandomWeights(Index rows, Index columns, int bits) : values(to_size(rows * columns)) {
        std::minstd_rand random(2);
        Index written = 0;
        const auto add_code = [&](Index row, Index column, float scale) {
            const int count = 1 << bits, code = static_cast<int>(random() >> 8) % count - count / 2;
            values[to_size(row * columns + column)] = scale * static_cast<float>(code);
            if (bits == 8) codes.push_back(static_cast<std::uint8_t>(code));
            else if (written++ % 2 == 0) codes.push_back(static_cast<std::uint8_t>(code + 8));
            else codes.back() |= static_cast<std::uint8_t>((code + 8) << 4);
        };
        for (Index top = 0; top < rows; top += 16)
            for (Index left = 0; left < columns; left += 32) {
                const Index height = std::min<Index>(16, rows - top), width = std::min<Index>(32, columns - left);
                float scale[16];
                for (Index i = 0; i < height; ++i) {
                    scale[i] = static_cast<float>(static_cast<int>(random() % 511) - 255) / 1024;
                    scales.push_back(BFloat16::nearest(scale[i]));
                }
                const Index in_word = width < 32 ? 1 : 32 / bits;
                for (Index run = 0; run < width; run += in_word)
                    for (Index i = 0; i < height; ++i)
                        for (Index j = 0; j < in_word; ++j)
                            add_code(top + i, left + run + (bits == 8 ? j : j / 2 + j % 2 * 4), scale[i]);
            }
        codes.shrink_to_fit();
        scales.shrink_to_fit();
        matrix = {{rows, columns, bits}, codes.data(), scales.data()};
    }
};

/// Counts the wrong elements of `multiply(x, weights, bias, y)`. Each group of x is whole multiples of a step of its
/// own, up to 127 of them, plus less than half a step. So what it must be rounded to is known.
template <class Multiply>
int wrong_products(const Multiply& multiply, Index tokens, Index rows, Index columns, int bits, float size = 1) {
    const RandomWeights weights(rows, columns, bits);
    std::minstd_rand random(3);
    const bool is_transposed = tokens % 2 == 0, has_bias = rows % 2 == 1;
    std::vector<float> memory(to_size(tokens * columns)), bias(to_size(rows));
    const MatrixView<float> x{memory.data(), tokens, columns, is_transposed ? 1 : columns, is_transposed ? tokens : 1};
    std::vector<double> rounded;
    for (Index token = 0; token < tokens; ++token)
        for (Index left = 0; left < columns; left += 32) {
            const Index width = std::min<Index>(32, columns - left), largest = (token + left / 32) % width;
            const double step = static_cast<double>(size) * static_cast<double>(random() % 20) / 100;
            for (Index i = 0; i < width; ++i) {
                const int code = i == largest ? (token % 2 == 0 ? 127 : -127) : static_cast<int>(random() % 253) - 126;
                x(token, left + i) = static_cast<float>(step * (code + (i == largest ? 0 : i % 2 == 0 ? 0.45 : -0.45)));
                rounded.push_back(step * code);
            }
        }
    for (float& value : bias) value = has_bias ? size * static_cast<float>(random() % 100) : 0;
    std::vector<float> y(to_size(tokens * rows), quiet_nan<float>());
    multiply(x.as_const(), weights.matrix, has_bias ? bias.data() : nullptr, y.data());
    int wrong = 0;
    for (Index token = 0; token < tokens; ++token)
        for (Index row = 0; row < rows; ++row) {
            double sum = bias[to_size(row)], magnitude = sum;
            for (Index i = 0; i < columns; ++i) {
                const double term = rounded[to_size(token * columns + i)] * weights.values[to_size(row * columns + i)];
                sum += term;
                magnitude += std::abs(term);
            }
            const float actual = y[to_size(token * rows + row)];
            wrong += !is_finite_number(actual) || std::abs(actual - sum) > 1e-6 * magnitude;
        }
    return wrong;
}

/// Every kind of edge, sizes of x far from 1, and a NaN or an infinity, which must spoil its own row and no other.
template <class Multiply>
int wrong_products(const Multiply& multiply) {
    int wrong = 0;
    for (const int bits : {8, 4}) {
        for (const Index rows : {0, 1, 15, 16, 23, 32, 48, 69})
            for (const Index columns : {0, 1, 7, 31, 32, 45, 96})
                wrong += wrong_products(multiply, (rows + columns) % 4 + 1, rows, columns, bits);
        for (const Index tokens : {1, 2, 4, 5}) wrong += wrong_products(multiply, tokens, 293, 40, bits);
        for (const Index tokens : {0, 64, 131}) wrong += wrong_products(multiply, tokens, 35, 70, bits);
        for (const float size : {1e-28F, 1e-12F, 1e12F, 1e33F})
            wrong += wrong_products(multiply, 3, 17, 64, bits, size);

        const RandomWeights weights(20, 40, bits);
        for (const float special : {quiet_nan<float>(), positive_infinity<float>(), -positive_infinity<float>()})
            for (std::size_t place = 40; place < 80; ++place) {
                std::vector<float> x(3 * 40, 1), y(3 * 20);
                x[place] = special;
                multiply(MatrixView<const float>{x.data(), 3, 40, 40, 1}, weights.matrix, nullptr, y.data());
                for (std::size_t i = 0; i < y.size(); ++i) wrong += is_not_a_number(y[i]) != (i / 20 == 1);
            }
    }
    return wrong;
}

inline int wrong_products(ByteSet set) {
    return wrong_products([set](const MatrixView<const float>& x, const QuantizedMatrix& weights, const float* bias,
                                float* y) { multiply_quantized_as(set, x, weights, bias, y); });
}

} // namespace byte_checks
