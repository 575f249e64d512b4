"""`torch.nn.LSTM` and `GRU`, which are cuDNN on a GPU."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarking.cases import Case, Weights
from jax_lstm import LayerWeights


class TorchPeer:
    """The case's stack, with weights that are tensors, on their device."""

    def __init__(self, case: Case, weights: Weights, dtype: torch.dtype, *, tf32: bool) -> None:
        shape = case.shape
        self.weights, self.dtype, self.tf32 = weights, dtype, tf32
        self.suffixes = ["", "_reverse"][: shape.directions]
        self.module = getattr(torch.nn, shape.cell.upper())(
            shape.input,
            shape.hidden,
            shape.layers,
            batch_first=True,
            bidirectional=shape.directions == 2,
            device=weights.layers[0].w.device,
            dtype=dtype,
            **{"proj_size": shape.projection} if shape.projection else {},
        )
        self.module.load_state_dict(self._state_dict())
        self.module.flatten_parameters()

    def _state_dict(self) -> dict[str, torch.Tensor]:
        """Unlike `jax_lstm.to_torch`, it leaves the weights on the device."""
        state = {}
        for index, layer in enumerate(self.weights.layers):
            second_bias = torch.zeros_like(layer.b)
            if layer.b_hn is not None:
                second_bias[:, -layer.b_hn.shape[1] :] = layer.b_hn
            named = {"weight_ih": layer.w, "weight_hh": layer.r, "bias_ih": layer.b, "bias_hh": second_bias}
            for name, tensor in (named if layer.proj is None else named | {"weight_hr": layer.proj}).items():
                state |= {f"{name}_l{index}{end}": each for end, each in zip(self.suffixes, tensor, strict=True)}
        return state

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        torch.backends.cudnn.allow_tf32 = self.tf32
        with torch.no_grad():
            return (self.module.eval()(x)[0],)

    def train(self, x: torch.Tensor, dy: torch.Tensor) -> tuple[Any, ...]:
        torch.backends.cudnn.allow_tf32 = self.tf32
        x = x.detach().requires_grad_()
        y = self.module.train()(x)[0]
        dx, *dparameters = torch.autograd.grad(y, [x, *self.module.parameters()], dy)
        return y.detach(), dx, dparameters

    def as_weights(self, dparameters: list[torch.Tensor]) -> Weights:
        """`train`'s last result, laid out as our weights are."""
        named = dict(zip(dict(self.module.named_parameters()), dparameters, strict=True))

        def layer(index: int, like: LayerWeights) -> LayerWeights:
            def stack(name: str) -> torch.Tensor:
                return torch.stack([named[f"{name}_l{index}{suffix}"] for suffix in self.suffixes])

            proj = None if like.proj is None else stack("weight_hr")
            b_hn = None if like.b_hn is None else stack("bias_hh")[:, -like.b_hn.shape[1] :].clone()
            return LayerWeights(stack("weight_ih"), stack("weight_hh"), stack("bias_ih"), proj=proj, b_hn=b_hn)

        return type(self.weights)(tuple(layer(*each) for each in enumerate(self.weights.layers)), self.weights.config)


def as_cuda_graph(call: Callable[[], Any]) -> Callable[[], None]:
    """Records `call`, so that it can be replayed with no work on the host."""
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        call()
    return graph.replay
