"""Evaluates a kernel's jaxpr for one warpgroup. A value and a reference are both NumPy arrays."""

import collections
import functools
import inspect

import numpy as np
from jax.experimental import pallas as pl
from jax.extend.core import Literal
from scipy import special

from interpreter import instructions
from interpreter.hardware import Barrier, Wait, spoil, until
from pallas_kernels.ptx.assembly import (
    AsTile,
    MathFunction,
    join_fragments,
    split_fragments,
    split_registers,
    to_scalar,
)


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, np.shape(x), strict=True))
    return np.broadcast_to(np.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)


def _divide(a, b):
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _unsigned(x):
    return x.view(f"u{x.itemsize}")


ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "add_any": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "div": _divide,
    "eq": np.equal,
    "exp": np.exp,
    "exp2": np.exp2,
    "expm1": np.expm1,
    "ge": np.greater_equal,
    "gt": np.greater,
    "layout_cast": lambda x: x,
    "le": np.less_equal,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rem": np.fmod,
    "select_n": lambda which, if_false, if_true: np.where(which, if_true, if_false),
    "shift_left": np.left_shift,
    "shift_right_arithmetic": np.right_shift,
    "shift_right_logical": lambda a, b: (_unsigned(a) >> _unsigned(b)).view(a.dtype),
    "sign": np.sign,
    "square": np.square,
    "sub": np.subtract,
    "tanh": np.tanh,
    "xor": np.bitwise_xor,
}
MATH_FUNCTIONS = vars(np) | {"erf": special.erf, "erfc": special.erfc, "powf": np.power, "roundeven": np.rint}
MATH_FUNCTIONS["round"] = lambda x: np.copysign(np.floor(abs(x) + 0.5), x)
WITH_PARAMETERS = {
    "bitcast_convert_type": lambda x, *, new_dtype: x.view(new_dtype),
    "broadcast_in_dim": _broadcast,
    "convert_element_type": lambda x, *, new_dtype, **_: x.astype(new_dtype),
    "integer_pow": lambda x, *, y: x**y,
    "reduce_max": lambda x, *, axes, **_: x.max(axes),
    "reduce_sum": lambda x, *, axes, **_: x.sum(axes),
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        *map(slice, start_indices, limit_indices, strides or [1] * x.ndim)
    ],
}


def evaluate(warpgroup, jaxpr, arguments):
    """A generator of the warpgroup's waits, which returns the jaxpr's results."""
    literals, equations, results = _prepare(jaxpr)
    values = literals | dict(zip(map(id, [*jaxpr.constvars, *jaxpr.invars]), arguments, strict=True))
    for function, rule, parameters, inputs, outputs in equations:
        operands = [values[each] for each in inputs]
        if function:
            values[outputs[0]] = function(*operands)
            continue
        result = rule(warpgroup, *operands, **parameters)
        if inspect.isgenerator(result):
            result = yield from result
        values.update(zip(outputs, result or (), strict=True))
    return [values[each] for each in results]


@functools.lru_cache(256)
def _prepare(jaxpr):
    """The jaxpr as a list of functions, with its variables named by their identity."""
    equations, atoms = [], list(jaxpr.outvars)
    for eqn in jaxpr.eqns:
        name = eqn.primitive.name.removesuffix("_p")
        function = ELEMENTWISE.get(name)
        if name in WITH_PARAMETERS:
            function = functools.partial(WITH_PARAMETERS[name], **eqn.params)
        rule = None if function else globals().get(f"do_{name}")
        assert function or rule, f"the interpreter has no rule for {name}"
        equations.append((function, rule, eqn.params, list(map(id, eqn.invars)), list(map(id, eqn.outvars))))
        atoms += eqn.invars
    literals = {id(atom): np.asarray(atom.val, atom.aval.dtype)[()] for atom in atoms if isinstance(atom, Literal)}
    return literals, equations, list(map(id, jaxpr.outvars))


# Control


def do_jit(warpgroup, *operands, jaxpr, **_):
    return evaluate(warpgroup, jaxpr.jaxpr, [*jaxpr.consts, *operands])


def do_custom_jvp_call(warpgroup, *operands, call_jaxpr, **_):
    return do_jit(warpgroup, *operands, jaxpr=call_jaxpr)


def do_cond(warpgroup, index, *operands, branches, **_):
    if not np.ndim(index):
        return do_jit(warpgroup, *operands, jaxpr=branches[index])
    return _warp_by_warp(
        [do_jit(each, *operands, jaxpr=branches[index[each.running][0]]) for each in warpgroup.split()]
    )


def _warp_by_warp(warps):
    """Runs them side by side. They have no results."""
    while waits := {steps: wait for steps in warps if (wait := next(steps, None))}:
        yield Wait(" and ".join(wait.what for wait in waits.values()), all(wait.again for wait in waits.values()))
        warps = list(waits)


def do_while(warpgroup, *operands, cond_jaxpr, cond_nconsts, body_jaxpr, body_nconsts):
    constants, state = operands[: cond_nconsts + body_nconsts], operands[cond_nconsts + body_nconsts :]
    while (yield from do_jit(warpgroup, *constants[:cond_nconsts], *state, jaxpr=cond_jaxpr))[0]:
        state = yield from do_jit(warpgroup, *constants[cond_nconsts:], *state, jaxpr=body_jaxpr)
    return state


def do_axis_index(warpgroup, *, axis_name):
    return [np.int32(warpgroup.axes[axis_name])]


def do_set_max_registers(_, **__):
    pass


def do_run_scoped(warpgroup, *operands, jaxpr, **_):
    def allocate(variable):
        aval = variable.aval
        if hasattr(aval.dtype, "num_arrivals"):
            barriers = np.array([_TmaBarrier(aval.dtype.num_arrivals) for _ in range(*aval.shape)])
            return warpgroup.cluster.barriers.setdefault((warpgroup.block, variable), barriers)
        return warpgroup.block.allocate(variable) if "smem" in str(aval) else np.zeros(aval.shape, aval.dtype)

    return evaluate(warpgroup, jaxpr, [*operands, *map(allocate, jaxpr.invars)])


def do_inline_mgpu(warpgroup, *operands, mgpu_fn, **_):
    if isinstance(mgpu_fn, AsTile):
        # Axes: 64 rows, columns, a thread's two rows, its adjacent columns, warp, its row, its place in the row.
        registers = np.reshape(operands, (mgpu_fn.shape[0] // 64, -1, 2, mgpu_fn.width, 4, 8, 4))
        return [registers.transpose(0, 4, 2, 5, 1, 6, 3).reshape(mgpu_fn.shape)]
    if mgpu_fn is to_scalar:  # it keeps a value for each thread
        return list(operands)
    if mgpu_fn is split_registers:
        (tile,) = operands
        return list(tile.reshape(len(tile) // 64, 4, 2, 8, -1, 4, 2).transpose(0, 4, 2, 6, 1, 3, 5).reshape(-1, 128))
    if mgpu_fn is split_fragments:
        words = np.ascontiguousarray(*operands).view(np.int32)
        return list(words.reshape(4, 2, 8, -1, 4).transpose(3, 1, 0, 2, 4).reshape(-1, 128))
    if mgpu_fn is join_fragments:
        return [np.reshape(operands, (-1, 2, 4, 8, 4)).transpose(2, 1, 3, 0, 4).reshape(64, -1).view(np.float16)]
    if isinstance(mgpu_fn, MathFunction):
        return [MATH_FUNCTIONS[mgpu_fn.name](*map(np.float64, operands)).astype(np.float32)]
    return instructions.run(warpgroup, mgpu_fn, operands)


# References


def _views(refs, trees, leaves):
    """The part of each reference that its transforms pick. Tiling and swizzling are the compiler's business."""
    leaves, views = iter(leaves), []
    for view, tree in zip(refs, trees, strict=True):
        for transform in tree.unflatten([next(leaves) for _ in range(tree.num_leaves)]) if tree else ():
            if hasattr(transform, "indices"):
                view = view[(*map(_index, transform.indices, view.shape), ...)]
            elif hasattr(transform, "permutation"):
                view = view.transpose(transform.permutation)
            elif hasattr(transform, "offset"):  # one member of a union
                view = view[transform.offset :].view(transform.dtype).reshape(transform.shape)
            elif hasattr(transform, "tiling"):
                view = view.reshape(*view.shape[:-4], *np.multiply(view.shape[-4:-2], transform.tiling))
            else:
                assert hasattr(transform, "swizzle"), f"the interpreter has no rule for {transform}"
        views.append(view)
    assert next(leaves, None) is None
    return views


def _index(index, size):
    start, count = (index.start, index.size) if isinstance(index, pl.Slice) else (index, 1)
    assert 0 <= start <= size - count, f"{index} is out of bounds for {size} elements"
    return slice(start, start + count) if isinstance(index, pl.Slice) else index


def do_get(_, ref, *leaves, tree, **__):
    return [_views([ref], [tree], leaves)[0].copy()]


do_load = do_get


def do_swap(warpgroup, ref, value, *leaves, tree):
    warpgroup.unfenced |= bool(warpgroup.cluster.shared_memory.address(ref))
    (view,) = _views([ref], [tree], leaves)
    before, view[...] = view.copy(), value
    return [before]


# TMA and wgmma


class _TmaBarrier(Barrier):
    """A copy counts as an arrival, and lands when its phase is first awaited."""

    def __init__(self, arrivals):
        super().__init__(arrivals)
        self.copies, self.awaited = collections.defaultdict(list), collections.Counter()


def _window(array, indices, endless):
    """What TMA reads: zeros outside the matrix, unless it does not know where that ends."""
    matrix, (rows, columns) = array[*map(_index, indices[:-2], array.shape)], indices[-2:]
    assert matrix.strides[0] % 16 == columns.start * matrix.itemsize % 16 == 0, "TMA needs multiples of 16 bytes"
    assert not endless or rows.start + rows.size <= len(matrix), "TMA reads past the last row"
    down, across = np.ogrid[rows.start : rows.start + rows.size, columns.start : columns.start + columns.size]
    inside = (down >= 0) & (down < len(matrix)) & (across >= 0) & (across < matrix.shape[1])
    return np.where(inside, matrix[down * inside, across * inside], np.zeros((), matrix.dtype))


def do_copy_gmem_to_smem(warpgroup, source, target, barrier, *leaves, src_transforms_treedef, **parameters):
    trees, count = (
        [parameters[f"{name}_transforms_treedef"] for name in ("dst", "barrier")],
        src_transforms_treedef.num_leaves,
    )
    (indexer,), (target, barrier) = (
        src_transforms_treedef.unflatten(leaves[:count]),
        _views([target, barrier], trees, leaves[count:]),
    )
    source = _window(source, indexer.indices, id(source) in warpgroup.cluster.device_memory.endless)
    barrier.item().copies[barrier.item().phase].append((spoil(target), source))
    barrier.item().count(arrivals=1)


def do_barrier_arrive(_, barrier, *leaves, transforms_treedef, **__):
    """Whoever waits for it goes on before this warpgroup does: in any order of turns, two include theirs."""
    _views([barrier], [transforms_treedef], leaves)[0].item().count(arrivals=1)
    yield from [Wait("an arrival", again=False)] * 2


def do_barrier_wait(warpgroup, barrier, *leaves, transforms_treedef):
    barrier = _views([barrier], [transforms_treedef], leaves)[0].item()
    phase = barrier.awaited[warpgroup]
    yield from until(lambda: barrier.phase > phase, "a stage's barrier")
    assert barrier.phase == phase + 1, "a warpgroup missed a barrier's phase"
    barrier.awaited[warpgroup] += 1
    for target, source in barrier.copies.pop(phase, ()):
        np.copyto(target, source)


def do_commit_smem(warpgroup):
    warpgroup.unfenced = False


def do_copy_smem_to_gmem(warpgroup, source, target, *leaves, src_transforms_treedef, dst_transforms_treedef, **_):
    assert not warpgroup.unfenced, "TMA reads shared memory before `commit_smem`"
    source, target = _views([source, target], [src_transforms_treedef, dst_transforms_treedef], leaves)
    warpgroup.stores.start(functools.partial(np.copyto, target, source))
    warpgroup.stores.commit()


def do_wait_smem_to_gmem(warpgroup, *, n, **_):
    warpgroup.stores.wait(n)


def do_wgmma_ref(warpgroup, sums, a, b, *leaves, **trees):
    """A left operand in registers is a value, and stays as it is."""
    sums, a, b = _views([sums, a, b], [trees[f"{name}_transforms_tree"] for name in ("acc", "a", "b")], leaves)
    warpgroup.products.start(lambda: np.add(sums, a.astype(np.float64) @ b.astype(np.float64), out=sums))
    warpgroup.products.commit()


def do_wgmma_wait(warpgroup, *, n):
    warpgroup.products.wait(n)


def do_wgmma_accumulator_deref(warpgroup, sums, *, wait_n):
    warpgroup.products.wait(wait_n)
    return [sums.copy()]


def do_wgmma_accumulator_store(_, sums, values):
    sums[...] = values
    return [sums]
