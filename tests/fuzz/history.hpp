// The steps of a random program that computed a value, as one function that `compile` and `vmap` can be given.
#pragma once

#include "nablatensor.hpp"

#include <algorithm>
#include <functional>
#include <map>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace random_programs {

class History {
    using Tensor = nabla::Tensor;
    using Var = nabla::Var;
    using Vars = nabla::List<Var>;

public:
    /// A step is about to compute `call(x, y)`.
    void begin(const Tensor& x, const Tensor& y, std::function<Var(Var&, Var&)> call) {
        next_ = {{}, std::move(call), {position_of(x), position_of(y)}};
    }

    void end(const Tensor& result) {
        next_.value = result;
        positions_[&nabla::detail::body(result)] = entries_.size();
        entries_.push_back(next_);
    }

    /// Throws unless the transformed function gives the values that the steps gave, and the function's gradients.
    /// Some of the values that no step made are its arguments, some are leaves that it captures, and some constants.
    void check_transforms(std::uint64_t seed) const {
        std::mt19937_64 bits(seed);
        std::vector<Var> given(entries_.size());
        std::vector<std::size_t> passed, returned;
        Vars arguments, leaves, expected;
        for (std::size_t i = 0; i < entries_.size(); ++i) {
            const Tensor& value = entries_[i].value;
            if (entries_[i].call) {
                if (bits() % 3 != 0 && i + 1 < entries_.size()) continue;
                returned.push_back(i);
                expected.push_back(value);
                continue;
            }
            const std::uint64_t role = passed.empty() ? 0 : bits() % 4;
            const bool has_gradient = value.dtype() == nabla::DType::F32 || value.dtype() == nabla::DType::F64;
            given[i] = role == 3 ? Var(value) : Var::leaf(value, has_gradient);
            if (given[i].requires_grad()) leaves.push_back(given[i]);
            if (role >= 2) continue;
            passed.push_back(i);
            arguments.push_back(given[i]);
        }
        if (returned.empty()) return;

        const auto function = [&](const Vars& xs) {
            std::vector<Var> values = given;
            for (std::size_t i = 0; i < passed.size(); ++i) values[passed[i]] = xs[i];
            for (std::size_t i = 0; i < entries_.size(); ++i) {
                if (!entries_[i].call) continue;
                Var x = values[entries_[i].operands[0]], y = values[entries_[i].operands[1]];
                values[i] = entries_[i].call(x, y);
            }
            Vars results;
            for (const std::size_t i : returned) results.push_back(values[i]);
            return results;
        };
        const auto compiled = nabla::compile(function);
        const auto mapped = [&](const Vars& xs) {
            Vars pairs, seconds;
            for (const Var& x : xs) pairs.push_back(nabla::stack({Var(x.zeros_like()), x}));
            for (const Var& pair : nabla::vmap(function)(pairs)) seconds.push_back(pair[1]);
            return seconds;
        };
        {
            const nabla::NoGrad no_grad;
            for (int call = 0; call < 2; ++call) compare("compiled", compiled(arguments), expected, 0);
            if (has_axis_to_spare()) compare("under vmap", mapped(arguments), expected, 0);
        }
        const Vars gradients = gradients_of(function(arguments), leaves), results = compiled(arguments);
        compare("compiled, on the tape", results, expected, 0);
        compare("the compiled gradient", gradients_of(results, leaves), gradients, 1e-2);
    }

private:
    struct Entry {
        Tensor value;
        std::function<Var(Var&, Var&)> call; ///< empty for a value that no step made
        std::size_t operands[2] = {};
    };

    std::size_t position_of(const Tensor& x) {
        const auto [found, is_new] = positions_.emplace(&nabla::detail::body(x), entries_.size());
        if (is_new) entries_.push_back({x, {}});
        return found->second;
    }

    bool has_axis_to_spare() const {
        return std::all_of(entries_.begin(), entries_.end(),
                           [](const Entry& x) { return x.value.shape().rank() < nabla::detail::max_rank; });
    }

    /// Of the sum of every other result, so that some get no gradient.
    static Vars gradients_of(const Vars& results, const Vars& leaves) {
        Var total = Tensor::zeros(1, nabla::DType::F64);
        for (std::size_t i = 0; i < results.size(); i += 2) total = total + results[i].f64().sum();
        return nabla::grad(total, leaves, /*create_graph=*/false, /*materialize_grads=*/true);
    }

    /// Unlike the values, gradients may be rounded on the way, even to 16 bits.
    static void compare(const std::string& how, const Vars& actual, const Vars& expected, double tolerance) {
        for (std::size_t i = 0; i < expected.size(); ++i) {
            const Tensor x = actual[i].value(), y = expected[i].value();
            const double scale = y.numel() == 0 ? 0 : y.f64().abs().max().item();
            if (x.dtype() != y.dtype() || x.shape() != y.shape() || !nabla::allclose(x, y, 0, tolerance * scale))
                throw std::runtime_error(how + ", result " + std::to_string(i) + " is " + x.to_string() + ", not " +
                                         y.to_string());
        }
    }

    std::vector<Entry> entries_;
    std::map<const void*, std::size_t> positions_;
    Entry next_;
};

} // namespace random_programs
