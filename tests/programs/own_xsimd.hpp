// The body of the programs that include xsimd themselves: theirs and ours must both work.
#pragma once

inline bool both_work() {
    const float theirs = xsimd::exp(xsimd::batch<float>(1)).get(0);
    const double ours = nabla::Tensor::ones({37}).exp().at(36);
    return std::abs(theirs - 2.7182818F) < 1e-6F && std::abs(ours - 2.7182818) < 1e-6;
}
