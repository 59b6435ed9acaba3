// CSV as people save it. Numbers are checked against the C library's strtod.
#include "files.hpp"

#include <cfenv>

namespace csv_test {

using namespace file_tests;
using Names = std::vector<std::string>;

/// The text is copied so that a sanitizer sees any read past its end.
CsvTable parsed(const std::string& file, const CsvOptions& options = {}) {
    const std::vector<char> copy(file.begin(), file.end());
    return load_csv(copy.data(), copy.size(), options);
}

Names strings(const List<detail::Text>& names) { return {names.begin(), names.end()}; }

/// The names, each with a bar behind it, and then the values as they print, or else the reason for a refusal.
std::string summary(const std::string& file, const CsvOptions& options = {}) {
    const std::vector<char> copy(file.begin(), file.end());
    const Result<CsvTable> result = try_load_csv(copy.data(), copy.size(), options);
    if (!result) return result.error();
    const auto [values, names] = result.value();
    std::ostringstream out;
    for (const auto& name : names) out << name << '|';
    for (const std::vector<double>& row : values.to_vector2d<double>())
        for (const double& value : row)
            out << (&value == row.data() ? "/" : " ") << (std::isnan(value) ? "nan" : text(value));
    return out.str();
}

struct Example {
    std::string file;
    std::string expected;
    CsvOptions options = {};
};

std::string utf16(std::u16string_view units, bool is_big_endian) {
    std::string bytes;
    for (const char16_t unit : units)
        for (const bool is_high : {is_big_endian, !is_big_endian})
            bytes += static_cast<char>(is_high ? unit >> 8 : unit);
    return bytes;
}

TEST_CASE("csv: every way to save a table gives the same numbers") {
    const std::pair<char, const char*> forms[] = {{',', "1.5,-2\n3,400.25"},
                                                  {';', "1,5;-2\n3;400,25"},
                                                  {';', "1.5;-2\n3;400.25"},
                                                  {'\t', "1.5\t-2\n3\t400.25"},
                                                  {'\t', "1,5\t-2\n3\t400,25"},
                                                  {' ', "  1.5   -2 \n  3 \t 400.25"},
                                                  {' ', "1,5 -2\n3 400,25"},
                                                  {',', "1.5, -2\n3, 400.25"},
                                                  {',', "1.5,\t-2\n3,\t400.25"},
                                                  {',', "1.5,-2,\n3,400.25,"},
                                                  {';', "1,5;-2;;\n;;;\n3;400,25;;\n;;;"},
                                                  {',', "\"1.5\",\"-2\"\n\"3\",\"400.25\""},
                                                  {',', "\"1,5\",-2\n3,\"400,25\""},
                                                  {',', "+15e-1,−2.\n\n# a note, \"open\n.3E1,4.0025e+02\n \n"}};
    for (const auto& [separator, rows] : forms) {
        for (const std::string above :
             {"", "Results of 2024\n\n", "# made by hand\n# today, at noon, for us\n", "\n\n"})
            for (const bool has_header : {false, true})
                for (const char* const line_end : {"\n", "\r\n", "\r"}) {
                    if (!has_header && above[0] == 'R' && separator == ' ') continue; // the year might be a cell
                    std::string file = line_end[1] != '\0' ? "\xef\xbb\xbf" : "";
                    for (const char c : above + (has_header ? text("a", separator, "b\n") : "") + rows)
                        file += c == '\n' ? line_end : std::string(1, c);
                    CAPTURE(file);
                    CHECK(summary(file) == text(has_header ? "a|b|" : "", "/1.5 -2/3 400.25"));
                }
    }
}

TEST_CASE("csv: headers, titles, encodings and special cells") {
    const Example examples[] = {
        {"sep=|\na|b\n1|2", "a|b|/1 2"},
        {"# a,b\n1,2\n", "a|b|/1 2"},
        {"# a,b\n1 2\n", "a|b|/1 2", CsvOptions().columns({"a", "b"})},
        {"#,x\n1,2\n", "#|x|/1 2"},
        {"Title,,\n,,\na,b,c\n1,2,3", "a|b|c|/1 2 3"},
        {"Sales, 2024\na,b,c\n1,2,3", "a|b|c|/1 2 3"},
        {"Sales, by year\n\na,b\n1,2", "a|b|/1 2"},
        {"My data\n\na b\n1 2", "a|b|/1 2"},
        {"Title\n\nx\n1\n2", "x|/1/2"},
        {"my value\n1.5\n\"\"\n2", "my value|/1.5/nan/2"},
        {"a,b\n", "a|b|"},
        {"<DAY>,Na\n1,2", "<DAY>|Na|/1 2"},
        {",a,b\n0,1,2\n1,3,4", "a|b|/1 2/3 4"},
        {",0,1\n0,1,2\n1,3,4", "0|1|/1 2/3 4"},
        {",a\n7,1", "|a|/7 1", CsvOptions().row_names(false)},
        {"\"\",\"a\"\n\"x\",1", "a|/1"},
        {"\"a\" \"b\"\n\"1\" 5 6\n\"2\" 7 8", "a|b|/5 6/7 8"},
        {"\"2020\",\"2021\"\n1,2", "2020|2021|/1 2"},
        {"id,2020\n1,2", "id|2020|/1 2", CsvOptions().header(true)},
        {"\"a \"\"b\"\", c\",\"d\ne\"\n1,2", "a \"b\", c|d\ne|/1 2"},
        {"Gr\xf6\xdf"
         "e;\x80\n1;2",
         "Größe|€|/1 2"},
        {utf16(u"\ufeff\u00e9\t\U0001f600\r\n1,5\t2\r\n", false), "é|😀|/1.5 2"},
        {utf16(u"\ufeff\u91cd\tb\r\n1\t2\r\n", true), "重|b|/1 2"},
        {",2,3\n4,,6\n7,8,", "/nan 2 3/4 nan 6/7 8 nan"},
        {"#N/A,NA,nan\nn/a,NULL,-NaN\n-inf,Infinity,TRUE\nfalse,?,-0", "/nan nan nan/nan nan nan/-inf inf 1/0 nan -0",
         CsvOptions().missing("?")},
        {"a,b\n1,2\n#3,4\n5,6", "a|b|/1 2/5 6"},
        {"tag,x\n#f00,1\nred,2", "x|/1/2", CsvOptions().columns({1}).comment('\0')},
        {"x,note,y\n1,\"a,\n\"\"b\",2\n3,5\" nail; long,4", "y|x|/2 1/4 3", CsvOptions().columns({"Y", 0})},
        {"1,250;0,5", "/1.25 0.5"},
        {"1,234;5", "/1234 5", CsvOptions().thousands(',')},
        {"1.234,5;6", "/1234.5 6", CsvOptions().thousands('.')},
        {"1 234,5;6\xc2\xa0"
         "000",
         "/1234.5 6000", CsvOptions().thousands(' ')},
        {"x\n1,5\n2", "x|/1.5/2", CsvOptions().decimal(',')},
        {"1,234\n2,345", "/1 234/2 345", CsvOptions().separator(',')},
        {"1,2,3\n\"open\na,b\n4,5", "a|b|/4 5", CsvOptions().skip_lines(2)},
        {"a,b\n1,234\n5,6", "a|b|/1 234/5 6", CsvOptions().thousands(',')},
        {"1’234.5;6", "/1234.5 6", CsvOptions().thousands('\'')},
        {"a;b\n1.125;0.5", "a|b|/1.125 0.5"},
        {"a;b\n1.125;2", "a|b|/1.125 2", CsvOptions().decimal('.')},
        {"Device,A7\nInterval,10\n\nt,v\n1,2", "t|v|/1 2"},
        {"id,tags,x\n1,a;b,2\n3,c;d,4", "x|/2/4", CsvOptions().columns({2})},
        {"cat 1,5 2,5\ndog 3,5 4,5", "/1.5 2.5/3.5 4.5", CsvOptions().columns({1, 2})},
        // Each first row is data.
        {"\"1,234\",\"2,345\"\n999,5", "/1234 2345/999 5", CsvOptions().thousands(',')},
        {"\"cat\",\"1\"\n\"dog\",NA\n\"cat\",\"3\"", "/0 1/1 nan/0 3", CsvOptions().labels(0)},
        {"-nan(ind),-nan(ind)\n1,2", "/nan nan/1 2"},
        {"#N/A\t,1\n#N/D,3", "/nan 1/nan 3"},
        {"#U/V I/A\n1 2", "U/V|I/A|/1 2"},
        {"16777217,1", "/16777216 1", CsvOptions().rounding(true)},
    };
    for (const Example& example : examples) CHECK(summary(example.file, example.options) == example.expected);
}

TEST_CASE("csv: what is ambiguous or wrong is refused, with its place") {
    const Example examples[] = {
        {"a,b\n1,2\r\n\r3,x", "load_csv: line 4, column 2: \"x\" is not a number"},
        {"1,oops,3\n4,5,6", "line 1, column 2: \"oops\" is not a number; for a header pass header(true)"},
        {"oops,2\n4,5", "line 1, column 1: \"oops\""},
        {"1.2.3\n4\n5", "line 1, column 1: \"1.2.3\""},
        {"1x,2x\n4,5", "line 1, column 1: \"1x\""},
        {",oops,\n4,5,6", "line 1, column 1: this row may be a header or data"},
        {"cat\ndog\ncat", "may be a header or data", CsvOptions().labels(0)},
        {"cat,,\ndog,1,2", "may be a header or data", CsvOptions().labels(0)},
        {",2020\n0,5\n1,6", "may be a header of numbers"},
        {"a,b\nm,kg\n1,2", "line 2, column 1: \"m\""},
        {"1;2;3\n4,5,6\n7,8,9", "line 2, column 2: the row has 3 cells, and the table has 1"},
        {"7\n1,2\n3,4", "line 2, column 2: the row has 2 cells"},
        {"a,b,c\n1,2,3\n4,5\n", "line 3, column 3: the row has 2 cells, and the table has 3"},
        {"a,b\n1,2,3", "line 2, column 3: the row has 3 cells, and the table has 2"},
        {"a,1,2\nb,3,4\nc,5", "line 3, column 3", CsvOptions().labels(0)},
        {"1,2,3,\n4,5,\n", "line 2, column 4: the row has 3 cells"},
        {"1,2\n#DIV/0!,3", "line 2, column 1: \"#DIV/0!\""},
        {"tag,x\n#f00,1\nred,2", "line 2, column 1: this line may be a comment or a row", CsvOptions().columns({1})},
        {"a,b\n1,\"2\n3,4\n", "line 2, column 2: a quote is never closed"},
        {"a,b\n1,\"2\n3,\"4\"\n", "line 2, column 2: a quote is open"},
        {"mass\n1,234\n5,678", "line 2, column 1: the comma may stand between two cells or inside one number"},
        {"mass\n1,5\n2,25", "the comma may stand"},
        {"1,234\n5,678", "the comma may stand"},
        {"1,5\n2,05", "the comma may stand"},
        {"a;b\n7;1,234", "line 2, column 2: \"1,234\" may have a decimal comma, or one between thousands"},
        {"1,5;2\n3;1.234", "line 2, column 2: \"1.234\" has a point, but \"1,5\" in line 1 has a comma"},
        {"a;b\n1.234,5;6", "\"1.234,5\" is not a number; if it has marks between thousands"},
        {"a;b\n12,34;6", "\"12,34\" is not a number", CsvOptions().thousands(',')},
        {"a;b\n1.234;567", "line 2, column 1: \"1.234\" may have a decimal point, or one between thousands"},
        {"a\tb\n1.230\t1\n999\t2", "may have a decimal point"},
        {"1.234\t0,5", "may have a decimal point", CsvOptions().columns({0})},
        {"day;sum\n01.02.2024;1.234,56", "\"1.234,56\" is not a number", CsvOptions().columns({1})},
        {"dog\t5\ncat\t$1,234.5", "\"$1,234.5\" is not a number", CsvOptions().columns({1})},
        {"12:00 21,5\n12:01 22,5", "by commas or by spaces", CsvOptions().columns({1})},
        {"mass\n1.234,5\n999,25", "the comma may stand"},
        {"mass\n1 234\n5 678", "the space may stand"},
        {"0,1,2\n0.5,1.5,2.0", "the numbers that pandas gives to columns"},
        {"\"cat\",,\n\"dog\",1,2", "may be a header or data", CsvOptions().labels(0)},
        {"cat,?,?\ndog,1,2", "may be a header or data", CsvOptions().labels(0)},
        {"#DIV/0!,#DIV/0!\n1,2", "may be a header or data"},
        {"cat;1'234", "\"1'234\" is not a number", CsvOptions().columns({1})},
        {"kind,cost\ncat,$5\nThe end", "line 3, column 2: the row has 1 cell"},
        {"1;2\n#¡VALOR!;3", "line 2, column 1"},
        {"1\t2\n###\t3", "line 2, column 1: \"###\""},
        {"a\n16777217.0", "line 2, column 1: \"16777217.0\" does not fit F32, which would round"},
        {std::string(400, '7') + ".5", "since it is too large", CsvOptions().dtype(F64)},
        {"1e39", "does not fit F32, since it is too large"},
        {"1.5", "not a whole number", CsvOptions().dtype(I32)},
        {"1,,3", "column 2: \"\" does not fit I64, which has no NaN", CsvOptions().dtype(I64)},
        {"9223372036854775808", "out of range", CsvOptions().dtype(I64)},
        {"-1", "out of range", CsvOptions().dtype(U8)},
        {"a,b\n1,2", "no column is named \"c\"; there are \"a\", \"b\"", CsvOptions().columns({"c"})},
        {"a,a\n1,2", "a second column is named \"a\"", CsvOptions().columns({"a"})},
        {"1,2", "column -3 is out of range", CsvOptions().columns({-3})},
        {"", "it is empty"},
        {"# nothing\n\n", "it has no rows"},
        {"<!DOCTYPE html><html></html>", "an HTML page"},
        {fixture("version1.npy"), "use load_npy"},
        {utf16(u"1,2\n", false), "null character"},
    };
    for (const Example& example : examples) {
        const std::string message = summary(example.file, example.options);
        report(message.find(example.expected) != std::string::npos ? "" : text(example.file, " gives: ", message),
               __FILE__, __LINE__);
    }
    CHECK_ERROR(IoError, load_csv("absent.csv"), "load_csv", "absent.csv", "cannot read");
    CHECK_ERROR(IoError, load_csv("."), "load_csv");
    CHECK_ERROR(Error, parsed("1", CsvOptions().separator('"')), "load_csv", "separator");
    CHECK_ERROR(Error, parsed("1", CsvOptions().decimal(',').thousands(',')), "thousands");
}

TEST_CASE("csv: labels become class numbers in the order of their names") {
    const CsvTable table =
        parsed("x,kind,note\n1,dog,a\n2,\"cat\",b\n3,,c\n4,dog,d", CsvOptions().columns(Names{"x"}).labels("kind"));
    CHECK_SAME(table.values, tensor({{1, 1}, {2, 0}, {3, not_a_number}, {4, 1}}));
    CHECK_SAME(table.column("x"), tensor({1, 2, 3, 4}));
    CHECK((strings(table.classes[1]) == Names{"cat", "dog"} && table.classes[0].empty()));
    CHECK_SAME(parsed("5.5,b\n4.5,a", CsvOptions().labels(-1)).values, tensor({{5.5, 1}, {4.5, 0}}));
    CHECK_ERROR(Error, table.column("note"), "\"note\"");
}

TEST_CASE("csv: numbers are rounded correctly, once, in any rounding mode") {
    std::vector<std::string> cells{"9007199254740993e0",
                                   "9007199254740993." + std::string(900, '0') + "1",
                                   "2.4703282292062327e-324",
                                   "2.4703282292062328e-324",
                                   "1.7976931348623158e308",
                                   "1e-99999999999999999999",
                                   "0e999999",
                                   "0." + std::string(2000, '0') + "1e2001",
                                   std::string(1000, '7') + "e-1310"};
    std::mt19937_64 bits(2);
    for (int i = 0; i < 2000; ++i)
        cells.push_back(
            text(bits() >> bits() % 64, ".", bits() >> bits() % 64, "e", static_cast<int>(bits() % 620) - 340));
    for (int i = 0; i < 500; ++i)
        cells.push_back(text(bits() % 1000 >> bits() % 10, ".", bits() >> (20 + bits() % 44)));
    std::string file;
    std::vector<double> expected;
    for (const std::string& cell : cells) file += cell + "\n", expected.push_back(std::strtod(cell.c_str(), nullptr));
#ifdef FE_UPWARD
    std::fesetround(FE_UPWARD);
#endif
    const Tensor values = parsed(file, CsvOptions().dtype(F64)).values;
#ifdef FE_UPWARD
    std::fesetround(FE_TONEAREST);
#endif
    CHECK(values.to_vector<double>() == expected);
    // Each is a little above a tie, and would come to lie on it as a double.
    CHECK(parsed("1.00000005960464477539062500001").values.item() == 1 + 0x1p-23);
    CHECK(parsed("1.00048828125000000000001", CsvOptions().dtype(F16)).values.item() == 1 + 0x1p-10);
    CHECK(parsed("-9223372036854775808 9223372036854775807 12.50e2", CsvOptions().dtype(I64)).values.to_vector<Int>() ==
          std::vector<Int>{INT64_MIN, INT64_MAX, 1250});
}

TEST_CASE("csv: a save gives back every value and name") {
    const Folder folder;
    const fs::path path = folder.path / "table.csv";
    save_csv(path, tensor({{0.1, -2, 1e10}, {not_a_number, -inf, 1.5e-5}}), {"a", "b", "c"});
    CHECK(contents(path) == "a,b,c\n0.1,-2,1e+10\nnan,-inf,1.5e-5\n");
    save_csv(path, tensor({{1, 2}}), {"=1+1", "b\""});
    CHECK(contents(path) == "\"'=1+1\",\"b\"\"\"\n1,2\n");
    for (const Names& names : {Names{"=1+1", "'-x"},
                               {"", "@a"},
                               {"2020", "NA"},
                               {"#", "\tb\r\n"},
                               {"1,5", " é "},
                               {"sep=;", "'a"},
                               {"1st", "2nd"},
                               {"1,5", "2"},
                               {"−2z", "\5"},
                               {}}) {
        save_csv(path, tensor({{1, 234}, {5, 678}}), names);
        const auto [values, back] = load_csv(path);
        CHECK(strings(back) == names);
        CHECK_SAME(values, tensor({{1, 234}, {5, 678}}));
    }
    std::mt19937_64 bits(3);
    std::vector<double> doubles(3000);
    std::vector<float> floats(3000);
    for (double& value : doubles) value = detail::bit_cast<double>(bits() >> (bits() % 8 == 0 ? bits() % 64 : 0));
    for (float& value : floats) value = detail::bit_cast<float>(static_cast<std::uint32_t>(bits()));
    std::vector<Tensor> tables{Tensor::from(doubles, {1000, 3}), Tensor::from(floats, {3, 1000}).transpose(),
                               tensor({{not_a_number}, {1}}), tensor({{0, 1, 2}, {0.5, 1.5, 2.5}})};
    for (const DType dtype : all_dtypes) tables.push_back((cube().reshape(6, 4) * 5.3).dtype(dtype));
    for (const Tensor& x : tables) {
        save_csv(path, x);
        CHECK_SAME(load_csv(path, CsvOptions().dtype(x.dtype())).values, x);
    }
    CHECK_ERROR(ShapeError, save_csv(path, cube()), "save_csv", "(2, 3, 4)");
    CHECK_ERROR(ShapeError, save_csv(path, tensor({1, 2}), {"a", "b"}), "2 names for 1 columns");
    CHECK_ERROR(IoError, save_csv(path, tensor({1}), {"caf\xe9"}), "UTF-8");
}

TEST_CASE("csv: a large file takes the memory of its values, and a ragged one none") {
    std::string file = "a,b\n";
    for (int i = 0; i < 20000; ++i) file += "1.5,2\n";
    std::vector<char> memory(20000 * 2 * sizeof(float) + 4096);
    Arena arena(memory.data(), memory.size());
    const Arena::Use use(arena);
    CHECK(parsed(file).values.shape() == Shape{20000, 2});
    CHECK_ERROR(IoError, parsed(std::string(100000, ',') + "1\n" + file), "line 2");
}

} // namespace csv_test
