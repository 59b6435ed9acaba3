// An xsimd batch behind the interface of lane.hpp. Under run-time dispatch these are the only functions of ours that
// are built for AVX2; a kernel becomes AVX2 code by being inlined with them into one entry point (dispatch.hpp).
#pragma once

#include "lane.hpp"

#ifdef NABLA_XSIMD

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push // GCC 12 warns of the deliberately undefined operands in its own AVX-512 intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace nabla::detail::NABLA_ISA {

namespace xs = NABLA_XSIMD;

#ifdef __aarch64__
using Arch = xs::neon64; // xsimd would take SVE if the flags fix its width
#else
using Arch = xs::default_arch;
#endif

/// Where a masked load must start for `from` to land in `lane`. That may be before the array, hence the integers.
template <class T>
NABLA_INLINE const T* lane_zero(const T* from, Index lane) {
    return reinterpret_cast<const T*>(reinterpret_cast<std::uintptr_t>(from) - to_size(lane) * sizeof(T));
}

template <class T>
struct Vec {
    using Element = T;
    using Batch = xs::batch<T, Arch>;
    static constexpr int width = static_cast<int>(Batch::size);
#if defined(__AVX512F__) || defined(__aarch64__) || defined(_M_ARM64)
    static constexpr int registers = 32;
#else
    static constexpr int registers = 16;
#endif

    // The copy constructors are written out so that these types travel in memory. Functions built with and without
    // AVX disagree on how to pass a register, and at -O0 they do call each other.
    // NOLINTBEGIN(modernize-use-equals-default)
    struct Mask {
        xs::batch_bool<T, Arch> lanes;
        NABLA_SIMD Mask(const xs::batch_bool<T, Arch>& from) : lanes(from) {}
        NABLA_SIMD Mask(const Mask& other) : lanes(other.lanes) {}
        NABLA_SIMD Mask& operator=(const Mask& other) {
            lanes = other.lanes;
            return *this;
        }
        NABLA_SIMD Mask operator&&(const Mask& other) const { return lanes & other.lanes; }
        NABLA_SIMD Mask operator||(const Mask& other) const { return lanes | other.lanes; }
        NABLA_SIMD Mask operator!() const { return ~lanes; }
    };

    Batch lanes;

    Vec() = default;
    NABLA_SIMD Vec(const Batch& from) : lanes(from) {}
    NABLA_SIMD Vec(const Vec& other) : lanes(other.lanes) {}
    NABLA_SIMD Vec& operator=(const Vec& other) {
        lanes = other.lanes;
        return *this;
    }
    // NOLINTEND(modernize-use-equals-default)

    template <class Number, Require<std::is_arithmetic_v<Number>> = 0>
    NABLA_SIMD Vec(Number number) : lanes(static_cast<T>(number)) {}

    NABLA_SIMD static Vec load(const T* from) { return Batch::load_unaligned(from); }
    NABLA_SIMD void store(T* to) const { lanes.store_unaligned(to); }

    NABLA_SIMD static Vec lane_numbers() {
        static constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return load(numbers);
    }
    NABLA_SIMD static Mask first(Index count) { return lane_numbers() < Vec(static_cast<int>(count)); }

    // xsimd has no loads and stores under a run-time mask.
#if defined(__AVX512F__)
    NABLA_SIMD static Vec load(const T* from, Index count) {
        if constexpr (sizeof(T) == 4) return Batch(_mm512_maskz_loadu_ps(prefix<__mmask16>(count), from));
        else return Batch(_mm512_maskz_loadu_pd(prefix<__mmask8>(count), from));
    }
    NABLA_SIMD void store(T* to, Index count) const {
        if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, prefix<__mmask16>(count), lanes);
        else _mm512_mask_storeu_pd(to, prefix<__mmask8>(count), lanes);
    }
    NABLA_SIMD static Vec load_into(const T* from, Index lane, Index count) {
        const unsigned mask = prefix<unsigned>(count) << lane;
        if constexpr (sizeof(T) == 4)
            return Batch(_mm512_maskz_loadu_ps(static_cast<__mmask16>(mask), lane_zero(from, lane)));
        else return Batch(_mm512_maskz_loadu_pd(static_cast<__mmask8>(mask), lane_zero(from, lane)));
    }
    template <class Flags>
    NABLA_SIMD static Flags prefix(Index count) {
        return static_cast<Flags>((1U << count) - 1);
    }
#elif defined(__AVX__) || defined(NABLA_DISPATCH)
    NABLA_SIMD static Vec load(const T* from, Index count) {
        if constexpr (sizeof(T) == 4) return Batch(_mm256_maskload_ps(from, prefix(count)));
        else return Batch(_mm256_maskload_pd(from, prefix(count)));
    }
    NABLA_SIMD void store(T* to, Index count) const {
        if constexpr (sizeof(T) == 4) _mm256_maskstore_ps(to, prefix(count), lanes);
        else _mm256_maskstore_pd(to, prefix(count), lanes);
    }
    NABLA_SIMD static Vec load_into(const T* from, Index lane, Index count) {
        const __m256i mask = _mm256_castps_si256(
            _mm256_andnot_ps(_mm256_castsi256_ps(prefix(lane)), _mm256_castsi256_ps(prefix(lane + count))));
        if constexpr (sizeof(T) == 4) return Batch(_mm256_maskload_ps(lane_zero(from, lane), mask));
        else return Batch(_mm256_maskload_pd(lane_zero(from, lane), mask));
    }
    NABLA_SIMD static __m256i prefix(Index count) {
        static constexpr std::int32_t window[16] = {-1, -1, -1, -1, -1, -1, -1, -1};
        return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(window + 8 - count * (8 / width)));
    }
#else
    NABLA_SIMD static Vec load(const T* from, Index count) {
        if (count == width) return load(from);
        T padded[Batch::size];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) padded[i] = i < count ? from[i] : T{0};
        return load(padded);
    }
    NABLA_SIMD static Vec load_into(const T* from, Index lane, Index count) {
        if (count == width) return load(from);
        T padded[Batch::size];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) padded[i] = i >= lane && i < lane + count ? from[i - lane] : T{0};
        return load(padded);
    }
    NABLA_SIMD void store(T* to, Index count) const { store_in_pieces(to, *this, count); }
#endif

#if defined(__AVX__) || defined(NABLA_DISPATCH)
    NABLA_SIMD void stream(T* to) const {
#ifdef __AVX512F__
        if constexpr (sizeof(T) == 4) _mm512_stream_ps(to, lanes);
        else _mm512_stream_pd(to, lanes);
#else
        if constexpr (sizeof(T) == 4) _mm256_stream_ps(to, lanes);
        else _mm256_stream_pd(to, lanes);
#endif
    }
    NABLA_SIMD static void finish_streams() { _mm_sfence(); }
#else
    NABLA_SIMD void stream(T* to) const { store(to); }
    NABLA_SIMD static void finish_streams() {}
#endif

    NABLA_SIMD static void store_four_masks(bool* to, const Mask* masks) {
#if !defined(__AVX512F__) && (defined(__AVX2__) || defined(NABLA_DISPATCH))
        if constexpr (sizeof(T) == 4) {
            const __m256i bytes = _mm256_abs_epi8(_mm256_packs_epi16(
                _mm256_packs_epi32(_mm256_castps_si256(masks[0].lanes), _mm256_castps_si256(masks[1].lanes)),
                _mm256_packs_epi32(_mm256_castps_si256(masks[2].lanes), _mm256_castps_si256(masks[3].lanes))));
            const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7); // packing keeps to each half
            return _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_permutevar8x32_epi32(bytes, order));
        }
#endif
        NABLA_UNROLL
        for (int i = 0; i < 4; ++i) store_mask(to + i * width, masks[i]);
    }

#ifdef __AVX512F__
    NABLA_SIMD static Mask load_mask(const bool* from) {
        const auto* const bytes = reinterpret_cast<const __m128i*>(from);
        if constexpr (sizeof(T) == 4)
            return {_mm512_cmpneq_epi32_mask(_mm512_cvtepu8_epi32(_mm_loadu_si128(bytes)), _mm512_setzero_si512())};
        else return {_mm512_cmpneq_epi64_mask(_mm512_cvtepu8_epi64(_mm_loadl_epi64(bytes)), _mm512_setzero_si512())};
    }
#elif defined(__AVX2__) || defined(NABLA_DISPATCH)
    NABLA_SIMD static Mask load_mask(const bool* from) {
        std::int64_t bytes = 0;
        std::memcpy(&bytes, from, width);
        const __m128i packed = _mm_set_epi64x(0, bytes);
        if constexpr (sizeof(T) == 4)
            return {_mm256_castsi256_ps(_mm256_cmpgt_epi32(_mm256_cvtepu8_epi32(packed), _mm256_setzero_si256()))};
        else return {_mm256_castsi256_pd(_mm256_cmpgt_epi64(_mm256_cvtepu8_epi64(packed), _mm256_setzero_si256()))};
    }
#else
    NABLA_SIMD static Mask load_mask(const bool* from) {
        T numbers[Batch::size];
        for (int i = 0; i < width; ++i) numbers[i] = reinterpret_cast<const std::uint8_t*>(from)[i];
        return load(numbers) > 0;
    }
#endif

#ifdef __AVX512F__
    NABLA_SIMD static void store_mask(bool* to, const Mask& mask) {
        const __m128i bytes = _mm512_cvtepi32_epi8(_mm512_maskz_set1_epi32(mask.lanes.data, 1));
        std::memcpy(to, &bytes, width);
    }
#elif defined(__wasm__) || defined(__AVX2__) || defined(NABLA_DISPATCH)
    // For WebAssembly, LLVM 14 would never finish optimizing the form below this one.
    NABLA_SIMD static void store_mask(bool* to, const Mask& mask) {
        std::uint64_t bits = 0;
#ifdef __wasm__
        bits = mask.lanes.mask();
#else
        if constexpr (sizeof(T) == 4) bits = static_cast<unsigned>(_mm256_movemask_ps(mask.lanes));
        else bits = static_cast<unsigned>(_mm256_movemask_pd(mask.lanes));
#endif
        // The product moves bit i to byte i. Bits 0 and 7 would collide, so bit 0 stays out of it.
        const std::uint64_t bytes = ((bits & 0xfe) * 0x0002040810204081 | bits) & 0x0101010101010101;
        std::memcpy(to, &bytes, width);
    }
#else
    NABLA_SIMD static void store_mask(bool* to, const Mask& mask) {
        Word words[Batch::size];
        (select(mask, 1, 0).bits() >> fraction_bits).store_unaligned(words); // the exponent of 1 is odd
        for (int i = 0; i < width; ++i) reinterpret_cast<std::uint8_t*>(to)[i] = words[i] & 1;
    }
#endif

    NABLA_SIMD Vec operator+(const Vec& other) const { return lanes + other.lanes; }
    NABLA_SIMD Vec operator-(const Vec& other) const { return lanes - other.lanes; }
    NABLA_SIMD Vec operator*(const Vec& other) const { return lanes * other.lanes; }
#ifdef __AVX512F__
    // xsimd subtracts from 0 here, which gives 0 the wrong sign.
    NABLA_SIMD Vec operator-() const { return bits_as<Batch>(bits() ^ Bits(Word{1} << (8 * sizeof(T) - 1))); }
#else
    NABLA_SIMD Vec operator-() const { return -lanes; }
#endif

    NABLA_SIMD Mask operator==(const Vec& other) const { return lanes == other.lanes; }
    NABLA_SIMD Mask operator!=(const Vec& other) const { return lanes != other.lanes; }
    NABLA_SIMD Mask operator<(const Vec& other) const { return lanes < other.lanes; }
    NABLA_SIMD Mask operator<=(const Vec& other) const { return lanes <= other.lanes; }
    NABLA_SIMD Mask operator>(const Vec& other) const { return lanes > other.lanes; }
    NABLA_SIMD Mask operator>=(const Vec& other) const { return lanes >= other.lanes; }
    NABLA_SIMD Mask is_nan() const { return xs::isnan(lanes); }
    NABLA_SIMD Mask is_finite() const {
        const Batch exponent_bits(positive_infinity<T>());
        return (lanes & exponent_bits) < exponent_bits;
    }

    NABLA_SIMD static Vec select(const Mask& mask, const Vec& if_true, const Vec& if_false) {
        return xs::select(mask.lanes, if_true.lanes, if_false.lanes);
    }
    NABLA_SIMD static bool any(const Mask& mask) { return xs::any(mask.lanes); }
    NABLA_SIMD static bool all(const Mask& mask) { return xs::all(mask.lanes); }

    // xsimd's fma may round twice even where the instruction exists, as 8.1 does with AVX-512.
#if defined(__AVX512F__)
    static constexpr bool has_fma = true;
    NABLA_SIMD static Vec fma(const Vec& a, const Vec& b, const Vec& c) {
        if constexpr (sizeof(T) == 4) return Batch(_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes));
        else return Batch(_mm512_fmadd_pd(a.lanes, b.lanes, c.lanes));
    }
#elif defined(NABLA_DISPATCH) || defined(__FMA__) || defined(NABLA_AVX2_FMA)
    static constexpr bool has_fma = true;
    NABLA_SIMD static Vec fma(const Vec& a, const Vec& b, const Vec& c) {
        if constexpr (sizeof(T) == 4) return Batch(_mm256_fmadd_ps(a.lanes, b.lanes, c.lanes));
        else return Batch(_mm256_fmadd_pd(a.lanes, b.lanes, c.lanes));
    }
#elif defined(__aarch64__) || defined(_M_ARM64)
    static constexpr bool has_fma = true;
    NABLA_SIMD static Vec fma(const Vec& a, const Vec& b, const Vec& c) {
        if constexpr (sizeof(T) == 4) return Batch(vfmaq_f32(c.lanes, a.lanes, b.lanes));
        else return Batch(vfmaq_f64(c.lanes, a.lanes, b.lanes));
    }
#else
    static constexpr bool has_fma = false;
    NABLA_SIMD static Vec fma(const Vec& a, const Vec& b, const Vec& c) { return xs::fma(a.lanes, b.lanes, c.lanes); }
#endif

    // On NEON, xsimd only estimates these two for floats: quotients are not rounded right, and the root of infinity is
    // NaN.
#if defined(__aarch64__) || defined(_M_ARM64)
    NABLA_SIMD Vec operator/(const Vec& other) const {
        if constexpr (sizeof(T) == 4) return Batch(vdivq_f32(lanes, other.lanes));
        else return lanes / other.lanes;
    }
    NABLA_SIMD Vec sqrt() const {
        if constexpr (sizeof(T) == 4) return Batch(vsqrtq_f32(lanes));
        else return xs::sqrt(lanes);
    }
#elif defined(__ARM_NEON)
    NABLA_SIMD Vec operator/(const Vec& other) const {
        T values[Batch::size], divisors[Batch::size];
        store(values);
        other.store(divisors);
        for (int i = 0; i < width; ++i) values[i] /= divisors[i];
        return load(values);
    }
    NABLA_SIMD Vec sqrt() const {
        T values[Batch::size];
        store(values);
        for (T& value : values) value = std::sqrt(value);
        return load(values);
    }
#elif defined(__SSE2__) && defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
    // Under -ffast-math the compiler would refine an estimate of the reciprocal, which makes 3 / 3 less than 1 and
    // 2e38 / 3e38 zero. So the instructions are spelled out, in both of the assembler's dialects.
#if defined(__AVX__) || defined(NABLA_DISPATCH)
    NABLA_SIMD Vec operator/(const Vec& other) const {
        auto result = lanes.data;
        if constexpr (sizeof(T) == 4) __asm__("vdivps {%1, %0, %0|%0, %0, %1}" : "+v"(result) : "v"(other.lanes.data));
        else __asm__("vdivpd {%1, %0, %0|%0, %0, %1}" : "+v"(result) : "v"(other.lanes.data));
        return Batch(result);
    }
    NABLA_SIMD Vec sqrt() const {
        auto result = lanes.data;
        if constexpr (sizeof(T) == 4) __asm__("vsqrtps %0, %0" : "+v"(result));
        else __asm__("vsqrtpd %0, %0" : "+v"(result));
        return Batch(result);
    }
#else
    NABLA_SIMD Vec operator/(const Vec& other) const {
        auto result = lanes.data;
        if constexpr (sizeof(T) == 4) __asm__("divps {%1, %0|%0, %1}" : "+x"(result) : "x"(other.lanes.data));
        else __asm__("divpd {%1, %0|%0, %1}" : "+x"(result) : "x"(other.lanes.data));
        return Batch(result);
    }
    NABLA_SIMD Vec sqrt() const {
        auto result = lanes.data;
        if constexpr (sizeof(T) == 4) __asm__("sqrtps %0, %0" : "+x"(result));
        else __asm__("sqrtpd %0, %0" : "+x"(result));
        return Batch(result);
    }
#endif
#else
    NABLA_SIMD Vec operator/(const Vec& other) const { return lanes / other.lanes; }
    NABLA_SIMD Vec sqrt() const { return xs::sqrt(lanes); }
#endif

    NABLA_SIMD Vec abs() const { return xs::abs(lanes); }
    NABLA_SIMD Vec with_sign_of(const Vec& other) const {
        const Batch magnitude = xs::abs(lanes); // no constant -0.0, which -ffast-math may turn into 0.0
        return magnitude | (other.lanes ^ xs::abs(other.lanes));
    }
#if defined(__SSE4_1__) || defined(__AVX__) || defined(NABLA_DISPATCH) || defined(__wasm__)
    NABLA_SIMD Vec floor() const { return xs::floor(lanes); }
    NABLA_SIMD Vec ceil() const { return xs::ceil(lanes); }
#else
    // Here xsimd goes through integers, which have no -0.
    NABLA_SIMD Vec floor() const { return Vec(xs::floor(lanes)).with_sign_of(*this); }
    NABLA_SIMD Vec ceil() const { return Vec(xs::ceil(lanes)).with_sign_of(*this); }
#endif
    NABLA_SIMD Vec round() const { return xs::nearbyint(lanes); }

    // These instructions give their second operand if either is NaN; xsimd promises nothing there.
#if defined(__AVX512F__)
    NABLA_SIMD Vec at_least(const Vec& limit) const {
        if constexpr (sizeof(T) == 4) return Batch(_mm512_max_ps(limit.lanes, lanes));
        else return Batch(_mm512_max_pd(limit.lanes, lanes));
    }
    NABLA_SIMD Vec at_most(const Vec& limit) const {
        if constexpr (sizeof(T) == 4) return Batch(_mm512_min_ps(limit.lanes, lanes));
        else return Batch(_mm512_min_pd(limit.lanes, lanes));
    }
#elif defined(__AVX__) || defined(NABLA_DISPATCH)
    NABLA_SIMD Vec at_least(const Vec& limit) const {
        if constexpr (sizeof(T) == 4) return Batch(_mm256_max_ps(limit.lanes, lanes));
        else return Batch(_mm256_max_pd(limit.lanes, lanes));
    }
    NABLA_SIMD Vec at_most(const Vec& limit) const {
        if constexpr (sizeof(T) == 4) return Batch(_mm256_min_ps(limit.lanes, lanes));
        else return Batch(_mm256_min_pd(limit.lanes, lanes));
    }
#else
    NABLA_SIMD Vec at_least(const Vec& limit) const { return select(*this < limit, limit, *this); }
    NABLA_SIMD Vec at_most(const Vec& limit) const { return select(*this > limit, limit, *this); }
#endif

    template <int Distance = width / 2, class Combine>
    NABLA_INLINE Vec folded(const Combine& combine) const {
        if constexpr (Distance == 0) return *this;
        else
            return combine(*this, exchanged<Distance>(std::make_index_sequence<Batch::size>()))
                .template folded<Distance / 2>(combine);
    }
    NABLA_SIMD T first_lane() const {
        T values[Batch::size];
        store(values);
        return values[0];
    }

    NABLA_INLINE T sum() const {
        return folded([](const Vec& a, const Vec& b) NABLA_INLINE_LAMBDA { return a + b; }).first_lane();
    }
    NABLA_INLINE T largest() const {
        return folded([](const Vec& a, const Vec& b) NABLA_INLINE_LAMBDA { return a.at_least(b); }).first_lane();
    }
    NABLA_INLINE T smallest() const {
        return folded([](const Vec& a, const Vec& b) NABLA_INLINE_LAMBDA { return a.at_most(b); }).first_lane();
    }

    NABLA_SIMD static void unzip(Vec& a, Vec& b) { shuffle<false>(a, b, std::make_index_sequence<Batch::size>{}); }
    NABLA_SIMD static void zip(Vec& a, Vec& b) { shuffle<true>(a, b, std::make_index_sequence<Batch::size>{}); }

    NABLA_SIMD static Vec sums(const Vec* vectors) {
#ifdef __AVX512F__
        return sums_by_zips(vectors); // xsimd 14.2's haddp gives 16 floats in the wrong order
#else
        Batch square[Batch::size];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) square[i] = vectors[i].lanes;
        return xs::haddp(square);
#endif
    }

    NABLA_SIMD static void transpose(Vec* rows) {
#if defined(__AVX512F__) || !defined(NABLA_HAS_TRANSPOSE)
        transpose_by_zips(rows); // under AVX-512, xsimd moves one element at a time
#else
        Batch square[Batch::size];
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) square[i] = rows[i].lanes;
        xs::transpose(square, square + width);
        NABLA_UNROLL
        for (int i = 0; i < width; ++i) rows[i].lanes = square[i];
#endif
    }

    // The next four work on the bits, for transcendental.hpp. Lane has no need of them.

    /// The lowest bits become the sign and the exponent.
    NABLA_SIMD Vec shifted_into_exponent() const { return bits_as<Batch>(bits() << fraction_bits); }

    /// Negated where the given bit of `other` is set.
    NABLA_SIMD Vec negated_by_bit(const Vec& other, int bit) const {
        return lanes ^ bits_as<Batch>((other.bits() >> bit) << (8 * int{sizeof(T)} - 1));
    }

    /// A positive normal number is its significand, from sqrt(1/2) to sqrt(2), times 2 to the power of its exponent.
    NABLA_SIMD Vec significand() const {
        return bits_as<Batch>((rebiased() & Bits((Word{1} << fraction_bits) - 1)) + Bits(root_half));
    }
    NABLA_SIMD Vec exponent() const {
        const Vec unit_steps = Word{1} << fraction_bits; // here the lowest bit is worth 1
        return Vec(bits_as<Batch>((rebiased() >> fraction_bits) | unit_steps.bits())).fenced() -
               Vec((Word{1} << fraction_bits) + bias);
    }

    NABLA_SIMD Vec fenced() const {
        Batch result = lanes;
#if defined(__wasm__)
        __asm__("" : "+r"(result.data));
#elif defined(__GNUC__) && defined(__SSE2__)
        __asm__("" : "+v"(result.data));
#elif defined(__GNUC__) && defined(__ARM_NEON)
        __asm__("" : "+w"(result.data));
#endif
        return result;
    }

private:
    template <bool Zips, std::size_t... I>
    NABLA_SIMD static void shuffle(Vec& a, Vec& b, std::index_sequence<I...>) {
        constexpr std::size_t n = Batch::size;
#if (defined(__AVX2__) && !defined(__AVX512F__)) || defined(NABLA_DISPATCH)
        if constexpr (!Zips && sizeof(T) == 4) { // GCC would move single elements between the halves, which is slower
            const __m256d evens = _mm256_castps_pd(_mm256_shuffle_ps(a.lanes, b.lanes, 0x88));
            const __m256d odds = _mm256_castps_pd(_mm256_shuffle_ps(a.lanes, b.lanes, 0xDD));
            a.lanes = _mm256_castpd_ps(_mm256_permute4x64_pd(evens, 0xD8));
            b.lanes = _mm256_castpd_ps(_mm256_permute4x64_pd(odds, 0xD8));
            return;
        }
#endif
#if defined(__AVX512F__)
        static constexpr Word order[] = {(Zips ? I / 2 + I % 2 * n : 2 * I)...,
                                         (Zips ? (I + n) / 2 + I % 2 * n : 2 * I + 1)...};
        const Batch first = a.lanes, second = b.lanes;
        if constexpr (sizeof(T) == 4) {
            a.lanes = _mm512_permutex2var_ps(first, _mm512_loadu_si512(order), second);
            b.lanes = _mm512_permutex2var_ps(first, _mm512_loadu_si512(order + n), second);
        } else {
            a.lanes = _mm512_permutex2var_pd(first, _mm512_loadu_si512(order), second);
            b.lanes = _mm512_permutex2var_pd(first, _mm512_loadu_si512(order + n), second);
        }
#else
        const Vec first = picked<(Zips ? I / 2 + I % 2 * n : 2 * I)...>(a, b);
        b = picked<(Zips ? (I + n) / 2 + I % 2 * n : 2 * I + 1)...>(a, b);
        a = first;
#endif
    }

    /// Each lane trades places with the one `Distance` away.
    template <std::size_t Distance, std::size_t... I>
    NABLA_SIMD Vec exchanged(std::index_sequence<I...>) const {
        return picked<(I ^ Distance)...>(*this, *this);
    }

    /// These lanes of `a` followed by `b`.
    template <std::size_t... Lanes>
    NABLA_SIMD static Vec picked(const Vec& a, const Vec& b) {
#if defined(__wasm__)
        using Typed __attribute__((vector_size(16))) = T; // xsimd holds every type as four integers
        return Batch(v128_t(__builtin_shufflevector(Typed(a.lanes.data), Typed(b.lanes.data), Lanes...)));
#elif defined(__clang__) || (defined(__GNUC__) && __GNUC__ >= 12)
        return Batch(__builtin_shufflevector(a.lanes.data, b.lanes.data, Lanes...));
#else
        T both[2 * Batch::size];
        a.store(both);
        b.store(both + width);
        const T values[] = {both[Lanes]...};
        return load(values);
#endif
    }

    using Word = std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>;
    using Bits = xs::batch<Word, Arch>;
    static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
    static constexpr Word bias = std::numeric_limits<T>::max_exponent - 1;
    static constexpr Word root_half = static_cast<Word>(sizeof(T) == 4 ? 0x3f3504f3 : 0x3fe6a09e667f3bcd);

    NABLA_SIMD Bits bits() const { return bits_as<Bits>(lanes); }
    /// The bits, with an exponent that steps up at sqrt(1/2) rather than at 1.
    NABLA_SIMD Bits rebiased() const { return bits() + Bits((bias << fraction_bits) - root_half); }

    template <class To, class From>
    NABLA_SIMD static To bits_as(const From& from) {
#if defined(NABLA_DISPATCH) || XSIMD_VERSION_MAJOR >= 11
        return xs::bitwise_cast<typename To::value_type>(from);
#else
        return xs::bitwise_cast<To>(from);
#endif
    }
};

} // namespace nabla::detail::NABLA_ISA

#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic pop
#endif

#endif
