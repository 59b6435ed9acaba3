// The vector layer without xsimd: the vector extension of GCC and Clang, whose types have the usual operators.
// layer_xsimd.hpp has the same interface. target.hpp reads this file once for each instruction set.
#ifdef NABLA_TARGET

namespace nabla::detail::NABLA_ISA::NABLA_TARGET {

template <class T>
struct Layer {
    using Batch __attribute__((vector_size(NABLA_VECTOR_BYTES))) = T;
    using Bits __attribute__((vector_size(NABLA_VECTOR_BYTES))) = BitsOf<T>;
    /// What a comparison gives: -1 for true, and 0 for false.
    using Flags = decltype(Batch{} < Batch{});
    using Register = Batch;
    static constexpr const char* name = "compiler";

    NABLA_INLINE static Batch broadcast(T number) { return repeated(number, std::make_index_sequence<width>()); }
    NABLA_INLINE static Batch load(const T* from) { return reinterpret_cast<const Unaligned*>(from)->lanes; }
    NABLA_INLINE static void store(T* to, const Batch& x) { reinterpret_cast<Unaligned*>(to)->lanes = x; }
    // A cast between two vector types keeps the bits.
    NABLA_INLINE static Bits to_bits(const Batch& x) { return Bits(x); }
    NABLA_INLINE static Batch from_bits(const Bits& bits) { return Batch(bits); }

    NABLA_INLINE static Batch select(const Flags& flags, const Batch& a, const Batch& b) {
#if defined(__SSE4_1__) && !defined(__AVX512F__)
        NABLA_RETURN_X86(blendv, b, a, Batch(flags));
#else
        return flags ? a : b;
#endif
    }
    NABLA_INLINE static bool any(const Flags& flags) { return bit_mask(flags) != 0; }
    NABLA_INLINE static bool all(const Flags& flags) { return bit_mask(flags) == (1U << width) - 1; }
    /// Bit i is the flag of lane i.
    NABLA_INLINE static std::uint64_t bit_mask(const Flags& flags) {
#if defined(__AVX512F__)
        if constexpr (sizeof(T) == 4) return _mm512_cmpneq_epi32_mask(__m512i(flags), __m512i{});
        else return _mm512_cmpneq_epi64_mask(__m512i(flags), __m512i{});
#elif defined(__SSE2__)
        if constexpr (sizeof(T) == 4) return static_cast<unsigned>(NABLA_MM(movemask_ps)(Batch(flags)));
        else return static_cast<unsigned>(NABLA_MM(movemask_pd)(Batch(flags)));
#elif defined(__wasm__)
        if constexpr (sizeof(T) == 4) return wasm_i32x4_bitmask(v128_t(flags));
        else return wasm_i64x2_bitmask(v128_t(flags));
#else
        if constexpr (sizeof(T) == 4) return vaddvq_u32(uint32x4_t(flags) & uint32x4_t{1, 2, 4, 8});
        else return vaddvq_u64(uint64x2_t(flags) & uint64x2_t{1, 2});
#endif
    }
    NABLA_INLINE static Flags is_nan(const Batch& x) { return x != x; } // NOLINT(misc-redundant-expression)

    NABLA_INLINE static Batch negated(const Batch& x) { return -x; }
    NABLA_INLINE static Batch abs(const Batch& x) { return Batch(Bits(x) & ~BitsOf<T>{0} >> 1); }
#if defined(__SSE2__)
    NABLA_INLINE static Batch sqrt(const Batch& x) { NABLA_RETURN_X86(sqrt, x); }
#elif defined(__wasm__)
    NABLA_INLINE static Batch sqrt(const Batch& x) {
        return Batch(sizeof(T) == 4 ? wasm_f32x4_sqrt(v128_t(x)) : wasm_f64x2_sqrt(v128_t(x)));
    }
#endif // For NEON, instructions.hpp has the root of both layers.

#if defined(__AVX512F__)
    static constexpr bool can_round = true;
    NABLA_INLINE static Batch round(const Batch& x) { NABLA_RETURN_X86(roundscale, x, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__SSE4_1__)
    static constexpr bool can_round = true;
    NABLA_INLINE static Batch round(const Batch& x) { NABLA_RETURN_X86(round, x, _MM_FROUND_TO_NEAREST_INT); }
#else
    static constexpr bool can_round = false;
#endif
#ifdef __SSE4_1__
    NABLA_INLINE static Batch floor(const Batch& x) { NABLA_RETURN_X86(floor, x); }
    NABLA_INLINE static Batch ceil(const Batch& x) { NABLA_RETURN_X86(ceil, x); }
#endif

private:
    static constexpr std::size_t width = NABLA_VECTOR_BYTES / sizeof(T);

    struct Unaligned {
        Batch lanes;
    } __attribute__((packed, may_alias));

    template <std::size_t... I>
    NABLA_INLINE static Batch repeated(T number, std::index_sequence<I...>) {
        return Batch{(static_cast<void>(I), number)...};
    }
};

} // namespace nabla::detail::NABLA_ISA::NABLA_TARGET

#endif
