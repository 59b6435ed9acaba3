// A sum or product may leave the range of its dtype on the way to a result that is inside it. The kernels do not slow
// down for that: the few results that it may have spoiled are computed again, one element after another.
#pragma once

#include "reduction.hpp"

namespace nabla::detail {

/// Replaces each of the contiguous float `results` that `Total::doubts`. A copy of `start` is given all the elements of
/// that result as doubles, through `add(values, count)`, and then asked for its `value()`.
template <class Total>
NABLA_COLD void recompute(const Tensor& results, const Tensor& x, const Reduction& reduction, const Total& start) {
    if (shape_of(x).numel() == 0) return;
    const Shape kept = reduction.keeping().output();
    Dims extents;
    for (int axis = 0; axis < kept.rank(); ++axis)
        extents.push_back(reduction.reduces(axis) ? reduction.input().begin()[axis] : 1);
    const View source = view_of(x);
    const TileCopy read = tile_reader(DType::F64, source.dtype);
    constexpr Index capacity = is_compact ? 16 : 256;
    Grid grid(extents, &source, 1); // over the elements of the first result
    const Index tiles = grid.cut(std::max<Index>(capacity / grid.columns(), 1), capacity);

    const auto value_at = [&](Index number) {
        const Index bytes = strided_offset(number, kept, body(x).strides) * size_of(source.dtype);
        Total total = start;
        grid.walk(0, tiles, [&](const Tile* tile, Index rows, Index columns) {
            double values[capacity];
            read({reinterpret_cast<char*>(values), columns, 1},
                 {tile->data + bytes, tile->row_stride, tile->column_stride}, rows, columns);
            total.add(values, rows * columns);
        });
        return total.value();
    };
    with_float_type(body(results).dtype, [&](auto type) {
        auto* const result = elements<decltype(type)>(results);
        for (Index i = 0; i < kept.numel(); ++i)
            if (Total::doubts(result[i])) result[i] = static_cast<decltype(type)>(value_at(i));
    });
}

} // namespace nabla::detail
