"""A fast LSTM and GRU for JAX and Flax, on Pallas kernels for NVIDIA GPUs."""

import importlib as _importlib
import types as _types
import typing as _typing

from jax_lstm._compiler.explain import explain as explain
from jax_lstm._compiler.functions import fuse as fuse
from jax_lstm._compiler.functions import scan as scan
from jax_lstm._core.activations import Activation as Activation
from jax_lstm._core.config import GRUConfig as GRUConfig
from jax_lstm._core.config import LSTMConfig as LSTMConfig
from jax_lstm._core.functions import gru as gru
from jax_lstm._core.functions import lstm as lstm
from jax_lstm._core.weights import GRUWeights as GRUWeights
from jax_lstm._core.weights import LayerWeights as LayerWeights
from jax_lstm._core.weights import LSTMWeights as LSTMWeights
from jax_lstm._importers.flax import from_flax as from_flax
from jax_lstm._importers.keras import from_keras as from_keras
from jax_lstm._importers.torch import from_torch as from_torch
from jax_lstm._importers.torch import to_torch as to_torch
from jax_lstm._onnx.api import list_onnx as list_onnx
from jax_lstm._onnx.api import load_onnx as load_onnx
from jax_lstm._onnx.api import load_onnx_model as load_onnx_model
from jax_lstm._onnx.export.api import save_onnx_model as save_onnx_model
from jax_lstm._onnx.export.api import to_onnx as to_onnx
from jax_lstm._onnx.listing import OnnxStack as OnnxStack
from jax_lstm._onnx.recurrent import onnx_gru as onnx_gru
from jax_lstm._onnx.recurrent import onnx_lstm as onnx_lstm

if _typing.TYPE_CHECKING:
    from jax_lstm import keras as keras
    from jax_lstm import linen as linen
    from jax_lstm import nnx as nnx
else:

    def __getattr__(name: str) -> _types.ModuleType:
        """Imports these modules on first use, so that plain JAX programs load neither Flax nor Keras."""
        if name in ("keras", "linen", "nnx"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
