"""Flax's own LSTM cells, linen's and NNX's, as modules or as parameters."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._activations import STANDARD_ACTIVATIONS
from jax_lstm._importers.arrays import Arrays, as_numpy
from jax_lstm._importers.cells import Cell, Layer, identify, stack
from jax_lstm._weights import LSTMWeights

# The names of a cell's input projections and of its recurrent ones, in our gate order.
_LAYOUTS = (
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),  # both of linen's cells
    (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),  # nnx.LSTMCell
    (("dense_i",), ("dense_h",)),  # nnx.OptimizedLSTMCell
)
_HALVES = ("forward_rnn", "backward_rnn")


def from_flax(layers: Any) -> LSTMWeights:
    """Reads the weights of Flax's `LSTMCell` or `OptimizedLSTMCell`, alone or in an `RNN` or a `Bidirectional`.

    Args:
        layers: An NNX module, a bound linen module (`module.bind(variables)`) or the parameters of
            either, or a list of these in which each reads the one before. Parameters do not record
            `gate_fn`, `activation_fn`, `reverse` or `merge_fn`, and get Flax's defaults.
    """
    layers = layers.layers if type(layers).__name__ == "Sequential" else layers
    listed = list(layers) if isinstance(layers, list | tuple) or type(layers).__name__ == "List" else [layers]
    if len({getattr(layer, "time_major", False) for layer in listed}) > 1:
        raise ValueError("The layers are not one stack: they differ in time_major. Import each apart.")
    read = [
        _from_parameters(f"layer {index}", layer)
        if isinstance(layer, Mapping)
        else _from_module(f"layer {index}", layer)
        for index, layer in enumerate(listed)
    ]
    return stack(read)


def _from_module(name: str, module: Any) -> Layer:
    kind = type(module).__name__  # A subclass has another name, and may compute anything.
    if kind == "Bidirectional":
        forward, backward = jnp.arange(6.0).reshape(2, 1, 1, 3)
        if not np.array_equal(module.merge_fn(forward, backward), np.concatenate([forward, backward], axis=-1)):
            raise ValueError(
                "Only a merge_fn that concatenates can be represented. Import a Bidirectional of the same two RNNs "
                "with the default, and merge the two halves of the output yourself."
            )
        return Layer(name, [cell for half in _HALVES for cell in _from_module(name, getattr(module, half)).cells])
    if kind == "RNN":
        return Layer(
            name, _from_module(name, module.cell).cells, module.reverse, module.reverse and not module.keep_order
        )
    if kind not in ("LSTMCell", "OptimizedLSTMCell"):
        raise TypeError(
            f"Expected Flax's LSTMCell, OptimizedLSTMCell, RNN or Bidirectional, or their parameters, got {kind}. "
            "Pass the model's LSTM layers alone."
        )
    if not hasattr(module, "scope"):
        projections = {
            key: {"kernel": v.kernel, "bias": v.bias} for key, v in vars(module).items() if hasattr(v, "kernel")
        }
    elif module.scope is None:
        raise ValueError("A linen module holds no weights. Pass module.bind(variables), or the variables.")
    else:
        projections = module.variables.get("params", {})
    if module.carry_init is not None and np.any(module.carry_init(jax.random.key(0), (1, 8), jnp.float32)):
        warnings.warn("carry_init is not imported: pass the cell's initial state as initial_carry.", stacklevel=2)
    gate = identify("gate_fn", module.gate_fn, lambda xs: module.gate_fn(jnp.asarray(xs)))
    inner = identify("activation_fn", module.activation_fn, lambda xs: module.activation_fn(jnp.asarray(xs)))
    return Layer(name, [Cell(_only(projections), (gate, inner, inner))])


def _from_parameters(name: str, tree: Mapping[Any, Any]) -> Layer:
    paths = [path for path, _ in _cells(tree)]
    parent = next((path[: path.index(_HALVES[0])] for path in paths if _HALVES[0] in path), ())
    halves = [tree]
    if len(paths) == 2 and {path[: len(parent) + 1] for path in paths} == {(*parent, half) for half in _HALVES}:
        for key in parent:
            tree = tree[key]
        halves = [tree[half] for half in _HALVES]
    return Layer(name, [Cell(_only(half), STANDARD_ACTIVATIONS) for half in halves])


def _only(tree: Mapping[Any, Any]) -> Arrays:
    """`(w, r, b)` of the one cell in a tree of parameters."""
    cells = dict(_cells(tree))
    if not cells:
        raise ValueError(f"Found no LSTM cell's parameters (ii, hi, ... or dense_i, dense_h) under {list(tree)}.")
    if len(cells) > 1:
        raise ValueError(
            f"The parameters hold several cells, at {['/'.join(map(str, path)) for path in cells]}, and do not say "
            "how they are connected. Pass one, a list of them for a stack, or {'forward_rnn': ..., "
            "'backward_rnn': ...} for a bidirectional layer."
        )
    [(inputs, recurrent)] = cells.values()
    w, r = (np.concatenate([_array(part["kernel"]) for part in parts], axis=-1).T for parts in (inputs, recurrent))
    if r.ndim != 2 or len(r) != 4 * r.shape[1]:
        raise ValueError(f"An LSTM's recurrent kernel is [hidden, 4 * hidden], got {r.T.shape}. A GRU does not load.")
    return w, r, _bias(inputs) + _bias(recurrent)


def _cells(tree: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], list[list[Any]]]]:
    if isinstance(tree, Mapping):
        for layout in _LAYOUTS:
            if all(key in tree for keys in layout for key in keys):
                yield path, [[tree[key] for key in keys] for keys in layout]
        for key, child in tree.items():
            yield from _cells(child, (*path, key))


def _bias(projections: list[Any]) -> np.ndarray:
    return np.concatenate(
        [
            _array(part["bias"]) if jax.tree.leaves(part.get("bias")) else np.zeros_like(_array(part["kernel"])[0])
            for part in projections
        ]
    )


def _array(parameter: Any) -> np.ndarray:
    """The array in an NNX variable or in linen's partitioning box, or a bare one."""
    return as_numpy("A Flax parameter", *jax.tree.leaves(parameter))
