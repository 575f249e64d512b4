"""Plain-JAX twins of `pallas_kernels.forward` and `backward`, to test on a CPU all that lies above the kernels.

They promise no more than the kernels do: what those leave uninitialised, or garbage after a stall, is NaN here.
"""

import jax
import jax.numpy as jnp
import pytest

import pallas_kernels
from jax_lstm._transforms import fused_layer, passes


class StandIn:
    """Records the `(members, rows)` of each call traced. `stalls` names the passes that stall.

    With `stalls=None` there is no flag, as on the geometries that cannot stall.
    """

    def __init__(self, stalls=None):
        self.stalls = stalls
        self.traced = []

    def install(self, monkeypatch):
        monkeypatch.setattr(pallas_kernels, "forward", self.forward)
        monkeypatch.setattr(pallas_kernels, "backward", self.backward)
        monkeypatch.setattr(passes, "on_gpu", lambda array: array)

    def forward(self, weights, x, carry, lengths, resets, *, options, out_dtype, save):
        w, r, b, _ = weights
        assert w.dtype == r.dtype == b.dtype == jnp.float32
        x, resets = _time_first((x, resets), options)
        steps, members, rows, _ = x.shape
        real, starts = _masks(lengths, resets, (steps, members, rows))
        zeros = jnp.zeros((members, len(options.reverse), rows, r.shape[-1]), jnp.float32)
        c0, h0 = carry or (zeros, zeros)

        def direction(d, reverse):
            def step(state, inputs):
                x, real, start = inputs
                c, h = (jnp.where(start & real, 0, part) for part in state)
                z = _product("ebi,egi->ebg", x, w[:, d]) + _product("ebh,egh->ebg", h, r[:, d]) + b[:, d, None]
                z = jnp.stack(jnp.split(z, 4, -1), -1)
                new = _cell(z, c)
                state = tuple(jnp.where(real, *pair) for pair in zip(new, state, strict=True))
                saved = jnp.where(real[..., None], z, jnp.nan), jnp.where(real, c, jnp.nan)
                return state, (jnp.where(real, new[1], 0), *saved)

            return jax.lax.scan(step, (c0[:, d], h0[:, d]), (x, real, starts[reverse]), reverse=reverse)

        states, sequences = zip(*(direction(*each) for each in enumerate(options.reverse)), strict=True)
        y, gates, cells = (_time_back(jnp.stack(each, 3), options) for each in zip(*sequences, strict=True))
        carry = tuple(jnp.stack(each, 1) for each in zip(*states, strict=True))
        saved = pallas_kernels.Saved(gates, cells, jnp.ones(y.shape[:3])) if save else None
        results = jax.lax.collapse(y, 3).astype(out_dtype), carry, saved
        return pallas_kernels.Forward(
            *self._finish("forward with saving" if save else "forward", results, members, rows)
        )

    def backward(self, weights, x, carry, lengths, resets, y, saved, dy, dcarry, *, options, parts):
        self.parts, (w, r, *_) = parts, weights
        (gates, cells, _), x, y, dy, resets = _time_first((saved, x, y, dy, resets), options)
        steps, members, rows, _ = dy.shape
        real, starts = _masks(lengths, resets, (steps, members, rows))
        dy = dy.astype(jnp.float32).reshape(cells.shape)

        def direction(d, reverse):
            def step(dstate, inputs):
                z, c, dy, real, start = inputs
                dz, dc = jax.vjp(_cell, z, c)[1]((dstate[0], dstate[1] + dy))
                dz = jnp.where(real, jax.lax.collapse(dz.swapaxes(-1, -2), 2), 0)
                new = (jnp.where(start, 0, part) for part in (dc, _product("ebg,egh->ebh", dz, r[:, d])))
                return tuple(jnp.where(real, *pair) for pair in zip(new, dstate, strict=True)), dz

            inputs = gates[:, :, :, d], cells[:, :, :, d], dy[:, :, :, d], real, starts[reverse]
            return jax.lax.scan(step, (dcarry[0][:, d], dcarry[1][:, d]), inputs, reverse=not reverse)

        dstates, dz = zip(*(direction(*each) for each in enumerate(options.reverse)), strict=True)
        dz = jnp.stack(dz, 3)
        dcarry = tuple(jnp.stack(each, 1) for each in zip(*dstates, strict=True))

        def previous_h(d, reverse):
            def step(h, inputs):
                y, real, start = inputs
                return jnp.where(real, y, h), jnp.where(start, 0, h)

            outputs = y.astype(jnp.float32).reshape(cells.shape)[:, :, :, d]
            h0 = jnp.zeros_like(outputs[0]) if carry is None else carry[1][:, d]
            return jax.lax.scan(step, h0, (outputs, real, starts[reverse]), reverse=reverse)[1]

        h = jnp.stack([previous_h(*each) for each in enumerate(options.reverse)], 3)
        dx = _time_back(_product("tebdg,edgi->tebi", dz, w), options).astype(x.dtype)
        dz, x, h = (a.reshape(steps, members, parts, -1, *a.shape[3:]) for a in (dz, jnp.where(real, x, 0), h))
        sums = _product("tepbi,tepbdg->epdgi", x, dz), _product("tepbdh,tepbdg->epdgh", h, dz), dz.sum((0, 3))
        results = pallas_kernels.Weights(*sums), dx, dcarry
        return pallas_kernels.Backward(*self._finish("backward", results, members, rows))

    def _finish(self, name, results, members, rows):
        self.traced.append((name, members, rows))
        if self.stalls is None:
            return *results, None
        stalled = jnp.zeros((members, rows), bool)
        if name.split()[0] in self.stalls:
            results, stalled = jax.tree.map(lambda array: array * jnp.nan, results), stalled.at[-1, -1].set(True)
        return *results, stalled


def _product(subscripts, left, right):
    return jnp.einsum(subscripts, left.astype(jnp.float32), right, precision="highest")


def _cell(z, c):
    i, f, g, o = jnp.unstack(z, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return c, jax.nn.sigmoid(o) * jnp.tanh(c)


def _masks(lengths, resets, shape):
    """Which steps are real, and which begin a segment when running forwards (`False`) and in reverse (`True`)."""
    real = jnp.ones(shape, bool) if lengths is None else jnp.arange(shape[0])[:, None, None] < lengths
    resets = jnp.zeros(shape, bool) if resets is None else resets & real
    before = jnp.concatenate([resets[1:], jnp.zeros_like(resets[:1])])
    return real[..., None], {False: resets[..., None], True: before[..., None]}


def _time_first(arrays, options):
    return jax.tree.map(lambda array: jnp.moveaxis(array, 1 if options.time_major else 2, 0), arrays)


def _time_back(array, options):
    return jnp.moveaxis(array, 0, 1 if options.time_major else 2)


@pytest.fixture(name="kernels")
def stand_in(request, monkeypatch):
    """A `StandIn` in the kernels' place, on the CPU. An indirect parameter gives its `stalls`."""
    stand_in = StandIn(getattr(request, "param", None))
    stand_in.install(monkeypatch)
    monkeypatch.setattr(jax, "device_count", lambda: len(jax.devices("cpu")))
    fused_layer.clear_cache()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield stand_in
    fused_layer.clear_cache()
