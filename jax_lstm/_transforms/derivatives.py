"""A layer's derivatives."""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
from jaxtyping import Array, Float

from jax_lstm._transforms import passes
from jax_lstm._transforms.axes import Arrays
from jax_lstm._transforms.launch import Inputs, Launch, Outputs, Tape

type Residuals = tuple[Inputs, Float[Array, "_ _ output"], Tape]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def differentiable(launch: Launch, inputs: Inputs) -> Outputs:
    return _without_derivative(functools.partial(passes.forward, launch, save=False), inputs)[0]


def _forward(launch: Launch, inputs: Inputs) -> tuple[Outputs, Residuals]:
    outputs, tape = _without_derivative(functools.partial(passes.forward, launch, save=True), inputs)
    return outputs, (inputs, outputs[1], tape)


def _backward(launch: Launch, residuals: Residuals, cotangents: Outputs) -> tuple[Inputs]:
    return (_without_derivative(lambda arguments: passes.backward(launch, *arguments), (*residuals, cotangents)),)


differentiable.defvjp(_forward, _backward)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _without_derivative(function: Callable[[Arrays], Arrays], arguments: Arrays) -> Arrays:
    return function(arguments)


@_without_derivative.defjvp
def _refuse_derivative(*_: object) -> NoReturn:
    raise NotImplementedError(
        "The kernels have first derivatives in reverse mode only. "
        'For forward mode or second derivatives, pass implementation="xla".'
    )
