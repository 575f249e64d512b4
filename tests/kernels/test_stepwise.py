"""A launch for each step, interpreted."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from layers import Case, check

from benchmarking.other_gpus import KNOWN
from pallas_kernels.geometry import StepwiseGeometry


@pytest.mark.slow
@pytest.mark.parametrize(("card", "terms", "cell"), [("H100", 1, "lstm"), ("L4", 2, "gru")])
@pytest.mark.parametrize(("multiprocessors", "backward"), [(12, False), (3, True)], ids=["forward", "backward"])
def test_three_panels_in_two_cuts_and_one_block_at_a_time(card, terms, cell, multiprocessors, backward):
    """These devices have room for two blocks, but not three, for each tile of the pass's product."""
    device = dataclasses.replace(KNOWN[card], multiprocessors=multiprocessors)
    case = Case(StepwiseGeometry(3, terms), 261, batch=5, steps=2, direction="reverse", device=device, cell=cell)
    check(case, resident=lambda name: 8 if "redo" in name else 1, backward=backward)


@pytest.mark.slow
def test_several_tiles_of_sequences_in_each_direction():
    check(Case(StepwiseGeometry(2), hidden=130, batch=67, steps=2, time_major=True))


def test_a_single_step_with_no_masks_and_a_16_bit_input():
    check(Case(StepwiseGeometry(1), hidden=128, batch=4, steps=1, masked=False, dtype=jnp.float16))


def test_a_team_whose_sequences_all_end_early_or_are_empty():
    case = Case(StepwiseGeometry(1), hidden=20, batch=12, steps=5)
    ((_, x, masks, _),) = problem = case.problem()
    masks["seq_lengths"][:] = [5, 0, 3, 1, 2, 1, 0, 2, 0, 0, 0, 0]
    x[np.isnan(x)] = 0.5
    check(case, problem)
