"""Whole calls, interpreted, keep the rule of docs/precision.md wherever in float32's range their values lie."""

import contextlib
import dataclasses
import functools
from unittest import mock

import gates_apart
import jax
import numpy as np
import pytest
import ranges
from interpreter import interpreter
from ranges import Problem, breaches
from schedules import DEVICE

import jax_lstm
from jax_lstm._core import dispatch
from pallas_kernels import backward_pass, device, forward_pass, single_step
from pallas_kernels.geometry import CutGeometry, StepwiseGeometry
from reference import random_carry, reference_lstm, relative_error

slow = pytest.mark.slow


@dataclasses.dataclass(frozen=True, eq=False)
class Setting:
    """Each has sizes of its own, since no cache of traces knows about a plan that is forced."""

    sizes: tuple[int, int, int, int]
    config: dict
    precision: str | None = None
    geometry: object = None
    device: object = DEVICE

    @functools.cached_property
    def _run(self):
        return interpreter(functools.partial(ranges.solve, precision=self.precision))

    def check(self, problem):
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.object(device, "read", lambda gpus: self.device))
            for module in (forward_pass, backward_pass) if self.geometry else ():
                stack.enter_context(mock.patch.object(module, "plan", lambda *_: self.geometry))
            results = self._run(*problem.arguments)
        assert not breaches(problem, results)


LSTM = Setting((3, 6, 12, 32), {})
STACK = Setting((3, 5, 12, 16), {"num_layers": 2, "direction": "bidirectional"})
SETTINGS = {
    "lstm": LSTM,
    "stack": STACK,
    "gru": Setting((3, 5, 12, 32), {"cell": "gru", "num_layers": 2}),
    "highest": Setting((3, 5, 11, 21), {}, precision="highest"),
    "proj_size": Setting((3, 5, 12, 24), {"proj_size": 10}),
    "halved bulk": Setting(
        (3, 4, 12, 61), {}, geometry=CutGeometry(4, 1, 2), device=dataclasses.replace(DEVICE, l2_bytes=0)
    ),
    "stepwise": Setting((3, 4, 12, 30), {"cell": "gru"}, geometry=StepwiseGeometry(1)),
}


def changed(setting, change):
    change(problem := Problem.of(*setting.sizes, **setting.config), np.random.default_rng(1))
    return problem


@pytest.mark.parametrize("change", ranges.CHANGES, ids=lambda change: change.__name__)
def test_each_kind_of_extreme(change):
    LSTM.check(changed(LSTM, change))


def a_tiny_end_of_the_reverse_direction(p, rng):
    ranges.a_tiny_start(p, rng)
    p.resets[:, 3] = True


def a_tiny_segment(p, rng):
    p.without_biases()
    p.x[:, 2:], p.dy[:, :2], p.resets[:, 2] = p.x[:, 2:] * np.float32(1e-13), 0, True


def a_small_row_with_large_cotangents(p, rng):
    p.without_biases()
    p.x[0], p.dy[0] = p.x[0] * np.float32(3e-7), p.dy[0] * np.float32(1e8)


def a_huge_input_weight_for_a_tiny_cotangent(p, rng):
    ranges.a_tiny_start(p, rng)
    p.weights.layers[0].w[0, 5, 7] = 1e12


def a_huge_recurrent_weight_for_a_tiny_gate(p, rng):
    p.without_biases()
    p.x *= np.float32(1e-11)
    p.weights.layers[0].r[0, 5, 7] = 1e12


def a_gate_past_float16_that_outweighs_its_bias(p, rng):
    p.x[..., 0], p.weights.layers[0].w[..., 0] = 300, 0
    p.gate("w", 1)[..., 0], p.gate("b", 1)[...] = 900, -1e5


def a_bias_that_makes_up_for_an_exact_product(p, rng, weight=0.25, gate=1):
    """TF32 rounds neither factor, so it has no error to hide ours behind."""
    p.x[..., 0], p.weights.layers[0].w[..., 0] = 625, 0
    p.gate("w", gate)[..., 0] = weight
    p.gate("b", gate)[...] -= 625 * weight


def a_bias_that_makes_up_for_a_large_exact_product(p, rng):
    a_bias_that_makes_up_for_an_exact_product(p, rng, weight=33)


def a_bias_that_makes_up_for_a_candidates_exact_product(p, rng):
    a_bias_that_makes_up_for_an_exact_product(p, rng, gate=2)


def large_exact_products_in_shut_gates(p, rng):
    """A shut sigmoid is an exponential, so a gate's absolute error is its relative one."""
    p.x[...], p.weights.layers[0].w[...] = np.round(p.x * 14), np.round(p.weights.layers[0].w * 1024) / 1024
    p.gate("b", 0)[...] = p.gate("b", 3)[...] = -30


def a_large_bias_within_the_spread_of_a_candidate(p, rng):
    """The few units that it does not saturate have all of the slope."""
    p.x[...], p.weights.layers[0].w[...] = np.round(p.x * 22), np.round(p.weights.layers[0].w * 1024) / 1024
    p.gate("b", 2)[...] = -22


def both_parts_of_a_candidate_past_float16(p, rng):
    """Either may be the larger."""
    p.x[..., 0], p.weights.layers[0].w[..., 0], p.carry[...] = 200, 0, 15
    p.gate("w", 2)[..., 0], p.gate("b", 0)[...], p.gate("b", 1)[...] = 1000, 30, 2
    p.gate("r", 2)[:, ::2], p.gate("r", 2)[:, 1::2] = -1000, -250


def a_huge_initial_state(p, rng):
    p.carry[:, 0] = random_carry(p.weights.config, 1)[:, 0] * np.float32(1e12)
    for layer in p.weights.layers:
        layer.r[...] /= 1e12
    p.weights.layers[1].w[...] /= 1e12


def a_projection_that_makes_up_for_units_of_1e_minus_25(p, rng):
    p.gate("b", 3)[:, ::2] = -58
    p.weights.layers[0].proj[..., ::2] *= np.float32(1e25)


def units_that_the_projection_ignores(p, rng):
    p.weights.layers[0].proj[..., ::2] *= np.float32(1e-30)


def an_update_gate_within_a_few_roundings_of_one(p, rng):
    ranges.a_gate_that_its_input_shuts(p, rng, update=(13, 15))


def a_shut_reset_gate(p, rng):
    p.gate("b", 0)[...] = -30


def shut_reset_and_update_gates(p, rng):
    p.gate("b", 0)[...] = p.gate("b", 1)[...] = -30


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("gru", a_shut_reset_gate),
        ("gru", shut_reset_and_update_gates),
        ("lstm", a_tiny_segment),
        ("lstm", a_small_row_with_large_cotangents),
        ("lstm", a_huge_input_weight_for_a_tiny_cotangent),
        ("lstm", a_gate_past_float16_that_outweighs_its_bias),
        ("lstm", a_bias_that_makes_up_for_an_exact_product),
        ("lstm", a_bias_that_makes_up_for_a_large_exact_product),
        ("gru", a_bias_that_makes_up_for_a_large_exact_product),
        ("lstm", a_bias_that_makes_up_for_a_candidates_exact_product),
        ("lstm", large_exact_products_in_shut_gates),
        ("gru", a_large_bias_within_the_spread_of_a_candidate),
        ("gru", ranges.a_gate_that_its_input_shuts),
        ("gru", an_update_gate_within_a_few_roundings_of_one),
        ("gru", both_parts_of_a_candidate_past_float16),
        pytest.param("proj_size", ranges.units_far_apart, marks=slow),
        pytest.param("proj_size", a_projection_that_makes_up_for_units_of_1e_minus_25, marks=slow),
        pytest.param("proj_size", units_that_the_projection_ignores, marks=slow),
        pytest.param("stack", a_tiny_end_of_the_reverse_direction, marks=slow),
        pytest.param("stack", a_small_row_with_large_cotangents, marks=slow),
        pytest.param("gru", a_huge_recurrent_weight_for_a_tiny_gate, marks=slow),
        pytest.param("gru", a_huge_initial_state, marks=slow),
    ],
)
def test_extremes_that_make_up_for_each_other(name, change):
    SETTINGS[name].check(changed(SETTINGS[name], change))


@slow
def test_a_bias_that_makes_up_for_a_product_that_is_stored_as_float16(monkeypatch):
    """With no gradient, only the projection rounds a gate."""
    monkeypatch.setattr(device, "read", lambda gpus: dataclasses.replace(DEVICE, l2_bytes=0))
    a_bias_that_makes_up_for_an_exact_product(p := Problem.of(3, 7, 12, 32), None, weight=4)
    _, y = interpreter(functools.partial(jax_lstm.lstm, implementation="mosaic"))(p.weights, p.x)
    assert relative_error(y, reference_lstm(p.weights, p.x)[1]) < 1e-3


_gates_apart = interpreter(gates_apart.gradients)


@pytest.mark.parametrize("change", gates_apart.CHANGES, ids=lambda change: change.__name__)
def test_each_gates_own_arrays_keep_the_rule(change, monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    change(problem := gates_apart.problem())
    assert not gates_apart.breaches(problem, _gates_apart(problem))


@slow
def test_a_handover_of_extremes():
    changes = ranges.tiny_readings, ranges.units_far_apart, ranges.a_start_of_zeros_with_large_cotangents
    for change in (*changes, ranges.rows_far_apart, ranges.shut_gates):
        STACK.check(changed(STACK, change))


@pytest.mark.parametrize("name", ["gru", "proj_size"])
@slow
def test_long_memory_and_a_nan_cotangent_in_the_padding(name):
    for change in (ranges.long_memory, ranges.ragged):
        SETTINGS[name].check(changed(SETTINGS[name], change))


@pytest.mark.parametrize("name", [pytest.param(name, marks=() if name == "lstm" else slow) for name in SETTINGS])
def test_random_scales(name):
    setting = SETTINGS[name]
    for seed in range(4):
        problem, changes = ranges.draw(seed + 10 * list(SETTINGS).index(name), *setting.sizes, **setting.config)
        print(changes)
        setting.check(problem)


@slow
def test_a_single_step_of_extremes(monkeypatch):
    monkeypatch.setattr(dispatch, "gpus_of", lambda x: [None])
    monkeypatch.setattr(device, "read", lambda gpus: DEVICE)
    monkeypatch.setattr(single_step, "pays", lambda *_: True)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cuda, default: cuda())
    run = interpreter(lambda *arguments: jax_lstm.lstm(*arguments)[1])
    for change in (ranges.features_far_apart, ranges.an_ignored_timestamp, ranges.tiny_input_and_large_weights):
        change(problem := Problem.of(3, 1, 12, 20), np.random.default_rng(4))
        arguments = problem.weights, problem.x, random_carry(problem.weights.config, 3)
        assert "single step" in jax_lstm.explain(*arguments)
        assert relative_error(run(*arguments), reference_lstm(*arguments)[1]) < 1e-3
