"""One layer through the kernels on a chosen geometry, forward and backward, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from schedules import name

import pallas_kernels
from pallas_kernels.geometry import RegisterGeometry
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error


@dataclasses.dataclass(frozen=True)
class Case:
    """`masked` adds unsorted lengths with NaN in the padding, resets and an initial carry."""

    geometry: pallas_kernels.Geometry
    hidden: int
    batch: int
    steps: int
    width: int = 12
    direction: str = "bidirectional"
    masked: bool = True
    time_major: bool = False
    dtype: type = jnp.float32

    def __str__(self):
        return f"{name(self.geometry)}-h{self.hidden}b{self.batch}t{self.steps}"

    @property
    def highest(self):
        return self.geometry.planes == 2

    def problem(self):
        """The weights, the input, the masks as keywords of the reference, and cotangents."""
        weights = random_weights(self.width, self.hidden, direction=self.direction, scale=2.0)
        x = random_array(self.batch, self.steps, self.width) * np.sqrt(self.hidden / self.width, dtype=np.float32) / 2
        dy = random_array(self.batch, self.steps, weights.config.directions * self.hidden, seed=3)
        masks = {"initial_carry": None, "seq_lengths": None, "resets": None}
        swap = (lambda array: array.swapaxes(0, 1)) if self.time_major else (lambda array: array)
        if self.masked:
            rng = np.random.default_rng(4)
            lengths = rng.integers(0, self.steps + 1, self.batch, np.int32)
            lengths[:2] = (self.steps, 0)[: self.batch]
            x[np.arange(self.steps) >= lengths[:, None]] = np.nan
            resets = swap(rng.random((self.batch, self.steps)) < 0.15)
            masks = {
                "initial_carry": random_carry(weights.config, self.batch),
                "seq_lengths": lengths,
                "resets": resets,
            }
        cotangents = random_carry(weights.config, self.batch, seed=5), swap(dy).astype(self.dtype)
        return weights, swap(x).astype(self.dtype), masks, cotangents

    def run(self, weights, x, masks, cotangents):
        """The results of both kernels, for an ensemble of one."""
        options = pallas_kernels.Options(weights.config.reverse, self.time_major, self.highest, pallas_kernels.Device())
        (layer,), x, masks, (dcarry, dy) = jax.tree.map(lambda a: a[None], (weights.layers, x, masks, cotangents))
        carry, *masks = (masks[name] for name in ("initial_carry", "seq_lengths", "resets"))
        static = {"options": options, "geometry": self.geometry}
        out = pallas_kernels.forward(
            layer.w, layer.r, layer.b, x, carry, *masks, out_dtype=self.dtype, save=True, **static
        )
        if isinstance(self.geometry, RegisterGeometry):
            static["geometry"] = dataclasses.replace(self.geometry, cells=2)
        back = pallas_kernels.backward(layer.w, layer.r, x, carry, *masks, out.y, out.saved, dy, dcarry, **static)
        return jax.tree.map(lambda array: array[0], (out._replace(saved=None), back))

    def errors(self, problem, results):
        """Relative errors by name."""
        (weights, x, masks, cotangents), (out, back) = problem, jax.device_get(results)
        assert not np.any(out.stalled) and not np.any(back.stalled)
        carry, y = reference_lstm(weights, x, time_major=self.time_major, **masks)
        x = np.nan_to_num(x.astype(np.float64))
        dweights, dx, dcarry = reference_gradients(weights, x, cotangents, time_major=self.time_major, **masks)
        (layer,), gradients = dweights.layers, back.gradients
        return {
            "y": relative_error(out.y, y),
            "carry": relative_error(out.carry, carry),
            "dx": relative_error(gradients.x, dx),
            "dw": relative_error(gradients.w[0], layer.w),
            "dr": relative_error(gradients.r[0], layer.r),
            "db": relative_error(gradients.b[0], layer.b),
            "dcarry": relative_error(back.carry, dcarry),
        }
