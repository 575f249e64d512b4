"""Sends each call to the kernels for its cell: those for one product with h, or those for several rounds."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pallas_kernels import backward_pass, forward_pass
from pallas_kernels.cost import Task
from pallas_kernels.forward_pass import Forward
from pallas_kernels.geometry import Geometry
from pallas_kernels.layer import Arguments, Options
from pallas_kernels.plan import plan as plan_one_round
from pallas_kernels.plan import refusal as refuse_one_round
from pallas_kernels.rounds import passes
from pallas_kernels.rounds import plan as rounds
from pallas_kernels.wavefront import passes as wavefront

type Saved = forward_pass.Saved | passes.Saved | Sequence[forward_pass.Saved]


class _Family(NamedTuple):
    refusal: Callable[[int, Options], str | None]
    plan: Callable[[int, int, int, Options, Task], Geometry]
    forward: Callable[..., Forward]
    backward: Callable[..., Arguments]


_ONE_ROUND = _Family(refuse_one_round, plan_one_round, forward_pass.forward, backward_pass.backward)
_ROUNDS = _Family(rounds.refusal, rounds.plan, passes.forward, passes.backward)


def _family(options: Options) -> _Family:
    return _ROUNDS if options.cell.rounds else _ONE_ROUND


def refusal(hidden: int, options: Options) -> str | None:
    """Why no geometry serves a layer, if none does."""
    return _family(options).refusal(hidden, options)


def pays(hidden: int, batch: int, sets: int, options: Options) -> bool:
    """Whether the kernels are faster than `lax.scan`, over enough steps."""
    return not options.cell.rounds or rounds.pays(hidden, batch, sets, options)


def plan(hidden: int, batch: int, sets: int, options: Options, task: Task = "forward") -> Geometry:
    """The fastest geometry for a batch that runs through each of `sets` sets of weights."""
    return _family(options).plan(hidden, batch, sets, options, task)


def forward(arguments: Arguments, *others: Any, options: Options, **keywords: Any) -> Forward[Saved]:
    """`forward_pass.forward`, for any cell and for several layers."""
    run: Any = wavefront.forward if arguments.weights.above else _family(options).forward
    return run(arguments, *others, options=options, **keywords)


def backward(arguments: Arguments, *others: Any, options: Options, **keywords: Any) -> Arguments:
    """`backward_pass.backward`, for any cell and for several layers."""
    run: Any = wavefront.backward if arguments.weights.above else _family(options).backward
    return run(arguments, *others, options=options, **keywords)
