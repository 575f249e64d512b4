"""A thread's part of a sweep, from its first step to its last."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_kernels import ptx
from pallas_kernels.cell import instructions
from pallas_kernels.ptx import Lanes, Ref, splat
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Needs
from pallas_kernels.recurrence.masking import team_steps
from pallas_kernels.rounds import exchange, totals
from pallas_kernels.rounds.exchange import EXCHANGES, Exchange, Message
from pallas_kernels.rounds.gather import Gather
from pallas_kernels.rounds.geometry import RoundsGeometry
from pallas_kernels.rounds.place import Place
from pallas_kernels.rounds.products import Products
from pallas_kernels.rounds.scatter import Scatter
from pallas_kernels.rounds.streams import Inputs, Outputs, streams
from pallas_kernels.rounds.sweep import Round, Sweep
from pallas_kernels.timeline import Step

_AHEAD = 4  # the steps by which a prefetch leads: over two microseconds


class _Shared(NamedTuple):
    exchange: exchange.Shared
    products: Sequence[Ref]


class _State(NamedTuple):
    """A step reads for the next and stores for the one before, both while its first round is on its way."""

    read: dict[Any, Lanes]
    carried: Sequence[Lanes]
    unstored: Sequence[Sequence[Lanes]]
    sums: Sequence[Lanes]


def products_for(geometry: RoundsGeometry, round_: Round) -> type[Products]:
    return Scatter if Scatter.pays(geometry, round_) else Gather


def messages(sweep: Sweep, geometry: RoundsGeometry) -> list[Message]:
    return [
        Message(products_for(geometry, each).received_words(geometry, each), totals.share_words(geometry, each))
        for each in sweep.rounds
    ]


def needs(sweep: Sweep, geometry: RoundsGeometry, weights: Any) -> Needs[_Shared]:
    workspace, shared = EXCHANGES[geometry.kind].needs(geometry, messages(sweep, geometry))
    products = tuple(products_for(geometry, each).shared_words(geometry, each) for each in sweep.rounds)
    return Needs(weights, workspace, _Shared(shared, products))


def sweep_loop(
    sweep: Sweep,
    backward: bool,
    make_exchange: type[Exchange],
    coords: Coordinates,
    memory: Memory[_Shared],
    inputs: Inputs,
    out: Outputs,
) -> Loop:
    """The loop counts from zero. Going `backward`, it starts at the last step of the team's longest sequence."""
    place, program, zero = Place(coords, inputs.lengths), sweep.step.program, splat(0, jnp.float32)
    track, timeline, steps = place.track, place.track.timeline, team_steps(coords, inputs.lengths)
    team = make_exchange(place, messages(sweep, place.geometry), memory.workspace, memory.shared.exchange)
    products = [
        products_for(place.geometry, each)(team, number, each, memory.weights, memory.shared.products[number])
        for number, each in enumerate(sweep.rounds)
    ]
    constants = _merged(
        [each.load(place, coords.weight_set, track.real) for each in inputs.units]
        + [each.load(place, timeline.carry_row, track.exists) for each in inputs.rows]
    )
    exact_tanh = coords.layer.options.highest or backward  # an approximate one loses its slope far from zero
    written, summed = streams(out.steps), streams(out.sums)

    def step_of(count: Step) -> Step:
        return steps - 1 - count if backward else count

    def read(count: Step) -> dict[Any, Lanes]:
        step = step_of(count)
        return _merged(
            [each.load(place, *track.locate(step)) for each in inputs.steps]
            + [each.load(place, *timeline.locate_reset(step)) for each in inputs.resets]
        )

    def store(step: Step, values: Sequence[Sequence[Lanes]], when: Lanes) -> None:
        for stream, own in zip(written, values, strict=True):
            stream.store(place, timeline.output_row(step), own, when)

    def run_step(count: Step, state: _State) -> _State:
        values = (
            constants | state.read | dict(zip((each.numbers[0] for each in inputs.carry), state.carried, strict=True))
        )

        def compute(results: Sequence[int]) -> list[Lanes]:
            part = program.part([program.results[n] for n in results], values)
            return instructions.resume(part, values, exact_tanh)

        for number, round_ in enumerate(sweep.rounds):
            adder = totals.Totals(place, round_)
            products[number].send(count, compute(round_.vectors))
            for shares in adder.shares([compute(each.total.summands) for each in round_.sums]):
                team.send_shares(number, count, *shares)
            if number == 0:
                ptx.scheduling_barrier()
                store(step_of(count - 1), state.unstored, track.owned & (count > 0))
                following = read(count + 1)
                for each in (*inputs.steps, *inputs.resets):
                    each.prefetch(place, *track.locate(step_of(count + _AHEAD)))
            start = team.await_vectors(number, count)
            if round_.sums:  # first, so that the slices' barrier comes after all reads
                arrived = adder.add_up(functools.partial(team.read_shares, number, count))
                values.update(zip((n for each in round_.sums for n in each.arguments), arrived, strict=True))
            if round_.products:
                values.update(zip(round_.gates, products[number].receive(count, start), strict=True))

        if_live = functools.partial(timeline.if_live, step_of(count))
        return _State(
            following,
            list(map(if_live, compute([each.numbers[0] for each in out.carry]), state.carried)),
            [[if_live(value, 0.0) for value in compute(each.numbers)] for each in written],
            [so_far + if_live(compute(each.numbers)[0], 0.0) for so_far, each in zip(state.sums, summed, strict=True)],
        )

    def begin() -> _State:
        carried = [track.load_carry(each.matrix)[0] for each in inputs.carry]
        return _State(read(jnp.int32(0)), carried, zeros(), [zero] * len(summed))

    def zeros() -> list[list[Lanes]]:
        return [[zero] * len(each.numbers) for each in written]

    def end(count: Step, state: _State) -> None:
        store(step_of(count - 1), state.unstored, track.owned & (count > 0))
        for stream, value in zip([*out.carry, *summed], [*state.carried, *state.sums], strict=True):
            track.store_carry(stream.matrix, [value])
        if inputs.lengths is not None:
            lax.fori_loop(count, jnp.int32(coords.layer.steps), lambda step, _: store(step, zeros(), track.owned), None)

    return Loop(begin, lambda: steps, run_step, end)


def _merged(parts: Sequence[dict[Any, Lanes]]) -> dict[Any, Lanes]:
    return {number: value for part in parts for number, value in part.items()}
