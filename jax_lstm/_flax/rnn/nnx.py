"""`flax.nnx.RNN` on our layers."""

from typing import Any

import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype
from jaxtyping import Array, ArrayLike, Shaped

from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._flax.rnn import known, sequences, unknown

# Each cell's projections.
_CELLS = {
    nnx.LSTMCell: ("ii", "if_", "ig", "io", "hi", "hf", "hg", "ho"),
    nnx.OptimizedLSTMCell: ("dense_i", "dense_h"),
    nnx.GRUCell: ("dense_i", "dense_h"),
}
# The settings of a `Linear` that computes `x @ kernel + bias` and nothing else.
_PLAIN = {
    "dot_general": jax.lax.dot_general,
    "promote_dtype": promote_dtype,
    "precision": None,
    "preferred_element_type": None,
}


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, with the same state, that runs Flax's LSTM and GRU cells on the kernels.

    The results are Flax's, past a row's length too. Any other cell runs in Flax's own loop.

    >>> import jax.numpy as jnp, jax_lstm
    >>> from flax import nnx
    >>> layer = jax_lstm.nnx.RNN(nnx.OptimizedLSTMCell(8, 16, rngs=nnx.Rngs(0)))
    >>> layer(jnp.ones((4, 10, 8))).shape
    (4, 10, 16)

    Args:
        precision: `"highest"` for float32-grade products. `None` follows `jax.default_matmul_precision`.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose.
        **options: Those of `flax.nnx.RNN`.
    """

    def __init__(
        self,
        cell: nnx.RNNCellBase,
        *,
        precision: Precision = None,
        implementation: Implementation = None,
        **options: Any,
    ) -> None:
        arguments.check_path(precision, implementation)
        super().__init__(cell, **options)
        self.precision = precision
        self.implementation = implementation

    def __call__(
        self,
        inputs: Shaped[Array, "*batch time input"],
        *,
        initial_carry: Any = None,
        seq_lengths: Any = None,
        return_carry: bool | None = None,
        time_major: bool | None = None,
        reverse: bool | None = None,
        keep_order: bool | None = None,
        rngs: nnx.Rngs | nnx.RngStream | None = None,
        resets: Shaped[ArrayLike, "*batch time"] | None = None,
        mask: Shaped[ArrayLike, "*batch time"] | None = None,
    ) -> Any:
        """Flax's call, with the `resets` and `mask` of `jax_lstm.lstm`, both laid out like the input's steps."""
        options = sequences.options(
            self, time_major=time_major, reverse=reverse, keep_order=keep_order, return_carry=return_carry
        )
        reason = known.refusal(self.cell, tuple(_CELLS), inputs) or self._refusal()
        if reason and resets is None and mask is None:
            with unknown.left_to_flax(self, reason, inputs):
                arrays = {"initial_carry": initial_carry, "seq_lengths": seq_lengths}
                return super().__call__(inputs, rngs=rngs, **arrays, **options)

        call = sequences.as_sequences(inputs, self.cell.num_feature_axes, seq_lengths, resets, mask, **options)
        # The random streams advance as Flax's do, so that the module's state stays the same as theirs.
        rngs = self.rngs if rngs is None else rngs
        rngs = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs
        carry = self.cell.initialize_carry(call.step_shape, rngs) if initial_carry is None else initial_carry
        if reason:
            with unknown.left_to_flax(self, reason, inputs):
                carry, y = unknown.run_with_flags(self._loop, call, carry)
        else:
            linears = self._linears()
            params = [_projection(linear) for linear in linears.values()]
            dtype = next(iter(linears.values())).dtype
            carry, y = known.run(self, params, dtype, call, carry, fresh=initial_carry is None)
        return (carry, y) if call.return_carry else y

    def _linears(self) -> dict[str, Any]:
        return {name: getattr(self.cell, name) for name in _CELLS[type(self.cell)]}

    def _refusal(self) -> str | None:
        """NNX lets a program replace any part of a cell, as LoRA and quantization do."""
        if not known.is_flaxs(nnx.Linear, "__call__"):
            return "Linear.__call__ has been replaced"
        linears = self._linears()
        for name, linear in linears.items():
            if type(linear) is not nnx.Linear or any(getattr(linear, key) is not _PLAIN[key] for key in _PLAIN):
                return f"the cell's {name} is not a plain nnx.Linear"
            if getattr(linear.kernel, "ndim", None) != 2:
                return f"the kernel of the cell's {name} is not one matrix"
            if linear.bias is not None and linear.bias.shape != linear.kernel.shape[1:]:
                return f"the bias of the cell's {name} is not one number for each column"
        if len({linear.dtype for linear in linears.values()}) > 1:
            return "the cell's projections differ in dtype"
        if other := self._other_variable_read():
            return f"the cell reads {other} beside its projections"
        return None

    def _other_variable_read(self) -> str | None:
        """A variable that only `initialize_carry` reads, such as a learned state, leaves the step as we know it."""
        linears = self._linears()
        graph, others, *rest = nnx.split(self.cell, lambda path, _: path[0] not in (*linears, "rngs"), ...)
        if not (leaves := jax.tree.leaves_with_path(others)):
            return None
        kernels = [linear.kernel for linear in linears.values()]
        x, h = (jax.ShapeDtypeStruct(kernel.shape[:1], kernel.dtype) for kernel in (kernels[0], kernels[-1]))
        carry = h if type(self.cell) is nnx.GRUCell else (h, h)
        step = jax.make_jaxpr(lambda others, rest, *step: nnx.merge(graph, others, *rest, copy=True)(*step))
        jaxpr = step(others, rest, carry, x).jaxpr
        read = {id(variable) for equation in jaxpr.eqns for variable in equation.invars}
        paths = (path for (path, _), variable in zip(leaves, jaxpr.invars, strict=False) if id(variable) in read)
        return next((jax.tree_util.keystr(path[:1], simple=True) for path in paths), None)

    def _loop(self, step: unknown.CellCall, carry: Any, inputs: Array) -> tuple[Any, Any]:
        options = {name: getattr(self, name) for name in ("unroll", "state_axes", "broadcast_rngs")}
        rnn = nnx.RNN(_Stepper(self.cell, step), time_major=True, return_carry=True, rngs=False, **options)
        return rnn(inputs, initial_carry=carry)


def _projection(linear: nnx.Linear) -> known.Projection:
    return known.Projection(linear.kernel[...], None if linear.bias is None else linear.bias[...])


class _Stepper(nnx.RNNCellBase):
    """A cell that applies `step` to another."""

    num_feature_axes = 1

    def __init__(self, cell: nnx.RNNCellBase, step: unknown.CellCall) -> None:
        self.cell = cell
        self.step = step

    def __call__(self, carry: Any, inputs: Array) -> tuple[Any, Any]:
        return self.step(self.cell, carry, inputs)
