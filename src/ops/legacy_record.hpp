// Recording a finished output and a closure, for the operations that are not primitives yet.
#pragma once

#include "../autodiff/custom.hpp"
#include "define.hpp"

namespace nabla::detail {

template <class Function, class... Xs>
Joint<Xs...> record([[maybe_unused]] const char* name, [[maybe_unused]] Keep keep, Tensor output,
                    [[maybe_unused]] const Function& rule, [[maybe_unused]] const Xs&... inputs) {
    if constexpr ((is_var<Xs> || ...)) {
        const Operand operands[] = {inputs...};
        const Inputs listed{operands, sizeof...(Xs)};
        if (should_record(listed))
            return (keep == Keep::Nothing
                        ? record_closure<Keep::Nothing>
                        : record_closure<Keep::Both>)(name, std::move(output), Closure::of(rule), listed);
    }
    return output;
}

} // namespace nabla::detail
