"""Finds the speech in a recording with Silero's voice activity detector, twice, and prints the spans of both runs.

The first run takes 32 ms chunks one at a time and passes the LSTM's carry on, as a live stream would. The second
takes the whole file in one call.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float
from tqdm import tqdm

import jax_lstm
from _audio import SAMPLE_RATE, read_audio
from _model_files import find_model, read_model

CHUNK = 512  # New samples in a chunk.
CONTEXT = 64  # Samples of the previous chunk that come before them.
CHUNK_SECONDS = CHUNK / SAMPLE_RATE

# Speech starts at one probability and stops at a lower one. Shorter pauses and spans than these are ignored.
START_PROBABILITY, STOP_PROBABILITY = 0.5, 0.35
MIN_PAUSE_SECONDS, MIN_SPEECH_SECONDS = 0.1, 0.25

type Carry = tuple[Float[Array, "1 1 128"], Float[Array, "1 1 128"]]
type Detector = Callable[[Carry, np.ndarray], tuple[Carry, Array]]


class Silero(nnx.Module):
    """A spectrogram and four convolutions make one vector of each chunk, and an LSTM runs over those."""

    def __init__(self, path: Path, precision: str | None):
        read_model(path, "silero_vad_16k_sequence.onnx", inputs=3, first_kernel=(258, 1, 256))
        self.apply, params = jax_lstm.load_onnx_model(path, precision=precision)
        self.params = nnx.Param(params)

    def __call__(self, carry: Carry, chunks: Float[Array, "time 576"]) -> tuple[Carry, Float[Array, " time"]]:
        """Returns the carry after `chunks`, and each chunk's probability of speech."""
        c, h = carry
        outputs = self.apply(self.params.get_value(), {"input": chunks, "h": h, "c": c})
        return (outputs["cn"], outputs["hn"]), outputs["speech_probs"]


def initial_carry() -> Carry:
    return jnp.zeros((1, 1, 128)), jnp.zeros((1, 1, 128))


def split_chunks(audio: Float[np.ndarray, " samples"]) -> Float[np.ndarray, "time 576"]:
    """Cuts a recording into chunks with their context, with silence before the first and after the last sample."""
    padded = np.pad(audio, (CONTEXT, -len(audio) % CHUNK))
    return np.lib.stride_tricks.sliding_window_view(padded, CONTEXT + CHUNK)[::CHUNK]


def compile_detector(model: Silero, chunks: int) -> Detector:
    """Compiles the model for calls of `chunks` chunks. Its weights become constants, which makes a call cheaper."""
    shape = jax.ShapeDtypeStruct((chunks, CONTEXT + CHUNK), jnp.float32)
    return jax.jit(model.__call__).lower(initial_carry(), shape).compile()


def stream(detect: Detector, chunks: Iterable[Float[np.ndarray, " 576"]], latencies: list[float]) -> Iterator[float]:
    """Yields each chunk's probability, and records the seconds from samples on the host to the result on the host."""
    carry = initial_carry()
    for chunk in chunks:
        started = time.perf_counter()
        carry, probabilities = detect(carry, chunk[None])
        probability = np.asarray(probabilities).item()
        latencies.append(time.perf_counter() - started)
        yield probability


def speech_spans(probabilities: Iterable[float], duration: float) -> Iterator[tuple[float, float]]:
    """Yields the start and the end of each span of speech, in seconds, as soon as it is known to have ended."""
    start, end = None, 0.0
    for index, probability in enumerate(probabilities):
        now = (index + 1) * CHUNK_SECONDS
        if start is None and probability >= START_PROBABILITY:
            start = index * CHUNK_SECONDS
        if probability >= STOP_PROBABILITY:
            end = min(now, duration)
        elif start is not None and now - end >= MIN_PAUSE_SECONDS:
            if end - start >= MIN_SPEECH_SECONDS:
                yield start, end
            start = None
    if start is not None and end - start >= MIN_SPEECH_SECONDS:
        yield start, end


def print_spans(title: str, probabilities: Iterable[float], duration: float) -> None:
    print(title)
    spans = 0
    for start, end in speech_spans(probabilities, duration):
        tqdm.write(f"  speech {start:9.3f} to {end:9.3f} s")
        spans += 1
    if not spans:
        tqdm.write("  no speech")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", type=Path, help="a WAV, FLAC, Ogg or MP3 file of any sample rate and channel count")
    parser.add_argument(
        "--model",
        required=True,
        help="silero_vad_16k_sequence.onnx, which is in the silero-vad package: a path, or hf://OWNER/REPOSITORY/FILE",
    )
    parser.add_argument(
        "--precision",
        choices=["highest", "default"],
        default="highest",
        help="float32-grade products (highest, the default here) or, on a GPU, TF32-grade ones",
    )
    args = parser.parse_args(argv)

    try:
        audio = read_audio(args.audio)
        model = Silero(find_model(args.model), "highest" if args.precision == "highest" else None)
    except (OSError, ValueError) as error:
        sys.exit(f"error: {error}")
    chunks, duration = split_chunks(audio), len(audio) / SAMPLE_RATE

    started = time.perf_counter()
    detect_one, detect_all = (compile_detector(model, count) for count in (1, len(chunks)))
    compilation = time.perf_counter() - started

    latencies: list[float] = []
    arriving = tqdm(chunks, desc="Streaming", unit="chunk", leave=False, disable=None)
    print_spans("Chunk by chunk:", stream(detect_one, arriving, latencies), duration)

    started = time.perf_counter()
    probabilities = np.asarray(detect_all(initial_carry(), chunks)[1])
    whole_file = time.perf_counter() - started
    print_spans("In one call:", probabilities.tolist(), duration)

    median, slow = 1e3 * np.percentile(latencies, [50, 99])
    print(f"{duration:.1f} s of audio, {len(chunks)} chunks, on {jax.devices()[0].device_kind}")
    print(f"compilation   {compilation:8.3f} s")
    print(f"chunk latency {median:8.3f} ms median, {slow:.3f} ms at the 99th percentile")
    print(f"one call      {1e3 * whole_file:8.3f} ms")


if __name__ == "__main__":
    main()
