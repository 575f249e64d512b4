"""The public functions that read ONNX files. They import the reader when called, since onnx is slow to import."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, overload

from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jax_lstm._core.arguments import Implementation, Precision
from jax_lstm._core.weights import GRUWeights, LSTMWeights, Weights
from jax_lstm._onnx.listing import OnnxSource, OnnxStack

type Params = dict[str, Float[Array, "..."]]


class Apply(Protocol):
    def __call__(
        self, params: Params, inputs: Mapping[str, ArrayLike], key: PRNGKeyArray | None = None
    ) -> dict[str, Array]: ...


@overload
def load_onnx(path_or_model_proto: OnnxSource, node: str | None = None, cell: Literal["lstm"] = ...) -> LSTMWeights: ...
@overload
def load_onnx(path_or_model_proto: OnnxSource, node: str | None = None, *, cell: Literal["gru"]) -> GRUWeights: ...
@overload
def load_onnx(path_or_model_proto: OnnxSource, node: str | None = None, cell: str = ...) -> Weights: ...
def load_onnx(path_or_model_proto: OnnxSource, node: str | None = None, cell: str = "lstm") -> Weights:
    """Reads a stack of LSTM or GRU layers from an ONNX model, without running the model.

    Args:
        path_or_model_proto: An ONNX file, with its external data in its folder, or an `onnx.ModelProto`.
        node: The name of the stack's first node, from `list_onnx`. `None` takes the only stack.
        cell: `"lstm"` or `"gru"`. Nodes of the other are ignored.
    """
    from jax_lstm._onnx.weights.reader import Layers

    layers = Layers(path_or_model_proto, cell)
    return layers.weights(layers.select(node))


def list_onnx(path_or_model_proto: OnnxSource, cell: str = "lstm") -> list[OnnxStack]:
    """Describes every stack of `"lstm"` or `"gru"` layers in an ONNX model, in the model's order, if it has any."""
    from jax_lstm._onnx.weights.reader import Layers

    layers = Layers(path_or_model_proto, cell)
    return [layers.describe(stack) for stack in layers.stacks]


def load_onnx_model(
    path: OnnxSource,
    precision: Precision = None,
    implementation: Implementation = None,
    operators: Mapping[str, Callable[..., Any]] | None = None,
    outputs: Sequence[str] | None = None,
) -> tuple[Apply, Params]:
    """Reads a whole ONNX model as a pure JAX function, whose LSTM and GRU nodes run on our layers.

    Args:
        path: An ONNX file, with its external data in its folder, or an `onnx.ModelProto`.
        precision: That of every product and convolution. `None` follows `jax.default_matmul_precision`.
        implementation: That of the LSTM and GRU nodes, as in `lstm`.
        operators: Your own functions `f(*inputs, **attributes)`, by operator name: `"Name"`, or `"domain.Name"`
            outside the standard domain. They take the place of ours, and return an array or a tuple of them.
        outputs: The names of the outputs to compute. Only the nodes, inputs and weights that they need are used.
            `None` takes all.

    Returns:
        `apply(params, inputs, key=None)`, from a dict of the model's inputs to a dict of its outputs, and `params`,
        a flat dict of the float weights that should train. All are keyed by the file's names. `apply` also takes any
        other float tensor of the file in `params`. A model that samples needs the random `key`.
    """
    from jax_lstm._onnx.runtime.load import load

    return load(path, precision, implementation, operators or {}, outputs)
