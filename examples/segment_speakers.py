"""Finds who speaks when in a recording with pyannote's segmentation-3.0, and writes an RTTM file and a timeline.

This is segmentation, not diarization. Speakers are matched from each 10 s window to the next, but voices are not
clustered across the recording: there are three labels, and a speaker who pauses for about ten seconds may come back
under another.
"""

import argparse
import itertools
import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float, Int
from matplotlib.figure import Figure
from tqdm import tqdm

from _audio import SAMPLE_RATE, read_audio
from _model_files import find_model
from _pyannote import CLASS_SPEAKERS, FRAME_HOP, FRAME_SIZE, FRAMES, HOP, WINDOW, Segmentation

DEFAULT_MODEL = "hf://onnx-community/pyannote-segmentation-3.0/onnx/model.onnx"
SPEAKERS = CLASS_SPEAKERS.shape[1]
GPU_BATCH_SIZE, CPU_BATCH_SIZE = 512, 16


class Turn(NamedTuple):
    start: float
    end: float
    speaker: int


def load_model(path: Path, *, flax_lstm: bool = False) -> Segmentation:
    return Segmentation(path, flax_lstm=flax_lstm)


def count_windows(samples: int) -> int:
    """The windows that cover a recording; the last is padded with silence."""
    return max(0, math.ceil((samples - WINDOW) / HOP)) + 1


def batch_samples(batch_size: int) -> int:
    return WINDOW + (batch_size - 1) * HOP


def compile_model(model: Segmentation, batch_size: int) -> Callable[[np.ndarray], Array]:
    """Compiles the whole model as one program, from the audio of `batch_size` windows to each frame's class."""
    graph, state = nnx.split(model)

    @jax.jit
    def classify(state: nnx.State, audio: Float[Array, " samples"]) -> Int[Array, "windows frames"]:
        return nnx.merge(graph, state)(audio).argmax(axis=-1).astype(jnp.int8)

    compiled = classify.lower(state, jax.ShapeDtypeStruct((batch_samples(batch_size),), jnp.float32)).compile()
    return lambda audio: compiled(state, audio)


def classify_windows(
    classify: Callable[[np.ndarray], Array], audio: Float[np.ndarray, " samples"], batch_size: int
) -> Int[np.ndarray, "windows frames"]:
    """Runs the model over a recording, a batch at a time, so that its activations do not grow with the recording."""
    windows, samples = count_windows(len(audio)), batch_samples(batch_size)
    batches: list[Array] = []
    for first in tqdm(range(0, windows, batch_size), desc="Segmenting", unit="batch", delay=1):
        stretch = audio[first * HOP :][:samples]
        batches.append(classify(stretch if len(stretch) == samples else np.pad(stretch, (0, samples - len(stretch)))))
        # Stay one batch ahead of the device: the next transfer overlaps this batch's work.
        jax.block_until_ready(batches[-2:-1])
    return np.concatenate(jax.device_get(batches))[:windows]


def stitch(classes: Int[np.ndarray, "windows frames"]) -> Bool[np.ndarray, "time speakers"]:
    """Joins the windows by majority vote, after renumbering each one's speakers to agree best with those before it."""
    starts = np.rint(np.arange(len(classes)) * HOP / FRAME_HOP).astype(int)
    votes = np.zeros((starts[-1] + FRAMES, SPEAKERS), np.float32)
    voters = np.zeros((len(votes), 1), np.float32)
    orders = np.array(list(itertools.permutations(range(SPEAKERS))))
    for start, window in zip(starts, classes, strict=True):
        frames = slice(start, start + FRAMES)
        active = CLASS_SPEAKERS.take(window, axis=0)
        overlap = votes[frames].T @ active
        best = orders[overlap[np.arange(SPEAKERS), orders].sum(axis=1).argmax()]
        votes[frames] += active.take(best, axis=1)
        voters[frames] += 1
    return votes > voters / 2


def find_turns(active: Bool[np.ndarray, "time speakers"], duration: float) -> list[Turn]:
    """Returns each run of a speaker's frames, in order of time. A frame stands for the middle of what it reads."""
    turns = []
    for speaker, frames in enumerate(active.T):
        edges = np.flatnonzero(np.diff(frames, prepend=False, append=False))
        seconds = np.minimum((edges * FRAME_HOP + (FRAME_SIZE - FRAME_HOP) / 2) / SAMPLE_RATE, duration)
        turns += [Turn(start, end, speaker) for start, end in seconds.reshape(-1, 2).tolist() if end > start]
    return sorted(turns)


def format_rttm(turns: list[Turn], recording: str) -> str:
    name = "_".join(recording.split())  # RTTM's fields are separated by spaces.
    return "".join(
        f"SPEAKER {name} 1 {start:.3f} {end - start:.3f} <NA> <NA> speaker_{speaker} <NA> <NA>\n"
        for start, end, speaker in turns
    )


def plot_timeline(turns: list[Turn], duration: float, title: str) -> Figure:
    figure = Figure(figsize=(10, 2.2), layout="constrained")
    axes = figure.subplots()
    for speaker in range(SPEAKERS):
        spans = [(turn.start, turn.end - turn.start) for turn in turns if turn.speaker == speaker]
        axes.broken_barh(spans, (speaker - 0.4, 0.8), color=f"C{speaker}")
    axes.set_yticks(range(SPEAKERS), [f"speaker_{speaker}" for speaker in range(SPEAKERS)])
    axes.set(xlim=(0, duration), ylim=(SPEAKERS - 0.5, -0.5), xlabel="seconds")
    axes.set_title(title, parse_math=False)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a WAV, FLAC, Ogg or MP3 file of any sample rate and channel count")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="an ONNX file's path or hub address (%(default)s)")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for NAME.rttm and NAME.timeline.png")
    parser.add_argument(
        "--batch-size", type=int, help=f"the most windows in one call ({GPU_BATCH_SIZE}, or {CPU_BATCH_SIZE} on a CPU)"
    )
    parser.add_argument("--flax-lstm", action="store_true", help="use Flax's own LSTM, to compare the time")
    args = parser.parse_args(argv)
    if args.batch_size is not None and args.batch_size < 1:
        parser.error(f"--batch-size must be at least 1, got {args.batch_size}")

    try:
        started = time.perf_counter()
        audio = read_audio(args.audio)
        reading = time.perf_counter() - started
        args.output.mkdir(parents=True, exist_ok=True)
        model = load_model(find_model(args.model), flax_lstm=args.flax_lstm)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")

    # Batches of one size need one compilation; of the least size, they waste the least on padding.
    duration, windows = len(audio) / SAMPLE_RATE, count_windows(len(audio))
    limit = args.batch_size or (CPU_BATCH_SIZE if jax.default_backend() == "cpu" else GPU_BATCH_SIZE)
    batch_size = math.ceil(windows / math.ceil(windows / limit))

    started = time.perf_counter()
    classify = compile_model(model, batch_size)
    compiled = time.perf_counter()
    classes = classify_windows(classify, audio, batch_size)
    classified = time.perf_counter()
    turns = find_turns(stitch(classes), duration)
    stitched = time.perf_counter()

    rttm, timeline = (args.output / f"{args.audio.stem}{suffix}" for suffix in (".rttm", ".timeline.png"))
    rttm.write_text(format_rttm(turns, args.audio.stem), encoding="utf-8")
    plot_timeline(turns, duration, args.audio.name).savefig(timeline, dpi=150)
    print(f"{duration:.1f} s of audio, {windows} windows in batches of {batch_size}, on {jax.devices()[0].device_kind}")
    print(f"reading     {reading:8.3f} s")
    print(f"compilation {compiled - started:8.3f} s")
    print(f"model       {classified - compiled:8.3f} s with {'Flax' if args.flax_lstm else 'jax_lstm'}'s LSTM")
    print(f"stitching   {stitched - classified:8.3f} s")
    print(f"Wrote {len(turns)} turns to {rttm} and {timeline}")


if __name__ == "__main__":
    main()
