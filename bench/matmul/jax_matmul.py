from peer_jax import Array, Case, Job, job_of, serve, uniform


def prepare(row: Case) -> Job:
    def product(a: Array, b: Array) -> Array:
        return (a.mT if row.a_transposed else a) @ (b.mT if row.b_transposed else b)

    return job_of(product, uniform(row.a_sizes, 1, row.is_f64), uniform(row.b_sizes, 2, row.is_f64))


serve(prepare)
