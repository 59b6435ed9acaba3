"""JAX does the chains, the Jacobians and the per-sample gradients. Its call alone takes longer than a tiny step."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jax_models import Initializer
from peer_jax import Array, Case, Job, Tree, job_of, serve, uniform

PEAK_JACOBIAN, WAVE_JACOBIAN, PER_SAMPLE = 8, 9, 13  # Work in cases.hpp, where the chains come first

CHAINS = [
    lambda a, b: jax.nn.relu(a * b + a),
    lambda a, b: a * 2.5 + b,
    lambda a, _: ((a * 0.5 + 1.5) * a - 2) * a + 0.25,
    lambda a, b: (a - b.ravel()[: len(a), None]) * b[0],
    lambda a, b: jax.nn.sigmoid(a) * jnp.tanh(b),
    lambda a, _: 0.5 * a * (1 + jnp.tanh(0.7978845608 * (a + 0.044715 * a * a * a))),
    lambda a, b: jnp.exp(-jnp.square(a - b)),
    lambda a, b: jnp.square(a - b).sum(),
]


def peak(p: Array, t: Array, y: Array) -> Array:
    distance = (t - p[3]) * p[4]
    return p[0] * jnp.exp(-p[1] * t) + p[2] * jnp.exp(-distance * distance) + p[5] - y


def wave(p: Array, t: Array, y: Array) -> Array:
    return p[0] * jnp.exp(-p[1] * t) * jnp.sin(p[2] * t + p[3]) - y


def per_sample(row: Case) -> Job:
    def loss(parameters: Tree, x: Array, label: Array) -> Array:
        x = parameters[0] @ x + parameters[1]
        for weights, bias in zip(parameters[2::2], parameters[3::2]):
            x = weights @ jax.nn.relu(x) + bias
        return -jax.nn.log_softmax(x)[label]

    samples, *widths = row.sizes
    draw = Initializer()
    parameters = [draw(*sizes) for width, out in pairwise(widths) for sizes in ((out, width), (out,))]
    labels = np.arange(samples, dtype=np.int32) * 7 % widths[-1]
    gradients = jax.vmap(jax.grad(loss), (None, 0, 0))
    inputs = uniform((samples, widths[0]), 1)
    return job_of(gradients, parameters, inputs, labels, convert=lambda all: np.concatenate([*map(np.ravel, all)]))


def prepare(row: Case) -> Job | None:
    if row.work < len(CHAINS):
        return job_of(CHAINS[row.work], uniform(row.sizes, 1), uniform(row.sizes, 2))
    if row.work in (PEAK_JACOBIAN, WAVE_JACOBIAN):
        residuals, count = (peak, 6) if row.work == PEAK_JACOBIAN else (wave, 4)
        data = uniform(row.sizes, 1, True, 0, 4), uniform(row.sizes, 2, True)
        return job_of(jax.jacfwd(residuals), uniform([count], 3, True, 0.5, 2), *data)
    return per_sample(row) if row.work == PER_SAMPLE else None


serve(prepare)
