"""Typed input variables: `T.matrix("X")`, `T.fvector()`, `T.tensor("int32", shape=(None, 3))`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from symgraph.graph.variable import TensorType, Variable

__all__ = [
    "bcol", "bmatrices", "bmatrix", "brow", "bscalar", "bscalars", "btensor3", "btensor4", "btensor5",
    "bvector", "bvectors", "col", "dcol", "dmatrices", "dmatrix", "drow", "dscalar", "dscalars",
    "dtensor3", "dtensor4", "dtensor5", "dvector", "dvectors", "fcol", "fmatrices", "fmatrix", "frow",
    "fscalar", "fscalars", "ftensor3", "ftensor4", "ftensor5", "fvector", "fvectors", "icol", "imatrices",
    "imatrix", "irow", "iscalar", "iscalars", "itensor3", "itensor4", "itensor5", "ivector", "ivectors",
    "lcol", "lmatrices", "lmatrix", "lrow", "lscalar", "lscalars", "ltensor3", "ltensor4", "ltensor5",
    "lvector", "lvectors", "matrices", "matrix", "row", "scalar", "scalars", "tensor", "tensor3",
    "tensor4", "tensor5", "vector", "vectors", "wcol", "wmatrices", "wmatrix", "wrow", "wscalar",
    "wscalars", "wtensor3", "wtensor4", "wtensor5", "wvector", "wvectors",
]  # fmt: skip

Shape = Sequence[int | None]


def tensor(
    dtype: Any = None,
    broadcastable: Sequence[bool] | None = None,
    name: str | None = None,
    *,
    shape: Shape | None = None,
) -> Variable:
    return TensorType(dtype, broadcastable, shape=shape)(name)


@dataclass(frozen=True)
class Constructor:
    shape: tuple[int | None, ...]
    dtype: str | None = None  # None means config.floatX

    def __call__(self, name: str | None = None, dtype: Any = None, *, shape: Shape | None = None) -> Variable:
        result = TensorType(
            self.dtype if dtype is None else dtype, shape=self.shape if shape is None else shape
        )
        if self.dtype not in (None, result.dtype):
            raise TypeError(f"this constructor makes {self.dtype} variables, not {result.dtype}")
        if not result.admits(self.shape):
            raise ValueError(f"shape={shape} does not fit a variable of shape {self.shape}")
        return result(name)


def _family(*shape: int | None) -> list[Constructor]:
    return [
        Constructor(shape, dtype) for dtype in (None, "float32", "float64", "int8", "int16", "int32", "int64")
    ]


def _plural(constructor: Constructor) -> Callable[..., list[Variable]]:
    def several(*names: Any) -> list[Variable]:
        """Takes several names, a count, or one string with a letter for each variable."""
        if len(names) == 1:
            names = (None,) * names[0] if isinstance(names[0], int) else tuple(names[0])
        return [constructor(name) for name in names]

    return several


_scalars, _vectors, _matrices = _family(), _family(None), _family(None, None)
scalar, fscalar, dscalar, bscalar, wscalar, iscalar, lscalar = _scalars
vector, fvector, dvector, bvector, wvector, ivector, lvector = _vectors
matrix, fmatrix, dmatrix, bmatrix, wmatrix, imatrix, lmatrix = _matrices
row, frow, drow, brow, wrow, irow, lrow = _family(1, None)
col, fcol, dcol, bcol, wcol, icol, lcol = _family(None, 1)
tensor3, ftensor3, dtensor3, btensor3, wtensor3, itensor3, ltensor3 = _family(*[None] * 3)
tensor4, ftensor4, dtensor4, btensor4, wtensor4, itensor4, ltensor4 = _family(*[None] * 4)
tensor5, ftensor5, dtensor5, btensor5, wtensor5, itensor5, ltensor5 = _family(*[None] * 5)
scalars, fscalars, dscalars, bscalars, wscalars, iscalars, lscalars = map(_plural, _scalars)
vectors, fvectors, dvectors, bvectors, wvectors, ivectors, lvectors = map(_plural, _vectors)
matrices, fmatrices, dmatrices, bmatrices, wmatrices, imatrices, lmatrices = map(_plural, _matrices)
