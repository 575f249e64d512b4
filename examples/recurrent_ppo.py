"""Trains recurrent PPO agents to remember a cue, with all seeds side by side under vmap.

An episode shows one of four cues, walks down a corridor of random length, and ends at four doors. The cue's door pays
1. Each seed also trains the same agent with its state reset at every step, which can only guess: it earns 0.25.
"""

import argparse
import functools
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray
from matplotlib.figure import Figure
from tqdm import trange

import jax_lstm
from _arguments import positive

DOORS = 4
SHORTEST, LONGEST = 3, 9  # The steps from the cue to the doors
ROLLOUT_STEPS, EPOCHS = 32, 4
DISCOUNT, GAE_LAMBDA, CLIP, VALUE_WEIGHT, ENTROPY_WEIGHT = 0.99, 0.9, 0.2, 0.5, 0.01
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.5), optax.adam(5e-3))
CELLS = {"gru": jax_lstm.linen.GRU, "lstm": jax_lstm.linen.LSTM}


class Episodes(NamedTuple):
    """The episode that each environment is in."""

    cue: Int[Array, " envs"]
    length: Int[Array, " envs"]
    position: Int[Array, " envs"]

    @classmethod
    def draw(cls, key: PRNGKeyArray, envs: int) -> "Episodes":
        cue, length = jax.random.randint(
            key, (envs, 2), jnp.array([[0, SHORTEST]]), jnp.array([[DOORS, LONGEST + 1]])
        ).T
        return cls(cue, length, jnp.zeros_like(cue))

    def observe(self) -> Float[Array, "envs features"]:
        """The cue at the first step, a signal at the doors, and nothing between them."""
        sign = jnp.select([self.position == 0, self.position == self.length], [self.cue, DOORS], default=-1)
        return jax.nn.one_hot(sign, DOORS + 1)

    def step(
        self, key: PRNGKeyArray, action: Int[Array, " envs"]
    ) -> tuple["Episodes", Float[Array, " envs"], Bool[Array, " envs"]]:
        """Returns the next state, the reward and whether the episode ended. A new one then begins at once."""
        done = self.position == self.length
        fresh, walked = Episodes.draw(key, len(action)), self._replace(position=self.position + 1)
        following = jax.tree.map(functools.partial(jnp.where, done), fresh, walked)
        return following, (done & (action == self.cue)).astype(jnp.float32), done


class Agent(nn.Module):
    """A policy and a value on one recurrent layer. It acts on one step at a time, and learns from whole rollouts."""

    cell: str
    hidden: int
    implementation: str | None = None

    @nn.compact
    def __call__(
        self, carry: Any, observations: Float[Array, "time envs features"], resets: Bool[Array, "time envs"]
    ) -> tuple[Any, Float[Array, "time envs doors"], Float[Array, "time envs"]]:
        """Returns the carry, the log-probabilities of the actions, and the values."""
        layer = CELLS[self.cell](self.hidden, time_major=True, implementation=self.implementation)
        carry, y = layer(nn.Dense(self.hidden)(observations), initial_carry=carry, resets=resets, return_carry=True)
        logits = nn.Dense(DOORS, kernel_init=nn.initializers.zeros)(y)
        return carry, nn.log_softmax(logits), nn.Dense(1)(y)[..., 0]


class Run(NamedTuple):
    """All that one agent's training carries from an update to the next."""

    key: PRNGKeyArray
    remembers: Bool[Array, ""]
    variables: Any
    optimizer_state: optax.OptState
    episodes: Episodes
    carry: Any


class Rollout(NamedTuple):
    observations: Float[Array, "time envs features"]
    resets: Bool[Array, "time envs"]
    actions: Int[Array, "time envs"]
    log_probabilities: Float[Array, "time envs doors"]
    values: Float[Array, "time envs"]
    rewards: Float[Array, "time envs"]
    dones: Bool[Array, "time envs"]


def start(agent: Agent, envs: int, seed: Int[Array, ""], remembers: Bool[Array, ""]) -> Run:
    key, weights_key, episodes_key = jax.random.split(jax.random.key(seed), 3)
    episodes = Episodes.draw(episodes_key, envs)
    variables = agent.init(weights_key, None, episodes.observe()[None], None)
    carry = CELLS[agent.cell](agent.hidden).initialize_carry(None, (envs, agent.hidden))
    return Run(key, remembers, variables, OPTIMIZER.init(variables), episodes, carry)


def act(agent: Agent, run: Run) -> tuple[Run, Rollout]:
    """One step in every environment, and its record."""
    key, action_key, episodes_key = jax.random.split(run.key, 3)
    observation, reset = run.episodes.observe(), (run.episodes.position == 0) | ~run.remembers
    carry, (log_probabilities,), (value,) = agent.apply(run.variables, run.carry, observation[None], reset[None])
    action = jax.random.categorical(action_key, log_probabilities)
    episodes, reward, done = run.episodes.step(episodes_key, action)
    record = Rollout(observation, reset, action, log_probabilities, value, reward, done)
    return run._replace(key=key, episodes=episodes, carry=carry), record


def advantages_of(rollout: Rollout, last_value: Float[Array, " envs"]) -> Float[Array, "time envs"]:
    """Generalized advantage estimates, which stop at the end of an episode."""
    discounts = jnp.where(rollout.dones, 0, DISCOUNT)
    errors = rollout.rewards + discounts * jnp.concatenate([rollout.values[1:], last_value[None]]) - rollout.values

    def earlier(later: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        error, discount = step
        advantage = error + GAE_LAMBDA * discount * later
        return advantage, advantage

    return jax.lax.scan(earlier, jnp.zeros_like(last_value), (errors, discounts), reverse=True)[1]


def update(agent: Agent, run: Run) -> tuple[Run, Float[Array, ""]]:
    """Collects a rollout and learns from it. Returns the mean reward of the episodes that ended in it."""
    first_carry = run.carry  # Episodes go on from one rollout into the next.
    run, rollout = jax.lax.scan(lambda run, _: act(agent, run), run, length=ROLLOUT_STEPS)
    advantages = advantages_of(rollout, act(agent, run)[1].values)
    targets, advantages = rollout.values + advantages, jax.nn.standardize(advantages, axis=(0, 1))

    def loss(variables: Any) -> Float[Array, ""]:
        # One call replays the whole rollout: `resets` clears the state wherever an episode began.
        _, log_probabilities, values = agent.apply(variables, first_carry, rollout.observations, rollout.resets)
        change = log_probabilities - rollout.log_probabilities
        ratio = jnp.exp(jnp.take_along_axis(change, rollout.actions[..., None], axis=-1)[..., 0])
        gain = jnp.minimum(ratio * advantages, ratio.clip(1 - CLIP, 1 + CLIP) * advantages)
        entropy = -(jnp.exp(log_probabilities) * log_probabilities).sum(axis=-1)
        return (VALUE_WEIGHT * (values - targets) ** 2 - gain - ENTROPY_WEIGHT * entropy).mean()

    def epoch(run: Run, _: None) -> tuple[Run, None]:
        updates, optimizer_state = OPTIMIZER.update(jax.grad(loss)(run.variables), run.optimizer_state)
        variables = optax.apply_updates(run.variables, updates)
        return run._replace(variables=variables, optimizer_state=optimizer_state), None

    return jax.lax.scan(epoch, run, length=EPOCHS)[0], rollout.rewards.sum() / rollout.dones.sum()


def train(agent: Agent, seeds: int, envs: int, updates: int) -> Float[np.ndarray, "2 seeds updates"]:
    """Returns the reward for each episode at every update, with memory and then without."""
    print(f"Compiling for {jax.devices()[0].device_kind}")
    started = time.perf_counter()
    starts = np.tile(np.arange(seeds), 2), np.repeat([True, False], seeds)
    runs = jax.jit(jax.vmap(functools.partial(start, agent, envs)))(*starts)
    update_all = jax.jit(jax.vmap(functools.partial(update, agent))).lower(runs).compile()
    compiled, history = time.perf_counter(), []
    for _ in (progress := trange(updates, desc="Training", unit="update", leave=False)):
        runs, rewards = update_all(runs)
        history.append(np.asarray(rewards).reshape(2, seeds))
        progress.set_postfix_str(
            "reward {:.2f}, without memory {:.2f}".format(*history[-1].mean(axis=1)), refresh=False
        )
    print(f"compilation {compiled - started:8.3f} s")
    print(f"update      {1e3 * (time.perf_counter() - compiled) / updates:8.3f} ms for {2 * seeds} agents")
    return np.stack(history, axis=-1)


def plot_rewards(rewards: Float[np.ndarray, "2 seeds updates"], envs: int, cell: str) -> Figure:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    steps = np.arange(1, rewards.shape[-1] + 1) * ROLLOUT_STEPS * envs
    for curves, color, label in zip(rewards, ("C0", "C1"), (cell.upper(), "the same without memory"), strict=True):
        axes.plot(steps, curves.T, color=color, linewidth=1, alpha=0.7)[0].set_label(label)
    axes.axhline(1 / DOORS, color="black", linestyle=":", label="guessing")
    axes.set(xlabel="environment steps", ylabel="reward per episode", ylim=(0, 1.05), title="One line for each seed")
    axes.legend(loc="center right")
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--cell", choices=CELLS, default="gru", help="the recurrent layer")
    parser.add_argument("--hidden", type=positive, default=32, help="its hidden size")
    parser.add_argument("--seeds", type=positive, default=4, help="agents with memory, and as many without")
    parser.add_argument("--envs", type=positive, default=32, help="environments for each agent")
    parser.add_argument("--updates", type=positive, default=60, help=f"rollouts of {ROLLOUT_STEPS} steps to learn from")
    parser.add_argument("--output", type=Path, default=Path("runs/ppo"), help="the folder for rewards.png")
    args = parser.parse_args(argv)
    try:
        args.output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"error: {error}. Give another --output.")

    rewards = train(Agent(args.cell, args.hidden), args.seeds, args.envs, args.updates)
    for label, final in zip(("with memory", "without"), rewards[..., -5:].mean(axis=-1), strict=True):
        print(f"{label:11}", *(f"{reward:5.2f}" for reward in final), " reward per episode, for each seed")
    plot_rewards(rewards, args.envs, args.cell).savefig(args.output / "rewards.png", dpi=150)
    print(f"Wrote {args.output / 'rewards.png'}")


if __name__ == "__main__":
    main()
