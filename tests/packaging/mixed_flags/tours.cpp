// Runs the plain tour. If the processor allows, it then runs the wide one, and passes models between the two.
#include "tour.hpp"

#include <cstdio>

namespace {

using namespace nabla;

bool agree() {
    const State a = plain::state(), b = wide::state();
    return a.live_bytes == b.live_bytes && a.threads == b.threads && a.is_recording == b.is_recording;
}

} // namespace

int main() {
    set_num_threads(3);
    if (!plain::tour()) return 1;
    if (!__builtin_cpu_supports("avx2")) return 0;
    if (!wide::tour()) return 2;

    Random random(2), same(2);
    const nn::Sequential first = plain::make_model(random), second = wide::make_model(same);
    const Tensor x = random.normal({2, 3});
    wide::apply(first, x).sum().backward();
    plain::apply(second, x).sum().backward();
    if ((first.parameters()[0].grad() - second.parameters()[0].grad()).abs().max().item() > 1e-6) return 3;
    if (wide::count_parameters(first) != 2 || plain::count_parameters(second) != 2) return 4;
    if (!agree()) return 5;
    const NoGrad no_grad;
    std::puts("both tours");
    return agree() && !wide::state().is_recording ? 0 : 6;
}
