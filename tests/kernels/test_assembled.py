"""The kernels' machine code: it exists for every chip, fits its shared memory and spills nothing."""

import collections
import dataclasses
import functools
import itertools

import jax.numpy as jnp
import pytest
from assembler import assemble, needs_assembler
from layers import Case
from schedules import CELLS, DEVICE, family, kind, name, options, schedules, size, tightest

from benchmarking.other_gpus import KNOWN
from pallas_kernels import plan
from pallas_kernels.geometry import BulkGeometry, RegisterGeometry, StepwiseGeometry

pytestmark = needs_assembler
# Three generations, with three sizes of shared memory. The sweep has every other card.
CHIPS = "A100", "H100", "RTX5090"
# In the sweep, each chip of these gets the code of one that is assembled in full, and so a geometry of each kind.
SAMPLED = (8, 7), (10, 3), (12, 1)
# It assembles the other cells with clusters, and with neither clusters nor much shared memory.
WITH_EVERY_CELL = (9, 0), (8, 9)


def spills(case, task, named=None):
    """A line for each kernel that spills. Unless others are `named`, only the task's recurrence is assembled."""
    names = named or ["backward" if task == "backward" else "forward"]
    if kind(case.geometry) == "stepwise":
        names = [*names, "step_product"]
    function = case.run if task == "backward" else functools.partial(case.infer, save=task == "saving")
    kernels = assemble(case.device, function, *case.problem(), named=f"lstm_({'|'.join(names)})$")
    assert {kernel.name for kernel in kernels} == {f"lstm_{name}" for name in names}
    return [f"{each.name}, {task}, {case}: {each.spilled_bytes} bytes" for each in kernels if each.spilled_bytes]


def targets(in_ci=()):
    """A cell, and the devices that get the same code from the same geometry. Most are left to the sweep."""
    groups = collections.defaultdict(dict)
    for label, device in KNOWN.items():
        groups[device.capability, device.shared_bytes][label] = device
    for (capability, _), devices in groups.items():
        for cell in CELLS if capability in WITH_EVERY_CELL else ["lstm"]:
            mark = pytest.mark.slow if cell == "lstm" and devices.keys() & in_ci else pytest.mark.sweep
            yield pytest.param(list(devices.values()), cell, id="-".join([*devices, cell]), marks=mark)


def largest_of_each_family(devices, cell, streaming):
    """Triples of a geometry, a task and a device. A forward pass that saves stands for the one that does not."""
    chosen = {}
    for task, device in itertools.product(["saving", "forward", "backward"], devices):
        for geometry in schedules(max, device, cell, [task], streaming):
            key = kind(geometry) if device.capability in SAMPLED else family(geometry), geometry.terms
            rival, *_ = chosen.setdefault((key, task == "backward"), (geometry, task, device))
            if size(geometry) > size(rival):
                chosen[key, task == "backward"] = geometry, task, device
    return sorted(chosen.values(), key=lambda each: name(each[0]))  # a geometry's tasks share a trace


def check_families(jobs, cell, **options):
    """With every mask, padded units, several teams, and the float16 gates of a large batch."""
    lines = []
    for geometry, task, device in jobs:
        sizes, device = (geometry.hidden - 2, geometry.sequences + 1, 3), dataclasses.replace(device, l2_bytes=0)
        lines += spills(Case(geometry, *sizes, device=device, cell=cell, **options), task)
    assert jobs and not lines, "\n".join(lines)


@pytest.mark.slow
@pytest.mark.parametrize("task", ["saving", "backward"])
@pytest.mark.parametrize("label", CHIPS)
def test_the_tightest_geometry_of_each_kind(label, task):
    check_families([(each, task, KNOWN[label]) for each in tightest(KNOWN[label], "lstm", task)], "lstm")


@pytest.mark.slow
@pytest.mark.parametrize("task", ["saving", "backward"])
@pytest.mark.parametrize("cell", ["gru", "onnx"])
def test_the_other_cells_on_the_tightest_teams_that_hold_their_weights_in_registers(cell, task):
    geometries = [each for each in tightest(DEVICE, cell, task) if isinstance(each, RegisterGeometry)]
    check_families([(each, task, DEVICE) for each in geometries if each.terms == 1], cell)


@pytest.mark.parametrize("terms", [1, 2], ids=["tf32", "highest"])
@pytest.mark.parametrize(("devices", "cell"), list(targets()))
def test_every_family(devices, cell, terms):
    check_families([job for job in largest_of_each_family(devices, cell, False) if job[0].terms == terms], cell)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("devices", "cell"),
    [
        *(each for each in targets() if each.values[1] == "lstm"),
        *(pytest.param([KNOWN["RTX3060"]], cell, id=f"RTX3060-{cell}") for cell in ("gru", "onnx")),
    ],
)
def test_every_family_that_streams(devices, cell):
    check_families(largest_of_each_family(devices, cell, True), cell)


@pytest.mark.parametrize(("devices", "cell"), list(targets()))
def test_a_launch_for_each_step(devices, cell):
    jobs = itertools.product([StepwiseGeometry(5, terms) for terms in (1, 2)], ["saving", "backward"], devices[:1])
    check_families(list(jobs), cell)


@pytest.mark.parametrize(("devices", "cell"), list(targets(in_ci=["A100", "H100"])))
def test_the_products(devices, cell):
    lines, small_cache = [], dataclasses.replace(devices[0], l2_bytes=0)
    for highest, device, dtype, width in [
        (False, devices[0], jnp.float32, 256),
        (False, small_cache, jnp.bfloat16, 1031),
        (True, devices[0], jnp.float32, 1000),
    ]:
        geometry = plan(64, 64, 2, options(highest, device, cell))
        case = Case(geometry, 64, batch=64, steps=200, width=width, dtype=dtype, device=device, cell=cell)
        lines += spills(case, "backward", ["operands", "projection", "dx", "dw"])
    assert not lines, "\n".join(lines)


@pytest.mark.parametrize(("devices", "cell"), list(targets(in_ci=["A100"])))
def test_a_bulk_teams_layout_and_the_redos(devices, cell):
    case = Case(BulkGeometry(16, 1, 1), 126 if cell == "gru" else 128, batch=17, steps=3, device=devices[0], cell=cell)
    assert not spills(case, "backward", ["layout", "forward_redo", "backward_redo"])


@pytest.mark.sweep
@pytest.mark.parametrize("label", ["H100", "A100"])
def test_layers_that_hand_their_output_over(label):
    """They keep the last h in registers, which the others read back from their output."""
    jobs = largest_of_each_family([KNOWN[label]], "lstm", False)
    fullest = {
        kind(each): (each, *rest)
        for each, *rest in sorted(jobs, key=lambda job: size(job[0]))
        if rest[0] == "saving" and each.terms == 1
    }
    check_families(fullest.values(), "lstm", hands_over=True)


@pytest.mark.parametrize(
    "label",
    [
        pytest.param("H100", marks=pytest.mark.smoke),
        *(pytest.param(each, marks=pytest.mark.sweep) for each in ("A100", "L4")),
    ],
)
def test_the_main_job(label):
    def case(task):
        geometry = plan(128, 32, 2, options(device=KNOWN[label]), task)
        return Case(geometry, 128, batch=32, steps=20, width=60, device=KNOWN[label])

    assert not spills(case("forward"), "forward", ["projection", "forward"])
    assert not spills(case("backward"), "backward", ["backward", "dx", "dw"])


def test_a_spill_is_seen():
    assert spills(Case(RegisterGeometry("cluster", 4, 2, terms=2), 256, batch=3, steps=2), "forward")


def test_too_much_shared_memory_is_seen():
    case = Case(BulkGeometry(16, 1, 4), 512, batch=3, steps=2, direction="forward")
    with pytest.raises(ValueError, match="exceeds available shared memory"):
        assemble(dataclasses.replace(DEVICE, shared_bytes=99 << 10), case.infer, *case.problem(), named="forward$")


def test_an_instruction_that_the_chip_lacks_is_seen():
    case = Case(RegisterGeometry("cluster", 2, 1), 64, batch=3, steps=2)
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)cluster"):
        assemble(dataclasses.replace(DEVICE, capability=(8, 0)), case.infer, *case.problem(), named="forward$")
