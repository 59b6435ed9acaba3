// A function as a layer of a Sequential.
//
// Nobody can look into a function, so a layer or parameter that it captures would not be trained, saved or switched to
// eval mode with the model. That is refused. A layer that is captured by value shows when the function is copied, and
// anything else when the function computes with it.
#pragma once

#include "module.hpp"

namespace nabla::detail {

[[noreturn]] NABLA_COLD inline void refuse_capture() {
    const Override<const CallSite*> own_name(CallSite::current, nullptr);
    fail<Error>(describe_place ? "" : "Sequential: ",
                "a function captures a layer or parameter, which parameters(), state_dict() and eval() ",
                "cannot find; make it a layer of the Sequential, use nn::Residual for x + layer(x), or derive from ",
                "nn::Module and name it in members()");
}

template <class>
void refuse_if_stateful(const nn::Module& module) {
    module.visit([](const Member& member) {
        if (!member.module) refuse_capture();
    });
}

/// While it lives, the only parameters and buffers that may be used are `input` and those that are made meanwhile.
template <class = void>
class NABLA_TAG CaptureGuard final : public LeafObserver {
public:
    CaptureGuard(const Var& input, bool is_training)
        : input_(Access::node(input)), is_training_(is_training), scope_(current, this) {}

    void made(const Node& leaf) override {
        made_.add(&leaf);
        if (outer_) outer_->made(leaf);
    }

    void used(const Node& leaf) override {
        if ((leaf.requires_grad || leaf.is_member.load()) && &leaf != input_ && !made_.contains(&leaf))
            refuse_capture();
    }

    /// A module in another mode than the function's own is one that `train` and `eval` did not reach.
    void asked_mode(bool is_training) override {
        if (is_training != is_training_) refuse_capture();
    }

private:
    const Node* input_;
    bool is_training_;
    LeafObserver* outer_ = current;
    NodeSet made_;
    Override<LeafObserver*> scope_;
};

template <class Function>
class FunctionLayer : public nn::Module {
public:
    explicit FunctionLayer(Function function) : Module(BuiltIn{}), function_(std::move(function)) {
        if constexpr (std::is_copy_constructible_v<Function> && !std::is_trivially_copy_constructible_v<Function>) {
            const Override<void (*)(const nn::Module&)> listening(on_module_copy, &refuse_if_stateful<>);
            static_cast<void>(Function(function_));
        }
    }

    Var forward(Var x) {
        CaptureGuard<> guard(x, is_training());
        // As a plain value, a constant cannot be written by an `x += ...` in the function.
        return function_(x.requires_grad() ? std::move(x) : Var(value_of(x)));
    }

    void members(nn::Members&) override {}

private:
    Function function_;
};

} // namespace nabla::detail
