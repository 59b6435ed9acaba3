// einsum must refuse just the equations that PyTorch's rules refuse, and agree with plain loops on all others.
// An input is an equation, a newline, and bytes that choose the operands.
#pragma once

#include "require.hpp"

#include <algorithm>
#include <map>
#include <optional>

namespace fuzz {

/// A letter, or for the axes under "..." their place from the last: -1, -2, ...
using Labels = std::vector<int>;
inline constexpr int ellipsis = 0;

/// The labels of a term, with `ellipsis` among them; nothing if it is malformed.
inline std::optional<Labels> read_term(std::string_view term) {
    Labels labels;
    while (!term.empty()) {
        const bool dots = starts_with(term, "...");
        if (dots) labels.push_back(ellipsis);
        else if ((term[0] | 0x20) >= 'a' && (term[0] | 0x20) <= 'z') labels.push_back(term[0]);
        else if (term[0] != ' ') return {};
        term.remove_prefix(dots ? 3 : 1);
    }
    if (std::count(labels.begin(), labels.end(), ellipsis) > 1) return {};
    return labels;
}

inline Labels expanded(const Labels& labels, int ellipsis_rank) {
    Labels result;
    for (const int label : labels) {
        if (label != ellipsis) result.push_back(label);
        for (int back = ellipsis_rank; label == ellipsis && back > 0; --back) result.push_back(-back);
    }
    return result;
}

struct Operand {
    Labels labels;
    std::vector<Int> extents;
    std::vector<double> values;
    Tensor tensor;

    /// Where its element is for these values of the labels. An extent of 1 is broadcast.
    std::size_t place(const std::map<int, Int>& at) const {
        Int offset = 0;
        for (std::size_t axis = 0; axis < labels.size(); ++axis)
            offset = offset * extents[axis] + at.at(labels[axis]) % extents[axis];
        return static_cast<std::size_t>(offset);
    }
};

class EinsumCase {
public:
    explicit EinsumCase(std::string_view input)
        : equation_(input.substr(0, input.find('\n'))), choices_(input.substr(equation_.size())) {
        choose(1); // the newline
        const std::size_t arrow = equation_.find("->");
        std::vector<std::string> terms(1);
        for (const char letter : equation_.substr(0, arrow)) {
            if (letter == ',') terms.emplace_back();
            else terms.back() += letter;
        }
        const std::size_t count = std::min<std::size_t>(terms.size() + (choose(16) == 15), 4);
        expect(count == terms.size());
        terms.resize(count);
        for (const std::string& term : terms) add_operand(read_term(term));

        std::optional<Labels> output =
            arrow == equation_.npos ? Labels{ellipsis} : read_term(equation_.substr(arrow + 2));
        expect(output.has_value());
        for (const auto& [label, uses] : uses_)
            if (output && arrow == equation_.npos && label > 0 && uses == 1) output->push_back(label);
        result_.labels = expanded(output.value_or(Labels()), uses_.empty() ? 0 : std::max(0, -uses_.begin()->first));
        for (const int label : result_.labels)
            expect(uses_.count(label) == 1 && std::count(result_.labels.begin(), result_.labels.end(), label) == 1);
        expect(result_.labels.size() <= 8);
    }

    void check() {
        Int work = 1;
        for (const auto& entry : extents_) work = std::min(work * std::max<Int>(entry.second, 1), max_work + 1);
        if (work > max_work) return;
        Tensor actual;
        try {
            actual = evaluate();
        } catch (const ShapeError& error) {
            // In every order, a product on the way may need more axes than a tensor has.
            const bool is_too_wide = operands_.size() > 2 && uses_.size() > 8 && contains(error.what(), "8 axes");
            require(!valid_ || is_too_wide, "a valid equation is accepted", error.what());
            return require(starts_with(error.what(), "einsum: "), "a refusal names the call", error.what());
        }
        require(valid_, "an invalid equation is refused");
        for (const int label : result_.labels) result_.extents.push_back(extents_[label]);
        require(actual.shape() == Shape(result_.extents), "the shape is that of the output's labels");
        result_.values.resize(static_cast<std::size_t>(actual.numel()));
        std::map<int, Int> at;
        add_products(extents_.begin(), at);
        require(actual.to_vector<double>() == result_.values, "the values are those of plain loops");
    }

private:
    static constexpr Int max_work = 1024;

    int choose(int count) {
        if (choices_.empty()) return 0;
        const int byte = static_cast<unsigned char>(choices_[0]);
        choices_.remove_prefix(1);
        return byte % count;
    }

    void expect(bool condition) { valid_ = valid_ && condition; }

    /// Most choices give an operand that fits its term.
    void add_operand(const std::optional<Labels>& term) {
        Operand x;
        const Labels written = term.value_or(Labels());
        const auto ellipses = static_cast<std::size_t>(std::count(written.begin(), written.end(), ellipsis));
        x.labels = expanded(written, (1 + choose(9)) % 9);
        expect(term.has_value());
        if (x.labels.size() > 8) {
            x.labels = expanded(written, 0);
            expect(x.labels.size() <= 8);
            x.labels.resize(std::min<std::size_t>(x.labels.size(), 8));
        }
        if (ellipses == 0 && x.labels.size() < 8 && choose(16) == 15) {
            x.labels.push_back('z');
            expect(false);
        }
        std::map<int, Int> own;
        for (const int label : x.labels) {
            const int choice = choose(8);
            const Int extent = choice < 4 ? 2 + (label & 1) : choice - 4;
            Int& common = extents_.emplace(label, 1).first->second;
            expect(own.emplace(label, extent).first->second == extent &&
                   (extent == 1 || common == 1 || common == extent));
            if (extent != 1) common = extent;
            ++uses_[label];
            x.extents.push_back(extent);
        }
        // Small whole numbers, so that sums are exact in any order.
        for (Int i = Shape(x.extents).numel(); i > 0; --i)
            x.values.push_back(static_cast<double>(((noise_ = noise_ * 69069 + 1) >> 16) % 7) - 3);
        constexpr DType dtypes[] = {DType::F32, DType::F64, DType::F16, DType::I32, DType::I64};
        x.tensor = Tensor::from(x.values, x.extents).dtype(dtypes[choose(5)]);
        if (x.extents.size() > 1 && choose(2) == 1) x.tensor = x.tensor.transpose().clone().transpose();
        operands_.push_back(x);
    }

    Tensor evaluate() const {
        const std::vector<char> exact(equation_.begin(), equation_.end()); // so that a read past its end is seen
        const std::string_view equation(exact.data(), exact.size());
        const auto x = [&](std::size_t i) { return operands_[i].tensor; };
        switch (operands_.size()) {
        case 1: return einsum(equation, x(0));
        case 2: return einsum(equation, x(0), x(1));
        case 3: return einsum(equation, x(0), x(1), x(2));
        default: return einsum(equation, x(0), x(1), x(2), x(3));
        }
    }

    void add_products(std::map<int, Int>::const_iterator loop, std::map<int, Int>& at) {
        if (loop != extents_.end()) {
            for (Int& i = at[loop->first] = 0; i < loop->second; ++i) add_products(std::next(loop), at);
            return;
        }
        double product = 1;
        for (const Operand& x : operands_) product *= x.values[x.place(at)];
        result_.values[result_.place(at)] += product;
    }

    std::string_view equation_, choices_;
    std::vector<Operand> operands_;
    Operand result_;
    std::map<int, Int> extents_, uses_;
    std::uint32_t noise_ = 1;
    bool valid_ = true;
};

inline void einsum_equation(std::string_view input) { EinsumCase(input).check(); }

} // namespace fuzz
