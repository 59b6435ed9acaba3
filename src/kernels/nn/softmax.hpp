// softmax, log_softmax and cross-entropy of contiguous arrays.
#pragma once

#include "../reduce/row_sums.hpp"

namespace nabla::detail::NABLA_ISA {

/// The sum of e^(x - largest) over a row, less the 1 that the largest itself brings. With that 1 in it, the sum would
/// round away the small terms, which are all that there is to the logarithm of a probability near 1.
/// The search for the largest does little but wait for memory, so this pass fetches the row that is `ahead` for it.
template <class V, class T>
NABLA_INLINE T sum_of_other_powers(const T* x, Index length, T largest, Index ahead) {
    const auto [smaller, ties] = sum_pairs<V, true>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
        prefetch_vectors<V>(x + i, ahead);
        const V shifted = span.padded(span.load(x + i) - largest, 0);
        return Pair<V>{V::select(shifted == 0, 0, vec::exp_of_negative(shifted)), V::select(shifted == 0, 1, 0)};
    });
    return static_cast<T>(smaller + Lane<double>(ties - 1).fenced().value);
}

/// Subtracting a row's largest element changes nothing, and keeps exp from overflowing.
struct SoftmaxKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, T* y, Index rows, Index length, bool logarithm) {
        const Index batch = rows_in_step<V>(length);
        for (; rows > 0; rows -= batch, x += batch * length, y += batch * length) {
            const Index count = most_rows_in_step<V> == 1 ? 1 : std::min(batch, rows); // or GCC warns at -Os
            T largest[most_rows_in_step<V>], totals[most_rows_in_step<V>];
            for (Index row = 0; row < count; ++row)
                largest[row] = reduce_run<LooseMaxReducer, V>(x + row * length, length);
            for (Index row = 0, at = 0; row < count; ++row, at += length)
                totals[row] = logarithm ? sum_of_other_powers<V>(x + at, length, largest[row], batch * length)
                                        : store_powers<V>(x + at, y + at, length, largest[row], batch * length);
            if (logarithm)
                for_vectors_compactly<V>(count, [&](Index row, auto span) NABLA_INLINE_LAMBDA {
                    span.store(totals + row, vec::log1p(span.load(totals + row)));
                });
            for (Index row = 0, at = 0; row < count; ++row, at += length)
                finish<V>(x + at, y + at, length, largest[row], totals[row], logarithm);
            if (count < batch) return;
        }
    }

private:
    /// Gives their sum.
    template <class V, class T>
    NABLA_INLINE static T store_powers(const T* x, T* y, Index length, T largest, Index ahead) {
        const V shift = largest;
        return static_cast<T>(sum_terms<V, !vec::is_single<V>>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            prefetch_vectors<V>(x + i, ahead);
            const V power = vec::exp_of_negative(span.padded(span.load(x + i) - shift, 0));
            span.store(y + i, power);
            return power;
        }));
    }

    /// `total` is the sum of the powers, or for log_softmax its logarithm.
    template <class V, class T>
    NABLA_INLINE static void finish(const T* x, T* y, Index length, T largest, T total, bool logarithm) {
        const V factor = logarithm ? total : 1 / total;
        if (logarithm)
            store_vectors<V>(y, length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                return (span.load(x + i) - largest).fenced() - factor;
            });
        else
            store_vectors<V>(y, length,
                             [&](Index i, auto span) NABLA_INLINE_LAMBDA { return span.load(y + i) * factor; });
    }
};

/// SoftmaxKernel for short rows.
struct ShortSoftmaxKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, T* y, Index rows, Index length, bool logarithm) {
        for_rows_in_lanes<V, true>(x, y, rows, length, [&](Index, Index, V* columns) NABLA_INLINE_LAMBDA {
            V largest = columns[0], total = 0, other_total = 0, ties = 0;
            for (Index i = 1; i < length; ++i) largest = LooseMaxReducer::combine(largest, columns[i]);
            for (Index i = 0; i < length; ++i) {
                const V shifted = (columns[i] - largest).fenced();
                V power = vec::exp_of_negative(shifted);
                columns[i] = logarithm ? shifted : power;
                if (logarithm) { // as in sum_of_other_powers
                    ties = ties + V::select(shifted == 0, 1, 0);
                    power = V::select(shifted == 0, 0, power);
                }
                const V sum = total + power; // two totals take turns, and so round less
                total = other_total;
                other_total = sum;
            }
            total = total + other_total;
            const V factor = logarithm ? vec::log1p(total + (ties - 1).fenced()) : V(1) / total;
            for (Index i = 0; i < length; ++i) columns[i] = logarithm ? columns[i] - factor : columns[i] * factor;
        });
    }
};

/// `width` columns of `length` rows, which are `stride` apart.
struct ColumnStrip {
    static constexpr Index most_columns = 256; ///< a multiple of every vector's width
    Index length, width, stride;

    /// Calls `body(position, column, span)` row by row. A body that `IsCostly` is compiled only once.
    template <class V, bool IsCostly = false, class Body>
    NABLA_INLINE void each_vector(const Body& body) const {
        for (Index at = 0; at < length * stride; at += stride) {
            const auto in_row = [&](Index i, auto span) NABLA_INLINE_LAMBDA { body(at + i, i, span); };
            if constexpr (IsCostly) for_vectors_compactly<V>(width, in_row);
            else for_vectors<V>(width, in_row);
        }
    }
};

/// Calls `function(position, strip)` in parallel, for strips that cover the array.
NABLA_NOINLINE inline void for_column_strips(const AxisSplit& split, Callback<Index, ColumnStrip> function) {
    const Index length = split.length, inner = split.inner;
    const Index most = ColumnStrip::most_columns, strips = divide_up(inner, most);
    parallel_ranges(split.outer * strips, length * std::min(most, inner) * 8, [&](Index begin, Index end) {
        for (Index task = begin; task < end; ++task) {
            const Index column = task % strips * most;
            function(task / strips * length * inner + column,
                     ColumnStrip{length, std::min(most, inner - column), inner});
        }
    });
}

/// SoftmaxKernel down columns.
struct ColumnSoftmaxKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* x, T* y, ColumnStrip strip, bool logarithm) {
        constexpr Index most = ColumnStrip::most_columns;
        alignas(V) T largest[most], factors[most], ties[most];
        for (Index i = 0; i < strip.width; i += V::width) {
            V(LooseMaxReducer::identity<T>()).store(largest + i);
            V(0).store(factors + i);
            V(0).store(ties + i);
        }
        strip.each_vector<V>([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            LooseMaxReducer::combine(V::load(largest + i), span.load(x + at)).store(largest + i);
        });
        strip.each_vector<V, true>([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            const V shifted = span.load(x + at) - V::load(largest + i);
            V power = vec::exp_of_negative(shifted);
            if (logarithm) { // as in sum_of_other_powers
                (V::load(ties + i) + V::select(shifted == 0, 1, 0)).store(ties + i);
                power = V::select(shifted == 0, 0, power);
            } else {
                span.store(y + at, power);
            }
            (V::load(factors + i) + power).store(factors + i);
        });
        for (Index i = 0; i < strip.width; i += V::width) {
            const V total = V::load(factors + i);
            (logarithm ? vec::log1p(total + (V::load(ties + i) - 1).fenced()) : V(1) / total).store(factors + i);
        }
        strip.each_vector<V>([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            const V factor = V::load(factors + i);
            span.store(y + at, logarithm ? (span.load(x + at) - V::load(largest + i)).fenced() - factor
                                         : span.load(y + at) * factor);
        });
    }
};

/// Columns must fill a vector, and be short enough for one running total. Others are better transposed.
inline bool softmax_takes(const AxisSplit& split) {
    return split.inner == 1 || (has_vectors && split.inner >= 8 && split.length <= 2 * column_block);
}

/// `y` must not overlap `x`.
template <class T>
void softmax_axis(const T* x, T* y, const AxisSplit& split, bool logarithm) {
    const Index length = split.length;
    if (split.inner == 1)
        return parallel_ranges(split.outer, length * 8, [&](Index begin, Index end) {
            const Index at = begin * length;
            if constexpr (has_vectors && std::is_same_v<T, float>)
                if (are_short_rows<T>(split.outer, length))
                    return widest_lanes_call<ShortSoftmaxKernel, T>(x + at, y + at, end - begin, length, logarithm);
            costly_call<SoftmaxKernel, T>(x + at, y + at, end - begin, length, logarithm);
        });
    if constexpr (has_vectors)
        for_column_strips(split, [&](Index at, ColumnStrip strip) {
            costly_call<ColumnSoftmaxKernel, T>(x + at, y + at, strip, logarithm);
        });
}

/// Rows of logits, each with its class. A row whose label is negative is skipped.
template <class T>
struct LabelledRows {
    const T* logits;
    const Index* labels;
    Index classes;
    Pair<T>* normalizers; ///< a row's largest logit, and its `sum_of_other_powers`
};

struct CrossEntropyKernel {
    template <class V, class T>
    NABLA_INLINE static void run(LabelledRows<T> rows, T* losses, Index begin, Index end) {
        for (Index row = begin; row < end; ++row) {
            losses[row] = 0;
            if (rows.labels[row] < 0) continue;
            const T* const x = rows.logits + row * rows.classes;
            const T largest = reduce_run<LooseMaxReducer, V>(x, rows.classes);
            losses[row] = sum_of_other_powers<V>(x, rows.classes, largest, rows.classes);
            rows.normalizers[row] = {largest, losses[row]};
        }
        for_vectors_compactly<V>(end - begin, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            span.store(losses + begin + i, vec::log1p(span.load(losses + begin + i)));
        });
        for (Index row = begin; row < end; ++row)
            if (const Index label = rows.labels[row]; label >= 0)
                losses[row] +=
                    Lane<T>(rows.normalizers[row].first - rows.logits[row * rows.classes + label]).fenced().value;
    }
};

/// dx = scale * (softmax - one_hot). It may be written over the logits.
struct CrossEntropyBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(LabelledRows<T> rows, T scale, T* gradients, Index begin, Index end) {
        // With AVX-512 a row ends in a masked store, for which a load of the next row would have to wait. So short rows
        // are staged, in whole vectors.
        constexpr Index room = sizeof(V) == 64 ? 512 : 0;
        T staged[to_size(room + V::width)];
        const bool stages = room > 0 && rows.classes < 48 && rows.classes % V::width != 0;
        const Index batch = stages ? room / rows.classes : 1;
        for (Index first = begin; first < end; first += batch) {
            const Index count = std::min(batch, end - first);
            T* const place = gradients + first * rows.classes;
            for (Index i = 0; i < count; ++i)
                write_row<V>(rows, first + i, scale, (stages ? staged : place) + i * rows.classes, stages);
            if (stages) std::copy_n(staged, count * rows.classes, place);
        }
    }

private:
    template <class V, class T>
    NABLA_INLINE static void write_row(const LabelledRows<T>& rows, Index row, T scale, T* dx, bool may_spill) {
        const Index label = rows.labels[row];
        if (label < 0) {
            std::fill_n(dx, rows.classes, T{0});
            return;
        }
        const T* const x = rows.logits + row * rows.classes;
        const T largest = rows.normalizers[row].first, others = rows.normalizers[row].second;
        const T factor = scale / (1 + others);
        const bool is_largest = x[label] == largest;
        for_vectors_compactly<V>(rows.classes, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
            const V share = vec::exp_of_negative(span.padded(span.load(x + i) - largest, 0)) * factor;
            if (may_spill) share.store(dx + i);
            else span.store(dx + i, share);
        });
        // The probability of the largest may be so close to 1 that subtracting 1 would leave nothing.
        const T choices[] = {dx[label] - scale, 0 - others * factor}; // a branch would often be mispredicted
        dx[label] = choices[is_largest];
    }
};

} // namespace nabla::detail::NABLA_ISA
