"""Checks and times the peers of one row."""

import functools
import statistics
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchmarking import cell_peers
from benchmarking.cases import Case, Weights
from benchmarking.compilation import Compiled
from benchmarking.jax_peers import JAX_PEERS
from benchmarking.torch_peer import TorchPeer, as_cuda_graph
from benchmarking.user_cells import CELLS

BATCHES = 5
# The relative error past which a result counts as wrong: several times what its products' precision leaves.
TOLERANCE = {"highest": 1e-4, "default": 5e-3, "16-bit": 3e-2}

type Result = dict[str, Any]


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
    """The largest relative L2 error among the arrays of two pytrees, or NaN. They stay on their device."""
    errors = []
    for pair in zip(*(jax.block_until_ready(jax.tree.leaves(tree)) for tree in (actual, expected)), strict=True):
        a, e = (torch.from_dlpack(array).float() for array in pair)
        errors.append(float((a - e).norm() / e.norm().clamp(min=1e-30)))
    return float(np.max(errors))


class Row:
    """The cases of one shape and pass. Their data is made on the device, by PyTorch, and shared with JAX."""

    def __init__(self, cases: list[Case], compiled: dict[Case, Future[Compiled]], device: str) -> None:
        self.cases, self.compiled, self.device = cases, compiled, device

    def run(self) -> dict[str, Result]:
        """Each peer's time and error, or its failure."""
        results = {}
        for case in self.cases:
            try:
                results[case.name] = self._measure(case)
            except Exception as error:  # Reported in its place, so that the other results are not lost.
                results[case.name] = {"failure": f"{type(error).__name__}: {error}"[:1000]}
            torch.cuda.empty_cache()
        for call in (call for case in self.cases for call in case.calls):
            self.compiled.pop(call, None)
        return results

    def _measure(self, case: Case) -> Result:
        if case.is_scan:
            return self._measure_scan(case)
        return self._measure_jax(case) if case.peer in JAX_PEERS else self._measure_torch(case)

    def _weights(self, case: Case) -> Weights:
        torch.manual_seed(0)
        limit = case.shape.hidden**-0.5
        return case.weights(lambda sizes: torch.empty(sizes, device=self.device).uniform_(-limit, limit))

    @functools.cached_property
    def _data(self) -> list[torch.Tensor]:
        torch.manual_seed(1)
        rounded = getattr(torch, self.cases[0].settings.dtype)
        return [torch.randn(sizes, device=self.device).to(rounded).float() for sizes in self.cases[0].data_shapes]

    @functools.cached_property
    def _expected(self) -> tuple[Any, ...]:
        """PyTorch's results in full float32."""
        case = self.cases[0]
        peer = TorchPeer(case, self._weights(case), torch.float32, tf32=False)
        return self._torch_results(peer, self._torch_call(case, peer)())

    def _synchronize(self, _: object = None) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def _to_jax(self, tensors: Any) -> Any:
        self._synchronize()
        return jax.tree.map(jnp.from_dlpack, tensors)

    def _measure_jax(self, case: Case) -> Result:
        peer, compiled = JAX_PEERS[case.peer](case), self.compiled[case].result()
        weights, (x, *dy) = self._to_jax((self._weights(case), [t.to(getattr(torch, case.dtype)) for t in self._data]))
        call = functools.partial(
            compiled.executable, peer.pack(weights), x, jax.device_put(case.masks(), x.device), *dy
        )

        if case.variant:
            expected = self.compiled[case.reference].result().executable(weights, *call.args[1:])
            gradients = expected[2:]
        else:
            expected, gradients = self._expected, self._to_jax(self._expected[2:])
        correct = (*expected[:2], *map(peer.pack_gradients or peer.pack, gradients))
        torch.cuda.empty_cache()
        return _time(case, compiled, call, lambda actual: _check(case, actual, correct, narrow=case.dtype != "float32"))

    def _measure_scan(self, case: Case) -> Result:
        def bound(case: Case) -> functools.partial[Any]:
            return functools.partial(
                self.compiled[case].result().executable, *jax.device_put(cell_peers.arguments(case))
            )

        def check(actual: Any) -> Result:
            actual, correct = actual if case.checked == case else bound(case.checked)(), bound(case.reference)()
            if CELLS[case.shape.user_cell].jumps != "slope":
                return _check(case.checked, actual, correct)
            # A relative error e flips about that share of the slopes, which costs the gradients the root of e.
            return _check(case, actual[0], correct[0]) | _check(case, actual, correct, power=0.5)

        return _time(case, self.compiled[case].result(), bound(case), check)

    def _measure_torch(self, case: Case) -> Result:
        dtype = torch.float16 if case.peer.endswith("fp16") else torch.float32
        peer = TorchPeer(case, self._weights(case), dtype, tf32=case.precision is None)
        call = self._torch_call(case, peer)
        result = _check(case, self._torch_results(peer, call()), self._expected, narrow=dtype != torch.float32)
        if "failure" in result:
            return result
        if self.device == "cpu":
            return result | {"ms": 1e3 * median_seconds(call, self._synchronize, case.settings.seconds)}

        torch.cuda.reset_peak_memory_stats()
        others = torch.cuda.memory_allocated() - sum(each.nbytes for each in (*call.args, *peer.module.parameters()))
        result["eager_ms"] = 1e3 * median_seconds(call, self._synchronize, case.settings.seconds)
        result["bytes"] = torch.cuda.max_memory_allocated() - others
        torch.cuda.empty_cache()
        result["graph_ms"] = 1e3 * median_seconds(as_cuda_graph(call), self._synchronize, case.settings.seconds)
        return result | {"ms": min(result["eager_ms"], result["graph_ms"])}

    def _torch_call(self, case: Case, peer: TorchPeer) -> functools.partial[Any]:
        return functools.partial(peer.train if case.train else peer.forward, *(t.to(peer.dtype) for t in self._data))

    def _torch_results(self, peer: TorchPeer, results: tuple[Any, ...]) -> tuple[Any, ...]:
        return *results[:2], *map(peer.as_weights, results[2:])


def _time(case: Case, compiled: Compiled, call: functools.partial[Any], check: Callable[[Any], Result]) -> Result:
    """Times a JAX call, if its first result passes the check."""
    jax.block_until_ready(call.args)
    start = time.perf_counter()
    first = jax.block_until_ready(call())
    seconds, result = time.perf_counter() - start, check(first)
    del first
    if "failure" not in result:
        memory = compiled.executable.memory_analysis()
        result["bytes"] = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
        result["first_s"] = compiled.seconds + seconds
        result["ms"] = 1e3 * median_seconds(call, jax.block_until_ready, case.settings.seconds)
    return result


def _check(case: Case, actual: Any, expected: Any, *, narrow: bool = False, power: float = 1) -> Result:
    error = relative_error(actual, expected)
    tolerance = TOLERANCE["16-bit" if narrow else case.settings.precision] ** power
    if error <= tolerance:
        return {"error": error}
    return {"failure": f"wrong result: the relative error is {error:.1e}, and {tolerance:.0e} is allowed"}
