// Which instructions can become tiny steps, and which steps.
#pragma once

#include "../../linalg/cholesky.hpp"
#include "../../nn/losses.hpp"
#include "../../nn/recurrent_sweep.hpp"
#include "../../ops/math.hpp"
#include "../../ops/sums.hpp"
#include "limits.hpp"
#include "operands.hpp"

namespace nabla::detail {

/// An instruction whose steps handle only the ordinary case. For a singular matrix, or a sum that overflows, its own
/// `eval` has the last word. In a record this is followed by the places of the inputs, and the offsets of the results.
struct TinyOriginal {
    TinyRedo function;
    const Primitive* primitive;
    const char* call;
    Index attributes[2];
    Shape shapes[3]; ///< of the output, and of the inputs
    int attribute_bytes, inputs;
    Attribute<DType> dtype;

    NABLA_LAZY NABLA_COLD static void redo(const TinyField* record, char* const* bases, void* results) {
        const auto original = from_fields<TinyOriginal>(record);
        record += fields_in<TinyOriginal>;
        const Override<const CallSite*> own_errors(CallSite::current, nullptr);
        Tensor tensors[3];
        Operand operands[3];
        Call call(original.call);
        const Index size = size_of(original.dtype);
        for (int i = 0; i <= original.inputs; ++i) {
            operands[i] = tensors[i] = uninitialized(original.shapes[i], original.dtype);
            if (i == 0) continue;
            call.check(tensors[i]);
            for (Index k = 0; k < original.shapes[i].numel(); ++k, record += 2)
                std::memcpy(body(tensors[i]).data + k * size, bases[record[0]] + record[1] * size, to_size(size));
        }
        const Bytes attributes{original.attributes, to_size(original.attribute_bytes)};
        evaluate({*original.primitive, attributes, {operands + 1, original.inputs}, tensors});
        for (Index k = 0; k < original.shapes[0].numel(); ++k)
            std::memcpy(static_cast<char*>(results) + record[k] * size, body(tensors[0]).data + k * size,
                        to_size(size));
    }
};

template <class = void>
class TinyLowering : public TinyOperands<> {
public:
    using TinyOperands<>::TinyOperands;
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
            if (i.is<MeanSquaredError>()) return &TinyLowering::mean_squared_error;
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
    using Places = TinyPlaces;

    const Shape& shape_at(const Instruction& i, std::size_t input) const {
        return shape_of(trace[i.inputs[input].value]);
    }
    const Shape& output_shape(const Instruction& i) const { return shape_of(trace[i.outputs[0]]); }

    /// The commonest operations are a part of the loop. Any other is a call of its kernel.
    TinyCode code_for(const MapOp& table) const {
        switch (table.id) {
#define NABLA_X(Name)                                                                                                  \
    case op::Name::names.number: return TinyCode::Name;
            NABLA_X(Neg)
            NABLA_X(Sqrt) NABLA_X(Relu) NABLA_X(Sigmoid) NABLA_X(Tanh) NABLA_X(Add) NABLA_X(Sub) NABLA_X(Mul)
                NABLA_X(Div) NABLA_X(Eq) NABLA_X(Where)
#undef NABLA_X
                    case op::Square::names.number : return TinyCode::Mul;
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

    NABLA_COLD Places column_sums(const TinyMatrix& x) { return product({1, x.rows, writer.number(1, x.rows)}, x); }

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

    /// Begins a step that can fall back on the instruction. The `results` are `fresh`.
    NABLA_COLD void begin_checked(TinyCode code, const Instruction& i, List<Places> inputs, const Places& results) {
        TinyOriginal original{TinyOriginal::redo<>,
                              i.primitive,
                              i.call,
                              {},
                              {output_shape(i), shape_at(i, 0), shape_at(i, i.inputs.size() - 1)},
                              static_cast<int>(i.attribute_bytes),
                              static_cast<int>(i.inputs.size()),
                              writer.dtype};
        std::copy(i.attribute_words.begin(), i.attribute_words.end(), original.attributes);
        std::size_t length = fields_in<TinyOriginal> + results.size();
        while (inputs.size() > i.inputs.size()) inputs.pop_back();
        for (Places& input : inputs) {
            input = writer.in_one_base(std::move(input));
            length += 2 * input.size();
        }
        writer.begin(code, {static_cast<Index>(length)});
        writer.add_bytes(original);
        for (const Places& input : inputs) {
            for (const TinyPlace& place : input) {
                writer.add({place.base});
                writer.add_element(place);
            }
        }
        for (const TinyPlace& place : results) writer.add({place.offset});
    }

    /// Places for the results of a step, counted from its first. `define_from` moves them there.
    static Places fresh(Index rows, Index columns, Index row_stride) {
        Places places;
        for (Index k = 0; k < rows * columns; ++k)
            places.push_back({0, static_cast<TinyField>(k / columns * row_stride + k % columns)});
        return places;
    }

    NABLA_COLD void define_from(const Instruction& i, TinyField start, Places results) {
        for (TinyPlace& place : results) place.offset += start;
        define(i.outputs[0], std::move(results));
    }

    /// The output is `sums / divisor`, unless one of those is not finite.
    NABLA_COLD void finish_sums(const Instruction& i, const List<Places>& inputs, Places sums, Index divisor) {
        const Index count = output_shape(i).numel();
        if (divisor != 1) sums = writer.map(TinyCode::Div, count, {sums, writer.number(divisor, count)});
        const List<TinyField> vectors = writer.vectors_of(sums, writer.strips(sums.size(), count));
        Places results = fresh(1, count, 0);
        begin_checked(TinyCode::Finite, i, inputs, results);
        writer.add({count});
        for (const TinyField vector : vectors) writer.add_vector(vector);
        define_from(i, writer.end(writer.vectors_in(count)), std::move(results));
    }

    NABLA_COLD void sum(const Instruction& i) {
        const Body& x = body(trace[i.inputs[0].value]);
        const Reduction reduction(x.shape, i.attributes_as<ReducedAxes>());
        Axes order;
        for (const bool is_reduced : {true, false})
            for (int axis = 0; axis < x.shape.rank(); ++axis)
                if (reduction.reduces(axis) == is_reduced) order.push_back(axis);
        const TinyMatrix terms{reduction.count(), output_shape(i).numel(),
                               places_in(i.inputs[0].value, reordered(x.shape, order), reordered(x.strides, order))};
        finish_sums(i, {places_of(i.inputs[0])}, column_sums(terms), i.is<MeanOver>() ? terms.rows : 1);
    }

    NABLA_COLD void mean_squared_error(const Instruction& i) {
        const List<Places> inputs = {places_of(i.inputs[0]), places_of(i.inputs[1])};
        const TinyMatrix errors{1, shape_at(i, 0).numel(), writer.map(TinyCode::Sub, shape_at(i, 0), inputs)};
        finish_sums(i, inputs, product(errors, errors.transposed()), errors.columns);
    }

    NABLA_COLD void factor(const Instruction& i) {
        const Index n = shape_at(i, 0)[0], columns = output_shape(i).numel() / n;
        Places a = places_of(i.inputs[0]);
        if (i.is<Cholesky>()) {
            a = writer.in_one_base(std::move(a));
            Places results = fresh(n, n, n);
            begin_checked(TinyCode::Cholesky, i, {a}, results);
            writer.add({n, a[0].base});
            for (const TinyPlace& place : a) writer.add_element(place);
            return define_from(i, writer.end(writer.vectors_in(n * n)), std::move(results));
        }
        Places b = i.is<Inverse>() ? writer.number(0, n * n) : places_of(i.inputs[1]);
        for (Index k = 0; i.is<Inverse>() && k < n; ++k) b[to_size(k * (n + 1))] = writer.number(1, 1)[0];
        const bool is_lower =
            i.is<SolveTriangular>() && i.attributes_as<SolveTriangular::Attributes>().triangle == Triangle::Lower;
        for (Index k = 0; i.is<SolveTriangular>() && k < n * n; ++k)
            if (is_lower ? k % n > k / n : k % n < k / n) a[to_size(k)] = writer.number(0, 1)[0];
        a = writer.in_one_base(std::move(a));

        // With its rows and columns in reverse, a lower triangle is an upper one, which needs no elimination.
        const std::size_t across = to_size(writer.vectors_in(columns));
        const Index stride = static_cast<Index>(across) * writer.width;
        Places results = fresh(n, columns, is_lower ? -stride : stride);
        for (TinyPlace& place : results) place.offset += static_cast<TinyField>(is_lower ? (n - 1) * stride : 0);
        const List<TinyField> sides = writer.vectors_of(b, writer.strips(b.size(), columns));
        begin_checked(TinyCode::Solve, i, {a, b}, results);
        writer.add({n, columns, a[0].base});
        for (std::size_t k = 0; k < a.size(); ++k) writer.add_element(a[is_lower ? a.size() - 1 - k : k]);
        for (std::size_t k = 0; k < sides.size(); ++k)
            writer.add_vector(sides[is_lower ? sides.size() - (k / across + 1) * across + k % across : k]);
        define_from(i, writer.end(static_cast<Index>(sides.size())), std::move(results));
    }
};

} // namespace nabla::detail
