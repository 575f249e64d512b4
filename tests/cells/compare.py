"""Compares a function whose loops are on the kernels with the same function on `lax.scan`, in float64."""

import functools
from typing import NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

import jax_lstm
from jax_lstm._compiler import launch
from reference import relative_error

on_kernels = functools.partial(jax_lstm.scan, implementation="mosaic")
T, B, F, H = 5, 3, 4, 6


class Arrays(NamedTuple):
    """What the tests' steps are made of. The weights are for four gates."""

    w: jax.Array
    r: jax.Array
    b: jax.Array
    c: jax.Array
    h: jax.Array
    x: jax.Array
    noise: jax.Array
    dt: jax.Array
    done: jax.Array


def arrays(batch=B):
    rng = np.random.default_rng(1)
    shapes = (4, F, H), (4, H, H), (4, H), (batch, H), (batch, H), (T, batch, F), (T, batch, H), (T, batch)
    return Arrays(*(rng.standard_normal(shape, "f") / 2 for shape in shapes), rng.random((T, batch)) < 0.4)


def launches_during(function, *arguments):
    with mock.patch.object(launch, "fused_layer", wraps=launch.fused_layer) as spy:
        function(*arguments)
    return [(call.kwargs["launch"], *call.args) for call in spy.call_args_list]


def launches_of(function, *arguments):
    return launches_during(jax.eval_shape, jax_lstm.fuse(function, "mosaic"), *arguments)


def cells_of(function, *arguments):
    return [each.options.cell for each, _ in launches_of(function, *arguments)]


def is_float(array):
    return jnp.issubdtype(array.dtype, jnp.floating)


def with_gradients(function, *arguments):
    """The results, and the gradient by every float argument of a sum of them with fixed weights."""
    leaves, tree = jax.tree.flatten(arguments)

    def loss(floats):
        results = function(*tree.unflatten(floats.get(n, leaf) for n, leaf in enumerate(leaves)))
        rng = np.random.default_rng(0)
        weighted = (each * rng.standard_normal(each.shape, "f") for each in filter(is_float, jax.tree.leaves(results)))
        return sum(each.sum() for each in weighted), results

    return jax.grad(loss, has_aux=True)({n: leaf for n, leaf in enumerate(leaves) if is_float(leaf)})[::-1]


def in_float64(function, *arguments):
    with jax.enable_x64():
        wide = jax.tree.map(lambda array: np.asarray(array, np.float64) if is_float(array) else array, arguments)
        return jax.device_get(jax.jit(functools.partial(with_gradients, function))(*wide))


def error(function, reference, *arguments, widen=True):
    """The largest relative error among results and gradients. Random draws differ in float64: do not `widen` those."""
    actual, plain = (jax.jit(functools.partial(with_gradients, each)) for each in (function, reference))
    expected = in_float64(reference, *arguments) if widen else plain(*arguments)
    results, gradients = actual(*arguments)
    dtypes = (
        jax.tree.map(lambda array: array.dtype, each) for each in (results, jax.eval_shape(reference, *arguments))
    )
    assert next(dtypes) == next(dtypes)
    return relative_error((results, gradients), expected)


def check_fused(kernels, function, *arguments, tolerance=1e-5, **options):
    """Checks `fuse(function)`, and that both passes ran on the stand-in."""
    assert error(jax_lstm.fuse(function, "mosaic"), function, *arguments, **options) < tolerance
    assert {"forward with saving", "backward"} <= {name for name, *_ in kernels.traced}
