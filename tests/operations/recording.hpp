// A record of the primitives that a function applies, which can be run again on other values.
#pragma once

#include "../support.hpp"

#include <cstring>
#include <functional>
#include <map>
#include <set>

namespace operations {

using namespace support;

class Recording {
public:
    /// Calls `function`, and records it in the place of the last one.
    List<Var> of(const std::function<List<Var>()>& function) {
        steps_.clear();
        Listener listener(*this);
        return function();
    }

    /// What the recorded `results` become if `inputs` are replaced by `others`. Any other tensor that no step made is
    /// a constant.
    List<Var> replay(const List<Tensor>& inputs, const List<Tensor>& others, const List<Var>& results) const {
        // The steps hold on to their tensors, so no two values have one address, and none was overwritten.
        std::map<const void*, Tensor> replacements;
        const auto replaced = [&](const Tensor& x) -> const Tensor& {
            const auto found = x.defined() ? replacements.find(&detail::body(x)) : replacements.end();
            return found == replacements.end() ? x : found->second;
        };
        for (std::size_t i = 0; i < inputs.size(); ++i) replacements[&detail::body(inputs[i])] = others[i];
        for (const Step& step : steps_) {
            List<detail::Operand> operands;
            for (const Argument& input : step.inputs)
                operands.push_back(input.is_number ? detail::Operand(input.number)
                                                   : detail::Operand(replaced(input.tensor)));
            Tensor outputs[detail::max_outputs];
            detail::Application application{*step.primitive,
                                            {step.attributes.data(), step.attribute_bytes},
                                            {operands.begin(), static_cast<int>(operands.size())},
                                            outputs};
            detail::apply(application);
            for (std::size_t i = 0; i < step.outputs.size(); ++i)
                if (step.outputs[i].defined()) replacements[&detail::body(step.outputs[i])] = outputs[i];
        }
        List<Var> replayed;
        for (const Var& result : results) replayed.push_back(result.defined() ? Var(replaced(result.value())) : result);
        return replayed;
    }

    /// A name for each primitive in any function that was recorded so far. The elementwise ones count as one.
    std::multiset<std::string> primitive_names() const {
        std::multiset<std::string> names;
        for (const auto& primitive : primitives_) names.insert(primitive.second);
        return names;
    }

private:
    struct Argument {
        bool is_number;
        Scalar number;
        Tensor tensor;
    };

    struct Step {
        const detail::Primitive* primitive;
        std::vector<Int> attributes; ///< their bytes, aligned as the attributes are
        std::size_t attribute_bytes;
        List<Argument> inputs;
        List<Tensor> outputs;
    };

    struct Listener final : detail::Tracer {
        explicit Listener(Recording& owner) : recording(owner) {}

        void applied(const detail::Application& a) override {
            Step step{&a.primitive, std::vector<Int>(a.attributes.size / sizeof(Int) + 1), a.attributes.size, {}, {}};
            if (a.attributes.size > 0) std::memcpy(step.attributes.data(), a.attributes.data, a.attributes.size);
            for (const detail::Operand& x : a.inputs)
                step.inputs.push_back({!x.tensor, x.number, x.tensor ? *x.tensor : Tensor()});
            for (int i = 0; i < a.primitive.outputs; ++i) step.outputs.push_back(a.outputs[i]);
            recording.steps_.push_back(std::move(step));
            // A primitive has one table for Tensors and one for Vars, so its `infer` is what tells it from others.
            recording.primitives_.emplace(reinterpret_cast<std::uintptr_t>(a.primitive.infer), a.primitive.name);
        }

        bool repeats_draw(detail::StreamPosition&) override { return false; }

        Recording& recording;
    };

    std::vector<Step> steps_;
    std::map<std::uintptr_t, std::string> primitives_;
};

} // namespace operations
