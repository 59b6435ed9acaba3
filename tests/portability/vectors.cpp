// Every operation of a vector against plain scalar code, for the vectors of `simd_call` and of `widest_call`. It reads
// only src/kernels/simd, so it compiles in seconds, and can be tried with every layer, compiler and instruction set.
//
// Usage: vectors INSTRUCTION_SET/LAYER, where the set is that of `simd_call` or of `widest_call`
#include "src/kernels/simd/transcendental.hpp"

#include <cstdio>

// The value of `vector` must be `scalar` in each lane i.
#define EXPECT_LANES(vector, scalar)                                                                                   \
    V(vector).store(actual);                                                                                           \
    compare(actual, V::width, __LINE__, [&]([[maybe_unused]] int i) { return static_cast<T>(scalar); })
#define EXPECT_MASK(mask, scalar) EXPECT_LANES(V::select(mask, 1, 0), (scalar) ? 1 : 0)
#define EXPECT(holds) expect(holds, __LINE__)

using namespace nabla::detail;

namespace {

int checks = 0, failures = 0;

void expect(bool holds, int line) {
    ++checks;
    if (!holds && ++failures < 20) std::printf("vectors.cpp:%d: failed\n", line);
}

/// The signs of zeros must agree too.
template <class T, class Function>
NABLA_NOINLINE void compare(const T* actual, int width, int line, const Function& expected) {
    for (int i = 0; i < width; ++i) {
        const T a = actual[i], b = expected(i);
        expect(std::isnan(b) ? std::isnan(a) : a == b && std::signbit(a) == std::signbit(b), line);
    }
}

struct LaneByLane {
    template <class V, class T>
    NABLA_INLINE static void run(const T* a, const T* b) {
        const V x = V::load(a), y = V::load(b);
        T actual[to_size(V::width)];
        EXPECT_LANES(a[0], a[0]);
        EXPECT_LANES(x + y, a[i] + b[i]);
        EXPECT_LANES(x - y, a[i] - b[i]);
        EXPECT_LANES(x * y, a[i] * b[i]);
        EXPECT_LANES(x / y, a[i] / b[i]);
        EXPECT_LANES(-x.fenced(), -a[i]);
        EXPECT_LANES(x.abs().sqrt(), std::sqrt(std::abs(a[i])));
        EXPECT_LANES(x.with_sign_of(y), std::copysign(a[i], b[i]));
        EXPECT_LANES(x.floor(), std::floor(a[i]));
        EXPECT_LANES(x.ceil(), std::ceil(a[i]));
        EXPECT_LANES(x.round(), std::nearbyint(a[i]));
        EXPECT_LANES(x.at_least(y), a[i] < b[i] ? b[i] : a[i]);
        EXPECT_LANES(x.at_most(y), a[i] > b[i] ? b[i] : a[i]);
        EXPECT_LANES(x.at_least_number(-1.5), a[i] < T{-1.5} ? T{-1.5} : a[i]);
        EXPECT_LANES(x.at_most_number(2), a[i] > 2 ? 2 : a[i]);
        EXPECT_MASK(x == y, a[i] == b[i]);
        EXPECT_MASK(x != y, a[i] != b[i]);
        EXPECT_MASK(x < y || x > 2, a[i] < b[i] || a[i] > 2);
        EXPECT_MASK(x <= y && !(x >= 2), a[i] <= b[i] && !(a[i] >= 2));
        EXPECT_MASK(x.is_nan(), std::isnan(a[i]));
        EXPECT_MASK(x.is_finite(), std::isfinite(a[i]));

        // (1 + e)(1 - e) rounds to 1, so only a fused multiply-add keeps the e^2.
        constexpr T e = std::numeric_limits<T>::epsilon();
        EXPECT_LANES(V::fma(V(1 + e).fenced(), 1 - e, V::has_fma ? -1 : 1), V::has_fma ? -e * e : 2);
    }
};

/// `a` holds whole numbers that all differ, so that sums are exact and a misplaced lane shows.
struct AcrossLanes {
    template <class V, class T>
    NABLA_INLINE static void run(const T* a) {
        constexpr int n = V::width;
        T actual[to_size(n)];
        V rows[to_size(n)];
        for (int row = 0; row < n; ++row) rows[row] = V::load(a + row * n);
        const auto total = [&](int row) {
            T sum = 0;
            for (int i = 0; i < n; ++i) sum += a[row * n + i];
            return sum;
        };
        EXPECT_LANES(V::sums(rows), total(i));
        for (int row = 0; row < n; ++row) {
            const T* const first = a + row * n;
            EXPECT(rows[row].sum() == total(row) && rows[row].first_lane() == *first);
            EXPECT(rows[row].largest() == *std::max_element(first, first + n));
            EXPECT(rows[row].smallest() == *std::min_element(first, first + n));
        }
        V::transpose(rows);
        for (int row = 0; row < n; ++row) {
            EXPECT_LANES(rows[row], a[i * n + row]);
        }
        V x = V::load(a), y = V::load(a + n);
        V::unzip(x, y);
        EXPECT_LANES(x, a[2 * i]);
        EXPECT_LANES(y, a[2 * i + 1]);
        V::zip(x, y);
        EXPECT_LANES(x, a[i]);
        EXPECT_LANES(y, a[n + i]);

        for (int count = 0; count <= n; ++count) {
            EXPECT_MASK(V::first(count), i < count);
            EXPECT(V::any(V::first(count)) == (count > 0) && V::all(V::first(count)) == (count == n));
            EXPECT_LANES(V::load(a, count), i < count ? a[i] : 0);
            for (int lane = 0; lane + count <= n; ++lane) {
                EXPECT_LANES(V::load_into(a, lane, count), i >= lane && i < lane + count ? a[i - lane] : 0);
            }
            T target[to_size(n)] = {};
            x.store(target, count);
            EXPECT_LANES(V::load(target), i < count ? a[i] : 0);
        }

        std::uint8_t bytes[to_size(4 * n)];
        for (int i = 0; i < 4 * n; ++i) bytes[i] = static_cast<std::uint8_t>(static_cast<int>(a[i]) % 3 * 100);
        const auto* const flags = reinterpret_cast<const bool*>(bytes);
        const typename V::Mask masks[] = {V::load_mask(flags), V::load_mask(flags + n), V::load_mask(flags + 2 * n),
                                          V::load_mask(flags + 3 * n)};
        EXPECT_MASK(masks[0], bytes[i] != 0);
        bool stored[to_size(5 * n)];
        V::store_four_masks(stored, masks);
        V::store_mask(stored + 4 * n, masks[0]);
        for (int i = 0; i < 5 * n; ++i) EXPECT(stored[i] == (bytes[i % (4 * n)] != 0));
    }
};

/// These use the operations on bits. tests/test_transcendentals.cpp has their exact bounds.
struct Transcendentals {
    template <class V, class T>
    NABLA_INLINE static void run(const T* a) {
        const V x = V::load(a) / 16;
        T values[3][to_size(V::width)];
        vec::exp(x).store(values[0]);
        vec::log(x).store(values[1]);
        vec::shifted_sin<0>(x).store(values[2]);
        for (int i = 0; i < V::width; ++i) {
            const T exact[] = {std::exp(a[i] / 16), std::log(a[i] / 16), std::sin(a[i] / 16)};
            for (int k = 0; k < 3; ++k)
                EXPECT(std::abs(values[k][i] - exact[k]) <= 4 * std::numeric_limits<T>::epsilon() * std::abs(exact[k]));
        }
    }
};

template <class Kernel, class T, class... Arguments>
void with_each_width(Arguments... arguments) {
    simd_call<Kernel, T, const T*>(arguments...);
    widest_call<Kernel, T, const T*>(arguments...);
}

template <class T>
void check() {
    const T inf = std::numeric_limits<T>::infinity(), whole = 1 / std::numeric_limits<T>::epsilon();
    const T edges[] = {0,      0.25, 0.5,           1.5, 2.5, 3, whole * 3 / 4 + T{0.5}, whole * 3 / 2 + 1,
                       T(5e9), inf,  quiet_nan<T>()};
    T a[22 * 22 + 16] = {}, b[22 * 22 + 16] = {}, shuffled[256];
    for (int i = 0; i < 22 * 22; ++i) {
        a[i] = i % 2 == 0 ? edges[i % 22 / 2] : -edges[i % 22 / 2];
        b[i] = i / 22 % 2 == 0 ? edges[i / 44] : -edges[i / 44];
    }
    for (int i = 0; i < 22 * 22; ++i) with_each_width<LaneByLane, T>(&std::as_const(a)[i], &std::as_const(b)[i]);
    for (int i = 0; i < 256; ++i) shuffled[i] = static_cast<T>((i + 1) * 101 % 257);
    with_each_width<AcrossLanes, T>(shuffled);
    for (int i = 0; i < 240; ++i) with_each_width<Transcendentals, T>(shuffled + i);
}

} // namespace

int main(int count, char** arguments) {
    const std::string layer = std::string("/") + vector_layer_name();
    EXPECT(count == 2 && (arguments[1] == simd_name() + layer || arguments[1] == widest_name() + layer));
    check<float>();
    check<double>();
    std::printf("%s%s: %d of %d checks failed\n", widest_name(), layer.c_str(), failures, checks);
    return failures == 0 ? 0 : 1;
}
