"""The scan in the kernels' place: for a device that is no GPU, and for derivatives that they lack."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_lstm._core.scan import scan_layer
from jax_lstm._transforms.launch import Launch, Outputs
from pallas_kernels import Arguments


def scan_forward(launch: Launch, arguments: Arguments) -> Outputs:
    scan: Callable[[Arguments], Outputs] = functools.partial(_scan_layers, launch)
    for _ in range(launch.groups.rows - 1):
        scan = jax.vmap(scan, (launch.argument_axes,), launch.output_axes)
    for _ in range(launch.groups.ensemble):
        scan = jax.vmap(scan)
    return scan(arguments)


def _scan_layers(launch: Launch, arguments: Arguments) -> Outputs:
    options, carries, ys = launch.options, [], (arguments.x,)
    static: dict[str, Any] = {name: getattr(options, name) for name in ("cell", "reverse", "time_major", "highest")}
    if not arguments.weights.above:
        return scan_layer(arguments, out_dtype=launch.out_dtype, **static)
    for layer in arguments.layers:
        carry, ys = scan_layer(layer._replace(x=ys[0]), out_dtype=jnp.dtype(jnp.float32), **static)
        carries.append(carry)
    return jax.tree.map(lambda *states: jnp.concatenate(states), *carries), (ys[0].astype(launch.out_dtype),)


def scan_backward(launch: Launch, both: tuple[Arguments, Outputs]) -> Arguments:
    arguments, cotangents = both
    masks = {"lengths": arguments.lengths, "resets": arguments.resets}
    floats = arguments._replace(lengths=None, resets=None)
    return jax.vjp(lambda floats: scan_forward(launch, floats._replace(**masks)), floats)[1](cotangents)[0]
