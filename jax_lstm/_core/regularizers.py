"""Recurrent dropout and zoneout, as cells around an LSTM's or a GRU's."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jax_lstm._core import proj_size
from jax_lstm._core.cells import Units, cell_of
from jax_lstm._core.config import Config
from jax_lstm._core.weights import Carry, state_dtype
from pallas_kernels import Arguments, Cell, Operands


@dataclasses.dataclass(frozen=True)
class Regularizers:
    """It is false if it changes nothing. `next_key` is given only in training."""

    dropout_rate: float = 0.0
    zoneout_rate: float = 0.0
    next_key: Callable[[], PRNGKeyArray] | None = None

    def __bool__(self) -> bool:
        return self._drops or bool(self.zoneout_rate)

    @property
    def _drops(self) -> bool:
        return bool(self.dropout_rate and self.next_key)

    def cell(self, config: Config) -> Cell:
        """A mask stands between a projection and R, so that cannot be folded in. It takes a round of its own."""
        cell, projects = cell_of(config), config.state_sizes[-1] != config.hidden_size
        if self and projects:
            cell = proj_size.in_rounds(cell)
        if self.zoneout_rate:
            cell = _with_zoneout(cell, None if self.next_key else float(self.zoneout_rate))
        return _with_dropout(cell, projects) if self._drops else cell

    def arguments(self, config: Config, arguments: Arguments, proj: Array | None, time_major: bool) -> Arguments:
        """Those of `cell`, with new masks, from those of the plain layer."""
        x, _, carry, operands, *_ = arguments = arguments if proj is None else proj_size.padded(arguments, proj)
        dtype, hidden = state_dtype(x.dtype), config.hidden_size
        if self.next_key and self.zoneout_rate:
            shape = len(config.state_sizes), *x.shape[:2], config.directions * hidden
            keep = jax.random.bernoulli(self.next_key(), float(self.zoneout_rate), shape)
            operands = operands._replace(element=tuple(keep.astype(dtype)))
        if self.next_key and self.dropout_rate:
            shape, share = (config.directions, x.shape[time_major], hidden), 1 - float(self.dropout_rate)
            mask = jax.random.bernoulli(self.next_key(), share, shape).astype(dtype) / (share or 1)
            operands = operands._replace(row=(mask,))
            if carry and not self.cell(config).rounds:
                carry = *carry, carry[-1] * mask
        return arguments._replace(carry=carry, operands=operands)

    def results(
        self, config: Config, carry: Carry, y: Float[Array, "batch time units"]
    ) -> tuple[Carry, Float[Array, "batch time output"]]:
        """Those of the plain layer, without any further state or padding."""
        states = (state[..., :size] for state, size in zip(carry, config.state_sizes, strict=False))
        by_direction = y.reshape(*y.shape[:2], config.directions, config.hidden_size)
        return tuple(states), lax.collapse(by_direction[..., : config.state_sizes[-1]], 2)


NO_REGULARIZERS = Regularizers()


@functools.cache
def _with_zoneout(cell: Cell, share: float | None) -> Cell:
    """Each state keeps that `share` of its old value, or else all of it where its mask says so."""

    def step(gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list[Units]:
        results = list(cell.step(gates, states, operands))
        for n, (old, new) in enumerate(zip(states, results, strict=False)):
            results[n] = (
                jnp.where(operands.element[n] != 0, old, new) if share is None else share * old + (1 - share) * new
            )
        return results

    return dataclasses.replace(cell, step=step, operands=cell.operands._replace(element=cell.states * (share is None)))


@functools.cache
def _with_dropout(cell: Cell, projects: bool) -> Cell:
    """With one round, the masked h is a further state. Otherwise the vectors are masked, but for a projection's."""

    def step(gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list[Units]:
        results, mask = list(cell.step(gates, states[: cell.states], operands)), lax.stop_gradient(operands.row[0])
        if not cell.rounds:
            return [*results, results[-1] * mask]
        masked = cell.rounds.vectors[: -1 if projects else None]
        return [result * mask if n in masked else result for n, result in enumerate(results)]

    operands = cell.operands._replace(row=1)
    return dataclasses.replace(cell, step=step, states=cell.states + (not cell.rounds), operands=operands)
