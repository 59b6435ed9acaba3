// softmax, log_softmax and cross-entropy of contiguous rows, and their gradients.
#pragma once

#include "row_sums.hpp"

namespace nabla::detail::NABLA_ISA {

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
            for (Index row = 0, at = 0; row < count; ++row, at += length) {
                const V shift = largest[row];
                totals[row] = static_cast<T>(sum_terms<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                    const V power = vec::exp_of_negative(span.padded(span.load(x + at + i) - shift, 0));
                    if (!logarithm) span.store(y + at + i, power);
                    return power;
                }));
            }
            for (Index row = 0, at = 0; row < count; ++row, at += length)
                finish<V>(x + at, y + at, length, largest[row], totals[row], logarithm);
            if (count < batch) return;
        }
    }

private:
    template <class V, class T>
    NABLA_INLINE static void finish(const T* x, T* y, Index length, T largest, T total, bool logarithm) {
        const V factor = logarithm ? std::log(total) : 1 / total;
        if (logarithm)
            for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(y + i, (span.load(x + i) - largest).fenced() - factor);
            });
        else
            for_vectors<V>(length, [&](Index i, auto span)
                                       NABLA_INLINE_LAMBDA { span.store(y + i, span.load(y + i) * factor); });
    }
};

/// The same down `width` columns of `length` rows.
struct ColumnSoftmaxKernel {
    static constexpr Index strip = 256;

    template <class V, class T>
    NABLA_INLINE static void run(const T* x, T* y, Index length, Index width, Index stride, bool logarithm) {
        alignas(V) T largest[strip], factors[strip]; // whole vectors of these are always in range
        const auto each_vector = [&](const auto& body) NABLA_INLINE_LAMBDA {
            for (Index at = 0; at < length * stride; at += stride)
                for_vectors<V>(width, [&](Index i, auto span) NABLA_INLINE_LAMBDA { body(at + i, i, span); });
        };
        for (Index i = 0; i < width; i += V::width) {
            V(LooseMaxReducer::identity<T>()).store(largest + i);
            V(0).store(factors + i);
        }
        each_vector([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            LooseMaxReducer::combine(V::load(largest + i), span.load(x + at)).store(largest + i);
        });
        each_vector([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
            const V power = vec::exp_of_negative(span.load(x + at) - V::load(largest + i));
            (V::load(factors + i) + power).store(factors + i);
            span.store(y + at, power);
        });
        for (Index i = 0; i < width; i += V::width) {
            const V total = V::load(factors + i);
            (logarithm ? vec::log(total) : V(1) / total).store(factors + i);
        }
        each_vector([&](Index at, Index i, auto span) NABLA_INLINE_LAMBDA {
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

template <class T>
void softmax_axis(const T* x, T* y, const AxisSplit& split, bool logarithm) {
    const Index length = split.length, inner = split.inner;
    if (inner == 1)
        return parallel_ranges(split.outer, length * 8, [&](Index begin, Index end) {
            simd_call<SoftmaxKernel, T>(x + begin * length, y + begin * length, end - begin, length, logarithm);
        });
    if constexpr (has_vectors) {
        const Index strip = ColumnSoftmaxKernel::strip, strips = divide_up(inner, strip);
        parallel_ranges(split.outer * strips, length * std::min(strip, inner) * 8, [&](Index begin, Index end) {
            for (Index task = begin; task < end; ++task) {
                const Index column = task % strips * strip, at = task / strips * length * inner + column;
                simd_call<ColumnSoftmaxKernel, T>(x + at, y + at, length, std::min(strip, inner - column), inner,
                                                  logarithm);
            }
        });
    }
}

struct SoftmaxBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(const T* y, const T* upstream, T* dx, Index rows, Index length, bool logarithm) {
        for (Index row = 0; row < rows; ++row, y += length, upstream += length, dx += length) {
            const V total = sum_terms<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                return logarithm ? span.load(upstream + i) : span.load(upstream + i) * span.load(y + i);
            });
            for_vectors<V>(length, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                const V output = span.load(y + i), gradient = span.load(upstream + i);
                span.store(dx + i,
                           logarithm ? gradient - vec::exp_of_negative(output) * total : (gradient - total) * output);
            });
        }
    }
};

/// `y` is what `softmax_axis` gave.
template <class T>
void softmax_backward_rows(const T* y, const T* upstream, T* dx, Index rows, Index length, bool logarithm) {
    parallel_ranges(rows, length * (logarithm ? 8 : 2), [&](Index begin, Index end) {
        const Index at = begin * length;
        simd_call<SoftmaxBackwardKernel, T>(y + at, upstream + at, dx + at, end - begin, length, logarithm);
    });
}

/// Rows of logits, each with its class. A row whose label is negative is skipped.
template <class T>
struct LabelledRows {
    const T* logits;
    const Index* labels;
    Index classes;
    Pair<T>* normalizers; ///< a row's largest logit, and the sum of the powers under it
};

struct CrossEntropyKernel {
    template <class V, class T>
    NABLA_INLINE static void run(LabelledRows<T> rows, T* losses, Index begin, Index end) {
        for (Index row = begin; row < end; ++row) {
            losses[row] = 0;
            if (rows.labels[row] < 0) continue;
            const T* const x = rows.logits + row * rows.classes;
            const T largest = reduce_run<MaxReducer, V>(x, rows.classes);
            const auto total = static_cast<T>(sum_terms<V>(rows.classes, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                return vec::exp(span.padded(span.load(x + i) - largest, 0));
            }));
            rows.normalizers[row] = {largest, total};
            losses[row] = Lane<T>(largest - x[rows.labels[row]]).fenced().value + std::log(total);
        }
    }
};

/// dx = scale * (softmax - one_hot)
struct CrossEntropyBackwardKernel {
    template <class V, class T>
    NABLA_INLINE static void run(LabelledRows<T> rows, T scale, T* gradients, Index begin, Index end) {
        for (Index row = begin; row < end; ++row) {
            const T* const x = rows.logits + row * rows.classes;
            T* const dx = gradients + row * rows.classes;
            if (rows.labels[row] < 0) {
                std::fill_n(dx, rows.classes, T{0});
                continue;
            }
            const V largest = rows.normalizers[row].first, factor = scale / rows.normalizers[row].second;
            for_vectors<V>(rows.classes, [&](Index i, auto span) NABLA_INLINE_LAMBDA {
                span.store(dx + i, vec::exp(span.padded(span.load(x + i) - largest, 0)) * factor);
            });
            dx[rows.labels[row]] -= scale;
        }
    }
};

} // namespace nabla::detail::NABLA_ISA
