// The vector layer where xsimd is installed: three types with the usual operators, and the functions that need a name.
// layer_compiler.hpp has the same interface. target.hpp reads this file once for each instruction set.
#ifdef NABLA_TARGET

namespace nabla::detail::NABLA_ISA::NABLA_TARGET {

template <class T>
struct Layer {
#ifdef __aarch64__
    using Arch = xsimd::neon64; // xsimd would take SVE if the flags fix its width
#else
    using Arch = xsimd::default_arch;
#endif
    using Batch = xsimd::batch<T, Arch>;
    using Bits = xsimd::batch<BitsOf<T>, Arch>; ///< an unsigned integer in each lane
    using Flags = xsimd::batch_bool<T, Arch>;   ///< what a comparison gives
    using Register = typename Batch::register_type;
    static constexpr const char* name = "xsimd";

    NABLA_INLINE static Batch broadcast(T number) { return number; }
    NABLA_INLINE static Batch load(const T* from) { return Batch::load_unaligned(from); }
    NABLA_INLINE static void store(T* to, const Batch& x) { x.store_unaligned(to); }
    NABLA_INLINE static Bits to_bits(const Batch& x) { return xsimd::bitwise_cast<BitsOf<T>>(x); }
    NABLA_INLINE static Batch from_bits(const Bits& bits) { return xsimd::bitwise_cast<T>(bits); }

    NABLA_INLINE static Batch select(const Flags& flags, const Batch& a, const Batch& b) {
        return xsimd::select(flags, a, b);
    }
    NABLA_INLINE static bool any(const Flags& flags) { return xsimd::any(flags); }
    NABLA_INLINE static bool all(const Flags& flags) { return xsimd::all(flags); }
    /// Bit i is the flag of lane i.
    NABLA_INLINE static std::uint64_t bit_mask(const Flags& flags) { return flags.mask(); }
    NABLA_INLINE static Flags is_nan(const Batch& x) { return xsimd::isnan(x); }

    NABLA_INLINE static Batch negated(const Batch& x) {
        // With AVX-512 xsimd subtracts from 0, which gives 0 the wrong sign.
        if constexpr (sizeof(Batch) == 64) return from_bits(to_bits(x) ^ BitsOf<T>{1} << (8 * sizeof(T) - 1));
        else return -x;
    }
    NABLA_INLINE static Batch abs(const Batch& x) { return xsimd::abs(x); }
    NABLA_INLINE static Batch sqrt(const Batch& x) { return xsimd::sqrt(x); }

    // Without an instruction for these xsimd goes through integers, which have no -0. So Vec rounds by itself there.
#if defined(__SSE4_1__) || defined(__AVX__) || defined(__wasm__)
    static constexpr bool can_round = true;
#else
    static constexpr bool can_round = false;
#endif
    NABLA_INLINE static Batch round(const Batch& x) { return xsimd::nearbyint(x); }
    NABLA_INLINE static Batch floor(const Batch& x) { return xsimd::floor(x); }
    NABLA_INLINE static Batch ceil(const Batch& x) { return xsimd::ceil(x); }
};

} // namespace nabla::detail::NABLA_ISA::NABLA_TARGET

#endif
