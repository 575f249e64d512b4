"""The scan in the kernels' place, to test quickly on a CPU all that lies above them.

It promises no more than they do: the tape's padding is NaN. Its backward pass reads the input from the tape, so that
must arrive as the forward pass left it. So must a handover.
"""

import functools

import jax
import jax.numpy as jnp
import pytest

from jax_lstm._core.proj_size import projected_layer
from jax_lstm._transforms import fused_layer, passes
from jax_lstm._transforms.bits import from_bits, to_bits
from jax_lstm._transforms.fallback import scan_backward, scan_forward
from jax_lstm._transforms.vmap import map_parts


class StandIn:
    """Records the `(ensemble, rows)` of each call traced."""

    def __init__(self):
        self.traced = []

    def install(self, monkeypatch):
        monkeypatch.setattr(passes, "_forward_kernels", self.forward)
        monkeypatch.setattr(passes, "_backward_kernels", self.backward)

    def forward(self, launch, save, inputs):
        arguments = inputs.arguments
        assert all(array.dtype == jnp.float32 for array in jax.tree.leaves(arguments[1:4]))
        if inputs.handed is not None:
            arguments = arguments._replace(x=from_bits(inputs.handed))
        carry, ys = jax.vmap(functools.partial(scan_forward, launch))(arguments)
        self._record("single step" if launch.single_step else "forward with saving" if save else "forward", carry[-1])
        tape = {"x": jnp.where(_live(launch, arguments), arguments.x, jnp.nan)} if save else None
        return (carry, ys), inputs.next_w and to_bits(ys[0]), tape

    def backward(self, launch, arguments, tape, cotangents, parts):
        self.parts, axes = parts, ((launch.argument_axes, launch.output_axes), launch.gradient_axes)
        self._record("backward", cotangents[0][-1])
        scan = jax.vmap(map_parts(functools.partial(scan_backward, launch), *axes, parts))
        return scan((arguments._replace(x=tape["x"]), cotangents))

    def _record(self, name, h):
        self.traced.append((name, h.shape[0], h.shape[2]))


def _live(launch, inputs):
    if inputs.lengths is None:
        return True
    time_axis = 2 - launch.row_axis
    return jax.lax.broadcasted_iota(jnp.int32, inputs.x.shape, time_axis) < jnp.expand_dims(
        inputs.lengths, (time_axis, 3)
    )


def forget_layers():
    fused_layer.clear_cache()
    projected_layer.clear_cache()


@pytest.fixture(name="kernels")
def stand_in(monkeypatch):
    """A `StandIn` in the kernels' place, on the CPU."""
    stand_in = StandIn()
    stand_in.install(monkeypatch)
    monkeypatch.setattr(jax, "device_count", lambda: len(jax.devices("cpu")))
    forget_layers()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield stand_in
    forget_layers()
