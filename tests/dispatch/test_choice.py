"""Which path a call takes on each kind of machine, with made-up GPUs."""

import warnings

import jax
import numpy as np
import pytest
from machines import AMPERE, CPU, HOPPER, THOR, TURING, UNKNOWN, made_up_machine  # noqa: F401
from problems import answer, outputs, problem, solve
from stand_in import stand_in  # noqa: F401
from tracing import no_kernels

import jax_lstm
from jax_lstm._core import dispatch
from jax_lstm._core.activations import STANDARD_ACTIVATIONS, Activation
from reference import random_array, random_weights, relative_error

X = jax.ShapeDtypeStruct((2, 9, 5), np.float32)

pytestmark = pytest.mark.filterwarnings("error:jax_lstm runs")


def trace(weights, x=X, **options):
    run = getattr(jax_lstm, weights.config.cell)
    return jax.jit(lambda weights, x: run(weights, x, **options)).trace(weights, x)


REFUSED = [
    (HOPPER, {"cell": "gru", "reset_after": False, "hidden_size": 1536}, "do not hold 3 matrices"),
    (TURING, {}, "Tesla T4 has 7.5"),
    (UNKNOWN, {}, "NVIDIA X has 13.0"),
]


@pytest.mark.parametrize(("gpu", "config", "reason"), REFUSED)
def test_a_refusal_gives_one_reason_everywhere(machine, gpu, config, reason):
    machine(gpu)
    weights = jax.eval_shape(lambda: random_weights(**config))
    explanation = jax_lstm.explain(weights, X)
    assert explanation.startswith("xla")
    assert reason in explanation
    with pytest.raises(ValueError, match=f'"mosaic" cannot run this call.*{reason}'):
        trace(weights, implementation="mosaic")
    trace(weights, implementation="xla")
    with pytest.warns(UserWarning, match=reason):
        trace(weights)


@pytest.mark.parametrize("precision", ["default", "highest"])
@pytest.mark.parametrize("hidden", [1800, 4225])
def test_weights_that_the_chip_cannot_hold_are_streamed(machine, hidden, precision):
    machine(HOPPER)
    weights = jax.eval_shape(lambda: random_weights(hidden_size=hidden))
    explanation = jax_lstm.explain(weights, X, precision=precision)
    assert explanation.startswith("mosaic") and "which streams" in explanation


@pytest.mark.parametrize(("x_dtype", "weights_dtype"), [(np.float64, np.float32), (np.float32, np.float64)])
def test_float64_is_refused(machine, x_dtype, weights_dtype):
    machine(HOPPER)
    with jax.enable_x64():
        arguments = random_weights(dtype=weights_dtype), X.update(dtype=x_dtype)
        assert "float64" in jax_lstm.explain(*arguments)
        with pytest.raises(ValueError, match="float64"):
            trace(*arguments, implementation="mosaic")


def test_a_mix_of_gpus_is_refused_and_each_alone_is_not(machine):
    machine(HOPPER, AMPERE)
    assert "xla" in (explanation := jax_lstm.explain(random_weights(), X)) and "A100 and NVIDIA H100" in explanation
    for gpu in (HOPPER, AMPERE):
        machine(gpu, gpu)
        assert jax_lstm.explain(random_weights(), X).startswith("mosaic")


def test_the_warning_comes_once_and_points_at_the_caller(machine):
    machine(TURING)
    with warnings.catch_warnings(record=True, action="always") as caught:
        trace(random_weights(num_layers=3))
        trace(random_weights(hidden_size=7))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_machine_without_a_gpu_neither_warns_nor_traces_the_kernels(kernels, machine):
    machine(CPU)
    trace(random_weights(cell="gru", reset_after=False, hidden_size=1536))
    trace(random_weights())
    assert kernels.traced == []
    assert "not run on a GPU" in jax_lstm.explain(random_weights(), X)
    assert jax_lstm.explain(random_weights(), X, implementation="mosaic").startswith("mosaic")


def test_an_array_on_the_cpu_of_a_gpu_machine_gets_no_warning(machine):
    machine(TURING)
    assert "not run on a GPU" in jax_lstm.explain(random_weights(), jax.device_put(random_array(2, 9, 5)))


@pytest.mark.parametrize("time_major", [False, True])
def test_few_steps_take_the_scan_path_without_a_warning(kernels, machine, time_major):
    machine(HOPPER)

    def path(steps, **options):
        x = X.update(shape=(steps, 50, 5) if time_major else (50, steps, 5))
        trace(random_weights(), x, time_major=time_major, **options)
        return jax_lstm.explain(random_weights(), x, time_major=time_major, **options).partition(":")[0]

    assert path(dispatch.FEW_STEPS) == "xla"
    assert kernels.traced == []
    assert path(dispatch.FEW_STEPS + 1) == "mosaic"
    assert path(1, implementation="mosaic") == "mosaic"


@pytest.mark.parametrize(
    "config",
    [
        {"activations": (STANDARD_ACTIVATIONS,)},
        {"activations": ((Activation("relu"),) * 3,)},
        {"cell": "gru", "activations": ((Activation("sigmoid"), Activation("relu")),)},
    ],
    ids=["standard", "unbounded lstm", "unbounded gru"],
)
def test_activations_that_are_spelled_out_run_on_the_kernels(machine, config):
    machine(HOPPER)
    assert jax_lstm.explain(random_weights(**config), X).startswith("mosaic")


@no_kernels()
def test_thor_gets_the_kernels(machine):
    machine(THOR)
    assert jax_lstm.explain(random_weights(), X).startswith("mosaic")
    assert "lstm_forward" in trace(random_weights()).lower(lowering_platforms=("cuda",)).as_text()


def test_the_kernels_are_planned_for_the_gpu_at_hand(machine):
    machine(HOPPER)
    options = {"time_major": False, "highest": True, "implementation": None, "weights_dtype": np.float32}
    choice = dispatch.choose(random_weights().config, X, **options)
    assert (choice.options.device.multiprocessors, choice.options.highest) == (114, True)


@no_kernels()
def test_a_call_traced_for_a_gpu_runs_on_the_cpu(machine):
    machine(HOPPER)
    p = problem()
    traced = jax.jit(lambda p: solve(p, implementation=None)).trace(p)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()
    assert relative_error(traced.lower().compile()(p), answer(p)) < 1e-5


@pytest.mark.parametrize("implementation", [None, "mosaic"])
def test_an_empty_input_needs_no_path(kernels, machine, implementation):
    machine(HOPPER)
    p = problem(extras=("carry",))
    carry, y = jax.jit(lambda p: outputs(p, implementation=implementation))(p._replace(x=p.x[:, :0]))
    assert (y.shape, relative_error(carry, p.carry), kernels.traced) == ((4, 0, 6), 0, [])
