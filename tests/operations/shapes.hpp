// The rows of the views, pieces and joining.
#pragma once

#include "reductions.hpp"

namespace operations {

/// The extents of these axes, in this order.
inline Dims picked(const Dims& dims, const Axes& axes) {
    Dims result;
    for (const Int axis : axes) result.push_back(dims[axis]);
    return result;
}

inline Array permuted(const Array& x, const Axes& order) {
    Array result(picked(x.shape, order), 0);
    for (const Dims& i : positions(x.shape)) result[picked(i, order)] = x[i];
    return result;
}

inline Array padded(const Array& x, Int axis, Int before, Int after, double value) {
    const Int extent = x.shape[axis];
    return EACH(x.shape.with(axis, before + extent + after),
                i[axis] < before || i[axis] >= before + extent ? value : x[i.with(axis, i[axis] - before)]);
}

inline Array joined(const Array& x, const Array& y, Int axis) {
    return padded(x, axis, 0, y.shape[axis], 0) + padded(y, axis, x.shape[axis], 0, 0);
}

inline Array with_axis(const Array& x, Int axis) { return reshaped(x, x.shape.inserted(axis, 1)); }
inline Array lower_part(const Array& x, Int k = 0) { return EACH(x.shape, i[-1] - i[-2] <= k ? x[i] : 0); }
inline Array upper_part(const Array& x, Int k = 0) { return EACH(x.shape, i[-1] - i[-2] >= k ? x[i] : 0); }

inline Array diagonal_of(const Array& x) {
    return EACH(x.shape.without(-1).with(-1, std::min(x.shape[-2], x.shape[-1])), x[i.inserted(-1, i[-1])]);
}

inline std::vector<Row> shape_rows() {
    constexpr const char* triangles = "(b,m,n) [0] | (4,3) [-1] | (3,4) [2] | (3,3) [-9] | (3,3) [9]";
    static constexpr Row rows[] = {
        ROW(reshape, reshape(x, s), reshaped(x, s), "(2,3,4) [4,6] | (6) [1,2,3] | (1) [] | (0,4) [2,0]", Gives::Same),
        ROW(reshape, reshape(x, 2, -1), reshaped(x, Shape(2, x.shape.numel() / 2)), "(m,4)", Gives::Same),
        ROW(flatten, flatten(x), reshaped(x, x.shape.numel()), "(m,n) | ()", Gives::Same),
        ROW(flatten, flatten(x, 1, 2), reshaped(x, x.shape.without(2).with(1, x.shape[1] * x.shape[2])), "(2,m,n,2)",
            Gives::Same),
        ROW(squeeze, squeeze(x), reshaped(x, s), "(1,3,1,2) [3,2] | (1) [] | (0,1) [0]", Gives::Same),
        ROW(squeeze, squeeze(x, s[0]), reshaped(x, x.shape.without(s[0])), "(m,1,n) [-2]", Gives::Same),
        ROW(unsqueeze, unsqueeze(x, s[0]), with_axis(x, s[0]), "(m,n) [1] | (3) [-1] | () [0]", Gives::Same),
        ROW(transpose, transpose(x), transposed(x), "(b,m,n)", Gives::Same),
        ROW(transpose, transpose(x, s[0], s[1]), transposed(x, s[0], s[1]), "(b,m,n) [0,-1] | (2,3) [1,1]",
            Gives::Same),
        ROW(permute, permute(x, s), permuted(x, s), "(b,m,n) [1,-1,0] | (2,3,2,3) [2,0,3,1]", Gives::Same),
        ROW(broadcast_to, broadcast_to(x, s), EACH(s, x[i]), "(3,1) [2,3,4] | () [3] | (1,2) [0,2]", Gives::Same),
        ROW(broadcast_tensors, broadcast_tensors(x, y).second, EACH(common_shape(x.shape, y.shape), y[i]), "(m,1) (n)",
            Gives::Same),
        ROW(flip, flip(x, s[0]), sliced(x, s[0], x.shape[s[0]] - 1, x.shape[s[0]], -1), "(m,n) [0] | (2,3,4) [-1]",
            Gives::Same),

        ROW(narrow, narrow(x, s[0], s[1], s[2]), sliced(x, s[0], s[1], s[2]),
            "(b,4,m) [1,1,2] | (5) [0,5,0] | (2,3) [-1,0,3]", Gives::Same),
        ROW(slice, x.slice(s[0], s[1], s[2], s[3]), sliced(x, s[0], s[1], (s[2] - s[1] + s[3] - 1) / s[3], s[3]),
            "(b,6,m) [1,1,6,2] | (7) [0,0,7,3] | (2,3) [1,2,2,1]", Gives::Same),
        ROW(slice_axis0, slice_axis0(x, 1), EACH(x.shape.without(0), x[i.inserted(0, 1)]), "(3,m,n) | (2)",
            Gives::Same),
        ROW(split, split(x, 2, 1)[static_cast<std::size_t>(s[0])], sliced(x, 1, 2 * s[0], s[1]),
            "(b,5,m) [1,2] | (2,5) [2,1]", Gives::Same),
        ROW(pad, pad(x, s[0], s[1], s[2], 1), padded(x, s[0], s[1], s[2], 1),
            "(b,m,n) [1,2,1] | (3,2) [0,-1,1] | (4) [-1,1,-2]", Gives::Same),
        ROW(tril, tril(x, s[0]), lower_part(x, s[0]), triangles, Gives::Same),
        ROW(triu, triu(x, s[0]), upper_part(x, s[0]), triangles, Gives::Same),
        ROW(diagonal, diagonal(x), diagonal_of(x), "(b,m,n) | (4,2)", Gives::Same),
        ROW(diag_embed, diag_embed(x), EACH(x.shape.inserted(-1, x.shape[-1]), i[-1] == i[-2] ? x[i.without(-1)] : 0),
            "(b,m) | (4)", Gives::Same),
        ROW(trace, trace(x), reduced(sum_of, diagonal_of(x), -1), "(b,m,n) | (3,3)", Gives::Total),

        ROW(concat, concat({x, y, x}, s[0]), joined(joined(x, y, s[0]), x, s[0]),
            "(b,m,2) (b,n,2) [1] | (3) (2) [0] | (2,3) (2,1) [-1]", Gives::Same),
        ROW(concat, concat({x, y}), joined(with_axis(x, 0), y, 0), "() (m)", Gives::Same),
        ROW(stack, nabla::stack({x, y}, s[0]), joined(with_axis(x, s[0]), with_axis(y, s[0]), s[0]),
            "(m,n) (m,n) [1] | (3) (3) [-1] | () () [0]", Gives::Same),
        ROW(stack_axis0, stack_axis0({x, y}), joined(with_axis(x, 0), with_axis(y, 0), 0), "(m) (m)", Gives::Same),

    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
