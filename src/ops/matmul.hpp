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

/// The first element of `x`, which is on the CPU.
NABLA_INLINE UntypedPointer pointer_to(const Tensor& x) { return {body(x).data, body(x).dtype}; }

/// Whether the kernels for `dtype` read `x` without a copy. Those for F32 read F16 and BF16 too.
inline bool is_read_as(const Tensor& x, DType dtype) { return arithmetic_type(body(x).dtype) == dtype; }

/// The product of the first matrices of `a` and `b`, into the first of `c`. That is F32, F64 or I64, and the others are
/// read as such.
NABLA_LAZY NABLA_NOINLINE UntypedProduct product_of(const Tensor& a, const Tensor& b, char* bias, const Tensor& c) {
    const Index size = body(c).dtype == DType::F32 ? 4 : 8;
    // These are not const, or GCC would copy them through memory, which takes as long as a tiny product.
    MatrixView<const char> left = factor_of<char>(a, true), right = factor_of<char>(b, false);
    return {{pointer_to(a), left.rows, left.columns, left.row_stride, left.column_stride},
            {pointer_to(b), right.rows, right.columns, right.row_stride, right.column_stride},
            {{elements<char>(c), size}, left.rows, right.columns, right.columns, 1},
            1,
            false,
            {bias, size},
            {nullptr, size}};
}

/// For integers, which wrap around. The c matrices are contiguous and follow each other.
NABLA_LAZY void multiply_integers(const UntypedProduct& first, const Shape& batch, const Strides& a_strides,
                                  const Strides& b_strides) {
    auto* row = first.c.data.as<std::uint64_t>();
    std::fill_n(row, batch.numel() * first.c.rows * first.c.columns, 0);
    for (Index item = 0; item < batch.numel() && first.depth() > 0; ++item) {
        const Index in_a = strided_offset(item, batch, a_strides), in_b = strided_offset(item, batch, b_strides);
        auto left = typed<const std::uint64_t>(first.a), right = typed<const std::uint64_t>(first.b);
        left.data += in_a;
        right.data += in_b;
        for (Index i = 0; i < left.rows; ++i, row += right.columns)
            for (Index k = 0; k < left.columns; ++k)
                for (Index j = 0; j < right.columns; ++j) row[j] += left(i, k) * right(k, j);
    }
}

/// c = a b + bias by NumPy's rules, for any dtypes. `bias` has one value for each column, or is undefined.
NABLA_LAZY NABLA_NOINLINE void multiply(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c);

/// The least n for which `value` is below 2^n.
inline int bit_length(std::uint64_t value) {
    int bits = 0;
    for (; value != 0; value >>= 1) ++bits;
    return bits;
}

/// An n for which no element of the integer tensor `x` is beyond ±2^n.
NABLA_LAZY NABLA_NOINLINE int magnitude_bits(const Tensor& x) {
    const DType dtype = body(x).dtype;
    if (size_of(dtype) == 1) return dtype == DType::Bool ? 1 : dtype == DType::I8 ? 7 : 8;
    const Tensor wide = dense(x, DType::I64);
    const Index* const values = reinterpret_cast<const Index*>(body(wide).data);
    Index seen = 1;
    for (Index i = 0; i < shape_of(x).numel(); ++i) seen |= values[i] < 0 ? ~values[i] : values[i];
    return bit_length(static_cast<std::uint64_t>(seen));
}

/// `count` bits of each element, from bit `first` on. The limb that reaches the last of all `bits` keeps the sign.
NABLA_LAZY NABLA_COLD Tensor limb_of(const Tensor& x, int bits, int first, int count) {
    if (bits <= count) return x;
    Tensor limb = copy_of(x, DType::I64);
    Index* const values = reinterpret_cast<Index*>(body(limb).data);
    const Index mask = first + count < bits ? (Index{1} << count) - 1 : -1;
    for (Index i = 0, end = shape_of(x).numel(); i < end; ++i) values[i] = (values[i] >> first) & mask;
    return limb;
}

/// The plain loop reads such a factor where it lies, and a copy could take far more memory.
inline bool is_broadcast_i64(const Tensor& x) {
    return body(x).dtype == DType::I64 && shape_of(x).numel() > owner_of(x).shape.numel();
}

/// Multiplies integers with the kernels for floats, which are exact as long as no sum outgrows their digits. Factors
/// that are too wide for that are cut into limbs, as in long multiplication (Ozaki et al., "Error-free transformations
/// of matrix multiplication by using fast routines of matrix multiplication and its applications", 2012).
/// Returns false, having done nothing, where converting would take longer than the plain loop.
NABLA_LAZY NABLA_COLD bool multiply_integers_as_floats(const Tensor& a, const Tensor& b, const Tensor& c) {
    const Index depth = shape_of(a).end()[-1], count = shape_of(c).numel(), result_bits = 8 * size_of(body(c).dtype);
    // What converting costs, in steps of the plain loop. That loop must convert factors of one byte too.
    const auto size = [](const Tensor& x) { return static_cast<double>(shape_of(x).numel()); };
    const double cost = 1024 + 4 * (size(c) + (result_bits > 8 ? size(a) + size(b) : 0));
    const double terms = size(c) * static_cast<double>(depth);
    if (terms < cost || depth > Index{1} << 32 || is_broadcast_i64(a) || is_broadcast_i64(b)) return false;

    const int a_bits = magnitude_bits(a), b_bits = magnitude_bits(b);
    const int sum_bits = bit_length(static_cast<std::uint64_t>(depth - 1)), room = 53 - sum_bits;
    // A narrow factor stays whole, and leaves the rest of the room to the other.
    const int a_limb = std::min(a_bits, std::max(room / 2, room - b_bits)), b_limb = room - a_limb;
    if (a_bits + b_bits > room && 8 * terms < static_cast<double>(result_bits) * cost) return false;

    const Tensor part = uninitialized(shape_of(c), a_bits + b_bits + sum_bits <= 24 ? DType::F32 : DType::F64);
    Tensor total;
    for (int i = 0; i < a_bits; i += a_limb) {
        const Tensor left = limb_of(a, a_bits, i, a_limb);
        for (int j = 0; j < b_bits && i + j < result_bits; j += b_limb) { // higher bits would wrap around to nothing
            multiply(left, limb_of(b, b_bits, j, b_limb), {}, part);
            Tensor sum = copy_of(part, DType::I64);
            if (total.defined()) {
                auto* const to = reinterpret_cast<std::uint64_t*>(body(sum).data);
                const auto* const earlier = reinterpret_cast<const std::uint64_t*>(body(total).data);
                for (Index k = 0; k < count; ++k) to[k] = earlier[k] + (to[k] << (i + j));
            }
            total = std::move(sum);
        }
    }
    overwrite(c, total);
    return true;
}

template <class>
NABLA_NOINLINE void multiply(const Tensor& a, const Tensor& b, const Tensor& bias, const Tensor& c) {
    if (shape_of(c).numel() == 0) return;
    const DType dtype = compute_type(body(c).dtype);
    if constexpr (has_vectors)
        if (dtype == DType::I64 && multiply_integers_as_floats(a, b, c)) return;
    // The kernel for tiny matrices takes no 16-bit floats, and is so much faster that a copy pays.
    const bool is_tiny = has_vectors && shape_of(a).end()[-1] <= MultiplyByTiny::most &&
                         factor_of<char>(b, false).columns <= MultiplyByTiny::most;
    const auto factor = [&](const Tensor& x) {
        return cast(x, is_read_as(x, dtype) && !is_tiny ? body(x).dtype : dtype);
    };
    const Tensor left = factor(a), right = factor(b), biases = bias.defined() ? dense(bias, dtype) : bias;
    const Shape batch = common_batch(a, b);
    const Strides lefts = batch_strides(left, batch), rights = batch_strides(right, batch);
    const Tensor widened = body(c).dtype == dtype ? Tensor() : uninitialized(shape_of(c), dtype);
    ProductBatch products{product_of(left, right, or_null<char>(biases), widened.defined() ? widened : c),
                          batch.numel(),
                          batch.rank(),
                          batch.begin(),
                          lefts.begin(),
                          rights.begin()};
    const UntypedProduct& first = products.first;
    if (dtype == DType::I64) {
        multiply_integers(first, batch, lefts, rights);
    } else if constexpr (is_compact) {
        multiply_compactly(first, batch, lefts, rights);
    } else {
        products.join_items();
        multiply_batch(dtype == DType::F32 ? product_kernels<float>() : product_kernels<double>(), products);
    }
    if (widened.defined()) overwrite(c, widened);
}

/// `x` as one matrix, with all but its last axis for rows.
NABLA_LAZY NABLA_NOINLINE Var stacked_rows(const Var& x) {
    const Shape& shape = shape_of(x);
    return shape.rank() == 2 ? x : x.reshape(extent_of(shape, 0, shape.rank() - 1), shape.end()[-1]);
}

/// The shape and dtype of a b, by NumPy's rules.
NABLA_LAZY NABLA_NOINLINE Spec product_spec(const Tensor& a, const Tensor& b) {
    const Shape &left = shape_of(a), &right = shape_of(b);
    if (left.rank() == 0 || right.rank() == 0) fail<ShapeError>("a number has no rows or columns; use *");
    const Index width = left.end()[-1], depth = right.end()[right.rank() == 1 ? -1 : -2];
    if (width != depth) fail<ShapeError>("the inner extents, ", width, " and ", depth, ", differ");
    Dims extents = left.rank() > 2 || right.rank() > 2 ? Dims(common_batch(a, b)) : Dims();
    if (left.rank() > 1) extents.push_back(left.end()[-2]);
    if (right.rank() > 1) extents.push_back(right.end()[-1]);
    return {extents, arithmetic_type(promote(body(a).dtype, body(b).dtype))};
}

struct Matmul : Bilinear<2> {
    static constexpr const char* name = "matmul";

    NABLA_LAZY static Spec infer(Attributes, const Tensor& a, const Tensor& b) {
        // A tiny product would notice the general rules, and where b is square even the cost of checking a new shape.
        const Shape &left = shape_of(a), &right = shape_of(b);
        if (!is_compact && left.rank() > 0 && right.rank() == 2 && body(a).dtype == body(b).dtype) {
            const Index depth = right.begin()[0], columns = right.begin()[1];
            const DType dtype = arithmetic_type(body(a).dtype);
            if (left.end()[-1] == depth && columns == depth) return {left, dtype};
            if (left.end()[-1] == depth && left.rank() == 2) return {Shape(left.begin()[0], columns), dtype};
        }
        return product_spec(a, b);
    }

    NABLA_LAZY static void eval(Attributes, const Tensor& a, const Tensor& b, const Tensor& c) {
        // Most calls have nothing to convert or broadcast, and for tiny matrices preparing for that is most of the
        // work.
        if constexpr (!is_compact) {
            const Body &x = body(a), &y = body(b);
            if (x.shape.rank() <= 2 && y.shape.rank() <= 2 && x.dtype == y.dtype) {
                if (x.dtype == DType::F32) return multiply_as<float>(product_of(a, b, nullptr, c));
                if (x.dtype == DType::F64) return multiply_as<double>(product_of(a, b, nullptr, c));
            }
        }
        multiply(a, b, {}, c);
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
    NABLA_LAZY NABLA_COLD static void add_axis(std::initializer_list<Var*> vectors, int axis) {
        for (Var* const x : vectors)
            if (x->defined()) *x = x->unsqueeze(axis);
    }

    NABLA_LAZY NABLA_NOINLINE static void stack_rows(std::initializer_list<Var*> batches) {
        for (Var* const x : batches) *x = stacked_rows(*x);
    }
};
NABLA_PRIMITIVE(Matmul);

/// Small products are compared with a BLAS, whose calls cost next to nothing.
NABLA_LAZY NABLA_NOINLINE Tensor matmul_of_tensors(const Tensor& a, const Tensor& b) {
    return is_plain_call(a, b) ? apply_plainly<Matmul>(a, b) : apply<Matmul>({}, a, b);
}
NABLA_COMPILED_ONCE(Tensor matmul_of_tensors(const Tensor&, const Tensor&));

template <class Self>
template <class Other>
Joint<Self, Other> LinearAlgebra<Self>::matmul(const Other& other) const {
    if constexpr (has_vectors && !is_var<Joint<Self, Other>>) return matmul_of_tensors(self(), other);
    else return apply<Matmul>({}, self(), other);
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
