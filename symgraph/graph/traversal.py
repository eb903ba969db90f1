"""Walking and copying graphs. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

from symgraph.graph.variable import Variable


def toposort(
    outputs: Iterable[Variable],
    stop: Container[Variable] = (),
    inputs_of: Callable[[Variable], Sequence[Variable]] = lambda node: node.inputs,
) -> list[Variable]:
    """Every ancestor of `outputs`, inputs first. Nodes in `stop` are listed but not entered."""
    order: list[Variable] = []
    seen: set[Variable] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if node not in stop:
                stack.extend([(x, False) for x in reversed(inputs_of(node)) if x not in seen])
    return order


def family_of(node: Variable) -> Any:
    return node.op.family(node) if node.op else node


def leaves(outputs: Iterable[Variable]) -> list[Variable]:
    return [node for node in toposort(outputs) if node.op is None]


def substitute(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """`outputs` with all the replacements made at once. Untouched nodes keep their identity."""
    copies = dict(replacements)
    for node in toposort(outputs, stop=replacements):
        if node not in copies:
            copies[node] = node.with_inputs([copies[x] for x in node.inputs])
    return [copies[node] for node in outputs]
