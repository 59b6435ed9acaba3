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

inline Array overwritten(Array x, const Array& indices, const Array& values, Int axis) {
    for (const Dims& i : positions(indices.shape)) x[i.with(axis, wrapped(indices[i], x.shape[axis]))] = values[i];
    return x;
}

/// The settings are the axis, the mode, and whether an element's own value counts.
inline Array scatter_reduced(Array x, const Array& indices, const Array& values, const Dims& s) {
    const auto mode = static_cast<ScatterMode>(s[1]);
    Array counts(x.shape, static_cast<double>(s[2]));
    for (const Dims& i : positions(indices.shape)) {
        const Dims target = i.with(s[0], wrapped(indices[i], x.shape[s[0]]));
        double& total = x[target];
        if (counts[target]++ == 0) total = values[i];
        else if (mode == ScatterMode::Product) total *= values[i];
        else if (mode == ScatterMode::Max) total = std::max(total, values[i]);
        else if (mode == ScatterMode::Min) total = std::min(total, values[i]);
        else total += values[i];
    }
    return mode == ScatterMode::Mean ? EACH(x.shape, x[i] / std::max(counts[i], 1.0)) : x;
}

/// A row for each element that is not 0, with its position.
inline Array nonzero_positions(const Array& x) {
    std::vector<Dims> found;
    for (const Dims& i : positions(x.shape))
        if (x[i] != 0) found.push_back(i);
    return EACH(Shape(found.size(), x.rank()), found[static_cast<std::size_t>(i[0])][i[1]]);
}

/// `x[mask]`, for a mask over the first axes.
inline Array chosen(const Array& x, const Array& mask) {
    const Array found = nonzero_positions(mask);
    Dims shape = x.shape;
    for (int axis = 0; axis < mask.rank(); ++axis) shape = shape.without(0);
    return tabulated(shape.inserted(0, found.shape[0]), [&](const Dims& i) {
        Dims position = i.without(0);
        for (int axis = 0; axis < mask.rank(); ++axis)
            position = position.inserted(axis, static_cast<Int>(found[{i[0], axis}]));
        return x[position];
    });
}

/// `x[first, :, last]`
inline Array picked_apart(const Array& x, const Array& first, const Array& last) {
    return EACH(common_shape(first.shape, last.shape).inserted(-1, x.shape[1]),
                x[{wrapped(first[i.without(-1)], x.shape[0]), i[-1], wrapped(last[i.without(-1)], x.shape[2])}]);
}

/// The place of each element of `x` in its `values`.
inline Array places_in(const Array& x) { return EACH(x.shape, x.offset(i)); }

/// `x` with `values` written, in order, to the `places` that some way of reading picks from `places_in(x)`.
inline Array assigned(Array x, const Array& places, const Array& values) {
    for (const Dims& i : positions(places.shape)) x.values[static_cast<std::size_t>(places[i])] = values[i];
    return x;
}

/// A result with the values of `x`, after `set`. It is wide enough for the values, which would else be rounded.
template <class X, class... Indices>
X after_set(const X& x, const X& values, const Indices&... indices) {
    X y = x.dtype(detail::promote(x.dtype(), values.dtype())).clone();
    y.set({indices...}, values);
    return y;
}

inline std::vector<Row> indexing_rows() {
    static constexpr Row rows[] = {
        ROW(operator[], x[-1], EACH(x.shape.without(0), x[i.inserted(0, 2)]), "(3,n)", Gives::Same),
        ROW(operator(), x(-2, Slice(1, -1), new_axis, ellipsis, Slice({}, {}, -2)),
            EACH(Shape(2, 1, x.shape[2], 3), x[{1, i[0] + 1, i[2], 4 - 2 * i[3]}]), "(3,4,b,5)", Gives::Same),
        ROW(operator[], x[y], taken(x, y, 0), "(4,n) index4(b,m) | (3) below3()", Gives::Same),
        // The second case has more indices than elements to choose from, and the others have fewer.
        ROW(operator(), x(y, Slice(), z), picked_apart(x, y, z),
            "(3,b,4) index3(m,1) index4(2) | (2,3,2) below2(7) index2(7) | (3,2,4) below3() below4(n)", Gives::Same,
            falls_back),
        ROW(operator[], x[y], chosen(x, y), "(m,n,b) mask(m,n) | (k) mask(k) | (2) mask()", Gives::Same,
            falls_back | shape_from_values),
        ROW(set, after_set(x, y, 1, Slice(3, 0, -2)),
            assigned(x, EACH(Shape(2, x.shape[2]), x.offset({1, 3 - 2 * i[0], i[1]})), y),
            "(3,4,m) (m) | (2,5,3) (2,1) | (2,4,1) ()", Gives::Same),
        ROW(set, after_set(x, z, Slice(), y), assigned(x, taken(places_in(x), y, 1), z),
            "(b,3,n) index3(k) (k,n) | (2,4) below4(3,m) (2,1,m) | (2,3,9) index3(4) ()", Gives::Same),
        ROW(set, after_set(x, u, y, Slice(), z), assigned(x, picked_apart(places_in(x), y, z), u),
            "(3,b,4) index3(m,1) index4(2) (2,b) | (2,3,2) below2(7) index2(7) (7,3)", Gives::Same, falls_back),
        ROW(set, after_set(x, z, y), assigned(x, chosen(places_in(x), y), z), "(m,n,b) mask(m,n) () | (k) mask(k) (1)",
            Gives::Same),
        ROW(set, after_set(x, z, -1, y), assigned(x, chosen(reshaped(sliced(places_in(x), 0, 1, 1), {5, 3}), y), z),
            "(2,5,3) mask(5) (3)", Gives::Same, falls_back | shape_from_values),
        ROW(set, after_set(x, z, -1, y), assigned(x, chosen(reshaped(sliced(places_in(x), 0, 1, 1), {5, 3}), y), z),
            "(2,5,3) mask(5) () | (2,5,3) mask(5,3) ()", Gives::Same),
        ROW(masked_fill, masked_fill(x, y, 1), x * (1 - y) + y, "(b,m,n) mask(m,1) | () mask(3)", Gives::Same),
        ROW(masked_select, masked_select(x, y), chosen(x + 0 * y, y + 0 * x), "(m,1) mask(b,1,n) | () mask()",
            Gives::Same, falls_back | shape_from_values),
        ROW(nonzero, nonzero(x), nonzero_positions(x), "whole(b,m,n) | whole(41) | whole()", Gives::Positions,
            falls_back | shape_from_values),
        ROW(count_nonzero, count_nonzero(x), Array({1}, static_cast<double>(nonzero_positions(x).shape[0])),
            "whole(m,n)", Gives::Positions, falls_back),
        ROW(count_nonzero, count_nonzero(x, 0), EACH(x.shape[1], (x[{0, i[0]}] != 0) + (x[{1, i[0]}] != 0)),
            "whole(2,n)", Gives::Positions, falls_back),
        ROW(full_like, full_like(x, 1), Array(x.shape, 1), "whole(m,n) | whole()", Gives::Same),
        ROW(meshgrid, meshgrid(x, y, z)[static_cast<std::size_t>(s[0])],
            EACH(Shape(y.shape[0], x.shape[0], z.shape[0]), s[0] == 0   ? x[i[1]]
                                                            : s[0] == 1 ? y[i[0]]
                                                                        : z[i[2]]),
            "(m) (n) (2) [0] | (2) (3) (4) [1] | (2) (3) (4) [2]", Gives::Same),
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
        ROW(index_add, index_add(x, y, z, 1), scattered(x, EACH(x.shape.with(1, y.shape[0]), y[i[1]]), z, 1),
            "(b,3,n) index3(k) (b,k,n) | (2,4) below4(3) (3)", Gives::Arithmetic),
        ROW(scatter, scatter(x, y, z, s[0]), overwritten(x, y, z, s[0]),
            "(b,3,n) index3(b,k,n) (b,k,n) [1] | (3,3) below3(m,2) (4,3) [0] | (4) index4(9) () [-1]", Gives::Same),
        ROW(scatter, scatter(x, y, 1, 0), overwritten(x, y, 1, 0), "(5,n) index5(2,n)", Gives::Same),
        ROW(scatter_reduce, scatter_reduce(x, y, z, s[0], static_cast<ScatterMode>(s[1]), s[2] != 0),
            scatter_reduced(x, y, z, s),
            "(b,3) index3(b,k) (b,k) [1,1,1] | (3,4) index3(m,2) (4,3) [0,3,1] | (4) index4(9) (9) [0,1,0] | "
            "(5) index5(7) (7) [0,3,0] | (5) index5(7) (7) [0,4,0] | (5) index5(7) (7) [0,4,1] | "
            "(2) index2(11) (11) [0,1,1]",
            Gives::Arithmetic, falls_back),
        ROW(scatter_reduce, scatter_reduce(x, y, z, 0, ScatterMode::Sum, false), scatter_reduced(x, y, z, {0, 0, 0}),
            "(5) index5(7) (7)", Gives::Arithmetic),
        ROW(scatter_reduce, scatter_reduce(x, y, z, s[0], ScatterMode::Mean, s[2] != 0), scatter_reduced(x, y, z, s),
            "(b,4) index4(b,k) (b,k) [1,2,0] | (3,2) below3(4,2) (4,2) [0,2,1]", Gives::Float),

        // Gradients of overlapping pieces must add up.
        ROW(operator[], x.transpose() + x[0] + x.diagonal() + x.flip(0) + x.take(y, 1),
            transposed(x) + sliced(x, 0, 0, 1) + diagonal_of(x) + sliced(x, 0, 2, 3, -1) + taken(x, y, 1),
            "(3,3) below3(3)", Gives::Arithmetic),
    };
    return {std::begin(rows), std::end(rows)};
}

} // namespace operations
