"""The LSTMs that the benchmark compares. All take the same weights, so all can be checked against one result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from jax.experimental import rnn

import jax_lstm
import jax_lstm.linen
import jax_lstm.nnx
from benchmark_shapes import Shape
from jax_lstm import LayerWeights, LSTMConfig, LSTMWeights

TORCH_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def config_of(shape: Shape) -> LSTMConfig:
    return LSTMConfig(shape.input, shape.hidden, shape.layers, "bidirectional" if shape.directions == 2 else "forward")


def make_weights(shape: Shape, make: Callable[[tuple[int, ...]], Any]) -> LSTMWeights:
    """Weights whose arrays come from `make(array_shape)`."""
    rows = (shape.directions, 4 * shape.hidden)
    layers = (LayerWeights(make((*rows, width)), make((*rows, shape.hidden)), make(rows)) for width in shape.widths)
    return LSTMWeights(tuple(layers), config_of(shape))


@dataclasses.dataclass(frozen=True)
class JaxPeer:
    """An LSTM as `apply(parameters, x, **masks) -> y`.

    `pack` lays NumPy weights out as its parameters, and `pack_gradients`, if that differs, their gradients.
    """

    apply: Callable[..., jax.Array]
    pack: Callable[[LSTMWeights], Any]
    pack_gradients: Callable[[LSTMWeights], Any] | None = None

    def forward(self, parameters: Any, x: jax.Array, masks: dict[str, jax.Array]) -> tuple[jax.Array]:
        return (self.apply(parameters, x, **masks),)

    def train(self, parameters: Any, x: jax.Array, masks: dict[str, jax.Array], dy: jax.Array) -> tuple[Any, ...]:
        y, pull_back = jax.vjp(functools.partial(self.apply, **masks), parameters, x)
        dparameters, dx = pull_back(dy)
        return y, dx, dparameters


def function(shape: Shape, precision: str | None, implementation: Any = None) -> JaxPeer:
    def apply(weights: LSTMWeights, x: jax.Array, **masks: Any) -> jax.Array:
        return jax_lstm.lstm(weights, x, precision=precision, implementation=implementation, **masks)[1]

    return JaxPeer(apply, lambda weights: weights)


def _module_parameters(weights: LSTMWeights) -> dict[str, Any]:
    return {f"layer_{i}": {"w": layer.w, "r": layer.r, "b": layer.b} for i, layer in enumerate(weights.layers)}


def linen_module(shape: Shape, precision: str | None) -> JaxPeer:
    model = jax_lstm.linen.LSTM.from_config(config_of(shape), precision=precision)
    return JaxPeer(lambda parameters, x: model.apply({"params": parameters}, x), _module_parameters)


def nnx_module(shape: Shape, precision: str | None) -> JaxPeer:
    model = nnx.eval_shape(
        lambda: jax_lstm.nnx.LSTM.from_config(config_of(shape), precision=precision, rngs=nnx.Rngs(0))
    )
    graph = nnx.graphdef(model)
    return JaxPeer(lambda parameters, x: nnx.merge(graph, parameters)(x), _module_parameters)


def flax_rnn(shape: Shape, precision: str | None) -> JaxPeer:
    def apply(parameters: list[list[Any]], x: jax.Array) -> jax.Array:
        model = nn.RNN(nn.OptimizedLSTMCell(shape.hidden), keep_order=True)
        with jax.default_matmul_precision(precision):
            for cells in parameters:
                ys = [model.apply({"params": {"cell": cell}}, x, reverse=bool(d)) for d, cell in enumerate(cells)]
                x = jnp.concatenate(ys, axis=-1)
        return x

    def cell(w: np.ndarray, r: np.ndarray, b: np.ndarray) -> dict[str, Any]:
        parameters = {}
        for gate, w_gate, r_gate, b_gate in zip("ifgo", np.split(w, 4), np.split(r, 4), np.split(b, 4), strict=True):
            parameters |= {f"i{gate}": {"kernel": w_gate.T}, f"h{gate}": {"kernel": r_gate.T, "bias": b_gate}}
        return parameters

    return JaxPeer(apply, lambda weights: [list(map(cell, each.w, each.r, each.b)) for each in weights.layers])


def experimental_rnn(shape: Shape, precision: str | None) -> JaxPeer:
    def apply(parameters: jax.Array, x: jax.Array) -> jax.Array:
        zeros = jnp.zeros((shape.layers * shape.directions, shape.batch, shape.hidden))
        lengths = jnp.full(shape.batch, shape.steps, jnp.int32)
        sizes = shape.input, shape.hidden, shape.layers
        return rnn.lstm(x, zeros, zeros, parameters, lengths, *sizes, 0.0, shape.directions == 2, precision)[0]

    def pack(weights: LSTMWeights, second_bias: float) -> np.ndarray:
        cells = [cell for layer in weights.layers for cell in zip(layer.w, layer.r, layer.b, strict=True)]
        matrices = [matrix.ravel() for w, r, _ in cells for matrix in (w, r)]
        return np.concatenate(matrices + [bias for _, _, b in cells for bias in (b, second_bias * b)])

    # cuDNN has two biases. The second is zero here, but its gradient is the same as the first's.
    return JaxPeer(apply, functools.partial(pack, second_bias=0), functools.partial(pack, second_bias=1))


class TorchPeer:
    """`torch.nn.LSTM`, which is cuDNN on a GPU."""

    def __init__(self, weights: LSTMWeights, dtype: torch.dtype, *, tf32: bool) -> None:
        config = weights.config
        self.config, self.dtype, self.tf32 = config, dtype, tf32
        self.module = torch.nn.LSTM(
            config.input_size,
            config.hidden_size,
            config.num_layers,
            batch_first=True,
            bidirectional=config.directions == 2,
            device=TORCH_DEVICE,
            dtype=dtype,
        )
        self.module.load_state_dict(jax_lstm.to_torch(weights))
        self.module.flatten_parameters()

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        torch.backends.cudnn.allow_tf32 = self.tf32
        with torch.no_grad():
            return (self.module.eval()(x)[0],)

    def train(self, x: torch.Tensor, dy: torch.Tensor) -> tuple[Any, ...]:
        torch.backends.cudnn.allow_tf32 = self.tf32
        x = x.detach().requires_grad_()
        y = self.module.train()(x)[0]
        dx, *dparameters = torch.autograd.grad(y, [x, *self.module.parameters()], dy)
        return y.detach(), dx, dparameters

    def as_weights(self, dparameters: list[torch.Tensor]) -> LSTMWeights:
        """`train`'s last result in NumPy, laid out as our weights are."""
        arrays = [gradient.float().cpu().numpy() for gradient in dparameters]
        # Each direction of each layer has four: the two matrices, and two biases with one gradient.
        per_layer = 4 * self.config.directions
        layers = [arrays[start : start + per_layer] for start in range(0, len(arrays), per_layer)]
        return LSTMWeights(tuple(LayerWeights(*(np.stack(a[k::4]) for k in range(3))) for a in layers), self.config)


def as_cuda_graph(call: Callable[[], Any]) -> Callable[[], None]:
    """Records `call`, so that it can be replayed with no work on the host."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        call()
    return graph.replay


JAX_PEERS: dict[str, Callable[[Shape, str | None], JaxPeer]] = {
    "jax-lstm": function,
    "jax-lstm-linen": linen_module,
    "jax-lstm-nnx": nnx_module,
    "jax-lstm-xla": functools.partial(function, implementation="xla"),
    "jax-rnn": experimental_rnn,
    "flax": flax_rnn,
}
TORCH_PEERS = {"cudnn": torch.float32, "cudnn-fp16": torch.float16}
