"""Index-set splitting: a vector loop's interior runs without the tests that only its borders need.

A roll, a pad and the gradient of a slice all compare a position with the ends of an axis, at every element.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from symgraph_codegen.dtypes import BOOL
from symgraph_codegen.heuristics import Heuristics
from symgraph_codegen.ir import sizes
from symgraph_codegen.ir.expr import COMPARISONS, Expr, Rewriter, const, postorder, value_of
from symgraph_codegen.ir.loops import Accumulate, Let, Loop, Statement, Store
from symgraph_codegen.ir.sizes import (
    MAX_ELEMENTS,
    Index,
    Size,
    Symbol,
    lookups_in,
    maximum,
    minimum,
    round_up,
    stride,
)
from symgraph_codegen.passes.cost import elements
from symgraph_codegen.passes.nest_cost import lanes_for
from symgraph_codegen.records import record
from symgraph_codegen.target import Target

_MIRRORED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


class _Test(NamedTuple):
    """A comparison that has one answer for counters below `start`, and one for those from `stop` on."""

    counter: Index
    start: Size
    stop: Size
    below: bool
    above: bool


@record
class Interior:
    """The box of counters in which each test has a known answer."""

    answers: dict[Expr, Expr]
    starts: dict[Index, Size]
    stops: dict[Index, Size]


def find_interior(
    exprs: Sequence[Expr], counters: Sequence[Index], heuristics: Heuristics
) -> Interior | None:
    """The interior of a nest, if it has borders and is large enough to repay a second body."""
    tests = {
        x: test for x in exprs if x.op in COMPARISONS and (test := as_test(x)) and test.counter in counters
    }
    if not tests or elements(x.extent for x in counters) < heuristics.min_split_elements:
        return None
    found = Interior({}, {}, {})
    for expr, (counter, start, stop, below, above) in tests.items():
        widest, after = _typical(counter.extent) * heuristics.max_border_share, counter.extent - start
        if _typical(stop) <= widest:
            found.answers[expr] = const(above, BOOL)
            if not (isinstance(stop, int) and stop <= 0):
                found.starts[counter] = maximum(found.starts.get(counter, 0), stop)
        elif _typical(after) <= widest:
            found.answers[expr] = const(below, BOOL)
            if not (isinstance(after, int) and after <= 0):
                found.stops[counter] = minimum(found.stops.get(counter, start), start)
    # The gain is in loads that lose their masks.
    masks = postorder(x.args[0] for x in exprs if x.op == "read" and x.args)
    return found if (found.starts or found.stops) and not found.answers.keys().isdisjoint(masks) else None


def _typical(size: Size) -> int:
    """Unlike `estimate`, this believes a small value. A wrong guess only leaves the interior empty."""
    value = sizes.replace(size, lambda atom: atom.typical if isinstance(atom, Symbol) else 0)
    assert isinstance(value, int)
    return value


def as_test(comparison: Expr) -> _Test | None:
    if len(comparison.free) != 1 or not all(x.op in ("index", "const") for x in comparison.args):
        return None
    (counter,), (left, right) = comparison.free, (x.at[0] if x.at else x.source for x in comparison.args)
    step, op = stride(left - right, counter), comparison.op
    if step not in (1, -1) or lookups_in([left, right]):
        return None
    if any(isinstance(x, int) and abs(x) > MAX_ELEMENTS for x in (left, right)):
        return None
    # The comparison is now `counter op edge`.
    edge, op = counter - (left - right) * step, op if step == 1 else _MIRRORED.get(op, op)
    if op in ("eq", "ne"):
        return _Test(counter, edge, edge + 1, op == "ne", op == "ne")
    edge += op in ("le", "gt")
    return _Test(counter, edge, edge, op in ("lt", "le"), op in ("gt", "ge"))


def flattened_tests(exprs: Sequence[Expr], outer: Index, inner: Index, target: Target) -> dict[Expr, Expr]:
    """Each test of `outer` as one of the position within both loops, which can then collapse.

    That pays only if `inner` would leave lanes idle, as the colours of a pixel do. Otherwise there are none.
    """
    if not (target.vectorizes and isinstance(inner.extent, int) and inner.extent < target.vector_bytes):
        return {}
    lanes = lanes_for(exprs, target)
    if inner.extent == lanes or inner.extent >= 1.5 * lanes:
        return {}
    position, found = value_of(outer * inner.extent + inner), {}
    for expr in exprs:
        if expr.op in COMPARISONS and outer in expr.free and (test := as_test(expr)):
            # Clipping an edge to the axis changes no answer, and keeps the product from overflowing.
            edges = (minimum(maximum(x, 0), outer.extent) for x in (test.start, test.stop))
            start, stop = (value_of(x * inner.extent) for x in edges)
            if test.below and test.above:
                found[expr] = (position < start) | (position >= stop)
            elif test.below or test.above:
                found[expr] = position < start if test.below else position >= stop
            else:
                found[expr] = (position >= start) & (position < stop)
    return found


def split_at_borders(loop: Loop, interior: Interior) -> list[Statement]:
    """The innermost loop as two: one for both of its borders, and one for the whole vectors between them."""
    counter, lanes = loop.counter, loop.lanes
    assert isinstance(counter, Index)
    first = minimum(maximum(round_up(interior.starts.get(counter, 0), lanes), loop.start), loop.stop)
    vectors = maximum(minimum(interior.stops.get(counter, loop.stop), loop.stop) - first, 0) // lanes
    # Where an outer loop is in its own border, this one has no interior.
    margins = [x + 1 - start for x, start in interior.starts.items() if x is not counter]
    for margin in margins + [stop - x for x, stop in interior.stops.items() if x is not counter]:
        vectors *= minimum(maximum(margin, 0), 1)
    last, side = first + vectors * lanes, Symbol("side")
    border = replace(
        loop, start=loop.start + side * (last - loop.start), stop=first + side * (loop.stop - first), strip=0
    )
    rewrite = Rewriter(known=interior.answers)
    body = tuple(rewritten(statement, rewrite) for statement in loop.body)
    return [Loop(side, 0, 2, (border,)), replace(loop, start=first, stop=last, body=body, has_no_tail=True)]


def rewritten(statement: Statement, rewrite: Rewriter) -> Statement:
    """A statement of an innermost loop, with its expressions rewritten."""
    if isinstance(statement, Let):
        return Let(tuple(x for x in map(rewrite, statement.values) if x.op != "const"))
    if isinstance(statement, Accumulate):
        return replace(statement, value=rewrite(statement.value))
    assert isinstance(statement, Store)
    return replace(statement, offset=rewrite.sizes([statement.offset])[0], value=rewrite(statement.value))
