// LSTM (Hochreiter and Schmidhuber, "Long short-term memory", 1997) and GRU (Cho et al., "Learning phrase
// representations using RNN encoder-decoder", 2014), with PyTorch's order of gates.
#pragma once

#include "recurrent_sweep.hpp"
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
};

/// The `h` and `c` of a state, as RecurrentSweep takes them. Those that are not given are zeros, and a GRU has no `c`.
template <class Cell>
class NABLA_TAG FirstState : Pinned {
public:
    /// The state must have this shape, and be on the device of the input `x`.
    FirstState(const typename Cell::State& state, const Shape& shape, const Var& x, const Var& weight) {
        for (int i = 0; i < Cell::parts; ++i) {
            const Var& part = Cell::part(state, i);
            if (!part.defined()) {
                const DType dtype = quantized_parameter(weight) ? x.dtype() : weight.dtype();
                own_[i] = filled(shape, 0, float_type(dtype), device_of(x));
                continue;
            }
            if (shape_of(part) != shape) fail<ShapeError>("the state must be ", shape, ", not ", shape_of(part));
            require_one_device(x, part);
            parts_[i] = &part;
        }
    }

    const Var& operator[](int i) const { return *parts_[i]; }

private:
    Var own_[2];
    const Var* parts_[2] = {&own_[0], &own_[1]};
};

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
        note_module(*this);
        const Call call(Cell::cell_name, input);
        const Shape& shape = shape_of(input);
        const Index in = weight_ih.shape()[1], hidden = weight_hh.shape()[1];
        if ((shape.rank() != 1 && shape.rank() != 2) || shape[-1] != in)
            fail<ShapeError>("the input must be (N, ", in, ") or (", in, ")");
        const FirstState<Cell> first(previous, shape.with(-1, hidden), input, weight_hh);
        auto results =
            apply<RecurrentSweep>({Sweep::OneStep}, input, weight_ih, weight_hh, first[0], first[1], bias_ih, bias_hh);
        State state{};
        for (int i = 0; i < Cell::parts; ++i) Cell::part(state, i) = std::move(results[to_size(i)]);
        return state;
    }

    [[nodiscard]] State operator()(const Var& input, const State& previous = {}) const {
        return forward(input, previous);
    }

    void name_members(nn::Members& add) {
        add.quantizable("weight_ih", weight_ih)
            .quantizable("weight_hh", weight_hh)("bias_ih", bias_ih)("bias_hh", bias_hh);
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
        note_module(*this);
        const Call call(Cell::name, input);
        const Shape& shape = shape_of(input);
        const bool swaps_axes = options_.batch_first_ && shape.rank() == 3;
        if ((shape.rank() != 2 && shape.rank() != 3) || shape[-1] != in_ || shape[swaps_axes ? 1 : 0] == 0)
            fail<ShapeError>("the input must be ", options_.batch_first_ ? "(N, length, " : "(length, N, ", in_,
                             ") or (length, ", in_, "), with a length above 0");
        Var x = swaps_axes ? input.transpose(0, 1) : input;
        const Shape state_shape = shape_of(x).with(0, options_.layers_ * directions()).with(-1, hidden_);
        const FirstState<Cell> first(state, state_shape, x, passes_[0].weight_hh);
        nn::RNNResult<State> result{};
        if (passes_.size() == 1) { // nothing to take apart or to join
            std::array<Var, 3> results = sweep(0, x, first[0], first[1]);
            for (int i = 0; i < Cell::parts; ++i) Cell::part(result.state, i) = std::move(results[to_size(i)]);
            x = std::move(results[2]);
        } else {
            x = sweep_all(std::move(x), first, result.state);
        }
        result.output = swaps_axes ? x.transpose(0, 1) : std::move(x);
        return result;
    }

    [[nodiscard]] nn::RNNResult<State> operator()(const Var& input, const State& state = {}) const {
        return forward(input, state);
    }

    void name_members(nn::Members& add) {
        for (Index number = 0; number < static_cast<Index>(passes_.size()); ++number) {
            Weights& pass = passes_[to_size(number)];
            const auto name = [&](const char* stem) {
                return Message().add(stem, number / directions(), number % directions() ? "_reverse" : "");
            };
            add.quantizable(name("weight_ih_l").c_str(), pass.weight_ih);
            add.quantizable(name("weight_hh_l").c_str(), pass.weight_hh);
            add(name("bias_ih_l").c_str(), pass.bias_ih);
            add(name("bias_hh_l").c_str(), pass.bias_hh);
        }
        add("dropout", dropout_);
    }

private:
    /// Of one layer in one direction.
    struct Weights {
        Var weight_ih, weight_hh, bias_ih, bias_hh;
    };

    Index directions() const { return options_.both_ways_ ? 2 : 1; }

    /// The outputs of RecurrentSweep for one of the `passes_`.
    std::array<Var, 3> sweep(Index number, const Var& x, const Var& h, const Var& c) const {
        const Weights& w = passes_[to_size(number)];
        const Sweep way = options_.both_ways_ && number % 2 == 1 ? Sweep::Backwards : Sweep::Forwards;
        return apply<RecurrentSweep>({way}, x, w.weight_ih, w.weight_hh, h, c, w.bias_ih, w.bias_hh);
    }

    /// Gives the last layer's output, and sets `last` to the state of every pass.
    Var sweep_all(Var x, const FirstState<Cell>& first, State& last) const {
        List<Var> states[Cell::parts];
        for (Index layer = 0; layer < options_.layers_; ++layer) {
            if (layer > 0) x = dropout_.forward(x);
            List<Var> outputs;
            for (Index direction = 0; direction < directions(); ++direction) {
                const Index number = layer * directions() + direction;
                Var parts[2];
                for (int i = 0; i < Cell::parts; ++i) parts[i] = first[i].narrow(0, number, 1);
                std::array<Var, 3> results = sweep(number, x, parts[0], parts[1]);
                for (int i = 0; i < Cell::parts; ++i) states[i].push_back(std::move(results[to_size(i)]));
                outputs.push_back(std::move(results[2]));
            }
            x = directions() == 1 ? outputs[0] : concat(outputs, -1);
        }
        for (int i = 0; i < Cell::parts; ++i) Cell::part(last, i) = concat(states[i], 0);
        return x;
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
