// The RMSprop optimizer, with PyTorch's update rule and defaults.
#pragma once

#include "../kernels/nn/rmsprop.hpp"
#include "optimizer.hpp"

namespace nabla {
namespace detail {
namespace bases {

struct RmspropMethod {
    static constexpr const char* arrays[] = {"square_avg", "momentum_buffer", "grad_avg"};
    RmspropRates rates;

    bool has_array(int j) const { return j == 0 || (j == 1 ? rates.momentum != 0 : rates.centered); }
    double& momentum() { return rates.momentum; }

    template <class Function>
    void for_each_setting(const Function& function) {
        function("alpha", rates.alpha);
        function("eps", rates.eps);
        function("weight_decay", rates.weight_decay);
        function("momentum", rates.momentum);
        function("centered", rates.centered);
    }

    void check() const {
        if (!(rates.alpha >= 0 && rates.alpha <= 1 && rates.eps >= 0 && rates.weight_decay >= 0 && rates.momentum >= 0))
            fail<Error>("alpha must be in [0, 1], and eps, weight_decay and the momentum not negative");
    }

    template <class T>
    void update(T* parameters, const T* gradients, T* const* state, Index count, double lr, Index) {
        rates.lr = lr;
        rmsprop_update<T>({parameters, gradients, state[0], state[1], state[2]}, count, rates);
    }
};

} // namespace bases

NABLA_COMPILED_ONCE(void update_elements(bases::RmspropMethod&, const Tensor&, const Tensor&, const Tensor*, double,
                                         Index));

} // namespace detail

namespace optim {

class RMSprop : public detail::bases::ElementwiseOptimizer<detail::bases::RmspropMethod> {
public:
    /// The parameters are distinct F32 or F64 leaves. `alpha` is the share of the past in the running averages.
    NABLA_LAZY explicit RMSprop(const List<Var>& parameters, double lr = 1e-2, double alpha = 0.99, double eps = 1e-8,
                                double weight_decay = 0, double momentum = 0, Flag centered = false)
        : ElementwiseOptimizer("RMSprop", parameters, lr, {{lr, alpha, eps, weight_decay, momentum, centered}}) {}
};

} // namespace optim
} // namespace nabla
