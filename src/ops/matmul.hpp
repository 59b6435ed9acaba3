// Matrix products.
#pragma once

#include "../kernels/gemm/gemm.hpp"
#include "shapes.hpp"

namespace nabla::detail {

/// The last two axes of `x`, at its first position along the others.
template <class T>
NABLA_INLINE MatrixView<T> matrix_of(const Tensor& x) {
    const Body& b = body(x);
    const Index* const extents = b.shape.end() - 2;
    const Index* const strides = b.strides.end() - 2;
    return {reinterpret_cast<T*>(b.data), extents[0], extents[1], strides[0], strides[1]};
}

/// A vector counts as a row on the left of a product, and as a column on the right.
template <class T>
NABLA_INLINE MatrixView<const T> factor_of(const Tensor& x, bool is_left) {
    if (shape_of(x).rank() > 1) return matrix_of<const T>(x);
    const Index extent = *shape_of(x).begin(), stride = *body(x).strides.begin();
    const MatrixView<const T> row{reinterpret_cast<const T*>(body(x).data), 1, extent, extent * stride, stride};
    return is_left ? row : row.transposed();
}

/// All but the last two.
inline Dims batch_axes(const Dims& dims) {
    Dims result;
    for (int axis = 0; axis + 2 < dims.rank(); ++axis) result.push_back(dims.begin()[axis]);
    return result;
}

NABLA_NOINLINE inline Shape batch_shape(const Shape& shape) { return batch_axes(shape); }

NABLA_NOINLINE inline Strides batch_strides(const Tensor& x, const Shape& batch) {
    return broadcast_strides(batch_shape(shape_of(x)), batch_axes(body(x).strides), batch);
}

/// What the batch axes of two factors broadcast to.
NABLA_LAZY NABLA_NOINLINE Shape common_batch(const Tensor& a, const Tensor& b) {
    Dims extents;
    if (!broadcast_extents(batch_shape(shape_of(a)), batch_shape(shape_of(b)), extents))
        fail<ShapeError>("the batch axes, all but the last two, do not broadcast");
    return extents;
}

inline void require_bias(const Tensor& bias, Index outputs) {
    if (bias.defined() && shape_of(bias) != Shape(outputs))
        fail<ShapeError>("the bias must have shape (", outputs, "), not ", shape_of(bias));
}

/// For integers, which wrap around. `c` is contiguous.
NABLA_LAZY NABLA_NOINLINE void multiply_integers(const Tensor& a, const Tensor& b, const Tensor& c) {
    const Shape batch = common_batch(a, b);
    const Strides a_strides = batch_strides(a, batch);
    const Strides b_strides = batch_strides(b, batch);
    auto* row = elements<std::uint64_t>(c);
    std::fill_n(row, shape_of(c).numel(), 0);
    for (Index item = 0; item < batch.numel(); ++item) {
        auto left = factor_of<std::uint64_t>(a, true);
        auto right = factor_of<std::uint64_t>(b, false);
        left.data += strided_offset(item, batch, a_strides);
        right.data += strided_offset(item, batch, b_strides);
        for (Index i = 0; i < left.rows; ++i, row += right.columns)
            for (Index k = 0; k < left.columns; ++k)
                for (Index j = 0; j < right.columns; ++j) row[j] += left(i, k) * right(k, j);
    }
}

/// c = a b + bias by NumPy's rules, where all have one dtype that has a kernel. `bias` is dense or undefined, and has
/// one value for each column.
NABLA_LAZY NABLA_INLINE void multiply_alike(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c) {
    if (shape_of(c).numel() == 0) return;
    if (body(c).dtype == DType::I64) return multiply_integers(a, b, c);
    with_float_type(body(c).dtype, [&](auto type) {
        using T = decltype(type);
        Product<T> product{factor_of<T>(a, true), factor_of<T>(b, false), {}, 1, false, or_null<T>(bias)};
        product.c = {elements<T>(c), product.a.rows, product.b.columns, product.b.columns, 1};
        if (shape_of(a).rank() <= 2 && shape_of(b).rank() <= 2) return gemm(product);
        const Shape batch = common_batch(a, b);
        gemm_batched(product, batch, batch_strides(a, batch), batch_strides(b, batch));
    });
}

/// The same for any dtypes.
NABLA_LAZY NABLA_NOINLINE void multiply(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c) {
    const DType dtype = compute_type(body(c).dtype);
    if (body(a).dtype == dtype && body(b).dtype == dtype && body(c).dtype == dtype &&
        (!bias.defined() || (body(bias).dtype == dtype && body(bias).contiguous)))
        return multiply_alike(a, b, bias, c);
    const Tensor wide = body(c).dtype == dtype ? c : uninitialized(shape_of(c), dtype);
    multiply(cast(a, dtype), cast(b, dtype), bias.defined() ? dense(bias, dtype) : bias, wide);
    if (body(c).dtype != dtype) overwrite(c, wide);
}

struct Matmul : Bilinear<2> {
    static constexpr const char* name = "matmul";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor& b) {
        const Shape &left = shape_of(a), &right = shape_of(b);
        if (left.rank() == 0 || right.rank() == 0) fail<ShapeError>("a number has no rows or columns; use *");
        const Index width = left.end()[-1], depth = right.end()[right.rank() == 1 ? -1 : -2];
        if (width != depth) fail<ShapeError>("the inner extents, ", width, " and ", depth, ", differ");
        const DType dtype = arithmetic_type(promote(body(a).dtype, body(b).dtype));
        // A square b leaves the shape as it is, and a tiny product notices the cost of checking a new one.
        if (right.rank() == 2 && right.end()[-1] == depth) return {left, dtype};
        Dims extents = left.rank() > 2 || right.rank() > 2 ? Dims(common_batch(a, b)) : Dims();
        if (left.rank() > 1) extents.push_back(left.end()[-2]);
        if (right.rank() > 1) extents.push_back(right.end()[-1]);
        return {extents, dtype};
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& b, const Tensor& c) {
        multiply(a, b, {}, c);
    }
    NABLA_LAZY static bool eval_on_device(Attributes, const Tensor& a, const Tensor& b, const Tensor& c);

    /// The gradients of a b are `upstream` bᵀ and aᵀ `upstream`, once vectors have been made matrices.
    NABLA_LAZY static void gradient(Attributes, Step& step) {
        Var a = step.input(0);
        const Var b = step.input(1);
        const bool a_is_vector = (a.defined() ? shape_of(a) : step.input_shape(0)).rank() == 1;
        const int b_rank = (b.defined() ? shape_of(b) : step.input_shape(1)).rank();
        Var upstream = std::move(step.upstream);
        if (b_rank == 1) upstream = upstream.unsqueeze(-1);
        if (a_is_vector) upstream = upstream.unsqueeze(-2);
        if (step.needs(0)) step.give(0, upstream.matmul(b_rank == 1 ? b.unsqueeze(0) : b.transpose()));
        if (!step.needs(1)) return;
        if (a_is_vector) a = a.unsqueeze(0);
        if (shape_of(a).rank() > 2 && b_rank <= 2) { // the product itself then sums over the batch
            a = a.flatten(0, -2);
            upstream = upstream.flatten(0, -2);
        }
        const Var gradient = a.transpose().matmul(upstream);
        step.give(1, b_rank == 1 ? gradient.squeeze(-1) : gradient);
    }
};
NABLA_PRIMITIVE(Matmul);

template <class Self>
template <class Other>
Joint<Self, Other> Operations<Self>::matmul(const Other& other) const {
    return apply<Matmul>({}, self(), other);
}

template <class Self>
template <class Other>
Joint<Self, Other> Operations<Self>::batched_matmul(const Other& other) const {
    const Call call("batched_matmul", self(), other);
    const Shape& a = shape_of(self());
    const Shape& b = shape_of(other);
    if (a.rank() != 3 || b.rank() != 3 || a[0] != b[0])
        fail<ShapeError>("the shapes must be (B, M, K) and (B, K, N); matmul broadcasts");
    return matmul(other);
}

} // namespace nabla::detail
