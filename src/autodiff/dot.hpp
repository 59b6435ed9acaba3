// A graph as text for Graphviz.
#pragma once

#include "../core/decimal.hpp"
#include "../tensor/reading.hpp"
#include "backward.hpp"

namespace nabla {
namespace detail {

/// The length of the well-formed UTF-8 character that `text` begins with, or 0 (Unicode, table 3-7).
inline std::size_t utf8_length(std::string_view text) {
    const auto octet = [&](std::size_t i) { return i < text.size() ? static_cast<unsigned char>(text[i]) : 0; };
    const int lead = octet(0);
    if (lead < 0x80) return 1;
    if (lead < 0xC2 || lead > 0xF4) return 0;
    const int lowest = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    const int highest = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    if (octet(1) < lowest || octet(1) > highest) return 0;
    const std::size_t length = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    for (std::size_t i = 2; i < length; ++i)
        if ((octet(i) & 0xC0) != 0x80) return 0;
    return length;
}

inline constexpr const char* dot_opening =
    "digraph {\n  rankdir=LR;\n"
    "  node [shape=box, style=\"rounded,filled\", fillcolor=white, fontname=Helvetica, fontsize=11];\n";
inline constexpr const char* dot_leaf_colour = "#dbeafe";
inline constexpr const char* dot_constant_colour = "#eeeeee";

/// Adding 0 turns -0 into 0.
NABLA_LAZY std::string short_number(double number) {
    if (is_finite_number(number)) return Decimal(number + 0.0).general(4);
    return is_not_a_number(number) ? "nan" : number < 0 ? "-inf" : "inf";
}

/// In a quoted label, dot gives a meaning to quotes, backslashes and HTML entities, and expects valid UTF-8.
NABLA_LAZY void append_escaped(std::string& label, std::string_view text) {
    constexpr std::size_t longest_text = 256; // dot refuses a label of more than 16 KiB
    for (std::size_t at = 0; at < text.size();) {
        if (at >= longest_text) return void(label += "...");
        const char first = text[at];
        const std::size_t length = utf8_length(text.substr(at));
        if (first == '\n') label += "\\n";
        else if (first == '&') label += "&amp;";
        else if (first == '"' || first == '\\') label.append(1, '\\').append(1, first);
        else if (first == '\t') label += ' ';
        else if (length == 0 || static_cast<unsigned char>(first) < ' ') label += "\xEF\xBF\xBD"; // U+FFFD
        else label += text.substr(at, length);
        at += std::max<std::size_t>(length, 1);
    }
}

/// A box for each node and constant, which reads like a line of a program: "v2 = mul(v1, 2)".
template <class X = Var>
class DotWriter {
public:
    explicit DotWriter(const X& root) : root_(root) {}

    std::string text() {
        text_ = dot_opening;
        if (Access::node(root_)) write_graph();
        else write_constant({nullptr, value_of(root_), 0, Edge::Kind::Input, true, false, false});
        return text_ += "}\n";
    }

private:
    static constexpr std::size_t most_listed_operands = 4;

    struct Box {
        std::size_t number; ///< 0 for an operand that is a number, or was left out
        const Node* node;
    };

    /// Inputs first, on a stack of our own.
    void write_graph() {
        struct Unfinished {
            std::size_t node;
            int next_input;
        };
        List<Unfinished> stack;
        const auto enter = [&](Node* node) {
            if (!node || !nodes_.add(node)) return;
            stack.push_back({nodes_.size() - 1, 0});
            box_numbers_.push_back(0);
        };
        enter(Access::node(root_));
        while (!stack.empty()) {
            Unfinished& frame = stack.back();
            Node& node = *nodes_[frame.node];
            if (frame.next_input < node.edge_count) {
                enter(node.begin()[frame.next_input++].node);
            } else {
                box_numbers_[frame.node] = write_node(node);
                stack.pop_back();
            }
        }
    }

    std::size_t write_node(Node& node) {
        const Locked locked(node.lock);
        List<Box> inputs; // one for each edge that is shown
        for (const Edge& edge : node) {
            if (edge.node) inputs.push_back({box_numbers_[nodes_.number_of(edge.node)], edge.node});
            else if (edge.kind == Edge::Kind::Input) inputs.push_back(write_constant(edge));
            else if (edge.kind != Edge::Kind::Hidden) inputs.push_back({0, nullptr});
        }
        const Box box = open_box(&node);
        if (!node.is_leaf()) write_call(node, inputs);
        else if (!node.requires_grad) text_ += " (constant)";
        if (!has_several_outputs(&node)) write_contents(node); // else each has a box of its own
        close_box(!node.is_leaf() ? nullptr : node.requires_grad ? dot_leaf_colour : dot_constant_colour);
        for (const Box& input : inputs)
            if (input.number > 0)
                text_ += "  n" + std::to_string(input.number) + " -> n" + std::to_string(box.number) + ";\n";
        return box.number;
    }

    Box write_constant(const Edge& edge) {
        const Box box = open_box(nullptr);
        text_ += " (constant)";
        if (edge.value.defined()) {
            write_shape(shape_of(edge.value));
            write_tensor("value", edge.value);
        } else if (edge.has_number) {
            write_numbers("value", 1, [&](Index) { return edge.number; });
        }
        close_box(dot_constant_colour);
        return box;
    }

    static bool has_several_outputs(const Node* node) {
        return node && !node->is_leaf() && node->primitive->differentiable_outputs > 1;
    }

    void write_call(Node& node, const List<Box>& inputs) {
        text_ += " = ";
        if (inputs.size() == 1 && has_several_outputs(inputs[0].node)) {
            write_name(inputs[0]);
            text_ += '[' + std::to_string(*static_cast<const Index*>(node.attributes())) + ']';
            return;
        }
        append_escaped(text_, node.name);
        text_ += '(';
        for (std::size_t place = 0; place < inputs.size(); ++place) {
            if (place > 0) text_ += ", ";
            if (place == most_listed_operands) {
                text_ += "...";
                break;
            }
            const Edge& edge = node.begin()[place];
            if (edge.kind == Edge::Kind::Number) text_ += short_number(edge.number);
            else write_name(inputs[place]);
        }
        text_ += node.is_freed ? "freed)" : ")";
    }

    void write_contents(const Node& node) {
        const Index count = node.shape.numel();
        write_shape(node.shape);
        const Tensor& value = &node == Access::node(root_) ? value_of(root_) : node.value;
        if (value.defined()) write_tensor("value", value);
        else if (node.value_preview.is_known())
            write_numbers("value", count, [&](Index i) { return node.value_preview.numbers[i]; });
        if (node.grad.defined()) write_tensor("grad", node.grad);
        else if (node.gradient_preview.is_known())
            write_numbers("grad", count, [&](Index i) { return node.gradient_preview.numbers[i]; });
    }

    Box open_box(const Node* node) {
        const Box box{++box_count_, node};
        text_ += "  n" + std::to_string(box.number) + " [label=\"";
        write_name(box);
        return box;
    }

    void close_box(const char* colour) {
        if (colour) text_.append("\", fillcolor=\"").append(colour);
        text_ += "\"];\n";
    }

    void write_name(const Box& box) {
        const char* const label = box.node && box.node->label.defined() ? elements<char>(box.node->label) : "";
        if (*label) append_escaped(text_, label);
        else if (box.number == 0) text_ += "none";
        else text_ += "v" + std::to_string(box.number);
    }

    void write_shape(const Shape& shape) { text_.append("\\nshape ").append(Message().add(shape).c_str()); }

    void write_tensor(const char* title, const Tensor& x) {
        if (shape_of(x).numel() > Preview::capacity || body(x).is_placeholder) return;
        const Tensor wide = readable(x, DType::F64);
        write_numbers(title, shape_of(x).numel(), [&](Index i) { return elements<double>(wide)[i]; });
    }

    template <class Element>
    void write_numbers(const char* title, Index count, const Element& element) {
        text_.append("\\n").append(title).append(count == 1 ? " " : " [");
        for (Index i = 0; i < count; ++i) {
            if (i > 0) text_ += ", ";
            text_ += short_number(element(i));
        }
        if (count != 1) text_ += ']';
    }

    const X& root_;
    NodeSet nodes_;
    List<std::size_t> box_numbers_; ///< for each of `nodes_`
    std::size_t box_count_ = 0;
    std::string text_;
};

} // namespace detail

/// The graph behind `y` in Graphviz's language: operations, labels and shapes, and values and gradients of up to four
/// elements. Gradients are those that `backward` has left so far.
template <class X = Var>
[[nodiscard]] std::string to_dot(const Var& y) {
    NABLA_NEEDS_LINK_ORDER("to_dot");
    const detail::Call call("to_dot", y);
    return detail::DotWriter<X>(y).text();
}

} // namespace nabla
