"""Made-up devices, for the choices that a call makes while it is traced."""

import types

import jax
import pytest

from jax_lstm._core.refusals import warn_once

HOPPER = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA H100", compute_capability="9.0", core_count=114)
AMPERE = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA A100", compute_capability="8.0", core_count=108)
THOR = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA Thor", compute_capability="11.0", core_count=20)
TURING = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5", core_count=40)
UNKNOWN = types.SimpleNamespace(platform="gpu", device_kind="NVIDIA X", compute_capability="13.0", core_count=148)
CPU = types.SimpleNamespace(platform="cpu", device_kind="cpu")


@pytest.fixture(name="machine")
def made_up_machine(monkeypatch):
    """Sets the devices that a traced call believes it may run on. It still runs on the CPU."""
    warn_once.cache_clear()
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        yield lambda *devices: monkeypatch.setattr(jax, "local_devices", lambda **_: list(devices))
    warn_once.cache_clear()
