"""Runs a kernel's grid. A warpgroup is a generator, which yields whenever it has to wait."""

import collections
import random

import numpy as np

from interpreter.hardware import DEVICE_OFFSET_BITS, Cluster, Memory, Warpgroup, garbage
from interpreter.primitives import evaluate

IDLE_ROUNDS = 100  # in which every warpgroup only looks again at what it waits for


def launch(kernel, shapes, resident, rounds, *operands):
    """The outputs of a kernel, given by the parameters of its equation."""
    (mesh,), (jaxpr,) = kernel["meshes"], kernel["jaxprs"]
    inputs, outputs = list(map(np.array, operands)), list(map(garbage, shapes))
    for source, target in kernel["input_output_aliases"].items():
        outputs[target] = inputs[source]
    memory = Memory(DEVICE_OFFSET_BITS)
    for number, array in enumerate(refs := inputs + outputs, 1):
        array.flags.writeable = any(array is output for output in outputs)
        memory.add(number, array)
    memory.endless = {id(array) for array, ref in zip(refs, jaxpr.invars, strict=True) if array.shape != ref.aval.shape}

    grid = {position: Cluster(memory, mesh.cluster) for position in np.ndindex(*mesh.grid)}

    def start(position, cluster):
        for block, place in zip(cluster.blocks, np.ndindex(*mesh.cluster), strict=True):
            for number in range(mesh.num_threads or 1):
                names = *mesh.grid_names, *mesh.cluster_names, mesh.thread_name
                axes = dict(zip(names, (*position, *place, number), strict=True))
                warpgroup = Warpgroup(block, number, axes, mesh.grid)
                yield warpgroup, _to_the_end(warpgroup, evaluate(warpgroup, jaxpr, refs))

    try:
        with np.errstate(all="ignore"):
            name, clusters = kernel["name"], (dict(start(*each)) for each in grid.items())
            _schedule(name, clusters, resident(name) if callable(resident) else resident, rounds)
    finally:
        for cluster in grid.values():
            cluster.free()
    return outputs


def _to_the_end(warpgroup, steps):
    for wait in steps:
        if warpgroup.ended:
            break
        yield wait
    warpgroup.end()


def _schedule(name, clusters, resident, rounds):
    """Starts the clusters in order as there is room, and gives the warpgroups turns in a shuffled order."""
    waiting, running, rng, idle = collections.deque(clusters), {}, random.Random(0), 0
    while waiting or running:
        assert (rounds := rounds - 1) >= 0, f"{name} takes too long"
        while waiting and (resident is None or len({each.block for each in running | waiting[0]}) <= resident):
            running |= waiting.popleft()
        assert running, f"{name}: a cluster has more than {resident} blocks"
        waits = {each: next(running[each], None) for each in rng.sample(list(running), len(running))}
        running = {each: steps for each, steps in running.items() if waits[each]}
        idle = idle + 1 if all(wait and wait.again for wait in waits.values()) else 0
        assert idle < IDLE_ROUNDS, f"{name} hangs at {collections.Counter(wait.what for wait in waits.values())}"
