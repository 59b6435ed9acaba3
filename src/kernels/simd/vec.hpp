// The vector of every width and both layers. lane.hpp has the same interface, and explains it.
// target.hpp reads this file once for each instruction set.
#ifdef NABLA_TARGET

namespace nabla::detail::NABLA_ISA::NABLA_TARGET {

template <class T>
struct Vec {
    using Element = T;
    using Native = Instructions<T>;
    using Batch = typename Native::Batch;
    static constexpr int width = Native::width;
    static constexpr int registers = Native::registers;
    static constexpr bool has_fma = Native::has_fma;

    // The copy constructors are written out so that these types travel in memory. Functions built with and without
    // AVX disagree on how to pass a register, and at -O0 they do call each other.
    // NOLINTBEGIN(modernize-use-equals-default)
    struct Mask {
        typename Native::Flags lanes;
        NABLA_SIMD Mask(const typename Native::Flags& from) : lanes(from) {}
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
    NABLA_SIMD Vec(Number number) : lanes(Native::broadcast(static_cast<T>(number))) {}

    NABLA_SIMD static Vec load(const T* from) { return Native::load(from); }
    NABLA_SIMD static Vec load(const T* from, Index count) { return Native::load_first(from, count); }
    NABLA_SIMD static Vec load_into(const T* from, Index lane, Index count) {
        return Native::load_into(from, lane, count);
    }
    NABLA_SIMD void store(T* to) const { Native::store(to, lanes); }
    NABLA_SIMD void store(T* to, Index count) const {
        if constexpr (Native::has_masked_store) Native::store_first(to, lanes, count);
        else store_in_pieces(to, *this, count);
    }

    template <int Fraction>
    NABLA_SIMD static Vec load(const Float16<Fraction>* from) {
        return Float16Lanes<T>::load(from);
    }
    template <int Fraction>
    NABLA_SIMD static Vec load(const Float16<Fraction>* from, Index count) {
        if (count == width) return load(from);
        Float16<Fraction> padded[to_size(width)] = {};
        copy_fewer_than<width>(padded, from, count);
        return load(padded);
    }
    template <int Fraction>
    NABLA_SIMD void store(Float16<Fraction>* to) const {
        Float16Lanes<T>::store(to, lanes);
    }
    template <int Fraction>
    NABLA_SIMD void store(Float16<Fraction>* to, Index count) const {
        store_in_pieces(to, *this, count);
    }

    NABLA_SIMD void stream(T* to) const { Native::stream(to, lanes); }
    NABLA_SIMD static void finish_streams() { Native::finish_streams(); }

    NABLA_SIMD static Mask load_mask(const bool* from) { return Native::load_flags(from); }
    NABLA_SIMD static void store_mask(bool* to, const Mask& mask) { Native::store_flags(to, mask.lanes); }
    NABLA_SIMD static void store_four_masks(bool* to, const Mask* masks) {
        if constexpr (Native::stores_four_flags) {
            Native::store_four_flags(to, masks[0].lanes, masks[1].lanes, masks[2].lanes, masks[3].lanes);
        } else {
            NABLA_UNROLL
            for (int i = 0; i < 4; ++i) store_mask(to + i * width, masks[i]);
        }
    }

    NABLA_SIMD static Vec lane_numbers() {
        static constexpr T numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
        return load(numbers);
    }
    NABLA_SIMD static Mask first(Index count) { return lane_numbers() < Vec(static_cast<int>(count)); }

    NABLA_SIMD Vec operator+(const Vec& other) const { return lanes + other.lanes; }
    NABLA_SIMD Vec operator-(const Vec& other) const { return lanes - other.lanes; }
    NABLA_SIMD Vec operator*(const Vec& other) const { return lanes * other.lanes; }
    NABLA_SIMD Vec operator/(const Vec& other) const { return Native::divide(lanes, other.lanes); }
    NABLA_SIMD Vec operator-() const { return Native::negated(lanes); }

    NABLA_SIMD Mask operator==(const Vec& other) const { return lanes == other.lanes; }
    NABLA_SIMD Mask operator!=(const Vec& other) const { return lanes != other.lanes; }
    NABLA_SIMD Mask operator<(const Vec& other) const { return lanes < other.lanes; }
    NABLA_SIMD Mask operator<=(const Vec& other) const { return lanes <= other.lanes; }
    NABLA_SIMD Mask operator>(const Vec& other) const { return lanes > other.lanes; }
    NABLA_SIMD Mask operator>=(const Vec& other) const { return lanes >= other.lanes; }
    NABLA_SIMD Mask is_nan() const { return Native::is_nan(lanes); }
    NABLA_SIMD Mask is_finite() const {
        const Vec exponent_bits = positive_infinity<T>();
        return from_bits(bits() & exponent_bits.bits()) < exponent_bits;
    }
    NABLA_SIMD Mask is_infinite() const {
        return !is_finite() && from_bits((bits() & (whole - 1)) | Vec(1).bits()) == Vec(1); // NaN has a fraction
    }

    NABLA_SIMD static Vec select(const Mask& mask, const Vec& if_true, const Vec& if_false) {
        return Native::select(mask.lanes, if_true.lanes, if_false.lanes);
    }
    NABLA_SIMD static bool any(const Mask& mask) { return Native::any(mask.lanes); }
    NABLA_SIMD static bool all(const Mask& mask) { return Native::all(mask.lanes); }

    NABLA_SIMD static Vec fma(const Vec& a, const Vec& b, const Vec& c) {
        return Native::fma(a.lanes, b.lanes, c.lanes);
    }
    NABLA_SIMD Vec abs() const { return Native::abs(lanes); }
    NABLA_SIMD Vec sqrt() const { return Native::sqrt(lanes); }
    /// It names no constant -0.0, which -ffast-math may turn into 0.0.
    NABLA_SIMD Vec with_sign_of(const Vec& other) const {
        return from_bits(abs().bits() | (other.bits() ^ other.abs().bits()));
    }
    NABLA_SIMD Vec at_least(const Vec& limit) const { return Native::max(limit.lanes, lanes); }
    NABLA_SIMD Vec at_most(const Vec& limit) const { return Native::min(limit.lanes, lanes); }
    NABLA_SIMD Vec at_least_number(const Vec& limit) const {
        if constexpr (Native::has_number_limits) return Native::number_max(limit.lanes, lanes);
        else return Native::max(limit.lanes, lanes);
    }
    NABLA_SIMD Vec at_most_number(const Vec& limit) const {
        if constexpr (Native::has_number_limits) return Native::number_min(limit.lanes, lanes);
        else return Native::min(limit.lanes, lanes);
    }
    NABLA_SIMD Vec fenced() const { return Native::fenced(lanes); }

    /// Without an instruction for it, adding `whole` does the rounding: the sum has no bits left for a fraction.
    NABLA_SIMD Vec round() const {
        if constexpr (Native::can_round) return Native::round(lanes);
        else return select(abs() < whole, (abs() + whole).fenced() - whole, *this).with_sign_of(*this);
    }
    NABLA_SIMD Vec floor() const {
        if constexpr (Native::can_round) return Native::floor(lanes);
        else return round() - select(round() > *this, 1, 0);
    }
    NABLA_SIMD Vec ceil() const {
        if constexpr (Native::can_round) return Native::ceil(lanes);
        else return -(-*this).floor();
    }

    template <int Distance = width / 2, class Combine>
    NABLA_SIMD Vec folded(const Combine& combine) const {
        if constexpr (Distance == 0) return *this;
        else return combine(*this, exchanged<Distance>(Lanes())).template folded<Distance / 2>(combine);
    }
    NABLA_SIMD T first_lane() const {
        T values[to_size(width)];
        store(values);
        return values[0];
    }
    NABLA_SIMD T sum() const {
        return folded([](const Vec& a, const Vec& b) NABLA_INLINE_LAMBDA { return a + b; }).first_lane();
    }
    NABLA_SIMD T largest() const {
        return folded([](const Vec& a, const Vec& b) NABLA_INLINE_LAMBDA { return a.at_least(b); }).first_lane();
    }
    NABLA_SIMD T smallest() const {
        return folded([](const Vec& a, const Vec& b) NABLA_INLINE_LAMBDA { return a.at_most(b); }).first_lane();
    }

    NABLA_SIMD static void zip(Vec& a, Vec& b) { shuffle<true, width, 1>(a, b, Lanes()); }
    NABLA_SIMD static void unzip(Vec& a, Vec& b) {
        shuffle<false, Native::has_avx2_floats ? block : width, 1>(a, b, Lanes());
        if constexpr (Native::has_avx2_floats) { // GCC would move single elements between the halves, which is slower
            a = Native::middle_quarters_swapped(a.lanes);
            b = Native::middle_quarters_swapped(b.lanes);
        }
    }

    /// Each round adds neighbours, and so halves the number of vectors: first within the blocks, and then whole blocks.
    template <int Count = width>
    NABLA_SIMD static Vec sums(const Vec* vectors) {
        constexpr bool is_within = Count > width / block;
        Vec halved[to_size(Count / 2)];
        NABLA_UNROLL
        for (int i = 0; i < Count / 2; ++i) {
            Vec evens = vectors[2 * i], odds = vectors[2 * i + 1];
            shuffle<false, is_within ? block : width, is_within ? 1 : block>(evens, odds, Lanes());
            halved[i] = evens + odds;
        }
        if constexpr (Count == 2) return halved[0];
        else return sums<Count / 2>(halved);
    }

    /// Each round zips the rows that are `Distance` apart, which trades a bit of the row's number for one of the
    /// lane's.
    template <int Distance = width / 2>
    NABLA_SIMD static void transpose(Vec* rows) {
        constexpr bool is_within = Distance < block;
        NABLA_UNROLL
        for (int pair = 0; pair < width / 2; ++pair) {
            Vec* const row = rows + pair / Distance * Distance + pair;
            shuffle<true, is_within ? block : width, is_within ? 1 : block>(row[0], row[Distance], Lanes());
        }
        if constexpr (Distance > 1) transpose<Distance / 2>(rows);
    }

    // The next four work on the bits, for transcendental.hpp. Lane has no need of them.

    /// The lowest bits become the sign and the exponent.
    NABLA_SIMD Vec shifted_into_exponent() const { return from_bits(bits() << fraction_bits); }

    /// Negated where the given bit of `other` is set.
    NABLA_SIMD Vec negated_by_bit(const Vec& other, int bit) const {
        return from_bits(bits() ^ (other.bits() >> bit) << (8 * int{sizeof(T)} - 1));
    }

    /// A positive normal number is its significand, from sqrt(1/2) to sqrt(2), times 2 to the power of its exponent.
    NABLA_SIMD Vec significand() const { return from_bits(((bits() + rebias) & (whole - 1)) + root_half); }
    NABLA_SIMD Vec exponent() const {
        return from_bits((bits() + rebias) >> fraction_bits | Vec(whole).bits()).fenced() - (whole + bias);
    }

private:
    using Word = BitsOf<T>;
    using Lanes = std::make_integer_sequence<int, width>;
    /// The lanes in 128 bits. On x86, shuffles are cheapest if they stay within such blocks, or move whole ones.
    static constexpr int block = 16 / sizeof(T);
    static constexpr int fraction_bits = std::numeric_limits<T>::digits - 1;
    /// From this number on, the lowest bit of a T is worth 1.
    static constexpr Word whole = Word{1} << fraction_bits;
    static constexpr Word bias = std::numeric_limits<T>::max_exponent - 1;
    static constexpr Word root_half = static_cast<Word>(sizeof(T) == 4 ? 0x3f3504f3 : 0x3fe6a09e667f3bcd);
    /// Added to the bits, it makes the exponent step up at sqrt(1/2) rather than at 1.
    static constexpr Word rebias = (bias << fraction_bits) - root_half;

    NABLA_INLINE typename Native::Bits bits() const { return Native::to_bits(lanes); }
    NABLA_INLINE static Vec from_bits(const typename Native::Bits& from) { return Native::from_bits(from); }

    /// Each lane trades places with the one `Distance` away.
    template <int Distance, int... I>
    NABLA_INLINE Vec exchanged(std::integer_sequence<int, I...>) const {
        return Native::template picked<Word{I ^ Distance}...>(lanes, lanes);
    }

    /// Zips or unzips each `Group` lanes of `a` with the same lanes of `b`. Runs of `Run` lanes move as one.
    template <bool Zips, int Group, int Run, int... I>
    NABLA_INLINE static void shuffle(Vec& a, Vec& b, std::integer_sequence<int, I...>) {
        const Batch first = a.lanes, second = b.lanes;
        a.lanes = Native::template picked<source_of(Zips, Group, Run, I)...>(first, second);
        b.lanes = Native::template picked<source_of(Zips, Group, Run, I + width)...>(first, second);
    }

    /// The lane that `shuffle` moves to `lane`. Both count the lanes of `a`, and then those of `b`.
    static constexpr Word source_of(bool zips, int group, int run, int lane) {
        const int runs = group / run, to = lane / width * runs + lane % group / run;
        const int from = zips ? to / 2 + to % 2 * runs : to % runs * 2 + to / runs;
        const int source = from / runs * width + lane % width / group * group + from % runs * run + lane % run;
        return static_cast<Word>(source);
    }
};

} // namespace nabla::detail::NABLA_ISA::NABLA_TARGET

#endif
