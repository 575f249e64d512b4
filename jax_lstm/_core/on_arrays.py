"""A cell's step on whole arrays, with its products and its sums, for all directions at once.

The matrices are transposed outside the loop: XLA's CPU backend would copy them at every step. `einsum` needs no
transpose, but with an explicitly sharded batch its gradient fails outside `jax.set_mesh`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal
from jaxtyping import Array, Float

from jax_lstm._core.weights import Carry
from pallas_kernels import Cell, Operands, Total, Weights

type Units = Float[Array, "directions batch hidden"]
type _Read = Callable[[int], Units]
"""One of a step's results, by its number."""


def cell_on_arrays(
    cell: Cell, weights: Weights, proj: Array | None, precision: lax.Precision | None
) -> Callable[[Array, Carry, Operands], list[Units]]:
    """From W x, the states and the operands to the cell's results. `proj` multiplies each new h."""
    multiply = functools.partial(jnp.matmul, precision=precision)
    biases = jnp.split(jnp.concatenate(weights.b, axis=1)[:, None], len(cell.gates), axis=2)
    proj, r = None if proj is None else proj.mT, weights.r.mT
    in_rounds = cell.rounds and _InRounds(cell, r, multiply)

    def add(gates: list[Units], numbers: Sequence[int], terms: Array) -> None:
        for gate, term in zip(numbers, jnp.split(terms, len(numbers), axis=2), strict=True):
            gates[gate] = gates[gate] + term

    def run(projected: Array, carry: Carry, operands: Operands) -> list[Units]:
        gates = list(biases)
        add(gates, cell.input_gates, projected)
        if in_rounds:
            return in_rounds([*gates, *[0] * cell.totals, *carry, *jax.tree.leaves(operands)])
        add(gates, cell.recurrent_gates, multiply(carry[-1], r))
        operands = jax.tree.map(lambda operand: operand + jnp.zeros_like(gates[0]), operands)
        results = list(cell.step(gates, carry, operands))
        if proj is not None:
            results[cell.states - 1] = multiply(results[cell.states - 1], proj)
        return results

    return run


class _InRounds:
    """Runs each of a step's operations once, when a result first needs it."""

    def __init__(self, cell: Cell, r: Float[Array, "directions hidden rows"], multiply: Callable[..., Array]) -> None:
        assert cell.rounds
        self._cell, self._rounds, self._multiply = cell, cell.rounds, multiply
        blocks = list(zip(cell.rounds.products, jnp.split(r, len(cell.rounds.products), axis=2), strict=True))
        self._gates = {n: [gate for gate, vector in cell.rounds.products if vector == n] for n in cell.rounds.vectors}
        self._matrices = {
            n: jnp.concatenate([block for (_, vector), block in blocks if vector == n], axis=2) for n in self._gates
        }

    def __call__(self, known: Sequence[Any]) -> list[Units]:
        """`known` is all that the step's arguments have before any round."""
        cell, zeros = self._cell, jnp.zeros_like(functools.reduce(jnp.add, known))
        jaxpr = jax.make_jaxpr(cell.flat_step)(*[zeros] * cell.arity)
        sources = {each: equation for equation in jaxpr.eqns for each in equation.outvars}
        values = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
        totals = [(total, n) for total in self._rounds.totals for n in range(1 + total.spread)]

        @functools.cache
        def products(vector: int) -> dict[int, Units]:
            sums, gates = self._multiply(read(jaxpr.outvars[vector]), self._matrices[vector]), self._gates[vector]
            return dict(zip(gates, jnp.split(sums, len(gates), axis=2), strict=True))

        def argument(number: int) -> Units:
            terms = [products(vector)[gate] for gate, vector in self._rounds.products if gate == number]
            if number - len(cell.gates) in range(cell.totals):
                total, which = totals[number - len(cell.gates)]
                terms = [_add_up(total, lambda n: read(jaxpr.outvars[n]))[which]]
            return sum(terms, known[number] + zeros)

        def read(atom: Any) -> Any:
            if isinstance(atom, Literal):
                return atom.val
            if atom not in values and atom in sources:
                primitive, params = sources[atom].primitive, sources[atom].params
                results = primitive.bind(*map(read, sources[atom].invars), **primitive.get_bind_params(params))
                values.update(zip(sources[atom].outvars, jax.tree.leaves(results), strict=True))
            elif atom not in values:
                values[atom] = argument(jaxpr.invars.index(atom))
            return values[atom]

        return list(map(read, jaxpr.outvars))


def _add_up(total: Total, read: _Read) -> list[Float[Array, "directions batch 1"]]:
    summands = [
        each[..., : each.shape[2] - n] for each, n in zip(map(read, total.summands), total.left_out, strict=True)
    ]
    values = jnp.concatenate(summands, axis=2)
    if not total.spread:
        return [values.sum(2, keepdims=True)]
    mean = values.mean(2, keepdims=True)
    return [mean, jnp.square(values - mean).sum(2, keepdims=True)]
