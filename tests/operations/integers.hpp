// The rows of the integer products. Their inputs hold bytes, whatever their dtype.
#pragma once

#include "products.hpp"
#include "windows.hpp"

namespace operations {

inline std::vector<Row> integer_rows() {
    static constexpr Row rows[] = {
        ROW(integer_matmul, integer_matmul(x.dtype(U8), y.dtype(I8)).dtype(I64), times(x, y),
            "below128(b,m,k) index128(k,n) | below128(k) index128(b,k,n) | below128(m,k) index128(k)", Gives::Positions,
            falls_back),
        ROW(integer_matmul,
            integer_matmul(x.dtype(I8), y.dtype(U8), IntegerOptions().zero_points(z.dtype(I32), 200).bias(u.dtype(I32)))
                .dtype(I64),
            times(x - z, y - 200) + u, "index128(b,m,k) below128(k,n) index128(m,1) index128(n)", Gives::Positions,
            falls_back),
        ROW(integer_conv2d,
            integer_conv2d(x.dtype(U8), y.dtype(I8), options_of(s),
                           IntegerOptions().zero_points(7, -3).bias(z.dtype(I32)))
                .dtype(I64),
            convolved(x - 7, y + 3, s) + per_channel(z),
            "below128(b,2,4,5) index128(4,1,2,3) index128(4) [2,1,1,0,1,1,2]", Gives::Positions, falls_back),
        ROW(integer_conv1d, integer_conv1d(x.dtype(I8), y.dtype(I8), options_of(s)).dtype(I64),
            convolved_1d(x, y, 0, s), "index128(b,2,7) index128(3,2,2) [2,2,1,1,2,2,1]", Gives::Positions, falls_back),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
