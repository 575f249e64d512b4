"""Finds a function's kernels, and empties those that a test does not look at. Tracing one is most of what it costs."""

import contextlib
from unittest import mock

import jax
import jax.extend
from jax._src.pallas import mpmd

from pallas_kernels.kernel import launch_p
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.redo.launch import Place

# It is part of `jit`'s cache key, so a trace with empty kernels never reaches another test.
_bodies = jax.make_user_context(True)
_redoes = jax.make_user_context(True)
_constants = jax.make_user_context(())


def launches(function, *arguments):
    """Their equations."""

    def find(jaxpr):
        for equation in jaxpr.eqns:
            if equation.primitive is launch_p:
                yield equation
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from find(inner)

    return list(find(jax.make_jaxpr(function)(*arguments).jaxpr))


def kernels_of(function, *arguments):
    return [each.params["call"].kernel for each in launches(function, *arguments)]


@contextlib.contextmanager
def no_kernels():
    """For a test of what is lowered, and not of what a launch does."""
    original = mpmd._mpmd_map

    def launch(bodies, *arguments, **keywords):
        return original([(mesh, lambda *_, **__: None) for mesh, _ in bodies], *arguments, **keywords)

    with _bodies(False), mock.patch.object(mpmd, "_mpmd_map", launch):
        yield


@contextlib.contextmanager
def with_constants(target, **constants):
    with _constants((*_constants.value, *constants.items())), mock.patch.multiple(target, **constants):
        yield


def giving_up_after(tries):
    return with_constants(spin, TRIES=tries, TRIES_PER_STEP=0)


@contextlib.contextmanager
def empty_redos():
    """A redo still chooses its sequences, and writes their flags and a handover's scales. It then does nothing."""
    with _redoes(False), mock.patch.object(Place, "share_out", lambda *_: None):
        yield
