// The rows of the functions in nn::, whose references are their definitions.
#pragma once

#include "products.hpp"

namespace operations {

inline Axes last_axes(int count) {
    Axes axes;
    for (int axis = -count; axis < 0; ++axis) axes.push_back(axis);
    return axes;
}

inline Array standardized(const Array& x, const Axes& axes, double eps = 1e-5) {
    return (x - kept(mean_of, x, axes)) / roots(kept(variance_of, x, axes) + eps);
}

inline Array over_root_mean_square(const Array& x, const Axes& axes, double eps) {
    return x / roots(kept(mean_of, squares(x), axes) + eps);
}

/// One number for each channel, shaped to broadcast against `x`, which is (N, C, ...).
inline Array channels(const Array& numbers, const Array& x) {
    return reshaped(numbers, Shape().padded(x.rank()).with(1, x.shape[1]));
}

inline Array batch_standardized(const Array& x) { return standardized(x, last_axes(x.rank()).without(1)); }

/// `added` is added to the scores, and is -inf for a hidden key. A query that sees no key gives zeros.
inline Array attended(const Array& q, const Array& k, const Array& v, const Array& added, bool causal) {
    const Int queries = q.shape[-2], keys = k.shape[-2];
    const Array future = EACH(Shape(queries, keys), causal && keys - i[1] < queries - i[0] ? -inf : 0);
    const Array powers = exponentials(times(q, transposed(k)) / std::sqrt(q.shape[-1]) + added + future);
    return times(mapped(FORMULA(x == 0 ? 0 : x / y), powers, kept(sum_of, powers, -1)), v);
}

inline Array hidden_unless(const Array& mask) { return EACH(mask.shape, mask[i] != 0 ? 0 : -inf); }

inline Array labelled_loss(const Array& logits, const Array& labels) {
    const Int axis = logits.rank() > 1 ? 1 : 0;
    const Array logs = log_probabilities(logits, axis);
    Group losses;
    for (const Dims& i : positions(labels.shape))
        if (labels[i] != -100) losses.push_back(-logs[i.inserted(axis, static_cast<Int>(labels[i]))]);
    return {Shape(1), mean_of(losses)};
}

/// The cross-entropy of each row of a matrix of logarithms, with class weights and smoothed targets.
inline Array row_losses(const Array& logs, const Array& targets, const Array& weights, double smoothing) {
    const double evenly = smoothing / static_cast<double>(logs.shape[1]);
    return 0 - reduced(sum_of, (targets * (1 - smoothing) + kept(sum_of, targets, 1) * evenly) * weights * logs, 1);
}

/// Labels as rows of probabilities, which are all 0 for a label that is skipped.
inline Array certain(const Array& labels, const Array& logs) {
    return EACH(logs.shape, labels[Dims(i[0])] == static_cast<double>(i[1]));
}

/// Weights that get no gradient: 1, 2, 3 and so on along the last axis.
inline Array rising(const Shape& shape) { return EACH(Shape(shape[-1]), static_cast<double>(i[0] + 1)); }

template <class X>
nn::LossOptions weighted(const X& x, nn::Reduction reduction = nn::Reduction::Mean) {
    return nn::LossOptions().reduction(reduction).weight(Tensor::arange(1, x.shape()[-1] + 1).on(x.device()));
}

inline Array group_standardized(const Array& x, Int groups) {
    const Shape rows(x.shape[0], groups, Shape(x.shape.without(0)).numel() / groups);
    return reshaped(standardized(reshaped(x, rows), -1), x.shape);
}

/// The keys or values of grouped attention, with a head for each of the queries'.
inline Array for_each_head(const Array& x, const Array& q) {
    return EACH(x.shape.with(-3, q.shape[-3]), x[i.with(-3, i[-3] * x.shape[-3] / q.shape[-3])]);
}

/// The pairs of elements as complex numbers, each multiplied by a unit one.
inline Array rotated(const Array& x, const Array& places, double base, bool interleaved) {
    return tabulated(x.shape, [&](const Dims& i) {
        const Int half = x.shape[-1] / 2, pair = interleaved ? i[-1] / 2 : i[-1] % half;
        const Int first = interleaved ? 2 * pair : pair, second = first + (interleaved ? 1 : half);
        const double angle =
            places[Dims(i[-2])] / std::pow(base, static_cast<double>(pair) / static_cast<double>(half));
        const double a = x[i.with(-1, first)], b = x[i.with(-1, second)];
        return i[-1] == first ? a * std::cos(angle) - b * std::sin(angle) : a * std::sin(angle) + b * std::cos(angle);
    });
}

inline Array divergences(const Array& logs, const Array& targets) {
    return mapped(FORMULA(y * (std::log(y) - x)), logs, targets);
}

/// For a delta of 0.7.
inline Array huber_losses(const Array& errors) {
    return mapped(FORMULA(x < 0.7 ? x * x / 2 : 0.7 * (x - 0.35)), roots(squares(errors)));
}

inline Array binary_losses(const Array& logits, const Array& targets) {
    return mapped(FORMULA((y * std::log1p(std::exp(-x))) + (1 - y) * std::log1p(std::exp(x))), logits, targets);
}

/// Dropout with a mask that depends only on the shape. test_nn_functions.cpp checks how the mask is distributed.
template <class X>
X dropped(const X& x) {
    Random random(5);
    return nn::dropout(x, 0.25, random);
}

/// The next `c` of an LSTM without biases.
inline Array lstm_memory(const Array& gates, const Array& c) {
    return tabulated(c.shape, [&](const Dims& i) {
        const auto gate = [&](Int number) { return gates[i.with(-1, number * c.shape[-1] + i[-1])]; };
        return c[i] / (1 + std::exp(-gate(1))) + std::tanh(gate(2)) / (1 + std::exp(-gate(0)));
    });
}

/// The same from the layer, with each input divided by 4.
inline Var lstm_step(const Var& x, const Var& weight_ih, const Var& weight_hh, const Var& h, const Var& c) {
    Random random(0);
    nn::LSTMCell cell(1, 1, random, false);
    cell.weight_ih = weight_ih * 0.25;
    cell.weight_hh = weight_hh * 0.25;
    return cell(x * 0.25, {h * 0.25, c * 0.25}).c;
}

template <class X>
X stepped(const X& x, const X& y, const X& z, const X& u, const X& v) {
    if constexpr (std::is_same_v<X, Var>) return lstm_step(x, y, z, u, v);
    else return lstm_step(x, y, z, u, v).value();
}

#define NN(name, call, reference, cases) ROW(name, call, reference, cases, Gives::Float, many_roundings)

inline std::vector<Row> nn_rows() {
    static constexpr Row rows[] = {
        NN(linear, nn::linear(x, y, z), times(x, transposed(y)) + z,
           "(m,k) (n,k) (n) | (7) (9,7) (9) | (2,3,7) (9,7) (9) | (70,7) (9,7) (9) | (3,1) (1,1) (1)"),
        ROW(linear, nn::linear(x, y), times(x, transposed(y)), "(m,k) (n,k) | (3) (2,3) | (2,2,3) (2,3)",
            Gives::Arithmetic),
        // Layers have no rows, but the recurrent ones have a primitive, which runs where no gradient is wanted.
        NN(linear, stepped(x, y, z, u, v), lstm_memory((times(x, transposed(y)) + times(u, transposed(z))) / 16, v / 4),
           "whole(m,2) whole(12,2) whole(12,3) whole(m,3) whole(m,3)"),

        NN(layer_norm, nn::layer_norm(x, y, z), standardized(x, last_axes(y.rank())) * y + z,
           "(m,k) (k) (k) | (2,2,3) (2,3) (2,3) | (19) (19) (19)"),
        NN(layer_norm, nn::layer_norm(x), standardized(x, -1), "(b,m,k)"),
        NN(layer_norm, nn::layer_norm(x, y), standardized(x, last_axes(2)) * y, "(2,2,3) (2,3)"),
        NN(layer_norm, nn::layer_norm(x, {}, y, 0.5), standardized(x, last_axes(2), 0.5) + y, "(2,2,3) (2,3)"),
        NN(rms_norm, nn::rms_norm(x, y, 0.1), over_root_mean_square(x, last_axes(y.rank()), 0.1) * y,
           "(m,k) (k) | (2,2,3) (2,3) | (19) (19)"),
        NN(rms_norm, nn::rms_norm(x, {}, 0.1), over_root_mean_square(x, -1, 0.1), "(b,m,k)"),
        NN(batch_norm, nn::batch_norm(x, {}, {}, y, z, true), batch_standardized(x) * channels(y, x) + channels(z, x),
           "(b,m,n) (m) (m) | (9,3) (3) (3) | (2,3,1,2) (3) (3)"),
        NN(batch_norm, nn::batch_norm(x, y, z, u, v, false, 0.1),
           (x - channels(y, x)) / roots(channels(z, x) + 0.1) * channels(u, x) + channels(v, x),
           "(b,m,n) (m) positive(m) (m) (m)"),
        NN(batch_norm, nn::batch_norm(x, y, z), (x - channels(y, x)) / roots(channels(z, x) + 1e-5),
           "(2,3,1,2) (3) positive(3) | (4,3) (3) positive(3)"),
        NN(group_norm, nn::group_norm(x, s[0], y, z), group_standardized(x, s[0]) * channels(y, x) + channels(z, x),
           "(b,6,m) (6) (6) [2] | (2,6) (6) (6) [1] | (1,3,2,2) (3) (3) [3]"),

        NN(rope, nn::rope(x, s[0]), rotated(x, rising(x.shape.without(-1)) + static_cast<double>(s[0] - 1), 1e4, false),
           "(b,m,6) [30] | (2,2) [0] | (2,0) [1]"),
        NN(rope, nn::rope(x, y, nn::RopeOptions().base(50).interleaved()), rotated(x, y, 50, true),
           "(b,m,6) below99(m)"),

        NN(attention, nn::attention(x, y, z, u, true, 0.3),
           attended(x * (0.3 * std::sqrt(2)), for_each_head(y, x), for_each_head(z, x), hidden_unless(u), true),
           "(b,6,m,2) (b,2,k,2) (b,2,k,3) mask(6,m,k) | (4,1,2) (2,3,2) (4,3,2) mask(2,1,1,3)"),
        NN(attention, nn::attention(x, y, z), attended(x, y, z, 0, false),
           "(b,m,2) (b,k,2) (b,k,n) | (2,3,3,5) (2,1,4,5) (3,4,2)"),
        NN(attention, nn::attention(x, y, z, true), attended(x, y, z, 0, true),
           "(b,m,2) (k,2) (k,n) | (5,3) (3,3) (3,2)"),
        NN(attention, nn::attention(x, y, z, u), attended(x, y, z, hidden_unless(u), false),
           "(b,m,2) (k,2) (k,n) mask(m,k) | (6,2) (2,2) (2,3) mask(6,2)"),
        NN(attention, nn::attention(x, x, y, z, true), attended(x, x, y, z, true),
           "(b,m,2) (b,m,n) fraction(m) | (3,2) (3,1) fraction(2,3,3)"),

        NN(cross_entropy, nn::cross_entropy(x, y), labelled_loss(x, y),
           "(m,4) below4(m) | (2,5,3) below5(2,3) | (19) below19() | (3,1) below1(3) | (9,3) label3(9)"),
        NN(cross_entropy, nn::cross_entropy(x, y),
           0 - overall(mean_of, reduced(sum_of, y * log_probabilities(x, 1), 1)),
           "(m,n) fraction(m,n) | (2,3,2) fraction(2,3,2)"),
        NN(cross_entropy, nn::cross_entropy(x, y, weighted(x).label_smoothing(0.2)),
           overall(sum_of, row_losses(log_probabilities(x, 1), certain(y, x), rising(x.shape), 0.2)) /
               overall(sum_of, certain(y, x) * rising(x.shape)),
           "(9,3) label3(9) | (m,4) below4(m)"),
        NN(cross_entropy, nn::cross_entropy(x, y, weighted(x, nn::Reduction::None)),
           row_losses(log_probabilities(x, 1), y, rising(x.shape), 0), "(m,4) fraction(m,4)"),
        NN(nll_loss, nn::nll_loss(x, y, weighted(x, nn::Reduction::None)),
           row_losses(x, certain(y, x), rising(x.shape), 0), "(9,3) label3(9) | (m,4) below4(m)"),
        NN(kl_div, nn::kl_div(x, y, nn::LossOptions().reduction(nn::Reduction::BatchMean)),
           overall(sum_of, divergences(x, y)) / static_cast<double>(x.shape[0]),
           "(m,n) fraction(m,n) | (2,3) fraction(3)"),
        NN(l1_loss, nn::l1_loss(x, y), overall(mean_of, roots(squares(x - y))), "(m,n) (m,n) | (3) () | () ()"),
        NN(huber_loss, nn::huber_loss(x, y, weighted(x).delta(0.7)),
           overall(mean_of, huber_losses(x - y) * rising(x.shape)), "(m,n) (m,n) | (3) ()"),
        NN(mse_loss, nn::mse_loss(x, y, weighted(x)), overall(mean_of, squares(x - y) * rising(x.shape)) / 2.5,
           "(m,4) (m,4)"),
        NN(bce_with_logits, nn::bce_with_logits(x, y, weighted(x, nn::Reduction::None).pos_weight(tensor(3))),
           (binary_losses(x, 1) * y * 3 + binary_losses(x, 0) * (1 - y)) * rising(x.shape), "(m,n) fraction(m,n)"),
        NN(mse_loss, nn::mse_loss(x, y), overall(mean_of, squares(x - y)), "(m,n) (m,n) | (3) () | () (3) | () ()"),
        NN(bce_with_logits, nn::bce_with_logits(x, y), overall(mean_of, binary_losses(x, y)),
           "(m,n) fraction(m,n) | (3) fraction() | () fraction()"),
        NN(dropout, dropped(x), (x * Array(dropped(Tensor::ones(x.shape, F64)).ne(0)) / 0.75), "(m,n) | () | (37)"),
    };
    return {std::begin(rows), std::end(rows)};
}

#undef NN

} // namespace operations
