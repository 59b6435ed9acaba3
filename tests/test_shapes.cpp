// Views, pieces, indexing and joining.
#include "nablatensor.hpp"

#include "support.hpp"

#include <deque>

using namespace support;

namespace {

Tensor counting(const Shape& shape) { return Tensor::arange(0, shape.numel()).reshape(shape); }

/// Takes a random view, and works out by plain loops what it shows.
void take_view(Inputs& inputs, Tensor& view, Tensor& expected) {
    const Shape shape = view.shape();
    const Int axis = inputs.integer(0, shape.rank() - 1), other = inputs.integer(0, shape.rank() - 1);
    const Int start = inputs.integer(0, shape[axis] / 2), step = inputs.integer(1, 2);
    const auto from = [&](const Shape& target, auto source) {
        expected = tabulate(target, [&](const Dims& i) { return expected.at(source(i)); });
    };
    const auto swapped = [&](const Dims& i) { return i.with(axis, i[other]).with(other, i[axis]); };
    switch (inputs.integer(0, shape.rank() < 6 ? 3 : 2)) {
    case 0: view = view.transpose(axis, other); return from(swapped(shape), swapped);
    case 1:
        view = view.flip(axis);
        return from(shape, [&](const Dims& i) { return i.with(axis, shape[axis] - 1 - i[axis]); });
    case 2:
        view = view.slice(axis, start, shape[axis], step);
        return from(shape.with(axis, (shape[axis] - start + step - 1) / step),
                    [&](const Dims& i) { return i.with(axis, start + i[axis] * step); });
    default:
        view = view.unsqueeze(axis).broadcast_to(shape.inserted(axis, step));
        return from(shape.inserted(axis, step), [&](const Dims& i) { return i.without(axis); });
    }
}

} // namespace

TEST_CASE("any reshape of any chain of views keeps the elements in order") {
    Inputs inputs;
    for (int trial = 0; trial < 600; ++trial) {
        Tensor view = counting({inputs.integer(1, 4), inputs.integer(1, 6), inputs.integer(1, 6)});
        Tensor expected = view;
        for (Int steps = inputs.integer(1, 4); steps > 0; --steps) take_view(inputs, view, expected);
        CHECK_SAME(view, expected);

        Dims target;
        Int rest = view.numel();
        for (Int axes = inputs.integer(0, 4); axes > 0; --axes) {
            Int extent = inputs.integer(1, 6);
            while (rest % extent != 0) --extent;
            target.push_back(extent);
            rest /= extent;
        }
        target = target.inserted(inputs.integer(0, target.rank()), rest);
        INFO(text(view.shape(), " with strides ", view.strides(), " to ", target));
        CHECK_SAME(view.reshape(target), Tensor::from(expected.data<double>(), target));

        const Tensor addend = counting(view.shape());
        view += addend; // its only owner, so in place unless elements overlap
        CHECK_SAME(view, expected + addend);
    }
}

TEST_CASE("shape operations copy nothing where strides allow") {
    const Tensor x = Tensor::zeros({40, 50, 60});
    const std::size_t live = memory_stats().live;
    const Tensor views[] = {x.reshape(-1, 30),
                            x.transpose(0, 2).reshape(6, 10, 50, 40),
                            x.narrow(2, 5, 50).flatten(0, 1),
                            x.slice(2, 0, 60, 2).flatten(),
                            x.permute({2, 0, 1}).unsqueeze(1).squeeze(),
                            x.flip(1).broadcast_to({9, 40, 50, 60}),
                            x[3],
                            x.diagonal(),
                            x.split(25, 1)[1]};
    CHECK(memory_stats().live - live <= 512 * std::size(views));
}

TEST_CASE("the shapes that shape operations give") {
    const Tensor x = counting({2, 1, 3});
    CHECK(reshape(x, {3, -1}).shape() == Shape{3, 2});
    CHECK(reshape(x, -1, 1, 2).shape() == Shape{3, 1, 2});
    CHECK(tensor({5}).reshape({}).shape() == Shape{});
    CHECK(Tensor::zeros({0, 4}).reshape(2, -1).shape() == Shape{2, 0});
    CHECK(flatten(x, 1).shape() == Shape{2, 3});
    CHECK(tensor(5).flatten().shape() == Shape{1});
    CHECK((squeeze(x).shape() == Shape{2, 3} && squeeze(x, -2).shape() == Shape{2, 3}));
    CHECK(unsqueeze(x, -1).shape() == Shape{2, 1, 3, 1});
    CHECK((transpose(x).shape() == Shape{2, 3, 1} && transpose(x, 0, 1).shape() == Shape{1, 2, 3}));
    CHECK_SAME(permute(x, {-1, 0, 1}), tensor({{{0}, {3}}, {{1}, {4}}, {{2}, {5}}}));
    CHECK_SAME(flip(Tensor::zeros({0, 2}), 0), Tensor::zeros({0, 2}));
    CHECK_SAME(broadcast_to(tensor({1, 2}), {2, 2}), tensor({{1, 2}, {1, 2}}));
    const auto [a, b] = broadcast_tensors(tensor({{1}, {2}}), Var::leaf(tensor({3, 4})));
    CHECK_SAME(a, tensor({{1, 1}, {2, 2}}));
    CHECK_SAME(b, tensor({{3, 4}, {3, 4}}));

    CHECK_ERROR(ShapeError, x.reshape(4, 2), "reshape", "(4, 2)", "(2, 1, 3)");
    CHECK_ERROR(ShapeError, x.reshape(4, -1), "reshape", "(4, -1)", "(2, 1, 3)");
    CHECK_ERROR(ShapeError, x.reshape(-1, -1), "reshape", "(-1, -1)");
    CHECK_ERROR(ShapeError, x.reshape(-2, -3), "reshape", "negative");
    CHECK_ERROR(ShapeError, x.reshape(Int{1} << 62, 4, -1), "reshape", "overflows");
    CHECK_ERROR(ShapeError, Tensor::zeros({0}).reshape(0, -1), "reshape", "(0, -1)");
    CHECK_ERROR(ShapeError, x.flatten(2, 1), "flatten", "(2, 1, 3)");
    CHECK_SAME(x.squeeze(0), x);
    CHECK_ERROR(ShapeError, x.squeeze(3), "squeeze", "axis 3", "(2, 1, 3)");
    CHECK_ERROR(ShapeError, x.unsqueeze(4), "unsqueeze", "axis 4");
    CHECK_ERROR(ShapeError, x.reshape(x.shape().padded(8)).unsqueeze(0), "unsqueeze", "8 axes");
    CHECK_ERROR(ShapeError, tensor({1, 2}).transpose(), "transpose", "(2)");
    CHECK_ERROR(ShapeError, x.permute({0, 1}), "permute", "(0, 1)", "(2, 1, 3)");
    CHECK_ERROR(ShapeError, x.permute({0, 1, 1}), "permute", "twice");
    CHECK_ERROR(ShapeError, x.broadcast_to({2, 3}), "broadcast_to", "(2, 1, 3)", "(2, 3)");
    CHECK_ERROR(ShapeError, x.flip(3), "flip", "axis 3");
    CHECK_ERROR(ShapeError, broadcast_tensors(x, tensor({1, 2})), "broadcast_tensors", "(2, 1, 3)", "(2)");
    CHECK_ERROR(Error, Tensor().reshape(1, 1), "reshape", "undefined");
}

TEST_CASE("slices, pads and splits") {
    const Tensor x = counting({5});
    CHECK_SAME(narrow(x, 0, -3, 2), tensor({2, 3}));
    CHECK_SAME(x.narrow(0, 5, 0), tensor({}));
    CHECK_SAME(x.slice(0, -100, 100, 2), tensor({0, 2, 4}));
    CHECK_SAME(x.slice(0, 1, -1), tensor({1, 2, 3}));
    CHECK_SAME(x.slice(0, 3, 1), tensor({}));
    CHECK_SAME(x.slice(0, INT64_MIN, INT64_MAX, INT64_MAX), tensor({0}));
    CHECK_SAME(x[-1], tensor(4));
    CHECK_SAME(slice_axis0(counting({3, 2}), 1), tensor({2, 3}));
    CHECK_SAME(pad(counting({2, 1}), 1, 1, 2, -inf), tensor({{-inf, 0, -inf, -inf}, {-inf, 1, -inf, -inf}}));
    CHECK_SAME(x.pad(0, -3, 1), tensor({3, 4, 0}));
    const List<Tensor> pieces = split(x, 2, 0);
    REQUIRE(pieces.size() == 3);
    CHECK_SAME(pieces[1], tensor({2, 3}));
    CHECK_SAME(pieces[2], tensor({4}));

    CHECK_ERROR(ShapeError, x.narrow(0, 4, 2), "narrow", "(5)");
    CHECK_ERROR(ShapeError, x.narrow(0, 1, INT64_MAX), "narrow", "(5)");
    CHECK_ERROR(ShapeError, x.narrow(0, 1, -1), "narrow", "(5)");
    CHECK_ERROR(ShapeError, x.slice(0, 0, 5, 0), "slice", "step");
    CHECK_ERROR(ShapeError, x[5], "index 5", "(5)");
    CHECK_ERROR(ShapeError, x[0][0], "operator[]", "()");
    CHECK_ERROR(ShapeError, x.pad(0, INT64_MAX, INT64_MAX), "pad", "overflows");
    CHECK_ERROR(ShapeError, x.pad(0, -3, -3), "pad", "(5)");
    CHECK_ERROR(ShapeError, x.split(0, 0), "split", "(5)");
}

TEST_CASE("windows that overlap are views, and a write to one changes no other") {
    const Tensor expected = tensor({{0, 1, 2}, {1, 2, 3}});
    Tensor windows = counting({4}).unfold(0, 3, 1); // the only owner of its buffer
    CHECK(windows.strides() == Strides{1, 1});
    windows += 10;
    CHECK_SAME(windows, expected + 10);
    Tensor part = counting({5}).unfold(0, 3, 1).narrow(0, 0, 2);
    part.set({0, 1}, 7);
    CHECK_SAME(part, tensor({{0, 7, 2}, {1, 2, 3}}));
    Var leaf = Var::leaf(counting({4}).unfold(0, 3, 1));
    leaf.sum().backward();
    optim::SGD({leaf}, 1).step();
    CHECK_SAME(leaf, expected - 1);
    CHECK_SAME(tensor(5).unfold(0, 1, 1), tensor({5}));
    CHECK_SAME(counting({3}).unfold(0, 2, INT64_MAX), tensor({{0, 1}}));
    CHECK_ERROR(ShapeError, expected.unfold(1, 4, 1), "unfold", "size 4", "(2, 3)");
    CHECK_ERROR(ShapeError, expected.unfold(1, 2, 0), "unfold", "step");
}

TEST_CASE("the gradient of many overlapping windows loses no digits") {
    const Var x = Var::leaf(Tensor::zeros({9000}));
    const Var windows = x.unfold(0, 4500, 1);
    windows.backward(tensor(0.1).broadcast_to(windows.shape()));
    CHECK_CLOSE(x.grad().slice(0, 0, 9000, 1500), tensor({0.1, 150.1, 300.1, 450.0, 300.0, 150.0}), 2e-7);
}

TEST_CASE("the gradients of many pieces are gathered in one buffer") {
    const Var w = Var::leaf(Tensor::zeros({300, 1000}));
    for (const List<Var>& pieces : {w.unbind(), w.chunk(300), w.split(std::vector<int>(300, 1))}) {
        // A tensor of the whole size for each piece would need a second buffer beside the first.
        const Var total = nabla::stack(pieces);
        std::vector<char> memory(300 * 1000 * sizeof(float) * 3 / 2);
        Arena arena(memory.data(), memory.size());
        const Arena::Use use(arena);
        for (const bool create_graph : {false, true})
            CHECK(grad(total.sum(), {w}, create_graph)[0].at({299, 999}) == 1);
    }
    CHECK_DERIVATIVES(x[0] * x[1] * x(2, Slice({}, {}, -1)) * x[0], counting({3, 2}).f64());
}

TEST_CASE("repetitions are copies, even where a view would do") {
    float samples[] = {1, 2};
    const Tensor live = Tensor::wrap(samples, {1, 2});
    const Tensor copies[] = {live.roll(2, 1),
                             live.roll(0),
                             live.tile({1}),
                             live.tile({3, 1}),
                             live.repeat_interleave(1),
                             live.repeat_interleave(3, 0)};
    samples[0] = 7;
    for (const Tensor& copy : copies) CHECK(*copy.data<float>() == 1);
}

TEST_CASE("splits, repeats and rolls at their edges") {
    const Tensor x = counting({2, 3}), line = counting({4});
    CHECK((line.split({4}).size() == 1 && line.chunk(3).size() == 2 && Tensor::zeros({0}).chunk(3).size() == 3));
    CHECK(counting({9}).split({1, 1, 1, 1, 1, 1, 1, 1, 1}).size() == 9);
    CHECK(Tensor::zeros({0, 6}).unflatten(1, {-1, 2}).shape() == Shape{0, 3, 2});
    CHECK(x.reshape(x.shape().padded(8)).tile({2, 1, 1, 1, 1, 1, 2, 2}).shape() == Shape{2, 1, 1, 1, 1, 1, 4, 6});
    CHECK_SAME(repeat_interleave(x.narrow(1, 0, 1), 2), tensor({0, 0, 3, 3}));
    CHECK_SAME(repeat_interleave(tensor({{5}, {6}}), tensor({1, 2}, I64)), tensor({5, 6, 6}));
    CHECK_SAME(x.repeat_interleave(tensor(0), 1), Tensor::zeros({2, 0}));
    CHECK_SAME(line.roll(INT64_MIN + 1, 0), tensor({3, 0, 1, 2}));
    CHECK_SAME(flip(x, std::vector<int>{0, 1}), flip(flip(x, {0}), 1));
    CHECK_SAME(x.diagonal(INT64_MIN), tensor({}));
    CHECK_SAME(line.pad(0, -1, 2, PadMode::Circular), tensor({1, 2, 3, 1, 2}));
    CHECK_SAME(line.pad(0, -2, 3, PadMode::Reflect), tensor({2, 3, 2, 1, 0}));
    CHECK_SAME(line.pad(0, 1, 0, PadMode::Constant), tensor({0, 0, 1, 2, 3}));

    CHECK_ERROR(ShapeError, x.select(1, 3), "select", "index 3", "(2, 3)");
    CHECK_ERROR(ShapeError, x.split({1, 1}, 1), "split", "add up to 2");
    CHECK_ERROR(ShapeError, x.split({1, INT64_MAX}, 1), "split", "more than");
    CHECK_ERROR(ShapeError, x.split({4, -1}, 1), "split");
    CHECK_ERROR(ShapeError, x.chunk(0), "chunk", "positive");
    CHECK_ERROR(ShapeError, tensor(1).unbind(), "unbind", "axis 0");
    CHECK_ERROR(ShapeError, x.unflatten(1, {2, 2}), "unflatten", "(2, 2)");
    CHECK_ERROR(ShapeError, x.flip({0, -2}), "flip", "twice");
    CHECK_ERROR(ShapeError, x.diagonal(0, 1, -1), "diagonal", "two axes");
    CHECK_ERROR(ShapeError, line.diag_embed(INT64_MIN), "diag_embed", "overflows");
    CHECK_ERROR(ShapeError, x.tile({-1}), "tile", "-1");
    CHECK_ERROR(ShapeError, x.tile({INT64_MAX}), "tile", "overflows");
    CHECK_ERROR(ShapeError, x.repeat_interleave(tensor({1, 2}), 1), "repeat_interleave", "each of the 3");
    CHECK_ERROR(ShapeError, x.repeat_interleave(tensor({1, -2}), 0), "repeat_interleave", "position 1");
    CHECK_ERROR(ShapeError, x.repeat_interleave(tensor({1e30, 1}), 0), "repeat_interleave", "2^52");
    CHECK_ERROR(ShapeError, x.roll({1, 2}, {0}), "roll", "one shift");
    CHECK_ERROR(ShapeError, line.pad(0, 4, 0, PadMode::Reflect), "pad", "at most 3");
    CHECK_ERROR(ShapeError, line.pad(0, 0, 5, PadMode::Circular), "pad", "at most 4");
    CHECK_ERROR(ShapeError, tensor({}).pad(0, 1, 0, PadMode::Replicate), "pad", "at most 0");
}

TEST_CASE("triangles and diagonals") {
    const Tensor x = counting({2, 3, 4});
    for (const Tensor& whole : {x.tril(INT64_MAX), x.triu(INT64_MIN)}) CHECK_SAME(whole, x);
    for (const Tensor& nothing : {x.tril(INT64_MIN), x.triu(INT64_MAX)}) CHECK_SAME(nothing, x.zeros_like());
    CHECK_SAME(tensor({{1, not_a_number}, {inf, 2}}).tril(), tensor({{1, 0}, {inf, 2}}));
    CHECK_ERROR(ShapeError, tensor({1}).tril(), "tril", "(1)");
    CHECK_ERROR(ShapeError, tensor({1}).trace(), "trace", "(1)");
    CHECK_ERROR(ShapeError, tensor(1).diag_embed(), "diag_embed", "()");
}

TEST_CASE("take, gather and scatter_add of long rows, with indices of their own dtype") {
    Inputs inputs;
    const Shape shape{3, 40, 33};
    for (int axis = 0; axis < 3; ++axis) {
        const DType dtype = axis == 0 ? F32 : axis == 1 ? F64 : I32;
        const Tensor x = inputs.whole(shape, dtype, -99, 99);
        const Int extent = shape[axis];
        const Tensor picks = inputs.whole({2, 3}, dtype, -extent, extent - 1);
        const Tensor taken = tabulate(shape.with(axis, 3).inserted(axis, 2), [&](const Dims& i) {
            return x.at(i.without(axis).with(axis, static_cast<Int>(picks.at({i[axis], i[axis + 1]}))));
        });
        const Tensor indices = inputs.whole(shape.with((axis + 1) % 3, 2).with(axis, 7), I64, -extent, extent - 1);
        const auto target = [&](const Dims& i) { return i.with(axis, static_cast<Int>(indices.at(i))); };
        const Tensor gathered = tabulate(indices.shape(), [&](const Dims& i) { return x.at(target(i)); });
        const Tensor values = inputs.whole(shape.with(axis, 8), dtype);
        Tensor scattered = x;
        for_positions(indices.shape(),
                      [&](const Dims& i) { scattered.set(target(i), scattered.at(target(i)) + values.at(i)); });
        for (std::size_t layout = 0; layout < 4; ++layout) {
            const Tensor y = layouts(x)[layout], at = layouts(indices)[3 - layout];
            CHECK_SAME(take(y, layouts(picks)[layout], axis), taken);
            CHECK_SAME(gather(y, at, axis), gathered);
            CHECK_SAME(scatter_add(y, at, layouts(values)[layout], axis), scattered);
            CHECK_SAME(y, x);
        }
    }
    const Tensor table = counting({300, 301}), rows = inputs.whole({290}, I64, 0, 299);
    CHECK_SAME(table.take(rows, 0),
               tabulate({290, 301}, [&](const Dims& i) { return rows.at(i[0]) * 301 + static_cast<double>(i[1]); }));
}

TEST_CASE("indices are checked") {
    const Tensor x = counting({2, 3});
    CHECK_SAME(x.take(tensor(1, U8), 1), tensor({1, 4}));
    CHECK_SAME(x.take(tensor({}), 0), Tensor::zeros({0, 3}));
    CHECK_SAME(one_hot(tensor({2, 0}), 3), tensor({{0, 0, 1}, {1, 0, 0}}));
    CHECK_ERROR(ShapeError, x.take(tensor({0, 2}), 0), "take", "index 2", "(2, 3)");
    CHECK_ERROR(ShapeError, x.take(tensor({-4}), 1), "take", "index -4");
    CHECK_ERROR(ShapeError, x.take(tensor({inf}), 1), "take", "out of range");
    CHECK_ERROR(ShapeError, Tensor::zeros({0}).take(tensor({0}), 0), "take", "(0)");
    CHECK_ERROR(DTypeError, x.take(tensor({0.5}), 0), "take", "whole");
    CHECK_ERROR(DTypeError, x.take(tensor({not_a_number}), 0), "take", "whole");
    CHECK_ERROR(DTypeError, x.take(tensor({1}, Bool), 0), "take", "Bool");
    CHECK_ERROR(ShapeError, x.gather(tensor({0}), 0), "gather", "(2, 3)", "(1)");
    CHECK_ERROR(ShapeError, x.gather(Tensor::zeros({3, 1}), 1), "gather", "(2, 3)", "(3, 1)");
    CHECK_ERROR(ShapeError, x.scatter_add(tensor({{0, 3}}), x, 1), "scatter_add", "index 3");
    CHECK_ERROR(ShapeError, x.scatter_add(tensor({{0, 1}}), tensor({{1}}), 1), "scatter_add", "(1, 2)", "(1, 1)");
    CHECK_ERROR(ShapeError, tensor({3}).one_hot(3), "one_hot", "class 3");
    CHECK_ERROR(ShapeError, tensor({-1}).one_hot(3), "one_hot", "class -1");
    CHECK_SAME(x, tensor({{0, 1, 2}, {3, 4, 5}}));
}

TEST_CASE("concat and stack") {
    const Tensor a = tensor({{1, 2}, {3, 4}}), b = tensor({{5}, {6}}, F64);
    CHECK_SAME(concat({a.transpose(), Tensor::zeros({2, 0}), b}, -1), tensor({{1, 3, 5}, {2, 4, 6}}));
    CHECK(concat({a, b}, 1).dtype() == F64);
    CHECK_SAME(concat({tensor(1), tensor({2, 3})}, 0), tensor({1, 2, 3}));
    CHECK_SAME(concat({tensor({-1}, I8), tensor({200}, U8)}, 0), tensor({-1, 200}));
    CHECK_SAME(concat(a.split(1, 1), 1), a);
    CHECK_SAME(stack({a[0], a[1]}, -1), a.transpose());
    CHECK_SAME(stack(std::vector<Tensor>{tensor(1), tensor(2)}, 0), tensor({1, 2}));
    CHECK_SAME(stack_axis0({a[0], Var::leaf(a[1])}), a);
    CHECK_SAME(stack_axis0(std::vector<Var>{a[0], a[1]}), a);
    const List<Tensor> pieces = counting({1000}).split(1);
    CHECK_SAME(concat(std::deque<Tensor>(pieces.begin(), pieces.end())), counting({1000})); // not one run of memory

    CHECK_ERROR(ShapeError, concat({a, b}, 0), "concat", "(2, 2)", "(2, 1)");
    CHECK_ERROR(ShapeError, concat({a, a[0]}, 0), "concat", "(2, 2)", "(2)");
    CHECK_ERROR(ShapeError, concat({a, a}, 2), "concat", "axis 2");
    CHECK_ERROR(ShapeError, concat(std::vector<Tensor>{}, 0), "concat");
    CHECK_ERROR(ShapeError, stack({a, b}, 0), "stack", "(2, 2)", "(2, 1)");
    CHECK_ERROR(Error, stack({a, Tensor()}, 0), "stack", "undefined");
    const Tensor huge = tensor(1).broadcast_to({Int{1} << 62});
    CHECK_ERROR(ShapeError, concat({huge, huge}, 0), "concat", "overflows");
}

TEST_CASE("a repeated index gets the sum of its gradients") {
    const Var x = Var::leaf(tensor({1, 2}, F64));
    x.take(tensor({0, 0}), 0).backward(tensor({0.2, 0.3}, F64));
    CHECK_SAME(x.grad(), tensor({0.5, 0}));
}

TEST_CASE("the gradient of a piece is not added into a gradient that someone holds") {
    const Var x = Var::leaf(tensor({1, 2}));
    const Tensor seed = tensor({10, 20});
    const Var first = x[0], taken = x.take(tensor({1, 1}), 0);
    const Var y = first + taken + x;
    y.backward(seed);
    CHECK_SAME(x.grad(), tensor({40, 50}));
    for (const Tensor& held : {seed, y.grad(), taken.grad()}) CHECK_SAME(held, tensor({10, 20}));
}
