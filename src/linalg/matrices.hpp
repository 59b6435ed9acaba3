// What the primitives of the linear algebra share: the shapes of their outputs, and the way from a tensor to the
// kernels of factor/.
#pragma once

#include "../ops/pieces.hpp"
#include "../ops/sums.hpp"
#include "../tensor/reading.hpp"
#include "failure.hpp"

namespace nabla::detail {

// Outputs with one result for each matrix of `a`: a matrix of the same size, or an array of other extents.

NABLA_NOINLINE inline Spec matrix_for_each(const Tensor& a) { return {shape_of(a), float_type(body(a).dtype)}; }

NABLA_COLD inline Spec array_for_each(const Tensor& a, std::initializer_list<Index> own_extents) {
    Dims extents = batch_axes(shape_of(a));
    for (const Index extent : own_extents) extents.push_back(extent);
    return {extents, float_type(body(a).dtype)};
}

inline Spec matrix_for_each(const Tensor& a, Index rows, Index columns) {
    const bool is_alike = rows == shape_of(a).end()[-2] && columns == shape_of(a).end()[-1];
    return is_alike ? matrix_for_each(a) : array_for_each(a, {rows, columns}); // a new shape takes time to check
}

/// For an `eval` that needs room for a result on the way.
NABLA_LAZY Tensor temporary(const Spec& spec) { return uninitialized(spec.shape, spec.dtype); }

/// The last two extents of a tensor, which must hold matrices.
struct Sides {
    explicit Sides(const Shape& shape) {
        require_matrices(shape);
        rows = shape.end()[-2];
        columns = shape.end()[-1];
    }

    Index shorter() const { return std::min(rows, columns); }
    Index longer() const { return std::max(rows, columns); }

    Index rows;
    Index columns;
};

/// The matrices of a tensor as the kernels take them: contiguous, and in F32 or F64. They are copied only if need be,
/// so the tensor must outlive this.
template <class = void>
class Matrices {
public:
    NABLA_NOINLINE Matrices(const Tensor& x, DType dtype) : body_(&body(x)) {
        if (body_->dtype == dtype && body_->contiguous) return;
        copy_ = copy_of(x, dtype);
        body_ = &body(copy_);
    }
    explicit Matrices(const Tensor& x) : Matrices(x, float_type(body(x).dtype)) {}

    const Shape& shape() const { return body_->shape; }
    DType dtype() const { return body_->dtype; }
    Index rows() const { return shape().end()[-2]; }
    Index count() const { return shape().rank() == 2 ? 1 : extent_of(shape(), 0, shape().rank() - 2); }

    template <class T>
    const T* data() const {
        return reinterpret_cast<const T*>(body_->data);
    }

    /// Calls `kernel(batch, elements, the elements of each of the others...)`, unless there are no elements. The
    /// others are contiguous, and in the same dtype.
    template <class Kernel, class... Tensors>
    Outcome run(const Kernel& kernel, const Tensors&... others) const {
        if (shape().numel() == 0) return {};
        const MatrixBatch batch{count(), rows(), shape().end()[-1]};
        return with_float_type(dtype(), [&](auto type) {
            using T = decltype(type);
            return kernel(batch, data<T>(), elements<T>(others)...);
        });
    }

    /// The same, and reports what went wrong.
    template <class Kernel, class... Tensors>
    void factor(const Kernel& kernel, const Tensor& output, const Tensors&... others) const {
        const Outcome outcome = run(kernel, output, others...);
        if (outcome.failed()) report_fault(outcome, shape(), output);
    }

private:
    const Body* body_;
    Tensor copy_;
};

/// Makes each of these contiguous square matrices the identity.
NABLA_LAZY void fill_with_identities(const Tensor& y) {
    const Index n = shape_of(y).end()[-1], count = shape_of(y).numel();
    with_float_type(body(y).dtype, [&](auto type) {
        using T = decltype(type);
        std::fill_n(elements<T>(y), count, T{0});
        for (Index start = 0; start < count; start += n * n)
            for (Index i = 0; i < n; ++i) elements<T>(y)[start + i * (n + 1)] = 1;
    });
}

inline double epsilon_of(DType dtype) {
    return with_float_type(dtype, [](auto type) { return double{std::numeric_limits<decltype(type)>::epsilon()}; });
}

/// The symmetric matrix with the lower triangle of `x`.
NABLA_LAZY Var mirror_lower(const Var& x) { return where(lower_mask(shape_of(x), 0, device_of(x)), x, x.transpose()); }

// A factorization is one primitive with several outputs, and its rule is given a gradient for each. That of an output
// which the loss does not use is undefined. These two are a + b and a - b, where an undefined gradient stands for
// zeros.

NABLA_LAZY Var plus(const Var& a, const Var& b) {
    if (!a.defined()) return b;
    return b.defined() ? a + b : a;
}

NABLA_LAZY Var minus(const Var& a, const Var& b) {
    if (!b.defined()) return a;
    return a.defined() ? a - b : -b;
}

/// The gradient of matrices without elements, for which the formulas have no first row or largest value.
NABLA_LAZY Var empty_gradient(const Step& step) { return Tensor::zeros(step.input_shape(0), step.output_dtype()); }

} // namespace nabla::detail
