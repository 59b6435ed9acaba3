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
    const MatrixView<const T> row{elements<T>(x), 1, extent, extent * stride, stride};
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

inline void require_bias(const Tensor& bias, Index outputs) {
    if (bias.defined() && shape_of(bias) != Shape(outputs))
        fail<ShapeError>("the bias must have shape (", outputs, "), not ", shape_of(bias));
}

/// For integers, which wrap around. `c` is contiguous.
NABLA_LAZY void multiply_integers(const Tensor& a, const Tensor& b, const Tensor& c, const Shape& batch) {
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

/// The product of the first matrices of `a` and b, into the first of c. `bias` is null, or dense.
template <class T>
NABLA_INLINE Product<T> product_of(const Tensor& a, const Tensor& b, const Tensor& c, const T* bias) {
    Product<T> product{factor_of<T>(a, true), factor_of<T>(b, false), {}, 1, false, bias};
    product.c = {elements<T>(c), product.a.rows, product.b.columns, product.b.columns, 1};
    return product;
}

/// For matrices of T, of which one may be a vector.
template <class T>
NABLA_NOINLINE Tensor multiply_matrices(const Tensor& a, const Tensor& b, const T* bias) {
    const Shape &left = shape_of(a), &right = shape_of(b);
    const Index rows = *left.begin(), columns = right.end()[-1];
    // A square b leaves the shape as it is, and a tiny product notices the cost of checking a new one.
    Tensor c = right.rank() == 2 && *right.begin() == columns ? uninitialized(left, dtype_of<T>())
               : left.rank() == right.rank()                  ? uninitialized(Shape(rows, columns), dtype_of<T>())
                                             : uninitialized(Shape(left.rank() == 2 ? rows : columns), dtype_of<T>());
    gemm(product_of(a, b, c, bias));
    return c;
}

/// `multiply` in full.
NABLA_LAZY NABLA_NOINLINE Tensor promote_and_multiply(const Tensor& a, const Tensor& b, const Tensor& bias) {
    const Shape& left = shape_of(a);
    const Shape& right = shape_of(b);
    if (left.rank() == 0 || right.rank() == 0) fail<ShapeError>("a number has no rows or columns; use *");
    const Index depth = right[right.rank() == 1 ? -1 : -2];
    if (left[-1] != depth) fail<ShapeError>("the inner extents, ", left[-1], " and ", depth, ", differ");

    DType dtype = arithmetic_type(promote(body(a).dtype, body(b).dtype));
    if (bias.defined()) dtype = float_type(promote(dtype, body(bias).dtype));
    const DType compute = compute_type(dtype);
    if (body(a).dtype != compute || body(b).dtype != compute)
        return cast(promote_and_multiply(cast(a, compute), cast(b, compute), bias), dtype);

    Dims extents;
    const bool is_batched = left.rank() > 2 || right.rank() > 2;
    if (is_batched && !broadcast_extents(batch_shape(left), batch_shape(right), extents))
        fail<ShapeError>("the batch axes, all but the last two, do not broadcast");
    const Shape batch = is_batched ? Shape(extents) : Shape();
    if (left.rank() > 1) extents.push_back(left[-2]);
    if (right.rank() > 1) extents.push_back(right[-1]);
    NABLA_ON_DEVICE((a, b, bias), gpu::multiply(a, b, bias, batch, extents));
    Tensor c = uninitialized(extents, compute);
    if (shape_of(c).numel() == 0) return c;
    if (compute == DType::I64) {
        multiply_integers(a, b, c, batch);
        return c;
    }

    const Tensor dense_bias = bias.defined() ? dense(bias, compute) : Tensor();
    with_float_type(compute, [&](auto type) {
        using T = decltype(type);
        const Product<T> product = product_of(a, b, c, or_null<T>(dense_bias));
        if (is_batched) gemm_batched(product, batch, batch_strides(a, batch), batch_strides(b, batch));
        else gemm(product);
    });
    return c;
}

/// a b + bias by NumPy's rules. `bias` has one value for each column, or is undefined.
NABLA_LAZY NABLA_NOINLINE Tensor multiply(const Tensor& a, const Tensor& b, const Tensor& bias = {}) {
    // Most calls have nothing to promote or broadcast, and for tiny matrices finding that out is most of the work.
    const Body &x = body(a), &y = body(b);
    const int ranks = x.shape.rank() + y.shape.rank();
    const bool is_plain = x.shape.rank() <= 2 && y.shape.rank() <= 2 && ranks >= 3 &&
                          x.shape.end()[-1] == *y.shape.begin() && x.dtype == y.dtype &&
                          (x.dtype == DType::F32 || x.dtype == DType::F64) &&
                          (!bias.defined() || (body(bias).dtype == x.dtype && body(bias).contiguous));
    if (!is_plain || !common_device(a, b, bias).is_cpu()) return promote_and_multiply(a, b, bias);
    if (x.dtype == DType::F32) return multiply_matrices(a, b, or_null<float>(bias));
    return multiply_matrices(a, b, or_null<double>(bias));
}

/// The gradients of a b are `upstream` bᵀ and aᵀ `upstream`, once vectors have been made matrices.
struct MatmulRule {
    int a_rank, b_rank;

    template <class S>
    void operator()(S& step) const {
        auto upstream = std::move(step.upstream);
        if (b_rank == 1) upstream = upstream.unsqueeze(-1);
        if (a_rank == 1) upstream = upstream.unsqueeze(-2);
        if (step.needs(0))
            step.give(0, upstream.matmul(b_rank == 1 ? step.input(1).unsqueeze(0) : step.input(1).transpose()));
        if (!step.needs(1)) return;
        auto a = a_rank == 1 ? step.input(0).unsqueeze(0) : step.input(0);
        if (a_rank > 2 && b_rank <= 2) { // the product itself then sums over the batch
            a = a.flatten(0, -2);
            upstream = upstream.flatten(0, -2);
        }
        const auto gradient = a.transpose().matmul(upstream);
        step.give(1, b_rank == 1 ? gradient.squeeze(-1) : gradient);
    }
};

template <class Self>
template <class Other>
Joint<Self, Other> Operations<Self>::matmul(const Other& other) const {
    const Call call("matmul", self(), other);
    const MatmulRule rule{shape_of(self()).rank(), shape_of(other).rank()};
    return record("matmul", Keep::Partner, multiply(value_of(self()), value_of(other)), rule, self(), other);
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
