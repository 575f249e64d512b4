"""`flax.linen.RNN` on our layers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._flax.rnn import known, sequences, unknown
from jax_lstm._private import in_filter, linen_has_interceptors

# Each cell's projections, and which of them have a bias. It reads no other variable, whatever else it is given.
_LSTM = ("ii", "if", "ig", "io", "hi", "hf", "hg", "ho"), ("hi", "hf", "hg", "ho")
_GRU = ("ir", "iz", "in", "hr", "hz", "hn"), ("ir", "iz", "in", "hn")
_CELLS = {nn.LSTMCell: _LSTM, nn.OptimizedLSTMCell: _LSTM, nn.GRUCell: _GRU}


class RNN(nn.RNN):
    """`flax.linen.RNN`, with the same variables, that runs Flax's LSTM and GRU cells on the kernels.

    The results are Flax's, past a row's length too. Any other cell runs in Flax's own loop.

    >>> import flax.linen as nn, jax, jax.numpy as jnp, jax_lstm
    >>> x = jnp.ones((4, 10, 8))
    >>> variables = nn.RNN(nn.GRUCell(16)).init(jax.random.key(0), x)
    >>> jax_lstm.linen.RNN(nn.GRUCell(16)).apply(variables, x).shape
    (4, 10, 16)

    Attributes:
        precision: `"highest"` for float32-grade products. `None` follows `jax.default_matmul_precision`.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose.
    """

    precision: Precision = None
    implementation: Implementation = None

    def __post_init__(self) -> None:
        arguments.check_path(self.precision, self.implementation)
        super().__post_init__()

    def __call__(
        self,
        inputs: Shaped[Array, "*batch time input"],
        *,
        initial_carry: Any = None,
        init_key: PRNGKeyArray | None = None,
        seq_lengths: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        resets: Shaped[ArrayLike, "*batch time"] | None = None,
        mask: Shaped[ArrayLike, "*batch time"] | None = None,
    ) -> Any:
        """Flax's call, with the `resets` and `mask` of `jax_lstm.lstm`, both laid out like the input's steps."""
        options = sequences.options(
            self, time_major=time_major, reverse=reverse, keep_order=keep_order, return_carry=return_carry
        )
        reason = self._refusal(inputs)
        if reason and resets is None and mask is None:
            with unknown.left_to_flax(self, reason, inputs):
                arrays = {"initial_carry": initial_carry, "init_key": init_key, "seq_lengths": seq_lengths}
                return super().__call__(inputs, **arrays, **options)

        call = sequences.as_sequences(inputs, self.cell.num_feature_axes, seq_lengths, resets, mask, **options)
        carry = initial_carry
        if carry is None:
            carry = self.cell.initialize_carry(jax.random.key(0) if init_key is None else init_key, call.step_shape)
        if reason:
            with unknown.left_to_flax(self, reason, inputs):
                carry, y = unknown.run_with_flags(self._loop, call, carry)
        else:
            params = self._cell_params(call, carry)
            carry, y = known.run(self, params, self.cell.dtype, call, carry, fresh=initial_carry is None)
        return (carry, y) if call.return_carry else y

    @nn.nowrap
    def _refusal(self, inputs: Array) -> str | None:
        if reason := known.refusal(self.cell, tuple(_CELLS), inputs):
            return reason
        if not known.is_flaxs(nn.Dense, "__call__"):
            return "Dense.__call__ has been replaced"
        if not in_filter(self.variable_broadcast, "params") or self.variable_axes:
            return "variable_axes or variable_broadcast asks for variables that differ from step to step"
        if linen_has_interceptors():
            return "nn.intercept_methods may change what the cell computes"
        return None

    @nn.nowrap
    def _cell_params(self, call: sequences.Sequences, carry: Any) -> known.Params:
        projections, biased = _CELLS[type(self.cell)]
        read = {name: ("kernel", "bias") if name in biased else ("kernel",) for name in projections}
        given = self.cell.variables.get("params", {})
        if any(key not in given.get(name, {}) for name, keys in read.items() for key in keys):
            # One step of Flax's own loop makes Flax's variables, from Flax's random numbers, or raises its error.
            hidden = jax.tree.leaves(carry)[-1].shape[-1]
            x = jnp.zeros((1, call.inputs.shape[-1]), call.inputs.dtype)
            state = jax.tree.map(lambda state: jnp.zeros(hidden, state.dtype), carry)
            self._loop(lambda cell, _, x: ((), cell(state, x)[1]), (), x)
        params = self.cell.variables["params"]
        return [known.Projection(*(nn.meta.unbox(params[name][key]) for key in keys)) for name, keys in read.items()]

    @nn.nowrap
    def _loop(self, step: unknown.CellCall, carry: Any, inputs: Array) -> tuple[Any, Any]:
        names = "unroll", "variable_axes", "variable_broadcast", "variable_carry", "split_rngs"
        return nn.scan(step, **{name: getattr(self, name) for name in names})(self.cell, carry, inputs)
