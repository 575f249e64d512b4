"""`scan` and `fuse`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from jax_lstm._compiler.rewrite import Rewriter
from jax_lstm._core import dispatch
from jax_lstm._core.arguments import Implementation, check_path
from jax_lstm._core.refusals import cannot_run


def scan[Carry, X, Y](
    f: Callable[[Carry, X], tuple[Carry, Y]],
    init: Carry,
    xs: X | None = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    _split_transpose: bool = False,
    *,
    implementation: Implementation = None,
) -> tuple[Carry, Y]:
    """`jax.lax.scan`, which runs a recurrent cell on the GPU kernels. docs/cells.md says which steps fit.

    Args:
        f: The step, from a carry and a slice of `xs` to the new carry and a slice of the outputs. Its own products
            set the precision.
        init: The first carry.
        xs: The inputs, with time as their first axis.
        length: The number of steps, which is needed without `xs`.
        reverse: Whether to start from the last step.
        unroll: As for `lax.scan`. The kernels ignore it.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose. On a GPU,
            `None` warns once if the step does not fit.

    Returns:
        The last carry and the stacked outputs, as `lax.scan` gives them.
    """
    check_path(None, implementation)
    return run_loop(functools.partial(lax.scan, f, init, xs, length, reverse, unroll, _split_transpose), implementation)


def run_loop[R](call: Callable[[], R], implementation: Implementation) -> R:
    """Runs a pure function that makes one `lax.scan`, as if that were `scan`."""
    if reason := dispatch.scan_preferred(dispatch.gpus_of(None), None, implementation):
        with jax.named_scope(dispatch.Scan(True, False, reason).scope):
            return call()
    return _rewritten(call, Rewriter(implementation, nested=False))


def fuse_loops[R](call: Callable[[], R], implementation: Implementation) -> R:
    """Runs a pure function as under `fuse`, though it need not have a recurrent loop."""
    return _rewritten(call, Rewriter(implementation, nested=True))


def fuse[**P, R](function: Callable[P, R], implementation: Implementation = None) -> Callable[P, R]:
    """The same function, with `jax_lstm.scan` for each recurrent `lax.scan` that it makes.

    It finds them inside `jit`, `checkpoint`, `cond` and other loops too. Other loops are left as they are. Put it
    inside `grad`, as in `grad(fuse(loss))`.

    Args:
        function: A function that `jax.jit` could trace. Its arguments and results may be anything.
        implementation: As for `scan`. With `"mosaic"`, a function without any recurrent loop is an error too.
    """
    check_path(None, implementation)
    if not callable(function):
        raise TypeError(f"fuse takes a function, such as a module's apply, got {type(function).__name__}.")

    @functools.wraps(function, updated=())
    def fused(*args: P.args, **kwargs: P.kwargs) -> R:
        rewriter = Rewriter(implementation, nested=True)
        results = _rewritten(lambda: function(*args, **kwargs), rewriter)
        if implementation == "mosaic" and not rewriter.found:
            raise cannot_run("the function has no lax.scan that multiplies a state by a fixed matrix")
        return results

    return fused


def trace[R](call: Callable[[], R]) -> tuple[Any, Callable[[Sequence[Any]], R]]:
    """The jaxpr of a call, and how to make its result from that jaxpr's outputs. What is not traced passes by."""
    leaves, trees = list[Any](), []

    def traced() -> list[Any]:
        flat, tree = jax.tree.flatten(call())
        leaves.extend(None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in flat)
        trees.append(tree)
        return [leaf for leaf in flat if isinstance(leaf, jax.core.Tracer)]

    def result(outputs: Sequence[Any]) -> R:
        rest = iter(outputs)
        return jax.tree.unflatten(trees[0], (next(rest) if leaf is None else leaf for leaf in leaves))

    with jax.disable_jit(False):  # or `lax.scan` would be a Python loop
        return jax.make_jaxpr(traced)(), result


def _rewritten[R](call: Callable[[], R], rewriter: Rewriter) -> R:
    jaxpr, result = trace(call)
    return result(list(map(_as_array, rewriter.evaluate(jaxpr))))


def _as_array(output: Any) -> jax.Array:
    """A jaxpr's constants and literals are NumPy's."""
    return output if isinstance(output, jax.Array) else jax.numpy.asarray(output)
