"""Our layers as Flax NNX modules."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from flax import nnx
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jax_lstm._core.arguments import Flags, Implementation, Lengths, Precision
from jax_lstm._core.call import prepare
from jax_lstm._core.config import Config, GRUConfig, LSTMConfig
from jax_lstm._core.regularizers import Regularizers
from jax_lstm._core.weights import GRUWeights, LayerWeights, LSTMWeights, Weights, check_weights, make_weights
from jax_lstm._flax import modules
from jax_lstm._flax.rnn.nnx import RNN
from jax_lstm._onnx.api import load_onnx
from jax_lstm._onnx.listing import OnnxSource

__all__ = ["GRU", "LSTM", "RNN"]


class _Layer(nnx.Module):
    """One layer's parameters, under the names that they have in `LayerWeights`."""

    def __init__(self, params: modules.LayerParams) -> None:
        self.names = tuple(sorted(params))
        for name, array in params.items():
            setattr(self, name, nnx.Param(array))


class _Stack(nnx.Module):
    """What the modules of all cells share."""

    _config_class: ClassVar[type[Config]]
    _weights_class: ClassVar[type[Weights]]

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        num_layers: int = 1,
        bidirectional: bool = False,
        *,
        precision: Precision = None,
        implementation: Implementation = None,
        time_major: bool | None = None,
        return_carry: bool = False,
        dropout_rate: float = 0.0,
        recurrent_dropout_rate: float = 0.0,
        zoneout_rate: float = 0.0,
        deterministic: bool = False,
        kernel_init: Initializer = modules.KERNEL_INIT,
        recurrent_kernel_init: Initializer = modules.RECURRENT_KERNEL_INIT,
        bias_init: Initializer = modules.BIAS_INIT,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike | None = None,
        rngs: nnx.Rngs | None = None,
        proj_size: int | None = None,
        forget_bias: float = 0.0,
        _config: Config | None = None,
        _layers: Sequence[LayerWeights] | None = None,
    ) -> None:
        rates = {"recurrent_dropout_rate": recurrent_dropout_rate, "zoneout_rate": zoneout_rate}
        modules.check_options(precision, implementation, dropout_rate, num_layers, dtype, param_dtype, **rates)
        modules.check_forget_bias(forget_bias, has_weights=_layers is not None)
        if forget_bias and self._config_class is not LSTMConfig:
            raise TypeError("forget_bias is an option of LSTM. A GRU has no forget gate.")
        if proj_size and (_config or not hasattr(self._config_class, "proj_size")):
            raise TypeError("proj_size is an option of LSTM(in_features, hidden_features), or a field of LSTMConfig.")
        sizes = in_features, hidden_features, num_layers, bidirectional
        fields: dict[str, Any] = {"proj_size": proj_size} if proj_size else {}
        config = _config or modules.plain_config(self._config_class, *sizes, **fields)
        self.config = modules.with_layout(config, time_major)
        self.precision = precision
        self.implementation = implementation
        self.time_major = self.config.time_major
        self.return_carry = return_carry
        self.dtype = dtype
        self.param_dtype = param_dtype
        self.recurrent_dropout_rate = recurrent_dropout_rate
        self.zoneout_rate = zoneout_rate
        # Without dropout there is no RNG state, and a checkpoint holds the layers alone.
        is_random = dropout_rate or any(rates.values())
        self.dropout = nnx.Dropout(dropout_rate, deterministic=deterministic, rngs=rngs if is_random else None)

        initializers = kernel_init, recurrent_kernel_init, bias_init
        for index in range(num_layers):
            if _layers is not None:
                params = modules.packed_params(_layers[index], precision, param_dtype)
            elif rngs is not None:
                params = modules.fresh_params(rngs.params(), self.config, index, initializers, param_dtype, forget_bias)
            else:
                raise TypeError("Fresh weights need random numbers: pass rngs=nnx.Rngs(seed).")
            setattr(self, modules.layer_name(index), _Layer(params))

    @classmethod
    def from_config(cls, config: Config, **options: Any) -> Self:
        """A module of this config with fresh weights, to train or to restore a checkpoint into."""
        modules.check_config(config, cls._config_class)
        return cls(config.input_size, *modules.sizes(config), _config=config, **options)

    @classmethod
    def from_weights(cls, weights: Weights, **options: Any) -> Self:
        """A module that holds these weights, with `w` and `r` rounded to TF32 at the default precision."""
        check_weights(weights, cls._weights_class)
        return cls.from_config(weights.config, _layers=weights.layers, **options)

    @classmethod
    def from_onnx(cls, path_or_model_proto: OnnxSource, node: str | None = None, **options: Any) -> Self:
        """`from_weights` of what `load_onnx` reads."""
        return cls.from_weights(load_onnx(path_or_model_proto, node, cls._config_class.cell), **options)

    def __call__(
        self,
        x: Float[ArrayLike, "batch time input"],
        *,
        initial_carry: Any = None,
        seq_lengths: Lengths | None = None,
        resets: Flags | None = None,
        return_carry: bool | None = None,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        mask: Flags | None = None,
    ) -> Any:
        """Returns `y`, or `(carry, y)` with `return_carry`. The arrays are those of `jax_lstm.lstm` or `gru`.

        `deterministic` and `rngs` override the module's own for this call's dropout.
        """

        def dropout(y: Array) -> Array:
            return self.dropout(y, deterministic=deterministic, rngs=rngs)

        def next_key() -> PRNGKeyArray:
            source: Any = self.dropout.rngs if rngs is None else rngs
            if source is None:
                raise ValueError("Dropout and zoneout need random numbers: pass rngs, or deterministic=True.")
            return source.dropout() if isinstance(source, nnx.Rngs) else source()

        x = modules.module_input(x, self.dtype, self.time_major)
        trains = not (self.dropout.deterministic if deterministic is None else deterministic)
        regularizers = Regularizers(self.recurrent_dropout_rate, self.zoneout_rate, next_key if trains else None)
        options = self.time_major, self.precision, self.implementation, mask, regularizers
        call = prepare(self._weights(), x, initial_carry, seq_lengths, resets, *options)
        carry, y = call.run(dropout if self.dropout.rate and trains else None)
        return (carry, y) if (self.return_carry if return_carry is None else return_carry) else y

    def initialize_carry(self, input_shape: Sequence[int], rngs: nnx.Rngs | None = None) -> Any:
        """The default carry for an input of `input_shape`, or for `(batch, features)`. `rngs` is unused."""
        config = modules.with_layout(self.config, self.time_major)
        return modules.initial_carry(config, input_shape, self.dtype or self.param_dtype)

    def to_weights(self) -> Any:
        """The current parameters, with the config."""
        modules.check_no_zoneout(self.zoneout_rate)
        return self._weights()

    # A call uses this private twin: `nnx.tabulate` prints what public methods return, and fails on a dataclass.
    def _weights(self) -> Any:
        layers = (getattr(self, modules.layer_name(index)) for index in range(self.config.num_layers))
        arrays = ({name: getattr(layer, name)[...] for name in layer.names} for layer in layers)
        config = modules.with_layout(self.config, self.time_major)
        return make_weights(tuple(LayerWeights(**each) for each in arrays), config)


class LSTM(_Stack):
    """A stack of LSTM layers over whole sequences.

    >>> import jax.numpy as jnp, jax_lstm
    >>> from flax import nnx
    >>> layer = jax_lstm.nnx.LSTM(8, 16, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 8))).shape
    (4, 10, 32)

    Args:
        in_features: The input's width.
        hidden_features: The hidden size.
        num_layers: The number of layers.
        bidirectional: Whether each layer runs in both directions.
        precision: `"highest"` for float32-grade products. `None` follows `jax.default_matmul_precision`.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose.
        time_major: Whether time is the first axis of the input, `resets`, `mask` and the output. `None` follows the
            config, which for a fresh module is batch first.
        return_carry: Whether a call returns `(carry, y)` rather than `y`, unless it says otherwise.
        dropout_rate: Dropout between layers. `train()` and `eval()` turn it on and off.
        recurrent_dropout_rate: Dropout of the h that goes into the recurrent product, with one mask for each sequence.
        zoneout_rate: The chance that a state's element keeps its old value at a step. With dropout off, each keeps that
            share of it.
        deterministic: Whether dropout starts off.
        kernel_init: Draws one gate's `[input, hidden]` matrix, and the projection's `[hidden, proj_size]`.
        recurrent_kernel_init: Draws one gate's `[hidden, hidden]` matrix.
        bias_init: Draws one gate's `[hidden]` bias.
        dtype: What the input is cast to, and so the output's dtype. `None` leaves the input as it is.
        param_dtype: The parameters' dtype. `None` is float32, or float64 for imported float64 weights.
        rngs: The `params` stream draws fresh weights, and the `dropout` stream the masks.
        proj_size: The width that h, and so the output, is projected to at every step. `None` or 0 for none.
        forget_bias: Added to the forget gates' fresh biases. It is stored and trained with them.
    """

    _config_class = LSTMConfig
    _weights_class = LSTMWeights


class GRU(_Stack):
    """A stack of GRU layers over whole sequences.

    It takes `LSTM`'s options but `proj_size` and `forget_bias`, and its carry is h alone.

    >>> import jax.numpy as jnp, jax_lstm
    >>> from flax import nnx
    >>> layer = jax_lstm.nnx.GRU(8, 16, num_layers=2, bidirectional=True, rngs=nnx.Rngs(0))
    >>> layer(jnp.ones((4, 10, 8))).shape
    (4, 10, 32)
    """

    _config_class = GRUConfig
    _weights_class = GRUWeights
