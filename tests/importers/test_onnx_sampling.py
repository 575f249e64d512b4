"""Models that draw random numbers, and models of which only some outputs are wanted."""

import jax
import numpy as np
import onnx
import pytest
from onnx_builder import HIDDEN, INPUT, Builder, X, run

import jax_lstm
from reference import relative_error

KEY, F = jax.random.key(0), np.float32
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def policy():
    """As Unity's ML-Agents exports one: a sampled action beside the best, and a value from a further input."""
    b = Builder()
    memory = b.lstm(b.input(), outputs=2)[1]
    logits = b.MatMul(b.Squeeze(memory, [0]), 9 * b.random(HIDDEN, 3))
    sampled = b.Multinomial(logits, dtype=7, sample_size=4000, name="draw")
    value = b.MatMul(b.input("goal", [2]), b.random(2, 2))
    names = {"sampled": sampled, "best": b.ArgMax(logits, axis=1), "chances": b.Softmax(logits), "value": value}
    b.nodes += [onnx.helper.make_node("Identity", [source], [name]) for name, source in names.items()]
    return b.model(*names)


FEEDS = {"x": X, "goal": F([1, 2])}


def test_a_policy_samples_from_its_key():
    apply, params = jax_lstm.load_onnx_model(model := policy(), precision="highest")
    first, again, other = (jax.jit(apply)(params, FEEDS, key=jax.random.key(seed)) for seed in (0, 0, 1))
    sampled, best, chances, _ = run(model, **FEEDS)
    assert first["sampled"].shape == sampled.shape and first["sampled"].dtype == np.int32
    np.testing.assert_array_equal(first["best"], best)
    np.testing.assert_allclose(np.eye(3)[first["sampled"]].mean(axis=1), chances, atol=0.03)
    assert (first["sampled"] == again["sampled"]).all() and (first["sampled"] != other["sampled"]).any()
    with pytest.raises(ValueError, match=r"node 'draw' samples.*key=.*outputs=\['best', 'chances', 'value'\]"):
        apply(params, FEEDS)
    with pytest.raises(TypeError, match="key must be one random key"):
        apply(params, FEEDS, key=0)


def test_only_some_outputs():
    model = policy()
    _, whole = jax_lstm.load_onnx_model(model)
    apply, params = jax_lstm.load_onnx_model(model, precision="highest", outputs=["chances"])
    assert len(params) == 4 and params.keys() < whole.keys()
    for arguments in ((params, {"x": X}), (whole, FEEDS)):
        [(name, chances)] = jax.jit(apply)(*arguments).items()
        assert name == "chances" and relative_error(chances, run(model, **FEEDS)[2]) < 1e-5
    for outputs, message in ((["chance"], "some of the model's outputs.*'chances'"), ([], "some"), ("best", "a list")):
        with pytest.raises((ValueError, TypeError), match=message):
            jax_lstm.load_onnx_model(model, outputs=outputs)


def test_what_other_outputs_need_is_not_refused():
    b = Builder()
    y = b.Relu(b.input())
    with pytest.raises(ValueError, match=rf"The outputs=\['{y}'\] need none of this"):
        jax_lstm.load_onnx_model(b.model(y, b.Det(y)))
    label = b.Identity(b.input("label", [1], onnx.TensorProto.STRING))
    apply, params = jax_lstm.load_onnx_model(b.model(y, b.Det(y), label), outputs=[y])
    np.testing.assert_array_equal(apply(params, {"x": X})[y], np.maximum(X, 0))


def test_the_draws_have_onnxruntimes_distributions_and_are_independent():
    b, x = Builder(), np.full((100, 200), 0.2, F)
    b.input(shape=x.shape)
    model = b.model(
        b.RandomNormal(shape=x.shape, mean=1.0, scale=0.5, seed=1.0),
        b.RandomNormalLike(b.ConstantOfShape(list(x.shape)), seed=1.0),
        b.RandomNormalLike("x", seed=2.0),
        b.RandomUniform(shape=x.shape, low=-1.0, high=2.0, seed=1.0),
        b.RandomUniformLike("x", seed=1.0),
        b.Bernoulli("x", seed=1.0),
    )
    apply, params = jax_lstm.load_onnx_model(model)
    draws = np.stack(list(jax.jit(apply)(params, {"x": x}, KEY).values())).reshape(6, -1)
    expected = np.reshape(run(model, x=x), (6, -1))
    for statistic in (np.mean, np.std):
        np.testing.assert_allclose(statistic(draws, axis=1), statistic(expected, axis=1), atol=0.03)
    np.testing.assert_allclose(np.corrcoef(draws), np.eye(6), atol=0.03)


@pytest.mark.slow
def test_each_step_of_a_loop_draws_anew_and_jit_changes_nothing():
    b, loop, scan = Builder(), Builder("loop"), Builder("scan")
    loop.input("i", [], onnx.TensorProto.INT64), loop.input("go", [], onnx.TensorProto.BOOL), scan.input("step", None)
    inner = scan.Loop(2, True, body=loop.graph("go", loop.RandomUniform(shape=[INPUT])))
    apply, params = jax_lstm.load_onnx_model(b.model(y := b.Scan(b.input(), body=scan.graph(inner), num_scan_inputs=1)))
    draws = apply(params, {"x": X}, KEY)[y]
    assert len(np.unique(draws)) == draws.size == len(X) * 2 * INPUT
    np.testing.assert_array_equal(jax.jit(apply)(params, {"x": X}, KEY)[y], draws)
