"""What VJP rules share: adding cotangents, and tracking which of their elements the cost reads.

An element that an index, a slice, a mask, a `switch` or a maximum leaves out has a gradient of exactly zero,
even where an op before it has an infinite or NaN slope. So each cotangent comes with a boolean tensor of the
elements that were selected. Those tensors are ordinary graphs: one that no op needs is never computed.
"""

import math
from collections.abc import Callable, Iterable
from typing import TypeVar

from symgraph.graph.variable import Cotangent, Variable
from symgraph.ops.base import convert
from symgraph.ops.scalar import Ne
from symgraph.ops.views import filled_like

Key = TypeVar("Key")


def selection_of(g: Cotangent) -> Variable:
    return filled_like(True, g.value, "bool") if g.selected is None else g.selected


def nothing_like(x: Variable) -> Cotangent:
    """A zero cotangent for `x`, with no element selected."""
    return Cotangent(filled_like(0, x), filled_like(False, x, "bool"))


def sum_of(a: Cotangent, b: Cotangent) -> Cotangent:
    selected = None if a.selected is None or b.selected is None else a.selected | b.selected
    return Cotangent(a.value + b.value, selected, addends=(a, b))


def summed_by_key(pairs: Iterable[tuple[Key, Cotangent]]) -> dict[Key, Cotangent]:
    totals: dict[Key, Cotangent] = {}
    for key, term in pairs:
        totals[key] = sum_of(totals[key], term) if key in totals else term
    return totals


def routed(g: Cotangent, move: Callable[[Variable], Variable]) -> Cotangent:
    """As `g.mapped(move)`, for an op that reads only some of its input: the rest is not selected."""
    return Cotangent(move(g.value), convert(move(selection_of(g)), "bool"))


def opaque(part: Variable, x: Variable, *gs: Cotangent) -> Cotangent:
    """The cotangent `part` of `x`, for an op that cannot say which elements reach which results.

    A zero cotangent of an infinite or NaN element is taken to mean that the cost does not read it.
    """
    if any(g.selected is None for g in gs):
        return Cotangent(part)
    return gs[0] if part is gs[0].value else Cotangent(part, Ne(part, 0) | (abs(x) < math.inf))
