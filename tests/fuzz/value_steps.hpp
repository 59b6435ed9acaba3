// Steps that compute a new value. Each draws its arguments, works the result out naively, and then asks the library.
#pragma once

#include "machine.hpp"

namespace random_programs {

/// The elements of `x` at the positions that `move` makes of those of `shape`.
inline Array picked(const Slot& x, const Ints& shape, const std::function<void(Ints&)>& move) {
    return tabulate(x->type, shape, [&](Ints at) {
        move(at);
        return (*x)[at];
    });
}

inline void flip(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x), named = m.either_way(axis, x->rank());
    m.compute(x, {"$.flip($)", {x, named}},
              picked(x, x->shape, [&](Ints& at) { at[to_size(axis)] = x->extent(axis) - 1 - at[to_size(axis)]; }),
              [=](auto& a) { return a.flip(named); });
}

inline void permute(Machine& m) {
    Slot& x = m.operand();
    const Ints pair = {m.any_axis(x), m.any_axis(x)};
    const bool transposes = m.one_in(2);
    Ints order, shape;
    for (Int axis = 0; axis < x->rank(); ++axis) order = inserted(order, transposes ? axis : m.draw(0, axis), axis);
    std::swap(order[to_size(pair[0])], order[to_size(pair[1])]);
    for (const Int axis : order) shape.push_back(x->extent(axis));
    const Array result = picked(x, shape, [&](Ints& at) {
        const Ints given = at;
        for (std::size_t i = 0; i < order.size(); ++i) at[to_size(order[i])] = given[i];
    });
    m.compute(x, transposes ? Line("$.transpose($, $)", {x, pair[0], pair[1]}) : Line("$.permute($)", {x, order}),
              result, [=](auto& a) { return transposes ? a.transpose(pair[0], pair[1]) : a.permute(order); });
}

inline void slice(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x), extent = x->extent(axis), start = m.draw(0, extent / 2);
    const Int stop = extent - m.draw(0, extent / 2), step = m.draw(1, 3), named = m.either_way(start, extent);
    const bool narrows = step == 1 && m.one_in(2);
    const Array result = picked(x, with(x->shape, axis, (stop - start + step - 1) / step),
                                [&](Ints& at) { at[to_size(axis)] = start + step * at[to_size(axis)]; });
    m.compute(x,
              narrows ? Line("$.narrow($, $, $)", {x, axis, named, stop - start})
                      : Line("$.slice($, $, $, $)", {x, axis, named, stop, step}),
              result, [=](auto& a) {
                  return narrows ? a.narrow(axis, named, stop - start) : a.slice(axis, named, stop, step);
              });
}

inline void subscript(Machine& m) {
    Slot& x = m.operand();
    skip_if(x->rank() == 0 || x->extent(0) == 0);
    const Int row = m.draw(0, x->extent(0) - 1), named = m.either_way(row, x->extent(0));
    m.compute(x, {"$[$]", {x, named}}, picked(x, without(x->shape, 0), [&](Ints& at) { at = inserted(at, 0, row); }),
              [=](auto& a) { return a[named]; });
}

/// Joins some axes and splits others, so that the strides allow a view at times.
inline void reshape(Machine& m) {
    Slot& x = m.operand();
    Ints shape;
    for (const Int extent : x->shape) {
        if (!shape.empty() && m.one_in(2)) shape.back() *= extent;
        else if (extent != 1 || m.one_in(2)) shape.push_back(extent);
        if (const Int factor = m.draw(1, 4); !shape.empty() && shape.back() % factor == 0 && m.one_in(2)) {
            shape.back() /= factor;
            shape.push_back(factor);
        }
    }
    if (shape.size() > 5 || m.one_in(8)) shape = {count_of(shape)};
    m.compute(x, {"$.reshape($)", {x, shape}}, {x->type, shape, x->numbers}, [=](auto& a) { return a.reshape(shape); });
}

inline void broadcast_to(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.draw(0, x->rank());
    const Array wider = {x->type, inserted(x->shape, axis, 1), x->numbers};
    Ints shape = wider.shape;
    for (Int& extent : shape)
        if (extent == 1) extent = m.any_extent(20);
    m.compute(x, {"$.unsqueeze($).broadcast_to($)", {x, axis, shape}},
              tabulate(x->type, shape, [&](const Ints& at) { return wider[at]; }),
              [=](auto& a) { return a.unsqueeze(axis).broadcast_to(shape); });
}

inline void diagonal(Machine& m) {
    Slot& x = m.operand();
    skip_if(x->rank() < 2);
    const Ints shape = with(without(x->shape, x->rank() - 1), x->rank() - 2, std::min(x->extent(-1), x->extent(-2)));
    m.compute(x, {"$.diagonal()", {x}}, picked(x, shape, [](Ints& at) { at.push_back(at.back()); }),
              [](auto& a) { return a.diagonal(); });
}

inline void triangle(Machine& m) {
    Slot& x = m.operand();
    skip_if(x->rank() < 2);
    const Int k = m.draw(-2, 2), side = m.one_in(2) ? 1 : -1;
    const Array result = tabulate(x->type, x->shape, [&](const Ints& at) {
        return side * (at.back() - at.end()[-2] - k) >= 0 ? (*x)[at] : Number();
    });
    m.compute(x, {"$.$($)", {x, side > 0 ? "triu" : "tril", k}}, result,
              [=](auto& a) { return side > 0 ? a.triu(k) : a.tril(k); });
}

inline void pad(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x), extent = x->extent(axis), before = m.draw(extent > 0 ? -1 : 0, 2),
              after = m.draw(0, 2);
    const Array result = tabulate(x->type, with(x->shape, axis, before + extent + after), [&](const Ints& at) {
        const Int source = at[to_size(axis)] - before;
        return source >= 0 && source < extent ? (*x)[with(at, axis, source)] : Number{1};
    });
    m.compute(x, {"$.pad($, $, $, 1)", {x, axis, before, after}}, result,
              [=](auto& a) { return a.pad(axis, before, after, 1); });
}

inline void concat(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x), extent = x->extent(axis), added = m.one_in(2) ? extent : m.any_extent(9);
    Slot& y = m.of_shape(with(x->shape, axis, added), m.any_type());
    const Array result =
        tabulate(promoted(x->type, y->type), with(x->shape, axis, extent + added), [&](const Ints& at) {
            return at[to_size(axis)] < extent ? (*x)[at] : (*y)[with(at, axis, at[to_size(axis)] - extent)];
        });
    m.compute(x, y, {"concat({$, $}, $)", {x, y, axis}}, result, [=](auto& a, auto& b) {
        return nabla::concat({a, b}, axis);
    });
}

inline void convert(Machine& m) {
    Slot& x = m.operand();
    const Type type = m.any_type();
    m.compute(x, {type == x->type ? "$.clone() // $" : "$.dtype($)", {x, type}}, cast(*x, type),
              [=](auto& a) { return type == x->type ? a.clone() : a.dtype(dtype_of(type)); });
}

enum Elementwise { Add, Sub, Mul, Maximum, Neg, Abs, Relu, Square };

inline const char* name_of(Elementwise op) {
    const char* const names[] = {"add", "sub", "mul", "maximum", "neg", "abs", "relu", "square"};
    return names[op];
}

inline Number applied(Elementwise op, const Number& a, const Number& b) {
    switch (op) {
    case Add: return a + b;
    case Sub: return a + b * Number{-1};
    case Mul: return a * b;
    case Maximum: return a.value == b.value ? (a + b) * Number{0.5} : a.value > b.value ? a : b;
    case Neg: return a * Number{-1};
    case Abs: return a * Number{a.value == 0 ? 0 : std::copysign(1, a.value)};
    case Relu: return a.value > 0 ? a : Number();
    default: return a * a;
    }
}

inline Array applied(Elementwise op, const Array& x, const Array& y) {
    const Type type = arithmetic(common_type(x, y));
    skip_if(type == Bool && (op == Sub || op == Neg));
    return cast(tabulate(type, broadcast(x.shape, y.shape), [&](const Ints& at) { return applied(op, x[at], y[at]); }),
                type);
}

template <class A, class B>
auto called(Elementwise op, A&& a, B&& b) {
    switch (op) {
    case Add: return std::forward<A>(a) + std::forward<B>(b);
    case Sub: return std::forward<A>(a) - std::forward<B>(b);
    case Mul: return std::forward<A>(a) * std::forward<B>(b);
    case Maximum: return std::forward<A>(a).maximum(std::forward<B>(b));
    case Neg: return -std::forward<A>(a);
    case Abs: return std::forward<A>(a).abs();
    case Relu: return std::forward<A>(a).relu();
    default: return std::forward<A>(a).square();
    }
}

/// An operand that broadcasts with `x`: often `x` itself, or a view of the same buffer.
inline Slot& partner(Machine& m, const Slot& x) {
    const auto fits = [&](const Slot& y) {
        const Ints shape = broadcast(x->shape, y->shape);
        return std::count(shape.begin(), shape.end(), -1) == 0;
    };
    if (!m.one_in(3)) return m.existing(fits);
    const Type type = m.any_type();
    return m.fresh(m.narrower(x->shape), type);
}

/// An operand that is moved may give its buffer to the result.
inline void elementwise(Machine& m) {
    const auto op = static_cast<Elementwise>(m.draw(Add, m.one_in(2) ? Mul : Square));
    Slot &first = m.operand(), &second = op >= Neg ? first : partner(m, first);
    const bool swaps = m.one_in(2);
    Slot &x = swaps ? second : first, &y = swaps ? first : second;
    Slot* const moved = m.one_in(2) ? nullptr : m.one_in(2) ? &x : &y;
    const auto named = [&](const Slot& slot, bool is_moved) { return Line(is_moved ? "move($)" : "$", {slot}); };
    const Line left = named(x, moved == &x), right = named(y, moved == &y && moved != &x);
    const auto call = [op, moved, moves_x = moved == &x](auto& a, auto& b) {
        return !moved ? called(op, a, b) : moves_x ? called(op, std::move(a), b) : called(op, a, std::move(b));
    };
    m.compute(x, y, op >= Neg ? Line("$($)", {name_of(op), left}) : Line("$($, $)", {name_of(op), left, right}),
              applied(op, *x, *y), call, moved);
}

inline void with_numbers(Machine& m) {
    Slot& x = m.operand();
    const Int n = m.draw(-3, 3);
    const Array difference = applied(Sub, {x->type == Bool ? I64 : x->type, {}, {{static_cast<double>(n)}}}, *x);
    m.compute(x, {"($ - $) / 2", {n, x}}, applied(Mul, difference, {F32, {}, {{0.5}}}),
              [=](auto& a) { return (n - a) / 2; });
}

inline void where(Machine& m) {
    Slot &x = m.operand(), &y = partner(m, x);
    const Array result = tabulate(common_type(*x, *y), broadcast(x->shape, y->shape), [&](const Ints& at) {
        return (*x)[at].value < (*y)[at].value ? (*x)[at] : (*y)[at];
    });
    m.compute(x, y, {"where($.lt($), $, $)", {x, y, x, y}}, result,
              [](auto& a, auto& b) { return nabla::where(a.lt(b), a, b); });
}

inline void reduce(Machine& m) {
    enum Kind { Sum, Mean, Product, Max, Min };
    const char* const names[] = {"sum", "mean", "product", "max", "min"};
    Slot& x = m.operand();
    const auto kind = m.one_in(3) ? Sum : static_cast<Kind>(m.draw(Sum, Min));
    const bool keeps = m.one_in(2);
    Ints axes, kept = x->shape, dropped;
    Int count = 1;
    for (Int axis = 0; axis < x->rank(); ++axis) {
        if (m.one_in(2)) {
            axes.push_back(m.either_way(axis, x->rank()));
            count *= std::exchange(kept[to_size(axis)], 1);
        } else {
            dropped.push_back(x->extent(axis));
        }
    }
    skip_if((kind == Product && count > 8) || (kind == Mean && (count & (count - 1)) != 0));
    skip_if(count == 0 && kind != Sum && kind != Product);
    const Type type = kind >= Max ? arithmetic(x->type) : kind == Mean && x->type != F64 ? F32 : summed(x->type);
    const double starts[] = {0, 0, 1, -1e9, 1e9};
    Array result = tabulate(type, kept, [&](const Ints&) { return Number{starts[kind]}; });
    for_positions(x->shape, [&](const Ints& at) {
        const Number& next = (*x)[at];
        Number& total = result[at];
        if (kind < Max) total = kind == Product ? total * next : total + next;
        else if (kind == Max ? next.value > total.value : next.value < total.value) total = next;
    });
    for (Number& total : result.numbers)
        if (kind == Mean) total = total * Number{1 / static_cast<double>(count)};
    if (!keeps) result.shape = dropped;
    m.compute(x, {"$.$($, $)", {x, names[kind], axes, keeps ? "true" : "false"}}, result, [=](auto& a) {
        if (kind >= Max) return kind == Max ? a.max(axes, keeps) : a.min(axes, keeps);
        return kind == Sum ? a.sum(axes, keeps) : kind == Mean ? a.mean(axes, keeps) : a.product(axes, keeps);
    });
}

inline void cumsum(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x);
    Array result = {summed(x->type), x->shape, x->numbers};
    for_positions(x->shape, [&](const Ints& at) {
        if (at[to_size(axis)] > 0) result[at] = result[at] + result[with(at, axis, at[to_size(axis)] - 1)];
    });
    m.compute(x, {"$.cumsum($)", {x, axis}}, result, [=](auto& a) { return a.cumsum(axis); });
}

inline void matmul(Machine& m) {
    Slot& first = m.operand();
    skip_if(first->rank() == 0);
    const bool is_left = m.one_in(2), is_matrix = first->rank() > 1;
    const Int depth = first->extent(is_left || !is_matrix ? -1 : -2);
    Ints shape = {depth};
    if (!m.one_in(5)) {
        shape = m.narrower({first->shape.begin(), first->shape.end() - (is_matrix ? 2 : 1)});
        if (shape.empty() && first->rank() <= 2 && m.one_in(4)) shape.push_back(m.any_extent(5));
        const Int other = m.one_in(3) ? first->extent(is_left && is_matrix ? -2 : -1) : m.any_extent();
        shape.insert(shape.end(), {is_left ? depth : other, is_left ? other : depth});
    }
    Slot& second = m.of_shape(shape, m.one_in(4) ? m.any_type() : first->type);
    Slot &x = is_left ? first : second, &y = is_left ? second : first;
    m.compute(x, y, {"$.matmul($)", {x, y}}, reference::matmul(*x, *y), [](auto& a, auto& b) { return a.matmul(b); });
}

/// Stable, also when descending.
inline void sort(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x), extent = x->extent(axis);
    const bool descending = m.one_in(2);
    skip_if(count_of(x->shape) * extent > 1'000'000);
    Array result = *x;
    for_positions(x->shape, [&](const Ints& at) {
        Int ahead = 0;
        for (Int k = 0; k < extent; ++k) {
            const double other = (*x)[with(at, axis, k)].value, own = (*x)[at].value;
            ahead += other == own ? k < at[to_size(axis)] : (other > own) == descending;
        }
        result[with(at, axis, ahead)] = (*x)[at];
    });
    m.compute(x, {"$.sort($, $).values", {x, axis, descending ? "true" : "false"}}, result,
              [=](auto& a) { return a.sort(axis, descending).values; });
}

/// take, gather or scatter_add. The indices stay in their slot, where later steps may write to them.
inline void indexing(Machine& m) {
    Slot& x = m.operand();
    const Int axis = m.any_axis(x), extent = x->extent(axis), kind = m.draw(0, 2);
    const Int length = extent == 0 ? 0 : m.any_extent();
    Ints shape = with(x->shape, axis, length);
    for (Int& own : shape)
        if (kind != 0 && m.one_in(6)) own /= 2;
    const Int lowest = m.one_in(3) ? -extent : 0;
    const Slot& indices = m.fresh(kind == 0 ? Ints{length} : shape, m.one_in(4) ? F32 : I64, lowest, extent - 1);
    const auto indexed = [&](const Ints& at) {
        const auto index = static_cast<Int>((*indices)[kind == 0 ? Ints{at[to_size(axis)]} : at].value);
        return with(at, axis, index < 0 ? index + extent : index);
    };
    const Tensor positions = indices.value();
    if (kind < 2)
        return m.compute(x, {"$.$($, $)", {x, kind == 0 ? "take" : "gather", indices, axis}},
                         picked(x, shape, [&](Ints& at) { at = indexed(at); }),
                         [=](auto& a) { return kind == 0 ? a.take(positions, axis) : a.gather(positions, axis); });
    Slot& y = m.of_shape(shape, m.any_type());
    Array result = {arithmetic(promoted(x->type, y->type)), x->shape, x->numbers};
    for_positions(shape, [&](const Ints& at) { result[indexed(at)] = result[indexed(at)] + (*y)[at]; });
    m.compute(x, y, {"$.scatter_add($, $, $)", {x, indices, y, axis}}, result,
              [=](auto& a, auto& b) { return a.scatter_add(positions, b, axis); });
}

} // namespace random_programs
