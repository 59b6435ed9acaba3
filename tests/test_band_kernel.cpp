// The start of Jacobi's method, by itself. The sweeps would mend a poor one, so only the time would show it.
#include "support.hpp"

namespace band_kernel {

using namespace nabla::detail;
using namespace support;

/// The largest entry off the diagonal of Vᵀ A V, relative to the largest on it, and the largest of Vᵀ V - I.
template <class T>
void check_start(const Tensor& matrix, BandKind kind) {
    const Index n = matrix.shape()[0];
    const Tensor rounded = matrix.dtype(std::is_same_v<T, float> ? F32 : F64).f64();
    const OwnedColumns<T> a(n, n), basis(n, n);
    for (Index i = 0; i < n; ++i)
        for (Index j = 0; j < n; ++j) a(i, j) = static_cast<T>(rounded.at({i, j}));
    approximate_basis<T>(a, static_cast<T>(rounded.abs().max().item()), kind,
                         kind == BandKind::tridiagonal ? tridiagonalize<T> : bidiagonalize<T>, basis);

    const Tensor v = tabulate({n, n}, [&](const Dims&at) { return basis(at[0], at[1]); }), image = rounded.matmul(v);
    const Tensor turned = (kind == BandKind::tridiagonal ? v : image).transpose().matmul(image).abs();
    const double bound = 40 * double{std::numeric_limits<T>::epsilon()};
    CHECK(turned.triu(1).max().item() <= bound * turned.max().item());
    CHECK((v.transpose().matmul(v) - Tensor::eye(n, F64)).abs().max().item() <= bound);
}

TEST_CASE("band kernels: divide and conquer leaves only rounding errors to the sweeps") {
    for (const Int n : {13, 41, 90}) {
        const Tensor noise = support::Inputs().reals({n, n}), positions = Tensor::arange(0, n, F64);
        const Tensor beside = Tensor::ones({n, n}, F64).triu(1).tril(1), identity = Tensor::eye(n, F64);
        const Tensor low_rank = noise.narrow(1, 0, n / 3),
                     grades = (positions * (-15.0 / static_cast<double>(n))).exp();
        int number = 0;
        for (const Tensor& half :
             {noise, beside, identity, identity + 1e-7 * noise, identity * positions.cos() + 1e-9 * beside,
              identity * (positions - static_cast<double>(n - 1) / 2).abs() / 2 + beside,
              low_rank.matmul(low_rank.transpose()), noise * grades * grades.unsqueeze(1)}) {
            INFO(text("matrix ", number, " of size ", n));
            for (const BandKind kind : {BandKind::tridiagonal, BandKind::bidiagonal}) {
                check_start<float>(half + half.transpose(), kind);
                check_start<double>(half + half.transpose(), kind);
            }
            ++number;
        }
    }
}

TEST_CASE("band kernels: QR steps end on equal values that are coupled by a rounding error") {
    constexpr double epsilon = std::numeric_limits<double>::epsilon();
    for (const BandKind kind : {BandKind::tridiagonal, BandKind::bidiagonal}) {
        for (const double value : {1.0, 1.0001, 1.4, 1.9, 2.5}) {
            for (int quarters = 1; quarters < 40; ++quarters) {
                const double off = quarters * epsilon / 4, split = kind == BandKind::tridiagonal ? 2 * off : off;
                double diagonal[] = {value, value}, off_diagonal[] = {off, 0};
                const Band<double> band{diagonal, off_diagonal, epsilon / 2};
                Givens<double> rotations[2];
                CHECK(band.diagonalize(2, [&](Index first, Index last) {
                    if (kind == BandKind::tridiagonal) tridiagonal_qr_step(band, first, last, rotations);
                    else bidiagonal_qr_step(band, first, last);
                }));
                CHECK(std::abs(std::abs(std::abs(diagonal[0]) - std::abs(diagonal[1])) - split) <= 4 * epsilon * value);
            }
        }
    }
}

} // namespace band_kernel
