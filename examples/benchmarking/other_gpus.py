"""Other cards' limits, and a way to give the card at hand their plan and their source."""

import contextlib
import dataclasses
from collections.abc import Iterator
from unittest import mock

import jax
from jax.experimental.mosaic.gpu import utils

from pallas_kernels import Device, device

# At least one of each architecture.
KNOWN = {
    "A100": Device.of((8, 0), 108),
    "RTX3060": Device.of((8, 6), 28),
    "Orin": Device.of((8, 7), 16),
    "L4": Device.of((8, 9), 58),
    "H100": Device.of((9, 0), 132),
    "H20": Device.of((9, 0), 78),
    "H100-slice": Device.of((9, 0), 16, partitioned=True),
    "B200": Device.of((10, 0), 148),
    "B300": Device.of((10, 3), 148),
    "Thor": Device.of((11, 0), 20),
    "RTX5090": Device.of((12, 0), 170),
    "GB10": Device.of((12, 1), 48),
}


def on_card(other: Device, card: Device) -> Device | None:
    """Another GPU's limits with no more multiprocessors than a card has, if that has all else that they allow."""
    if (
        other.shared_bytes > card.shared_bytes
        or other.max_cluster > card.max_cluster
        or other.has_wgmma > card.has_wgmma
    ):
        return None
    return dataclasses.replace(other, multiprocessors=min(other.multiprocessors, card.multiprocessors))


@contextlib.contextmanager
def emulate(name: str) -> Iterator[Device]:
    """Calls that are traced and lowered inside get the plan and the source of one of the `KNOWN` cards.

    The card at hand assembles that source, so Mosaic adds no instruction of a later architecture than its own.
    """
    card = device.read([each for each in jax.local_devices() if each.platform == "gpu"])
    if isinstance(card, str) or (limits := on_card(KNOWN[name], card)) is None:
        raise ValueError(f"This GPU cannot run the kernels of the {name}: {card}")
    jax.clear_caches()
    try:
        with (
            mock.patch.object(device, "read", lambda gpus: limits),
            mock.patch.object(utils, "_infer_arch", lambda: min(limits.capability, card.capability)),
        ):
            yield limits
    finally:
        jax.clear_caches()
