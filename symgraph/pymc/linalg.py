"""Rules for products and factorisations.

As in PyTensor, a matrix that cannot be factorised or solved gives NaN, and raises nothing. Eigenvectors and
singular vectors have PyTensor's signs, since a trace that depends on them may be read by another back end.
"""

import math
from typing import Any

from pytensor.tensor import blas
from pytensor.tensor import math as tensor_math
from pytensor.tensor.linalg import constructors, inverse, products, summary
from pytensor.tensor.linalg.decomposition import cholesky, eigen, qr, svd
from pytensor.tensor.linalg.solvers import general, psd, triangular
from pytensor.tensor.signal import conv

import symgraph.tensor as T
from symgraph.graph.variable import COMPLEX, Constant, Variable
from symgraph.ops import decompositions, solvers
from symgraph.ops.base import convert
from symgraph.ops.views import mT, sizes_of
from symgraph.pymc.translation import RULES, Rule, translates


def _floats(node: Any, *values: Variable) -> list[Variable]:
    return [convert(x, node.outputs[0].type.dtype) for x in values]


def _nan_if_singular(triangle: Variable) -> Variable:
    """The solvers raise at a pivot of 0, but pass NaN on."""
    if isinstance(triangle.op, solvers.Cholesky):  # its pivots are positive, or NaN
        return triangle
    is_singular = T.any(T.eq(T.diagonal(triangle), 0))
    return triangle + T.switch(is_singular, T.constant(math.nan, dtype=triangle.dtype), 0)


def _solve_triangular(op: Any, a: Variable, b: Variable) -> Variable:
    a = a if op.unit_diagonal else _nan_if_singular(a)
    return T.linalg.solve_triangular(a, b, lower=op.lower, unit_diagonal=op.unit_diagonal)


def _cholesky_solve(op: Any, factor: Variable, b: Variable) -> Variable:
    return T.linalg.cho_solve((_nan_if_singular(factor), op.lower), b)


def _solve(op: Any, a: Variable, b: Variable) -> Variable | None:
    if op.assume_a == "pos":
        return T.linalg.cho_solve((T.linalg.cholesky(a, op.lower, "nan"), op.lower), b)
    if a.dtype in COMPLEX or op.assume_a == "banded":
        return T.linalg.solve(a, b) if op.assume_a in ("gen", "banded") else None
    if op.assume_a == "tridiagonal":
        a = T.tril(T.triu(a, -1), 1)
    elif op.assume_a != "gen":
        a = T.tril(a) + mT(T.tril(a, -1)) if op.lower else T.triu(a) + mT(T.triu(a, 1))
    factors, pivots = solvers.LU().apply([a]).outputs
    return solvers.Solve()(a, b, _nan_if_singular(factors), pivots)


def _solver(solve: Rule) -> Rule:
    """`solve` takes the op, the matrix, and right-hand sides that are columns."""

    def rule(node: Any, *inputs: Variable) -> Any:
        a, b = _floats(node, *inputs)
        if node.op.b_ndim == 2:
            return solve(node.op, a, b)
        columns = solve(node.op, a, T.expand_dims(b, 1))
        return None if columns is None else T.squeeze(columns, 1)

    return rule


def _inverse(node: Any, a: Variable) -> Variable:
    (a,) = _floats(node, a)
    if a.dtype in COMPLEX:
        return T.linalg.inv(a)
    return solvers.Inverse(raises=False)(a, *solvers.LU().apply([a]).outputs)


def _eigh(node: Any, a: Variable, b: Variable | None = None) -> Any:
    if b is not None or a.dtype in COMPLEX:
        return None
    if isinstance(node.op, eigen.Eigvalsh):
        return T.linalg.eigvalsh(a, "L" if node.op.lower else "U")
    (a,) = _floats(node, a)
    op = decompositions.Eigh(signs_of=f"sy{node.op.driver} {'L' if node.op.lower else 'U'}")
    return op.apply([a if node.op.lower else mT(a)]).outputs


def _qr(node: Any, a: Variable) -> Any:
    if node.op.pivoting or node.op.mode == "raw" or a.dtype in COMPLEX:
        return None
    q, r = T.linalg.qr(a, "reduced" if node.op.mode == "economic" else "complete")
    return r if node.op.mode == "r" else (q, r)


def _svd(node: Any, a: Variable) -> Any:
    if a.dtype in COMPLEX:
        return None
    if not node.op.compute_uv:
        return T.linalg.svd(a, compute_uv=False)
    op = decompositions.SVD(full=bool(node.op.full_matrices), signs_of="gesdd")
    s, u, vt = op.apply(_floats(node, a)).outputs
    return u, s, vt


_RULES: dict[type | str, Rule] = {
    tensor_math.Dot: lambda node, a, b: T.matmul(*_floats(node, a, b)),
    cholesky.Cholesky: lambda node, a: T.linalg.cholesky(_floats(node, a)[0], node.op.lower, "nan"),
    triangular.SolveTriangular: _solver(_solve_triangular),
    psd.CholeskySolve: _solver(_cholesky_solve),
    general.Solve: _solver(_solve),
    inverse.MatrixInverse: _inverse,
    inverse.MatrixPinv: lambda node, a: None if node.op.hermitian else T.linalg.pinv(a, 1e-15),
    summary.Det: lambda node, a: T.linalg.det(a),
    summary.SLogDet: lambda node, a: T.linalg.slogdet(a),
    products.Expm: lambda node, a: T.linalg.expm(a),
    eigen.Eigh: _eigh,
    eigen.Eigvalsh: _eigh,
    qr.QR: _qr,
    svd.SVD: _svd,
}
RULES.update(_RULES)
RULES[blas.BatchedDot] = RULES[tensor_math.Dot]


@translates(constructors.BlockDiagonal)
def _block_diagonal(node: Any, *blocks: Variable) -> Variable:
    widths: list[Any] = [sizes_of(x)[1] for x in blocks]
    rows = [
        T.pad(x, [(0, 0), (sum(widths[:k]), sum(widths[k + 1 :]))])
        for k, x in enumerate(_floats(node, *blocks))
    ]
    return T.concatenate(rows)


@translates("pytensor.sparse.math.Dot", "pytensor.sparse.math.StructuredDot")
def _sparse_dot(node: Any, a: Any, b: Any) -> Variable | None:
    """One of the two is a constant of SciPy's."""
    from symgraph import sparse

    return sparse.dot(a, b) if isinstance(a, Variable) or isinstance(b, Variable) else None


@translates(conv.Convolve1d, conv.Convolve2d)
def _convolve(node: Any, a: Variable, b: Variable, is_full: Variable) -> Any:
    convolve = T.nnet.conv1d if a.ndim == 1 else T.nnet.conv2d
    image, kernel = (x[None, None] for x in _floats(node, a, b))
    pairs = list(zip(a.type.shape, b.type.shape, strict=True))
    if isinstance(is_full, Constant) and (is_full.data or all(m and n and m >= n for m, n in pairs)):
        return convolve(image, kernel, border_mode="full" if is_full.data else "valid")[0, 0]
    # The valid part is the middle of the full result, whichever of the two is the longer.
    margins = [
        (T.minimum(m, n) - 1) * (1 - convert(is_full, "int64")) for m, n in zip(a.shape, b.shape, strict=True)
    ]
    full = convolve(image, kernel, border_mode="full")[0, 0]
    return full[tuple(slice(margin, size - margin) for margin, size in zip(margins, full.shape, strict=True))]
