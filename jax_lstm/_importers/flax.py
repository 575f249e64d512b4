"""Flax's own LSTM and GRU cells, linen's and NNX's, as modules or as parameters."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from jax_lstm._core.activations import Activation
from jax_lstm._importers.arrays import AnyArray, as_array, namespace, one_direction
from jax_lstm._importers.cells import Cell, Layer, stack
from jax_lstm._importers.functions import concatenates, draws_zeros, identify
from jax_lstm._importers.notices import warn, warn_if_namesake, warn_unread

type Path = tuple[str, ...]
# Arrays, or Flax's boxes around them. Reading one takes it out, so what is left at the end was not imported.
type Variables = dict[Path, Any]
# The names of a cell's input projections and of its recurrent ones, in our gate order.
type Layout = tuple[tuple[str, ...], tuple[str, ...]]

_LAYOUTS: tuple[Layout, ...] = (
    (("ii", "if", "ig", "io"), ("hi", "hf", "hg", "ho")),  # both of linen's LSTM cells
    (("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")),  # nnx.LSTMCell
    (("ir", "iz", "in"), ("hr", "hz", "hn")),  # linen.GRUCell
    (("dense_i",), ("dense_h",)),  # nnx.OptimizedLSTMCell and nnx.GRUCell
)
_HALVES = ("forward_rnn", "backward_rnn")
_PACKAGES = ("flax", "jax_lstm")


def from_flax(layers: Any) -> Any:
    """Reads Flax's `LSTMCell`, `OptimizedLSTMCell` or `GRUCell`, alone or in an `RNN` or a `Bidirectional`.

    The parameters may be traced, and gradients flow back to them. A warning names any other variable.

    Args:
        layers: An NNX module, a bound linen module (`module.bind(variables)`) or the parameters of
            either, or a list of these in which each reads the one before. Parameters do not record
            `gate_fn`, `activation_fn`, `reverse` or `merge_fn`, and get Flax's defaults.

    Returns:
        `LSTMWeights` or `GRUWeights`.
    """
    if type(layers).__name__ == "Sequential":
        _check_wrapper(layers, list(layers.layers))
        layers = layers.layers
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


def cell_activations(cell: Any) -> tuple[Activation, ...]:
    """A cell's functions, as a config lists them for one direction."""
    gate, candidate = identify("gate_fn", cell.gate_fn), identify("activation_fn", cell.activation_fn)
    return (gate, candidate) if type(cell).__name__ == "GRUCell" else (gate, candidate, candidate)


def _from_module(name: str, module: Any) -> Layer:
    kind = type(module).__name__  # A subclass has another name, and may compute anything.
    if kind == "Bidirectional":
        halves = [getattr(module, half) for half in _HALVES]
        _check_wrapper(module, halves)
        if not concatenates(module.merge_fn):
            raise ValueError(
                "Only a merge_fn that concatenates can be represented. Import a Bidirectional of the same two RNNs "
                "with the default, and merge the two halves of the output yourself."
            )
        return Layer(name, [cell for half in halves for cell in _from_module(name, half).cells])
    if kind == "RNN":
        _check_wrapper(module, [module.cell])
        cells = _from_module(name, module.cell).cells
        return Layer(name, cells, module.reverse, module.reverse and not module.keep_order)
    if kind not in ("LSTMCell", "OptimizedLSTMCell", "GRUCell"):
        raise TypeError(
            "Expected Flax's LSTMCell, OptimizedLSTMCell, GRUCell, RNN or Bidirectional, or their parameters, "
            f"got {kind}. Pass the model's recurrent layers alone."
        )
    _check_cell(module)
    variables = _module_variables(module)
    arrays = _take_cell(name, variables, *_only(_cells(variables), variables))
    _warn_unread(variables)
    return Layer(name, [Cell(arrays, cell_activations(module))])


def _from_parameters(name: str, tree: Mapping[Any, Any]) -> Layer:
    variables = dict(_flatten(tree))
    cells = _cells(variables)
    parent = next((path[: path.index(_HALVES[0])] for path in cells if _HALVES[0] in path), ())
    halves = {path[: len(parent) + 1]: (path, layout) for path, layout in cells.items()}
    if len(cells) == 2 and set(halves) == {(*parent, half) for half in _HALVES}:
        directions = [halves[*parent, half] for half in _HALVES]
    else:
        directions = [_only(cells, variables)]
    read = [Cell(_take_cell(name, variables, path, layout)) for path, layout in directions]
    _warn_unread(variables)
    return Layer(name, read)


def _check_cell(cell: Any) -> None:
    """Warns about what a cell may compute that its parameters and its activations do not say."""
    warn_if_namesake(cell, _PACKAGES)
    for name, child in vars(cell).items():
        if hasattr(child, "kernel") and type(child).__name__ != "Linear":
            warn(f"The cell's {name} is a {type(child).__name__}, and is read as a plain Linear.")
    if cell.carry_init is not None and not draws_zeros(cell.carry_init):
        warn("carry_init is not imported: pass the cell's initial state as initial_carry.")


def _check_wrapper(module: Any, children: Sequence[Any]) -> None:
    """Warns about the variables of a module that are not its children's."""
    warn_if_namesake(module, _PACKAGES)
    variables = _module_variables(module)
    if hasattr(module, "scope"):  # linen's paths begin with the collection.
        names = {getattr(child, "name", None) for child in children}
        _warn_unread({path: value for path, value in variables.items() if path[1] not in names})
    else:
        _warn_unread({path: value for path, value in variables.items() if path[0] not in ("cell", "layers", *_HALVES)})


def _warn_unread(variables: Variables) -> None:
    """Random streams are no weights: these modules keep them only to hand to `carry_init`."""
    weights = [path for path in variables if not ("rngs" in path and path[-1] in ("key", "count"))]
    warn_unread("variables", ["/".join(path) for path in weights])


def _module_variables(module: Any) -> Variables:
    if not hasattr(module, "scope"):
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
        if all((*parent, name, "kernel") in variables for names in layout for name in names)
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


def _take_cell(name: str, variables: Variables, path: Path, layout: Layout) -> dict[str, AnyArray]:
    (w, input_bias), (r, recurrent_bias) = (_take_gates(variables, [(*path, key) for key in keys]) for keys in layout)
    return one_direction(name, w, r, input_bias, recurrent_bias)


def _take_gates(variables: Variables, projections: list[Path]) -> tuple[AnyArray, AnyArray | None]:
    """The matrix and the bias of projections side by side."""
    kernels = [_take(variables, (*path, "kernel")) for path in projections]
    if len(shapes := {kernel.shape for kernel in kernels}) > 1:
        raise ValueError(f"The kernels of {['/'.join(path) for path in projections]} must be alike, got {shapes}.")
    matrix = namespace(*kernels).concatenate(kernels, axis=-1).T
    biases = {path: _take(variables, (*path, "bias")) for path in projections if (*path, "bias") in variables}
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
