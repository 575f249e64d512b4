"""A layer of any cell through the kernels, against a float64 `lax.scan` of the same step."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from layers import Case
from schedules import options

from pallas_kernels import Arguments, Operands, Weights
from reference import relative_error


@dataclasses.dataclass(frozen=True)
class General(Case):
    """`cell` names one of `STEPS` or `IN_ROUNDS`. With `heads`, there are so many forward directions."""

    heads: int = 0

    @property
    def options(self):
        reverse = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}[self.direction]
        chosen = options(self.highest, self.device, self.cell)
        return dataclasses.replace(chosen, reverse=(False,) * self.heads or reverse, time_major=self.time_major)

    def _member(self, seed):
        """The arguments and the cotangents. All that goes by step is NaN in the padding."""
        rng, cell, sets, hidden = np.random.default_rng(seed), self.options.cell, len(self.options.reverse), self.hidden
        lengths = rng.integers(0, self.steps + 1, self.batch, np.int32)
        lengths[:2] = (self.steps, 0)[: self.batch]

        def draw(*shape, size=1.0):
            return (rng.standard_normal(shape) * size).astype(np.float32)

        def by_step(*shape):
            values = draw(self.batch, self.steps, *shape)
            if self.masked:
                values[np.arange(self.steps) >= lengths[:, None]] = np.nan
            return self._laid_out(values)

        def by_row(count):
            return tuple(draw(sets, self.batch, hidden, size=0.7) for _ in range(count))

        weights = Weights(
            draw(sets, sum(gate.input for gate in cell.gates) * hidden, self.width, size=self.width**-0.5),
            draw(sets, len(_products(cell)) * hidden, hidden, size=hidden**-0.5),
            (draw(sets, len(cell.gates) * hidden, size=0.5),),
        )
        operands = Operands(
            tuple(draw(sets, hidden) for _ in range(cell.operands.unit)),
            by_row(cell.operands.row),
            tuple(by_step() for _ in range(cell.operands.step)),
            tuple(by_step(sets * hidden) for _ in range(cell.operands.element)),
        )
        arguments = Arguments(by_step(self.width).astype(self.dtype), weights, None, operands)
        if self.masked:
            resets = self._laid_out(rng.random((self.batch, self.steps)) < 0.15)
            arguments = arguments._replace(carry=by_row(cell.states), lengths=lengths, resets=resets)
        return arguments, (tuple(by_step(sets * hidden).astype(self.dtype) for _ in cell.outputs), by_row(cell.states))

    def _x_and_w(self, member):
        return member[0].x, member[0].weights.w

    def _arguments(self, members):
        arguments, cotangents = jax.tree.map(lambda *arrays: jnp.stack(arrays), *members)
        return arguments, cotangents, {"options": self.options, "geometry": self.geometry}

    def _errors(self, arguments, cotangents, out, back=None):
        assert self.parts == 1
        (ys, carry), (dx, dweights, dcarry, doperands) = self._reference(arguments, cotangents)
        pairs = {"ys": (out.ys, ys), "carry": (out.carry, carry)}
        if back is not None:
            pairs |= {"dx": (back.x, dx), "dcarry": (back.carry, dcarry)}
            summed, unit = jax.tree.map(lambda parts: parts[0], (back.weights, back.operands.unit))
            for actual, expected in ((summed, dweights), (back.operands._replace(unit=unit), doperands)):
                pairs |= {f"d{name}": pair for name, *pair in zip(actual._fields, actual, expected, strict=True)}
        return {name: relative_error(*pair) for name, pair in pairs.items() if len(pair[1])}

    def _reference(self, arguments, cotangents):
        """The outputs and the last carry, and the gradients of x, the weights, the carry and the operands."""
        zeros = (np.zeros((len(self.options.reverse), self.batch, self.hidden)),) * self.options.cell.states
        floats = (arguments.x, arguments.weights, arguments.carry or zeros, arguments.operands), cotangents
        lengths = arguments.lengths if self.masked else np.full(self.batch, self.steps)
        resets = self._laid_out(arguments.resets).T if self.masked else np.zeros((self.steps, self.batch), bool)

        def solve(inputs, cotangents):
            results, pull_back = jax.vjp(lambda *each: self._layer(lengths, resets, *each), *inputs)
            return results, pull_back(cotangents)

        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            floats = jax.tree.map(lambda each: np.nan_to_num(np.asarray(each, np.float64)), floats)
            return jax.device_get(jax.jit(solve)(*floats))

    def _layer(self, lengths, resets, x, weights, carry, operands):
        """All directions go through one scan, for which the reversed ones see their steps from the last."""
        cell, reverse = self.options.cell, np.array(self.options.reverse)[:, None, None]
        live = np.arange(self.steps)[:, None] < lengths

        def time_first(array):
            return self._laid_out(array).swapaxes(0, 1)

        def in_turn(array):
            """Its own inverse, for `[time, directions, batch, size]`."""
            return jnp.where(reverse, array[::-1], array)

        def for_all(array):
            return in_turn(array.reshape(self.steps, 1, self.batch, -1))

        def advance(states, inputs):
            x, live, reset, step, element = inputs
            start = [jnp.where(reset, 0, state) for state in states]
            from_x = iter(jnp.split(x @ weights.w.mT, weights.w.shape[1] // self.hidden, axis=2))
            known = [
                bias[:, None] + (next(from_x) if gate.input else 0 * start[0])
                for gate, bias in zip(cell.gates, jnp.split(*weights.b, len(cell.gates), axis=1), strict=True)
            ]
            own = Operands([each[:, None] for each in operands.unit], operands.row, step, element)
            results = _solve(cell, weights.r, known, start, own)
            states = tuple(jnp.where(live, *pair) for pair in zip(results, states, strict=False))
            return states, tuple(jnp.where(live, results[number], 0) for number in cell.outputs)

        # A flag marks the boundary before its element, which a reversed direction crosses after that element.
        after = np.pad((resets & live)[1:], ((0, 1), (0, 0)))
        elements = [time_first(each).reshape(*live.shape, -1, self.hidden).swapaxes(1, 2) for each in operands.element]
        inputs = (
            for_all(time_first(x)),
            for_all(live),
            jnp.where(reverse, for_all(after), for_all(resets)),
            [for_all(time_first(each)) for each in operands.step],
            list(map(in_turn, elements)),
        )
        carry, ys = jax.lax.scan(advance, carry, inputs)
        ys = (in_turn(y).transpose(2, 0, 1, 3).reshape(self.batch, self.steps, -1) for y in ys)
        return tuple(map(self._laid_out, ys)), carry


def _products(cell):
    return cell.rounds.products if cell.rounds else [(n, -1) for n, gate in enumerate(cell.gates) if gate.recurrent]


def _solve(cell, r, known, states, operands):
    """The step's results. With rounds it is repeated, and each time one more of them has the right arguments."""

    def improve(results, _=None):
        gates, totals = list(known), []
        for (gate, vector), block in zip(_products(cell), jnp.split(r, len(_products(cell)), axis=1), strict=True):
            gates[gate] += results[vector] @ block.mT
        for summands, left_out, spread in cell.rounds.totals if cell.rounds else ():
            values = jnp.dstack(
                [results[n][..., : r.shape[2] - end] for n, end in zip(summands, left_out, strict=True)]
            )
            totals += [values.mean(2), values.var(2) * values.shape[2]] if spread else [values.sum(2)]
        arguments = gates + [each[..., None] for each in totals], states, operands
        return list(cell.step(*jax.tree.map(lambda each: jnp.broadcast_to(each, states[0].shape), arguments))), None

    if not cell.rounds:
        return improve(states)[0]
    return jax.lax.scan(improve, [jnp.ones_like(states[0])] * len(cell.program.results), length=4)[0]
