"""Computing a product the way round that it is read, as for the gradient of `k` in `q @ k.T`."""

from symgraph.compile.sized.shapes import Graph, applied
from symgraph.graph.variable import Variable
from symgraph.ops.reductions import Dot
from symgraph.ops.views import DimShuffle, mT, shuffle


def with_products_turned(graph: Graph) -> list[Variable] | None:
    """(a.T @ b).T = b.T @ a, which has operands of the same layouts and spares a transposing copy."""

    def is_worth_turning(x: Variable) -> bool:
        if not (x.ndim >= 2 and _is_transposed(x.inputs[0]) and graph.shapes.are_known(x)):
            return False
        rows, depth = graph.shapes[x.inputs[0]][-2:]
        limits = graph.shapes.heuristics
        if not (isinstance(rows, int) and isinstance(depth, int)):
            return False
        if rows < limits.min_turned_rows or depth > limits.max_turned_depth:
            return False
        return all(y is not None and _last_axis(y) == x.ndim - 2 for y in graph.readers.get(x, [None]))

    chosen = {x for x in graph.order if isinstance(x.op, Dot) and is_worth_turning(x)}
    swapped: dict[Variable, Variable] = {}

    def turned(old: Variable, new: Variable) -> Variable | None:
        if not (isinstance(old.op, DimShuffle) and old.inputs[0] in chosen):
            return None
        product = new.inputs[0]
        if product not in swapped:
            swapped[product] = applied(Dot(), *map(mT, reversed(product.inputs)))
        axes = {product.ndim - 1: product.ndim - 2, product.ndim - 2: product.ndim - 1}
        return shuffle(swapped[product], [axes.get(x, x) if isinstance(x, int) else x for x in old.op.order])

    return graph.replaced(turned) if chosen else None


def _last_axis(x: Variable) -> int | None:
    """If `x` is a shuffle: the axis of its source that comes last."""
    axes = [axis for axis in x.op.order if isinstance(axis, int)] if isinstance(x.op, DimShuffle) else []
    return axes[-1] if axes else None


def _is_transposed(x: Variable) -> bool:
    return _last_axis(x) is not None and _last_axis(x) != x.inputs[0].ndim - 1
