"""Convolving plain images, which have no channels."""

from typing import Any

from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_variable
from symgraph.tensor.nnet import convolution
from symgraph.tensor.shaping import expand_dims, squeeze

__all__ = ["conv2d"]


def conv2d(
    input: Any,
    filters: Any,
    image_shape: Any = None,
    filter_shape: Any = None,
    border_mode: Any = "valid",
    subsample: Any = 1,
) -> Variable:
    """Each image by each filter. Either may be one matrix or a stack, and each stack gives a leading axis."""
    x = as_variable(convolution.declared(input, image_shape))
    w = as_variable(convolution.declared(filters, filter_shape))
    if x.ndim not in (2, 3) or w.ndim not in (2, 3):
        raise rejection("{0} and {1} must each be a matrix or a stack of matrices", x, w)
    images, kernels = (expand_dims(v, range(2) if v.ndim == 2 else 1) for v in (x, w))
    result: Variable = convolution.conv2d(images, kernels, border_mode=border_mode, subsample=subsample)
    return squeeze(result, [axis for axis, v in enumerate((x, w)) if v.ndim == 2])
