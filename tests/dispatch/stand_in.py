"""The scan in the kernels' place, to test quickly on a CPU all that lies above them.

It promises no more than they do: the tape's padding and all results of a stalled pass are NaN. Its backward pass
reads the input from the tape and depends on the output, so either must arrive as the forward pass left it.
"""

import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from jax_lstm._proj_size import projected_layer
from jax_lstm._transforms import fused_layer, passes
from jax_lstm._transforms.fallback import scan_backward, scan_forward
from jax_lstm._transforms.vmap import map_parts


class StandIn:
    """Records the `(ensemble, rows)` of each call traced. `stalls` names the passes that stall.

    With `stalls=None` there is no flag, as on the geometries that cannot stall.
    """

    def __init__(self, stalls=None):
        self.stalls = stalls
        self.traced = []

    def install(self, monkeypatch):
        monkeypatch.setattr(passes, "_forward_kernels", self.forward)
        monkeypatch.setattr(passes, "_backward_kernels", self.backward)

    def forward(self, launch, save, inputs):
        assert all(array.dtype == jnp.float32 for array in jax.tree.leaves((inputs.weights, inputs.carry)))
        carry, y = jax.vmap(functools.partial(scan_forward, launch))(inputs)
        saved = {"x": jnp.where(_live(launch, inputs), inputs.x, jnp.nan), "y": y} if save else None
        results, stalled = self._finish("forward with saving" if save else "forward", (y, carry, saved), carry[-1])
        return pallas_kernels.Forward(*results, stalled)

    def backward(self, launch, inputs, y, tape, cotangents, parts):
        self.parts, (dcarry, dy) = parts, cotangents
        axes = (launch.input_axes, launch.output_axes), launch.gradient_axes
        scan = jax.vmap(map_parts(functools.partial(scan_backward, launch), *axes, parts))
        gradients = scan((inputs._replace(x=tape.saved["x"]), (dcarry, dy + (y - tape.saved["y"]))))
        return self._finish("backward", gradients, dcarry[-1])

    def _finish(self, name, results, h):
        ensemble, _, rows, _ = h.shape
        self.traced.append((name, ensemble, rows))
        if self.stalls is None:
            return results, None
        stalled = jnp.zeros((ensemble, rows), bool)
        if name.split()[0] in self.stalls:
            results, stalled = jax.tree.map(lambda array: array * jnp.nan, results), stalled.at[-1, -1].set(True)
        return results, stalled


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
def stand_in(request, monkeypatch):
    """A `StandIn` in the kernels' place, on the CPU. An indirect parameter gives its `stalls`."""
    stand_in = StandIn(getattr(request, "param", None))
    stand_in.install(monkeypatch)
    monkeypatch.setattr(jax, "device_count", lambda: len(jax.devices("cpu")))
    forget_layers()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield stand_in
    forget_layers()
