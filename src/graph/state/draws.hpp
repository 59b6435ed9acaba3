// Random draws in a trace.
//
// A number depends only on a seed and a position, and how far a draw moves the position depends only on its shape. So
// where a generator stood at the start of the call is an input of the trace, and each draw is an instruction on that
// and a fixed offset. Under `vmap` the input has a batch: each sample starts where a loop would have come to by then.
#pragma once

#include "../../nn/dropout.hpp"
#include "../../ops/conversion.hpp"
#include "watch.hpp"

namespace nabla::detail {

/// A draw for each position, which is a seed and a counter along the last axis of the first input. The second input is
/// the draw's operand, if it has one.
struct RandomDraw : Discrete<2> {
    static constexpr const char* name = "random";
    static constexpr int optional_inputs = 1;
    static constexpr bool evals_anywhere = true;
    static constexpr bool checks_values = true;
    using Kind = DrawRequest::Kind;

    /// As in a DrawRequest.
    struct Attributes {
        Attribute<Kind> kind;
        Shape shape;
        Attribute<DType> dtype;
        Attribute<double> p;
        Index low, high;
        Attribute<Device> device;
        std::uint64_t offset; ///< is added to the counter
    };

    /// How far a draw moves the counter.
    NABLA_LAZY static std::uint64_t length_of(const DrawRequest& request) {
        const Index count = request.shape.numel();
        if (request.kind == Kind::Positions) return static_cast<std::uint64_t>(count * request.low);
        return static_cast<std::uint64_t>(request.kind <= Kind::Bernoulli ? divide_up(count, 2) : count);
    }

    NABLA_LAZY static Spec infer(const Attributes& a, const Tensor& positions, const Tensor&) {
        Dims shape = shape_of(positions).without(-1);
        for (const Index extent : a.shape) shape.push_back(extent);
        if (a.kind == Kind::Positions) shape.push_back(2);
        return {shape, a.dtype, Device(a.device)};
    }

    NABLA_LAZY static void eval(const Attributes& a, const Tensor& positions, const Tensor& operand, const Tensor& y) {
        const Tensor starts = dense(positions, DType::I64);
        const Tensor operands = operand.defined() ? dense(operand, body(operand).dtype) : operand;
        const auto part = [&](const Tensor& x, Index number) {
            Shape shape = shape_of(x);
            for (int axis = 1; axis < shape_of(starts).rank(); ++axis) shape = shape.without(0);
            return view(x, shape, contiguous_strides(shape), number * shape.numel());
        };
        const Index count = a.shape.numel();
        for (Index number = 0; 2 * number < shape_of(starts).numel(); ++number) {
            StreamPosition start = position_in(starts, number);
            start.counter += a.offset;
            if (a.kind == Kind::LayerKey) {
                elements<std::uint64_t>(y)[number] = next_layer_key(start);
            } else if (a.kind == Kind::Positions) {
                std::uint64_t* to = elements<std::uint64_t>(y) + 2 * number * count;
                for (Index i = 0; i < count; ++i, start.counter += static_cast<std::uint64_t>(a.low)) {
                    *to++ = start.seed;
                    *to++ = start.counter;
                }
            } else {
                overwrite(part(y, number), drawn(a, start, operands.defined() ? part(operands, number) : operands));
            }
        }
    }

private:
    NABLA_LAZY static Tensor drawn(const Attributes& a, StreamPosition start, const Tensor& operand) {
        Random random(0);
        random.position_ = start;
        const Device device = a.device;
        switch (a.kind) {
        case Kind::Uniform: return device.is_cpu() ? random.uniform(a.shape, a.dtype) : random.uniform(a.shape, device);
        case Kind::Normal: return device.is_cpu() ? random.normal(a.shape, a.dtype) : random.normal(a.shape, device);
        case Kind::Bernoulli:
            return device.is_cpu() ? random.bernoulli(a.p, a.shape, a.dtype) : random.bernoulli(a.p, a.shape, device);
        case Kind::Integers: return random.randint(a.low, a.high, a.shape, a.dtype);
        case Kind::EachBernoulli: return random.bernoulli(operand);
        case Kind::Categorical: return random.categorical(operand);
        default: return random.permutation(a.shape[0]);
        }
    }
};

// No public operation applies it, but only a trace.
template <>
inline constexpr std::uint32_t primitive_id<RandomDraw> = id_of_name("RandomDraw");

/// The draw from `offset` behind `start`, as an operation.
NABLA_LAZY Tensor draw_from(const Tensor& start, std::uint64_t offset, const DrawRequest& r) {
    const Tensor none;
    const Tensor y = apply<RandomDraw>({r.kind, r.shape, r.dtype, r.p, r.low, r.high, r.device, offset}, start,
                                       r.operand ? r.operand->on(Device::cpu()) : none);
    return r.operand ? y.on(device_of(*r.operand)) : y;
}

/// The same for a generator that is no input of any trace, and so moves now.
NABLA_LAZY Tensor draw_from(StreamPosition& position, const DrawRequest& request) {
    const Draw draw(position);
    Tensor y = draw_from(stream_tensor(position), 0, request);
    position.counter += RandomDraw::length_of(request);
    return y;
}

/// What a traced function has done to the generators that it met: Randoms, and the streams of Dropout layers. Each
/// stands some way behind where one from outside the function stood at the start, or else comes from a seed. Those from
/// a seed draw as usual, so their numbers are constants.
template <class = void>
class Generators {
public:
    static constexpr std::size_t seeded = NodeSet::absent;

    struct Generator {
        StreamPosition* position; ///< null for a layer's stream, and once the Random is destroyed
        Var stream;               ///< the layer's
        bool is_own;              ///< the function made it
        StreamPosition initial;

        std::size_t source; ///< the number of the one from outside, or `seeded`
        std::uint64_t offset = 0;
        Tensor start = {}; ///< the placeholder for `initial`, once something needs it
        Var leaf = {};     ///< under `compile`, by which a Random is among the captured values
    };

    List<Generator> all;

    /// One that is not known yet is from outside. `stream` is given for a layer's.
    std::size_t number_of(const StreamPosition& position, Node* stream = nullptr) {
        const Node* const key = stream ? stream : address_key(&position);
        if (const std::size_t known = known_as(key); known != NodeSet::absent) return known;
        auto* const place = stream ? nullptr : const_cast<StreamPosition*>(&position);
        return add(key, {place, handle_to({}, stream), false, position, all.size()});
    }

    /// Gives whether it comes from a seed.
    bool made(StreamPosition& position, const StreamPosition* original) {
        add(address_key(&position), {&position, {}, true, position, seeded});
        return !original || assign(position, *original);
    }

    bool assign(const StreamPosition& target, const StreamPosition& source) {
        const std::size_t from = number_of(source), to = number_of(target);
        all[to].offset = all[from].offset;
        return (all[to].source = all[from].source) == seeded;
    }

    void forget(const void* address) {
        const std::size_t number = known_as(address_key(address));
        if (number == NodeSet::absent || all[number].position != address) return;
        all[number].position = nullptr;
        numbers_[addresses_.number_of(address_key(address))] = NodeSet::absent;
    }

    /// Puts those from outside back where they stood, in case the function has given one a seed.
    void rewind() {
        for (std::size_t number = 0; number < all.size(); ++number)
            if (all[number].position && !all[number].is_own && all[number].source != number)
                *all[number].position = all[number].initial;
    }

private:
    std::size_t known_as(const Node* key) const {
        const std::size_t number = addresses_.number_of(key);
        return number == NodeSet::absent ? number : numbers_[number];
    }

    std::size_t add(const Node* key, Generator generator) {
        all.push_back(std::move(generator));
        if (addresses_.add(key)) numbers_.push_back(0);
        return numbers_[addresses_.number_of(key)] = all.size() - 1;
    }

    NodeSet addresses_;
    List<std::size_t> numbers_; ///< for each of `addresses_`, of the generator that is there now
};

} // namespace nabla::detail
