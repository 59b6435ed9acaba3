// A shared library that uses threads, the tape, and both small and large blocks.
#include "nablatensor.hpp"

using namespace nabla;

#pragma GCC visibility push(default)
extern "C" {

/// The sum of the gradient of the sum of the squares of `count` threes.
double compute(int count) {
    set_num_threads(3);
    const Var x = Var::leaf(Tensor::full({count}, 3.0));
    x.square().sum().backward();
    return x.grad().sum().item();
}

void square_in_place(Var* x) { *x = x->square(); }

std::size_t live_bytes() { return memory_stats().live; }

void stop() { shutdown(); }
}
#pragma GCC visibility pop
