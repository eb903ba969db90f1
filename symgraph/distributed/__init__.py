"""Data parallelism over MPI: a sum across ranks that is a differentiable node of the graph."""

from symgraph.distributed.collectives import all_reduce, broadcast, shard

__all__ = ["all_reduce", "broadcast", "shard"]
