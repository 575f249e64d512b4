"""Traces only the kernels that a test looks at. Tracing is most of what a test of a kernel costs."""

import contextlib
import re
from unittest import mock

import jax
from jax._src.pallas import mpmd

from pallas_kernels.recurrence.redo.launch import Place

# It is part of `jit`'s cache key, so a trace with empty kernels never reaches another test.
_pattern = jax.make_user_context("")
_redoes = jax.make_user_context(True)


@contextlib.contextmanager
def only_kernels(pattern):
    """Gives an empty body to each kernel whose name does not match."""
    original = mpmd._mpmd_map

    def launch(bodies, *arguments, name, **keywords):
        if not re.search(pattern, name):
            bodies = [(mesh, lambda *_, **__: None) for mesh, _ in bodies]
        return original(bodies, *arguments, name=name, **keywords)

    with _pattern(pattern), mock.patch.object(mpmd, "_mpmd_map", launch):
        yield


def no_kernels():
    """For a test of what is launched, and not of what a launch does."""
    return only_kernels("^$")


@contextlib.contextmanager
def empty_redos():
    """A redo still chooses its sequences, and writes their flags and a handover's scales. It then does nothing."""
    with _redoes(False), mock.patch.object(Place, "share_out", lambda *_: None):
        yield
