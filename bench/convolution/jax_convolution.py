"""JAX gets its operands with the channels last, and may leave its results so."""

import jax
import numpy as np
from jax_models import channels_last, conv2d, outputs_last
from peer_jax import Array, Case, Job, Tree, job_of, serve, uniform


def channels_first(images: Array) -> Array:
    return np.array(images).transpose(0, 3, 1, 2)


def joined(gradients: Tree) -> Array:
    """As in cases.hpp."""
    both = channels_first(gradients[0]), np.array(gradients[1]).transpose(3, 2, 0, 1)
    return np.concatenate([values.ravel() / np.abs(values).max() for values in both])


def depthwise(x: Array, weights: Array, stride: int) -> Array:
    """Shifted images, which XLA adds up in one loop. Its convolution with groups is many times slower."""
    size, side = len(weights), x.shape[1]
    padded = jax.numpy.pad(x, [(0, 0), (size // 2, size // 2), (size // 2, size // 2), (0, 0)])
    return sum(
        jax.lax.slice(padded, (0, i, j, 0), (len(x), i + side, j + side, x.shape[3]), (1, stride, stride, 1))
        * weights[i, j, 0]
        for i, j in np.ndindex(size, size)
    )


def prepare(row: Case) -> Job:
    def convolve(x: Array, w: Array) -> Array:
        return (depthwise if row.groups > 1 else conv2d)(x, w, row.stride)

    operands = channels_last(uniform(row.input, 1)), outputs_last(uniform(row.weights, 2))
    if not row.is_backward:
        bias = uniform(row.weights[:1], 3)
        return job_of(lambda x, w, b: convolve(x, w) + b, *operands, bias, convert=channels_first)
    # The forward pass is not used, so the compiler drops it.
    upstream = channels_last(uniform(row.output, 4))
    return job_of(lambda x, w, dy: jax.vjp(convolve, x, w)[1](dy), *operands, upstream, convert=joined)


serve(prepare)
