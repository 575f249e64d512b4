"""What `make test` would install, for the GPUs that `nvidia-smi` reports."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(not shutil.which("make"), reason="needs make")


@pytest.mark.parametrize(
    ("report", "cuda"),
    [
        pytest.param("580.65.06, 9.0", "cuda13", id="H100"),
        pytest.param("590.44.01, 12.0", "cuda13", id="RTX 5090"),
        pytest.param("580.65.06, 7.5", "cuda13", id="T4"),
        pytest.param("580.65.06, 7.0", "cuda12", id="V100"),
        pytest.param("580.65.06, 8.0\n580.65.06, 7.0", "cuda12", id="A100 beside a V100"),
        pytest.param("535.104.05, 9.0", "cuda12", id="old driver"),
        pytest.param("515.65.01, 8.0", None, id="driver before CUDA 12"),
        pytest.param("No devices were found", None, id="no GPU"),
    ],
)
def test_one_cuda_version_is_installed_and_it_suits_every_gpu(tmp_path, report, cuda):
    (tool := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{report}'\n")
    tool.chmod(0o755)
    commands = subprocess.check_output(
        ["make", "--dry-run", "test", f"VENV={tmp_path}/venv"],
        cwd=Path(__file__).parent.parent,
        env={"PATH": f"{tmp_path}:{os.environ['PATH']}"},
        text=True,
    )
    assert (f"'.[test,{cuda}]'" if cuda else "'.[test]'") in commands
    assert ("'torch<2.11'" in commands) == (cuda == "cuda12")
    assert ("--group assembler" in commands) == (cuda is None)
