// LayerNorm and BatchNorm2d. They draw nothing, and take a Random only so that all layers can be made alike.
#pragma once

#include "../ops/operators.hpp"
#include "../ops/pieces.hpp"
#include "initialization.hpp"
#include "module.hpp"
#include "normalization.hpp"

namespace nabla::nn {

class LayerNorm : public detail::Layer<LayerNorm> {
public:
    Var weight;
    Var bias;

    /// `shape` is that of the last axes, which are normalized.
    NABLA_LAZY explicit LayerNorm(const Dims& shape, double eps = 1e-5) : eps_(eps) {
        const detail::Call call("LayerNorm");
        if (shape.rank() == 0) detail::fail<ShapeError>("the shape needs at least one axis");
        if (!(eps >= 0)) detail::fail<Error>("eps must not be negative");
        for (const std::int64_t extent : shape) detail::require_positive("the size", extent);
        weight = Var::ones(shape);
        bias = Var::zeros(shape);
    }
    // Without this, `LayerNorm({3, 2})` could also mean a copy of `LayerNorm(3, 2.0)`.
    NABLA_LAZY explicit LayerNorm(std::initializer_list<Integer> shape) : LayerNorm(as_dims(shape)) {}
    NABLA_LAZY LayerNorm(const Dims& shape, Random&, double eps = 1e-5) : LayerNorm(shape, eps) {}

    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        const detail::Call call("LayerNorm", x, weight);
        return layer_norm(x, weight, bias, eps_);
    }

    void name_members(Members& add) { add("weight", weight)("bias", bias); }

private:
    static Dims as_dims(std::initializer_list<Integer> extents) {
        Dims dims;
        for (const Integer extent : extents) dims.push_back(extent);
        return dims;
    }

    double eps_;
};

/// Ioffe and Szegedy, "Batch normalization", 2015.
class BatchNorm2d : public detail::Layer<BatchNorm2d> {
public:
    Var weight;
    Var bias;
    Var running_mean;
    Var running_var;
    Var num_batches_tracked;

    /// `momentum` is the share of each new batch in the running statistics.
    NABLA_LAZY explicit BatchNorm2d(Integer channels, double eps = 1e-5, double momentum = 0.1)
        : eps_(eps), momentum_(momentum) {
        const detail::Call call("BatchNorm2d");
        detail::require_positive("the channels", channels);
        if (!(eps >= 0 && momentum >= 0 && momentum <= 1))
            detail::fail<Error>("eps must not be negative, and the momentum must be in [0, 1]");
        weight = Var::ones(channels.value);
        bias = Var::zeros(channels.value);
        running_mean = Var::zeros(channels.value, false);
        running_var = Var::ones(channels.value, false);
        num_batches_tracked = Var::zeros({}, false, DType::I64);
        for (const Var* const buffer : {&running_mean, &running_var, &num_batches_tracked})
            detail::Access::node(*buffer)->is_member.store(true);
    }
    NABLA_LAZY BatchNorm2d(Integer channels, Random&, double eps = 1e-5, double momentum = 0.1)
        : BatchNorm2d(channels, eps, momentum) {}

    /// In training mode it also updates the running statistics.
    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        using namespace detail;
        const Call call("BatchNorm2d", x);
        const Index channels = running_mean.numel();
        if (x.rank() != 4 || shape_of(x)[1] != channels)
            fail<ShapeError>("the input must be (N, ", channels, ", H, W)");
        if (is_training() && x.numel() / channels < 2)
            fail<ShapeError>("training needs more than one value in each channel; for inference call eval()");
        if (!is_training()) return batch_norm(x, running_mean, running_var, weight, bias, false, eps_);
        auto [y, moments, statistics] = normalize_batch(x, Var(), Var(), weight, bias, true, eps_);
        // A checkpoint runs its function twice, and the batch must count only once.
        if (!is_repeated_run()) track(value_of(statistics), x.numel() / channels);
        return std::move(y);
    }

    void name_members(Members& add) {
        add("weight", weight)("bias", bias);
        add.buffer("running_mean", running_mean).buffer("running_var", running_var);
        add.buffer("num_batches_tracked", num_batches_tracked);
    }

private:
    /// Blends a batch into the running statistics. Nothing is written until all that can fail is done.
    NABLA_LAZY void track(const Tensor& statistics, std::int64_t samples) const {
        using namespace detail;
        for (const Var* const buffer : {&running_mean, &running_var, &num_batches_tracked})
            if (!Access::node(*buffer) || !buffer->is_leaf())
                fail<Error>("a running statistic was replaced by what is not a leaf; change it with set_value");
        Node &mean = *Access::node(running_mean), &variance = *Access::node(running_var);
        Node& count = *Access::node(num_batches_tracked);
        const auto blended = [&](const Node& old, auto column, double correction) {
            return storable_in(old.value * (1 - momentum_) + statistics.transpose()[column] * (momentum_ * correction),
                               old);
        };
        Tensor new_mean = blended(mean, 0, 1);
        Tensor new_variance = blended(variance, 1, static_cast<double>(samples) / static_cast<double>(samples - 1));
        assign(count.value, storable_in(count.value + 1, count));
        assign(mean.value, std::move(new_mean));
        assign(variance.value, std::move(new_variance));
    }

    double eps_;
    double momentum_;
};

} // namespace nabla::nn
