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

/// The array whose position `p` along an axis, of `length` positions, shows position `source(p)` of `x`.
template <class Source>
Array rearranged(const Array& x, Int axis, Int length, Source source) {
    return EACH(x.shape.with(axis, length), x[i.with(axis, source(i[axis]))]);
}

inline Array selected(const Array& x, Int axis, Int index) {
    return reshaped(sliced(x, axis, index, 1), x.shape.without(axis));
}

inline Array rolled(const Array& x, Int shift, Int axis) {
    const Int n = x.shape[axis];
    return rearranged(x, axis, n, [&](Int p) { return ((p - shift) % n + n) % n; });
}

inline Array extended(const Array& x, Int axis, Int before, Int after, PadMode mode) {
    const Int n = x.shape[axis];
    return rearranged(x, axis, before + n + after, [&](Int p) {
        p -= before;
        if (mode == PadMode::Reflect) return p < n ? std::abs(p) : 2 * (n - 1) - p;
        return mode == PadMode::Circular ? (p + n) % n : std::clamp<Int>(p, 0, n - 1);
    });
}

inline Array tiled(const Array& x, const Dims& counts) {
    Array y = reshaped(x, x.shape.padded(std::max(x.rank(), counts.rank())));
    for (Int axis = -counts.rank(); axis < 0; ++axis)
        y = rearranged(y, axis, y.shape[axis] * counts[axis], [&](Int p) { return p % y.shape[axis]; });
    return y;
}

inline Array interleaved(const Array& x, const Array& counts, Int axis) {
    std::vector<Int> sources;
    for (Int p = 0; p < x.shape[axis]; ++p) sources.insert(sources.end(), static_cast<std::size_t>(counts[p]), p);
    return rearranged(x, axis, static_cast<Int>(sources.size()),
                      [&](Int p) { return sources[static_cast<std::size_t>(p)]; });
}

inline Array unfolded(const Array& x, Int axis, Int size, Int step) {
    return EACH(x.shape.with(axis, (x.shape[axis] - size) / step + 1).inserted(-1, size),
                x[i.without(-1).with(axis, i.without(-1)[axis] * step + i[-1])]);
}

/// For axes `a` and `b` that are not negative.
inline Array diagonal_of(const Array& x, Int offset, Int a, Int b) {
    const Int down = std::max<Int>(-offset, 0), right = std::max<Int>(offset, 0);
    const Int length = std::max<Int>(std::min(x.shape[a] - down, x.shape[b] - right), 0);
    const Int low = std::min(a, b), high = std::max(a, b);
    return EACH(x.shape.without(high).without(low).inserted(-1, length),
                x[i.without(-1).inserted(low, 0).inserted(high, 0).with(a, i[-1] + down).with(b, i[-1] + right)]);
}

inline Array on_diagonal(const Array& x, Int offset) {
    const Int side = x.shape[-1] + std::abs(offset);
    return EACH(x.shape.with(-1, side).inserted(-1, side),
                i[-1] - i[-2] == offset ? x[i.without(-1).with(-1, std::min(i[-1], i[-2]))] : 0);
}

inline std::vector<Row> shape_rows() {
    constexpr const char* margins = "(b,4,m) [1,2,3] | (5) [0,0,4] | (2,3) [-1,2,0] | (5,2) [0,-1,2]";
    constexpr const char* triangles = "(b,m,n) [0] | (4,3) [-1] | (3,4) [2] | (3,3) [-9] | (3,3) [9]";
    static constexpr Row rows[] = {
        ROW(reshape, reshape(x, s), reshaped(x, s), "(2,3,4) [4,6] | (6) [1,2,3] | (1) [] | (0,4) [2,0]", Gives::Same),
        ROW(reshape, reshape(x, 2, -1), reshaped(x, Shape(2, x.shape.numel() / 2)), "(m,4)", Gives::Same),
        ROW(flatten, flatten(x), reshaped(x, x.shape.numel()), "(m,n) | ()", Gives::Same),
        ROW(flatten, flatten(x, 1, 2), reshaped(x, x.shape.without(2).with(1, x.shape[1] * x.shape[2])), "(2,m,n,2)",
            Gives::Same),
        ROW(unflatten, unflatten(x, -2, {-1, 3}), reshaped(x, x.shape.with(1, 3).inserted(1, 2)), "(b,6,m)",
            Gives::Same),
        ROW(squeeze, squeeze(x), reshaped(x, s), "(1,3,1,2) [3,2] | (1) [] | (0,1) [0]", Gives::Same),
        ROW(squeeze, squeeze(x, s[0]), reshaped(x, x.shape.without(s[0])), "(m,1,n) [-2]", Gives::Same),
        ROW(unsqueeze, unsqueeze(x, s[0]), with_axis(x, s[0]), "(m,n) [1] | (3) [-1] | () [0]", Gives::Same),
        ROW(transpose, transpose(x), transposed(x), "(b,m,n)", Gives::Same),
        ROW(transpose, transpose(x, s[0], s[1]), transposed(x, s[0], s[1]), "(b,m,n) [0,-1] | (2,3) [1,1]",
            Gives::Same),
        ROW(permute, permute(x, s), permuted(x, s), "(b,m,n) [1,-1,0] | (2,3,2,3) [2,0,3,1]", Gives::Same),
        ROW(movedim, movedim(x, s[0], s[1]), permuted(x, {s[2], s[3], s[4]}),
            "(b,m,n) [0,-1,1,2,0] | (2,3,4) [2,0,2,0,1]", Gives::Same),
        ROW(permute, permute(+x, 2, 0, 1), permuted(x, Axes(2, 0, 1)), "(2,3,4)", Gives::Same),
        ROW(broadcast_to, broadcast_to(x, s), EACH(s, x[i]), "(3,1) [2,3,4] | () [3] | (1,2) [0,2]", Gives::Same),
        ROW(broadcast_tensors, broadcast_tensors(x, y).second, EACH(common_shape(x.shape, y.shape), y[i]), "(m,1) (n)",
            Gives::Same),
        ROW(flip, flip(x, s[0]), sliced(x, s[0], x.shape[s[0]] - 1, x.shape[s[0]], -1), "(m,n) [0] | (2,3,4) [-1]",
            Gives::Same),
        ROW(flip, flip(x, {0, -1}), sliced(sliced(x, 0, 2, 3, -1), -1, 3, 4, -1), "(3,m,4)", Gives::Same),
        ROW(unfold, unfold(x, s[0], s[1], s[2]), unfolded(x, s[0], s[1], s[2]),
            "(b,10,m) [1,5,2] | (2,9) [-1,2,3] | (9) [0,7,1] | (6,2) [0,3,3] | (3) [0,3,9] | (3) [0,0,1]", Gives::Same),

        ROW(narrow, narrow(x, s[0], s[1], s[2]), sliced(x, s[0], s[1], s[2]),
            "(b,4,m) [1,1,2] | (5) [0,5,0] | (2,3) [-1,0,3]", Gives::Same),
        ROW(slice, x.slice(s[0], s[1], s[2], s[3]), sliced(x, s[0], s[1], (s[2] - s[1] + s[3] - 1) / s[3], s[3]),
            "(b,6,m) [1,1,6,2] | (7) [0,0,7,3] | (2,3) [1,2,2,1]", Gives::Same),
        ROW(slice_axis0, slice_axis0(x, 1), EACH(x.shape.without(0), x[i.inserted(0, 1)]), "(3,m,n) | (2)",
            Gives::Same),
        ROW(split, split(x, 2, 1)[static_cast<std::size_t>(s[0])], sliced(x, 1, 2 * s[0], s[1]),
            "(b,5,m) [1,2] | (2,5) [2,1]", Gives::Same),
        ROW(split, split(x, {1, 0, 4}, -2)[2], sliced(x, 1, 1, 4), "(b,5,m)", Gives::Same),
        ROW(chunk, chunk(x, s[0], 1).back(), sliced(x, 1, s[1], s[2]),
            "(b,5,m) [2,3,2] | (2,6) [4,4,2] | (2,0) [3,0,0]", Gives::Same),
        ROW(select, select(x, s[0], -2), selected(x, s[0], 1), "(b,3,m) [1] | (3) [-1]", Gives::Same),
        ROW(unbind, unbind(x, s[0])[1], selected(x, s[0], 1), "(b,3,m) [1] | (2) [0]", Gives::Same),
        ROW(pad, pad(x, s[0], s[1], s[2], 1), padded(x, s[0], s[1], s[2], 1),
            "(b,m,n) [1,2,1] | (3,2) [0,-1,1] | (4) [-1,1,-2]", Gives::Same),
        ROW(tril, tril(x, s[0]), lower_part(x, s[0]), triangles, Gives::Same),
        ROW(triu, triu(x, s[0]), upper_part(x, s[0]), triangles, Gives::Same),
        ROW(diagonal, diagonal(x), diagonal_of(x), "(b,m,n) | (4,2)", Gives::Same),
        ROW(diag_embed, diag_embed(x), EACH(x.shape.inserted(-1, x.shape[-1]), i[-1] == i[-2] ? x[i.without(-1)] : 0),
            "(b,m) | (4)", Gives::Same),
        ROW(diagonal, diagonal(x, s[0], s[1], s[2]), diagonal_of(x, s[0], s[1], s[2]),
            "(m,b,n) [1,0,2] | (4,3) [-2,0,1] | (2,3,4) [-1,2,1] | (3,3) [0,1,0] | (3,3) [5,0,1]", Gives::Same),
        ROW(diag_embed, diag_embed(x, s[0]), on_diagonal(x, s[0]), "(b,m) [1] | (3) [-2]", Gives::Same),
        ROW(diag_embed, diag_embed(x, 1, 2, 0), permuted(on_diagonal(x, 1), {2, 0, 1}), "(2,3)", Gives::Same),
        ROW(diag, diag(x, -1), x.rank() == 1 ? on_diagonal(x, -1) : diagonal_of(x, -1, 0, 1), "(m) | (3,4)",
            Gives::Same),
        ROW(trace, trace(x), reduced(sum_of, diagonal_of(x), -1), "(b,m,n) | (3,3)", Gives::Total),

        ROW(pad, pad(x, s[0], s[1], s[2], PadMode::Reflect), extended(x, s[0], s[1], s[2], PadMode::Reflect), margins,
            Gives::Same),
        ROW(pad, pad(x, s[0], s[1], s[2], PadMode::Replicate), extended(x, s[0], s[1], s[2], PadMode::Replicate),
            margins, Gives::Same),
        ROW(pad, pad(x, s[0], s[1], s[2], PadMode::Circular), extended(x, s[0], s[1], s[2], PadMode::Circular),
            "(b,4,m) [1,2,4] | (5) [0,0,1]", Gives::Same),
        ROW(tile, tile(x, s), tiled(x, s), "(m,n) [2,1,3] | (2,3,2) [2,2] | () [3] | (2) [0] | (2) []", Gives::Same),
        ROW(repeat_interleave, repeat_interleave(x, s[0], s[1]), interleaved(x, static_cast<double>(s[0]), s[1]),
            "(b,m,n) [3,1] | (2,3) [2,-1] | (3) [0,0]", Gives::Same),
        // Adding false makes the counts depend on the input, as those that a program computes do.
        ROW(repeat_interleave, repeat_interleave(x, tensor({2, 0, 1, 3}).on(x.device()) + x.ne(x).any(), s[0]),
            interleaved(x, Array(tensor({2, 0, 1, 3})), s[0]), "(b,4,m) [1] | (2,4) [-1]", Gives::Same,
            falls_back | shape_from_values),
        ROW(roll, roll(x, s[0], s[1]), rolled(x, s[0], s[1]), "(b,n,m) [-5,1] | (2,3) [1,-1] | (3) [6,0]", Gives::Same),
        ROW(roll, roll(x, 2), reshaped(rolled(reshaped(x, x.shape.numel()), 2, 0), x.shape), "(m,n) | ()", Gives::Same),
        ROW(roll, roll(x, {1, -1}, {0, 1}), rolled(rolled(x, 1, 0), -1, 1), "(3,4)", Gives::Same),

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
