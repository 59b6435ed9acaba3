// Copies and elementwise operations on a device.
#pragma once

#include "../tensor/elementwise.hpp"
#include "fallback.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

/// Stands for the dtype of an operand that travels in the parameters.
inline constexpr int number_code = 15;

/// vulkan/shaders/map.comp is compiled in two halves, of which the second starts at the operation with this number.
inline constexpr int first_further_case = 58;

/// The loops over the elements of the first tensor, to whose shape the others broadcast.
inline Space elementwise_space(const Tensor (&tensors)[vulkan::binding_count]) {
    const Shape& shape = shape_of(tensors[0]);
    Space space{{written(tensors[0]), read(tensors[1]), read(tensors[2]), read(tensors[3])}, {}};
    Strides strides[vulkan::binding_count];
    for (std::size_t i = 0; i < std::size(tensors); ++i)
        if (tensors[i].defined()) strides[i] = broadcast_strides(shape_of(tensors[i]), body(tensors[i]).strides, shape);
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        vulkan::Loop loop{shape[axis]};
        for (std::size_t i = 0; i < std::size(tensors); ++i)
            if (tensors[i].defined()) loop.strides[i] = strides[i][axis] * units_of(body(tensors[i]).dtype);
        space.add_or_merge(loop);
    }
    return space;
}

/// A single number on the CPU needs no transfer.
inline bool is_host_number(const Tensor& x) { return !body(x).segment && shape_of(x).numel() == 1; }

/// The loop along which an operand's elements lie closest together, without being the same ones.
inline int innermost_loop(const Space& space, std::uint32_t binding) {
    const auto step = [&](int loop) { return std::abs(space.loops[loop].strides[binding]); };
    int found = 0;
    for (int loop = 1; loop < space.loop_count; ++loop)
        if (step(loop) != 0 && step(loop) < step(found)) found = loop;
    return found;
}

/// Copies in squares, if the target and the source run along different loops. False, with nothing done, if they do not.
inline bool copy_transposed(Space space, Index words) {
    constexpr Index side = 32, shortest = 8;
    std::swap(space.loops[0], space.loops[innermost_loop(space, 0)]);
    const int along = innermost_loop(space, 1);
    if (along == 0 || std::min(space.loops[0].extent, space.loops[along].extent) < shortest) return false;
    std::swap(space.loops[1], space.loops[along]);
    space.for_pieces(2, 4, [&](const Space& piece) {
        const Index squares =
            divide_up(piece.loops[0].extent, side) * divide_up(piece.loops[1].extent, side) * piece.points(2);
        piece.dispatch(Shader(spirv::transpose, words), strided_parameters(piece, 0, 0), squares,
                       side * side * vulkan::element_work);
    });
    return true;
}

template <class>
void overwrite(const Tensor& target, const Tensor& source) {
    const DType to = body(target).dtype, from = body(source).dtype;
    const Device device = device_of(target);
    if (device.is_cpu()) return detail::overwrite(target, on_host(source));
    const bool rounds_twice = size_of(to) == 2 && (from == DType::I32 || from == DType::I64);
    const bool shader_converts = from == to || (from != DType::F64 && to != DType::F64 && !rounds_twice);
    std::uint32_t number[2] = {};
    Tensor resident;
    if (is_host_number(source)) {
        broadcast_strides(shape_of(source), body(source).strides, shape_of(target)); // checks the shape
        std::memcpy(number, body(cast(cast(source, to), stored_type(to))).data, to_size(stored_size(to)));
    } else if (shader_converts) {
        resident = placed(source, device);
    } else {
        count_fallback(device);
        resident = placed(cast(on_host(source), to), device);
    }
    const int source_code = resident.defined() ? static_cast<int>(body(resident).dtype) : number_code;
    const Space space = elementwise_space({target, resident});
    if (source_code == static_cast<int>(to) && !is_narrow(to) && copy_transposed(space, units_of(to))) return;
    space.for_pieces(0, 4, [&](const Space& piece) {
        Parameters parameters = strided_parameters(piece, 0, piece.points());
        piece.dispatch_each(Shader(spirv::copy), parameters.add(to, source_code, number[0], number[1]), piece.points());
    });
}

template <class>
void fill_from(const Tensor& fresh, const Tensor& x) {
    if (device_of(x) != device_of(fresh)) return transfer(fresh, x);
    overwrite(fresh, x);
    if (const Index bound = body(x).segment->bound; holds_whole_numbers(body(fresh).dtype, 0, bound - 1))
        body(fresh).segment->bound = bound;
}

/// Whether F32 holds every value that this operand may have.
inline bool is_small_and_whole(const Operand& operand) {
    constexpr Index limit = Index{1} << 24;
    if (!operand.tensor) return operand.number.as<Index>() > -limit && operand.number.as<Index>() < limit;
    return size_of(body(*operand.tensor).dtype) == 1 || is_known_below(*operand.tensor, limit);
}

inline bool has_shader(const MapOp& op, const MapTypes& types, const Operand* operands) {
    const Operand* const end = operands + op.arity;
    if (op.shader_case == 0 || std::any_of(operands, end, [](const Operand& x) {
            return x.tensor && !are_single(*x.tensor) && !is_host_number(*x.tensor);
        }))
        return false;
    if (types.compute == DType::F32) return types.result == DType::F32 || types.result == DType::Bool;
    return types.compute == DType::I64 && types.result == DType::Bool && std::all_of(operands, end, is_small_and_whole);
}

/// Whether all of a piece can be read and written four floats at a time, but for a tail of its only loop.
inline bool is_in_quads(const Space& piece, const Tensor (&tensors)[vulkan::binding_count]) {
    if (piece.loops[0].extent < 4 || (piece.loops[0].extent % 4 != 0 && piece.loop_count > 1)) return false;
    for (std::uint32_t i = 0; i < vulkan::binding_count; ++i) {
        if (i > 0 && piece.loops[0].strides[i] == 0) continue;
        if (piece.loops[0].strides[i] != 1 || body(tensors[i]).dtype != DType::F32 || piece.offset(i) % 4 != 0)
            return false;
        for (int loop = 1; loop < piece.loop_count; ++loop)
            if (piece.loops[loop].strides[i] % 4 != 0) return false;
    }
    return true;
}

template <class>
bool eval_map(const Application& a) {
    const MapOp& op = map_op_of(a);
    const MapTypes types = map_types(a);
    const Operand* const operands = a.inputs.operands;
    const Tensor& output = a.outputs[0];
    const Device device = device_of(output);
    if (device.is_cpu() || body(output).dtype != types.result || !has_shader(op, types, operands)) return false;
    if (op.check) op.check(operands, types.result);
    Tensor tensors[vulkan::binding_count] = {output};
    float numbers[max_arity] = {};
    bool reads_narrow = false;
    auto codes = static_cast<std::uint32_t>(types.result);
    for (int i = 0; i < max_arity; ++i) {
        const Tensor* const x = i < op.arity ? operands[i].tensor : nullptr;
        if (x && !is_host_number(*x)) tensors[i + 1] = placed(*x, device);
        else if (x) numbers[i] = *elements<float>(cast(*x, DType::F32));
        else if (i < op.arity)
            numbers[i] = types.numbers == types.compute ? operands[i].number.as<float>()
                                                        : rounded_to(types.numbers, operands[i].number);
        const int code = tensors[i + 1].defined() ? static_cast<int>(body(*x).dtype) : number_code;
        reads_narrow |= tensors[i + 1].defined() && is_narrow(body(*x).dtype);
        codes |= static_cast<std::uint32_t>(code) << (8 * (i + 1));
    }
    const auto run = [&](const Space& piece, bool by_quads) {
        Parameters parameters = strided_parameters(piece, 0, piece.points());
        parameters.add(codes, numbers[0], numbers[1], numbers[2]);
        const Shader shader = op.shader_case < first_further_case
                                  ? Shader(spirv::map, op.shader_case, by_quads, reads_narrow)
                                  : Shader(spirv::further_map, op.shader_case, by_quads, reads_narrow);
        piece.dispatch_each(shader, parameters, piece.points(), (by_quads ? 4 : 1) * divide_up(op.cost + 1, 4));
    };
    elementwise_space(tensors).for_pieces(0, 4, [&](const Space& piece) {
        if (!is_in_quads(piece, tensors)) return run(piece, false);
        const Index extent = piece.loops[0].extent, tail = extent % 4;
        Space quads = piece;
        quads.loops[0].extent = extent / 4;
        for (std::uint32_t i = 0; i < vulkan::binding_count; ++i)
            if ((quads.loops[0].strides[i] *= 4) != 0) quads.places[i].reach = 4;
        run(quads, true);
        if (tail > 0) run(piece.part(0, extent - tail, tail), false);
    });
    return true;
}

} // namespace nabla::detail::gpu
#endif
