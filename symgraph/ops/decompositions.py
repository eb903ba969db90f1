"""Eigenvalues, singular values, QR and the matrix exponential."""

import math
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import numpy as np

from symgraph.graph.sizes import PLAIN, Dims, Sizes
from symgraph.graph.variable import (
    Apply,
    Array,
    Cotangent,
    ForwardPass,
    Variable,
)
from symgraph.ops.base import added, convert
from symgraph.ops.host import Assert
from symgraph.ops.matrices import (
    Cotangents,
    MatrixOp,
    SystemOp,
    Tangents,
    failure,
    fold_into_triangle,
    on_diagonal,
    side,
    summed_like,
    symmetric_from_lower,
    triangle,
)
from symgraph.ops.reductions import Max, Sum
from symgraph.ops.scalar import Eq, Maximum, Sqrt, Switch, ZeroMul
from symgraph.ops.solvers import SolveTriangular
from symgraph.ops.views import Concatenate, filled_like, mT, sizes_of


class Decomposition(MatrixOp):
    def result_dtypes(self, dtype: str) -> list[str]:
        return [dtype for _ in self.cores(PLAIN, (1, 1))]

    def implementation(self, linalg: Any, a: Array) -> Sequence[Any]:
        raise NotImplementedError(self.name)

    def each(self, *matrices: Array) -> Sequence[Any]:
        (a,) = matrices
        if not np.isfinite(a).all():  # LAPACK's iterations may never end on these
            return [np.full(shape, np.nan) for shape in self.cores(PLAIN, a.shape)]
        try:
            return self.implementation(import_module("scipy.linalg"), a)
        except np.linalg.LinAlgError as error:
            raise failure(f"cannot decompose {{0}}: {error}") from None


def _leading_signs(rows: Array) -> Array:
    """For each row, the sign of its first entry that is within 0.1% of its largest."""
    is_near = abs(rows) >= 0.999 * abs(rows).max(1, keepdims=True)
    return np.sign(rows[np.arange(len(rows)), is_near.argmax(1)])  # type: ignore[no-any-return]


def _completed(linalg: Any, columns: Array) -> Array:
    """Orthonormal columns, and after them the rest of the basis that Householder reflections give."""
    return np.hstack([columns, linalg.qr(columns, check_finite=False)[0][:, columns.shape[1] :]])


def _row(v: Variable) -> Variable:
    return v[..., None, :]


def _used_columns(g: Cotangent) -> Variable:
    """For each vector, whether the cost reads it."""
    if g.selected is None:
        return filled_like(True, g.value[..., 0:1, :], "bool")
    axis = g.value.ndim - 2
    return _row(Max((axis,), allow_empty=True)(g.selected))


def _resolution(values: Variable) -> Variable:
    """Computed values that are this close may be equal, and differ only by rounding."""
    largest = Max((values.ndim - 1,), allow_empty=True)(abs(values))[..., None, None]
    return largest * (4 * float(np.finfo(values.dtype).eps) * Sqrt(sizes_of(values)[-1]))


def _gaps(values: Variable) -> Variable:
    """values[j] - values[i], or NaN where those are equal.

    At equal values the vectors have no derivative. The cost may have one, but it cannot be found from theirs.
    """
    gaps = _row(values) - values[..., None]
    return gaps * Switch(abs(gaps) > _resolution(values), 1, math.nan)


def _over_gaps(turn: Variable, values: Variable, used: Variable) -> Variable:
    """(turn - turn.T)[i, j] / (values[j] - values[i]), where the cost reads vector i or j."""
    return Switch((used | mT(used)) & ~on_diagonal(turn), (turn - mT(turn)) / _gaps(values), 0)


def _shares(s: Variable) -> Variable:
    """s[j] / (s[i] + s[j]). Over the gap it is s[j] / (s[j]**2 - s[i]**2), with no square to overflow."""
    return _row(s) / 2 / (_row(s) / 2 + s[..., None] / 2)


def _nonzero(s: Variable) -> Variable:
    """The singular values as a row, with NaN for those that may be zero."""
    return _row(s) * Switch(_row(s) > _resolution(s), 1, math.nan)


def _column_products(a: Variable, b: Variable) -> Variable:
    return Sum((a.ndim - 2,))(a * b)


def _with_extra_columns(tangent: Variable, basis: Variable, forward: ForwardPass) -> Variable:
    """The tangent of a full basis. The columns past the matrix's rank are not unique, so theirs is NaN."""
    forward.differs_from_reverse()  # which can also take a product of those columns with zeros
    extra = filled_like(math.nan, basis[..., sizes_of(tangent)[-1] :])
    return Concatenate(basis.ndim - 1)(tangent, extra)


def _selected_columns(vectors: Variable, g: Cotangent) -> Variable:
    """The vectors whose values the cost reads. A second derivative then ignores ties among the others."""
    return vectors if g.selected is None else Switch(_row(g.selected), vectors, 0)


def _leading_columns(g: Variable, count: Variable, option: str) -> Variable:
    """The columns past the matrix's rank are any basis of what is left, so they have no derivative."""
    problem = f"the cost uses columns that are not unique, and so have no gradient; pass {option}"
    return Assert(problem, "ValueError")(g[..., :count], Eq(g[..., count:], 0))


class Eigh(Decomposition):
    """The eigenvalues, rising, then the eigenvectors, from the lower triangle."""

    with_vectors: bool = True
    signs_of: str = ""  # the routine of LAPACK whose signs the vectors keep, and its triangle, as "syevr L"

    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        n = side(sizes, shapes[0])
        return [(n,), (n, n)] if self.with_vectors else [(n,)]

    def each(self, *matrices: Array) -> Sequence[Any]:
        return super().each(np.tril(matrices[0]))

    def implementation(self, linalg: Any, a: Array) -> Sequence[Any]:
        if self.signs_of:
            routine, is_lower = self.signs_of.split()[0], self.signs_of.endswith("L")
            return list(
                linalg.eigh(a if is_lower else a.T, lower=is_lower, driver=routine.removeprefix("sy"))
            )
        found = linalg.eigh(a, eigvals_only=not self.with_vectors, driver="evd", check_finite=False)
        return (found[0], found[1] * _leading_signs(found[1].T)) if self.with_vectors else [found]

    def adjoints(self, node: Apply, gs: Cotangents) -> Sequence[Variable | None]:
        values, v = (node if self.with_vectors else Eigh().apply(node.inputs)).outputs
        terms = []
        if 0 in gs:
            read = _selected_columns(v, gs[0])
            terms.append((read * _row(gs[0].value)) @ mT(read))
        if 1 in gs:
            terms.append(v @ _over_gaps(mT(v) @ gs[1].value / 2, values, _used_columns(gs[1])) @ mT(v))
        return [fold_into_triangle(added(terms), True)]

    def tangents(self, node: Apply, ts: Tangents, forward: ForwardPass) -> Sequence[Variable | None]:
        values, v = (node if self.with_vectors else Eigh().apply(node.inputs)).outputs
        moved = symmetric_from_lower(ts[0]) @ v
        turn = Switch(on_diagonal(v), 0, (mT(v) @ moved) / _gaps(values))
        return [_column_products(v, moved), v @ turn][: len(node.outputs)]


class SVD(Decomposition):
    """The singular values, falling, then u and vt."""

    with_vectors: bool = True
    full: bool = False
    signs_of: str = ""  # "gesdd" if the vectors keep the signs of that routine of LAPACK

    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        ((m, n),) = shapes
        k = sizes.minimum(m, n)
        bases = [(m, m), (n, n)] if self.full else [(m, k), (k, n)]
        return [(k,), *bases] if self.with_vectors else [(k,)]

    def implementation(self, linalg: Any, a: Array) -> Sequence[Any]:
        if not self.with_vectors:
            return [linalg.svdvals(a, check_finite=False)]
        u, s, vt = linalg.svd(a, full_matrices=self.full and bool(self.signs_of), check_finite=False)
        if self.signs_of:
            return s, u, vt
        signs = _leading_signs(vt)
        u, v = (_completed(linalg, x * signs) if self.full else x * signs for x in (u, vt.T))
        return s, u, v.T

    def adjoints(self, node: Apply, gs: Cotangents) -> Sequence[Variable | None]:
        s, u, vt = (node if self.with_vectors else SVD(full=self.full).apply(node.inputs)).outputs
        k = sizes_of(s)[-1]
        bases, terms = {1: u[..., :k], 2: mT(vt)[..., :k]}, []
        if 0 in gs:
            left, right = (_selected_columns(basis, gs[0]) for basis in bases.values())
            terms.append((left * _row(gs[0].value)) @ mT(right))
        for index in sorted(gs.keys() - {0}):  # swapping u and v transposes the matrix, so one rule does both
            own, other, whole = bases[index], bases[3 - index], gs[1] if index == 1 else gs[2].mapped(mT)
            g, used = _leading_columns(whole.value, k, "full_matrices=False"), _used_columns(whole)[..., :k]
            turn = mT(own) @ g
            within = ZeroMul(_over_gaps(turn, s, used), _shares(s))
            outside = Switch(used & (sizes_of(own)[-2] > k), (g - own @ turn) / _nonzero(s), 0)
            term = (own @ within + outside) @ mT(other)
            terms.append(term if index == 1 else mT(term))
        return [added(terms)]

    def tangents(self, node: Apply, ts: Tangents, forward: ForwardPass) -> Sequence[Variable | None]:
        s, full_u, full_vt = (node if self.with_vectors else SVD(full=self.full).apply(node.inputs)).outputs
        k = sizes_of(s)[-1]
        u, v = full_u[..., :k], mT(full_vt)[..., :k]

        def of_basis(own: Variable, moved: Variable, whole: Variable) -> Variable:
            turn = mT(own) @ moved
            weighted = turn * Switch(on_diagonal(turn), 0, _shares(s))
            within = Switch(on_diagonal(turn), 0, (weighted + mT(weighted)) / _gaps(s))
            tangent = own @ within + Switch(sizes_of(own)[-2] > k, (moved - own @ turn) / _nonzero(s), 0)
            return _with_extra_columns(tangent, whole, forward) if self.full else tangent

        moved = ts[0] @ v
        du = of_basis(u, moved, full_u) if forward.wants(full_u) else None
        dvt = mT(of_basis(v, mT(ts[0]) @ u, mT(full_vt))) if forward.wants(full_vt) else None
        return [_column_products(u, moved), du, dvt][: len(node.outputs)]


class QR(Decomposition):
    full: bool = False

    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        ((m, n),) = shapes
        k = m if self.full else sizes.minimum(m, n)
        return [(m, k), (k, n)]

    def implementation(self, linalg: Any, a: Array) -> Sequence[Any]:
        return linalg.qr(a, mode="full" if self.full else "economic", check_finite=False)  # type: ignore[no-any-return]

    def adjoints(self, node: Apply, gs: Cotangents) -> Sequence[Variable | None]:
        (a,), (q, r) = node.inputs, node.outputs
        k = sizes_of(r[..., : sizes_of(a)[-1], :])[-2]
        gq = _leading_columns(gs[0].value if 0 in gs else filled_like(0, q), k, 'mode="reduced"')
        gr = triangle(gs[1].value if 1 in gs else filled_like(0, r), lower=False)[..., :k, :]
        q, square = q[..., :k], r[..., :k, :k]
        # The columns of a wide matrix past its square are just q.T times themselves.
        gq += a[..., k:] @ mT(gr[..., k:])
        lower = triangle(square @ mT(gr[..., :k]) - mT(gq) @ q, True, 0.5)
        leading = mT(SolveTriangular()(square, mT(gq + q @ (lower + mT(lower)))))
        return [Concatenate(a.ndim - 1)(leading, q @ gr[..., k:])]

    def tangents(self, node: Apply, ts: Tangents, forward: ForwardPass) -> Sequence[Variable | None]:
        (a,), (whole, r) = node.inputs, node.outputs
        k = sizes_of(r[..., : sizes_of(a)[-1], :])[-2]
        q = whole[..., :k]
        moved = mT(SolveTriangular(transposed=True)(r[..., :k, :k], mT(ts[0][..., :k])))
        turn = mT(q) @ moved
        skew = triangle(turn, True, 0) - mT(triangle(turn, True, 0))
        dq = q @ (skew - turn) + moved
        dr = triangle(mT(q) @ ts[0] - skew @ r[..., :k, :], lower=False)
        if not self.full:
            return dq, dr
        dr = Concatenate(a.ndim - 2)(dr, filled_like(0, r[..., k:, :]))
        return _with_extra_columns(dq, whole, forward) if forward.wants(whole) else None, dr


class Expm(Decomposition):
    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        return [(side(sizes, shapes[0]),) * 2]

    def implementation(self, linalg: Any, a: Array) -> Sequence[Any]:
        return [linalg.expm(a)]

    def adjoints(self, node: Apply, gs: Cotangents) -> Sequence[Variable | None]:
        return [self._derivative(mT(node.inputs[0]), gs[0].value)]

    def tangents(self, node: Apply, ts: Tangents, forward: ForwardPass) -> Sequence[Variable | None]:
        return [self._derivative(node.inputs[0], ts[0])]

    def _derivative(self, a: Variable, direction: Variable) -> Variable:
        """The corner of exp([[A, E], [0, A]]) is the derivative at A in the direction E."""
        n, beside, above = sizes_of(a)[-1], Concatenate(a.ndim - 1), Concatenate(a.ndim - 2)
        return self(above(beside(a, direction), beside(filled_like(0, a), a)))[..., :n, n:]


def invert_singular_values(s: Variable, a: Variable, rtol: float | None) -> Variable:
    """1 / s, or 0 where s is not above `rtol` times the largest. The default is as in `pinv`."""
    longer = Maximum(*sizes_of(a)[-2:])
    share = convert(longer, s.dtype) * float(np.finfo(s.dtype).eps) if rtol is None else rtol
    return Switch(s > s[..., :1] * share, 1 / s, 0)


def thin_svd(a: Variable) -> Sequence[Variable]:
    """`s`, `u` and `vt`, in float32 for float16."""
    return SVD().apply([convert(a, "float32") if a.dtype == "float16" else a]).outputs


class PseudoInverse(Decomposition):
    rtol: float | None = None

    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        return [shapes[0][::-1]]

    def implementation(self, linalg: Any, a: Array) -> Sequence[Any]:
        return [linalg.pinv(a, rtol=self.rtol, check_finite=False)]

    def expanded(self, a: Variable) -> Variable:
        s, u, vt = thin_svd(a)
        return (mT(vt) * _row(invert_singular_values(s, a, self.rtol))) @ mT(u)

    def adjoints(self, node: Apply, gs: Cotangents) -> Sequence[Variable | None]:
        """It holds while the rank stays the same (Golub and Pereyra, 1973)."""
        (a,), p, g = node.inputs, node.outputs[0], mT(gs[0].value)
        left, right = g @ p @ mT(p), mT(p) @ (p @ g)
        return [left - a @ (p @ left) + right - right @ p @ a - mT(p) @ (mT(g) @ mT(p))]

    def tangents(self, node: Apply, ts: Tangents, forward: ForwardPass) -> Sequence[Variable | None]:
        (a,), p, turned = node.inputs, node.outputs[0], mT(ts[0])
        left, right = p @ (mT(p) @ turned), (turned @ mT(p)) @ p
        return [left - (left @ a) @ p + right - (p @ a) @ right - (p @ ts[0]) @ p]


class LeastSquares(SystemOp):
    """pinv(a) @ b. It never forms the pseudo-inverse, whose rounding errors would spoil the residual."""

    rtol: float | None = None

    def cores(self, sizes: Sizes, *shapes: Dims) -> list[Dims]:
        a, b = shapes
        sizes.same(a[0], b[0], "cannot solve {0} for {1}")
        return [(a[1], b[1])]

    def for_empty_matrix(self, cores: Sequence[Dims]) -> Sequence[Any]:
        return [0]

    def each(self, *matrices: Array) -> Sequence[Any]:
        a, b = (x.astype(np.promote_types(x.dtype, "float32")) for x in matrices)
        s, u, vt = SVD().each(a)
        share = max(a.shape) * np.finfo(a.dtype).eps if self.rtol is None else self.rtol
        return [vt.T @ (np.where(s > s[0] * share, 1 / s, 0)[:, None] * (u.T @ b))]

    def expanded(self, a: Variable, b: Variable) -> Variable:
        s, u, vt = thin_svd(a)
        return mT(vt) @ (invert_singular_values(s, a, self.rtol)[..., None] * (mT(u) @ b))

    def adjoints(self, node: Apply, gs: Cotangents) -> Sequence[Variable | None]:
        """That of `PseudoInverse`, for a cotangent of low rank."""
        (a, b), x, g = node.inputs, node.outputs[0], gs[0].value
        turned = mT(PseudoInverse(self.rtol)(a))
        gb = turned @ g
        ga = (b - a @ x) @ (mT(gb) @ turned) - gb @ mT(x) + (turned @ x) @ mT(g - mT(a) @ gb)
        return summed_like(ga, a), summed_like(gb, b)

    def tangents(self, node: Apply, ts: Tangents, forward: ForwardPass) -> Sequence[Variable | None]:
        (a, b), x = node.inputs, node.outputs[0]
        terms = [self(a, ts[1])] if 1 in ts else []
        if 0 in ts:
            p = PseudoInverse(self.rtol)(a)
            free = mT(ts[0]) @ (mT(p) @ x)  # its part in the null space of `a` is kept
            terms.append(free + p @ (mT(p) @ (mT(ts[0]) @ (b - a @ x)) - ts[0] @ x - a @ free))
        return [added(terms)]
