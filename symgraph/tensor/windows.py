"""Slices that slide along a tensor from one step of `scan` to the next."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence

from symgraph.graph.traversal import toposort
from symgraph.graph.variable import Constant, Variable, constant
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.indexing import Gather, Slice
from symgraph.ops.loops import dependents
from symgraph.ops.views import Iota, Shape


def with_windows_as_gathers(results: Sequence[Variable], sources: Sequence[Variable]) -> list[Variable]:
    """x[i : i + k] has a fixed shape even where i varies by step, if read as x[i + arange(k)]."""
    order = toposort(results)
    varying, copies = dependents(order, sources), dict[Variable, Variable]()
    for node in (node for node in order if node.op and node in varying):
        new = node.with_inputs([copies.get(x, x) for x in node.inputs])
        if isinstance(node.op, Slice) and not (node.op.open_start or node.op.open_stop):
            _, start, stop, stride = node.inputs
            width = _polynomial(stop)
            width.subtract(_polynomial(start))
            terms = {factors: count for factors, count in width.items() if count}
            moves = any(_varies(x, varying) for factors in _polynomial(start) for x in factors)
            if moves and stride.operand.value == 1 and not any(_varies(x, varying) for f in terms for x in f):
                size = sum((_term(count, factors) for factors, count in terms.items()), constant(0))
                new = Gather(node.op.axis)(new.inputs[0], new.inputs[1] + Iota()(size.astype("int64")))
        copies[node] = new
    return [copies.get(x, x) for x in results]


def _varies(x: Variable, varying: set[Variable]) -> bool:
    return x in varying and not isinstance(x.op, Shape)


def _term(count: int, factors: tuple[Variable, ...]) -> Variable:
    return math.prod(factors, start=constant(count))


def _polynomial(x: Variable, depth: int = 0) -> Counter[tuple[Variable, ...]]:
    """An integer scalar as a sum of products of other ones."""
    if isinstance(x, Constant):
        return Counter({(): int(x.data)})
    is_cast = isinstance(x.op, Cast) and x.inputs[0].dtype.startswith(("int", "uint"))
    if depth > 4 or not (is_cast or x.op in (scalar.Add, scalar.Sub, scalar.Mul)):
        return Counter({(x,): 1})
    left, *others = (_polynomial(y, depth + 1) for y in x.inputs)
    if x.op is scalar.Mul:
        product: Counter[tuple[Variable, ...]] = Counter()
        for (a, c), (b, d) in itertools.product(left.items(), others[0].items()):
            product[tuple(sorted(a + b, key=lambda factor: factor.serial))] += c * d
        return product
    for right in others:
        (left.update if x.op is scalar.Add else left.subtract)(right)
    return left
