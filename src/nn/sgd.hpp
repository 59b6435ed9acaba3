// Stochastic gradient descent, with PyTorch's update rule and defaults.
#pragma once

#include "../kernels/nn/sgd.hpp"
#include "optimizer.hpp"

namespace nabla {
namespace detail {
namespace bases {

struct SgdMethod {
    static constexpr const char* arrays[] = {"momentum_buffer"};
    SgdRates rates;

    bool has_array(int) const { return rates.momentum != 0; }
    double& momentum() { return rates.momentum; }

    template <class Function>
    void for_each_setting(const Function& function) {
        function("momentum", rates.momentum);
        function("dampening", rates.dampening);
        function("weight_decay", rates.weight_decay);
        function("nesterov", rates.nesterov);
    }

    void check() const {
        if (!(rates.momentum >= 0 && rates.weight_decay >= 0 && detail::is_finite_number(rates.dampening)))
            fail<Error>("the momentum and weight_decay must not be negative, and the dampening must be finite");
        if (rates.nesterov && (rates.momentum == 0 || rates.dampening != 0))
            fail<Error>("nesterov needs a momentum, and no dampening");
    }

    template <class T>
    void update(T* parameters, const T* gradients, T* const* velocities, Index count, double lr, Index step) const {
        // The first gradient is not dampened: it becomes the velocity.
        sgd_update(parameters, gradients, velocities[0], count,
                   {lr, rates.momentum, step == 1 ? 0 : rates.dampening, rates.weight_decay, rates.nesterov});
    }
};

} // namespace bases

NABLA_COMPILED_ONCE(void update_elements(bases::SgdMethod&, const Tensor&, const Tensor&, const Tensor*, double,
                                         Index));

} // namespace detail

namespace optim {

class SGD : public detail::bases::ElementwiseOptimizer<detail::bases::SgdMethod> {
public:
    /// The parameters are distinct F32 or F64 leaves. `weight_decay` adds that multiple of each to its gradient.
    NABLA_LAZY explicit SGD(const List<Var>& parameters, double lr = 1e-3, double momentum = 0, double dampening = 0,
                            double weight_decay = 0, Flag nesterov = false)
        : ElementwiseOptimizer("SGD", parameters, lr, {{lr, momentum, dampening, weight_decay, nesterov}}) {}
};

} // namespace optim
} // namespace nabla
