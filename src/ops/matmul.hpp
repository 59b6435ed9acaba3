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
    if (bias.defined() && (shape_of(bias).rank() != 1 || shape_of(bias).numel() != outputs))
        fail<ShapeError>("the bias must have shape (", outputs, "), not ", shape_of(bias));
}

/// For integers, which wrap around. `c` is contiguous.
NABLA_LAZY void multiply_integers(const Tensor& a, const Tensor& b, const Tensor& c, const Shape& batch,
                                  const Strides& a_strides, const Strides& b_strides) {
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

/// The product of the first matrices of `a` and `b`, into the first of `c`.
template <class T>
NABLA_INLINE Product<T> product_of(const Tensor& a, const Tensor& b, const T* bias, const Tensor& c) {
    Product<T> product{factor_of<T>(a, true), factor_of<T>(b, false), {}, 1, false, bias};
    product.c = {elements<T>(c), product.a.rows, product.b.columns, product.b.columns, 1};
    return product;
}

/// c = a b + bias by NumPy's rules, for any dtypes. `bias` has one value for each column, or is undefined.
NABLA_LAZY NABLA_NOINLINE void multiply(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c) {
    if (shape_of(c).numel() == 0) return;
    const DType dtype = compute_type(body(c).dtype);
    const Tensor left = cast(a, dtype), right = cast(b, dtype), biases = bias.defined() ? dense(bias, dtype) : bias;
    const Shape batch = common_batch(a, b);
    const Strides lefts = batch_strides(left, batch), rights = batch_strides(right, batch);
    if (dtype == DType::I64) {
        const Tensor wide = body(c).dtype == dtype ? c : uninitialized(shape_of(c), dtype);
        multiply_integers(left, right, wide, batch, lefts, rights);
        if (body(c).dtype != dtype) overwrite(c, wide);
        return;
    }
    with_float_type(dtype, [&](auto type) {
        gemm_batched(product_of(left, right, or_null<const decltype(type)>(biases), c), batch, lefts, rights);
    });
}

/// `x` as one matrix, with all but its last axis for rows.
NABLA_LAZY NABLA_NOINLINE Var stacked_rows(const Var& x) {
    const Shape& shape = shape_of(x);
    return shape.rank() == 2 ? x : x.reshape(extent_of(shape, 0, shape.rank() - 1), shape.end()[-1]);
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
        // Most calls have nothing to convert or broadcast, and for tiny matrices preparing for that is most of the
        // work.
        const Body &x = body(a), &y = body(b);
        if (is_compact || x.shape.rank() > 2 || y.shape.rank() > 2 || x.dtype != y.dtype) return multiply(a, b, {}, c);
        if (x.dtype == DType::F32) gemm(product_of<float>(a, b, nullptr, c));
        else if (x.dtype == DType::F64) gemm(product_of<double>(a, b, nullptr, c));
        else multiply(a, b, {}, c);
    }
    NABLA_LAZY static bool eval_on_device(Attributes, const Tensor& a, const Tensor& b, const Tensor& c);

    /// The gradients of a b are `upstream` bᵀ and aᵀ `upstream`, once vectors have been made matrices.
    NABLA_LAZY static void gradient(Attributes, Step& step) {
        Var a = step.input(0), b = step.input(1);
        Var& upstream = step.upstream;
        const int a_rank = (a.defined() ? shape_of(a) : step.input_shape(0)).rank();
        const int b_rank = (b.defined() ? shape_of(b) : step.input_shape(1)).rank();
        if (b_rank == 1) add_axis({&b, &upstream}, -1);
        if (a_rank == 1) add_axis({&a, &upstream}, -2);
        if (step.needs(0)) step.give(0, upstream.matmul(b.transpose()));
        if (!step.needs(1)) return;
        // Where b has no batch axes, the matrices of `a` are stacked into one, and the product sums over the batch.
        if (a_rank > 2 && b_rank <= 2) stack_rows({&a, &upstream});
        Var gradient = a.transpose().matmul(upstream);
        step.give(1, b_rank == 1 ? gradient.reshape(step.input_shape(1)) : std::move(gradient));
    }

private:
    NABLA_LAZY NABLA_NOINLINE static void add_axis(std::initializer_list<Var*> vectors, int axis) {
        for (Var* const x : vectors)
            if (x->defined()) *x = x->unsqueeze(axis);
    }

    NABLA_LAZY NABLA_NOINLINE static void stack_rows(std::initializer_list<Var*> batches) {
        for (Var* const x : batches) *x = stacked_rows(*x);
    }
};
NABLA_PRIMITIVE(Matmul);

template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::matmul(const Other& other) const {
    return apply<Matmul>({}, self(), other);
}

template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::batched_matmul(const Other& other) const {
    const Call call("batched_matmul", self(), other);
    const Shape& a = shape_of(self());
    const Shape& b = shape_of(other);
    if (a.rank() != 3 || b.rank() != 3 || a[0] != b[0])
        fail<ShapeError>("the shapes must be (B, M, K) and (B, K, N); matmul broadcasts");
    return matmul(other);
}

} // namespace nabla::detail
