from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax_models import gelu, normalize
from peer_jax import Array, Case, Job, Tree, job_of, serve, uniform


def backward_job(function: Callable[..., Array], upstream: Array, *operands: Tree) -> Job:
    """The value is returned too, since the others compute it. The first gradient is compared."""

    def both_passes(dy: Array, *xs: Tree) -> Tree:
        y, pull_back = jax.vjp(function, *xs)
        return *pull_back(dy), y

    return job_of(both_passes, upstream, *operands, convert=lambda results: np.array(results[0]))


def prepare(row: Case) -> Job:
    a, b = uniform(row.shape, 1, row.is_f64, row.low, row.high), uniform(row.other, 2, row.is_f64)
    axes = tuple(row.axes) or None

    def layer() -> Tree:
        return uniform(row.shape[-1:], 3, row.is_f64), uniform(row.shape[-1:], 4, row.is_f64)

    in_the_order_of_work: list[Callable[[], Job]] = [
        lambda: job_of(jnp.add, a, b),
        lambda: job_of(jnp.multiply, a, b),
        lambda: job_of(jax.nn.relu, a),
        lambda: job_of(lambda x, y: jax.nn.relu(x * y + x), a, b),
        lambda: job_of(jnp.greater, a, b),
        lambda: job_of(jnp.where, a > b, a, b),
        lambda: job_of(jnp.exp, a),
        lambda: job_of(jnp.log, a),
        lambda: job_of(jnp.tanh, a),
        lambda: job_of(jax.nn.sigmoid, a),
        lambda: job_of(gelu, a),
        lambda: job_of(jax.lax.erf, a),
        lambda: job_of(jnp.sin, a),
        lambda: job_of(jnp.power, a, b),
        lambda: job_of(lambda x: x.sum(axes), a),
        lambda: job_of(lambda x: x.mean(axes), a),
        lambda: job_of(lambda x: x.max(axes), a),
        lambda: job_of(lambda x: x.argmax(row.axes[0]), a),
        lambda: job_of(lambda x: x.var(axes), a),
        lambda: job_of(lambda x: jax.nn.softmax(x, axes), a),
        lambda: job_of(lambda x: jax.nn.log_softmax(x, axes), a),
        lambda: job_of(normalize, a, layer()),
        lambda: job_of(lambda x: x.transpose(axes), a),
        lambda: backward_job(gelu, b, a),
        lambda: backward_job(jax.nn.softmax, b, a),
        lambda: backward_job(normalize, b, a, layer()),
    ]
    return in_the_order_of_work[row.work]()


serve(prepare)
