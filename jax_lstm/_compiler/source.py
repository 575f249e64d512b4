"""Where in the user's code an operation stands, and the refusal that points there."""

from jax.extend.core import JaxprEqn

from jax_lstm._core.arguments import LIBRARIES


class Refusal(Exception):
    """Why the kernels cannot run a loop. It never reaches the user, who gets a warning or a `ValueError`."""


def location(equation: JaxprEqn) -> str:
    """The innermost file and line outside JAX and this package."""
    frames = equation.source_info.traceback.frames if equation.source_info.traceback else ()
    lines = (f"{each.file_name}:{each.line_num}" for each in frames if not each.file_name.startswith(LIBRARIES))
    return next(lines, "an unknown line")


def refusal(equation: JaxprEqn, problem: str, would_fit: str) -> Refusal:
    """`problem` continues a sentence about the operation, and `would_fit` one about the kernels."""
    name = equation.params.get("name", equation.primitive.name)
    return Refusal(f"`{name}` at {location(equation)} {problem}. The kernels {would_fit}")
