"""Which LSTM nodes are one stack."""

import itertools

import numpy as np
import onnx
import pytest
from onnx_builder import BATCH, HIDDEN, INPUT, TIME, Builder, X, assert_loads, output_of, run

import jax_lstm
from reference import random_array, relative_error

FLOAT, HALF, DOUBLE, INT32 = (getattr(onnx.TensorProto, name) for name in ("FLOAT", "FLOAT16", "DOUBLE", "INT32"))
WIDTH = 2 * HIDDEN
END = 2**63 - 1


def two_layers(between, shape=("time", "batch", INPUT), direction="bidirectional", opset=18):
    b = Builder(opset=opset)
    y = b.lstm(b.input(shape=shape), direction=direction, name="first")
    width = WIDTH if direction == "bidirectional" else HIDDEN
    return b.model(b.merge(b.lstm(between(b, y), width, direction=direction, name="second")))


def assert_apart(model, reason):
    first, second = jax_lstm.list_onnx(model)
    assert (first.num_layers, second.num_layers) == (1, 1)
    assert reason in second.boundary
    with pytest.raises(ValueError, match=rf"(?s)2 LSTM stacks.*'first'.*'second'.*{reason}"):
        jax_lstm.load_onnx(model)


def swapped(b, y):
    return b.Transpose(y, perm=(0, 2, 1, 3))


def sized_like(b, y, source, axes):
    return b.Reshape(swapped(b, y), b.Concat(b.Gather(b.Shape(source), axes), [WIDTH], axis=0))


REARRANGEMENTS = {
    "reshape": lambda b, y: b.merge(y),
    "sizes from the output": lambda b, y: sized_like(b, y, y, [0, 2]),
    "sizes from the model's input": lambda b, y: sized_like(b, y, "x", [0, 1]),
    "through batch-major": lambda b, y: b.Transpose(
        b.Reshape(b.Transpose(y, perm=(2, 0, 1, 3)), [0, 0, WIDTH]), perm=(1, 0, 2)
    ),
    "through rows": lambda b, y: b.Reshape(
        b.Flatten(swapped(b, y), axis=2), b.Concat(b.Shape("x", end=2), [-1], axis=0)
    ),
    "slices": lambda b, y: b.Concat(*(b.Squeeze(b.Slice(y, [d], [d + 1], [1]), [1]) for d in (0, 1)), axis=-1),
    "gathers": lambda b, y: b.Concat(b.Gather(y, 0, axis=1), b.Gather(y, -1, axis=1), axis=2),
    "split": lambda b, y: b.Squeeze(b.Concat(*b.Split(y, axis=1, num_outputs=2, outputs=2), axis=3), [1]),
    "whole slice": lambda b, y: b.Slice(b.merge(y), [0], [END], [0]),
    "dropout": lambda b, y: b.Dropout(b.Identity(b.merge(y)), np.float32(0.5), False),
    "wider and back": lambda b, y: b.Cast(b.Cast(b.merge(y), to=DOUBLE), to=FLOAT),
}
CHANGES = {
    "no transpose": lambda b, y: b.Reshape(y, [0, -1, WIDTH]),
    "directions interleaved": lambda b, y: b.Reshape(b.Transpose(y, perm=(0, 2, 3, 1)), [0, 0, -1]),
    "directions exchanged": lambda b, y: b.Concat(b.Gather(y, 1, axis=1), b.Gather(y, 0, axis=1), axis=2),
    "one direction twice": lambda b, y: b.Concat(b.Gather(y, 0, axis=1), b.Gather(y, 0, axis=1), axis=2),
    "time and batch exchanged": lambda b, y: b.Transpose(b.merge(y), perm=(1, 0, 2)),
    "time and batch regrouped": lambda b, y: sized_like(b, y, "x", [1, 0]),
    "batch folded into time": lambda b, y: b.Reshape(swapped(b, y), [-1, 1, WIDTH]),
    "time reversed": lambda b, y: b.Slice(b.merge(y), [-1], [-END], [0], [-1]),
    "time reversed by index": lambda b, y: b.Gather(
        b.merge(y), b.Range(b.Sub(b.Gather(b.Shape(y), 0), 1), -1, -1), axis=0
    ),
    "features reversed": lambda b, y: b.Slice(b.merge(y), [-1], [-END], [2], [-1]),
    "features shuffled": lambda b, y: b.Gather(b.merge(y), np.roll(np.arange(WIDTH), 1), axis=2),
    "long input cut": lambda b, y: b.Slice(b.merge(y), [0], [5000], [0]),
    "every other step": lambda b, y: b.Slice(b.merge(y), [0], [END], [0], [2]),
    "steps appended": lambda b, y: b.Concat(b.merge(y), b.merge(y), axis=0),
    "rounded": lambda b, y: b.Cast(b.Cast(b.merge(y), to=HALF), to=FLOAT),
    "training dropout": lambda b, y: b.Dropout(b.merge(y), np.float32(0.5), True),
}


@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_a_rearrangement_joins_layers(name):
    assert_loads(two_layers(REARRANGEMENTS[name]), 2)


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("shape", [("time", "batch", INPUT), None])
def test_any_other_order_keeps_layers_apart(name, shape):
    model = two_layers(CHANGES[name], shape)
    run(model, x=X)
    assert_apart(model, "between them")


@pytest.mark.parametrize("op", ["Relu", "Neg", "Softmax"])
def test_arithmetic_keeps_layers_apart(op):
    assert_apart(two_layers(lambda b, y: getattr(b, op)(b.merge(y))), "")


def test_old_opsets_give_axes_and_bounds_as_attributes():
    def between(b, y):
        return b.Concat(*(b.Squeeze(b.Slice(y, starts=[d], ends=[d + 1], axes=[1]), axes=[1]) for d in (0, 1)), axis=2)

    assert_loads(two_layers(between, opset=9), 2)


def test_baked_sizes_count_only_where_the_file_fixes_them():
    def baked(b, y):
        return b.Reshape(swapped(b, y), [TIME, BATCH, WIDTH])

    assert_loads(two_layers(baked, (TIME, BATCH, INPUT)), 2)
    assert_loads(two_layers(CHANGES["no transpose"], ("time", 1, INPUT)), 2, X[:, :1])
    assert_apart(two_layers(baked, (BATCH, TIME, INPUT)), "between them")
    assert jax_lstm.load_onnx(two_layers(REARRANGEMENTS["through rows"], (10**5, 4096, INPUT))).config.num_layers == 2


@pytest.mark.parametrize("size", [1, 2])
def test_equal_time_and_batch_do_not_hide_their_exchange(size):
    assert_apart(two_layers(CHANGES["time and batch exchanged"], (size, size, INPUT)), "time and batch")


@pytest.mark.parametrize("sizes", [(3, 3), (2, 4), (1, 2), (4, 1)])
def test_of_all_transposes_exactly_the_right_ones_join(sizes):
    for order in itertools.permutations(range(4)):
        model = two_layers(lambda b, y, o=order: b.Reshape(b.Transpose(y, perm=o), [*sizes, WIDTH]), (*sizes, INPUT))
        y = np.arange(np.prod(sizes) * WIDTH).reshape(sizes[0], 2, sizes[1], HIDDEN)
        right = np.array_equal(y.transpose(order).ravel(), y.swapaxes(1, 2).ravel())
        assert len(jax_lstm.list_onnx(model)) == 2 - right, order


def test_layers_may_differ_in_layout():
    def model(layout):
        b = Builder()
        y = b.Squeeze(b.lstm(b.input()), [1])
        return b.model(b.merge(b.lstm(b.Transpose(y, perm=(1, 0, 2)) if layout else y, HIDDEN, layout=layout)))

    assert relative_error(output_of(jax_lstm.load_onnx(model(1))), run(model(0), x=X)[0]) < 1e-5


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"hidden_size": 3}, "hidden_size"),
        ({"direction": "reverse"}, "direction"),
        ({"clip": 0.5}, "clip"),
        ({"input_forget": 1}, "input_forget"),
        ({"activations": ["Sigmoid", "Relu", "Tanh"]}, "activations"),
        ({"p": random_array(1, 3 * HIDDEN)}, "peepholes"),
        ({"lengths": np.int32([1, 2, 3])}, "sequence_lens"),
    ],
)
def test_another_kind_of_layer_begins_a_stack(change, reason):
    b = Builder()
    y = b.merge(b.lstm(b.input(), name="first"))
    assert_apart(b.model(b.lstm(y, HIDDEN, name="second", **change)), f"differ in {reason}")


def test_layers_must_share_their_lengths():
    def model(second):
        b = Builder()
        for name in ("n", "m"):
            b.input(name, ["batch"], onnx.TensorProto.INT64)
        y = b.merge(b.lstm(b.input(), lengths=b.Cast("n", to=INT32), direction="reverse", name="first"))
        return b.model(b.merge(b.lstm(y, HIDDEN, lengths=second(b), direction="reverse", name="second")))

    n = np.array([2, 6, 4])
    shared = model(lambda b: b.Cast(b.Identity("n"), to=INT32))
    assert_loads(shared, 2, feeds={"n": n, "m": n}, seq_lengths=n)
    assert jax_lstm.list_onnx(shared)[0].runtime_inputs == ("seq_lengths",)
    for other in (lambda b: None, lambda b: b.Cast("m", to=INT32), lambda b: b.Cast(b.Sub("n", 1), to=INT32)):
        assert_apart(model(other), "sequence_lens")


def test_lengths_that_are_the_whole_input_are_no_lengths():
    b = Builder()
    whole = b.Cast(b.Expand(b.Shape(b.input(), end=1), b.Shape("x", start=1, end=2)), to=INT32)
    model = b.model(b.merge(b.lstm(b.merge(b.lstm("x", lengths=whole)), HIDDEN)))
    assert_loads(model, 2)
    assert jax_lstm.list_onnx(model)[0].runtime_inputs == ()


def test_a_state_from_the_layer_below_begins_a_stack():
    b = Builder()
    y, h, _ = b.lstm(b.input(), name="first", outputs=3)
    assert_apart(b.model(b.lstm(b.merge(y), HIDDEN, h=b.Tanh(h), name="second")), "initial state")


def test_the_final_state_is_not_the_output():
    b = Builder()
    _, h, _ = b.lstm(b.input(), name="first", outputs=3)
    assert_apart(b.model(b.lstm(h, HIDDEN, name="second")), "between them")


def test_a_skip_connection_keeps_the_middle_output_reachable():
    b = Builder()
    y = b.merge(b.lstm(b.input(), name="first"))
    assert_apart(b.model(b.Add(y, b.merge(b.lstm(y, HIDDEN, name="second")))), "other nodes read")


def test_an_output_exposed_for_debugging_changes_nothing():
    b = Builder()
    y = b.merge(b.lstm(b.input()))
    assert_loads(b.model(b.merge(b.lstm(y, HIDDEN)), y), 2)


def test_two_heads_on_one_layer_are_three_stacks():
    b = Builder()
    y = b.merge(b.lstm(b.input()))
    assert len(jax_lstm.list_onnx(b.model(b.lstm(y, HIDDEN), b.lstm(y, HIDDEN)))) == 3


def test_a_layer_in_a_branch_is_not_stacked_on_one_outside():
    b, inner, other = Builder(), Builder("inner"), Builder("other")
    y = b.merge(b.lstm(b.input(), name="first"))
    branches = {
        "then_branch": inner.graph(inner.lstm(y, HIDDEN, name="second")),
        "else_branch": other.graph(other.Shape(y)),
    }
    assert_apart(b.model(b.If(b.input("flag", [], onnx.TensorProto.BOOL), **branches)), "different branches")


def test_unnamed_and_repeated_nodes_get_stable_unique_names():
    b = Builder()
    b.input()
    model = b.model(*(b.merge(b.lstm("x")) for _ in range(5)))
    outputs = run(model, x=X)
    for node, name in zip(model.graph.node[::3], ("", "", "a", "a", "a#2"), strict=True):
        node.name = name
    before = model.SerializeToString()
    names = [stack.node for stack in jax_lstm.list_onnx(model)]
    assert len(set(names)) == 5 and all(names) and names[2:] == ["a", "a#3", "a#2"]
    for name, expected in zip(names, outputs, strict=True):
        assert relative_error(output_of(jax_lstm.load_onnx(model, name)), expected) < 1e-5
    assert model.SerializeToString() == before


@pytest.mark.parametrize("linear_before_reset", [0, 1])
def test_grus_stack_as_lstms_do(linear_before_reset):
    b, options = Builder(), {"direction": "bidirectional", "linear_before_reset": linear_before_reset}
    y = b.merge(b.gru(b.input(), h=b.random(2, BATCH, HIDDEN), **options))
    weights = assert_loads(b.model(b.merge(b.gru(y, WIDTH, **options))), 2, cell="gru")
    assert isinstance(weights, jax_lstm.GRUWeights) and weights.config.reset_after == linear_before_reset


def test_a_file_with_both_cells_gives_the_one_asked_for():
    b = Builder()
    y = b.merge(b.lstm(b.input(), name="lstm"))
    z = b.merge(b.gru(y, HIDDEN, name="first"))
    model = b.model(y, b.gru(z, HIDDEN, linear_before_reset=0, name="second"))
    assert isinstance(assert_loads(model), jax_lstm.LSTMWeights)
    first, second = jax_lstm.list_onnx(model, cell="gru")
    assert (first.node, first.boundary) == ("first", "") and "differ in reset_after" in second.boundary


def test_a_stack_is_named_by_its_first_node():
    with pytest.raises(ValueError, match=r"(?s)no LSTM stack that begins at 'second'.*'first': 2 bidirectional"):
        jax_lstm.load_onnx(two_layers(REARRANGEMENTS["reshape"]), "second")
