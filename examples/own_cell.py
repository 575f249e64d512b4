"""Trains a cell of its own on the adding problem, once with jax_lstm.scan and once with lax.scan.

Each step shows a number and a flag. Two of the steps are flagged, and the answer, at the end, is the sum of their
numbers. So the cell has to keep them through all the others. Both runs have the same weights and the same batches.
"""

import argparse
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import jax_lstm
from _arguments import positive

GUESS = 1 / 6  # the loss without any memory: the variance of the sum of two uniform numbers
SCANS = {"jax_lstm.scan": jax_lstm.scan, "lax.scan": jax.lax.scan}

type Params = dict[str, Array]
type Units = Float[Array, "batch hidden"]
type Sequences = Float[Array, "time batch 2"]


def cell(params: Params, state: tuple[Units, Units], x: Float[Array, "batch 2"]) -> tuple[tuple[Units, Units], None]:
    """A slow memory that a gate writes to, and a fast activity that reads it. No library has this cell."""
    memory, activity = state
    write, content, drive = jnp.split(x @ params["w"] + activity @ params["r"] + params["b"], 3, axis=-1)
    write = jax.nn.sigmoid(write)
    memory = (1 - write) * memory + write * jnp.tanh(content)
    rate = jax.nn.sigmoid(params["rate"])
    activity = (1 - rate) * activity + rate * jnp.tanh(drive + 2 * memory)
    return (memory, activity), None


def loss(scan: Callable[..., Any], params: Params, xs: Sequences) -> Float[Array, ""]:
    zeros = jnp.zeros((xs.shape[1], len(params["rate"])))
    (_, activity), _ = scan(functools.partial(cell, params), (zeros, zeros), xs)
    return jnp.mean((1 + activity @ params["out"] - xs.prod(axis=-1).sum(axis=0)) ** 2)


def initial_params(hidden: int, length: int) -> Params:
    """The write gates start nearly shut, so that the memories last from one step to a whole sequence."""
    rng = np.random.default_rng(0)
    params = {
        "w": rng.normal(size=(2, 3 * hidden)),
        "r": rng.normal(size=(hidden, 3 * hidden)) / (4 * hidden**0.5),
        "b": np.concatenate([-np.log(rng.uniform(1, length, hidden)), np.zeros(2 * hidden)]),
        "rate": np.zeros(hidden),
        "out": np.zeros(hidden),
    }
    return jax.tree.map(jnp.float32, params)


def draw_batch(key: PRNGKeyArray, length: int, batch: int) -> Sequences:
    """One flag falls in each half."""
    numbers, places = jax.random.split(key)
    flagged = jax.random.randint(places, (2, batch), 0, length // 2) + jnp.array([[0], [length // 2]])
    flags = jax.nn.one_hot(flagged, length, axis=0).sum(axis=1)
    return jnp.stack([jax.random.uniform(numbers, (length, batch)), flags], axis=-1)


def train(name: str, args: argparse.Namespace) -> tuple[list[float], list[float]]:
    """The loss of each update, and the seconds that had passed after it. Compilation does not count."""
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(optax.cosine_decay_schedule(2e-2, args.updates)))

    def update(params: Params, state: optax.OptState, number: int) -> tuple[Params, optax.OptState, Array]:
        xs = draw_batch(jax.random.fold_in(jax.random.key(0), number), args.length, args.batch_size)
        value, gradients = jax.value_and_grad(loss, 1)(SCANS[name], params, xs)
        changes, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, changes), state, value

    params = initial_params(args.hidden, args.length)
    state = optimizer.init(params)
    compiled = jax.jit(update).lower(params, state, 0).compile()
    jax.block_until_ready(compiled(params, state, 0))
    losses, seconds, start = [], [], time.perf_counter()
    for number in (bar := trange(args.updates, desc=name, unit="update")):
        params, state, value = compiled(params, state, number)
        losses.append(float(value))
        seconds.append(time.perf_counter() - start)
        bar.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return losses, seconds


def plot(runs: dict[str, tuple[list[float], list[float]]]) -> Figure:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    by_update, by_time = figure.subplots(1, 2, sharey=True)
    for name, (losses, seconds) in runs.items():
        by_update.plot(losses, label=name, alpha=0.8)
        by_time.plot(seconds, losses, alpha=0.8)
    by_update.axhline(GUESS, color="gray", linestyle=":", label="no memory")
    by_update.set(xlabel="update", ylabel="squared error", yscale="log")
    by_time.set(xlabel="seconds")
    by_update.legend()
    return figure


def main(argv: list[str] | None = None) -> dict[str, tuple[list[float], list[float]]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--updates", type=positive, default=400, help="for each run")
    parser.add_argument("--length", type=positive, default=200, help="the steps of a sequence")
    parser.add_argument("--hidden", type=positive, default=64, help="the cell's units")
    parser.add_argument("--batch-size", type=positive, default=64, help="the sequences of an update")
    parser.add_argument("--output", type=Path, default=Path("runs/own_cell"), help="the folder for loss.png")
    args = parser.parse_args(argv)
    if args.length < 2:
        parser.error(f"--length must be at least 2, for the two flags, got {args.length}")
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"{error}. Give another --output.")

    xs = jax.ShapeDtypeStruct((args.length, args.batch_size, 2), jnp.float32)
    print(jax_lstm.explain(loss, jax_lstm.scan, initial_params(args.hidden, args.length), xs))
    runs = {name: train(name, args) for name in SCANS}
    for name, (losses, seconds) in runs.items():
        print(f"{name:13} {1e3 * seconds[-1] / args.updates:7.2f} ms an update, final loss {np.mean(losses[-10:]):.4f}")
    plot(runs).savefig(args.output / "loss.png", dpi=150)
    print(f"Without memory, the loss would be {GUESS:.4f}. Wrote {args.output / 'loss.png'}")
    return runs


if __name__ == "__main__":
    main()
