// What `compile` simplifies gives the very bits of eager code.
#include "support.hpp"

#include <cstring>
#include <functional>

namespace simplification {
using namespace support;

using Function = std::function<Var(const Var&)>;

Tensor awkward() {
    return Tensor::from(std::vector<double>{-0.0, 0.0, 1.5, -inf, inf, -2, 3e-300, -0.0, 7, -0.0, 0.1, -5}, {3, 4});
}

void check_bits(const Function& f, const Tensor& x) {
    const Tensor actual = compile(f)(x).value().clone(), expected = f(x).value().clone();
    CHECK_SAME(actual, expected);
    CHECK(actual.dtype() == expected.dtype());
    CHECK_SAME(actual.ones_like().copysign(where(actual.isnan(), 1, actual)),
               actual.ones_like().copysign(where(actual.isnan(), 1, expected)));
}

/// The gradient of what `f` gives, weighted by the same parts of `x`.
Function gradient_through(const std::function<List<Var>(const Var&)>& parts) {
    return [=](const Var& x) {
        const Var leaf = Var::leaf(x.value());
        Var total = Tensor::zeros({}, x.dtype());
        const List<Var> taken = parts(leaf), weights = parts(x);
        for (std::size_t i = 0; i < taken.size(); ++i) total = total + (taken[i] * weights[i]).sum();
        return grad(total, {leaf})[0];
    };
}

TEST_CASE("simplify: identities keep the signs of zeros, infinities and dtypes") {
    const Function functions[] = {
        [](const Var& x) { return (-(-(x * 1)) / 1 - 0).pow(1).clone() * 3; },
        [](const Var& x) { return x + 0; },
        [](const Var& x) { return x - -0.0; },
        [](const Var& x) { return x * 0; },
        [](const Var& x) {
            return x.pow(2) + x.pow(Tensor::full({3, 4}, 2));
        },
        [](const Var& x) { return x.unsqueeze(1).sum(1); },
        [](const Var& x) { return x.transpose().unsqueeze(2).mean(2, true); },
        [](const Var& x) {
            return (x[0] * Tensor::ones({3, 4})) * 2;
        },
        [](const Var& x) {
            return x[1].broadcast_to({3, 4}) * x;
        },
        [](const Var& x) { return x * Tensor::full({1}, 0.1, F64) + Tensor::full({}, 0.3, F64); },
        [](const Var& x) { return x.dtype(F16).eq(Tensor::full({}, 0.1)); },
        [](const Var& x) { return x.relu().dtype(I32) * Tensor::ones({1}); },
        [](const Var& x) { return x.flip(1).transpose()[1].flip(0) - x.transpose().transpose().select(1, 0); },
        [](const Var& x) { return (x * 2.0 - x * 2) * (x * 0.0 - x * -0.0); },
        [](const Var& x) {
            return stack({x[2] * 2, x[0], x.flip(1)[1]})[2] * concat({x, x * 2}, 1).narrow(1, 4, 4);
        },
        gradient_through([](const Var& x) { return x.chunk(2, 1); }),
        gradient_through([](const Var& x) {
            return List<Var>{x[1].reshape(2, 2).transpose().reshape(4), x[1]};
        }),
        gradient_through([](const Var& x) {
            return List<Var>{x[2], x[0], x.narrow(0, 2, 1), x[2]};
        }),
        gradient_through([](const Var& x) {
            return List<Var>{x.narrow(1, 0, 2), x.narrow(1, 1, 2)};
        }),
        gradient_through([](const Var& x) {
            return List<Var>{x[0], x.select(1, 3), x.diagonal()};
        }),
        gradient_through([](const Var& x) {
            return List<Var>{x(Slice(), 2), x(Slice(), Slice(0, 2))};
        }),
        gradient_through([](const Var& x) {
            return List<Var>{x(1, 2), x.slice(1, 0, 4, 2)};
        }),
    };
    for (const Function& f : functions)
        for (const DType dtype : {F32, F64}) check_bits(f, awkward().dtype(dtype));
}

TEST_CASE("simplify: a copy of borrowed memory stays a copy") {
    float memory[] = {1, 2};
    const Function functions[] = {[](const Var& x) { return x.clone(); }, [](const Var& x) { return (x * 1).flip(0); },
                                  [](const Var& x) {
                                      return concat({x, x}).narrow(0, 0, 2);
                                  }};
    for (const Function& f : functions) {
        memory[0] = 1;
        const Var y = compile(f)(Tensor::wrap(memory, {2}));
        memory[0] = 100;
        CHECK_SAME(y.sum(), Tensor::full({1}, 3));
    }
}

TEST_CASE("simplify: repeated and unused work still raises its errors") {
    const auto f = compile([](const Var& x, const Var& at) {
        static_cast<void>(x.take(at.value()) + x.take(at.value()));
        return x * 1;
    });
    CHECK_SAME(f(Tensor::ones({3}), Tensor::full({1}, 2, I64)), Tensor::ones({3}));
    CHECK_ERROR(ShapeError, f(Tensor::ones({3}), Tensor::full({1}, 3, I64)), "take");
}

} // namespace simplification
