// Reductions on a device.
#pragma once

#include "../ops/search.hpp"
#include "../ops/sums.hpp"
#include "fallback.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// The constants of shaders/reduce.comp.
enum class ReducePass : std::uint8_t {
    OfValues,
    OfSquares,
    Multiply,
    Maximum,
    Minimum,
    Binade, ///< the largest magnitude, rounded down to a power of two
    FirstMatch,
    First,
};

/// How many invocations share a row. Where the rows are `interleaved` in memory, neighbouring invocations take
/// neighbouring rows.
constexpr Index lanes_for(Index length, bool interleaved = false) {
    if (interleaved) return length > 32 ? 4 : 1;
    if (length <= 16) return 1;
    return length <= 128 ? 8 : length <= 1024 ? 32 : vulkan::group_size;
}

/// A shader that includes lanes.glsl.
template <class Plain, class BySubgroups, class... Constants>
Shader lanes_shader(const Space& space, const Plain& plain, const BySubgroups& by_subgroups, Constants... constants) {
    return space.gpu().connection.limits.has_subgroups ? Shader(by_subgroups, constants...)
                                                       : Shader(plain, constants...);
}

/// What goes into a pass or comes out of it. shaders/reduce.comp says what the companions are.
struct Partials {
    Tensor values;
    Tensor companions = {};
};

/// `x` is contiguous F32 and not empty, and a shader can reach from one row to the next. The result has shape (outer,
/// inner). For FirstMatch it holds, as I32, the first positions of the companions or of NaN. Unless this axis
/// `is_last`, a sum or a product is left unfinished, with its companions. The result is written to `into`, if that is
/// given.
NABLA_LAZY Partials reduce_axis(ReducePass reducer, const Partials& x, const AxisSplit& split, bool is_last = true,
                                Index divisor = 1, const Tensor& into = {}) {
    const Device device = device_of(x.values);
    const Index inner = split.inner;
    const bool interleaved = inner >= 16;
    const Index lanes = lanes_for(split.length, interleaved);
    Index chunk = std::min(64 * lanes, split.length);
    while (chunk > 2 && !can_reach(device, (chunk - 1) * inner + 1)) chunk = divide_up(chunk, 2);
    const Index chunks = divide_up(split.length, chunk), reach = (chunk - 1) * inner + 1;

    const Shape shape{split.outer, chunks * inner};
    Partials results{chunks == 1 && into.defined()
                         ? into
                         : allocate(shape, reducer >= ReducePass::FirstMatch ? DType::I32 : DType::F32, device)};
    if (reducer <= ReducePass::Multiply && (chunks > 1 || !is_last))
        results.companions = allocate(shape, DType::F32, device);
    const bool matches = reducer == ReducePass::FirstMatch; // then there is one companion for each whole row
    Space space{{written(results.values), read(x.values, reach), read(x.companions, matches ? 1 : reach),
                 written(results.companions)},
                {}};
    space.add({inner, {1, 1, 1, 1}});
    space.add({chunks, {inner, chunk * inner, matches ? 0 : chunk * inner, inner}});
    space.add({split.outer, {shape[1], split.length * inner, matches ? inner : split.length * inner, shape[1]}});
    space.for_pieces(0, 3, [&](const Space& piece) {
        Parameters parameters;
        piece.add_offsets(parameters);
        piece.add_strides(parameters, 2);
        parameters.add(piece.loops[2].extent, piece.loops[1].extent, piece.loops[0].extent, inner);
        const Index first_chunk = piece.loops[1].origin;
        parameters.add(chunk, first_chunk * chunk,
                       std::min(split.length - first_chunk * chunk, piece.loops[1].extent * chunk));
        parameters.add(x.companions.defined(), results.companions.defined(), static_cast<double>(divisor));
        piece.dispatch_each(lanes_shader(piece, spirv::reduce, spirv::reduce_by_subgroups, reducer, lanes, interleaved),
                            parameters, piece.points() * lanes, 1 + divide_up(chunk, lanes));
    });
    if (chunks == 1) return results;
    if (reducer == ReducePass::OfSquares) reducer = ReducePass::OfValues;
    return reduce_axis(matches ? ReducePass::First : reducer, results, {split.outer, chunks, inner}, is_last, divisor,
                       into);
}

template <class Reducer>
constexpr std::optional<ReducePass> pass_for() {
    if (std::is_same_v<Reducer, SumReducer>) return ReducePass::OfValues;
    if (std::is_same_v<Reducer, SquareSumReducer>) return ReducePass::OfSquares;
    if (std::is_same_v<Reducer, ProductReducer>) return ReducePass::Multiply;
    if (std::is_same_v<Reducer, MaxReducer>) return ReducePass::Maximum;
    if (std::is_same_v<Reducer, MinReducer>) return ReducePass::Minimum;
    return {};
}

/// One `reduce_axis` for each run of neighbouring reduced axes, from the last. A sum is divided by `divisor`.
NABLA_LAZY void reduce_runs_into(ReducePass pass, const Tensor& y, const Tensor& x, const Reduction& reduction,
                                 Index divisor = 1) {
    Partials partials{dense(x, DType::F32)};
    Shape shape = shape_of(x);
    int first = 0;
    while (first < shape.rank() && !reduction.reduces(first)) ++first;
    if (first == shape.rank()) // each element stands alone
        reduce_axis(pass, partials, {shape.numel(), 1, 1}, true, divisor, y);
    for (int end = shape.rank(); end > first; --end) {
        int begin = end;
        while (begin > 0 && reduction.reduces(begin - 1)) --begin;
        if (begin == end) continue;
        AxisSplit split = split_at(shape, begin, end);
        if (!can_reach(device_of(x), split.inner + 1)) { // the reduced axis must then come last
            for (Tensor* const each : {&partials.values, &partials.companions})
                if (each->defined())
                    *each = dense(reshaped(*each, {split.outer, split.length, split.inner}).transpose(), DType::F32);
            split = {split.outer * split.inner, split.length, 1};
        }
        partials = reduce_axis(pass, partials, split, begin == first, divisor, begin == first ? y : Tensor());
        if (pass == ReducePass::OfSquares) pass = ReducePass::OfValues;
        for (; end > begin + 1; --end) shape = shape.with(end - 1, 1);
        shape = shape.with(begin, 1);
    }
}

NABLA_LAZY Tensor reduce_runs(ReducePass pass, const Tensor& x, const Reduction& reduction, Index divisor = 1) {
    Tensor y = allocate(reduction.output(), DType::F32, device_of(x));
    reduce_runs_into(pass, y, x, reduction, divisor);
    return y;
}

template <class Reducer>
void reduce_into(const Tensor& y, const Tensor& x, const Reduction& reduction, DType compute) {
    constexpr std::optional<ReducePass> pass = pass_for<Reducer>();
    if (pass && compute == DType::F32 && body(y).dtype == DType::F32 && shape_of(x).numel() > 0)
        return reduce_runs_into(*pass, y, x, reduction);
    fill_from(y, reduce_as<Reducer>(fall_back(x), reduction, compute, body(y).dtype));
}

template <class>
void average_into(const Tensor& y, const Tensor& x, const Reduction& reduction) {
    if (body(y).dtype == DType::F32 && shape_of(x).numel() > 0)
        return reduce_runs_into(ReducePass::OfValues, y, x, reduction, reduction.count());
    fill_from(y, means_of(fall_back(x), reduction));
}

} // namespace gpu

template <class Reducer>
bool Locating<Reducer>::eval_on_device(Attributes a, const Tensor& x, const Tensor& y) {
    if (compute_type(body(x).dtype) != DType::F32 || shape_of(x).numel() == 0) return false;
    const int rank = shape_of(x).rank(), axis = resolve_axis_or_scalar(a.axis, rank);
    const AxisSplit split = rank == 0 ? AxisSplit{1, 1, 1} : split_at(shape_of(x), axis, axis + 1);
    if (split.length > Index{1} << 30 || !gpu::can_reach(device_of(x), split.inner + 1)) return false;
    const Tensor values = dense(x, DType::F32);
    const Tensor extremes = gpu::reduce_axis(*gpu::pass_for<Reducer>(), {values}, split).values;
    const Tensor positions = gpu::reduce_axis(gpu::ReducePass::FirstMatch, {values, extremes}, split).values;
    body(positions).segment->bound = split.length;
    fill_from(y, reshaped(positions, shape_of(y)));
    return true;
}

} // namespace nabla::detail
#endif
