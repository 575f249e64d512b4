"""What the user is told when the kernels cannot run a call."""

import functools
import warnings

from jax_lstm._core.arguments import LIBRARIES

SYMBOLIC = "the kernels are planned for a known batch size and length, and this call has a symbolic one"


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(
        f"jax_lstm runs this layer as a lax.scan, which is much slower than its GPU kernels: {reason}. "
        'Pass implementation="xla" to ask for that without a warning.',
        skip_file_prefixes=LIBRARIES,
    )


def cannot_run(reason: str, error: type[Exception] = ValueError) -> Exception:
    return error(f'implementation="mosaic" cannot run this call: {reason}. Pass implementation="xla" or None.')


def leave_kernels(may: bool, reason: str, error: type[Exception] = ValueError) -> None:
    """Warns that the scan takes over, if it `may`."""
    if not may:
        raise cannot_run(reason, error)
    warn_once(reason)
