"""The peers that are written in JAX. All take the same weights, so all can be checked against one result."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import rnn

import jax_lstm
from benchmarking.cases import Case, Weights


@dataclasses.dataclass(frozen=True)
class JaxPeer:
    """A stack as `apply(parameters, x, **masks) -> y`.

    `pack` lays our weights out as its parameters, and `pack_gradients`, if that differs, their gradients.
    """

    apply: Callable[..., jax.Array]
    pack: Callable[[Weights], Any]
    pack_gradients: Callable[[Weights], Any] | None = None

    def forward(self, parameters: Any, x: jax.Array, masks: dict[str, jax.Array]) -> tuple[jax.Array]:
        return (self.apply(parameters, x, **masks),)

    def train(self, parameters: Any, x: jax.Array, masks: dict[str, jax.Array], dy: jax.Array) -> tuple[Any, ...]:
        y, pull_back = jax.vjp(functools.partial(self.apply, **masks), parameters, x)
        dparameters, dx = pull_back(dy)
        return y, dx, dparameters


def function(case: Case, implementation: Any = None) -> JaxPeer:
    run = functools.partial(getattr(jax_lstm, case.shape.cell), precision=case.precision, implementation=implementation)
    return JaxPeer(lambda weights, x, **masks: run(weights, x, **masks)[1], lambda weights: weights)


def step_by_step(case: Case) -> JaxPeer:
    """A call for each step inside `lax.scan`, with the carry passed on, as an acting agent makes them."""
    run = functools.partial(getattr(jax_lstm, case.shape.cell), precision=case.precision)

    def apply(weights: Weights, x: jax.Array) -> jax.Array:
        def step(carry: Any, x: jax.Array) -> tuple[Any, jax.Array]:
            carry, y = run(weights, x[:, None], carry)
            return carry, y[:, 0]

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(step, None, x[:, 0])[0])
        return jax.lax.scan(step, zeros, x.swapaxes(0, 1))[1].swapaxes(0, 1)

    return JaxPeer(apply, lambda weights: weights)


def _module_parameters(weights: Weights) -> dict[str, Any]:
    return {
        f"layer_{index}": {name: array for name, array in vars(layer).items() if array is not None}
        for index, layer in enumerate(weights.layers)
    }


def linen_module(case: Case) -> JaxPeer:
    model = getattr(jax_lstm.linen, case.shape.cell.upper()).from_config(case.config, precision=case.precision)
    return JaxPeer(lambda parameters, x: model.apply({"params": parameters}, x), _module_parameters)


def nnx_module(case: Case) -> JaxPeer:
    module = getattr(jax_lstm.nnx, case.shape.cell.upper())
    model = nnx.eval_shape(lambda: module.from_config(case.config, precision=case.precision, rngs=nnx.Rngs(0)))
    graph = nnx.graphdef(model)
    return JaxPeer(lambda parameters, x: nnx.merge(graph, parameters)(x), _module_parameters)


def flax_rnn(case: Case, drop_in: bool = False) -> JaxPeer:
    """Flax's `RNN` of its own cell for each direction, or with `drop_in` ours in its place."""
    is_gru = case.shape.cell == "gru"

    def apply(parameters: list[list[Any]], x: jax.Array, seq_lengths: jax.Array | None = None) -> jax.Array:
        cell = (nn.GRUCell if is_gru else nn.OptimizedLSTMCell)(case.shape.hidden)
        model = (jax_lstm.linen if drop_in else nn).RNN(cell, keep_order=True)
        run = functools.partial(model.apply, seq_lengths=seq_lengths)
        with jax.default_matmul_precision(case.precision):
            for cells in parameters:
                ys = [run({"params": {"cell": each}}, x, reverse=bool(d)) for d, each in enumerate(cells)]
                x = jnp.concatenate(ys, axis=-1)
        if seq_lengths is None:
            return x
        # Flax leaves values in the padding, which a loss would mask.
        return jnp.where((jnp.arange(case.shape.steps) < seq_lengths[:, None])[..., None], x, 0)

    def cell(layer: jax_lstm.LayerWeights, direction: int) -> dict[str, Any]:
        gates, parameters = "rzn" if is_gru else "ifgo", {}
        by_gate = (jnp.split(array[direction], len(gates)) for array in (layer.w, layer.r, layer.b))
        for gate, w, r, b in zip(gates, *by_gate, strict=True):
            parameters |= {f"i{gate}": {"kernel": w.T}, f"h{gate}": {"kernel": r.T}}
            parameters[f"i{gate}" if is_gru else f"h{gate}"]["bias"] = b
        if is_gru:
            parameters["hn"]["bias"] = layer.b_hn[direction]
        return parameters

    return JaxPeer(apply, lambda weights: [[cell(each, d) for d in range(len(each.w))] for each in weights.layers])


def experimental_rnn(case: Case) -> JaxPeer:
    shape = case.shape

    def apply(parameters: jax.Array, x: jax.Array) -> jax.Array:
        zeros = jnp.zeros((shape.layers * shape.directions, shape.batch, shape.hidden))
        lengths = jnp.full(shape.batch, shape.steps, jnp.int32)
        sizes = shape.input, shape.hidden, shape.layers
        return rnn.lstm(x, zeros, zeros, parameters, lengths, *sizes, 0.0, shape.directions == 2, case.precision)[0]

    def pack(weights: Weights, second_bias: float) -> jax.Array:
        cells = [cell for layer in weights.layers for cell in zip(layer.w, layer.r, layer.b, strict=True)]
        matrices = [matrix.ravel() for w, r, _ in cells for matrix in (w, r)]
        return jnp.concatenate(matrices + [bias for _, _, b in cells for bias in (b, second_bias * b)])

    # cuDNN has two biases. The second is zero here, but its gradient is the same as the first's.
    return JaxPeer(apply, functools.partial(pack, second_bias=0), functools.partial(pack, second_bias=1))


JAX_PEERS: dict[str, Callable[[Case], JaxPeer]] = {
    "jax-lstm": function,
    "jax-lstm-linen": linen_module,
    "jax-lstm-nnx": nnx_module,
    "jax-lstm-drop-in": functools.partial(flax_rnn, drop_in=True),
    "jax-lstm-mosaic": functools.partial(function, implementation="mosaic"),
    "jax-lstm-steps": step_by_step,
    "jax-lstm-xla": functools.partial(function, implementation="xla"),
    "jax-rnn": experimental_rnn,
    "flax": flax_rnn,
}


def has_the_cell(case: Case) -> bool:
    """Flax's cells have no projection, `jax.experimental.rnn` has the plain LSTM alone, and steps go one way."""
    if case.is_scan:
        return bool(case.shape.user_cell)
    if case.peer == "jax-lstm-steps":
        return case.shape.directions == 1
    if case.shape.projection:
        return case.peer not in ("jax-rnn", "flax", "jax-lstm-drop-in")
    return case.shape.cell == "lstm" or case.peer != "jax-rnn"
