// What tour.cpp defines, in a namespace for each set of flags.
#pragma once

#include "nablatensor.hpp"

/// What all files must agree on.
struct State {
    std::size_t live_bytes;
    int threads;
    bool is_recording;
};

[[maybe_unused]] static nabla::Var twice(const nabla::Var& x) { return x + x; }

#define DECLARE_TOUR(name)                                                                                             \
    namespace name {                                                                                                   \
    bool tour();                                                                                                       \
    nabla::nn::Sequential make_model(nabla::Random& random);                                                           \
    nabla::Var apply(const nabla::nn::Sequential& model, const nabla::Tensor& x);                                      \
    std::size_t count_parameters(const nabla::nn::Module& module);                                                     \
    State state();                                                                                                     \
    }
DECLARE_TOUR(plain)
DECLARE_TOUR(wide)
