"""Launches a sweep, and after a wide team's the redo that a stall needs."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool, Float

from pallas_kernels import ptx
from pallas_kernels.indexing import divide
from pallas_kernels.kernel import AnyRows, Kernel, bind, cluster_index, with_shared
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import splat
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Body, Memory, Work, launch
from pallas_kernels.recurrence.stepwise.launch import KeptState
from pallas_kernels.rounds import loop
from pallas_kernels.rounds.exchange import EXCHANGES, WithoutWaiting
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.products import padded_weights
from pallas_kernels.rounds.streams import Inputs, Outputs
from pallas_kernels.rounds.sweep import Sweep
from pallas_kernels.timeline import Step


def launch_sweep(
    sweep: Sweep,
    backward: bool,
    layer: Layer,
    r: Float[Array, "ensemble directions rows hidden"],
    inputs: Inputs,
    outputs: Outputs,
) -> tuple[Outputs, Bool[Array, ""]]:
    """The outputs, and whether a team stalled."""
    geometry, name = layer.geometry, "lstm_rounds_backward" if backward else "lstm_rounds_forward"
    assert isinstance(geometry, RoundsGeometry)
    blocks = r.reshape(layer.ensemble * layer.directions, -1, layer.hidden, layer.hidden)
    needs = loop.needs(sweep, geometry, padded_weights(blocks.mT if backward else blocks, geometry))
    body = bind(loop.sweep_loop, sweep, backward)
    outputs, report = launch(Work(bind(body, EXCHANGES[geometry.kind]), layer, needs, inputs), name, outputs)
    if report is None:
        return outputs, jnp.bool(False)
    work = Work(bind(body, WithoutWaiting), layer, needs, inputs)
    return _redo(sweep, work, f"{name}_redo", report, outputs), spin.stalled(report)


def _redo(sweep: Sweep, work: Work, name: str, report: spin.Report, outputs: Outputs) -> Outputs:
    """One block takes the turns of all of a team's, so it waits for nobody. It ends at once unless there was a stall.

    A turn is a whole step of one block. Each time that all have had one, another round's messages are right. So a
    step is run once more than it has rounds, and only its last state is kept.
    """
    body, layer, needs, inputs, _ = work
    assert needs.workspace
    (rows, words), threads = needs.workspace, layer.geometry.threads
    kernel = Kernel(name, bind(_redo_kernel, body, needs.shared, len(sweep.rounds) + 1), layer.teams, threads)
    workspace = jax.ShapeDtypeStruct((layer.teams * rows + 1, words), jnp.int32)
    states = jax.ShapeDtypeStruct((layer.teams * layer.geometry.blocks, sweep.held * threads), jnp.float32)
    return layer.launch(kernel, (needs.weights, AnyRows(inputs), report), (AnyRows(outputs), workspace, states))[0]


def _redo_kernel(body: Body, shared_words: Any, runs: int, layer: Layer, operands: Any, results: Any) -> None:
    (weights, inputs, report), (outputs, workspace, states), blocks = operands, results, layer.geometry.blocks
    ptx.exit_warps(splat(~spin.stalled(report), jnp.bool))

    def take_turn(shared: Any, number: Step, block: Step) -> None:
        coords = Coordinates(layer, index=cluster_index() * blocks + block)
        own = body(coords, Memory(weights, workspace, shared), inputs, outputs)
        kept, (step, run) = KeptState(coords, states, jax.eval_shape(own.begin)), divide(number, runs)
        pl.when(number == 0)(lambda: kept.store(own.begin()))

        @pl.when(step < own.steps())
        def _() -> None:
            state = own.step(step, kept.load())
            pl.when(run == runs - 1)(lambda: kept.store(state))

        pl.when(number == own.steps() * runs)(lambda: own.end(step, kept.load()))
        ptx.sync_block()

    def take_turns(shared: Any) -> None:
        count = (layer.steps * runs + 1) * blocks
        lax.fori_loop(jnp.int32(0), count, lambda turn, _: take_turn(shared, *divide(turn, blocks)), None)

    with_shared(shared_words, take_turns)
