"""Small problems for one call, and their float64 answers."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import jax_lstm
from jax_lstm._core.activations import STANDARD_ACTIVATIONS, Activation
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm

HARD = (Activation("hardsigmoid"), Activation("tanh"), Activation("softsign"))
# Options of `problem` for each cell on the kernels but the standard one.
CELLS = {
    "gru": {"cell": "gru"},
    "onnx": {"peepholes": True, "clip": 3.0, "input_forget": True, "activations": (HARD, STANDARD_ACTIVATIONS)},
}


class Problem(NamedTuple):
    weights: Any
    x: Any
    carry: Any
    lengths: Any
    resets: Any
    cotangents: Any


def problem(seed=0, *, batch=4, steps=5, hidden=3, time_major=False, extras=("carry", "lengths", "resets"), **config):
    """With lengths, the input's padding is NaN, and the rows include a full and an empty one."""
    rng = np.random.default_rng(seed)
    weights = random_weights(2, hidden, seed=seed, **{"direction": "bidirectional"} | config)
    x = random_array(batch, steps, 2, seed=seed + 1)
    dy = random_array(batch, steps, weights.config.output_size, seed=seed + 2)
    lengths = rng.permutation([steps, 0, *rng.integers(1, steps, batch - 2)]).astype(np.int32)
    resets = rng.random((batch, steps)) < 0.3
    if "lengths" in extras:
        x[np.arange(steps) >= lengths[:, None]] = np.nan
    if time_major:
        x, dy, resets = x.swapaxes(0, 1), dy.swapaxes(0, 1), resets.T
    return Problem(
        weights,
        x,
        random_carry(weights.config, batch, seed=seed + 3) if "carry" in extras else None,
        lengths if "lengths" in extras else None,
        resets if "resets" in extras else None,
        (random_carry(weights.config, batch, seed=seed + 4), dy),
    )


def outputs(p, *, implementation="mosaic", **options):
    run = getattr(jax_lstm, p.weights.config.cell)
    return run(p.weights, p.x, p.carry, p.lengths, p.resets, implementation=implementation, **options)


def with_gradients(function, p):
    """`function(p)`, and the gradients of the weights, the input and the carry for the problem's cotangents."""
    result, pull_back = jax.vjp(lambda w, x, c: function(p._replace(weights=w, x=x, carry=c)), p.weights, p.x, p.carry)
    return result, pull_back(p.cotangents)


def solve(p, **options):
    return with_gradients(functools.partial(outputs, **options), p)


def answer(p, time_major=False):
    """What `solve` must return."""
    rest = p.carry, p.lengths, p.resets, time_major
    dweights, dx, dcarry = reference_gradients(p.weights, p.x, p.cotangents, *rest)
    return reference_lstm(p.weights, p.x, *rest), (dweights, dx, None if p.carry is None else dcarry)


def stack(trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def share(problems, *fields):
    """The problems with the first one's `fields`, then the same as arguments and `in_axes` for `vmap`."""
    shared = {field: getattr(problems[0], field) for field in fields}
    problems = [p._replace(**shared) for p in problems]
    in_axes = Problem(*(None if field in fields else 0 for field in Problem._fields))
    return problems, stack(problems)._replace(**shared), in_axes


def row_specs(time_major=False):
    """A problem's specs when its batch is split over the mesh axis "data"."""
    first, second = PartitionSpec("data"), PartitionSpec(None, "data")
    sequence = second if time_major else first
    return Problem(PartitionSpec(), sequence, second, first, sequence, (second, sequence))


def mesh_of(axis_type):
    return jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])


def place(tree, mesh, specs):
    return jax.device_put(tree, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
