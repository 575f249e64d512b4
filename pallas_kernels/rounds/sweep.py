"""What a unit does at each step of one pass, and in which rounds."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from pallas_kernels.cell import Total
from pallas_kernels.cell.program import Constant, Program, Value


class Product(NamedTuple):
    """A `block` of the weights times the result that is its `vector`. An argument is the sum of its products."""

    block: int
    vector: int
    argument: int


class Sum(NamedTuple):
    """A total of results, and the arguments that get its one or two values."""

    total: Total
    arguments: Sequence[int]


class Round(NamedTuple):
    """What the units exchange at once."""

    products: Sequence[Product]
    sums: Sequence[Sum]

    @property
    def vectors(self) -> list[int]:
        return list(dict.fromkeys(each.vector for each in self.products))

    @property
    def gates(self) -> list[int]:
        """The arguments that its products give."""
        return list(dict.fromkeys(each.argument for each in self.products))


class Traced[Arguments, Results](NamedTuple):
    """A function of scalars as a program, with its arguments' and results' numbers in the pytrees that it has."""

    program: Program
    arguments: Arguments
    results: Results

    @classmethod
    def of(cls, function: Callable[[Arguments], Results], like: Arguments) -> "Traced[Arguments, Results]":
        (leaves, tree), out_trees = jax.tree.flatten(like), list[Any]()

        def flat(*values: Any) -> list[Any]:
            results, out_tree = jax.tree.flatten(function(jax.tree.unflatten(tree, values)))
            out_trees.append(out_tree)
            return results

        program = Program.of(flat, len(leaves))
        arguments, results = range(len(leaves)), range(len(program.results))
        return cls(program, jax.tree.unflatten(tree, arguments), jax.tree.unflatten(out_trees[0], results))

    def is_read(self, argument: int) -> bool:
        return argument in self.program.read

    def is_zero(self, result: int) -> bool:
        value = self.program.results[result]
        return isinstance(value, Constant) and value.value == 0


@dataclasses.dataclass(frozen=True, eq=False)
class Sweep[Arguments, Results]:
    """A pass's step. `held` counts the values that a thread keeps from one step to the next."""

    step: Traced[Arguments, Results]
    rounds: Sequence[Round]
    held: int


def in_rounds(program: Program, products: Sequence[Product], sums: Sequence[Sum]) -> Iterator[Round]:
    """Each sum as early as it can be. The products of one argument wait for each other."""

    def is_ready(results: Sequence[int]) -> bool:
        return awaited.isdisjoint(program.part([program.results[n] for n in results]).read)

    while products or sums:
        awaited = {each.argument for each in products} | {n for each in sums for n in each.arguments}
        late = set[Value](each.argument for each in products if not is_ready([each.vector]))
        now = Round(
            [each for each in products if each.argument not in late],
            [each for each in sums if is_ready(each.total.summands)],
        )
        assert any(now), "a product or a sum depends on itself"
        products = [each for each in products if each not in now.products]
        sums = [each for each in sums if each not in now.sums]
        yield now
