"""Small tests that rules share."""

import numpy as np

from symgraph.graph.variable import COMPLEX, Constant, Variable
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.views import Broadcast, DimShuffle
from symgraph.rewrites.engine import Phase, apply_rules


def number(x: Variable) -> float | None:
    """The value of a scalar constant. An array would not do: dropping it could change a shape."""
    return x.data.item() if isinstance(x, Constant) and x.ndim == 0 else None


def other_than(value: float, out: Variable) -> Variable | None:
    """The other input of a commutative node, if one of the two is `value`."""
    x, y = out.inputs
    return y if number(x) == value else x if number(y) == value else None


def negated(x: Variable) -> Variable:
    return x.inputs[0] if x.op is scalar.Neg else -x


def uniform(x: Variable) -> float | None:
    """The value of every element, if `x` is made from one constant number, as `ones_like(y)` is."""
    while isinstance(x.op, Broadcast | DimShuffle):
        x = x.inputs[0]
    if isinstance(x.op, Cast) and isinstance(source := x.inputs[0], Constant):
        x = Constant(np.asarray(x.op.evaluate(source.data)))
    if (
        isinstance(x, Constant)
        and x.dtype not in COMPLEX
        and x.data.size
        and (x.data == x.data.flat[0]).all()
    ):
        return float(x.data.flat[0])
    return None


def simplest(x: Variable) -> Variable:
    """`x` without its outermost arithmetic that changes no value, such as `* 1` and `+ 0`."""
    while isinstance(x.op, Elemwise) and not x.op.is_predicate:
        simpler = other_than(0, x) if x.op is scalar.Add else None
        if x.op is scalar.Sub and number(x.inputs[1]) == 0:
            simpler = x.inputs[0]
        if simpler is None and (simpler := apply_rules(x, [Phase.SIMPLIFY])) is None:
            break
        x = simpler
    return x
