"""Exchanges between ranks. Each compiles for its own sizes, yet all must make the same calls in one order."""

from collections.abc import Sequence

import numpy as np

from symgraph.compile.lowering import lowers
from symgraph.compile.rules.host import HostRule, as_typed
from symgraph.graph.sizes import RuleError
from symgraph.graph.variable import Array, Variable
from symgraph.ops.collective import AllReduce
from symgraph.ops.exchange import sum_over_ranks
from symgraph_codegen.dtypes import BOOL, INT64
from symgraph_codegen.ir.expr import const
from symgraph_codegen.ir.stages import HostCall, Stage

_LAST = "the last exchange"


@lowers(AllReduce)
class _AllReduceRule(HostRule):
    """Each call gives a token, which the next one reads, and which a check keeps alive.

    The scheduler orders work by its size, and may drop what only an empty loop reads.
    """

    def lower(self, wanted: Sequence[Variable]) -> list[Stage]:
        lowering, node = self.lowering, self.node
        assert isinstance(node.op, AllReduce)
        comm = node.op.comm

        def exchange(*arrays: Array) -> None:
            values = as_typed(node.inputs, arrays)
            found = dict(zip(wanted, as_typed(wanted, arrays[-1 - len(wanted) :]), strict=True))
            pairs = zip(node.outputs, values, strict=True)
            sum_over_ranks(comm, values, [found[y] if y in found else np.empty_like(x) for y, x in pairs])
            arrays[-1][...] = True

        results = self.new_results(wanted)
        token = Stage(f"{results[0].name}_done", BOOL, (), origin=str(node.origin))
        inputs = [*(lowering.stages[x] for x in node.inputs), *filter(None, [lowering.helpers.get(_LAST)])]
        HostCall(exchange, inputs, [*results, token])
        lowering.helpers[_LAST] = token
        lowering.check(node, (), token.load(()), const(0, INT64), lambda _: RuleError("an all-reduce failed"))
        return results
