// Asking a Tensor or Var what it is, and getting numbers out of it.
#pragma once

#include "storage.hpp"

namespace nabla::detail {

template <class X>
const Body& checked_body(const char* name, const X& x) {
    if (!value_of(x).defined()) const Call call(name, x);
    return body(x);
}

/// A weight that a module has quantized has no value any more, but still a shape.
template <class X>
const Shape& checked_shape(const char* name, const X& x) {
    if constexpr (is_var<X>) {
        if (!x.defined() && Access::node(x) && x.is_leaf()) return Access::node(x)->shape;
    }
    return checked_body(name, x).shape;
}

template <class Self>
Shape Inspection<Self>::shape() const {
    return checked_shape("shape", self());
}

template <class Self>
Strides Inspection<Self>::strides() const {
    return checked_body("strides", self()).strides;
}

template <class Self>
int Inspection<Self>::rank() const {
    return checked_shape("rank", self()).rank();
}

template <class Self>
std::int64_t Inspection<Self>::numel() const {
    return checked_shape("numel", self()).numel();
}

template <class Self>
std::int64_t Inspection<Self>::size(Axis axis) const {
    const Shape& extents = checked_shape("size", self());
    const Call call("size", extents);
    return extents[axis];
}

template <class Self>
DType Inspection<Self>::dtype() const {
    return checked_body("dtype", self()).dtype;
}

template <class Self>
bool Inspection<Self>::is_contiguous() const {
    return checked_body("is_contiguous", self()).contiguous;
}

template <class Self>
Device Inspection<Self>::device() const {
    const Call call("device", self());
    return device_of(self());
}

template <class Self>
Strides Inspection<Self>::broadcast_strides(const Shape& target) const {
    const Call call("broadcast_strides", self());
    return detail::broadcast_strides(shape_of(self()), body(self()).strides, target);
}

NABLA_NOINLINE inline double load_number(const char* element, DType dtype) {
    if (dtype == DType::Bool) return *element != 0 ? 1 : 0;
    return with_type(dtype,
                     [&](auto type) { return convert<double>(*reinterpret_cast<const decltype(type)*>(element)); });
}

/// Before numbers are taken out. A trace must hear of it, since the value may be replaced later. It keeps what it hears
/// of, so that a Tensor would be copied at its next `set`; hence for those only `item` tells it.
NABLA_NOINLINE inline void note_reading(const Tensor& x) {
    require_elements(body(x));
    if (Surroundings* const around = Surroundings::current()) around->reads(x);
}

template <class Self>
double Inspection<Self>::item() const {
    const Call call("item", self());
    const Body& x = body(self());
    if (x.shape.numel() != 1) fail<ShapeError>("the tensor must have exactly one element; use at() or to_vector()");
    note_reading(value_of(self()));
    NABLA_ON_DEVICE((self()), on_host(value_of(self())).item());
    return load_number(x.data, x.dtype);
}

template <class Self>
Inspection<Self>::operator bool() const {
    const Call call("operator bool", self());
    if (shape_of(self()).numel() != 1)
        fail<ShapeError>("only a tensor of one element is true or false; use any(), all() or defined()");
    return item() != 0;
}

template <class Self>
double Inspection<Self>::at(const Dims& position) const {
    const Call call("at", self());
    is_var<Self> ? note_reading(value_of(self())) : require_elements(body(self()));
    NABLA_ON_DEVICE((self()), element_at(value_of(self()), position).item());
    return load_number(body(self()).data + byte_offset(value_of(self()), position), body(self()).dtype);
}

/// Writes all elements of `x` as T through an iterator, which `prepare` returns once nothing else can fail.
template <class T, class Prepare>
void read_all(const Tensor& x, const Prepare& prepare) {
    static_assert(std::is_arithmetic_v<T> || is_float16<T>, "a tensor holds numbers");
    const Index count = shape_of(x).numel();
    if constexpr (is_stored_as_is<T>) {
        const Tensor values = readable(x, dtype_of<T>());
        std::copy_n(elements<T>(values), count, prepare());
    } else {
        const Tensor values = readable(x, compute_type(body(x).dtype));
        with_compute_type(body(values).dtype, [&](auto type) {
            const auto* const first = elements<decltype(type)>(values);
            std::transform(first, first + count, prepare(), [](auto value) { return convert<T>(value); });
        });
    }
}

/// An iterator over zeros. A std::vector that is made from these gets a constructor with our tag, which files with
/// other flags do not share (core/flags.hpp).
template <class T>
struct NABLA_TAG Zeros {
    using iterator_category = std::forward_iterator_tag;
    using value_type = T;
    using difference_type = std::ptrdiff_t;
    using pointer = const T*;
    using reference = T;

    T operator*() const { return T(); }
    Zeros& operator++() {
        ++position;
        return *this;
    }
    bool operator==(const Zeros& other) const { return position == other.position; }
    bool operator!=(const Zeros& other) const { return position != other.position; }

    Index position;
};

/// The same error as for library memory, where there is no room.
template <class T>
std::vector<T> vector_of_size(Index count) {
    if (count <= max_block_bytes / Index{sizeof(T)}) {
#ifdef NABLA_EXCEPTIONS
        try {
#endif
            return std::vector<T>(Zeros<T>{0}, Zeros<T>{count});
#ifdef NABLA_EXCEPTIONS
        } catch (const std::bad_alloc&) { // NOLINT(bugprone-empty-catch)
        }
#endif
    }
    fail<MemoryError>("cannot allocate a vector of ", count, " elements");
}

template <class Self>
template <class T>
std::vector<T> Inspection<Self>::to_vector() const {
    const Call call("to_vector", self());
    if constexpr (is_var<Self>) note_reading(value_of(self()));
    std::vector<T> result;
    read_all<T>(value_of(self()), [&] {
        result = vector_of_size<T>(numel());
        return result.begin();
    });
    return result;
}

template <class Self>
template <class T>
std::vector<std::vector<T>> Inspection<Self>::to_vector2d() const {
    const Call call("to_vector2d", self());
    if (rank() != 2) fail<ShapeError>("the tensor must have two axes");
    const std::vector<T> flat = to_vector<T>();
    const auto columns = static_cast<std::ptrdiff_t>(shape()[1]);
    auto rows = vector_of_size<std::vector<T>>(shape()[0]);
    auto next = flat.begin();
    for (std::vector<T>& row : rows) {
        row = vector_of_size<T>(columns);
        std::copy_n(next, columns, row.begin());
        next += columns;
    }
    return rows;
}

template <class Self>
template <class T>
const T* Inspection<Self>::data() const& {
    const Call call("data", self());
    is_var<Self> ? note_reading(value_of(self())) : require_elements(body(self()));
    require_dtype_of<T>(value_of(self()));
    if (!body(self()).contiguous) fail<ShapeError>("the tensor is not contiguous; keep the result of contiguous()");
    return elements<T>(value_of(self()));
}

template <class Self>
template <class T>
void Inspection<Self>::copy_to(T* target) const {
    const Call call("copy_to", self());
    if (!target && numel() > 0) fail<Error>("the pointer is null");
    if constexpr (is_var<Self>) note_reading(value_of(self()));
    read_all<T>(value_of(self()), [&] { return target; });
}

} // namespace nabla::detail
