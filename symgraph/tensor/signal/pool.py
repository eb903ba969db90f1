"""Pooling over the last axes of a tensor."""

import math
from typing import Any

import numpy as np

from symgraph.graph.variable import FLOATS, Variable, rejection
from symgraph.ops import scalar
from symgraph.ops.base import as_variable
from symgraph.ops.convolution import Windows
from symgraph.ops.views import reshape, sizes_of
from symgraph.tensor import arranging, reductions
from symgraph.tensor.creation import ones
from symgraph.tensor.nnet.convolution import named, per_axis
from symgraph.tensor.shaping import moveaxis

__all__ = ["pool_1d", "pool_2d", "pool_3d"]

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def _pooling(rank: int) -> Any:
    def pool(
        input: Any,
        ws: Any,
        ignore_border: bool | None = None,
        stride: Any = None,
        pad: Any = 0,
        mode: str = "max",
    ) -> Variable:
        """Reduce each window of size `ws`. Unless `ignore_border`, windows cut by the far edge count too."""
        x = as_variable(input)
        widths = per_axis(ws, rank, "ws")
        strides, padding = (
            per_axis(ws if stride is None else stride, rank, "stride"),
            per_axis(pad, rank, "pad", least=0),
        )
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
        if x.ndim < rank:
            raise rejection(f"{{0}} does not have {rank} axes to pool", x)
        if any(p and (p >= w or not ignore_border) for p, w in zip(padding, widths, strict=True)):
            raise ValueError("pad needs ignore_border=True, and must be smaller than ws")
        leading, lengths = sizes_of(x)[: x.ndim - rank], sizes_of(x)[x.ndim - rank :]
        borders = [
            (p, p if ignore_border else _overhang(n, w, s))
            for n, w, s, p in zip(lengths, widths, strides, padding, strict=True)
        ]

        def reduced(images: Variable, reduction: Any, fill: Any) -> Variable:
            padded = arranging.pad(moveaxis(images, 1, -1), [(0, 0), *borders, (0, 0)], constant_values=fill)
            return moveaxis(reduction(Windows(widths, strides)(padded), range(rank + 1, 2 * rank + 1)), -1, 1)

        images = x if len(leading) == 2 else reshape(x, [math.prod(leading), 1, *lengths])
        if mode == "max":
            lowest = (
                -math.inf if x.dtype in FLOATS else 0 if x.dtype == "bool" else int(np.iinfo(x.dtype).min)
            )
            result = reduced(
                images, reductions.max, lowest if padding != (0,) * rank or not ignore_border else 0
            )
        else:
            result = reduced(images, reductions.sum, 0)
        if mode == "average_inc_pad" and ignore_border:
            result = result / math.prod(widths)
        elif mode.startswith("average"):
            result = result / reduced(ones([1, 1, *lengths], result.dtype), reductions.sum, 0)
        return result if len(leading) == 2 else reshape(result, [*leading, *sizes_of(result)[2:]])

    return named(pool, f"pool_{rank}d")


def _overhang(length: Variable, width: int, stride: int) -> Variable:
    """How far past the end the last window reaches, when every element must be in or between windows."""
    last = (
        (length - 1) // stride
        if stride >= width
        else scalar.Maximum(length - width + stride - 1, 0) // stride
    )
    return scalar.Maximum(last * stride + width - length, 0)


pool_1d, pool_2d, pool_3d = map(_pooling, (1, 2, 3))
