import gc
import os
import shutil
from pathlib import Path

# PyTorch, onnxruntime and the tests' subprocesses share the GPU with this process.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("KERAS_BACKEND", "jax")
# The tests' arrays are tiny, so optimizing a function takes XLA far longer than running it.
# The flag would also change a GPU's code.
if not shutil.which("nvidia-smi"):
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes")
# The idle threads of NumPy and PyTorch spin, on cores that the other workers need.
if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, os.cpu_count() // int(workers))))

import jax
import pytest

from devices import has_kernels

jax.config.update("jax_num_cpu_devices", 2)
# Tracing makes millions of objects that live on, and by default Python looks for cycles after every 700.
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--repeats", type=int, default=1000, help="runs of each geometry on a GPU; 1 suits a sanitizer")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_kernels():
        pytest.skip(f"needs a GPU that the kernels run on, and the default device is {jax.devices()[0].device_kind}")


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
