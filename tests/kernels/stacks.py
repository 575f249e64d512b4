"""Stacks of one direction through the public functions, as a wavefront on a chosen geometry, against float64."""

import contextlib
import dataclasses

import jax
import numpy as np
import pytest
from schedules import CELLS

import jax_lstm
from pallas_kernels.wavefront import passes, plan
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error

# It is part of `jit`'s cache key, so a trace with a forced plan never reaches another test.
_forced = jax.make_user_context(None)


@dataclasses.dataclass(frozen=True)
class Stack:
    """`masked` adds lengths with NaN in the padding, resets and an initial carry."""

    geometry: object
    hidden: int
    batch: int
    steps: int
    layers: int = 2
    cell: str = "lstm"
    direction: str = "forward"
    masked: bool = True
    time_major: bool = False

    def problem(self):
        config = CELLS[self.cell] | {"num_layers": self.layers, "direction": self.direction}
        weights, rng = jax.tree.map(np.array, random_weights(12, self.hidden, **config)), np.random.default_rng(0)
        x, dy = (random_array(self.batch, self.steps, size, seed=size) for size in (12, self.hidden))
        masks = None, None, None
        if self.masked:
            lengths = rng.integers(0, self.steps + 1, self.batch, np.int32)
            lengths[:2] = (self.steps, 0)[: self.batch]
            x[np.arange(self.steps) >= lengths[:, None]] = np.nan
            masks = random_carry(weights.config, self.batch), lengths, self._laid_out(rng.random(x.shape[:2]) < 0.1)
        cotangents = random_carry(weights.config, self.batch, seed=5), self._laid_out(dy)
        return weights, self._laid_out(x), masks, cotangents

    def _laid_out(self, array):
        return array.swapaxes(0, 1) if self.time_major else array

    @contextlib.contextmanager
    def _planned(self):
        with _forced(self.geometry), pytest.MonkeyPatch.context() as patch:
            for module in (plan, passes):
                patch.setattr(module, "plan", lambda *_: self.geometry)
            yield

    def infer(self, weights, x, masks, _):
        call = getattr(jax_lstm, weights.config.cell)
        with self._planned():
            assert "wavefront" in jax_lstm.explain(weights, x, *masks, self.time_major, implementation="mosaic")
            return call(weights, x, *masks, self.time_major, implementation="mosaic")

    def run(self, weights, x, masks, cotangents):
        with self._planned():
            results, pull_back = jax.vjp(lambda w, x, c: self.infer(w, x, (c, *masks[1:]), None), weights, x, masks[0])
            return results, pull_back(cotangents)

    def error(self, problem, results):
        """Of the worst array that `run` gives."""
        (weights, x, masks, cotangents), (outputs, gradients) = problem, results
        expected = reference_gradients(weights, np.nan_to_num(x), cotangents, *masks, self.time_major)
        count = 3 if self.masked else 2
        return relative_error(
            (outputs, gradients[:count]), (reference_lstm(weights, x, *masks, self.time_major), expected[:count])
        )
