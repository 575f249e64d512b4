"""What we aim for on an H100 at the default precision, forward and in training."""

from typing import Any

from benchmarking.shapes import Shape

_MILLISECONDS = {
    "pyannote-b32": (0.80, 2.2),
    "pyannote-b256": (1.4, 5.0),
    "dprnn": (0.40, 1.9),
    "hydrology": (0.40, 1.2),
    "small-h64": (0.40, 1.0),
    "encodec": (0.90, 2.2),
    "gru-denoise": (0.58, 1.35),
    "wide-h768": (1.35, 3.6),
    "wide-h1024": (1.0, 2.9),
    "ge2e": (5.0, 16),
    "basecall-h1024": (16.5, 54),
    "legged-rl": (0.78, 2.75),
    "awd-h1150": (1.7, 5.2),
    "wide-h2048": (1.0, 2.7),
    "slstm": (0.76, 2.07),
}
# Over cuDNN with TF32, by the GPU whose source the H100 runs.
_SPEED_UPS = {
    None: {
        "pyannote-b1": (9, 6),
        "vad-b1": (4.5, 4),
        "kokoro-b1": (8, 6),
        "ppo": (3, 2.5),
        "gru-ppo": (1.9, 2.4),
        "gru-crnn": (4, 4),
        "gru-dual": (6.5, 6.5),
        "gru-vocoder": (7, 8),
        "gru-h1024": (3.5, 2.7),
        "lstmp-small": (15, 15),
        "lstmp-speaker": (2, 1.8),
    },
    "A100": {
        "pyannote-b32": (7, 5),
        "pyannote-b256": (7, 4.5),
        "dprnn": (8, 6),
        "kokoro-b1": (4.5, 4.5),
        "hydrology": (3.5, 3.5),
        "encodec": (4, 5),
        "wide-h1024": (2.8, 2.4),
    },
}
# For a user's cell: a multiple of the time of our LSTM with its sizes, and the milliseconds to add to that.
_MULTIPLES = {
    1.5: ["elman", "leaky_relu_rnn", "mgu_with_resets", "zoneout_lstm", "light_gru", "spiking"],
    2.5: ["layer_norm_gru", "reset_first_gru", "dropout_lstm", "closed_form"],
    3.5: ["layer_norm_lstm"],
}
_OVER_LSTM = {"plain_lstm": (1.15, (0.02, 0.02))} | {
    name: (multiple, (0.03, 0.06)) for multiple, names in _MULTIPLES.items() for name in names
}


def targets(shape: Shape, train: bool, as_gpu: str | None) -> dict[str, Any]:
    """A shape's `target`, which is a speed-up, its `target_ms` or its `target_over_lstm`, if it has one."""
    if shape.user_cell in _OVER_LSTM:
        multiple, added = _OVER_LSTM[shape.user_cell]
        return {"target_over_lstm": (multiple, added[train])}
    tables = {"target": _SPEED_UPS.get(as_gpu, {}), "target_ms": {} if as_gpu else _MILLISECONDS}
    return {key: table[shape.name][train] for key, table in tables.items() if shape.name in table}
