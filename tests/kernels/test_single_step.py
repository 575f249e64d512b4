"""The kernel for a single step, interpreted and assembled."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assembler import assemble, needs_assembler
from layers import check
from schedules import CELLS
from single_step import TILES, SingleStep

from benchmarking.other_gpus import KNOWN

SMALL = SingleStep.of(hidden=21, batch=6, direction="forward")


@pytest.mark.slow
@pytest.mark.parametrize(("card", "terms", "tile_rows"), TILES)
def test_a_block_takes_several_tiles_in_each_direction(card, terms, tile_rows):
    device = dataclasses.replace(KNOWN[card], multiprocessors=1)
    sizes = {"hidden": 68, "width": 70, "batch": tile_rows + 9}
    check(SingleStep.of(terms, **sizes, device=device, tile_rows=tile_rows), backward=False)


@pytest.mark.parametrize("cell", CELLS)
def test_every_cell_in_an_ensemble_with_odd_rows(cell):
    check(SingleStep.of(hidden=21, batch=20, ensemble=2, time_major=True, cell=cell), backward=False)


def test_no_masks_no_carry_and_a_16_bit_input():
    check(dataclasses.replace(SMALL, masked=False, dtype=jnp.float16), backward=False)


@pytest.mark.parametrize(("cell", "terms"), [("lstm", 2), ("gru", 1)])
def test_an_infinite_feature_saturates_the_gates(cell, terms):
    case = SingleStep.of(terms, hidden=21, batch=6, cell=cell)
    ((_, x, _, _),) = problem = case.problem()
    x[0, 0, 3] = -np.inf
    check(case, problem, backward=False, redone=case.among([0]))


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_carry_that_is_reset_has_no_effect(cell):
    case = dataclasses.replace(SMALL, cell=cell)
    ((_, _, masks, _),) = problem = case.problem()
    masks["resets"][0] = True
    for state in jax.tree.leaves(masks["initial_carry"]):
        state[0, 0] = np.nan
    check(case, problem, backward=False)


@pytest.mark.parametrize(
    ("x_size", "h_size", "r_size", "redone"),
    [(1e15, 1, 1, False), (1e-2, 1e15, 1e-15, False), (1, 0, 0, False), (1e20, 1, 1, True)],
)
def test_the_input_and_h_have_scales_of_their_own(x_size, h_size, r_size, redone):
    ((weights, x, masks, cotangents),) = SMALL.problem()
    (layer,), (c, h) = weights.layers, masks["initial_carry"]
    weights = dataclasses.replace(weights, layers=(dataclasses.replace(layer, w=layer.w / x_size, r=layer.r * r_size),))
    masks["initial_carry"] = c, h * np.float32(h_size)
    check(
        SMALL,
        [(weights, x * np.float32(x_size), masks, cotangents)],
        backward=False,
        redone=redone & (masks["seq_lengths"] > 0),
    )


@needs_assembler
@pytest.mark.parametrize(
    "cell",
    [
        pytest.param("lstm", marks=pytest.mark.slow),
        *(pytest.param(each, marks=pytest.mark.sweep) for each in ("gru", "onnx")),
    ],
)
@pytest.mark.parametrize(("card", "terms", "tile_rows"), TILES)
def test_nothing_spills(card, terms, tile_rows, cell):
    case = SingleStep.of(terms, hidden=301, width=235, batch=700, device=KNOWN[card], tile_rows=tile_rows, cell=cell)
    kernels = assemble(case.device, case.infer, *case.problem(), named="single")
    assert {each.name: each.spilled_bytes for each in kernels} == {"lstm_single_operands": 0, "lstm_single_step": 0}
