"""A batch sharded over two `jax.distributed` processes. Run as a program, this file is one of them."""

import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from problems import answer, problem, row_specs, solve
from stand_in import StandIn

from reference import relative_error


@pytest.mark.slow
def test_two_processes(tmp_path):
    np.savez(tmp_path / "answer.npz", *jax.tree.leaves(answer(problem())))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, address, tmp_path / "answer.npz"]
    processes = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [process.wait(timeout=240) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()


def main(address, answer_path, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    expected = list(np.load(answer_path).values())
    for axis_type in (AxisType.Explicit, AxisType.Auto):
        kernels = StandIn()
        kernels.install(pytest.MonkeyPatch())
        mesh = jax.make_mesh((2,), ("data",), (axis_type,))

        def distribute(spec, subtree, mesh=mesh):
            sharding = NamedSharding(mesh, spec)
            return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, a.__getitem__), subtree)

        sharded = jax.tree.map(distribute, row_specs(), jax.tree.map(np.asarray, problem()))
        compiled = jax.jit(solve).lower(sharded).compile()
        assert "all-gather" not in compiled.as_text()
        assert ("backward", 1, 2) in kernels.traced
        for array, whole in zip(jax.tree.leaves(compiled(sharded)), expected, strict=True):
            (shard,) = array.addressable_shards
            assert relative_error(shard.data, whole[shard.index]) < 1e-5


if __name__ == "__main__":
    main(*sys.argv[1:])
