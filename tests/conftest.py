import os
from pathlib import Path

# PyTorch, onnxruntime and the tests' subprocesses share the GPU with this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The interpreter needs a thread for each warpgroup of a team, however few cores there are.
os.environ.setdefault("PJRT_NPROC", "16")
os.environ.setdefault("KERAS_BACKEND", "jax")

import jax
import pytest

from devices import has_hopper

jax.config.update("jax_num_cpu_devices", 2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_hopper():
        pytest.skip(f"needs a Hopper GPU, and the default device is {jax.devices()[0].device_kind}")


@pytest.fixture(scope="session")
def data():
    """The folder of real models and recordings."""
    if not (folder := os.environ.get("JAX_LSTM_TEST_DATA")):
        pytest.skip("needs real models: set JAX_LSTM_TEST_DATA to their folder")
    return Path(folder).resolve()


@pytest.fixture
def cpu():
    """Runs a test on the CPU, even beside a GPU."""
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture
def strict_cpu(cpu):
    """Runs a test on the CPU with implicit dtype and rank promotion forbidden."""
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
