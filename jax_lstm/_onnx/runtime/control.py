"""The evaluators of If and Scan."""

import functools
from collections.abc import Iterable

import jax.numpy as jnp
from jax import lax

from jax_lstm._compiler.functions import fuse_loops
from jax_lstm._core.arguments import Implementation
from jax_lstm._onnx.graph.nodes import Node, Value
from jax_lstm._onnx.operators.registry import Tensor, computing_in
from jax_lstm._onnx.runtime.compiled import CompiledOnce
from jax_lstm._onnx.runtime.frame import Frame, NodeError, is_traced, on_device, outer_needs, types_of


class IfEvaluator:
    """Only the branch that is taken is traced, unless the condition follows the data."""

    def __init__(self, node: Node) -> None:
        self.node, self.needs = node, outer_needs(node)

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        node, condition = self.node, frame[self.node.inputs[0]]

        def branch(taken: bool) -> list[Tensor]:
            return frame.child().evaluate(node.bodies["then_branch" if taken else "else_branch"].outputs)

        if not is_traced(condition):
            return zip(node.outputs, branch(condition.item()), strict=True)
        types = []

        def traced(taken: bool) -> list[Tensor]:
            try:
                results = on_device(branch(taken))
            except NodeError as error:
                raise frame.not_static(node, node.inputs[0], "one of its branches does not fit these shapes") from error
            types.append(types_of(results))
            if types[0] != types[-1]:
                raise frame.not_static(node, node.inputs[0], f"its branches return {types[0]} and {types[-1]}")
            return results

        results = lax.cond(condition.reshape(()), functools.partial(traced, True), functools.partial(traced, False))
        return zip(node.outputs, results, strict=True)


class ScanEvaluator:
    def __init__(self, node: Node, implementation: Implementation) -> None:
        self.node, self.needs, self._implementation = node, outer_needs(node), implementation
        self._compiled = CompiledOnce(node, self._scan)

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        return self._compiled(frame)

    def _scan(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        node, body, inputs = self.node, self.node.bodies["body"], self.node.own_inputs()
        count = len(inputs) - node.attribute("num_scan_inputs")
        changing = [index for index in range(count) if body.inputs[index] is not inputs[index]]

        def layouts(side: str, arrays: list[Tensor]) -> Iterable[tuple[Tensor, int, int]]:
            given = (node.attribute(f"scan_{side}_{name}", [0] * len(arrays)) for name in ("axes", "directions"))
            return zip(arrays, *given, strict=True)

        def step(states: list[Tensor], given: tuple[Tensor, list[Tensor]]) -> tuple[list[Tensor], list[Tensor]]:
            index, slices = given
            values = zip([*(body.inputs[i] for i in changing), *body.inputs[count:]], [*states, *slices], strict=True)
            results = frame.child(values, steps=(*frame.steps, index), iteration=None).evaluate(body.outputs)
            return on_device(([results[i] for i in changing], results[count:]))

        states = [frame[value] for value in inputs[:count]]
        xs = [
            _moved(x, axis, 0, 0 if back else None)
            for x, axis, back in layouts("input", [frame[v] for v in inputs[count:]])
        ]
        indices = jnp.arange(len(xs[0]), dtype=jnp.int32)
        init = on_device([states[index] for index in changing])
        final, ys = fuse_loops(lambda: lax.scan(step, init, (indices, xs)), self._implementation)
        for index, state in zip(changing, final, strict=True):
            states[index] = state
        ys = [_moved(y, 0, axis, axis if back else None) for y, axis, back in layouts("output", ys)]
        return zip(node.outputs, [*states, *ys], strict=True)


def _moved(x: Tensor, source: int, destination: int, flipped: int | None) -> Tensor:
    with computing_in(x.dtype):
        x = jnp.moveaxis(jnp.asarray(x), source, destination)
        return x if flipped is None else jnp.flip(x, flipped)
