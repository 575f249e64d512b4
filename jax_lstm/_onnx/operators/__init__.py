"""ONNX's operators on `jax.numpy` and `lax`. `registry` says how one is declared, and `operation` runs one."""

from jax_lstm._onnx.operators import (  # noqa: F401
    convolution,
    elementwise,
    fused,
    indexing,
    normalization,
    products,
    quantization,
    reductions,
    resize,
    rnn,
    sequences,
    shapes,
    signal,
)
