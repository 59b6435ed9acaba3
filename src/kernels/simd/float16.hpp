// Loads 16-bit floats as a vector of F32, and stores one as them. The results are those of core/half.hpp, also where
// the caller flushes subnormal numbers to zero. target.hpp reads this file once for each instruction set.
#ifdef NABLA_TARGET

namespace nabla::detail::NABLA_ISA::NABLA_TARGET {

/// T is float. As a parameter, it keeps all of this from being compiled unless it is used.
template <class T>
class Float16Lanes {
    using Native = Instructions<T>;
    using Batch = typename Native::Batch;
    using Bits = typename Native::Bits;
    static constexpr int width = Native::width;
    static constexpr std::uint32_t sign = 0x80000000U, infinity = 0x7F800000U, quiet = 0x00400000U;

public:
    /// A BF16 is the upper half of a float.
    NABLA_INLINE static Batch load(const BFloat16* from) { return load_upper_halves(from); }
    NABLA_INLINE static void store(BFloat16* to, const Batch& x) {
        const Bits bits = Native::to_bits(x), rounded = bits + 0x7FFFU + ((bits >> 16) & 1U);
        store_upper_halves(to, if_below(bits & ~sign, infinity + 1, rounded, bits | quiet));
    }

#if defined(__AVX512F__)
    NABLA_INLINE static Batch load(const Half* from) {
        return _mm512_cvtph_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
    }
    NABLA_INLINE static void store(Half* to, const Batch& x) {
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtps_ph(0xFFFF, x, 0));
    }
#elif defined(__AVX2__) && defined(__FMA__) && (defined(__GNUC__) || defined(__clang__))
    // Processors with AVX2 and FMA have F16C too. Spelled out, its two instructions need no flag of their own.
    NABLA_INLINE static Batch load(const Half* from) {
        __m256 result;
        __asm__("vcvtph2ps {%1, %0|%0, %1}" : "=x"(result) : "m"(*reinterpret_cast<const __m128i_u*>(from)));
        return result;
    }
    NABLA_INLINE static void store(Half* to, const Batch& x) {
        __m128i result;
        __asm__("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(result) : "x"(typename Native::Register(x)));
        _mm_storeu_si128(reinterpret_cast<__m128i*>(to), result);
    }
#elif defined(NABLA_AVX2_FMA)
    NABLA_INLINE static Batch load(const Half* from) {
        return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
    }
    NABLA_INLINE static void store(Half* to, const Batch& x) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(x, 0));
    }
#elif defined(__aarch64__)
    NABLA_INLINE static Batch load(const Half* from) {
        return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(&from->bits)));
    }
    NABLA_INLINE static void store(Half* to, const Batch& x) {
        vst1_u16(&to->bits, vreinterpret_u16_f16(vcvt_f16_f32(x)));
    }
#else
    NABLA_INLINE static Batch load(const Half* from) {
        const Bits bits = Native::to_bits(load_upper_halves(from)), normal = ((bits & ~sign) >> 3) + rebias;
        // A subnormal number is read with a leading one, which is then taken away.
        const Batch subnormal = Native::from_bits(normal + (1U << 23)) - Native::broadcast(0x1p-14F);
        const Bits finite = if_below(normal, least_normal, Native::to_bits(subnormal) & ~sign, normal);
        return Native::from_bits(if_below(normal, too_large, finite, normal | infinity) | (bits & sign));
    }
    NABLA_INLINE static void store(Half* to, const Batch& x) {
        const Bits bits = Native::to_bits(x), magnitude = bits & ~sign;
        const Bits normal = (magnitude - rebias + 0xFFFU + ((bits >> 13) & 1U)) << 3;
        // The last digit of a half is worth the smallest F16, so adding one does the rounding.
        const Bits subnormal = Native::to_bits(Native::from_bits(magnitude) + Native::broadcast(0.5F)) << 16;
        const Bits payload = if_below(magnitude, infinity + 1, bits & 0U, (bits | quiet) << 3);
        const Bits finite = if_below(magnitude, least_normal, subnormal, normal);
        store_upper_halves(to, if_below(magnitude, too_large, finite, (payload & ~sign) | 0x7C000000U) | (bits & sign));
    }
#endif

private:
    /// In the bits of a float: what its exponent has more than that of an F16, and the limits of normal F16 numbers.
    static constexpr std::uint32_t rebias = 112U << 23, least_normal = 113U << 23, too_large = 143U << 23;

    /// For an `x` below 2^31. Floats are not compared, since -ffast-math would take it that they are no NaN.
    NABLA_INLINE static Bits if_below(const Bits& x, std::uint32_t limit, const Bits& then, const Bits& otherwise) {
        return then ^ ((then ^ otherwise) & (((x - limit) >> 31) - 1U));
    }

    template <class Stored>
    NABLA_INLINE static Batch load_upper_halves(const Stored* from) {
#if defined(__AVX512F__)
        const __m512i words = _mm512_cvtepu16_epi32(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
        return _mm512_castsi512_ps(_mm512_slli_epi32(words, 16));
#elif defined(__AVX2__)
        // One shuffle of bytes does it, once the load has put all eight numbers in both halves of the vector.
        const __m256i twice = _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
        const __m256i order = _mm256_setr_epi16(-1, 0x100, -1, 0x302, -1, 0x504, -1, 0x706, //
                                                -1, 0x908, -1, 0xB0A, -1, 0xD0C, -1, 0xF0E);
        return _mm256_castsi256_ps(_mm256_shuffle_epi8(twice, order));
#elif (defined(__SSE2__) || defined(_M_X64)) && !defined(__AVX__)
        const __m128i halves = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
        return _mm_castsi128_ps(_mm_unpacklo_epi16(_mm_setzero_si128(), halves));
#elif defined(__ARM_NEON)
        return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from->bits), 16));
#else
        T numbers[to_size(width)];
        for (int i = 0; i < width; ++i) numbers[i] = bit_cast<T>(std::uint32_t{from[i].bits} << 16);
        return Native::load(numbers);
#endif
    }

    template <class Stored>
    NABLA_INLINE static void store_upper_halves(Stored* to, const Bits& bits) {
        const Batch x = Native::from_bits(bits);
#if defined(__AVX512F__)
        const __m512i words = _mm512_srli_epi32(_mm512_castps_si512(x), 16);
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_maskz_cvtepi32_epi16(0xFFFF, words));
#elif defined(__AVX2__)
        const __m256i words = _mm256_srai_epi32(_mm256_castps_si256(x), 16);
        _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                         _mm_packs_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#elif (defined(__SSE2__) || defined(_M_X64)) && !defined(__AVX__)
        const __m128i words = _mm_srai_epi32(_mm_castps_si128(x), 16);
        _mm_storel_epi64(reinterpret_cast<__m128i*>(to), _mm_packs_epi32(words, words));
#elif defined(__ARM_NEON)
        vst1_u16(&to->bits, vshrn_n_u32(vreinterpretq_u32_f32(x), 16));
#else
        T numbers[to_size(width)];
        Native::store(numbers, x);
        for (int i = 0; i < width; ++i)
            to[i].bits = static_cast<std::uint16_t>(bit_cast<std::uint32_t>(numbers[i]) >> 16);
#endif
    }
};

} // namespace nabla::detail::NABLA_ISA::NABLA_TARGET

#endif
