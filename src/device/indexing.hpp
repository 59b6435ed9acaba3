// gather, scatter and scatter-add on a device. The indices are I32 or I64, and in range.
#pragma once

#include "../ops/indexing.hpp"
#include "../ops/operators.hpp"
#include "fallback.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail {
namespace gpu {

/// Adds the loops along the axes of the indices, but for `except`. The first or the second tensor is the indexed one,
/// and does not move along `axis`.
inline void add_index_loops(Space& space, const Tensor (&tensors)[3], int indexed, int axis, int except) {
    const int fixed = space.loop_count;
    const Shape& shape = shape_of(tensors[2]);
    for (int along = shape.rank() - 1; along >= 0; --along) {
        vulkan::Loop loop{shape[along]};
        for (int i = 0; i < 3; ++i)
            if (i != indexed || along != axis)
                loop.strides[i] = body(tensors[i]).strides[along] * units_of(body(tensors[i]).dtype);
        if (along != except) space.add_or_merge(loop, fixed);
    }
}

inline Index unit_stride(const Tensor& x, int axis) { return body(x).strides[axis] * units_of(body(x).dtype); }

/// The constants of shaders/indexed.comp.
enum class IndexedTask : std::uint8_t { Gather, Add, Write };

/// The most values that one invocation of a scatter goes through.
inline constexpr Index longest_scatter_run = 4096;

NABLA_LAZY void run_scatter(IndexedTask task, const Tensor& total, const Tensor& positions, const Tensor& source,
                            int axis) {
    Space space{{written(total), read(source), read(positions)}, {}};
    space.add({shape_of(total)[axis], {unit_stride(total, axis), 0, 0}});
    space.add(
        {shape_of(positions)[axis], {0, unit_stride(source, axis), unit_stride(positions, axis)}, longest_scatter_run});
    add_index_loops(space, {total, source, positions}, 0, axis, axis);
    space.for_pieces(2, 6, [&](const Space& piece) {
        const vulkan::Loop &window = piece.loops[0], &run = piece.loops[1];
        constexpr Index enough_invocations = 1 << 14;
        const Index lines = piece.points(2),
                    band =
                        divide_up(window.extent, std::min(divide_up(enough_invocations, lines), run.extent / 16 + 1));
        const Index invocations = lines * divide_up(window.extent, band);
        Parameters parameters = strided_parameters(piece, 2, invocations);
        parameters.add(window.origin, window.extent, window.strides[0], run.extent, run.strides[1], run.strides[2]);
        piece.dispatch_each(Shader(spirv::indexed, task, body(total).dtype), parameters, invocations, run.extent);
    });
}

template <class>
void scatter_into(const Tensor& total, const Tensor& indices, const Tensor& values, int axis) {
    const Device device = common_device(total, indices, values);
    if (body(total).dtype != DType::F32 || !body(total).segment || shape_of(total)[axis] > Index{1} << 30) {
        count_fallback(device);
        const Tensor sums = detail::copy_of(on_host(total), body(total).dtype);
        detail::scatter_into(sums, cast(on_host(indices), DType::I64), on_host(values), axis);
        return detail::overwrite(total, sums);
    }
    const Tensor source = cast(placed(values, device), DType::F32), positions = placed(indices, device);
    const Index count = shape_of(indices)[axis];
    // Many values may land on one element, so halves are summed apart.
    if (count > longest_scatter_run && shape_of(indices).numel() >= shape_of(total).numel()) {
        for (const auto& [first, length] : {std::pair<Index, Index>(0, count / 2), {count / 2, count - count / 2}}) {
            const Tensor half = filled(shape_of(total), 0, DType::F32, device);
            gpu::scatter_into(half, positions.narrow(axis, first, length), source.narrow(axis, first, length), axis);
            map_into<op::Add>(total, total, half);
        }
        return;
    }
    run_scatter(IndexedTask::Add, total, positions, source, axis);
}

template <class>
void scatter_over(const Tensor& target, const Tensor& indices, const Tensor& values, int axis) {
    const Device device = device_of(target);
    if (shape_of(target)[axis] > Index{1} << 30) {
        count_fallback(device);
        const Tensor copy = on_host(target);
        detail::scatter_over(copy, on_host(indices), on_host(values), axis);
        return detail::overwrite(target, copy);
    }
    run_scatter(IndexedTask::Write, target, placed(indices, device), placed(values, device), axis);
}

} // namespace gpu

template <class>
bool Gather::eval_on_device(Attributes a, const Tensor& x, const Tensor& indices, const Tensor& y) {
    using namespace gpu;
    const Device device = device_of(y);
    const int axis = a.axis;
    if (shape_of(x)[axis] > Index{1} << 30) return false;
    const Tensor source = placed(x, device), positions = placed(indices, device);
    Space space{{written(y), read(source), read(positions)}, {}};
    space.add({shape_of(x)[axis], {0, unit_stride(source, axis), 0}});
    add_index_loops(space, {y, source, positions}, 1, axis, -1);
    space.for_pieces(1, 5, [&](const Space& piece) {
        const vulkan::Loop& window = piece.loops[0];
        Parameters parameters = strided_parameters(piece, 1, piece.points(1));
        parameters.add(window.origin, window.extent, window.strides[1]);
        piece.dispatch_each(Shader(spirv::indexed, IndexedTask::Gather, body(x).dtype), parameters, piece.points(1));
    });
    body(y).segment->bound = body(source).segment->bound;
    return true;
}

template <class>
bool OneHot::eval_on_device(Attributes a, const Tensor& labels, const Tensor& y) {
    if (!is_known_below(labels, a.classes) || shape_of(labels).numel() == 0) return false;
    const Tensor positions = dense(labels, DType::I64).unsqueeze(-1);
    const Tensor ones = body(y).dtype == DType::F32 ? y : uninitialized(shape_of(y), DType::F32, device_of(y));
    overwrite(ones, Tensor::zeros({}));
    gpu::scatter_into(ones, positions, filled(shape_of(positions), 1, DType::F32, device_of(y)),
                      shape_of(labels).rank());
    if (body(y).dtype != DType::F32) overwrite(y, ones);
    return true;
}

} // namespace nabla::detail
#endif
