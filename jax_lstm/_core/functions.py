"""A stack of layers as a plain function."""

from jaxtyping import Array, ArrayLike, Float

from jax_lstm._core.arguments import Flags, Implementation, Lengths, Precision
from jax_lstm._core.call import prepare
from jax_lstm._core.weights import GRUCarry, GRUWeights, LSTMCarry, LSTMWeights, check_weights


def lstm(
    weights: LSTMWeights,
    x: Float[ArrayLike, "batch time input"],
    initial_carry: LSTMCarry | None = None,
    seq_lengths: Lengths | None = None,
    resets: Flags | None = None,
    time_major: bool | None = None,
    precision: Precision = None,
    implementation: Implementation = None,
    mask: Flags | None = None,
) -> tuple[LSTMCarry, Float[Array, "batch time output"]]:
    """Runs a stack of LSTM layers over a batch of sequences.

    Args:
        weights: From `load_onnx`, `from_torch`, `from_keras`, `from_flax` or a module's `to_weights`.
        x: `[batch, time, features]`, or `[time, batch, features]` with `time_major`.
        initial_carry: `(c, h)`, each `[layers * directions, batch, hidden]`, or with a batch of 1 for all rows. The
            default is the config's initial state, or zeros.
        seq_lengths: Each row's number of real steps. Later outputs are zero, and what `x` holds there
            reaches no value and no gradient.
        resets: Booleans, or 0 and 1, shaped like `x`'s first two axes. True starts a new segment, from a zero state.
        time_major: Whether time is the first axis of `x`, `resets`, `mask` and the output. `None` follows the config.
        precision: `"highest"` for float32-grade products. `None` follows `jax.default_matmul_precision`.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose.
        mask: Flags like `resets`. A false step is skipped, and its output is zero.

    Returns:
        The final carry `(c, h)`, and the output `[batch, time, directions * hidden]` in `x`'s dtype.
        With a projection, h and the output have `proj_size` in place of `hidden`.
    """
    check_weights(weights, LSTMWeights)
    return prepare(weights, x, initial_carry, seq_lengths, resets, time_major, precision, implementation, mask).run()


def gru(
    weights: GRUWeights,
    x: Float[ArrayLike, "batch time input"],
    initial_carry: GRUCarry | None = None,
    seq_lengths: Lengths | None = None,
    resets: Flags | None = None,
    time_major: bool | None = None,
    precision: Precision = None,
    implementation: Implementation = None,
    mask: Flags | None = None,
) -> tuple[GRUCarry, Float[Array, "batch time output"]]:
    """Runs a stack of GRU layers over a batch of sequences.

    The arguments are those of `lstm`, with h alone, `[layers * directions, batch, hidden]`, as the carry.

    Returns:
        The final h, and the output `[batch, time, directions * hidden]` in `x`'s dtype.
    """
    check_weights(weights, GRUWeights)
    return prepare(weights, x, initial_carry, seq_lengths, resets, time_major, precision, implementation, mask).run()
