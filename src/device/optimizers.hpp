// The updates of Adam, SGD and RMSprop on a device. All their tensors are contiguous, and the written ones are private.
#pragma once

#include "../kernels/nn/adam.hpp"
#include "../kernels/nn/sgd.hpp"
#include "../nn/rmsprop.hpp"
#include "fallback.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

/// The constants of shaders/optimizer.comp.
enum class Update : std::uint8_t { Adam, Plain, Momentum, Nesterov, Rms, RmsMomentum, RmsCentered };

/// The bindings of that shader. The last two may be undefined.
struct UpdateArrays {
    const Tensor &values, &gradients, &means, &mean_squares;
};

template <class... Rates>
void run_update(Update update, const UpdateArrays& a, Rates... rates) {
    Space space{{written(a.values), read(a.gradients), written(a.means), written(a.mean_squares)}, {}};
    space.add({shape_of(a.values).numel(), {1, 1, 1, 1}});
    space.for_pieces(0, 1, [&](const Space& piece) {
        Parameters parameters;
        piece.add_offsets(parameters);
        piece.dispatch_each(Shader(spirv::optimizer, update), parameters.add(piece.points(), rates...), piece.points(),
                            2);
    });
}

inline void update_with(const AdamRates& rates, const Tensor& value, const Tensor& gradient, const Tensor* arrays,
                        double lr, Index step) {
    AdamCorrections corrections;
    corrections.move_to(step, rates);
    run_update(Update::Adam, {value, gradient, arrays[0], arrays[1]}, lr * corrections.of_mean,
               rates.decoupled ? 0.0 : rates.weight_decay, rates.decoupled ? 1 - lr * rates.weight_decay : 1.0,
               rates.beta1, 1 - rates.beta1, rates.beta2, 1 - rates.beta2, corrections.of_root, rates.eps);
}

inline void update_with(const SgdRates& rates, const Tensor& value, const Tensor& gradient, const Tensor* arrays,
                        double lr, Index step) {
    const Update update = rates.momentum == 0 ? Update::Plain : rates.nesterov ? Update::Nesterov : Update::Momentum;
    run_update(update, {value, gradient, arrays[0], {}}, lr, rates.weight_decay, 1.0, rates.momentum,
               step == 1 ? 1.0 : 1 - rates.dampening);
}

NABLA_LAZY void update_with(const RmspropRates& rates, const Tensor& value, const Tensor& gradient,
                            const Tensor* arrays, double lr, Index) {
    const Tensor &mean_squares = arrays[0], &velocities = arrays[1], &means = arrays[2];
    const double alpha = rates.alpha, decay = rates.weight_decay;
    if (rates.momentum != 0 && !rates.centered)
        return run_update(Update::RmsMomentum, {value, gradient, velocities, mean_squares}, lr, decay, 1.0,
                          rates.momentum, 1.0, alpha, 1 - alpha, 1.0, rates.eps);
    run_update(rates.centered ? Update::RmsCentered : Update::Rms, {value, gradient, means, mean_squares},
               rates.momentum == 0 ? lr : 0.0, decay, 1.0, alpha, 1 - alpha, alpha, 1 - alpha, 1.0, rates.eps);
    if (rates.momentum == 0) return;

    // A shader is sure of only four buffers, and this form has five. So the pass above has only moved the averages.
    // Further passes leave those as they are, and add the gradient and the decay, over the deviation, to the velocity.
    const auto add_to_velocities = [&](double kept, double share, const Tensor& term) {
        run_update(Update::RmsCentered, {velocities, term, means, mean_squares}, -share, 0.0, kept, 1.0, 0.0, 1.0, 0.0,
                   1.0, rates.eps);
    };
    add_to_velocities(rates.momentum, 1, gradient);
    if (decay != 0) add_to_velocities(1, decay, value);
    run_update(Update::Plain, {value, velocities, {}, {}}, lr, 0.0, 1.0);
}

template <class Method>
void update_elements(Method& method, const Tensor& value, const Tensor& gradient, const Tensor* arrays, double lr,
                     Index step) {
    if (are_single(value)) return update_with(method.rates, value, gradient, arrays, lr, step);
    count_fallback(device_of(value));
    const Tensor new_value = on_host(value);
    Tensor copies[to_size(array_count<Method>)];
    for (int j = 0; j < array_count<Method>; ++j) copies[j] = on_host(arrays[j]);
    detail::update_elements(method, new_value, on_host(gradient), copies, lr, step);
    for (int j = 0; j < array_count<Method>; ++j)
        if (copies[j].defined()) detail::overwrite(arrays[j], copies[j]);
    detail::overwrite(value, new_value);
}

} // namespace nabla::detail::gpu
#endif
