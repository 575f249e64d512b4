"""The roles that run no cell: the producer fills the ring, and the multiplier empties it."""

from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.geometry import GROUP
from pallas_kernels.indexing import divide
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.ptx.batches import Batch, Product
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.specialized.sizes import COUNTERS, LINE, PIECE, Sizes
from pallas_kernels.recurrence.spin import SpinBudget
from pallas_kernels.timeline import Step


class Shared(NamedTuple):
    """Each stage of the `ring` has two `barriers`: for its arrival, and for the end of its products."""

    weights: Ref
    ring: Ref
    barriers: Ref
    sums: Ref
    spin_budgets: Ref


def workspace_row(coords: Coordinates, sizes: Sizes, microbatch: Any) -> Any:
    return coords.team_in_launch * sizes.geometry.microbatches + microbatch


def message_column(sizes: Sizes, step: Step, block: Any) -> Any:
    """Steps alternate between two buffers. They follow the `COUNTERS`."""
    return COUNTERS + ((step & 1) * sizes.geometry.blocks + block) * sizes.message_words


def produce(coords: Coordinates, sizes: Sizes, workspace: Ref, shared: Shared, turns: Step) -> None:
    """For one warp."""
    budget, leads = SpinBudget(coords, workspace, shared.spin_budgets), coords.lane == 0
    first = divide(coords.block, sizes.messages)[0] * sizes.messages

    def take_turn(turn: Step, _: None) -> None:
        step, microbatch = divide(turn, sizes.geometry.microbatches)
        row, signals = workspace_row(coords, sizes, microbatch), (step + 1) * sizes.geometry.blocks
        budget.give_up_if(ptx.await_count(workspace, row, coords.pair * LINE, signals, budget.tries()))
        ptx.show_to_tma()
        column, stage_words = message_column(sizes, step, first), sizes.stage_messages * sizes.message_words
        for load, messages in enumerate(batched(range(sizes.messages), sizes.stage_messages)):
            (stage, parity), words = sizes.place(turn, load), len(messages) * sizes.message_words
            ptx.await_phase(shared.barriers, 4 * stage + 2, parity ^ 1)
            ptx.expect_words(shared.barriers, 4 * stage, words, leads)
            source = workspace, row, ptx.Offset(column, load * stage_words)
            ptx.copy_bulk(*source, shared.ring, stage * stage_words, words, shared.barriers, 4 * stage, leads)

    lax.fori_loop(jnp.int32(0), turns, take_turn, None)


def multiply(
    coords: Coordinates,
    sizes: Sizes,
    weights: Ref,
    shared: Shared,
    turns: Step,
    await_taken: Callable[[], None],
    deliver: Callable[[Step, Sequence[Lanes]], None],
) -> None:
    """For each turn, `deliver` gets the sums: for each batch tile, two rows of one sequence and the next."""
    in_registers, warp = _load_weights(coords, sizes, weights), coords.warp & 3
    scales = sizes.shared_fragments * sizes.accumulators * PIECE

    def take_turn(turn: Step, _: None) -> None:
        batches = list(_batches(sizes, in_registers, turn))
        sums = ptx.wgmma_batches(batches, sizes.geometry.tiles, *shared[:3], coords.lane)
        await_taken()
        inv_scales = ptx.load_shared(shared.weights, 2 * GROUP * warp + coords.row, [scales, scales + GROUP])
        deliver(turn, [tile[n] * inv_scales[n // 2] for tile in batched(sums, 4) for n in (0, 2, 1, 3)])

    lax.fori_loop(jnp.int32(0), turns, take_turn, None)


def has_rows(coords: Coordinates, sizes: Sizes) -> Lanes | None:
    """Whether the weights reach the 16 rows of the multiplier's warp, unless they reach all."""
    return None if sizes.accumulators == 8 else coords.warp & 3 < sizes.accumulators // 2


def _load_weights(coords: Coordinates, sizes: Sizes, weights: Ref) -> list[Sequence[Lanes]]:
    """A left operand for each 16 of the contraction."""
    row, warp = coords.weight_set * sizes.geometry.blocks + coords.block, coords.warp & 3
    first = (sizes.shared_fragments * PIECE + GROUP) * sizes.accumulators + 2 * PIECE * warp + coords.lane
    fragments = range(0, sizes.register_fragments * sizes.accumulators * PIECE, sizes.accumulators * PIECE)
    offsets = [start + k + rows for start in fragments for k in range(0, PIECE, LINE) for rows in (0, PIECE)]
    return list(batched(ptx.load(weights, row, first, offsets, when=has_rows(coords, sizes)), 4))


def _batches(sizes: Sizes, in_registers: Sequence[Sequence[Lanes]], turn: Step) -> Iterator[Batch]:
    """Forward, a batch is all that a stage has. Backward, it ends where the scales change."""
    halves, tiles = sizes.message_matrices // 2, sizes.geometry.tiles

    def product(message: int, half: int, start: int) -> Product:
        fragment, second = divmod(k := message * halves + half, 2)
        left: Any = fragment * sizes.accumulators * PIECE + second * (PIECE // 2)
        if fragment >= sizes.shared_fragments:
            left = in_registers[k - 2 * sizes.shared_fragments]
        return Product(left, start + 2 * half * tiles * LINE)

    for load, messages in enumerate(batched(range(sizes.messages), sizes.stage_messages)):
        (stage, parity), batches = sizes.place(turn, load), []
        for n, message in enumerate(messages, stage * sizes.stage_messages):
            start = n * sizes.message_words
            products = [product(message, half, start) for half in range(halves)]
            batches.append(Batch(products, scales=start + sizes.operand_words if sizes.backward else None))
        if not sizes.backward:
            batches = [Batch([each for batch in batches for each in batch.products])]
        batches[0] = batches[0]._replace(awaits=(4 * stage, parity))
        batches[-1] = batches[-1]._replace(frees=4 * stage + 2)
        yield from batches
