"""Keeping a check lazy when several branches of `ifelse` share it.

A node runs in the innermost branch that holds all its uses. So `x[i]`, read by two separate `ifelse`s, would
run even if neither takes its branch, and raise for an `i` that both ruled out. It gets a branch of its own.
"""

from collections.abc import Iterable
from functools import reduce

from symgraph.compile.sized.shapes import Graph, number_like
from symgraph.graph.origin import inheriting
from symgraph.graph.variable import COMPLEX, Apply, Variable, constant
from symgraph.ops.bodies import dependents
from symgraph.ops.branches import Branch, IfElse
from symgraph.ops.inference import inputs_read
from symgraph.ops.scalar import Or

_MAX_BRANCHES = 16  # that share a node; with more, it runs in the branch around them all


def with_shared_checks_lazy(graph: Graph) -> list[Variable] | None:
    """x = ifelse(any of the branches that read x is taken, x, zeros), if computing x may raise."""
    if sum(isinstance(x.op, IfElse) for x in graph.order) < 2:
        return None
    shapes, reading = graph.shapes, _branches_reading(graph)
    shared = {
        x: branches
        for x, branches in reading.items()
        if len(branches) > 1 and x.owner and x.owner.op.may_fail(x.owner) and x.dtype not in COMPLEX
    }
    # A condition that needs such a node cannot be tested before it.
    late = dependents(graph.order, list(shared))
    tests = {
        x: reduce(Or, map(_is_taken, branches))
        for x, branches in shared.items()
        if shapes.find(x) is not None and late.isdisjoint(y.condition for z in branches for y in _path(z))
    }
    if not tests:
        return None
    copies: dict[Variable, Variable] = {}
    nodes: dict[Apply, Apply] = {}
    for x in graph.order:
        if x.owner:
            node = nodes.setdefault(x.owner, x.owner.with_inputs([copies.get(y, y) for y in x.inputs]))
            new = node.outputs[x.index]
            with inheriting(x.origin):
                copies[x] = (
                    IfElse()(tests[x], new, shapes.broadcast(number_like(0, x), new)) if x in tests else new
                )
    return [copies.get(x, x) for x in graph.results]


def _branches_reading(graph: Graph) -> dict[Variable, list[Branch]]:
    """For each variable, branches of which one must be taken for it to be read. None lies inside another."""
    root = Branch()  # one for all results, so that any two branches have a common one
    found = {x: [root] for x in graph.results}
    for x in (x for x in reversed(graph.order) if x in found):
        for position, y in enumerate(inputs_read(x)):
            for branch in found[x]:
                if isinstance(x.op, IfElse) and position and not branch.decides(x.inputs[0]):
                    branch = branch.inside(x.inputs[0], position == 1)
                found[y] = _with_branch(found.get(y, []), branch)
    return found


def _with_branch(branches: list[Branch], new: Branch) -> list[Branch]:
    if any(new.ancestor(x.depth) is x for x in branches):
        return branches
    others = [x for x in branches if x.ancestor(new.depth) is not new]
    if new.depth and new.parent.inside(new.condition, not new.taken) in others:
        return _with_branch(others, new.parent)
    return [*others, new] if len(others) < _MAX_BRANCHES else [reduce(Branch.common, others, new)]


def _path(branch: Branch) -> Iterable[Branch]:
    """The branch and those around it, from the inside out."""
    while branch.depth:
        yield branch
        branch = branch.parent


def _is_taken(branch: Branch) -> Variable:
    """An inner condition is computed only if the outer branch is taken."""
    result: Variable = constant(True)
    for x in _path(branch):
        result = IfElse()(x.condition, *((result, constant(False)) if x.taken else (constant(False), result)))
    return result
