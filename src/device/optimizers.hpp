// The updates of Adam and SGD on a device. All their tensors are contiguous, and the written ones are private.
#pragma once

#include "../kernels/nn/adam.hpp"
#include "../kernels/nn/sgd.hpp"
#include "../nn/optimizer.hpp"
#include "fallback.hpp"

#ifdef NABLA_VULKAN
namespace nabla::detail::gpu {

/// The constants of shaders/optimizer.comp.
enum class Update : std::uint8_t { Adam, Plain, Momentum, Nesterov };

template <class... Rates>
void run_update(Update update, const Space& space, Rates... rates) {
    space.for_pieces(0, 1, [&](const Space& piece) {
        Parameters parameters;
        piece.add_offsets(parameters);
        piece.dispatch_each(Shader(spirv::optimizer, update), parameters.add(piece.points(), rates...), piece.points(),
                            2);
    });
}

inline void update_with(const AdamRates& rates, const Space& space, double lr, Index step) {
    AdamCorrections corrections;
    corrections.move_to(step, rates);
    run_update(Update::Adam, space, lr * corrections.of_mean, rates.decoupled ? 0.0 : rates.weight_decay,
               rates.decoupled ? 1 - lr * rates.weight_decay : 1.0, rates.beta1, 1 - rates.beta1, rates.beta2,
               1 - rates.beta2, corrections.of_root, rates.eps);
}

inline void update_with(const SgdRates& rates, const Space& space, double lr, Index step) {
    const Update update = rates.momentum == 0 ? Update::Plain : rates.nesterov ? Update::Nesterov : Update::Momentum;
    run_update(update, space, lr, rates.weight_decay, 1.0, rates.momentum, step == 1 ? 1.0 : 1 - rates.dampening);
}

template <class Method>
void update_elements(Method& method, const Tensor& value, const Tensor& gradient, const Tensor* arrays, double lr,
                     Index step) {
    if (are_single(value)) {
        Space space{{written(value), read(gradient), written(arrays[0]), written(arrays[1])}, {}};
        space.add({shape_of(value).numel(), {1, 1, 1, 1}});
        return update_with(method.rates, space, lr, step);
    }
    count_fallback(device_of(value));
    const Tensor copies[] = {on_host(arrays[0]), on_host(arrays[1]), on_host(value)};
    detail::update_elements(method, copies[2], on_host(gradient), copies, lr, step);
    for (int i = 0; i < 3; ++i)
        if (copies[i].defined()) detail::overwrite(i < 2 ? arrays[i] : value, copies[i]);
}

} // namespace nabla::detail::gpu
#endif
