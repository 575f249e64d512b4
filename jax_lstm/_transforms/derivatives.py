"""A layer's derivatives: the backward kernels for a gradient, and the scan for forward mode and higher orders."""

import functools
from collections.abc import Callable

import jax
from jax.custom_derivatives import SymbolicZero, zero_from_primal
from jaxtyping import Array

from jax_lstm._core.refusals import leave_kernels
from jax_lstm._transforms import passes
from jax_lstm._transforms.axes import Arrays
from jax_lstm._transforms.bits import from_bits, to_bits
from jax_lstm._transforms.fallback import scan_backward, scan_forward
from jax_lstm._transforms.launch import Handover, Inputs, Launch, Outputs, Tape
from jax_lstm._transforms.linear import linear_call
from pallas_kernels import Arguments

type Residuals = tuple[Arguments, Tape]

_REVERSE_ONLY = "the kernels have first derivatives in reverse mode only, and this call needs"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def differentiable(launch: Launch, inputs: Inputs) -> tuple[Outputs, Handover]:
    return passes.forward(launch, inputs, save=False)[:2]


@functools.partial(differentiable.defjvp, symbolic_zeros=True)
def _jvp(launch: Launch, primals: tuple[Inputs], tangents: tuple[Inputs]) -> Arrays:
    """Reverse mode transposes the tangents' linear map, and only forward mode evaluates it."""
    (inputs,), (leaves, tree) = primals, jax.tree.flatten(tangents[0].arguments)
    moving = [index for index, tangent in enumerate(leaves) if not isinstance(tangent, SymbolicZero)]

    def by_scan(arguments: Arguments, tangents: list[Array]) -> tuple[Outputs, Outputs]:
        given = dict(zip(moving, tangents, strict=True))
        every = [given.get(index, zero) for index, zero in enumerate(jax.tree.leaves(zero_from_primal(arguments)))]
        return jax.jvp(functools.partial(scan_forward, launch), (arguments,), (jax.tree.unflatten(tree, every),))

    def apply(residuals: Residuals, tangents: list[Array]) -> Outputs:
        leave_kernels(launch.portable, f"{_REVERSE_ONLY} forward-mode ones", TypeError)
        return by_scan(residuals[0], tangents)[1]

    def transpose(residuals: Residuals, cotangents: Outputs) -> list[Array]:
        gradients = jax.tree.leaves(_backward(launch, residuals, cotangents))  # the masks, which have none, come last
        return [gradients[index] for index in moving]

    vectors = [leaves[index] for index in moving]
    if launch.single_step:
        return tuple((each, None) for each in by_scan(inputs.arguments, vectors))
    outputs, handover, tape = _forward(launch, inputs)
    moved = linear_call(apply, transpose, (inputs.arguments, tape), vectors, like=outputs)
    return (outputs, handover), (moved, zero_from_primal(handover))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _forward(launch: Launch, inputs: Inputs) -> tuple[Outputs, Handover, Tape]:
    outputs, handover, tape = passes.forward(launch, inputs, save=True)
    return outputs, handover, to_bits(tape)


@_forward.defjvp
def _forward_jvp(launch: Launch, primals: tuple[Inputs], tangents: tuple[Inputs]) -> Arrays:
    outputs, *bits = _forward(launch, *primals)
    moved = _second(launch, scan_forward, primals[0].arguments, tangents[0].arguments)
    return (outputs, *bits), (moved, *zero_from_primal(bits))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _backward(launch: Launch, residuals: Residuals, cotangents: Outputs) -> Arguments:
    arguments, tape = residuals
    return passes.backward(launch, arguments, from_bits(tape), cotangents)


@_backward.defjvp
def _backward_jvp(launch: Launch, primals: tuple[Residuals, Outputs], tangents: tuple[Residuals, Outputs]) -> Arrays:
    """The scan starts from the inputs, so it accounts for the tape's dependence on them."""
    read = [(residuals[0], cotangents) for residuals, cotangents in (primals, tangents)]
    return _backward(launch, *primals), _second(launch, scan_backward, *read)


def _second(launch: Launch, scan: Callable[[Launch, Arrays], Arrays], primals: Arrays, tangents: Arrays) -> Arrays:
    leave_kernels(launch.portable, f"{_REVERSE_ONLY} second derivatives", NotImplementedError)
    return jax.jvp(functools.partial(scan, launch), (primals,), (tangents,))[1]
