"""Launches a recurrence a step at a time, with a product between any two launches."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int

from pallas_kernels import ptx
from pallas_kernels.cell import derivative
from pallas_kernels.kernel import AnyRows, Kernel, bind
from pallas_kernels.layer import Layer
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Body, Loop, Memory, Work
from pallas_kernels.recurrence.stepwise.product import Left, StepProduct
from pallas_kernels.recurrence.stepwise.team import Workspace


class Between(NamedTuple):
    """A stepwise schedule's `Needs.weights`. The first launch runs `first_step`, or only begins if that is -1."""

    product: StepProduct
    left: Left
    first_step: int


def launch_steps[Outputs](work: Work, name: str, outputs: Outputs) -> tuple[Outputs, None]:
    """`launch`, as one launch more than the layer has steps. No team can stall."""
    body, layer, needs, inputs, _ = work
    product, left, first_step = needs.weights
    kernel = Kernel(name, bind(_kernel, body, first_step), layer.teams * layer.geometry.blocks, layer.geometry.threads)

    def run(number: Int[Array, ""], inputs: Any, sums: Array, results: Any) -> Any:
        left, outputs, states = results
        return layer.launch(kernel, (number[None], AnyRows(inputs), sums), (left, AnyRows(outputs), states))

    sums, outputs, states = jax.tree.map(
        lambda like: lax.empty(like.shape, like.dtype), (product.out_type, outputs, kept_states(layer))
    )
    first = run(jnp.int32(0), inputs, sums, (left, outputs, states))
    _, outputs, _ = lax.fori_loop(
        jnp.int32(1), jnp.int32(layer.steps + 1), lambda n, results: run(n, inputs, product(results[0]), results), first
    )
    return outputs, None


def _kernel(body: Body, first_step: int, layer: Layer, operands: Any, results: Any) -> None:
    (numbers, inputs, sums), (left, outputs, states) = operands, results
    coords = Coordinates(layer)
    loop = body(coords, Memory(None, Workspace(sums, left), None), inputs, outputs)
    take_turn(coords, loop, states, numbers[0], first_step)


def kept_states(layer: Layer) -> jax.ShapeDtypeStruct:
    """Room for what each thread carries from step to step: for a unit, the states, two more and some sums."""
    geometry, cell = layer.geometry, layer.options.cell
    moving = derivative(cell).moving_operands
    words = geometry.units * geometry.sequences * (cell.states + 2 + len(moving.unit) + len(moving.row))
    return jax.ShapeDtypeStruct((layer.teams * geometry.blocks, words), jnp.float32)


def take_turn(coords: Coordinates, loop: Loop, states: Ref, number: Int[Array, ""], first_step: int) -> None:
    """One of a block's turns, which are one more than the steps. The first begins the loop, and the last ends it."""
    kept = KeptState(coords, states, jax.eval_shape(loop.begin))
    pl.when(number == 0)(lambda: kept.store(loop.begin()))
    step, steps = number + first_step, loop.steps()
    state = lax.fori_loop(jnp.maximum(step, 0), jnp.minimum(step + 1, steps), loop.step, kept.load())
    lax.cond(number == coords.layer.steps, lambda: loop.end(steps, state), lambda: kept.store(state))


class KeptState:
    """A thread's state between turns. A block has a row of the matrix, and a flag is kept as a float."""

    def __init__(self, coords: Coordinates, matrix: Ref, like: Any) -> None:
        self._leaves, self._tree = jax.tree.flatten(like)
        self._place = matrix, coords.team * coords.layer.geometry.blocks + coords.block, coords.thread
        threads = coords.layer.geometry.threads
        self._offsets = range(0, len(self._leaves) * threads, threads)
        assert self._offsets.stop <= matrix.shape[1]

    def store(self, state: Any) -> None:
        words = [
            jnp.where(leaf, splat(1, jnp.float32), 0.0) if leaf.dtype == jnp.bool else leaf
            for leaf in jax.tree.leaves(state)
        ]
        ptx.store(*self._place, words, None, self._offsets)

    def load(self) -> Any:
        words: list[Lanes] = ptx.load(*self._place, self._offsets, read_only=False)
        leaves = (word != 0 if like.dtype == jnp.bool else word for word, like in zip(words, self._leaves, strict=True))
        return jax.tree.unflatten(self._tree, leaves)
