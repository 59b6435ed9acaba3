// Which instructions can become tiny steps, and which steps.
#pragma once

#include "../../nn/losses.hpp"
#include "../../nn/recurrent_sweep.hpp"
#include "../../ops/math.hpp"
#include "../../ops/trigonometry.hpp"
#include "checked.hpp"

namespace nabla::detail {

template <class = void>
class TinyLowering : public TinyChecked<> {
public:
    explicit TinyLowering(Trace& whole) : TinyChecked<>(whole) {}
    using Rule = void (TinyLowering::*)(const Instruction&);

    /// What writes the steps of an instruction, and their dtype. It is null if the instruction stays as it is.
    Rule rule_for(const Instruction& i, DType& dtype) const {
        bool all_steady = true, all_float = true, are_tiny = true, fits = true;
        dtype = DType::Bool;
        const auto look_at = [&](ValueId id, bool may_be_large) {
            if (id == no_value) return;
            const Body& x = body(trace[id]);
            if (dtype == DType::Bool) dtype = x.dtype;
            all_steady &= is_steady(id);
            all_float &= x.dtype != DType::Bool;
            are_tiny &= x.shape.numel() <= tiny_elements;
            fits &= (x.dtype == dtype || x.dtype == DType::Bool) && is_within_reach(id) &&
                    (x.shape.numel() <= tiny_elements || (may_be_large && is_steady(id) && x.shape.rank() == 2));
        };
        for (const Use& input : i.inputs) look_at(input.value, true);
        for (const ValueId output : i.outputs) look_at(output, false);
        if (!fits || all_steady || (dtype != DType::F32 && dtype != DType::F64)) return nullptr;

        const auto shape = [&](std::size_t input) -> const Shape& { return shape_of(trace[i.inputs[input].value]); };
        const auto suits = [&](std::size_t left, std::size_t right, Index columns) {
            const Index depth = shape(left)[-1];
            return is_tiny_product(shape(left).numel() / depth, depth, columns, is_steady(i.inputs[right].value));
        };
        if (all_float) {
            if (i.is<FullyConnected>()) return suits(0, 1, shape(1)[0]) ? &TinyLowering::fully_connected : nullptr;
            if (i.is<RecurrentSweep>()) {
                const Index rows = shape(3).numel() / shape(3)[-1], columns = shape(2)[0];
                const bool is_taken = suits(3, 2, columns) &&
                                      shape(0).numel() <= std::min(tiny_elements, 16 * rows * shape(0)[-1]) &&
                                      is_tiny_product(rows, shape(0)[-1], columns, is_steady(i.inputs[1].value));
                return is_taken ? &TinyLowering::recurrent : nullptr;
            }
            if (i.is<Matmul>()) {
                const Index depth = shape(0)[-1], rows = shape(0).numel() / depth, columns = shape(1).numel() / depth;
                const bool is_left_large = shape(0).numel() > tiny_elements && shape(1).rank() <= 2;
                const bool is_taken =
                    are_tiny || (is_left_large ? is_tiny_product(columns, depth, rows, true) : suits(0, 1, columns));
                return is_taken ? &TinyLowering::matmul : nullptr;
            }
            if (!are_tiny) return nullptr;
            if (i.is<FullyConnectedBackward>()) return &TinyLowering::fully_connected_backward;
            if (i.is<SumOver>() || i.is<MeanOver>()) return &TinyLowering::sum;
            if (i.is<MeanSquaredError>()) return shape(0) == shape(1) ? &TinyLowering::mean_squared_error : nullptr;
            if (i.is<Solve>() || i.is<SolveTriangular>() || i.is<Inverse>() || i.is<Cholesky>()) {
                const bool has_vectors_of_b =
                    i.is<SolveTriangular>() && i.attributes_as<SolveTriangular::Attributes>().is_vector;
                const bool is_one =
                    shape(0).rank() == 2 && shape(i.inputs.size() - 1).rank() <= (has_vectors_of_b ? 1 : 2);
                return is_one && shape(0)[0] <= tiny_matrix ? &TinyLowering::factor : nullptr;
            }
        }
        if (!are_tiny || i.outputs[0] == no_value) return nullptr;
        const bool gives_float = body(trace[i.outputs[0]]).dtype == dtype;
        if (i.primitive->is_elementwise) {
            const Typing typing = static_cast<const MapOp*>(i.primitive)->typing;
            const bool is_taken = typing == Typing::Selection ? gives_float && i.is_op<op::Where>()
                                                              : gives_float != (typing == Typing::Comparison);
            return is_taken ? &TinyLowering::elementwise : nullptr;
        }
        const bool only_moves = i.is<Copy>() || i.is<Reshape>() || i.is<Join>() || i.is<Embed>() || i.is<AddToPart>();
        return gives_float && only_moves ? &TinyLowering::rearrange : nullptr;
    }

private:
    /// The commonest operations are a part of the loop. Any other is a call of its kernel.
    TinyCode code_for(const MapOp& table) const {
        switch (table.id) {
        case op::Neg::names.number: return TinyCode::Neg;
        case op::Sqrt::names.number: return TinyCode::Sqrt;
        case op::Relu::names.number: return TinyCode::Relu;
        case op::Sigmoid::names.number: return TinyCode::Sigmoid;
        case op::Tanh::names.number: return TinyCode::Tanh;
        case op::Add::names.number: return TinyCode::Add;
        case op::Sub::names.number: return TinyCode::Sub;
        case op::Mul::names.number: return TinyCode::Mul;
        case op::Div::names.number: return TinyCode::Div;
        case op::Eq::names.number: return TinyCode::Eq;
        case op::Where::names.number: return TinyCode::Where;
        case op::Square::names.number: return TinyCode::Mul;
        case op::Sin::names.number: return writer.width > 1 ? TinyCode::Sin : TinyCode::Map;
        case op::Cos::names.number: return writer.width > 1 ? TinyCode::Cos : TinyCode::Map;
        default: return table.typing == Typing::Comparison ? TinyCode::Test : TinyCode::Map;
        }
    }

    void elementwise(const Instruction& i) {
        const MapOp& table = *static_cast<const MapOp*>(i.primitive);
        List<Places> operands;
        for (const Use& input : i.inputs) operands.push_back(places_of(input, output_shape(i)));
        if (i.is_op<op::Square>()) operands.push_back(operands[0]);
        const TinyCode code = code_for(table);
        const MapKernel kernel = code < TinyCode::Map ? nullptr : writer.dtype == DType::F32 ? table.f32 : table.f64;
        define(i.outputs[0], writer.map(code, output_shape(i), operands, kernel));
    }

    NABLA_COLD void rearrange(const Instruction& i) {
        const Tensor& y = trace[i.outputs[0]];
        if (i.is<Copy>() || i.is<Reshape>()) return define(i.outputs[0], places_of(i.inputs[0]));
        Places whole = i.is<Join>() ? repeated(to_size(shape_of(y).numel()), TinyPlace{})
                                    : places_of(i.inputs[i.is<Embed>() ? 1 : 0], shape_of(y));
        const auto put = [&](const Part& part, const Use& input) {
            const Spec spec = part.spec_in(y);
            const auto position = [&](std::size_t k) {
                return to_size(spec.offset + strided_offset(static_cast<Index>(k), spec.shape, spec.strides));
            };
            Places piece = places_of(input, spec.shape);
            if (i.is<AddToPart>()) {
                Places before = piece;
                for (std::size_t k = 0; k < piece.size(); ++k) before[k] = whole[position(k)];
                piece = writer.map(TinyCode::Add, spec.shape, {before, piece});
            }
            for (std::size_t k = 0; k < piece.size(); ++k) whole[position(k)] = piece[k];
        };
        Index start = 0;
        for (std::size_t k = 0; k < (i.is<Join>() ? i.inputs.size() : 1); ++k) {
            const Part part = i.is<Join>()    ? i.attributes_as<Join::Attributes>().part(static_cast<int>(k), start)
                              : i.is<Embed>() ? i.attributes_as<Embed::Attributes>().part
                                              : i.attributes_as<Part>();
            put(part, i.inputs[i.is<AddToPart>() ? 1 : k]);
            start += part.count;
        }
        define(i.outputs[0], std::move(whole));
    }

    NABLA_COLD void matmul(const Instruction& i) {
        const Shape &left = shape_at(i, 0), &right = shape_at(i, 1);
        const Index depth = left[-1], columns = right.rank() == 1 ? 1 : right[-1];
        if (right.rank() <= 2)
            return define(i.outputs[0], product(matrix_of(i.inputs[0], depth), matrix_of(i.inputs[1], columns)));
        const Index rows = left.rank() == 1 ? 1 : left[-2];
        const Shape batch = common_batch(trace[i.inputs[0].value], trace[i.inputs[1].value]);
        const auto item = [&](std::size_t input, Index number, Index height, Index length) {
            const Tensor& x = trace[i.inputs[input].value];
            const Strides& strides = body(x).strides;
            const Index start = strided_offset(number, batch, batch_strides(x, batch));
            const Strides steps{strides.rank() == 1 ? 0 : strides[-2], strides[-1]};
            return TinyMatrix{height, length, places_in(i.inputs[input].value, Shape(height, length), steps, start)};
        };
        Places results;
        for (Index number = 0; number < batch.numel(); ++number) {
            const TinyMatrix a = item(0, number, rows, depth);
            for (const TinyPlace& place : product(a, item(1, number, depth, columns))) results.push_back(place);
        }
        define(i.outputs[0], std::move(results));
    }

    NABLA_COLD Places linear(const TinyMatrix& x, const Use& weights, const Use& bias) {
        return product(x, matrix_of(weights, x.columns).transposed(), bias);
    }

    NABLA_COLD void fully_connected(const Instruction& i) {
        define(i.outputs[0], linear(matrix_of(i.inputs[0], shape_at(i, 0)[-1]), i.inputs[1], i.inputs[2]));
    }

    NABLA_COLD void fully_connected_backward(const Instruction& i) {
        const auto input = [&](std::size_t k) { return matrix_of(i.inputs[k], shape_at(i, k)[-1]); };
        const TinyMatrix upstream = input(0);
        if (i.outputs[0] != no_value) define(i.outputs[0], product(upstream, input(2)));
        if (i.outputs[1] != no_value) define(i.outputs[1], product(upstream.transposed(), input(1)));
        if (i.outputs[2] != no_value) define(i.outputs[2], column_sums(upstream));
    }

    /// The formula of RecurrentSweep.
    NABLA_COLD void recurrent(const Instruction& i) {
        const Index in = shape_at(i, 0)[-1], size = shape_at(i, 3)[-1], rows = shape_at(i, 3).numel() / size;
        const bool is_lstm = i.inputs[4].value != no_value;
        const Index columns = (is_lstm ? 4 : 3) * size, length = shape_at(i, 0).numel() / (rows * in);
        const auto block = [](const Places& all, Index first, Index height, Index count, Index stride) {
            Places part;
            for (Index k = 0; k < height * count; ++k)
                part.push_back(all[to_size(first + k / count * stride + k % count)]);
            return part;
        };
        const auto gate = [&](const Places& all, Index number) {
            return block(all, number * size, rows, size, columns);
        };
        const auto unary = [&](TinyCode code, const Places& x) { return writer.map(code, Shape(rows, size), {x}); };
        const auto binary = [&](TinyCode code, const Places& x, const Places& y) {
            return writer.map(code, Shape(rows, static_cast<Index>(x.size()) / rows), {x, y});
        };
        using Code = TinyCode;
        const Places x = places_of(i.inputs[0]);
        Places h = places_of(i.inputs[3]), c = is_lstm ? places_of(i.inputs[4]) : Places();
        Places every_h = repeated(to_size(length * rows * size), TinyPlace{});
        for (Index done = 0; done < length; ++done) {
            const Index t =
                i.attributes_as<RecurrentSweep::Attributes>().sweep == Sweep::Backwards ? length - 1 - done : done;
            const Places input = linear({rows, in, block(x, t * rows * in, rows, in, in)}, i.inputs[1], i.inputs[5]);
            const Places hidden = linear({rows, size, h}, i.inputs[2], i.inputs[6]);
            const Places sum = binary(Code::Add, hidden, input);
            const Places first = unary(Code::Sigmoid, gate(sum, 0)), second = unary(Code::Sigmoid, gate(sum, 1));
            const Places kept = binary(Code::Mul, second, is_lstm ? c : h);
            if (is_lstm) {
                c = binary(Code::Add, kept, binary(Code::Mul, first, unary(Code::Tanh, gate(sum, 2))));
                const Places output = unary(Code::Sigmoid, gate(sum, 3));
                h = binary(Code::Mul, output, unary(Code::Tanh, c));
            } else {
                const Places recalled = binary(Code::Mul, first, gate(hidden, 2));
                const Places candidate = unary(Code::Tanh, binary(Code::Add, gate(input, 2), recalled));
                const Places share = binary(Code::Sub, writer.number(1, rows * size), second);
                h = binary(Code::Add, binary(Code::Mul, share, candidate), kept);
            }
            std::copy(h.begin(), h.end(), every_h.begin() + t * rows * size);
        }
        define(i.outputs[0], std::move(h));
        define(i.outputs[1], std::move(c));
        define(i.outputs[2], std::move(every_h));
    }
};

} // namespace nabla::detail
