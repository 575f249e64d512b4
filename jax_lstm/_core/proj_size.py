"""A projected LSTM as a plain one on the kernels.

Its h is `proj @ u`, where u is what a plain LSTM calls h. So u follows a plain LSTM with the recurrent weights
`r @ proj`, and one product after the loop gives the output.

A mask on h cannot be folded like that. The projection is then a second round of the step.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jax_lstm._core.cells import Units
from jax_lstm._transforms import Launch, align, fused_layer
from jax_lstm._transforms.launch import Outputs
from pallas_kernels import Arguments, Cell, Gate, Operands, Rounds, Weights, scaling

# As exponents of two.
_HARMLESS_SPREAD = 8
_MOST_SHRINKING = 20  # past it, float16 would drop bits of an ordinary unit


@functools.partial(jax.jit, static_argnames="launch")
def projected_layer(arguments: Arguments, proj: Float[Array, "directions h hidden"], *, launch: Launch) -> Outputs:
    """`fused_layer` for a layer that has a `proj`."""
    product = functools.partial(jnp.einsum, precision="highest" if launch.options.highest else None)
    weights, carry, operands, proj = jax.tree.map(lambda array: array.astype(jnp.float32), (*arguments[1:4], proj))
    arguments = arguments._replace(weights=weights, carry=carry, operands=operands)
    (x, weights, carry, operands, lengths, resets), proj = align(
        (launch.argument_axes, None), launch.groups, (arguments, proj)
    )

    folded = product("dgp,dph->dgh", weights.r, proj)
    gains = _gains(*jax.lax.stop_gradient((proj, folded)))
    folded, proj = (each * scaling.invert(gains)[:, None] for each in (folded, proj))
    plain, operands = weights._replace(r=folded), operands._replace(unit=(*operands.unit, gains))
    if carry is not None:
        # No u need give the initial h, so it enters as further features of the input, with r as their weights.
        x = jnp.concatenate([x.astype(jnp.float32), *_at_first_steps(carry[1], x, lengths, resets, launch)], -1)
        directions = jnp.arange(len(proj))[:, None, None]
        own = [jnp.where(directions == direction, weights.r, 0) for direction in range(len(proj))]
        plain = plain._replace(w=jnp.concatenate([weights.w, *own], -1))

    start = None if carry is None else (carry[0], jnp.zeros_like(carry[0]))
    options = dataclasses.replace(launch.options, cell=_with_gains(launch.options.cell))
    plain_launch = dataclasses.replace(launch, options=options, out_dtype=jnp.dtype(jnp.float32))
    ((c, u), (us,)), _ = fused_layer(Arguments(x, plain, start, operands, lengths, resets), launch=plain_launch)

    h = product("dbh,dph->dbp", u, proj)
    y = jax.lax.collapse(product("abdh,dph->abdp", us.reshape(*us.shape[:2], len(proj), -1), proj), 2)
    if lengths is not None:  # The padding is zero already. This keeps its cotangents out of the gradient of proj.
        h = jnp.where(lengths[None, :, None] == 0, 0 if carry is None else carry[1], h)
        time = jax.lax.broadcasted_iota(jnp.int32, (*y.shape[:2], 1), 1 - launch.row_axis)
        y = jnp.where(time < jnp.expand_dims(lengths, (1 - launch.row_axis, 2)), y, 0)
    return (c, h), (y.astype(launch.out_dtype),)


def _gains(
    proj: Float[Array, "directions h hidden"], folded: Float[Array, "directions rows hidden"]
) -> Float[Array, "directions hidden"]:
    """Powers of two that shrink the units whose columns are far below the largest. They are one in most layers.

    A large column may make up for a tiny unit. The gradient of r then needs that unit, which float16 would drop.
    """
    exponents = scaling.exponent(jnp.abs(proj).max(axis=1))
    below = exponents - exponents.max(axis=1, keepdims=True) + _HARMLESS_SPREAD
    # Where the folded weights are large too, the units that they read must be tiny, or every gate would saturate.
    most = _MOST_SHRINKING + jnp.clip(scaling.exponent(jnp.abs(folded).max()), 0, 100)
    return scaling.power_of_two(jnp.clip(below, -most, 0))


@functools.cache
def _with_gains(lstm: Cell) -> Cell:
    """Its h is u times a unit's last operand."""

    def step(gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list[Units]:
        c, u = lstm.step(gates, states, operands._replace(unit=operands.unit[:-1]))
        return [c, u * jax.lax.stop_gradient(operands.unit[-1])]

    return dataclasses.replace(lstm, step=step, operands=lstm.operands._replace(unit=lstm.operands.unit + 1))


@functools.cache
def in_rounds(lstm: Cell) -> Cell:
    """The projection is a last gate, which is the new h."""
    count = len(lstm.gates)

    def step(gates: Sequence[Units], states: Sequence[Units], operands: Operands[Sequence[Units]]) -> list[Units]:
        c, u = lstm.step(gates[:count], states, operands)
        return [c, gates[count], states[-1], u]

    rounds = Rounds(products=(*((gate, 2) for gate in range(count)), (count, 3)))
    return dataclasses.replace(lstm, step=step, gates=(*lstm.gates, Gate(input=False)), rounds=rounds)


def padded(arguments: Arguments, proj: Float[Array, "directions h hidden"]) -> Arguments:
    """Those of a cell `in_rounds`, whose h is filled up with zeros."""
    (w, r, biases, _), carry = arguments.weights, arguments.carry

    def pad(array: Array) -> Array:
        return jnp.pad(array, ((0, 0), (0, 0), (0, proj.shape[2] - proj.shape[1])))

    weights = Weights(w, jnp.concatenate([pad(r), pad(proj.mT).mT], axis=1), (*biases, jnp.zeros_like(proj[:, 0])))
    return arguments._replace(weights=weights, carry=carry and (carry[0], pad(carry[1])))


def _at_first_steps(
    h: Float[Array, "directions batch h"],
    x: Float[Array, "_ _ input"],
    seq_lengths: Int[Array, " batch"] | None,
    resets: Bool[Array, "_ _"] | None,
    launch: Launch,
) -> list[Float[Array, "_ _ h"]]:
    """For each direction, its initial h at the step that reads it, and zeros at all others."""
    time_axis = 1 - launch.row_axis
    time = jnp.expand_dims(jnp.arange(x.shape[time_axis], dtype=jnp.int32), launch.row_axis)
    last = x.shape[time_axis] - 1 if seq_lengths is None else jnp.expand_dims(seq_lengths, time_axis) - 1
    reads = {True: time == last, False: time == 0 if resets is None else (time == 0) & ~resets}
    return [
        jnp.where(reads[reverse][..., None], jnp.expand_dims(state, time_axis), 0)
        for state, reverse in zip(h, launch.options.reverse, strict=True)
    ]
