"""The public functions at sizes whose products get Hopper's paired tiles."""

import jax
import jax.numpy as jnp
import pytest
from calls import TF32, gradients
from tracing import kernels_of

from devices import card
from pallas_kernels.matmul.paired import PairedTiles
from reference import random_array, random_carry, random_weights, relative_error

pytestmark = pytest.mark.gpu
PRODUCTS = {"lstm_projection", "lstm_dx", "lstm_dw"}


def paired_products(function, *arguments):
    return PRODUCTS & {
        each.name for each in kernels_of(function, *arguments) if each.threads == 128 * PairedTiles.warpgroups
    }


@pytest.fixture(autouse=True)
def hopper():
    if not card().has_wgmma:
        pytest.skip("only Hopper has paired tiles")


def check(function, *arguments):
    """`function` takes a precision first. At "highest" it gets the other tiles."""
    default, highest = (jax.jit(jax.tree_util.Partial(function, precision)) for precision in (None, "highest"))
    assert paired_products(default, *arguments) == PRODUCTS and not paired_products(highest, *arguments)
    first = default(*arguments)
    assert relative_error(first, highest(*arguments)) < TF32
    for _ in range(20):
        assert jax.tree.all(jax.tree.map(jnp.array_equal, default(*arguments), first))


def problem(width, hidden, batch, steps, seed=0, **config):
    weights = random_weights(width, hidden, seed=seed, **config)
    x, dy = (random_array(batch, steps, size, seed=seed + size) for size in (width, weights.config.directions * hidden))
    return weights, x, (random_carry(weights.config, batch, seed=seed), dy)


@pytest.mark.parametrize(
    ("width", "hidden", "batch", "steps", "config"),
    [
        (1024, 1024, 128, 72, {}),
        (777, 1101, 131, 79, {}),
        (515, 333, 203, 71, {"direction": "bidirectional"}),
        (601, 250, 197, 113, {"cell": "gru"}),
    ],
    ids=["whole tiles", "unequal bands", "padded gates in both directions", "gru"],
)
def test_a_layer_and_its_gradients(width, hidden, batch, steps, config):
    lengths = jnp.arange(batch) * 7 % (steps + 1)
    check(
        lambda precision, *arguments: gradients(*arguments, seq_lengths=lengths, precision=precision),
        *problem(width, hidden, batch, steps, **config),
    )


def test_an_ensemble():
    members = [problem(530, 250, 131, 49, seed) for seed in range(3)]
    check(
        lambda precision, *arguments: jax.vmap(lambda *member: gradients(*member, precision=precision))(*arguments),
        *jax.tree.map(lambda *each: jnp.stack(each), *members),
    )
