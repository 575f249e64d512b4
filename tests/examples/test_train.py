import json
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import train

SMALL = train.Settings(hidden=16, layers=2, length=96, batch_size=4)


def losses_of(settings, devices, steps):
    mesh, model = Mesh(devices, ("batch",)), train.LanguageModel(settings)
    state = train.initial_state(model, mesh)
    step = train.compile_step(model, state, settings, mesh)
    return step, train.run_steps(step, state, train.load_paragraphs(settings.length), settings, range(steps))[1]


def run(folder, *flags):
    """Runs the program at a small size, and returns the losses in its checkpoint."""
    train.main(["--hidden", "16", "--layers", "1", "--length", "32", "--output", str(folder), *flags])
    (path,) = folder.glob("*/checkpoints/*/run/metadata")
    return json.loads(path.read_text())["losses"]


def test_batches_are_ragged():
    settings = train.Settings()
    batch = train.draw_batch(train.load_paragraphs(settings.length), settings, step=0)
    lengths = np.count_nonzero(batch, axis=1)
    assert len(set(lengths)) > 10
    np.testing.assert_array_equal(batch[:, 1:] != 0, np.arange(settings.length) < lengths[:, None])


@pytest.mark.slow
def test_a_sharded_batch_trains_like_flax_on_one_device():
    devices = jax.devices("cpu")
    with jax.default_device(devices[0]):
        step, sharded = losses_of(SMALL, devices, 30)
        _, flax = losses_of(train.Settings(**vars(SMALL) | {"flax_lstm": True}), devices[:1], 30)
    assert step.input_shardings[0][1].shard_shape((4, 97)) == (2, 97)
    assert "all-reduce" in step.as_text()
    assert "all-gather" not in step.as_text()
    np.testing.assert_allclose(sharded, flax, rtol=1e-4)
    assert sharded[-1] < sharded[0] - 1


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, capsys):
    unbroken = run(tmp_path / "unbroken", "--steps", "12")
    assert (tmp_path / "unbroken" / "jax_lstm" / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert re.search(r"compilation .* s\nstep .* ms with jax_lstm's LSTM", capsys.readouterr().out)

    assert len(run(tmp_path / "resumed", "--steps", "5")) == 5
    np.testing.assert_allclose(run(tmp_path / "resumed", "--steps", "12"), unbroken, rtol=1e-5)
    assert "Resuming from step 5" in capsys.readouterr().out

    assert len(run(tmp_path / "resumed", "--steps", "12")) == 12
    assert "already at step 12" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"holds a run with Settings\(hidden=16"):
        run(tmp_path / "resumed", "--steps", "20", "--hidden", "8")


@pytest.mark.slow
def test_the_flag_switches_to_flaxs_lstm(tmp_path, capsys):
    assert len(run(tmp_path, "--steps", "2", "--flax-lstm")) == 2
    assert (tmp_path / "flax" / "loss.png").exists()
    assert "with flax's LSTM" in capsys.readouterr().out


@pytest.mark.slow
def test_a_gru_learns_as_flaxs_does(tmp_path, capsys):
    ours = run(tmp_path, "--steps", "30", "--cell", "gru")
    assert (tmp_path / "jax_lstm_gru" / "loss.png").exists()
    assert "with jax_lstm's GRU" in capsys.readouterr().out
    flax = run(tmp_path / "other", "--steps", "30", "--cell", "gru", "--flax-lstm")
    assert ours[-1] < ours[0] - 1
    # They start as one function. Then ours also trains b_hn, which NNX's cell lacks.
    np.testing.assert_allclose(ours[0], flax[0], rtol=1e-4)
    np.testing.assert_allclose(ours, flax, rtol=2e-2)


def test_an_output_that_is_a_file_gets_a_message(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="Give another --output"):
        run(tmp_path / "file")


@pytest.mark.gpu
def test_the_kernels_end_at_the_scan_paths_loss():
    """After 500 Adam steps, they differ from it by less than one seed does from another."""
    mesh, seeds = Mesh(jax.devices()[:1], ("batch",)), [train.Settings(length=128, seed=seed) for seed in range(3)]
    paragraphs = train.load_paragraphs(128)
    judged = [train.draw_batch(paragraphs, train.Settings(seed=3), step) for step in range(10)]

    def final_losses(implementation, runs):
        models = [train.LanguageModel(settings, implementation) for settings in runs]
        states = [train.initial_state(model, mesh) for model in models]
        step = train.compile_step(models[0], states[0], runs[0], mesh)
        assert ("mosaic_gpu" in step.as_text()) == (implementation == "mosaic")
        trained = [
            train.run_steps(step, state, paragraphs, settings, range(500))[0]
            for state, settings in zip(states, runs, strict=True)
        ]
        # A step reports the loss before its update. Every run is judged on the same paragraphs.
        return [np.mean([step(state, batch)[1] for batch in judged]) for state in trained]

    kernels, (scan,) = final_losses("mosaic", seeds), final_losses("xla", seeds[:1])
    print(f"bits per byte: kernels {np.round(kernels, 4)} for three seeds, scan path {scan:.4f} for the first")
    assert kernels[0] < 2.5
    assert abs(kernels[0] - scan) < np.ptp(kernels)
