"""Inline PTX for Pallas kernels that think in threads. The only user of JAX's private names."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import config
from jax._src.pallas import mpmd
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.mosaic.gpu import utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import math, vector
from jaxtyping import Array, Shaped

WARP = 32
WARPGROUP = 128

type Lanes = Shaped[Array, "128"]
"""One register of every thread in a warpgroup."""
type Ref = Any
"""A Pallas reference to shared or device memory."""

_LANES = plgpu.Layout.WG_STRIDED((WARPGROUP,), vec_size=1)
# From JAX 0.12 on, a reference counts as written unless it says otherwise, and an input must not be.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}

check_vma = config._check_vma
persistent_cache_min_compile_time_secs = config.persistent_cache_min_compile_time_secs


def splat(value: Any, dtype: DTypeLike) -> Lanes:
    """The same scalar in every thread."""
    return plgpu.layout_cast(jnp.full((WARPGROUP,), value, dtype), _LANES)


@dataclasses.dataclass(frozen=True)
class Assembly:
    """PTX statements whose `$n` are the results and then the operands."""

    statements: tuple[str, ...]
    results: tuple[DTypeLike, ...]
    pure: bool

    def __call__(self, _: Any, *operands: Any) -> list[mgpu.FragmentedArray] | None:
        values = utils.inline_ptx(
            "{\n" + ";\n".join(self.statements) + ";\n}",
            *map(_register, operands),
            result_types=[utils.dtype_to_ir_type(dtype) for dtype in self.results],
            has_side_effects=not self.pure,
            convergent=True,
        )
        return list(map(_lanes, values, self.results)) if self.results else None


def assemble(
    write: Callable[..., Iterable[str]], *operands: Any, results: Sequence[DTypeLike] = (), pure: bool = False
) -> list[Lanes]:
    """Runs the statements that `write(results, *operands)` gives, called with the operands' names.

    An operand is a pytree of lanes, scalars and references, which stand for their address.
    A Python integer is written as it is.
    """
    leaves, tree = jax.tree.flatten(operands)
    names = (f"${n}" for n in itertools.count())
    outputs = [next(names) for _ in results]
    inputs = jax.tree.unflatten(tree, [str(leaf) if isinstance(leaf, int) else next(names) for leaf in leaves])
    registers = [leaf for leaf in leaves if not isinstance(leaf, int)]
    return plgpu.inline_mgpu(
        arg_types=[_operand_type(leaf) for leaf in registers],
        return_type=[plgpu.ShapeDtypeStruct((WARPGROUP,), jnp.dtype(dtype), layout=_LANES) for dtype in results]
        or None,
    )(Assembly(tuple(write(outputs, *inputs)), tuple(results), pure))(*registers)


def to_scalar(_: Any, lanes: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    return mgpu.FragmentedArray.splat(_register(lanes), (), is_signed=True)


def of_warp(value: Lanes) -> Shaped[Array, ""]:
    """An integer that a warp's threads share, as a scalar. So each warp can take its own branch."""
    result = plgpu.ShapeDtypeStruct((), jnp.dtype(jnp.int32), layout=plgpu.Layout.WG_SPLAT(()))
    return plgpu.inline_mgpu(arg_types=[_LANES], return_type=result)(to_scalar)(value)


@dataclasses.dataclass(frozen=True)
class AsTile:
    """Makes a float32 tile of the threads' registers, `width` adjacent columns at a time. It moves nothing."""

    shape: tuple[int, int]
    layout: Any
    width: int

    def __call__(self, _: Any, *lanes: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout, kind = self.layout.to_mgpu(), ir.VectorType.get((self.width,), ir.F32Type.get())
        registers = np.empty(layout.registers_shape(self.shape), object)
        for n, adjacent in enumerate(itertools.batched(map(_register, lanes), self.width)):
            registers.flat[n] = vector.from_elements(kind, adjacent)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def as_tile(registers: Sequence[Sequence[Lanes]], shape: tuple[int, int], layout: Any) -> Shaped[Array, "rows columns"]:
    """An array in one of `wgmma`'s layouts. The registers go by 64 rows, then columns, then a thread's two rows."""
    lanes = jax.tree.leaves(registers)
    result = plgpu.ShapeDtypeStruct(shape, jnp.dtype(jnp.float32), layout=layout)
    make = AsTile(shape, layout, len(registers[0]))
    return plgpu.inline_mgpu(arg_types=[_LANES] * len(lanes), return_type=result)(make)(*lanes)


def split_registers(_: Any, tile: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
    """The inverse of `AsTile`, for a width of two."""
    return [_lanes(vector.extract(pair, [], [n]), jnp.float32) for pair in tile.registers.flat for n in range(2)]


def from_tile(tile: Shaped[Array, "rows columns"]) -> list[list[Lanes]]:
    """For each of a thread's rows of a float32 tile in `wgmma`'s layout, its two of every eight columns."""
    result = plgpu.ShapeDtypeStruct((WARPGROUP,), jnp.dtype(jnp.float32), layout=_LANES)
    split = plgpu.inline_mgpu(arg_types=[plgpu.Layout.WGMMA], return_type=[result] * (tile.size // WARPGROUP))
    return [
        [value for pair in block[half::2] for value in pair]
        for block in itertools.batched(itertools.batched(split(split_registers)(tile), 2), tile.shape[1] // 4)
        for half in range(2)
    ]


def join_fragments(_: Any, *words: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
    """The inverse of `split_fragments`."""
    registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((64, 4 * len(words))), object)
    for n, word in enumerate(words):
        registers.flat[n] = vector.bitcast(ir.VectorType.get((2,), ir.F16Type.get()), word.registers.item())
    return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)


def split_fragments(_: Any, block: mgpu.FragmentedArray) -> list[mgpu.FragmentedArray]:
    """A float16 array in `wgmma`'s layout as words."""
    word = ir.VectorType.get((1,), ir.IntegerType.get_signless(32))
    return [_lanes(vector.extract(vector.bitcast(word, pair), [], [0]), jnp.int32) for pair in block.registers.flat]


def to_fragments(block: Shaped[Array, "64 k"]) -> list[Sequence[Lanes]]:
    """For each 16 columns of a float16 array in `wgmma`'s layout, the four words of a left operand of `mma`."""
    words = [plgpu.ShapeDtypeStruct((WARPGROUP,), jnp.dtype(jnp.int32), layout=_LANES)] * (block.shape[1] // 4)
    split = plgpu.inline_mgpu(arg_types=[plgpu.Layout.WGMMA], return_type=words)(split_fragments)
    return list(itertools.batched(split(block), 4))


def from_fragments(fragments: Sequence[Sequence[Lanes]]) -> Shaped[Array, "64 k"]:
    """The inverse of `to_fragments`."""
    words = jax.tree.leaves(fragments)
    result = plgpu.ShapeDtypeStruct((64, 4 * len(words)), jnp.dtype(jnp.float16), layout=plgpu.Layout.WGMMA)
    return plgpu.inline_mgpu(arg_types=[_LANES] * len(words), return_type=result)(join_fragments)(*words)


@dataclasses.dataclass(frozen=True)
class MathFunction:
    """A function of MLIR's math dialect, which CUDA's library computes."""

    name: str

    def __call__(self, _: Any, *operands: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        return _lanes(getattr(math, self.name)(*map(_register, operands)), jnp.float32)


def math_function(name: str, *operands: Lanes) -> Lanes:
    """Accurate over all of float32's range."""
    result = plgpu.ShapeDtypeStruct((WARPGROUP,), jnp.dtype(jnp.float32), layout=_LANES)
    return plgpu.inline_mgpu(arg_types=[_LANES] * len(operands), return_type=result)(MathFunction(name))(*operands)


def kernel_in_place(
    body: Callable[..., None], mesh: Any, outputs: Any, aliases: Mapping[int, int], params: Any, name: str
) -> Callable[..., Any]:
    """A kernel some of whose outputs alias inputs. The public way is a `jax.Ref`, which `custom_jvp` refuses."""
    return mpmd._mpmd_map([(mesh, body)], outputs, input_output_aliases=aliases, compiler_params=params, name=name)


def _operand_type(operand: Any) -> Any:
    if isinstance(jax.typeof(operand), jax.ref.AbstractRef):
        return plgpu.RefType(**_READ_ONLY)
    return _LANES if operand.shape else plgpu.Layout.WG_SPLAT(())


def _register(operand: Any) -> ir.Value:
    if not isinstance(operand, mgpu.FragmentedArray):
        return utils.memref_ptr(operand)
    register = operand.registers.item()
    return vector.extract(register, [], [0]) if operand.shape else register


def _lanes(value: ir.Value, dtype: DTypeLike) -> mgpu.FragmentedArray:
    registers = np.empty((1,), object)
    registers[0] = vector.broadcast(ir.VectorType.get((1,), value.type), value)
    return mgpu.FragmentedArray(_registers=registers, _layout=_LANES.to_mgpu(), _is_signed=utils.is_signed(dtype))
