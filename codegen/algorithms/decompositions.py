"""QR by Householder reflections, and eigenvalues and singular values by Jacobi rotations.

Jacobi's method takes the same steps for every matrix, so a stack runs in lockstep. It is backward stable, as
LAPACK's QR iteration is. A matrix that is not finite gives NaN. Each algorithm works on a copy whose rows are
the matrix's columns, which is also what LAPACK takes.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from symgraph_codegen.algorithms.matrices import (
    Shape,
    copy,
    dot,
    elements,
    if_generated,
    if_lapack,
    lapack,
    largest,
    limits,
    may_call,
    norm,
    power_of_two_below,
    set_identity,
    swap_rows,
    workspace,
    zero,
)
from symgraph_codegen.dtypes import BOOL, INT32
from symgraph_codegen.ir.expr import Expr, const, equal, select, value_of
from symgraph_codegen.ir.sizes import Size, minimum
from symgraph_codegen.ir.stages import Algorithm
from symgraph_codegen.records import record

if TYPE_CHECKING:
    from symgraph_codegen.ir.procedures import Array, Code, Variable

_MAX_SWEEPS = 60  # convergence is quadratic, and takes about 10
_BLOCK = 64  # LAPACK's workspace allows for blocks of this many columns
NEARLY_LARGEST = 0.999  # the first entry of a vector that is this near its largest is made positive


class Scale(NamedTuple):
    is_finite: Expr
    unit: Expr  # a power of two near the largest magnitude

    def or_nan(self, value: Expr) -> Expr:
        return select(self.is_finite, value, math.nan)


def measure(code: Code, x: Array) -> Scale:
    """Replace a matrix that is not finite by zeros, since LAPACK's iterations may never end on it."""
    peak = code.variable(zero(x.dtype))
    for i in code.range(0, x.shape[0]):
        peak.set(peak.value.apply("maximum", largest(code, x.row(i))))
    is_finite = code.let(peak.value < math.inf)
    with code.when(~is_finite):
        for i, j in elements(code, x):
            x[i, j] = select(is_finite, x[i, j], 0)
    return Scale(is_finite, code.let(power_of_two_below(select(is_finite, peak.value, 1))))


def _normalize(code: Code, x: Array) -> Scale:
    """As `measure`, and bring the matrix near 1, so that no square overflows."""
    scale = measure(code, x)
    factor = code.let(1 / scale.unit)
    for i, j in elements(code, x):
        x[i, j] = x[i, j] * factor
    return scale


def _householder(code: Code, columns: Array, basis: Array | None) -> None:
    """Factor in place as LAPACK's geqrf does, with its signs. The rows of `basis` get Q's first columns."""
    (n, m), dtype, limit = columns.shape, columns.dtype, code.heuristics.max_generated_qr
    k = minimum(m, n)
    weights = code.array("weights", dtype, k)

    def reflect(j: Size, x: Array) -> None:
        """Apply I - weight * v * v.T, where v is 1 at j and continues in column j."""
        v = columns.row(j)
        amount = code.let(weights[j] * (x[j] + dot(code, v, x, j + 1, m)))
        x[j] = x[j] - amount
        for i in code.each(j + 1, m, x):
            x[i] = x[i] - amount * v[i]

    for _ in if_lapack(code, k, limit):
        work = workspace(code, dtype, _BLOCK * (n + (basis.shape[0] if basis else 0) + _BLOCK))
        lapack(code, "geqrf", dtype, m, n, columns, m, weights, *work)
        if basis:
            copy(code, basis.part((0, 0), (k, m)), columns)
            lapack(code, "orgqr", dtype, m, basis.shape[0], k, basis, m, weights, *work)
    for _ in if_generated(code, k, limit):
        for j in code.range(0, k):
            v = columns.row(j)
            head, is_done = code.let(v[j]), code.let(equal(largest(code, v, j + 1), 0))
            # A subnormal column is scaled up, since the reflection is orthogonal only if its length is exact.
            unit = code.let(power_of_two_below(largest(code, v, j)))
            factor = code.let(1 / unit)
            for i in code.each(j, m, v):
                v[i] = v[i] * factor
            length = code.let(-dot(code, v, v, j, m).apply("sqrt").apply("copysign", head))
            weights[j] = select(is_done, zero(dtype), (length - v[j]) / length)
            divisor = code.let(select(is_done, const(1, dtype), v[j] - length))
            for i in code.each(j + 1, m, v):
                v[i] = v[i] / divisor
            v[j] = select(is_done, head, length * unit)
            for other in code.range(j + 1, n):
                reflect(j, columns.row(other))
        if basis:
            set_identity(code, basis)
            for j in code.backwards(0, k):
                for other in code.range(j, basis.shape[0]):
                    reflect(j, basis.row(other))


@record
class QR(Algorithm):
    """From `a`: r, and then q if it is wanted. Their shapes say whether they are complete."""

    def work(self, *shapes: Shape) -> Size:
        m, n = shapes[0]
        return 4 * m * (n + (shapes[2][1] if shapes[2:] else 0)) * (minimum(m, n) + 3)

    def can_unroll(self) -> bool:
        return True

    def write(self, code: Code, /, *arrays: Array) -> None:
        a, r, *wanted = arrays
        columns = code.array("columns", a.dtype, *a.T.shape)
        basis = code.array("basis", a.dtype, *wanted[0].T.shape) if wanted else None
        copy(code, columns, a.T)
        scale = measure(code, columns)
        _householder(code, columns, basis)
        for i in code.range(0, r.shape[0]):
            for j in code.range(0, r.shape[1]):
                r[i, j] = scale.or_nan(select(value_of(i) <= value_of(j), columns[j, i], 0))
        if basis:
            _copy_out(code, wanted[0], basis.T, scale)


def _copy_out(code: Code, target: Array, source: Array, scale: Scale) -> None:
    for i in code.range(0, target.shape[0]):
        for j in code.range(0, target.shape[1]):
            target[i, j] = scale.or_nan(source[i, j])


class _Rotation(NamedTuple):
    is_needed: Expr
    tangent: Expr
    cosine: Expr
    sine: Expr


def _sweeps(code: Code, n: Size, is_active: Variable) -> Iterator[tuple[Size, Size]]:
    """Every pair p < q, over and over, until the body leaves `is_active` false for a whole sweep."""
    for _ in code.range(0, _MAX_SWEEPS // 6):  # in two levels, so that few sweeps are tested and skipped
        with code.when(is_active.value):
            for _ in code.range(0, 6):
                with code.when(is_active.value):
                    is_active.set(const(False, BOOL))
                    for p in code.range(0, n - 1):
                        for q in code.range(p + 1, n):
                            yield p, q


def _rotations(
    code: Code, first: Expr, second: Expr, between: Expr, tolerance: Expr | float, is_active: Variable
) -> Iterator[_Rotation]:
    """The rotation that makes [[first, between], [between, second]] diagonal, unless it nearly is."""
    floor = 4 * math.sqrt(limits(first.dtype).tiny)  # far below the rounding of the largest entry, which is 1
    bound = (abs(first * second).apply("sqrt") * tolerance).apply("maximum", floor)
    is_needed = code.let(abs(between) > bound)
    is_active.set(is_active.value | is_needed)
    with code.when(is_needed):
        gap = (second - first) * 0.5
        radius = (gap * gap + between * between).apply("sqrt")
        tangent = code.let(select(is_needed, between / (gap + radius.apply("copysign", gap)), 0))
        cosine = code.let(1 / (tangent * tangent + 1).apply("sqrt"))
        yield _Rotation(is_needed, tangent, cosine, code.let(tangent * cosine))


def _rotate_rows(code: Code, x: Array, p: Size, q: Size, rotation: _Rotation) -> None:
    for k in code.each(0, x.shape[1], x):
        first, second = code.let(x[p, k]), code.let(x[q, k])
        x[p, k] = rotation.cosine * first - rotation.sine * second
        x[q, k] = rotation.sine * first + rotation.cosine * second


def _sort(code: Code, values: Array, rising: bool, *tables: Array) -> None:
    """A stable sort by selects, which moves the rows of `tables` too."""
    n = values.shape[0]
    for end in code.range(1, n):
        for i in code.backwards(0, end):
            first, second = code.let(values[i]), code.let(values[i + 1])
            swaps = code.let(second < first if rising else second > first)
            with code.when(swaps):
                values[i], values[i + 1] = select(swaps, second, first), select(swaps, first, second)
                for table in tables:
                    swap_rows(code, table, i, i + 1, swaps)


def _leading_sign(code: Code, x: Array) -> Expr:
    """The factor that gives a vector our sign. The margin keeps rounding from deciding between equals."""
    bound, leader = code.let(largest(code, x) * NEARLY_LARGEST), code.variable(const(1, x.dtype))
    for i in code.backwards(0, x.shape[0]):
        leader.set(select(abs(x[i]) >= bound, x[i], leader.value))
    return code.let(const(1, x.dtype).apply("copysign", leader.value))


def _scale_vector(code: Code, x: Array, factor: Expr) -> None:
    for i in code.each(0, x.shape[0], x):
        x[i] = x[i] * factor + 0  # adding 0 turns -0 into 0


@record
class Eigh(Algorithm):
    """From a lower triangle: a status that is not 0 on failure, the rising values, and maybe the vectors."""

    signs_of: str = ""  # the routine of LAPACK whose signs the vectors keep, and its triangle, as "syevr L"

    def work(self, *shapes: Shape) -> Size:
        n = shapes[0][0]
        return 30 * n * n * (n + 8)

    def write(self, code: Code, /, *arrays: Array) -> None:
        a, status, values, *wanted = arrays
        n, dtype, limit = a.shape[0], a.dtype, 0 if self.signs_of else code.heuristics.max_generated_eigh
        routine, triangle = (self.signs_of or "syevd L").split()
        matrix = code.array("matrix", dtype, n, n)
        vectors = [code.array("vectors", dtype, n, n) for _ in wanted]  # in rows
        for i in code.range(0, n):
            for j in code.range(0, i + 1):
                matrix[i, j] = matrix[j, i] = a[i, j]
        scale = _normalize(code, matrix)
        for _ in if_lapack(code, n, limit):
            work = workspace(code, dtype, (2 * n * n if wanted else 0) + _BLOCK * (n + _BLOCK))
            job, integers = "V" if wanted else "N", workspace(code, INT32, 10 * n + 3)
            if routine == "syevr":  # it has arguments for finding only some of the values
                ranges, found = (zero(dtype), zero(dtype), 0, 0, zero(dtype)), code.array("found", INT32)
                results = found, values, vectors[0], n, code.array("supports", INT32, 2 * n)
                arguments = job, "A", triangle, n, matrix, n, *ranges, *results, *work, *integers
                status[()] = lapack(code, routine, dtype, *arguments)
            else:
                status[()] = lapack(
                    code, routine, dtype, job, triangle, n, matrix, n, values, *work, *integers
                )
                for table in vectors:
                    copy(code, table, matrix)
        for _ in if_generated(code, n, limit):
            status[()] = _diagonalize(code, matrix, vectors).cast(INT32)
            for i in code.range(0, n):
                values[i] = matrix[i, i]
            _sort(code, values, True, *vectors)
        for i in code.each(0, n, values):
            values[i] = scale.or_nan(values[i] * scale.unit)
        for table, result in zip(vectors, wanted, strict=True):
            for i in code.range(0, 0 if self.signs_of else n):
                _scale_vector(code, table.row(i), _leading_sign(code, table.row(i)))
            _copy_out(code, result, table.T, scale)


def _diagonalize(code: Code, a: Array, vectors: list[Array]) -> Expr:
    """Rotate a symmetric matrix until it is diagonal. The result is true if it never became so."""
    n, is_active = a.shape[0], code.variable(const(True, BOOL))
    for table in vectors:
        set_identity(code, table)
    for p, q in _sweeps(code, n, is_active):
        first, second, between = code.let(a[p, p]), code.let(a[q, q]), code.let(a[p, q])
        for rotation in _rotations(code, first, second, between, limits(a.dtype).eps / 2, is_active):
            for k in code.range(0, n):
                x, y = code.let(a[p, k]), code.let(a[q, k])
                a[p, k] = a[k, p] = rotation.cosine * x - rotation.sine * y
                a[q, k] = a[k, q] = rotation.sine * x + rotation.cosine * y
            a[p, p], a[q, q] = first - rotation.tangent * between, second + rotation.tangent * between
            a[p, q] = a[q, p] = select(rotation.is_needed, zero(a.dtype), between)
            for table in vectors:
                _rotate_rows(code, table, p, q, rotation)
    return is_active.value


@record
class SVD(Algorithm):
    """From `a`: a status as in `Eigh`, the falling values, and maybe u and vt, which are `full` or not."""

    full: bool
    has_lapacks_signs: bool = False

    def work(self, *shapes: Shape) -> Size:
        (m, n), (k,) = shapes[0], shapes[2]
        return 30 * k * k * (m + n + 8) + sum(4 * k * rows * columns for rows, columns in shapes[3:])

    def write(self, code: Code, /, *arrays: Array) -> None:
        a, status, values, *vectors = arrays
        (m, n), (k,) = a.shape, values.shape
        if self.has_lapacks_signs and may_call(code):
            return self._as_lapack_gives_it(code, *arrays)
        for _ in [None] if k == n else [] if k == m else code.if_below(n, m + 1):
            self._tall(code, a, status, values, vectors)
        for _ in [] if k == n else [None] if k == m else code.if_below(m, n):
            self._tall(code, a.T, status, values, [x.T for x in reversed(vectors)])
        for i in code.range(0, k if vectors else 0):
            u, vt = vectors
            sign = _leading_sign(code, vt.row(i))
            _scale_vector(code, vt.row(i), sign)
            _scale_vector(code, u.T.row(i), sign)

    def _as_lapack_gives_it(self, code: Code, /, *arrays: Array) -> None:
        a, status, values, u, vt = arrays
        (m, n), (k,), dtype = a.shape, values.shape, a.dtype
        columns, left, right = (code.array("columns", dtype, *x.T.shape) for x in (a, u, vt))
        copy(code, columns, a.T)
        scale, rest = measure(code, columns), workspace(code, dtype, 5 * k * k + _BLOCK * (m + n + _BLOCK))
        for _ in code.if_below(0, k):
            results, integers = (values, left, m, right, vt.shape[0]), code.array("integers", INT32, 8 * k)
            job = "A" if self.full else "S"
            status[()] = lapack(code, "gesdd", dtype, job, m, n, columns, m, *results, *rest, integers)
        for _ in code.if_below(k, 1):
            status[()] = 0
            set_identity(code, left)
            set_identity(code, right)
        for i in code.each(0, k, values):
            values[i] = scale.or_nan(values[i])
        _copy_out(code, u, left.T, scale)
        _copy_out(code, vt, right.T, scale)

    def _tall(self, code: Code, a: Array, status: Array, values: Array, vectors: list[Array]) -> None:
        m, (n,), dtype, limit = a.shape[0], values.shape, a.dtype, code.heuristics.max_generated_svd
        columns, right = code.array("columns", dtype, n, m), code.array("right", dtype, n, n)
        left = code.array("left", dtype, m if self.full else n, m)
        copy(code, columns, a.T)
        scale = _normalize(code, columns)
        for _ in if_lapack(code, n, limit):
            work = workspace(code, dtype, (n * (m + 5 * n) if vectors else 0) + _BLOCK * (m + n + _BLOCK))
            bases, integers = (columns, m, right, n), code.array("integers", INT32, 8 * n)
            job = "O" if vectors else "N"  # u overwrites the matrix
            status[()] = lapack(code, "gesdd", dtype, job, m, n, columns, m, values, *bases, *work, integers)
            if vectors:
                _copy_out(code, vectors[1], right.T, scale)
                if self.full and m != n:
                    _complete(code, columns, left)
                _copy_out(code, vectors[0], (left if self.full and m != n else columns).T, scale)
        for _ in if_generated(code, n, limit):
            status[()] = _orthogonalize(code, columns, [right] if vectors else []).cast(INT32)
            for i in code.range(0, n):
                values[i] = norm(code, columns.row(i))
            _sort(code, values, False, *([columns, right] if vectors else []))
            if vectors:
                _complete(code, columns, left)
                _copy_out(code, vectors[0], left.T, scale)
                _copy_out(code, vectors[1], right, scale)
        for i in code.each(0, n, values):
            values[i] = scale.or_nan(values[i] * scale.unit)


def _orthogonalize(code: Code, columns: Array, vectors: list[Array]) -> Expr:
    """Rotate pairs of columns until all are orthogonal. The result is true if they never became so."""
    (n, m), is_active = columns.shape, code.variable(const(True, BOOL))
    tolerance = code.let(value_of(m + 4).cast(columns.dtype).apply("sqrt") * limits(columns.dtype).eps)
    for table in vectors:
        set_identity(code, table)
    for p, q in _sweeps(code, n, is_active):
        x, y = columns.row(p), columns.row(q)
        first, second, between = dot(code, x, x, 0, m), dot(code, y, y, 0, m), dot(code, x, y, 0, m)
        for rotation in _rotations(code, first, second, between, tolerance, is_active):
            for table in (columns, *vectors):
                _rotate_rows(code, table, p, q, rotation)
    return is_active.value


def _complete(code: Code, columns: Array, basis: Array) -> None:
    """An orthonormal basis that starts with the directions of orthogonal columns, some of which may be 0."""
    _householder(code, columns, basis)
    for i in code.range(0, columns.shape[0]):
        _scale_vector(code, basis.row(i), code.let(const(1, basis.dtype).apply("copysign", columns[i, i])))
