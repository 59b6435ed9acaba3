// Working out from the first rows of a CSV file what separates its cells, and which rows are a title or the header.
// A row that could be data is never passed over: it is read as data, where a bad cell is an error, or it is refused.
#pragma once

#include "csv_number.hpp"
#include "csv_options.hpp"
#include "text_file.hpp"

namespace nabla::detail {

struct CsvRow {
    const char* start = nullptr;
    Index cells = 0;
    Index used = 0;   ///< up to the last cell that is not empty
    Index filled = 0; ///< not empty
    CsvCell first;

    // Only for the rows of the sample.
    Index numbers = 0;
    Index near_numbers = 0;     ///< text that starts as a number does, such as a date or "5 kg"
    std::uint64_t texts = 0;    ///< a bit for each column, modulo 64, with other text
    std::uint64_t names = 0;    ///< those of them that `may_be_name`
    Index fractions = 0;        ///< numbers with a decimal mark
    bool has_bare_cell = false; ///< one that is neither empty nor in quotes
    bool has_quoted_number = false;
    bool has_amount = false;
    bool counts_up = true;       ///< the cells are 0, 1, 2 and so on, from the second if the first is empty
    bool follows_gap = false;    ///< an empty row is right above it
    const char* above = nullptr; ///< the last comment between it and the row before
};

template <class Lazy = void>
class CsvLayout : Pinned {
public:
    using Cursor = CsvCursor<Lazy>;
    using Number = CsvNumber<Lazy>;

    Input& input;
    const CsvSettings<Lazy>& settings;
    const TextFile<Lazy> file;
    const char decimal; ///< 0 if the numbers are to tell

    Cursor top;     ///< behind the lines that are skipped on request
    CsvRow typical; ///< a row of data, if there is any
    CsvRow leading; ///< the header, or else the first row of data
    bool has_header = false;
    bool lacks_first_name = false; ///< as when R writes names of rows

    CsvLayout(Input& source, const CsvSettings<Lazy>& chosen)
        : input(source), settings(chosen), file(source, "a CSV"), decimal(chosen.decimal != 0       ? chosen.decimal
                                                                          : chosen.thousands == '.' ? ','
                                                                          : chosen.thousands == ',' ? '.'
                                                                                                    : '\0'),
          top{file.begin(), file.end(), chosen.separator, chosen.comment} {
        if (!input.ok()) return;
        skip_preamble();
        is_guessed_ = top.separator == 0;
        if (is_guessed_) top.separator = find_separator();
        sample();
        if (count_ == 0) input.refuse("it has no rows");
        else find_header();
    }

    /// Always false. The column counts from 0.
    NABLA_COLD bool refuse(const char* place, Index column, const char* cause, const char* remedy = "") const {
        return input.refuse("line ", file.line_of(place), ", column ", column + 1, ": ", cause, remedy);
    }
    NABLA_COLD bool refuse(const CsvCell& cell, Index column, const char* cause, const char* remedy = "") const {
        return refuse(cell.text.data(), column, Message().add(Word::of(cell.text), cause).c_str(), remedy);
    }

    Cursor cursor_at(const char* place) const { return {place, top.end, top.separator, top.comment}; }

    /// What a comment would be as a row.
    NABLA_COLD Cursor inside_comment(const char* start) const {
        return {start + 1, start + cursor_at(start).rest_of_line().size(), top.separator, top.comment};
    }

    Number number_in(const CsvCell& cell) const {
        for (const Text& missing : settings.missing)
            if (missing == cell.text) return Number("nan", 0, 0);
        return Number(cell.text, decimal, settings.thousands);
    }

    /// Reads a row, and keeps as many cells as there is room for. A row of only `""` is one missing value.
    NABLA_NOINLINE static CsvRow scan(Cursor& cursor, CsvCell* cells = nullptr, Index room = 0) {
        CsvRow row;
        row.start = cursor.at;
        for (CsvCell cell; cursor.next_in_place(cell); ++row.cells) {
            if (row.cells == 0) row.first = cell;
            if (row.cells < room) cells[row.cells] = cell;
            if (!cell.text.empty()) row.used = row.cells + 1, ++row.filled;
        }
        if (row.cells == 1 && row.first.is_quoted) row.used = 1;
        return row;
    }

    /// The same, with a look at what the cells say.
    NABLA_COLD CsvRow study(Cursor& cursor) const {
        Cursor again = cursor;
        CsvRow row = scan(cursor);
        CsvCell cell;
        for (Index column = 0; column < row.used && again.next(cell); ++column) {
            const Number number = number_in(cell);
            const Index count = column - row.first.text.empty();
            row.counts_up = row.counts_up && (count < 0 || cell.text == Message().add(count).c_str());
            if (number.kind == Number::Kind::Empty) continue;
            row.has_bare_cell |= !cell.is_quoted;
            row.has_amount |= is_amount(cell.text);
            row.has_quoted_number |= number.kind == Number::Kind::Finite && cell.is_quoted;
            row.fractions += number.kind == Number::Kind::Finite && number.mark != 0;
            const std::uint64_t bit = std::uint64_t{1} << column % 64;
            if (number.kind != Number::Kind::Other) ++row.numbers;
            else if (number.starts_with_digits) ++row.near_numbers;
            else row.texts |= bit, row.names |= may_be_name(cell.text) ? bit : 0;
        }
        return row;
    }

    bool asks_for_names() const {
        bool asks = false;
        for (const auto* const list : {&settings.columns, &settings.labels})
            for (const CsvColumn<Lazy>& column : *list) asks |= column.is_named;
        return asks;
    }

    /// Finds names in the comment above the first row, where numpy.savetxt puts them, with commas if not otherwise.
    NABLA_COLD bool find_comment_names(Cursor& names, Index width) const {
        if (!leading.above || settings.header == CsvChoice::No) return false;
        names = inside_comment(leading.above);
        for (const char separator : {top.separator, ','}) {
            names.separator = separator;
            Cursor trial = names;
            const CsvRow row = study(trial);
            if (row.used == width && row.filled == width && row.numbers == 0 && !trial.fault.cause) return true;
        }
        return false;
    }

private:
    static constexpr int sample_size = 32;

    /// Excel may be told the separator by a first line such as `sep=;`.
    NABLA_COLD void skip_preamble() {
        std::string_view line = top.rest_of_line();
        line.remove_prefix(*top.at == '"' ? 1 : 0);
        const bool has_hint = line.size() >= 5 && equals_in_any_case(line.substr(0, 4), "sep=") && is_mark(line[4]) &&
                              line.find_first_not_of("\",;\t ", 5) == std::string_view::npos;
        if (has_hint && top.separator == 0) top.separator = line[4];
        for (Index i = 0; i < std::max<Index>(settings.skipped_lines, has_hint) && top.at < top.end; ++i)
            top.skip_line();
    }

    /// Takes the first rows that are neither empty nor comments. The typical one is the last with numbers, or one like
    /// it with fewer cells missing at its end.
    NABLA_COLD void sample() {
        Cursor cursor = top;
        const char* above = nullptr;
        bool follows_gap = false;
        typical = {};
        for (count_ = 0; count_ < sample_size && cursor.at < cursor.end;) {
            if (cursor.at_comment()) {
                above = cursor.at;
                cursor.skip_line();
                continue;
            }
            CsvRow& row = rows_[count_] = study(cursor);
            row.follows_gap = std::exchange(follows_gap, row.used == 0);
            if (row.used == 0) continue;
            row.above = std::exchange(above, nullptr);
            const bool is_like = typical.numbers > 0 && row.cells == typical.cells && row.used < typical.used;
            if (row.numbers > 0 ? !is_like : typical.numbers == 0) typical = row;
            ++count_;
        }
    }

    /// How well a separator serves the sample.
    struct Trial {
        char separator = 0;
        Index numbers = -1; ///< in the rows that it cuts, or -1 if those are too few
        int even_rows = 0;  ///< those that it cuts as it does the typical one
        bool leaves_text = false, is_uneven = false, keeps_amounts = false;
        bool has_words = false, has_quotes = false; ///< in the even rows
    };

    NABLA_COLD Trial try_separator(char separator) {
        top.separator = separator;
        sample();
        Trial trial{separator, 0, 0, typical.numbers < typical.filled};
        int cut = 0;
        for (const CsvRow* row = rows_; row < rows_ + count_; ++row) {
            if (row->cells > 1) ++cut, trial.numbers += row->numbers;
            if (row->used > 1 && row->cells == typical.cells) {
                ++trial.even_rows;
                trial.has_words |= row->texts != 0;
                trial.has_quotes |= cursor_at(row->start).rest_of_line().find('"') != std::string_view::npos;
            }
            trial.keeps_amounts |= row->has_amount;
            trial.leaves_text |= row->near_numbers > 0 && row->texts == 0;
            trial.is_uneven |= row->cells != typical.cells && row->texts == 0;
        }
        if (count_ == 0 || (2 * cut <= count_ && rows_[count_ - 1].cells < 2)) trial.numbers = -1;
        return trial;
    }

    /// The mark that leaves the most numbers wins, and then the earliest. But a comma also cuts numbers out of 1.234,5,
    /// so beside tabs or semicolons it must make as good a table, and a better one if it may stand inside an amount.
    /// Spaces also stand in text and between thousands, so they win only where the others make no table of numbers.
    NABLA_COLD char find_separator() {
        const bool numbers_have_commas = decimal == ',' || settings.thousands == ',';
        Trial best;
        for (const char mark : {'\t', ';', ','}) {
            const Trial trial = try_separator(mark);
            if (trial.numbers <= best.numbers) continue;
            if (mark == ',' && trial.even_rows < best.even_rows + (best.keeps_amounts && best.even_rows > 0)) continue;
            if (mark != ',' || !numbers_have_commas || trial.has_quotes || (trial.has_words && decimal != ','))
                best = trial;
        }
        if (const Trial spaces = try_separator(' '); spaces.numbers >= 0 && settings.thousands != ' ') {
            const bool is_poor = best.leaves_text && (best.separator == ',' || best.is_uneven);
            if (best.separator == 0 ? spaces.numbers > 0 || count_ == 1 : is_poor && !spaces.leaves_text) return ' ';
            if (best.separator == ',' && best.leaves_text && spaces.keeps_amounts &&
                spaces.even_rows >= best.even_rows) {
                if (spaces.numbers > best.numbers && typical.fractions > 1) return ' ';
                if (spaces.numbers >= best.numbers && typical.fractions > 0)
                    refuse(typical.start, 0, "the cells may be separated by commas or by spaces",
                           "; pass separator(',') or separator(' ')");
            }
        }
        return best.separator != 0 ? best.separator : numbers_have_commas ? ';' : ',';
    }

    bool has_table_width(const CsvRow& row) const {
        return row.cells >= typical.used && row.used <= typical.cells && (row.used > 1 || typical.used == 1);
    }

    /// R writes no name above the names of the rows, which are text or in quotes.
    bool is_one_name_short(const CsvRow& row) const {
        const bool has_row_names =
            (typical.first.is_quoted && typical.has_bare_cell) || ((typical.texts & 1) != 0 && row.used > 1);
        return row.cells + 1 == typical.cells && row.used == row.cells && settings.header != CsvChoice::No &&
               (settings.row_names == CsvChoice::Yes || has_row_names);
    }

    /// Whether an empty row sets this one, and any like it below, apart from a header, which the data follow at once.
    NABLA_COLD bool stands_apart(int i) const {
        for (; i + 2 < count_ && has_word(rows_[i].first.text); ++i) {
            if (rows_[i].numbers > 0 && (typical.texts & 1) != 0) return false;
            const CsvRow &header = rows_[i + 1], &data = rows_[i + 2];
            if (header.follows_gap && header.numbers + header.near_numbers == 0 && !data.follows_gap &&
                data.numbers > 0)
                return true;
        }
        return false;
    }

    /// A title starts with a word, and has not the width of the table, or stands apart. Only above a header with
    /// numbers below it may it have numbers, or other separators than spaces.
    NABLA_COLD int count_titles() const {
        int count = 0;
        while (count + 1 < count_ && has_word(rows_[count].first.text) &&
               (!has_table_width(rows_[count]) || stands_apart(count)))
            ++count;
        if (rows_[count].numbers == 0 && has_table_width(rows_[count]) && settings.header != CsvChoice::No &&
            count + 1 < count_ && typical.numbers + typical.near_numbers > 0)
            return count;
        for (int i = 0; i < count; ++i) {
            const CsvRow& row = rows_[i];
            const bool may_be_data = (typical.texts & 1) != 0 && row.cells >= typical.used && row.used == 1;
            if (row.numbers > 0 || may_be_data || is_one_name_short(row) || (row.used > 1 && top.separator != ' '))
                return i;
        }
        return count;
    }

    /// Whether only its quotes set the first row apart from the next. An amount has them for its comma, and a row of
    /// data may have them everywhere if its numbers are missing.
    bool is_quoted_as_header(const CsvRow& next) const {
        const bool has_row_names = leading.first.text.empty() || is_one_name_short(leading);
        for (const CsvRow* row = &next; row < rows_ + count_; ++row)
            if (row->has_quoted_number && !has_row_names) return false;
        return !leading.has_bare_cell && !leading.has_amount && leading.filled > 0 &&
               leading.filled + leading.first.text.empty() >= std::min(leading.cells, typical.used) &&
               next.has_bare_cell && typical.numbers > 0;
    }

    NABLA_COLD void find_header() {
        const int titles = count_titles();
        leading = rows_[titles];
        const CsvRow* const next = titles + 1 < count_ ? &rows_[titles + 1] : nullptr;
        const bool is_all_quoted = next && is_quoted_as_header(*next);
        const bool is_text = leading.numbers == 0 && leading.texts != 0;
        const bool is_lone_header =
            is_text && !next &&
            (!leading.has_bare_cell || (leading.near_numbers == 0 && leading.names == leading.texts));
        const char* const remedy = "; pass header(true) or header(false), or for a title skip_lines";
        Cursor names = top;
        if (settings.header == CsvChoice::No ||
            (!is_text && !is_all_quoted && find_comment_names(names, typical.used))) {
            has_header = false;
        } else if (settings.header == CsvChoice::Yes || asks_for_names() || is_all_quoted || is_lone_header) {
            has_header = true;
        } else if (is_text) {
            // A header has text above what is not text, and names most columns.
            const Index unnamed =
                typical.used - leading.filled - (leading.first.text.empty() || is_one_name_short(leading));
            has_header =
                (leading.names & ~typical.texts) != 0 && (unnamed < leading.filled || leading.cells < typical.used);
            if (!has_header && leading.near_numbers == 0)
                refuse(leading.start, 0, "this row may be a header or data", remedy);
        } else if (next && leading.first.text.empty() && leading.used > 1) {
            // pandas numbers both the columns and the rows from 0, unless they have names.
            const bool rows_count_up = next->first.text == "0" && (titles + 2 == count_ || next[1].first.text == "1");
            has_header = leading.counts_up && rows_count_up;
            if (!has_header && (leading.counts_up ? leading.used > 2 : rows_count_up && titles + 2 < count_))
                refuse(leading.start, 0, "this row may be a header of numbers, or data with an empty cell", remedy);
        } else if (next && leading.counts_up && leading.used > 2 && next->fractions == leading.used) {
            refuse(leading.start, 0, "this row may be data, or the numbers that pandas gives to columns", remedy);
        }
        lacks_first_name = has_header && is_one_name_short(leading);
        if (!has_header && is_guessed_) check_for_one_column(titles);
    }

    /// `1,5`, `1.234,5` and `1 234` are two cells, or one number. They count as two, unless every row is like them, and
    /// something speaks for one: a single name above them, a zero behind a mark, or rows that are all like `1,234`.
    NABLA_COLD void check_for_one_column(int titles) const {
        const bool is_comma = top.separator == ',';
        bool all_grouped = true, has_zero = false;
        for (int i = titles; i < count_; ++i) {
            std::string_view line = cursor_at(rows_[i].start).rest_of_line();
            line = line.substr(0, line.find_last_not_of(" \t") + 1);
            bool is_number = false;
            for (const char thousands : {'.', ',', ' ', '\''})
                is_number |= Number(line, 0, thousands).kind == Number::Kind::Finite;
            if (rows_[i].cells < 2 || !is_number) return;
            const std::size_t zero = line.find(is_comma ? ",0" : " 0");
            all_grouped &= is_comma && Number(line, ',', 0).may_be_grouped;
            has_zero |= zero != std::string_view::npos && zero + 2 < line.size() && is_digit(line[zero + 2]);
        }
        if (all_grouped || has_zero || (titles > 0 && rows_[titles - 1].cells == 1 && !leading.follows_gap))
            refuse(leading.start, 0,
                   Message()
                       .add("the ", is_comma ? "comma" : "space", " may stand between two cells or inside one number")
                       .c_str(),
                   is_comma ? "; pass separator(','), decimal(',') or thousands"
                            : "; pass separator(' ') or thousands(' ')");
    }

    CsvRow rows_[sample_size];
    int count_ = 0;
    bool is_guessed_ = false; ///< the separator
};

} // namespace nabla::detail
