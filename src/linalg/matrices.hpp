// The way from a tensor to the kernels of factor/, and from what they report to an error.
#pragma once

#include "../factor/outcome.hpp"
#include "../ops/matmul.hpp"
#include "../ops/pieces.hpp"
#include "../ops/search.hpp"
#include "../tensor/reading.hpp"

namespace nabla::detail {

/// Raises the failure, unless a `try_` call has given a place to keep it. A function that takes such a place
/// returns false, or an undefined tensor, after a failure.
NABLA_COLD inline bool report(const Failure& failure, Failure* kept) {
    if (!kept) failure.raise(failure.message.c_str());
    else *kept = failure;
    return false;
}

/// Turns `attempt(kept)` into what a `try_` call returns.
template <class Attempt>
auto result_of(const Attempt& attempt) -> Result<decltype(attempt(nullptr))> {
    Failure failure;
    auto value = attempt(&failure);
    if (!value.defined()) return failure;
    return value;
}

inline bool check_square(const Shape& shape, Failure* kept = nullptr) {
    if (shape.rank() >= 2 && shape.end()[-2] == shape.end()[-1]) return true;
    return report(Failure::of<ShapeError>("the tensor must be a square matrix, or a batch of them"), kept);
}

/// Names matrix number `item` of a batch by its position.
struct MatrixName {
    Shape batch;
    Index item;

    NABLA_COLD friend void describe(Message& message, const MatrixName& name) {
        const Strides strides = contiguous_strides(name.batch);
        Dims position;
        for (int axis = 0; axis < strides.rank(); ++axis)
            position.push_back(name.item / strides[axis] % name.batch[axis]);
        if (position.rank() == 0) message.add("the matrix");
        else message.add("matrix ", position, " of the batch");
    }
};

NABLA_COLD inline Failure failure_of(const Outcome& outcome, const Shape& shape, bool has_right_side = false) {
    const auto because = [name = MatrixName{batch_shape(shape), outcome.item}](auto... cause) {
        return Failure::of<LinalgError>(name, cause...);
    };
    switch (outcome.fault) {
    case Fault::NonFinite: return because(has_right_side ? " or its right side" : "", " holds NaN or Inf");
    case Fault::Overflow: return because(" gives a result that overflows");
    case Fault::NotPositiveDefinite:
        return because(" is not positive definite: pivot ", outcome.pivot, " is not above zero");
    case Fault::Singular: return because(" is singular: pivot ", outcome.pivot, " is zero");
    default: return because(" did not converge");
    }
}

/// The matrices of a tensor as the kernels take them: contiguous, and in F32 or F64. They are copied only if need be,
/// so the tensor must outlive this.
template <class = void>
class Matrices {
public:
    Matrices(const Tensor& x, DType dtype) : body_(&body(x)) {
        if (body_->dtype == dtype && body_->contiguous) return;
        copy_ = copy_of(x, dtype);
        body_ = &body(copy_);
    }
    explicit Matrices(const Tensor& x) : Matrices(x, float_type(body(x).dtype)) {}

    const Shape& shape() const { return body_->shape; }
    DType dtype() const { return body_->dtype; }
    Index rows() const { return shape().end()[-2]; }
    Index columns() const { return shape().end()[-1]; }
    Index shorter_side() const { return std::min(rows(), columns()); }
    Index count() const { return extent_of(shape(), 0, shape().rank() - 2); }
    bool empty() const { return shape().numel() == 0; }

    template <class T>
    const T* data() const {
        return reinterpret_cast<const T*>(body_->data);
    }

    /// Room for one result for each matrix.
    NABLA_NOINLINE Tensor new_matrices(Index height, Index width) const {
        if (height == rows() && width == columns()) return uninitialized(shape(), dtype());
        return uninitialized(shape().with(-2, height).with(-1, width), dtype());
    }
    NABLA_NOINLINE Tensor new_vectors(Index length) const {
        return uninitialized(shape().without(-1).with(-1, length), dtype());
    }

    /// Calls `kernel(batch, elements)`, unless there are no elements.
    template <class Kernel>
    Outcome run(const Kernel& kernel) const {
        if (empty()) return {};
        const MatrixBatch batch{count(), rows(), columns()};
        return with_float_type(dtype(), [&](auto type) { return kernel(batch, data<decltype(type)>()); });
    }

    /// The same, and reports what went wrong.
    template <class Kernel>
    bool factor(const Kernel& kernel, Failure* kept = nullptr) const {
        const Outcome outcome = run(kernel);
        return !outcome.failed() || report(failure_of(outcome, shape()), kept);
    }

private:
    const Body* body_;
    Tensor copy_;
};

/// The elements of a result, in the type of the kernel's input.
template <class T>
T* elements_like(const T*, const Tensor& result) {
    return elements<T>(result);
}

/// A contiguous batch of identity matrices.
NABLA_LAZY Tensor identities(const Shape& shape, DType dtype) {
    Tensor result = uninitialized(shape, dtype);
    const Index n = shape[-1];
    with_float_type(dtype, [&](auto type) {
        using T = decltype(type);
        std::fill_n(elements<T>(result), shape.numel(), T{0});
        for (Index start = 0; start < shape.numel(); start += n * n)
            for (Index i = 0; i < n; ++i) elements<T>(result)[start + i * (n + 1)] = 1;
    });
    return result;
}

inline double epsilon_of(DType dtype) {
    return with_float_type(dtype, [](auto type) { return double{std::numeric_limits<decltype(type)>::epsilon()}; });
}

NABLA_LAZY bool any_of(const Tensor& mask) { return mask.any().item() != 0; }

/// Raises an error about the first of these Bool matrices that has a true entry, if there is one.
NABLA_LAZY void refuse_any(const Tensor& mask, const char* complaint) {
    if (!any_of(mask)) return;
    const Tensor flagged = mask.any({-2, -1}).flatten();
    const auto item = static_cast<Index>(flagged.argmax(0, DType::I64).item());
    fail<LinalgError>(MatrixName{batch_shape(shape_of(mask)), item}, complaint);
}

} // namespace nabla::detail
