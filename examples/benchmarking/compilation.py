"""Compiles every JAX case before any is timed, on all cores.

Tracing and lowering the kernels hold Python's lock, so our cases are compiled in worker processes. The other peers
are compiled here once those have ended: XLA picks their products by timing them, which needs a quiet GPU.
"""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

from benchmarking.cases import Case
from benchmarking.jax_peers import JAX_PEERS
from benchmarking.report import OURS

_ON_XLA = "jax-lstm-xla", "jax-lstm-steps"
# A reference is not timed, so it need not wait for XLA's tuning.
_UNTUNED = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}


def compile_all(cases: list[Case], processes: int) -> dict[Case, Future[jax.stages.Compiled]]:
    """Each case's executable, or the exception that stopped it. Every future is done."""
    ours = [case for case in cases if case.peer.startswith(OURS) and (case.is_reference or case.peer not in _ON_XLA)]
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


def _lower(case: Case) -> Callable[[], jax.stages.Compiled]:
    """Lowers the case, and returns the rest of its compilation."""
    peer = JAX_PEERS[case.peer](case)
    parameters = jax.eval_shape(peer.pack, case.weights(lambda sizes: jax.ShapeDtypeStruct(sizes, jnp.float32)))
    x, *dy = (jax.ShapeDtypeStruct(sizes, case.dtype) for sizes in case.data_shapes)
    with case.settings.on_gpu():
        lowered = jax.jit(peer.train if case.train else peer.forward).lower(parameters, x, case.masks(), *dy)
    return lambda: lowered.compile(_UNTUNED if case.is_reference else None)


def _serialize(case: Case) -> Any:
    return serialize_executable.serialize(_lower(case)())


def _load(serialized: Future[Any]) -> jax.stages.Compiled:
    return serialize_executable.deserialize_and_load(*serialized.result(), execution_devices=jax.devices()[:1])
