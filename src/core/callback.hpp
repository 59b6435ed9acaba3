// A way to hand a lambda to a function that is not a template, so that the function is compiled only once.
#pragma once

#include "config.hpp"

namespace nabla::detail {

/// Refers to a function object, and calls it through a pointer. Unlike std::function it never allocates and owns
/// nothing, so the function object must outlive it: use it for parameters.
template <class... Arguments>
class Callback {
public:
    Callback() = default;

    template <class Function>
    Callback(const Function& function) : function_(&function), call_(call<Function>) {}

    void operator()(Arguments... arguments) const { call_(function_, arguments...); }

private:
    template <class Function>
    static void call(const void* function, Arguments... arguments) {
        (*static_cast<const Function*>(function))(arguments...);
    }

    const void* function_ = nullptr;
    void (*call_)(const void*, Arguments...) = nullptr;
};

} // namespace nabla::detail
