"""A sum whose operands are loaded into registers well before they are used."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx

_UNROLLED = 5  # iterations that the compiler unrolls, and whose loads would then all move to the front


def pipelined_sum[Item, Sums, Result](
    load: Callable[[Any, int], Item],
    add: Callable[[Any, int, Item, Sums], Sums],
    sums: Sums,
    start: Any,
    count: int,
    ahead: int,
    then: Callable[[], Result],
    short: bool,
) -> tuple[Sums, Result]:
    """Adds up items from `start` on, each loaded `ahead` items early, and calls `then` as the last loads arrive.

    An item's number comes as a value and a constant, which goes into the instructions. A loop whose body may be
    `short` is kept from being unrolled at any count.
    """
    ahead = min(ahead, count)
    iterations, rest = divmod(count - ahead, ahead)

    def run(first: Any, items: int, loaded: Sequence[Item], sums: Sums) -> tuple[list[Item], Sums]:
        loaded = list(loaded)
        for n in range(items):
            sums = add(first, n, loaded.pop(0), sums)
            loaded.append(load(first, n + ahead))
        return loaded, sums

    def iterate(number: Any, state: tuple[list[Item], Sums]) -> tuple[list[Item], Sums]:
        if iterations <= _UNROLLED or short:
            ptx.scheduling_barrier(number + 1)
        return run(start + rest + number * ahead, ahead, *state)

    loaded, sums = run(start, rest, [load(start, n) for n in range(ahead)], sums)
    if iterations:
        loaded, sums = lax.fori_loop(jnp.int32(0), jnp.int32(iterations), iterate, (loaded, sums))
    for n, item in enumerate(loaded):
        sums = add(start, count - ahead + n, item, sums)
        if n == ahead // 2:
            ptx.scheduling_barrier()
            result = then()
    return sums, result
