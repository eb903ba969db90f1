"""Merging backward passes that run side by side.

If a program computes one thing twice, as nested gradients do, CSE merges the two forward passes. Each still
has its own backward pass, with the same matmuls on other cotangents. Those passes are linear, and their
results are added up, so one pass on the sum of the cotangents will do.

This is CSE from the results back. The *effect* of a value is how it reaches the results: a weighted sum of
linear maps, each followed by another effect. Of the values with one effect, only the sum matters. Only nodes
that `grad` made are followed, since adding first rounds differently, and a user's arithmetic keeps its bits.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from symgraph.compile.sized.shapes import Graph, Shapes, applied
from symgraph.graph.origin import inheriting
from symgraph.graph.variable import Apply, Variable
from symgraph.ops.base import added
from symgraph.ops.reductions import Dot, Sum
from symgraph.ops.scalar import Add, Div, Mul, Neg, Sub, Switch
from symgraph.ops.views import DimShuffle, Shape
from symgraph.rewrites.patterns import number

_MAX_TERMS = 16  # of an effect


class _Effect(NamedTuple):
    terms: dict[Hashable, float]  # the weight of each
    depth: int  # it is more than that of any effect in the terms
    is_summed: bool  # every way to the results passes through a matmul or a sum, which may be reordered


def with_backward_passes_merged(graph: Graph) -> list[Variable] | None:
    operands = [
        (position, y.inputs[0] if isinstance(y.op, DimShuffle) else y, y.op)
        for x in graph.order
        if isinstance(x.op, Dot) and x.origin.is_derivative
        for position, y in enumerate(x.inputs)
    ]
    if len(set(operands)) == len(operands):
        return None
    if any(isinstance(x.op, Shape) and graph.shapes.find(x.inputs[0]) is None for x in graph.order):
        return None  # a Shape keeps its old input, which would have to be computed too
    effects, alike = _effects(graph)
    groups = {xs[0]: xs[::-1] for xs in alike if len(xs) > 1}  # by the member that comes last
    if not groups:
        return None
    values: dict[Variable, Variable | None] = {}  # None is zero
    nodes: dict[Apply, Apply] = {}
    for x in sorted(effects, key=lambda x: -effects[x].depth):
        with inheriting(x.origin):
            values[x] = _rebuilt(x, values, nodes, graph.shapes)
            if x in groups:
                terms = [y for member in groups[x] if (y := values[member]) is not None]
                values |= dict.fromkeys(groups[x])
                values[x] = added(terms) if terms else None
    results = [y for x in graph.results if (y := values[x]) is not None]
    assert len(results) == len(graph.results)
    return results


def _effects(graph: Graph) -> tuple[dict[Variable, _Effect], list[list[Variable]]]:
    """The effect of each variable whose elements are read, in the graph's order, and the sets to merge."""
    effects: dict[Variable, _Effect] = {}
    numbers: dict[Hashable, int] = {}  # of the effects, up to a factor
    alike: dict[Hashable, list[Variable]] = defaultdict(list)
    for x in (x for x in reversed(graph.order) if x in graph.readers):
        readers = dict.fromkeys(graph.readers[x])
        uses = [(y, k) for y in readers if y is not None for k, z in enumerate(y.inputs) if z is x]
        effect = None if None in readers else _linear_effect(x, uses, effects, numbers, graph.shapes)
        if effect is None:
            effect = _Effect({x: 1}, max((effects[y].depth + 1 for y, _ in uses), default=0), False)
        elif effect.is_summed and all(_weight(y, k) is None for y, k in uses):
            alike[frozenset(effect.terms.items()), graph.shapes[x]].append(x)
        effects[x] = effect
    return dict(reversed(effects.items())), list(alike.values())


def _linear_effect(
    x: Variable,
    uses: list[tuple[Variable, int]],
    effects: dict[Variable, _Effect],
    numbers: dict[Hashable, int],
    shapes: Shapes,
) -> _Effect | None:
    if x.dtype not in ("float32", "float64") or not all(_is_linear(y, k, shapes) for y, k in uses):
        return None
    terms: dict[Hashable, float] = defaultdict(float)
    depth, is_summed = 0, True
    for y, position in uses:
        after = effects[y]
        if (weight := _weight(y, position)) is None:
            unit = next(iter(after.terms.values())) or 1
            following = numbers.setdefault(
                frozenset((k, w / unit) for k, w in after.terms.items()), len(numbers)
            )
            others = tuple(z for k, z in enumerate(y.inputs) if k != position)
            terms[y.op, 0 if y.op is Mul else position, others, following] += unit
        else:
            for key, own in after.terms.items():
                terms[key] += weight * own
        depth = max(depth, after.depth + (weight is None))
        is_summed &= after.is_summed or isinstance(y.op, Dot | Sum)
    is_tame = len(terms) <= _MAX_TERMS and all(2**-16 < abs(weight) < 2**16 for weight in terms.values())
    return _Effect(terms, depth, is_summed) if is_tame else None


def _is_linear(y: Variable, position: int, shapes: Shapes) -> bool:
    """Whether `grad` made `y`, and it is linear in this input."""
    if not (y.origin.is_derivative and shapes.are_known(y)):
        return False
    if _weight(y, position) is not None:
        return shapes[y.inputs[position]] == shapes[y]
    if y.op is Switch:
        return position == 1 and number(y.inputs[2]) == 0
    return isinstance(y.op, Dot | Sum | DimShuffle) or y.op is Mul or (y.op is Div and position == 0)


def _weight(y: Variable, position: int) -> float | None:
    """The factor of this input, if `y` only adds it, negates it or doubles it."""
    if y.op is Mul:
        factor = number(y.inputs[1 - position])
        return factor if factor in (2, -2) else None
    return 1 if y.op is Add else -1 if y.op is Neg else (1, -1)[position] if y.op is Sub else None


def _rebuilt(
    x: Variable, values: dict[Variable, Variable | None], nodes: dict[Apply, Apply], shapes: Shapes
) -> Variable | None:
    if x.owner is None or isinstance(x.op, Shape):
        return x
    inputs = [values.get(y, y) for y in x.inputs]
    kept = [y for y in inputs if y is not None]
    if len(kept) == len(inputs):
        return nodes.setdefault(x.owner, x.owner.with_inputs(kept)).outputs[x.index]
    if not kept or x.op not in (Add, Sub):
        return None
    return shapes.broadcast(applied(Neg, *kept) if x.op is Sub and inputs[0] is None else kept[0], x)
