"""Signal processing."""

from symgraph.tensor.signal import conv, pool

__all__ = ["conv", "pool"]
