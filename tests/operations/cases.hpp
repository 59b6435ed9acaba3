// The notation for a row's cases, and the seeded inputs that it stands for.
//
//     (b,m,n) positive(n) [0,-1] | (67) () [0]
//
// Bars separate the cases. Each has a shape for every input, perhaps with the name of its domain in front, and then
// its settings in square brackets. The extents b, m, n and k are 2, 3, 4 and 5, and the case is tried again with each
// of these letters as 0, and as 1.
#pragma once

#include "row.hpp"

namespace operations {

struct Input {
    /// ""          From 0.2 to 2 in size, of either sign.
    /// "positive"  The same, but positive.
    /// "small"     From -1 to 1.
    /// "fraction"  Between 0 and 1, and always a float.
    /// "inside"    From -0.9 to 0.9, and always a float.
    /// "large"     From 1.2 to 9.
    /// "whole"     Small whole numbers, so there are ties. They get no gradient.
    /// "matrix"    A strong diagonal, so singular values are far from each other and from zero.
    /// "pivoted"   The same upside down, so elimination must exchange rows.
    /// "symmetric" The same, symmetric and positive definite.
    /// "mask"      Bool.
    /// "below"     Whole numbers from 0 up to the bound that follows, as in `below7(3)`.
    /// "index"     The same, but they may be negative.
    /// "label"     As "below", but some are -100, which a loss skips.
    std::string domain;
    Int bound = 0;
    Shape shape;

    bool holds_values() const { return domain != "mask" && bound == 0; }
    bool has_gradient() const { return holds_values() && domain != "whole"; }
    bool is_matrix() const { return domain == "matrix" || domain == "pivoted" || domain == "symmetric"; }
};

enum class Kind {
    First,   ///< a row's first case, as it is written
    Further, ///< another of its cases, as it is written
    Empty,   ///< with a letter as 0
    Unit,    ///< with a letter as 1
};

struct Case {
    Row row;
    Kind kind;
    std::vector<Input> inputs;
    Dims settings;

    bool is_as_written() const { return kind == Kind::First || kind == Kind::Further; }
    bool has(Trait trait) const { return (row.traits & trait) != 0; }
};

inline std::string description(const Case& test) {
    std::string result = text(test.row.call, " on");
    for (const Input& input : test.inputs) result += text(" ", input.domain, input.shape);
    return test.settings.rank() == 0 ? result : text(result, " with s = ", test.settings);
}

inline constexpr std::string_view extent_letters = "bmnk";

/// Reads one case, in which the extent `letter` is 0 or 1 if `kind` says so.
inline Case parse_case(const Row& row, const std::string& words, Kind kind, char letter = ' ') {
    Case test{row, kind, {}, {}};
    std::istringstream stream(words);
    for (std::string word; stream >> word;) {
        const std::size_t open = word.find_first_of("(["), name_end = word.find_first_of("([123456789");
        std::istringstream list(word.substr(open + 1, word.size() - open - 2));
        Dims numbers;
        for (std::string item; std::getline(list, item, ',');) {
            const std::size_t place = extent_letters.find(item[0]);
            if (place == std::string_view::npos) numbers.push_back(std::stoll(item));
            else numbers.push_back(item[0] != letter ? static_cast<Int>(place) + 2 : kind == Kind::Empty ? 0 : 1);
        }
        if (word[open] == '[') test.settings = numbers;
        else
            test.inputs.push_back(
                {word.substr(0, name_end), name_end < open ? std::stoll(word.substr(name_end)) : 0, numbers});
    }
    return test;
}

inline std::vector<Case> cases_of(const Row& row) {
    std::vector<Case> cases;
    std::istringstream stream(row.cases);
    for (std::string words; std::getline(stream, words, '|');) {
        cases.push_back(parse_case(row, words, cases.empty() ? Kind::First : Kind::Further));
        for (const char letter : extent_letters) {
            if (words.find({'(', letter}) == std::string::npos && words.find({',', letter}) == std::string::npos)
                continue;
            for (const Kind kind : {Kind::Empty, Kind::Unit}) cases.push_back(parse_case(row, words, kind, letter));
        }
    }
    return cases;
}

inline bool is_floating(DType dtype) { return dtype == F32 || dtype == F64 || dtype == F16 || dtype == BF16; }

/// A matrix of the input's domain, whose entries `dtype` can hold.
inline Array draw_matrix(const Input& input, DType dtype, Inputs& random) {
    const auto entry = [&](const Dims& i) -> double {
        if (dtype == Bool) return input.domain == "symmetric" ? i[-1] == i[-2] : i[-1] <= i[-2];
        const double diagonal = i[-1] == i[-2] ? 1.5 + static_cast<double>(i[-1]) : 0;
        return is_floating(dtype) ? diagonal + random.real(-0.4, 0.4)
                                  : 4 * diagonal + static_cast<double>(random.integer(0, 1));
    };
    Array a = tabulated(input.shape, entry);
    if (input.domain == "symmetric") return EACH(a.shape, a[i[-1] <= i[-2] ? i : swapped(i, -2, -1)]);
    if (input.domain == "pivoted") return sliced(a, -2, a.shape[-2] - 1, a.shape[-2], -1);
    return a;
}

inline double draw_number(const Input& input, DType dtype, Inputs& random) {
    const bool is_signed = dtype != U8 && dtype != Bool;
    const auto whole = [&](Int low, Int high) { return static_cast<double>(random.integer(low, high)); };
    if (input.domain == "mask") return whole(0, 1);
    if (input.domain == "below") return whole(0, input.bound - 1);
    if (input.domain == "index") return whole(is_signed ? -input.bound : 0, input.bound - 1);
    if (input.domain == "label") return is_signed && whole(0, 2) == 0 ? -100 : whole(0, input.bound - 1);
    if (input.domain == "small") return random.real(-1, 1);
    if (input.domain == "fraction") return random.real(0.05, 0.95);
    if (input.domain == "inside") return random.real(-0.9, 0.9);
    if (input.domain == "large") return is_floating(dtype) ? random.real(1.2, 9) : whole(2, 9);
    if (input.domain == "positive") return is_floating(dtype) ? random.real(0.2, 2) : whole(1, 3);
    if (input.domain == "whole" || !is_floating(dtype)) return whole(is_signed ? -3 : 0, 3);
    if (!input.domain.empty()) FAIL("there is no domain ", input.domain);
    const double size = random.real(0.2, 2);
    return random.integer(0, 1) == 0 ? size : -size;
}

/// Values for one input of a case that computes in `dtype`. Indices are I64 beside F32, F64 and Bool, and else they
/// take `dtype` too.
inline Tensor draw(const Input& input, DType dtype, Inputs& random) {
    if (input.domain == "mask") dtype = Bool;
    else if (input.bound > 0 && (dtype == F32 || dtype == F64 || dtype == Bool)) dtype = I64;
    else if ((input.domain == "fraction" || input.domain == "inside") && !is_floating(dtype)) dtype = F32;
    if (input.is_matrix()) return draw_matrix(input, dtype, random).tensor().dtype(dtype);
    Array x(input.shape, 0);
    for (double& value : x.values) value = draw_number(input, dtype, random);
    return x.tensor().dtype(dtype);
}

/// Values for all inputs. A generator in the same state gives the same values in F32 as in F64, but for rounding.
inline List<Tensor> draw(const Case& test, DType dtype, Inputs random = {}) {
    List<Tensor> inputs;
    for (const Input& input : test.inputs) inputs.push_back(draw(input, dtype, random));
    return inputs;
}

} // namespace operations
