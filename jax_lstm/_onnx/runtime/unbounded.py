"""A `lax.while_loop` that has a gradient.

The number of steps is not known while tracing, so the backward pass cannot store them all. It keeps the state after
step i in the slot that counts i's set bits. The slots then hold the states at i with its lowest bits cleared, one by
one, and going back over n steps recomputes n log2(n) / 2 of them.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._onnx.operators.registry import computing_in, is_float
from jax_lstm._onnx.runtime.frame import is_traced

# An int32 count has from 0 to 31 set bits.
_SLOTS = 32

type Leaves = list[jax.Array]
type Floats = dict[int, jax.Array]
type Advance = Callable[[Leaves, Leaves], Leaves]


def while_loop[State](step: Callable[[State], tuple[jax.Array, State]], go: jax.Array, state: State) -> State:
    """Runs while `go` holds. `step` gives its next value, and the next state."""
    first, structure = jax.tree.flatten((go, state))
    traced = jax.make_jaxpr(lambda leaves: step(jax.tree.unflatten(structure, leaves)[1]))(first)
    program, fixed = traced.jaxpr, [None if is_traced(x) else x for x in traced.consts]

    def advance(captured: Leaves, leaves: Leaves) -> Leaves:
        """The step, with the traced values that it reads made arguments."""
        given = iter(captured)
        return jax.core.eval_jaxpr(program, [next(given) if x is None else x for x in fixed], *leaves)

    def forward(captured: Leaves, first: Leaves) -> tuple[Leaves, Any]:
        count, last = lax.while_loop(
            lambda carry: carry[1][0], lambda carry: (carry[0] + 1, advance(captured, carry[1])), (np.int32(0), first)
        )
        return last, (captured, first, count)

    def backward(saved: Any, cotangents: Leaves) -> Any:
        captured, first, count = saved
        with computing_in(*(x.dtype for x in [*captured, *first] if jnp.issubdtype(x.dtype, jnp.number))):
            slopes = _pull_back(advance, captured, first, count, {i: cotangents[i] for i in _floats(first)})
        return tuple([found.get(i) for i in range(len(xs))] for found, xs in zip(slopes, saved[:2], strict=True))

    run = jax.custom_vjp(lambda captured, first: forward(captured, first)[0])
    run.defvjp(forward, backward)
    return jax.tree.unflatten(structure, run(list(filter(is_traced, traced.consts)), first))[1]


def _floats(leaves: Leaves) -> Floats:
    return {index: x for index, x in enumerate(leaves) if is_float(x.dtype)}


def _pull_back(
    advance: Advance, captured: Leaves, first: Leaves, count: jax.Array, last: Floats
) -> tuple[Floats, Floats]:
    """The cotangents of what the steps read and of the first state, from that of the last."""

    def replay(index: jax.Array, carry: tuple[Leaves, Leaves]) -> tuple[Leaves, Leaves]:
        state, slot = advance(captured, carry[0]), lax.population_count(index + 1)
        return state, [lax.dynamic_update_index_in_dim(s, x, slot, 0) for s, x in zip(carry[1], state, strict=True)]

    def step_back(done: jax.Array, carry: Any) -> Any:
        start, slots, total, cotangents = carry
        index, slot = count - 1 - done, lax.population_count(start)
        stored = [lax.dynamic_index_in_dim(s, slot, keepdims=False) for s in slots]
        state, slots = lax.fori_loop(start, index, replay, (stored, slots))

        def step(*floats: Floats) -> Floats:
            pairs = zip(floats, (captured, state), strict=True)
            return _floats(advance(*([own.get(i, x) for i, x in enumerate(leaves)] for own, leaves in pairs)))

        added, cotangents = jax.vjp(step, _floats(captured), _floats(state))[1](cotangents)
        return index & (index - 1), slots, jax.tree.map(jnp.add, total, added), cotangents

    slots = [jnp.broadcast_to(x, (_SLOTS, *x.shape)) for x in first]
    carry = np.int32(0), slots, jax.tree.map(jnp.zeros_like, _floats(captured)), last
    return lax.fori_loop(np.int32(0), count, step_back, carry)[2:]
