// What load_csv takes and gives. Both are templates only so that a program which reads no CSV compiles none of them.
#pragma once

#include "../tensor/tensor_map.hpp"

namespace nabla {
namespace detail {

/// A column, by its name in the header or by its position in the file.
template <class = void>
struct CsvColumn {
    template <class T, Require<is_text<T>> = 0>
    CsvColumn(const T& text) : name(text), is_named(true) {}
    template <class T, Require<is_integer<T>> = 0>
    CsvColumn(T number) : position(to_index(number)) {}

    Text name;
    Index position = 0;
    bool is_named = false;
};

enum class CsvChoice : std::uint8_t { Open, No, Yes };

/// A character is 0 where the file is to decide.
template <class Lazy = void>
struct CsvSettings {
    List<CsvColumn<Lazy>> columns, labels;
    List<Text> missing;
    Index skipped_lines = 0;
    DType dtype = DType::F32;
    CsvChoice header = CsvChoice::Open, row_names = CsvChoice::Open;
    char separator = 0, decimal = 0, thousands = 0, comment = '#';
    bool knows_comments = false, may_round = false;
};

namespace bases {

template <class Lazy = void>
class BasicCsvOptions {
public:
    /// Only these columns, in this order: names, or positions in the file.
    template <class Columns = std::initializer_list<CsvColumn<Lazy>>>
    BasicCsvOptions& columns(const Columns& chosen) {
        settings_.columns.clear();
        for (const auto& column : chosen) settings_.columns.push_back(column);
        return *this;
    }
    /// Reads a column of text as class numbers. Each call adds a column.
    BasicCsvOptions& labels(const CsvColumn<Lazy>& column) { return settings_.labels.push_back(column), *this; }
    /// One more text that stands for NaN, such as "?" or "-999".
    BasicCsvOptions& missing(std::string_view text) { return settings_.missing.push_back(text), *this; }
    BasicCsvOptions& dtype(DType type) { return settings_.dtype = type, *this; }
    /// Whether a whole number may be rounded to fit a float dtype.
    BasicCsvOptions& rounding(Flag allowed) { return settings_.may_round = allowed, *this; }

    // These settle what the file leaves open.

    /// A space stands for any run of spaces and tabs.
    BasicCsvOptions& separator(char mark) { return settings_.separator = mark, *this; }
    BasicCsvOptions& decimal(char mark) { return settings_.decimal = mark, *this; }
    BasicCsvOptions& thousands(char mark) { return settings_.thousands = mark, *this; }
    /// With '\0', no line is a comment.
    BasicCsvOptions& comment(char mark) { return settings_.comment = mark, settings_.knows_comments = true, *this; }
    BasicCsvOptions& header(Flag has) { return settings_.header = has ? CsvChoice::Yes : CsvChoice::No, *this; }
    /// Whether the first column only names the rows, and is left out.
    BasicCsvOptions& row_names(Flag has) { return settings_.row_names = has ? CsvChoice::Yes : CsvChoice::No, *this; }
    BasicCsvOptions& skip_lines(Integer count) { return settings_.skipped_lines = count, *this; }

    const CsvSettings<Lazy>& settings() const { return settings_; }

private:
    CsvSettings<Lazy> settings_;
};

/// A structured binding takes it as `[values, names]`.
template <class = void>
struct BasicCsvTable {
    Tensor values;            ///< of shape (rows, columns)
    List<Text> names;         ///< one for each column, or none if the file has no header
    List<List<Text>> classes; ///< if there are labels: for each column, the name of each class number

    /// The values under this name.
    [[nodiscard]] Tensor column(std::string_view name) const {
        for (std::size_t i = 0; i < names.size(); ++i)
            if (names[i] == name) return values.select(1, i);
        if (names.empty()) fail<Error>("column: the file has no header, so nothing is named \"", name, "\"");
        fail<Error>("column: none of the table's ", names.size(), " names is \"", name, "\"");
    }

    template <std::size_t I>
    auto& get() {
        if constexpr (I == 0) return values;
        else return names;
    }
    template <std::size_t I>
    const auto& get() const {
        return const_cast<BasicCsvTable&>(*this).template get<I>();
    }
};

} // namespace bases
} // namespace detail

using CsvOptions = detail::bases::BasicCsvOptions<>;
using CsvTable = detail::bases::BasicCsvTable<>;

} // namespace nabla

// NOLINTBEGIN(bugprone-std-namespace-modification): structured bindings ask for just these
template <class Lazy>
struct std::tuple_size<nabla::detail::bases::BasicCsvTable<Lazy>> : std::integral_constant<std::size_t, 2> {};

template <std::size_t I, class Lazy>
struct std::tuple_element<I, nabla::detail::bases::BasicCsvTable<Lazy>>
    : std::conditional<I == 0, nabla::Tensor, nabla::List<nabla::detail::Text>> {};
// NOLINTEND(bugprone-std-namespace-modification)
