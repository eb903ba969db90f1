"""Cutting images into patches, and putting them together again."""

from typing import Any

from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_variable
from symgraph.ops.host import Assert
from symgraph.ops.views import positions, reshape, shuffle, sizes_of
from symgraph.tensor.arranging import pad
from symgraph.tensor.shaping import as_sizes

_MODES = ("valid", "ignore_borders", "half", "full", "wrap_centered")
_MUST_COVER = Assert('the patches do not cover the images evenly; use mode="ignore_borders"', "ValueError")


def images2neibs(ten4: Any, neib_shape: Any, neib_step: Any = None, mode: str = "valid") -> Variable:
    """A row for each patch of each (batch, channels, rows, columns) image. By default they do not overlap.

    "half" and "full" pad with zeros, as a convolution does, and "wrap_centered" wraps around.
    """
    x, widths = as_variable(ten4), as_sizes(neib_shape, 2)
    if x.ndim != 4:
        raise rejection("images2neibs needs 4 axes in {0}", x)
    if mode not in _MODES:
        raise ValueError(f"mode must be one of {_MODES}, not {mode!r}")
    if mode in ("half", "full", "wrap_centered"):
        borders = [(width - 1 if mode == "full" else width // 2,) * 2 for width in widths]
        x = pad(x, [(0, 0), (0, 0), *borders], "wrap" if mode == "wrap_centered" else "constant")
    steps, indices = widths if neib_step is None else as_sizes(neib_step, 2), []
    for axis, (length, width, step) in enumerate(zip(sizes_of(x)[2:], widths, steps, strict=True)):
        if mode not in ("ignore_borders", "wrap_centered"):
            x = _MUST_COVER(x, length >= width, (length - width) % step <= 0)
        indices.append(
            positions((length - width) // step + 1, axis, 4) * step + positions(width, axis + 2, 4)
        )
    return reshape(x[:, :, *indices], [-1, widths[0] * widths[1]])


def neibs2images(neibs: Any, neib_shape: Any, original_shape: Any, mode: str = "valid") -> Variable:
    """The inverse of `images2neibs` for patches that do not overlap. Ignored borders come back as zeros."""
    if mode not in _MODES[:2]:
        raise ValueError(f"mode must be one of {_MODES[:2]}, not {mode!r}")
    (batch, channels, rows, columns), (height, width) = as_sizes(original_shape, 4), as_sizes(neib_shape, 2)
    grid = reshape(as_variable(neibs), [batch, channels, rows // height, columns // width, height, width])
    spare = (rows % height, columns % width) if mode == "ignore_borders" else (0, 0)
    images = reshape(
        shuffle(grid, [0, 1, 2, 4, 3, 5]), [batch, channels, rows - spare[0], columns - spare[1]]
    )
    return pad(images, [(0, 0), (0, 0), (0, spare[0]), (0, spare[1])])
