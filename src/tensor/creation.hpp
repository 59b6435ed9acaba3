// Tensors from numbers and memory.
#pragma once

#include "literals.hpp"

namespace nabla {
namespace detail {

/// A new tensor whose element `i`, last axis fastest, is the number `function(i)`.
template <class Function>
Tensor generate(const Shape& shape, DType dtype, const Function& function) {
    using Number = std::conditional_t<std::is_integral_v<decltype(function(0))>, Index, double>;
    Tensor result = uninitialized(shape, dtype);
    char* const data = elements<char>(result);
    for (Index i = 0, count = shape.numel(); i < count; ++i) {
        const Number number = function(i);
        if (dtype == DType::F32) reinterpret_cast<float*>(data)[i] = static_cast<float>(number);
        else if (dtype == dtype_of<Number>()) reinterpret_cast<Number*>(data)[i] = number;
        else store_number(data + i * size_of(dtype), dtype, number);
    }
    return result;
}

/// The `count` numbers `term(i)` of `arange`, which are `step` apart. None may repeat or leave the range of the dtype.
template <class Term>
Tensor progression(Index count, double step, DType dtype, const Term& term) {
    constexpr bool is_whole = is_integer<decltype(term(0))>;
    if (count == 0 || (is_whole && dtype == DType::I64)) return generate(count, dtype, term);
    const auto stored = [&](Index i) {
        alignas(8) char element[8];
        store_number(element, dtype, term(i));
        return load_number(element, dtype);
    };
    const auto refuse = [&](const char* what) {
        fail<DTypeError>(dtype, what, "; pass DType::I64 for whole numbers, or DType::F64");
    };
    const auto first = static_cast<double>(term(0)), last = static_cast<double>(term(count - 1));
    const double largest = std::max(std::abs(first), std::abs(last));
    const bool is_held = largest < 0x1p63 && holds_whole_numbers(dtype, convert<Index>(std::min(first, last)),
                                                                 convert<Index>(std::max(first, last)));
    if (is_float(dtype) ? !is_finite_number(stored(0)) || !is_finite_number(stored(count - 1)) : !is_held)
        refuse(" cannot hold the ends of this range");

    // Floats lie farthest apart at the end that is farther from 0, so that is where a value would soon repeat.
    const double least_normal = dtype == DType::F16 ? 0x1p-14 : 0x1p-126;
    const double safe_step =
        std::max(largest, least_normal) * 4 / static_cast<double>(Index{1} << significand_digits(dtype));
    if (!(is_whole && is_held) && std::abs(step) < safe_step)
        for (Index gap = 1; gap < std::min<Index>(count, 1 << 26); ++gap) {
            const Index i = std::abs(first) > std::abs(last) ? gap : count - gap;
            if (stored(i) == stored(i - 1)) refuse(" would repeat values of this range");
        }
    return generate(count, dtype, term);
}

inline void require_memory(const void* values, const Shape& shape) {
    if (!values && shape.numel() > 0) fail<Error>("the pointer is null");
}

} // namespace detail

NABLA_NOINLINE inline Tensor Tensor::full(const Shape& shape, Scalar value, DType dtype) {
    const detail::Call call("full", shape);
    Tensor result = detail::uninitialized(shape, dtype);
    char* const data = detail::elements<char>(result);
    const std::size_t bytes = detail::to_size(shape.numel() * detail::size_of(dtype));
    if (bytes == 0) return result;
    detail::store_number(data, dtype, value);
    std::size_t done = detail::to_size(detail::size_of(dtype));
    if (done == bytes) return result;
    if (std::memcmp(data, data + 1, done - 1) == 0) { // all bytes of the element are the same
        std::memset(data, *data, bytes);
        return result;
    }
    // Double what is there, until the source would no longer stay in the cache.
    for (std::size_t step = 0; done < bytes; done += step) {
        step = std::min({done, bytes - done, std::size_t{16384}});
        std::memcpy(data + done, data, step);
    }
    return result;
}

inline Tensor Tensor::zeros(const Shape& shape, DType dtype) {
    const detail::Call call("zeros", shape);
    return full(shape, 0, dtype);
}

inline Tensor Tensor::ones(const Shape& shape, DType dtype) {
    const detail::Call call("ones", shape);
    return full(shape, 1, dtype);
}

inline Tensor Tensor::eye(Integer rows, Integer columns, DType dtype) {
    const detail::Call call("eye");
    Tensor result = zeros({rows.value, columns.value}, dtype);
    for (detail::Index i = 0; i < std::min(rows.value, columns.value); ++i)
        detail::store_number(detail::elements<char>(result) + (i * columns + i) * detail::size_of(dtype), dtype, 1);
    return result;
}

inline Tensor Tensor::arange(Scalar start, Scalar stop, Scalar step, DType dtype) {
    using detail::Index;
    const detail::Call call("arange");
    const auto first = start.as<double>();
    const auto increment = step.as<double>();
    const double steps = std::ceil((stop.as<double>() - first) / increment);
    if (!(steps >= 0 && steps < 0x1p62) || !detail::is_finite_number(increment))
        detail::fail<ShapeError>(
            "the bounds must be finite, and the step must lead from start to stop in under 2^62 steps");
    if (detail::is_float(start.dtype()) || detail::is_float(stop.dtype()) || detail::is_float(step.dtype()))
        return detail::progression(static_cast<Index>(steps), increment, dtype,
                                   [&](Index i) { return first + static_cast<double>(i) * increment; });

    // Whole numbers stay exact beyond 2^53. Unsigned, because the distance may need all 64 bits.
    const auto begin = start.as<std::uint64_t>();
    const auto stride = step.as<std::uint64_t>();
    const bool rising = increment > 0;
    const bool is_empty = rising ? stop.as<Index>() <= start.as<Index>() : stop.as<Index>() >= start.as<Index>();
    const std::uint64_t distance = rising ? stop.as<std::uint64_t>() - begin : begin - stop.as<std::uint64_t>();
    const std::uint64_t count = is_empty ? 0 : (distance - 1) / (rising ? stride : 0 - stride) + 1;
    return detail::progression(detail::to_index(count), increment, dtype, [&](Index i) {
        return static_cast<Index>(begin + static_cast<std::uint64_t>(i) * stride);
    });
}

inline Tensor Tensor::arange(Scalar start, Scalar stop, DType dtype) { return arange(start, stop, 1, dtype); }

inline Tensor Tensor::arange(Scalar stop, DType dtype) { return arange(0, stop, 1, dtype); }

inline Tensor Tensor::linspace(double start, double stop, Integer count, DType dtype) {
    const detail::Call call("linspace");
    const Shape shape(count.value);
    const auto gaps = static_cast<double>(std::max<detail::Index>(count - 1, 1));
    // The span may overflow where a step does not. The fence keeps -ffast-math from forming it all the same.
    const double step = detail::is_finite_number(stop - start)
                            ? (stop - start) / gaps
                            : detail::Lane<double>(stop / gaps).fenced().value - start / gaps;
    // Each half counts from its own end, so that both ends are exact.
    return detail::generate(shape, dtype, [&](detail::Index i) {
        if (i == 0) return start;
        if (i == count - 1) return stop;
        return 2 * i < count ? start + static_cast<double>(i) * step : stop - static_cast<double>(count - 1 - i) * step;
    });
}

namespace detail {

/// Fills `target` with elements of its dtype that lie at these strides.
NABLA_LAZY void copy_from_memory(const Tensor& target, const void* first, const Strides& strides) {
    const View source{static_cast<char*>(const_cast<void*>(first)), body(target).dtype, strides.begin()};
    copy_array(shape_of(target), view_of(target), source);
}
NABLA_COMPILED_ONCE(void copy_from_memory(const Tensor&, const void*, const Strides&));

} // namespace detail

template <class T>
Tensor Tensor::from(const T* values, const Shape& shape, const Strides& strides) {
    using namespace detail;
    const Call call("from", shape);
    require_memory(values, shape);
    if (strides.rank() != shape.rank()) fail<ShapeError>("strides ", strides, " need one value for each axis");
    constexpr DType dtype = dtype_of<T>();
    Tensor result = uninitialized(shape, dtype);
    if constexpr (is_stored_as_is<T>) {
        copy_from_memory(result, values, strides);
    } else {
        using Wide = std::conditional_t<dtype == DType::F64, double,
                                        std::conditional_t<dtype == DType::I32, std::int32_t, Index>>;
        for (Index i = 0; i < shape.numel(); ++i) {
            const Index offset = strided_offset(i, shape, strides);
            const Wide value = elements<Wide>(result)[i] = static_cast<Wide>(values[offset]);
            if constexpr (std::is_unsigned_v<T>)
                if (value < 0) fail<DTypeError>("the value ", values[offset], " does not fit I64");
        }
    }
    return result;
}

template <class T>
Tensor Tensor::from(const T* values, const Shape& shape) {
    return from(values, shape, detail::contiguous_strides(shape));
}

template <class T>
Tensor Tensor::from(const std::vector<T>& values, const Shape& shape) {
    const detail::Call call("from", shape);
    if (values.size() != static_cast<std::uint64_t>(shape.numel()))
        detail::fail<ShapeError>("the vector has ", values.size(), " elements, and the shape needs ", shape.numel());
    if constexpr (std::is_same_v<T, bool>)
        return detail::generate(shape, DType::Bool,
                                [&](detail::Index i) -> bool { return values[detail::to_size(i)]; });
    else return from(values.data(), shape);
}

template <class T>
Tensor Tensor::from(const std::vector<T>& values) {
    return from(values, values.size());
}

template <class T>
Tensor Tensor::wrap(const T* values, const Shape& shape) {
    static_assert(detail::is_stored_as_is<T>, "no dtype is stored as this type; Tensor::from converts it");
    const detail::Call call("wrap", shape);
    detail::require_memory(values, shape);
    if (reinterpret_cast<std::uintptr_t>(values) % alignof(T) != 0)
        detail::fail<Error>("the pointer is not aligned to ", alignof(T), " bytes");
    Tensor result = detail::new_tensor(shape, detail::dtype_of<T>(), 0);
    if (values) result.body_->data = reinterpret_cast<char*>(const_cast<T*>(values));
    result.body_->borrowed = true;
    return result;
}

namespace detail {

/// `Tensor::full` on any device, without a transfer.
NABLA_LAZY Tensor filled(const Shape& shape, Scalar value, DType dtype, Device device) {
    if (device.is_cpu()) return Tensor::full(shape, value, dtype);
    Tensor result = uninitialized(shape, dtype, device);
    overwrite(result, Tensor::full({}, value, dtype));
    return result;
}

} // namespace detail

template <class Self>
Tensor detail::Operations<Self>::zeros_like() const {
    const Call call("zeros_like", self());
    return filled(shape_of(self()), 0, body(self()).dtype, device_of(self()));
}

template <class Self>
Tensor detail::Operations<Self>::ones_like() const {
    const Call call("ones_like", self());
    return filled(shape_of(self()), 1, body(self()).dtype, device_of(self()));
}

template <class Self>
Tensor detail::Inspection<Self>::full_like(Scalar value) const {
    const Call call("full_like", self());
    return filled(shape_of(self()), value, body(self()).dtype, device_of(self()));
}

} // namespace nabla
