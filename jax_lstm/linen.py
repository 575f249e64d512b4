"""Our layers as Flax linen modules."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray

from jax_lstm._core.arguments import Flags, Implementation, Lengths, Precision
from jax_lstm._core.call import Call, prepare
from jax_lstm._core.config import Config, GRUConfig, LSTMConfig
from jax_lstm._core.regularizers import NO_REGULARIZERS, Regularizers
from jax_lstm._core.weights import GRUWeights, LayerWeights, LSTMWeights, Weights, check_weights, make_weights
from jax_lstm._flax import modules
from jax_lstm._flax.rnn.linen import RNN
from jax_lstm._onnx.api import load_onnx
from jax_lstm._onnx.listing import OnnxSource

__all__ = ["GRU", "LSTM", "RNN"]


@dataclasses.dataclass(frozen=True, eq=False)
class _Source:
    """What a module was made from. It is no pytree and compares layers by identity: Flax never reads the arrays."""

    config: Config
    layers: tuple[LayerWeights, ...] | None = None

    def _key(self) -> tuple[Config, int]:
        return self.config, id(self.layers)

    def __hash__(self) -> int:
        return hash(self._key())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Source) and self._key() == other._key()


class _Stack(nn.Module):
    """What the modules of all cells share."""

    _config_class: ClassVar[type[Config]]
    _weights_class: ClassVar[type[Weights]]
    # The attributes that only this cell has, which are also fields of its config.
    _cell_options: ClassVar[tuple[str, ...]] = ()

    features: int
    num_layers: int = 1
    bidirectional: bool = False
    precision: Precision = None
    implementation: Implementation = None
    time_major: bool | None = None
    return_carry: bool = False
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    kernel_init: Initializer = modules.KERNEL_INIT
    recurrent_kernel_init: Initializer = modules.RECURRENT_KERNEL_INIT
    bias_init: Initializer = modules.BIAS_INIT
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike | None = None
    recurrent_dropout_rate: float = dataclasses.field(default=0.0, kw_only=True)
    zoneout_rate: float = dataclasses.field(default=0.0, kw_only=True)
    _source: _Source | None = dataclasses.field(default=None, repr=False)

    def __post_init__(self) -> None:
        modules.check_options(
            self.precision,
            self.implementation,
            self.dropout_rate,
            self.num_layers,
            self.dtype,
            self.param_dtype,
            recurrent_dropout_rate=self.recurrent_dropout_rate,
            zoneout_rate=self.zoneout_rate,
        )
        modules.check_forget_bias(self._forget_bias(), has_weights=bool(self._source and self._source.layers))
        given, fixed = self._sizes(self._plain_config(input_size=1)), self._sizes(self._config(input_size=1))
        if given != fixed:
            raise ValueError(f"The config fixes {fixed}, got {given}.")
        super().__post_init__()

    @classmethod
    def from_config(cls, config: Config, **options: Any) -> Self:
        """A module of this config with fresh weights, to train or to apply to a restored checkpoint."""
        modules.check_config(config, cls._config_class)
        return cls(**cls._sizes(config), _source=_Source(config), **options)

    @classmethod
    def from_weights(cls, weights: Weights, **options: Any) -> Self:
        """A module whose `init` returns these weights, with `w` and `r` rounded to TF32 at the default precision."""
        check_weights(weights, cls._weights_class)
        return cls(**cls._sizes(weights.config), _source=_Source(weights.config, weights.layers), **options)

    @classmethod
    def from_onnx(cls, path_or_model_proto: OnnxSource, node: str | None = None, **options: Any) -> Self:
        """`from_weights` of what `load_onnx` reads."""
        return cls.from_weights(load_onnx(path_or_model_proto, node, cls._config_class.cell), **options)

    @nn.compact
    def __call__(
        self,
        x: Float[ArrayLike, "batch time input"],
        *,
        initial_carry: Any = None,
        seq_lengths: Lengths | None = None,
        resets: Flags | None = None,
        return_carry: bool | None = None,
        deterministic: bool | None = None,
        mask: Flags | None = None,
    ) -> Any:
        """Returns `y`, or `(carry, y)` with `return_carry`. The arrays are those of `jax_lstm.lstm` or `gru`."""
        drops = self.dropout_rate and self.num_layers > 1
        is_random = drops or self.recurrent_dropout_rate or self.zoneout_rate
        trains = is_random and not nn.merge_param("deterministic", self.deterministic, deterministic)
        next_key = functools.partial(self.make_rng, "dropout") if trains else None
        regularizers = Regularizers(self.recurrent_dropout_rate, self.zoneout_rate, next_key)
        call = self._prepare(x, initial_carry, seq_lengths, resets, mask, regularizers)
        carry, y = call.run(self._dropout if drops and trains else None)
        return (carry, y) if (self.return_carry if return_carry is None else return_carry) else y

    @nn.nowrap
    def init(self, rngs: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        """Flax's `init`. It checks the arguments and makes the parameters, but compiles and runs no layer."""
        # A subclass's own `__call__` may make further variables, and intermediates need the real call.
        if method is None and type(self).__call__ is _Stack.__call__ and not kwargs.get("capture_intermediates"):
            method = _Stack._initialize
        return super().init(rngs, *args, method=method, **kwargs)

    @nn.nowrap
    def initialize_carry(self, rng: PRNGKeyArray | None, input_shape: Sequence[int]) -> Any:
        """The default carry for an input of `input_shape`, or for `(batch, features)`. `rng` is unused."""
        dtype = self.dtype or self.param_dtype
        return modules.initial_carry(self._config(input_size=1), input_shape, dtype)

    @nn.nowrap
    def to_weights(self, variables: Mapping[str, Any]) -> Any:
        """The weights in this module's variables, or in its own subtree of a larger model's parameters."""
        modules.check_no_zoneout(self.zoneout_rate)
        return self._weights(variables)

    @nn.nowrap
    def _forget_bias(self) -> float:
        return 0.0

    @nn.nowrap
    def _weights(self, variables: Mapping[str, Any]) -> Any:
        params = nn.meta.unbox(variables.get("params", variables))
        names = [modules.layer_name(index) for index in range(self.num_layers)]
        if missing := [name for name in names if name not in params]:
            raise ValueError(
                f"The parameters have no {missing[0]}, only {list(params)}. "
                "Inside a larger model, pass this module's subtree: variables['params'][name]."
            )
        layers = tuple(LayerWeights(**params[name]) for name in names)
        return make_weights(layers, self._config(layers[0].w.shape[-1]))

    @nn.nowrap
    def _config(self, input_size: int) -> Config:
        config = self._plain_config(input_size) if self._source is None else self._source.config
        return modules.with_layout(config, self.time_major)

    @nn.nowrap
    def _plain_config(self, input_size: int) -> Config:
        sizes = input_size, self.features, self.num_layers, self.bidirectional
        return modules.plain_config(
            self._config_class, *sizes, **{name: getattr(self, name) for name in self._cell_options}
        )

    @classmethod
    def _sizes(cls, config: Config) -> dict[str, Any]:
        """The attributes that a config decides."""
        shared = dict(zip(("features", "num_layers", "bidirectional"), modules.sizes(config), strict=True))
        return shared | {name: getattr(config, name) for name in cls._cell_options}

    @nn.compact
    def _initialize(
        self,
        x: ArrayLike,
        *,
        initial_carry: Any = None,
        seq_lengths: Lengths | None = None,
        resets: ArrayLike | None = None,
        return_carry: bool | None = None,
        deterministic: bool | None = None,
        mask: Flags | None = None,
    ) -> None:
        # Parameters can be made without the inputs that the config requires of a call.
        self._prepare(x, initial_carry, seq_lengths, resets, mask, NO_REGULARIZERS, required_inputs=())

    @nn.nowrap
    def _dropout(self, y: Float[Array, "batch time output"]) -> Float[Array, "batch time output"]:
        """Unlike linen's own, it takes an input that is sharded over explicit mesh axes."""
        keep = 1 - float(self.dropout_rate)
        kept = jax.random.bernoulli(self.make_rng("dropout"), keep, y.shape, out_sharding=jax.typeof(y).sharding)
        return jnp.where(kept, y / (keep or 1), 0)

    @nn.nowrap
    def _prepare(
        self,
        x: ArrayLike,
        initial_carry: Any,
        seq_lengths: Lengths | None,
        resets: ArrayLike | None,
        mask: ArrayLike | None,
        regularizers: Regularizers,
        **config_changes: Any,
    ) -> Call:
        x = modules.module_input(x, self.dtype, self._config(input_size=1).time_major)
        if self.has_variable("params", extra := modules.layer_name(self.num_layers)):
            raise ValueError(f"The parameters hold {extra}, but this module has {self.num_layers} layer(s).")
        params: dict[str, modules.LayerParams] = {}
        for index in range(self.num_layers):
            name = modules.layer_name(index)
            # `param` would trace the init hook again in every `apply`, only to compare shapes, as `prepare` does.
            if self.has_variable("params", name):
                params[name] = self.get_variable("params", name)
            else:
                params[name] = self.param(name, self._init_layer, index, x.shape[-1])
        weights = self._weights(params)
        if config_changes:
            weights = make_weights(weights.layers, dataclasses.replace(weights.config, **config_changes))
        return prepare(
            weights,
            x,
            initial_carry,
            seq_lengths,
            resets,
            None,
            self.precision,
            self.implementation,
            mask,
            regularizers,
        )

    @nn.nowrap
    def _init_layer(self, key: PRNGKeyArray, index: int, input_size: int) -> modules.LayerParams:
        if self._source is not None and self._source.layers is not None:
            return modules.packed_params(self._source.layers[index], self.precision, self.param_dtype)
        initializers = self.kernel_init, self.recurrent_kernel_init, self.bias_init
        return modules.fresh_params(
            key, self._config(input_size), index, initializers, self.param_dtype, self._forget_bias()
        )


class LSTM(_Stack):
    """A stack of LSTM layers over whole sequences.

    >>> import jax, jax.numpy as jnp, jax_lstm
    >>> model = jax_lstm.linen.LSTM(features=16, num_layers=2, bidirectional=True)
    >>> x = jnp.ones((4, 10, 8))
    >>> variables = model.init(jax.random.key(0), x)
    >>> jax.jit(model.apply)(variables, x).shape
    (4, 10, 32)

    Attributes:
        features: The hidden size.
        num_layers: The number of layers.
        bidirectional: Whether each layer runs in both directions.
        precision: `"highest"` for float32-grade products. `None` follows `jax.default_matmul_precision`.
        implementation: `"mosaic"` for the GPU kernels or an error, `"xla"` for `lax.scan`, `None` to choose.
        time_major: Whether time is the first axis of the input, `resets`, `mask` and the output. `None` follows the
            config, which for a fresh module is batch first.
        return_carry: Whether a call returns `(carry, y)` rather than `y`, unless it says otherwise.
        dropout_rate: Dropout between layers, from the `"dropout"` RNG stream.
        recurrent_dropout_rate: Dropout of the h that goes into the recurrent product, with one mask for each sequence.
        zoneout_rate: The chance that a state's element keeps its old value at a step. With dropout off, each keeps that
            share of it.
        deterministic: Whether dropout is off. With any of those rates, give it either here or in the call.
        kernel_init: Draws one gate's `[input, hidden]` matrix, and the projection's `[hidden, proj_size]`.
        recurrent_kernel_init: Draws one gate's `[hidden, hidden]` matrix.
        bias_init: Draws one gate's `[hidden]` bias.
        dtype: What the input is cast to, and so the output's dtype. `None` leaves the input as it is.
        param_dtype: The parameters' dtype. `None` is float32, or float64 for imported float64 weights.
        proj_size: The width that h, and so the output, is projected to at every step. `None` or 0 for none.
        forget_bias: Added to the forget gates' fresh biases. It is stored and trained with them.
    """

    _config_class = LSTMConfig
    _weights_class = LSTMWeights
    _cell_options = ("proj_size",)

    proj_size: int | None = None
    forget_bias: float = 0.0

    @nn.nowrap
    def _forget_bias(self) -> float:
        return self.forget_bias


class GRU(_Stack):
    """A stack of GRU layers over whole sequences.

    It takes `LSTM`'s options but `proj_size` and `forget_bias`, and its carry is h alone.

    >>> import jax, jax.numpy as jnp, jax_lstm
    >>> model = jax_lstm.linen.GRU(features=16, num_layers=2, bidirectional=True)
    >>> x = jnp.ones((4, 10, 8))
    >>> variables = model.init(jax.random.key(0), x)
    >>> jax.jit(model.apply)(variables, x).shape
    (4, 10, 32)
    """

    _config_class = GRUConfig
    _weights_class = GRUWeights
