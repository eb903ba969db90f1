"""Enlarging images."""

from typing import Any

from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_size
from symgraph.ops.views import positions, sizes_of
from symgraph.tensor.elementwise import as_float, cast
from symgraph.tensor.indexing import take


def bilinear_upsampling(input: Any, ratio: Any) -> Variable:
    """Images `ratio` (one or a pair) times as large. Pixel k lands on `k * ratio + (ratio - 1) // 2`."""
    x, factors = as_float(input), map(as_size, ratio if isinstance(ratio, list | tuple) else [ratio] * 2)
    if x.ndim != 4:
        raise rejection("bilinear_upsampling needs 4 axes in {0}", x)
    for axis, factor in zip((2, 3), factors, strict=True):
        place = positions(sizes_of(x)[axis] * factor, 0, 1) - (factor - 1) // 2
        before, after = (take(x, place // factor + k, axis, mode="clip") for k in (0, 1))
        share = cast(place % factor, x.dtype) / factor
        x = before + (after - before) * (share[:, None] if axis == 2 else share)
    return x
