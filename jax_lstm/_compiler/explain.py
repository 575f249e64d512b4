"""Says how the recurrent layers and loops of a call would run."""

import contextlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jax_lstm._compiler.functions import trace
from jax_lstm._compiler.loop import Loop
from jax_lstm._compiler.rewrite import recurrences
from jax_lstm._compiler.source import Refusal, decision, is_backward, location
from jax_lstm._core.call import prepare
from jax_lstm._core.functions import lstm
from jax_lstm._core.weights import Weights


def explain(weights: Weights | Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Says which path a call would take, and why, without running it.

    It raises what the call would raise. A `jax.ShapeDtypeStruct` may stand for any array.

    Args:
        weights: Those of `lstm` or `gru`, or any function: a module's `apply`, an ONNX model, a fused function.
        *args: The other arguments of `lstm` or `gru`, or those of the function.
        **kwargs: Likewise.

    Returns:
        For weights, one line. For a function, a line for each recurrent layer or loop in it, with the line of code that
        runs it. Each starts with `mosaic` for the kernels, or with `xla`.
    """
    leaves, tree = jax.tree.flatten((weights, args, kwargs))
    abstract = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)}
    lines: list[str] = []

    def describe(tracers: dict[int, jax.Array]) -> None:
        subject, args, kwargs = jax.tree.unflatten(tree, (tracers.get(n, leaf) for n, leaf in enumerate(leaves)))
        if callable(subject):
            jaxpr, _ = trace(lambda: subject(*args, **kwargs))
            lines.extend(_line(*path) for path in recurrences(jaxpr) if not any(map(is_backward, path)))
        else:
            lines.append(_stack(subject, *args, **kwargs))

    # A Keras layer would keep the traced state of its dropout's seed.
    with getattr(sys.modules.get("keras"), "StatelessScope", contextlib.nullcontext)():
        jax.eval_shape(describe, abstract)
    return "\n".join(lines) or "nothing to run: the function has no recurrent layer or loop"


def _stack(*args: Any, **kwargs: Any) -> str:
    arguments = inspect.signature(lstm).bind(*args, **kwargs)
    arguments.apply_defaults()
    choice = prepare(*arguments.args).choice
    return "nothing to run: the input is empty" if choice is None else str(choice)


def _line(equation: JaxprEqn, *outer: JaxprEqn) -> str:
    return f"{decision(equation) or _plain_scan(equation)} [{location(equation, *outer)}]"


def _plain_scan(equation: JaxprEqn) -> str:
    try:
        Loop.of(equation).layers()
    except Refusal as error:
        return f"xla: lax.scan, which jax_lstm.fuse would leave as it is, because {error}"
    return "xla: lax.scan, whose step would fit the kernels under jax_lstm.fuse"
