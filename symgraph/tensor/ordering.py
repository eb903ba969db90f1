"""Sorting, and picking elements by position."""

from typing import Any

from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_size, as_variable, normal_axis
from symgraph.ops.sorting import ArgSort, Sort
from symgraph.ops.views import Iota, positions, sizes_of
from symgraph.tensor.elementwise import cast, eq
from symgraph.tensor.shaping import flatten, moveaxis

__all__ = [
    "argsort", "one_hot", "sort", "take_along_axis",
]  # fmt: skip


def argsort(a: Any, axis: int | None = -1) -> Variable:
    """The sort is stable, and NaN comes last."""
    x, axis = (flatten(a), 0) if axis is None else (as_variable(a), axis)
    return moveaxis(ArgSort()(moveaxis(x, axis, -1)), -1, axis)


def sort(a: Any, axis: int | None = -1) -> Variable:
    x, axis = (flatten(a), 0) if axis is None else (as_variable(a), axis)
    return moveaxis(Sort()(moveaxis(x, axis, -1)), -1, axis)


def take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Variable:
    x, picks = as_variable(arr), as_variable(indices)
    if x.ndim != picks.ndim:
        raise rejection("{0} and its indices {1} must have the same number of axes", x, picks)
    axis = normal_axis(axis, x)
    return x[tuple(picks if a == axis else positions(n, a, x.ndim) for a, n in enumerate(sizes_of(x)))]


def one_hot(y: Any, nb_class: Any, dtype: Any = None) -> Variable:
    """A new last axis that is 1 at each label. A label out of range raises IndexError."""
    classes = Iota()(as_size(nb_class))
    return cast(eq(classes[as_variable(y)][..., None], classes), dtype)
