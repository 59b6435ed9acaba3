// The options of the losses, and what each loss does with its terms at the end.
#pragma once

#include "../ops/operators.hpp"
#include "../ops/sums.hpp"

namespace nabla {
namespace nn {

/// What becomes of a loss's terms. `BatchMean`, for `kl_div`, divides their sum by the extent of axis 0.
/// `Unreduced` is `None` for programs that include X11, which defines that word.
enum class Reduction : std::uint8_t { Mean, Sum, None, BatchMean, Unreduced = None };

} // namespace nn

namespace detail {

/// What a LossOptions holds.
struct LossSettings {
    /// The options that only some losses have, as bits.
    enum Option : std::uint8_t { Weight = 1, PosWeight = 2, Smoothing = 4, Delta = 8, BatchMean = 16 };

    nn::Reduction reduction = nn::Reduction::Mean;
    Tensor weight, pos_weight;
    double smoothing = 0, delta = 1;
    bool has_smoothing = false, has_delta = false;

    /// Whether a kernel that gives a plain mean will do.
    bool is_plain() const {
        return reduction == nn::Reduction::Mean && !weight.defined() && !pos_weight.defined() && smoothing == 0;
    }

    /// The settings of a LossOptions, of which only the `usable` ones may be set.
    template <class Options>
    static const LossSettings& of(const Options& options, int usable) {
        options.settings_.check(usable);
        return options.settings_;
    }

    NABLA_LAZY void check(int usable) const {
        const auto refuse = [&](bool is_set, Option option, const char* name) {
            if (is_set && (usable & option) == 0) fail<Error>("this loss has no use for ", name);
        };
        refuse(weight.defined(), Weight, "a weight");
        refuse(pos_weight.defined(), PosWeight, "pos_weight");
        refuse(has_smoothing, Smoothing, "label_smoothing");
        refuse(has_delta, Delta, "delta");
        refuse(reduction == nn::Reduction::BatchMean, BatchMean, "Reduction::BatchMean");
        if (reduction > nn::Reduction::BatchMean) fail<Error>("there is no such reduction");
        if (!(smoothing >= 0 && smoothing <= 1)) fail<Error>("label_smoothing must be in [0, 1]");
        if (!(delta > 0 && is_finite_number(delta))) fail<Error>("delta must be positive and finite");
    }

    /// If `shares` are given, the mean is the sum of the terms over the sum of those, broadcast to the terms' shape.
    template <class X>
    X reduced(X terms, const Tensor& shares = {}) const {
        const Shape shape = shape_of(terms);
        if (reduction == nn::Reduction::None) return terms;
        if (reduction == nn::Reduction::Sum) return terms.sum();
        if (reduction == nn::Reduction::BatchMean) return terms.sum() / (shape.rank() > 0 ? shape[0] : 1);
        // Unlike a sum, a mean overflows only if its result does.
        return shares.defined() ? terms.mean() / shares.dtype(body(terms).dtype).mean() : terms.mean();
    }
};

} // namespace detail

namespace nn {

/// `LossOptions().reduction(Reduction::None).label_smoothing(0.1).weight(w)`. One that a loss cannot use is an Error.
class LossOptions {
public:
    [[nodiscard]] LossOptions reduction(Reduction how) const {
        LossOptions result = *this;
        result.settings_.reduction = how;
        return result;
    }
    /// For `cross_entropy` and `nll_loss` a weight for each class. For the others, one that broadcasts to the terms.
    [[nodiscard]] LossOptions weight(Tensor weights) const {
        LossOptions result = *this;
        result.settings_.weight = std::move(weights);
        return result;
    }
    /// For `bce_with_logits`: a weight that only the positive part of each term gets.
    [[nodiscard]] LossOptions pos_weight(Tensor weights) const {
        LossOptions result = *this;
        result.settings_.pos_weight = std::move(weights);
        return result;
    }
    /// For `cross_entropy`: the share of each target that is spread evenly over the classes.
    [[nodiscard]] LossOptions label_smoothing(double share) const {
        LossOptions result = *this;
        result.settings_.smoothing = share;
        result.settings_.has_smoothing = true;
        return result;
    }
    /// For `huber_loss`: the error at which it turns from a parabola into a line.
    [[nodiscard]] LossOptions delta(double error) const {
        LossOptions result = *this;
        result.settings_.delta = error;
        result.settings_.has_delta = true;
        return result;
    }

private:
    friend detail::LossSettings;
    detail::LossSettings settings_;
};

} // namespace nn
} // namespace nabla
