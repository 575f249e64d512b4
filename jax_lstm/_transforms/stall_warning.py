"""Warns, from inside a compiled program, that a team gave up.

A program with one of JAX's host callbacks loses the fast dispatch path, serialization and automatic sharding, even
if the callback never runs. A plain custom call loses none of them, so this is one: a handler for XLA's foreign
function interface (`xla/ffi/api/c_api.h`), written with ctypes.
"""

import ctypes
import functools
import sys
import warnings
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jaxtyping import Array, Bool

_TARGET = "jax_lstm_stalled"
_MESSAGE = (
    "A jax_lstm kernel gave up waiting for its other blocks, which takes 0.1 s or more, and its layer was run again "
    "as a lax.scan. The result is right. Other work on this GPU held the multiprocessors that the kernel needs: "
    'run one job at a time on it, or pass implementation="xla". This is reported once.'
)


def warn_of_stall(flag: Bool[Array, ""]) -> Bool[Array, ""]:
    """The identity, which warns the first time that it runs in this process."""
    return _stalled.bind(flag)


@functools.cache
def _warn() -> None:
    try:
        warnings.warn(_MESSAGE, RuntimeWarning, stacklevel=1)
    except RuntimeWarning as error:  # A filter has made it an exception, which cannot pass through XLA.
        print(error, file=sys.stderr)


def _struct(**fields: Any) -> Any:
    """The leading fields of one of the interface's structs, each of which starts with its size."""
    return type("Struct", (ctypes.Structure,), {"_fields_": [("size", ctypes.c_size_t), *fields.items()]})


_Version = _struct(extension=ctypes.c_void_p, major=ctypes.c_int, minor=ctypes.c_int)
_Metadata = _struct(version=_Version, traits=ctypes.c_uint32)
_Extension = _struct(type=ctypes.c_int, next=ctypes.c_void_p, metadata=ctypes.POINTER(_Metadata))
_Api = _struct(extension=ctypes.c_void_p, version=_Version)
_CallFrame = _struct(extension=ctypes.POINTER(_Extension), api=ctypes.POINTER(_Api))
_METADATA = 1  # the type of the extension with which XLA asks a new handler for its version


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.POINTER(_CallFrame))
def _handler(frame: Any) -> None:
    if (extension := frame[0].extension) and extension[0].type == _METADATA:
        metadata = extension[0].metadata[0]
        metadata.version, metadata.traits = frame[0].api[0].version, 0
    else:
        _warn()


def _lower(context: mlir.LoweringRuleContext, flag: Any) -> Any:
    if context.module_context.lowering_parameters.for_export:  # It must load in a process without this handler.
        return [flag]
    return jax.ffi.ffi_lowering(_TARGET, operand_output_aliases={0: 0})(context, flag)


_stalled = Primitive(_TARGET)
_stalled.def_impl(functools.partial(xla.apply_primitive, _stalled))
_stalled.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(_stalled, _lower)
for _platform in ("CUDA", "cpu"):
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(_handler), _platform)
