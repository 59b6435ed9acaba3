// Vectors of bytes for AVX2, AVX-512 and AArch64. byte_lane.hpp has the same interface, and explains it. `HasDot` says
// whether they may use the dot product instruction: `vpdpbusd` of VNNI, or `sdot`. That is spelled out in assembly,
// since its intrinsic exists only under flags for it, or in a header that is slow to read.
// target.hpp reads this file once for each instruction set.
#ifdef NABLA_TARGET

namespace nabla::detail::NABLA_ISA::NABLA_TARGET {

#if defined(__AVX2__)

#ifdef __AVX512F__
#define NABLA_MM_WHOLE(name) _mm512_##name##_si512
#else
#define NABLA_MM_WHOLE(name) _mm256_##name##_si256
#endif

template <bool HasDot, class V = Vec<float>>
struct Bytes {
    using Floats = V;
    using Register = decltype(NABLA_MM_WHOLE(setzero)());
    static constexpr int width = V::width;
    static constexpr int registers = V::registers;
    static constexpr int dot_offset = 128;
    static constexpr int dot_32_offset = HasDot || width == 16 ? 128 : 0;

    Register lanes;

    // The copy constructor is written out for the reason given in vec.hpp.
    // NOLINTBEGIN(modernize-use-equals-default)
    Bytes() = default;
    NABLA_SIMD Bytes(const Register& from) : lanes(from) {}
    NABLA_SIMD Bytes(const Bytes& other) : lanes(other.lanes) {}
    NABLA_SIMD Bytes& operator=(const Bytes& other) {
        lanes = other.lanes;
        return *this;
    }
    // NOLINTEND(modernize-use-equals-default)
    NABLA_SIMD explicit Bytes(std::int32_t number) : lanes(NABLA_MM(set1_epi32)(number)) {}

    NABLA_SIMD static Bytes load(const void* from) { return NABLA_MM_WHOLE(loadu)(static_cast<const Register*>(from)); }
    NABLA_SIMD void store(void* to) const { NABLA_MM_WHOLE(storeu)(static_cast<Register*>(to), lanes); }
    NABLA_SIMD static Bytes broadcast(const void* from) { return Bytes(static_cast<int>(ByteLane::load(from).lanes)); }

    NABLA_SIMD Bytes operator+(const Bytes& other) const { return NABLA_MM(add_epi32)(lanes, other.lanes); }
    NABLA_SIMD Bytes operator-(const Bytes& other) const { return NABLA_MM(sub_epi32)(lanes, other.lanes); }
    NABLA_SIMD Bytes operator*(const Bytes& other) const { return NABLA_MM(mullo_epi32)(lanes, other.lanes); }
#ifdef __AVX512F__
    NABLA_SIMD Bytes operator&(const Bytes& other) const { return _mm512_and_si512(lanes, other.lanes); }
    NABLA_SIMD Bytes operator^(const Bytes& other) const { return _mm512_xor_si512(lanes, other.lanes); }
#else
    NABLA_SIMD Bytes operator&(const Bytes& other) const { return _mm256_and_si256(lanes, other.lanes); }
    NABLA_SIMD Bytes operator^(const Bytes& other) const { return _mm256_xor_si256(lanes, other.lanes); }
#endif
    NABLA_SIMD Bytes low_nibbles() const { return *this & Bytes(0x0F0F0F0F); }
    NABLA_SIMD Bytes high_nibbles() const { return Bytes(NABLA_MM(srli_epi32)(lanes, 4)).low_nibbles(); }

    NABLA_SIMD V to_floats() const { return typename V::Batch(NABLA_MM(cvtepi32_ps)(lanes)); }
    NABLA_SIMD static Bytes rounded(const V& x) { return NABLA_MM(cvtps_epi32)(x.lanes); }

#ifdef __AVX512F__
    NABLA_SIMD void store_bytes(void* to) const {
        _mm_storeu_si128(static_cast<__m128i*>(to), _mm512_cvtepi32_epi8(lanes));
    }
    NABLA_SIMD static V load_floats(const BFloat16* from) {
        const Register widened = _mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
        return typename V::Batch(_mm512_castsi512_ps(_mm512_slli_epi32(widened, 16)));
    }
#else
    NABLA_SIMD void store_bytes(void* to) const {
        const Register halves = _mm256_shuffle_epi8(lanes, _mm256_set1_epi32(0x0C080400));
        _mm_storel_epi64(static_cast<__m128i*>(to),
                         _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
    }
    NABLA_SIMD static V load_floats(const BFloat16* from) {
        const Register widened = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
        return typename V::Batch(_mm256_castsi256_ps(_mm256_slli_epi32(widened, 16)));
    }
#endif

    NABLA_SIMD static Bytes dot(const Bytes& sums, const Bytes& a, const Bytes& b) {
        Register result = sums.lanes;
        if constexpr (HasDot) {
#if defined(__GNUC__) && defined(__AVX512F__)
            __asm__("vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+v"(result) : "v"(a.lanes), "v"(b.lanes));
#elif defined(__GNUC__)
            __asm__("%{vex%} vpdpbusd {%2, %1, %0|%0, %1, %2}" : "+x"(result) : "x"(a.lanes), "x"(b.lanes));
#endif
        } else {
            const Bytes even = dot_part(sums, a.part_of_first(0), b.part_of_second(0));
            result = dot_part(even, a.part_of_first(1), b.part_of_second(1)).lanes;
        }
        return result;
    }

    template <int Bits>
    NABLA_SIMD static Bytes dot_32(const Bytes& sums, const Bytes* a, const std::int8_t* b) {
        Bytes result = sums;
#if !defined(__AVX512F__) || defined(__AVX512BW__)
        if constexpr (!HasDot && Bits == 4) {
            // 16 products of at most 15 * 127 fit in 16 bits.
            Register pairs = NABLA_MM(maddubs_epi16)(a[0].lanes, broadcast(b).lanes);
            NABLA_UNROLL
            for (int i = 1; i < 8; ++i)
                pairs = in_order(
                    NABLA_MM(add_epi16)(pairs, NABLA_MM(maddubs_epi16)(a[i].lanes, broadcast(b + 4 * i).lanes)));
            return result + NABLA_MM(madd_epi16)(pairs, NABLA_MM(set1_epi16)(1));
        }
#endif
        NABLA_UNROLL
        for (int i = 0; i < 8; ++i) {
            const Bytes factors = broadcast(b + 4 * i);
            if constexpr (dot_32_offset != 0) {
                result = dot(result, a[i], factors);
            } else {
#ifndef __AVX512F__
                // The sign moves from `a` to b. Two products of at most 128 * 127 fit in 16 bits.
                const Register pairs =
                    _mm256_maddubs_epi16(_mm256_abs_epi8(a[i].lanes), _mm256_sign_epi8(factors.lanes, a[i].lanes));
                result = in_order(_mm256_add_epi32(result.lanes, _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
#endif
            }
        }
        return result;
    }

    // `vpmaddubsw` would saturate, so the parts are the even and the odd bytes, widened to 16 bits.
    static constexpr int parts = HasDot ? 1 : 2;
    NABLA_SIMD Bytes part_of_first([[maybe_unused]] int part) const {
#if !defined(__AVX512F__) || defined(__AVX512BW__)
        if constexpr (!HasDot) return part == 0 ? *this & Bytes(0x00FF00FF) : Bytes(NABLA_MM(srli_epi16)(lanes, 8));
#endif
        return *this;
    }
    NABLA_SIMD Bytes part_of_second([[maybe_unused]] int part) const {
#if !defined(__AVX512F__) || defined(__AVX512BW__)
        if constexpr (!HasDot) return NABLA_MM(srai_epi16)(part == 0 ? NABLA_MM(slli_epi16)(lanes, 8) : lanes, 8);
#endif
        return *this;
    }
    NABLA_SIMD static Bytes dot_part(const Bytes& sums, const Bytes& a, const Bytes& b) {
#if !defined(__AVX512F__) || defined(__AVX512BW__)
        if constexpr (!HasDot) return in_order((sums + NABLA_MM(madd_epi16)(a.lanes, b.lanes)).lanes);
        else
#endif
            return dot(sums, a, b);
    }

    NABLA_SIMD static void zip(Bytes& a, Bytes& b) {
        V first = a.as_floats(), second = b.as_floats();
        V::zip(first, second);
        a = bits_of(first);
        b = bits_of(second);
    }
    NABLA_SIMD static void transpose(Bytes* rows) {
        V square[to_size(width)];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) square[i] = rows[i].as_floats();
        V::transpose(square);
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) rows[i] = bits_of(square[i]);
    }

#ifdef __AVX512F__
    /// AVX-512F cannot shuffle bytes. So the square of 4 by 4 bytes in each lane is transposed by shifts.
    NABLA_SIMD static void interleave(Bytes* rows) {
        exchange<8, 0x00FF00FF>(rows[0], rows[1]);
        exchange<8, 0x00FF00FF>(rows[2], rows[3]);
        exchange<16, 0xFFFF>(rows[0], rows[2]);
        exchange<16, 0xFFFF>(rows[1], rows[3]);
        zip_four(rows);
    }
#else
    NABLA_SIMD static void interleave(Bytes* rows) {
        const Register low[] = {_mm256_unpacklo_epi8(rows[0].lanes, rows[1].lanes),
                                _mm256_unpacklo_epi8(rows[2].lanes, rows[3].lanes)};
        const Register high[] = {_mm256_unpackhi_epi8(rows[0].lanes, rows[1].lanes),
                                 _mm256_unpackhi_epi8(rows[2].lanes, rows[3].lanes)};
        NABLA_UNROLL
        for (int i = 0; i < 2; ++i) {
            const Register* const pairs = i == 0 ? low : high;
            const Register first = _mm256_unpacklo_epi16(pairs[0], pairs[1]),
                           second = _mm256_unpackhi_epi16(pairs[0], pairs[1]);
            rows[i] = _mm256_permute2x128_si256(first, second, 0x20);
            rows[i + 2] = _mm256_permute2x128_si256(first, second, 0x31);
        }
    }
#endif

private:
#ifdef __AVX512F__
    NABLA_INLINE V as_floats() const { return typename V::Batch(_mm512_castsi512_ps(lanes)); }
    NABLA_INLINE static Bytes bits_of(const V& x) { return _mm512_castps_si512(x.lanes); }

    /// The bits of `a` outside `Low` change places with those of b inside it.
    template <int Shift, int Low>
    NABLA_INLINE static void exchange(Bytes& a, Bytes& b) {
        const Bytes down = _mm512_srli_epi32(a.lanes, Shift), up = _mm512_slli_epi32(b.lanes, Shift);
        a = up ^ ((a ^ up) & Bytes(Low)); // one instruction, as is the next line
        b = b ^ ((down ^ b) & Bytes(Low));
    }
#else
    NABLA_INLINE V as_floats() const { return typename V::Batch(_mm256_castsi256_ps(lanes)); }
    NABLA_INLINE static Bytes bits_of(const V& x) { return _mm256_castps_si256(x.lanes); }
#endif

    /// Or else GCC forms all terms of a sum before it adds any, and runs out of registers.
    NABLA_INLINE static Register in_order(const Register& sum) {
        Register result = sum;
#if defined(__GNUC__) && !defined(__clang__)
        __asm__("" : "+v"(result));
#endif
        return result;
    }
};

#undef NABLA_MM_WHOLE

#elif defined(__aarch64__) || defined(_M_ARM64)

// Under flags below ARMv8.2 the assembler refuses `sdot`, so it is given as a number: the registers of the sums and of
// the two factors go in at bits 0, 5 and 16 (Arm Architecture Reference Manual for A-profile, "SDOT").
#define NABLA_SDOT(opcode, sums, a, b)                                                                                 \
    __asm__(".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"           \
            ".set .Lnabla_v\\n, \\n\n.endr\n"                                                                          \
            ".inst %c3 + .Lnabla_%0 + (.Lnabla_%1 << 5) + (.Lnabla_%2 << 16)"                                          \
            : "+w"(sums)                                                                                               \
            : "w"(a), "w"(b), "n"(opcode))

template <bool HasDot, class V = Vec<float>>
struct Bytes {
    using Floats = V;
    static constexpr int width = 4;
    static constexpr int registers = 32;
    static constexpr int dot_offset = 0;
    static constexpr int dot_32_offset = 0;

    uint32x4_t lanes;

    Bytes() = default;
    NABLA_SIMD Bytes(const uint32x4_t& from) : lanes(from) {}
    NABLA_SIMD explicit Bytes(std::int32_t number) : lanes(vdupq_n_u32(static_cast<std::uint32_t>(number))) {}

    NABLA_SIMD static Bytes load(const void* from) {
        return vreinterpretq_u32_u8(vld1q_u8(static_cast<const std::uint8_t*>(from)));
    }
    NABLA_SIMD void store(void* to) const { vst1q_u8(static_cast<std::uint8_t*>(to), vreinterpretq_u8_u32(lanes)); }
    NABLA_SIMD static Bytes broadcast(const void* from) { return vdupq_n_u32(ByteLane::load(from).lanes); }
    NABLA_SIMD void store_bytes(void* to) const {
        const uint16x4_t shorts = vmovn_u32(lanes);
        const std::uint32_t bytes = vget_lane_u32(vreinterpret_u32_u8(vmovn_u16(vcombine_u16(shorts, shorts))), 0);
        std::memcpy(to, &bytes, 4);
    }

    NABLA_SIMD Bytes operator+(const Bytes& other) const { return vaddq_u32(lanes, other.lanes); }
    NABLA_SIMD Bytes operator-(const Bytes& other) const { return vsubq_u32(lanes, other.lanes); }
    NABLA_SIMD Bytes operator*(const Bytes& other) const { return vmulq_u32(lanes, other.lanes); }
    NABLA_SIMD Bytes operator&(const Bytes& other) const { return vandq_u32(lanes, other.lanes); }
    NABLA_SIMD Bytes operator^(const Bytes& other) const { return veorq_u32(lanes, other.lanes); }
    NABLA_SIMD Bytes low_nibbles() const { return *this & Bytes(0x0F0F0F0F); }
    NABLA_SIMD Bytes high_nibbles() const { return vreinterpretq_u32_u8(vshrq_n_u8(vreinterpretq_u8_u32(lanes), 4)); }

    NABLA_SIMD V to_floats() const { return typename V::Batch(vcvtq_f32_s32(numbers())); }
    NABLA_SIMD static Bytes rounded(const V& x) { return of(vcvtnq_s32_f32(x.lanes)); }
    NABLA_SIMD static V load_floats(const BFloat16* from) {
        const uint16x4_t bits = vld1_u16(reinterpret_cast<const std::uint16_t*>(from));
        return typename V::Batch(vreinterpretq_f32_u32(vshll_n_u16(bits, 16)));
    }

    NABLA_SIMD static Bytes dot(const Bytes& sums, const Bytes& a, const Bytes& b) {
        Bytes result = sums;
        if constexpr (HasDot) {
#if defined(__ARM_FEATURE_DOTPROD)
            result = of(vdotq_s32(result.numbers(), a.bytes(), b.bytes()));
#elif defined(NABLA_ASKS_CPU)
            NABLA_SDOT(0x4E809400, result.lanes, a.lanes, b.lanes);
#endif
        } else {
            const int16x8_t low = vmull_s8(vget_low_s8(a.bytes()), vget_low_s8(b.bytes()));
            result = result + of(vpaddq_s32(vpaddlq_s16(low), vpaddlq_s16(vmull_high_s8(a.bytes(), b.bytes()))));
        }
        return result;
    }

    template <int Bits>
    NABLA_SIMD static Bytes dot_32(const Bytes& sums, const Bytes* a, const std::int8_t* b) {
        if constexpr (HasDot) {
            return dot_16(dot_16(sums, a, load(b)), a + 4, load(b + 16));
        } else {
            // So many products fit in 16 bits. Each half of `a` gives two sums for each of two lanes.
            constexpr int run = Bits == 4 ? 8 : 2;
            int32x4_t low = vdupq_n_s32(0), high = low;
            NABLA_UNROLL
            for (int first = 0; first < 8; first += run) {
                int16x8_t short_low = vdupq_n_s16(0), short_high = short_low;
                NABLA_UNROLL
                for (int i = first; i < first + run; ++i) {
                    const int8x16_t x = a[i].bytes(), y = broadcast(b + 4 * i).bytes();
                    short_low = i == first ? vmull_s8(vget_low_s8(x), vget_low_s8(y))
                                           : vmlal_s8(short_low, vget_low_s8(x), vget_low_s8(y));
                    short_high = i == first ? vmull_high_s8(x, y) : vmlal_high_s8(short_high, x, y);
                }
                low = first == 0 ? vpaddlq_s16(short_low) : vpadalq_s16(low, short_low);
                high = first == 0 ? vpaddlq_s16(short_high) : vpadalq_s16(high, short_high);
            }
            return sums + of(vpaddq_s32(low, high));
        }
    }

    static constexpr int parts = 1;
    NABLA_SIMD Bytes part_of_first(int /* part */) const { return *this; }
    NABLA_SIMD Bytes part_of_second(int /* part */) const { return *this; }
    NABLA_SIMD static Bytes dot_part(const Bytes& sums, const Bytes& a, const Bytes& b) { return dot(sums, a, b); }

    NABLA_SIMD static void zip(Bytes& a, Bytes& b) {
        V first = a.as_floats(), second = b.as_floats();
        V::zip(first, second);
        a = bits_of(first);
        b = bits_of(second);
    }
    NABLA_SIMD static void transpose(Bytes* rows) {
        V square[to_size(width)];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) square[i] = rows[i].as_floats();
        V::transpose(square);
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) rows[i] = bits_of(square[i]);
    }
    NABLA_SIMD static void interleave(Bytes* rows) {
        const int8x16x2_t upper = vzipq_s8(rows[0].bytes(), rows[1].bytes()),
                          lower = vzipq_s8(rows[2].bytes(), rows[3].bytes());
        NABLA_UNROLL
        for (int i = 0; i < 2; ++i) {
            const int16x8x2_t words = vzipq_s16(vreinterpretq_s16_s8(upper.val[i]), vreinterpretq_s16_s8(lower.val[i]));
            rows[2 * i] = vreinterpretq_u32_s16(words.val[0]);
            rows[2 * i + 1] = vreinterpretq_u32_s16(words.val[1]);
        }
    }

private:
    NABLA_INLINE V as_floats() const { return typename V::Batch(vreinterpretq_f32_u32(lanes)); }
    NABLA_INLINE static Bytes bits_of(const V& x) { return vreinterpretq_u32_f32(x.lanes); }
    NABLA_INLINE static Bytes of(const int32x4_t& numbers) { return vreinterpretq_u32_s32(numbers); }
    NABLA_INLINE int32x4_t numbers() const { return vreinterpretq_s32_u32(lanes); }
    NABLA_INLINE int8x16_t bytes() const { return vreinterpretq_s8_u32(lanes); }

    /// Each of four vectors with one lane of b.
    template <int Which = 0>
    NABLA_INLINE static Bytes dot_16(Bytes sums, const Bytes* a, const Bytes& b) {
#if defined(__ARM_FEATURE_DOTPROD)
        sums = of(vdotq_laneq_s32(sums.numbers(), a[Which].bytes(), b.bytes(), Which));
#elif defined(NABLA_ASKS_CPU)
        NABLA_SDOT(0x4F80E000 + (Which % 2 << 21) + (Which / 2 << 11), sums.lanes, a[Which].lanes, b.lanes);
#endif
        if constexpr (Which == 3) return sums;
        else return dot_16<Which + 1>(sums, a, b);
    }
};

#undef NABLA_SDOT

#else

template <bool HasDot>
using Bytes = ByteLane;

#endif

} // namespace nabla::detail::NABLA_ISA::NABLA_TARGET

namespace nabla::detail::NABLA_ISA {

#ifdef NABLA_TARGET_IS_WIDE
using WideByteVec = NABLA_TARGET::Bytes<true>;
#elif defined(__AVX512F__) && !defined(__AVX512BW__)
template <bool HasDot>
using ByteVec = std::conditional_t<HasDot, NABLA_TARGET::Bytes<true>, ByteLane>;
#else
template <bool HasDot>
using ByteVec = NABLA_TARGET::Bytes<HasDot>;
#endif

} // namespace nabla::detail::NABLA_ISA

#endif
