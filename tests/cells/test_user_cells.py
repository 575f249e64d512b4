"""The benchmark's cells: on the stand-in, in the interpreter and on a GPU."""

import functools

import jax
import pytest
from compare import error, in_float64, on_kernels, with_gradients
from interpreter import interpret
from stand_in import stand_in  # noqa: F401

from benchmarking.user_cells import CELLS, Sizes
from jax_lstm._transforms import passes
from reference import relative_error

SMALL = Sizes(inputs=5, hidden=24, steps=6, batch=3)


def both(name, **options):
    return (functools.partial(CELLS[name].run, scan, **options) for scan in (on_kernels, jax.lax.scan))


@pytest.mark.parametrize("name", CELLS)
def test_results_and_gradients(kernels, name):
    assert error(*both(name), *CELLS[name].problem(SMALL)) < 1e-5
    assert ("backward", 1, SMALL.batch) in kernels.traced


@pytest.mark.slow
@pytest.mark.parametrize("name", CELLS)
def test_in_the_interpreter(name, monkeypatch):
    monkeypatch.setattr(passes, "on_gpu", lambda array: array)
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    problem, (fused, plain) = CELLS[name].problem(SMALL._replace(steps=4)), both(name)
    with jax.default_matmul_precision("highest"):
        actual = interpret(functools.partial(with_gradients, fused), *problem)
    assert relative_error(actual, in_float64(plain, *problem)) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "tolerance"), [("highest", 1e-5), ("default", 3e-3)])
@pytest.mark.parametrize("name", CELLS)
def test_on_a_gpu(name, precision, tolerance):
    """At the default precision, a cell that TF32 itself serves badly may have five times its error."""
    sizes = CELLS[name].shape._replace(steps=6 if name == "spiking" else 40, batch=19)
    problem, (fused, plain) = CELLS[name].problem(sizes), both(name)
    with jax.default_matmul_precision(precision):
        actual = error(fused, plain, *problem)
        assert actual < tolerance or (precision == "default" and actual < 5 * error(plain, plain, *problem))
