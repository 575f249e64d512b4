"""Launches a cluster for every eight sequences. It takes the turns of all blocks, in all directions.

The hardware runs a cluster's blocks together, so a redo cannot stall. Without clusters, one block takes all turns.
"""

import abc
import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.device import PORTABLE_CLUSTER
from pallas_kernels.geometry import BATCH_TILE
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import AnyRows, Kernel, bind, block_in_cluster, cluster_index, with_shared
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import WARP, Lanes, Ref, splat
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Body, Memory, Work
from pallas_kernels.recurrence.stepwise.launch import kept_states, take_turn
from pallas_kernels.timeline import Step


class Place(NamedTuple):
    """A thread's member and `part` of the batch, and its block's `rank` among the cluster's."""

    layer: Layer
    member: Lanes
    part: Lanes
    rank: Any
    ranks: int
    warp: Lanes
    lane: Lanes

    @property
    def sequence(self) -> Lanes:
        """The one that the warp looks after between the turns."""
        return self.part * BATCH_TILE + self.warp

    def team(self, direction: Any) -> Any:
        return (self.member * self.layer.directions + direction) * self.layer.geometry.teams(
            self.layer.batch
        ) + self.part

    def load_flag(self, flags: Ref) -> Lanes:
        """That of the warp's sequence."""
        return ptx.load(flags, self.member, self.sequence, when=self.sequence < self.layer.batch)[0] != 0

    def store_flag(self, flags: Ref, flag: Lanes) -> None:
        leads = (self.sequence < self.layer.batch) & (self.rank == 0) & (self.lane == 0)
        ptx.store(flags, self.member, self.sequence, [jnp.where(flag, splat(1, jnp.int32), 0)], leads)

    def share_out(self, count: int, run: Any) -> None:
        """Runs the block's share of so many numbers."""
        own = divide(count - self.rank + self.ranks - 1, self.ranks)[0]
        lax.fori_loop(jnp.int32(0), own, lambda n, _: run(n * self.ranks + self.rank), None)


class Redo(abc.ABC):
    """A pass's work around its turns. `inputs` and `out` are references to what it needs besides the recurrence's."""

    def __init__(self, place: Place, inputs: Any, out: Any, recurrence_out: Any) -> None:
        self.place, self.layer, self.inputs, self.out = place, place.layer, inputs, out
        self.recurrence_out = recurrence_out

    @abc.abstractmethod
    def choose(self, stalled: Lanes, shared: Ref) -> Lanes:
        """Whether to redo the warp's sequence. `shared` has four words for each warp."""

    @abc.abstractmethod
    def between_turns(self, chosen: Lanes, number: Step, messages: Ref) -> None:
        """After all blocks have had so many turns, and one more. `chosen` has a bit for each sequence."""

    def finish(self, chosen: Lanes) -> None:  # noqa: B027
        """After the last turn."""


def launch_redo[Outputs](
    work: Work, make: type[Redo], name: str, report: spin.Report | None, inputs: Any, outputs: Outputs
) -> Outputs:
    """`outputs` is a pair: the recurrence's, as the pass left them, and those of the `Redo`. Its own `inputs`
    are marked where they have `AnyRows`.
    """
    body, layer, needs, _, _ = work
    assert needs.workspace
    (weights, first_step), (rows, words), device = needs.weights, needs.workspace, layer.options.device
    clusters, turns = layer.teams // layer.directions, layer.directions * layer.geometry.blocks
    most = min(device.max_cluster, PORTABLE_CLUSTER, pl.next_power_of_2(turns), device.multiprocessors // clusters)
    ranks = 1 << max(0, most.bit_length() - 1)
    kernel = Kernel(name, bind(_kernel, body, make, first_step, ranks), clusters, layer.geometry.threads, ranks)
    results = AnyRows(outputs), jax.ShapeDtypeStruct((layer.teams * rows, words), jnp.float32), kept_states(layer)
    return layer.launch(kernel, (weights, AnyRows(work.inputs), inputs, report), results)[0]


def _kernel(
    body: Body, make: type[Redo], first_step: int, ranks: int, layer: Layer, operands: Any, results: Any
) -> None:
    (weights, recurrence_inputs, inputs, report), ((recurrence_out, out), messages, states) = operands, results
    member, part = divide(cluster_index(), layer.geometry.teams(layer.batch))
    rank, blocks = block_in_cluster() if ranks > 1 else jnp.int32(0), layer.geometry.blocks
    place = Place(layer, member, part, rank, ranks, *divide(ptx.thread_index(), WARP))
    redo = make(place, inputs, out, recurrence_out)

    def run(shared: Any) -> None:
        (evidence, votes), stalled = shared, splat(False if report is None else spin.stalled(report), jnp.bool)
        vote = redo.choose(stalled, evidence) & (place.sequence < layer.batch)
        bit = jnp.where(vote, splat(1, jnp.int32) << place.warp, 0)
        ptx.store_shared(votes, place.warp, [bit], when=place.lane == 0)
        ptx.sync_block()
        chosen = functools.reduce(operator.or_, ptx.load_shared(votes, 0 * place.lane, range(BATCH_TILE), 1, jnp.int32))
        ptx.exit_warps(chosen == 0)

        def run_turn(number: Step, turn: Any) -> None:
            direction, block = divide(turn, blocks)
            coords = Coordinates(layer, index=place.team(direction) * blocks + block, chosen=chosen)
            loop = body(coords, Memory(weights, messages, None), recurrence_inputs, recurrence_out)
            take_turn(coords, loop, states, number, first_step)

        def run_turns(number: Step, _: None) -> None:
            place.share_out(layer.directions * blocks, functools.partial(run_turn, number))
            ptx.sync_cluster() if ranks > 1 else ptx.sync_block()
            redo.between_turns(chosen, number, messages)

        lax.fori_loop(jnp.int32(0), jnp.int32(layer.steps + 1), run_turns, None)
        redo.finish(chosen)

    with_shared((4 * BATCH_TILE, BATCH_TILE), run)
