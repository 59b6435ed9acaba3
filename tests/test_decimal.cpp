// Numbers as text, against the C library's printf and strtod.
#include "nablatensor.hpp"

#include "support.hpp"

#include <cfenv>
#include <charconv>
#include <iomanip>
#include <random>

namespace decimal_test {

using nabla::detail::Decimal;
using nabla::detail::Notation;

std::string printed(const char* format, int precision, double value) {
    char text[400];
    std::snprintf(text, sizeof text, format, precision, value);
    return text;
}

template <class Real>
Real read(const std::string& text) {
#ifdef __MINGW32__ // Its strtod rounds wrongly just below a power of two.
    Real value = std::numeric_limits<Real>::infinity();
    std::from_chars(text.data(), text.data() + text.size(), value);
    return value;
#else
    if constexpr (sizeof(Real) == 4) return std::strtof(text.c_str(), nullptr);
    else return std::strtod(text.c_str(), nullptr);
#endif
}

TEST_CASE_TEMPLATE("a printed number reads back, and no shorter one does", Real, float, double) {
    using Limits = std::numeric_limits<Real>;
    std::vector<Real> values{0, Limits::max(), Limits::min(), Limits::denorm_min(), 0.5, 9999.5, 1062.5, 1e6, 1e10};
    std::mt19937_64 bits(1);
    for (int i = 0; i < 300; ++i) {
        const int twos = static_cast<int>(bits() % (2 * Limits::max_exponent)) - Limits::max_exponent;
        values.push_back(std::ldexp(Real{1}, twos));
        values.push_back(-std::ldexp(static_cast<Real>(bits()), twos - 65));
        values.push_back(static_cast<Real>(bits() % 100000) / 1000);
    }
    for (const Real value : values) {
        const std::string text = Decimal(value).shortest(Notation::Scientific, 20);
        CAPTURE(text);
        CHECK(read<Real>(text) == value);
        const int decimals =
            text.find('.') == std::string::npos ? 0 : static_cast<int>(text.find('e') - text.find('.')) - 1;
        if (decimals > 0) CHECK(read<Real>(printed("%.*e", decimals - 1, value)) != value);
        if (const std::string nearest = printed("%.*e", decimals, value); read<Real>(nearest) == value)
            CHECK(text == nearest);
        CHECK(Decimal(value).shortest(Notation::Fixed, 0) == printed("%.*f", 0, value));
        CHECK(Decimal(value).exactly(Notation::Fixed, 30) == printed("%.*f", 30, value));
        CHECK(Decimal(value).exactly(Notation::Scientific, 3) == printed("%.*e", 3, value));
        CHECK(Decimal(value).general(4) == printed("%.*g", 4, value));
    }
}

TEST_CASE("the shortest form may lie above a power of two, and ignores the rounding mode") {
    CHECK(nabla::tensor(0x1p-44, nabla::DType::F64).to_string() == "5.684341886080802e-14"); // as Python prints it
    CHECK(nabla::tensor(1e23, nabla::DType::F64).to_string() == "1e+23");
#ifdef FE_UPWARD
    const nabla::Tensor x = nabla::tensor({0.1, 0.7, 1.3});
    std::fesetround(FE_UPWARD);
    const std::string text = x.to_string();
    std::fesetround(FE_TONEAREST);
    CHECK(text == "[0.1 0.7 1.3]");
#endif
}

template <class... Parts>
std::string streamed(const Parts&... parts) {
    std::ostringstream stream;
    (stream << ... << parts);
    return stream.str();
}

TEST_CASE("printing follows the stream's precision, once that is set") {
    const nabla::Tensor x = nabla::tensor({3.141592653589793, -10, 0.5}, nabla::DType::F64);
    CHECK(streamed(x) == "[  3.14159265 -10.           0.5       ]");
    CHECK(streamed(std::setprecision(3), x) == "[  3.142 -10.      0.5  ]"); // as after numpy.set_printoptions(3)
    CHECK(streamed(std::setprecision(17), x[0]) == "3.141592653589793");
    CHECK(streamed(std::setprecision(2), nabla::Var::leaf(x)[0]) == "3.14");
    CHECK(streamed(std::fixed, x[2]) == "0.500000");
    CHECK(streamed(std::fixed, std::setprecision(2), x * 1e-3) == "[ 0.00 -0.01  0.00]");
    CHECK(streamed(std::scientific, std::setprecision(1), x) == "[ 3.1e+00 -1.0e+01  5.0e-01]");
    CHECK(streamed(std::fixed, x.dtype(nabla::DType::I32)) == "[  3 -10   0]");
}

} // namespace decimal_test
