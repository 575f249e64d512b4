"""If, Loop, Scan and functions in a whole model."""

import io
import warnings

import jax
import numpy as np
import onnx
import pytest
import torch
from onnx_builder import BATCH, HIDDEN, INPUT, TIME, Builder, X, assert_runs, run

import jax_lstm
from reference import random_array, relative_error

BOOL, FLOAT, INT64 = onnx.TensorProto.BOOL, onnx.TensorProto.FLOAT, onnx.TensorProto.INT64
R = random_array(INPUT, INPUT) / 2
pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def primitives(jaxpr):
    return [equation.primitive.name for equation in jaxpr.eqns]


def body_of(*carried, prefix="body"):
    body = Builder(prefix)
    body.input(f"{prefix}_i", [], INT64), body.input(f"{prefix}_go", [], BOOL)
    for name in carried:
        body.input(name, None, INT64 if name == "t" else FLOAT)
    return body


def cell(body, x):
    return body.Tanh(body.Add(body.MatMul("h", R), x))


def time_of(b):
    return b.Gather(b.Shape("x"), 0)


def counted(b):
    body = body_of("h")
    h = cell(body, body.Gather("x", "body_i"))
    return b.Loop(time_of(b), None, 0 * X[0], body=body.graph("body_go", h, body.Neg(h)), outputs=2)


def with_a_condition(b):
    """As tf2onnx writes it: the body counts, and compares in floats."""
    body = body_of("t", "h")
    t, h = body.Add("t", 1), cell(body, body.Gather("x", "t"))
    go = body.Less(body.Cast(t, to=FLOAT), body.Cast(time_of(body), to=FLOAT))
    return b.Loop(2**63 - 1, True, 0, 0 * X[0], body=body.graph(go, t, h, body.Neg(h)), outputs=3)


def sliced(b):
    """As Paddle writes it: the counter bounds a Slice and a Range."""
    body = body_of("t", "h", "all")
    t = body.Add("t", [1])
    h = cell(body, body.Squeeze(body.Slice("x", "t", t, [0]), [0]))
    rows = body.Unsqueeze(body.Range(body.Squeeze("t"), body.Squeeze(t), 1), [1])
    graph = body.graph(body.Less(t, time_of(body)), t, h, body.ScatterND("all", rows, body.Unsqueeze(h, [0])))
    return b.Loop(None, True, [0], 0 * X[0], "x", body=graph, outputs=3)


def into_a_sequence(b):
    body = body_of("h")
    body.inputs.append(onnx.helper.make_tensor_sequence_value_info("list", FLOAT, None))
    h = cell(body, body.SequenceAt(b.SplitToSequence("x", 1, keepdims=0), "body_i"))
    graph = body.graph("body_go", h, body.SequenceInsert("list", h))
    steps = b.Loop(time_of(b), True, 0 * X[0], b.SequenceConstruct(X[0]), body=graph, outputs=2)[1]
    return b.ConcatFromSequence(steps, axis=1, new_axis=1), b.ConcatFromSequence(steps, axis=-1)


def nested(b):
    outer, inner = body_of("g", prefix="outer"), body_of("h")
    step = cell(inner, inner.Gather("x", "outer_i"))
    g = outer.Loop(3, True, "g", body=inner.graph("body_go", step))
    return [b.Loop(time_of(b), True, 0 * X[0], body=outer.graph("outer_go", g))]


def with_a_layer(b):
    body = body_of("h")
    h = body.gru(body.Unsqueeze(body.Gather("x", "body_i"), [0]), h="h", outputs=2)[1]
    return [b.Loop(time_of(b), True, b.random(1, BATCH, HIDDEN), body=body.graph("body_go", h))]


def handing_on(b):
    body = body_of("a", "b", "h")
    h = cell(body, body.Mul("a", body.Gather("x", "body_i")))
    graph, same = body.graph("body_go", body.Identity("a"), body.Identity("b"), h), b.constant(X[1])
    return b.Loop(time_of(b), True, same, same, X[0], body=graph, outputs=3)


def scanned(b):
    body = Builder("body")
    body.input("r", R.shape), body.input("h", None), body.input("step", None)
    h = body.Tanh(body.Add(body.MatMul("h", "r"), "step"))
    layout = {
        "scan_input_axes": [1],
        "scan_input_directions": [1],
        "scan_output_axes": [-1],
        "scan_output_directions": [1],
    }
    graph = body.graph(body.Identity("r"), h, body.Neg(h))
    return b.Scan(R, 0 * X[0], b.Transpose("x", perm=[1, 0, 2]), body=graph, num_scan_inputs=1, outputs=3, **layout)


def model_of(make):
    b = Builder()
    b.input()
    return b.model(*make(b))


@pytest.mark.parametrize(
    "make", [counted, with_a_condition, sliced, into_a_sequence, nested, with_a_layer, handing_on, scanned]
)
def test_a_loop_over_the_input_is_one_scan(make):
    short, long = (primitives(assert_runs(model_of(make), {"x": np.tile(X, (repeats, 1, 1))})) for repeats in (1, 4))
    assert short == long and short.count("scan") == 1


def in_float64(graph):
    for tensor in (tensor for tensor in graph.initializer if tensor.data_type == FLOAT):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(float), tensor.name))
    for type_ in (value.type.tensor_type for value in graph.input if value.type.tensor_type.elem_type == FLOAT):
        type_.elem_type = onnx.TensorProto.DOUBLE
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        in_float64(attribute.g)


@pytest.mark.slow
@pytest.mark.parametrize("make", [sliced, scanned])
def test_a_loop_in_float64_has_the_gradient_of_float32(make):
    def gradient(model):
        apply, params = jax_lstm.load_onnx_model(model, precision="highest")
        return jax.grad(lambda x: jax.jit(apply)(params, {"x": x})[model.graph.output[-1].name].sum())(X)

    in_float64((wide := model_of(make)).graph)
    assert relative_error(gradient(wide), gradient(model_of(make))) < 1e-5


def growing(b):
    body = body_of("all")
    step = body.Slice("x", [0], body.Add(body.Unsqueeze("body_i", [0]), [1]), [0])
    return [b.Loop(time_of(b), True, X[:1], body=body.graph("body_go", body.Concat("all", step, axis=0)))]


def over_prefixes(b):
    body = body_of()
    prefix = body.Slice("x", [0], body.Add(body.Unsqueeze("body_i", [0]), [1]), [0])
    return [b.Loop(time_of(b), True, body=body.graph("body_go", body.ReduceMean(prefix, [0])))]


@pytest.mark.parametrize("make", [growing, over_prefixes])
def test_a_loop_whose_shapes_change_is_unrolled(make):
    assert "scan" not in primitives(assert_runs(model_of(make), {"x": X}))


def until_large(limit, collects=False):
    def make(b):
        body = body_of("h")
        h = body.Mul("h", np.float32([1.5] * INPUT))
        go = body.Less(body.ReduceMax(h, keepdims=0), np.float32(50))
        graph = body.graph(go, h, *[body.Neg(h)] * collects)
        return np.ravel(b.Loop(limit, True, "x", body=graph, outputs=1 + collects, name="decode")).tolist()

    return model_of(make)


@pytest.mark.parametrize("limit", [None, 3, 100])
def test_a_loop_that_the_data_ends(limit):
    assert_runs(until_large(limit), {"x": X})


@pytest.mark.parametrize("limit", [None, 100])
def test_such_a_loop_has_a_gradient(limit):
    apply, params = jax_lstm.load_onnx_model(until_large(limit))
    batch = np.stack([X, X / 1000, X * 1000])  # Each takes another number of steps.
    gradients = jax.jit(jax.vmap(jax.grad(lambda x: sum(apply(params, {"x": x}).values()).sum())))(batch)
    for x, gradient in zip(batch, gradients, strict=True):
        np.testing.assert_allclose(gradient, 1.5 ** max(1, np.ceil(np.log(50 / x.max()) / np.log(1.5))), rtol=1e-5)


class Decoder(torch.nn.Module):
    """PyTorch exports its loop without a trip count."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.head = torch.nn.Embedding(5, 6), torch.nn.GRU(6, 6), torch.nn.Linear(6, 5)

    def forward(self, h, budget):
        token, total = torch.zeros(1, 1, dtype=torch.long), torch.zeros(1, 1, 6)
        for _ in range(23):
            y, h = self.gru(self.embed(token), h)
            token, total = self.head(y).argmax(-1), total + y * y
            if bool(total.sum() > budget):
                break
        return total


def test_a_loop_with_a_break_has_pytorchs_gradient():
    torch.manual_seed(0)
    net, h, file = Decoder().eval(), torch.randn(1, 1, 6), io.BytesIO()
    names = {"input_names": ["h", "budget"], "output_names": ["total"]}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(torch.jit.script(net), (h, torch.tensor(1.0)), file, dynamo=False, **names)
    apply, params = jax_lstm.load_onnx_model(onnx.load_from_string(file.getvalue()), precision="highest")
    compiled = jax.jit(apply)
    gradient = jax.grad(lambda params, h, budget: compiled(params, {"h": h, "budget": budget})["total"].sum(), (0, 1))
    for budget in (0.0, 9.0, 1e9):
        leaves = [net.embed.weight, h.requires_grad_()]
        expected = torch.autograd.grad(net(h, torch.tensor(budget)).sum(), leaves)
        weights, state = gradient(params, h.detach().numpy(), np.float32(budget))
        assert relative_error([weights["embed.weight"], state], [x.numpy() for x in expected]) < 1e-5


def with_a_given_count(b):
    body = body_of("h")
    h = cell(body, body.Gather("x", "body_i"))
    return b.Loop(b.input("n", [], INT64), True, 0 * X[0], body=body.graph("body_go", h, body.Neg(h)), outputs=2)


def plain_rnn(b):
    return [b.RNN("x", b.random(1, 2, INPUT), b.random(1, 2, 2), hidden_size=2)]


@pytest.fixture
def compilations():
    events = []

    def listen(event, *_, **__):
        events.extend([event] * ("backend_compile" in event))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.mark.parametrize("make", [with_a_condition, with_a_given_count, scanned, plain_rnn, None])
def test_without_jit_a_loop_compiles_once(make, compilations):
    model = model_of(make) if make else until_large(None)
    apply, params = jax_lstm.load_onnx_model(model, precision="highest")
    count = {"n": np.array(4)} if make is with_a_given_count else {}
    apply(params, {"x": X} | count)
    assert compilations
    compilations.clear()
    outputs = apply(params, {"x": X / 3} | count)
    assert not compilations
    assert relative_error(list(outputs.values()), run(model, x=X / 3, **count)) < 1e-5


def test_its_steps_can_be_collected_only_without_jit():
    apply, params = jax_lstm.load_onnx_model(until_large(100, collects=True))
    with pytest.raises(ValueError, match=r"Loop node 'decode'.*number of steps decides a shape.*without jit"):
        jax.jit(apply)(params, {"x": X})
    last, steps = apply(params, {"x": X}).values()
    assert last.max() >= 50 > -steps[-2].min() and (last == -steps[-1]).all()
    gradient = jax.grad(lambda x: list(apply(params, {"x": x}).values())[1].sum())(X)
    np.testing.assert_allclose(gradient, -(1.5 ** np.arange(1, len(steps) + 1)).sum(), rtol=1e-5)


def test_a_loop_of_no_steps_and_one_without_end():
    def model(limit):
        body = body_of("h")
        graph = body.graph("body_go", body.Neg("h"), body.Abs("h"))
        return jax_lstm.load_onnx_model(model_of(lambda b: b.Loop(limit, True, "x", body=graph, outputs=2)))

    apply, params = model(0)
    last, steps = apply(params, {"x": X}).values()
    assert (last == X).all() and steps.shape == (0, *X.shape)
    apply, params = model(None)
    with pytest.raises(ValueError, match="never ends"):
        apply(params, {"x": X})


def branching(other):
    b, yes, no = Builder(), Builder("yes"), Builder("no")
    outer = b.Relu(b.input())
    branches = {"then_branch": yes.graph(yes.merge(yes.lstm(outer))), "else_branch": no.graph(other(no))}
    return b.model(b.If(b.Equal(b.input("sr", [], INT64), 16000), name="rate", **branches))


@pytest.mark.parametrize("rate", [8000, 16000])
def test_if(rate):
    model, feeds = branching(lambda b: b.Slice("x", [1], [INPUT], [2])), {"x": X, "sr": np.array(rate)}
    assert "cond" in primitives(assert_runs(model, feeds))
    assert "cond" not in primitives(assert_runs(model, feeds, static=["sr"]))


@pytest.mark.parametrize("other", [lambda b: b.Neg("x"), lambda b: b.Reshape("x", [TIME + 1, -1])])
def test_branches_that_differ_need_a_static_condition(other):
    apply, params = jax_lstm.load_onnx_model(branching(other))
    with pytest.raises(ValueError, match=r"If node 'rate' must know.*Make 'sr' static"):
        jax.jit(apply)(params, {"x": X, "sr": 16000})


def test_the_calls_of_a_function_share_its_weights():
    f, b = Builder("f"), Builder()
    function = f.function("Layer", ["a"], f.LeakyRelu(f.MatMul("a", R)), ["slope"])
    function.node[-1].attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    y = b.Layer(b.Layer(b.input(), slope=0.5, domain="local"), slope=0.1, domain="local")
    assert_runs(model := b.model(y, functions=[function]), {"x": X})
    assert len(jax_lstm.load_onnx_model(model)[1]) == 1
