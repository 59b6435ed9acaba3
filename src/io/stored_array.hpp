// An array as a file describes it, and the way from its bytes to a Tensor.
#pragma once

#include "../tensor/storage.hpp"
#include "float8.hpp"
#include "input.hpp"

namespace nabla::detail {

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
template <class>
inline constexpr bool is_little_endian = false;
#else
template <class>
inline constexpr bool is_little_endian = true;
#endif

/// A type of element in a file, and the dtype that holds all its values. For U64 that is so only below 2^63.
struct StoredType {
    char name[12]; ///< in safetensors
    char kind;     ///< in npy, whose name is this letter and the size; none if NumPy lacks the type
    std::uint8_t size;
    DType dtype;
    Float8 float8 = Float8::No;
};

/// Each dtype's own type stands at its number.
inline constexpr StoredType stored_types[] = {{"F32", 'f', 4, DType::F32},
                                              {"F64", 'f', 8, DType::F64},
                                              {"F16", 'f', 2, DType::F16},
                                              {"BF16", 0, 2, DType::BF16},
                                              {"I8", 'i', 1, DType::I8},
                                              {"U8", 'u', 1, DType::U8},
                                              {"I32", 'i', 4, DType::I32},
                                              {"I64", 'i', 8, DType::I64},
                                              {"BOOL", 'b', 1, DType::Bool},
                                              {"I16", 'i', 2, DType::I32},
                                              {"U16", 'u', 2, DType::I32},
                                              {"U32", 'u', 4, DType::I64},
                                              {"U64", 'u', 8, DType::I64},
                                              {"F8_E4M3", 0, 1, DType::BF16, Float8::E4M3},
                                              {"F8_E5M2", 0, 1, DType::BF16, Float8::E5M2},
                                              {"F8_E4M3FNUZ", 0, 1, DType::BF16, Float8::E4M3Fnuz},
                                              {"F8_E5M2FNUZ", 0, 1, DType::BF16, Float8::E5M2Fnuz},
                                              {"F8_E8M0", 0, 1, DType::BF16, Float8::E8M0}};

template <class Lazy = void>
const StoredType& stored_type(DType dtype) {
    static_assert(is_little_endian<Lazy>, "files need a little-endian processor");
    return stored_types[static_cast<int>(dtype)];
}

struct StoredArray {
    const StoredType* type = nullptr;
    Dims extents;
    bool big_endian = false;
    bool fortran_order = false;

    /// Refuses what would make Shape raise an error, or a count of bytes overflow.
    bool add_extent(Input& input, Index extent) {
        if (extents.rank() == max_rank) return input.decline("it has more axes than the limit of ", max_rank);
        extents.push_back(extent);
        if (product_overflows(span_, extent) || span_ * extent > max_index / 8)
            return input.refuse("the size of its shape overflows 64 bits");
        span_ *= std::max<Index>(extent, 1);
        empty_ = empty_ || extent == 0;
        return true;
    }

    Index count() const { return empty_ ? 0 : span_; }
    Index bytes() const { return count() * type->size; }

    /// Whether some patterns of bits are not values of the dtype.
    bool can_be_invalid() const { return type->kind == 'b' || (type->kind == 'u' && type->size == 8); }

    /// Whether the bytes are those of a contiguous tensor.
    bool is_as_in_memory() const { return type->size == size_of(type->dtype) && !big_endian && !fortran_order; }

private:
    Index span_ = 1;
    bool empty_ = false;
};

/// Visits the places of a contiguous tensor with the first axis fastest.
class FortranOrder {
public:
    explicit FortranOrder(const Body& tensor) : tensor_(tensor) {}

    Index next() {
        const Index place = place_;
        for (int axis = 0; axis < tensor_.shape.rank(); ++axis) {
            const Index stride = tensor_.strides.begin()[axis];
            place_ += stride;
            if (++position_[axis] < tensor_.shape.begin()[axis]) break;
            place_ -= std::exchange(position_[axis], 0) * stride;
        }
        return place;
    }

private:
    const Body& tensor_;
    Index position_[max_rank] = {};
    Index place_ = 0;
};

/// Calls `store(bits)` for each element, in our byte order and widened to 64 bits, unless one is invalid.
template <class Stream, class Store>
bool decode_elements(Stream& stream, const StoredArray& array, const Store& store) {
    const int size = array.type->size;
    const std::uint64_t sign = std::uint64_t{1} << (8 * size - 1);
    const std::uint64_t largest = !array.can_be_invalid() ? ~std::uint64_t{0} : size == 1 ? 1 : sign - 1;
    unsigned char chunk[256];
    for (Index left = array.bytes(); left > 0; left -= Index{sizeof chunk}) {
        const Index count = std::min(left, Index{sizeof chunk});
        if (!stream.read(chunk, count)) return false;
        for (const unsigned char* element = chunk; element < chunk + count; element += size) {
            std::uint64_t bits = 0;
            for (int i = 0; i < size; ++i) bits = bits << 8 | element[array.big_endian ? i : size - 1 - i];
            if (bits > largest)
                return size == 1 ? stream.input.refuse("it holds a Bool that is neither 0 nor 1: ", bits)
                                 : stream.input.decline("it holds a uint64 that does not fit I64: ", bits);
            store(array.type->kind == 'i' ? (bits ^ sign) - sign : bits);
        }
    }
    return true;
}

/// Passes over the elements, and allocates nothing.
template <class Stream>
bool check_elements(Stream& stream, const StoredArray& array) {
    return array.can_be_invalid() ? decode_elements(stream, array, [](std::uint64_t) {}) : stream.skip(array.bytes());
}

/// The bytes are read into the second half of the target, where widening them from the front overwrites none too soon.
template <class Stream>
void read_float8(Stream& stream, const StoredArray& array, char* target) {
    const Index count = array.count();
    if (!stream.read(target + count, count)) return;
    std::uint16_t widened[256];
    for (int byte = 0; byte < 256; ++byte) widened[byte] = widen_float8(array.type->float8, byte);
    for (Index i = 0; i < count; ++i)
        std::memcpy(target + 2 * i, &widened[static_cast<unsigned char>(target[count + i])], 2);
}

/// Reads the elements straight into a new contiguous tensor. The caller has seen that the stream holds that many.
template <class Stream>
Tensor read_elements(Stream& stream, const StoredArray& array) {
    Tensor result = uninitialized(array.extents, stored_type<Stream>(array.type->dtype).dtype);
    const Body& target = body(result);
    if (array.is_as_in_memory() && !array.can_be_invalid()) {
        stream.read(target.data, array.bytes());
        return result;
    }
    if (array.type->float8 != Float8::No) {
        read_float8(stream, array, target.data);
        return result;
    }
    const Index size = size_of(target.dtype);
    FortranOrder fortran(target);
    Index done = 0;
    decode_elements(stream, array, [&](std::uint64_t bits) {
        std::memcpy(target.data + size * (array.fortran_order ? fortran.next() : done++), &bits, to_size(size));
    });
    return result;
}

} // namespace nabla::detail
