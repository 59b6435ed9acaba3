// Tables of numbers as text, as spreadsheets, NumPy, pandas and R save them.
#pragma once

#include "csv_reader.hpp"
#include "output.hpp"

namespace nabla {
namespace detail {

template <class Lazy = void>
NABLA_NOINLINE bases::BasicCsvTable<Lazy> read_csv(Input& input, const CsvSettings<Lazy>& settings) {
    const char separator = settings.separator, decimal = settings.decimal, thousands = settings.thousands;
    if (separator != 0 && (!is_mark(separator) || std::strchr(".+-", separator)))
        fail<Error>("the separator must be a tab, a space or a mark that is no part of a number");
    if (settings.comment != 0 && (!is_mark(settings.comment) || std::strchr(".+- \t", settings.comment)))
        fail<Error>("a comment must start with a mark that is no part of a number");
    if (!std::strchr(".,", decimal) || !std::strchr(".,' _", thousands) || (decimal != 0 && decimal == thousands))
        fail<Error>(
            "decimal takes a point or a comma, and thousands the other, a space, an apostrophe or an underscore");
    if (settings.skipped_lines < 0) fail<Error>("skip_lines cannot be ", settings.skipped_lines);
    if (settings.dtype > DType::Bool) fail<DTypeError>("the dtype is invalid");
    return CsvReader<Lazy>(input, settings).table();
}
NABLA_COMPILED_ONCE(bases::BasicCsvTable<void> read_csv(Input&, const CsvSettings<void>&));

#ifndef NABLA_NO_IO

/// The text of an F32 or F64 with these bits. A number that may have neighbours more than 1 away gets an exponent, so
/// that it does not pass for a whole number with all its digits.
NABLA_LAZY void add_float(Message& text, std::uint64_t bits, const FloatFormat<>& format) {
    const std::uint64_t magnitude = bits & (format.sign - 1);
    if (magnitude > format.infinite) return void(text.add("nan"));
    if (bits != magnitude) text.add("-");
    if (magnitude == 0 || magnitude == format.infinite) return void(text.add(magnitude == 0 ? "0" : "inf"));
    int power = 0;
    Message numeral;
    const std::string_view digits = numeral.add(format.digits_of(magnitude, power)).c_str(), zeros = "000000000000000";
    const int point = static_cast<int>(digits.size()) + power;
    if (point < -3 || point > (format.fraction_bits < 52 ? 7 : 15))
        text.add(digits.substr(0, 1), digits.size() > 1 ? "." : "", digits.substr(1), point > 0 ? "e+" : "e",
                 point - 1);
    else if (point <= 0) text.add("0.", zeros.substr(0, to_size(-point)), digits);
    else if (power >= 0) text.add(digits, zeros.substr(0, to_size(power)));
    else text.add(digits.substr(0, to_size(point)), ".", digits.substr(to_size(point)));
}

/// Names that are all plain words go without quotes. Otherwise all are quoted, which also marks numbers as names.
NABLA_LAZY void write_csv_header(Output<>& output, const List<Text>& names) {
    bool is_plain = true;
    for (const std::string_view name : names) {
        const CsvNumber<> number(name, 0, 0);
        is_plain = is_plain && !needs_apostrophe(name) && may_be_name(name) && !is_mark(name[0]) &&
                   name.find_first_of(",;=\" \t\r\n\xef") == std::string_view::npos &&
                   number.kind == CsvNumber<>::Kind::Other && !number.starts_with_digits;
    }
    for (const Text& name : names) {
        output.write(is_plain ? "" : needs_apostrophe(name) ? "\"'" : "\"");
        for (const char& c : name) output.write(c == '"' ? "\"\"" : std::string_view(&c, 1));
        output.write(is_plain ? "" : "\"");
        output.write(&name == names.end() - 1 ? "\n" : ",");
    }
}

NABLA_LAZY void write_csv(const Path& path, const Tensor& x, const List<Text>& names) {
    const Shape& shape = shape_of(x);
    if (shape.rank() > 2) fail<ShapeError>("a table has at most 2 axes; reshape the tensor, or use save_npy");
    const Index width = shape.rank() == 2 ? shape[1] : 1;
    if (width == 0) fail<ShapeError>("a table needs a column");
    if (!names.empty() && to_index(names.size()) != width)
        fail<ShapeError>("there are ", names.size(), " names for ", width, " columns");
    for (const Text& name : names)
        if (!is_utf8(name) || name.find('\0') != Text::npos)
            fail<IoError>("the name ", Word::of(name), " must be UTF-8, with no null");
    const DType dtype = compute_type(body(x).dtype);
    const Tensor packed = readable(x, dtype);
    const FloatFormat<> format(float_type(dtype));

    const auto add_element = [&](Message& text, Index i) {
        if (dtype == DType::I64) text.add(elements<Index>(packed)[i]);
        else if (dtype == DType::F64) add_float(text, bit_cast<std::uint64_t>(elements<double>(packed)[i]), format);
        else add_float(text, bit_cast<std::uint32_t>(elements<float>(packed)[i]), format);
        return std::string_view(text.c_str());
    };
    const auto says = [&](Index i, std::string_view part) {
        Message text;
        return i < shape.numel() && add_element(text, i).find(part) != std::string_view::npos;
    };

    Output<> output(path);
    write_csv_header(output, names);
    for (Index i = 0; i < shape.numel(); ++i) {
        Message text;
        const std::string_view cell = add_element(text, i);
        // A file of rows such as 1,234 could be one column of thousands. One space shows that it is not.
        if (i == 1 && width == 2 && names.empty() && cell.size() == 3 &&
            cell.find_first_not_of("0123456789") == std::string_view::npos)
            output.write(" ");
        // Above fractions, a row of 0,1,2 could be the header of pandas.
        if (i == 0 && width > 2 && names.empty() && cell == "0" && says(1, "1") && !says(1, ".") && says(width, "."))
            text.add(".0");
        output.write(text.add((i + 1) % width == 0 ? "\n" : ",").c_str());
    }
    output.commit();
}
NABLA_COMPILED_ONCE(void write_csv(const Path&, const Tensor&, const List<Text>&));

#endif

} // namespace detail

/// Reads a table of numbers, and finds its separator, decimal mark and header by itself. What is ambiguous or wrong is
/// an IoError with the line, the column and the cause.
template <class Lazy = void>
[[nodiscard]] detail::bases::BasicCsvTable<Lazy> load_csv(const void* data, std::size_t size,
                                                          const detail::bases::BasicCsvOptions<Lazy>& options = {}) {
    const detail::CallSite call("load_csv");
    detail::Input input(data, size);
    return input.value_or_raise(detail::read_csv(input, options.settings()));
}

template <class Lazy = void>
Result<detail::bases::BasicCsvTable<Lazy>> try_load_csv(const void* data, std::size_t size,
                                                        const detail::bases::BasicCsvOptions<Lazy>& options = {}) {
    const detail::CallSite call("load_csv");
    detail::Input input(data, size);
    return input.result(detail::read_csv(input, options.settings()));
}

#ifndef NABLA_NO_IO

template <class Lazy = void>
[[nodiscard]] detail::bases::BasicCsvTable<Lazy> load_csv(const detail::Path& path,
                                                          const detail::bases::BasicCsvOptions<Lazy>& options = {}) {
    const detail::CallSite call("load_csv");
    detail::Input input(path);
    return input.value_or_raise(detail::read_csv(input, options.settings()));
}

template <class Lazy = void>
Result<detail::bases::BasicCsvTable<Lazy>> try_load_csv(const detail::Path& path,
                                                        const detail::bases::BasicCsvOptions<Lazy>& options = {}) {
    const detail::CallSite call("load_csv");
    detail::Input input(path);
    return input.result(detail::read_csv(input, options.settings()));
}

/// Writes a matrix, or a vector as one column, with digits that read back exactly. `names` is any list of texts. If it
/// fails, a file that was there is left as it was.
template <class X, class Names = std::initializer_list<std::string_view>>
detail::For<void, X> save_csv(const detail::Path& path, const X& x, const Names& names = {}) {
    const detail::Call call("save_csv", x);
    List<detail::Text> texts;
    for (const auto& name : names) texts.push_back(name);
    detail::write_csv(path, detail::value_of(x), texts);
}

#endif

} // namespace nabla
