"""Dropping `x + 0` where nobody can tell.

It turns -0.0 into 0.0, so it is not `x`. Programs write it to get a new variable to differentiate in, or by
Python's `sum`. CSE cannot then merge what is computed from `x` with what is computed from `x + 0`.
"""

import math

from symgraph.compile.sized.shapes import Graph
from symgraph.graph.variable import FLOATS, Variable
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.convolution import Conv
from symgraph.ops.indexing import Gather, Pad, Scatter, Slice
from symgraph.ops.reductions import Dot, Sum
from symgraph.ops.views import Broadcast, Concatenate, DimShuffle, Reshape
from symgraph.rewrites.patterns import number, other_than

# These give the same for either zero. A sum of zeros may have either sign, as it may be added in any order.
_IGNORING = (Dot, Sum, Conv)
_IGNORING_ROWS = "Abs Sqr Exp Cos Cosh Log Sigmoid Softplus Erfc Lt Le Gt Ge Eq Ne"
# In these, the sign of a zero operand can change only the sign of a zero result.
_PASSING = (Cast, DimShuffle, Broadcast, Reshape, Concatenate, Slice, Pad, Gather, Scatter)
_PASSING_ROWS = "Add Sub Mul Neg Switch Maximum Minimum Sqrt Tanh Sin Sinh Expm1 Log1p Erf"


def without_added_zeros(graph: Graph) -> list[Variable] | None:
    """x + 0 = x, if no result depends on the signs of its zeros."""
    sums = [
        x for x in graph.order if x.op is scalar.Add and x.dtype in FLOATS and other_than(0, x) is not None
    ]
    if not sums:
        return None
    ignoring, passing = set(_IGNORING_ROWS.split()), set(_PASSING_ROWS.split())
    signed = set(graph.results)  # the variables in which the sign of a zero matters
    for x in reversed(graph.order):
        if x.op is None or isinstance(x.op, _IGNORING) or x.op.name in ignoring or _adds_number(x):
            continue
        if x in signed or not (isinstance(x.op, _PASSING) or x.op.name in passing):
            signed.update(x.inputs[1:] if x.op is scalar.Div and x not in signed else x.inputs)
    needless = set(sums) - signed
    return (
        graph.replaced(lambda old, new: other_than(0, new) if old in needless else None) if needless else None
    )


def _adds_number(x: Variable) -> bool:
    """Whether `x` adds a constant other than -0.0, which gives the same for either zero."""
    terms = map(number, x.inputs) if x.op is scalar.Add else ()
    return any(term is not None and (term != 0 or math.copysign(1, term) > 0) for term in terms)
