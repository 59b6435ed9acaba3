// The program whose cost `make footprint` measures: a product, its gradient and two decompositions.
#include "nablatensor.hpp"

#include <cstdio>

using namespace nabla;

int main() {
    Random random(0);
    const Tensor x = random.normal({64, 64});
    const Var w = Var::leaf(random.normal({64, 64}));
    x.matmul(w).sum().backward();
    std::printf("%g %g %g\n", w.grad().at({0, 0}), x.svd().s.at(0), x.eigh().values.at(0));
}
