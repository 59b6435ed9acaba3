// The Adam and AdamW optimizers, with PyTorch's update rules and defaults.
#pragma once

#include "../kernels/nn/adam.hpp"
#include "optimizer.hpp"

namespace nabla {
namespace detail {
namespace bases {

struct AdamMethod {
    static constexpr const char* arrays[] = {"exp_avg", "exp_avg_sq"};
    AdamRates rates;
    AdamCorrections corrections = {};

    static bool has_array(int) { return true; }
    double& momentum() { return rates.beta1; }

    template <class Function>
    void for_each_setting(const Function& function) {
        function("beta1", rates.beta1);
        function("beta2", rates.beta2);
        function("eps", rates.eps);
        function("weight_decay", rates.weight_decay);
        function("decoupled_weight_decay", rates.decoupled);
    }

    void check() const {
        if (!(rates.beta1 >= 0 && rates.beta1 < 1 && rates.beta2 >= 0 && rates.beta2 < 1 && rates.eps >= 0 &&
              rates.weight_decay >= 0))
            fail<Error>("the betas must be in [0, 1), and eps and weight_decay not negative");
    }

    template <class T>
    void update(T* parameters, const T* gradients, T* const* averages, Index count, double lr, Index step) {
        rates.lr = lr;
        corrections.move_to(step, rates);
        adam_update<T>({parameters, gradients, averages[0], averages[1]}, count, rates, corrections);
    }
};

} // namespace bases

NABLA_COMPILED_ONCE(void update_elements(bases::AdamMethod&, const Tensor&, const Tensor&, const Tensor*, double,
                                         Index));

} // namespace detail

namespace optim {

class Adam : public detail::bases::ElementwiseOptimizer<detail::bases::AdamMethod> {
public:
    /// The parameters are distinct F32 or F64 leaves. `weight_decay` adds that multiple of each to its gradient.
    NABLA_LAZY explicit Adam(const List<Var>& parameters, double lr = 1e-3, double beta1 = 0.9, double beta2 = 0.999,
                             double eps = 1e-8, double weight_decay = 0)
        : ElementwiseOptimizer("Adam", parameters, lr, {{lr, beta1, beta2, eps, weight_decay, false}}) {}
};

/// Loshchilov and Hutter, "Decoupled weight decay regularization", 2019.
class AdamW : public detail::bases::ElementwiseOptimizer<detail::bases::AdamMethod> {
public:
    /// Each step first shrinks a parameter by the share `lr * weight_decay`.
    NABLA_LAZY explicit AdamW(const List<Var>& parameters, double lr = 1e-3, double beta1 = 0.9, double beta2 = 0.999,
                              double eps = 1e-8, double weight_decay = 1e-2)
        : ElementwiseOptimizer("AdamW", parameters, lr, {{lr, beta1, beta2, eps, weight_decay, true}}) {}
};

} // namespace optim
} // namespace nabla
