import functools
import re

import jax
import numpy as np
import pytest

import recurrent_ppo as ppo


@pytest.mark.slow
@pytest.mark.parametrize("cell", ppo.CELLS)
def test_only_the_agents_with_memory_solve_the_task(cell, tmp_path, capsys):
    ppo.main(["--cell", cell, "--seeds", "2", "--updates", "40", "--output", str(tmp_path)])
    printed = capsys.readouterr()
    remembering, guessing = np.array(re.findall(r"([\d.]+) +([\d.]+) +reward per episode", printed.out), float)
    assert remembering.min() > 0.95
    np.testing.assert_allclose(guessing, 1 / ppo.DOORS, atol=0.06)
    assert "Training" in printed.err
    assert (tmp_path / "rewards.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_one_call_with_resets_replays_a_rollout():
    """PPO's ratios must start at 1, also for the episodes that began in the rollout before."""
    agent = ppo.Agent("gru", 8)

    @jax.jit
    def second_rollout():
        run = ppo.start(agent, 6, 0, np.True_)
        collect = functools.partial(jax.lax.scan, lambda run, _: ppo.act(agent, run), length=ppo.ROLLOUT_STEPS)
        run, _ = collect(run)
        _, rollout = collect(run)
        return rollout, agent.apply(run.variables, run.carry, rollout.observations, rollout.resets)[2]

    with jax.default_matmul_precision("highest"):
        rollout, values = second_rollout()
    assert 0 < rollout.resets.mean() < 0.3 and not rollout.resets[0].all()
    np.testing.assert_array_equal(rollout.resets[1:], rollout.dones[:-1])
    np.testing.assert_allclose(values, rollout.values, atol=1e-5)


def test_an_output_that_is_a_file_gets_a_message(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit, match="Give another --output"):
        ppo.main(["--output", str(tmp_path / "file")])


@pytest.mark.gpu
@pytest.mark.parametrize("cell", ppo.CELLS)
def test_the_kernels_solve_the_task(cell):
    rewards = ppo.train(ppo.Agent(cell, 32, "mosaic"), seeds=4, envs=32, updates=60)
    remembering, guessing = rewards[..., -5:].mean(axis=-1)
    assert remembering.min() > 0.95
    np.testing.assert_allclose(guessing, 1 / ppo.DOORS, atol=0.06)
