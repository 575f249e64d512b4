"""Which implementation runs a layer, and why."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels
from jax_lstm._core.arguments import Implementation
from jax_lstm._core.cells import cell_arrays, cell_of
from jax_lstm._core.config import Config
from jax_lstm._core.padding import padded_layers
from jax_lstm._core.proj_size import projected_layer
from jax_lstm._core.refusals import SYMBOLIC, cannot_run, warn_once
from jax_lstm._core.regularizers import NO_REGULARIZERS, Regularizers
from jax_lstm._core.scan import scan_layer
from jax_lstm._core.weights import Carry, LayerWeights
from jax_lstm._transforms import Launch, fused_layer
from jax_lstm._transforms.launch import Handover
from pallas_kernels import Arguments

# Up to this many steps, loading the weights on chip costs more than keeping them there saves.
FEW_STEPS = 2
LARGE_BATCH = "it is the faster for a step of several rounds with so many sequences"
KERNEL_DTYPES = (jnp.float32, jnp.bfloat16, jnp.float16)
SCOPE = "jax_lstm "


class _Choice:
    @property
    def layers_at_once(self) -> int:
        return 1

    @property
    def scope(self) -> str:
        """The name scope to run under, which is how `explain` and `fuse` find a choice in a jaxpr."""
        return f"{SCOPE}{self}"


@dataclasses.dataclass(frozen=True)
class Scan(_Choice):
    """The choice of the scan path. It `warns` when a GPU was to run the call and the kernels cannot."""

    time_major: bool
    highest: bool
    reason: str
    warns: bool = False

    def __str__(self) -> str:
        return f"xla: lax.scan, because {self.reason}"


@dataclasses.dataclass(frozen=True)
class Kernels(_Choice):
    """The choice of the kernels. A `portable` call becomes a scan if it is compiled for a device other than a GPU.

    A single step has no recurrence, and so no geometry.
    """

    options: pallas_kernels.Options
    geometry: pallas_kernels.Geometry | None
    portable: bool
    wavefront: pallas_kernels.Wavefront | None = None

    @property
    def layers_at_once(self) -> int:
        return self.wavefront.layers if self.wavefront else 1

    @property
    def time_major(self) -> bool:
        return self.options.time_major

    def __str__(self) -> str:
        single_step = "one product for the single step, with the cell as its epilogue"
        return f"mosaic: {self.wavefront or self.geometry or single_step}"


type Choice = Scan | Kernels


def choose(
    config: Config,
    x: Float[Array, "batch time input"],
    *,
    time_major: bool,
    highest: bool,
    implementation: Implementation,
    weights_dtype: DTypeLike,
    regularizers: Regularizers = NO_REGULARIZERS,
) -> Choice:
    """Decides from shapes, dtypes and the device how the layers of a stack run, for an input that is not empty."""
    scan = functools.partial(Scan, time_major, highest)
    steps, batch = x.shape[:2] if time_major else x.shape[1::-1]
    gpus, cell = gpus_of(x), regularizers.cell(config)
    is_plain = not regularizers and not cell.rounds
    single_step = implementation is None and steps == 1 and is_plain and _single_step_pays(config, batch)
    if reason := scan_preferred(gpus, None if single_step else steps, implementation):
        return scan(reason)

    options = options_for(gpus, cell, config.hidden_size, config.reverse, time_major, highest)
    options = _dtype_refusal(x.dtype, weights_dtype) or options
    if any(map(jax.export.is_symbolic_dim, (steps, batch))):
        options = SYMBOLIC
    if not isinstance(options, str):
        if implementation is None and not pallas_kernels.pays(config.hidden_size, batch, config.directions, options):
            return scan(LARGE_BATCH)
        geometry = None if single_step else pallas_kernels.plan(config.hidden_size, batch, config.directions, options)
        wavefront = None
        if is_plain and config.state_sizes[-1] == config.hidden_size:
            wavefront = pallas_kernels.plan_stack(config.hidden_size, batch, config.num_layers, steps, options)
        return Kernels(options, geometry, implementation is None, wavefront)
    if implementation is None:
        return scan(options, warns=not single_step)
    raise cannot_run(options)


def scan_preferred(gpus: list[jax.Device], steps: int | None, implementation: Implementation) -> str | None:
    """Why `lax.scan` is to run a call whatever its cell, if it is. Without `steps`, their number is no reason."""
    if implementation is not None:
        return 'implementation="xla" asks for it' if implementation == "xla" else None
    if not gpus:
        return "the call does not run on a GPU"
    if steps is not None and not jax.export.is_symbolic_dim(steps) and steps <= FEW_STEPS:
        return f"it is the faster for {FEW_STEPS} steps or fewer at these sizes"
    return None


def options_for(
    gpus: list[jax.Device],
    cell: pallas_kernels.Cell,
    hidden: int,
    reverse: tuple[bool, ...],
    time_major: bool,
    highest: bool,
) -> pallas_kernels.Options | str:
    """The kernels' options, or why they cannot run this cell on these GPUs."""
    device = pallas_kernels.device.read(gpus)
    if isinstance(device, str):
        return device
    options = pallas_kernels.Options(reverse, time_major, highest, device, cell)
    return pallas_kernels.refusal(hidden, options) or options


def run_layers(
    choice: Choice,
    layers: Sequence[LayerWeights],
    config: Config,
    x: Float[Array, "batch time input"],
    carry: Carry | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "batch time"] | None,
    *,
    out_dtype: DTypeLike,
    handed: Handover,
    next_layer: LayerWeights | None,
    regularizers: Regularizers,
) -> tuple[Carry, Float[Array, "batch time output"], Handover]:
    """Runs one layer in all its directions, or the layers of a wavefront, as `choice` says.

    If it feeds a `next_layer`, with nothing in between, it may also return what that layer should be `handed`.
    """
    arrays = (cell_arrays(config, layer) for layer in layers)
    arguments = Arguments.of_layers(
        [Arguments(x, weights, None, operands, seq_lengths, resets) for weights, operands in arrays]
    )
    arguments, layer, out_dtype = arguments._replace(carry=carry), layers[0], jnp.dtype(out_dtype)
    if not regularizers:
        return _run(choice, config, cell_of(config), arguments, layer.proj, out_dtype, handed, next_layer)
    arguments = regularizers.arguments(config, arguments, layer.proj, choice.time_major)
    carry, y, _ = _run(choice, config, regularizers.cell(config), arguments, None, out_dtype, None, None)
    return *regularizers.results(config, carry, y), None


def _run(
    choice: Choice,
    config: Config,
    cell: pallas_kernels.Cell,
    arguments: Arguments,
    proj: Float[Array, "directions h hidden"] | None,
    out_dtype: DTypeLike,
    handed: Handover,
    next_layer: LayerWeights | None,
) -> tuple[Carry, Float[Array, "batch time output"], Handover]:
    if isinstance(choice, Scan):
        if choice.warns:
            warn_once(choice.reason)
        layout: dict[str, Any] = {"reverse": config.reverse, "time_major": choice.time_major, "out_dtype": out_dtype}
        carry, (y,) = scan_layer(arguments, proj, cell=cell, highest=choice.highest, **layout)
        return carry, y, None
    launch = Launch(choice.options, out_dtype, choice.portable, single_step=choice.geometry is None)
    with jax.disable_jit(False):  # or every call would compile the kernels anew
        if proj is not None:
            carry, (y,) = projected_layer(arguments, proj, launch=launch)
            return carry, y, None
        if arguments.weights.above and choice.wavefront and choice.wavefront.hidden > config.hidden_size:
            carry, (y,) = padded_layers(arguments, units=choice.wavefront.hidden, launch=launch)
            return carry, y, None
        hands_over = not launch.single_step and pallas_kernels.Handover.is_possible(config.hidden_size, choice.options)
        next_w = next_layer.w if next_layer and hands_over else None
        (carry, (y,)), handover = fused_layer(arguments, handed, next_w, launch=launch)
    return carry, y, handover


def refuse(reason: str, x: object, implementation: Implementation) -> None:
    """For a recurrence that never becomes a `lax.scan`: the error or the warning that `implementation` asks for."""
    if implementation == "mosaic":
        raise cannot_run(reason)
    if implementation is None and gpus_of(x):
        warn_once(reason)


def gpus_of(x: object) -> list[jax.Device]:
    """The GPUs that may run a call on `x`: those that hold it, or any of this process's if it is being traced."""
    if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
        devices: list[Any] = list(x.sharding.addressable_devices)
    else:
        devices = jax.local_devices()
    return [device for device in devices if device.platform == "gpu"]


def _single_step_pays(config: Config, batch: int) -> bool:
    """A projection would have to be folded into the weights at every step."""
    if jax.export.is_symbolic_dim(batch) or config.state_sizes[-1] != config.hidden_size:
        return False
    return pallas_kernels.single_step.pays(config.hidden_size, batch)


def _dtype_refusal(input_dtype: DTypeLike, weights_dtype: DTypeLike) -> str | None:
    for name, dtype in (("the input is", input_dtype), ("the weights are", weights_dtype)):
        if jnp.dtype(dtype) not in KERNEL_DTYPES:
            return f"the kernels take float32, bfloat16 and float16, and {name} {jnp.dtype(dtype)}"
    return None
