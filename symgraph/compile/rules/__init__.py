"""The lowering rules, a family a file. Importing them registers them."""

from symgraph.compile.rules import (
    collective,
    control,
    convolution,
    custom,
    elementwise,
    host,
    indexing,
    reductions,
)

__all__ = ["collective", "control", "convolution", "custom", "elementwise", "host", "indexing", "reductions"]
