// A vector of one 32-bit integer, which may also be read as four bytes. It serves where there are no instructions for
// dot products of bytes, and states what kernels may ask of such a vector: byte_vec.hpp has the same interface.
#pragma once

#include "../../core/half.hpp"
#include "lane.hpp"

namespace nabla::detail::NABLA_ISA {

struct ByteLane {
    using Floats = Lane<float>; ///< with as many lanes
    static constexpr int width = 1;
    static constexpr int registers = 16;

    /// x86 multiplies unsigned bytes by signed ones, and ARM signed by signed. So the first factor of `dot` is unsigned
    /// if this is 128, and signed if it is 0. `^` with it adds it to a signed byte.
    static constexpr int dot_offset = 0;
    /// The same for `dot_32<8>`.
    static constexpr int dot_32_offset = 0;

    std::uint32_t lanes;

    ByteLane() = default;
    /// The same number in every lane.
    NABLA_INLINE explicit ByteLane(std::int32_t number) : lanes(static_cast<std::uint32_t>(number)) {}

    /// Four bytes for each lane, with no alignment.
    NABLA_INLINE static ByteLane load(const void* from) {
        ByteLane result;
        std::memcpy(&result.lanes, from, 4);
        return result;
    }
    NABLA_INLINE void store(void* to) const { std::memcpy(to, &lanes, 4); }
    /// The same four bytes in every lane.
    NABLA_INLINE static ByteLane broadcast(const void* from) { return load(from); }
    /// The lowest byte of each lane.
    NABLA_INLINE void store_bytes(void* to) const {
        *static_cast<std::uint8_t*>(to) = static_cast<std::uint8_t>(lanes);
    }

    /// All arithmetic wraps around, that of the dot products too.
    NABLA_INLINE ByteLane operator+(ByteLane other) const { return of(lanes + other.lanes); }
    NABLA_INLINE ByteLane operator-(ByteLane other) const { return of(lanes - other.lanes); }
    NABLA_INLINE ByteLane operator*(ByteLane other) const { return of(lanes * other.lanes); }
    NABLA_INLINE ByteLane operator&(ByteLane other) const { return of(lanes & other.lanes); }
    NABLA_INLINE ByteLane operator^(ByteLane other) const { return of(lanes ^ other.lanes); }

    /// Of each byte, as a number from 0 to 15.
    NABLA_INLINE ByteLane low_nibbles() const { return of(lanes & 0x0F0F0F0FU); }
    NABLA_INLINE ByteLane high_nibbles() const { return of(lanes >> 4).low_nibbles(); }

    NABLA_INLINE Floats to_floats() const { return static_cast<std::int32_t>(lanes); }
    /// Of numbers that an int32_t can hold. Halves go to the even neighbour.
    NABLA_INLINE static ByteLane rounded(Floats x) { return ByteLane(static_cast<std::int32_t>(x.round().value)); }
    NABLA_INLINE static Floats load_floats(const BFloat16* from) { return from->widened(); }

    /// Adds to each lane of `sums` the four products of its bytes in `a` and b. It is exact for all bytes. Those of b
    /// are signed.
    NABLA_INLINE static ByteLane dot(ByteLane sums, ByteLane a, ByteLane b) { return sums + dot_of<4>(&a, &b); }

    /// `dot` of eight vectors `a`, each with the next four of the 32 bytes at b. No byte of b may be -128, and if
    /// `Bits` is 4, those of `a` are from 0 to 15. That saves work on processors without a dot product instruction.
    template <int Bits>
    NABLA_INLINE static ByteLane dot_32(ByteLane sums, const ByteLane* a, const std::int8_t* b) {
        return sums + dot_of<32>(a, b);
    }

    /// Without the instruction, `dot` first splits both factors into this many parts. A kernel that uses its factors
    /// many times splits them once, and calls `dot_part` for each pair of parts.
    static constexpr int parts = 1;
    NABLA_INLINE ByteLane part_of_first(int /* part */) const { return *this; }
    NABLA_INLINE ByteLane part_of_second(int /* part */) const { return *this; }
    NABLA_INLINE static ByteLane dot_part(ByteLane sums, ByteLane a, ByteLane b) { return dot(sums, a, b); }

    /// Of whole lanes, as in lane.hpp.
    NABLA_INLINE static void zip(ByteLane& /* a */, ByteLane& /* b */) {}
    NABLA_INLINE static void transpose(ByteLane*) {}

    /// Four rows of bytes become four vectors whose lanes, in order, each hold one column.
    NABLA_INLINE static void interleave(ByteLane* rows) {
        std::uint8_t bytes[16], columns[16];
        std::memcpy(bytes, rows, 16);
        for (int i = 0; i < 16; ++i) columns[i] = bytes[i % 4 * 4 + i / 4];
        for (int i = 0; i < 4; ++i) rows[i] = load(columns + 4 * i);
    }

private:
    NABLA_INLINE static ByteLane of(std::uint32_t bits) { return ByteLane(static_cast<std::int32_t>(bits)); }

    template <int Count>
    NABLA_INLINE static ByteLane dot_of(const void* a, const void* b) {
        const auto *const first = static_cast<const std::uint8_t*>(a), *const second =
                                                                           static_cast<const std::uint8_t*>(b);
        std::int32_t sum = 0;
        for (int i = 0; i < Count; ++i) sum += static_cast<std::int8_t>(first[i]) * static_cast<std::int8_t>(second[i]);
        return ByteLane(sum);
    }
};

/// Takes lanes from each of four vectors in turn.
template <class B>
NABLA_INLINE void zip_four(B* vectors) {
    B::zip(vectors[0], vectors[2]);
    B::zip(vectors[1], vectors[3]);
    B::zip(vectors[0], vectors[1]);
    B::zip(vectors[2], vectors[3]);
}

} // namespace nabla::detail::NABLA_ISA
