// x(...), x[...], set, masks and scatters at their edges. Expected shapes and values are NumPy's or PyTorch's.
#include "nablatensor.hpp"

#include "support.hpp"

namespace indexing_tests {

using namespace support;

Tensor numbered(const Shape& shape) { return Tensor::arange(shape.numel()).reshape(shape); }
Tensor longs(const detail::Literal& values) { return tensor(values, I64); }

/// Whether `set` compiles for an expression of this type.
template <class X, class = void>
constexpr bool can_set = false;
template <class X>
constexpr bool can_set<X, decltype(std::declval<X>().set({0}, 1))> = true;

static_assert(!std::is_constructible_v<Slice, int> && !std::is_constructible_v<Slice, double, int>);
static_assert(std::is_invocable_v<Tensor, int, Slice> && !std::is_invocable_v<Tensor, double>);
static_assert(!std::is_invocable_v<Tensor, bool> && !std::is_invocable_v<Tensor>);
static_assert(!std::is_convertible_v<Tensor, bool> && !std::is_convertible_v<Var, bool>);
static_assert(!std::is_assignable_v<decltype(Tensor()(0)), Tensor> && !std::is_assignable_v<decltype(Var()(0)), Var>);
static_assert(!std::is_convertible_v<Tensor, nn::Sequential> && !std::is_convertible_v<Var, nn::Sequential>);
static_assert(can_set<Var&> && !can_set<const Var&> && !can_set<decltype(Var()[0])>);

TEST_CASE("slices follow Python's, and are views") {
    const Tensor x = numbered({6});
    const std::pair<Slice, Tensor> cases[] = {{Slice(), x},
                                              {Slice(2, -1), tensor({2, 3, 4})},
                                              {Slice(-99, 99, 4), tensor({0, 4})},
                                              {Slice({}, -4), tensor({0, 1})},
                                              {Slice(4, {}, {}), tensor({4, 5})},
                                              {Slice(4, 2), tensor({})},
                                              {Slice({}, {}, -2), tensor({5, 3, 1})},
                                              {Slice(99, -99, -5), tensor({5, 0})},
                                              {Slice(3, 0, -1), tensor({3, 2, 1})},
                                              {Slice({}, -1, -1), tensor({})},
                                              {Slice(-7, {}, -1), tensor({})},
                                              {Slice(INT64_MIN, UINT64_MAX, INT64_MAX), tensor({0})},
                                              {Slice(INT64_MAX, INT64_MIN, INT64_MIN), tensor({5})}};
    for (const auto& item : cases) CHECK_SAME(x[item.first], item.second);
    CHECK_SAME(tensor({})(Slice({}, {}, -1)), tensor({}));
    CHECK(tensor(3)(new_axis, ellipsis, new_axis).shape() == Shape{1, 1});
    const Tensor m = numbered({3, 4}), tail = m(-1, Slice(1, {}));
    CHECK(tail.data<float>() == m.data<float>() + 9);
}

TEST_CASE("the axes of index tensors stand where they do, or first if they stand apart") {
    const Tensor x = numbered({2, 3, 4, 5}), i = longs({{1}, {0}}), j = longs({0, -1, 2, 1, 1, 1});
    const Slice all;
    CHECK(x(all, i, j).shape() == Shape{2, 2, 6, 5});
    CHECK(x(all, i, all, j).shape() == Shape{2, 6, 2, 4});
    CHECK(x(all, 1, j).shape() == Shape{2, 6, 5});
    CHECK(x(1, all, j).shape() == Shape{6, 3, 5}); // PyTorch gives (3, 6, 5)
    CHECK(x(all, j, new_axis, 0).shape() == Shape{6, 2, 1, 5});
    CHECK(x(all, all, j, ellipsis, 0).shape() == Shape{6, 2, 3});
    CHECK(x(new_axis, ellipsis, j).shape() == Shape{1, 2, 3, 4, 6});
    CHECK(x(all, tensor(true, Bool)).shape() == Shape{2, 1, 3, 4, 5});
    CHECK_SAME(x(1, Slice({}, {}, -2), longs({3, 0}), -1), tensor({{119, 79}, {104, 64}}));
    const Tensor mask = tensor({{0, 0, 1}, {1, 0, 0}}, Bool);
    CHECK_SAME(x(mask, 0, Var(longs({{0}, {4}}))), tensor({{40, 60}, {44, 64}}));
    CHECK_SAME(x.flip(0).flip(3)(longs({0, 1}), 0, 0, tensor({0, 1}, U8)), tensor({64, 3}));
}

TEST_CASE("an error names the call as it was written") {
    const Tensor x = numbered({2, 3});
    CHECK_ERROR(ShapeError, x[2], "operator[]: index 2", "(2, 3)");
    CHECK_ERROR(ShapeError, x(0, -4), "operator(): index -4", "axis 1");
    CHECK_ERROR(ShapeError, x(0, longs({3})), "operator(): index 3", "axis 1");
    CHECK_ERROR(ShapeError, x(Slice(), longs({3})), "operator(): index 3", "axis 1");
    CHECK_ERROR(ShapeError, x(Slice(0, 0), longs({3})), "operator(): index 3", "axis 1");
    CHECK_ERROR(ShapeError, x(0, 0, 0), "operator()", "too many", "rank 3");
    CHECK_ERROR(ShapeError, x(ellipsis, ellipsis), "one ellipsis");
    CHECK_ERROR(ShapeError, x[Slice(0, 1, 0)], "operator[]", "step");
    CHECK_ERROR(ShapeError, x[Tensor::ones({3}, Bool)], "operator[]", "mask", "axis 0");
    CHECK_ERROR(ShapeError, x(longs({0, 1}), longs({0, 1, 2})), "operator()", "(2) and (3)");
    CHECK_ERROR(DTypeError, x[tensor({0.5})], "operator[]", "whole");
    CHECK_ERROR(Error, x[Tensor()], "operator[]", "undefined");
    CHECK_ERROR(ShapeError, x.size(2), "size", "axis 2");
    CHECK_ERROR(ShapeError, static_cast<bool>(x), "one element", "any()");
    CHECK_ERROR(ShapeError, end(tensor(1)), "range-for");
    CHECK_ERROR(DTypeError, x.masked_fill(x, 0), "masked_fill", "Bool");
    CHECK_ERROR(DTypeError, x.masked_select(x), "masked_select", "Bool");
    CHECK_ERROR(DTypeError, x.dtype(U8).masked_fill(x > 0, 300), "masked_fill", "300");
}

TEST_CASE("the kernels check I64 indices themselves, in every tile") {
    const Threads threads(2);
    for (const Int bad : {Int{70}, Int{-71}, INT64_MAX, INT64_MIN}) {
        Tensor indices = Tensor::full({3000}, -70, I64);
        indices.set({2900}, bad);
        const std::string name = text("index ", bad);
        for (const Int width : {1, 3, 40}) {
            const Tensor x = numbered({70, width}), spread = indices.unsqueeze(1).broadcast_to({3000, width});
            CHECK_ERROR(ShapeError, x.take(indices), "take", name.c_str());
            CHECK_ERROR(ShapeError, x.gather(spread.clone(), 0), "gather", name.c_str());
            CHECK_ERROR(ShapeError, x.scatter(spread, 1, 0), "scatter", name.c_str());
            CHECK_ERROR(ShapeError, x.scatter_add(spread, spread.f32(), 0), "scatter_add", name.c_str());
        }
    }
    CHECK_ERROR(ShapeError, Tensor::zeros({2, 0}).take(longs({2})), "take", "index 2");
}

TEST_CASE("set broadcasts and converts, and the last of repeated indices stays") {
    Tensor x = Tensor::zeros({2, 3}, I32);
    x.set({1}, 7);
    x.set({0, 0}, tensor({2.9})); // as a sum over everything, it has shape (1)
    x.set({Slice(), longs({2, 1, -1})}, tensor({4, 5, 6}));
    CHECK_SAME(x, tensor({{2, 5, 6}, {7, 5, 6}}));
    x.set({x == 5}, tensor({8, 9}));
    x.set({Slice(), tensor({1, 0, 0}, Bool)}, -1);
    x.set({x > 99}, tensor({}));
    CHECK_SAME(x, tensor({{-1, 8, 6}, {-1, 9, 6}}));
    CHECK(x.dtype() == I32);

    const Tensor before = x.clone();
    CHECK_ERROR(ShapeError, x.set({longs({0, 2})}, 1), "set", "index 2");
    CHECK_ERROR(ShapeError, x.set({2}, 1), "set", "index 2");
    CHECK_ERROR(ShapeError, x.set({0, 0, 0}, 1), "set", "(2, 3)");
    CHECK_ERROR(ShapeError, x.set({0}, tensor({1, 2})), "set", "(2)", "(3)");
    CHECK_ERROR(ShapeError, x.set({x > 7}, tensor({1, 2, 3})), "set", "(3)", "(2)");
    CHECK_ERROR(Error, x.set({0}, Tensor()), "set", "undefined");
    CHECK_SAME(x, before);
}

TEST_CASE("set writes in place, reads its operands first, and never shows through another handle") {
    Tensor x = longs({2, 0, 1, 3}).clone();
    const Int* const address = x.data<Int>();
    x.set({Slice({}, {}, -1)}, x);
    CHECK_SAME(x, tensor({3, 1, 0, 2}));
    x.set({longs({3, 1, 0, 2})}, longs({0, 1, 2, 3}));
    CHECK_SAME(x, tensor({2, 1, 3, 0}));
    x.set({Slice(1, {})}, x[Slice({}, -1)]);
    x.set({x == 1}, 5);
    x.set({new_axis, x == 3}, 6);
    CHECK_SAME(x, tensor({2, 2, 5, 6}));
    CHECK(x.data<Int>() == address);
    x.set({Slice({}, {}, -1)}, Tensor::wrap(address, {4}));
    CHECK_SAME(x, tensor({6, 5, 2, 2}));

    const Tensor part = x[Slice(0, 2)];
    x.set({longs({0})}, 0);
    Tensor order = longs({1, 2, 0});
    order.set({order}, longs({0, 1, 2}));
    CHECK_SAME(order, tensor({2, 0, 1}));
    CHECK_SAME(part, tensor({6, 5}));
    Tensor repeated = tensor({1}).broadcast_to({2, 2}), flags = tensor({1, 0}, Bool);
    repeated.set({0}, 3);
    flags.set({flags}, false);
    CHECK_SAME(repeated, tensor({{3, 3}, {1, 1}}));
    CHECK_SAME(flags, tensor({0, 0}));
}

TEST_CASE("set on a Var is recorded, or writes a leaf as += does") {
    Var w = Var::leaf(tensor({1, 2, 3}));
    const Var other_handle = w, v = Var::leaf(tensor({10, 20, 30}));
    CHECK_ERROR(Error, w.set({0}, 0), "set", "NoGrad", "clone()");
    Var y = w * 2;
    y.set({longs({0, 0, 2})}, v);
    y.backward(tensor({1, 2, 3}));
    CHECK_SAME(w.grad(), tensor({0, 4, 0}));
    CHECK_SAME(v.grad(), tensor({0, 1, 3}));

    Var result = w * 2, collected = Var::constant(Tensor::zeros({2})), whole = Tensor::zeros({2}, I32);
    collected.set({1}, w.sum());
    CHECK(collected.requires_grad());
    CHECK_ERROR(DTypeError, whole.set({0}, w[0]), "set", "gradient", "I32");
    const NoGrad no_grad;
    CHECK_ERROR(Error, result.set({0}, 0), "set", "graph");
    w.set({w > 2}, 0);
    w.set({0}, w[1]);
    CHECK_SAME(other_handle, tensor({2, 2, 0}));
    CHECK((w.is_leaf() && w.requires_grad()));
}

TEST_CASE("a recorded set writes in place, unless the graph or a handle still has the old value") {
    const Var w = Var::leaf(numbered({3, 20}));
    Var y = w * 1;
    const float* const address = y.data<float>();
    y.set({0}, w[1] * 2);
    y.set({longs({1})}, 5);
    CHECK_ERROR(ShapeError, y.set({longs({0, 3})}, w[0]), "set", "index 3");
    CHECK(y.data<float>() == address);
    const Var squares = y.square().sum(), before = y;
    y.set({Slice(), 0}, -1);
    CHECK_SAME(before(Slice(), 0), tensor({40, 5, 40}));
    (squares + y.sum()).backward();
    CHECK_SAME(w.grad()(Slice(), Slice(0, 2)), tensor({{0, 0}, {160, 170}, {80, 83}}));
}

TEST_CASE("masks that are long, sparse or hold other bytes than 1") {
    Inputs inputs;
    for (const Shape& shape : {Shape{1500}, Shape{700, 2}, Shape{3, 1, 555}})
        for (const Int rarity : {0, 1, 60}) {
            std::vector<std::uint8_t> bytes;
            std::vector<std::vector<Int>> positions;
            std::vector<std::size_t> numbers;
            for_positions(shape, [&](const Dims& i) {
                bytes.push_back(inputs.integer(0, rarity) == 0 ? 128 : 0);
                if (bytes.back() == 0) return;
                positions.emplace_back(i.begin(), i.end());
                numbers.push_back(bytes.size() - 1);
            });
            const Tensor mask = Tensor::wrap(reinterpret_cast<const bool*>(bytes.data()), shape);
            CHECK_SAME(mask.nonzero(), tensor(positions));
            for (const Tensor& x : layouts(numbered(shape))) CHECK_SAME(x[mask], tensor(numbers));
        }
    CHECK_SAME(tensor({0, not_a_number, -0.0, 1e-300}, F64).nonzero(), tensor({{1}, {3}}));
}

TEST_CASE("scatter_reduce shares the gradient of a tie, and differentiates products of zeros") {
    const Tensor indices = longs({0, 0, -3, 1});
    const auto gradients = [&](const Tensor& base, const Tensor& values, ScatterMode mode, bool include_self) {
        const Var x = Var::leaf(base), v = Var::leaf(values);
        return concat(grad(x.scatter_reduce(indices, v, 0, mode, include_self).sum() * 6, {x, v}));
    };
    const Tensor base = tensor({2, 9, not_a_number}), values = tensor({2, 1, 2, not_a_number});
    CHECK_SAME(base.scatter_reduce(indices, values, 0, ScatterMode::Min), tensor({1, not_a_number, not_a_number}));
    CHECK_SAME(gradients(base, values, ScatterMode::Max, true), tensor({2, 0, 6, 2, 0, 2, 6}));
    CHECK_SAME(gradients(base, values, ScatterMode::Max, false), tensor({0, 0, 6, 3, 0, 3, 6}));
    CHECK_SAME(gradients(tensor({2, 0, 1}), tensor({3, 0, 5, 4}), ScatterMode::Product, true),
               tensor({0, 24, 6, 0, 180, 0, 0}));
    const auto product = [&](const Var& v) {
        return Tensor::ones({3}).scatter_reduce(indices, v, 0, ScatterMode::Product)[0];
    };
    CHECK_SAME(hessian(product, tensor({0, 0, 5, 4}))[0], tensor({0, 5, 0, 0}));
}

TEST_CASE("if, range-for and size") {
    CHECK((tensor({{2}}) && !static_cast<bool>(Var(tensor(0))) && tensor(not_a_number)));
    const Var x = Var::leaf(numbered({3, 2}));
    CHECK((x.size(0) == 3 && x.size(-1) == 2));
    Var total = tensor({0, 0});
    for (const auto& row : x * 1) total = total * 2 + row;
    CHECK_SAME(total, tensor({8, 15}));
    CHECK_SAME(grad(total.sum(), {x})[0], tensor({{4, 4}, {2, 2}, {1, 1}}));
    const Tensor none = Tensor::zeros({0, 2});
    CHECK(begin(none) == end(none));
}

TEST_CASE("tensors from vectors, ranges from 0, and grids") {
    using Rows = std::vector<std::vector<int>>;
    CHECK_SAME(tensor(Rows{{1, 2}, {3, 4}}), tensor({{1, 2}, {3, 4}}));
    CHECK((tensor(Rows{{1}}).dtype() == F32 && tensor(Rows{}).shape() == Shape{0, 0}));
    CHECK(tensor(std::vector<Int>{INT64_MAX - 1}, I64).to_vector<Int>()[0] == INT64_MAX - 1);
    CHECK_SAME(tensor(std::vector<bool>{true, false}, Bool), tensor({1, 0}));
    CHECK_ERROR(ShapeError, tensor(Rows{{1, 2}, {3}}), "tensor", "ragged", "(2, 2)");
    CHECK_SAME(Tensor::arange(3, I64), tensor({0, 1, 2}));
    CHECK_SAME(Tensor::full_like(Tensor::arange(2), 0.5), tensor({0.5, 0.5}));
    const auto [x, y] = meshgrid(tensor({1, 2, 3}), tensor({4, 5}));
    CHECK_SAME(x, tensor({{1, 2, 3}, {1, 2, 3}}));
    CHECK_SAME(y, tensor({{4, 4, 4}, {5, 5, 5}}));
}

} // namespace indexing_tests
