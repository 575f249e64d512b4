"""Compiles, checks and times each peer on one shape."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import benchmark_peers as peers
import jax_lstm
from benchmark_shapes import Shape

BATCHES = 5
# The relative error past which a result counts as wrong: several times what its products' precision leaves.
TOLERANCE = {"highest": 1e-4, "default": 5e-3, "16-bit": 3e-2}

type Result = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Settings:
    """`dtype` is that of our input and output. `lengths` and `resets` each add a run of ours with that mask."""

    peers: list[str]
    precision: str
    dtype: str
    lengths: bool
    resets: float
    seconds: float


def median_seconds(call: Callable[[], Any], wait: Callable[[Any], Any], budget: float) -> float:
    """The median time of a call over several batches of calls, which take about `budget` seconds in all."""

    def batch(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            call()
        wait(call())
        return (time.perf_counter() - start) / calls

    once = batch(1)
    calls = max(1, int(budget / BATCHES / once))
    return statistics.median(batch(calls) for _ in range(BATCHES if once < budget else 3))


def relative_error(actual: Any, expected: Any) -> float:
    """The largest relative L2 error among the arrays of two pytrees, or NaN. The large ones stay on their device."""
    errors = []
    for pair in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        a, e = (torch.tensor(v) if isinstance(v, np.ndarray) else torch.from_dlpack(v) for v in pair)
        errors.append(float((a.to(e.device).float() - e).norm() / e.norm().clamp(min=1e-30)))
    return float(np.max(errors))


def _synchronize(_: object = None) -> None:
    if peers.TORCH_DEVICE == "cuda":
        torch.cuda.synchronize()


class Case:
    """One shape, forward or in training. Making it starts the JAX peers' compilation on `compiler`."""

    def __init__(self, shape: Shape, train: bool, settings: Settings, compiler: Executor) -> None:
        self.shape, self.train, self.settings = shape, train, settings
        self.precision = "highest" if settings.precision == "highest" else None
        rng = np.random.default_rng(0)
        self.masks: dict[str, dict[str, np.ndarray]] = {}
        if settings.lengths:
            lengths = rng.integers(1, shape.steps + 1, shape.batch, np.int32)
            self.masks["jax-lstm+lengths"] = {"seq_lengths": lengths}
        if settings.resets:
            self.masks["jax-lstm+resets"] = {"resets": rng.random((shape.batch, shape.steps)) < settings.resets}
        self.names = [*settings.peers, *self.masks]

        self.compiled = {name: self._compile(name, compiler) for name in self.names if name not in peers.TORCH_PEERS}
        # cuDNN has no resets, so a masked run is checked against the scan path.
        self.references = {name: self._compile(name, compiler, reference=True) for name in self.masks}

    def path(self) -> str:
        """What `explain` says of our call."""
        shape = self.shape
        weights = peers.make_weights(shape, lambda sizes: jax.ShapeDtypeStruct(sizes, jnp.float32))
        x = jax.ShapeDtypeStruct((shape.batch, shape.steps, shape.input), self.settings.dtype)
        return jax_lstm.explain(weights, x, precision=self.precision)

    def run(self) -> dict[str, Result]:
        """Each peer's time and error, or its failure."""
        shape, rng = self.shape, np.random.default_rng(0)
        weights = peers.make_weights(shape, lambda sizes: (2 * rng.random(sizes, np.float32) - 1) / shape.hidden**0.5)
        torch.manual_seed(0)
        rounded = getattr(torch, self.settings.dtype)

        @functools.cache
        def data() -> list[torch.Tensor]:
            return [torch.randn(sizes, device=peers.TORCH_DEVICE).to(rounded).float() for sizes in self._data_shapes()]

        @functools.cache
        def expected() -> tuple[Any, ...]:
            exact = peers.TorchPeer(weights, torch.float32, tf32=False)
            return self._torch_results(exact, self._torch_call(exact, data())())

        results = {}
        for name in self.names:
            measure = self._measure_torch if name in peers.TORCH_PEERS else self._measure_jax
            try:
                results[name] = measure(name, weights, data(), expected)
            except Exception as error:  # Reported in its place, so that the other results are not lost.
                results[name] = {"failure": f"{type(error).__name__}: {error}"[:1000]}
            torch.cuda.empty_cache()
        return results

    def _data_shapes(self) -> list[tuple[int, int, int]]:
        """The input's shape, and in training the cotangent's."""
        widths = [self.shape.input, self.shape.directions * self.shape.hidden]
        return [(self.shape.batch, self.shape.steps, width) for width in widths[: 1 + self.train]]

    def _dtype(self, name: str) -> str:
        return self.settings.dtype if name.startswith("jax-lstm") else "float32"

    def _compile(self, name: str, compiler: Executor, reference: bool = False) -> Future[tuple[peers.JaxPeer, Any]]:
        make = peers.JAX_PEERS["jax-lstm-xla" if reference else name.partition("+")[0]]
        try:
            peer = make(self.shape, "highest" if reference else self.precision)
            parameters = peer.pack(peers.make_weights(self.shape, functools.partial(np.zeros, dtype=np.float32)))
            x, *dy = (jax.ShapeDtypeStruct(sizes, self._dtype(name)) for sizes in self._data_shapes())
            # Tracing holds Python's lock, so only the compiler's part gains from threads.
            lowered = jax.jit(peer.train if self.train else peer.forward).lower(
                parameters, x, self.masks.get(name, {}), *dy
            )
        except Exception as error:
            failed: Future[tuple[peers.JaxPeer, Any]] = Future()
            failed.set_exception(error)
            return failed
        return compiler.submit(lambda: (peer, lowered.compile()))

    def _measure_jax(self, name: str, weights: Any, data: list[torch.Tensor], expected: Callable[[], Any]) -> Result:
        peer, compiled = self.compiled.pop(name).result()
        tensors = [tensor.to(getattr(torch, self._dtype(name))) for tensor in data]
        _synchronize()
        x, *dy = (jnp.from_dlpack(tensor) for tensor in tensors)
        parameters, masks = jax.device_put((peer.pack(weights), self.masks.get(name, {})), x.device)
        call = functools.partial(compiled, parameters, x, masks, *dy)

        if name in self.references:
            correct = jax.block_until_ready(self.references.pop(name).result()[1](*call.args))
        else:
            correct = (*expected()[:2], *map(peer.pack_gradients or peer.pack, expected()[2:]))
        torch.cuda.empty_cache()
        result = self._check(jax.block_until_ready(call()), correct, narrow=self._dtype(name) != "float32")
        if "failure" not in result:
            memory = compiled.memory_analysis()
            result["bytes"] = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
            result["ms"] = 1e3 * median_seconds(call, jax.block_until_ready, self.settings.seconds)
        return result

    def _measure_torch(self, name: str, weights: Any, data: list[torch.Tensor], expected: Callable[[], Any]) -> Result:
        peer = peers.TorchPeer(weights, peers.TORCH_PEERS[name], tf32=self.precision is None)
        call = self._torch_call(peer, data)
        result = self._check(self._torch_results(peer, call()), expected(), narrow=peer.dtype != torch.float32)
        if "failure" in result:
            return result
        if peers.TORCH_DEVICE == "cpu":
            return result | {"ms": 1e3 * median_seconds(call, _synchronize, self.settings.seconds)}

        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - sum(each.nbytes for each in (*call.args, *peer.module.parameters()))
        result["eager_ms"] = 1e3 * median_seconds(call, _synchronize, self.settings.seconds)
        result["bytes"] = torch.cuda.max_memory_allocated() - others
        torch.cuda.empty_cache()
        result["graph_ms"] = 1e3 * median_seconds(peers.as_cuda_graph(call), _synchronize, self.settings.seconds)
        return result | {"ms": min(result["eager_ms"], result["graph_ms"])}

    def _torch_call(self, peer: peers.TorchPeer, data: list[torch.Tensor]) -> functools.partial[Any]:
        return functools.partial(peer.train if self.train else peer.forward, *(each.to(peer.dtype) for each in data))

    def _torch_results(self, peer: peers.TorchPeer, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return *results[:2], *map(peer.as_weights, results[2:])

    def _check(self, actual: Any, expected: Any, *, narrow: bool) -> Result:
        error, tolerance = relative_error(actual, expected), TOLERANCE["16-bit" if narrow else self.settings.precision]
        if error <= tolerance:
            return {"error": error}
        return {"failure": f"wrong result: the relative error is {error:.1e}, and {tolerance:.0e} is allowed"}
