"""The projection and the gradients' products on each kind of tiles, interpreted."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assembler import assemble, needs_assembler
from interpreter import interpret
from layers import Case, check, interpreted
from schedules import options
from tracing import kernels_of

from benchmarking.other_gpus import KNOWN
from pallas_kernels import Arguments, Neighbours, Weights, plan
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.chips import rows_for, tiles_for
from pallas_kernels.matmul.paired import PAIRED_ROWS, PairedTiles
from pallas_kernels.matmul.projection import project
from pallas_kernels.matmul.tiles import TILE_N, Window, span
from reference import random_array, relative_error

BLOCK = RegisterGeometry("block", 1, 1)
TINY_HOPPER = dataclasses.replace(KNOWN["H100"], multiprocessors=2, l2_bytes=0)
LARGE = Case(RegisterGeometry("block", 1, 4), 128, 128, steps=4, width=500, direction="forward", device=TINY_HOPPER)
PRODUCTS = {"lstm_projection", "lstm_dx", "lstm_dw"}
both_tiles = pytest.mark.parametrize("card", ["H100", "L4"])


@pytest.mark.slow
@both_tiles
def test_a_block_takes_several_tiles_of_many_stages(card):
    device = dataclasses.replace(KNOWN[card], multiprocessors=1)
    check(Case(BLOCK, hidden=32, batch=8, steps=19, width=270, device=device))


@pytest.mark.slow
@both_tiles
def test_the_weights_gradients_are_cut_into_sums_for_idle_multiprocessors(card):
    geometry = dataclasses.replace(BLOCK, terms=2)
    check(Case(geometry, hidden=32, batch=8, steps=25, width=70, direction="forward", device=KNOWN[card]))


@both_tiles
def test_float16_gates_in_several_tiles_of_an_ensemble(card):
    device = dataclasses.replace(KNOWN[card], l2_bytes=0)
    check(Case(BLOCK, hidden=24, batch=8, steps=17, ensemble=2, dtype=jnp.float16, device=device), backward=False)


@pytest.mark.slow
@both_tiles
@pytest.mark.parametrize(("width", "dtype"), [(131, jnp.float16), (7, jnp.float32)])
def test_tiles_reach_past_the_edges_of_a_member_and_not_into_the_next(card, width, dtype):
    """The second member is all NaN."""
    case = Case(BLOCK, hidden=21, batch=5, steps=3, width=width, dtype=dtype, ensemble=2, device=KNOWN[card])
    first, (weights, x, *rest) = case.problem()
    results = interpreted(case, [first, (weights, x * np.nan, *rest)], redone=None)
    assert not results[0].redone[0].any()
    assert all(error < 1e-3 for error in case.errors([first], results, redone=None).values())


@both_tiles
def test_the_group_that_fills_up_a_stage_has_no_effect_on_rows_of_padding(card):
    """Its scales are those of other rows, which are far larger."""
    check(Case(BLOCK, hidden=8, batch=64, steps=8, width=5, direction="forward", device=KNOWN[card]))


@pytest.mark.parametrize(
    ("card", "batch", "steps", "halved"),
    [("H100", 64, 1000, True), ("H100", 64, 10, False), ("H100", 4, 16_000, False), ("A100", 4, 16_000, True)],
    ids=["large", "short", "few", "few without clusters"],
)
def test_gates_are_halved_where_they_outgrow_the_cache_and_a_step_has_many(card, batch, steps, halved):
    shapes = (1, 2048, 8), (1, 2048, 512), (1, 2048), (batch, steps, 8)
    w, r, b, x = (jax.ShapeDtypeStruct((1, *shape), np.float32) for shape in shapes)
    layer = Layer(1, batch, steps, 512, options(device=KNOWN[card]), BLOCK)
    gates = project.eval_shape(layer, Arguments(x, Weights(w, r, (b,)), None), Neighbours()).gates
    assert gates.dtype == (jnp.float16 if halved else jnp.float32)


def check_paired(case, wide):
    """The tiles of one product are 128 by 256."""
    kernels = (each for each in kernels_of(case.run, *case.problem()) if each.name in PRODUCTS)
    tiles = {each.name: each.body.arguments[0].arguments[0] for each in kernels}
    assert all(isinstance(tiles[name], PairedTiles) for name in PRODUCTS)
    assert [name for name, each in tiles.items() if each.columns == PAIRED_ROWS] == [wide]
    check(case)


@pytest.mark.slow
def test_a_layer_on_paired_tiles():
    check_paired(LARGE, wide="lstm_dx")


@pytest.mark.slow
def test_paired_tiles_with_padded_rows_and_gates_in_both_directions_of_an_ensemble():
    device = dataclasses.replace(KNOWN["H100"], multiprocessors=5)
    case = Case(plan(219, 31, 4, options(), "saving"), 219, batch=31, steps=23, width=515, ensemble=2, device=device)
    check_paired(case, wide="lstm_dw")


@pytest.mark.parametrize("k", [64, 320])
def test_paired_tiles_cover_bands_of_unequal_width(k):
    product = tiles_for(dataclasses.replace(TINY_HOPPER, multiprocessors=3), PAIRED_ROWS, k, 1, store_bound=True)
    left, right = (random_array(size, k, seed=size).astype(np.float16) for size in (2 * PAIRED_ROWS, 35 * TILE_N))
    order = product.order(2, 35)
    assert order.band == 18

    def kernel(product, scratch, operands, out):
        left, right = operands

        def windows(n):
            row, column = order.locate(n)
            return Window([left], row * PAIRED_ROWS), Window([right], column * TILE_N)

        def finish(n, multiply):
            row, column = order.locate(n)
            product.store(scratch, out.at[span(row, PAIRED_ROWS), span(column, TILE_N)], multiply())

        product.run(scratch, order.count(), windows, finish)

    def multiply(*operands):
        out = jax.ShapeDtypeStruct((len(left), len(right)), np.float32)
        return product.kernel("product", kernel, order.blocks)(operands, out)

    assert relative_error(interpret(multiply, left, right), left.astype(np.float64) @ right.T) < 1e-6


@pytest.mark.slow
@needs_assembler
def test_paired_tiles_spill_nothing_and_start_with_the_registers_that_they_deal_out():
    """With fewer at the start, the consumers would wait for theirs for ever."""
    kernels = assemble(LARGE.device, LARGE.run, *LARGE.problem(), named="|".join(PRODUCTS))
    assert set(kernels) == {(name, (40 + 2 * 232) // 3, 0) for name in PRODUCTS}


@pytest.mark.parametrize(
    ("card", "terms", "shape", "k", "paired"),
    [
        ("H100", 1, (1, 16384, 4096), 1024, True),
        ("H100", 2, (1, 16384, 4096), 1024, False),
        ("B200", 1, (1, 16384, 4096), 1024, False),
        ("H100", 1, (1, 16384, 4096), 60, False),
        ("H100", 1, (1, 150000, 60), 1024, False),
        ("H100", 1, (1, 512, 1024), 1024, False),
        ("H100", 1, (64, 100, 4096), 1024, False),
    ],
    ids=["large", "two terms", "no wgmma", "short", "narrow", "few tiles", "few rows each"],
)
def test_which_products_get_paired_tiles(card, terms, shape, k, paired):
    assert rows_for(KNOWN[card], terms, shape, k, 128) == (PAIRED_ROWS if paired else 128)


@pytest.mark.slow
def test_rows_too_long_to_hold_in_registers():
    check(Case(BLOCK, hidden=8, batch=3, steps=2, width=1100, direction="forward"))
