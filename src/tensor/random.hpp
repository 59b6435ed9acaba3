// Random tensors. Every number is a function of the seed and its position in the stream, so one seed gives one
// stream on every platform and any number of threads.
#pragma once

#include "creation.hpp"

namespace nabla {
namespace detail {

struct RandomBits {
    std::uint64_t first;
    std::uint64_t second;
};

/// Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, "Parallel random numbers: as easy as 1, 2, 3", 2011).
inline RandomBits philox(std::uint64_t key, std::uint64_t counter, std::uint64_t high_counter = 0) {
    const auto low = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits); };
    const auto high = [](std::uint64_t bits) { return static_cast<std::uint32_t>(bits >> 32); };
    std::uint32_t a = low(counter), b = high(counter), c = low(high_counter), d = high(high_counter);
    for (std::uint32_t round = 0; round < 10; ++round) {
        const std::uint64_t left = std::uint64_t{0xD2511F53} * a;
        const std::uint64_t right = std::uint64_t{0xCD9E8D57} * c;
        a = high(right) ^ b ^ (low(key) + round * 0x9E3779B9U);
        c = high(left) ^ d ^ (high(key) + round * 0xBB67AE85U);
        b = low(right);
        d = low(left);
    }
    return {(std::uint64_t{b} << 32) | a, (std::uint64_t{d} << 32) | c};
}

/// The top `digits` bits as a number in [0, 1), which a float with that many digits holds exactly.
inline double unit_interval(std::uint64_t bits, int digits = 53) {
    return static_cast<double>(static_cast<Index>((bits >> (64 - digits)) << (53 - digits))) * 0x1p-53;
}

/// Draws again when the bits fall in the last, incomplete multiple of `range`, which would favour small results.
inline std::uint64_t next_below(StreamPosition& position, std::uint64_t range) {
    const std::uint64_t counter = position.counter++;
    for (std::uint64_t attempt = 0;; ++attempt) {
        const std::uint64_t bits = philox(position.seed, counter, attempt).first;
        if (bits - bits % range <= 0 - range) return bits % range;
    }
}

/// A draw as data, for a trace to write down (graph/state/draws.hpp).
struct DrawRequest {
    enum class Kind : std::uint8_t {
        Uniform,
        Normal,
        Bernoulli,
        Integers,
        EachBernoulli,
        Categorical,
        Permutation,
        LayerKey,  ///< the key of a Dropout layer's next mask
        Positions, ///< no numbers, but the position itself, and those in steps of `low` behind it
    };

    Kind kind;
    const Shape& shape; ///< of the result
    DType dtype;
    double p = 0;
    Index low = 0, high = 0;
    const Tensor* operand = nullptr;
    Device device = {};
    Node* stream = nullptr; ///< the leaf that holds the position, if no Random does
};

/// The result of a draw, if a trace makes that. Else it is undefined.
NABLA_NOINLINE inline Tensor traced_draw(StreamPosition& position, const DrawRequest& request) {
    Tensor result;
    if (Tracer::current) Tracer::current->traces_draw(position, request, result);
    return result;
}

NABLA_NOINLINE inline void note_new_stream(StreamPosition& made, const StreamPosition* original) {
    if (Surroundings* const around = Surroundings::current()) around->made_stream(made, original);
}

struct RandomDraw;

} // namespace detail

class Random {
public:
    // A trace follows each generator from its seed, or from outside its function, through all its copies.
    explicit Random(std::uint64_t seed) : position_{seed, 0} { detail::note_new_stream(position_, nullptr); }
    Random(const Random& other) : position_(other.position_) { detail::note_new_stream(position_, &other.position_); }
    NABLA_NOINLINE Random& operator=(const Random& other) { // NOLINT(*-assign*)
        if (detail::Surroundings* const around = detail::Surroundings::current())
            around->assigns_stream(position_, other.position_);
        position_ = other.position_;
        return *this;
    }
    // A compiled function that holds a generator, and is moved, must not go on with the old one.
    Random(Random&& other) : Random(other) { other.note_move(); } // NOLINT(*-move-constructor*, *-oop11-cpp)
    Random& operator=(Random&& other) {                           // NOLINT(*-noexcept-move*)
        other.note_move();
        return *this = other;
    }
    ~Random() { detail::note_change(&position_); }

    /// In [0, 1).
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor uniform(const Shape& shape, DType dtype = DType::F32) {
        const detail::Call call("uniform", shape);
        require_float(dtype);
        const int digits = detail::significand_digits(dtype);
        return draw_pairs({Kind::Uniform, shape, dtype}, [digits](detail::RandomBits bits) {
            return TwoDraws{detail::unit_interval(bits.first, digits), detail::unit_interval(bits.second, digits)};
        });
    }

    /// With mean 0 and variance 1, by the transform of Box and Muller (1958).
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor normal(const Shape& shape, DType dtype = DType::F32) {
        const detail::Call call("normal", shape);
        require_float(dtype);
        return draw_pairs({Kind::Normal, shape, dtype}, [](detail::RandomBits bits) {
            const double radius = std::sqrt(-2 * std::log(1 - detail::unit_interval(bits.first)));
            const double angle = 6.283185307179586 * detail::unit_interval(bits.second);
            return TwoDraws{radius * std::cos(angle), radius * std::sin(angle)};
        });
    }

    /// Whole numbers from `low` up to but not including `high`.
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor randint(Integer low, Integer high, const Shape& shape,
                                                           DType dtype = DType::I64) {
        const detail::Call call("randint", shape);
        if (low >= high) detail::fail<Error>("low, ", low.value, ", must be less than high, ", high.value);
        if (!detail::holds_whole_numbers(dtype, low, high - 1))
            detail::fail<DTypeError>(dtype, " cannot hold every number from ", low.value, " to ", high - 1);
        if (Tensor y = detail::traced_draw(position_, {Kind::Integers, shape, dtype, 0, low, high}); y.defined())
            return y;
        const auto first = static_cast<std::uint64_t>(low.value);
        const std::uint64_t range = static_cast<std::uint64_t>(high.value) - first;
        const detail::Draw draw(position_);
        return detail::generate(shape, dtype, [&](detail::Index) {
            return static_cast<detail::Index>(first + detail::next_below(position_, range));
        });
    }

    /// 1 with probability `p`, and else 0.
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor bernoulli(double p, const Shape& shape, DType dtype = DType::F32) {
        const detail::Call call("bernoulli", shape);
        require_probability(p);
        return draw_pairs({Kind::Bernoulli, shape, dtype, p}, [p](detail::RandomBits bits) {
            return std::pair(detail::unit_interval(bits.first) < p, detail::unit_interval(bits.second) < p);
        });
    }

    // The same three streams as F32, made on a device.

    NABLA_LAZY [[nodiscard]] Tensor uniform(const Shape& shape, [[maybe_unused]] Device device) {
#ifdef NABLA_VULKAN
        if (!device.is_cpu()) return draw_on(device, "uniform", Kind::Uniform, shape);
#endif
        return uniform(shape);
    }

    NABLA_LAZY [[nodiscard]] Tensor normal(const Shape& shape, [[maybe_unused]] Device device) {
#ifdef NABLA_VULKAN
        if (!device.is_cpu()) return draw_on(device, "normal", Kind::Normal, shape);
#endif
        return normal(shape);
    }

    NABLA_LAZY [[nodiscard]] Tensor bernoulli(double p, const Shape& shape, [[maybe_unused]] Device device) {
#ifdef NABLA_VULKAN
        if (!device.is_cpu()) return draw_on(device, "bernoulli", Kind::Bernoulli, shape, p);
#endif
        return bernoulli(p, shape);
    }

    /// `bernoulli` with a probability for each element, in their dtype.
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor bernoulli(const Tensor& probabilities) {
        using namespace detail;
        const Call call("bernoulli", probabilities);
        const DrawRequest request{Kind::EachBernoulli, shape_of(probabilities), body(probabilities).dtype, 0, 0, 0,
                                  &probabilities};
        if (Tensor y = traced_draw(position_, request); y.defined()) return y;
        NABLA_ON_DEVICE((probabilities), placed(bernoulli(gpu::fall_back(probabilities)), device_of(probabilities)));
        const Tensor wide = dense(probabilities, DType::F64);
        const double* const p = elements<double>(wide);
        std::for_each(p, p + shape_of(wide).numel(), require_probability);
        const Draw draw(position_);
        return generate(shape_of(wide), body(probabilities).dtype,
                        [&](Index i) { return next_unit(position_) < p[i]; });
    }

    /// For each row along the last axis, an I64 position drawn with the probabilities softmax(row).
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor categorical(const Tensor& logits) {
        using namespace detail;
        const Call call("categorical", logits);
        const Index classes = shape_of(logits)[-1];
        if (classes == 0) fail<ShapeError>("the last axis is empty");
        const Shape rows = shape_of(logits).without(-1);
        if (Tensor y = traced_draw(position_, {Kind::Categorical, rows, DType::I64, 0, 0, 0, &logits}); y.defined())
            return y;
        NABLA_ON_DEVICE((logits), placed(categorical(gpu::fall_back(logits)), device_of(logits)));
        const Tensor wide = dense(logits, DType::F64);
        const Draw draw(position_);
        StreamPosition advanced = position_; // an error leaves the stream where it was
        Tensor result = generate(rows, DType::I64, [&](Index row) {
            const double* const x = elements<double>(wide) + row * classes;
            const double largest = *std::max_element(x, x + classes);
            double total = 0;
            for (Index i = 0; i < classes; ++i) total += std::exp(x[i] - largest);
            if (is_not_a_number(total)) fail<Error>("row ", row, " holds NaN or +inf, or only -inf");
            const double threshold = next_unit(advanced) * total;
            double sum = 0;
            for (Index i = 0; i + 1 < classes; ++i)
                if ((sum += std::exp(x[i] - largest)) > threshold) return i;
            return classes - 1;
        });
        position_ = advanced;
        return result;
    }

    /// 0 to n - 1 as I64, in an order drawn by the Fisher-Yates shuffle.
    NABLA_LAZY [[nodiscard]] NABLA_NOINLINE Tensor permutation(Integer n) {
        using namespace detail;
        const Call call("permutation");
        const Shape shape(n.value);
        if (Tensor y = traced_draw(position_, {Kind::Permutation, shape, DType::I64}); y.defined()) return y;
        Tensor result = uninitialized(shape, DType::I64);
        const Draw draw(position_);
        Index* const order = elements<Index>(result);
        for (Index i = 0; i < n; ++i) {
            order[i] = i;
            std::swap(order[i], order[next_below(position_, static_cast<std::uint64_t>(i) + 1)]);
        }
        return result;
    }

private:
    friend struct detail::RandomDraw;
    using Kind = detail::DrawRequest::Kind;

    void note_move() const {
        if (!detail::Tracer::current) detail::note_change(&position_);
    }

    static void require_float(DType dtype) {
        if (!detail::is_float(dtype))
            detail::fail<DTypeError>("the dtype must be a float, not ", dtype, "; see randint");
    }

    static void require_probability(double p) {
        if (!(p >= 0 && p <= 1)) detail::fail<Error>("a probability must be from 0 to 1");
    }

    static double next_unit(detail::StreamPosition& position) {
        return detail::unit_interval(detail::philox(position.seed, position.counter++).first);
    }

    /// Not a std::pair, for which GCC on AArch64 prints pages of notes about its calling convention.
    struct TwoDraws {
        double first, second;
    };

    /// Each position of the stream gives two elements.
    template <class Function>
    Tensor draw_pairs(const detail::DrawRequest& request, const Function& function) {
        using namespace detail;
        if (Tensor y = traced_draw(position_, request); y.defined()) return y;
        const Shape& shape = request.shape;
        const DType dtype = request.dtype;
        Tensor result = uninitialized(shape, float_type(dtype));
        const Draw draw(position_);
        const Index count = shape.numel();
        char* const data = elements<char>(result);
        const auto store = [data, dtype](Index i, auto value) {
            if (dtype == DType::F64) reinterpret_cast<double*>(data)[i] = static_cast<double>(value);
            else reinterpret_cast<float*>(data)[i] = static_cast<float>(value);
        };
        parallel_ranges(divide_up(count, 2), 64, [&](Index begin, Index end) {
            for (Index i = begin; i < end; ++i) {
                const auto pair = function(philox(position_.seed, position_.counter + static_cast<std::uint64_t>(i)));
                store(2 * i, pair.first);
                if (2 * i + 1 < count) store(2 * i + 1, pair.second);
            }
        });
        if (dtype != float_type(dtype)) result = cast(result, dtype);
        position_.counter += static_cast<std::uint64_t>(divide_up(count, 2));
        return result;
    }

#ifdef NABLA_VULKAN
    NABLA_LAZY Tensor draw_on(Device device, const char* name, Kind kind, const Shape& shape, double p = 0) {
        const detail::Call call(name, shape);
        require_probability(p);
        if (Tensor y = detail::traced_draw(position_, {kind, shape, DType::F32, p, 0, 0, nullptr, device}); y.defined())
            return y;
        const auto distribution = static_cast<detail::gpu::Distribution>(kind); // both begin with the same three
        const detail::Draw draw(position_);
        Tensor result = detail::gpu::draw(distribution, shape, device, position_, p);
        position_.counter += static_cast<std::uint64_t>(detail::divide_up(shape.numel(), 2));
        return result;
    }
#endif

    detail::StreamPosition position_;
};
NABLA_COMPILED_ONCE(Tensor Random::uniform(const Shape&, DType));
NABLA_COMPILED_ONCE(Tensor Random::normal(const Shape&, DType));
NABLA_COMPILED_ONCE(Tensor Random::randint(Integer, Integer, const Shape&, DType));
NABLA_COMPILED_ONCE(Tensor Random::bernoulli(double, const Shape&, DType));
NABLA_COMPILED_ONCE(Tensor Random::bernoulli(const Tensor&));
NABLA_COMPILED_ONCE(Tensor Random::categorical(const Tensor&));
NABLA_COMPILED_ONCE(Tensor Random::permutation(Integer));

} // namespace nabla
