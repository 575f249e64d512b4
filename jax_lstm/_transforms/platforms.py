"""Where a traced call will run is known only when it is lowered."""

import functools
from collections.abc import Callable
from typing import NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla
from jaxtyping import Array, Shaped

from jax_lstm._core.refusals import cannot_run
from jax_lstm._transforms.launch import Launch


def by_platform[T](launch: Launch, kernels: Callable[[], T], elsewhere: Callable[[], T]) -> T:
    """`kernels()`, or for a portable launch `elsewhere()` if the call is compiled for another device."""
    return jax.lax.platform_dependent(cuda=kernels, default=elsewhere) if launch.portable else kernels()


def on_gpu(array: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """The identity on a GPU. It refuses any other device, with a remedy."""
    return _on_gpu.bind(array)


def _refuse(*_: object) -> NoReturn:
    raise cannot_run("it is compiled for a device that is no NVIDIA GPU")


_on_gpu = Primitive("on_gpu")
_on_gpu.def_impl(functools.partial(xla.apply_primitive, _on_gpu))
_on_gpu.def_abstract_eval(lambda array: array)
mlir.register_lowering(_on_gpu, _refuse)
mlir.register_lowering(_on_gpu, lambda _, array: [array], platform="cuda")
