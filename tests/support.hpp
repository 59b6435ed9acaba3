// What the tests share: naive access to elements, comparisons that say where they differ, and seeded inputs.
// The macros are thin calls, because a doctest assertion is slow to compile.
#pragma once

#include "nablatensor.hpp"

// An assertion is then one call, without a try block of its own, and compiles several times as fast.
#define DOCTEST_CONFIG_SUPER_FAST_ASSERTS
#include <doctest/doctest.h>
#include <random>
#include <sstream>
#include <typeinfo>

/// Equal shapes and values; NaN equals NaN. The dtypes may differ.
#define CHECK_SAME(actual, ...) support::check_close(actual, __VA_ARGS__, 0, __FILE__, __LINE__)

/// The same within `tolerance * (1 + |expected|)`.
#define CHECK_CLOSE(actual, expected, tolerance) support::check_close(actual, expected, tolerance, __FILE__, __LINE__)

/// The expression throws exactly this type, and the message holds each of the texts that follow.
#define CHECK_ERROR(Kind, expression, ...)                                                                             \
    try {                                                                                                              \
        static_cast<void>(expression);                                                                                 \
        support::report("nothing was thrown", __FILE__, __LINE__);                                                     \
    } catch (const nabla::Error& error) {                                                                              \
        support::check_error(error, typeid(Kind), {__VA_ARGS__}, __FILE__, __LINE__);                                  \
    }

/// First and second derivatives of an expression in `x`, `y` and `z`, at the inputs that follow.
#define CHECK_DERIVATIVES(expression, ...)                                                                             \
    support::report(                                                                                                   \
        support::derivative_mismatch(+[]([[maybe_unused]] const nabla::Var& x, [[maybe_unused]] const nabla::Var& y,   \
                                         [[maybe_unused]] const nabla::Var& z) -> nabla::Var { return expression; },   \
                                     {__VA_ARGS__}),                                                                   \
        __FILE__, __LINE__)

namespace support {

using namespace nabla;
using Int = std::int64_t;

/// 32-bit NEON has no subnormal numbers, so there the tests ask nothing of F32 below the normal range.
#if defined(__ARM_NEON) && !defined(__aarch64__)
constexpr bool has_subnormal_floats = false;
#else
constexpr bool has_subnormal_floats = true;
#endif

/// sin(x + quarters * pi / 2), for 0 or 1 quarters. MinGW knows only 66 bits of pi, too few for a reference.
inline long double reference_sine(long double x, int quarters) {
#ifdef __MINGW32__
    if (std::abs(x) > 1 && std::abs(x) <= 1e6L) {
        const long double n = std::round(x / std::acos(0.0L));
        x = x - n * 0x1.921fb544p0L - n * 0x42d18469p-64L - n * 0x898cc51701b839a2p-128L;
        quarters = (quarters + static_cast<int>(n)) & 3;
    }
#endif
    return (quarters < 2 ? 1 : -1) * (quarters % 2 == 0 ? std::sin(x) : std::cos(x));
}

inline constexpr double inf = std::numeric_limits<double>::infinity();
inline constexpr double not_a_number = std::numeric_limits<double>::quiet_NaN();
inline constexpr DType F32 = DType::F32, F64 = DType::F64, F16 = DType::F16, BF16 = DType::BF16, I8 = DType::I8,
                       U8 = DType::U8, I32 = DType::I32, I64 = DType::I64, Bool = DType::Bool;
inline constexpr DType all_dtypes[] = {F32, F64, F16, BF16, I8, U8, I32, I64, Bool};

template <class... Parts>
std::string text(const Parts&... parts) {
    std::ostringstream stream;
    stream.precision(17);
    (stream << ... << parts);
    return stream.str();
}

/// One assertion, which fails with `problem` unless that is empty.
inline void report(std::string_view problem, const char* file, int line) {
    INFO(text(file, ":", line));
    CHECK(std::string(problem) == "");
}

/// Sets the number of threads until the end of the scope.
class Threads {
public:
    explicit Threads(int count) { set_num_threads(count); }
    ~Threads() { set_num_threads(previous_); }

private:
    int previous_ = num_threads();
};

template <class T>
bool same_values(const std::vector<T>& a, const std::vector<T>& b) {
    return std::equal(a.begin(), a.end(), b.begin(), b.end(),
                      [](T x, T y) { return x == y || (std::isnan(x) && std::isnan(y)); });
}

/// The position of the first element of `shape`.
inline Dims origin_of(const Shape& shape) { return std::vector<Int>(shape.size()); }

/// Moves `position` on to the next element of `shape`, last axis fastest.
inline void advance(Dims& position, const Shape& shape) {
    for (int axis = shape.rank() - 1; axis >= 0; --axis) {
        const Int next = position.begin()[axis] + 1;
        const bool is_inside = next < shape.begin()[axis];
        position = position.with(axis, is_inside ? next : 0);
        if (is_inside) return;
    }
}

/// Calls `function(position)` for every element, last axis fastest.
template <class Function>
void for_positions(const Shape& shape, Function function) {
    Dims position = origin_of(shape);
    for (Int left = shape.numel(); left > 0; --left, advance(position, shape)) function(position);
}

/// An F64 tensor of `function(position)`.
template <class Function>
Tensor tabulate(const Shape& shape, Function function) {
    std::vector<double> values;
    for_positions(shape, [&](const Dims& position) { values.push_back(static_cast<double>(function(position))); });
    return Tensor::from(values, shape);
}

inline Tensor diagonal_matrix(const std::vector<double>& values) { return Tensor::from(values).diag_embed(); }

/// The elements of `x`, last axis fastest. They are read without the library's kernels, which may be under test.
inline std::vector<double> values_of(const Tensor& x) {
    const bool is_plain = x.is_contiguous() && x.device().is_cpu();
    if (is_plain && x.dtype() == F64) return {x.data<double>(), x.data<double>() + x.numel()};
    if (is_plain && x.dtype() == F32) return {x.data<float>(), x.data<float>() + x.numel()};
    std::vector<double> values;
    for_positions(x.shape(), [&](const Dims& position) { values.push_back(x.at(position)); });
    return values;
}

inline std::string mismatch(const Var& actual, const Var& expected, double tolerance) {
    if (!actual.defined()) return "the result is undefined";
    const Shape shape = actual.shape();
    if (shape != expected.shape()) return text("shape ", shape, ", not ", expected.shape());
    const std::vector<double> got = values_of(actual.value()), wanted = values_of(expected.value());
    for (std::size_t i = 0; i < got.size(); ++i) {
        const double a = got[i], b = wanted[i];
        if (a == b || (std::isfinite(b) && std::abs(a - b) <= tolerance * (1 + std::abs(b)))) continue;
        if (std::isnan(a) && std::isnan(b)) continue;
        Dims position = origin_of(shape);
        while (i-- > 0) advance(position, shape);
        return text(a, ", not ", b, ", at ", position, " of ", shape);
    }
    return "";
}

/// Refers to a Tensor or a Var. Converting each argument to a Var would add a copy and a clean-up to every assertion.
struct Either {
    Either(const Tensor& x) : tensor(&x) {}
    Either(const Var& x) : var(&x) {}
    Var get() const { return var ? *var : Var(*tensor); }

    const Tensor* tensor = nullptr;
    const Var* var = nullptr;
};

inline void check_close(Either actual, Either expected, double tolerance, const char* file, int line) {
    report(mismatch(actual.get(), expected.get(), tolerance), file, line);
}

inline std::string error_mismatch(const Error& error, const std::type_info& kind,
                                  std::initializer_list<const char*> texts) {
    const std::string message = error.what();
    if (typeid(error) != kind) return text("a ", typeid(error).name(), ": ", message);
    for (const char* const wanted : texts)
        if (message.find(wanted) == std::string::npos) return text("no \"", wanted, "\" in: ", message);
    return "";
}

inline void check_error(const Error& error, const std::type_info& kind, std::initializer_list<const char*> texts,
                        const char* file, int line) noexcept {
    report(error_mismatch(error, kind, texts), file, line);
}

/// Seeded inputs that do not come from the library's generator. They are F64 unless a dtype is given.
class Inputs {
public:
    /// From `low` to `high`, both included.
    Int integer(Int low, Int high) { return low + static_cast<Int>(bits_() >> 1) % (high - low + 1); }

    double real(double low, double high) { return low + (high - low) * static_cast<double>(bits_() >> 11) * 0x1p-53; }

    Tensor reals(const Shape& shape, double low = -1, double high = 1) {
        std::vector<double> values(static_cast<std::size_t>(shape.numel()));
        for (double& value : values) value = real(low, high);
        return Tensor::from(values, shape);
    }

    /// Sums of their products are exact in any order.
    Tensor whole(const Shape& shape, DType dtype = F64, Int low = -4, Int high = 4) {
        std::vector<double> values(static_cast<std::size_t>(shape.numel()));
        for (double& value : values) value = static_cast<double>(integer(dtype == U8 ? 0 : low, high));
        return Tensor::from(values, shape).dtype(dtype);
    }

private:
    std::mt19937_64 bits_{2024};
};

/// The values of `x` in memory that is contiguous, has its axes reversed, runs backwards, or has gaps.
template <class X>
std::vector<X> layouts(const X& x) {
    if (x.rank() == 0) return {x};
    Axes reversed;
    for (int axis = x.rank() - 1; axis >= 0; --axis) reversed.push_back(axis);
    return {x, x.permute(reversed).clone().permute(reversed), x.flip(-1).flip(0).clone().flip(0).flip(-1),
            x.unsqueeze(-1).broadcast_to(x.shape().inserted(-1, 2)).clone().narrow(-1, 1, 1).squeeze(-1)};
}

/// The second derivative is checked as a Hessian times a vector, of a loss whose upstream gradient is not constant.
template <class Function>
std::string derivative_mismatch(const Function& function, const List<Var>& inputs) {
    const auto first = [&](const List<Var>& xs) -> Var {
        return function(xs[0], xs.size() > 1 ? xs[1] : Var(), xs.size() > 2 ? xs[2] : Var());
    };
    const auto second = [&](const List<Var>& xs) {
        Inputs weights;
        const Var y = first(xs);
        const Var loss = (y * y * weights.reals(y.shape()) + y).sum();
        List<Var> leaves;
        for (const Var& x : xs)
            if (x.requires_grad()) leaves.push_back(x);
        Var total = Tensor::zeros({1}, F64);
        for (const Var& gradient : grad(loss, leaves, true, true))
            total += (gradient * weights.reals(gradient.shape())).sum();
        return total;
    };
    const GradCheckOptions tight{1e-6, 2e-6, 2e-6};
    for (const int order : {1, 2}) {
        const GradCheck check = order == 1 ? gradcheck(first, inputs, tight) : gradcheck(second, inputs, tight);
        if (!check)
            return text("derivative ", order, " for element ", check.input_element, " of input ", check.input, " is ",
                        check.analytic, ", not ", check.numeric);
    }
    return "";
}

/// The gradient of the sum of `function(x)`.
template <class Function>
Tensor gradient_at(const Tensor& x, Function function) {
    const Var leaf = Var::leaf(x);
    const Var y = function(leaf);
    y.backward(y.ones_like());
    return leaf.grad();
}

} // namespace support
