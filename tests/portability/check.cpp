// A slice of the whole library against naive references. It needs no doctest, exceptions, heap, streams or threads, and
// tries those that the build has. With SMALL it leaves out what takes longest to compile.
//
// Usage: check INSTRUCTION_SET
#include "nablatensor.hpp"

#include <cstdio>
#ifndef NABLA_NO_THREADS
#include <thread>
#endif

#define EXPECT(...) expect(__VA_ARGS__, __LINE__)

using namespace nabla;

namespace {

using Int = std::int64_t;
constexpr double inf = std::numeric_limits<double>::infinity();
constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();

int checks = 0, failures = 0;

void expect(bool holds, int line) {
    ++checks;
    if (holds) return;
    ++failures;
    std::printf("check.cpp:%d: failed\n", line);
}

double tolerance_of(const Tensor& x) { return x.dtype() == DType::F32 ? 0x1p-20 : 0x1p-49; }

/// Whether element i of `x` is `expected(i)`, within `slack` times 8 rounding errors of 1 + |expected(i)|.
template <class Function>
bool matches(const Tensor& x, const Function& expected, double slack = 1) {
    const Tensor flat = x.flatten();
    for (Int i = 0; i < flat.numel(); ++i) {
        const double a = flat.at(i), b = expected(i);
        if (a == b || (std::isnan(a) && std::isnan(b))) continue;
        if (std::isfinite(b) && std::abs(a - b) <= slack * tolerance_of(x) * (1 + std::abs(b))) continue;
        std::printf("element %d is %.17g, not %.17g\n", static_cast<int>(i), a, b);
        return false;
    }
    return flat.numel() > 0;
}

/// Eighths from -2 to 2 in no order. Sums of their products are exact.
double sample(Int i) { return static_cast<double>(i * i * 7 % 1009 % 33 - 16) / 8; }

Tensor samples(const Shape& shape, DType dtype) {
    Tensor x = Tensor::zeros({shape.numel()}, dtype);
    for (Int i = 0; i < shape.numel(); ++i) x.set({i}, sample(i));
    return x.reshape(shape);
}

void check_elementwise(DType dtype) {
    for (const Int count : {1, 3, 7, 16, 37}) {
        const Tensor x = samples({count}, dtype), y = x.flip(0);
        EXPECT(matches(
            x + y, [&](Int i) { return sample(i) + sample(count - 1 - i); }, 0));
        EXPECT(matches(x.exp(), [](Int i) { return std::exp(sample(i)); }));
    }
    const Tensor edges = tensor({0, -0.0, -0.25, 2.5, -3, 5e9, inf, -inf, not_a_number}, dtype);
    EXPECT(matches(1 / edges.ceil(), [&](Int i) { return 1 / std::ceil(edges.at(i)); }));
    EXPECT(matches(edges.exp(), [&](Int i) { return std::exp(edges.at(i)); }));
#ifndef SMALL
    const Tensor x = concat({edges, samples({37}, dtype)}, 0);
    EXPECT(matches(x.sqrt(), [&](Int i) { return std::sqrt(x.at(i)); }));
    EXPECT(matches(x.log(), [&](Int i) { return std::log(x.at(i)); }));
    EXPECT(matches(x.sin(), [&](Int i) { return std::sin(x.at(i)); }));
    EXPECT(matches(x.tanh(), [&](Int i) { return std::tanh(x.at(i)); }));
    EXPECT(matches(where(x.gt(0), x, 7), [&](Int i) { return x.at(i) > 0 ? x.at(i) : 7; }));
    // A large exponent magnifies any error in the logarithm, such as that of an fma which rounds twice.
    const Tensor bases = samples({37}, dtype) / 8 + 1.75, exponents = samples({37}, dtype).flip(0) + 100;
    EXPECT(matches(bases.pow(exponents), [&](Int i) { return std::pow(bases.at(i), exponents.at(i)); }));
#endif
}

void check_reductions(DType dtype) {
    constexpr Int rows = 13, columns = 37;
    const Tensor x = samples({rows, columns}, dtype);
    const auto total = [](Int first, Int count, Int step) {
        double sum = 0;
        for (Int i = 0; i < count; ++i) sum += sample(first + i * step);
        return sum;
    };
    EXPECT(x.sum().item() == total(0, rows * columns, 1));
    EXPECT(matches(x.sum(0), [&](Int i) { return total(i, rows, columns); }));
    EXPECT(matches(x.sum(1), [&](Int i) { return total(i * columns, columns, 1); }));
    EXPECT(matches(x.transpose().contiguous(), [](Int i) { return sample(i % rows * columns + i / rows); }));
}

void check_integers() {
    const Tensor bytes = tensor({-128, -1, 127}, DType::I8);
    EXPECT(bytes.sum().item() == -2 && (bytes + bytes).at(2) == -2 && bytes.dtype(DType::U8).at(1) == 255);
    const Tensor cast = tensor({-3e10, not_a_number, 3e10, -2.5}).dtype(DType::I32);
    EXPECT(cast.at(0) == -0x1p31 && cast.at(1) == 0 && cast.at(2) == 0x1p31 - 1 && cast.at(3) == -2);
    const Tensor vast = tensor({{1}, {2}}).broadcast_to({2, Int{1} << 33});
    EXPECT(vast.numel() == Int{1} << 34 && vast.at({1, Int{1} << 32}) == 2);
}

void check_random() {
    // The first answer that the authors of Philox-4x32-10 publish, for a key and a counter of 0.
    const Tensor x = Random(0).uniform({2}, DType::F64);
    EXPECT(x.at(0) == static_cast<double>(0xe169c58d6627e8d5 >> 11) * 0x1p-53);
    EXPECT(x.at(1) == static_cast<double>(0x9b00dbd8bc57ac4c >> 11) * 0x1p-53);
}

void check_loading() {
    const char npy[] = "\x93NUMPY\1\0\x37\0{'descr': '>i2', 'fortran_order': False, 'shape': (2,)}\xff\xfe\1\x80";
    const Tensor x = load_npy(npy, sizeof npy - 1);
    EXPECT(x.at(0) == -2 && x.at(1) == 384);
    // Its 2^32 + 4 bytes would look like the 4 that are there, if the count wrapped around.
    const char vast[] = "\x93NUMPY\1\0\x40\0{'descr': '<f4', 'fortran_order': False, 'shape': (1073741825,)}1234";
    EXPECT(std::strstr(try_load_npy(vast, sizeof vast - 1).error(), "4294967300 bytes") != nullptr);
}

#ifndef SMALL
void check_products(DType dtype) {
    const Int sizes[][3] = {{2, 3, 2}, {1, 37, 19}, {21, 35, 1}, {7, 5, 9}, {67, 45, 71}};
    for (const auto& size : sizes) {
        const Int m = size[0], k = size[1], n = size[2];
        const Tensor a = samples({m, k}, dtype), b = samples({k, n}, dtype), across = samples({n, k}, dtype);
        const auto entry = [&](Int at, Int row_step, Int column_step) {
            double sum = 0;
            for (Int i = 0; i < k; ++i) sum += sample(at / n * k + i) * sample(i * row_step + at % n * column_step);
            return sum;
        };
        EXPECT(matches(a.matmul(b), [&](Int at) { return entry(at, n, 1); }));
        EXPECT(matches(a.matmul(across.transpose()), [&](Int at) { return entry(at, 1, k); }));
    }
}

void check_convolution(DType dtype) {
    constexpr Int channels = 3, side = 11, out = side - 2;
    const Tensor y = samples({1, channels, side, side}, dtype).conv2d(samples({5, channels, 3, 3}, dtype));
    EXPECT(matches(y, [](Int at) {
        double sum = 0;
        for (Int tap = 0; tap < channels * 9; ++tap)
            sum += sample((tap / 9 * side + at / out % out + tap / 3 % 3) * side + at % out + tap % 3) *
                   sample(at / (out * out) * channels * 9 + tap);
        return sum;
    }));
}

void check_tape(DType dtype) {
    const Var x = Var::leaf(samples({19}, dtype));
    (x.exp() * x).sum().backward();
    EXPECT(matches(x.grad(), [](Int i) { return (1 + sample(i)) * std::exp(sample(i)); }));
}

void check_decompositions(DType dtype) {
    constexpr Int n = 9;
    Tensor a = Tensor::eye(n, dtype) * 2;
    for (Int i = 1; i < n; ++i) {
        a.set({i, i - 1}, -1);
        a.set({i - 1, i}, -1);
    }
    // The second difference, whose factor and eigenvalues have closed forms.
    const auto count = [](Int i) { return static_cast<double>(i + 1); };
    EXPECT(matches(a.cholesky().diagonal(), [&](Int i) { return std::sqrt(1 + 1 / count(i)); }));
    EXPECT(matches(a.eigvalsh(), [&](Int i) { return 2 - 2 * std::cos(std::acos(-1.0) * count(i) / (n + 1)); }));
}
#endif

#ifdef TRANSFORMS
/// A size for tiny steps and one for fused chains, each with a compiled backward pass.
void check_transforms(DType dtype) {
    const auto slope = compile(vmap(grad([](const Var& x) { return x.exp() * x; })));
    for (const Int count : {19, 1001}) {
        const Var x = Var::leaf(samples({count}, dtype)), y = slope(x);
        y.sum().backward();
        EXPECT(matches(y.value(), [](Int i) { return (1 + sample(i)) * std::exp(sample(i)); }));
        EXPECT(matches(x.grad(), [](Int i) { return (2 + sample(i)) * std::exp(sample(i)); }));
    }
}
#endif

void check_system() {
#ifndef NABLA_NO_HEAP
    EXPECT(tensor({0.1, -2.5}).to_string() == "[ 0.1 -2.5]");
    set_num_threads(3);
    EXPECT((Tensor::ones({300000}) + 1).sum().item() == 600000);
#endif
#if !defined(NABLA_NO_HEAP) && !defined(NABLA_NO_THREADS)
    char buffer[1024];
    Arena arena(buffer, sizeof buffer);
    const Arena::Use use(arena); // holds for this thread only
    std::thread([] { EXPECT(Tensor::ones({1000}).sum().item() == 1000); }).join();
#endif
}

void check_files([[maybe_unused]] const char* program) {
#ifndef NABLA_NO_IO
    char path[1024];
    std::snprintf(path, sizeof path, "%s-é重.npy", program);
    for (const int value : {1, 2}) {
        save_npy(path, tensor(value));
        EXPECT(load_npy(path).item() == value);
    }
#endif
}

/// Without exceptions an error ends the program, so this is the last check.
[[noreturn]] void finish(const char* error) {
    EXPECT(std::strstr(error, "cannot allocate") != nullptr);
    std::printf("%d of %d checks failed\n", failures, checks);
    std::fflush(stdout);
    std::_Exit(failures == 0 ? 0 : 1);
}

void ask_for_too_much() {
    // With 32-bit addresses, the bytes of this would wrap around to 4.
    static_cast<void>(Tensor::zeros({(Int{1} << (sizeof(void*) == 4 ? 30 : 62)) + 1}));
    finish("");
}

} // namespace

int main(int count, char** arguments) {
#ifdef NABLA_NO_HEAP
    static char buffer[1 << 20];
    Arena arena(buffer, sizeof buffer);
    const Arena::Use use(arena);
#endif
    const std::string_view found = build_info().instruction_set;
    std::printf("%.*s: ", static_cast<int>(found.size()), found.data());
    EXPECT(count == 2 && found == arguments[1]);
    for (const DType dtype : {DType::F32, DType::F64}) {
        check_elementwise(dtype);
        check_reductions(dtype);
#ifndef SMALL
        check_products(dtype);
        check_convolution(dtype);
        check_tape(dtype);
        check_decompositions(dtype);
#endif
#ifdef TRANSFORMS
        check_transforms(dtype);
#endif
    }
    check_integers();
    check_random();
    check_loading();
    check_system();
    check_files(arguments[0]);
#ifdef __cpp_exceptions
    try {
        ask_for_too_much();
    } catch (const MemoryError& error) {
        finish(error.what());
    }
#else
    set_error_handler(finish);
    ask_for_too_much();
#endif
}
