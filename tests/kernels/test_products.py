"""The projection and the gradients' products on both kinds of tiles, interpreted."""

import dataclasses

import jax.numpy as jnp
import pytest
from layers import Case, check

from pallas_kernels.device import KNOWN
from pallas_kernels.geometry import RegisterGeometry

BLOCK = RegisterGeometry("block", 1, 1)
both_tiles = pytest.mark.parametrize("card", ["H100", "L4"])


@both_tiles
def test_a_block_takes_several_tiles_of_many_stages(card):
    device = dataclasses.replace(KNOWN[card], multiprocessors=1)
    check(Case(BLOCK, hidden=32, batch=8, steps=19, width=270, device=device))


@both_tiles
def test_the_weights_gradients_are_cut_into_sums_for_idle_multiprocessors(card):
    geometry = dataclasses.replace(BLOCK, terms=2)
    check(Case(geometry, hidden=32, batch=8, steps=25, width=70, direction="forward", device=KNOWN[card]))


@both_tiles
def test_float16_gates_in_several_tiles_of_an_ensemble(card):
    device = dataclasses.replace(KNOWN[card], l2_bytes=0)
    check(Case(BLOCK, hidden=24, batch=8, steps=17, ensemble=2, dtype=jnp.float16, device=device), backward=False)


@pytest.mark.slow
def test_rows_too_long_to_hold_in_registers():
    check(Case(BLOCK, hidden=8, batch=3, steps=2, width=1100, direction="forward"))
