// The rows of Quantized. Their weights lie on the grid of the codes, so that quantizing changes none of them.
#pragma once

#include "indexing.hpp"
#include "products.hpp"

namespace operations {

/// From -1 to below 1 in steps of one code, with the lowest code in each group.
inline Array on_grid(Int rows, Int columns, int bits) {
    const Int half = Int{1} << (bits - 1);
    const auto code = [&](Int row, Int column) {
        return column % 32 == 0 ? -half : (row * 37 + column * 11) % (2 * half) - half;
    };
    return EACH(Shape(rows, columns), code(i[0], i[1])) / static_cast<double>(half);
}

inline Quantized quantized_grid(Int rows, Int columns, int bits, Device device) {
    return quantize(on_grid(rows, columns, bits).tensor(), bits).on(device);
}

inline std::vector<Row> quantized_rows() {
    static constexpr Row rows[] = {
        ROW(quantize, quantize(x.gt(0), s[0]).dequantize(), EACH(x.shape, x[i] > 0),
            "(m,k) [8] | (17,37) [4] | (2,3,5) [4] | (3) [8]", Gives::Single, falls_back),
        ROW(take, quantized_grid(19, 37, 4, x.device()).take(x), taken(on_grid(19, 37, 4), x, 0),
            "index19(b,m) | below19()", Gives::Single),
        // An input that is alone in its group loses nothing when that is rounded to 8 bits.
        ROW(linear, nn::linear(x, quantized_grid(3, 1, 8, x.device()), y), times(x, transposed(on_grid(3, 1, 8))) + y,
            "(m,1) (3) | (1) (3) | (2,2,1) (3)", Gives::Float, many_roundings),
        ROW(linear, nn::linear(x.f64(), quantized_grid(19, 37, 4, x.device()), y),
            times(x, transposed(on_grid(19, 37, 4))) + y, "(m,37) (19) | (37) (19)", Gives::Double,
            many_roundings | falls_back),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
