// Floating-point numbers as text, the same in every locale. std::to_chars would do, but takes them only from GCC 11,
// libc++ 14 and macOS 13.3 on.
#pragma once

#include "config.hpp"

#include <cstdio>

namespace nabla::detail {

enum class Notation : std::uint8_t { Fixed, Scientific, General };

/// A number as printf writes it, with the locale's decimal point. In fixed notation it must be below 1e16.
class Decimal {
public:
    Decimal(double value, Notation notation, int precision) {
        if (notation == Notation::Fixed) std::snprintf(digits_, sizeof digits_, "%.*f", precision, value);
        else if (notation == Notation::Scientific) std::snprintf(digits_, sizeof digits_, "%.*e", precision, value);
        else std::snprintf(digits_, sizeof digits_, "%.*g", precision, value);
    }

    /// Rounded to the fewest digits that still identify `value`, but to at most `most` after the point.
    template <class Real>
    static Decimal shortest(Real value, Notation notation, int most) {
        for (int precision = 0;; ++precision) {
            const Decimal decimal(value, notation, precision);
            const char* const digits = decimal.digits_;
            const double read = sizeof(Real) == 4 ? double{std::strtof(digits, nullptr)} : std::strtod(digits, nullptr);
            if (read == value || precision == most) return decimal;
        }
    }

    /// With a full stop for the point.
    NABLA_LAZY std::string text() const {
        std::string result;
        for (const char byte : std::string_view(digits_)) {
            if (std::strchr("0123456789+-einfa", byte)) result += byte;
            else if (result.find('.') == std::string::npos) result += '.'; // a point may take several bytes
        }
        return result;
    }

private:
    char digits_[64];
};

} // namespace nabla::detail
