"""What the algorithms of linear algebra share: the choice of LAPACK, copies, swaps and safe norms."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from symgraph_codegen.dtypes import FLOAT32, INT32, INT64, DType
from symgraph_codegen.ir.expr import Expr, const, equal, fma, select, value_of
from symgraph_codegen.ir.sizes import Size, ceiling, maximum, minimum

if TYPE_CHECKING:
    from symgraph_codegen.ir.procedures import Array, Code

Shape = tuple[Size, ...]
VECTORS = 4  # independent sums that hide the latency of a multiply-add
_TILE_ROWS, _TILE_VECTORS = 4, 2  # a tile's sums and operands fit 16 registers


def if_generated(code: Code, side: Size, limit: int) -> Iterable[object]:
    """A loop that runs once if the matrix is ours to compute. A symbolic side decides at run time."""
    return code.if_below(side, limit + 1) if may_call(code) else [None]


def if_lapack(code: Code, side: Size, limit: int) -> Iterable[object]:
    """The other branch of `if_generated`."""
    return code.if_below(limit, side) if may_call(code) else []


def may_call(code: Code) -> bool:
    return code.machine.has_routines and not code.is_lockstep


def blas(code: Code, name: str, dtype: DType, *arguments: Array | Expr | Size | str) -> None:
    code.call_fortran(f"scipy.linalg.cython_blas.{'s' if dtype == FLOAT32 else 'd'}{name}", *arguments)


def lapack(code: Code, name: str, dtype: DType, *arguments: Array | Expr | Size | str) -> Expr:
    """Call a routine, and give its `info`. Fortran sees the rows of our arrays as its columns."""
    info, routine = code.array("info", INT32), f"{'s' if dtype == FLOAT32 else 'd'}{name}"
    code.call_fortran(f"scipy.linalg.cython_lapack.{routine}", *arguments, info)
    return code.let(info[()])


def gemm(code: Code, result: Array, left: Array, right: Array, scale: float, keep: float) -> None:
    """result = scale * left @ right + keep * result, by the BLAS. The rows of `result` are contiguous."""
    (m, n), depth, dtype = result.shape, left.shape[1], result.dtype
    alpha, beta = const(scale, dtype), const(keep, dtype)
    (a_flag, a_step), (b_flag, b_step) = _layout(left), _layout(right)
    if n == 1:
        flag, extents = ("T", (depth, m)) if a_flag == "N" else ("N", (m, depth))
        blas(
            code,
            "gemv",
            dtype,
            flag,
            *extents,
            alpha,
            left,
            a_step,
            right,
            right.strides[0],
            beta,
            result,
            result.strides[0],
        )
    else:  # Fortran sees every matrix transposed, so the operands change places
        operands = right, b_step, left, a_step, beta, result, maximum(result.strides[0], 1)
        blas(code, "gemm", dtype, b_flag, a_flag, n, m, depth, alpha, *operands)


def _layout(x: Array) -> tuple[str, Size]:
    down, across = x.strides
    return ("N", maximum(down, 1)) if across == 1 else ("T", maximum(across, 1))


def subtract_product(code: Code, result: Array, left: Array, right: Array) -> None:
    """result -= left @ right, in register tiles. The rows of `result` and of `right` are contiguous."""
    (m, n), depth = result.shape, left.shape[1]
    whole = m // _TILE_ROWS * _TILE_ROWS
    for start, stop, height in [(0, whole, _TILE_ROWS), (whole, m, 1)]:
        for top in code.range(start, stop, height):
            for j in code.each(0, n, result, _TILE_VECTORS):
                sums = [code.variable(result[top + i, j]) for i in range(height)]
                for k in code.range(0, depth):
                    shared = code.let(right[k, j])
                    for i, total in enumerate(sums):
                        total.set(fma(-left[top + i, k], shared, total.value))
                for i, total in enumerate(sums):
                    result[top + i, j] = total.value


def blocks(code: Code, n: Size, limit: int, side: int, backwards: bool) -> Iterator[tuple[Size, Size]]:
    """The start and the length of each diagonal block. Above `limit`, the BLAS does the work between them."""
    if not may_call(code) or (isinstance(n, int) and n <= limit):
        yield 0, n
    else:
        yield from _split(code, n, limit, side, backwards)


def panels(code: Code, n: Size, limit: int) -> Iterator[tuple[Size, Size]]:
    """The start and the width of each panel of a factorisation that is above `limit` and has no LAPACK."""
    has_vectors = code.machine.vector_bytes > 0 and not code.is_lockstep
    if may_call(code) or not has_vectors or (isinstance(n, int) and n <= limit):
        yield 0, n
    else:
        yield from _split(code, n, limit, code.heuristics.factor_panel, backwards=False)


def _split(code: Code, n: Size, limit: int, side: Size, backwards: bool) -> Iterator[tuple[Size, Size]]:
    """Pieces of length `side`, or one piece if a symbolic `n` turns out to be within `limit`."""
    if not isinstance(n, int):
        side = maximum(side, limit * minimum(limit + 1 - n, 1))
    count = ceiling(n, side)
    for number in code.backwards(0, count) if backwards else code.range(0, count):
        yield number * side, minimum(side, n - number * side)


def workspace(code: Code, dtype: DType, size: Size) -> tuple[Array, Expr]:
    """LAPACK's `work` and `lwork`. Where the length does not fit, LAPACK decides whether less will do."""
    return code.array("work", dtype, size), value_of(size).apply("minimum", INT32.highest).cast(INT32)


def elements(code: Code, x: Array) -> Iterator[tuple[Size, Size]]:
    """The positions of a matrix, for work on each by itself."""
    for i in code.range(0, x.shape[0]):
        for j in code.each(0, x.shape[1], x):
            yield i, j


def copy(code: Code, target: Array, source: Array) -> None:
    """It is vectorised only if the rows of both are contiguous: a gather is slower than scalar loads."""
    for i in code.range(0, target.shape[0]):
        for j in code.each(0, target.shape[1], source if target.strides[-1] == 1 else target):
            target[i, j] = source[i, j]


def set_identity(code: Code, x: Array) -> None:
    for i, j in elements(code, x):
        x[i, j] = equal(value_of(i), value_of(j)).cast(x.dtype)


def swap_rows(code: Code, x: Array, i: Size, j: Size, condition: Expr | None = None) -> None:
    for k in code.each(0, x.shape[1], x):
        first, second = code.let(x[i, k]), code.let(x[j, k])
        x[i, k] = second if condition is None else select(condition, second, first)
        x[j, k] = first if condition is None else select(condition, first, second)


def swap_with_pivot(code: Code, x: Array, i: Size, pivot: Expr) -> None:
    """Swap row `i` with the row `pivot`, which is not above it. In lockstep, selects try each row."""
    if not code.is_lockstep:
        swap_rows(code, x, i, code.index(pivot))
        return
    for j in code.range(i + 1, x.shape[0]):
        is_chosen = code.let(equal(pivot, value_of(j).cast(pivot.dtype)))
        swap_rows(code, x, i, j, is_chosen)


class Limits(NamedTuple):
    eps: float
    tiny: float  # the smallest normal number


def limits(dtype: DType) -> Limits:
    info = np.finfo(dtype.name)
    return Limits(float(info.eps), float(info.tiny))


def power_of_two_below(x: Expr) -> Expr:
    """For a magnitude, a unit in which it is near 1. Scaling by that unit rounds nothing."""
    bits, fraction = (INT32, 23) if x.dtype == FLOAT32 else (INT64, 52)
    exponent = x.apply("maximum", limits(x.dtype).tiny).bitcast(bits) & -(1 << fraction)
    return exponent.bitcast(x.dtype)


def largest(code: Code, x: Array, start: Size = 0) -> Expr:
    """The largest magnitude in a vector. NaN wins, and an empty vector gives 0."""
    return code.reduce("maximum", start, x.shape[0], lambda i: abs(x[i]), x).apply("maximum", 0)


def norm(code: Code, x: Array, start: Size = 0) -> Expr:
    """The length of a vector, whose squares may leave the float range."""
    unit = code.let(power_of_two_below(largest(code, x, start)))
    scale = code.let(1 / unit)
    total = code.reduce("add", start, x.shape[0], lambda i: (x[i] * scale) * (x[i] * scale), x)
    return code.let(total.apply("sqrt") * unit)


def dot(code: Code, x: Array, y: Array, start: Size, stop: Size) -> Expr:
    return code.reduce("add", start, stop, lambda i: x[i] * y[i], x if y.strides[-1] == 1 else y)


def zero(dtype: DType) -> Expr:
    return const(0, dtype)
