"""The scan in the kernels' place: for a device that is no GPU, and for derivatives that they lack."""

import functools
from collections.abc import Callable

import jax

from jax_lstm._core.scan import scan_layer
from jax_lstm._core.weights import LayerWeights
from jax_lstm._transforms.launch import Inputs, Launch, Outputs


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
