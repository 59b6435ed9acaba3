// The rows of reading and writing by index.
#pragma once

#include "shapes.hpp"

namespace operations {

/// The axes of `indices` take the place of `axis`, which is not negative.
inline Array taken(const Array& x, const Array& indices, Int axis) {
    Dims shape = x.shape.without(axis);
    for (int own = 0; own < indices.rank(); ++own) shape = shape.inserted(axis + own, indices.shape[own]);
    const Int count = indices.shape.numel();
    const Array list = reshaped(indices, count);
    return reshaped(EACH(x.shape.with(axis, count), x[i.with(axis, wrapped(list[i[axis]], x.shape[axis]))]), shape);
}

inline Array scattered(Array x, const Array& indices, const Array& values, Int axis) {
    for (const Dims& i : positions(indices.shape)) x[i.with(axis, wrapped(indices[i], x.shape[axis]))] += values[i];
    return x;
}

inline std::vector<Row> indexing_rows() {
    static constexpr Row rows[] = {
        ROW(operator[], x[-1], EACH(x.shape.without(0), x[i.inserted(0, 2)]), "(3,n)", Gives::Same),
        ROW(one_hot, one_hot(x, s[0]), EACH(x.shape.inserted(-1, s[0]), x[i.without(-1)] == static_cast<double>(i[-1])),
            "below4(b,m) [4] | below3() [3]", Gives::Single),
        ROW(take, take(x, y, s[0]), taken(x, y, s[0]),
            "(b,3,n) index3(2,m) [1] | (4,3) below4(m) [0] | (2,5) index5(7) [1] | (3) below3() [0] | (6,21) "
            "below5(20) [0]",
            Gives::Same),
        ROW(gather, gather(x, y, s[0]), gathered(x, y, s[0]),
            "(b,3,n) index3(b,k,n) [1] | (4,3) below4(m,2) [0] | (3,3) index3(2,4) [-1]", Gives::Same),
        ROW(scatter_add, scatter_add(x, y, z, s[0]), scattered(x, y, z, s[0]),
            "(b,3,n) index3(b,k,n) (b,k,n) [1] | (3,3) below3(m,2) (4,3) [0] | (4) index4(9) (9) [-1]",
            Gives::Arithmetic),

        // Gradients of overlapping pieces must add up.
        ROW(operator[], x.transpose() + x[0] + x.diagonal() + x.flip(0) + x.take(y, 1),
            transposed(x) + sliced(x, 0, 0, 1) + diagonal_of(x) + sliced(x, 0, 2, 3, -1) + taken(x, y, 1),
            "(3,3) below3(3)", Gives::Arithmetic),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
