// Tensors as text, laid out as NumPy's `print` does.
#pragma once

#include "../core/decimal.hpp"
#include "reading.hpp"

namespace nabla::detail {

/// What a stream asks of the numbers that are written to it.
struct PrintStyle {
    int decimals = -1;     ///< the most digits after the point, or -1 for NumPy's default
    bool is_exact = false; ///< every number has just that many, in this notation
    Notation notation = Notation::Fixed;
};

/// It passes over the elements that are shown three times: for their range, which decides the notation; for the widths
/// that make their decimal points line up; and to write them. Printing is never hot, so it is compiled for size.
template <class = void>
class Printer {
public:
    Printer(const Tensor& x, PrintStyle style)
        : x_(body(x)), is_abridged_(x_.shape.numel() > 1000), is_exact_(style.is_exact), notation_(style.notation),
          decimals_(style.decimals >= 0   ? style.decimals
                    : x_.shape.rank() > 0 ? 8
                                          : 20) {}

    NABLA_COLD std::string text() {
        if (x_.shape.numel() == 0) return "[]";
        if (x_.shape.rank() == 0) return scalar_text();
        if (is_float(x_.dtype) && !is_exact_) choose_notation();
        width_ = x_.dtype == DType::Bool ? 5 : 0; // as wide as "False", even if all are true
        for_shown(x_.data, 0, [this](const char* element) { measure(element); });
        width_ = std::max(width_, whole_width_ + fraction_width_ + exponent_width_);
        lay_out(x_.data, 0);
        return text_;
    }

private:
    static constexpr Index edge = 3; ///< how much is shown at each end of an axis that is abridged
    static constexpr std::size_t line_width = 75;

    /// The position along `axis` that is shown after `index`.
    Index next(int axis, Index index) const {
        const Index extent = x_.shape[axis];
        return is_abridged_ && extent > 2 * edge && index == edge - 1 ? extent - edge : index + 1;
    }

    const char* moved(const char* element, int axis, Index distance) const {
        return element + distance * x_.strides[axis] * size_of(x_.dtype);
    }

    NABLA_COLD void for_shown(const char* first, int axis, Callback<const char*> visit) const {
        if (axis == x_.shape.rank()) return visit(first);
        for (Index i = 0; i < x_.shape[axis]; i = next(axis, i)) for_shown(moved(first, axis, i), axis + 1, visit);
    }

    void choose_notation() {
        double largest = 0, smallest = std::numeric_limits<double>::max();
        for_shown(x_.data, 0, [&](const char* element) {
            const double size = std::abs(load_number(element, x_.dtype));
            if (!is_finite_number(size) || size == 0) return;
            largest = std::max(largest, size);
            smallest = std::min(smallest, size);
        });
        const double least_plain = x_.dtype == DType::F64 ? 1e-4 : static_cast<double>(1e-4F);
        if (largest >= 1e8 || smallest < least_plain || largest / smallest > 1e3) notation_ = Notation::Scientific;
    }

    bool has_point(const char* element) const {
        return is_float(x_.dtype) && is_finite_number(load_number(element, x_.dtype));
    }

    /// An element without padding.
    NABLA_COLD std::string numeral(const char* element) const {
        const double value = load_number(element, x_.dtype);
        if (x_.dtype == DType::Bool) return value != 0 ? "True" : "False";
        if (!is_float(x_.dtype)) {
            const Index whole =
                x_.dtype == DType::I64 ? *reinterpret_cast<const Index*>(element) : convert<Index>(value);
            return Message().add(whole).c_str();
        }
        if (!is_finite_number(value)) return is_not_a_number(value) ? "nan" : value < 0 ? "-inf" : "inf";
        Decimal number = x_.dtype == DType::F64 ? Decimal(value) : Decimal(static_cast<float>(value));
        return is_exact_ ? number.exactly(notation_, decimals_) : number.shortest(notation_, decimals_);
    }

    /// Alone, a number shows all the digits that identify it.
    std::string scalar_text() {
        if (is_exact_) return numeral(x_.data);
        const double size = std::abs(load_number(x_.data, x_.dtype));
        const bool is_plain = size == 0 || (size >= 1e-4 && size < (x_.dtype == DType::F64 ? 1e16 : 1e6));
        notation_ = is_plain ? Notation::Fixed : Notation::Scientific;
        std::string text = numeral(x_.data);
        if (is_plain && has_point(x_.data) && !std::strchr(text.c_str(), '.')) text.append(".0");
        return text;
    }

    NABLA_COLD void measure(const char* element) {
        const std::string text = numeral(element);
        if (!has_point(element)) return void(width_ = std::max(width_, text.size()));
        const std::size_t point = std::strcspn(text.c_str(), ".e"), exponent = std::strcspn(text.c_str(), "e");
        whole_width_ = std::max(whole_width_, point);
        fraction_width_ = std::max({fraction_width_, exponent - point, std::size_t{1}});
        exponent_width_ = std::max(exponent_width_, text.size() - exponent);
    }

    NABLA_COLD void write(const char* element) {
        std::string text = numeral(element);
        if (has_point(element)) {
            const std::size_t point = std::strcspn(text.c_str(), ".e");
            if (text[point] != '.') text.insert(point, 1, '.');
            const std::size_t exponent = std::strcspn(text.c_str(), "e");
            const bool is_scientific = notation_ == Notation::Scientific;
            if (is_scientific) text.insert(exponent + 2, exponent_width_ - (text.size() - exponent), '0');
            text.insert(exponent, fraction_width_ - (exponent - point), is_scientific ? '0' : ' ');
        }
        text_.append(width_ - text.size(), ' ').append(text);
    }

    /// Writes what stands between two items along an axis. The next item takes `coming` characters.
    NABLA_COLD void separate(int axis, std::size_t coming) {
        const std::size_t rank = x_.shape.size(), depth = to_size(axis) + 1;
        const std::size_t column = text_.size() - (text_.rfind('\n') + 1);
        if (depth == rank && column + 1 + coming <= line_width - rank) return void(text_.append(" "));
        text_.resize(text_.find_last_not_of(' ') + 1);
        text_.append(std::max<std::size_t>(rank - depth, 1), '\n').append(depth, ' ');
    }

    NABLA_COLD void lay_out(const char* first, int axis) {
        if (axis == x_.shape.rank()) return write(first);
        text_.append("[");
        for (Index i = 0; i < x_.shape[axis]; i = next(axis, i)) {
            if (i > 0) separate(axis, width_);
            lay_out(moved(first, axis, i), axis + 1);
            if (next(axis, i) == i + 1) continue;
            separate(axis, 3);
            text_.append("...");
        }
        text_.append("]");
    }

    const Body& x_;
    bool is_abridged_, is_exact_;
    Notation notation_;
    int decimals_;
    std::size_t width_ = 0;                                                 ///< of every element
    std::size_t whole_width_ = 0, fraction_width_ = 0, exponent_width_ = 0; ///< of the parts of finite floats
    std::string text_;
};

NABLA_LAZY std::string text_of(const Tensor& x, PrintStyle style) {
    const Call call("to_string", x);
    require_elements(body(x));
    return Printer<>(on_host(x), style).text();
}
NABLA_COMPILED_ONCE(std::string text_of(const Tensor&, PrintStyle));

template <class Self>
std::string Inspection<Self>::to_string() const {
    return text_of(value_of(self()), {});
}

} // namespace nabla::detail

#ifndef NABLA_NO_IO
namespace nabla {

/// Follows `std::setprecision`, `std::fixed` and `std::scientific`. A stream that has had none of them gets NumPy's
/// eight digits, and not the six that it starts with.
template <class X>
detail::For<std::ostream&, X> operator<<(std::ostream& stream, const X& x) {
    const auto field = stream.flags() & std::ostream::floatfield;
    detail::PrintStyle style;
    style.is_exact = field == std::ostream::fixed || field == std::ostream::scientific;
    if (field == std::ostream::scientific) style.notation = detail::Notation::Scientific;
    if (style.is_exact || stream.precision() != 6)
        style.decimals = static_cast<int>(std::min<std::streamsize>(stream.precision(), 1100));
    return stream << detail::text_of(detail::value_of(x), style);
}

} // namespace nabla
#endif
