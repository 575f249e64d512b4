"""Every operation that a step may use has JAX's value and slopes in a kernel, and machine code."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from assembler import assemble, needs_assembler
from interpreter import interpret
from jax import lax

from benchmarking.other_gpus import KNOWN
from pallas_kernels import Cell, Gate, ptx
from pallas_kernels.cell import OPERATIONS, derivative
from pallas_kernels.kernel import Kernel
from pallas_kernels.ptx import WARPGROUP

pytestmark = pytest.mark.smoke
PLAIN = "abs asinh atan cbrt ceil cos cosh erf erfc exp exp2 expm1 floor logistic neg sign sin sinh square tan tanh"


def of_a(function, inner=lambda a: a):
    return lambda a, b: function(inner(a))


def choosing(test):
    return lambda a, b: jnp.where(test(a, b), a, 2 * b)


def whole(a):
    return (3 * a).astype(jnp.int32)


# Both arguments lie within 2.5 of zero.
FUNCTIONS = {
    **{name: of_a(getattr(lax, name)) for name in PLAIN.split()},
    **{name: of_a(getattr(lax, name), lambda a: a / 3) for name in ("acos", "asin", "atanh")},
    **{name: of_a(getattr(jnp, name), lambda a: a + 4) for name in ("acosh", "log", "log1p", "log2", "sqrt")},
    **{name: getattr(lax, name) for name in ("add", "atan2", "div", "max", "min", "mul", "sub")},
    **{name: choosing(getattr(lax, name)) for name in ("eq", "ge", "gt", "le", "lt", "ne")},
    "and": choosing(lambda a, b: (a > 0) & (b > 0)),
    "or": choosing(lambda a, b: (a > 0) | (b > 0)),
    "xor": choosing(lambda a, b: (a > 0) ^ (b > 0)),
    "not": choosing(lambda a, b: ~(a > b)),
    "is_finite": choosing(lambda a, b: jnp.isfinite(a * 2e38)),
    "rsqrt": of_a(lax.rsqrt, lambda a: a + 4),
    "clamp": lambda a, b: lax.clamp(-abs(b), a, 1.25),
    "pow": lambda a, b: (a + 4) ** b,
    "pow of a negative number": lambda a, b: (a - 4) ** whole(b / 3),
    "integer_pow": lambda a, b: a**3 + (b + 4) ** -2 + lax.integer_pow(a, 0),
    "round to even": lambda a, b: jnp.round(a) * b,
    "round away from zero": lambda a, b: lax.round(a) * b,
    "select_n of three": lambda a, b: lax.select_n(abs(whole(a / 3)), a, b, a * b),
    "integers": lambda a, b: b * lax.div(jnp.sign(whole(a)) * whole(b) ** 2 - jnp.maximum(whole(a), 1), 3),
    "bits": lambda a, b: b * (~whole(a) & whole(b) | 1 ^ whole(a)),
    "flags as numbers": lambda a, b: a * (b > 0) + a.astype(bool) * b + (a > b).astype(jnp.int32),
    "reinterpret": lambda a, b: b * (a.view(jnp.int32) & -(1 << 21)).view(jnp.float32),
    "16 bits": lambda a, b: a.astype(jnp.float16).astype(jnp.float32) + b.astype(jnp.bfloat16),
    "a value that is used twice": lambda a, b: a * jnp.sin(a * b),
    **{f"nn.{name}": of_a(getattr(jax.nn, name)) for name in ("elu", "gelu", "relu", "silu", "softplus")},
}
CELLS = {
    name: Cell(lambda gates, *_, function=function: [function(*gates)], (Gate(),) * 2, states=1)
    for name, function in FUNCTIONS.items()
}


def arguments():
    """Some are equal, and some halfway between two integers."""
    a, b = np.random.default_rng(0).uniform(-2.4, 2.4, (2, WARPGROUP)).astype(np.float32)
    a[:4], b[4:8] = [-1.5, -0.5, 0.5, 1.5], a[4:8]
    return np.stack([a, b])


def on_the_kernels(pairs):
    """For each function, a row of its values and one of its slopes by each argument."""

    def kernel(pairs, out):
        thread, one = ptx.thread_index(), ptx.splat(1, jnp.float32)
        pair = [ptx.load(pairs, row, thread)[0] for row in range(2)]
        for number, cell in enumerate(CELLS.values()):
            gained, slopes = [*map(jnp.multiply, pair, cell.gains), None], derivative(cell)
            results = *cell.run(gained, True), *slopes.pull_back(slopes.residuals(gained, True), [one], True)[:2]
            for row, value in enumerate(results, 3 * number):
                ptx.store(out, row, thread, [value], None)

    out = jax.ShapeDtypeStruct((3 * len(CELLS), WARPGROUP), jnp.float32)
    return Kernel("operations", kernel, clusters=1)(pairs, out).reshape(len(CELLS), 3, -1)


def test_the_functions_use_every_operation_and_no_other():
    programs = (each for cell in CELLS.values() for each in (cell.program, derivative(cell).ahead))
    used = {operation.name for program in programs for operation in program.operations.values()}
    newer = {"log2", "one_minus_square", "polynomial"} if jax.__version_info__ < (0, 12, 1) else set()
    assert OPERATIONS - newer <= used <= OPERATIONS


@pytest.mark.parametrize("where", ["interpreter", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_values_and_slopes(where):
    def with_slopes(function, a, b):
        value, slopes = jax.value_and_grad(function, (0, 1))(a, b)
        return jnp.stack([value, *slopes])

    in_jax = jax.vmap(lambda *pair: [with_slopes(each, *pair) for each in FUNCTIONS.values()], out_axes=1)
    on_gpu = np.asarray(jax.jit(on_the_kernels)(arguments())) if where == "gpu" else None
    with jax.default_device(jax.devices("cpu")[0]):
        actual = interpret(on_the_kernels, arguments()) if on_gpu is None else on_gpu
        results = zip(FUNCTIONS, actual, jax.device_get(jax.jit(in_jax)(*arguments())), strict=True)
    close = functools.partial(np.allclose, rtol=1e-5, atol=1e-6)
    assert not [name for name, actual, expected in results if not close(actual, expected)]


@needs_assembler
@pytest.mark.slow
@pytest.mark.parametrize("card", ["A100", pytest.param("RTX5090", marks=pytest.mark.sweep)])
def test_they_assemble(card):
    assert [kernel.name for kernel in assemble(KNOWN[card], on_the_kernels, arguments())] == ["operations"]
