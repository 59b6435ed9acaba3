// Numbers as text, against the C library's printf and strtod.
#include "nablatensor.hpp"

#include "support.hpp"

#include <cfenv>
#include <charconv>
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

} // namespace decimal_test
