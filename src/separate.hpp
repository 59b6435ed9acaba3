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
    NABLA_INSTANCE A einsum(std::string_view, List<Term<A>>);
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
    NABLA_INSTANCE Joint<A, C> bases::Operations<A>::scatter_add(const B&, const C&, Axis) const;
NABLA_EACH_3(Tensor) NABLA_EACH_3(Var)
#undef NABLA_X

// Files.

NABLA_INSTANCE Tensor read_npy(Input&);
NABLA_INSTANCE TensorMap read_safetensors(Input&, bool);
#ifndef NABLA_NO_IO
NABLA_INSTANCE TensorMap read_model(Input&);
#endif

} // namespace detail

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
#undef NABLA_INSTANCE

#endif
