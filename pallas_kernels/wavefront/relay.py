"""The stage between two layers. Forward it makes the upper one's W x, and backward the lower one's dy."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels import ptx
from pallas_kernels.cell import Cell
from pallas_kernels.geometry import RegisterGeometry
from pallas_kernels.layer import Layer
from pallas_kernels.matmul.history import Cotangents
from pallas_kernels.ptx import Lanes, Ref
from pallas_kernels.recurrence.backward import scale_column
from pallas_kernels.recurrence.coordinates import Coordinates
from pallas_kernels.recurrence.launch import Loop, Memory, Work
from pallas_kernels.recurrence.masking import Lengths, Track, team_steps
from pallas_kernels.recurrence.reads import ForwardInputs, Read, StepInput, StepValues
from pallas_kernels.recurrence.registers import prefetch
from pallas_kernels.recurrence.registers.backward import RegisterBackward
from pallas_kernels.recurrence.registers.forward import RegisterForward
from pallas_kernels.recurrence.registers.gates import Gates, GateSource, StoredGates
from pallas_kernels.recurrence.registers.warps import Warp
from pallas_kernels.recurrence.schedule import BackwardInputs
from pallas_kernels.scaling import Scaled
from pallas_kernels.timeline import Step

type _Weights = Float[Array, "ensemble 1 rows hidden"]


class _Inputs(NamedTuple):
    stored: Any
    lengths: Lengths | None


def forward_work(layer: Layer, w: _Weights, y: Any, lengths: Lengths | None) -> Work:
    """From the `y` that the lower layer hands over. Its output is the projected gates, as float32."""
    assert isinstance(layer.geometry, RegisterGeometry)
    return Work(_forward_loop, layer, _Forward.needs(layer, w, layer.geometry.thread_sequences), _Inputs(y, lengths))


def backward_work(layer: Layer, w: _Weights, dz: Cotangents, lengths: Lengths | None) -> Work:
    """From the upper layer's `dz`. Its output is that layer's dx."""
    needs = _Backward.needs(layer, w, layer.options.cell.slots + 1)
    return Work(_backward_loop, layer, needs, _Inputs(dz._replace(gate_sizes=None), lengths))


class _NextY(StoredGates):
    """In the place of a unit's gates, it gives the lower layer's output at the next step."""

    def __init__(self, warp: Warp, shared: Ref, lengths: Lengths | None, inputs: Any) -> None:
        (tracks,), self._coords = RegisterForward.tracks(warp.coords, lengths), warp.coords
        reads = (Read(inputs, track.locate, [track.unit.base & -2], 1, 2) for track in tracks)
        self._prefetcher = prefetch.Prefetcher(
            warp, shared, [prefetch.own(warp, each) for each in reads], lambda n: n + 1
        )

    def read(self, step: Step) -> Iterator[Gates]:
        values = [
            [_unscaled(self._coords, word >> 16 * (self._coords.row & 1))] for (word,) in self._prefetcher.read(step)
        ]
        return iter([Gates(values, StepValues(None, (), ()))])


def _unscaled(coords: Coordinates, half: Lanes) -> Lanes:
    return ptx.unpack([half])[0] * (1 / coords.layer.options.h_scale)


class _Forward(RegisterForward):
    @staticmethod
    def source_for(geometry: RegisterGeometry) -> type[GateSource]:
        return _NextY

    @staticmethod
    def gates(cell: Cell) -> Sequence[int]:
        return cell.input_gates


def _forward_loop(coords: Coordinates, memory: Memory, inputs: _Inputs, gates: Ref) -> Loop:
    schedule, cell = _Forward(coords, memory, inputs.lengths, inputs.stored), coords.layer.options.cell
    (tracks,) = schedule.microbatches

    def begin() -> None:
        places = ((*track.locate(jnp.int32(0)), track.unit) for track in tracks)
        halves = (ptx.load(inputs.stored, row, unit, when=live, read_only=False)[0] for row, live, unit in places)
        schedule.share(0, jnp.int32(0), [_unscaled(coords, half) for half in halves])

    def run_step(step: Step, _: None) -> None:
        (arrivals,) = schedule.arrivals(step)
        schedule.share(0, step + 1, [arrival.projected[0] for (arrival,) in arrivals])
        for track, (arrival,) in zip(tracks, arrivals, strict=True):
            sums = list(map(jnp.multiply, arrival.sums, arrival.inv_scales))
            column, locate, _locate_scales = ForwardInputs.locate(track)
            row, live = locate(step)
            ptx.store_floats(gates, row, column, [sums[block or 0] for block in cell.input_blocks], live & track.stores)

    return Loop(begin, lambda: team_steps(coords, inputs.lengths), run_step, lambda steps, _: schedule.close(steps))


class _Backward(RegisterBackward):
    @staticmethod
    def gates(cell: Cell) -> Sequence[int]:
        return cell.input_gates


def _backward_loop(coords: Coordinates, memory: Memory, inputs: _Inputs, dx: Ref) -> Loop:
    layer, dz, steps = coords.layer, inputs.stored, team_steps(coords, inputs.lengths)
    slots = layer.options.cell.slots

    def reads(track: Track) -> tuple[Read, Read]:
        def locate_scale(step: Step) -> tuple[Lanes, Lanes]:
            return track.timeline.time(step), track.locate(step)[1]

        words = StepInput(dz.terms[0], 2 * slots).read(track.locate, track.column(layer.hidden, slots))
        return words, Read(dz.inv_scales, locate_scale, [scale_column(track).base & -2], 1, 0)

    def decode(tracks: Sequence[Track], fetched: Sequence[Any]) -> list[Scaled]:
        ((track,), ((words, (scales,)),)) = tracks, fetched
        bits = scales >> 16 * (scale_column(track).base & 1) << 16
        return [Scaled([words], lax.bitcast_convert_type(bits, jnp.float32))]

    schedule = _Backward(coords, memory, inputs.lengths, BackwardInputs(reads, decode))
    ((track,),) = schedule.microbatches

    def store(step: Step, sums: Sequence[Sequence[Lanes]]) -> None:
        """Those that come at a step are of the one before."""
        row, live = track.locate(steps - step)
        ptx.store_floats(dx, row, track.column(layer.hidden), sums[0], live & track.stores)

    def run_step(step: Step, _: None) -> None:
        (((scaled,), collect),) = schedule.arrivals(step)
        sums = collect()
        schedule.send(0, step, scaled)
        store(step, sums)

    loop = Loop(lambda: None, lambda: steps, run_step, lambda steps, _: store(steps, schedule.close(steps)[0]))
    return schedule.carry_through(loop)
