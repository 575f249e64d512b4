"""The peers that run one of `user_cells.py`: `jax_lstm.scan` and `lax.scan`."""

import functools
from typing import Any

import jax
import numpy as np

import jax_lstm
from benchmarking.cases import Case
from benchmarking.report import LAX_SCAN, OUR_SCAN
from benchmarking.user_cells import CELLS, Params, Sizes

SCANS: dict[str, Any] = {OUR_SCAN: jax_lstm.scan, LAX_SCAN: jax.lax.scan}


def call(case: Case, params: Params, init: tuple, xs: tuple, *dys: Any) -> tuple[Any, ...]:
    """The outputs, and in training the gradients of the parameters and of x."""

    def apply(params: Params, x: jax.Array) -> Any:
        with jax.default_matmul_precision(case.precision):
            return CELLS[case.shape.user_cell].run(SCANS[case.peer], params, init, (x, *xs[1:]))[1]

    if not case.train:
        return (apply(params, xs[0]),)
    ys, pull_back = jax.vjp(apply, params, xs[0])
    return ys, *pull_back(*dys)


def arguments(case: Case) -> tuple[Any, ...]:
    """Those of `call`, after the case."""
    shape = case.shape
    return _draw(shape.user_cell, Sizes(shape.input, shape.hidden, shape.steps, shape.batch))[: 3 + case.train]


@functools.lru_cache(2)
def _draw(name: str, sizes: Sizes) -> tuple[Any, ...]:
    problem, rng = CELLS[name].problem(sizes), np.random.default_rng(1)
    _, ys = jax.eval_shape(functools.partial(CELLS[name].run, jax.lax.scan), *problem)
    return *problem, jax.tree.map(lambda y: rng.standard_normal(y.shape, np.float32), ys)
