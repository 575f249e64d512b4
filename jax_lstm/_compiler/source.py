"""Where an equation comes from: a line of the user's, which a refusal points to, or a choice of this package."""

from typing import Any

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_lstm._core.arguments import LIBRARIES
from jax_lstm._core.dispatch import SCOPE

_LAYERS = ("fused_layer", "projected_layer", "scan_layer")


class Refusal(Exception):
    """Why the kernels cannot run a loop. It never reaches the user, who gets a warning or a `ValueError`."""


def location(*equations: JaxprEqn) -> str:
    """The innermost file and line outside JAX and this package.

    An equation's traceback ends where its jaxpr was traced, so those around it, and then the caller's, continue it.
    """
    tracebacks: list[Any] = [*(each.source_info.traceback for each in equations), source_info_util.current().traceback]
    frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
    lines = (f"{each.file_name}:{each.line_num}" for each in frames if not each.file_name.startswith(LIBRARIES))
    return next(lines, "an unknown line")


def name_of(equation: JaxprEqn) -> str:
    """That of the function that it calls, or else of its primitive."""
    if "call_jaxpr" in equation.params:
        return equation.params["call_jaxpr"].debug_info.func_name.lstrip("_")
    return equation.params["name"].lstrip("_") if equation.primitive.name == "jit" else equation.primitive.name


def refusal(equation: JaxprEqn, problem: str, would_fit: str) -> Refusal:
    """`problem` continues a sentence about the operation, and `would_fit` one about the kernels."""
    return Refusal(f"`{name_of(equation)}` at {location(equation)} {problem}. The kernels {would_fit}")


def is_layer(equation: JaxprEqn) -> bool:
    """Whether it is a whole layer of this package, on the kernels or not."""
    return equation.primitive.name == "jit" and equation.params["name"] in _LAYERS


def decision(equation: JaxprEqn) -> str | None:
    """What this package chose for a layer or a loop, if the equation is one. The choice is its name scope."""
    if equation.primitive.name != "scan" and not is_layer(equation):
        return None
    scopes = (each.name for each in reversed(equation.source_info.name_stack.stack))
    return next((scope.removeprefix(SCOPE) for scope in scopes if scope.startswith(SCOPE)), None)


def is_backward(equation: JaxprEqn) -> bool:
    """Whether it is part of a gradient's backward pass."""
    return "transpose(" in str(equation.source_info.name_stack)
