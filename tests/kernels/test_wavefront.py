"""A stack's layers at once, interpreted and assembled."""

import dataclasses
import functools

import jax
import pytest
from assembler import assemble, needs_assembler
from interpreter import interpret
from schedules import options
from stacks import Stack
from tracing import empty_redos, giving_up_after, kernels_of, with_constants

from benchmarking.other_gpus import KNOWN
from pallas_kernels import plan_stack
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.wavefront import launch
from pallas_kernels.wavefront.plan import plan

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
BLOCK = RegisterGeometry("block", 1, 1)


@pytest.fixture(autouse=True)
def one_device(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)


def check(stack, problem=None, **limits):
    problem = problem or stack.problem()
    assert stack.error(problem, interpret(stack.run, *problem, **limits)) < 1.5e-3


@with_constants(launch, CHUNK=2)
@pytest.mark.parametrize(
    "stack",
    [
        Stack(BLOCK, 32, batch=5, steps=31),
        slow(Stack(dataclasses.replace(BLOCK, thread_sequences=1), 32, 5, 7, 3, "gru", "reverse", time_major=True)),
        slow(Stack(RegisterGeometry("cluster", 2, 1), 64, batch=3, steps=29, masked=False, cell="onnx")),
        slow(Stack(RegisterGeometry("cluster", 2, 2, slices=2), 64, batch=3, steps=4)),
        slow(Stack(BLOCK, 17, batch=3, steps=4, cell="onnx")),
        slow(Stack(RegisterGeometry("cluster", 2, 2), 96, batch=3, steps=4)),
    ],
    ids=lambda stack: f"{stack.cell}-{stack.geometry.kind}-{stack.hidden}-{stack.steps}",
)
def test_each_stage_waits_for_the_one_before(stack):
    with empty_redos():
        check(stack)


@pytest.mark.slow
def test_stages_that_cannot_run_together_run_in_turn():
    with empty_redos():
        check(Stack(BLOCK, 32, batch=9, steps=4), resident=1)


@pytest.mark.slow
@pytest.mark.parametrize("layer", [0, 1])
def test_what_follows_from_a_redone_sequence_is_redone_too(layer):
    """Forward, the first layer has a feature that float16 cannot hold. Backward, the last one has a shut gate."""
    stack = Stack(BLOCK, 32, batch=2, steps=3, cell="gru", masked=False)
    weights, x, *_ = problem = stack.problem()
    if layer == 0:
        x[1, :, 0], weights.layers[0].w[..., 0] = 1e12, 0
    else:
        weights.layers[1].w[:, 64:], weights.layers[1].b[:, :64] = 0, -30
    check(stack, problem)


@pytest.mark.slow
@giving_up_after(2)
def test_a_stage_that_gives_up_is_redone():
    check(Stack(BLOCK, 32, batch=4, steps=4))


@pytest.mark.slow
def test_layers_without_a_wavefront_hand_their_output_over():
    stack = Stack(BLOCK, 32, batch=3, steps=3)
    with pytest.MonkeyPatch.context() as patch, empty_redos():
        patch.setattr("pallas_kernels.wavefront.passes._plan", lambda *_: None)
        names = [each.name for each in kernels_of(stack.run, *stack.problem())]
        assert names.count("lstm_backward") == 2 and names.count("lstm_operands") == 1
        check(stack)


@pytest.mark.parametrize(
    ("hidden", "batch", "layers", "steps", "expected"),
    [
        (64, 16, 2, 1000, 2),
        (128, 1, 6, 1000, 3),
        (100, 4, 2, 1000, 2),
        (64, 16, 2, 20, None),
        (64, 4000, 2, 1000, None),
        (1024, 1, 2, 1000, None),
    ],
    ids=["small", "deep", "padded", "short", "many", "large"],
)
def test_which_stacks_get_one(hidden, batch, layers, steps, expected):
    assert getattr(plan_stack(hidden, batch, layers, steps, options()), "layers", None) == expected


@needs_assembler
@pytest.mark.parametrize(
    ("card", "cell", "hidden"),
    [
        slow("H100", "lstm", 512),
        *(
            pytest.param(*each, marks=pytest.mark.sweep)
            for each in [("H100", "gru", 256), ("H100", "onnx", 480), ("A100", "lstm", 96), ("RTX5090", "lstm", 256)]
        ),
    ],
)
def test_it_spills_nothing(card, cell, hidden, monkeypatch):
    monkeypatch.setattr("pallas_kernels.device.read", lambda gpus: KNOWN[card])
    for task, name in (("saving", "wavefront_forward"), ("backward", "wavefront_backward")):
        geometry = plan(hidden, 8, 1, 2, 1000, options(device=KNOWN[card], cell=cell), task)
        stack = Stack(geometry, hidden, 8, 3, cell=cell)
        (kernel,) = assemble(KNOWN[card], stack.run, *stack.problem(), named=name)
        assert not kernel.spilled_bytes, kernel
