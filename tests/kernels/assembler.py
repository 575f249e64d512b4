"""Compiles Mosaic GPU kernels to machine code for any chip, on a machine that needs no GPU.

The compiler is in JAX's CUDA plugin, and asks the driver only which chip to target. So it runs in a child
process, where a library of three functions answers for the driver.
"""

import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import jax.extend
import pytest
from jax.experimental.mosaic.gpu import FragmentedArray, core, utils
from tracing import launches

# Without a GPU, `make test` puts the plugin and ptxas in the first of these, where JAX does not try to start them.
ROOTS = [Path(sys.prefix, "assembler"), *map(Path, sys.path)]
PLUGIN, PTXAS = (
    next((path for root in ROOTS for path in sorted(root.glob(pattern))), None)
    for pattern in ("jax_plugins/xla_cuda*/xla_cuda_plugin.so", "nvidia/*/bin/ptxas")
)
needs_assembler = pytest.mark.skipif(not (PLUGIN and PTXAS), reason="needs the CUDA plugin and ptxas: run `make test`")

_STATIC_BYTES = 1024  # Mosaic declares one byte of shared memory, and aligns the rest after it
_DRIVER = """
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGetAttribute(int *value, int name, int device) { *value = name == 75 ? %d : name == 76 ? %d : 0; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "there is no GPU"; return 0; }
"""
_COMPILE = "import ctypes, sys; m = sys.stdin.buffer.read(); ctypes.CDLL(sys.argv[1]).MosaicGpuCompile(m, len(m))"


class Kernel(NamedTuple):
    """What ptxas reports."""

    name: str
    registers: int
    spilled_bytes: int


def assemble(device, function, *arguments, named=""):
    """The kernels of `function(*arguments)` whose names match. Raises if one is refused or needs too much memory."""
    calls = [each.params["call"] for each in launches(function, *arguments)]
    with _targeting(device):
        modules = [_lower(call) for call in calls if re.search(named, call.kernel.name)]
    return [_compile(module, device.capability) for module in modules]


@contextlib.contextmanager
def _targeting(device):
    limits = types.SimpleNamespace(platform="cpu", shared_memory_per_block_optin=device.shared_bytes - _STATIC_BYTES)
    with (
        mock.patch.object(utils, "_infer_arch", lambda: device.capability),
        mock.patch.object(jax, "local_devices", lambda: [limits]),
    ):
        yield


def _select(condition, if_true, if_false, select=FragmentedArray.select):
    """Mosaic makes `jnp.where(lanes, scalar, ...)` unsigned, which the interpreter does not."""
    result = select(condition, if_true, if_false)
    assert result.is_signed == if_true.is_signed, "a `where` loses its sign: `splat` its first choice"
    return result


def _lower(call):
    with mock.patch.dict(core.KNOWN_KERNELS, clear=True), mock.patch.object(FragmentedArray, "select", _select):
        jax.jit(jax.extend.core.jaxpr_as_fun(call.trace().jaxpr)).trace().lower(lowering_platforms=("cuda",))
        (module,) = core.KNOWN_KERNELS.values()
    return module


@functools.cache
def _driver(capability):
    folder = tempfile.TemporaryDirectory()
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", Path(folder.name, "libcuda.so.1")]
    subprocess.run(command, input=_DRIVER % capability, text=True, check=True)
    return folder


def _compile(module, capability):
    environment = {
        "LD_LIBRARY_PATH": _driver(capability).name,
        "PATH": f"{PTXAS.parent}:{os.defpath}",
        "MOSAIC_GPU_CUDA_ROOT": PTXAS.parent.parent,
        "TF_CPP_VMODULE": "subprocess_compilation=3",  # shows how ptxas is called, and what it says
    }
    command = [sys.executable, "-S", "-c", _COMPILE, PLUGIN]
    log = subprocess.run(command, input=module, env=environment, capture_output=True).stderr.decode()
    pattern = r"function '(\w+)_mosaic_gpu_kernel' for 'sm_{}{}.*?(\d+) bytes spill stores.*?Used (\d+) registers"
    report = re.search(pattern.format(*capability), log, re.DOTALL)
    if not report or f"Using {PTXAS} " not in log:
        raise RuntimeError(f"The kernel was not assembled:\n{log[-3000:]}")
    assert "instructions are serialized" not in log, f"each `wgmma` of {report[1]} would wait for the last one's end"
    return Kernel(report[1], int(report[3]), int(report[2]))
