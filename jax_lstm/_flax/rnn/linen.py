"""`flax.linen.RNN` on the kernels."""

import functools
from typing import Any

import flax.linen as nn
import jax
from jaxtyping import Array, ArrayLike, PRNGKeyArray, Shaped

from jax_lstm._compiler.functions import run_loop
from jax_lstm._core import arguments
from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._core.explicit_axes import replicated
from jax_lstm._flax.rnn import mistakes, sequences, steps
from jax_lstm._private import lift_to_linen


class RNN(nn.RNN):
    """`flax.linen.RNN`, with the same variables, that runs its cell on the kernels.

    The results are Flax's, past a row's length too. A cell that does not fit the kernels runs as a `lax.scan`.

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
        call = sequences.as_sequences(inputs, self.cell.num_feature_axes, seq_lengths, resets, mask, **options)

        def first_carry() -> Any:
            return self.cell.initialize_carry(jax.random.key(0) if init_key is None else init_key, call.step_shape)

        carry = first_carry() if initial_carry is None else initial_carry
        names = "unroll", "variable_axes", "variable_broadcast", "variable_carry", "split_rngs"
        settings = {name: getattr(self, name) for name in names}
        can_reverse = not self.variable_axes and not any(self.split_rngs.values())

        def run(cell: nn.Module) -> tuple[Any, Any]:
            def scan(step: steps.CallCell, carry: Any, xs: Any, reverse: bool) -> tuple[Any, Any]:
                return nn.scan(step, reverse=reverse, **settings)(cell, carry, xs)

            return steps.run(scan, call, carry, self.precision, can_reverse)

        on_kernels = functools.partial(run_loop, implementation=self.implementation)
        with mistakes.explained(self.cell, call, carry, first_carry, lambda: _features(self.cell)):
            carry, y = lift_to_linen(on_kernels, run, self.cell, read=replicated)
        return (carry, y) if call.return_carry else y


def _features(cell: nn.Module) -> int | None:
    """The input's width, from the names that Flax's own cells give their first layer."""
    params = nn.meta.unbox(cell.variables.get("params", {})) if type(cell).__module__.startswith("flax.") else {}
    return next((params[name]["kernel"].shape[-2] for name in ("i", "ii", "ir", "if", "ih") if name in params), None)
