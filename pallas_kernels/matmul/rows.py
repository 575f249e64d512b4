"""Launches jobs in which a few adjacent threads take each row of a matrix."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels import ptx
from pallas_kernels.indexing import divide, divide_up
from pallas_kernels.kernel import AnyRows, Kernel, bind, cluster_index
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.order import Number, share
from pallas_kernels.ptx import WARPGROUP, Lanes

_RESIDENT = 8  # blocks on a multiprocessor, which is enough to keep device memory busy


class Row(NamedTuple):
    """A thread's row, which `exists` unless it only fills up the block, and which of its `lanes` the thread is."""

    number: Lanes
    exists: Lanes
    lane: Lanes
    lanes: int


class RowJob(NamedTuple):
    """`run` takes a launch's operands, its results and a `Row`. Like a kernel's body, it is no closure."""

    run: Callable[..., None]
    rows: int
    lanes: int


def for_each_row[Results](jobs: Sequence[RowJob], name: str, operands: Any, results: Results) -> Results:
    """Runs several jobs in one launch."""
    body = bind(_run_once, tuple(jobs))
    return Kernel(name, body, _starts(jobs)[-1])(operands, results)


def for_each_step[Results](layer: Layer, jobs: Sequence[RowJob], name: str, operands: Any, results: Results) -> Results:
    """The same, for jobs that have their `rows` at each step, and take the layer first."""
    blocks = _RESIDENT * layer.options.device.multiprocessors
    return layer.without_team.launch(
        Kernel(name, bind(_run_steps, tuple(jobs), blocks), blocks), AnyRows(operands), AnyRows(results)
    )


def _run_once(jobs: Sequence[RowJob], operands: Any, results: Any) -> None:
    _run_block(jobs, operands, results, cluster_index())


def _run_steps(jobs: Sequence[RowJob], blocks: int, layer: Layer, operands: Any, results: Any) -> None:
    jobs = [RowJob(functools.partial(run, layer), rows * layer.steps, lanes) for run, rows, lanes in jobs]
    block = cluster_index()
    count = share(_starts(jobs)[-1], block, blocks)
    lax.fori_loop(jnp.int32(0), count, lambda n, _: _run_block(jobs, operands, results, n * blocks + block), None)


def _starts(jobs: Sequence[RowJob]) -> list[Any]:
    """Each job's first block, and the count of all."""
    return list(itertools.accumulate((divide_up(job.rows, WARPGROUP // job.lanes) for job in jobs), initial=0))


def _run_block(jobs: Sequence[RowJob], operands: Any, results: Any, block: Number) -> None:
    def run(job: RowJob, start: Number) -> None:
        line, lane = divide(ptx.thread_index(), job.lanes)
        number = (block - start) * (WARPGROUP // job.lanes) + line
        job.run(operands, results, Row(number, number < job.rows, lane, job.lanes))

    for job, (start, stop) in zip(jobs, itertools.pairwise(_starts(jobs)), strict=True):
        pl.when((block >= start) & (block < stop))(functools.partial(run, job, start))
