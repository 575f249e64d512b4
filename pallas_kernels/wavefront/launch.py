"""Launches a row of stages, each of which reads what the one before it stores."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.indexing import divide, divide_up
from pallas_kernels.kernel import AnyRows, Kernel, bind, cluster_index, with_shared
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import WARP, Ref
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Body, Memory, Work
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.timeline import Step

CHUNK = 32  # the steps from one signal to the next. A signal and a wait each take about as long as a step
LEAD = 12  # the steps by which a stage reads ahead and its source stores behind, at most
_ENDED = 1 << 30  # more chunks than there can be


def launch_stages(stages: Sequence[tuple[Work, Any]], name: str) -> tuple[list[Any], spin.Report]:
    """Each stage is some work and the shapes of its outputs. Such a shape among the inputs stands for that output."""
    works, outputs = map(list, zip(*stages, strict=True))
    layer, geometry = works[0].layer, works[0].layer.geometry
    (inputs, tree), numbers = jax.tree.flatten([work.inputs for work in works]), list(map(id, jax.tree.leaves(outputs)))
    links = tuple(numbers.index(id(each)) if id(each) in numbers else None for each in inputs)
    inputs = [each if link is None else None for each, link in zip(inputs, links, strict=True)]

    bodies = tuple((work.body, work.needs.shared, work.table_words) for work in works)
    kernel = Kernel(
        name, bind(_kernel, bodies, tree, links), len(works) * layer.teams, geometry.threads, geometry.blocks
    )
    counters = spin.workspace(len(works) * layer.teams, geometry.blocks, geometry.threads // WARP)
    return layer.launch(kernel, ([work.needs.weights for work in works], AnyRows(inputs)), (AnyRows(outputs), counters))


def _kernel(bodies: Any, tree: Any, links: Sequence[int | None], layer: Layer, operands: Any, results: Any) -> None:
    """The stages come in order, so a team that waits for room is never one that a running team waits for."""
    (weights, given), (outputs, counters) = operands, results
    stored = jax.tree.leaves(outputs)
    inputs = tree.unflatten(each if link is None else stored[link] for each, link in zip(given, links, strict=True))
    stage, team = divide(cluster_index(), layer.teams)

    def run(number: int, body: Body, shared: Any) -> None:
        coords, memory = Coordinates(layer, index=team), Memory(weights[number], None, *shared[1:])
        progress = _Progress(coords, counters, shared[0], number, len(bodies))
        progress.await_chunk(0)
        loop = body(coords, memory, inputs[number], outputs[number])
        state, steps, lead = loop.begin(), loop.steps(), LEAD * (len(bodies) - 1 - number)

        def run_chunk(chunk: Step, state: Any) -> Any:
            pl.when(chunk > 0)(functools.partial(progress.begin_chunk, chunk))
            start, stop = jnp.where(chunk > 0, chunk * CHUNK + lead, 0), jnp.minimum((chunk + 1) * CHUNK + lead, steps)
            return lax.fori_loop(start, stop, loop.step, state)

        chunks = divide_up(jnp.maximum(steps - lead, 1), CHUNK)
        loop.end(steps, lax.fori_loop(jnp.int32(0), chunks, run_chunk, state))
        progress.signal(_ENDED)

    for number, (body, *words) in enumerate(bodies):
        own = functools.partial(with_shared, (layer.geometry.threads, *words), functools.partial(run, number, body))
        pl.when(stage == number)(own)


class _Progress:
    """Each warp counts its chunks. It reads only its own units, which one warp of the stage before has stored."""

    def __init__(self, coords: Coordinates, counters: Ref, budgets: Ref, stage: int, stages: int) -> None:
        self._coords, self._counters, self._stage, self._stages = coords, counters, stage, stages
        self._budget = spin.SpinBudget(coords, counters, budgets)

    def _row(self, coords: Coordinates, stage: int) -> Any:
        return (stage * coords.layer.teams + coords.team) * coords.layer.geometry.blocks + coords.block

    def begin_chunk(self, chunk: Step) -> None:
        self.signal(1)
        self.await_chunk(chunk)

    def signal(self, chunks: int) -> None:
        if self._stage < self._stages - 1:
            coords = self._coords.again()
            ptx.signal(self._counters, self._row(coords, self._stage), coords.warp, coords.lane == 0, chunks)

    def await_chunk(self, chunk: Step | int) -> None:
        if self._stage > 0:
            coords = self._coords.again()
            place = self._counters, self._row(coords, self._stage - 1), Warp(coords).group
            self._budget.give_up_if(ptx.await_count(*place, chunk + 1, self._budget.tries()))
