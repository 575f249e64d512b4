import functools

import numpy as np
import pytest
from stand_in import stand_in  # noqa: F401

import jax_lstm
import own_cell


@pytest.mark.slow
def test_the_cell_learns_to_remember_on_the_kernels_as_in_lax_scan(kernels, monkeypatch, tmp_path):
    monkeypatch.setitem(own_cell.SCANS, "jax_lstm.scan", functools.partial(jax_lstm.scan, implementation="mosaic"))
    runs = own_cell.main(f"--updates 200 --length 20 --hidden 16 --batch-size 32 --output {tmp_path}".split())
    (ours, _), (plain, _) = runs.values()
    assert "backward" in [name for name, *_ in kernels.traced]
    np.testing.assert_allclose(ours[:20], plain[:20], rtol=1e-3)
    assert np.mean(ours[-10:]) < own_cell.GUESS / 10
    assert (tmp_path / "loss.png").stat().st_size


@pytest.mark.parametrize("arguments", [["--length", "1"], ["--output", __file__]])
def test_bad_arguments(capsys, arguments):
    with pytest.raises(SystemExit):
        own_cell.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
