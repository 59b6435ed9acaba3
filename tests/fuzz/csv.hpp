// What must hold for load_csv on any bytes.
#pragma once

#include "files.hpp"

#include <unistd.h>

namespace fuzz {

/// The options that the length of a file picks. Most lengths pick few.
inline CsvOptions csv_options(std::size_t choice) {
    CsvOptions options;
    options.dtype(choice % 2 == 0 ? DType::F64 : static_cast<DType>(choice / 2 % 9));
    if (choice % 5 == 0) options.labels(-1);
    if (choice % 7 == 0) options.columns({1, 0, 1});
    if (choice % 11 == 0) options.thousands(",. '"[choice % 4]);
    if (choice % 13 == 0) options.header(choice % 4 == 0).row_names(choice % 3 == 0);
    if (choice % 17 == 0) options.labels("kind").comment('\0').skip_lines(choice % 3);
    return options;
}

/// A file of only digits and their marks has a row for each line that has a digit.
/// One row less is right only under a header.
inline void check_no_row_is_lost(std::string_view file, const CsvTable& table) {
    if (file.find_first_not_of("0123456789+-.,; \t\r\n") != std::string_view::npos) return;
    Int lines = 0;
    bool has_digit = false;
    for (const char c : std::string(file) + "\n") {
        if (c == '\n' || c == '\r') lines += std::exchange(has_digit, false);
        has_digit |= c >= '0' && c <= '9';
    }
    require(table.values.shape()[0] >= lines - !table.names.empty(), "no row is lost");
}

/// What was loaded is saved, and must then load again as it was, with no option but the dtype.
inline void check_round_trip(const CsvTable& table) {
    static const struct Scratch {
        std::string path = std::filesystem::temp_directory_path() / ("nabla-fuzz-" + std::to_string(getpid()) + ".csv");
        ~Scratch() { std::remove(path.c_str()); }
    } scratch;
    if (table.values.numel() == 0) return;
    save_csv(scratch.path, table.values, table.names);
    const Result<CsvTable> result = try_load_csv(scratch.path, CsvOptions().dtype(table.values.dtype()));
    require(static_cast<bool>(result), "a saved table loads", result.error());
    const auto [values, names] = result.value();
    require(std::equal(names.begin(), names.end(), table.names.begin(), table.names.end()), "names come back");
    const std::vector<double> before = table.values.to_vector<double>(), after = values.to_vector<double>();
    const auto same = [](double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); };
    require(std::equal(before.begin(), before.end(), after.begin(), after.end(), same), "values come back");
}

inline void csv(std::string_view file) {
    // A name of no bytes takes a byte of the file and two texts, and a class of one byte a node of a map.
    static std::vector<char> memory;
    memory.resize(std::max(memory.size(), 400 * file.size() + 4096));
    Arena arena(memory.data(), 400 * file.size() + 4096);
    const CsvOptions options = csv_options(file.size());
    const Result<CsvTable> result = try_load_csv(file.data(), file.size(), options);
    {
        const Arena::Use use(arena);
        require(std::string(try_load_csv(file.data(), file.size(), options).error()) == result.error(),
                "memory is in proportion");
    }
    require(is_printable(result.error()), "a refusal is printable text");
    if (!result) return;
    const CsvTable table = result.value();
    if (file.size() % 17 != 0) check_no_row_is_lost(file, table);
    if (table.values.dtype() == DType::F64 && table.values.numel() == 1 && table.classes.empty() &&
        file.find_first_not_of("0123456789+-.eE") == std::string_view::npos && file.size() % 11 != 0)
        require(table.values.item() == std::strtod(std::string(file).c_str(), nullptr),
                "a number is read as by strtod");
    check_round_trip(table);
}

} // namespace fuzz
