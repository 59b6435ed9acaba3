// Small functions of the standard library once more, for files whose functions have a tag (flags.hpp). Unless they are
// inlined, the originals are shared between all files. In the one header, `std::name` becomes `NABLA_STD::name` for
// each name that is defined here, so the rest of the source need not know.
#pragma once

#include "config.hpp"

#ifdef NABLA_IS_TAGGED
namespace nabla::detail::own {

template <class T>
constexpr const T& min(const T& a, const T& b) {
    return b < a ? b : a;
}

template <class T>
constexpr const T& max(const T& a, const T& b) {
    return a < b ? b : a;
}

template <class T>
constexpr const T& clamp(const T& value, const T& low, const T& high) {
    return own::min(own::max(value, low), high);
}

template <class Iterator, class Less>
constexpr Iterator min_element(Iterator first, Iterator last, Less less) {
    Iterator best = first;
    for (; first != last; ++first)
        if (less(*first, *best)) best = first;
    return best;
}

template <class Iterator, class Less>
constexpr Iterator max_element(Iterator first, Iterator last, Less less) {
    return own::min_element(first, last, [&](const auto& a, const auto& b) { return less(b, a); });
}

template <class Iterator>
constexpr Iterator min_element(Iterator first, Iterator last) {
    return own::min_element(first, last, [](const auto& a, const auto& b) { return a < b; });
}

template <class Iterator>
constexpr Iterator max_element(Iterator first, Iterator last) {
    return own::min_element(first, last, [](const auto& a, const auto& b) { return b < a; });
}

template <class T>
constexpr T min(std::initializer_list<T> values) {
    return *own::min_element(values.begin(), values.end());
}

template <class T>
constexpr T max(std::initializer_list<T> values) {
    return *own::max_element(values.begin(), values.end());
}

// The originals are in system headers, where conversions draw no warning.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wconversion"
#pragma GCC diagnostic ignored "-Wsign-conversion"
#pragma GCC diagnostic ignored "-Wfloat-conversion"
#pragma GCC diagnostic ignored "-Wdouble-promotion"

template <class T, class U = T>
T exchange(T& variable, U&& value) {
    T previous = std::move(variable);
    variable = std::forward<U>(value);
    return previous;
}

template <class T>
void swap(T& a, T& b) noexcept {
    b = own::exchange(a, std::move(b));
}

template <class Iterator>
void swap_ranges(Iterator first, Iterator last, Iterator other) {
    for (; first != last; ++first, ++other) own::swap(*first, *other);
}

template <class Iterator>
void reverse(Iterator first, Iterator last) {
    for (; last - first > 1; ++first) own::swap(*first, *--last);
}

template <class Iterator, class Count, class T>
Iterator fill_n(Iterator first, Count count, T value) {
    for (; count > 0; --count, ++first) *first = value;
    return first;
}

template <class Iterator, class T>
void fill(Iterator first, Iterator last, T value) {
    own::fill_n(first, last - first, value);
}

// A lambda of ours among its arguments gives any template a name of its own.
#define NABLA_X(name)                                                                                                  \
    template <class Iterator, class Function>                                                                          \
    auto name(Iterator first, Iterator last, Function function) {                                                      \
        return std::name(first, last, [&](auto&& item) { return function(item); });                                    \
    }
NABLA_X(all_of)
NABLA_X(any_of)
NABLA_X(none_of)
NABLA_X(for_each)
#undef NABLA_X

#define NABLA_X(name)                                                                                                  \
    template <class... Numbers>                                                                                        \
    auto name(Numbers... numbers) {                                                                                    \
        if constexpr (std::is_same_v<decltype(std::name(numbers...)), float>) return __builtin_##name##f(numbers...);  \
        else return __builtin_##name(numbers...);                                                                      \
    }
NABLA_X(ceil)
NABLA_X(copysign)
NABLA_X(cos)
NABLA_X(erf)
NABLA_X(erfc)
NABLA_X(exp)
NABLA_X(expm1)
NABLA_X(floor)
NABLA_X(frexp)
NABLA_X(hypot)
NABLA_X(ilogb)
NABLA_X(ldexp)
NABLA_X(log)
NABLA_X(log1p)
NABLA_X(nearbyint)
NABLA_X(pow)
NABLA_X(sin)
NABLA_X(sqrt)
NABLA_X(tanh)
#undef NABLA_X

#define NABLA_X(name)                                                                                                  \
    template <class T>                                                                                                 \
    bool name(T number) {                                                                                              \
        return __builtin_##name(static_cast<std::conditional_t<std::is_integral_v<T>, double, T>>(number));            \
    }
NABLA_X(isfinite)
NABLA_X(isinf)
NABLA_X(isnan)
NABLA_X(isnormal)
NABLA_X(signbit)
#undef NABLA_X

#pragma GCC diagnostic pop

template <class T>
auto abs(T number) {
    if constexpr (std::is_same_v<T, float>) return __builtin_fabsf(number);
    else if constexpr (std::is_same_v<T, double>) return __builtin_fabs(number);
    else return number < 0 ? -number : +number;
}

/// For decimal integers.
template <class T>
std::from_chars_result from_chars(const char* first, const char* last, T& value) {
    const bool is_negative = std::is_signed_v<T> && first != last && *first == '-';
    const char* const digits = is_negative ? first + 1 : first;
    const char* end = digits;
    T number = 0;
    bool fits = true;
    for (; end != last && *end >= '0' && *end <= '9'; ++end)
        fits = fits && !__builtin_mul_overflow(number, 10, &number) &&
               !__builtin_add_overflow(number, is_negative ? '0' - *end : *end - '0', &number);
    if (end == digits) return {first, std::errc::invalid_argument};
    if (!fits) return {end, std::errc::result_out_of_range};
    value = number;
    return {end, std::errc()};
}

template <class T>
struct numeric_limits : std::numeric_limits<T> {
#define NABLA_X(name)                                                                                                  \
    static constexpr T name() {                                                                                        \
        constexpr T value = std::numeric_limits<T>::name();                                                            \
        return value;                                                                                                  \
    }
    NABLA_X(min)
    NABLA_X(max)
    NABLA_X(lowest)
    NABLA_X(epsilon)
    NABLA_X(denorm_min)
    NABLA_X(infinity)
    NABLA_X(quiet_NaN)
#undef NABLA_X
};

} // namespace nabla::detail::own
#endif
