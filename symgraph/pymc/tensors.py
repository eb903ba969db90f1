"""Rules for the ops that make, measure, index and rearrange tensors."""

import math
from collections.abc import Sequence
from typing import Any

from pymc.math import BatchedDiag
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor import gradient
from pytensor.compile.ops import DeepCopyOp, TypeCastingOp
from pytensor.tensor import basic, extra_ops, subtensor
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.reshape import JoinDims, SplitDims
from pytensor.tensor.shape import Reshape, Shape, Shape_i, SpecifyShape
from pytensor.tensor.sort import ArgSortOp, SortOp

import symgraph.tensor as T
from symgraph.graph.variable import Constant, Variable, constant
from symgraph.ops import gradients, views
from symgraph.ops.base import as_size, convert
from symgraph.ops.host import Assert
from symgraph.ops.views import Vector, shuffle, sizes_of
from symgraph.pymc.elementwise import RequireLengths
from symgraph.pymc.translation import RULES, Rule, translates
from symgraph.tensor.shaping import as_sizes, scalar_items


def _dtype(node: Any) -> str:
    return str(node.outputs[0].type.dtype)


def vector_of(items: Sequence[Variable], dtype: str = "int64") -> Variable:
    """A vector whose items stay usable as sizes."""
    items = [convert(x, dtype) for x in items]
    if all(isinstance(x, Constant) for x in items):
        return constant([x.data for x in items if isinstance(x, Constant)], dtype=dtype)
    return Vector()(*items)


def _first(node: Any, x: Variable, *others: Any) -> Variable:
    return x


_ONE_LINERS: dict[type | str, Rule] = {
    TypeCastingOp: _first,
    DeepCopyOp: _first,
    basic.TensorFromScalar: _first,
    basic.ScalarFromTensor: _first,
    extra_ops.CpuContiguous: _first,
    MinibatchRandomVariable: _first,
    gradient.ZeroGrad: lambda node, x: gradients.ZeroGrad()(x),
    gradient.DisconnectedGrad: lambda node, x: gradients.DisconnectedGrad()(x),
    gradient.UndefinedGrad: lambda node, x: gradients.UndefinedGrad()(x),
    gradient.GradClip: lambda node, x: gradients.GradClip(node.op.clip_lower_bound, node.op.clip_upper_bound)(
        x
    ),
    gradient.GradScale: lambda node, x: gradients.GradScale(node.op.multiplier)(x),
    Shape: lambda node, x: vector_of(sizes_of(x)) if isinstance(x, Variable) else constant(x.shape),
    Shape_i: lambda node, x: (sizes_of(x) if isinstance(x, Variable) else constant(x.shape))[node.op.i],
    Reshape: lambda node, x, sizes: T.reshape(x, as_sizes(sizes, node.op.ndim)),
    DimShuffle: lambda node, x: shuffle(x, node.op.new_order),
    basic.MakeVector: lambda node, *items: vector_of(items, _dtype(node)),
    basic.AllocEmpty: lambda node, *sizes: T.zeros(sizes, _dtype(node)),
    basic.ARange: lambda node, *bounds: T.arange(*bounds, dtype=_dtype(node)),  # type: ignore[misc]
    basic.Eye: lambda node, n, m, k: T.eye(n, m, k, _dtype(node)),
    basic.ExtractDiag: lambda node, x: T.diagonal(x, node.op.offset, node.op.axis1, node.op.axis2),
    basic.Nonzero: lambda node, x: T.nonzero(x),
    basic.Choose: lambda node, x, choices: T.choose(x, choices, mode=node.op.mode),
    basic.PermuteRowElements: lambda node, x, order: T.permute_row_elements(x, order, node.op.inverse),
    BatchedDiag: lambda node, x: T.switch(T.eye(sizes_of(x)[1], dtype="bool"), x[:, None], 0),
    extra_ops.Bartlett: lambda node, n: T.bartlett(n),
    extra_ops.FillDiagonal: lambda node, x, value: T.fill_diagonal(x, value) if x.ndim == 2 else None,
    extra_ops.FillDiagonalOffset: lambda node, x, value, offset: T.fill_diagonal(x, value, offset),
    extra_ops.Repeat: lambda node, x, counts: T.repeat(x, counts, node.op.axis),
    extra_ops.SearchsortedOp: lambda node, x, v, order=None: T.searchsorted(x, v, node.op.side, order),
    extra_ops.RavelMultiIndex: lambda node, *xs: T.ravel_multi_index(
        xs[:-1], xs[-1], node.op.mode, node.op.order
    ),
    extra_ops.UnravelIndex: lambda node, x, sizes: T.unravel_index(
        x, sizes, node.op.order, len(node.outputs)
    ),
    SortOp: lambda node, x: T.sort(x, node.op.axis),
    ArgSortOp: lambda node, x: T.argsort(x, node.op.axis),
}
RULES.update(_ONE_LINERS)


def _never_broadcast(x: Any, value: Variable, sizes: Sequence[Variable]) -> Variable:
    """`value`, which must have the last of these sizes wherever the type of `x` has no 1."""
    axes = [axis for axis, n in enumerate(x.type.shape) if n is None and value.ndim - axis <= len(sizes)]
    return RequireLengths(tuple(axes))(value, *(sizes[axis - value.ndim] for axis in axes)) if axes else value


@translates(basic.Alloc)
def _alloc(node: Any, value: Variable, *sizes: Variable) -> Variable:
    return T.alloc(_never_broadcast(node.inputs[0], value, [*map(as_size, sizes)]), *sizes)


@translates(SpecifyShape)
def _specify_shape(node: Any, x: Variable, *sizes: Variable | None) -> Variable:
    open_sizes = {
        axis: as_size(size)
        for axis, size in enumerate(sizes)
        if size is not None and not (isinstance(size, Constant) and size.data == x.type.shape[axis])
    }
    return views.SpecifyShape(tuple(open_sizes))(x, *open_sizes.values()) if open_sizes else x


@translates(JoinDims)
def _join_dims(node: Any, x: Variable) -> Variable:
    start, stop, sizes = node.op.start_axis, node.op.start_axis + node.op.n_axes, sizes_of(x)
    return T.reshape(x, [*sizes[:start], math.prod(sizes[start:stop]), *sizes[stop:]])


@translates(SplitDims)
def _split_dims(node: Any, x: Variable, parts: Variable) -> Variable:
    axis, sizes, count = node.op.axis, sizes_of(x), node.outputs[0].type.ndim - x.ndim + 1
    return T.reshape(x, [*sizes[:axis], *as_sizes(parts, count), *sizes[axis + 1 :]])


@translates(basic.Join)
def _join(node: Any, *parts: Variable) -> Variable:
    items = [scalar_items(x) for x in parts]
    if _dtype(node) == "int64" and all(each is not None for each in items):  # these may be shapes
        return vector_of([item for each in items for item in each or ()])
    return T.concatenate([convert(x, _dtype(node)) for x in parts], node.op.axis)


@translates(basic.Split)
def _split(node: Any, x: Variable, sizes: Variable) -> Sequence[Variable]:
    """Its errors are worded as in PyTensor's back ends, and are raised only by a call that reaches it."""
    axis, count, miscounted = node.op.axis, node.op.len_splits, "Length of splits is not equal to n_splits"
    known = sizes.data.tolist() if isinstance(sizes, Constant) else []
    if (is_negative := min(known, default=0) < 0) or sizes.type.shape[0] not in (None, count):
        problem = "Split sizes cannot be negative" if is_negative else miscounted
        return [Assert(problem, "ValueError")(x, constant(False))] * int(count)
    is_joined = isinstance(x.op, views.Concatenate) and x.op.axis == axis
    if is_joined and [piece.type.shape[axis] for piece in x.inputs] == known:
        return x.inputs  # as in the density of a random walk
    if sizes.type.shape[0] is None:
        sizes = RequireLengths((0,), problem=miscounted)(sizes, constant(count))
    lengths, problem = as_sizes(sizes, count), "Split sizes do not sum up to input length along axis"
    whole = RequireLengths((axis,), problem=problem)(x, sum(lengths, constant(0)))
    return T.split(whole, lengths, count, axis)


@translates(extra_ops.CumOp)
def _cumulative(node: Any, x: Variable) -> Variable:
    return (T.cumsum if node.op.mode == "add" else T.cumprod)(x, node.op.axis, _dtype(node))


@translates(extra_ops.Unique)
def _unique(node: Any, x: Variable) -> Any:
    op = node.op
    is_flat = op.axis is None or x.ndim == 1
    return T.unique(x, op.return_index, op.return_inverse, op.return_counts) if is_flat else None


def _key(node: Any, indices: Sequence[Variable]) -> Any:
    plain = [
        int(x.data) if isinstance(x, Constant) and x.ndim == 0 and x.dtype != "bool" else x for x in indices
    ]
    key = subtensor.unflatten_index_variables(plain, node.op.idx_list)
    return key[0] if len(key) == 1 else key


@translates(subtensor.Subtensor, subtensor.AdvancedSubtensor)
def _subtensor(node: Any, x: Variable, *indices: Variable) -> Variable:
    return x[_key(node, indices)]


@translates(subtensor.IncSubtensor, subtensor.AdvancedIncSubtensor)
def _inc_subtensor(node: Any, x: Variable, y: Variable, *indices: Variable) -> Variable:
    part, y = x[_key(node, indices)], convert(y, x.dtype)
    if isinstance(node.op, subtensor.AdvancedIncSubtensor) and len(node.op.idx_list) == 1:
        y = _never_broadcast(node.inputs[1], y, sizes_of(part)) if indices[0].dtype != "bool" else y
    if getattr(node.op, "ignore_duplicates", False) and not node.op.set_instead_of_inc:
        return T.set_subtensor(part, part + y)
    return T.inc_subtensor(part, y, set_instead_of_inc=node.op.set_instead_of_inc)
