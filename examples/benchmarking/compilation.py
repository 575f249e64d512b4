"""Compiles every JAX case before any is timed, on all cores.

Tracing and lowering the kernels hold Python's lock, so our cases are compiled in worker processes. The other peers
are compiled here once those have ended: XLA picks their products by timing them, which needs a quiet GPU.
"""

import functools
import multiprocessing
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from benchmarking import cell_peers
from benchmarking.cases import Case
from benchmarking.jax_peers import JAX_PEERS
from benchmarking.report import OURS

_ON_XLA = "jax-lstm-xla", "jax-lstm-steps"
# A reference is not timed, so it need not wait for XLA's tuning.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


class Compiled(NamedTuple):
    """An executable, and the time that it took to trace, lower and compile."""

    executable: jax.stages.Compiled
    seconds: float


def compile_all(cases: list[Case], processes: int) -> dict[Case, Future[Compiled]]:
    """Each case's executable, or the exception that stopped it. Every future is done."""
    ours = [case for case in cases if case.is_reference or (case.peer.startswith(OURS) and case.peer not in _ON_XLA)]
    serialized: dict[Case, Future[Any]] = {}
    if (processes := min(processes, len(ours))) > 1:
        with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as workers:
            longest_first = sorted(ours, key=lambda case: (case.train, case.shape.hidden), reverse=True)
            serialized = {case: workers.submit(_serialize, case) for case in longest_first}

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        compiled = {case: threads.submit(_load, result) for case, result in serialized.items()}
        for case in cases:
            if case not in compiled:
                try:
                    compiled[case] = threads.submit(_lower(case))
                except Exception as error:
                    compiled[case] = Future()
                    compiled[case].set_exception(error)
    return compiled


def _function(case: Case) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """What is timed, and arguments to lower it with."""
    if case.is_scan:
        return functools.partial(cell_peers.call, case), cell_peers.arguments(case)
    peer = JAX_PEERS[case.peer](case)
    parameters = jax.eval_shape(peer.pack, case.weights(lambda sizes: jax.ShapeDtypeStruct(sizes, jnp.float32)))
    x, *dy = (jax.ShapeDtypeStruct(sizes, case.dtype) for sizes in case.data_shapes)
    return peer.train if case.train else peer.forward, (parameters, x, case.masks(), *dy)


def _lower(case: Case) -> Callable[[], Compiled]:
    """Lowers the case, and returns the rest of its compilation."""
    function, arguments = _function(case)
    start = time.perf_counter()
    with case.settings.on_gpu():
        lowered = jax.jit(function).lower(*arguments)
    lowering = time.perf_counter() - start

    def finish() -> Compiled:
        start = time.perf_counter()
        executable = lowered.compile(_UNTUNED if case.is_reference else None)
        return Compiled(executable, lowering + time.perf_counter() - start)

    return finish


def _serialize(case: Case) -> tuple[Any, float]:
    executable, seconds = _lower(case)()
    return serialize_executable.serialize(executable), seconds


def _load(serialized: Future[Any]) -> Compiled:
    parts, seconds = serialized.result()
    return Compiled(serialize_executable.deserialize_and_load(*parts, execution_devices=jax.devices()[:1]), seconds)
