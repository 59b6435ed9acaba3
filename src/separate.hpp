// With NABLA_SEPARATE, the templates that only the file with NABLA_IMPLEMENTATION compiles, for all the others.
//
// Every way to a kernel must lead through one of them. The other files do not include xsimd, so a way that is missing
// here gives right answers, but from scalar code: CI looks for that in the examples. The other entries save time.
// A member that is defined in its class must be NABLA_NOINLINE to stand here, or else the compiler may inline it.
#pragma once

#include "core/same_macros.hpp"
#include "io/npy.hpp"
#include "io/npz.hpp"
#include "io/safetensors.hpp"
#include "nn/adam.hpp"
#include "nn/attention.hpp"
#include "nn/clipping.hpp"
#include "nn/dropout.hpp"
#include "nn/linear.hpp"
#include "nn/losses.hpp"
#include "nn/normalization.hpp"
#include "nn/sgd.hpp"
#include "ops/convolution.hpp"
#include "ops/cumsum.hpp"
#include "ops/einsum.hpp"
#include "ops/joining.hpp"
#include "ops/logsumexp.hpp"
#include "ops/op.hpp"
#include "ops/pooling.hpp"
#include "ops/product.hpp"
#include "ops/spread.hpp"
#include "runtime.hpp"
#include "tensor/printing.hpp"
#include "tensor/writing.hpp"

#if defined(NABLA_SEPARATE) || defined(NABLA_IMPLEMENTATION)

#ifdef NABLA_IMPLEMENTATION
#define NABLA_INSTANCE template
#else
#define NABLA_INSTANCE extern template
#endif

// clang-format off

// NABLA_X for every way to fill so many operands with Tensor or Var.
#define NABLA_EACH_1() NABLA_X(Tensor) NABLA_X(Var)
#define NABLA_EACH_2() NABLA_X(Tensor, Tensor) NABLA_X(Tensor, Var) NABLA_X(Var, Tensor) NABLA_X(Var, Var)
#define NABLA_EACH_3(A) NABLA_X(A, Tensor, Tensor) NABLA_X(A, Tensor, Var) NABLA_X(A, Var, Tensor) NABLA_X(A, Var, Var)
#define NABLA_EACH_4(A, B) \
    NABLA_X(A, B, Tensor, Tensor) NABLA_X(A, B, Tensor, Var) NABLA_X(A, B, Var, Tensor) NABLA_X(A, B, Var, Var)
#define NABLA_EACH_5(A, B, C) \
    NABLA_X(A, B, C, Tensor, Tensor) NABLA_X(A, B, C, Tensor, Var) \
    NABLA_X(A, B, C, Var, Tensor) NABLA_X(A, B, C, Var, Var)

namespace nabla {
namespace detail {

// Memory, copies and the tape.

NABLA_INSTANCE void* Block::take(Index, Index);
NABLA_INSTANCE void Block::give_back(Origin, void*, std::size_t);
NABLA_INSTANCE Tensor uninitialized(const Shape&, DType);
NABLA_INSTANCE Tensor view(const Tensor&, const Shape&, const Strides&, Index);
NABLA_INSTANCE void store_number(char*, DType, Scalar);
NABLA_INSTANCE void overwrite(const Tensor&, const Tensor&);
NABLA_INSTANCE Tensor copy_of(const Tensor&, DType);
NABLA_INSTANCE Tensor cast(const Tensor&, DType);
NABLA_INSTANCE Tensor dense(const Tensor&, DType);
// The other operations, by their number of operands.

#define NABLA_X(A) \
    NABLA_INSTANCE class bases::Inspection<A>; \
    NABLA_INSTANCE class bases::Operations<A>; \
    NABLA_INSTANCE A einsum(std::string_view, List<Term<A>>); \
    NABLA_INSTANCE A drop_out(const A&, double, std::uint64_t); \
    NABLA_INSTANCE A labelled_cross_entropy(const A&, const Tensor&, Index);
NABLA_EACH_1()
#undef NABLA_X

#define NABLA_X(A, B) \
    NABLA_INSTANCE Joint<A, B> bases::Operations<A>::matmul(const B&) const; \
    NABLA_INSTANCE Joint<A, B> bases::Operations<A>::relu_backward(const B&) const; \
    NABLA_INSTANCE Joint<A, B> bases::Operations<A>::max_axis_backward(const B&, Axis) const; \
    NABLA_INSTANCE A bases::Operations<A>::take(const B&, Axis) const; \
    NABLA_INSTANCE A bases::Operations<A>::gather(const B&, Axis) const;
NABLA_EACH_2()
#undef NABLA_X

#define NABLA_X(A, B, C) \
    NABLA_INSTANCE Joint<A, C> bases::Operations<A>::scatter_add(const B&, const C&, Axis) const; \
    NABLA_INSTANCE Joint<A, B, C> convolve(const A&, const B&, const C&, ConvOptions, int); \
    NABLA_INSTANCE Joint<A, B, C> normalize_last_axes(const char*, Normalization, const A&, const B&, const C&, double);
NABLA_EACH_3(Tensor) NABLA_EACH_3(Var)
#undef NABLA_X

#define NABLA_X(A, B, C, D, E) \
    NABLA_INSTANCE Joint<A, B, C, D, E> normalize_batch(const A&, const B&, const C&, const D&, const E&, bool, \
                                                        double, Tensor&);
#define NABLA_Y(A, B) NABLA_EACH_5(A, B, Tensor) NABLA_EACH_5(A, B, Var)
NABLA_Y(Tensor, Tensor) NABLA_Y(Tensor, Var) NABLA_Y(Var, Tensor) NABLA_Y(Var, Var)
#undef NABLA_Y
#undef NABLA_X

#define NABLA_X(Role) \
    NABLA_INSTANCE Tensor run_conv_kernel<ConvRole::Role>(const ConvGeometry&, const Shape&, const Tensor&, \
                                                          const Tensor&, const Tensor&);
NABLA_X(Input) NABLA_X(Weights) NABLA_X(Output)
#undef NABLA_X

#define NABLA_X(Method) \
    NABLA_INSTANCE void update_elements(bases::Method&, const Tensor&, const Tensor&, const Tensor*, double, Index);
NABLA_X(SgdMethod) NABLA_X(AdamMethod)
#undef NABLA_X

// Files.

NABLA_INSTANCE Tensor read_npy(Input&);
NABLA_INSTANCE TensorMap read_safetensors(Input&, bool);
#ifndef NABLA_NO_IO
NABLA_INSTANCE TensorMap read_model(Input&);
#endif

} // namespace detail

#define NABLA_X(A, B, C, D) \
    NABLA_INSTANCE detail::Joint<A, B, C, D> nn::attention(const A&, const B&, const C&, const D&, Flag);
NABLA_EACH_4(Tensor, Tensor) NABLA_EACH_4(Tensor, Var) NABLA_EACH_4(Var, Tensor) NABLA_EACH_4(Var, Var)
#undef NABLA_X

#define NABLA_X(T) NABLA_INSTANCE Tensor Tensor::from(const T*, const Shape&, const Strides&);
NABLA_X(float) NABLA_X(double) NABLA_X(bool) NABLA_X(signed char) NABLA_X(unsigned char)
NABLA_X(int) NABLA_X(long) NABLA_X(long long)
#undef NABLA_X

NABLA_INSTANCE Tensor Random::uniform(const Shape&, DType);
NABLA_INSTANCE Tensor Random::normal(const Shape&, DType);
NABLA_INSTANCE Tensor Random::randint(Integer, Integer, const Shape&, DType);
NABLA_INSTANCE Tensor Random::bernoulli(double, const Shape&, DType);
NABLA_INSTANCE Tensor Random::bernoulli(const Tensor&);
NABLA_INSTANCE Tensor Random::categorical(const Tensor&);
NABLA_INSTANCE Tensor Random::permutation(Integer);
NABLA_INSTANCE BuildInfo build_info();

} // namespace nabla

// clang-format on

#undef NABLA_EACH_1
#undef NABLA_EACH_2
#undef NABLA_EACH_3
#undef NABLA_EACH_4
#undef NABLA_EACH_5
#undef NABLA_INSTANCE

#endif
