"""What JAX's contenders share: the commands of contender.hpp, and its inputs. peer_jax.hpp starts them."""

import ctypes
import json
import math
import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import jax.extend
import numpy as np

Case = SimpleNamespace  # with the members that the group's peer_jax.cpp lists
Array = Any
Tree = Any  # arrays in lists and tuples
PROCESSORS = sorted(os.sched_getaffinity(0))


def uniform(sizes: Sequence[int], seed: int, is_f64: bool = False, low: float = -1, high: float = 1) -> Array:
    """The function of that name in contender.hpp. RandomState is std::mt19937."""
    bits = np.random.RandomState(seed).randint(2**32, size=math.prod(sizes), dtype=np.uint32) >> 8
    values = (low + float(np.float32(high) - np.float32(low)) * (bits / 2**24)).astype(np.float32)
    return values.astype(np.float64 if is_f64 else np.float32).reshape(sizes)


class Job:
    """Calls `state = step(state, *operands)` under jit. The old state is donated, so that the new is written over it.

    `values_of` gets the job, and gives the result that the libraries must agree on.
    """

    def __init__(self, step: Callable[..., Tree], state: Tree, operands: Tree, values_of: Callable[["Job"], Array]):
        self.step = jax.jit(step, donate_argnums=0, keep_unused=True)
        self.state, self.operands = jax.device_put((state, tuple(operands)), may_alias=False)
        self.values_of = values_of

    def run(self, calls: int = 1) -> Tree:
        step, state, operands = self.step, self.state, self.operands
        for _ in range(calls):
            state = step(state, *operands)
        self.state = jax.block_until_ready(state)
        return state


def job_of(compute: Callable[..., Tree], *operands: Tree, convert: Callable[[Tree], Array] = np.array) -> Job:
    """For a function without state. Its result is already allocated."""
    result = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(compute, *operands))
    return Job(lambda _, *xs: compute(*xs), result, operands, lambda job: convert(job.run()))


def use_threads(count: int) -> None:
    """The calling thread works beside XLA's pool, so the process is also held to that many cores."""
    if os.environ.get("PJRT_NPROC") == str(count):
        return
    os.environ["PJRT_NPROC"] = str(count)
    jax.extend.backend.clear_backends()
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    one_for_each_core = {Path(topology.format(number)).read_text(): number for number in PROCESSORS}
    chosen = list(one_for_each_core.values())[-count:] if len(one_for_each_core) >= count else PROCESSORS
    for thread in os.listdir("/proc/self/task"):
        with suppress(ProcessLookupError):  # the old pool's threads are ending
            os.sched_setaffinity(int(thread), chosen)


def sample(values: Array) -> str:
    """As print_sample in contender.hpp."""
    flat = np.ravel(values)
    stride = flat.size // 4000 | 1
    return " ".join(map(str, [flat.size, *flat[(flat.size - 1) % stride :: stride].astype(np.float64).tolist()]))


def serve(prepare: Callable[[Case], Job | None]) -> None:
    # As for libtorch: otherwise glibc maps and unmaps every large buffer, and JAX would be timed on its page faults.
    trim_threshold, mmap_max = -1, -4
    ctypes.CDLL(None).mallopt(mmap_max, 0)
    ctypes.CDLL(None).mallopt(trim_threshold, -1)
    os.environ["XLA_FLAGS"] = "--xla_cpu_prefer_vector_width=512"  # a little faster, where there is AVX-512
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    cases = json.loads(sys.argv[1], object_hook=lambda members: Case(**members))
    job = None
    words = (word for line in sys.stdin for word in line.split())
    for command in words:
        if command == "prepare":
            row, job = cases[int(next(words))], None
            use_threads(row.threads)
            jax.config.update("jax_enable_x64", bool(row.is_f64))
            job = prepare(row)
            print(int(job is not None), flush=True)
        elif command == "result" and job:
            print(sample(job.values_of(job)), flush=True)
        elif command == "time" and job:
            calls, start = int(next(words)), time.perf_counter()
            job.run(calls)
            print((time.perf_counter() - start) / calls, flush=True)
        else:
            raise SystemExit(f"JAX's contender cannot obey {command}")
