// Layers without parameters. They give a Tensor for a Tensor, and a Var for a Var.
#pragma once

#include "../ops/activations.hpp"
#include "../ops/gated_activations.hpp"
#include "../ops/softmax.hpp"
#include "clone.hpp"
#include "dropout.hpp"
#include "initialization.hpp"
#include "module.hpp"

namespace nabla::nn {

// The input is taken by value, so that a temporary gives its buffer to the result.
#define NABLA_X(Name, function)                                                                                        \
    struct Name : detail::Layer<Name> {                                                                                \
        template <class X>                                                                                             \
        [[nodiscard]] detail::Joint<X> forward(X x) const {                                                            \
            return std::move(x).function();                                                                            \
        }                                                                                                              \
    };
NABLA_X(ReLU, relu)
NABLA_X(Sigmoid, sigmoid)
NABLA_X(Tanh, tanh)
NABLA_X(SiLU, silu)
NABLA_X(GELU, gelu)
NABLA_X(GELUTanh, gelu_tanh)
NABLA_X(Softplus, softplus)
NABLA_X(Hardsigmoid, hardsigmoid)
NABLA_X(Hardswish, hardswish)
NABLA_X(Mish, mish)
NABLA_X(LogSigmoid, log_sigmoid)
#undef NABLA_X

#define NABLA_X(Name, function, Setting, usual)                                                                        \
    class Name : public detail::Layer<Name> {                                                                          \
    public:                                                                                                            \
        Name() = default;                                                                                              \
        explicit Name(Setting setting) : setting_(setting) {}                                                          \
        template <class X>                                                                                             \
        [[nodiscard]] detail::Joint<X> forward(X x) const {                                                            \
            detail::note_module(*this);                                                                                \
            return std::move(x).function(setting_);                                                                    \
        }                                                                                                              \
                                                                                                                       \
    private:                                                                                                           \
        Setting setting_ = usual;                                                                                      \
    };
NABLA_X(LeakyReLU, leaky_relu, double, 0.01)
NABLA_X(ELU, elu, double, 1)
NABLA_X(Softmax, softmax, Axis, -1)
NABLA_X(LogSoftmax, log_softmax, Axis, -1)
#undef NABLA_X

struct Identity : detail::Layer<Identity> {
    template <class X>
    [[nodiscard]] detail::Joint<X> forward(X x) const {
        return x;
    }
};

/// By default it keeps the batch axis.
class Flatten : public detail::Layer<Flatten> {
public:
    Flatten() = default;
    explicit Flatten(Axis start, Axis end = -1) : start_(start), end_(end) {}

    template <class X>
    [[nodiscard]] detail::Joint<X> forward(const X& x) const {
        detail::note_module(*this);
        return x.flatten(start_, end_);
    }

private:
    Axis start_ = 1;
    Axis end_ = -1;
};

/// It draws from a stream of its own, which `Module::random_state` saves. Only the seed comes from `random`.
class Dropout : public detail::Layer<Dropout> {
public:
    NABLA_LAZY Dropout(double p, Random& random) : p_(p) {
        using namespace detail;
        const Call call("Dropout");
        if (!(p >= 0 && p <= 1)) fail<Error>("the probability must be in [0, 1]");
        if (p == 0) return;
        const Tensor seed = random.randint(0, max_index, {});
        require_elements(body(seed));
        stream_ = Var::constant(stream_tensor({*elements<std::uint64_t>(seed), 0}));
        Access::node(stream_)->is_member.store(true);
    }

    template <class X>
    [[nodiscard]] detail::Joint<X> forward(const X& x) const {
        using namespace detail;
        note_module(*this);
        const Call call("Dropout", x);
        if (!stream_.defined()) return x;
        Node& state = *Access::node(stream_);
        if (LeafObserver::current) LeafObserver::current->used(state);
        if (!is_training()) return x;
        StreamPosition position = position_in(state.value);
        const Shape one;
        Tensor key =
            traced_draw(position, {DrawRequest::Kind::LayerKey, one, DType::I64, 0, 0, 0, nullptr, {}, &state});
        if (!key.defined()) {
            key = uninitialized(one, DType::I64);
            *elements<std::uint64_t>(key) = next_layer_key(position);
        }
        X y = apply<DropElements>({p_}, x, key);
        move_stream(state, position);
        return y;
    }

    void name_members(Members& add) { add.random_state("stream", stream_); }

private:
    double p_;
    Var stream_; ///< the seed, and the number of calls so far; undefined if `p_` is 0
};

} // namespace nabla::nn
