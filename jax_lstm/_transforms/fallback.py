"""The scan in the kernels' place: for a device that is no GPU, and for derivatives that they lack."""

import functools
from collections.abc import Callable

import jax

from jax_lstm._core.scan import scan_layer
from jax_lstm._transforms.launch import Launch, Outputs
from pallas_kernels import Arguments


def scan_forward(launch: Launch, arguments: Arguments) -> Outputs:
    options = launch.options
    scan: Callable[[Arguments], Outputs] = functools.partial(
        scan_layer,
        cell=options.cell,
        reverse=options.reverse,
        time_major=options.time_major,
        highest=options.highest,
        out_dtype=launch.out_dtype,
    )
    for _ in range(launch.groups.rows - 1):
        scan = jax.vmap(scan, (launch.argument_axes,), launch.output_axes)
    for _ in range(launch.groups.ensemble):
        scan = jax.vmap(scan)
    return scan(arguments)


def scan_backward(launch: Launch, both: tuple[Arguments, Outputs]) -> Arguments:
    arguments, cotangents = both
    masks = {"lengths": arguments.lengths, "resets": arguments.resets}
    floats = arguments._replace(lengths=None, resets=None)
    return jax.vjp(lambda floats: scan_forward(launch, floats._replace(**masks)), floats)[1](cotangents)[0]
