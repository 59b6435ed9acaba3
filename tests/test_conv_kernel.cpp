// The convolution kernels against plain loops. Most inputs are small whole numbers, so that every order of summation
// gives the same result and the comparison is exact.
#include "support.hpp"

namespace conv_kernel {

using namespace nabla::detail;
using support::same_values;

WindowAxis window(Index input, Index kernel, Index stride = 1, Index pad = 0, Index dilation = 1) {
    return {input, (input + 2 * pad - dilation * (kernel - 1) - 1) / stride + 1, kernel, stride, pad, dilation};
}

/// Leaves NaN in the blocks that the allocator will give to the kernels next.
template <class T>
void spoil_free_memory() {
    for (Index count = 16; count < 8000; count += count / 8)
        std::fill_n(Workspace<T>(count).data(), count, std::numeric_limits<T>::quiet_NaN());
}

template <class T>
struct Results {
    std::vector<T> output, input_gradient, weight_gradient;
};

template <class T>
struct Convolution {
    ConvGeometry geometry;
    std::vector<T> input, weights, bias, upstream;

    template <class Draw>
    Convolution(const ConvGeometry& g, Draw draw)
        : geometry(g), input(to_size(g.batch * g.in_channels * g.y.input * g.x.input)),
          weights(to_size(g.out_channels * g.in_channels / g.groups * g.y.kernel * g.x.kernel)),
          bias(to_size(g.out_channels)), upstream(to_size(g.batch * g.out_channels * g.y.output * g.x.output)) {
        for (std::vector<T>* values : {&input, &weights, &bias, &upstream})
            for (T& value : *values) value = static_cast<T>(draw());
    }

    Results<T> results_of(T value) const {
        return {std::vector<T>(upstream.size(), value), std::vector<T>(input.size(), value),
                std::vector<T>(weights.size(), value)};
    }

    Results<T> by_kernels() const {
        spoil_free_memory<T>();
        Results<T> results = results_of(std::numeric_limits<T>::quiet_NaN());
        conv_forward(geometry, input.data(), weights.data(), bias.empty() ? nullptr : bias.data(),
                     results.output.data());
        conv_backward_input(geometry, upstream.data(), weights.data(), results.input_gradient.data());
        conv_backward_weights(geometry, input.data(), upstream.data(), results.weight_gradient.data());
        return results;
    }

    /// Padding counts as input that is zero.
    Results<T> by_loops() const {
        Results<T> results = results_of(0);
        const WindowAxis y = geometry.y, x = geometry.x;
        const Index channels = geometry.in_channels / geometry.groups, pixels = y.output * x.output;
        for (std::size_t out = 0; out < upstream.size(); ++out) {
            const Index pixel = Index(out) % pixels, filter = Index(out) / pixels % geometry.out_channels;
            const Index first_plane = Index(out) / pixels / (geometry.out_channels / geometry.groups) * channels;
            const Index top = pixel / x.output * y.stride - y.pad, left = pixel % x.output * x.stride - x.pad;
            if (!bias.empty()) results.output[out] = bias[to_size(filter)];
            std::size_t weight = to_size(filter * channels * y.kernel * x.kernel);
            for (Index plane = first_plane; plane < first_plane + channels; ++plane) {
                for (Index i = top; i < top + y.kernel * y.dilation; i += y.dilation) {
                    for (Index j = left; j < left + x.kernel * x.dilation; j += x.dilation, ++weight) {
                        const bool inside = i >= 0 && i < y.input && j >= 0 && j < x.input;
                        const std::size_t in = to_size((plane * y.input + i) * x.input + j);
                        results.output[out] += weights[weight] * (inside ? input[in] : 0);
                        results.weight_gradient[weight] += upstream[out] * (inside ? input[in] : 0);
                        if (inside) results.input_gradient[in] += weights[weight] * upstream[out];
                    }
                }
            }
        }
        return results;
    }
};

template <class T>
void require_same(const Results<T>& a, const Results<T>& b) {
    REQUIRE(same_values(a.output, b.output));
    REQUIRE(same_values(a.input_gradient, b.input_gradient));
    REQUIRE(same_values(a.weight_gradient, b.weight_gradient));
}

template <class T>
Convolution<T> with_whole_numbers(std::minstd_rand& random, const ConvGeometry& geometry) {
    Convolution<T> convolution(geometry, [&] { return static_cast<int>(random() % 7) - 3; });
    if (random() % 3 == 0) convolution.bias.clear();
    return convolution;
}

template <class T>
void check(const Convolution<T>& convolution) {
    const ConvGeometry& g = convolution.geometry;
    INFO("batch ", g.batch, ", channels ", g.in_channels, " to ", g.out_channels, " in ", g.groups, " groups");
    INFO("y: ", g.y.input, " ", g.y.kernel, " ", g.y.stride, " ", g.y.pad, " ", g.y.dilation);
    INFO("x: ", g.x.input, " ", g.x.kernel, " ", g.x.stride, " ", g.x.pad, " ", g.x.dilation);
    require_same(convolution.by_kernels(), convolution.by_loops());
}

const ConvGeometry larger_geometries[] = {
    {32, 1, 16, 1, window(8, 3, 1, 1), window(8, 3, 1, 1)},
    {9, 16, 32, 1, window(8, 3, 1, 1), window(8, 3, 1, 1)},
    {2, 23, 7, 1, window(19, 3, 1, 1), window(29, 3, 1, 1)},    // several blocks of rows and of pixels
    {1, 6, 270, 1, window(7, 3), window(9, 3)},                 // several blocks of filters
    {2, 3, 9, 1, window(40, 7, 2, 3), window(45, 7, 2, 3)},     // strided
    {1, 2, 3, 1, window(20, 15, 1, 2), window(21, 17, 1, 2)},   // more taps than a block has rows
    {300, 2, 3, 1, window(4, 2), window(5, 3)},                 // the weight gradient in many parts
    {3, 70, 50, 1, window(9, 1), window(31, 1)},                // pointwise
    {3, 30, 20, 1, window(1, 1), window(1, 1)},                 // pointwise on one pixel
    {5, 24, 24, 24, window(30, 3, 1, 1), window(37, 3, 1, 1)},  // depthwise
    {70, 3, 3, 3, window(11, 5, 1, 2), window(7, 5, 1, 4, 2)},  // depthwise in many parts
    {1, 2, 2, 2, window(300, 2), window(270, 2)},               // depthwise on large planes
    {1, 4, 6, 2, window(1, 1), window(3000, 5, 1, 2)},          // one axis
    {2, 19, 19, 19, window(45, 3, 2, 1), window(38, 3, 2, 1)},  // depthwise and strided
    {1, 3, 3, 3, window(2, 1), window(5000, 7, 1, 3)},          // depthwise on pieces of a row
    {11, 40, 21, 1, window(7, 3, 2, 1), window(9, 3, 2, 1)},    // several images in a block
    {2, 5, 9, 1, window(3, 2), window(2500, 3, 2, 1)},          // strided on pieces of a row
    {1, 3, 5, 1, window(1, 1), window(9000, 3, 1, 0, 4000)},    // taps further apart than a block is long
    {2, 200, 170, 1, window(9, 1), window(17, 1)},              // pointwise in several chunks
    {37, 9, 5, 1, window(3, 1), window(7, 1)},                  // pointwise on small images
    {19, 70, 150, 1, window(16, 1), window(17, 1)},             // pointwise with the weight gradient in parts
    {2, 22, 4, 2, window(12, 3, 1, 2), window(17, 4, 1, 1, 2)}, // gradients in reverse
    {2, 3, 6, 3, window(150, 7, 1, 3), window(45, 4, 1, 9)},    // planar, in several blocks
    {1, 2, 2, 2, window(131, 9, 2, 20), window(93, 3, 2, 2)},   // with strides, and blocks in the padding
    {3, 70, 70, 70, window(15, 5, 1, 2), window(15, 6, 1, 2)},  // in bundles
    {2, 12, 3, 1, window(24, 3, 1, 1), window(200, 2)},         // with the channels in chunks
    {2, 2, 2, 2, window(2, 2), window(9001, 3, 2, 1, 3)},       // on a folded row
    {1, 9, 40, 1, window(7, 3, 1, 1), window(7, 3, 1, 1)},      // tiles of four vectors
    {1, 8, 128, 1, window(11, 3), window(21, 3, 2)},            // and several panels
    {2, 50, 9, 1, window(23, 3, 2), window(27, 3, 2)},          // sums that grow in scratch memory
    {3, 21, 37, 1, window(7, 1), window(7, 1)},                 // pointwise with the weights transposed once
    {1, 390, 5, 1, window(7, 1), window(7, 1)},                 // or on copies of the planes
    {2, 2, 2, 1, window(3, 2, 1 << 30, 1 << 30), window(3, 2, 1, 1 << 30, Index{1} << 31)},
};

/// Large enough for Winograd's method, where there is SIMD.
const ConvGeometry winograd_geometries[] = {
    {1, 78, 61, 1, window(7, 3, 1, 1), window(10, 3, 1, 1)},  // weights are transformed on the way
    {3, 15, 30, 1, window(19, 3, 1, 0), window(21, 3, 1, 4)}, // or kept, and the padding is unusual
    {9, 31, 29, 1, window(4, 3, 1, 1), window(7, 3, 1, 1)},   // several images in a block
    {1, 29, 16, 1, window(2, 3, 1, 1), window(290, 3, 1, 1)}, // pieces of a row
    {2, 31, 30, 1, window(12, 5, 1, 2), window(11, 5, 1, 1)}, // filters in four pieces
    {1, 31, 32, 1, window(10, 3, 1, 1), window(15, 7, 1, 3)}, // and in three
    {1, 64, 112, 1, window(6, 3, 1, 1), window(11, 3, 1, 1)}, // tiles reach past the last row
};

/// Those, and one for each other method.
std::vector<ConvGeometry> geometries_of_every_method() {
    std::vector<ConvGeometry> geometries = {
        {2, 3, 9, 1, window(12, 3, 2, 1), window(21, 4, 2, 3)},     // direct
        {2, 22, 4, 2, window(12, 3, 1, 2), window(17, 4, 1, 1, 2)}, // gradients in reverse
        {2, 19, 19, 19, window(11, 3, 2, 1), window(18, 3, 1, 1)},  // depthwise
        {2, 3, 3, 3, window(15, 3, 1, 1), window(30, 5, 2, 1)},     // planar
        {1, 30, 20, 1, window(9, 1), window(13, 1)},                // pointwise
    };
    geometries.insert(geometries.end(), std::begin(winograd_geometries), std::end(winograd_geometries));
    return geometries;
}

template <class T>
Convolution<T> with_real_numbers(unsigned seed, const ConvGeometry& geometry) {
    std::minstd_rand random(seed);
    return {geometry, [&] { return static_cast<float>(random() % 20001) / 10000 - 1; }};
}

/// Where `exact` is not finite the same, and elsewhere within `tolerance` of its largest finite magnitude.
template <class T>
bool is_close(const std::vector<T>& values, const std::vector<double>& exact, double tolerance) {
    double largest = 0;
    for (const double value : exact)
        if (std::isfinite(value)) largest = std::max(largest, std::abs(value));
    return std::equal(values.begin(), values.end(), exact.begin(), exact.end(), [&](double x, double y) {
        return std::isfinite(y) ? std::abs(x - y) <= tolerance * largest : x == y || (std::isnan(x) && std::isnan(y));
    });
}

/// The same in F64, with `change` applied to every value.
template <class T, class Change>
Convolution<double> widened(const Convolution<T>& convolution, Change change) {
    Convolution<double> wide(convolution.geometry, [] { return 0; });
    std::transform(convolution.input.begin(), convolution.input.end(), wide.input.begin(), change);
    std::transform(convolution.weights.begin(), convolution.weights.end(), wide.weights.begin(), change);
    std::transform(convolution.bias.begin(), convolution.bias.end(), wide.bias.begin(), change);
    std::transform(convolution.upstream.begin(), convolution.upstream.end(), wide.upstream.begin(), change);
    return wide;
}

template <class T>
void check_close(const Convolution<T>& convolution) {
    const Convolution<double> wide = widened(convolution, [](double value) { return value; });
    const Results<double> exact = wide.by_loops();
    const Results<T> results = convolution.by_kernels();
    const double tolerance = 32 * std::numeric_limits<T>::epsilon();
    CHECK(is_close(results.output, exact.output, tolerance));
    CHECK(is_close(results.input_gradient, exact.input_gradient, tolerance));
    CHECK(is_close(results.weight_gradient, exact.weight_gradient, tolerance));
}

TEST_CASE_TEMPLATE("conv: Winograd's method is accurate", T, float, double) {
    for (const ConvGeometry& geometry : winograd_geometries) {
        INFO("channels ", geometry.in_channels, " to ", geometry.out_channels);
        const Convolution<T> convolution = with_real_numbers<T>(5, geometry);
        const T* const weights = convolution.weights.data();
        CHECK(WinogradConvolution<>::suits<T>(geometry, weights) == (vector_width<T>() > 1));
        CHECK(WinogradConvolution<>::suits<T>(reversed_convolution(geometry), weights, true) ==
              (vector_width<T>() > 1));
        check_close(convolution);
    }
}

TEST_CASE("conv: Winograd's method spreads no infinity, and adds none") {
    const Convolution<float> plain = with_real_numbers<float>(6, winograd_geometries[1]);
    for (const auto operand :
         {&Convolution<float>::input, &Convolution<float>::weights, &Convolution<float>::upstream}) {
        Convolution<float> spoiled = plain;
        (spoiled.*operand)[1234] = operand == &Convolution<float>::input ? NAN : INFINITY;
        check_close(spoiled);
    }
    Convolution<float> huge = plain;
    for (float& value : huge.input) value *= 3e38F;
    for (std::vector<float>* values : {&huge.weights, &huge.upstream})
        for (float& value : *values) value *= 1e-3F;
    check_close(huge);
}

/// Whether `holds(i)` for every `i` below `count`.
template <class Predicate>
bool holds_for_all(std::size_t count, Predicate holds) {
    for (std::size_t i = 0; i < count; ++i)
        if (!holds(i)) return false;
    return true;
}

/// Multiplies about one value in `rarity` by `factor`.
template <class T>
void scale_some(std::minstd_rand& random, std::vector<T>& values, unsigned rarity, double factor) {
    for (T& value : values)
        if (random() % rarity == 0) value *= static_cast<T>(factor);
}

TEST_CASE_TEMPLATE("conv: the error of a result goes with the magnitudes in its own window", T, float, double) {
    std::minstd_rand random(8);
    for (const ConvGeometry& g : geometries_of_every_method()) {
        INFO("channels ", g.in_channels, " to ", g.out_channels);
        Convolution<T> convolution = with_real_numbers<T>(9, g);
        for (std::vector<T>* values : {&convolution.input, &convolution.upstream}) {
            scale_some(random, *values, 1000, 1e9);
            scale_some(random, *values, 2, 0);
            values->front() = values->back() = T{1e9}; // some taps never meet a corner
        }
        // Any pixel of a window may count with a weight of 1, the largest there is. The weights' gradient has no such
        // allowance: its bound is the sum of its own terms' magnitudes.
        Convolution<double> magnitudes = widened(convolution, [](double value) { return std::abs(value); });
        std::fill(magnitudes.weights.begin(), magnitudes.weights.end(), 1);
        const Results<double> bounds = magnitudes.by_loops();
        const Results<double> exact = widened(convolution, [](double value) { return value; }).by_loops();
        const Results<T> results = convolution.by_kernels();
        const auto is_within = [](const std::vector<T>& values, const auto& expected, const auto& bound) {
            return holds_for_all(values.size(), [&](std::size_t i) {
                return std::abs(values[i] - expected[i]) <= 32 * std::numeric_limits<T>::epsilon() * bound[i];
            });
        };
        CHECK(is_within(results.output, exact.output, bounds.output));
        CHECK(is_within(results.input_gradient, exact.input_gradient, bounds.input_gradient));
        CHECK(is_within(results.weight_gradient, exact.weight_gradient, bounds.weight_gradient));
    }
}

TEST_CASE_TEMPLATE("conv: a pixel changes no bit outside its windows", T, float, double) {
    using Limits = std::numeric_limits<T>;
    std::minstd_rand random(10);
    for (const ConvGeometry& g : geometries_of_every_method()) {
        INFO("channels ", g.in_channels, " to ", g.out_channels);
        Convolution<T> convolution = with_real_numbers<T>(11, g);
        const Results<T> before = convolution.by_kernels();
        const std::size_t in = random() % convolution.input.size(), out = random() % convolution.upstream.size();
        const auto set_pixels = [&](T value) { convolution.input[in] = convolution.upstream[out] = value; };
        set_pixels(Limits::quiet_NaN());
        const Results<T> reached = convolution.by_loops();
        for (const T value : {T{-1e9}, Limits::infinity(), Limits::quiet_NaN()}) {
            set_pixels(value);
            const Results<T> after = convolution.by_kernels();
            const auto stays_in_windows = [&](std::vector<T> Results<T>::*pass) {
                return holds_for_all((after.*pass).size(), [&](std::size_t i) {
                    const T result = (after.*pass)[i];
                    if (std::isnan((reached.*pass)[i])) return std::isfinite(result) == std::isfinite(value);
                    // The weights' gradient may sum in another order when some of it is not finite.
                    if (pass == &Results<T>::weight_gradient && !std::isfinite(value))
                        return std::abs(result - (before.*pass)[i]) <= 1000 * Limits::epsilon();
                    return result == (before.*pass)[i];
                });
            };
            CHECK(stays_in_windows(&Results<T>::output));
            CHECK(stays_in_windows(&Results<T>::input_gradient));
            CHECK(stays_in_windows(&Results<T>::weight_gradient));
        }
    }
}

TEST_CASE_TEMPLATE("conv: a window of zeros gives exactly the bias", T, float, double) {
    for (const ConvGeometry& g : geometries_of_every_method()) {
        INFO("channels ", g.in_channels, " to ", g.out_channels);
        // Only the first and the last pixel of each plane are left.
        Convolution<T> convolution = with_real_numbers<T>(12, g);
        const auto clear = [](std::vector<T>& values, Index plane) {
            for (auto first = values.begin(); first != values.end(); first += plane)
                std::fill(first + 1, first + plane - 1, T{0});
        };
        clear(convolution.input, g.y.input * g.x.input);
        clear(convolution.upstream, g.y.output * g.x.output);
        Convolution<double> marks = widened(convolution, [](double value) { return value != 0 ? 1 : 0; });
        std::fill(marks.weights.begin(), marks.weights.end(), 1);
        marks.bias.clear();
        const Results<double> terms = marks.by_loops();
        const Results<T> results = convolution.by_kernels(), expected = convolution.by_loops();
        const auto is_exact = [](const std::vector<double>& counts, const std::vector<T>& a, const std::vector<T>& b) {
            return holds_for_all(counts.size(), [&](std::size_t i) { return counts[i] > 0 || a[i] == b[i]; });
        };
        CHECK(std::count(terms.output.begin(), terms.output.end(), 0) > 0);
        CHECK(is_exact(terms.output, results.output, expected.output));
        CHECK(is_exact(terms.input_gradient, results.input_gradient, expected.input_gradient));
        CHECK(is_exact(terms.weight_gradient, results.weight_gradient, expected.weight_gradient));
    }
}

TEST_CASE_TEMPLATE("conv: whole numbers sum exactly, and so do small ones with weights in eighths", T, float, double) {
    std::minstd_rand random(13);
    for (const ConvGeometry& g : geometries_of_every_method()) {
        Convolution<T> convolution = with_whole_numbers<T>(random, g);
        check(convolution);
        for (T& weight : convolution.weights) weight /= 8;
        check(convolution);
    }
    // The terms' magnitudes add up to almost 2^24, so no bit is to spare.
    Convolution<T> large = with_whole_numbers<T>(random, winograd_geometries[2]);
    for (T& value : large.input) value += 250;
    for (std::size_t i = 0; i < large.weights.size(); ++i) large.weights[i] = i % 45 == 0 ? -1 : large.weights[i] + 230;
    check(large);
    // A last filter with fractions changes nothing for the others.
    const auto filter_size = static_cast<std::ptrdiff_t>(large.weights.size()) / large.geometry.out_channels;
    std::fill(large.weights.end() - filter_size, large.weights.end(), T{0});
    large.weights.end()[-1] = 0.5;
    large.weights.end()[-2] = -0.5;
    check(large);
}

TEST_CASE_TEMPLATE("conv: non-negative data and weights give no negative result", T, float, double) {
    std::minstd_rand random(14);
    for (const ConvGeometry& g : geometries_of_every_method()) {
        INFO("channels ", g.in_channels, " to ", g.out_channels);
        // Where a huge pixel meets a weight of zero, a method that subtracts is left with noise of either sign.
        Convolution<T> convolution = with_real_numbers<T>(15, g);
        convolution.bias.clear();
        for (std::vector<T>* values : {&convolution.input, &convolution.weights, &convolution.upstream}) {
            for (T& value : *values) value = std::abs(value);
            scale_some(random, *values, 2, 0);
            if (values != &convolution.weights) scale_some(random, *values, 200, 1e20);
        }
        const auto has_none_below_zero = [](const std::vector<T>& values, Index last) {
            return std::all_of(values.end() - last, values.end(), [](T value) { return value >= 0; });
        };
        scale_some(random, convolution.upstream, 1, 1e-10);
        const Results<T> results = convolution.by_kernels();
        for (const std::vector<T>* values : {&results.output, &results.input_gradient, &results.weight_gradient})
            CHECK(has_none_below_zero(*values, Index(values->size())));

        // The last filter and the last channel keep their signs, whatever the others have.
        const Index taps = g.y.kernel * g.x.kernel, channels = g.in_channels / g.groups;
        const Convolution<T> plain = convolution;
        for (Index i = 0; i < (g.out_channels - 1) * channels * taps; i += 2) convolution.weights[to_size(i)] *= -1;
        CHECK(has_none_below_zero(convolution.by_kernels().output, g.y.output * g.x.output));
        convolution = plain;
        for (Index i = 0; i < weight_count(g); i += 2)
            if (i / taps % channels != channels - 1) convolution.weights[to_size(i)] *= -1;
        CHECK(has_none_below_zero(convolution.by_kernels().input_gradient, g.y.input * g.x.input));
    }
}

TEST_CASE_TEMPLATE("conv: any stride, padding, dilation and groups", T, float, double) {
    std::minstd_rand random(1);
    const auto between = [&](Index least, Index most) { return least + Index(random()) % (most - least + 1); };
    const auto any_window = [&](Index longest) {
        const Index kernel = between(1, 4), dilation = between(0, 1) ? 1 : between(2, 3);
        const Index reach = dilation * (kernel - 1), pad = between(0, 1) ? reach / 2 : between(0, 5);
        WindowAxis axis = window(between(std::max<Index>(reach + 1 - 2 * pad, 0), longest), kernel,
                                 between(0, 2) ? 1 : between(2, 4), pad, dilation);
        if (between(0, 2) == 0) axis.output = std::max<Index>(axis.output + between(-2, 4), 1); // uneven padding
        return axis;
    };
    for (int trial = 0; trial < 1200; ++trial) {
        const Index groups = between(1, 3), most = trial % 3 == 0 ? 1 : 5;
        const ConvGeometry geometry{between(1, 2),  groups * between(1, most),      groups * between(1, most), groups,
                                    any_window(12), any_window(trial % 2 ? 12 : 40)};
        Convolution<T> convolution = with_whole_numbers<T>(random, geometry);
        // An infinity must reach what it is multiplied with, and nothing else.
        std::vector<T>* const operands[] = {&convolution.input, &convolution.weights, &convolution.upstream};
        std::vector<T>& operand = *operands[between(0, 2)];
        if (trial % 5 == 0 && !operand.empty()) operand[random() % operand.size()] = std::numeric_limits<T>::infinity();
        check(convolution);
    }
}

TEST_CASE_TEMPLATE("conv: larger than one block", T, float, double) {
    std::minstd_rand random(2);
    for (const ConvGeometry& geometry : larger_geometries) check(with_whole_numbers<T>(random, geometry));
}

TEST_CASE_TEMPLATE("conv: every method takes more or less padding behind than in front", T, float, double) {
    std::minstd_rand random(16);
    for (ConvGeometry g : geometries_of_every_method()) {
        for (const Index change : {-1, 6}) {
            g.y.output += change;
            g.x.output += change;
            Convolution<T> convolution = with_whole_numbers<T>(random, g);
            if (g.groups == 2)
                convolution.upstream.back() = std::numeric_limits<T>::infinity(); // it may meet only zeros
            check(convolution);
        }
    }
}

TEST_CASE_TEMPLATE("conv: an infinity meets no padding of upstream", T, float, double) {
    std::minstd_rand random(7);
    for (const auto operand : {&Convolution<T>::input, &Convolution<T>::weights, &Convolution<T>::upstream}) {
        Convolution<T> spoiled = with_whole_numbers<T>(random, {1, 9, 1, 1, window(16, 3, 1, 1), window(17, 3, 1, 0)});
        (spoiled.*operand).front() = std::numeric_limits<T>::infinity();
        check(spoiled);
    }
}

TEST_CASE_TEMPLATE("conv: no images or no channels", T, float, double) {
    std::minstd_rand random(3);
    for (const Index batch : {0, 2})
        for (const Index in : {0, 2})
            for (const Index out : {0, 2})
                for (const Index groups : {1, 2})
                    for (const WindowAxis axis : {window(4, 1), window(4, 3, 1, 1)})
                        check(with_whole_numbers<T>(random, {batch, in, out, groups, axis, axis}));
}

TEST_CASE("conv: the weight gradient of 20,000,000 pixels stays accurate") {
    const std::vector<float> values(20'100'000, 0.1F);
    for (const ConvGeometry& geometry : {ConvGeometry{1, 1, 1, 1, window(4000, 1), window(5001, 2)},
                                         ConvGeometry{1, 1, 1, 1, window(1, 1), window(20'000'001, 2)},
                                         ConvGeometry{200'000, 1, 1, 1, window(10, 1), window(10, 1)}}) {
        float gradient[2] = {};
        conv_backward_weights(geometry, values.data(), values.data(), gradient);
        CHECK(gradient[0] == doctest::Approx(200'000).epsilon(1e-5));
    }
}

TEST_CASE_TEMPLATE("conv: the same bits on any number of threads", T, float, double) {
    const support::Threads restore(1);
    std::minstd_rand random(4);
    std::vector<ConvGeometry> geometries(std::begin(larger_geometries), std::end(larger_geometries));
    geometries.insert(geometries.end(), std::begin(winograd_geometries), std::end(winograd_geometries));
    for (const ConvGeometry& geometry : geometries) {
        const Convolution<T> convolution(geometry, [&] { return std::generate_canonical<double, 24>(random) - 0.5; });
        nabla::set_num_threads(1);
        const Results<T> on_one_thread = convolution.by_kernels();
        for (const int threads : {2, 3}) {
            nabla::set_num_threads(threads);
            require_same(convolution.by_kernels(), on_one_thread);
        }
    }
}

} // namespace conv_kernel
