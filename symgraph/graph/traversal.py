"""Walking and copying graphs. Nothing here recurses, so depth is no limit."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from operator import attrgetter
from typing import Any

from symgraph.graph.sizes import Dims, Operand, Sizes
from symgraph.graph.variable import (
    Apply,
    Array,
    Batched,
    BatchPass,
    Op,
    Variable,
    constant,
)


def toposort(
    outputs: Iterable[Variable],
    stop: Container[Variable] = (),
    inputs_of: Callable[[Variable], Sequence[Variable]] = attrgetter("inputs"),
) -> list[Variable]:
    """Every ancestor of `outputs`, inputs first. Variables in `stop` are listed but not entered."""
    order: list[Variable] = []
    seen: set[Variable] = set()
    path: list[Variable] = []
    pending = [iter(outputs)]  # what is left of the outputs, and of the inputs of each variable on the path
    while pending:
        for variable in pending[-1]:
            if variable not in seen:
                seen.add(variable)
                if variable not in stop and (inputs := inputs_of(variable)):
                    path.append(variable)
                    pending.append(iter(inputs))
                    break
                order.append(variable)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def nodes_of(order: Iterable[Variable]) -> list[Apply]:
    """The owners of these variables, each once and in the same order."""
    return list(dict.fromkeys(x.owner for x in order if x.owner))


def leaves(outputs: Iterable[Variable]) -> list[Variable]:
    return [x for x in toposort(outputs) if x.op is None]


class NotReplaced(Op):
    """NotReplaced(x, condition) is `condition`, until `substitute` replaces `x`. From then on it is false.

    A stable gradient that skips `x` uses this to fall back on the plain gradient, which reads `x`.
    """

    may_be_weak = False
    takes_complex = True

    def dtype(self, *inputs: Variable) -> str:
        return "bool"

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return ()

    def evaluate(self, *values: Array) -> Any:
        return values[1]

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        return [Batched(self(*(x.value for x in xs)), False)]


def substitute(outputs: Sequence[Variable], replacements: Mapping[Variable, Variable]) -> list[Variable]:
    """`outputs` with all the replacements made at once. Untouched variables keep their identity."""

    def noting_replacement(old: Variable, new: Variable) -> Variable:
        if isinstance(old.op, NotReplaced) and old.inputs[0] in replacements:
            return new.with_inputs([new.inputs[0], constant(False)])
        return new

    return rebuild(outputs, noting_replacement, replacements)


def rebuild(
    outputs: Sequence[Variable],
    change: Callable[[Variable, Variable], Variable],
    replacements: Mapping[Variable, Variable] | None = None,
) -> list[Variable]:
    """Copy a graph from the leaves up. `change(old, new)` gives what stands for each result of a node.

    `new` is `old` computed from the changed inputs. The results of one node stay results of one node.
    """
    copies, nodes = dict(replacements or {}), dict[Apply, Apply]()
    for x in toposort(outputs, stop=replacements or ()):
        if x.owner and x not in copies:
            if x.owner not in nodes:
                nodes[x.owner] = x.owner.with_inputs([copies.get(y, y) for y in x.inputs])
            copies[x] = change(x, nodes[x.owner].outputs[x.index])
    return [copies.get(x, x) for x in outputs]
