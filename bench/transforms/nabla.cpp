#include "nabla.hpp"
#include "cases.hpp"

#include <memory>

namespace {

using namespace bench;
using namespace nabla;

Var chain(Work work, const Var& a, const Var& b) {
    switch (work) {
    case Work::relu_chain: return (a * b + a).relu();
    case Work::axpy: return a * 2.5 + b;
    case Work::polynomial: return ((a * 0.5 + 1.5) * a - 2) * a + 0.25;
    case Work::rows_and_columns: return (a - b.narrow(0, 0, 2).flatten().narrow(0, 0, a.size(0)).unsqueeze(1)) * b[0];
    case Work::gate: return a.sigmoid() * b.tanh();
    case Work::gelu: return 0.5 * a * (1 + (0.7978845608 * (a + 0.044715 * a * a * a)).tanh());
    case Work::gaussian: return (-(a - b).square()).exp();
    default: return (a - b).square().sum();
    }
}

/// Calls `function`, compiled, on the same arguments every time. Its results count as one list of numbers.
template <class Function, class... Arguments>
Job compiled_job(Function function, const Arguments&... arguments) {
    const auto compiled = compile(std::move(function));
    const auto run = [=] {
        detail::last_pass_went_back = true;
        static_cast<void>(compiled(arguments...));
    };
    return {run, [=] {
                Values values;
                for (const Var& result : List<Var>{compiled(arguments...)})
                    for (const double value : values_of(result.value())) values.push_back(value);
                return values;
            }};
}

template <class Model>
Job jacobian(const Case& row) {
    const Tensor t = random_tensor(row.sizes, 1, true, 0, 4), y = random_tensor(row.sizes, 2, true);
    const auto residuals = [](const Var& p, const Var& times, const Var& data) {
        return Model::template residual<Var>(p, times, data);
    };
    return compiled_job(jacfwd(residuals), Var(random_tensor({Model::parameters}, 3, true, 0.5, 2)), Var(t), Var(y));
}

/// Each step starts from the state of the one before.
Job lstm_cell(const Case& row) {
    const std::int64_t inputs = row.sizes[0], units = row.sizes[1];
    Initializer initializer;
    Random random(0);
    nn::LSTMCell cell(inputs, units, random);
    for (Var parameter : cell.parameters()) {
        const Shape shape = parameter.shape();
        const Sizes sizes(shape.begin(), shape.end());
        parameter.set_value(tensor_of(initializer(sizes), sizes));
    }
    const auto step = compile([cell](const Var& x, const Var& h, const Var& c) {
        const nn::LSTMState next = cell.forward(x, {h, c});
        return List<Var>{next.h, next.c};
    });
    const Var x = random_tensor({1, inputs}, 1);
    const auto state =
        std::make_shared<List<Var>>(List<Var>{random_tensor({1, units}, 2), random_tensor({1, units}, 3)});
    const auto run = [=] {
        const NoGrad inference;
        *state = step(x, (*state)[0], (*state)[1]);
    };
    return {run, [=] { return run(), run(), values_of((*state)[0].value()); }};
}

template <class Model>
Job kalman_step() {
    constexpr int n = Model::states, m = Model::measurements;
    const auto stacked = [](const auto& items) { return stack(std::vector<Var>(items.begin(), items.end())); };
    const auto moved = [=](const Var& s) { return stacked(Model::template moved<Var>(s)); };
    const auto seen = [=](const Var& s) { return stacked(Model::template seen<Var>(s)); };
    const auto eye = [](int size) { return Tensor::eye(size, DType::F64); };
    const auto step = [=](const Var& state, const Var& covariance, const Var& measured) {
        const Var motion = jacfwd(moved)(state), predicted = moved(state);
        const Var spread = motion.matmul(covariance).matmul(motion.transpose()) + eye(n) * motion_noise;
        const Var sensor = jacfwd(seen)(predicted), shared = spread.matmul(sensor.transpose());
        const Var gain = shared.matmul((sensor.matmul(shared) + eye(m) * sensor_noise).inv());
        return List<Var>{predicted + gain.matmul(measured - seen(predicted)), spread - gain.matmul(shared.transpose())};
    };
    return compiled_job(step, Var(random_tensor({n}, 1, true, 1, 2)), Var(eye(n)),
                        Var(random_tensor({m}, 2, true, 1, 2)));
}

Job per_sample(const Case& row) {
    Initializer initializer;
    List<Var> parameters;
    for (std::size_t i = 2; i < row.sizes.size(); ++i)
        for (const Sizes& sizes : {Sizes{row.sizes[i], row.sizes[i - 1]}, Sizes{row.sizes[i]}})
            parameters.push_back(Var::leaf(tensor_of(initializer(sizes), sizes)));
    const auto gradients = [=](const Var& sample, const Var& label) {
        Var x = nn::linear(sample, parameters[0], parameters[1]);
        for (std::size_t i = 2; i < parameters.size(); i += 2)
            x = nn::linear(x.relu(), parameters[i], parameters[i + 1]);
        return grad(nn::cross_entropy(x, label), parameters);
    };
    std::vector<std::int64_t> labels;
    for (std::int64_t i = 0; i < row.sizes[0]; ++i) labels.push_back(i * 7 % row.sizes.back());
    return compiled_job(vmap(gradients), Var(random_tensor({row.sizes[0], row.sizes[1]}, 1)),
                        Var(tensor_of(labels, {row.sizes[0]})));
}

Job prepare(const Case& row) {
    switch (row.work) {
    case Work::peak_jacobian: return jacobian<Peak>(row);
    case Work::wave_jacobian: return jacobian<Wave>(row);
    case Work::lstm_cell: return lstm_cell(row);
    case Work::car_filter: return kalman_step<Car>();
    case Work::aircraft_filter: return kalman_step<Aircraft>();
    case Work::per_sample: return per_sample(row);
    default: break;
    }
    return compiled_job([work = row.work](const Var& a, const Var& b) { return chain(work, a, b); },
                        Var(random_tensor(row.sizes, 1)), Var(random_tensor(row.sizes, 2)));
}

} // namespace

int main() { return serve_nabla(cases(), prepare); }
