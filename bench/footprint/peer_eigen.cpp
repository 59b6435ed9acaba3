// Eigen's counterpart of nabla.cpp, without the gradient. Of its two SVDs, JacobiSVD compiles faster.
#include <Eigen/Core>
#include <Eigen/Eigenvalues>
#include <Eigen/SVD>

#include <cstdio>

int main() {
    const Eigen::MatrixXf x = Eigen::MatrixXf::Random(64, 64), w = Eigen::MatrixXf::Random(64, 64);
    const Eigen::MatrixXf y = x * w;
    const Eigen::JacobiSVD<Eigen::MatrixXf, Eigen::ComputeThinU | Eigen::ComputeThinV> svd(x);
    const Eigen::SelfAdjointEigenSolver<Eigen::MatrixXf> eigh(x);
    std::printf("%g %g %g\n", y(0, 0), svd.singularValues()(0), eigh.eigenvalues()(0));
}
