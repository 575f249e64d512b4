"""Reading recordings for the examples."""

from pathlib import Path

import numpy as np
import soundfile
import soxr
from jaxtyping import Float32
from tqdm import tqdm

SAMPLE_RATE = 16_000
_BLOCK_FRAMES = 1 << 20


def read_audio(path: Path) -> Float32[np.ndarray, " samples"]:
    """Returns a recording as 16 kHz mono. It is converted in blocks, so only the result is ever held whole."""
    blocks = []
    try:
        with (
            path.open("rb") as stream,
            soundfile.SoundFile(stream) as file,
            tqdm(desc="Reading", total=file.frames, unit="sample", unit_scale=True, delay=1) as progress,
        ):
            resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, num_channels=1)
            while len(block := file.read(_BLOCK_FRAMES, dtype="float32", always_2d=True)):
                if not np.isfinite(block).all():
                    raise ValueError(f"{path} holds NaN or infinite samples. Export the recording again.")
                blocks.append(resampler.resample_chunk(sum(block.T) / file.channels))
                progress.update(len(block))
            blocks.append(resampler.resample_chunk(np.zeros(0, np.float32), last=True))
    except soundfile.LibsndfileError as error:
        cause = error.error_string if path.stat().st_size else "The file is empty."
        raise ValueError(f"Cannot read {path} as audio. {cause} Give a WAV, FLAC, Ogg or MP3 recording.") from error
    audio = np.concatenate(blocks)
    if not audio.size:
        raise ValueError(f"{path} is empty: it has a header but no samples. Give a recording with sound in it.")
    return audio
