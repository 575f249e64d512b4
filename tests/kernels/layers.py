"""One layer through the kernels on a chosen geometry, forward and backward, against float64."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from interpreter import interpret
from schedules import CELLS, DEVICE, TASKS, name
from tracing import empty_redos

import pallas_kernels
from jax_lstm._core.cells import cell_arrays, cell_of
from pallas_kernels.geometry import BulkGeometry
from pallas_kernels.plan import candidates
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, relative_error


@dataclasses.dataclass(frozen=True)
class Case:
    """`masked` adds unsorted lengths with NaN in the padding, resets and an initial carry.

    Each member of an `ensemble` has a problem of its own, and each of a batch's `parts` its own weight gradients.
    `cell` names one of `CELLS`, and `config` adds to its keywords.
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
    ensemble: int = 1
    parts: int = 1
    device: pallas_kernels.Device = DEVICE
    cell: str = "lstm"
    takes_handover: bool = False
    hands_over: bool = False
    config: dict = dataclasses.field(default_factory=dict, hash=False)

    def __str__(self):
        return f"{self.cell}-{name(self.geometry)}-h{self.hidden}b{self.batch}t{self.steps}"

    @property
    def highest(self):
        return self.geometry.terms == 2

    def problem(self):
        """For each member: the weights, the input, the masks as keywords of the reference, and cotangents."""
        return [self._member(10 * member) for member in range(self.ensemble)]

    def _member(self, seed):
        config = CELLS[self.cell] | self.config
        if len(config.get("activations", ())) == 1 and self.direction == "bidirectional":
            config["activations"] = 2 * config["activations"]
        weights = random_weights(self.width, self.hidden, direction=self.direction, scale=2.0, seed=seed, **config)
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

    def with_unread_feature(self, problem, rows, size=1e12):
        """A feature that W ignores is so large in some rows that float16 cannot hold their others."""
        for number, member in enumerate(problem):
            x, w = self._x_and_w(member)
            self._laid_out(x)[rows, :, 0] *= size
            problem[number] = jax.tree.map(
                lambda each, w=w: jnp.asarray(w).at[..., 0].set(0) if each is w else each, member
            )
        return problem

    def among(self, rows):
        return np.isin(np.arange(self.batch), rows)

    def _x_and_w(self, member):
        return member[1], member[0].layers[0].w

    def _laid_out(self, array):
        return array.swapaxes(0, 1) if self.time_major else array

    def infer(self, *members, save=False):
        """The results of the forward kernel alone."""
        arguments, _, static = self._arguments(members)
        handed = None
        if self.takes_handover:
            x, inv_scale = arguments.x, jnp.full((*arguments.x.shape[:3], 1), 2.0**-12, jnp.float32)
            redone = jnp.zeros((self.ensemble, self.batch, 1, 1), jnp.int32)
            handed = pallas_kernels.Handover((x * 2**12).astype(jnp.float16), inv_scale, jnp.nan * x, redone)
        neighbours = pallas_kernels.Neighbours(handed, arguments.weights.r if self.hands_over else None)
        return (pallas_kernels.forward(arguments, neighbours, out_dtype=self.dtype, save=save, **static),)

    def run(self, *members):
        """The results of the forward and the backward kernel."""
        arguments, cotangents, static = self._arguments(members)
        # Slices need more shared memory forward, so the largest of them are planned for the backward pass alone.
        if isinstance(geometry := self.geometry, BulkGeometry):
            saving, backward = (candidates(self.hidden, static["options"], task) for task in TASKS[1:])
            if geometry not in saving and geometry in backward:
                geometry = dataclasses.replace(geometry, slices=1)
        out = pallas_kernels.forward(arguments, out_dtype=self.dtype, save=True, **static | {"geometry": geometry})
        back = pallas_kernels.backward(arguments, out.saved, *cotangents, parts=self.parts, **static)
        return out._replace(saved=None), back

    def _arguments(self, members):
        config = members[0][0].config
        options = pallas_kernels.Options(config.reverse, self.time_major, self.highest, self.device, cell_of(config))
        (weights, operands), x, masks, (dcarry, dy) = _stack([(_for_kernels(w), *rest) for w, *rest in members], jnp)
        carry, dcarry = (tuple(jax.tree.leaves(each)) or None for each in (masks["initial_carry"], dcarry))
        arguments = pallas_kernels.Arguments(x, weights, carry, operands, masks["seq_lengths"], masks["resets"])
        return arguments, ((dy,), dcarry), {"options": options, "geometry": self.geometry}

    def errors(self, problem, results, redone=False):
        """Relative errors by name, of the worst member. The `results` are those of `infer` or of `run`.

        `redone` says which sequences the forward pass must have redone, unless it is `None`.
        """
        results = jax.device_get(results)
        _assert_redone(results, redone)
        errors = [self._errors(*member, *_pick(results, n)) for n, member in enumerate(problem)]
        return jax.tree.map(lambda *each: float(np.max(each)), *errors)

    def _errors(self, weights, x, masks, cotangents, out, back=None):
        carry, y = reference_lstm(weights, x, time_major=self.time_major, **masks)
        errors = {"y": relative_error(out.ys, y), "carry": relative_error(out.carry, carry)}
        if back is None:
            return errors
        x = np.nan_to_num(x.astype(np.float64))
        parts = [
            reference_gradients(weights, x, self._of_part(cotangents, part), time_major=self.time_major, **masks)
            for part in range(self.parts)
        ]
        (dweights, doperands), dx, dcarry = _stack([(_for_kernels(dweights), *rest) for dweights, *rest in parts], np)
        pairs = {f"d{name}": (getattr(back.weights, name), value) for name, value in zip("wrb", dweights, strict=False)}
        pairs |= {"dx": (back.x, dx.sum(axis=0)), "dcarry": (back.carry, jax.tree.map(sum, dcarry))}
        if weights.layers[0].p is not None:
            pairs["dp"] = back.operands.unit[:3], doperands.unit[:3]
        return errors | {name: relative_error(*pair) for name, pair in pairs.items()}

    def _of_part(self, cotangents, part):
        """Zeros for the sequences of the other parts."""
        (dcarry, dy), own = cotangents, np.arange(self.batch) // (self.batch // self.parts) == part
        return jax.tree.map(lambda each: each * own[:, None], dcarry), dy * self._laid_out(own[:, None, None])


def interpreted(case, problem, *, backward=True, redone=False, **limits):
    """A case's results from the interpreter, which has those `limits`. Exactly the `redone` sequences must be."""
    with contextlib.nullcontext() if redone is None or np.any(redone) else empty_redos():
        results = interpret(case.run if backward else case.infer, *problem, **limits)
    _assert_redone(results, redone)
    return results


def check(case, problem=None, **keywords):
    """Interprets a case, on its own problem or on another. The `keywords` are those of `interpreted`."""
    problem = problem or case.problem()
    errors = case.errors(problem, interpreted(case, problem, **keywords), redone=None)
    assert all(error < (1e-6 if case.highest else 1e-3) for error in errors.values()), f"{case}: {errors}"


def _assert_redone(results, redone):
    assert redone is None or np.all((results[0].redone != 0) == redone), f"redone: {results[0].redone}"


def _for_kernels(weights):
    return cell_arrays(weights.config, *weights.layers)


def _stack(trees, xp):
    return jax.tree.map(lambda *arrays: xp.stack(arrays), *trees)


def _pick(tree, index):
    return jax.tree.map(lambda array: array[index], tree)
