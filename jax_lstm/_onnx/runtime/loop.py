"""The evaluator of Loop.

Exporters write `for i in range(len(x))` as a counter and a condition in the body. That arithmetic is run ahead with
NumPy, which gives the number of steps, and the body is then traced once. Only a loop whose shapes change is unrolled.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_lstm._compiler.functions import fuse_loops
from jax_lstm._core import dispatch
from jax_lstm._core.arguments import Implementation
from jax_lstm._onnx.graph.limits import MAX_FORESEEN_STEPS, LimitError
from jax_lstm._onnx.graph.nodes import Node, Value, upstream
from jax_lstm._onnx.operators.registry import Tensor, cast, computing_in, is_float
from jax_lstm._onnx.runtime.compiled import CompiledOnce
from jax_lstm._onnx.runtime.frame import (
    Frame,
    Iteration,
    NotStatic,
    is_traced,
    on_device,
    outer_needs,
    types_of,
)
from jax_lstm._onnx.runtime.plain import counts_nonzeros
from jax_lstm._onnx.runtime.unbounded import while_loop

# A trip count from here on is an exporter's way to say that there is none.
_ENDLESS = 2**31 - 1
# A loop that the data ends takes every step, idly if done, if its trip count is at most this. Its gradient then
# recomputes nothing.
_MOST_IDLE_STEPS = 10_000
_PRODUCTS = ("MatMul", "Gemm", "Einsum")

type State = list[Tensor]


class LoopEvaluator:
    def __init__(self, node: Node, implementation: Implementation) -> None:
        self.node, self.needs = node, outer_needs(node)
        self._loop = functools.partial(_Loop, node, implementation)
        self._rolled = CompiledOnce(node, lambda frame: self._loop(frame).rolled())

    def run(self, frame: Frame) -> Iterable[tuple[Value, Tensor]]:
        try:
            return self._rolled(frame)
        except NotStatic:
            pass  # Step by step, it runs or says which value is at fault.
        return self._loop(frame).unrolled()


class _Loop:
    """A loop with its inputs. Its state is the carried values that change, apart from sequences that only grow."""

    def __init__(self, node: Node, implementation: Implementation, frame: Frame) -> None:
        self.node, self.implementation, self.frame, self.body = node, implementation, frame, node.bodies["body"]
        given = node.own_inputs()
        self.limit, self.go = (frame[value] for value in [*given, None, None][:2])
        self.counter, self.going, *inputs = self.body.inputs
        self.condition, *outputs = self.body.outputs
        self.inputs = inputs
        self.initial = dict(zip(inputs, (frame[value] for value in given[2:]), strict=True))
        self.updates = dict(zip(inputs, outputs, strict=False))
        self.grown = [value for value in inputs if self._only_grows(value)]
        self.carried = [value for value in inputs if self.updates[value] is not value and value not in self.grown]
        # What each step adds to a sequence is collected like its other outputs.
        self.collected = [*outputs[len(inputs) :], *(self._insertion(value).inputs[1] for value in self.grown)]
        self.shapes: dict[Value, np.ndarray] = {}

    def rolled(self) -> Iterable[tuple[Value, Tensor]]:
        state = [self.initial[value] for value in self.carried]
        self._check_shapes_stay(state)
        if (count := self._count()) is None:
            if self.collected:
                raise NotStatic
            self._leave_kernels("the data decides its number of steps")
            return self._results(self._until_false(on_device(state)), [])

        def step(state: State, index: jax.Array) -> tuple[State, State]:
            iteration = Iteration(index, functools.partial(self._foresee, count=count))
            _, state, collected = self._step(index, state, iteration=iteration)
            return on_device((state, collected))

        scan = functools.partial(lax.scan, step, on_device(state), jnp.arange(count, dtype=np.int32))
        return self._results(*fuse_loops(scan, self.implementation))

    def unrolled(self) -> Iterable[tuple[Value, Tensor]]:
        self._leave_kernels("its shapes change from step to step, or the data decides their number")
        limit, go = (
            default if value is None else self.frame.static(self.node, value, "it decides the number of steps").item()
            for value, default in zip([*self.node.own_inputs(), None, None], (math.inf, True), strict=False)
        )
        state, steps = [self.initial[value] for value in self.carried], list[State]()
        while go and len(steps) < limit:
            condition, state, collected = self._step(np.array(len(steps)), state)
            if is_traced(condition):
                raise self.frame.not_static(self.node, self.condition, "the number of steps decides a shape")
            if any(map(is_traced, jax.tree.leaves((state, collected)))):
                self.frame.budget.expand(self.node.order - self.body.start, f"In the model, {self.node} unrolls")
            go = condition.item()
            steps.append(collected)
        if not steps:
            return self._results(state, [np.empty(0, np.float32)] * len(self.collected))
        with computing_in(*(x.dtype for x in steps[0])):
            return self._results(state, [jnp.stack(column) for column in zip(*steps, strict=True)])

    def _leave_kernels(self, because: str) -> None:
        """Warns or raises if a carried value reaches a later step through a product."""
        cycle = upstream(list(map(self.updates.get, self.carried)), Node.element_inputs)
        products = [node for node in cycle if node.op in _PRODUCTS and node.order >= self.body.start]
        factors = upstream([node.outputs[0] for node in products], Node.element_inputs)
        read = {value for node in factors for value in node.element_inputs()}
        if any(is_float(x.dtype) for x in jax.tree.leaves([self.initial[v] for v in self.carried if v in read])):
            reason = f"{self.node} is recurrent, but {because}. The kernels need fixed shapes and a known length"
            dispatch.refuse(reason, None, self.implementation)

    def _insertion(self, sequence: Value) -> Node:
        update = self.updates[sequence]
        assert update and update.producer
        return update.producer

    def _only_grows(self, value: Value) -> bool:
        update = self.updates[value]
        if update is None or (node := update.producer) is None or node.op != "SequenceInsert" or node.input(2):
            return False
        return value.readers == [node] and update.readers == [self.node]

    def _enter(self, index: Tensor, state: State, **changes: Iteration | None) -> Frame:
        """The body's frame at a step. The counter and the condition are vectors if the body declares them so."""

        def shape(value: Value) -> tuple[int, ...]:
            return (1,) if value.declared and value.declared.shape is not None and len(value.declared.shape) else ()

        counter = cast(jnp if isinstance(index, jax.Array) else np, index.reshape(shape(self.counter)), np.int64)
        given = [(self.counter, counter), (self.going, np.ones(shape(self.going), bool))]
        given += zip(self.carried, state, strict=True)
        return self.frame.child(given, steps=(*self.frame.steps, index), **changes)

    def _advance(self, frame: Frame) -> tuple[Tensor, State, State]:
        condition, *results = frame.evaluate([self.condition, *map(self.updates.get, self.carried), *self.collected])
        return condition, results[: len(self.carried)], results[len(self.carried) :]

    def _step(self, index: Tensor, state: State, **changes: Iteration | None) -> tuple[Tensor, State, State]:
        return self._advance(self._enter(index, state, **changes))

    def _results(self, state: State, collected: State) -> Iterable[tuple[Value, Tensor]]:
        final = self.initial | dict(zip(self.carried, state, strict=True))
        count = len(collected) - len(self.grown)
        for value, run in zip(self.grown, collected[count:], strict=True):
            final[value] = final[value] + [run] * bool(len(run))
        return zip(self.node.outputs, [*map(final.get, self.inputs), *collected[:count]], strict=False)

    def _check_shapes_stay(self, state: State) -> None:
        """Traces the first step without running it, and keeps the shapes that it measures."""

        def first_step() -> None:
            frame = self._enter(np.array(0), state, iteration=None)
            if types_of(self._advance(frame)[1]) != types_of(state):
                raise NotStatic
            own = frame.values.maps[0]
            measures = [v.producer for v in own if v.producer and v.producer.op in ("Shape", "Size")]
            self.shapes = {node.outputs[0]: own[node.outputs[0]] for node in measures if not counts_nonzeros(node)}

        jax.eval_shape(first_step)

    def _count(self) -> int | None:
        """The number of steps, unless the data decides it."""
        if is_traced(self.limit) or is_traced(self.go):
            return None
        limit = _ENDLESS if self.limit is None else min(max(0, self.limit.item()), _ENDLESS)
        if not limit or not (self.go is None or self.go.item()):
            return 0
        constant = (
            np.array(True) if self.condition is self.going else self.condition and self.frame.values.get(self.condition)
        )
        if isinstance(constant, np.ndarray) and constant.item():
            if limit == _ENDLESS:
                raise ValueError("it never ends")
            return limit
        for count, [go] in enumerate(self._ahead([self.condition]), 1):
            if count == limit or not go.item():
                return count
        return None

    def _foresee(self, targets: Sequence[Value], count: int) -> list[list[np.ndarray]] | None:
        steps = list(itertools.islice(self._ahead(targets), max(1, count)))
        return steps if len(steps) >= count else None

    def _ahead(self, targets: Sequence[Value | None]) -> Iterator[list[np.ndarray]]:
        """Some of the body's values at each step, for as long as NumPy can compute them."""
        outer = self.frame.child(self.shapes.items())

        def reads(node: Node) -> list[Value]:
            return [] if node.outputs[0] in outer.values else [v for v in self.frame.evaluators[node].needs if v]

        followed: list[Value] = []
        while True:
            wanted = [*targets, *map(self.updates.get, followed)]
            sources = {*wanted, *(value for node in upstream(wanted, reads) for value in reads(node))}
            if not (further := [v for v in self.carried if v in sources and v not in followed]):
                break
            followed += further
        given = outer.values.new_child(self.initial | dict.fromkeys([self.counter, self.going], np.array(0)))
        leaves = [v for v in sources if v and (v in given or not v.producer)]
        if not all(isinstance(given.get(value), np.ndarray) for value in leaves):
            return

        state = {value: self.initial[value] for value in self.carried}
        for index in range(MAX_FORESEEN_STEPS):
            frame = self._enter(np.array(index), list(state.values()), iteration=None)
            frame.values.update(self.shapes)
            results = frame.evaluate(wanted)
            if not all(isinstance(result, np.ndarray) for result in results):
                return
            yield results[: len(targets)]
            state.update(zip(followed, results[len(targets) :], strict=True))
        raise LimitError(f"In the model, {self.node} counts over {MAX_FORESEEN_STEPS:,} steps in its body")

    def _until_false(self, state: State) -> State:
        xp = jnp if is_traced(self.limit) else np
        limit = np.array(_ENDLESS) if self.limit is None else self.limit
        with computing_in(limit.dtype):
            limit = xp.clip(limit.reshape(()), 0, _ENDLESS).astype(np.int32)

        def step(carry: tuple[jax.Array, State]) -> tuple[jax.Array, tuple[jax.Array, State]]:
            index = carry[0] + 1
            condition, state, _ = on_device(self._step(*carry, iteration=None))
            return condition.reshape(()) & (index < limit), (index, state)

        def step_unless_done(_: jax.Array, carry: tuple[jax.Array, tuple[jax.Array, State]]) -> Any:
            return lax.cond(carry[0], lambda: step(carry[1]), lambda: carry)

        go = jnp.reshape(True if self.go is None else self.go, ()) & (limit > 0)
        first = jnp.zeros((), np.int32), state
        if is_traced(limit) or limit > _MOST_IDLE_STEPS:
            return while_loop(step, go, first)[1]
        return lax.fori_loop(0, int(limit), step_unless_done, (go, first))[1][1]
