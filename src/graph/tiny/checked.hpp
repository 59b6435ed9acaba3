// Sums and factorizations as tiny steps. Those handle only the ordinary case, and check that they have met it.
#pragma once

#include "../../linalg/cholesky.hpp"
#include "../../ops/sums.hpp"
#include "operands.hpp"

namespace nabla::detail {

/// The instruction behind such steps. For a singular matrix, or a sum that overflows, its own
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
class TinyChecked : public TinyOperands<> {
public:
    explicit TinyChecked(Trace& whole) : TinyOperands<>(whole) {}
    using Places = TinyPlaces;

    const Shape& shape_at(const Instruction& i, std::size_t input) const {
        return shape_of(trace[i.inputs[input].value]);
    }
    const Shape& output_shape(const Instruction& i) const { return shape_of(trace[i.outputs[0]]); }

    NABLA_COLD Places column_sums(const TinyMatrix& x) { return product({1, x.rows, writer.number(1, x.rows)}, x); }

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
