"""A program's kernels are compiled side by side, before XLA comes to them. Run as a program, it is a test's child."""

import functools
import os
import re
import subprocess
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu
from problems import answer, outputs, problem, solve
from tracing import no_kernels

from pallas_kernels import precompile
from reference import relative_error

FORWARD = ["forward", "forward_redo", "operands", "projection", "weights"]
GRADIENT = sorted(["backward", "backward_redo", "dw", "dx", *FORWARD, "small_rows"])
small = functools.partial(problem, hidden=32, direction="forward", extras=())


def lower(function, *arguments):
    with no_kernels():
        return jax.jit(lambda *each: function(*each)).trace(*arguments).lower(lowering_platforms=("cuda",))


def names(kernels):
    return sorted(re.search(rb"lstm_([a-z_]+?)_mosaic_gpu", dict(each)["module"])[1].decode() for each in kernels)


@pytest.fixture(name="compiled")
def recorded_compilations(monkeypatch):
    """The kernels that a process with a GPU would compile."""
    kernels = []
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(precompile, "_started", {})
    monkeypatch.setattr(precompile, "_compile", kernels.append)
    return kernels


def test_a_gradients_kernels_are_all_compiled_at_once_and_before_lowering_returns(compiled, monkeypatch):
    together = threading.Barrier(len(GRADIENT), timeout=60)
    monkeypatch.setattr(precompile, "_threads", ThreadPoolExecutor(together.parties))
    monkeypatch.setattr(precompile, "_compile", lambda kernel: (together.wait(), compiled.append(kernel)))
    lower(solve, small())
    assert names(compiled) == GRADIENT


def test_a_backward_pass_in_a_program_of_its_own_is_compiled_too(compiled):
    p = small()
    results, pull_back = jax.eval_shape(lambda x: jax.vjp(lambda x: outputs(p._replace(x=x)), x), p.x)
    lower(lambda pull_back, cotangents: pull_back(cotangents), pull_back, results)
    assert "backward" in names(compiled) and "forward" not in names(compiled)


def test_the_callers_own_kernels_and_later_programs_are_left_alone(compiled):
    def copy(source, target):
        target[...] = source[...]

    theirs, row = plgpu.kernel(copy, out_type=jax.ShapeDtypeStruct((128,), jnp.float32)), jnp.zeros(128)
    lower(lambda p, row: (outputs(p), theirs(row)), small(), row)
    lower(theirs, row)
    assert names(compiled) == FORWARD


@no_kernels()
def test_nothing_is_compiled_for_an_export(compiled):
    unchecked = [jax.export.DisabledSafetyCheck.custom_call("mosaic_gpu_v2")]
    jax.export.export(jax.jit(lambda p: outputs(p)), platforms=["cuda"], disabled_checks=unchecked)(small())
    assert not compiled


def test_with_a_persistent_cache_they_go_into_it(monkeypatch):
    seen = []
    program = types.SimpleNamespace(compile=lambda: seen.append(jax.config.jax_persistent_cache_min_compile_time_secs))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(precompile, "_started", {})
    monkeypatch.setattr(precompile, "_program", lambda _: program)
    lower(outputs, small())
    assert seen == [0] * len(FORWARD)


def test_two_threads_do_not_compile_one_kernel(compiled):
    p = small()
    programs = [jax.jit(lambda p: outputs(p)).trace(p) for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda traced: traced.lower(lowering_platforms=("cuda",)), programs))
    assert names(compiled) == FORWARD


@pytest.mark.parametrize("options", [{}, {"cell": "gru", "direction": "forward"}], ids=["lstm", "gru"])
def test_another_length_needs_no_other_kernel(compiled, monkeypatch, options):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    lower(solve, problem(hidden=32, steps=5, **options))
    first = len(compiled)
    for steps in (6, 301):
        lower(solve, problem(hidden=32, steps=steps, **options))
    assert len(compiled) == first >= len(GRADIENT)


@pytest.mark.slow
def test_a_first_call_from_a_thread_that_outlives_the_main_one():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run([sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=240)
    assert child.stdout.split() == FORWARD, child.stderr


def call_after_the_main_thread():
    p, kernels = small(), []
    threading.main_thread().join()
    jax.default_backend, precompile._compile = lambda: "gpu", kernels.append
    lower(outputs, p)
    print(*names(kernels))


def test_a_kernels_own_program_has_the_same_custom_call(compiled, monkeypatch):
    def calls(lowered):
        return set(re.findall(r"mhlo.backend_config = \{kernel_hash = .*?, uses_xla\w+ = \w+", lowered.as_text()))

    expected = calls(lower(outputs, small()))
    monkeypatch.undo()
    assert len(expected) == len(FORWARD)
    assert set().union(*(calls(precompile._program(each)) for each in compiled)) == expected


@pytest.mark.gpu
def test_the_gpus_compiler_takes_each_kernel_alone(monkeypatch):
    monkeypatch.setattr(precompile, "_started", {})
    p = small(steps=13)
    assert relative_error(jax.jit(solve)(p), answer(p)) < 2e-3
    assert [each.result() for each in precompile._started.values()] == [None] * len(GRADIENT)


if __name__ == "__main__":
    threading.Thread(target=call_after_the_main_thread).start()
