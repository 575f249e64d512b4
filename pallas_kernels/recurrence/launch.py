"""Launches a recurrence whose teams run from the first step to the last."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.kernel import AnyRows, Kernel, bind, with_shared
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Ref
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.timeline import Step


class Needs[Shared](NamedTuple):
    """What a schedule asks for.

    Attributes:
        weights: The recurrent weights, as the schedule or its launcher reads them.
        workspace: The rows and words of zeroed device memory in which a team meets, if it does.
        shared: For each of its arrays in shared memory, the words.
    """

    weights: Any
    workspace: tuple[int, int] | None
    shared: Shared


class Memory[Shared](NamedTuple):
    """References to what a schedule asked for, and to any `table` of `Constants` in shared memory."""

    weights: Ref
    workspace: Ref
    shared: Shared
    table: Ref = None


class Loop[State](NamedTuple):
    """A thread's part of a recurrence. Its state is a pytree of `Lanes`, and `steps` are those of its team."""

    begin: Callable[[], State]
    steps: Callable[[], Step]
    step: Callable[[Step, State], State]
    end: Callable[[Step, State], None]


class WorksAhead(Protocol):
    next: Any
    """What a step leaves for the one after it."""


def carry_ahead(loop: Loop, worker: WorksAhead, first: Any) -> Loop:
    """The loop, with the worker's `next` in its state."""

    def run_step(step: Step, state: tuple[Any, Any]) -> tuple[Any, Any]:
        others, worker.next = state
        return loop.step(step, others), worker.next

    return Loop(lambda: (loop.begin(), first), loop.steps, run_step, lambda steps, state: loop.end(steps, state[0]))


type Body[Inputs, Outputs] = Callable[[Coordinates, Memory, Inputs, Outputs], Loop]


class Work(NamedTuple):
    """A pass on one geometry. Its `body`, made by `bind`, gets references to the `inputs`: a pytree of matrices."""

    body: Body
    layer: Layer
    needs: Needs
    inputs: Any
    table_words: int | None = None


def launch[Outputs](work: Work, name: str, outputs: Outputs) -> tuple[Outputs, spin.Report | None]:
    """Runs a loop in every block. A team that can stall also reports whether it did."""
    run, teams = functools.partial(_launch, work, name), _teams_per_launch(work.layer, work.needs)
    if teams == work.layer.teams:
        return run(outputs, teams, None)

    def next_teams(number: Array, state: tuple[Outputs, spin.Report]) -> tuple[Outputs, spin.Report]:
        outputs, report = run(state[0], teams, (number * teams)[None])
        return outputs, state[1] | report[-1:, :1]

    empty = jax.tree.map(lambda like: lax.empty(like.shape, like.dtype), outputs)
    launches = jnp.int32(pl.cdiv(work.layer.teams, teams))
    return lax.fori_loop(jnp.int32(0), launches, next_teams, (empty, jnp.zeros((1, 1), jnp.int32)))


def _teams_per_launch(layer: Layer, needs: Needs) -> int:
    """As many waves of resident teams as keep their workspace within the L2 cache, so that it does not grow."""
    if needs.workspace is None:
        return layer.teams
    device = layer.options.device
    resident = max(1, device.multiprocessors // layer.geometry.blocks)
    return min(layer.teams, resident * max(1, device.l2_bytes // (4 * resident * math.prod(needs.workspace))))


def _launch(work: Work, name: str, outputs: Any, teams: int, first_team: Int[Array, "1"] | None) -> tuple[Any, Any]:
    """Runs some teams. From a `first_team` on, they write into the `outputs` that earlier ones left."""
    body, layer, needs, inputs, table_words = work
    workspace, geometry = needs.workspace and spin.workspace(teams, *needs.workspace), layer.geometry
    clusters, blocks = (teams, geometry.blocks) if geometry.clustered else (teams * geometry.blocks, 1)
    kernel = Kernel(name, bind(_kernel, body, (needs.shared, table_words)), clusters, geometry.threads, blocks)
    return layer.launch(kernel, (needs.weights, AnyRows(inputs), first_team), (AnyRows(outputs), workspace))


def _kernel(body: Body, shared_words: Any, layer: Layer, operands: Any, results: Any) -> None:
    (weights, inputs, first_team), (outputs, workspace) = operands, results

    def run(shared: Any) -> None:
        coords = Coordinates(layer, None if first_team is None else first_team[0])
        if first_team is not None:
            ptx.exit_warps(coords.team >= layer.teams)
        loop = body(coords, Memory(weights, workspace, *shared), inputs, outputs)
        state, steps = loop.begin(), loop.steps()
        loop.end(steps, lax.fori_loop(jnp.int32(0), steps, loop.step, state))

    with_shared(shared_words, run)
