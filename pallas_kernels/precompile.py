"""Compiles a program's kernels side by side, each as soon as it is lowered.

XLA compiles them one after another, which would be most of a first call. But Mosaic keeps what it compiled for the
whole process. So each kernel first goes into a program of its own, on a thread of its own, and XLA finds it done.
"""

import concurrent.futures
import functools
import threading
from typing import Any

import jax
import jax.numpy as jnp

from pallas_kernels import ptx

TARGET = "mosaic_gpu_v2"
_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"

type Attributes = frozenset[tuple[str, bytes | bool]]
"""Those of a kernel's custom call."""

_threads = concurrent.futures.ThreadPoolExecutor()
_started: dict[Attributes, concurrent.futures.Future[None]] = {}
_starting = threading.Lock()  # two threads must not compile one kernel: Mosaic would free the first result
_lowering = threading.local()


def start(kernel: Attributes) -> None:
    """For a lowering rule. The program's lowering then ends only when the kernel is compiled."""
    with _starting:
        _listen()
        if kernel not in _started:
            try:
                _started[kernel] = _threads.submit(_compile, kernel)
            except RuntimeError:  # Python starts no threads once the main one has ended
                return _compile(kernel)
    vars(_lowering).setdefault("awaited", []).append(_started[kernel])


def lower_alone(traced: jax.stages.Traced) -> jax.stages.Lowered:
    """For a lowering rule: lowers a program without waiting for the kernels of the one around it."""
    awaited = vars(_lowering).pop("awaited", [])
    lowered = traced.lower(lowering_platforms=("cuda",))
    _lowering.awaited = awaited
    return lowered


@functools.cache
def _listen() -> None:
    jax.monitoring.register_event_duration_secs_listener(_on_event)


def _on_event(event: str, duration_secs: float, **_: Any) -> None:
    """A kernel that has failed fails again in its program, which reports it."""
    if event == _LOWERED:
        concurrent.futures.wait(vars(_lowering).pop("awaited", []))


def _compile(kernel: Attributes) -> None:
    """Where there is a persistent cache, the kernel goes into it, however quick it is to compile."""
    with ptx.persistent_cache_min_compile_time_secs(0):
        _program(kernel).compile()


def _program(kernel: Attributes) -> jax.stages.Lowered:
    """It never runs, so it needs none of the kernel's operands."""
    call = jax.ffi.ffi_call(TARGET, jax.ShapeDtypeStruct((), jnp.int32))
    return lower_alone(jax.jit(lambda: call(**dict(kernel))).trace())
