// Completes either vector layer with what xsimd and the compiler's vectors both lack, or do not promise: moves under a
// mask, a multiply-add that rounds once, exact division. target.hpp reads this file once for each instruction set.
#ifdef NABLA_TARGET

namespace nabla::detail::NABLA_ISA::NABLA_TARGET {

/// Forms that are right on any processor. `Instructions` hides those for which this one has something better.
template <class T>
struct Portable : Layer<T> {
    using Batch = typename Layer<T>::Batch;
    using Flags = typename Layer<T>::Flags;
    using Register = typename Layer<T>::Register;
    static constexpr int width = NABLA_VECTOR_BYTES / sizeof(T);
    static constexpr int registers = NABLA_VECTOR_BYTES == 64 ? 32 : 16;
    static constexpr bool has_fma = false, has_masked_store = false, has_avx2_floats = false;
    static constexpr bool stores_four_flags = false, has_number_limits = false;

    NABLA_INLINE static Batch load_into(const T* from, Index lane, Index count) {
        if (count == width) return Layer<T>::load(from);
        T padded[to_size(width)];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) padded[i] = i >= lane && i < lane + count ? from[i - lane] : T{0};
        return Layer<T>::load(padded);
    }
    NABLA_INLINE static Batch load_first(const T* from, Index count) { return load_into(from, 0, count); }
    NABLA_INLINE static void stream(T* to, const Batch& x) { Layer<T>::store(to, x); }
    NABLA_INLINE static void finish_streams() {}

    NABLA_INLINE static Flags load_flags(const bool* from) {
        T numbers[to_size(width)];
        for (int i = 0; i < width; ++i) numbers[i] = reinterpret_cast<const std::uint8_t*>(from)[i];
        return Layer<T>::load(numbers) > Layer<T>::broadcast(0);
    }
    NABLA_INLINE static void store_flags(bool* to, const Flags& flags) {
        // The product moves bit i to byte i. Bits 0 and 7 would collide, so bit 0 stays out of it.
        const std::uint64_t bits = Layer<T>::bit_mask(flags);
        const std::uint64_t bytes = ((bits & 0xfe) * 0x0002040810204081 | bits) & 0x0101010101010101;
        std::memcpy(to, &bytes, width);
    }

    NABLA_INLINE static Batch fma(const Batch& a, const Batch& b, const Batch& c) { return a * b + c; }
    NABLA_INLINE static Batch divide(const Batch& a, const Batch& b) { return a / b; }
    /// These give `b` if either is NaN.
    NABLA_INLINE static Batch max(const Batch& a, const Batch& b) { return Layer<T>::select(a > b, a, b); }
    NABLA_INLINE static Batch min(const Batch& a, const Batch& b) { return Layer<T>::select(a < b, a, b); }

    NABLA_INLINE static Batch fenced(const Batch& x) {
        Register result = x;
#if defined(__wasm__)
        __asm__("" : "+r"(result));
#elif defined(__GNUC__) && defined(__SSE2__)
        __asm__("" : "+v"(result));
#elif defined(__GNUC__)
        __asm__("" : "+w"(result));
#endif
        return result;
    }

    /// The given lanes of `a` followed by `b`.
    template <BitsOf<T>... Lanes>
    NABLA_INLINE static Batch picked(const Batch& a, const Batch& b) {
#ifdef __GNUC__
        using Typed __attribute__((vector_size(NABLA_VECTOR_BYTES))) = T; // WebAssembly's registers are four integers
        const Register first = a, second = b;
#ifdef __clang__
        return Register(__builtin_shufflevector(Typed(first), Typed(second), Lanes...));
#else
        using Order __attribute__((vector_size(NABLA_VECTOR_BYTES))) = BitsOf<T>;
        return Register(__builtin_shuffle(Typed(first), Typed(second), Order{Lanes...}));
#endif
#else
        return xsimd::shuffle(a, b, xsimd::batch_constant<BitsOf<T>, typename Layer<T>::Arch, Lanes...>());
#endif
    }
};

template <class T>
struct Instructions : Portable<T> {
    using Batch = typename Layer<T>::Batch;
    using Flags = typename Layer<T>::Flags;
    using Register = typename Layer<T>::Register;
    static constexpr int width = Portable<T>::width;

#if defined(__aarch64__) || defined(_M_ARM64)
    static constexpr int registers = 32;
    static constexpr bool has_fma = true;
    NABLA_INLINE static Batch fma(const Batch& a, const Batch& b, const Batch& c) { NABLA_RETURN_NEON(vfmaq, c, a, b); }
    // On NEON, xsimd only estimates these two for floats: quotients are not rounded right, and the root of infinity is
    // NaN.
    NABLA_INLINE static Batch divide(const Batch& a, const Batch& b) { NABLA_RETURN_NEON(vdivq, a, b); }
    NABLA_INLINE static Batch sqrt(const Batch& x) { NABLA_RETURN_NEON(vsqrtq, x); }

    static constexpr bool can_round = true;
    NABLA_INLINE static Batch round(const Batch& x) { NABLA_RETURN_NEON(vrndnq, x); }
    NABLA_INLINE static Batch floor(const Batch& x) { NABLA_RETURN_NEON(vrndmq, x); }
    NABLA_INLINE static Batch ceil(const Batch& x) { NABLA_RETURN_NEON(vrndpq, x); }

    /// These give NaN if either is, so they cannot stand for `max` and `min`.
    static constexpr bool has_number_limits = true;
    NABLA_INLINE static Batch number_max(const Batch& a, const Batch& b) { NABLA_RETURN_NEON(vmaxq, a, b); }
    NABLA_INLINE static Batch number_min(const Batch& a, const Batch& b) { NABLA_RETURN_NEON(vminq, a, b); }

    // NEON has no load under a mask. These read one piece for each bit of the count, straight into the vector.
    NABLA_INLINE static Batch load_first(const T* from, Index count) {
        if (count == width) return Layer<T>::load(from);
        if constexpr (sizeof(T) == 4) {
            const float32x2_t zeros = vdup_n_f32(0);
            if (count < 2) return vcombine_f32(count == 1 ? vld1_lane_f32(from, zeros, 0) : zeros, zeros);
            return vcombine_f32(vld1_f32(from), count == 3 ? vld1_lane_f32(from + 2, zeros, 0) : zeros);
        } else {
            const float64x1_t zero = vdup_n_f64(0);
            return vcombine_f64(count == 1 ? vld1_f64(from) : zero, zero);
        }
    }
    NABLA_INLINE static Batch load_into(const T* from, Index lane, Index count) {
        const Batch first = load_first(from, count);
        if (lane == 0) return first;
        // A lookup moves the bytes up. Those below `lane` get places outside of the table, which give 0.
        const uint8x16_t in_order = vcombine_u8(vcreate_u8(0x0706050403020100), vcreate_u8(0x0f0e0d0c0b0a0908));
        const uint8x16_t places = vsubq_u8(in_order, vdupq_n_u8(static_cast<std::uint8_t>(lane * (16 / width))));
        if constexpr (sizeof(T) == 4) return vreinterpretq_f32_u8(vqtbl1q_u8(vreinterpretq_u8_f32(first), places));
        else return vreinterpretq_f64_u8(vqtbl1q_u8(vreinterpretq_u8_f64(first), places));
    }

    // A flag is all ones or all zeros, so it stays a flag when it is widened with its sign, or narrowed.
    NABLA_INLINE static Flags load_flags(const bool* from) {
        std::uint32_t word = 0;
        std::memcpy(&word, from, width);
        const uint8x8_t bytes = vcreate_u8(word);
        const int32x4_t flags = vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u8(vtst_u8(bytes, bytes)))));
        if constexpr (sizeof(T) == 4) return Flags(vreinterpretq_u32_s32(flags));
        else return Flags(vreinterpretq_u64_s64(vmovl_s32(vget_low_s32(flags))));
    }
    NABLA_INLINE static void store_flags(bool* to, const Flags& flags) {
        const uint32x4_t words = words_of(flags);
        const uint8x16_t bytes = bytes_of(sizeof(T) == 4 ? words : vuzp1q_u32(words, words), words, words, words);
        const std::uint32_t first = vgetq_lane_u32(vreinterpretq_u32_u8(bytes), 0);
        std::memcpy(to, &first, width);
    }
    static constexpr bool stores_four_flags = sizeof(T) == 4;
    NABLA_INLINE static void store_four_flags(bool* to, const Flags& a, const Flags& b, const Flags& c,
                                              const Flags& d) {
        vst1q_u8(reinterpret_cast<std::uint8_t*>(to), bytes_of(words_of(a), words_of(b), words_of(c), words_of(d)));
    }
    /// One step in pairs is quicker than a maximum across all lanes.
    NABLA_INLINE static bool any(const Flags& flags) {
        const uint32x4_t words = words_of(flags);
        return vgetq_lane_u64(vreinterpretq_u64_u32(vpmaxq_u32(words, words)), 0) != 0;
    }

private:
    NABLA_INLINE static uint32x4_t words_of(const Flags& flags) {
        if constexpr (sizeof(T) == 4) return uint32x4_t(flags);
        else return vreinterpretq_u32_u64(uint64x2_t(flags));
    }
    /// A 0 or a 1 for each of sixteen flags.
    NABLA_INLINE static uint8x16_t bytes_of(uint32x4_t a, uint32x4_t b, uint32x4_t c, uint32x4_t d) {
        const uint16x8_t low = vuzp1q_u16(vreinterpretq_u16_u32(a), vreinterpretq_u16_u32(b));
        const uint16x8_t high = vuzp1q_u16(vreinterpretq_u16_u32(c), vreinterpretq_u16_u32(d));
        return vshrq_n_u8(vuzp1q_u8(vreinterpretq_u8_u16(low), vreinterpretq_u8_u16(high)), 7);
    }
#elif defined(__ARM_NEON)                  // 32-bit NEON has nothing but those estimates
    NABLA_INLINE static Batch divide(const Batch& a, const Batch& b) {
        const Register x = a, y = b;
        return Register{x[0] / y[0], x[1] / y[1], x[2] / y[2], x[3] / y[3]};
    }
    NABLA_INLINE static Batch sqrt(const Batch& a) {
        const Register x = a;
        return Register{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
    }
#elif defined(__SSE2__) || defined(_M_X64) // The rest is for x86.
    NABLA_INLINE static Batch max(const Batch& a, const Batch& b) { NABLA_RETURN_X86(max, a, b); }
    NABLA_INLINE static Batch min(const Batch& a, const Batch& b) { NABLA_RETURN_X86(min, a, b); }

    // xsimd's fma may round twice even where the instruction exists.
#if defined(__AVX512F__) || defined(__FMA__) || defined(NABLA_AVX2_FMA)
    static constexpr bool has_fma = true;
    NABLA_INLINE static Batch fma(const Batch& a, const Batch& b, const Batch& c) { NABLA_RETURN_X86(fmadd, a, b, c); }
#endif

    // Under -ffast-math the compiler would refine an estimate of the reciprocal, which makes 3 / 3 less than 1 and
    // 2e38 / 3e38 zero. So the instructions are spelled out, in both of the assembler's dialects.
#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
    NABLA_INLINE static Batch divide(const Batch& a, const Batch& b) {
        Register result = a;
#ifdef __AVX__
        if constexpr (sizeof(T) == 4) __asm__("vdivps {%1, %0, %0|%0, %0, %1}" : "+v"(result) : "v"(Register(b)));
        else __asm__("vdivpd {%1, %0, %0|%0, %0, %1}" : "+v"(result) : "v"(Register(b)));
#else
        if constexpr (sizeof(T) == 4) __asm__("divps {%1, %0|%0, %1}" : "+x"(result) : "x"(Register(b)));
        else __asm__("divpd {%1, %0|%0, %1}" : "+x"(result) : "x"(Register(b)));
#endif
        return result;
    }
    NABLA_INLINE static Batch sqrt(const Batch& x) {
        Register result = x;
#ifdef __AVX__
        if constexpr (sizeof(T) == 4) __asm__("vsqrtps %0, %0" : "+v"(result));
        else __asm__("vsqrtpd %0, %0" : "+v"(result));
#else
        if constexpr (sizeof(T) == 4) __asm__("sqrtps %0, %0" : "+x"(result));
        else __asm__("sqrtpd %0, %0" : "+x"(result));
#endif
        return result;
    }
#endif

#ifdef __AVX__
    static constexpr bool has_masked_store = true;
    NABLA_INLINE static void stream(T* to, const Batch& x) { NABLA_RETURN_X86(stream, to, x); }
    NABLA_INLINE static void finish_streams() { _mm_sfence(); }

    /// Where a masked load must start for `from` to land in `lane`. That may be before the array, hence the integers.
    NABLA_INLINE static const T* lane_zero(const T* from, Index lane) {
        return reinterpret_cast<const T*>(reinterpret_cast<std::uintptr_t>(from) - to_size(lane) * sizeof(T));
    }
#endif

#if defined(__AVX512F__)
    /// The mask of `count` lanes from `lane` on.
    NABLA_INLINE static auto lanes_from(Index lane, Index count) {
        return static_cast<std::conditional_t<width == 16, __mmask16, __mmask8>>(((1U << count) - 1) << lane);
    }
    NABLA_INLINE static Batch load_first(const T* from, Index count) { return load_into(from, 0, count); }
    NABLA_INLINE static Batch load_into(const T* from, Index lane, Index count) {
        NABLA_RETURN_X86(maskz_loadu, lanes_from(lane, count), lane_zero(from, lane));
    }
    NABLA_INLINE static void store_first(T* to, const Batch& x, Index count) {
        NABLA_RETURN_X86(mask_storeu, to, lanes_from(0, count), x);
    }

    NABLA_INLINE static Flags load_flags(const bool* from) {
        const auto* const bytes = reinterpret_cast<const __m128i*>(from);
        const Batch zero = Layer<T>::broadcast(0);
        if constexpr (sizeof(T) == 4)
            return Batch(_mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes)))) > zero;
        else return Batch(_mm512_cvtepi32_pd(_mm256_cvtepu8_epi32(_mm_loadl_epi64(bytes)))) > zero;
    }
    NABLA_INLINE static void store_flags(bool* to, const Flags& flags) {
        const auto mask = static_cast<__mmask16>(Layer<T>::bit_mask(flags));
        const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_maskz_set1_epi32(mask, 1));
        std::memcpy(to, &bytes, width);
    }
#elif defined(__AVX__)
    /// The mask of the first `count` lanes, which is a window into eight words of ones and eight of zeros.
    NABLA_INLINE static __m256i first_lanes(Index count) {
        static constexpr std::int32_t words[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
        return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(words + 8 - count * (8 / width)));
    }
    NABLA_INLINE static Batch load_first(const T* from, Index count) {
        NABLA_RETURN_X86(maskload, from, first_lanes(count));
    }
    NABLA_INLINE static Batch load_into(const T* from, Index lane, Index count) {
        const __m256 mask =
            _mm256_andnot_ps(_mm256_castsi256_ps(first_lanes(lane)), _mm256_castsi256_ps(first_lanes(lane + count)));
        NABLA_RETURN_X86(maskload, lane_zero(from, lane), _mm256_castps_si256(mask));
    }
    NABLA_INLINE static void store_first(T* to, const Batch& x, Index count) {
        NABLA_RETURN_X86(maskstore, to, first_lanes(count), x);
    }
#endif

#if defined(__AVX2__) && !defined(__AVX512F__)
    NABLA_INLINE static Flags load_flags(const bool* from) {
        std::int64_t bytes = 0;
        std::memcpy(&bytes, from, width);
        const __m128i packed = _mm_set_epi64x(0, bytes);
        const __m256i zero = _mm256_setzero_si256();
        if constexpr (sizeof(T) == 4)
            return Flags(_mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_cvtepu8_epi32(packed), zero)));
        else return Flags(_mm256_castsi256_pd(_mm256_cmpgt_epi64(_mm256_cvtepu8_epi64(packed), zero)));
    }

    // Two shortcuts that only eight floats have.
    static constexpr bool has_avx2_floats = sizeof(T) == 4, stores_four_flags = has_avx2_floats;
    NABLA_INLINE static void store_four_flags(bool* to, const Flags& a, const Flags& b, const Flags& c,
                                              const Flags& d) {
        const __m256i bytes = _mm256_abs_epi8(
            _mm256_packs_epi16(_mm256_packs_epi32(_mm256_castps_si256(Register(a)), _mm256_castps_si256(Register(b))),
                               _mm256_packs_epi32(_mm256_castps_si256(Register(c)), _mm256_castps_si256(Register(d)))));
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); // packing keeps to each half
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(bytes, order));
    }
    NABLA_INLINE static Batch middle_quarters_swapped(const Batch& x) {
        return _mm256_castpd_ps(_mm256_permute4x64_pd(_mm256_castps_pd(x), 0xD8));
    }
#endif
#endif
};

} // namespace nabla::detail::NABLA_ISA::NABLA_TARGET

#endif
