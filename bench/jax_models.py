"""The layers that several of JAX's contenders use. Images have their channels last, which is JAX's faster layout."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from peer_jax import Array, Tree, uniform


class Initializer:
    """The class of that name in models.hpp."""

    def __init__(self) -> None:
        self.seed = 100

    def __call__(self, *sizes: int) -> Array:
        self.seed += 1
        bound = float(1 / np.sqrt(np.float32(math.prod(sizes[1:] or sizes))))
        return uniform(sizes, self.seed, low=-bound, high=bound)

    def layer(self, *sizes: int) -> Tree:
        """Weights in JAX's layout, and a bias."""
        return outputs_last(self(*sizes)), self(sizes[0])


def channels_last(images: Array) -> Array:
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))


def outputs_last(weights: Array) -> Array:
    return np.ascontiguousarray(weights.transpose(2, 3, 1, 0) if weights.ndim == 4 else weights.T)


def linear(x: Array, layer: Tree) -> Array:
    return x @ layer[0] + layer[1]


def conv2d(x: Array, weights: Array, stride: int = 1) -> Array:
    """Padded by half a filter."""
    padding = [(len(weights) // 2,) * 2] * 2
    return lax.conv_general_dilated(x, weights, (stride, stride), padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def normalize(x: Array, layer: Tree, axes: Sequence[int] = (-1,)) -> Array:
    """A layer norm, or along other axes a batch norm in training."""
    centered = x - x.mean(axes, keepdims=True)
    return centered * lax.rsqrt((centered * centered).mean(axes, keepdims=True) + 1e-5) * layer[0] + layer[1]


def gelu(x: Array) -> Array:
    """jax.nn.gelu uses erfc, which is slower."""
    return 0.5 * x * (1 + lax.erf(x * math.sqrt(0.5)))


def attention(q: Array, k: Array, v: Array, mask: Array = None) -> Array:
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return jax.nn.softmax(scores if mask is None else jax.numpy.where(mask, scores, -1e30)) @ v
