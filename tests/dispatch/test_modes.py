"""JAX's debugging modes."""

import functools

import jax
import numpy as np
import pytest
from problems import answer, problem, solve
from stand_in import forget_layers, stand_in  # noqa: F401

import jax_lstm
from reference import relative_error

CLOSE = 1e-5


def clean(**options):
    """A padded problem with no NaN of its own."""
    p = problem(direction="forward", extras=("lengths",), **options)
    return p._replace(x=np.nan_to_num(p.x))


def test_debug_nans_passes_over_the_tapes_padding(kernels):
    p = clean()
    with jax.debug_nans(True):
        assert relative_error(solve(p), answer(p)) < CLOSE


@pytest.mark.parametrize("spoiled", ["x", "cotangents"])
@pytest.mark.parametrize(
    "function", [solve, pytest.param(jax.jit(solve), marks=pytest.mark.slow)], ids=["eager", "jit"]
)
def test_debug_nans_finds_a_real_one(kernels, function, spoiled):
    p = clean()
    p = p._replace(**{spoiled: jax.tree.map(lambda array: array * np.nan, getattr(p, spoiled))})
    with jax.debug_nans(True), pytest.raises(FloatingPointError) as raised:
        function(p)
    assert "bitcast" not in str(raised.value), "the tape is not to blame"


def test_xla_cancels_the_tapes_casts(kernels):
    assert "bitcast-convert" not in jax.jit(solve).lower(clean(time_major=False)).compile().as_text()


def test_disable_jit(kernels):
    p = clean()
    with jax.disable_jit():
        assert relative_error(solve(p), answer(p)) < CLOSE
    assert ("backward", 1, 4) in kernels.traced


@pytest.mark.slow
def test_the_real_kernels_are_lowered_under_disable_jit():
    forget_layers()
    with jax.disable_jit():
        jaxpr = jax.make_jaxpr(solve)(p := clean())
    run = jax.jit(functools.partial(jax.core.eval_jaxpr, jaxpr.jaxpr, jaxpr.consts))
    assert "mosaic_gpu" in run.trace(*jax.tree.leaves(p)).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("team", "hidden", "batch"), [("bulk", 768, 640), ("specialized", 520, 80), ("streams", 2150, 80)]
)
def test_a_large_team_is_lowered_with_implicit_promotion_forbidden(strict_cpu, team, hidden, batch):
    p = problem(hidden=hidden, batch=batch, steps=3, direction="forward")
    assert team in jax_lstm.explain(*p[:5], implementation="mosaic")
    assert "mosaic_gpu" in jax.jit(solve).trace(p).lower(lowering_platforms=("cuda",)).as_text()
