// How eigh works: rotations move a symmetric matrix onto its diagonal, where its eigenvalues remain (Jacobi, 1846).
//
//     jacobi_sweeps [FOLDER]    writes FOLDER/jacobi_sweeps.svg
#include "nablatensor.hpp"
#include "plot.hpp"

#include <iostream>

using namespace nabla;

namespace {

constexpr int n = 12;

/// Turns axes p and q by the angle that makes entry (p, q) zero. The eigenvalues stay the same.
Tensor rotate(const Tensor& a, int p, int q) {
    if (a.at({p, q}) == 0) return a;
    const double angle = std::atan(2 * a.at({p, q}) / (a.at({q, q}) - a.at({p, p}))) / 2;
    Tensor rotation = Tensor::eye(n, DType::F64);
    rotation.set({p, p}, std::cos(angle));
    rotation.set({q, q}, std::cos(angle));
    rotation.set({p, q}, std::sin(angle));
    rotation.set({q, p}, -std::sin(angle));
    return rotation.transpose().matmul(a).matmul(rotation);
}

/// Each rotation disturbs the zeros before it, but by less and less.
Tensor sweep(Tensor a) {
    for (int p = 0; p < n; ++p)
        for (int q = p + 1; q < n; ++q) a = rotate(a, p, q);
    return a;
}

/// The shade is logarithmic: full at 10, and white at 1e-6.
std::string draw(const Tensor& a, int sweeps) {
    const Tensor strengths = ((a.abs().log10() + 6) / 7).clamp(0, 1);
    return plot::Panel("sweeps: " + std::to_string(sweeps), {0, n}, {n, 0}).shade(strengths, plot::blue).svg();
}

} // namespace

int main(int argc, char** argv) try {
    const Tensor noise = Random(0).normal({n, n}, DType::F64);
    const Tensor start = noise + noise.transpose();

    std::vector<std::string> panels;
    Tensor a = start;
    for (int sweeps = 0; sweeps <= 6; ++sweeps, a = sweep(a)) {
        std::cout << "sweeps: " << sweeps << ", off the diagonal: " << a.triu(1).norm().item() << '\n';
        if (sweeps == 0 || (sweeps >= 3 && sweeps <= 5)) panels.push_back(draw(a, sweeps));
    }

    if (argc > 1) plot::save(std::string(argv[1]) + "/jacobi_sweeps.svg", panels);
    if (!allclose(a.diagonal().sort().values, start.eigvalsh(), 1e-10)) throw Error("the eigenvalues are wrong");
    return 0;
} catch (const std::exception& error) {
    std::cerr << "jacobi_sweeps: " << error.what() << '\n';
    return 1;
}
