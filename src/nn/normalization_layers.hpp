// The layers that normalize. They draw nothing, and take a Random only so that all layers can be made alike.
#pragma once

#include "../ops/operators.hpp"
#include "../ops/pieces.hpp"
#include "initialization.hpp"
#include "module.hpp"
#include "normalization.hpp"

namespace nabla {
namespace detail {

/// Ones, in the shape of the last axes that a layer normalizes.
NABLA_LAZY Var norm_weight(const Dims& shape, double eps) {
    if (shape.rank() == 0) fail<ShapeError>("the shape needs at least one axis");
    if (!(eps >= 0)) fail<Error>("eps must not be negative");
    for (const Index extent : shape) require_positive("the size", extent);
    return Var::ones(shape);
}

namespace bases {

/// Ioffe and Szegedy, "Batch normalization", 2015. A channel has `Rank` axes; with one, it may also have none.
template <int Rank>
class BatchNorm : public Layer<BatchNorm<Rank>> {
public:
    Var weight;
    Var bias;
    Var running_mean;
    Var running_var;
    Var num_batches_tracked;

    /// `momentum` is the share of each new batch in the running statistics.
    explicit BatchNorm(Integer channels, double eps = 1e-5, double momentum = 0.1) : eps_(eps), momentum_(momentum) {
        const Call call(name);
        require_positive("the channels", channels);
        if (!(eps >= 0 && momentum >= 0 && momentum <= 1))
            fail<Error>("eps must not be negative, and the momentum must be in [0, 1]");
        weight = Var::ones(channels.value);
        bias = Var::zeros(channels.value);
        running_mean = Var::zeros(channels.value, false);
        running_var = Var::ones(channels.value, false);
        num_batches_tracked = Var::zeros({}, false, DType::I64);
        for (const Var* const buffer : {&running_mean, &running_var, &num_batches_tracked})
            Access::node(*buffer)->is_member.store(true);
    }
    BatchNorm(Integer channels, Random&, double eps = 1e-5, double momentum = 0.1)
        : BatchNorm(channels, eps, momentum) {}

    /// In training mode it also updates the running statistics.
    [[nodiscard]] Var forward(const Var& x) const {
        const Call call(name, x);
        const Index channels = running_mean.numel();
        if ((x.rank() != Rank + 2 && (Rank > 1 || x.rank() != 2)) || shape_of(x)[1] != channels)
            fail<ShapeError>("the input must be (N, ", channels,
                             Rank == 1   ? "), or have a length after that"
                             : Rank == 2 ? ", H, W)"
                                         : ", D, H, W)");
        if (this->is_training() && x.numel() / channels < 2)
            fail<ShapeError>("training needs more than one value in each channel; for inference call eval()");
        if (!this->is_training()) return nn::batch_norm(x, running_mean, running_var, weight, bias, false, eps_);
        auto [y, moments, statistics] = normalize_batch(x, Var(), Var(), weight, bias, true, eps_);
        // A checkpoint runs its function twice, and the batch must count only once.
        if (!is_repeated_run()) track(value_of(statistics), x.numel() / channels);
        return std::move(y);
    }

    void name_members(nn::Members& add) {
        add("weight", weight)("bias", bias);
        add.buffer("running_mean", running_mean).buffer("running_var", running_var);
        add.buffer("num_batches_tracked", num_batches_tracked);
    }

private:
    static constexpr const char* name = Rank == 1 ? "BatchNorm1d" : Rank == 2 ? "BatchNorm2d" : "BatchNorm3d";

    /// Blends a batch into the running statistics. Nothing is written until all that can fail is done.
    void track(const Tensor& statistics, std::int64_t samples) const {
        for (const Var* const buffer : {&running_mean, &running_var, &num_batches_tracked})
            if (!Access::node(*buffer) || !buffer->is_leaf())
                fail<Error>("a running statistic was replaced by what is not a leaf; change it with set_value");
        Node &mean = *Access::node(running_mean), &variance = *Access::node(running_var);
        Node& count = *Access::node(num_batches_tracked);
        Tensor* const targets[] = {&leaf_to_write(count), &leaf_to_write(mean), &leaf_to_write(variance)};
        const auto blended = [&](Node& old, auto column, double correction) {
            return storable_in(
                value_of_leaf(old) * (1 - momentum_) + statistics.transpose()[column] * (momentum_ * correction), old);
        };
        Tensor new_mean = blended(mean, 0, 1);
        Tensor new_variance = blended(variance, 1, static_cast<double>(samples) / static_cast<double>(samples - 1));
        assign(*targets[0], storable_in(*targets[0] + 1, count));
        assign(*targets[1], std::move(new_mean));
        assign(*targets[2], std::move(new_variance));
    }

    double eps_;
    double momentum_;
};

} // namespace bases
} // namespace detail

namespace nn {

using BatchNorm1d = detail::bases::BatchNorm<1>;
using BatchNorm2d = detail::bases::BatchNorm<2>;
using BatchNorm3d = detail::bases::BatchNorm<3>;

class LayerNorm : public detail::Layer<LayerNorm> {
public:
    Var weight;
    Var bias;

    /// `shape` is that of the last axes, which are normalized.
    NABLA_LAZY explicit LayerNorm(const Dims& shape, double eps = 1e-5) : eps_(eps) {
        const detail::Call call("LayerNorm");
        weight = detail::norm_weight(shape, eps);
        bias = Var::zeros(shape);
    }
    // Without this, `LayerNorm({3, 2})` could also mean a copy of `LayerNorm(3, 2.0)`.
    NABLA_LAZY explicit LayerNorm(std::initializer_list<Integer> shape) : LayerNorm(detail::listed_extents(shape)) {}
    NABLA_LAZY LayerNorm(const Dims& shape, Random&, double eps = 1e-5) : LayerNorm(shape, eps) {}

    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        detail::note_module(*this);
        const detail::Call call("LayerNorm", x, weight);
        return layer_norm(x, weight, bias, eps_);
    }

    void name_members(Members& add) { add("weight", weight)("bias", bias); }

private:
    double eps_;
};

class RMSNorm : public detail::Layer<RMSNorm> {
public:
    Var weight;

    /// `shape` is that of the last axes, which are normalized. `eps` is by default the machine epsilon.
    NABLA_LAZY explicit RMSNorm(const Dims& shape, const std::optional<double>& eps = {}) : eps_(eps) {
        const detail::Call call("RMSNorm");
        weight = detail::norm_weight(shape, eps ? *eps : 0);
    }
    NABLA_LAZY explicit RMSNorm(std::initializer_list<Integer> shape) : RMSNorm(detail::listed_extents(shape)) {}
    NABLA_LAZY RMSNorm(const Dims& shape, Random&, const std::optional<double>& eps = {}) : RMSNorm(shape, eps) {}

    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        detail::note_module(*this);
        const detail::Call call("RMSNorm", x, weight);
        return rms_norm(x, weight, eps_);
    }

    void name_members(Members& add) { add("weight", weight); }

private:
    std::optional<double> eps_;
};

class GroupNorm : public detail::Layer<GroupNorm> {
public:
    Var weight;
    Var bias;

    NABLA_LAZY GroupNorm(Integer groups, Integer channels, double eps = 1e-5) : groups_(groups), eps_(eps) {
        const detail::Call call("GroupNorm");
        detail::require_groups(groups, channels);
        weight = detail::norm_weight(channels.value, eps);
        bias = Var::zeros(channels.value);
    }
    NABLA_LAZY GroupNorm(Integer groups, Integer channels, Random&, double eps = 1e-5)
        : GroupNorm(groups, channels, eps) {}

    NABLA_LAZY [[nodiscard]] Var forward(const Var& x) const {
        detail::note_module(*this);
        const detail::Call call("GroupNorm", x, weight);
        return group_norm(x, groups_, weight, bias, eps_);
    }

    void name_members(Members& add) { add("weight", weight)("bias", bias); }

private:
    std::int64_t groups_;
    double eps_;
};

} // namespace nn
} // namespace nabla
