// The options of the losses: their edges, and what they refuse.
#include "support.hpp"

namespace test_losses {

using namespace support;

TEST_CASE("what a loss skips or gives no weight reaches neither its value nor its gradient") {
    const nn::LossOptions each = nn::LossOptions().reduction(nn::Reduction::None);
    const Tensor logits = tensor({{0.0, 0.0, -inf}, {not_a_number, -inf, inf}}, F64), labels = tensor({1, -100});
    const auto loss = [&](const Var& x) { return nn::cross_entropy(x, labels, each.weight(tensor({1, 3, 1}))); };
    CHECK_CLOSE(loss(logits), tensor({3 * std::log(2), 0.0}, F64), 1e-15);
    CHECK_CLOSE(gradient_at(logits, loss), tensor({{1.5, -1.5, 0.0}, {0.0, 0.0, 0.0}}), 1e-15);
    CHECK_SAME(nn::cross_entropy(logits, labels, each.label_smoothing(0.1)), tensor({inf, 0.0}));
    CHECK_CLOSE(nn::cross_entropy(logits[0], tensor(2), each.label_smoothing(1).weight(tensor({3, 0, 0}))),
                tensor(std::log(2), F64), 1e-15);

    const auto all_skipped = [](const Var& x) { return nn::nll_loss(x, tensor({-100, -100})); };
    CHECK_SAME(all_skipped(logits), tensor({not_a_number}));
    CHECK_SAME(gradient_at(logits, all_skipped), logits.zeros_like());

    const Tensor logs = tensor({-1.0, -inf}), targets = tensor({1, 0});
    CHECK_SAME(nn::kl_div(logs, targets, each), tensor({1, 0}));
    CHECK_SAME(gradient_at(logs, [&](const Var& x) { return nn::kl_div(x, targets, each); }), tensor({-1, 0}));
    CHECK_SAME(gradient_at(targets, [&](const Var& y) { return nn::kl_div(logs, y, each); }), tensor({2, 0}));
    CHECK_SAME(nn::bce_with_logits(tensor({inf, -inf}), targets, each.pos_weight(tensor(2))), tensor({0, 0}));
}

TEST_CASE("losses with options keep small values, and overflow only if their result does") {
    const nn::LossOptions sum = nn::LossOptions().reduction(nn::Reduction::Sum);
    CHECK_CLOSE(nn::cross_entropy(tensor({20, 0, 0}), tensor(0), sum) / (2 * std::exp(-20)), tensor({1}), 1e-6);
    const Tensor huge = Tensor::full({4}, 3e38), zero = tensor(0);
    CHECK_CLOSE(nn::l1_loss(huge, zero), tensor({3e38}), 1e-6);
    CHECK_CLOSE(nn::huber_loss(huge, zero), tensor({3e38}), 1e-6);
    CHECK_SAME(gradient_at(tensor({-inf}), [&](const Var& x) { return nn::huber_loss(x, zero); }), tensor({-1}));
}

TEST_CASE("an option that a loss cannot use is an error") {
    const nn::LossOptions options;
    const Tensor x = Tensor::ones({2, 3}), labels = tensor({0, 2}), w = tensor({1, 2});
    CHECK_ERROR(Error, nn::mse_loss(x, x, options.label_smoothing(0)), "mse_loss", "no use for label_smoothing");
    CHECK_ERROR(Error, nn::nll_loss(x, labels, options.label_smoothing(0.1)), "nll_loss", "label_smoothing");
    CHECK_ERROR(Error, nn::kl_div(x, x, options.weight(x)), "kl_div", "weight");
    CHECK_ERROR(Error, nn::l1_loss(x, x, options.delta(1)), "l1_loss", "delta");
    CHECK_ERROR(Error, nn::cross_entropy(x, labels, options.pos_weight(x)), "cross_entropy", "pos_weight");
    CHECK_ERROR(Error, nn::huber_loss(x, x, options.reduction(nn::Reduction::BatchMean)), "BatchMean");
    CHECK_ERROR(Error, nn::huber_loss(x, x, options.delta(0)), "delta must be positive");
    CHECK_ERROR(Error, nn::cross_entropy(x, labels, options.label_smoothing(2)), "[0, 1]");
    CHECK_ERROR(ShapeError, nn::cross_entropy(x, labels, options.weight(w)), "cross_entropy", "(3), one for each");
    CHECK_ERROR(ShapeError, nn::bce_with_logits(x, x, options.weight(w)), "bce_with_logits", "weight, (2)");
    CHECK_ERROR(ShapeError, nn::nll_loss(x, tensor({0, 3})), "nll_loss", "label 3");
    CHECK_ERROR(ShapeError, nn::l1_loss(w.unsqueeze(1), w), "l1_loss", "one shape");
}

} // namespace test_losses
