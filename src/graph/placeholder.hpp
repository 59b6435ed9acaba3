// Tensors without elements. A function is traced by calling it on these, so tracing computes nothing, and a function
// that looks at a value, which its trace could not repeat, is found out.
#pragma once

#include "../core/list.hpp"
#include "../tensor/apply.hpp"

namespace nabla::detail {

/// Makes the placeholders of one trace. They are all views of one base, by which it knows them again.
template <class = void>
class Placeholders {
public:
    /// `transform` is the name that errors give.
    explicit Placeholders(const char* transform) : base_(uninitialized(sizeof(Base), DType::U8)) {
        new (body(base_).data) Base{{refuse_use}, transform, {}};
        Access::body(base_)->on_release = [](Body* owner) { reinterpret_cast<Base*>(owner->data)->~Base(); };
    }

    Tensor make(const Shape& shape, const Strides& strides, DType dtype, [[maybe_unused]] Device device) const {
        Tensor result = view(base_, shape, strides);
        Body& header = *Access::body(result);
        header.dtype = dtype;
        header.data = nullptr;
        header.borrowed = true;
        header.is_placeholder = true;
#ifdef NABLA_VULKAN
        if (!device.is_cpu()) header.segment = body(small_tensor_on(device)).segment;
#endif
        return result;
    }

    /// For an output of an operation on `device`. It is undefined if the output is omitted.
    Tensor make(const Spec& spec, Device device) const {
        if (spec.memory == Spec::Memory::Omitted) return {};
        const Strides strides = spec.memory == Spec::Memory::New ? contiguous_strides(spec.shape) : spec.strides;
        return make(spec.shape, strides, spec.dtype, spec.device.value_or(device));
    }

    Tensor like(const Tensor& x) const { return make(shape_of(x), body(x).strides, body(x).dtype, device_of(x)); }

    bool made(const Tensor& x) const { return x.defined() && body(x).base == &body(base_); }

    /// Turns a placeholder into a view of `x`, for every handle to it. It cannot fail.
    static void fill_in(const Tensor& placeholder, const Tensor& x) {
        Body &header = *Access::body(placeholder), &source = *Access::body(x);
        Body* const base = source.base ? source.base : &source;
        base->owners.add();
        adopt(std::exchange(header.base, base)).close();
        header.dtype = source.dtype;
        header.contiguous = source.contiguous;
        header.borrowed = source.borrowed;
        header.is_placeholder = false;
        header.data = source.data;
        header.strides = source.strides;
#ifdef NABLA_VULKAN
        header.segment = source.segment;
        header.offset = source.offset;
#endif
    }

private:
    struct Base : PlaceholderBase {
        const char* transform;
        List<Tensor> on_devices;
    };

    /// A tensor knows its device by its memory, so a placeholder points to a little of that.
    const Tensor& small_tensor_on(Device device) const {
        List<Tensor>& tensors = reinterpret_cast<Base*>(body(base_).data)->on_devices;
        for (const Tensor& tensor : tensors)
            if (device_of(tensor) == device) return tensor;
        tensors.push_back(uninitialized(1, DType::F32, device));
        return tensors.back();
    }

    [[noreturn]] NABLA_COLD static void refuse_use(const PlaceholderBase& base) {
        const char* const transform = static_cast<const Base&>(base).transform;
        if (!Tracer::current)
            fail<Error>("the tensor was traced by ", transform, ", and has no elements outside its function or on ",
                        "another thread; return it from the function");
        fail<Error>("under ", transform, " a traced value cannot be read, or decide a shape or a branch; ",
                    "use where() and masks, or return the value and read it outside");
    }

    Tensor base_;
};

} // namespace nabla::detail
