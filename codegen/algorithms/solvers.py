"""LU with partial pivoting, Cholesky, and substitution. They are LAPACK's methods, and have its accuracy."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from symgraph_codegen.algorithms.matrices import (
    VECTORS,
    Shape,
    blas,
    blocks,
    copy,
    dot,
    elements,
    gemm,
    if_generated,
    if_lapack,
    lapack,
    largest,
    panels,
    subtract_product,
    swap_with_pivot,
    zero,
)
from symgraph_codegen.dtypes import BOOL, FLOAT64, INT32
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.expr import const, equal, fma, select, value_of
from symgraph_codegen.ir.sizes import Size, ceiling, maximum, minimum, round_up
from symgraph_codegen.ir.stages import Algorithm
from symgraph_codegen.records import record

if TYPE_CHECKING:
    from symgraph_codegen.ir.procedures import Array, Code


@record
class LU(Algorithm):
    """From `a`: its factors, stored by columns as LAPACK wants them, and a row of pivots counted from 0."""

    def work(self, *shapes: Shape) -> Size:
        n = shapes[0][0]
        return n * n * (n + 4)

    def can_unroll(self) -> bool:
        return True

    def write(self, code: Code, /, *arrays: Array) -> None:
        a, columns, pivots = arrays
        copy(code, columns, a.T)
        factor_lu(code, columns, pivots.row(0))


def factor_lu(code: Code, columns: Array, pivots: Array) -> None:
    """In place. A small one fuses no multiply, so every back end finds the same matrices singular."""
    (n,), lu, limit = pivots.shape, columns.T, code.heuristics.max_generated_lu
    for _ in if_lapack(code, n, limit):
        lapack(code, "getrf", lu.dtype, n, n, columns, n, pivots)
        for k in code.each(0, n, pivots):
            pivots[k] = pivots[k] - 1
    for _ in if_generated(code, n, limit):
        for first, width in panels(code, n, limit):
            end = first + width
            _factor_panel(code, lu, pivots, first, end)
            for _ in code.if_below(end, n):
                beside, below = (
                    lu.part((first, end), (width, n - end)),
                    lu.part((end, first), (n - end, width)),
                )
                _substitute_block(
                    code, lu.part((first, first), (width, width)), beside, lower=True, unit=True
                )
                subtract_product(code, columns.part((end, end), (n - end, n - end)), beside.T, below.T)


def _factor_panel(code: Code, lu: Array, pivots: Array, first: Size, end: Size) -> None:
    """Eliminate within these columns, and swap whole rows."""
    (n,), columns = pivots.shape, lu.T
    for k in code.range(first, end):
        best, row = code.variable(abs(lu[k, k])), code.variable(value_of(k).cast(INT32))
        for i in code.range(k + 1, n):
            size = code.let(abs(lu[i, k]))
            is_better = code.let((size > best.value) | size.apply("isnan"))
            row.set(select(is_better, value_of(i).cast(INT32), row.value))
            best.set(select(is_better, size, best.value))
        pivots[k] = row.value
        swap_with_pivot(code, lu, k, row.value)
        pivot = code.let(select(equal(lu[k, k], 0), const(1, lu.dtype), lu[k, k]))
        for i in code.each(k + 1, n, columns, VECTORS):
            multiplier = code.let(lu[i, k] / pivot)
            lu[i, k] = multiplier
            for j in code.range(k + 1, end):
                lu[i, j] = lu[i, j] - multiplier * lu[k, j]


def substitute(code: Code, t: Array, x: Array, lower: bool, unit: bool) -> None:
    """Overwrite `x` with `inv(t) @ x`, reading one triangle of `t`."""
    n, count = x.shape
    limit, step = code.heuristics.max_generated_substitution, code.heuristics.diagonal_block
    for first, side in blocks(code, n, limit, step, backwards=not lower):
        own, (start, solved) = (
            x.part((first, 0), (side, count)),
            (0, first) if lower else (first + side, n - first - side),
        )
        for _ in code.if_below(0, solved):
            gemm(
                code, own, t.part((first, start), (side, solved)), x.part((start, 0), (solved, count)), -1, 1
            )
        _substitute_block(code, t.part((first, first), (side, side)), own, lower, unit)


def _substitute_block(code: Code, t: Array, x: Array, lower: bool, unit: bool) -> None:
    n, count = x.shape
    for j in code.each(0, count, x, VECTORS):
        column = x.T.row(j)
        for i in code.range(0, n) if lower else code.backwards(0, n):
            if (
                count == 1 and t.strides[-1] != 1 and not code.is_lockstep
            ):  # the columns of `t` are contiguous
                column[i] = solved = code.let(column[i] if unit else column[i] / t[i, i])
                for k in code.each(*((i + 1, n) if lower else (0, i)), column):
                    column[k] = column[k] - t[k, i] * solved
            else:
                rest = column[i] - dot(code, t.row(i), column, *((0, i) if lower else (i + 1, n)))
                column[i] = rest if unit else rest / t[i, i]


def solve_lu(code: Code, columns: Array, pivots: Array, x: Array) -> None:
    for k in code.range(0, x.shape[0]):
        swap_with_pivot(code, x, k, pivots[k])
    substitute(code, columns.T, x, lower=True, unit=True)
    substitute(code, columns.T, x, lower=False, unit=False)


def _finish_transposed(code: Code, columns: Array, pivots: Array, x: Array) -> None:
    """The steps of a transposed solve that follow the division by the transpose of U."""
    substitute(code, columns, x, lower=False, unit=True)
    for k in code.backwards(0, x.shape[0]):
        swap_with_pivot(code, x, k, pivots[k])


class _Solver(Algorithm):
    """Its last input is the right-hand side. Threads take panels of its columns."""

    def work(self, *shapes: Shape) -> Size:
        n, count = shapes[-1]
        return 2 * n * (n + 2) * count

    def parts(self, heuristics: Heuristics, *shapes: Shape) -> Size:
        return minimum(maximum(shapes[-1][1] // heuristics.panel_columns, 1), heuristics.max_panels)

    def can_unroll(self) -> bool:
        return True

    @staticmethod
    def own_panel(code: Code, b: Array, x: Array) -> Array:
        """The columns of `x` that this part solves for, filled from `b`."""
        if code.parts != 1:
            n, count = x.shape
            width = round_up(ceiling(count, code.parts), min(code.heuristics.panel_columns, 8))
            first = minimum(code.part * width, count)
            b, x = (y.part((0, first), (n, minimum(width, count - first))) for y in (b, x))
        copy(code, x, b)
        return x


@record
class Solve(_Solver):
    """From the results of `LU` and `b`."""

    transposed: bool

    def write(self, code: Code, /, *arrays: Array) -> None:
        columns, pivots, x = arrays[0], arrays[1].row(0), self.own_panel(code, *arrays[2:])
        if self.transposed:
            substitute(code, columns, x, lower=True, unit=False)
            _finish_transposed(code, columns, pivots, x)
        else:
            solve_lu(code, columns, pivots, x)


@record
class SolveTriangular(_Solver):
    lower: bool
    transposed: bool
    unit_diagonal: bool

    def write(self, code: Code, /, *arrays: Array) -> None:
        t, x = arrays[0].T if self.transposed else arrays[0], self.own_panel(code, *arrays[1:])
        substitute(code, t, x, self.lower != self.transposed, self.unit_diagonal)


@record
class SingularCofactors(Algorithm):
    """From the results of `LU`: the cofactors, less the permutation's sign. A regular matrix is skipped."""

    def work(self, *shapes: Shape) -> Size:
        return 4 * shapes[0][0]

    def write(self, code: Code, /, *arrays: Array) -> None:
        columns, pivots, x = arrays
        n, u, one = x.shape[0], columns.T, const(1, FLOAT64)
        is_singular = code.variable(const(False, BOOL))
        for k in code.range(0, n):
            is_singular.set(is_singular.value | equal(u[k, k], 0))
        with code.when(is_singular.value):
            # Column j of U's adjugate comes from back substitution with the divisions multiplied out.
            minors = code.array("minors", FLOAT64, n)
            for j in code.range(0, n):
                minors[j] = one
                for i in code.backwards(0, j):
                    total = code.variable(zero(FLOAT64))
                    for k in code.backwards(i + 1, j + 1):
                        total.set(u[i, k].cast(FLOAT64) * minors[k] + u[k, k].cast(FLOAT64) * total.value)
                    minors[i] = -total.value
                others = code.variable(one)
                for i in code.range(j + 1, n):
                    others.set(others.value * u[i, i].cast(FLOAT64))
                    x[j, i] = 0
                for i in code.range(0, j + 1):
                    x[j, i] = (others.value * minors[i]).cast(x.dtype)
                    others.set(others.value * u[i, i].cast(FLOAT64))
            _finish_transposed(code, columns, pivots.row(0), x)


@record
class Cholesky(Algorithm):
    """The lower factor, and the order of the first minor that is not positive.

    The factor is all NaN if there is such a minor. NaN in the matrix gives NaN too, but the order 0.
    """

    def work(self, *shapes: Shape) -> Size:
        n = shapes[0][0]
        return n * n * (n + 12) // 2

    def can_unroll(self) -> bool:
        return True

    def write(self, code: Code, /, *arrays: Array) -> None:
        a, factor, status = arrays
        n, limit, order = a.shape[0], code.heuristics.max_generated_cholesky, code.variable(zero(INT32))
        for _ in if_lapack(code, n, limit):
            for i, j in elements(code, factor):
                factor[i, j] = select(value_of(j) <= value_of(i), a[i, j], 0)
            info = lapack(code, "potrf", a.dtype, "U", n, factor, n)
            last = factor[n - 1, n - 1]  # any NaN reaches it, and OpenBLAS does not report one
            order.set(select(equal(info, 0) & last.apply("isnan"), value_of(n).cast(INT32), info))
        for _ in if_generated(code, n, limit):
            columns = code.padded("columns", a.dtype, n, n, VECTORS)
            for j in code.range(0, n):
                for i in code.range(j, n):
                    columns[j, i] = a[i, j]
            for first, width in panels(code, n, limit):
                for _ in code.if_below(0, first):
                    _subtract_earlier_columns(code, columns, first, width)
                for j in code.range(first, first + width):
                    for i in code.each_padded(j, n, columns, VECTORS):
                        columns[j, i] = columns[j, i] - dot(
                            code, columns.T.row(j), columns.T.row(i), first, j
                        )
                    fails = equal(order.value, 0) & ~(columns[j, j] > 0)
                    order.set(select(fails, value_of(j + 1).cast(INT32), order.value))
                    root = code.let(columns[j, j].apply("sqrt"))
                    for i in code.each_padded(j + 1, n, columns, 1):
                        columns[j, i] = columns[j, i] / root
                    columns[j, j] = root
            for i in code.range(0, n):
                for j in code.range(0, i + 1):
                    factor[i, j] = columns[j, i]
                for j in code.each(i + 1, n, factor):
                    factor[i, j] = 0
        failed = code.let(order.value > 0)
        with code.when(failed):
            for i in code.range(0, n):
                has_nan = largest(code, a.part((i, 0), (i + 1,))).apply("isnan")
                order.set(select(has_nan, zero(INT32), order.value))
            for i, j in elements(code, factor):
                factor[i, j] = select(failed, const(math.nan, a.dtype), factor[i, j])
        status[()] = order.value


def _subtract_earlier_columns(code: Code, columns: Array, first: Size, width: Size) -> None:
    """Update a panel of a Cholesky factor. The part above the diagonal is computed too, but never read."""
    height = columns.shape[1] - first
    panel, earlier = columns.part((first, first), (width, height)), columns.part((0, first), (first, height))
    for j in code.range(0, width):
        for i in code.range(0, j):
            panel[j, i] = 0
    subtract_product(code, panel, earlier.part((0, 0), (first, width)).T, earlier)


@record
class CholeskyAdjoint(Algorithm):
    """From the factor L and its cotangent G, the cotangent X of the matrix's lower triangle.

    S = X + X.T is the symmetric matrix for which S @ L has the lower triangle of G. So each column of S
    follows from the later ones by substitution. That takes a sixth of the operations of the closed formula.
    """

    def work(self, *shapes: Shape) -> Size:
        n = shapes[0][0]
        return n * n * (n + 6)

    def can_unroll(self) -> bool:
        return True

    def write(self, code: Code, /, *arrays: Array) -> None:
        factor, given, x = arrays  # `x` holds the lower triangle of S until its diagonal is halved
        n, limit, step = x.shape[0], code.heuristics.max_generated_cholesky, code.heuristics.adjoint_block
        for i, j in elements(code, x):
            x[i, j] = select(value_of(j) <= value_of(i), given[i, j], 0)
        for first, side in blocks(code, n, limit, step, backwards=True):
            end, one = first + side, const(1, x.dtype)
            own, diagonal = (y.part((first, first), (side, side)) for y in (x, factor))
            for _ in code.if_below(end, n):
                under, below = (y.part((end, first), (n - end, side)) for y in (x, factor))
                later, extents = x.part((end, end), (n - end, n - end)), (side, n - end)
                # under = (under - later @ below) @ inv(diagonal), all of which Fortran sees transposed.
                blas(code, "symm", x.dtype, "R", "U", *extents, -one, later, n, below, n, one, under, n)
                blas(code, "trsm", x.dtype, "L", "U", "N", "N", *extents, one, diagonal, n, under, n)
                gemm(code, own, under.T, below, -1, 1)
            _solve_symmetric(code, diagonal, own, n if first == 0 else minimum(n, max(limit, step)))
        for i in code.range(0, n):
            x[i, i] = x[i, i] * 0.5


def _solve_symmetric(code: Code, factor: Array, block: Array, longest: Size) -> None:
    """Replace the lower triangle of `s @ factor`, which `block` holds, by that of the symmetric `s`."""
    n, s = factor.shape[0], code.padded("symmetric", block.dtype, longest, longest, VECTORS)
    for j in code.backwards(0, n):
        column, inverse = factor.T.row(j), code.let(1 / factor[j, j])
        for i in code.each_padded(j + 1, n, s, VECTORS):
            s[j, i] = dot(code, column, s.T.row(i), j + 1, n)
        rest = code.variable(block[j, j])
        for i in code.range(j + 1, n):
            solved = code.let((block[i, j] - s[j, i]) * inverse)
            s[i, j] = s[j, i] = block[i, j] = solved
            block[j, i] = 0
            rest.set(fma(-column[i], solved, rest.value))
        s[j, j] = block[j, j] = rest.value * inverse
