"""The lowering rules, a file for each group of ops. Importing them registers them.

Those in `lowering.DEFERRED_RULES` are imported when a graph first has one of their ops.
"""

from symgraph.compile.rules import (
    collective,
    control,
    convolution,
    custom,
    elementwise,
    host,
    indexing,
    reductions,
    sorting,
)

__all__ = [
    "collective",
    "control",
    "convolution",
    "custom",
    "elementwise",
    "host",
    "indexing",
    "reductions",
    "sorting",
]
