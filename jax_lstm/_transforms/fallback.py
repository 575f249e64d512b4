"""The scan in the kernels' place: for a pass that stalled, a device that is no GPU, and derivatives that they lack."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jax_lstm._scan import scan_layer
from jax_lstm._transforms.axes import Arrays
from jax_lstm._transforms.launch import Inputs, Launch, Outputs
from jax_lstm._transforms.stall_warning import warn_of_stall
from jax_lstm._weights import LayerWeights


def scan_forward(launch: Launch, inputs: Inputs) -> Outputs:
    scan: Callable[[Inputs], Outputs] = functools.partial(_scan, launch)
    for _ in range(launch.groups.rows - 1):
        scan = jax.vmap(scan, (launch.input_axes,), launch.output_axes)
    for _ in range(launch.groups.ensemble):
        scan = jax.vmap(scan)
    return scan(inputs)


def _scan(launch: Launch, inputs: Inputs) -> Outputs:
    x, (w, r, b, extra), carry, lengths, resets = inputs
    return scan_layer(
        LayerWeights(w, r, b, b_hn=extra) if launch.config.cell == "gru" else LayerWeights(w, r, b, p=extra),
        launch.config,
        x,
        carry,
        lengths,
        resets,
        time_major=launch.options.time_major,
        highest=launch.options.highest,
        out_dtype=launch.out_dtype,
    )


def scan_backward(launch: Launch, arguments: tuple[Inputs, Outputs]) -> Inputs:
    inputs, cotangents = arguments
    masks = {"lengths": inputs.lengths, "resets": inputs.resets}
    floats = inputs._replace(lengths=None, resets=None)
    return jax.vjp(lambda floats: scan_forward(launch, floats._replace(**masks)), floats)[1](cotangents)[0]


def unless_stalled[A, T](flags: list[Array | None], results: T, scan: Callable[[A], T], arguments: A) -> T:
    """`results`, or `scan(arguments)` if any flag is set.

    It is a loop that runs once or never, over flat arrays: XLA would copy the results through a conditional,
    and give them whichever layout suits the scan.
    """
    stalled = [flag for flag in flags if flag is not None]
    if not stalled:
        return results

    def flatten(arrays: Arrays) -> Arrays:
        return jax.tree.map(jnp.ravel, arrays)

    def restore(flat: Arrays, shaped: Arrays) -> Arrays:
        return jax.tree.map(lambda array, like: array.reshape(like.shape), flat, shaped)

    def redo(state: tuple[Array, T]) -> tuple[Array, T]:
        flag, inside = jax.lax.optimization_barrier((state[0], given))  # or XLA starts on them before the loop
        return ~warn_of_stall(flag), flatten(scan(restore(inside, arguments)))

    given = flatten(arguments)
    _, flat = jax.lax.while_loop(lambda state: state[0], redo, (jnp.stack(stalled).any(), flatten(results)))
    return restore(flat, results)
