"""Launches a recurrence."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Shaped

from pallas_kernels import ptx
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import WARPGROUP, Ref
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.coordinates import Coordinates


class Needs[Shared](NamedTuple):
    """What a schedule asks for.

    Attributes:
        weights: The recurrent weights, as the schedule reads them.
        workspace: The rows and words of zeroed device memory in which a team meets, if it does.
        shared: For each of its arrays in shared memory, the words.
    """

    weights: Shaped[Array, "rows columns"]
    workspace: tuple[int, int] | None
    shared: Shared


class Memory[Shared](NamedTuple):
    """References to what a schedule asked for."""

    weights: Ref
    workspace: Ref
    shared: Shared


def launch[Inputs, Outputs](
    body: Callable[[Coordinates, Memory, Inputs, Outputs], None],
    layer: Layer,
    name: str,
    needs: Needs,
    inputs: Inputs,
    outputs: Outputs,
) -> tuple[Outputs, Bool[Array, "ensemble batch"] | None]:
    """Runs `body` in every block, on references to pytrees of matrices. Also says if a team that can stall did."""
    geometry, clustered = layer.geometry, layer.geometry.clustered
    workspace = needs.workspace and spin.workspace(layer.teams, *needs.workspace)
    operands, results = (needs.weights, workspace, inputs), (outputs, workspace)

    def kernel(*matrices: Ref) -> None:
        (weights, _, inputs), (outputs, workspace) = jax.tree.unflatten(
            jax.tree.structure((operands, results)), matrices
        )
        pl.run_scoped(
            lambda shared: body(Coordinates(layer), Memory(weights, workspace, shared), inputs, outputs),
            jax.tree.map(lambda words: plgpu.SMEM((words,), jnp.int32), needs.shared),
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
    types: list[Any] = [jax.ShapeDtypeStruct(like.shape, like.dtype) for like in jax.tree.leaves(results)]
    aliases = {} if workspace is None else {1: len(types) - 1}
    run = ptx.kernel_in_place(kernel, mesh, types, aliases, params, name)
    outputs, workspace = jax.tree.unflatten(jax.tree.structure(results), run(*jax.tree.leaves(operands)))
    if workspace is None:
        return outputs, None
    return outputs, jnp.broadcast_to(spin.stalled(workspace), (layer.ensemble, layer.batch))
