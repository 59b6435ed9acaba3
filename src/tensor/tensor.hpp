// Tensor: a counted pointer to a shape, strides and elements.
#pragma once

#include "operations.hpp"
#include "surroundings.hpp"

namespace nabla {
namespace detail {

/// A tensor that owns its elements has them right behind this header, so it takes one allocation. A view is a
/// header alone, which keeps its `base` alive.
struct alignas(alignment) Body {
    /// Contiguous, with the elements behind it.
    Body(Block&& home, const Shape& extents, DType type)
        : block(std::move(home)), dtype(type), data(reinterpret_cast<char*>(this + 1)), shape(extents),
          strides(contiguous_strides(extents)) {}

    Body(Block&& home, const Shape& extents, const Strides& steps, const Body& source, Body* owner)
        : block(std::move(home)), dtype(source.dtype), contiguous(strides_are_contiguous(extents, steps)),
          borrowed(source.borrowed), is_placeholder(source.is_placeholder), base(owner), data(source.data),
          shape(extents), strides(steps) {}

    NABLA_NOINLINE static void drop_owner(Body* body) {
        while (body && body->owners.remove()) {
            if (body->on_release) body->on_release(body);
            destroy(std::exchange(body, body->base));
        }
    }

    Block block;
    Owners owners;
    DType dtype;
    bool contiguous = true;
    bool borrowed = false;       ///< the elements are never written: they belong to the user, or overlap each other
    bool is_placeholder = false; ///< it has no elements, and stands for a value in a trace (graph/tracing.hpp)
    Body* base = nullptr;
    char* data;
    Shape shape;
    Strides strides;
#ifdef NABLA_NO_HEAP
    /// It stays 0. With 32-bit addresses, one in each header would make that a third larger.
    static inline Atomic<std::size_t> stamp{0};
#else
    Atomic<std::size_t> stamp{0}; ///< by which a plan knows that it has not been written (graph/plan/ahead.hpp)
#endif
    void (*on_release)(Body*) = nullptr; ///< tells another library that we are done with its elements
    void (*release)(Body*) = drop_owner; ///< a pointer, for the reason in core/flags.hpp
#ifdef NABLA_VULKAN
    vulkan::Segment* segment = nullptr; ///< on a device, the elements are here, and `data` is null
    Index offset = 0;                   ///< of the first element in the segment
#endif
};

/// What stands in place of the elements of a placeholder's `base`. The error is reached through a pointer, so that a
/// program without transforms holds none of its text.
struct PlaceholderBase {
    void (*refuse_use)(const PlaceholderBase&);
};

/// For all that reads or writes elements outside an `eval`.
NABLA_INLINE void require_elements(const Body& x) {
    if (!x.is_placeholder) return;
    const auto& base = *reinterpret_cast<const PlaceholderBase*>(x.base->data);
    base.refuse_use(base);
}

struct Access;

} // namespace detail

/// An immutable handle with value semantics: nothing done through one handle changes what another one sees.
class Tensor : public detail::Operations<Tensor> {
public:
    /// An undefined tensor. Any use but `defined()` and assignment is an Error.
    Tensor() = default;

    Tensor(const Tensor& other) : body_(other.body_) {
        if (body_) body_->owners.add();
    }
    Tensor(Tensor&& other) noexcept : body_(std::exchange(other.body_, nullptr)) {}
    Tensor& operator=(const Tensor& other) & { return *this = Tensor(other); } // NOLINT(*-assign*)
    Tensor& operator=(Tensor&& other) & noexcept {
        if (detail::Body* const old = std::exchange(body_, std::exchange(other.body_, nullptr))) drop_replaced(old);
        return *this;
    }
    ~Tensor() { close(); }

    [[nodiscard]] bool defined() const { return body_ != nullptr; }

    /// Drops this handle's share of the buffer now, and leaves it undefined.
    void close() {
        // NOLINTNEXTLINE(clang-analyzer-core.uninitialized.Branch): it cannot follow structured bindings
        if (detail::Body* const body = std::exchange(body_, nullptr)) body->release(body);
    }

    /// Wait for the device. Work on the CPU is always finished.
    Tensor eval() const;
    Tensor block_until_ready() const { return eval(); }

    [[nodiscard]] static Tensor zeros(const Shape& shape, DType dtype = DType::F32);
    [[nodiscard]] static Tensor ones(const Shape& shape, DType dtype = DType::F32);
    [[nodiscard]] static Tensor full(const Shape& shape, Scalar value, DType dtype = DType::F32);
    [[nodiscard]] static Tensor eye(Integer n, DType dtype = DType::F32) { return eye(n, n, dtype); }
    [[nodiscard]] static Tensor eye(Integer rows, Integer columns, DType dtype = DType::F32);
    [[nodiscard]] static Tensor arange(Scalar start, Scalar stop, Scalar step = 1, DType dtype = DType::F32);
    [[nodiscard]] static Tensor arange(Scalar start, Scalar stop, DType dtype);
    [[nodiscard]] static Tensor arange(Scalar stop, DType dtype = DType::F32);
    [[nodiscard]] static Tensor linspace(double start, double stop, Integer count, DType dtype = DType::F32);
    /// PyTorch's: by default periodic, as `stft` wants it, and else symmetric, as NumPy's `hanning` is.
    NABLA_LAZY [[nodiscard]] static Tensor hann_window(Integer length, Flag periodic = true, DType dtype = DType::F32);
    using Operations::full_like;
    using Operations::ones_like;
    using Operations::zeros_like;
    template <class X>
    [[nodiscard]] static detail::For<Tensor, X> zeros_like(const X& x) {
        return x.zeros_like();
    }
    template <class X>
    [[nodiscard]] static detail::For<Tensor, X> ones_like(const X& x) {
        return x.ones_like();
    }
    template <class X>
    [[nodiscard]] static detail::For<Tensor, X> full_like(const X& x, Scalar value) {
        return x.full_like(value);
    }

    /// These copy, and take the dtype from T. Strides count elements.
    template <class T>
    [[nodiscard]] static Tensor from(const std::vector<T>& values);
    template <class T>
    [[nodiscard]] static Tensor from(const std::vector<T>& values, const Shape& shape);
    template <class T>
    [[nodiscard]] static Tensor from(const T* values, const Shape& shape);
    template <class T>
    [[nodiscard]] static Tensor from(const T* values, const Shape& shape, const Strides& strides);

    /// Borrows memory, which must outlive the tensor and its views. It is never written.
    template <class T>
    [[nodiscard]] static Tensor wrap(const T* values, const Shape& shape);

    // Writes happen in place when this handle alone owns the buffer, and else on a private copy.

    template <class Other, detail::Require<std::is_same_v<detail::Mixed<Tensor, Other>, Tensor>> = 0>
    Tensor& operator+=(const Other& other) &;
    template <class Other, detail::Require<std::is_same_v<detail::Mixed<Tensor, Other>, Tensor>> = 0>
    Tensor& operator-=(const Other& other) &;
    template <class Other, detail::Require<std::is_same_v<detail::Mixed<Tensor, Other>, Tensor>> = 0>
    Tensor& operator*=(const Other& other) &;
    template <class Other, detail::Require<std::is_same_v<detail::Mixed<Tensor, Other>, Tensor>> = 0>
    Tensor& operator/=(const Other& other) &;

    // A part such as `x[0]` is a value of its own, so writing to it would leave `x` as it was.
    void operator=(detail::To_write_part_of_a_tensor_call_set) const&& = delete; // NOLINT(*-assign*)
    void operator+=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;
    void operator-=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;
    void operator*=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;
    void operator/=(detail::To_write_part_of_a_tensor_call_set) const&& = delete;

    /// `x.set({1, Slice(2, 4)}, y)` is NumPy's `x[1, 2:4] = y`. The values broadcast, and take this tensor's dtype.
    NABLA_LAZY void set(const detail::Subscripts& subscripts, Tensor values) &;
    NABLA_LAZY void set(const detail::MixedSubscripts& subscripts, Scalar value) &;
    NABLA_LAZY void set(const Dims& position, Scalar value) &;
    /// Overwrites as many positions along `axis`, from `start`, as `values` has. Its other axes broadcast.
    NABLA_LAZY void set_slice(Axis axis, Integer start, const Tensor& values) &;
    /// Contiguous elements to write to, until this handle is next used.
    template <class T = float>
    [[nodiscard]] T* mutable_data() &;

private:
    friend struct detail::Access;

    /// This may be a module's buffer, whose old value a compiled function has taken for a constant.
    NABLA_NOINLINE void drop_replaced(detail::Body* old) const {
        if (const detail::TraceWatch* const watch = detail::TraceWatch::installed.load()) watch->writes(*old, this);
        old->release(old);
    }

    detail::Body* body_ = nullptr;
};

namespace detail {

/// The library's way to the private parts of its handles.
struct Access {
    static Body*& body(Tensor& tensor) { return tensor.body_; }
    static Body* body(const Tensor& tensor) { return tensor.body_; }

    static int index(Device device) { return device.index(); }

#ifdef NABLA_VULKAN
    static Device device(const Body& x) {
        Device result;
        if (x.segment) result.index_ = x.segment->gpu->connection.index;
        return result;
    }
#else
    static Device device(const Body&) { return {}; }
#endif

    template <class X>
    static const Tensor& value(const X& x) {
        if constexpr (is_var<X>) return x.current();
        else return x;
    }

    /// Undefined in a handle to a leaf, which reads its node's value instead.
    template <class X>
    static auto& own_value(X& var) {
        return var.value_;
    }

    template <class X>
    static auto* node(const X& var) {
        return var.node_;
    }

    template <class X, class Node>
    static X var(Tensor value, Node* node) {
        return X(std::move(value), node);
    }

    template <class X, class Node>
    static X grad_fn(Node* node) {
        return X(node);
    }
};

/// Opens each call by which the user writes to a Tensor, before its Call: traces ignore what happens inside one.
NABLA_NOINLINE inline void note_write(const Tensor& x) {
    const TraceWatch* const watch = TraceWatch::installed.load();
    if (watch && x.defined()) watch->writes(*Access::body(x), nullptr);
}

/// The Tensor that a Tensor or Var holds.
template <class X>
const Tensor& value_of(const X& x) {
    return Access::value(x);
}

/// For operands that a Call has checked.
template <class X>
const Body& body(const X& x) {
    return *Access::body(value_of(x));
}

template <class X>
const Shape& shape_of(const X& x) {
    return body(x).shape;
}

/// The CPU for an undefined one.
template <class X>
Device device_of(const X& x) {
    return value_of(x).defined() ? Access::device(body(x)) : Device();
}

/// The first device but the CPU that holds one of these.
template <class... Xs>
Device common_device(const Xs&... operands) {
    Device device;
    ((device = device.is_cpu() ? device_of(operands) : device), ...);
    return device;
}

/// Sees that operands are on one device. As in PyTorch, a tensor of rank 0 on the CPU goes anywhere, like a number.
class DeviceCheck {
public:
    void add([[maybe_unused]] const Tensor& x) {
#ifdef NABLA_VULKAN
        const Device device = device_of(x);
        if (!x.defined() || (device.is_cpu() && shape_of(x).rank() == 0)) return;
        if (seen_ && *seen_ != device)
            fail<DeviceError>("the operands are on ", *seen_, " and on ", device, "; move one with on()");
        seen_ = device;
    }

private:
    std::optional<Device> seen_;
#else
    }
#endif
};

template <class... Xs>
Device require_one_device(const Xs&... operands) {
    DeviceCheck check;
    (check.add(value_of(operands)), ...);
    return common_device(operands...);
}

/// Checks that the operands of a public call are defined and on one device, and names the call and their shapes in any
/// error until the end of the scope. `apply` opens one, so an operation needs its own only if it looks at its operands
/// first, or is built from several primitives.
class Call : CallSite {
public:
    template <class... Operands>
    explicit Call(const char* name, const Operands&... operands) : CallSite(name) {
        (add(operands), ...);
    }

    template <class X>
    void add([[maybe_unused]] const X& x) {
        if constexpr (std::is_same_v<X, Shape>) add_shape({x.begin(), x.rank()});
        else if constexpr (!is_number<X>) add_tensor(value_of(x));
    }

    NABLA_INLINE void check(const Tensor& x) {
        if (!x.defined()) refuse_undefined();
        if (body(x).is_placeholder && !Tracer::current) require_elements(body(x));
        add(shape_of(x));
        if (current == this) devices_.add(x);
    }

private:
    NABLA_NOINLINE void add_tensor(const Tensor& x) { check(x); }

    [[noreturn]] NABLA_COLD static void refuse_undefined() {
        fail<Error>("the tensor is undefined: it was closed, moved from or never set, or is a grad() that backward has "
                    "not reached, or a quantized weight, which only nn::linear and Quantized::of take");
    }

    DeviceCheck devices_;
};

} // namespace detail

inline Tensor Tensor::eval() const {
    const detail::Call call("eval", *this);
#ifdef NABLA_VULKAN
    if (body_->segment) body_->segment->gpu->finish();
#endif
    return *this;
}

} // namespace nabla
