// One layer of an LSTM or a GRU in one direction, or one step of it, as a single operation. In a small layer the twenty
// operations of a step would take longer to set up than to compute.
#pragma once

#include "../kernels/nn/recurrent.hpp"
#include "../kernels/reduce/row_sums.hpp"
#include "../ops/activations.hpp"
#include "../ops/joining.hpp"
#include "../ops/operators.hpp"
#include "quantized_parameter.hpp"

namespace nabla::detail {

enum class Sweep : std::uint8_t { OneStep, Forwards, Backwards };

/// It is an LSTM if the state has a `c`, and else a GRU. It gives the last `h` and `c`, and the `h` of every step. The
/// state is shaped like `x` but for its last axis. In a sequence the first axis of `x` is time, and that of the state
/// is 1.
struct RecurrentSweep : Fused<7> {
    static constexpr const char* name = "recurrent_sweep";
    static constexpr int optional_inputs = 3;
    static constexpr int outputs = 3;
    struct Attributes {
        Attribute<Sweep> sweep;
    };

    /// Quantized weights are undefined here, and left to the formula. So are wrong shapes, which its operations report.
    NABLA_LAZY static bool has_kernel(Attributes, const Tensor& x, const Tensor& weight_ih, const Tensor& weight_hh,
                                      const Tensor& h, const Tensor& c, const Tensor& bias_ih, const Tensor& bias_hh) {
        if (!weight_ih.defined() || !weight_hh.defined() || !device_of(x).is_cpu()) return false;
        const DType dtype = body(x).dtype;
        for (const Tensor* const input : {&weight_ih, &weight_hh, &bias_ih, &bias_hh})
            if (!is_plain_factor(*input, dtype)) return false;
        if (!is_plain_matrix(h, dtype) || !is_plain_matrix(c, dtype)) return false;
        const Index size = shape_of(h).end()[-1], width = (c.defined() ? 4 : 3) * size;
        const auto has_shape = [&](const Tensor& input, int rank, Index last) {
            if (!input.defined()) return true;
            const Shape& shape = shape_of(input);
            return shape.rank() == rank && *shape.begin() == width && shape.end()[-1] == last;
        };
        return has_shape(weight_ih, 2, shape_of(x).end()[-1]) && has_shape(weight_hh, 2, size) &&
               has_shape(bias_ih, 1, width) && has_shape(bias_hh, 1, width) && body(h).contiguous &&
               (!c.defined() || body(c).contiguous);
    }

    NABLA_LAZY static std::array<Spec, 3> infer(Attributes a, const Tensor& x, const Tensor&, const Tensor&,
                                                const Tensor& h, const Tensor& c, const Tensor&, const Tensor&) {
        const Shape& state = shape_of(h);
        const DType dtype = body(h).dtype;
        return {Spec(state, dtype), c.defined() ? Spec(state, dtype) : Spec(),
                a.sweep == Sweep::OneStep ? Spec() : Spec(state.with(0, shape_of(x)[0]), dtype)};
    }

    NABLA_LAZY static void eval(Attributes a, const Tensor& x, const Tensor& weight_ih, const Tensor& weight_hh,
                                const Tensor& h, const Tensor& c, const Tensor& bias_ih, const Tensor& bias_hh,
                                const Tensor& last_h, const Tensor& last_c, const Tensor& every_h) {
        const Index size = shape_of(weight_hh)[1], width = shape_of(weight_hh)[0], count = shape_of(h).numel();
        const Index rows = count / size, length = every_h.defined() ? shape_of(x)[0] : 1;
        const Tensor projected = nn::linear(x, weight_ih, bias_ih);
        const Tensor bias = bias_hh.defined() ? cast(bias_hh, body(h).dtype) : bias_hh;
        with_float_type(body(h).dtype, [&](auto type) {
            using T = decltype(type);
            const Workspace<T> from_hidden(rows * width);
            T* const results = elements<T>(every_h.defined() ? every_h : last_h);
            const T *old_h = elements<T>(h), *old_c = or_null<T>(c);
            for (Index done = 0; done < length; ++done) {
                const Index t = a.sweep == Sweep::Backwards ? length - 1 - done : done;
                multiply_as<T>({{old_h, rows, size, size, 1},
                                plain_matrix<const Untyped>(weight_hh, true),
                                {from_hidden.data(), rows, width, width, 1},
                                1,
                                false,
                                or_null<T>(bias)});
                const T* const from_input = elements<T>(projected) + t * rows * width;
                const GateRows<T> step{size,
                                       from_input,
                                       from_hidden.data(),
                                       old_c ? old_c : old_h,
                                       results + t * count,
                                       or_null<T>(last_c)};
                parallel_ranges(rows, 8 * width, [&](Index begin, Index end) {
                    if (step.c) costly_call<LstmGatesKernel, T>(&step, begin, end);
                    else costly_call<GruGatesKernel, T>(&step, begin, end);
                });
                old_h = step.h;
                old_c = step.c;
            }
            if (every_h.defined()) std::copy_n(old_h, count, elements<T>(last_h));
        });
    }

    /// One product projects the whole input. The gradient of each step's row is added to that of the whole in place,
    /// so the backward pass too takes time in proportion to the length.
    NABLA_LAZY static std::array<Var, 3> formula(Attributes a, const Var& x, const Var& weight_ih, const Var& weight_hh,
                                                 Var h, Var c, const Var& bias_ih, const Var& bias_hh) {
        const Var projected = nn::linear(x, weight_ih, bias_ih);
        const auto advance = [&](const Var& from_input) {
            Var from_hidden = nn::linear(h, weight_hh, bias_hh);
            const Index size = shape_of(h)[-1];
            if (c.defined()) {
                const List<Var> gate = (std::move(from_hidden) + from_input).split(size, -1);
                c = gate[1].sigmoid() * c + gate[0].sigmoid() * gate[2].tanh();
                h = gate[3].sigmoid() * c.tanh();
            } else {
                const List<Var> input = from_input.split(size, -1), hidden = from_hidden.split(size, -1);
                const Var reset = (input[0] + hidden[0]).sigmoid(), update = (input[1] + hidden[1]).sigmoid();
                const Var candidate = (input[2] + reset * hidden[2]).tanh();
                h = (1 - update) * candidate + update * h;
            }
        };
        if (a.sweep == Sweep::OneStep) {
            advance(projected);
            return {std::move(h), std::move(c), Var()};
        }
        h = h[0];
        if (c.defined()) c = c[0];
        const Index length = shape_of(x)[0];
        List<Var> every_h;
        every_h.reserve(to_size(length));
        for (Index done = 0; done < length; ++done) {
            advance(projected[a.sweep == Sweep::Backwards ? length - 1 - done : done]);
            every_h.push_back(h);
        }
        if (a.sweep == Sweep::Backwards) std::reverse(every_h.begin(), every_h.end());
        return {h.unsqueeze(0), c.defined() ? c.unsqueeze(0) : Var(), stack(every_h, 0)};
    }
};
NABLA_PRIMITIVE(RecurrentSweep);

} // namespace nabla::detail
