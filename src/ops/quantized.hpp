// Weights of 8 or 4 bits. kernels/quantized/layout.hpp says how they lie in memory.
#pragma once

#include "../tensor/tensor_map.hpp"
#include "indexing.hpp"
#include "quantized_primitives.hpp"

namespace nabla {
namespace detail {

struct QuantizedAccess;

/// A file has three entries for a quantized weight. "layout" is I64: the layout's version, the bits, and the extents.
NABLA_LAZY Text entry_name(std::string_view prefix, std::string_view part) {
    const Workspace<char> text(static_cast<Index>(prefix.size() + part.size()));
    std::copy(part.begin(), part.end(), std::copy(prefix.begin(), prefix.end(), text.data()));
    return std::string_view(text.data(), prefix.size() + part.size());
}

NABLA_LAZY Tensor layout_entry(const Shape& shape, int bits) {
    Tensor entry = uninitialized(2 + shape.rank(), DType::I64);
    Index* const numbers = elements<Index>(entry);
    numbers[0] = QuantizedLayout::version;
    numbers[1] = bits;
    std::copy(shape.begin(), shape.end(), numbers + 2);
    return entry;
}

/// An entry that must be there, with this dtype and one axis.
NABLA_LAZY const Tensor& checked_entry(const TensorMap& map, const Text& name, DType dtype,
                                       std::optional<Index> length = {}) {
    const auto found = map.find(name);
    if (found == map.end() || !found->second.defined()) fail<Error>(name.c_str(), " is missing");
    const Body& entry = body(found->second);
    if (entry.dtype != dtype) fail<DTypeError>(name.c_str(), " is ", entry.dtype, ", not ", dtype);
    if (entry.shape.rank() != 1) fail<ShapeError>(name.c_str(), " is ", entry.shape, ", and must have one axis");
    if (length && entry.shape[0] != *length)
        fail<ShapeError>(name.c_str(), " is ", entry.shape, " for ", Shape(*length));
    return found->second;
}

inline void require_bits(Index bits) {
    if (bits != 8 && bits != 4) fail<Error>("the bits must be 8 or 4, not ", bits);
}

} // namespace detail

/// Constant weights, each a small integer times the scale of its group, which is 32 neighbours along the last axis.
/// `quantize` makes them, and `nn::linear` multiplies by them. Copies share their memory.
class Quantized {
public:
    /// Undefined weights. Any use but `defined()` and assignment is an Error.
    Quantized() = default;

    /// What `Module::quantize` has made of a layer's weight. It is undefined if that still holds floats.
    [[nodiscard]] static Quantized of(const Var& weight);

    [[nodiscard]] bool defined() const { return codes_.defined(); }
    [[nodiscard]] Shape shape() const { return checked("shape").shape_; }
    [[nodiscard]] int bits() const { return checked("bits").bits_; }
    [[nodiscard]] Device device() const { return detail::device_of(checked("device").codes_); }

    /// Of the codes and the scales together.
    [[nodiscard]] std::int64_t bytes() const {
        return detail::shape_of(checked("bytes").codes_).numel() + 2 * detail::shape_of(scales_).numel();
    }

    NABLA_LAZY [[nodiscard]] Quantized on(Device target) const {
        const detail::Call call("on", checked("on").shape_);
        return {shape_, bits_, codes_.on(target), scales_.on(target)};
    }

    /// All the weights as F32, which holds them exactly.
    NABLA_LAZY [[nodiscard]] Tensor dequantize() const {
        const detail::Call call("dequantize", checked("dequantize").shape_);
        return detail::apply<detail::Dequantize>({shape_, bits_}, codes_, scales_, Tensor());
    }

    /// `dequantize().take(indices)`, at the cost of the rows that are taken.
    template <class Indices>
    [[nodiscard]] detail::For<Tensor, Indices> take(const Indices& indices) const {
        using namespace detail;
        const Call call("take", checked("take").shape_, indices);
        if (shape_.rank() == 1) return dequantize().take(indices);
        require_one_device(codes_, indices);
        return apply<Dequantize>({shape_, bits_}, codes_, scales_,
                                 apply<ResolveIndices>({shape_, 0, device()}, indices));
    }

    /// The entries "codes", "scales" and "layout", each behind `prefix`. It copies no weight.
    NABLA_LAZY [[nodiscard]] TensorMap state_dict(std::string_view prefix = "") const {
        using namespace detail;
        const Call call("state_dict", checked("state_dict").shape_);
        return {{entry_name(prefix, "codes"), codes_},
                {entry_name(prefix, "scales"), scales_},
                {entry_name(prefix, "layout"), layout_entry(shape_, bits_)}};
    }

    /// The way back. It shares the map's memory, so weights that were loaded in place stay there.
    NABLA_LAZY [[nodiscard]] static Quantized from_state_dict(const TensorMap& map, std::string_view prefix = "") {
        using namespace detail;
        const Call call("from_state_dict");
        const Text name = entry_name(prefix, "layout");
        const Tensor entry = readable(checked_entry(map, name, DType::I64), DType::I64);
        const Index* const numbers = elements<Index>(entry);
        const Index count = shape_of(entry).numel();
        if (count > 0 && numbers[0] != QuantizedLayout::version)
            fail<Error>(name.c_str(), " has version ", numbers[0], ", and this library reads version ",
                        QuantizedLayout::version);
        bool is_valid = count > 2 && count <= 2 + max_rank && (numbers[1] == 8 || numbers[1] == 4);
        Dims extents;
        for (Index i = 2, product = 2; is_valid && i < count; ++i) { // twice the count of weights must fit
            is_valid = numbers[i] >= 0 && !product_overflows(product, numbers[i]);
            if (is_valid && numbers[i] > 0) product *= numbers[i];
            extents.push_back(numbers[i]);
        }
        if (!is_valid) fail<Error>(name.c_str(), " must hold the version, 8 or 4 bits, and a shape");
        const QuantizedLayout layout = QuantizedExtents::of(extents, numbers[1]).layout();
        const Tensor& codes = checked_entry(map, entry_name(prefix, "codes"), DType::U8, layout.code_bytes());
        const Tensor& scales = checked_entry(map, entry_name(prefix, "scales"), DType::BF16, layout.scale_count());
        require_one_device(codes, scales);
        return {extents, layout.bits, dense(codes, DType::U8), dense(scales, DType::BF16)};
    }

    friend void describe(detail::Message& message, const Quantized& weights) {
        if (!weights.defined()) message.add("Quantized(undefined)");
        else
            message.add("Quantized(shape ", weights.shape_, ", ", weights.bits_, " bits, ", weights.bytes(), " bytes)");
    }

#ifndef NABLA_NO_IO
    friend std::ostream& operator<<(std::ostream& stream, const Quantized& weights) {
        return detail::print(stream, weights);
    }
#endif

private:
    friend struct detail::QuantizedAccess;

    Quantized(const Shape& shape, int bits, Tensor codes, Tensor scales)
        : shape_(shape), bits_(bits), codes_(std::move(codes)), scales_(std::move(scales)) {}

    const Quantized& checked(const char* name) const {
        const detail::Call call(name);
        if (!defined()) detail::fail<Error>("the quantized weights are undefined: they were moved from or never set");
        return *this;
    }

    Shape shape_;
    int bits_ = 0;
    Tensor codes_, scales_;
};

namespace detail {

/// The library's way to the private parts of a Quantized.
struct QuantizedAccess {
    static Quantized make(const Shape& shape, Index bits, Tensor codes, Tensor scales) {
        return {shape, static_cast<int>(bits), std::move(codes), std::move(scales)};
    }
    static const Shape& shape(const Quantized& weights, const char* call) { return weights.checked(call).shape_; }

    template <class Q>
    static auto& codes(Q& weights) {
        return weights.codes_;
    }
    template <class Q>
    static auto& scales(Q& weights) {
        return weights.scales_;
    }
};

} // namespace detail

/// Rounds weights to 8 or 4 bits, plus 16 bits of scale for each group. No gradient passes through it.
template <class X>
[[nodiscard]] detail::For<Quantized, X> quantize(const X& weights, Integer bits) {
    using namespace detail;
    const Call call("quantize", weights);
    require_bits(bits);
    std::array<Tensor, 2> parts = apply<Quantize>({bits}, weights);
    return QuantizedAccess::make(shape_of(weights), bits, std::move(parts[0]), std::move(parts[1]));
}

} // namespace nabla
