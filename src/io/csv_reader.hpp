// The passes over a CSV file: one checks that its rows make a table, one finds its classes, and one reads its numbers.
#pragma once

#include "../tensor/storage.hpp"
#include "csv_layout.hpp"

namespace nabla::detail {

template <class Lazy = void>
class CsvReader : Pinned {
public:
    CsvReader(Input& input, const CsvSettings<Lazy>& settings)
        : input_(input), settings_(settings), layout_(input, settings), format_(settings.dtype) {}

    bases::BasicCsvTable<Lazy> table() {
        bases::BasicCsvTable<Lazy> result;
        if (!input_.ok() || !measure()) return result;
        if (!choose_columns(result.names)) return result;
        if (!settings_.labels.empty()) find_classes(result.classes);
        result.values = uninitialized({rows_, columns_.size()}, settings_.dtype);
        if (read_values(body(result.values).data)) check_marks();
        return result;
    }

private:
    using Cursor = CsvCursor<Lazy>;
    using Number = CsvNumber<Lazy>;
    using Kind = typename Number::Kind;
    using Numbering = bases::NameMap<std::conditional_t<true, Index, Lazy>>;

    struct Column {
        Index source;                                         ///< its position in the file
        Index classes;                                        ///< which of `classes_` it has, or -1
        bool has_short_number = false, has_last_zero = false; ///< as 999 and 1.200
    };

    /// The first cell with some decimal mark.
    struct Sighting {
        CsvCell cell;
        Index column = -1;
        bool is_decimal = false; ///< some number has it where it cannot stand between thousands
    };

    /// Moves on to the next row of data, whose cells it leaves in `cells_`.
    NABLA_NOINLINE bool next_row(Cursor& cursor) {
        while (cursor.at < cursor.end) {
            if (cursor.at_comment()) cursor.skip_line();
            else if (layout_.scan(cursor, cells_.data(), width_).used > 0) return true;
        }
        return false;
    }

    /// Counts the rows and the columns. Those at the right that have neither a name nor a value do not count.
    NABLA_NOINLINE bool measure() {
        const CsvRow& leading = layout_.leading;
        const Index room = leading.cells + layout_.lacks_first_name;
        CsvRow first, shortest;
        CsvRow suspect; // the longest that ends with one empty cell, and is shorter than the first
        width_ = leading.used + layout_.lacks_first_name;
        Cursor cursor = layout_.top;
        data_ = cursor.end;
        while (cursor.at < cursor.end) {
            if (cursor.at_comment()) {
                if (!check_comment(cursor.at)) return false;
                cursor.skip_line();
                continue;
            }
            cursor.fault = {};
            const CsvRow row = layout_.scan(cursor);
            if (row.start < leading.start) continue; // a title
            if (cursor.fault.cause) return layout_.refuse(cursor.fault.place, cursor.fault.column, cursor.fault.cause);
            if (row.used == 0 || (layout_.has_header && row.start == leading.start)) continue;
            if (row.used > room) return refuse_width(row, room);
            if (rows_++ == 0) shortest = first = row, data_ = row.start;
            if (row.cells < shortest.cells) shortest = row;
            if (row.cells == row.used + 1 && row.cells < first.cells && row.cells > suspect.cells) suspect = row;
            width_ = std::max(width_, row.used);
        }
        if (rows_ > 0 && shortest.cells < width_) return refuse_width(shortest, width_);
        // Where rows end with a separator, one that has lost a cell would seem to end with an empty one.
        return suspect.cells != width_ || refuse_width(suspect, first.cells);
    }

    NABLA_COLD bool refuse_width(const CsvRow& row, Index expected) const {
        const Index found = row.used > expected ? row.used : row.cells;
        Message cause;
        cause.add("the row has ", found, found == 1 ? " cell" : " cells", ", and the table has ", expected);
        return layout_.refuse(row.start, std::min(found, expected), cause.c_str(),
                              layout_.top.separator == ',' && std::max(found, expected) == 2
                                  ? "; for one column with decimal commas, pass decimal(',')"
                              : rows_ <= 1 ? "; if lines above the table are in the way, pass skip_lines"
                                           : "");
    }

    /// Where the first column is text, a cell such as #ff0000 may start a row.
    NABLA_COLD bool check_comment(const char* start) const {
        const CsvRow& typical = layout_.typical;
        Cursor line = layout_.inside_comment(start);
        if (settings_.knows_comments || (typical.texts & 1) == 0 || line.at_line_end() || line.is_blank(*line.at))
            return true;
        const CsvRow row = layout_.study(line);
        if (row.cells != typical.cells || (row.numbers == 0 && start < layout_.leading.start)) return true;
        return layout_.refuse(start, 0, "this line may be a comment or a row",
                              "; pass comment('#'), or comment('\\0') for none");
    }

    /// A cell's text with its quotes no longer doubled. It lasts until the next call.
    NABLA_NOINLINE std::string_view text_in(const CsvCell& cell) {
        if (!cell.is_quoted || cell.text.find('"') == std::string_view::npos) return cell.text;
        letters_.clear();
        for (std::size_t i = 0; i < cell.text.size(); i += cell.text[i] == '"' ? 2U : 1U)
            letters_.push_back(cell.text[i]);
        return {letters_.begin(), letters_.size()};
    }

    NABLA_NOINLINE void read_names() {
        Cursor cursor = layout_.cursor_at(layout_.leading.start);
        if (!layout_.has_header && !layout_.find_comment_names(cursor, width_)) return;
        has_row_names_ =
            layout_.lacks_first_name || (layout_.has_header && layout_.leading.first.text.empty() && width_ > 1);
        names_.reserve(to_size(width_));
        if (layout_.lacks_first_name) names_.push_back({});
        for (CsvCell cell; names_.size() < to_size(width_) && cursor.next(cell);) {
            const std::string_view name = text_in(cell);
            names_.push_back(name.substr(!name.empty() && name[0] == '\'' && needs_apostrophe(name) ? 1 : 0));
        }
    }

    /// It lasts until the next call.
    NABLA_COLD std::string_view in_lower_case(std::string_view name) {
        letters_.clear();
        for (const char c : name) letters_.push_back(lower_case(c));
        return {letters_.begin(), letters_.size()};
    }

    /// The position of a column, or -1. A name in another case will do where there is no better.
    NABLA_COLD Index find(const CsvColumn<Lazy>& column) {
        const char* const place = layout_.leading.start;
        if (!input_.ok()) return -1;
        if (!column.is_named) {
            if (column.position >= -width_ && column.position < width_)
                return column.position + (column.position < 0 ? width_ : 0);
            return input_.refuse("column ", column.position, " is out of range for ", width_, " columns"), -1;
        }
        Message cause;
        for (const bool ignores_case : {false, true}) {
            const auto key = [&](std::string_view name) { return ignores_case ? in_lower_case(name) : name; };
            Numbering& positions = positions_[ignores_case];
            for (Index i = positions.empty() ? 0 : width_; i < to_index(names_.size()); ++i)
                if (const auto [entry, is_new] = positions.emplace(key(names_[to_size(i)]), i); !is_new)
                    entry->second = -1 - i;
            const auto found = positions.find(key(column.name));
            if (found == positions.end()) continue;
            if (found->second >= 0) return found->second;
            cause.add("a second column is named ", Word::of(column.name));
            return layout_.refuse(place, -1 - found->second, cause.c_str(), "; choose it by position"), -1;
        }
        cause.add("line ", layout_.file.line_of(place), ": no column is named ", Word::of(column.name));
        for (const Text& name : names_) cause.add(&name == names_.begin() ? "; there are " : ", ", Word::of(name));
        return input_.refuse(Printable{std::string_view(cause.c_str()).substr(0, 240)}), -1;
    }

    NABLA_NOINLINE bool choose_columns(List<Text>& names) {
        cells_ = Workspace<CsvCell>(width_);
        read_names();
        const bool skips_first =
            settings_.row_names == CsvChoice::Open ? has_row_names_ : settings_.row_names == CsvChoice::Yes;
        columns_.reserve(settings_.columns.empty() ? to_size(width_) : settings_.columns.size());
        for (const CsvColumn<Lazy>& column : settings_.columns) columns_.push_back({find(column), -1});
        for (Index i = skips_first; i < width_ && settings_.columns.empty(); ++i) columns_.push_back({i, -1});
        if (!input_.ok() || (!settings_.labels.empty() && !choose_labels())) return false;
        for (const Column& column : columns_)
            if (!names_.empty()) names.push_back(names_[to_size(column.source)]);
        return true;
    }

    /// Gives each column of labels its classes, and adds it if it is not chosen yet.
    NABLA_COLD bool choose_labels() {
        constexpr Index unchosen = -2;
        const Workspace<Index> classes(width_);
        std::fill_n(classes.data(), width_, unchosen);
        for (const Column& column : columns_) classes[column.source] = -1;
        for (const CsvColumn<Lazy>& label : settings_.labels) {
            const Index source = find(label);
            if (source < 0) return false;
            if (std::exchange(classes[source], to_index(classes_.size())) == unchosen) columns_.push_back({source, -1});
            classes_.push_back({});
        }
        for (Column& column : columns_) column.classes = classes[column.source];
        return true;
    }

    bool is_unlabelled(const CsvCell& cell) const {
        bool is_missing = cell.text.empty();
        for (const Text& missing : settings_.missing) is_missing |= missing == cell.text;
        return is_missing;
    }

    /// Classes are numbered in the order of their names, so that two files with the same classes agree.
    NABLA_COLD void find_classes(List<List<Text>>& names) {
        for (Cursor cursor = layout_.cursor_at(data_); next_row(cursor);)
            for (const Column& column : columns_)
                if (column.classes >= 0 && !is_unlabelled(cells_[column.source]))
                    classes_[to_size(column.classes)].emplace(text_in(cells_[column.source]), 0);
        for (const Column& column : columns_) {
            names.push_back({});
            if (column.classes < 0) continue;
            for (auto& [name, number] : classes_[to_size(column.classes)]) {
                number = to_index(names.back().size());
                names.back().push_back(name);
            }
        }
    }

    NABLA_NOINLINE Number class_in(const CsvCell& cell, const Numbering& classes) {
        if (is_unlabelled(cell)) return Number("nan", 0, 0);
        return Number(Message().add(classes.find(text_in(cell))->second).c_str(), 0, 0);
    }

    NABLA_NOINLINE bool read_values(char* element) {
        const Index size = size_of(settings_.dtype);
        for (Cursor cursor = layout_.cursor_at(data_); next_row(cursor);)
            for (Column& column : columns_) {
                const CsvCell& cell = cells_[column.source];
                const Number number =
                    column.classes < 0 ? layout_.number_in(cell) : class_in(cell, classes_[to_size(column.classes)]);
                if (number.kind == Kind::Other) return refuse_text(cell, column.source, number);
                if (number.mark != 0) {
                    Sighting& sighting = number.mark == ',' ? comma_ : point_;
                    if (sighting.column < 0) sighting = {cell, column.source};
                    sighting.is_decimal |= !number.may_be_grouped;
                    column.has_last_zero |= cell.text.back() == '0';
                } else {
                    column.has_short_number |= number.starts_with_digits &&
                                               cell.text.size() <= 3U + number.is_negative &&
                                               number.magnitude.bits != 0;
                }
                std::uint64_t bits = 0;
                if (const char* const misfit =
                        is_float(settings_.dtype) ? to_float(number, bits) : to_integer(number, bits))
                    return layout_.refuse(cell, column.source, Message().add(" does not fit ", settings_.dtype).c_str(),
                                          misfit);
                if (size == 8) store(element, bits);
                else if (size == 4) store(element, static_cast<std::uint32_t>(bits));
                else if (size == 2) store(element, static_cast<std::uint16_t>(bits));
                else store(element, static_cast<std::uint8_t>(bits));
            }
        return true;
    }

    template <class Bits>
    static void store(char*& element, Bits bits) {
        std::memcpy(std::exchange(element, element + sizeof bits), &bits, sizeof bits);
    }

    // These two give null, or the end of a message that says why the number does not fit.

    const char* to_float(const Number& number, std::uint64_t& bits) const {
        bits = format_.infinite;
        if (number.kind == Kind::Finite) {
            bool is_exact = false;
            bits = format_.nearest(number.magnitude, is_exact);
            if (bits == format_.infinite) return ", since it is too large";
            if (number.is_whole && !is_exact && !settings_.may_round)
                return ", which would round this whole number; pass a wider dtype or rounding(true), or choose other "
                       "columns";
        } else if (number.kind != Kind::Infinite) {
            bits |= std::uint64_t{1} << (format_.fraction_bits - 1);
        }
        if (number.is_negative) bits |= format_.sign;
        return nullptr;
    }

    const char* to_integer(const Number& number, std::uint64_t& bits) const {
        if (number.kind != Kind::Finite) return ", which has no NaN or infinity; pass a float dtype";
        const BinaryNumber& value = number.magnitude;
        if (value.bits == 0) return nullptr;
        if (value.twos > 0) return ", since it is out of range";
        if (value.twos < -63 || value.has_more || value.bits << 1 << (63 + value.twos) != 0)
            return ", since it is not a whole number";
        const std::uint64_t magnitude = value.bits >> -value.twos;
        bits = number.is_negative ? 0 - magnitude : magnitude;
        const auto whole = static_cast<Index>(bits);
        const bool fits = (whole < 0) == number.is_negative && holds_whole_numbers(settings_.dtype, whole, whole);
        return fits ? nullptr : ", since it is out of range";
    }

    NABLA_COLD bool refuse_text(const CsvCell& cell, Index column, const Number& number) const {
        const char* remedy = "; for text, pass labels or missing, or choose other columns";
        if (number.starts_with_digits &&
            cell.text.find_first_not_of("0123456789.,' \xc2\xa0\xe2\x80\xaf\x99", 1) == Text::npos)
            remedy = "; if it has marks between thousands, pass thousands and decimal";
        else if (layout_.file.line_of(cell.text.data()) == layout_.file.line_of(data_))
            remedy = layout_.has_header
                         ? "; for text pass labels, missing or columns, and for a title skip_lines"
                         : "; for a header pass header(true), for a title skip_lines, and for text labels or columns";
        return layout_.refuse(cell, column, " is not a number", remedy);
    }

    /// Whether the file looks as if it came from a country that writes a thousand as 1.000. A program that writes 1.200
    /// with a decimal point would not write 999 without one.
    bool may_group_with_points() const {
        bool may = layout_.top.separator == ';' || layout_.typical.has_amount;
        for (const Column& column : columns_) may |= column.has_short_number && column.has_last_zero;
        return may;
    }

    /// Either mark has been read as a decimal one. That was right only if the file has no other, and if the mark is in
    /// doubt, some number shows that it is not between thousands.
    NABLA_COLD void check_marks() const {
        if (layout_.decimal != 0) return;
        if (point_.column >= 0 && comma_.column >= 0) {
            Message cause;
            cause.add(" has a point, but ", Word::of(comma_.cell.text), " in line ",
                      layout_.file.line_of(comma_.cell.text.data()), " has a comma");
            layout_.refuse(point_.cell, point_.column, cause.c_str(),
                           "; if one stands between thousands, pass thousands");
        } else if (comma_.column >= 0 && !comma_.is_decimal) {
            layout_.refuse(comma_.cell, comma_.column, " may have a decimal comma, or one between thousands",
                           "; pass decimal(',') or thousands(',')");
        } else if (point_.column >= 0 && !point_.is_decimal && may_group_with_points()) {
            layout_.refuse(point_.cell, point_.column, " may have a decimal point, or one between thousands",
                           "; pass decimal('.') or thousands('.')");
        }
    }

    Input& input_;
    const CsvSettings<Lazy>& settings_;
    const CsvLayout<Lazy> layout_;
    const FloatFormat<Lazy> format_;
    const char* data_ = nullptr; ///< where the first row of data starts
    Index rows_ = 0, width_ = 0;
    Workspace<CsvCell> cells_;
    List<char> letters_;
    List<Text> names_; ///< of all columns of the file
    List<Column> columns_;
    List<Numbering> classes_;
    Numbering positions_[2]; ///< of the names as they are, and in lower case; -1 - i if a second one is at i
    Sighting point_, comma_;
    bool has_row_names_ = false;
};

} // namespace nabla::detail
