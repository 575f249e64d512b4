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
from pallas_kernels.recurrence.specialized.sizes import LINE, PIECE, Sizes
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
    """A row starts with a line for the count of the blocks' signals. Steps alternate between two buffers."""
    return LINE + ((step & 1) * sizes.geometry.blocks + block) * sizes.message_words


def produce(coords: Coordinates, sizes: Sizes, workspace: Ref, shared: Shared, turns: Step) -> None:
    budget, leads = SpinBudget(coords, workspace, shared.spin_budgets), coords.lane == 0
    first = divide(coords.block, sizes.messages)[0] * sizes.messages
    sharing = sizes.geometry.cluster

    def take_turn(turn: Step, _: None) -> None:
        step, microbatch = divide(turn, sizes.geometry.microbatches)
        row, signals = workspace_row(coords, sizes, microbatch), (step + 1) * sizes.geometry.blocks
        budget.give_up_if(ptx.await_count(workspace, row, 0, signals, budget.tries()))
        ptx.show_to_tma()
        column, stage_words = message_column(sizes, step, first), sizes.stage_messages * sizes.message_words
        for load, messages in enumerate(batched(range(sizes.messages), sizes.stage_messages)):
            (stage, parity), words = sizes.place(turn, load), len(messages) * sizes.message_words
            ptx.await_phase(shared.barriers, 4 * stage + 2, parity ^ 1)
            ptx.expect_words(shared.barriers, 4 * stage, words, leads)
            own = (coords.block & 1) * (words // 2) if sharing > 1 else 0
            source = workspace, row, ptx.Offset(column + own, load * stage_words)
            ptx.copy_bulk(
                *source,
                shared.ring,
                stage * stage_words + own,
                words // sharing,
                shared.barriers,
                4 * stage,
                leads,
                sharing > 1,
            )

    lax.fori_loop(jnp.int32(0), turns, take_turn, None)
    if sharing > 1:
        for load in range(sizes.stages):
            stage, parity = sizes.place(turns, load)
            ptx.await_phase(shared.barriers, 4 * stage + 2, parity ^ 1)


def multiply(
    coords: Coordinates,
    sizes: Sizes,
    weights: Ref,
    shared: Shared,
    turns: Step,
    deliver: Callable[[Step, Sequence[Sequence[Lanes]]], None],
) -> None:
    """For each turn, `deliver` gets each product's sums: for each batch tile, two rows of one sequence and the next."""
    in_registers, warp = _load_weights(coords, sizes, weights), coords.warp & 3
    scales = sizes.shared_fragments * sizes.accumulators * PIECE

    def take_turn(turn: Step, _: None) -> None:
        batches = list(_batches(sizes, in_registers, turn))
        sums = ptx.wgmma_batches(
            batches, sizes.geometry.tiles, sizes.spare_sums, *shared[:3], coords.lane, sizes.geometry.cluster
        )
        offsets = [scales + (8 * product + n) * GROUP for product in range(sizes.products) for n in range(2)]
        inv_scales = batched(ptx.load_shared(shared.weights, 2 * GROUP * warp + coords.row, offsets), 2)
        deliver(
            turn,
            [
                [tile[n] * by_row[n // 2] for tile in batched(own, 4) for n in (0, 2, 1, 3)]
                for own, by_row in zip(sums, inv_scales, strict=True)
            ],
        )

    lax.fori_loop(jnp.int32(0), turns, take_turn, None)


def _load_weights(coords: Coordinates, sizes: Sizes, weights: Ref) -> list[list[Sequence[Lanes]]]:
    """For each product, a left operand for each 16 of the contraction."""
    row, warp = coords.weight_set * sizes.geometry.blocks + coords.block, coords.warp & 3
    first = (sizes.shared_fragments * PIECE + GROUP) * sizes.accumulators + 2 * PIECE * warp + coords.lane
    fragments = range(0, sizes.register_fragments * sizes.accumulators * PIECE, sizes.accumulators * PIECE)
    offsets = [start + k + rows for start in fragments for k in range(0, PIECE, LINE) for rows in (0, PIECE)]

    def load(product: int) -> list[Lanes]:
        left = sizes.accumulators // 2 - 4 * product
        return ptx.load(weights, row, first + 8 * PIECE * product, offsets, when=warp < left if left < 4 else None)

    return [list(batched(load(product), 4)) for product in range(sizes.products)]


def _batches(sizes: Sizes, in_registers: Sequence[Sequence[Sequence[Lanes]]], turn: Step) -> Iterator[Batch]:
    """Forward, a batch is all that a stage has. Backward, it ends where the scales change."""
    halves, tiles = sizes.message_matrices // 2, sizes.geometry.tiles

    def product(number: int, message: int, half: int, start: int) -> Product:
        fragment, second = divmod(k := message * halves + half, 2)
        left: Any = (fragment * sizes.accumulators + 8 * number) * PIECE + second * (PIECE // 2)
        if fragment >= sizes.shared_fragments:
            left = in_registers[number][k - 2 * sizes.shared_fragments]
        return Product(number, left, start + 2 * half * tiles * LINE)

    for load, messages in enumerate(batched(range(sizes.messages), sizes.stage_messages)):
        (stage, parity), batches = sizes.place(turn, load), []
        for n, message in enumerate(messages, stage * sizes.stage_messages):
            start = n * sizes.message_words
            for number in range(sizes.products):
                products = [product(number, message, half, start) for half in range(halves)]
                batches.append(Batch(products, scales=start + sizes.operand_words if sizes.backward else None))
        if not sizes.backward:
            batches = [Batch([each for batch in batches for each in batch.products])]
        batches[0] = batches[0]._replace(awaits=(4 * stage, parity))
        batches[-1] = batches[-1]._replace(frees=4 * stage + 2)
        yield from batches
