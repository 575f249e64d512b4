"""Launches a kernel, which a process traces, lowers and compiles once for all lengths.

Mosaic compiles an array's shape into a kernel, but at run time it passes only the address. So a kernel is made for
matrices with as many rows as can be, is told their true sizes in an operand, and gets its own custom call here.
"""

import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.core import ClosedJaxpr, Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir, xla
from jaxtyping import Array, Int

from pallas_kernels import precompile, ptx
from pallas_kernels.ptx import WARPGROUP, Ref

_MOST_ROWS = 2**31 - 256
_WHOLE_TILES = -256  # a mask
_NO_MESH = jax.sharding.AbstractMesh((), ())


@dataclasses.dataclass(frozen=True)
class _Bound:
    function: Callable[..., Any]
    arguments: tuple[Hashable, ...]

    def __call__(self, *rest: Any) -> Any:
        return self.function(*self.arguments, *rest)


def bind(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """A `functools.partial` that equals another with the same arguments."""
    return _Bound(function, arguments)


class AnyRows(NamedTuple):
    """Marks operands or results whose rows may depend on the length. The kernel gets the `tree` alone.

    It must not go by their number of rows, and TMA does not stop at their last.
    """

    tree: Any


class Kernel(NamedTuple):
    """Equal kernels share their code, so the `body` must hold all that it depends on, and be no closure.

    Attributes:
        body: It takes references to the operands, references to the results, and one to the sizes if it has any.
        clusters: Those of the grid, each of `blocks` blocks.
        auto_barriers: Whether Pallas is to order the accesses to shared memory, which inline PTX orders itself.
    """

    name: str
    body: Callable[..., None]
    clusters: int
    threads: int = WARPGROUP
    blocks: int = 1
    auto_barriers: bool = False

    def __call__(self, operands: Any, results: Any, *sizes: int) -> Any:
        """Results that are arrays, not shapes, are updated in place."""
        (inputs, tree), (outputs, out_tree) = map(jax.tree.flatten, _unmarked((operands, results)))
        in_place = tuple(n for n, leaf in enumerate(outputs) if not isinstance(leaf, jax.ShapeDtypeStruct))
        types = tuple(jax.tree.leaves(jax.tree.map(_compiled_type, (operands, results), is_leaf=_is_marked)))
        flat = launch_p.bind(
            *inputs,
            *(outputs[n] for n in in_place),
            call=Call(self, (tree, out_tree), types, in_place, len(sizes)),
            sizes=sizes,
            out_types=tuple(map(_type, outputs)),
        )
        return jax.tree.unflatten(out_tree, flat)


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """A kernel with the types that it is compiled for: those of its operands, and then those of its results."""

    kernel: Kernel
    trees: tuple[Any, Any]
    types: tuple[jax.ShapeDtypeStruct, ...]
    in_place: tuple[int, ...]
    sizes: int

    def __repr__(self) -> str:
        return self.kernel.name

    @property
    def aliases(self) -> dict[int, int]:
        return dict(enumerate(self.in_place, self.trees[0].num_leaves))

    def trace(self) -> jax.stages.Traced:
        """A program of this kernel alone. It waits until lowering, which a gradient's plain forward pass never sees."""
        with (
            jax.enable_x64(False),
            jax.disable_jit(False),
            ptx.check_vma(False),
            jax.numpy_dtype_promotion("standard"),
            jax.sharding.use_abstract_mesh(_NO_MESH),
        ):
            return _alone.trace(self)


def cluster_index() -> Int[Array, ""]:
    """In the grid. Without clusters, it is the block's."""
    return lax.axis_index("grid")


def block_in_cluster() -> Int[Array, ""]:
    return lax.axis_index("cluster")


def with_shared(words: Any, run: Callable[[Any], None]) -> None:
    """Gives `run` a reference to shared memory for each of a pytree of sizes in words."""
    pl.run_scoped(run, jax.tree.map(lambda size: plgpu.SMEM((size,), jnp.int32), words), collective_axes="warpgroup")


def _is_marked(node: Any) -> bool:
    return isinstance(node, AnyRows)


def _unmarked(tree: Any) -> Any:
    return jax.tree.map(lambda node: node.tree if _is_marked(node) else node, tree, is_leaf=_is_marked)


def _type(like: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(like.shape, like.dtype)


def _compiled_type(node: Any) -> Any:
    return jax.tree.map(_with_most_rows, node.tree) if _is_marked(node) else _type(node)


def _with_most_rows(like: Any) -> jax.ShapeDtypeStruct:
    """As many as 32 bits index, if they do index the array. In a stack of matrices, the rows set a stride."""
    stack, columns = like.shape[:-2], like.shape[-1:] if like.ndim > 1 else ()
    if math.prod(stack) > 1:
        return _type(like)
    rows = _MOST_ROWS // math.prod(columns) & _WHOLE_TILES
    return jax.ShapeDtypeStruct((*stack, rows if like.shape[len(stack)] <= rows else _MOST_ROWS, *columns), like.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _alone(call: Call) -> Any:
    """It never runs. The kernel's operands end with the sizes, and a spare word for a kernel that has none."""
    kernel, trees, types, in_place, sizes = call.kernel, call.trees, call.types, call.in_place, call.sizes
    count, clustered = trees[0].num_leaves, kernel.blocks > 1

    def body(*refs: Ref) -> None:
        (*inputs, given), outputs = refs[: count + len(in_place) + 1], refs[count + len(in_place) + 1 :]
        kernel.body(trees[0].unflatten(inputs[:count]), trees[1].unflatten(outputs), *[given] * (sizes > 0))

    mesh = plgpu.Mesh(
        grid=(kernel.clusters,),
        grid_names=("grid",),
        cluster=(kernel.blocks,) * clustered,
        cluster_names=("cluster",) * clustered,
        num_threads=kernel.threads // WARPGROUP,
        thread_name="warpgroup",
    )
    params = plgpu.CompilerParams(
        unsafe_no_auto_barriers=not kernel.auto_barriers,
        reduction_scratch_bytes=0,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
    )
    run = ptx.kernel_in_place(body, mesh, list(types[count:]), call.aliases, params, kernel.name)
    inputs = *types[:count], *(types[count + n] for n in in_place), jax.ShapeDtypeStruct((sizes + 1,), jnp.int32)
    return run(*(jnp.zeros(like.shape, like.dtype) for like in inputs))


_lowered: weakref.WeakKeyDictionary[ClosedJaxpr, precompile.Attributes] = weakref.WeakKeyDictionary()


def _attributes(call: Call) -> precompile.Attributes:
    def visit(custom_call: Any) -> ir.WalkResult:
        if custom_call.attributes["call_target_name"].value == precompile.TARGET:
            config = custom_call.attributes["mhlo.backend_config"]
            _lowered[traced.jaxpr] = frozenset((each.name, _value(each.attr)) for each in config)
        return ir.WalkResult.ADVANCE

    if (traced := call.trace()).jaxpr not in _lowered:
        with jax.enable_x64(False), jax.disable_jit(False):
            module: Any = precompile.lower_alone(traced).compiler_ir()
        module.operation.walk(visit, op_class=stablehlo.CustomCallOp)
    return _lowered[traced.jaxpr]


def _value(attribute: Any) -> Any:
    return attribute.value_bytes if isinstance(attribute, ir.StringAttr) else attribute.value


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call, sizes: Sequence[int], **_: Any) -> Any:
    attributes, given = _attributes(call), np.array([*sizes, 0], np.int32)
    if jax.default_backend() == "gpu" and not ctx.module_context.lowering_parameters.for_export:
        precompile.start(attributes)
    rule = jax.ffi.ffi_lowering(precompile.TARGET, operand_output_aliases=call.aliases)
    ctx = ctx.replace(avals_in=[*ctx.avals_in, jax.typeof(given)])
    return rule(ctx, *operands, mlir.ir_constant(given), **dict(sorted(attributes)))


def _out_avals(*_: Any, out_types: Sequence[jax.ShapeDtypeStruct], **__: Any) -> list[Any]:
    sharding = jax.sharding.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [jax.core.ShapedArray(like.shape, like.dtype, sharding=sharding) for like in out_types]


launch_p = Primitive("launch")
launch_p.multiple_results = True
launch_p.def_impl(functools.partial(xla.apply_primitive, launch_p))
launch_p.def_abstract_eval(_out_avals)
mlir.register_lowering(launch_p, _lower, platform="cuda")
