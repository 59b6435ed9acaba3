// The Fourier transforms that Tensor and Var share. This file declares; ops/ defines each one once, for both.
#pragma once

#include "reductions.hpp"

namespace nabla {
namespace detail {
namespace bases {

template <class Self>
class SignalMethods : public ReductionMethods<Self> {
public:
protected:
    using Inspection<Self>::self;
};

} // namespace bases

using bases::SignalMethods;

} // namespace detail
} // namespace nabla
