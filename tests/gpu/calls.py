"""Calls of the public functions on the kernels, and of what they are compared with."""

import contextlib
import fcntl
import functools
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from schedules import holds, kind, options

import jax_lstm
import pallas_kernels
from devices import card

TF32 = 2e-3  # the relative error that TF32-grade products leave, with room to spare


@functools.partial(jax.jit, static_argnames=("precision", "time_major"))
def run(weights, x, initial_carry=None, seq_lengths=None, resets=None, time_major=False, precision=None):
    function = jax_lstm.gru if isinstance(weights, jax_lstm.GRUWeights) else jax_lstm.lstm
    return function(weights, x, initial_carry, seq_lengths, resets, time_major, precision, "mosaic")


def shape_of(wanted, sizes, batches, sets=1):
    """The first hidden size and batch for which this card plans a kind of geometry in every pass.

    Only a backward pass has cuts.
    """
    limits = options(device=card())
    for hidden, batch in itertools.product(sizes, batches):
        if holds(hidden, limits):
            plans = [
                pallas_kernels.plan(hidden, batch, sets, limits, task) for task in ("forward", "saving", "backward")
            ]
            if list(map(kind, plans)) == [*["bulk" if wanted == "cut" else wanted] * 2, wanted]:
                return hidden, batch, plans[0]
    pytest.skip(f"this GPU plans no {wanted} for these shapes")


@functools.partial(jax.jit, static_argnames="precision")
def gradients(weights, x, cotangents, initial_carry=None, seq_lengths=None, resets=None, precision=None):
    """The results, and the gradients of the weights, the input and the initial carry."""
    call = functools.partial(run, seq_lengths=seq_lengths, resets=resets, precision=precision)
    results, pull_back = jax.vjp(call, weights, x, initial_carry)
    return results, pull_back(cotangents)


def torch_lstm(weights, dtype):
    """`torch.nn.LSTM` on the GPU, which is cuDNN."""
    config = weights.config
    sizes = config.input_size, config.hidden_size, config.num_layers
    module = torch.nn.LSTM(*sizes, batch_first=True, bidirectional=config.directions == 2, device="cuda", dtype=dtype)
    module.load_state_dict(jax_lstm.to_torch(weights))
    return module


def torch_gradients(module, x, dy):
    """The output, and the gradients of the input and of the first layer's forward recurrent weights."""
    x, dy = (torch.tensor(np.asarray(array)).to(module.weight_hh_l0) for array in (x, dy))
    y = module(x.requires_grad_())[0]
    return [each.detach().cpu().numpy() for each in (y, *torch.autograd.grad(y, [x, module.weight_hh_l0], dy))]


@jax.jit
def and_equal(same, results, others):
    """On the device: with thousands of copies to the host under way, JAX can abort."""
    equal = jax.tree.map(functools.partial(jnp.array_equal, equal_nan=True), results, others)
    return same & jnp.stack(jax.tree.leaves(equal)).all()


@contextlib.contextmanager
def another_kernel_running(folder):
    """Keeps products of uneven lengths going on a stream of their own.

    Test processes do so one at a time: a GPU alternates between processes, and does not run their kernels together.
    """
    done = threading.Event()

    def multiply():
        matrices = [torch.randn(size, size, device="cuda") for size in (256, 640, 1024)]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            while not done.is_set():
                for matrix in matrices * 8:
                    matrix @ matrix
                stream.synchronize()

    torch.mm(*torch.ones(2, 1, 1, device="cuda"))  # starts PyTorch before the wait
    with open(folder / "gpu.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        (thread := threading.Thread(target=multiply)).start()
        try:
            yield
        finally:
            done.set()
            thread.join()
