"""Trains a character-level language model on the Python language reference, which comes with Python.

It shows ragged batches, a batch sharded over every device, and a checkpoint: run it again with more --steps and it
goes on from where it stopped. With --flax-lstm, Flax's own cell starts from the same weights and sees the same batches.
"""

import argparse
import dataclasses
import sys
import time
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float, Int
from matplotlib.figure import Figure
from tqdm import tqdm

import jax_lstm
from _arguments import positive
from _flax_lstm import FlaxLSTM

VOCABULARY = 256  # The text is read as UTF-8 bytes. Byte 0 marks a paragraph's start and pads its end.
EMBEDDING = 64
CHECKPOINT_STEPS = 250
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))
CELLS = {"lstm": jax_lstm.nnx.LSTM, "gru": jax_lstm.nnx.GRU}

type Tokens = Int[np.ndarray | Array, "paragraphs length+1"]
type State = tuple[nnx.State, optax.OptState]
type Step = Callable[[State, Tokens], tuple[State, Float[Array, ""]]]


@dataclasses.dataclass(frozen=True)
class Settings:
    """All that decides a run. A checkpoint resumes only under the same settings."""

    hidden: int = 128
    layers: int = 2
    length: int = 256
    batch_size: int = 32
    seed: int = 0
    flax_lstm: bool = False
    cell: str = "lstm"


class LanguageModel(nnx.Module):
    def __init__(self, settings: Settings, implementation: str | None = None):
        rngs = nnx.Rngs(settings.seed)
        self.embed = nnx.Embed(VOCABULARY, EMBEDDING, embedding_init=nnx.initializers.normal(1.0), rngs=rngs)
        lstm = CELLS[settings.cell](
            EMBEDDING, settings.hidden, num_layers=settings.layers, implementation=implementation, rngs=rngs
        )
        self.lstm = FlaxLSTM(lstm.to_weights()) if settings.flax_lstm else lstm
        self.head = nnx.Linear(settings.hidden, VOCABULARY, rngs=rngs)

    def loss(self, tokens: Tokens) -> Float[Array, ""]:
        """The bits for each byte of predicting it from those before it, padding left out."""
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        real = targets != 0
        logits = self.head(self.lstm(self.embed(inputs), seq_lengths=real.sum(axis=1)))
        return optax.softmax_cross_entropy_with_integer_labels(logits, targets).mean(where=real) / jnp.log(2)


def load_paragraphs(length: int) -> Tokens:
    """Returns the reference's paragraphs, each cut or padded to `length` bytes after its start mark."""
    texts = {" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n")}
    rows = [b"\0" + text.encode()[:length].ljust(length, b"\0") for text in sorted(texts) if len(text) >= 60]
    return np.array([list(row) for row in rows], np.int32)


def draw_batch(paragraphs: Tokens, settings: Settings, step: int) -> Tokens:
    """A batch depends on the seed and the step alone, so a resumed run sees the batches of an unbroken one."""
    return np.random.default_rng([settings.seed, step]).choice(paragraphs, settings.batch_size)


def initial_state(model: LanguageModel, mesh: Mesh) -> State:
    """The parameters and the optimizer's state, with a copy on every device."""
    parameters = nnx.state(model, nnx.Param)
    return jax.device_put((parameters, OPTIMIZER.init(parameters)), NamedSharding(mesh, PartitionSpec()))


def compile_step(model: LanguageModel, state: State, settings: Settings, mesh: Mesh) -> jax.stages.Compiled:
    """Compiles one update. Each device takes a slice of the batch, and JAX sums their gradients."""
    graph, _, rest = nnx.split(model, nnx.Param, ...)

    def step(state: State, tokens: Tokens) -> tuple[State, Float[Array, ""]]:
        parameters, optimizer_state = state
        loss, gradients = jax.value_and_grad(lambda p: nnx.merge(graph, p, rest).loss(tokens))(parameters)
        updates, optimizer_state = OPTIMIZER.update(gradients, optimizer_state, parameters)
        return (optax.apply_updates(parameters, updates), optimizer_state), loss

    replicated, sharded = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("batch"))
    tokens = jax.ShapeDtypeStruct((settings.batch_size, settings.length + 1), jnp.int32)
    return jax.jit(step, in_shardings=(replicated, sharded), out_shardings=replicated).lower(state, tokens).compile()


def run_steps(
    step: Step, state: State, paragraphs: Tokens, settings: Settings, steps: range
) -> tuple[State, list[float]]:
    """Returns the state after `steps`, and the loss of each."""
    losses: list[Array] = []
    for index in tqdm(steps, desc="Training", unit="step", initial=steps.start, total=steps.stop, delay=1, leave=False):
        state, loss = step(state, draw_batch(paragraphs, settings, index))
        losses.append(loss)
        # Stay one step ahead of the device: the next batch is drawn and sent while this step runs.
        jax.block_until_ready(losses[-2:-1])
    return state, [float(loss) for loss in jax.device_get(losses)]


def resume(checkpoints: ocp.CheckpointManager, state: State, settings: Settings) -> tuple[State, list[float]]:
    """Returns the latest checkpoint's state and losses so far, or `state` and no losses if there is none."""
    if (step := checkpoints.latest_step()) is None:
        return state, []
    run = checkpoints.restore(step, args=ocp.args.Composite(run=ocp.args.JsonRestore()))["run"]
    if (saved := Settings(**run["settings"])) != settings:
        sys.exit(f"error: {checkpoints.directory} holds a run with {saved}. Use those settings, or another --output.")
    print(f"Resuming from step {step}")
    state = checkpoints.restore(step, args=ocp.args.Composite(state=ocp.args.StandardRestore(state)))["state"]
    return state, run["losses"]


def save(checkpoints: ocp.CheckpointManager, state: State, settings: Settings, losses: list[float]) -> None:
    run = ocp.args.JsonSave({"settings": dataclasses.asdict(settings), "losses": losses})
    checkpoints.save(len(losses), args=ocp.args.Composite(state=ocp.args.StandardSave(state), run=run))
    checkpoints.wait_until_finished()


def plot_losses(losses: list[float]) -> Figure:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(1, len(losses) + 1), losses)
    axes.set(xlabel="step", ylabel="training loss, bits per byte")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--steps", type=positive, default=500, help="the step to stop at")
    parser.add_argument("--hidden", type=positive, default=Settings.hidden, help="each layer's hidden size")
    parser.add_argument("--layers", type=positive, default=Settings.layers, help="the recurrent layers")
    parser.add_argument("--length", type=positive, default=Settings.length, help="the most bytes of a paragraph")
    parser.add_argument("--batch-size", type=positive, default=Settings.batch_size, help="paragraphs, on all devices")
    parser.add_argument("--seed", type=int, default=Settings.seed, help="for the weights and the batches")
    parser.add_argument("--flax-lstm", action="store_true", help="use Flax's own cell, to compare the time")
    parser.add_argument("--cell", choices=CELLS, default=Settings.cell, help="the recurrent layers' cell")
    parser.add_argument("--output", type=Path, default=Path("runs"), help="gets a folder for each library and cell")
    args = parser.parse_args(argv)
    if args.batch_size % jax.device_count():
        parser.error(f"--batch-size must be a multiple of the {jax.device_count()} devices, got {args.batch_size}")
    if args.seed < 0:
        parser.error(f"--seed must not be negative, got {args.seed}")
    settings = Settings(args.hidden, args.layers, args.length, args.batch_size, args.seed, args.flax_lstm, args.cell)
    library = "flax" if settings.flax_lstm else "jax_lstm"
    folder = args.output / (library if settings.cell == "lstm" else f"{library}_{settings.cell}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error}. Give another --output.")

    paragraphs = load_paragraphs(settings.length)
    mesh = Mesh(jax.devices(), ("batch",))
    model = LanguageModel(settings)
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(folder.resolve() / "checkpoints", options=options) as checkpoints:
        state, losses = resume(checkpoints, initial_state(model, mesh), settings)
        if (first := len(losses)) >= args.steps:
            print(f"The run in {folder} is already at step {first}. Give more --steps, or another --output.")
            return

        started = time.perf_counter()
        step = compile_step(model, state, settings, mesh)
        compilation, training = time.perf_counter() - started, 0.0
        while len(losses) < args.steps:
            steps = range(len(losses), min(len(losses) + CHECKPOINT_STEPS, args.steps))
            started = time.perf_counter()
            state, new_losses = run_steps(step, state, paragraphs, settings, steps)
            training += time.perf_counter() - started
            losses += new_losses
            save(checkpoints, state, settings, losses)
            print(f"step {len(losses)}: {np.mean(losses[-20:]):.3f} bits per byte")

    plot_losses(losses).savefig(folder / "loss.png", dpi=150)
    print(f"{len(paragraphs)} paragraphs, on {jax.device_count()} x {jax.devices()[0].device_kind}")
    print(f"compilation {compilation:8.3f} s")
    print(f"step        {1e3 * training / (args.steps - first):8.3f} ms with {library}'s {settings.cell.upper()}")
    print(f"Wrote the checkpoint and loss.png to {folder}")


if __name__ == "__main__":
    main()
