"""Estimates of cost and size. They steer the schedule and never change what a program computes.

`cost` counts simple operations. The functions that take a `Target` give cycles of one core, from its
`Processor`. A kernel takes the longer of its arithmetic and its traffic, since the two overlap.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from symgraph_codegen.dtypes import DType
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir.combiners import COMBINERS
from symgraph_codegen.ir.expr import Expr, postorder
from symgraph_codegen.ir.scalar_ops import SCALAR_OPS
from symgraph_codegen.ir.sizes import Index, Size, estimate
from symgraph_codegen.ir.subroutines import Subroutine
from symgraph_codegen.target import Target

_PRICES = {name: op.cost for name, op in SCALAR_OPS.items()} | {"const": 0, "call": 100}
_CALL_COSTS: WeakKeyDictionary[Subroutine, int] = WeakKeyDictionary()
_SORT_COST, _SCALAR_SLOWDOWN = 100, 16


def price(expr: Expr) -> int:
    return _cost_of_call(expr.source) if expr.op == "subroutine" else _PRICES.get(expr.op, 1)


def _cost_of_call(subroutine: Subroutine) -> int:
    if subroutine not in _CALL_COSTS:
        assert isinstance(subroutine.body, Expr)
        _CALL_COSTS[subroutine] = cost([subroutine.body])
    return _CALL_COSTS[subroutine]


def cost(roots: Iterable[Expr]) -> int:
    return sum(map(price, postorder(roots)))


def fold_cost(combine: str | None, dtype: DType) -> int:
    """For each element."""
    if combine not in COMBINERS:
        return _SORT_COST
    combiner = COMBINERS[combine]
    return combiner.cost * (1 if combiner.may_regroup(dtype) else _SCALAR_SLOWDOWN)


def is_short(extent: Size, heuristics: Heuristics) -> bool:
    return isinstance(extent, int) and extent <= heuristics.short_loop


def long_loops(loops: Iterable[Index], heuristics: Heuristics) -> list[Index]:
    return [loop for loop in loops if not is_short(loop.extent, heuristics)]


def elements(shape: Iterable[Size]) -> int:
    """The typical volume of a shape."""
    result = 1
    for extent in shape:
        result *= estimate(extent)
    return result


def lane_use(length: Size, dtype: DType, target: Target) -> float:
    """The share of the lanes that work, when a loop of this length is vectorised."""
    count, lanes = max(estimate(length), 1), target.lanes(dtype)
    return count / (-(-count // lanes) * lanes)


def is_thin(length: Size, dtype: DType, target: Target) -> bool:
    """Whether an axis holds so few vectors that a partial one, or adding up their lanes, matters."""
    return estimate(length) < target.heuristics.thin_vectors * target.lanes(dtype)


def arithmetic_cycles(operations: float, dtype: DType, target: Target) -> float:
    """The time of that many simple operations on elements, in full vectors."""
    return operations / (target.lanes(dtype) * target.processor.operations)


def multiply_add_cycles(count: float, dtype: DType, target: Target) -> float:
    """The time of that many multiply-adds on elements, at the processor's peak."""
    return count / (target.lanes(dtype) * target.processor.multiply_adds)


def traffic_cycles(moved: float, footprint: float, target: Target) -> float:
    """The time to move that many bytes to or from the nearest cache that holds `footprint` bytes."""
    processor = target.processor
    rates = (cache.bandwidth for cache in processor.caches if footprint <= cache.size)
    return moved / next(rates, processor.memory_bandwidth)
