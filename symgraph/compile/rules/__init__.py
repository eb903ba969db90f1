"""The lowering rules, a family a file. Importing them registers them."""

from symgraph.compile.rules import control, convolution, custom, elementwise, host, indexing, reductions

__all__ = ["control", "convolution", "custom", "elementwise", "host", "indexing", "reductions"]
