// The state of a random program: a few handles, what each of them should hold, and the text of the steps so far.
#pragma once

#include "history.hpp"
#include "reference.hpp"

#include <memory>
#include <optional>
#include <string>

namespace random_programs {

using namespace reference;
using nabla::Tensor;
using nabla::Var;

/// What all handles to one node of the library's tape have in common.
struct Expected : Array {
    bool requires_grad = false;
    bool is_leaf = false;
    std::vector<double> gradient = {}; ///< empty counts as zeros
};

/// Holds a Tensor, a Var or nothing.
struct Slot {
    std::string name;
    Tensor tensor;
    Var var;
    std::shared_ptr<Expected> expected;

    bool is_var() const { return var.defined(); }
    Tensor value() const { return is_var() ? var.value() : tensor; }
    const Expected* operator->() const { return expected.get(); }
    const Expected& operator*() const { return *expected; }
};

inline nabla::DType dtype_of(Type type) { return static_cast<nabla::DType>(type); }

inline std::string name_of(Type type) {
    const char* const names[] = {"F32", "F64", "F16", "BF16", "I8", "U8", "I32", "I64", "Bool"};
    return names[type];
}

inline std::string listed(const Ints& values) {
    std::string text;
    for (const Int value : values) text += (text.empty() ? "" : ", ") + std::to_string(value);
    return text;
}

/// Each $ of the pattern becomes the next of the parts.
struct Line {
    struct Part {
        std::string text;
        Part(const char* word) : text(word) {}
        Part(std::string words) : text(std::move(words)) {}
        Part(const Line& line) : text(line.text) {}
        Part(const Slot& slot) : text(slot.name) {}
        Part(Int number) : text(std::to_string(number)) {}
        Part(Type type) : text(name_of(type)) {}
        Part(const Ints& values) : text("{" + listed(values) + "}") {}
    };

    std::string text;

    Line(const char* pattern, std::initializer_list<Part> parts = {}) : text(pattern) {
        for (const Part& part : parts) text.replace(text.find('$'), 1, part.text);
    }
};

class Machine {
public:
    /// Large programs reach the tails of vectors, the tiles of kernels and the threads.
    Machine(std::uint64_t seed, bool is_large) : state_(seed), is_large_(is_large) {
        tape.clear();
        for (std::size_t i = 0; i < slot_count; ++i) slots[i].name = "x" + std::to_string(i);
    }

    static constexpr std::size_t slot_count = 8;
    Slot slots[slot_count];
    std::string program;
    std::optional<History> history;

    // No expression draws twice, unless in braces: a seed must give the same program with every compiler.

    /// From `low` to `high`, both included. SplitMix64, by Steele, Lea and Flood.
    Int draw(Int low, Int high) {
        std::uint64_t bits = state_ += 0x9e3779b97f4a7c15;
        bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
        bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
        return low + static_cast<Int>((bits ^ bits >> 31) >> 1) % (high - low + 1);
    }

    bool one_in(Int count) { return draw(1, count) == 1; }

    Type any_type() { return one_in(3) ? static_cast<Type>(draw(F32, Bool)) : one_in(3) ? F64 : F32; }

    Int any_extent(Int limit = 300) {
        if (one_in(30)) return 0;
        if (!is_large_ || one_in(4)) return draw(1, 4);
        const Int extent = one_in(2) ? draw(1, limit) : Int{1} << draw(3, 8);
        return std::min(extent + draw(-1, 1), limit);
    }

    Ints any_shape() {
        Ints shape;
        for (Int rank = one_in(2) ? 2 : draw(0, 4); rank > 0; --rank) {
            const Int room = std::max<Int>(150'000 / std::max<Int>(count_of(shape), 1), 1);
            const Int extent = any_extent(one_in(8) ? room : std::min<Int>(room, 500));
            shape = inserted(shape, draw(0, static_cast<Int>(shape.size())), extent);
        }
        return shape;
    }

    /// A shape that broadcasts to this one.
    Ints narrower(Ints shape) {
        for (Int& extent : shape)
            if (one_in(5)) extent = 1;
        while (!shape.empty() && one_in(4)) shape = without(shape, 0);
        return shape;
    }

    Int any_axis(const Slot& x) {
        skip_if(x->rank() == 0);
        return draw(0, x->rank() - 1);
    }

    /// The same axis or index, at times counted from the back.
    Int either_way(Int index, Int count) { return index < count && one_in(3) ? index - count : index; }

    /// A step begins. Until the next one, no operand that it gets is replaced by another.
    void begin_step() { std::fill_n(is_taken_, slot_count, false); }

    /// Often the last result or a part of a graph, so that chains grow long.
    Slot& operand() {
        Slot& x = slots[one_in(2) ? last_ : any_slot()];
        if (!x.var.requires_grad() && one_in(2))
            if (Slot* const y = find([](const Slot& slot) { return slot->requires_grad; })) return *y;
        return x.expected ? taken(x) : fresh(any_shape(), any_type());
    }

    /// A handle that suits, which may be one that this step has already; or null.
    Slot* find(const std::function<bool(const Slot&)>& suits) {
        for (std::size_t i = 0, start = any_slot(); i < slot_count; ++i)
            if (Slot& x = slots[(start + i) % slot_count]; x.expected && suits(x)) return &taken(x);
        return nullptr;
    }

    Slot& existing(const std::function<bool(const Slot&)>& suits) {
        Slot* const x = find(suits);
        skip_if(!x);
        return *x;
    }

    Slot& of_shape(const Ints& shape, Type type) {
        Slot* const x = one_in(4) ? nullptr : find([&](const Slot& slot) { return slot->shape == shape; });
        return x ? *x : fresh(shape, type);
    }

    /// Whole numbers, in memory that is contiguous, transposed, reversed or has gaps.
    Slot& fresh(const Ints& shape, Type type, Int low = -3, Int high = 3) {
        std::vector<double> values;
        const Array array = tabulate(type, shape, [&](const Ints&) {
            return Number{values.emplace_back(converted(static_cast<double>(draw(low, high)), F64, type))};
        });
        Slot& x = spare();
        const std::size_t layout = to_size(draw(0, shape.empty() ? 1 : shape.size() == 1 ? 4 : 5));
        const char* const suffixes[] = {"", "", "", " // reversed", " // with gaps", " // transposed"};
        say({"$ = random($, $)$", {x, shape, type, suffixes[layout]}});
        Tensor t = Tensor::from(values, shape).dtype(dtype_of(type));
        if (layout == 3) t = t.flip(-1).clone().flip(-1);
        if (layout == 4) t = t.pad(-1, 1, 2).narrow(-1, 1, shape.back());
        if (layout == 5) t = t.transpose().clone().transpose();
        put(x, expectation(array, false), t);
        return x;
    }

    /// A slot that is no operand of this step, and seldom a leaf, which should live to see its gradient.
    Slot& spare() {
        for (;;) {
            const std::size_t i = any_slot();
            if (!is_taken_[i] && (!slots[i].expected || !slots[i]->is_leaf || one_in(8))) return taken(slots[i]);
        }
    }

    /// Replacing an operand leaves views that alone own their buffers.
    Slot& destination(Slot& x) { return one_in(x->is_leaf ? 12 : 3) ? x : spare(); }

    void say(const Line& line) { program += "    " + line.text + "\n"; }

    /// The result of an operation, in its dtype. Each number gets its own node, since each has its own gradient.
    static std::shared_ptr<Expected> expectation(const Array& array, bool has_graph) {
        auto result = std::make_shared<Expected>(Expected{cast(array, array.type)});
        result->requires_grad = has_graph && is_float(array.type) && is_recording;
        for (Number& number : result->numbers)
            number.node = result->requires_grad ? new_node({{number.node, -1}, {{1}, {}}}) : -1;
        return result;
    }

    void put(Slot& x, const std::shared_ptr<Expected>& expected, const Tensor& tensor, const Var& var = {}) {
        x.expected = expected;
        x.tensor = tensor;
        x.var = var;
        last_ = to_size(&x - slots);
    }
    void put(Slot& x, const std::shared_ptr<Expected>& expected, const Var& var) { put(x, expected, {}, var); }

    /// Runs `call(x, y)` on Vars if either is one, and else on Tensors. It may move from the operand `moved`.
    template <class Call>
    void compute(Slot& x, Slot& y, const Line& line, const Array& array, const Call& call, Slot* moved = nullptr) {
        const std::shared_ptr<Expected> expected = expectation(array, x->requires_grad || y->requires_grad);
        Slot& result = announce(x, y, line);
        if (history) history->begin(x.value(), y.value(), call);
        if (x.is_var()) finish(result, expected, {}, call(x.var, y.var), moved);
        else finish(result, expected, call(x.tensor, y.tensor), {}, moved);
    }

    template <class Call>
    void compute(Slot& x, const Line& line, const Array& array, const Call& call, Slot* moved = nullptr) {
        compute(
            x, x, line, array, [call](auto& a, auto&) { return call(a); }, moved);
    }

    /// An operation that must raise an Error. The check after the step sees that its operands are as they were.
    void refused(const Line& line, const std::function<void()>& call) {
        say({"$ // refused", {line}});
        try {
            call();
        } catch (const nabla::Error&) {
            return;
        }
        throw std::runtime_error("nothing was thrown");
    }

    /// Throws unless every handle holds what it should.
    void check() const {
        for (const Slot& x : slots) {
            if (!x.expected) continue;
            std::vector<double> values;
            for (const Number& number : x->numbers) values.push_back(number.value);
            compare(x.name, x.value(), *x, values);
            if (x.var.requires_grad() != x->requires_grad)
                throw std::runtime_error(x.name + ".requires_grad() is wrong");
            if (!x.var.has_grad() && x->gradient.empty()) continue;
            values = x->gradient;
            values.resize(x->numbers.size());
            compare(x.name + ".grad()", x.var.has_grad() ? x.var.grad() : x.var.zeros_like(), *x, values);
        }
    }

private:
    std::size_t any_slot() { return to_size(draw(0, slot_count - 1)); }

    Slot& taken(Slot& x) {
        is_taken_[&x - slots] = true;
        return x;
    }

    Slot& announce(Slot& x, Slot& y, const Line& line) {
        for (Slot* const slot : {&x, &y}) {
            if (slot->is_var() || !(x.is_var() || y.is_var())) continue;
            say({"$ = Var($)", {*slot, *slot}});
            slot->var = std::exchange(slot->tensor, {});
        }
        Slot& result = destination(x);
        say({"$ = $", {result, line}});
        return result;
    }

    void finish(Slot& result, const std::shared_ptr<Expected>& expected, const Tensor& tensor, const Var& var,
                Slot* moved) {
        if (history) history->end(var.defined() ? var.value() : tensor);
        if (moved) put(*moved, nullptr, {}, {});
        put(result, expected, tensor, var);
    }

    static void compare(const std::string& name, const Tensor& actual, const Array& like,
                        const std::vector<double>& values) {
        const nabla::Shape shape = actual.shape();
        const Ints extents(shape.begin(), shape.end());
        const auto type = static_cast<Type>(actual.dtype());
        if (extents != like.shape || type != like.type)
            throw std::runtime_error(Line("$ is $ $, not $ $", {name, type, extents, like.type, like.shape}).text);
        const std::vector<double> found = actual.to_vector<double>();
        const auto [wrong, right] = std::mismatch(found.begin(), found.end(), values.begin());
        if (wrong == found.end()) return;
        throw std::runtime_error(Line("element $ of $ is $, not $", {Int{wrong - found.begin()}, name,
                                                                     std::to_string(*wrong), std::to_string(*right)})
                                     .text);
    }

    std::uint64_t state_;
    bool is_large_;
    bool is_taken_[slot_count] = {};
    std::size_t last_ = 0;
};

} // namespace random_programs
