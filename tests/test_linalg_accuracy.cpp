// The accuracy of the factorizations. As in LAPACK's tests, residuals and the loss of orthogonality, in the 1-norm,
// must stay below 30 n epsilon. Graded matrices are held to their spectra in 150 digits.
#include "graded_references.hpp"
#include "support.hpp"

using namespace support;

namespace {

enum class Kind {
    Random,
    Zero,
    Hilbert,
    Kahan,
    Wilkinson,
    Clustered,
    Repeated,
    RankOne,
    HalfRank,
    ScaledRows,
    ScaledColumns,
    NearOverflow,
    NearUnderflow,
    Glued,
    Geometric,
    Diagonal,
};
constexpr const char* kind_names[] = {"random",         "zero",        "Hilbert",        "Kahan",
                                      "Wilkinson",      "clustered",   "repeated",       "rank one",
                                      "half rank",      "scaled rows", "scaled columns", "near overflow",
                                      "near underflow", "glued",       "geometric",      "diagonal"};
constexpr int kind_count = static_cast<int>(std::size(kind_names));

double real(Int value) { return static_cast<double>(value); }

double epsilon_of(DType dtype) { return dtype == F32 ? 0x1p-23 : 0x1p-52; }

/// Makes test matrices, in F64 and with entries of order 1.
class Gallery {
public:
    explicit Gallery(DType dtype) : dtype_(dtype) {}

    Tensor matrix(Kind kind, Int m, Int n, bool symmetric) {
        const Int k = std::min(m, n);
        const auto from_spectrum = [&](double (*value)(double i, double k, double epsilon)) {
            const Tensor d =
                tabulate({k}, [&](const Dims& at) { return value(real(at[0]), real(k), epsilon_of(dtype_)); });
            const Tensor left = orthonormal(m, k);
            return (left * d).matmul((symmetric ? left : orthonormal(n, k)).transpose());
        };
        switch (kind) {
        case Kind::Zero: return Tensor::zeros({m, n}, F64);
        case Kind::Hilbert: return 1 / (Tensor::arange(1, m + 1, F64).unsqueeze(1) + Tensor::arange(0, n, F64));
        case Kind::Kahan: return symmetric ? kahan(m, n).transpose() : kahan(m, n);
        case Kind::Wilkinson: return wilkinson(m, n);
        case Kind::Glued: return glued(m, n);
        case Kind::Diagonal: return inputs_.reals({m, n}).tril().triu();
        case Kind::Geometric:
            return from_spectrum([](double i, double size, double epsilon) { return std::pow(epsilon, i / size); });
        case Kind::Clustered:
            return from_spectrum(
                [](double i, double size, double epsilon) { return (i < size / 2 ? 1 : -0.5) + 4 * i * epsilon; });
        case Kind::Repeated: return from_spectrum([](double i, double, double) { return i == 0 ? 2.0 : 1.0; });
        case Kind::RankOne: return Tensor::ones({m, n}, F64);
        case Kind::HalfRank:
            return from_spectrum([](double i, double size, double) { return i < size / 2 ? 1 + i / size : 0; });
        case Kind::ScaledRows: return inputs_.reals({m, n}) * wild_scales(m).unsqueeze(1);
        case Kind::ScaledColumns: return inputs_.reals({m, n}) * wild_scales(n);
        default: return inputs_.reals({m, n});
        }
    }

    /// The power of two that moves a matrix to the end of the range, with room left for its factors.
    double scale(Kind kind) const {
        if (kind == Kind::NearOverflow) return dtype_ == F32 ? 0x1p116 : 0x1p1012;
        if (kind == Kind::NearUnderflow) return dtype_ != F32 ? 0x1p-1018 : has_subnormal_floats ? 0x1p-122 : 0x1p-98;
        return 1;
    }

private:
    /// The first columns of a product of three reflections.
    Tensor orthonormal(Int rows, Int columns) {
        Tensor q = Tensor::eye(rows, F64).narrow(1, 0, columns);
        for (int i = 0; i < 3; ++i) {
            const Tensor w = inputs_.reals({rows, 1});
            q = q - w.matmul(w.transpose().matmul(q)) * 2 / w.square().sum();
        }
        return q;
    }

    /// Nearly singular, although no pivot is small.
    static Tensor kahan(Int m, Int n) {
        return tabulate({m, n}, [](const Dims& at) {
            return at[0] > at[1] ? 0 : std::pow(std::sin(1.2), real(at[0])) * (at[0] == at[1] ? 1 : -std::cos(1.2));
        });
    }

    /// Tridiagonal, with eigenvalues in very close pairs.
    static Tensor wilkinson(Int m, Int n) {
        return tabulate({m, n}, [&](const Dims& at) {
            if (at[0] == at[1]) return std::abs(real(at[0]) - real(std::min(m, n) - 1) / 2);
            return std::abs(at[0] - at[1]) == 1 ? 1.0 : 0.0;
        });
    }

    /// Copies of one Wilkinson matrix that barely touch, so that each eigenvalue becomes a tight cluster.
    Tensor glued(Int m, Int n) const {
        return tabulate({m, n}, [&](const Dims& at) {
            if (at[0] == at[1]) return std::abs(real(at[0] % 11 - 5));
            if (std::abs(at[0] - at[1]) > 1) return 0.0;
            return std::max(at[0], at[1]) % 11 == 0 ? std::sqrt(epsilon_of(dtype_)) : 1.0;
        });
    }

    Tensor wild_scales(Int n) { return (inputs_.reals({n}) * (dtype_ == F32 ? 20 : 150)).exp(); }

    DType dtype_;
    Inputs inputs_;
};

Tensor norm1(const Tensor& x) { return x.abs().sum(-2).max(-1); }

/// One matrix or a batch, and the checks on it. They are made in F64, on matrices brought back to order 1.
class Trial {
public:
    /// The matrices of a batch are of the kinds in turn, so that easy and hard ones share a vector.
    Trial(const Shape& shape, DType dtype, const std::vector<Kind>& kinds)
        : shape_(shape), dtype_(dtype), m_(shape[-2]), n_(shape[-1]), gallery_(dtype) {
        for (std::size_t i = 0; i < static_cast<std::size_t>(shape.numel() / (m_ * n_)); ++i)
            kinds_.push_back(kinds[i % kinds.size()]);
        scale_ = for_each_kind([&](Kind kind) { return Tensor::full({1, 1}, gallery_.scale(kind), F64); });
    }

    void check_all() {
        const Tensor a = for_each_kind([&](Kind kind) { return gallery_.matrix(kind, m_, n_, false); });
        check_lu(scaled(a));
        check_qr(scaled(a), QrMode::Reduced);
        if (m_ > n_) check_qr(scaled(a), QrMode::Full);
        check_svd(scaled(a));
        if (m_ != n_) return;
        const Tensor lower = for_each_kind([&](Kind kind) { return gallery_.matrix(kind, n_, n_, true); }).tril();
        check_eigh(scaled(lower + lower.tril(-1).transpose()));

        // A shift that is just above rounding leaves the matrices as ill-conditioned as they may be.
        const auto shifted = [&](const Tensor& x) {
            const Tensor size = norm1(x).unsqueeze(-1).unsqueeze(-1);
            return x / where(size.eq(0), 1, size) + Tensor::eye(n_, F64) * (8 * real(n_) * epsilon_of(dtype_));
        };
        const Tensor l = check_cholesky(scaled(shifted(a.matmul(a.transpose()))));
        for (const Int columns : {Int{1}, Int{3}, n_ + 1}) check_solvers(scaled(shifted(a)), l, columns);
    }

private:
    template <class Make>
    Tensor for_each_kind(Make make) const {
        std::vector<Tensor> matrices;
        for (const Kind kind : kinds_) matrices.push_back(make(kind));
        return shape_.rank() == 2 ? matrices[0] : stack(matrices);
    }

    Tensor scaled(const Tensor& x) const { return (x * scale_).dtype(dtype_); }
    Tensor unscaled(const Tensor& x) const { return x.f64() / scale_; }

    void check_small(const char* what, const Tensor& error, const Tensor& size) const {
        const Tensor unit = size * (real(std::max(m_, n_)) * epsilon_of(dtype_));
        const Tensor ratios = where(norm1(error).eq(0), 0, norm1(error) / unit).flatten();
        const auto worst = static_cast<std::size_t>(ratios.argmax(0).item());
        INFO(text(what, " of ", dtype_, " ", shape_, ", matrix ", worst, ", ",
                  kind_names[static_cast<int>(kinds_[worst])]));
        CHECK(ratios.max().item() < 30);
    }

    void check_product(const char* what, const Tensor& product, const Tensor& a) const {
        check_small(what, product - unscaled(a), norm1(unscaled(a)));
    }

    void check_orthonormal(const char* what, const Tensor& q) const {
        check_small(what, q.f64().transpose().matmul(q) - Tensor::eye(q.shape()[-1]), tensor(1.0, F64));
    }

    void check_values(const char* what, const Tensor& alone, const Tensor& with_vectors, const Tensor& a) const {
        check_small(what, unscaled(alone.unsqueeze(-2)) - unscaled(with_vectors.unsqueeze(-2)), norm1(unscaled(a)));
    }

    void check_structure(const char* what, const Tensor& violations) const {
        INFO(text(what, " of ", dtype_, " ", shape_, ", ", kind_names[static_cast<int>(kinds_[0])], " first"));
        CHECK(violations.any().item() == 0);
    }

    static Tensor steps(const Tensor& x) { return x.pad(-1, -1, 0) - x.pad(-1, 0, -1); }

    void check_lu(const Tensor& a) const {
        const auto [l, u, pivots] = a.lu();
        check_product("L U", l.f64().matmul(unscaled(u)), a.gather(pivots.unsqueeze(-1).broadcast_to(shape_), -2));
        check_structure("L", l.triu(1).any() + l.diagonal().ne(1).any() + l.abs().gt(1).any());
        check_structure("U", u.tril(-1));
        check_structure("pivots", pivots.sort().values.ne(Tensor::arange(0, m_)));
    }

    void check_qr(const Tensor& a, QrMode mode) const {
        const auto [q, r] = a.qr(mode);
        CHECK(q.shape()[-1] == (mode == QrMode::Full ? m_ : std::min(m_, n_)));
        check_product("Q R", q.f64().matmul(unscaled(r)), a);
        check_orthonormal("Q", q);
        check_structure("R", r.tril(-1));
    }

    void check_svd(const Tensor& a) const {
        const auto [u, s, v] = a.svd();
        check_product("U S V^T", (u * unscaled(s.unsqueeze(-2))).matmul(v.transpose()), a);
        check_orthonormal("U", u);
        check_orthonormal("V", v);
        check_values("svdvals", a.svdvals(), s, a);
        check_structure("s", steps(s).gt(0).any() + s.lt(0).any());
    }

    void check_eigh(const Tensor& a) const {
        const auto [values, vectors] = a.eigh();
        check_product("V D V^T", (vectors * unscaled(values.unsqueeze(-2))).matmul(vectors.transpose()), a);
        check_orthonormal("eigenvectors", vectors);
        check_values("eigvalsh", a.eigvalsh(), values, a);
        check_structure("eigenvalues", steps(values).lt(0));
    }

    /// Returns the factor, brought back to order 1.
    Tensor check_cholesky(const Tensor& a) const {
        Tensor l = a.cholesky().f64() / scale_.sqrt();
        check_product("L L^T", l.matmul(l.transpose()), a);
        check_structure("Cholesky factor", l.triu(1).any() + l.diagonal().le(0).any());
        return l;
    }

    void check_solvers(const Tensor& a, const Tensor& l, Int columns) const {
        const Tensor wanted = Inputs().reals(shape_.with(-1, columns));
        const auto check = [&](const char* what, const Tensor& matrix, const auto& solver) {
            const Tensor b = scaled(unscaled(matrix).matmul(wanted));
            const Tensor x = solver(matrix, b).f64();
            check_small(what, unscaled(matrix).matmul(x) - unscaled(b), norm1(unscaled(matrix)) * norm1(x));
        };
        check("solve", a, [](const Tensor& x, const Tensor& b) { return x.solve(b); });
        check("forward substitution", scaled(l),
              [](const Tensor& x, const Tensor& b) { return x.solve_triangular(b, Triangle::Lower); });
        check("back substitution", scaled(l.transpose()),
              [](const Tensor& x, const Tensor& b) { return x.solve_triangular(b, Triangle::Upper); });
        if (columns == 3) check("lstsq", a, [](const Tensor& x, const Tensor& b) { return x.lstsq(b); });
    }

    Shape shape_;
    DType dtype_;
    Int m_, n_;
    Gallery gallery_;
    std::vector<Kind> kinds_;
    Tensor scale_;
};

std::vector<Kind> all_kinds() {
    std::vector<Kind> kinds;
    kinds.reserve(kind_count);
    for (int i = 0; i < kind_count; ++i) kinds.push_back(static_cast<Kind>(i));
    return kinds;
}

void check_both_dtypes(const Shape& shape, const std::vector<Kind>& kinds) {
    for (const DType dtype : {F32, F64}) {
        INFO(text(dtype, " ", shape, ", ", kind_names[static_cast<int>(kinds[0])], " first"));
        CHECK_NOTHROW(Trial(shape, dtype, kinds).check_all());
    }
}

// The graded matrices are those of tools/graded_references.py, bit for bit.

Tensor well_conditioned(Int rows, Int columns) {
    std::minstd_rand stream;
    return tabulate({rows, columns}, [&](const Dims& at) {
        return (at[0] == at[1] ? 1 : 0) +
               real(static_cast<Int>(stream() % 2049) - 1024) / (2048 * std::sqrt(real(rows)));
    });
}

Tensor grades(Int n, Int span) {
    return tabulate({n}, [&](const Dims& at) { return std::ldexp(1.0, -static_cast<int>(span * at[0] / (n - 1))); });
}

/// Descending, ascending and shuffled.
std::vector<Tensor> orders(Int n) {
    std::minstd_rand stream;
    const Tensor descending = Tensor::arange(0, n, I64);
    return {descending, descending.flip(0), tabulate({n}, [&](const Dims&) { return stream(); }).sort().indices};
}

template <std::size_t N>
void check_relative(const Tensor& computed, const double (&exact)[N]) {
    CHECK((computed / Tensor::from(exact, {N}) - 1).abs().max().item() < 1e-12);
}

/// A batch may take another path than a single matrix.
Tensor nine_of(const Tensor& a) { return a.broadcast_to(a.shape().inserted(0, 9)); }

template <std::size_t N>
void check_graded_eigenvalues(const double (&exact)[N]) {
    const Int n = N;
    const Tensor h = well_conditioned(n, n);
    const Tensor d = grades(n, 100);
    const Tensor a = (h.tril() + h.tril(-1).transpose()) * d * d.unsqueeze(1);
    CHECK(exact[N - 1] / exact[0] > 1e60);
    for (const Tensor& order : orders(n)) {
        INFO(order);
        const Tensor permuted = a.take(order, 0).take(order, 1);
        check_relative(permuted.eigh().values, exact);
        if (n < 10) check_relative(nine_of(permuted).eigvalsh(), exact);
    }
}

template <std::size_t N>
void check_graded_singular_values(Int rows, const double (&exact)[N]) {
    const Int n = N;
    const Tensor a = well_conditioned(rows, n) * grades(n, 200);
    CHECK(exact[0] / exact[N - 1] > 1e60);
    for (const Tensor& order : orders(n)) {
        INFO(text(rows, " rows, order ", order));
        const Tensor permuted = a.take(order, 1);
        check_relative(permuted.svd().s, exact);
        check_relative(permuted.transpose().svd().s, exact);
        if (n < 10) check_relative(nine_of(permuted).svdvals(), exact);
    }
}

} // namespace

TEST_CASE("linalg accuracy: every kind of matrix, alone") {
    for (const Shape& shape : {Shape(1, 1), Shape(2, 2), Shape(4, 4), Shape(5, 1), Shape(1, 5), Shape(5, 3),
                               Shape(3, 5), Shape(21, 21), Shape(45, 18), Shape(18, 45), Shape(70, 70)})
        for (const Kind kind : all_kinds()) check_both_dtypes(shape, {kind});
}

TEST_CASE("linalg accuracy: batches that mix the kinds") {
    for (const Shape& shape : {Shape(27, 1, 1), Shape(27, 2, 2), Shape(27, 3, 3), Shape(27, 7, 4), Shape(27, 4, 7),
                               Shape(kind_count, 8, 8), Shape(kind_count, 11, 11), Shape(kind_count, 34, 34)})
        check_both_dtypes(shape, all_kinds());
}

// The numbers in these two stand on both sides of the constants in src/factor/ that choose a path or cut a block.

TEST_CASE("linalg accuracy: around the limits of the path across SIMD lanes") {
    for (const Int count : {3, 4, 7, 8, 9, 17}) check_both_dtypes({count, 8, 8}, {Kind::Random});
    for (const Int n : {4, 5, 6, 7, 8, 12, 13, 14, 15, 16, 17, 20, 21, 22, 24, 25, 26, 27, 32, 33}) {
        check_both_dtypes({n, n}, {Kind::Random});
        check_both_dtypes({17, n, n}, {Kind::Random});
        check_both_dtypes({17, n, 3}, {Kind::Random});
        check_both_dtypes({17, 3, n}, {Kind::Random});
    }
    for (const Int rows : {14, 15, 42, 43, 48, 49}) {
        check_both_dtypes({rows, 3}, {Kind::Random});
        check_both_dtypes({17, rows, 3}, {Kind::Random});
    }
}

TEST_CASE("linalg accuracy: around the sizes of blocks") {
    for (const Int n : {31, 40, 41, 47, 48, 49, 63, 64, 65, 95, 96, 97, 127, 128, 129})
        check_both_dtypes({n, n}, {Kind::Random});
    for (const Shape& shape : {Shape(63, 130), Shape(64, 127), Shape(64, 128), Shape(130, 63), Shape(170, 140),
                               Shape(100, 8), Shape(100, 9), Shape(300, 33), Shape(33, 300)})
        check_both_dtypes(shape, {Kind::Random});
    for (const Kind kind :
         {Kind::Hilbert, Kind::Wilkinson, Kind::Clustered, Kind::HalfRank, Kind::ScaledRows, Kind::Glued})
        check_both_dtypes({133, 133}, {kind});
}

TEST_CASE("linalg accuracy: the known spectrum of second differences") {
    // Its halves are alike, and have the same eigenvalues if n is even. With 251, they need more than one block.
    for (const Int n : {96, 251}) {
        const Tensor a =
            tabulate({n, n}, [](const Dims& at) { return at[0] == at[1] ? 2 : -int{std::abs(at[0] - at[1]) == 1}; });
        const Tensor exact = 2 - 2 * (Tensor::arange(1, n + 1, F64) * (std::acos(-1.0) / real(n + 1))).cos();
        for (const DType dtype : {F32, F64}) {
            INFO(text(dtype, " ", n));
            const double unit = 4 * epsilon_of(dtype);
            CHECK((a.dtype(dtype).eigh().values - exact).abs().max().item() < 8 * unit);
            CHECK((a.dtype(dtype).eigvalsh() - exact).abs().max().item() < 30 * unit);
            CHECK((a.dtype(dtype).svd().s.flip(0) - exact).abs().max().item() < 30 * unit);
        }
    }
}

TEST_CASE("linalg accuracy: every eigenvalue of a graded positive definite matrix") {
    check_graded_eigenvalues(graded::eigenvalues_6);
    check_graded_eigenvalues(graded::eigenvalues_40);
    check_graded_eigenvalues(graded::eigenvalues_100);
}

TEST_CASE("linalg accuracy: every singular value of a matrix with graded columns or rows") {
    check_graded_singular_values(6, graded::singular_values_6_6);
    check_graded_singular_values(12, graded::singular_values_12_6);
    check_graded_singular_values(40, graded::singular_values_40_40);
    check_graded_singular_values(80, graded::singular_values_80_40);
    check_graded_singular_values(100, graded::singular_values_100_100);
    check_graded_singular_values(200, graded::singular_values_200_100);
}

TEST_CASE("linalg accuracy: singular values at the end of the range") {
    for (const Int n : {8, 32}) {
        const Tensor h = well_conditioned(n, n) + 0.5;
        const auto second_half = [&](double factor) {
            return tabulate({n}, [&](const Dims& at) { return at[0] < n / 2 ? 1 : factor; });
        };
        const auto small_values = [&](double factor) {
            return (h * second_half(factor)).svdvals().narrow(0, n / 2, n / 2) / factor;
        };
        CHECK((small_values(1e-285) / small_values(1e-100) - 1).abs().max().item() < 1e-12);

        // F32 has the range for either grading, but not for both.
        for (const double factor : {0x1p-39, 0x1p-46, 0x1p-48}) {
            const Tensor a = (h * second_half(factor) * second_half(factor).unsqueeze(1)).f32();
            CHECK((a.svdvals() / a.f64().svdvals() - 1).abs().max().item() < 1e-5);
        }
    }
}

TEST_CASE("linalg accuracy: eigenvalues whose squares F32 cannot hold together") {
    for (const Int n : {3, 12}) {
        const Tensor d = tabulate({n}, [&](const Dims& at) { return at[0] < n / 2 ? 0x1p-55 : 0x1p55; });
        const Tensor h = well_conditioned(n, n);
        const Tensor a = ((h.tril() + h.tril(-1).transpose()) * d * d.unsqueeze(1)).f32();
        // The singular values of a definite matrix are its eigenvalues.
        CHECK((a.eigvalsh() / a.f64().svdvals().flip(0) - 1).abs().max().item() < 1e-5);
    }
}

TEST_CASE("linalg accuracy: threads change no bit") {
    for (const Shape& shape : {Shape(150, 150), Shape(301, 5, 5)}) {
        const Tensor a = Inputs().reals(shape).f32();
        const auto factors = [&](int count) {
            const Threads threads(count);
            return stack({a.svd().u, a.eigh().vectors, a.qr().q, a.inv()});
        };
        CHECK_SAME(factors(3), factors(1));
    }
}
