"""Small tests that rules share."""

from symgraph.graph.variable import Constant, Variable
from symgraph.ops import scalar


def number(x: Variable) -> float | None:
    """The value of a scalar constant. An array would not do: dropping it could change a shape."""
    return x.data.item() if isinstance(x, Constant) and x.ndim == 0 else None


def other_than(value: float, node: Variable) -> Variable | None:
    """The other input of a commutative node, if one of the two is `value`."""
    x, y = node.inputs
    return y if number(x) == value else x if number(y) == value else None


def negated(x: Variable) -> Variable:
    return x.inputs[0] if x.op is scalar.Neg else -x
