"""Keras 3's recurrent layers on the kernels."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope

import pallas_kernels
from jax_lstm._compiler.functions import run_loop
from jax_lstm._core import dispatch
from jax_lstm._core.arguments import Implementation, check_path
from jax_lstm._core.refusals import cannot_run

__all__ = ["fuse"]

_KERAS_CELLS = keras.layers.LSTMCell, keras.layers.GRUCell, keras.layers.SimpleRNNCell


def fuse[Model: keras.Layer](model: Model, implementation: Implementation = None) -> Model:
    """Moves a model's recurrent layers onto the GPU kernels, in place, and returns the model.

    It finds each `keras.layers.RNN`, such as an `LSTM`, also inside `Bidirectional` and nested models. Only how their
    loops run changes. Saved files, clones and copies are plain Keras, so fuse those again.

    Args:
        model: A Keras 3 model or layer, on the JAX backend. If it makes its layers in `build`, build it first.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose. On a GPU,
            `None` warns once if a cell does not fit. With `"mosaic"`, a model without a recurrent layer is an error.
    """
    check_path(None, implementation)
    if not isinstance(model, keras.Layer):
        raise TypeError(f"keras.fuse takes a Keras 3 model or layer, got {type(model).__name__}.")
    if (backend := keras.config.backend()) != "jax":
        raise ValueError(f"Keras runs on {backend}, and the kernels need JAX. Set KERAS_BACKEND=jax at the start.")
    layers = model._flatten_layers()
    recurrent = [layer for layer in layers if isinstance(layer, keras.layers.RNN)]
    if not recurrent and not model.built:
        raise ValueError(f"{model.name} is not built, and has no recurrent layer yet. Build or call it, then fuse it.")
    if not recurrent and implementation == "mosaic":
        raise cannot_run(f"{model.name} has no recurrent layer")

    for layer in recurrent:
        # An attribute of the object, unlike a subclass, is in no config, and so in no saved file. Nor is `use_cudnn`.
        layer.inner_loop = functools.partial(_inner_loop, layer, implementation)
        if hasattr(layer, "use_cudnn") and (implementation or not _gpu_lacks_kernels()):
            layer.use_cudnn = False  # which `Bidirectional` reads too, before it bypasses its layers
    for layer in layers:
        if isinstance(layer, keras.Model):  # It keeps what it has compiled.
            layer.train_function = layer.test_function = layer.predict_function = None
    return model


def _gpu_lacks_kernels() -> bool:
    """There, cuDNN is faster than what we could put in its place."""
    gpus = dispatch.gpus_of(None)
    return bool(gpus) and isinstance(pallas_kernels.device.read(gpus), str)


def _inner_loop(
    layer: Any, implementation: Implementation, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """The layer's own, with `jax_lstm.scan` for its `lax.scan`."""
    call = functools.partial(type(layer).inner_loop, layer, sequences, initial_state, mask, training)
    if in_symbolic_scope():  # Keras only wants the shapes, and may have made some up.
        return call()
    # Unrolled, Keras gives masked steps other outputs, and lets a cell change its variables between steps.
    if layer.unroll and (mask is not None or type(layer.cell) not in _KERAS_CELLS):
        reason = f"{layer.name} has unroll=True, and so no loop. Make it with unroll=False"
        dispatch.refuse(reason, sequences, implementation)
        return call()
    # Keras opens this scope around its scan. Its end initializes new variables, which must not happen in our trace.
    with contextlib.nullcontext() if in_stateless_scope() else keras.StatelessScope(), _as_loop(layer):
        return run_loop(call, implementation)


@contextlib.contextmanager
def _as_loop(layer: Any) -> Iterator[None]:
    """`unroll` is part of the layer's config, so it has to be put back."""
    unroll, layer.unroll = layer.unroll, False
    try:
        yield
    finally:
        layer.unroll = unroll
