"""Each geometry's kernels, forward and backward: this card's, and those of the other cards that it can run."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from calls import and_equal, another_kernel_running
from layers import Case
from schedules import family, kind, schedules, with_fewest_blocks
from tracing import empty_redos

from benchmarking import other_gpus
from devices import card
from pallas_kernels.geometry import StepwiseGeometry

pytestmark = pytest.mark.gpu
OTHER_CARDS = "A100", "L4", "RTX5090"


def padded(geometry, **options):
    return Case(geometry, geometry.hidden - 3, geometry.sequences + 3, 19, time_major=True, **options)


def whole(geometry, **options):
    return Case(geometry, geometry.hidden, 2 * geometry.sequences + 1, 21, **options)


def of_each_kind(geometries):
    return {(kind(each), each.terms, getattr(each, "wgmma", False)): each for each in geometries}.values()


def cases():
    """Pairs of a card to emulate and a case. The smallest of a family has padded units, and the largest none."""
    if (own := card()) is None:
        return
    for cell, pick, size in (("lstm", min, padded), ("lstm", max, whole), ("gru", min, padded)):
        yield from ((None, size(each, device=own, cell=cell)) for each in schedules(pick, own, cell))
    for cell in ("gru", "onnx", "softsign"):
        yield from ((None, whole(each, device=own, cell=cell)) for each in of_each_kind(schedules(max, own, cell)))
    # With `mma`, a team that streams has the same source on every card.
    cards = [own, *filter(None, (other_gpus.on_card(other_gpus.KNOWN[label], own) for label in OTHER_CARDS))]
    streaming = {family(each): each for one in cards[::-1] for each in schedules(min, one, streaming=True)}
    yield from ((None, padded(with_fewest_blocks(each), device=own)) for each in streaming.values())
    for each in schedules(max, own, streaming=True):
        if getattr(each, "ring_units", 0):
            yield None, whole(with_fewest_blocks(each), device=own, cell="gru")
    for label in OTHER_CARDS:
        if (other := other_gpus.on_card(other_gpus.KNOWN[label], own)) not in (None, own):
            pick, size = (max, whole) if label == "A100" else (min, padded)
            yield from ((label, size(each, device=other)) for each in schedules(pick, other))
    if (other := other_gpus.on_card(other_gpus.KNOWN["L4"], own)) not in (None, own):
        for terms, cell in ((1, "onnx"), (2, "gru")):
            yield "L4", padded(StepwiseGeometry(3, terms), device=other, cell=cell)
        for cell in ("gru", "onnx"):
            yield from (
                ("L4", whole(each, device=other, cell=cell)) for each in of_each_kind(schedules(max, other, cell))
            )


@pytest.mark.parametrize(
    ("label", "case"), [pytest.param(label, case, id=f"{label or 'own'}-{case}") for label, case in cases()]
)
def test_results_match_float64_and_repeat_bit_for_bit(label, case, pytestconfig, tmp_path_factory):
    problem, run = case.problem(), jax.jit(case.run)

    def again(arguments, before, same):
        """The results, and whether they have always been those before."""
        results = run(*arguments)
        return results, and_equal(same, results, before)

    repeats, same = pytestconfig.getoption("repeats"), jnp.bool(True)
    # No sequence may be redone here, and a redo would take a quarter of the time to compile.
    with other_gpus.emulate(label) if label else contextlib.nullcontext(), empty_redos():
        shapes = run.eval_shape(*problem)
        compiled = jax.jit(again).lower(problem, shapes, same).compile()
    arguments, blank = jax.device_put((problem, jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)))
    state = compiled(arguments, blank, same)[0], same
    with another_kernel_running(tmp_path_factory.getbasetemp().parent) if repeats > 1 else contextlib.nullcontext():
        for _ in range(repeats - 1):
            state = compiled(arguments, *state)
        results, same = jax.device_get(state)
    errors = case.errors(problem, results)
    assert all(error < (2e-6 if case.highest else 2e-3) for error in errors.values()), errors
    assert same
