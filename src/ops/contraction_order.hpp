// Which two terms of an Einstein summation to multiply next. The order decides the cost: for matrices A and B and a
// vector x, (A B) x takes n^3 multiplications and A (B x) only 2 n^2.
#pragma once

#include "../core/shape.hpp"

namespace nabla::detail {

/// A set of labels, as bits. Letters are labels 0 to 51; the axes under "..." follow, aligned at the last.
using LabelSet = std::uint64_t;
inline constexpr int letter_count = 52;
inline constexpr int label_count = letter_count + max_rank;

inline bool has_label(LabelSet set, Index label) { return (set >> label) & 1U; }

/// The terms to choose from.
template <class = void>
struct Candidates {
    /// Further terms wait for their turn, so that planning stays linear in their number.
    static constexpr int capacity = 16;

    struct Pair {
        int first;
        int second; ///< after the first
    };

    const Index* extents; ///< of each label
    LabelSet outside;     ///< the labels of the output, and of the terms that wait
    int count = 0;
    LabelSet labels[capacity] = {};

    /// The labels that the product of some terms must keep. `terms` has a bit for each.
    LabelSet labels_of_product(unsigned terms) const {
        LabelSet own = 0, others = outside;
        for (int i = 0; i < count; ++i) (has_label(terms, i) ? own : others) |= labels[i];
        return own & others;
    }

    Pair best_pair() const { return count == 2 ? Pair{0, 1} : count <= few ? optimal_pair() : greedy_pair(); }

private:
    static constexpr int few = 6;

    double size_of_term(LabelSet set) const {
        double size = 1;
        for (const Index* extent = extents; set != 0; set >>= 1, ++extent) {
            for (; (set & 0xFF) == 0; set >>= 8) extent += 8;
            if ((set & 1) != 0 && *extent > 1) size *= static_cast<double>(*extent);
        }
        return size;
    }

    /// No tensor could hold a product with too many axes, so that is the last choice.
    static double penalty(LabelSet set) {
        int rank = 0;
        for (; set != 0; set &= set - 1) ++rank;
        return rank > max_rank ? 1e100 : 0;
    }

    /// The cheapest way to a product of some terms is the cheapest split into two parts, each made in its own cheapest
    /// way (Pfeifer, Haegeman and Verstraete, "Faster identification of optimal contraction sequences for tensor
    /// networks", 2014). Among equals, the terms go from left to right.
    Pair optimal_pair() const {
        struct Way {
            LabelSet labels;
            double multiplications;
            Pair start;
        } ways[1 << few] = {};
        for (int last = 0; last < count; ++last) {
            const unsigned top = 1U << last;
            ways[top] = {labels_of_product(top), 0, {last, last}};
            for (unsigned rest = 1; rest < top; ++rest) {
                Way& best = ways[top | rest];
                best.labels = labels_of_product(top | rest);
                for (unsigned part = rest; part != 0; part = (part - 1) & rest) {
                    const Way &a = ways[part], &b = ways[(top | rest) ^ part];
                    const double parts = a.multiplications + b.multiplications;
                    if (part != rest && parts >= best.multiplications) continue;
                    const double total = parts + size_of_term(a.labels | b.labels);
                    if (part != rest && total >= best.multiplications) continue;
                    best.multiplications = total;
                    if (a.start.first != a.start.second) best.start = a.start;
                    else best.start = part == rest ? Pair{a.start.first, last} : b.start;
                }
                best.multiplications += penalty(best.labels);
            }
        }
        return ways[(1U << count) - 1].start;
    }

    /// The pair whose product frees the most memory, with outer products last (Smith and Gray, "opt_einsum", 2018).
    Pair greedy_pair() const {
        Pair best{0, 1};
        double least = 0;
        for (int second = 1; second < count; ++second) {
            for (int first = 0; first < second; ++first) {
                const LabelSet a = labels[first], b = labels[second];
                const LabelSet kept = labels_of_product(1U << first | 1U << second);
                const double growth = size_of_term(kept) - size_of_term(a) - size_of_term(b);
                const double cost = growth + penalty(kept) + ((a & b) == 0 ? 1e20 * size_of_term(kept) : 0);
                if (second > 1 && cost >= least) continue;
                least = cost;
                best = {first, second};
            }
        }
        return best;
    }
};

} // namespace nabla::detail
