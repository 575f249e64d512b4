"""linen and NNX behind one interface, for comparing our `RNN` with Flax's."""

import functools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_lstm

KEY = jax.random.key(0)
# Biases that are not zero, and no QR decomposition to compile.
INITS = {name: nn.initializers.normal(0.4) for name in ("kernel_init", "recurrent_kernel_init", "bias_init")}


class Linen:
    """`params` is the same for Flax's `RNN` and for ours."""

    flax, ours = nn, jax_lstm.linen

    @staticmethod
    def cell(kind, width=5, hidden=4, **options):
        return (getattr(nn, kind) if isinstance(kind, str) else kind)(hidden, **INITS | options)

    @staticmethod
    def init(module, x):
        rng = np.random.default_rng(0)  # JAX's random numbers are slow to compile.
        return jax.tree.map(lambda a: rng.normal(0, 0.4, a.shape).astype(a.dtype), jax.eval_shape(module.init, KEY, x))

    @staticmethod
    def apply(module, params, x, **arguments):
        return module.apply(params, x, **arguments)


class NNX:
    flax, ours = nnx, jax_lstm.nnx

    @staticmethod
    def cell(kind, width=5, hidden=4, **options):
        with warnings.catch_warnings(action="ignore"):  # Flax would rather not have `carry_init` here.
            cls = getattr(nnx, kind) if isinstance(kind, str) else kind
            return cls(width, hidden, rngs=nnx.Rngs(0), **INITS | options)

    @staticmethod
    def init(module, x):
        return nnx.state(module, nnx.Param)

    @staticmethod
    def apply(module, params, x, **arguments):
        graph, _, rest = nnx.split(module, nnx.Param, ...)
        return nnx.merge(graph, params, rest, copy=True)(x, **arguments)


both = pytest.mark.parametrize("library", [Linen, NNX])


def run(library, module, params, x, **arguments):
    return jax.jit(functools.partial(library.apply, module, **arguments))(params, x)


def with_gradients(library, module, params, x, carry, **arguments):
    """The carry and the outputs, and the gradients of a sum over both."""

    def loss(params, x, carry):
        outputs = library.apply(module, params, x, initial_carry=carry, return_carry=True, **arguments)
        return sum(jnp.sin(array + 1).sum() for array in jax.tree.leaves(outputs)), outputs

    return jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(params, x, carry)
