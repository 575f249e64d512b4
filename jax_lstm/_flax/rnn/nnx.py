"""`flax.nnx.RNN` on the kernels."""

import functools
from typing import Any

import jax
from flax import nnx
from jaxtyping import Array, ArrayLike, Shaped

from jax_lstm._compiler.functions import run_loop
from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._core.explicit_axes import replicated
from jax_lstm._flax.rnn import mistakes, sequences, steps


class RNN(nnx.RNN):
    """`flax.nnx.RNN`, with the same state, that runs its cell on the kernels.

    The results are Flax's, past a row's length too. A cell that does not fit the kernels runs as a `lax.scan`.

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
        call = sequences.as_sequences(inputs, self.cell.num_feature_axes, seq_lengths, resets, mask, **options)
        # The random streams advance as Flax's do, so that the module's state stays the same as theirs.
        rngs = self.rngs if rngs is None else rngs
        rngs = rngs.carry.fork() if isinstance(rngs, nnx.Rngs) else rngs

        def first_carry(rngs: Any) -> Any:
            return self.cell.initialize_carry(call.step_shape, rngs)

        carry = first_carry(rngs) if initial_carry is None else initial_carry
        can_reverse = not any(isinstance(axis, int) for axis in self.state_axes.values())
        graph, state = nnx.split(self.cell, graph=True)
        state = replicated(state)

        def run() -> tuple[Any, Any]:
            cell = nnx.merge(graph, state, copy=True)

            def scan(step: steps.CallCell, carry: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
                broadcast: dict[Any, Any] = {nnx.All(nnx.RngState, self.broadcast_rngs): None}
                axes = nnx.StateAxes(broadcast | dict(self.state_axes))
                loop = nnx.compat.scan(step, in_axes=(axes, nnx.Carry, 0), reverse=reverse, unroll=self.unroll)
                return nnx.compat.split_rngs(splits=1, only=self.broadcast_rngs, squeeze=True)(loop)(cell, carry, xs)

            return steps.run(scan, call, carry, self.precision, can_reverse), _changed(state, cell)

        features = functools.partial(getattr, self.cell, "in_features", None)
        with mistakes.explained(self.cell, call, carry, lambda: first_carry(nnx.Rngs(0)), features):
            (carry, y), changed = run_loop(run, self.implementation)
        nnx.update(self.cell, changed)
        return (carry, y) if call.return_carry else y


def _changed(before: Any, cell: nnx.Module) -> Any:
    """The part of a cell's state that has new values. A `jit` that closes over the cell forbids writing the rest."""
    old = dict(nnx.to_flat_state(before))

    def is_new(path: Any, variable: Any) -> bool:
        return list(map(id, jax.tree.leaves(variable))) != list(map(id, jax.tree.leaves(old.get(path))))

    return nnx.state(cell, is_new, graph=True)
