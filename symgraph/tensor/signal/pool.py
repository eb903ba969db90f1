"""Pooling over the last axes of a tensor."""

import math
from typing import Any

from symgraph.graph.arguments import unwrapped
from symgraph.graph.variable import Constant, Variable, rejection
from symgraph.ops import scalar
from symgraph.ops.base import as_size, as_variable
from symgraph.ops.convolution import Windows
from symgraph.ops.promotion import lowest
from symgraph.ops.views import positions, reshape, sizes_of
from symgraph.tensor import arranging, reductions
from symgraph.tensor.creation import full, ones
from symgraph.tensor.nnet.convolution import named, per_axis
from symgraph.tensor.shaping import as_sizes, moveaxis

__all__ = ["pool_1d", "pool_2d", "pool_3d"]

_MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")


def pooling(rank: int, maximum: Any = reductions.max) -> Any:
    """The function that pools `rank` axes. Its `maximum` decides the gradient of a tie."""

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
        widths, padding = _per_axis(ws, rank, "ws"), per_axis(pad, rank, "pad", least=0)
        strides = widths if stride is None else _per_axis(stride, rank, "stride")
        if mode not in _MODES:
            raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
        if x.ndim < rank:
            raise rejection(f"{{0}} does not have {rank} axes to pool", x)
        if any(
            p and (not ignore_border or (type(w) is int and p >= w))
            for p, w in zip(padding, widths, strict=True)
        ):
            raise ValueError("pad needs ignore_border=True, and must be smaller than ws")
        leading, lengths = sizes_of(x)[: x.ndim - rank], sizes_of(x)[x.ndim - rank :]
        borders = [
            (p, p if ignore_border else _overhang(n, w, s))
            for n, w, s, p in zip(lengths, widths, strides, padding, strict=True)
        ]

        def reduced(images: Variable, reduction: Any, fill: Any) -> Variable:
            padded = _padded(moveaxis(images, 1, -1), [(0, 0), *borders, (0, 0)], fill)
            return moveaxis(
                reduction(_windows(padded, widths, strides), range(rank + 1, 2 * rank + 1)), -1, 1
            )

        images = x if len(leading) == 2 else reshape(x, [math.prod(leading), 1, *lengths])
        if mode == "max":
            is_padded = any(padding) or not ignore_border
            result = reduced(images, maximum, lowest(x.dtype) if is_padded else 0)
        else:
            result = reduced(images, reductions.sum, 0)
        if mode == "average_inc_pad" and ignore_border:
            result = result / math.prod(widths)
        elif mode.startswith("average"):
            result = result / reduced(ones([1, 1, *lengths], result.dtype), reductions.sum, 0)
        return result if len(leading) == 2 else reshape(result, [*leading, *sizes_of(result)[2:]])

    return named(pool, f"pool_{rank}d")


def _padded(x: Variable, borders: list[Any], fill: Any) -> Variable:
    """A border of -inf is added to one of zeros, so that the gradient is a plain slice with no mask."""
    if fill != -math.inf:
        return arranging.pad(x, borders, constant_values=fill)
    unchanged = full([1, *sizes_of(x)[1:-1], 1], -0.0, x.dtype)
    result: Variable = arranging.pad(x, borders) + arranging.pad(unchanged, borders, constant_values=fill)
    return result


def _per_axis(value: Any, rank: int, name: str) -> tuple[Any, ...]:
    """Integers, or sizes such as `x.shape[2:]` that only the call knows."""
    items = as_sizes(value, rank) if isinstance(value := unwrapped(value), Variable) and value.ndim else value
    if isinstance(items, list | tuple) and any(isinstance(unwrapped(n), Variable) for n in items):
        sizes = as_sizes(items)
        if len(sizes) == rank and not all(isinstance(n, Constant) for n in sizes):
            return tuple(sizes)
        items = [n.operand.value for n in sizes]
    return per_axis(items, rank, name)


def _windows(x: Variable, widths: tuple[Any, ...], strides: tuple[Any, ...]) -> Variable:
    if all(type(n) is int for n in (*widths, *strides)):
        return Windows(widths, strides)(x)
    rank, axes = len(widths), zip(sizes_of(x)[1:], widths, strides, strict=False)
    places = [
        positions(as_size((n - w) // s + 1), axis, 2 * rank) * s
        + positions(as_size(w), rank + axis, 2 * rank)
        for axis, (n, w, s) in enumerate(axes)
    ]
    return x[:, *places]


def _overhang(length: Variable, width: Any, stride: Any) -> Variable:
    """How far past the end the last window reaches, when every element must be in or between windows."""
    reach = (
        min(stride - width, 0) if type(stride) is type(width) is int else scalar.Minimum(stride - width, 0)
    )
    last = scalar.Maximum(length - 1 + reach, 0) // stride
    return scalar.Maximum(last * stride + width - length, 0)


pool_1d, pool_2d, pool_3d = map(pooling, (1, 2, 3))
