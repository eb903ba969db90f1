"""Tensors made from sizes. None of them takes memory unless it is an output."""

from typing import Any

from symgraph.graph.variable import FLOATS, Variable, dtype_name, rejection
from symgraph.ops.base import as_size, as_variable, convert, promoted
from symgraph.ops.scalar import Ceil, Maximum
from symgraph.ops.views import Broadcast, Iota, positions, sizes_of
from symgraph.tensor.elementwise import cast, eq
from symgraph.tensor.shaping import as_sizes

__all__ = [
    "alloc", "arange", "eye", "full", "full_like", "identity_like", "ones", "ones_like", "tri", "zeros",
    "zeros_like",
]  # fmt: skip


def alloc(value: Any, *shape: Any) -> Variable:
    value = as_variable(value)
    return Broadcast()(cast(value, value.dtype), *as_sizes(shape))


def full(shape: Any, fill_value: Any, dtype: Any = None) -> Variable:
    return alloc(fill_value if dtype is None else cast(fill_value, dtype), *as_sizes(shape))


def zeros(shape: Any, dtype: Any = None) -> Variable:
    return full(shape, 0, dtype_name(dtype))


def ones(shape: Any, dtype: Any = None) -> Variable:
    return full(shape, 1, dtype_name(dtype))


def full_like(model: Any, fill_value: Any, dtype: Any = None) -> Variable:
    model = as_variable(model)
    return full(sizes_of(model), fill_value, dtype or model.dtype)


def zeros_like(model: Any, dtype: Any = None) -> Variable:
    return full_like(model, 0, dtype)


def ones_like(model: Any, dtype: Any = None) -> Variable:
    return full_like(model, 1, dtype)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: Any = None) -> Variable:
    from_zero = stop is None and type(step) is int and step == 1
    if isinstance(step, int | float) and step == 0:
        raise rejection("the step of arange cannot be zero")
    start, stop, step = promoted(*((0, start, step) if stop is None else (start, stop, step)))
    for bound in (start, stop, step):
        if bound.ndim != 0:
            raise rejection("the arguments of arange must be scalars, and {0} is not", bound)
    if start.dtype in FLOATS:
        wide = [convert(x, "float64") for x in (start, stop, step)]
        count = cast(Ceil((wide[1] - wide[0]) / wide[2]), "int64")
        return cast(wide[0] + Iota()(Maximum(count, 0)) * wide[2], dtype or start.dtype)
    start, stop, step = map(as_size, (start, stop, step))
    counted = Iota()(Maximum(stop if from_zero else -((start - stop) // step), 0))
    return cast(counted if from_zero else start + counted * step, dtype or "int64")


def _row_and_column(n: Any, m: Any) -> tuple[Variable, Variable]:
    return positions(as_size(n), 0, 2), positions(as_size(n if m is None else m), 1, 2)


def eye(n: Any, m: Any = None, k: Any = 0, dtype: Any = None) -> Variable:
    row, column = _row_and_column(n, m)
    return cast(eq(row + as_size(k), column), dtype)


def tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None) -> Variable:
    row, column = _row_and_column(N, M)
    return cast(row + as_size(k) >= column, dtype)


def identity_like(x: Any) -> Variable:
    x = as_variable(x)
    rows, columns = sizes_of(x)
    return eye(rows, columns, dtype=x.dtype)
