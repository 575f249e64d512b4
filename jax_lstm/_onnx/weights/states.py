"""What a layer is given as initial state and lengths, and whether the file alone decides them."""

from collections.abc import Sequence

import numpy as np

from jax_lstm._importers.arrays import as_numpy
from jax_lstm._onnx.graph.constants import Constants, Unevaluable
from jax_lstm._onnx.graph.nodes import CELLS, Depends, Follow, Node, Value
from jax_lstm._onnx.weights.layers import Layer, cell_of

# What stands in for the open time and batch sizes, and for any other, to see how a value depends on them.
# The times are extreme, to show a bound on either side. No state is as large as the longer one.
_TRIAL_SIZES = ((1, 2, 11), (2**24 - 3, 3, 13))
_LARGEST_TRIAL_BYTES = 2**25
# A config keeps a state as Python floats, and copies them.
BYTES_PER_PYTHON_NUMBER = 64
# Their result is zero if their first input is.
_KEEP_ZEROS = ("ReduceSum", "ReduceMean", "ReduceMax", "Neg", "Tanh", "Relu", "GatherElements", "GatherND")


def initial_states(constants: Constants, layer: Layer) -> list[np.ndarray | Value]:
    """Each state: `[directions, rows, hidden]` if the file fixes it, with one row if all are equal, or its source."""
    return [_state(constants, layer, role) for role in cell_of(layer.node).states]


def lengths(constants: Constants, layer: Layer) -> tuple[int, ...] | Value | None:
    """The sequence lengths: None if every row is whole, numbers if the file fixes them, or else their source."""
    value = layer.input("sequence_lens")
    if value is None:
        return None
    if trials := _trials(constants, layer, value):
        if all((lengths == time).all() for time, lengths in trials):
            return None
        if not value.depends:
            constants.budget.allocate(trials[0][1].size * BYTES_PER_PYTHON_NUMBER, "Its sequence_lens")
            return tuple(trials[0][1].ravel().tolist())
    return value


def is_zeros(constants: Constants, value: Value) -> bool:
    """Whether a value only copies, sums or multiplies by zeros, whatever its shape. Exporters build states so."""
    zeros: set[Value] = set()

    def sources(node: Node) -> list[Value | None]:
        if node.op in ("If", "Where"):
            return node.inputs[1:]
        if node.op in ("Add", "Sub", "Sum", "Mul"):
            return node.inputs
        return node.inputs[:1] if node.op in _KEEP_ZEROS else node.moved_inputs()

    def is_zero(value: Value | None) -> bool:
        return bool(
            value and (value in zeros or (value.tensor is not None and not constants.stored(value.tensor).any()))
        )

    for node in constants.graph.upstream([value], sources):
        if node.op == "ConstantOfShape":
            found = "value" not in node.attributes or not constants.stored(node.attribute("value")).any()
        elif node.op == "ConstantFill":
            found = not node.attribute("value")
        else:
            found = bool(sources(node)) and (any if node.op == "Mul" else all)(map(is_zero, sources(node)))
        zeros.update(node.outputs * found)
    return is_zero(value)


def is_the_callers(constants: Constants, value: Value, x: Value) -> bool:
    """Whether a value only hands on inputs of the model that play no part in the sequence `x`.

    A streaming model's state is such a value. Whoever runs the model chooses it, so a default misses nothing.
    """

    def copied(node: Node) -> list[Value | None]:
        return node.inputs[1:] if node.op == "If" else node.moved_inputs()

    def data(node: Node) -> Sequence[Value | None]:
        return node.inputs[:1] if node.op in CELLS else node.element_inputs()

    def origins(start: Value, follow: Follow) -> set[Value]:
        """The values at which following ends."""
        values = [start, *(v for node in constants.graph.upstream([start], follow) for v in follow(node))]
        return {v for v in values if v and not (v.producer and list(follow(v.producer)))}

    inputs = {source for source in constants.graph.main.inputs if source.depends == Depends.INPUTS}
    sources = origins(value, copied)
    return sources <= inputs and sources.isdisjoint(origins(x, data))


def _state(constants: Constants, layer: Layer, role: str) -> np.ndarray | Value:
    zeros = np.zeros((layer.config.directions, 1, layer.config.hidden_size), np.float32)
    if (value := layer.input(role)) is None:
        return zeros
    states = [state for _, state in _trials(constants, layer, value)]
    if states and (not value.depends or (value.depends == Depends.SIZES and states[0].ndim == states[1].ndim == 3)):
        # A size that is the same in both trials is no stand-in.
        sizes = zip(states[0].shape, states[1].shape, strict=True)
        layer.check_shape(role, [first if first == second else "open" for first, second in sizes])
    if is_zeros(constants, value):
        return zeros
    states = [state.swapaxes(0, 1) if layer.batch_major and state.ndim == 3 else state for state in states]
    if not states or any(state.ndim != 3 or state.shape[::2] != zeros.shape[::2] or not state.size for state in states):
        return value
    first, last = (as_numpy(role, state[:, :1] if (state == state[:, :1]).all() else state) for state in states)
    return first if np.array_equal(first, last, equal_nan=True) else value


def _harmless_inputs(constants: Constants, value: Value) -> tuple[list[Node], list[Value]] | None:
    """The ways in which a value depends on the model's inputs, if they may all make no difference to it.

    They are Gathers of run-time indices, as sort a packed batch, and zeros that were made from an input.
    """
    gathers, zeros, seen, pending = [], [], set(), [value]
    while pending:
        if (value := pending.pop()).depends < Depends.INPUTS or value in seen:
            continue
        seen.add(value)
        if (node := value.producer) is None or node.op in CELLS:
            return None
        constants.budget.visit(len(node.inputs))
        sources = node.element_inputs()
        if node.op == "Mul" and is_zeros(constants, value):
            zeros.append(value)
        elif node.op == "Gather" and sources[-1].depends == Depends.INPUTS:
            gathers.append(node)
            pending.append(sources[0])
        else:
            pending += sources
    return (gathers, zeros) if gathers or zeros or not seen else None


def _trials(constants: Constants, layer: Layer, value: Value) -> list[tuple[int, np.ndarray]]:
    """A value with its time, at two different times and batches, as far as the file leaves them open.

    Empty if it depends on more than those.
    """
    if (harmless := _harmless_inputs(constants, value)) is None:
        return []
    gathers, zeros = harmless
    time, batch = layer.time_and_batch(constants)

    def trial(trial_time: int, trial_batch: int, other: int) -> tuple[int, np.ndarray]:
        def size(dim: int | str) -> int:
            return dim if isinstance(dim, int) else {time: trial_time, batch: trial_batch}.get(dim, other)

        def sizes(measured: Value) -> Sequence[int]:
            dims = constants.type_of(measured).dims
            return [size(dim) for dim in (("",) * 3 if dims is None else dims)]

        indices = [node.element_inputs()[-1] for node in gathers]
        shapes = [[size(batch)] if constants.type_of(source).dims is None else sizes(source) for source in indices]
        given = {source: np.broadcast_to(np.int64(0), shape) for source, shape in zip(indices, shapes, strict=True)}
        for source in zeros:  # An open size of 1 broadcasts to any other.
            dims = constants.type_of(source).dims or ()
            given[source] = np.broadcast_to(np.float32(0), [dim if isinstance(dim, int) else 1 for dim in dims])
        for node in gathers:
            table = constants.evaluate(node.element_inputs()[0], sizes, _LARGEST_TRIAL_BYTES, given)
            if (table != table.take([0], node.attribute("axis", 0))).any():
                raise Unevaluable(f"{node}, whose indices matter")
        return size(time), constants.evaluate(value, sizes, _LARGEST_TRIAL_BYTES, given)

    try:
        return [trial(*sizes) for sizes in _TRIAL_SIZES]
    except Unevaluable:
        return []
