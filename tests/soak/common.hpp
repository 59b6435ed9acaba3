// What the soak tests share: exact snapshots of values, and a model with one layer of each kind.
#pragma once

#include "../support.hpp"

#include <functional>
#include <memory>

namespace soak {

using namespace support;

#ifdef SOAK_QUICK
inline constexpr bool is_quick = true;
#else
inline constexpr bool is_quick = false;
#endif

/// Equal only for equal values, bit for bit. It holds no library memory, so taking one keeps no buffer shared.
class Snapshot {
public:
    template <class... Parts>
    static Snapshot of(const Parts&... parts) {
        Snapshot snapshot;
        (snapshot.add(parts), ...);
        return snapshot;
    }

    void add(const Snapshot& other) { bytes_ += other.bytes_; }
    void add(std::string_view text) { bytes_.append(text).append(";"); }
    void add(double number) { add_bytes(&number, sizeof number); }

    void add(const Tensor& x) {
        if (!x.defined()) return add("undefined");
        for (const Int extent : x.shape()) add_bytes(&extent, sizeof extent);
        const std::vector<double> values = x.to_vector<double>();
        add_bytes(values.data(), values.size() * sizeof(double));
    }

    void add(const Var& x) {
        add(x.defined() ? x.value() : Tensor());
        add(x.grad());
    }

    template <class Item>
    void add(const List<Item>& items) {
        for (const Item& item : items) add(item);
    }

    template <class Map, class = typename Map::mapped_type>
    void add(const Map& map) {
        for (const auto& [name, value] : map) add(of(std::string_view(name), value));
    }

    bool operator==(const Snapshot& other) const { return bytes_ == other.bytes_; }

private:
    void add_bytes(const void* start, std::size_t count) { add({static_cast<const char*>(start), count}); }

    std::string bytes_;
};

/// Sorts images of (1, 4, 4) into three classes.
struct Network : nn::Module {
    Random random{1};
    nn::Conv2d convolution{1, 2, 3, random};
    nn::BatchNorm2d norm{2};
    nn::Dropout dropout{0.25, random};
    nn::MultiheadAttention attention{4, 2, random};
    nn::Linear head{8, 3, random};

    void members(nn::Members& add) override {
        add("convolution", convolution)("norm", norm)("dropout", dropout)("attention", attention)("head", head);
    }

    /// Of a batch that the seed chooses.
    Var loss(int seed) const {
        Random batch(seed);
        const Var features = dropout(norm(convolution(batch.normal({3, 1, 4, 4}))).relu());
        const Var mixed = attention(features.flatten(2).transpose(0, 1)).transpose(0, 1);
        return nn::cross_entropy(head(mixed.flatten(1)), batch.randint(0, 3, {3}));
    }
};

/// Symmetric, positive definite and well conditioned, if the shape is square.
inline Tensor definite(const Shape& shape, DType dtype = F64) {
    const Tensor x = Random(2).uniform(shape, dtype);
    return shape[-1] == shape[-2] ? x + x.transpose() + Tensor::eye(shape[-1], dtype) * (2 * shape[-1]) : x;
}

} // namespace soak
