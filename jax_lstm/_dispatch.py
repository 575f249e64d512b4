"""Which implementation runs a layer, and why."""

import dataclasses
from typing import Literal

from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from jax_lstm._config import LSTMConfig
from jax_lstm._scan import scan_layer
from jax_lstm._weights import LayerWeights

type Implementation = Literal["mosaic", "xla"]
type Carry = tuple[Float[Array, "directions batch hidden"], Float[Array, "directions batch hidden"]]


@dataclasses.dataclass(frozen=True)
class Choice:
    """The static decision for one call. Its text is what `explain` shows."""

    time_major: bool
    highest: bool
    reason: str

    def __str__(self) -> str:
        return f"xla: {self.reason}"


def choose(
    config: LSTMConfig,
    x: Float[Array, "_ _ input"],
    *,
    time_major: bool,
    highest: bool,
    implementation: Implementation | None,
    weights_dtype: DTypeLike,
) -> Choice:
    """Decide from shapes, dtypes and the device how the layers of a stack run."""
    if implementation == "mosaic":
        raise ValueError('implementation="mosaic" cannot run this call: there are no kernels yet.')
    return Choice(time_major, highest, "the scan path")


def run_layer(
    choice: Choice,
    layer: LayerWeights,
    config: LSTMConfig,
    x: Float[Array, "_ _ input"],
    carry: Carry | None,
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    *,
    out_dtype: DTypeLike,
) -> tuple[Carry, Float[Array, "_ _ output"]]:
    """Run one layer, in all its directions, as `choice` says."""
    return scan_layer(
        layer,
        config,
        x,
        carry,
        seq_lengths,
        resets,
        time_major=choice.time_major,
        highest=choice.highest,
        out_dtype=out_dtype,
    )
