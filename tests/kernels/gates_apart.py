"""A user's cell with arrays for each gate, and inputs at which one gate's gradients are far below the other's."""

import jax
import jax.numpy as jnp
import numpy as np

import jax_lstm
from reference import random_array, relative_error

STEPS, BATCH, FEATURES, HIDDEN = 5, 3, 4, 10


def problem():
    shapes = {"w": (FEATURES, HIDDEN), "r": (HIDDEN, HIDDEN), "b": (HIDDEN,)}
    shapes = {f"{name}_{gate}": shape for name, shape in shapes.items() for gate in "fn"}
    shapes |= {"h": (BATCH, HIDDEN), "x": (STEPS, BATCH, FEATURES), "dy": (STEPS, BATCH, HIDDEN)}
    return {name: random_array(*shape, seed=seed) / 2 for seed, (name, shape) in enumerate(shapes.items())}


def gradients(p, implementation="mosaic"):
    def loss(p):
        def step(h, x):
            f = jax.nn.sigmoid(x @ p["w_f"] + h @ p["r_f"] + p["b_f"])
            h = jnp.tanh(x @ p["w_n"] + p["b_n"] + f * (h @ p["r_n"]))
            return h, h

        return jnp.vdot(jax_lstm.scan(step, p["h"], p["x"], implementation=implementation)[1], p["dy"])

    return jax.grad(loss)(p)


def breaches(p, actual):
    """The arrays that are within neither 3e-3 of float64 nor five times the error of weights in TF32."""
    rounded = p | {name: jax.lax.reduce_precision(p[name], 8, 10) for name in ("w_f", "w_n", "r_f", "r_n")}
    with jax.enable_x64():
        want, tf32 = (gradients(jax.tree.map(np.float64, each), "xla") for each in (p, rounded))
    errors = {name: [relative_error(each[name], want[name]) for each in (actual, tf32)] for name in p}
    return {name: (ours, theirs) for name, (ours, theirs) in errors.items() if not ours < max(3e-3, 5 * theirs)}


def ordinary(p):
    pass


def shut_by_its_bias(p):
    p["b_f"][...] = -35


def shut_wherever_there_is_an_input(p):
    p["x"][..., 0], p["w_f"][0] = 1, p["w_f"][0] - 35
    p["x"][::2] = 0


def shut_at_the_first_step(p):
    """Only the first state's gradient is tiny."""
    p["x"][..., 0], p["w_f"][0] = 0, p["w_f"][0] - 35
    p["x"][0, :, 0] = 1


def shut_by_exact_products(p):
    p["x"][..., 0], p["w_f"][0] = 1, p["w_f"][0] - 28
    p["x"][...], p["w_f"][...] = (jax.lax.reduce_precision(p[name], 8, 10) for name in ("x", "w_f"))


def a_saturated_tanh(p):
    """Its slope is 1e-3 or less in every unit."""
    p["b_n"][...], p["w_n"][...], p["r_n"][...] = 4.5, p["w_n"] / 4, p["r_n"] / 16


def saturated_by_a_missing_value(p):
    """The other gate has no weight for it, and so a huge gradient."""
    p["x"][2, 1, 0], p["w_n"][0], p["w_f"][0] = 1e20, 0, abs(p["w_f"][0])


def without_a_slope_in_the_sequence_that_counts_most(p):
    """That has a first state of zeros, and a cotangent at its first step alone."""
    p["h"][0], p["dy"][1:, 0] = 0, 0
    p["dy"][0, 0] *= 1e15


CHANGES = [ordinary, shut_by_its_bias, shut_wherever_there_is_an_input, shut_at_the_first_step]
CHANGES += [shut_by_exact_products, a_saturated_tanh]
CHANGES += [saturated_by_a_missing_value, without_a_slope_in_the_sequence_that_counts_most]
