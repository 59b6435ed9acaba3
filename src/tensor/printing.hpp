// Tensors as text, laid out as NumPy's `print` does.
#pragma once

#include "../core/decimal.hpp"
#include "reading.hpp"

namespace nabla::detail {

/// Pads numbers of one tensor to a common format: their decimal points line up.
template <class Real>
OwnVector<std::string> format_reals(const OwnVector<Real>& values) {
    double largest = 0;
    double smallest = std::numeric_limits<double>::max();
    for (const Real value : values) {
        if (!is_finite_number(value) || value == 0) continue;
        largest = std::max<double>(largest, std::abs(value));
        smallest = std::min<double>(smallest, std::abs(value));
    }
    const bool scientific = largest >= 1e8 || static_cast<Real>(std::min(smallest, 1.0)) < static_cast<Real>(1e-4) ||
                            largest / smallest > 1e3;
    const Notation notation = scientific ? Notation::Scientific : Notation::Fixed;

    struct Parts {
        std::string whole, fraction, exponent;
    };
    OwnVector<Parts> numbers;
    std::size_t fraction_width = 0;
    std::size_t exponent_width = 0;
    for (const Real value : values) {
        if (!is_finite_number(value)) {
            numbers.push_back({is_not_a_number(value) ? "nan" : value < 0 ? "-inf" : "inf", "", ""});
            continue;
        }
        const std::string text = Decimal(value).shortest(notation, 8);
        const std::size_t exponent = std::min(text.find('e'), text.size());
        const std::size_t point = std::min(text.find('.'), exponent);
        Parts parts{text.substr(0, point), point < exponent ? text.substr(point, exponent - point) : ".",
                    text.substr(exponent)};
        fraction_width = std::max(fraction_width, parts.fraction.size());
        exponent_width = std::max(exponent_width, parts.exponent.size());
        numbers.push_back(parts);
    }

    OwnVector<std::string> words;
    for (Parts& parts : numbers) {
        if (!parts.fraction.empty()) parts.fraction.resize(fraction_width, scientific ? '0' : ' ');
        if (!parts.exponent.empty()) parts.exponent.insert(2, exponent_width - parts.exponent.size(), '0');
        words.push_back(parts.whole + parts.fraction + parts.exponent);
    }
    return words;
}

class NABLA_TAG Printer {
public:
    explicit Printer(const Tensor& x) : x_(body(x)), abridged_(x_.shape.numel() > 1000) {}

    NABLA_LAZY std::string text() {
        if (x_.shape.numel() == 0) return "[]";
        with_type(x_.dtype, [&](auto type) { format<decltype(type)>(); });
        if (x_.shape.rank() == 0) return words_[0];
        for (const std::string& word : words_) width_ = std::max(width_, word.size());
        lay_out(0);
        return text_;
    }

private:
    static constexpr Index edge = 3;
    static constexpr std::size_t line_width = 75;

    /// The position along `axis` that is shown after `index`.
    Index next(int axis, Index index) const {
        const Index extent = x_.shape[axis];
        return abridged_ && extent > 2 * edge && index == edge - 1 ? extent - edge : index + 1;
    }

    template <class Stored, class T>
    void collect(const Stored* first, int axis, OwnVector<T>& shown) const {
        if (axis == x_.shape.rank()) return shown.push_back(convert<T>(*first));
        for (Index i = 0; i < x_.shape[axis]; i = next(axis, i)) collect(first + i * x_.strides[axis], axis + 1, shown);
    }

    template <class Stored>
    void format() {
        using Real = std::conditional_t<std::is_same_v<Stored, double>, double, float>;
        OwnVector<std::conditional_t<std::is_integral_v<Stored>, Index, Real>> shown;
        // Any byte but 0 is true, which a `bool` would not tell.
        using Element = std::conditional_t<std::is_same_v<Stored, bool>, std::uint8_t, Stored>;
        collect(reinterpret_cast<const Element*>(x_.data), 0, shown);
        if constexpr (std::is_same_v<Stored, bool>) {
            for (const Index value : shown) words_.emplace_back(value ? "True" : "False");
            width_ = 5;
        } else if constexpr (std::is_integral_v<Stored>) {
            for (const Index value : shown) words_.push_back(std::to_string(value));
        } else if (x_.shape.rank() == 0 && is_finite_number(shown[0])) {
            words_.push_back(scalar_text(shown[0]));
        } else {
            words_ = format_reals(shown);
        }
    }

    /// Alone, a number shows all the digits that identify it.
    template <class Real>
    static std::string scalar_text(Real value) {
        const double size = std::abs(value);
        const bool is_plain = size == 0 || (size >= 1e-4 && size < (sizeof(Real) == 4 ? 1e6 : 1e16));
        const Notation notation = is_plain ? Notation::Fixed : Notation::Scientific;
        const std::string digits = Decimal(value).shortest(notation, 20);
        return is_plain && digits.find('.') == std::string::npos ? digits + ".0" : digits;
    }

    void lay_out(int axis) {
        const std::size_t rank = x_.shape.size();
        const std::size_t depth = to_size(axis) + 1;
        const auto separate = [&](std::size_t coming) {
            const std::size_t column = text_.size() - (text_.rfind('\n') + 1);
            if (depth == rank && column + 1 + coming <= line_width - rank) return void(text_ += ' ');
            text_.erase(text_.find_last_not_of(' ') + 1);
            text_.append(std::max<std::size_t>(rank - depth, 1), '\n').append(depth, ' ');
        };
        text_ += '[';
        for (Index i = 0; i < x_.shape[axis]; i = next(axis, i)) {
            if (i > 0) separate(width_);
            if (depth < rank) {
                lay_out(axis + 1);
            } else {
                const std::string& word = words_[next_word_++];
                text_.append(width_ - word.size(), ' ').append(word);
            }
            if (next(axis, i) == i + 1) continue;
            separate(3);
            text_ += "...";
        }
        text_ += ']';
    }

    const Body& x_;
    bool abridged_;
    OwnVector<std::string> words_;
    std::size_t next_word_ = 0;
    std::size_t width_ = 0;
    std::string text_;
};

template <class Self>
std::string Inspection<Self>::to_string() const {
    const Call call("to_string", self());
    return Printer(on_host(value_of(self()))).text();
}

} // namespace nabla::detail

#ifndef NABLA_NO_IO
namespace nabla {

template <class X>
detail::For<std::ostream&, X> operator<<(std::ostream& stream, const X& x) {
    return stream << x.to_string();
}

} // namespace nabla
#endif
