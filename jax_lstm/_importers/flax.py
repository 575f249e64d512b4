"""Flax's own LSTM and GRU cells, linen's and NNX's, as modules or as parameters."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_lstm._core.activations import Activation
from jax_lstm._importers.arrays import AnyArray, as_array, namespace, one_direction
from jax_lstm._importers.cells import Cell, Layer, stack
from jax_lstm._importers.functions import concatenates, constant_states, identify
from jax_lstm._importers.notices import refuse_foreign_class, refuse_unread

type Path = tuple[str, ...]
# Arrays, or Flax's boxes around them. Reading one takes it out, so what is left at the end was not imported.
type Variables = dict[Path, Any]


class Layout(NamedTuple):
    """The names of a cell's projections, in our gate order.

    Attributes:
        biased: Those that have a bias.
        replaceable: Whether a program can give the cell other projections, as in NNX. Any of those may have a bias.
    """

    inputs: tuple[str, ...]
    recurrent: tuple[str, ...]
    biased: tuple[str, ...]
    replaceable: bool


_LSTM_H = ("hi", "hf", "hg", "ho")
_LAYOUTS = (
    Layout(("ii", "if", "ig", "io"), _LSTM_H, _LSTM_H, False),  # both of linen's LSTM cells
    Layout(("ii", "if_", "ig", "io"), _LSTM_H, _LSTM_H, True),  # nnx.LSTMCell
    Layout(("ir", "iz", "in"), ("hr", "hz", "hn"), ("ir", "iz", "in", "hn"), False),  # linen.GRUCell
    Layout(("dense_i",), ("dense_h",), (), True),  # nnx.OptimizedLSTMCell and nnx.GRUCell
)
_HALVES = ("forward_rnn", "backward_rnn")
_PACKAGES = ("flax", "jax_lstm")
_AS_PARAMETERS = "pass its parameters"


def from_flax(
    layers: Any, *, gate_fn: Callable[..., Any] | None = None, activation_fn: Callable[..., Any] | None = None
) -> Any:
    """Reads Flax's `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, alone or in an `RNN` or a `Bidirectional`.

    The parameters may be traced, and gradients flow back to them. Any other variable is refused.

    Args:
        layers: An NNX module, a bound linen module (`module.bind(variables)`) or the parameters of
            either, or a list of these in which each reads the one before. A module passes on its functions,
            `time_major`, `reverse`, `keep_order` and `carry_init`. Parameters get Flax's defaults.
        gate_fn: The `gate_fn` of the cells that are given as parameters. `None` is sigmoid.
        activation_fn: Their `activation_fn`. `None` is tanh.

    Returns:
        `LSTMWeights` or `GRUWeights`.
    """
    if type(layers).__name__ == "Sequential":
        _check_wrapper(layers, list(layers.layers))
        layers = layers.layers
    listed = list(layers) if isinstance(layers, list | tuple) or type(layers).__name__ == "List" else [layers]
    if (gate_fn or activation_fn) and not any(isinstance(layer, Mapping) for layer in listed):
        raise TypeError("gate_fn and activation_fn are for bare parameters. Leave them out: a module has its own.")
    functions = _functions(gate_fn or jax.nn.sigmoid, activation_fn or jnp.tanh)
    read = [
        _from_parameters(f"layer {index}", layer, functions)
        if isinstance(layer, Mapping)
        else _from_module(f"layer {index}", layer)
        for index, layer in enumerate(listed)
    ]
    return stack(read)


def _functions(gate_fn: Any, activation_fn: Any) -> tuple[Activation, Activation]:
    return identify("gate_fn", gate_fn), identify("activation_fn", activation_fn)


def _from_module(name: str, module: Any) -> Layer:
    kind = type(module).__name__
    if kind == "Bidirectional":
        halves = [getattr(module, half) for half in _HALVES]
        _check_wrapper(module, halves)
        if not concatenates(module.merge_fn):
            raise ValueError(
                "Only a merge_fn that concatenates can be represented. Import a Bidirectional of the same two RNNs "
                "with the default, and merge the two halves of the output yourself."
            )
        # Its call overrides the layout and the order of both halves.
        cells = [cell for half in halves for cell in _from_module(name, half).cells]
        return Layer(name, cells, time_major=module.time_major)
    if kind == "RNN":
        _check_wrapper(module, [module.cell])
        flips = module.reverse and not module.keep_order
        return Layer(name, _from_module(name, module.cell).cells, module.reverse, flips, module.time_major)
    if kind not in ("LSTMCell", "OptimizedLSTMCell", "GRUCell"):
        raise TypeError(
            "Expected Flax's LSTMCell, OptimizedLSTMCell, GRUCell, RNN or Bidirectional, or their parameters, "
            f"got {kind}. Pass the model's recurrent layers alone."
        )
    refuse_foreign_class(module, _PACKAGES, _AS_PARAMETERS)
    variables = _module_variables(module)
    path, layout = _only(_cells(variables), variables)
    if not _is_linen(module):
        _check_projections(module, layout)
    arrays = _take_cell(name, variables, path, layout, needs_biases=_is_linen(module))
    _refuse_unread(variables)
    states = _initial_states(module, arrays["w"].shape[-1])
    return Layer(name, [Cell(arrays, *_functions(module.gate_fn, module.activation_fn), states)])


def _from_parameters(name: str, tree: Mapping[Any, Any], functions: tuple[Activation, Activation]) -> Layer:
    variables = dict(_flatten(tree))
    cells = _cells(variables)
    parent = next((path[: path.index(_HALVES[0])] for path in cells if _HALVES[0] in path), ())
    halves = {path[: len(parent) + 1]: (path, layout) for path, layout in cells.items()}
    if len(cells) == 2 and set(halves) == {(*parent, half) for half in _HALVES}:
        directions = [halves[*parent, half] for half in _HALVES]
    else:
        directions = [_only(cells, variables)]
    read = [Cell(_take_cell(name, variables, *cell, needs_biases=True), *functions) for cell in directions]
    _refuse_unread(variables)
    return Layer(name, read)


def _is_linen(module: Any) -> bool:
    return hasattr(module, "scope")


def _initial_states(cell: Any, features: int) -> Sequence[np.ndarray] | None:
    """What `Cell.states` holds."""
    if cell.carry_init in (None, jax.nn.initializers.zeros) and "initialize_carry" not in vars(cell):
        return ()  # Known without a compilation
    if _is_linen(cell):
        return constant_states(lambda key, batch: cell.initialize_carry(key, (batch, features)))
    return constant_states(lambda key, batch: cell.initialize_carry((batch, features), lambda: key))


def _check_projections(cell: Any, layout: Layout) -> None:
    """NNX lets a program replace any part of a cell, as LoRA and quantization do."""
    for name in (*layout.inputs, *layout.recurrent):
        linear = getattr(cell, name)
        parts = type(linear), getattr(linear, "promote_dtype", None)
        is_flaxs = all(str(getattr(part, "__module__", "")).startswith("flax.") for part in parts)
        if type(linear).__name__ != "Linear" or not is_flaxs or linear.dot_general is not jax.lax.dot_general:
            raise TypeError(
                f"The cell's {name}, a {type(linear).__name__}, is not a plain nnx.Linear with Flax's dot_general and "
                "promote_dtype, and may compute something else. Merge what it adds into a plain Linear's kernel."
            )


def _check_wrapper(module: Any, children: Sequence[Any]) -> None:
    """Raises unless a module is Flax's own, and has no variables but its children's."""
    refuse_foreign_class(module, _PACKAGES, _AS_PARAMETERS)
    variables = _module_variables(module)
    if _is_linen(module):  # Its paths begin with the collection.
        names = {getattr(child, "name", None) for child in children}
        _refuse_unread(path for path in variables if path[1] not in names)
    else:
        _refuse_unread(path for path in variables if path[0] not in ("cell", "layers", *_HALVES))


def _refuse_unread(paths: Iterable[Path]) -> None:
    """Random streams are no weights: these modules keep them only to hand to `carry_init`."""
    weights = [path for path in paths if not ("rngs" in path and path[-1] in ("key", "count"))]
    refuse_unread("variables", ["/".join(path) for path in weights])


def _module_variables(module: Any) -> Variables:
    if not _is_linen(module):
        return dict(_flatten(module))
    if module.scope is None:
        raise ValueError("A linen module holds no weights. Pass module.bind(variables), or the variables.")
    return dict(_flatten(module.variables))


def _flatten(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Every array or box in a mapping or an NNX module."""

    def is_box(node: Any) -> bool:
        return hasattr(type(node), "get_value") or hasattr(type(node), "unbox")

    if isinstance(tree, Mapping):
        for key, child in tree.items():
            yield from _flatten(child, (*path, str(key)))
        return
    for keys, leaf in jax.tree.leaves_with_path(tree, is_leaf=is_box):
        if jax.tree.leaves(leaf):
            yield (*path, *(jax.tree_util.keystr((key,), simple=True) for key in keys)), leaf


def _cells(variables: Variables) -> dict[Path, Layout]:
    """Where the cells are."""
    return {
        parent: layout
        for parent in dict.fromkeys(path[:-2] for path in variables)
        for layout in _LAYOUTS
        if all((*parent, name, "kernel") in variables for name in (*layout.inputs, *layout.recurrent))
    }


def _only(cells: dict[Path, Layout], variables: Variables) -> tuple[Path, Layout]:
    if not cells:
        raise ValueError(
            "Found no LSTM cell's or GRU cell's kernels (ii, hi, ..., or ir, hr, ..., or dense_i, dense_h). "
            f"The first variables are {['/'.join(path) for path in variables][:8]}."
        )
    if len(cells) > 1:
        raise ValueError(
            f"The parameters hold several cells, at {['/'.join(path) for path in cells]}, and do not say "
            "how they are connected. Pass one, a list of them for a stack, or {'forward_rnn': ..., "
            "'backward_rnn': ...} for a bidirectional layer."
        )
    return next(iter(cells.items()))


def _take_cell(name: str, variables: Variables, path: Path, layout: Layout, needs_biases: bool) -> dict[str, AnyArray]:
    """`needs_biases`: nothing shows that the cell computes without one of its usual biases."""
    readable = (*layout.inputs, *layout.recurrent) if layout.replaceable else layout.biased
    present = {(*path, key) for key in readable if (*path, key, "bias") in variables}
    (w, input_bias), (r, recurrent_bias) = (
        _take_gates(variables, [(*path, key) for key in keys], present) for keys in (layout.inputs, layout.recurrent)
    )
    arrays = one_direction(name, w, r, input_bias, recurrent_bias)
    # The two fused cells have the same names: the GRU's bias is in dense_i, and the LSTM's in dense_h.
    biased = layout.biased or (layout.inputs if "b_hn" in arrays else layout.recurrent)
    if needs_biases and (missing := ["/".join((*path, key, "bias")) for key in biased if (*path, key) not in present]):
        raise ValueError(
            f"The parameters lack {missing}, which Flax's cell has. Pass all of them, or zeros for a bias that the "
            "cell does not use."
        )
    return arrays


def _take_gates(variables: Variables, projections: list[Path], biased: set[Path]) -> tuple[AnyArray, AnyArray | None]:
    """The matrix and the bias of projections side by side. Only those in `biased` have a bias."""
    kernels = [_take(variables, (*path, "kernel")) for path in projections]
    if len(shapes := {kernel.shape for kernel in kernels}) > 1:
        raise ValueError(f"The kernels of {['/'.join(path) for path in projections]} must be alike, got {shapes}.")
    matrix = namespace(*kernels).concatenate(kernels, axis=-1).T
    biases = {path: _take(variables, (*path, "bias")) for path in projections if path in biased}
    if not biases:
        return matrix, None
    xp = namespace(*biases.values())
    zeros = xp.zeros_like(next(iter(biases.values())))
    return matrix, xp.concatenate([biases.get(path, zeros) for path in projections])


def _take(variables: Variables, path: Path) -> AnyArray:
    """The array in an NNX variable or in linen's partitioning box, or a bare one."""
    box = variables.pop(path)
    leaves = jax.tree.leaves(box.get_value() if hasattr(box, "get_value") else box)
    if len(leaves) != 1:
        raise TypeError(f"{'/'.join(path)} must be one array, got {len(leaves)}. Import the float model.")
    return as_array("/".join(path), leaves[0])
