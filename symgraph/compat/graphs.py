"""`theano.gof.graph`: walking a graph in the order that Theano did."""

import inspect
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from symgraph.graph.arguments import listed
from symgraph.graph.traversal import substitute, toposort
from symgraph.graph.variable import Constant, Variable


def reading(result: Variable, *sources: Any) -> Variable:
    """Note that Theano's node for `result` had these inputs in this order, which ours may not."""
    if not any(result is x for x in sources):
        result.__dict__["_sources"] = tuple(x for x in sources if isinstance(x, Variable))
    return result


@dataclass(frozen=True)
class Reading:
    """`function`, whose results Theano made from the arguments of these names, in this order."""

    function: Callable[..., Any]
    names: str

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        given = inspect.signature(self.function).bind(*arguments, **named).arguments
        sources = [x for name in self.names.split() for x in listed(given.get(name))]
        results = self.function(*arguments, **named)
        for result in listed(results):
            reading(result, *sources)
        return results


def ancestors(
    variable_list: Iterable[Variable], blockers: Container[Variable] | None = None
) -> list[Variable]:
    """Depth first, a node before its inputs, those from the left, but the list itself from its end."""
    found: dict[Variable, None] = {}
    stack = list(variable_list)
    while stack:
        node = stack.pop()
        if node not in found:
            found[node] = None
            if not blockers or node not in blockers:
                notes = vars(node)  # an item of a shape notes the shape that it is part of
                stack += reversed((*notes.get("_sources", ()), *node.inputs, *notes.get("_part_of", ())[:1]))
    return list(found)


def inputs(variable_list: Iterable[Variable], blockers: Container[Variable] | None = None) -> list[Variable]:
    return [x for x in ancestors(variable_list, blockers) if x.op is None]


def io_toposort(inputs: Iterable[Variable], outputs: Iterable[Variable]) -> list[Any]:
    given = set(inputs)
    return [x.owner for x in toposort(outputs, given) if x.op and x not in given]


def equal_computations(
    xs: Sequence[Variable], ys: Sequence[Variable], in_xs: Any = None, in_ys: Any = None
) -> bool:
    """Whether these are the same ops on the same leaves, with each of `in_xs` taken for that of `in_ys`."""
    xs = substitute(xs, dict(zip(in_xs or (), in_ys or (), strict=True)))
    numbers: dict[Variable, int] = {}
    kinds: dict[Any, int] = {}
    for node in toposort([*xs, *ys]):
        key: Any = (node.op, *(numbers[x] for x in node.inputs)) if node.op else node
        key = (node.type, node.data.tobytes()) if isinstance(node, Constant) else key
        numbers[node] = kinds.setdefault(key, len(kinds))
    return [numbers[x] for x in xs] == [numbers[y] for y in ys]


def is_same_graph(var1: Variable, var2: Variable, givens: Any = None, debug: bool = False) -> bool:
    first, second = substitute([var1, var2], dict(givens or ()))
    return equal_computations([first], [second])
