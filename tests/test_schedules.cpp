// The learning-rate schedules against PyTorch's (tools/optimizer_references.py), and batches.
#include "support.hpp"

namespace test_schedules {

using namespace support;

optim::Adam new_adam(double lr = 0.5) { return optim::Adam({Var::ones({1})}, lr); }

/// The rate and the momentum.
Tensor settings_of(const optim::Adam& adam) {
    const TensorMap state = adam.state_dict();
    return nabla::stack({state["lr"], state["beta1"]});
}

/// Twenty steps match PyTorch's, and a scheduler with other settings resumes them bit for bit.
template <class Scheduler>
void check_schedule(const char* name, Scheduler (*make)(optim::Adam&), Scheduler (*make_other)(optim::Adam&)) {
    INFO(text(name));
    optim::Adam adam = new_adam(), second = new_adam(7);
    Scheduler scheduler = make(adam), resumed = make_other(second);
    const auto step = [](Scheduler& which) {
        const auto i = static_cast<double>(which.last_epoch());
        if constexpr (std::is_same_v<Scheduler, optim::ReduceLROnPlateau>) which.step(3 + std::sin(i) - i / 20);
        else which.step();
    };
    List<Tensor> rows{settings_of(adam)};
    for (int i = 0; i < 20; ++i) {
        if (i == 4) resumed.load_state_dict(scheduler.state_dict("rates."), "rates.");
        if (i >= 4) {
            CHECK_SAME(settings_of(second), rows.back());
            step(resumed);
        }
        step(scheduler);
        rows.push_back(settings_of(adam));
    }
    const Tensor expected = load_safetensors("tests/data/optimizers.safetensors").at(name);
    CHECK_CLOSE(nabla::stack(rows) / expected, expected.ones_like(), 1e-12);
}

#define MAKER(...) [](optim::Adam& o) { return optim::__VA_ARGS__; }

TEST_CASE("each schedule gives PyTorch's rates and momenta, and can be resumed bit for bit") {
    check_schedule<optim::StepLR>("StepLR", MAKER(StepLR(o, 3)), MAKER(StepLR(o, 1, 2)));
    check_schedule<optim::ExponentialLR>("ExponentialLR", MAKER(ExponentialLR(o, 0.9)), MAKER(ExponentialLR(o, 2)));
    check_schedule<optim::LinearLR>("LinearLR", MAKER(LinearLR(o)), MAKER(LinearLR(o, 1)));
    check_schedule<optim::LinearLR>("LinearLR down", MAKER(LinearLR(o, 0.9, 0.2, 15)), MAKER(LinearLR(o)));
    check_schedule<optim::CosineAnnealingLR>("CosineAnnealingLR", MAKER(CosineAnnealingLR(o, 6, 0.01)),
                                             MAKER(CosineAnnealingLR(o, 1)));
    const auto cycle = MAKER(OneCycleLR(o, 2, 20));
    const auto tuned_cycle = [](optim::Adam& o) {
        const auto shape = optim::OneCycleOptions().pct_start(0.22).linear().three_phase();
        return optim::OneCycleLR(o, 2, 20,
                                 shape.base_momentum(0.5).max_momentum(0.7).div_factor(9).final_div_factor(2));
    };
    check_schedule<optim::OneCycleLR>("OneCycleLR", cycle, tuned_cycle);
    check_schedule<optim::OneCycleLR>("OneCycleLR tuned", tuned_cycle, cycle);
    const auto plateau = MAKER(ReduceLROnPlateau(o, optim::PlateauOptions().patience(1)));
    const auto tuned_plateau = [](optim::Adam& o) {
        const auto judging = optim::PlateauOptions().maximize().threshold(0.5).absolute_threshold().patience(0);
        return optim::ReduceLROnPlateau(o, judging.factor(0.5).cooldown(2).min_lr(0.04).eps(0.03));
    };
    check_schedule<optim::ReduceLROnPlateau>("ReduceLROnPlateau", plateau, tuned_plateau);
    check_schedule<optim::ReduceLROnPlateau>("ReduceLROnPlateau tuned", tuned_plateau, plateau);
}

#undef MAKER

TEST_CASE("two schedules steer one optimizer") {
    optim::Adam adam = new_adam();
    optim::LinearLR warm_up(adam);
    optim::CosineAnnealingLR cosine(adam, 8);
    const Tensor expected = load_safetensors("tests/data/optimizers.safetensors").at("chained");
    for (int i = 0; i < 20; ++i, warm_up.step(), cosine.step()) CHECK_CLOSE(settings_of(adam), expected[i], 1e-14);
}

TEST_CASE("a scheduler follows its optimizer through moves, leaves copies alone, and knows when it is gone") {
    optim::Adam first = new_adam();
    optim::ExponentialLR halving(first, 0.5);
    const optim::Adam copy = first;
    std::vector<optim::Adam> moved;
    moved.push_back(std::move(first));
    moved.reserve(100);
    halving.step();
    CHECK((moved[0].lr() == 0.25 && halving.lr() == 0.25 && copy.lr() == 0.5));
    optim::ExponentialLR of_replaced(moved.emplace_back(new_adam()), 0.5);
    moved.erase(moved.begin());
    CHECK_ERROR(Error, halving.step(), "ExponentialLR", "destroyed or replaced");
    of_replaced.step();
    moved.clear();
    CHECK_ERROR(Error, of_replaced.state_dict(), "state_dict", "destroyed");
}

TEST_CASE("a plateau's metric may be a loss") {
    optim::Adam adam = new_adam();
    optim::ReduceLROnPlateau plateau(adam, optim::PlateauOptions().factor(0.5).patience(0));
    plateau.step(tensor({1}));
    plateau.step(Var::ones({1}));
    CHECK(adam.lr() == 0.25);
}

TEST_CASE("schedulers refuse bad settings and states, and change nothing then") {
    optim::Adam adam = new_adam();
    CHECK_ERROR(Error, optim::StepLR(adam, 0), "StepLR", "step_size");
    CHECK_ERROR(Error, optim::LinearLR(adam, 0), "LinearLR", "start_factor");
    CHECK_ERROR(Error, optim::CosineAnnealingLR(adam, 0), "CosineAnnealingLR", "T_max");
    CHECK_ERROR(Error, optim::ReduceLROnPlateau(adam, optim::PlateauOptions().factor(1)), "factor");
    optim::StepLR steps(adam, 2);
    TensorMap state = steps.state_dict();
    state["lr"] = tensor(9);
    CHECK_ERROR(Error, optim::ExponentialLR(adam, 1).load_state_dict(state), "unexpected: step_size");
    state["step_size"] = tensor(0);
    CHECK_ERROR(Error, steps.load_state_dict(state), "load_state_dict", "step_size");
    CHECK(adam.lr() == 0.5);

    optim::LBFGS lbfgs({Var::ones({1})});
    CHECK_ERROR(Error, optim::OneCycleLR(lbfgs, 1, 5), "OneCycleLR", "cycle_momentum(false)");
    optim::OneCycleLR cycle(lbfgs, 1, 1, optim::OneCycleOptions().cycle_momentum(false));
    cycle.step();
    CHECK_ERROR(Error, cycle.step(), "OneCycleLR", "1 steps");
}

TEST_CASE("batches visit each sample once, with its rows together") {
    Random random(0), twin(0);
    const Tensor labels = Tensor::arange(0, 7, I64);
    List<Tensor> seen;
    for (const auto& [x, y] : batches(3, random, labels.reshape(7, 1) * tensor({1, 2}), labels.clone())) {
        CHECK_SAME(x, y.unsqueeze(1) * tensor({1, 2}));
        seen.push_back(y);
    }
    CHECK((seen.size() == 3 && seen[2].numel() == 1));
    CHECK_SAME(concat(seen), twin.permutation(7));

    CHECK_SAME(batches(3, labels)[-1], tensor({6}));
    CHECK_SAME(batches(3, labels).drop_last()[-1], tensor({3, 4, 5}));
    CHECK(batches(INT64_MAX, labels).size() == 1);
    CHECK(batches(3, random, Tensor::ones({0, 2})).size() == 0);
    CHECK_SAME(gradient_at(labels.f32(), [&](const Var& x) { return batches(5, x, labels)[1][0]; }), labels.ge(5));
    CHECK_ERROR(ShapeError, batches(0, labels), "batches", "positive");
    CHECK_ERROR(ShapeError, batches(2, labels, Tensor::ones({6, 2})), "batches", "(7) and (6, 2)");
    CHECK_ERROR(ShapeError, batches(2, labels, tensor(1)), "batches", "rank 0");
    CHECK_ERROR(ShapeError, batches(3, labels)[3], "batch 3");
}

} // namespace test_schedules
