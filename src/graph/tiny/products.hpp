// Matrix products as tiny steps.
#pragma once

#include "../passes.hpp"
#include "writer.hpp"

namespace nabla::detail {

/// A factor of a product.
struct TinyMatrix {
    Index rows, columns;
    TinyPlaces places;          ///< none if it is steady and large
    ValueId steady = no_value;  ///< if it is a steady value of the trace
    bool is_transposed = false; ///< against that value

    NABLA_LAZY NABLA_NOINLINE TinyMatrix transposed() const {
        TinyMatrix result{columns, rows, places, steady, !is_transposed};
        for (std::size_t i = 0; i < places.size(); ++i)
            result.places[i] = places[i % to_size(rows) * to_size(columns) + i / to_size(rows)];
        return result;
    }
};

/// A steady right factor, with its rows padded to whole vectors, and with its bias or zeros as a last row.
struct TinyPacking {
    Index is_transposed, width;

    NABLA_LAZY static const Primitive& primitive() {
        static constexpr Primitive table = [] {
            Primitive made{"pad_weights", infer<>, eval<>};
            made.optional_inputs = 1;
            made.id = id_of_name("TinyPacking");
            return made;
        }();
        return table;
    }

private:
    NABLA_LAZY static void infer(const Application& a, Spec* spec) {
        const auto& how = *static_cast<const TinyPacking*>(a.attributes.data);
        const Body& w = body(a.inputs[0]);
        new (spec) Spec({w.shape[how.is_transposed] + 1, round_up(w.shape[1 - how.is_transposed], how.width)}, w.dtype);
    }

    NABLA_LAZY static void eval(const Application& a) {
        const Index first = static_cast<const TinyPacking*>(a.attributes.data)->is_transposed, second = 1 - first;
        const Body &w = body(a.inputs[0]), &y = body(a.outputs[0]);
        const Shape shape(w.shape[first], w.shape[second]);
        std::memset(y.data, 0, to_size(y.shape.numel() * size_of(y.dtype)));
        overwrite(view(a.outputs[0], shape, y.strides),
                  view(a.inputs[0], shape, {w.strides[first], w.strides[second]}));
        if (a.inputs[1].defined()) overwrite(view(a.outputs[0], shape[1], {1}, shape[0] * y.shape[1]), a.inputs[1]);
    }
};

/// a b, where the vectors of b stand at `b_vectors` in `base`, row by row. A further row is a bias.
/// With `are_adjacent`, those of each row follow each other.
NABLA_LAZY NABLA_NOINLINE TinyPlaces tiny_tiles(TinyWriter<>& writer, const TinyMatrix& a, Index columns,
                                                TinyField base, const List<TinyField>& b_vectors, bool are_adjacent) {
    const TinyPlaces left = writer.in_one_base(a.places);
    const Index depth = a.columns, across = writer.vectors_in(columns), width = writer.width;
    const auto in_a = [&](Index i, Index k) { return left[to_size(i * depth + k)].offset; };
    const auto in_b = [&](Index k, Index j) { return b_vectors[to_size(k * across + j)]; };
    const bool has_bias = b_vectors.size() > to_size(depth * across);
    TinyPlaces results = repeated(to_size(a.rows * columns), TinyPlace{});
    for (Index first = 0, rows = 0; first < a.rows; first += rows) {
        // The rows of a tile must have their elements equally far apart.
        const auto lies_like_first = [&](Index i) {
            for (Index k = 1; k < depth; ++k)
                if (in_a(i, k) - in_a(i, 0) != in_a(first, k) - in_a(first, 0)) return false;
            return true;
        };
        const Index most = divide_up(a.rows - first, divide_up(a.rows - first, TinySteps::most_rows));
        rows = 1;
        while (rows < most && lies_like_first(first + rows)) ++rows;
        for (Index j = 0, vectors = 0; j < across; j += vectors) {
            vectors =
                rows == 1 && are_adjacent ? divide_up(across - j, divide_up(across - j, TinySteps::most_vectors)) : 1;
            if (vectors > 3 && vectors % 2 != 0) vectors = vectors < across - j ? vectors + 1 : vectors - 3;
            writer.begin(TinyCode::Tile, {rows, vectors, left[0].base, base, has_bias ? in_b(depth, j) : -1, depth});
            for (Index i = first; i < first + rows; ++i) writer.add({in_a(i, 0)});
            for (Index k = 0; k < depth; ++k) {
                writer.add({in_a(first, k) - in_a(first, 0), in_b(k, j)});
                writer.wait_for({base, in_b(k, j)}, width);
                for (Index i = first; i < first + rows; ++i) writer.wait_for(left[to_size(i * depth + k)]);
            }
            const TinyField offset = writer.end(rows * vectors);
            for (Index i = 0; i < rows; ++i)
                for (Index lane = 0; lane < std::min(vectors * width, columns - j * width); ++lane)
                    results[to_size((first + i) * columns + j * width + lane)] = {
                        0, static_cast<TinyField>(offset + i * width + lane)};
        }
    }
    return results;
}

/// About how many cycles `tiny_tiles` takes, with making the vectors of b.
NABLA_LAZY NABLA_NOINLINE Index cost_of_tiles(const TinyWriter<>& writer, const TinyMatrix& a, const TinyMatrix& b) {
    if (a.places.empty()) return max_index;
    const Index across = writer.vectors_in(b.columns), work = across * (a.rows * (a.columns + 2) + a.columns);
    if (b.steady != no_value) return work;
    return work + writer.cost_of(b.places, writer.strips(b.places.size(), b.columns));
}

/// The same for `tiny_dots`.
NABLA_LAZY Index cost_of_dots(const TinyWriter<>& writer, const TinyMatrix& a, const TinyMatrix& b) {
    if (a.places.empty() || b.places.empty()) return max_index;
    Index cost = a.rows * b.rows * (2 * writer.vectors_in(a.columns) + 12);
    for (const TinyMatrix* const x : {&a, &b})
        cost += writer.cost_of(x->places, writer.strips(x->places.size(), x->columns));
    return cost;
}

/// a bᵀ, an element at a time.
NABLA_LAZY TinyPlaces tiny_dots(TinyWriter<>& writer, const TinyMatrix& a, const TinyMatrix& b) {
    const List<TinyField> left = writer.vectors_of(a.places, writer.strips(a.places.size(), a.columns));
    const List<TinyField> right = writer.vectors_of(b.places, writer.strips(b.places.size(), b.columns));
    const std::size_t along = to_size(writer.vectors_in(a.columns));
    TinyPlaces results;
    for (std::size_t i = 0; i < left.size(); i += along) {
        for (std::size_t j = 0; j < right.size(); j += along) {
            writer.begin(TinyCode::Dot, {a.columns});
            for (std::size_t k = 0; k < along; ++k) {
                writer.add_vector(left[i + k]);
                writer.add_vector(right[j + k]);
            }
            results.push_back({0, writer.end(1, true)});
        }
    }
    return results;
}

} // namespace nabla::detail
