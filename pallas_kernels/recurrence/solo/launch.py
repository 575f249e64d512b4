"""Launches a block for each team, which takes the turns of all the team's blocks."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Memory, Work, run_blocks
from pallas_kernels.recurrence.stepwise.launch import kept_states, take_turn

WARNING = (
    "jax_lstm: a kernel gave up waiting for its other blocks, which takes 0.1 s or more, and its pass was redone "
    "slowly. The result is right. Other work on this GPU held the multiprocessors that the kernel needs: "
    "run one job at a time on it, or pass implementation='xla'. This is reported once for each kernel."
)


def launch_solo[Outputs](
    work: Work, name: str, outputs: Outputs, report: spin.Report | None = None
) -> tuple[Outputs, None]:
    """`launch`. With the `report` of another, it does nothing unless that one stalled."""
    body, layer, needs, inputs = work
    assert needs.workspace
    (r, first_step), (rows, words), blocks = needs.weights, needs.workspace, layer.geometry.blocks

    def kernel(operands: Any, results: Any) -> None:
        (r, inputs, report), (outputs, messages, states), team = operands, results, lax.axis_index("team")
        if report is not None:
            ptx.exit_warps(~spin.stalled(report))
            ptx.print_line(WARNING, ptx.is_first(ptx.thread_index() == 0))

        def run(number: Any, block: Any) -> None:
            coords = Coordinates(layer, index=team * blocks + block)
            loop = body(coords, Memory(r, messages, None), inputs, outputs)
            take_turn(coords, loop, states, number, first_step)

        def run_team(number: Any, _: None) -> None:
            lax.fori_loop(jnp.int32(0), jnp.int32(blocks), lambda block, _: run(number, block), None)
            ptx.sync_warp()

        lax.fori_loop(jnp.int32(0), jnp.int32(layer.steps + 1), run_team, None)

    results = outputs, jax.ShapeDtypeStruct((layer.teams * rows, words), jnp.float32), kept_states(layer)
    return run_blocks(kernel, layer, name, layer.teams, (r, inputs, report), results)[0], None
