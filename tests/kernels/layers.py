"""One layer through the kernels on a chosen geometry, forward and backward, against float64."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from schedules import DEVICE, name

import pallas_kernels
from pallas_kernels.geometry import RegisterGeometry
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error


@dataclasses.dataclass(frozen=True)
class Case:
    """`masked` adds unsorted lengths with NaN in the padding, resets and an initial carry.

    Each of an ensemble's `members` has a problem of its own, and each of a batch's `parts` its own weight gradients.
    """

    geometry: pallas_kernels.Geometry
    hidden: int
    batch: int
    steps: int
    width: int = 12
    direction: str = "bidirectional"
    masked: bool = True
    time_major: bool = False
    dtype: type = jnp.float32
    members: int = 1
    parts: int = 1
    device: pallas_kernels.Device = DEVICE

    def __str__(self):
        return f"{name(self.geometry)}-h{self.hidden}b{self.batch}t{self.steps}"

    @property
    def highest(self):
        return self.geometry.terms == 2

    def problem(self):
        """For each member: the weights, the input, the masks as keywords of the reference, and cotangents."""
        return [self._member(10 * member) for member in range(self.members)]

    def _member(self, seed):
        weights = random_weights(self.width, self.hidden, direction=self.direction, scale=2.0, seed=seed)
        x = random_array(self.batch, self.steps, self.width, seed=seed + 1)
        x *= np.sqrt(self.hidden / self.width, dtype=np.float32) / 2
        dy = random_array(self.batch, self.steps, weights.config.directions * self.hidden, seed=seed + 3)
        masks = {"initial_carry": None, "seq_lengths": None, "resets": None}
        if self.masked:
            rng = np.random.default_rng(seed + 4)
            lengths = rng.integers(0, self.steps + 1, self.batch, np.int32)
            lengths[:2] = (self.steps, 0)[: self.batch]
            x[np.arange(self.steps) >= lengths[:, None]] = np.nan
            masks = {
                "initial_carry": random_carry(weights.config, self.batch, seed=seed + 2),
                "seq_lengths": lengths,
                "resets": self._laid_out(rng.random((self.batch, self.steps)) < 0.15),
            }
        cotangents = random_carry(weights.config, self.batch, seed=seed + 5), self._laid_out(dy).astype(self.dtype)
        return weights, self._laid_out(x).astype(self.dtype), masks, cotangents

    def _laid_out(self, array):
        return array.swapaxes(0, 1) if self.time_major else array

    def run(self, *members):
        """The results of both kernels."""
        reverse = members[0][0].config.reverse
        options = pallas_kernels.Options(reverse, self.time_major, self.highest, self.device)
        (layer,), x, masks, (dcarry, dy) = jax.tree.map(
            lambda *arrays: jnp.stack(arrays), *((weights.layers, *rest) for weights, *rest in members)
        )
        carry, *masks = (masks[name] for name in ("initial_carry", "seq_lengths", "resets"))
        static = {"options": options, "geometry": self.geometry}
        weights = pallas_kernels.Weights(layer.w, layer.r, layer.b)
        out = pallas_kernels.forward(weights, x, carry, *masks, out_dtype=self.dtype, save=True, **static)
        if isinstance(self.geometry, RegisterGeometry):
            static["geometry"] = dataclasses.replace(self.geometry, thread_sequences=2)
        back = pallas_kernels.backward(
            weights, x, carry, *masks, out.y, out.saved, dy, dcarry, parts=self.parts, **static
        )
        return out._replace(saved=None), back

    def errors(self, problem, results):
        """Relative errors by name, of the worst member."""
        results = jax.device_get(results)
        assert not any(np.any(result.stalled) for result in results)
        errors = [self._errors(*member, *_pick(results, n)) for n, member in enumerate(problem)]
        return jax.tree.map(lambda *each: float(np.max(each)), *errors)

    def _errors(self, weights, x, masks, cotangents, out, back):
        carry, y = reference_lstm(weights, x, time_major=self.time_major, **masks)
        x = np.nan_to_num(x.astype(np.float64))
        parts = [
            reference_gradients(weights, x, self._of_part(cotangents, part), time_major=self.time_major, **masks)
            for part in range(self.parts)
        ]
        dweights, dx, dcarry = jax.tree.map(lambda *each: np.stack(each), *((w.layers[0], *rest) for w, *rest in parts))
        gradients = back.weights
        return {
            "y": relative_error(out.y, y),
            "carry": relative_error(out.carry, carry),
            "dx": relative_error(back.x, dx.sum(axis=0)),
            "dw": relative_error(gradients.w, dweights.w),
            "dr": relative_error(gradients.r, dweights.r),
            "db": relative_error(gradients.b, dweights.b),
            "dcarry": relative_error(back.carry, [each.sum(axis=0) for each in dcarry]),
        }

    def _of_part(self, cotangents, part):
        """Zeros for the sequences of the other parts."""
        (dcarry, dy), own = cotangents, np.arange(self.batch) // (self.batch // self.parts) == part
        return [each * own[:, None] for each in dcarry], dy * self._laid_out(own[:, None, None])


def _pick(tree, index):
    return jax.tree.map(lambda array: array[index], tree)
