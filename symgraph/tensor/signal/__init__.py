"""Signal processing."""

from symgraph.tensor.signal import pool

__all__ = ["pool"]
