"""Launches a recurrence, and tells each thread which cells are its own."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels import ptx
from pallas_kernels.assembly import WARP, WARPGROUP, Lanes, kernel_in_place
from pallas_kernels.geometry import GATES, GROUP, TILE, Geometry, Options, RegisterGeometry, whole_groups


@dataclasses.dataclass(frozen=True)
class Layer:
    """The sizes of one launch. A member is one set of weights of an ensemble."""

    members: int
    batch: int
    steps: int
    hidden: int
    options: Options
    geometry: Geometry

    @property
    def directions(self) -> int:
        return len(self.options.reverse)

    @property
    def stored_hidden(self) -> int:
        """The hidden size in arrays that only the kernels read."""
        return whole_groups(self.hidden)

    @property
    def teams(self) -> int:
        return self.members * self.directions * self.geometry.teams(self.batch)

    @property
    def sequence_shape(self) -> tuple[int, int, int]:
        """The leading axes of an array with a row for each step of each sequence."""
        return (
            (self.members, self.steps, self.batch)
            if self.options.time_major
            else (self.members, self.batch, self.steps)
        )

    @property
    def carry_shape(self) -> tuple[int, int, int, int]:
        return self.members, self.directions, self.batch, self.hidden

    def per_step(self, columns: int, dtype: Any) -> jax.ShapeDtypeStruct:
        """A matrix with a row for each step, and `columns` for each direction."""
        return jax.ShapeDtypeStruct((self.members * self.batch * self.steps, self.directions * columns), dtype)

    def per_sequence(self) -> jax.ShapeDtypeStruct:
        """A matrix with a row for each direction of each sequence."""
        return jax.ShapeDtypeStruct((self.members * self.directions * self.batch, self.hidden), jnp.float32)

    def pad_weights(self, r: Float[Array, "members directions gates hidden"]) -> Float[Array, "rows padded"]:
        """The recurrent weights as a matrix, with zeros for the units that fill up the team."""
        extra = (0, self.geometry.hidden - self.hidden)
        padded = jnp.pad(r.reshape(-1, self.hidden, self.hidden), ((0, 0), extra, extra))
        return padded.reshape(-1, self.geometry.hidden)


def divide(value: Any, divisor: int) -> tuple[Any, Any]:
    """`divmod` of a value that is not negative, which needs no correction for the sign."""
    return lax.div(value, jnp.int32(divisor)), lax.rem(value, jnp.int32(divisor))


class Place:
    """Where a thread stands in its team, and its team in the layer."""

    def __init__(self, layer: Layer) -> None:
        geometry = layer.geometry
        self.layer = layer
        self.team: Int[Array, ""]
        self.block: Int[Array, ""]
        self.team, self.block = divide(lax.axis_index("team"), 1 if geometry.clustered else geometry.blocks)
        if geometry.clustered:
            self.block = lax.axis_index("block")
        self.weight_set, self.part = divide(self.team, geometry.teams(layer.batch))  # `part` of the batch
        self.member, self.direction = divide(self.weight_set, layer.directions)

        self.thread = ptx.thread_index()
        self.warp, self.lane = divide(self.thread, WARP)
        self.row, self.pair = divide(self.lane, 4)  # in a product: the thread's row, and its pair of columns


class Seat(Place):
    """A place in a team whose weights are in registers, with the warp's share of them."""

    def __init__(self, layer: Layer) -> None:
        super().__init__(layer)
        assert isinstance(layer.geometry, RegisterGeometry)
        self.geometry = geometry = layer.geometry
        self.slice, self.group = divide(self.warp, geometry.groups)
        self.twin, self.tile = divide(self.slice, geometry.tiles)
        self.first_unit = self.block * geometry.units + self.group * GROUP  # of the warp

    def sequence(self, stream: int, in_tile: Lanes) -> Lanes:
        """The team's number for the sequence in a column of the warp's tile."""
        column = (stream * self.geometry.tiles + self.tile) * TILE + in_tile
        return column if self.geometry.cells == 2 else column >> 1

    def weight_row(self, unit: Lanes) -> Lanes:
        """The row of a unit's first gate in `Layer.pad_weights`."""
        return self.weight_set * (GATES * self.geometry.hidden) + unit


def launch(
    body: Callable[[Layer, Mapping[str, Any]], None],
    layer: Layer,
    name: str,
    inputs: Mapping[str, Any],
    outputs: Mapping[str, Any],
    shared: Mapping[str, int],
) -> dict[str, Array]:
    """Runs `body` in every block, with references to the named matrices and to `shared` words of memory.

    The input `mail`, if there is one, is an output too.
    """
    geometry, clustered = layer.geometry, layer.geometry.clustered
    if "mail" in inputs:
        outputs = {**outputs, "mail": inputs["mail"]}
    names = [*inputs, *outputs, *shared]

    def kernel(*matrices: Any) -> None:
        pl.run_scoped(
            lambda *scratch: body(layer, dict(zip(names, matrices + scratch, strict=True))),
            *(plgpu.SMEM((words,), jnp.int32) for words in shared.values()),
            collective_axes="warpgroup",
        )

    mesh = plgpu.Mesh(
        grid=(layer.teams * (1 if clustered else geometry.blocks),),
        grid_names=("team",),
        cluster=(geometry.blocks,) if clustered else (),
        cluster_names=("block",) if clustered else (),
        num_threads=geometry.threads // WARPGROUP,
        thread_name="warpgroup",
    )
    params = plgpu.CompilerParams(
        approx_math=not layer.options.highest,
        unsafe_no_auto_barriers=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    types = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in outputs.values()]
    aliases = {names.index(name): index for index, name in enumerate(outputs) if name in inputs}
    run = kernel_in_place(kernel, mesh, types, aliases, params, name)
    return dict(zip(outputs, run(*inputs.values()), strict=True))
