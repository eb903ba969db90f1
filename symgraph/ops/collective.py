"""The sum across the ranks of an MPI communicator."""

from collections.abc import Sequence
from dataclasses import field
from typing import Any

import numpy as np

from symgraph.graph.sizes import Dims, Operand, Sizes
from symgraph.graph.variable import (
    Apply,
    Array,
    BackwardPass,
    Batched,
    BatchPass,
    Cotangent,
    ForwardPass,
    Tangent,
    Variable,
)
from symgraph.ops.cotangents import opaque
from symgraph.ops.exchange import sum_over_ranks
from symgraph.ops.host import HostOp


class AllReduce(HostOp):
    """Each result is an input's sum over the ranks. The map is symmetric, so it is its own adjoint."""

    comm: Any = field(hash=False, repr=False)  # mpi4py compares communicators, but does not hash them
    folds = False
    takes_complex = True
    may_be_weak = False

    def dtypes(self, *inputs: Variable) -> Sequence[str]:
        return [x.dtype for x in inputs]

    def shapes(self, sizes: Sizes, *inputs: Operand) -> Sequence[Dims]:
        return [x.shape for x in inputs]

    def compute(self, *values: Array) -> Sequence[Any]:
        sums = [np.empty(value.shape, value.dtype) for value in values]
        sum_over_ranks(self.comm, values, sums)
        return sums

    def vjp(
        self, node: Apply, gs: Sequence[Cotangent | None], backward: BackwardPass
    ) -> Sequence[Cotangent | None]:
        given = [g for g in gs if g]
        sums = iter(self.apply([g.value for g in given]).outputs)
        return [g and opaque(next(sums), x, *given) for g, x in zip(gs, node.inputs, strict=True)]

    def jvp(
        self, node: Apply, ts: Sequence[Tangent | None], forward: ForwardPass
    ) -> Sequence[Tangent | None]:
        forward.differs_from_reverse()  # this moves the inputs of all ranks, and that adds their costs
        sums = iter(self.apply([t.value for t in ts if t]).outputs)
        return [t and Tangent(next(sums)) for t in ts]

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        sums = self.apply([x.value for x in xs]).outputs
        return [Batched(y, x.is_mapped) for y, x in zip(sums, xs, strict=True)]
