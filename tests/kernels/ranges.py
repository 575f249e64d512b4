"""Calls whose values lie anywhere in float32's range, and the rule that the kernels' results must keep on them."""

import dataclasses
import functools

import jax
import numpy as np

import jax_lstm
from reference import random_array, random_carry, random_weights, reference_gradients, reference_lstm, rounding_to_tf32


@dataclasses.dataclass
class Problem:
    """Its arrays are NumPy's, to be changed in place."""

    weights: jax_lstm.LSTMWeights | jax_lstm.GRUWeights
    x: np.ndarray
    dy: np.ndarray
    carry: object
    lengths: np.ndarray
    resets: np.ndarray

    @classmethod
    def of(cls, batch, steps, width, hidden, seed=0, **config):
        weights = jax.tree.map(np.array, random_weights(width, hidden, seed=seed, **config))
        x, dy = (random_array(batch, steps, n, seed=seed + n) for n in (width, weights.config.output_size))
        carry = jax.tree.map(np.zeros_like, random_carry(weights.config, batch))
        return cls(weights, x, dy, carry, np.full(batch, steps, np.int32), np.zeros((batch, steps), bool))

    def gate(self, name, gate, layer=0):
        """A view of one gate's rows in an array of a layer."""
        hidden = self.weights.config.hidden_size
        return getattr(self.weights.layers[layer], name)[:, gate * hidden : (gate + 1) * hidden]

    def without_biases(self):
        for layer in self.weights.layers:
            for bias in jax.tree.leaves((layer.b, layer.b_hn)):
                bias[...] = 0

    @property
    def arguments(self):
        return self.weights, self.x, self.dy, self.carry, self.lengths, self.resets


def solve(weights, x, dy, carry, lengths, resets, precision=None, implementation="mosaic"):
    """The output, and the gradients of the weights, the input and the carry, on the kernels."""
    run = functools.partial(getattr(jax_lstm, weights.config.cell), precision=precision, implementation=implementation)
    y, pull_back = jax.vjp(lambda *floats: run(*floats, lengths, resets)[1], weights, x, carry)
    return y, *pull_back(dy)


def references(problem):
    """The results in float64, in float32, and with the operands rounded to TF32.

    Either of the first two will do, since float32 rounds one minus a large gate to zero.
    """
    with rounding_to_tf32():
        tf32 = _reference(*problem.arguments)
    return _reference(*problem.arguments), _by_scan(*problem.arguments, precision="highest"), tf32


def _scans_on_gpu(problem):
    """For a narrow input, XLA's default product may be float32, so x and W are rounded first."""
    weights, x, *rest = problem.arguments
    float32, layers = _by_scan(*problem.arguments, precision="highest"), weights.layers
    first = dataclasses.replace(layers[0], w=_to_tf32(layers[0].w))
    return float32, float32, _by_scan(dataclasses.replace(weights, layers=(first, *layers[1:])), _to_tf32(x), *rest)


@np.errstate(all="ignore")
def breaches(problem, results, references=references):
    """The arrays, and the rows of the output and of dx, that are within neither 3e-3 nor five times TF32's error.

    What lies outside float32's range, or passes it on the way, is not owed.
    """
    paths, found = [path for path, _ in jax.tree.leaves_with_path(results)], {}
    arrays = (map(np.float64, jax.device_get(jax.tree.leaves(each))) for each in (results, *references(problem)))
    for path, got, want, other, rounded in zip(paths, *arrays, strict=True):
        for part in (..., *range(len(want) * (path[0].idx in (0, 2)))):
            size, theirs = np.linalg.norm(want[part]), np.linalg.norm(rounded[part] - want[part])
            ours = np.fmin(*(np.linalg.norm(got[part] - each[part]) for each in (want, other)))
            if not ours <= max(3e-3 * size, 5 * theirs, 1e-33) and np.abs([want[part], other[part]]).max() < 1e37:
                found[jax.tree_util.keystr(path), part] = f"{ours / size:.1e}, TF32 {theirs / size:.1e}"
    return found


def breaches_on_gpu(problem, results):
    """`breaches` for a problem that is too large for a CPU. Only the rows that differ from the GPU's scan go there.

    Among many rows, float32's rounding decides the sign of a saturated gate in a few, and two programs then differ.
    """
    found = breaches(problem, results, _scans_on_gpu)
    rows = np.unique([part for _, part in found if part is not ...])
    if not rows.size:
        return found
    rows = np.resize(rows, 1 << max(2, (rows.size - 1).bit_length()))  # each count is compiled anew
    (y, dweights, dx, dcarry), (weights, x, dy, carry, lengths, resets) = jax.device_get(results), problem.arguments
    carry, dcarry = jax.tree.map(lambda state: state[:, rows], (carry, dcarry))
    few = Problem(weights, x[rows], dy[rows], carry, lengths[rows], resets[rows])
    with jax.default_device(jax.devices("cpu")[0]):
        again = breaches(few, (y[rows], dweights, dx[rows], dcarry))
    confirmed = {(name, rows[part]) for name, part in again if part is not ...}
    return {key: errors for key, errors in found.items() if key[1] is ... or key in confirmed}


_by_scan = jax.jit(functools.partial(solve, implementation="xla"), static_argnames="precision")

_to_tf32 = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10)


def _reference(weights, x, dy, carry, lengths, resets):
    cotangents = jax.tree.map(np.zeros_like, carry), np.nan_to_num(dy)
    y = reference_lstm(weights, x, carry, lengths, resets)[1]
    return y, *reference_gradients(weights, x, cotangents, carry, lengths, resets)


# Each of these changes an ordinary problem, by amounts that it draws.


def _powers(rng, shape, span):
    return np.float32(10) ** rng.uniform(-span, span, shape).astype(np.float32)


def features_far_apart(p, rng):
    sizes = _powers(rng, p.x.shape[2], rng.choice([3, 6, 15]))
    p.x *= sizes
    p.weights.layers[0].w[...] /= sizes


def an_ignored_timestamp(p, rng):
    p.x[..., 0], p.weights.layers[0].w[..., 0] = 1.7e12, 0


def a_missing_value(p, rng):
    """Half of the gates have no weight for it, and the loss is a mean."""
    p.x[-1, 1, 3] = 9.96921e36
    p.weights.layers[0].w[:, :: rng.choice([2, 10**6]), 3] = 0
    p.dy /= 1e6


def tiny_readings(p, rng):
    p.without_biases()
    p.x *= np.float32(10 ** rng.uniform(-25, -8))


def rows_far_apart(p, rng):
    p.without_biases()
    p.x *= _powers(rng, (len(p.x), 1, 1), 12) * np.float32(1e-11)


def steps_far_apart(p, rng):
    p.x *= _powers(rng, (*p.x.shape[:2], 1), 15)


def a_tiny_start(p, rng):
    """Only those steps have a cotangent."""
    p.without_biases()
    p.x[:, :3] *= np.float32(1e-13)
    p.dy[:, 3:] = 0


def a_start_of_zeros_with_large_cotangents(p, rng):
    p.without_biases()
    p.x[:, :2] = 0
    p.dy[:, :2] *= np.float32(1e12)


def cotangents_far_apart(p, rng):
    p.dy *= _powers(rng, (len(p.dy), 1, 1), 18) * _powers(rng, (1, p.dy.shape[1], 1), 8)


def huge_cotangents(p, rng):
    p.dy *= np.float32(1e35)


def shut_gates(p, rng):
    """An LSTM's output or input gate, and a GRU's update gate."""
    gate, sign = (rng.choice([0, 3]), -1) if p.weights.config.cell == "lstm" else (1, 1)
    p.gate("b", gate)[...] = sign * rng.uniform(9, 40)


def a_bias_for_each_gate(p, rng):
    """Each is shut in every unit, or ordinary."""
    for gate in range(p.weights.layers[0].b.shape[1] // p.weights.config.hidden_size):
        p.gate("b", gate)[...] -= rng.choice([0, rng.uniform(15, 45)], p=[1, 0] if gate == 2 else [0.3, 0.7])


def _exact_in_tf32(p):
    """TF32 then has little error of its own, behind which to hide ours."""
    p.x[...], p.weights.layers[0].w[...] = _to_tf32(p.x), _to_tf32(p.weights.layers[0].w)


def a_gate_that_its_input_shuts(p, rng, update=(10.2, 11)):
    """An LSTM's output gate, and a GRU's update gate.

    Past 11, one minus that has so few bits that two float32 programs break the rule on each other in some rows.
    """
    gate, sizes = (3, (-13, -15)) if p.weights.config.cell == "lstm" else (1, update)
    p.x[..., 0], p.weights.layers[0].w[..., 0] = 1, 0
    p.gate("w", gate)[..., 0] = np.interp(rng.random(p.gate("b", gate).shape), (0, 1), sizes)
    _exact_in_tf32(p)


def a_bias_that_makes_up_for_many_products(p, rng):
    """Each is small. The gate is a sigmoid's or the candidate's."""
    gate, features = rng.choice([1, 2]), p.x.shape[2] - 4
    p.x[..., :features], p.weights.layers[0].w[..., :features] = 3.75, 0
    p.gate("w", gate)[..., :features] = 1.25
    p.gate("b", gate)[...] -= 3.75 * 1.25 * features
    _exact_in_tf32(p)


def long_memory(p, rng):
    p.gate("b", 1)[...] = 9
    if p.weights.config.cell == "lstm":
        p.gate("b", 0)[...] = -9


def biases_far_apart(p, rng):
    for layer in p.weights.layers:
        layer.b[...] *= _powers(rng, layer.b.shape, 30)


def tiny_input_and_large_weights(p, rng):
    size = np.float32(10 ** rng.uniform(-30, 30))
    p.x *= size
    p.weights.layers[0].w[...] /= size


def one_huge_weight(p, rng):
    getattr(p.weights.layers[0], rng.choice(["w", "r"]))[0, 5, 7] = 1e12


def an_initial_state_of_any_size(p, rng):
    """Its weights make up for a large one."""
    size = np.float32(10 ** rng.uniform(-15, 15))
    p.carry = jax.tree.map(lambda state: state * size, random_carry(p.weights.config, len(p.x)))
    for layer in p.weights.layers:
        layer.r[...] /= max(size, 1)
    for layer in p.weights.layers[1:]:
        layer.w[...] /= max(size, 1) ** (p.weights.config.cell == "gru")


def units_far_apart(p, rng):
    """Half of the first layer's units are shut, and the weights that read them make up for it."""
    gate, sign = (3, -1) if p.weights.config.cell == "lstm" else (1, 1)
    p.gate("b", gate)[:, ::2] = sign * 28
    first, *others = p.weights.layers
    (others[0].w if others else first.r if first.proj is None else first.proj)[..., ::2] *= 1e11


def ragged(p, rng):
    p.lengths[1:] = rng.integers(0, p.x.shape[1] + 1, len(p.x) - 1)
    p.resets[...] = rng.random(p.resets.shape) < 0.1
    p.dy[np.arange(p.x.shape[1]) >= p.lengths[:, None]] = np.nan


OF_INPUTS = [features_far_apart, an_ignored_timestamp, a_missing_value, tiny_readings, rows_far_apart, steps_far_apart]
OF_INPUTS += [a_tiny_start, a_start_of_zeros_with_large_cotangents, tiny_input_and_large_weights]
OF_WEIGHTS = [shut_gates, long_memory, biases_far_apart, one_huge_weight, an_initial_state_of_any_size, units_far_apart]
OF_WEIGHTS += [a_bias_for_each_gate]
OF_BOTH = [a_gate_that_its_input_shuts, a_bias_that_makes_up_for_many_products]
CHANGES = [*OF_INPUTS, *OF_WEIGHTS, *OF_BOTH, cotangents_far_apart, huge_cotangents, ragged]


def draw(seed, *sizes, **config):
    """A problem with a change of its inputs, and maybe one of its weights, its cotangents and its lengths."""
    rng, problem = np.random.default_rng(seed), Problem.of(*sizes, seed=seed, **config)
    changes = [rng.choice(OF_INPUTS), rng.choice(OF_WEIGHTS), cotangents_far_apart, ragged]
    changes = [change for n, change in enumerate(changes) if n == 0 or rng.random() < 0.5]
    with np.errstate(over="ignore"):
        for change in changes:
            change(problem, rng)
    problem.dy = np.clip(problem.dy, -1e30, 1e30)
    return problem, [change.__name__ for change in changes]
