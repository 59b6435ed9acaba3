// LSTM (Hochreiter and Schmidhuber, "Long short-term memory", 1997) and GRU (Cho et al., "Learning phrase
// representations using RNN encoder-decoder", 2014), with PyTorch's order of gates.
#pragma once

#include "../ops/joining.hpp"
#include "../ops/math.hpp"
#include "linear.hpp"
#include "simple_layers.hpp"

namespace nabla {

namespace detail::bases {
template <class Cell>
class Recurrent;
}

namespace nn {

/// PyTorch's options and defaults: `RNNOptions().num_layers(2).bidirectional(true)`.
class RNNOptions {
public:
    [[nodiscard]] RNNOptions num_layers(Integer count) const { return with(&RNNOptions::layers_, count.value); }
    [[nodiscard]] RNNOptions bidirectional(Flag on = true) const { return with(&RNNOptions::both_ways_, on.value); }
    [[nodiscard]] RNNOptions batch_first(Flag on = true) const { return with(&RNNOptions::batch_first_, on.value); }
    [[nodiscard]] RNNOptions bias(Flag on = true) const { return with(&RNNOptions::bias_, on.value); }
    /// On the output of every layer but the last.
    [[nodiscard]] RNNOptions dropout(double p) const { return with(&RNNOptions::dropout_, p); }

private:
    template <class Cell>
    friend class detail::bases::Recurrent;

    template <class T>
    RNNOptions with(T RNNOptions::*option, T value) const {
        RNNOptions result = *this;
        result.*option = value;
        return result;
    }

    std::int64_t layers_ = 1;
    double dropout_ = 0;
    bool both_ways_ = false;
    bool batch_first_ = false;
    bool bias_ = true;
};

/// Each is (layers * directions, N, hidden), or for an LSTMCell (N, hidden).
struct LSTMState {
    Var h;
    Var c;
};

template <class State>
struct RNNResult {
    Var output; ///< the last layer's at every step, with the directions side by side
    State state;
};

} // namespace nn

namespace detail {

// A cell's `step` is given the projections of the input and of the last output, and updates the parts of the state.

struct LstmCell {
    using State = nn::LSTMState;
    static constexpr const char* name = "LSTM";
    static constexpr const char* cell_name = "LSTMCell";
    static constexpr Index gates = 4;
    static constexpr int parts = 2;

    template <class S>
    static auto& part(S& state, int which) {
        return which == 0 ? state.h : state.c;
    }

    template <class X>
    static void step(const X& from_input, X from_hidden, X* state) {
        const List<X> gate = (std::move(from_hidden) + from_input).split(shape_of(state[0])[-1], -1);
        state[1] = gate[1].sigmoid() * state[1] + gate[0].sigmoid() * gate[2].tanh();
        state[0] = gate[3].sigmoid() * state[1].tanh();
    }
};

struct GruCell {
    using State = Var;
    static constexpr const char* name = "GRU";
    static constexpr const char* cell_name = "GRUCell";
    static constexpr Index gates = 3;
    static constexpr int parts = 1;

    template <class S>
    static S& part(S& state, int) {
        return state;
    }

    template <class X>
    static void step(const X& from_input, const X& from_hidden, X* state) {
        const Index size = shape_of(state[0])[-1];
        const List<X> input = from_input.split(size, -1), hidden = from_hidden.split(size, -1);
        const X reset = (input[0] + hidden[0]).sigmoid(), update = (input[1] + hidden[1]).sigmoid();
        const X candidate = (input[2] + reset * hidden[2]).tanh();
        state[0] = (1 - update) * candidate + update * state[0];
    }
};

/// A state of this shape for the input `x`, with zeros for the parts that are not given.
template <class Cell>
typename Cell::State completed_state(typename Cell::State state, const Shape& shape, const Var& x, const Var& weight) {
    for (int i = 0; i < Cell::parts; ++i) {
        Var& part = Cell::part(state, i);
        if (!part.defined()) part = filled(shape, 0, float_type(weight.dtype()), device_of(x));
        if (shape_of(part) != shape) fail<ShapeError>("the state must be ", shape, ", not ", shape_of(part));
        require_one_device(x, part);
    }
    return state;
}

namespace bases {

/// One step of a Recurrent layer. The input is (N, in) or (in).
template <class Cell>
class RecurrentCell : public Layer<RecurrentCell<Cell>> {
public:
    using State = typename Cell::State;

    Var weight_ih; ///< (gates * hidden, in)
    Var weight_hh; ///< (gates * hidden, hidden)
    Var bias_ih;   ///< (gates * hidden), or undefined
    Var bias_hh;

    RecurrentCell(Integer in, Integer hidden, Random& random, Flag has_bias = true) {
        const Call call(Cell::cell_name);
        require_positive("the input size", in);
        require_positive("the hidden size", hidden);
        const Index rows = Shape(Cell::gates, hidden.value).numel();
        weight_ih = fan_in_parameter({rows, in.value}, hidden, random);
        weight_hh = fan_in_parameter({rows, hidden.value}, hidden, random);
        if (!has_bias) return;
        bias_ih = fan_in_parameter(rows, hidden, random);
        bias_hh = fan_in_parameter(rows, hidden, random);
    }

    /// Gives the next state. The first is by default zeros.
    [[nodiscard]] State forward(const Var& input, const State& previous = {}) const {
        const Call call(Cell::cell_name, input);
        const Shape& shape = shape_of(input);
        const Index in = weight_ih.shape()[1], hidden = weight_hh.shape()[1];
        if ((shape.rank() != 1 && shape.rank() != 2) || shape[-1] != in)
            fail<ShapeError>("the input must be (N, ", in, ") or (", in, ")");
        State state = completed_state<Cell>(previous, shape.with(-1, hidden), input, weight_hh);
        Var parts[Cell::parts];
        for (int i = 0; i < Cell::parts; ++i) parts[i] = std::move(Cell::part(state, i));
        Cell::step(nn::linear(input, weight_ih, bias_ih), nn::linear(parts[0], weight_hh, bias_hh), parts);
        for (int i = 0; i < Cell::parts; ++i) Cell::part(state, i) = std::move(parts[i]);
        return state;
    }

    [[nodiscard]] State operator()(const Var& input, const State& previous = {}) const {
        return forward(input, previous);
    }

    void name_members(nn::Members& add) {
        add("weight_ih", weight_ih)("weight_hh", weight_hh)("bias_ih", bias_ih)("bias_hh", bias_hh);
    }
};

/// The input is (length, N, in), or with `batch_first` (N, length, in), or (length, in).
template <class Cell>
class Recurrent : public Layer<Recurrent<Cell>> {
public:
    using State = typename Cell::State;

    Recurrent(Integer in, Integer hidden, Random& random, const nn::RNNOptions& options = {})
        : options_(options), in_(in), hidden_(hidden), dropout_(options.dropout_, random) {
        const Call call(Cell::name);
        require_positive("the input size", in);
        require_positive("the hidden size", hidden);
        require_positive("the number of layers", options.layers_);
        const Index rows = Shape(Cell::gates, hidden_).numel();
        const auto draw = [&](const Shape& shape) { return fan_in_parameter(shape, hidden_, random); };
        for (Index layer = 0; layer < options.layers_; ++layer)
            for (Index direction = 0; direction < directions(); ++direction)
                passes_.push_back({draw({rows, layer == 0 ? in_ : directions() * hidden_}), draw({rows, hidden_}),
                                   options.bias_ ? draw(rows) : Var(), options.bias_ ? draw(rows) : Var()});
    }

    /// The state is that of an earlier call, or by default zeros.
    [[nodiscard]] nn::RNNResult<State> forward(const Var& input, const State& state = {}) const {
        const Call call(Cell::name, input);
        const Shape& shape = shape_of(input);
        const bool swaps_axes = options_.batch_first_ && shape.rank() == 3;
        if ((shape.rank() != 2 && shape.rank() != 3) || shape[-1] != in_ || shape[swaps_axes ? 1 : 0] == 0)
            fail<ShapeError>("the input must be ", options_.batch_first_ ? "(N, length, " : "(length, N, ", in_,
                             ") or (length, ", in_, "), with a length above 0");
        Var x = swaps_axes ? input.transpose(0, 1) : input;
        const Shape state_shape = shape_of(x).with(0, options_.layers_ * directions()).with(-1, hidden_);
        const State first = completed_state<Cell>(state, state_shape, x, passes_[0].weight_hh);
        List<Var> last[Cell::parts];
        for (Index layer = 0; layer < options_.layers_; ++layer) {
            if (layer > 0) x = dropout_.forward(x);
            List<Var> outputs;
            for (Index direction = 0; direction < directions(); ++direction) {
                const Index number = layer * directions() + direction;
                Var parts[Cell::parts];
                for (int i = 0; i < Cell::parts; ++i) parts[i] = Cell::part(first, i)[number];
                outputs.push_back(sweep(passes_[to_size(number)], x, direction == 1, parts));
                for (int i = 0; i < Cell::parts; ++i) last[i].push_back(std::move(parts[i]));
            }
            x = directions() == 1 ? outputs[0] : concat(outputs, -1);
        }
        nn::RNNResult<State> result{swaps_axes ? x.transpose(0, 1) : x, {}};
        for (int i = 0; i < Cell::parts; ++i) Cell::part(result.state, i) = stack(last[i], 0);
        return result;
    }

    [[nodiscard]] nn::RNNResult<State> operator()(const Var& input, const State& state = {}) const {
        return forward(input, state);
    }

    void name_members(nn::Members& add) {
        for (Index number = 0; number < static_cast<Index>(passes_.size()); ++number) {
            Weights& pass = passes_[to_size(number)];
            const auto name = [&](const char* stem, Var& parameter) {
                add(Message().add(stem, number / directions(), number % directions() ? "_reverse" : "").c_str(),
                    parameter);
            };
            name("weight_ih_l", pass.weight_ih);
            name("weight_hh_l", pass.weight_hh);
            name("bias_ih_l", pass.bias_ih);
            name("bias_hh_l", pass.bias_hh);
        }
        add("dropout", dropout_);
    }

private:
    /// Of one layer in one direction.
    struct Weights {
        Var weight_ih, weight_hh, bias_ih, bias_hh;
    };

    Index directions() const { return options_.both_ways_ ? 2 : 1; }

    /// One product projects the whole input. The gradient of each step's row is added to that of the whole in place,
    /// so the backward pass too takes time in proportion to the length.
    static Var sweep(const Weights& weights, const Var& x, bool backwards, Var* state) {
        const Var projected = nn::linear(x, weights.weight_ih, weights.bias_ih);
        const Index length = shape_of(x)[0];
        List<Var> outputs;
        outputs.reserve(to_size(length));
        for (Index t = 0; t < length; ++t) {
            Cell::step(projected[backwards ? length - 1 - t : t],
                       nn::linear(state[0], weights.weight_hh, weights.bias_hh), state);
            outputs.push_back(state[0]);
        }
        if (backwards) std::reverse(outputs.begin(), outputs.end());
        return stack(outputs, 0);
    }

    nn::RNNOptions options_;
    Index in_;
    Index hidden_;
    nn::Dropout dropout_;
    List<Weights> passes_;
};

} // namespace bases
} // namespace detail

namespace nn {

using LSTM = detail::bases::Recurrent<detail::LstmCell>;
using GRU = detail::bases::Recurrent<detail::GruCell>;
using LSTMCell = detail::bases::RecurrentCell<detail::LstmCell>;
using GRUCell = detail::bases::RecurrentCell<detail::GruCell>;

} // namespace nn
} // namespace nabla
