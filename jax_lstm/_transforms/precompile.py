"""Compiles a program's kernels side by side, as soon as it is lowered.

XLA compiles them one after another, which would be most of a first call. But Mosaic keeps what it compiled for the
whole process. So each kernel first goes into a program of its own, on a thread of its own, and XLA finds it done.
"""

import functools
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jax_lstm._private import persistent_cache_min_compile_time_secs

_LOWERED = "/jax/core/compile/jaxpr_to_mlir_module_duration"
_TARGET = "mosaic_gpu_v2"

type _Kernel = frozenset[tuple[str, bytes | bool]]
"""The attributes of its custom call."""

_lowering = threading.local()
_compiling = threading.Lock()  # two threads must not compile one kernel: Mosaic would free the first result


def precompile(context: mlir.ModuleContext) -> None:
    """For a lowering rule. It leaves out a program that may run elsewhere."""
    if jax.default_backend() == "gpu" and not context.lowering_parameters.for_export:
        _listen()
        _lowering.module = context.module


@functools.cache
def _listen() -> None:
    jax.monitoring.register_event_duration_secs_listener(_on_event)


def _on_event(event: str, duration_secs: float, **_: Any) -> None:
    """A kernel that fails here fails again in its program, which reports it."""
    if event == _LOWERED and (module := vars(_lowering).pop("module", None)) is not None:
        with _compiling:
            _compile_all(_kernels(module))


def _compile_all(kernels: set[_Kernel]) -> None:
    try:
        with ThreadPoolExecutor(os.cpu_count()) as threads:
            threads.map(_compile, kernels)
    except RuntimeError:  # Python starts no threads once the main one has ended
        for kernel in kernels:
            _compile(kernel)


def _kernels(module: ir.Module) -> set[_Kernel]:
    """Ours alone: others' may need their operands."""
    kernels = set[_Kernel]()

    def visit(call: Any) -> ir.WalkResult:
        if call.attributes["call_target_name"].value == _TARGET:
            attributes = {each.name: _value(each.attr) for each in call.attributes["mhlo.backend_config"]}
            if b"lstm_" in attributes["module"]:
                kernels.add(frozenset(attributes.items()))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, op_class=stablehlo.CustomCallOp)
    return kernels


def _value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


@functools.cache
def _compile(kernel: _Kernel) -> None:
    """Where there is a persistent cache, the kernel goes into it, however quick it is to compile."""
    with persistent_cache_min_compile_time_secs(0):
        _program(kernel).compile()


def _program(kernel: _Kernel) -> jax.stages.Lowered:
    """It never runs, so it needs none of the kernel's operands."""
    call = jax.ffi.ffi_call(_TARGET, jax.ShapeDtypeStruct((), jnp.int32))
    return jax.jit(lambda: call(**dict(kernel))).lower()
