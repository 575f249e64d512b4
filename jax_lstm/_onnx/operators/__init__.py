"""ONNX's operators on `jax.numpy` and `lax`. `registry` says how one is declared, and `operation` runs one."""

from jax_lstm._onnx.operators import (  # noqa: F401
    activations,
    convolution,
    elementwise,
    fused,
    grid_sample,
    indexing,
    normalization,
    pooling,
    products,
    quantization,
    quantized,
    reductions,
    resize,
    rnn,
    sampling,
    sequences,
    shapes,
    signal,
)
