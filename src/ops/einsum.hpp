// Einstein summation, as a sequence of transposes, sums and matrix products.
#pragma once

#include "contraction_order.hpp"
#include "matmul.hpp"

namespace nabla {
namespace detail {

inline LabelSet label_set(const Dims& labels) {
    LabelSet set = 0;
    for (const Index label : labels) set |= LabelSet{1} << label;
    return set;
}

/// The labels of one term. "..." stands for as many axes as `rank` leaves over, or for `ellipsis_rank` if that is
/// given.
inline Dims parse_labels(std::string_view term, int rank, int ellipsis_rank = -1) {
    Dims labels;
    int ellipsis_at = -1;
    for (std::size_t i = 0; i < term.size(); ++i) {
        const char c = term[i];
        if (c >= 'A' && c <= 'Z') labels.push_back(c - 'A');
        else if (c >= 'a' && c <= 'z') labels.push_back(c - 'a' + 26);
        else if (ellipsis_at < 0 && term.substr(i, 3) == "...") {
            ellipsis_at = labels.rank();
            i += 2;
        } else if (c != ' ') fail<ShapeError>("the term \"", term, "\" may hold only letters and one \"...\"");
    }
    const int left_over = ellipsis_rank >= 0 ? ellipsis_rank : rank - labels.rank();
    for (int back = 1; ellipsis_at >= 0 && back <= left_over; ++back)
        labels = labels.inserted(ellipsis_at, label_count - back);
    if (ellipsis_rank < 0 && labels.rank() != rank)
        fail<ShapeError>("the term \"", term, "\" does not fit an operand of rank ", rank);
    return labels;
}

/// A tensor with a label for each axis.
template <class X>
struct NABLA_TAG_UNLESS_SEPARATE Term {
    X value;
    Dims labels;

    int axis_of(Index label) const {
        return static_cast<int>(std::find(labels.begin(), labels.end(), label) - labels.begin());
    }
    Index extent(Index label) const { return shape_of(value)[axis_of(label)]; }

    /// The labels that are in `set`, in this term's order.
    Dims among(LabelSet set) const {
        Dims result;
        for (const Index label : labels)
            if (has_label(set, label)) result.push_back(label);
        return result;
    }

    Axes axes_of(const Dims& wanted) const {
        Axes axes;
        for (const Index label : wanted) axes.push_back(axis_of(label));
        return axes;
    }

    /// A label that stands twice means the diagonal of those axes.
    void merge_repeats() {
        for (int axis = 0; axis < labels.rank(); ++axis) {
            const Index label = labels[axis];
            const int first = axis_of(label);
            if (first == axis) continue;
            if (shape_of(value)[first] != shape_of(value)[axis])
                fail<ShapeError>("a label that is repeated in one term must have one extent");
            const auto moved = [&](const Dims& dims) {
                return dims.without(axis).without(first).inserted(-1, dims[first]);
            };
            value = value.permute(moved(all_axes(labels.rank())).inserted(-1, axis)).diagonal();
            labels = moved(labels);
            axis = 0;
        }
    }

    void sum_all_but(LabelSet kept) {
        const Dims dropped = among(~kept);
        if (dropped.rank() > 0) value = value.sum(axes_of(dropped));
        labels = among(kept);
    }

    /// Three axes, each of them a group of labels.
    X grouped(std::initializer_list<Dims> groups) const {
        Dims order;
        Dims extents;
        for (const Dims& group : groups) {
            Index size = 1;
            for (const Index label : group) {
                order.push_back(label);
                size *= extent(label);
            }
            extents.push_back(size);
        }
        return value.permute(axes_of(order)).reshape(extents);
    }
};

/// The product of two terms, summed over their common labels except those in `kept`.
template <class X>
Term<X> contract(Term<X> a, Term<X> b, LabelSet kept) {
    a.sum_all_but(kept | label_set(b.labels));
    b.sum_all_but(kept | label_set(a.labels));
    const LabelSet common = label_set(a.labels) & label_set(b.labels);
    const Dims batch = a.among(common & kept);
    const Dims summed = a.among(common & ~kept);
    const Dims rows = a.among(~common);
    const Dims columns = b.among(~common);
    Dims labels;
    Dims extents;
    for (const Dims& group : {batch, rows, columns}) {
        for (const Index label : group) {
            labels.push_back(label);
            extents.push_back(has_label(label_set(a.labels), label) ? a.extent(label) : b.extent(label));
        }
    }
    return {a.grouped({batch, rows, summed}).matmul(b.grouped({batch, summed, columns})).reshape(extents), labels};
}

/// Multiplies the terms, a pair at a time, and uses them up.
template <class X>
Term<X> product_of_terms(List<Term<X>>& terms, LabelSet output, const Index* extents) {
    constexpr auto capacity = std::size_t{Candidates<>::capacity};
    std::size_t last_use[label_count] = {};
    for (std::size_t i = capacity; i < terms.size(); ++i)
        for (const Index label : terms[i].labels) last_use[label] = i;

    // The first `count` terms are the candidates, and those from `next` on wait.
    for (std::size_t count = std::min(terms.size(), capacity), next = count; count > 1;) {
        Candidates<> candidates{extents, output, static_cast<int>(count)};
        for (std::size_t i = 0; i < count; ++i) candidates.labels[i] = label_set(terms[i].labels);
        for (int label = 0; next < terms.size() && label < label_count; ++label)
            if (last_use[label] >= next) candidates.outside |= LabelSet{1} << label;
        const auto [first, second] = candidates.best_pair();
        Term<X>* const term = terms.begin();
        term[first] = contract(std::move(term[first]), std::move(term[second]),
                               candidates.labels_of_product(1U << first | 1U << second));
        std::move(term + second + 1, term + count, term + second);
        if (next < terms.size()) term[count - 1] = std::move(term[next++]);
        else --count;
    }
    return std::move(terms[0]);
}

/// After "->", or else the axes under "..." and then the letters that stand once, in alphabetical order.
inline Dims output_labels(std::string_view equation, const int* uses) {
    const auto ellipsis_rank =
        static_cast<int>(std::count_if(uses + letter_count, uses + label_count, [](int n) { return n > 0; }));
    const std::size_t arrow = equation.find("->");
    Dims labels = parse_labels(arrow == equation.npos ? "..." : equation.substr(arrow + 2), 0, ellipsis_rank);
    for (int label = 0; arrow == equation.npos && label < letter_count; ++label)
        if (uses[label] == 1) labels.push_back(label);
    for (const Index label : labels)
        if (uses[label] == 0 || std::count(labels.begin(), labels.end(), label) > 1)
            fail<ShapeError>("each output label of \"", equation, "\" must stand there once, and in an input");
    return labels;
}

template <class X>
X einsum(std::string_view equation, List<Term<X>> terms) {
    std::string_view inputs = equation.substr(0, equation.find("->"));
    if (to_size(std::count(inputs.begin(), inputs.end(), ',')) + 1 != terms.size())
        fail<ShapeError>("\"", equation, "\" does not have one term for each of the ", terms.size(), " operands");
    int uses[label_count] = {};
    Index extents[label_count];
    std::fill_n(extents, label_count, 1);
    DType dtype = DType::Bool;
    LabelSet seen = 0, shared = 0;
    for (Term<X>& term : terms) {
        const std::size_t comma = std::min(inputs.find(','), inputs.size());
        term.labels = parse_labels(inputs.substr(0, comma), shape_of(term.value).rank());
        inputs.remove_prefix(std::min(comma + 1, inputs.size()));
        for (const Index label : term.labels) ++uses[label];
        term.merge_repeats();
        for (const Index label : term.labels) {
            const Index extent = term.extent(label);
            if (extent != 1 && extents[label] != 1 && extent != extents[label])
                fail<ShapeError>("in \"", equation, "\" one label has extents ", extents[label], " and ", extent);
            if (extent != 1) extents[label] = extent;
        }
        dtype = promote(dtype, body(term.value).dtype);
        shared |= seen & label_set(term.labels);
        seen |= label_set(term.labels);
    }
    const Dims output = output_labels(equation, uses);
    // A sum within one term widens integers. All widen at the start, so that the order does not decide what wraps.
    if (!is_float(dtype) && (seen & ~shared & ~label_set(output)) != 0) dtype = DType::I64;

    for (Term<X>& term : terms) {
        Dims full;
        for (const Index label : term.labels) full.push_back(extents[label]);
        if (!is_read_as(value_of(term.value), dtype)) term.value = term.value.dtype(dtype);
        term.value = term.value.broadcast_to(full);
    }
    Term<X> result = product_of_terms(terms, label_set(output), extents);
    result.sum_all_but(label_set(output));
    return result.value.permute(result.axes_of(output));
}
NABLA_COMPILED_ONCE(Tensor einsum(std::string_view, List<Term<Tensor>>));
NABLA_COMPILED_ONCE(Var einsum(std::string_view, List<Term<Var>>));

} // namespace detail

/// `einsum("bij,bjk->bik", a, b)`, with PyTorch's rules. It chooses the order in which to multiply the operands.
template <class First, class... Rest>
[[nodiscard]] detail::Joint<First, Rest...> einsum(std::string_view equation, const First& first, const Rest&... rest) {
    const detail::Call call("einsum", first, rest...);
    return detail::einsum<detail::Joint<First, Rest...>>(equation, {{first, {}}, {rest, {}}...});
}

/// The same for a List, vector or array of Tensors or Vars.
template <class Operands, class X = detail::Joint<typename Operands::value_type>>
[[nodiscard]] X einsum(std::string_view equation, const Operands& operands) {
    detail::Call call("einsum");
    List<detail::Term<X>> terms;
    for (const X& operand : operands) {
        call.add(operand);
        terms.push_back({operand, {}});
    }
    return detail::einsum<X>(equation, std::move(terms));
}

} // namespace nabla
