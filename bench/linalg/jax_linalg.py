"""Inputs and checks are those of task.hpp. Nothing is made symmetric again inside the timed call."""

import math
from collections.abc import Callable
from functools import partial

import jax.numpy as jnp
import numpy as np
from peer_jax import Array, Case, Job, Tree, job_of, serve, uniform

SOLVE, CHOLESKY, QR, EIGH, SVD = range(5)  # Call in cases.hpp


def matrices_of(row: Case) -> Array:
    a = uniform(row.shape, 1, row.is_f64)
    if row.call in (CHOLESKY, EIGH):
        a = np.tril(a) + np.tril(a, -1).mT
    if row.call == CHOLESKY:
        n = row.shape[-1]
        a[:, range(n), range(n)] = math.ceil(2 * math.sqrt(n) + 8)
    return a


def prepare(row: Case) -> Job | None:
    if row.is_against_jacobi:
        return None
    count, rows, columns = row.shape
    a, b = matrices_of(row), uniform((count, rows, 1), 2, row.is_f64)

    def require_close(found: Array, expected: Array, scale: Array) -> None:
        if not np.linalg.norm(found - expected) <= row.tolerance * np.linalg.norm(scale):
            raise SystemExit(f"{row.name}: the result is wrong")

    def check_solution(result: Array) -> Array:
        x = np.array(result, np.float64)
        require_close(a @ x, b, x)
        return [0]

    def check_factors(left: Array, values: Array, right: Array) -> Array:
        probe = uniform((count, columns, 1), 3, is_f64=True)
        inner = np.array(right) @ probe * (1 if values is None else np.array(values)[..., None])
        require_close(np.array(left) @ inner, a @ probe, a @ probe)
        return [0] if values is None else np.array(values)

    if row.call == SOLVE:
        return job_of(jnp.linalg.solve, a, b, convert=check_solution)
    # Each function stands with one that gives its result as left * diag(values) * right.
    ways: dict[int, tuple[Callable[[Array], Tree], Callable[[Tree], Tree]]] = {
        CHOLESKY: (partial(jnp.linalg.cholesky, symmetrize_input=False), lambda x: (x, None, np.array(x).mT)),
        QR: (jnp.linalg.qr, lambda x: (x.Q, None, x.R)),
        EIGH: (partial(jnp.linalg.eigh, symmetrize_input=False), lambda x: (x[1], x[0], np.array(x[1]).mT)),
        SVD: (partial(jnp.linalg.svd, full_matrices=False), tuple),
    }
    factor, as_product = ways[row.call]
    return job_of(factor, a, convert=lambda result: check_factors(*as_product(result)))


serve(prepare)
