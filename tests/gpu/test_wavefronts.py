"""A stack's layers at once, on each family of geometry that this card and the A100 plan for them."""

import contextlib
import dataclasses
import itertools

import jax
import numpy as np
import pytest
import ranges
from calls import TF32, another_kernel_running
from schedules import TASKS, family, options
from stacks import Stack
from tracing import giving_up_after

import jax_lstm
from benchmarking import other_gpus
from devices import card
from pallas_kernels import plan_stack
from pallas_kernels.wavefront.plan import plan

pytestmark = pytest.mark.gpu
STEPS = 150  # several chunks, after the longest lead
VARIANTS = (
    {},
    {"cell": "gru", "layers": 3, "direction": "reverse", "time_major": True},
    {"cell": "onnx", "masked": False},
    {"layers": 4},
)


def stacks(device):
    shapes = itertools.product(range(32, 513, 32), [1, 8, 64], TASKS)
    planned = filter(
        None, (plan(hidden, batch, 1, 2, 1000, options(device=device), task) for hidden, batch, task in shapes)
    )
    for geometry, variant in zip({family(each): each for each in planned}.values(), itertools.cycle(VARIANTS)):
        yield Stack(geometry, geometry.hidden, geometry.sequences + 3, STEPS, **variant)


def cases():
    if own := card():
        yield from ((None, each) for each in stacks(own))
        if (other := other_gpus.on_card(other_gpus.KNOWN["A100"], own)) not in (None, own):
            yield from (("A100", each) for each in stacks(other))


@pytest.mark.parametrize(("label", "stack"), list(cases()), ids=str)
def test_results_match_float64_and_repeat_bit_for_bit(label, stack, pytestconfig, tmp_path_factory):
    problem, repeats = stack.problem(), pytestconfig.getoption("repeats")
    with other_gpus.emulate(label) if label else contextlib.nullcontext():
        run = jax.jit(stack.run).lower(*problem).compile()
    arguments = jax.device_put(problem)
    first = jax.device_get(run(*arguments))
    with another_kernel_running(tmp_path_factory.getbasetemp().parent) if repeats > 1 else contextlib.nullcontext():
        for _ in range(min(repeats, 20) - 1):
            jax.tree.map(np.testing.assert_array_equal, jax.device_get(run(*arguments)), first)
    assert stack.error(problem, first) < TF32


@pytest.mark.parametrize(("cell", "hidden"), [("lstm", 32), ("gru", 96), ("lstm", 50)])
def test_the_rule_holds_for_every_kind_of_extreme_and_for_random_scales(cell, hidden):
    sizes, config, found = (3, 2 * STEPS, 20, hidden), {"cell": cell, "num_layers": 2}, {}
    assert "wavefront" in jax_lstm.explain(*ranges.Problem.of(*sizes, **config).arguments[:2])
    run = jax.jit(ranges.solve)
    for change in ranges.CHANGES:
        change(problem := ranges.Problem.of(*sizes, **config), np.random.default_rng(hidden))
        found[change.__name__] = ranges.breaches_on_gpu(problem, run(*problem.arguments))
    for seed in range(10):
        problem, changes = ranges.draw(seed, *sizes, **config)
        found[seed, *changes] = ranges.breaches_on_gpu(problem, run(*problem.arguments))
    assert not any(found.values()), "\n".join(f"{name}: {[*each.items()][:2]}" for name, each in found.items() if each)


@pytest.fixture
def stack():
    return Stack(plan_stack(64, 5, 2, 1000, options(device=card())).geometry, 64, 5, STEPS)


def check(stack):
    problem = stack.problem()
    assert stack.error(problem, jax.jit(stack.run)(*problem)) < TF32


@giving_up_after(1)
def test_a_stage_that_gives_up_is_redone(stack):
    check(stack)


def test_more_stages_than_can_run_at_once(stack):
    check(dataclasses.replace(stack, batch=2 * card().multiprocessors * stack.geometry.sequences, steps=50))
