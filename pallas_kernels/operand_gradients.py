"""The gradients of a cell's operands, from what a backward recurrence gave for each unit."""

import jax.numpy as jnp

from pallas_kernels.cell import Operands
from pallas_kernels.layer import Layer


def add_up(layer: Layer, operands: Operands, moving: Operands[list[int]], by_unit: Operands, parts: int) -> Operands:
    """Sums over all that an operand does not vary with. Those not `moving` get zeros."""
    adders = Operands(
        lambda each: each.reshape(layer.ensemble, layer.directions, parts, -1, layer.hidden).sum(3).swapaxes(1, 2),
        lambda each: each.reshape(layer.carry_shape),
        lambda each: each.sum(axis=1).reshape(layer.sequence_shape),
        lambda each: each.reshape(*layer.sequence_shape, -1),
    )
    gradients = [list(map(jnp.zeros_like, kind)) for kind in operands]
    gradients[0] = [jnp.repeat(zeros[:, None], parts, 1) for zeros in gradients[0]]
    for kind, add, numbers, sums in zip(gradients, adders, moving, by_unit, strict=True):
        for number, each in zip(numbers, sums, strict=True):
            kind[number] = add(each)
    return Operands(*map(tuple, gradients))
