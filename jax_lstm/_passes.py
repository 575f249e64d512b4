"""The forward and backward passes: the kernels, or the scan path wherever those cannot give the result.

That is when kernels that span the device stall, and when a call traced for a GPU is compiled for another device. The
choice is made on each shard and below `vmap`, so it needs no communication and stays a real branch.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels
from jax_lstm._batching import SUMMED, RowAxes, batched, map_parts
from jax_lstm._config import LSTMConfig
from jax_lstm._mesh_types import Arrays
from jax_lstm._scan import scan_layer
from jax_lstm._weights import Carry, LayerWeights


class Inputs(NamedTuple):
    """What a layer reads. With `time_major`, time and batch change places."""

    x: Float[Array, "*members batch time input"]
    w: Float[Array, "*members directions gates input"]
    r: Float[Array, "*members directions gates hidden"]
    b: Float[Array, "*members directions gates"]
    carry: Carry | None
    lengths: Int[Array, "*members batch"] | None
    resets: Bool[Array, "*members batch time"] | None


class Tape(NamedTuple):
    """What the forward pass leaves for the backward pass."""

    saved: pallas_kernels.Saved | None
    stalled: Bool[Array, "*members batch"] | None


type Outputs = tuple[Carry, Float[Array, "*members batch time output"]]


@dataclasses.dataclass(frozen=True)
class Launch:
    """All that is static about a layer on the kernels.

    A `portable` one also compiles for devices other than GPUs. Its batch is `batch_axes` adjacent axes.
    """

    config: LSTMConfig
    options: pallas_kernels.Options
    out_dtype: DTypeLike
    portable: bool
    batch_axes: int = 1

    @property
    def row_axis(self) -> int:
        return 1 if self.options.time_major else 0

    @property
    def input_axes(self) -> RowAxes:
        axes: Any = (self.row_axis, None, None, None, 1, 0, self.row_axis)
        return Inputs(*axes)

    @property
    def output_axes(self) -> RowAxes:
        return 1, self.row_axis

    @property
    def gradient_axes(self) -> RowAxes:
        axes: Any = (self.row_axis, SUMMED, SUMMED, SUMMED, 1, None, None)
        return Inputs(*axes)

    @property
    def tape_axes(self) -> RowAxes:
        axes: Any = (self.row_axis, 0)
        return Tape(*axes)


def forward(launch: Launch, inputs: Inputs, *, save: bool) -> tuple[Outputs, Tape]:
    """The final carry and the output, and a tape that is empty unless `save` is set."""
    axes = launch.input_axes, (launch.output_axes, launch.tape_axes)
    return _without_derivative(batched(functools.partial(_forward, launch, save), *axes, launch.batch_axes), inputs)


def backward(launch: Launch, inputs: Inputs, y: Float[Array, "_ _ output"], tape: Tape, cotangents: Outputs) -> Inputs:
    """The inputs' cotangents, from those of the outputs."""
    axes = (launch.input_axes, launch.row_axis, launch.tape_axes, launch.output_axes), launch.gradient_axes
    run = batched(functools.partial(_backward, launch), *axes, launch.batch_axes)
    return _without_derivative(run, (inputs, y, tape, cotangents))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(function: Callable[[Arrays], Arrays], arguments: Arrays) -> Arrays:
    return function(arguments)


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "The LSTM kernels have first derivatives in reverse mode only. "
        'For forward mode or second derivatives, pass implementation="xla".'
    )


def _refuse_platform(*_: object) -> NoReturn:
    raise ValueError(
        'implementation="mosaic" cannot run this call: it is compiled for a device that is no NVIDIA GPU. '
        'Pass implementation="xla" or None.'
    )


# The identity. Where a traced call will run is known only when it is lowered.
_on_gpu = Primitive("on_gpu")
_on_gpu.def_abstract_eval(lambda array: array)
mlir.register_lowering(_on_gpu, _refuse_platform)
mlir.register_lowering(_on_gpu, lambda _, array: [array], platform="cuda")


def _forward(launch: Launch, save: bool, inputs: Inputs, _parts: int) -> tuple[Outputs, Tape]:
    scan = jax.vmap(functools.partial(_scan_forward, launch))
    x, w, r, b, carry, lengths, resets = inputs

    def kernels() -> tuple[Outputs, Tape]:
        result = pallas_kernels.forward(
            w,
            r,
            b,
            _on_gpu.bind(x),
            carry,
            lengths,
            resets,
            options=launch.options,
            out_dtype=launch.out_dtype,
            save=save,
        )
        outputs = _unless_stalled([result.stalled], (tuple(result.carry), result.y), scan, inputs)
        # The geometry depends on a shard's batch, and the tape's structure must not.
        stalled = result.stalled
        if stalled is None and pallas_kernels.may_stall(r.shape[-1], launch.options.highest, launch.options.device):
            stalled = jnp.zeros((len(x), x.shape[1 + launch.row_axis]), bool)
        return outputs, Tape(result.saved, stalled if save else None)

    def elsewhere() -> tuple[Outputs, Tape]:
        unread = jax.tree.map(lambda like: jnp.zeros(like.shape, like.dtype), jax.eval_shape(kernels)[1])
        return scan(inputs), unread

    return jax.lax.platform_dependent(cuda=kernels, default=elsewhere) if launch.portable else kernels()


def _backward(launch: Launch, arguments: tuple[Inputs, Array, Tape, Outputs], parts: int) -> Inputs:
    inputs, y, tape, cotangents = arguments
    x, w, r, _, carry, lengths, resets = inputs
    axes = (launch.input_axes, launch.output_axes), launch.gradient_axes
    scan = jax.vmap(map_parts(functools.partial(_scan_backward, launch), *axes, parts))

    def kernels() -> Inputs:
        dcarry, dy = cotangents
        (dx, dw, dr, db), dcarry, stalled = pallas_kernels.backward(
            w, r, x, carry, lengths, resets, y, tape.saved, dy, dcarry, options=launch.options, parts=parts
        )
        gradients = Inputs(dx, dw, dr, db, carry and dcarry, None, None)
        return _unless_stalled([tape.stalled, stalled], gradients, scan, (inputs, cotangents))

    return (
        jax.lax.platform_dependent(cuda=kernels, default=lambda: scan((inputs, cotangents)))
        if launch.portable
        else kernels()
    )


def _unless_stalled[A, T](flags: list[Array | None], results: T, scan: Callable[[A], T], arguments: A) -> T:
    """`results`, or `scan(arguments)` if any flag is set.

    It is a loop of one turn or none, over flat arrays: XLA would copy the results through a conditional,
    and give them whichever layout suits the scan.
    """
    stalled = [flag for flag in flags if flag is not None]
    if not stalled:
        return results

    def flatten(arrays: Arrays) -> Arrays:
        return jax.tree.map(jnp.ravel, arrays)

    def restore(flat: Arrays, shaped: Arrays) -> Arrays:
        return jax.tree.map(lambda array, like: array.reshape(like.shape), flat, shaped)

    def redo(state: tuple[Array, T]) -> tuple[Array, T]:
        flag, inside = jax.lax.optimization_barrier((state[0], given))  # or XLA starts on them before the loop
        return ~flag, flatten(scan(restore(inside, arguments)))

    given = flatten(arguments)
    _, flat = jax.lax.while_loop(lambda state: state[0], redo, (jnp.stack(stalled).any(), flatten(results)))
    return restore(flat, results)


def _scan_forward(launch: Launch, inputs: Inputs) -> Outputs:
    x, w, r, b, carry, lengths, resets = inputs
    return scan_layer(
        LayerWeights(w, r, b),
        launch.config,
        x,
        carry,
        lengths,
        resets,
        time_major=launch.options.time_major,
        highest=launch.options.highest,
        out_dtype=launch.out_dtype,
    )


def _scan_backward(launch: Launch, arguments: tuple[Inputs, Outputs]) -> Inputs:
    inputs, cotangents = arguments
    masks = {"lengths": inputs.lengths, "resets": inputs.resets}
    floats = inputs._replace(lengths=None, resets=None)
    return jax.vjp(lambda floats: _scan_forward(launch, floats._replace(**masks)), floats)[1](cotangents)[0]
