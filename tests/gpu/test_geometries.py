"""Each geometry's kernels, forward and backward."""

import contextlib
import threading

import jax
import jax.numpy as jnp
import pytest
import torch
from layers import Case
from schedules import schedules

pytestmark = pytest.mark.gpu


def cases(geometry, smallest):
    """The smallest of a family is tried with padded units, the largest with all its units."""
    if smallest:
        return Case(geometry, geometry.hidden - 3, geometry.sequences + 3, 19, time_major=True)
    return Case(geometry, geometry.hidden, 2 * geometry.sequences + 1, 21)


CASES = [cases(geometry, pick is min) for pick in (min, max) for geometry in schedules(pick)]


@contextlib.contextmanager
def another_kernel_running():
    """Keeps products of uneven lengths going on a stream of their own."""
    done = threading.Event()

    def multiply():
        matrices = [torch.randn(size, size, device="cuda") for size in (256, 640, 1024)]
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            while not done.is_set():
                for matrix in matrices * 8:
                    matrix @ matrix
                stream.synchronize()

    (thread := threading.Thread(target=multiply)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("case", CASES, ids=str)
def test_results_match_float64_and_repeat_bit_for_bit(case):
    problem = case.problem()
    arguments = jax.device_put(problem)
    first = jax.jit(case.run)(*arguments)
    errors = case.errors(problem, first)
    assert all(error < (2e-6 if case.highest else 2e-3) for error in errors.values()), errors
    if case.time_major:
        return

    @jax.jit
    def count_differences(arguments, first):
        def repeat(_, state):
            count, arguments = jax.lax.optimization_barrier(state)
            pairs = zip(jax.tree.leaves(case.run(*arguments)), jax.tree.leaves(first), strict=True)
            return count + jnp.stack([(a != b).any() for a, b in pairs]).any(), arguments

        return jax.lax.fori_loop(0, 1000, repeat, (0, arguments))[0]

    compiled = count_differences.lower(arguments, first).compile()
    with another_kernel_running():
        assert compiled(arguments, first) == 0
