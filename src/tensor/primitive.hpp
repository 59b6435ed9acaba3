// Operations as data.
//
// A primitive is an operation that is not built from others, such as `exp` or `matmul`. Its attributes are the plain
// numbers that it takes besides tensors, such as an axis. An application is one use of a primitive: its attributes, its
// inputs and its outputs. Since all of that is data, it can be kept on the tape, compared, or run again.
//
// This file has the types. ops/define.hpp shows how a primitive is written, and apply.hpp how one is run.
#pragma once

#include "tensor.hpp"

namespace nabla::detail {

struct Node;
class Step;

/// A Tensor, Var or C++ number, for the length of one call.
struct Operand {
    const Tensor* tensor = nullptr; ///< null for a number, which only elementwise operations take
    Node* node = nullptr;           ///< a Var's place on the tape
    Scalar number;
    bool expiring = false; ///< the caller has no more use for the tensor

    Operand() = default;

    template <class X, Require<is_array<X> || is_number<X>> = 0>
    Operand(X&& x) { // NOLINT(bugprone-forwarding-reference-overload)
        if constexpr (is_number<X>) {
            number = x;
        } else {
            tensor = &value_of(x);
            expiring = std::is_same_v<X, Plain<X>>;
            if constexpr (is_var<X>) {
                node = Access::node(x);
                expiring = expiring && tensor == &Access::own_value(x); // a leaf's value belongs to all its handles
            }
        }
    }
};

/// The operands of one application.
struct Inputs {
    const Operand* operands;
    int count;

    const Tensor& operator[](int i) const { return *operands[i].tensor; }
    const Operand* begin() const { return operands; }
    const Operand* end() const { return operands + count; }
};

/// Describes an output before it exists. The default is for an output that is not wanted, and stays undefined.
struct Spec {
    enum class Memory : std::uint8_t {
        Omitted,
        New,
        View,
        OverlappingView, ///< it shows some elements more than once, so its `eval` must mark it as never to be written
    };

    Spec() {} // NOLINT(modernize-use-equals-default): GCC would first clear all of it with a slow string instruction

    /// New contiguous memory, on the device of the inputs unless another is named.
    Spec(const Shape& extents, DType type, std::optional<Device> place = {})
        : shape(extents), dtype(type), memory(Memory::New), device(place) {}

    /// Elements of `x`, which is the first input, starting `start` elements from its first. They need no `eval`.
    Spec(const Tensor& x, const Shape& extents, const Strides& steps, Index start = 0)
        : shape(extents), dtype(body(x).dtype), memory(Memory::View), strides(steps), offset(start) {}

    Shape shape;
    DType dtype = DType::F32;
    Memory memory = Memory::Omitted;
    std::optional<Device> device;
    Strides strides;
    Index offset = 0;
};

/// Holds a double, a bool or an enum among attributes. Those are compared as bytes, so they may have no padding, and
/// this makes each as wide as an Index.
template <class T>
class Attribute {
public:
    /// An empty type, as Device is without Vulkan, has a byte that nobody has set. That must not be compared.
    Attribute(T value = {}) {
        std::memcpy(&bits_, static_cast<const void*>(&value), std::is_empty_v<T> ? 0 : sizeof value);
    }
    operator T() const {
        T value;
        std::memcpy(static_cast<void*>(&value), &bits_, sizeof value);
        return value;
    }

private:
    static_assert(sizeof(T) <= sizeof(Index));
    Index bits_ = 0;
};

/// Which values a gradient rule reads. The tape lets go of the others as soon as the user no longer holds the result.
enum class Keep : std::uint8_t {
    Nothing,
    First, ///< the first input
    Inputs,
    Partner, ///< of the first two inputs, each for the other's gradient, as in a product
    Output,
    Both, ///< the inputs and the output
};

inline constexpr int max_outputs = 3;

/// A primitive with its type erased. `Definition` in ops/define.hpp explains each field.
struct Primitive {
    const char* name;
    void (*infer)(const Application&, Spec* outputs);
    void (*eval)(const Application&);
#ifdef NABLA_VULKAN
    bool (*eval_on_device)(const Application&) = nullptr;
#endif
    // Each primitive has one table for Tensors, where these two are null, and one for Vars. So a program that uses no
    // Var compiles no gradient.
    void (*gradient)(Step&) = nullptr;
    bool (*formula)(const Application&, bool is_recorded, Var* results) = nullptr;

    Keep keep = Keep::Nothing;
    std::uint8_t optional_inputs = 0; ///< with the constant ones, which may be undefined too
    std::uint8_t constant_inputs = 0;
    std::uint8_t reusable_inputs = 0;
    std::uint8_t outputs = 1;
    bool checks_values = false;
    bool is_elementwise = false;    ///< it is a MapOp
    int differentiable_outputs = 1; ///< a compiled function may have any number
    std::uint32_t id = 0;           ///< `primitive_id`, or the number of an elementwise operation
};

/// Attributes with their type erased.
struct Bytes {
    const void* data = nullptr;
    std::size_t size = 0;
};

/// One use of a primitive.
struct Application {
    const Primitive& primitive;
    Bytes attributes;
    Inputs inputs;
    Tensor* outputs;
    const char* name = primitive.name; ///< of the call as the user wrote it: `flatten` applies the primitive `reshape`

    /// Set if the operation belongs on the tape. It makes the node, and `handle` takes hold of that.
    Node* (*record)(const Application&) = nullptr;
    Var* handle = nullptr;
    Node* node = nullptr;

    const Body* target = nullptr; ///< of `+=` and its kin, whose result takes this one's dtype and device
};

} // namespace nabla::detail
