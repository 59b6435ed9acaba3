// Where a program of tiny steps finds the values of a trace.
#pragma once

#include "limits.hpp"
#include "products.hpp"

namespace nabla::detail {

template <class = void>
class TinyOperands {
public:
    explicit TinyOperands(Trace& whole) : trace(whole) {
        for (const bool steady : steady_values(trace)) values_.push_back({values_.size(), steady});
        for (const Instruction& i : trace.instructions) {
            if (!i.is_view) continue;
            values_[i.outputs[0]].root = root_of(i.inputs[0].value);
            values_[i.outputs[0]].offset = values_[i.inputs[0].value].offset + i.view_offset;
        }
    }

    /// The value that owns the elements which a view shows.
    ValueId root_of(ValueId id) const { return values_[id].root; }
    bool is_steady(ValueId id) const { return values_[id].is_steady; }
    /// Whether the steps so far compute it.
    bool is_computed(ValueId id) const { return id != no_value && !values_[root_of(id)].places.empty(); }

    /// Whether it has elements, on the CPU, and a field can hold their offsets.
    NABLA_NOINLINE bool is_within_reach(ValueId id) const {
        const Body& x = body(trace[id]);
        Index reach = std::abs(values_[id].offset);
        for (int axis = 0; axis < x.shape.rank(); ++axis) reach += (x.shape[axis] - 1) * std::abs(x.strides[axis]);
        return x.shape.numel() > 0 && reach < Index{1} << 29 && device_of(trace[id]).is_cpu();
    }

    void define(ValueId id, TinyPlaces places) {
        if (id != no_value) values_[id].places = std::move(places);
    }

    /// The elements of a value, from `start` on, under another shape and strides.
    NABLA_NOINLINE TinyPlaces places_in(ValueId id, const Shape& shape, const Strides& strides, Index start = 0) {
        const ValueId root = root_of(id);
        const TinyField base = is_computed(id) ? 0 : trace.is_constant(root) ? TinyPlace::known : base_of(root);
        TinyPlaces places;
        places.reserve(to_size(shape.numel()));
        for (Index i = 0; i < shape.numel(); ++i) {
            const Index offset = values_[id].offset + start + strided_offset(i, shape, strides);
            if (base == TinyPlace::known) places.push_back(writer.known(element_of(body(trace[root]), offset)));
            else if (base == 0) places.push_back(values_[root].places[to_size(offset)]);
            else places.push_back({base, static_cast<TinyField>(offset)});
        }
        if (base > 0 && body(trace[id]).dtype == DType::Bool)
            return writer.loaded(std::move(places), TinyCode::LoadFlags);
        return places;
    }

    /// Broadcast to a shape.
    NABLA_NOINLINE TinyPlaces places_of(const Use& use, const Shape& shape) {
        if (use.is_number) return writer.number(use.number, shape.numel());
        const Body& x = body(trace[use.value]);
        return places_in(use.value, shape, broadcast_strides(x.shape, x.strides, shape));
    }
    TinyPlaces places_of(const Use& use) { return places_of(use, shape_of(trace[use.value])); }

    NABLA_NOINLINE TinyMatrix matrix_of(const Use& use, Index columns) {
        const Shape& shape = shape_of(trace[use.value]);
        return {shape.numel() / columns, columns, shape.numel() <= tiny_elements ? places_of(use) : TinyPlaces(),
                shape.rank() == 2 && is_steady(use.value) ? use.value : no_value};
    }

    /// a b + bias. Vectors run along the rows of the result, along its columns or along the sums, whichever costs
    /// least.
    NABLA_NOINLINE TinyPlaces product(const TinyMatrix& a, const TinyMatrix& b, Use bias = {}) {
        const TinyMatrix a_columns = a.transposed(), b_columns = b.transposed();
        const Index by_rows = cost_of_tiles(writer, a, b), by_columns = cost_of_tiles(writer, b_columns, a_columns);
        TinyPlaces results;
        if (cost_of_dots(writer, a, b_columns) < std::min(by_rows, by_columns)) {
            results = tiny_dots(writer, a, b_columns);
        } else if (by_columns < by_rows) {
            results = TinyMatrix{b.columns, a.rows, tiles(b_columns, a_columns, no_value)}.transposed().places;
        } else {
            const bool packs_bias = b.steady != no_value && bias.value != no_value && is_steady(bias.value);
            results = tiles(a, b, packs_bias ? std::exchange(bias.value, no_value) : no_value);
        }
        if (bias.value == no_value) return results;
        const Shape shape(a.rows, b.columns);
        return writer.map(TinyCode::Add, shape, {results, places_of(bias, shape)});
    }

    /// Ends a program, and returns what it reads from `outside`.
    List<Use> take_inputs() {
        for (const Use& input : outside) values_[input.value].base = 0;
        return std::move(outside);
    }

    Trace& trace;
    TinyWriter<> writer;
    List<Use> outside; ///< what the steps so far read from outside, which are the bases from 1 on

private:
    struct Known {
        ValueId root;
        bool is_steady;
        TinyField base = 0;     ///< if it is read from `outside`
        Index offset = 0;       ///< of a view, in its root
        TinyPlaces places = {}; ///< if it `is_computed`
        /// Of a steady matrix, as it is and transposed: its last packed copy, and the bias in that.
        ValueId packed[2] = {no_value, no_value}, bias[2] = {};
    };

    static Scalar element_of(const Body& x, Index offset) {
        if (x.dtype == DType::Bool) return x.data[offset] != 0;
        if (x.dtype == DType::F32) return reinterpret_cast<const float*>(x.data)[offset];
        return reinterpret_cast<const double*>(x.data)[offset];
    }

    TinyField base_of(ValueId root) {
        if (values_[root].base == 0) {
            outside.push_back({root});
            values_[root].base = static_cast<TinyField>(outside.size());
        }
        return values_[root].base;
    }

    TinyPlaces tiles(const TinyMatrix& a, const TinyMatrix& b, ValueId bias) {
        if (b.steady == no_value)
            return tiny_tiles(writer, a, b.columns, 0,
                              writer.vectors_of(b.places, writer.strips(b.places.size(), b.columns)), false);
        const int way = b.is_transposed ? 1 : 0;
        if (values_[b.steady].packed[way] == no_value || values_[b.steady].bias[way] != bias) {
            const TinyPacking how{way, writer.width};
            trace.instructions.push_back(
                new_instruction(trace, TinyPacking::primitive(), {&how, sizeof how}, {{b.steady}, {bias}}));
            values_[b.steady].packed[way] = trace.instructions.back().outputs[0];
            values_[b.steady].bias[way] = bias;
            while (values_.size() < trace.values.size()) values_.push_back({values_.size(), true});
        }
        List<TinyField> vectors;
        for (Index i = 0; i < (b.rows + (bias == no_value ? 0 : 1)) * writer.vectors_in(b.columns); ++i)
            vectors.push_back(static_cast<TinyField>(i * writer.width));
        return tiny_tiles(writer, a, b.columns, base_of(values_[b.steady].packed[way]), vectors, true);
    }

    List<Known> values_;
};

} // namespace nabla::detail
