// Limited-memory BFGS (Nocedal, "Updating quasi-Newton matrices with limited storage", 1980). It takes the steps of
// PyTorch's with line_search_fn="strong_wolfe".
#pragma once

#include "../ops/joining.hpp"
#include "../ops/softmax.hpp"
#include "line_search.hpp"
#include "optimizer.hpp"

namespace nabla {
namespace detail {

NABLA_LAZY double scalar_product(const Tensor& a, const Tensor& b) { return (a * b).sum().item(); }

/// What L-BFGS has learned of the curvature. The vectors hold all the parameters, one after the other.
struct Curvature {
    struct Secant {
        Tensor step;
        Tensor change; ///< of the gradient over that step
        double product;
    };

    List<Secant> secants; ///< the oldest first
    Tensor last_step;     ///< undefined before the first
    Tensor last_gradient; ///< where that step began

    /// The history follows the parameters, which may have moved since it was learned or loaded.
    NABLA_LAZY void move_to(Device device) {
        const auto move = [device](Tensor& x) {
            if (x.defined() && device_of(x) != device) x = placed(x, device);
        };
        for (Secant& secant : secants) {
            move(secant.step);
            move(secant.change);
        }
        move(last_step);
        move(last_gradient);
    }

    /// Takes in the last step, now that the gradient at its end is known.
    NABLA_LAZY void learn(const Tensor& gradient, std::size_t most) {
        if (!last_step.defined()) return;
        Tensor change = gradient - last_gradient;
        const double product = scalar_product(change, last_step);
        if (!(product > 1e-10)) return; // the estimate must stay positive definite
        if (secants.size() == most) {
            std::move(secants.begin() + 1, secants.end(), secants.begin());
            secants.pop_back();
        }
        secants.push_back({last_step, std::move(change), product});
    }

    /// Minus the estimate of the inverse Hessian times `gradient`, by the two-loop recursion.
    NABLA_LAZY Tensor direction(const Tensor& gradient) const {
        Tensor result = gradient * -1;
        if (secants.empty()) return result;
        const Workspace<double> shares(static_cast<Index>(secants.size()));
        for (std::size_t i = secants.size(); i-- > 0;) {
            shares.data()[i] = scalar_product(secants[i].step, result) / secants[i].product;
            result -= secants[i].change * shares.data()[i];
        }
        result *= secants.back().product / scalar_product(secants.back().change, secants.back().change);
        for (std::size_t i = 0; i < secants.size(); ++i)
            result +=
                secants[i].step * (shares.data()[i] - scalar_product(secants[i].change, result) / secants[i].product);
        return result;
    }
};

/// Puts the leaves' values and gradients back at the end of the scope, unless it is told to `keep` the new ones.
template <class = void>
class Rollback : Pinned {
public:
    explicit Rollback(const List<Var>& leaves) {
        for (const Var& leaf : leaves) saved_.push_back({Access::node(leaf), leaf.value(), leaf.grad()});
    }
    ~Rollback() {
        for (Saved& saved : saved_) {
            saved.node->value = std::move(saved.value);
            saved.node->grad = std::move(saved.grad);
        }
    }

    /// The new values move into the buffers that the leaves began with, so that pointers to those stay valid.
    void keep() {
        for (Saved& saved : saved_) {
            assign(saved.value, std::move(saved.node->value));
            saved.node->value = std::move(saved.value);
        }
        saved_.clear();
    }

private:
    struct Saved {
        Node* node;
        Tensor value;
        Tensor grad;
    };
    List<Saved> saved_;
};

struct LbfgsSettings {
    Index max_iter;
    Index max_eval;
    Index history_size;
    double tolerance_grad;
    double tolerance_change;

    template <class Function>
    void for_each_setting(const Function& function) {
        function("max_iter", max_iter);
        function("max_eval", max_eval);
        function("history_size", history_size);
        function("tolerance_grad", tolerance_grad);
        function("tolerance_change", tolerance_change);
    }

    void check() const {
        if (max_iter < 1 || max_eval < 1 || history_size < 1)
            fail<Error>("max_iter, max_eval and history_size must be positive");
        if (!(tolerance_grad >= 0 && tolerance_change >= 0)) fail<Error>("the tolerances must not be negative");
    }
};

} // namespace detail

namespace optim {

class LBFGS : public detail::bases::Optimizer {
public:
    /// A step makes up to `max_iter` iterations and about `max_eval` evaluations, by default a quarter more. It ends
    /// early once no element of the gradient exceeds `tolerance_grad`, or the loss or the parameters move by less than
    /// `tolerance_change`.
    NABLA_LAZY explicit LBFGS(const List<Var>& parameters, double lr = 1, Integer max_iter = 20,
                              std::optional<Integer> max_eval = {}, double tolerance_grad = 1e-7,
                              double tolerance_change = 1e-9, Integer history_size = 100)
        : Optimizer("LBFGS", parameters, lr) {
        using namespace detail;
        const Call call("LBFGS");
        // These limits are as good as none, and leave room to count beyond them.
        const Index iterations = std::min(max_iter.value, max_index / 4);
        const Index evaluations = max_eval ? max_eval->value : iterations + std::max<Index>(iterations, 0) / 4;
        settings_ = {iterations, std::min(evaluations, max_index / 2), std::min(history_size.value, max_index / 2),
                     tolerance_grad, tolerance_change};
        settings_.check();
        for (const Var& parameter : parameters) size_ += shape_of(parameter).numel();
    }

    /// `closure()` computes the loss, and returns it as a Var or, after its own `backward`, as a number. Where the
    /// loss or its gradient is not finite, or the closure raises a LinalgError, a shorter step is tried. After any
    /// other error all is as it was. Gives the loss before the step.
    template <class Closure>
    double step(Closure&& closure) {
        using namespace detail;
        refuse_in_trace("LBFGS::step");
        Rollback<> rollback(parameters_);
        Arena* const callers = current_arena;
        const AllocateFrom allocator(leaf(0).home);
        const auto evaluate = [&] { return loss_and_gradient(closure, callers); };
        LinePoint here = evaluate();
        if (here.failed()) fail<Error>("LBFGS::step: the loss or its gradient is not finite at the starting point");
        const double first_loss = here.loss;

        Curvature curvature = curvature_;
        curvature.move_to(device_of(here.gradient));
        Index evaluations = 1;
        for (Index done = 0; done < settings_.max_iter && largest(here.gradient) > settings_.tolerance_grad; ++done) {
            const double loss = here.loss;
            if (!iterate(evaluate, here, curvature, evaluations) || evaluations >= settings_.max_eval ||
                largest(curvature.last_step) <= settings_.tolerance_change ||
                std::abs(here.loss - loss) < settings_.tolerance_change)
                break;
        }
        curvature_ = std::move(curvature);
        rollback.keep();
        return first_loss;
    }

    /// The settings, the history as rows of "steps" and "changes", and "last_step" and "last_gradient", which have one
    /// row or none. Later steps do not change it.
    NABLA_LAZY [[nodiscard]] TensorMap state_dict(std::string_view prefix = "") const {
        const detail::Call call("state_dict");
        detail::refuse_in_trace("state_dict");
        List<Tensor> steps, changes;
        for (const detail::Curvature::Secant& secant : curvature_.secants) {
            steps.push_back(secant.step);
            changes.push_back(secant.change);
        }
        const Tensor none = Tensor::zeros({0, size_}, dtype());
        const bool has_stepped = curvature_.last_step.defined();
        TensorMap map{{"lr", detail::setting_tensor(lr_)},
                      {"steps", steps.empty() ? none : stack(steps)},
                      {"changes", steps.empty() ? none : stack(changes)},
                      {"last_step", has_stepped ? curvature_.last_step.unsqueeze(0) : none},
                      {"last_gradient", has_stepped ? curvature_.last_gradient.unsqueeze(0) : none}};
        detail::LbfgsSettings(settings_).for_each_setting(
            [&](const char* name, auto setting) { map.emplace(name, detail::setting_tensor(setting)); });
        return detail::with_prefix(prefix, map);
    }

    /// Takes all of a state, from the names that start with `prefix`, or none of it. Of a history that is too long,
    /// the newest part is kept.
    NABLA_LAZY void load_state_dict(const TensorMap& map, std::string_view prefix = "") {
        using namespace detail;
        const Call call("load_state_dict");
        refuse_in_trace("load_state_dict");
        SavedState<> saved(map, prefix);
        LbfgsSettings settings = settings_;
        settings.for_each_setting([&](const char* name, auto& setting) { saved.read_setting(name, setting); });
        const Index length = saved.length("steps"), stepped = std::min<Index>(saved.length("last_step"), 1);
        for (const char* const name : {"steps", "changes"}) saved.expect(name, {length, size_});
        for (const char* const name : {"last_step", "last_gradient"}) saved.expect(name, {stepped, size_});
        const double lr = saved.finish();
        require_rate(lr);
        settings.check();

        const AllocateFrom allocator(leaf(0).home);
        const auto row = [&](const char* name, Index i) { return copy_of(saved.floats(name)[i], dtype()); };
        Curvature loaded;
        for (Index i = std::max<Index>(length - settings.history_size, 0); i < length; ++i) {
            const Tensor moved = row("steps", i), change = row("changes", i);
            loaded.secants.push_back({moved, change, scalar_product(change, moved)});
            if (!(loaded.secants.back().product > 0))
                fail<Error>("row ", i, " of the history has no positive curvature");
        }
        if (stepped > 0) {
            loaded.last_step = row("last_step", 0);
            loaded.last_gradient = row("last_gradient", 0);
        }
        curvature_ = std::move(loaded);
        settings_ = settings;
        lr_ = lr;
    }

private:
    /// That of the vectors. It is not kept, since a module may convert its parameters at any time.
    DType dtype() const {
        const auto is_double = [](const Var& parameter) { return parameter.dtype() == DType::F64; };
        return std::any_of(parameters_.begin(), parameters_.end(), is_double) ? DType::F64 : DType::F32;
    }

    NABLA_LAZY double largest(const Tensor& vector) const { return size_ > 0 ? vector.abs().max().item() : 0; }

    /// The values or the gradients, as one vector.
    NABLA_LAZY Tensor gathered(Tensor detail::Node::*member) const {
        const DType widest = dtype();
        List<Tensor> pieces;
        for (std::size_t i = 0; i < parameters_.size(); ++i) {
            const Tensor& piece = leaf(i).*member;
            const std::int64_t count = leaf(i).shape.numel();
            pieces.push_back(piece.defined() ? piece.reshape(count) : detail::filled(count, 0, widest, leaf(i).device));
        }
        return concat(pieces);
    }

    NABLA_LAZY void move_to(const Tensor& vector) {
        std::int64_t start = 0;
        for (std::size_t i = 0; i < parameters_.size(); start += leaf(i++).shape.numel())
            leaf(i).value =
                detail::storable_in(vector.narrow(0, start, leaf(i).shape.numel()).reshape(leaf(i).shape), leaf(i));
    }

    template <class Closure>
    detail::LinePoint loss_and_gradient(Closure& closure, Arena* callers) {
        using namespace detail;
        const auto has_gradient = [this] {
            return std::any_of(parameters_.begin(), parameters_.end(), [](const Var& x) { return x.has_grad(); });
        };
        double loss = 0;
        zero_grad();
        {
            const AllocateFrom allocator(callers);
            const Override<bool> recording(is_recording, true);
            const auto result = closure();
            const Call call("LBFGS::step");
            if constexpr (is_array<decltype(result)>) loss = result.item();
            else loss = static_cast<double>(result);
            if (!detail::is_finite_number(loss)) return failure();
            // The closure may build on results that were made outside it, which the next call needs again.
            if constexpr (is_var<decltype(result)>)
                if (!has_gradient()) result.backward(/*retain_graph=*/true);
            if (!has_gradient())
                fail<Error>("no parameter got a gradient; the closure must return a Var that depends on them, or call "
                            "backward()");
        }
        Tensor gradient = gathered(&Node::grad);
        return detail::is_finite_number(largest(gradient)) ? LinePoint{0, loss, 0, std::move(gradient)} : failure();
    }

    static detail::LinePoint failure() { return {0, detail::positive_infinity<double>(), 0, {}}; }

    /// Moves `here` and the parameters along one direction. False if that does not lead down.
    template <class Evaluate>
    bool iterate(const Evaluate& evaluate, detail::LinePoint& here, detail::Curvature& curvature,
                 std::int64_t& evaluations) {
        using namespace detail;
        const double guess =
            curvature.last_step.defined() ? lr_ : lr_ / std::max(1.0, here.gradient.abs().sum().item());
        curvature.learn(here.gradient, to_size(settings_.history_size));
        const Tensor direction = curvature.direction(here.gradient);
        curvature.last_gradient = here.gradient;
        here.position = 0;
        here.slope = scalar_product(here.gradient, direction);
        if (!(here.slope <= -settings_.tolerance_change)) {
            curvature.last_step = direction.zeros_like();
            return false;
        }

        const Tensor origin = gathered(&Node::value);
        const auto along = [&](double position) {
            move_to(direction * position + origin);
            LinePoint point = failure();
#ifdef NABLA_EXCEPTIONS
            try {
                point = evaluate();
            } catch (const LinalgError&) { // the step left the region where the model is valid
            }
#else
            point = evaluate();
#endif
            point.position = position;
            if (!point.failed()) point.slope = scalar_product(point.gradient, direction);
            return point;
        };
        WolfeSearch search(along, here, settings_.max_eval - evaluations, 1e-9 / largest(direction));
        here = search.from(guess);
        evaluations += search.trials();
        curvature.last_step = direction * here.position;
        move_to(curvature.last_step + origin);
        return true;
    }

    detail::LbfgsSettings settings_{};
    std::int64_t size_ = 0;
    detail::Curvature curvature_;
};

} // namespace optim
} // namespace nabla
