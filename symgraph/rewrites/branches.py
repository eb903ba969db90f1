"""Choices that are settled before the call."""

from collections.abc import Sequence

from symgraph.graph.traversal import NotReplaced, rebuild
from symgraph.graph.variable import Constant, Variable
from symgraph.ops.branches import IfElse
from symgraph.ops.custom_gradient import CustomGradient
from symgraph.rewrites.engine import rewrite


@rewrite(NotReplaced)
def resolve_not_replaced(out: Variable) -> Variable | None:
    """NotReplaced(x, condition) = condition, since every substitution is made before rewriting."""
    return out.inputs[1]


@rewrite(CustomGradient)
def drop_custom_gradient(out: Variable) -> Variable | None:
    """A custom gradient only matters while the graph is differentiated."""
    return out.inputs[out.index]


@rewrite(IfElse)
def constant_condition(out: Variable) -> Variable | None:
    """ifelse(true, x, y) = x, and ifelse(false, x, y) = y."""
    condition, x, y = out.inputs
    return (x if condition.data else y) if isinstance(condition, Constant) else None


def choose_gradient_forms(outputs: Sequence[Variable]) -> list[Variable]:
    """Keep each stable gradient, or its fallback if a variable that it skips was replaced.

    Custom gradients go too, so that a function needs no input that only a rule would read.
    """

    def choose(old: Variable, new: Variable) -> Variable:
        if isinstance(old.op, NotReplaced):
            return new.inputs[1]
        if isinstance(old.op, CustomGradient):
            return new.inputs[new.index]
        is_settled = isinstance(old.op, IfElse) and isinstance(old.inputs[0].op, NotReplaced)
        chosen = constant_condition(new) if is_settled else None
        return new if chosen is None else chosen

    return rebuild(outputs, choose)
