"""Counting values, and converting between flat and per-axis positions."""

import math
from typing import Any

from symgraph.graph.variable import FLOATS, Variable, constant, rejection
from symgraph.ops.base import as_size, as_variable, convert
from symgraph.ops.host import Assert
from symgraph.ops.scalar import IsNan, Maximum
from symgraph.ops.views import Iota, sizes_of
from symgraph.tensor.creation import ones, zeros
from symgraph.tensor.cumulative import cumsum, diff
from symgraph.tensor.elementwise import add, neq
from symgraph.tensor.indexing import inc_subtensor, set_subtensor, take
from symgraph.tensor.masks import flatnonzero
from symgraph.tensor.ordering import argsort, inverse_permutation
from symgraph.tensor.shaping import as_sizes, concatenate, flatten, specify_shape

__all__ = [
    "bincount", "compress", "ravel_multi_index", "unique", "unravel_index",
]  # fmt: skip


def _integers(value: Any) -> Variable:
    x = as_variable(value)
    if x.dtype in FLOATS:
        raise rejection("{0} must hold integers", x, kind=TypeError)
    return convert(x, "int64")


def bincount(x: Any, weights: Any = None, minlength: Any = None, assert_nonneg: bool = False) -> Variable:
    """How often each of 0, 1, 2 ... occurs, or the sum of its weights. A negative value always raises."""
    values = _integers(x)
    if values.ndim != 1:
        raise rejection("bincount takes a vector, not {0}", values)
    values = Assert("bincount takes no negative values", "ValueError")(values, values >= 0)
    length = Maximum(concatenate([values + 1, [0]]).max(), as_size(0 if minlength is None else minlength))
    amounts = constant(1, dtype="int64") if weights is None else specify_shape(weights, sizes_of(values))
    return inc_subtensor(zeros(length, amounts.dtype)[values], amounts)


def unique(
    x: Any, return_index: bool = False, return_inverse: bool = False, return_counts: bool = False
) -> Any:
    """`numpy.unique` of the flattened tensor."""
    flat = flatten(x)
    order = argsort(flat)
    ranked = flat[order]
    differs = neq(ranked[1:], ranked[:-1]) & ~IsNan(ranked[:-1])  # NaN comes last, and counts once
    is_first = set_subtensor(ones(flat.shape, "bool")[1:], differs)
    starts = flatnonzero(is_first)
    results = [ranked[starts]]
    if return_index:
        results.append(order[starts])
    if return_inverse:
        results.append(cumsum(is_first)[inverse_permutation(order)] - 1)
    if return_counts:
        results.append(diff(concatenate([starts, flat.shape])))
    return results if len(results) > 1 else results[0]


def compress(condition: Any, x: Any, axis: int | None = None) -> Variable:
    return take(x, flatnonzero(condition), axis)


def _strides(sizes: list[Variable], order: str) -> list[Any]:
    if order not in ("C", "F"):
        raise ValueError(f'order must be "C" or "F", not {order!r}')
    return [math.prod(sizes[axis + 1 :] if order == "C" else sizes[:axis]) for axis in range(len(sizes))]


def _within(index: Variable, length: Any) -> Variable:
    return Assert("an index is out of bounds for these sizes", "ValueError")(
        index, index >= 0, index < length
    )


def unravel_index(indices: Any, dims: Any, order: str = "C", ndim: int | None = None) -> tuple[Variable, ...]:
    sizes = as_sizes(dims, ndim)
    flat = _within(_integers(indices), math.prod(sizes))
    return tuple(flat // stride % size for stride, size in zip(_strides(sizes, order), sizes, strict=True))


def ravel_multi_index(multi_index: Any, dims: Any, mode: str = "raise", order: str = "C") -> Variable:
    indices = [_integers(index) for index in multi_index]
    sizes = as_sizes(dims, len(indices))
    if len(sizes) != len(indices):
        raise ValueError(f"there are {len(indices)} indices for {len(sizes)} sizes")
    terms = [
        (_within(index, size) if mode == "raise" else take(Iota()(size), index, mode=mode)) * stride
        for index, size, stride in zip(indices, sizes, _strides(sizes, order), strict=True)
    ]
    return add(*terms)
