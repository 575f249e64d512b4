"""`to_onnx`, against ONNX's checker, onnxruntime and the float64 reference."""

import dataclasses

import jax
import numpy as np
import onnx
import pytest
from onnx_builder import run

import jax_lstm
from jax_lstm import Activation
from reference import random_array, random_carry, random_weights, reference_lstm, relative_error

# Their constants are exact in float32, as ONNX's attributes are.
GATES = [Activation("sigmoid"), Activation("hardsigmoid", 0.25, 0.375)]
OTHERS = [
    *map(Activation, ("tanh", "relu", "softsign", "softplus", "elu", "affine")),
    Activation("elu", 0.5),
    Activation("leakyrelu", 0.125),
    Activation("thresholdedrelu", 0.0),
    Activation("affine", 0.5, 0.25),
    Activation("scaledtanh", 1.5, 0.75),
]


def random_stack(rng):
    def pick(*choices):
        return choices[rng.integers(len(choices))]

    cell, direction = pick("lstm", "gru"), pick("forward", "reverse", "bidirectional")
    flags = ("peepholes", "input_forget") if cell == "lstm" else ("reset_after",)
    functions = [
        [pick(*GATES), pick(*OTHERS), pick(*OTHERS)][: 2 + (cell == "lstm")]
        for _ in range(1 + (direction == "bidirectional"))
    ]
    weights = random_weights(
        pick(1, 3),
        pick(1, 4, 7),
        cell=cell,
        seed=rng.integers(99),
        num_layers=pick(1, 2, 3),
        direction=direction,
        clip=pick(None, 0.75),
        activations=pick(None, functions),
        **{flag: pick(False, True) for flag in flags},
    )
    return with_config(weights, initial_carry=pick(None, random_carry(weights.config, 1)))


def with_config(weights, **fields):
    return dataclasses.replace(weights, config=dataclasses.replace(weights.config, **fields))


def feeds_of(config, x, carry, lengths):
    states = {} if carry is None else dict(zip(config.state_names, config.to_states(carry), strict=True))
    feeds = {"x": x} | {f"initial_{name}": state for name, state in states.items()}
    return feeds | ({} if lengths is None else {"seq_lengths": lengths})


def assert_same(actual, expected):
    assert actual.config == expected.config
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


@pytest.mark.parametrize("seed", range(40))
def test_random_configs_pass_the_checker_run_and_load_back(seed):
    rng = np.random.default_rng(seed)
    weights, (state, lengths) = random_stack(rng), rng.integers(2, size=2).astype(bool)
    config, model = weights.config, jax_lstm.to_onnx(weights, state=state, lengths=lengths)
    onnx.checker.check_model(model, full_check=True)
    assert [node.op_type for node in model.graph.node].count(config.cell.upper()) == config.num_layers

    for steps, given in [(5, [5, 0, 2]), (1, [1]), (3, [0, 0])]:
        x, given = random_array(len(given), steps, config.input_size), np.int32(given) if lengths else None
        carry = random_carry(config, len(x)) if state else None
        final, y = reference_lstm(weights, x, carry, given)
        assert relative_error(run(model, **feeds_of(config, x, carry, given)), (y, final) if state else y) < 1e-5
    # An input takes the place of a stored state.
    expected = with_config(weights, initial_carry=None) if state else weights
    assert_same(jax_lstm.load_onnx(model, cell=config.cell), expected)


@pytest.mark.parametrize("time_major", [False, True])
@pytest.mark.parametrize("lengths", [None, np.int32([4, 0, 2])])
def test_the_configs_layout_and_order_of_outputs(cpu, time_major, lengths):
    weights = random_weights(cell="gru", num_layers=2, direction="reverse", keep_order=False, time_major=time_major)
    weights = with_config(weights, initial_carry=random_carry(weights.config, 1))
    x = random_array(4, 3, 5) if time_major else random_array(3, 4, 5)
    model = jax_lstm.to_onnx(weights, lengths=lengths is not None)
    onnx.checker.check_model(model, full_check=True)
    _, y = jax.jit(jax_lstm.gru)(weights, x, seq_lengths=lengths)
    assert relative_error(run(model, **feeds_of(weights.config, x, None, lengths)), y) < 1e-5
    assert_same(jax_lstm.load_onnx(model, cell="gru"), with_config(weights, time_major=False, keep_order=True))


def test_a_stored_state_with_different_rows_fixes_the_batch():
    weights, x = random_weights(num_layers=2), random_array(3, 4, 5)
    weights = with_config(weights, initial_carry=(random_carry(weights.config, 1)[0], random_array(2, 3, 4)))
    model = jax_lstm.to_onnx(weights)
    assert model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 3
    assert relative_error(run(model, x=x), reference_lstm(weights, x)[1]) < 1e-5
    assert_same(jax_lstm.load_onnx(model), weights)


def test_default_constants_load_back_exactly():
    weights = random_weights(activations=[tuple(map(Activation, ("hardsigmoid", "leakyrelu", "elu")))])
    model, x = jax_lstm.to_onnx(weights), random_array(3, 4, 5)
    assert relative_error(run(model, x=x), reference_lstm(weights, x)[1]) < 1e-5
    assert_same(jax_lstm.load_onnx(model), weights)


@pytest.mark.parametrize(("dtype", "stored"), [("bfloat16", "float32"), ("float16", "float32"), ("float64", "float64")])
def test_no_weight_is_rounded(dtype, stored):
    weights = jax.tree.map(lambda array: (np.asarray(array, np.float64) / 3).astype(dtype), random_weights())
    model = jax_lstm.to_onnx(weights)
    onnx.checker.check_model(model, full_check=True)
    assert_same(jax_lstm.load_onnx(model), jax.tree.map(lambda array: array.astype(stored), weights))


def test_the_whole_model_runs_here_too(cpu):
    weights, x, lengths = random_weights(num_layers=2), random_array(3, 4, 5), np.int32([4, 0, 2])
    carry = random_carry(weights.config, 3)
    apply, params = jax_lstm.load_onnx_model(jax_lstm.to_onnx(weights, state=True, lengths=True))
    outputs = jax.jit(apply)(params, feeds_of(weights.config, x, carry, lengths))
    (c, h), y = reference_lstm(weights, x, carry, lengths)
    assert relative_error(outputs, {"y": y, "final_c": c, "final_h": h}) < 1e-5


def test_refusals():
    required = random_weights(required_inputs=("initial_carry", "seq_lengths"))
    for weights, options, error, message in [
        (random_weights(proj_size=2), {}, ValueError, "no projection"),
        (required, {"lengths": True}, ValueError, "need initial_carry.*state=True"),
        (required, {"state": True}, ValueError, "need seq_lengths.*lengths=True"),
        (random_weights(), {"lengths": np.array([1, 2])}, TypeError, "lengths must be True or False"),
        ({"params": {}}, {}, TypeError, "to_weights"),
    ]:
        with pytest.raises(error, match=message):
            jax_lstm.to_onnx(weights, **options)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jax_lstm.to_onnx)(random_weights())
