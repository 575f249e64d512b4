"""A cell's forward step as a sweep, and the backward one, which JAX derives from it."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels.cell import Cell, Operands, Total
from pallas_kernels.rounds.sweep import Product, Sum, Sweep, Traced, in_rounds

type Values = Sequence[Any]
"""Scalars while a step is traced, and their numbers in its program afterwards."""


class ForwardArguments(NamedTuple):
    """`projected` is for the gates that have an input, and `products` for the recurrent ones."""

    projected: Values
    biases: Values
    states: Values
    operands: Operands[Values]
    reset: Values
    products: Values
    totals: Values


class Tape[T](NamedTuple):
    """The arguments of the cell's step."""

    gates: T
    totals: T
    states: T


class ForwardResults(NamedTuple):
    """The cell's results come first, so they keep their numbers."""

    of_cell: Values
    tape: Tape[Values]


class BackwardArguments(NamedTuple):
    """`following` counts the units after the thread's. The last two come from the rounds."""

    tape: Tape[Values]
    operands: Operands[Values]
    reset: Values
    following: Any
    dys: Values
    dstates: Values
    dvectors: Values
    dtotals: Values


class BackwardResults(NamedTuple):
    """The cotangents of the cell's arguments. Those of the totals are one unit's share."""

    tape: Tape[Values]
    operands: Operands[Values]


type ForwardSweep = Sweep[ForwardArguments, ForwardResults]
type BackwardSweep = Sweep[BackwardArguments, BackwardResults]


@functools.lru_cache(256)
def forward_sweep(cell: Cell, hidden: int, saves: bool, resets: bool = False) -> ForwardSweep:
    assert cell.rounds

    def step(given: ForwardArguments) -> ForwardResults:
        gates, states = list(given.biases), _unless_reset(given.reset, given.states)
        for gate, term in zip(
            cell.input_gates + cell.recurrent_gates, [*given.projected, *given.products], strict=True
        ):
            gates[gate] += term
        results = cell.step([*gates, *given.totals], states, given.operands)
        return ForwardResults(list(results), Tape(gates, given.totals, states))

    counts = len(cell.input_gates), len(cell.gates), cell.states, cell.operands, resets, len(cell.recurrent_gates)
    traced = Traced.of(step, ForwardArguments(*_so_many((*counts, cell.totals))))
    given = traced.arguments
    products = [
        Product(block, vector, given.products[cell.recurrent_gates.index(gate)])
        for block, (gate, vector) in enumerate(cell.rounds.products)
    ]
    sums = list(map(Sum, cell.rounds.totals, cell.rounds.by_total(given.totals)))
    read, written = _count(given.projected, given.operands[2:], given.reset), len(cell.outputs)
    if saves:
        written += _count(kept(cell, hidden), cell.rounds.vectors)
    held = 2 * read + written + _count(given.biases, given.states, given.operands[:2])
    return Sweep(traced, list(in_rounds(traced.program, products, sums)), held)


@functools.lru_cache(256)
def backward_sweep(cell: Cell, hidden: int, resets: bool = False) -> BackwardSweep:
    rounds = cell.rounds
    assert rounds

    def forward(tape: Tape[Values], operands: Operands[Values]) -> list[Any]:
        return list(cell.step([*tape.gates, *tape.totals], tape.states, operands))

    def step(given: BackwardArguments) -> BackwardResults:
        results, pull_back = jax.vjp(forward, given.tape, given.operands)
        terms = [
            *enumerate(given.dstates),
            *zip(cell.outputs, given.dys, strict=True),
            *zip(rounds.vectors, given.dvectors, strict=True),
        ]
        for total, (mean, *_), (dtotal, *dspread) in zip(
            rounds.totals, rounds.by_total(given.tape.totals), rounds.by_total(given.dtotals), strict=True
        ):
            for n, left_out in zip(total.summands, total.left_out, strict=True):
                term = dtotal * (1 / total.count(hidden)) + 2 * dspread[0] * (results[n] - mean) if dspread else dtotal
                terms.append((n, jnp.where(given.following >= left_out, term, 0.0) if left_out else term))
        by_result = ([term for n, term in terms if n == result] or [jnp.float32(0)] for result in range(len(results)))
        tape, operands = pull_back([sum(each[1:], each[0]) for each in by_result])
        return BackwardResults(tape._replace(states=_unless_reset(given.reset, tape.states)), operands)

    tape, operands, reset, *others = _so_many(
        (
            Tape(len(cell.gates), cell.totals, cell.states),
            cell.operands,
            resets,
            len(cell.outputs),
            cell.states,
            len(rounds.vectors),
            cell.totals,
        )
    )
    traced = Traced.of(step, BackwardArguments(tape, operands, reset, 0, *others))
    given, cotangents = traced.arguments, traced.results
    products = [
        Product(block, cotangents.tape.gates[gate], given.dvectors[rounds.vectors.index(vector)])
        for block, (gate, vector) in enumerate(rounds.products)
    ]
    sums = [Sum(Total((share,), (0,)), [n]) for share, n in zip(cotangents.tape.totals, given.dtotals, strict=True)]
    read = sum(map(traced.is_read, jax.tree.leaves((given.tape, given.operands[2:], given.reset, given.dys))))
    moving = sum(not traced.is_zero(n) for n in jax.tree.leaves(cotangents.operands))
    held = 2 * read + moving + _count(cotangents.tape.gates, given.dstates, given.operands[:2])
    return Sweep(traced, list(in_rounds(traced.program, products, sums)), held)


def kept(cell: Cell, hidden: int) -> Tape[list[int]]:
    """Which of each kind of the step's arguments the backward pass reads."""
    step = backward_sweep(cell, hidden).step
    return Tape(*([n for n, argument in enumerate(kind) if step.is_read(argument)] for kind in step.arguments.tape))


def _unless_reset(reset: Values, states: Values) -> list[Any]:
    return [jnp.where(reset[0] != 0, 0.0, state) if reset else state for state in states]


def _so_many(counts: Any) -> Any:
    return jax.tree.map(lambda count: [0] * count, counts)


def _count(*trees: Any) -> int:
    return len(jax.tree.leaves(trees))
