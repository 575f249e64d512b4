"""The forward and the backward schedule of each class of geometry, and what launches them."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from pallas_kernels.geometry import (
    BulkGeometry,
    CutGeometry,
    Geometry,
    RegisterGeometry,
    SoloGeometry,
    StepwiseGeometry,
)
from pallas_kernels.layer import Layer
from pallas_kernels.recurrence import spin
from pallas_kernels.recurrence.launch import Work, launch
from pallas_kernels.recurrence.registers.backward import RegisterBackward
from pallas_kernels.recurrence.registers.forward import RegisterForward
from pallas_kernels.recurrence.schedule import BackwardSchedule, ForwardSchedule
from pallas_kernels.recurrence.shared.backward import BulkBackward
from pallas_kernels.recurrence.shared.cuts import CutBackward
from pallas_kernels.recurrence.shared.forward import BulkForward
from pallas_kernels.recurrence.solo.launch import launch_solo
from pallas_kernels.recurrence.solo.schedules import SoloBackward, SoloForward
from pallas_kernels.recurrence.stepwise.backward import StepwiseBackward
from pallas_kernels.recurrence.stepwise.forward import StepwiseForward
from pallas_kernels.recurrence.stepwise.launch import launch_steps


class Schedules(NamedTuple):
    forward: type[ForwardSchedule]
    backward: type[BackwardSchedule]
    launch: Callable[..., Any]


SCHEDULES: dict[type[Geometry], Schedules] = {
    RegisterGeometry: Schedules(RegisterForward, RegisterBackward, launch),
    BulkGeometry: Schedules(BulkForward, BulkBackward, launch),
    CutGeometry: Schedules(BulkForward, CutBackward, launch),
    StepwiseGeometry: Schedules(StepwiseForward, StepwiseBackward, launch_steps),
    SoloGeometry: Schedules(SoloForward, SoloBackward, launch_solo),
}


def run_pass[Outputs](
    name: str, layer: Layer, prepare: Callable[[Layer], Work], outputs: Outputs
) -> tuple[Outputs, Bool[Array, ""] | None]:
    """Launches a pass. Where a team can stall, a second launch redoes the pass if one did, which it also returns."""
    outputs, report = SCHEDULES[type(layer.geometry)].launch(prepare(layer), name, outputs)
    if report is None:
        return outputs, None
    solo = SoloGeometry(pl.cdiv(layer.hidden, SoloGeometry.units), layer.geometry.terms)
    outputs, _ = launch_solo(prepare(dataclasses.replace(layer, geometry=solo)), "lstm_redo", outputs, report)
    return outputs, spin.stalled(report)
