"""Simplifying a log density before it is differentiated."""

import math
from collections.abc import Sequence

from symgraph.graph.traversal import rebuild, toposort
from symgraph.graph.variable import FLOATS, Variable
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.reductions import Sum
from symgraph.ops.views import Broadcast, Concatenate, DimShuffle, SpecifyShape, Vector, broadcast_like
from symgraph.rewrites.patterns import number, uniform


def with_exponentials_merged(density: Variable) -> Variable:
    """PyMC turns a scale into a precision, and back, by `x ** k * sign(x)`. For x = exp(a) that is exp(k a).

    The logarithm of the result, and its gradient, then need no function and no division.
    """

    def merged(old: Variable, new: Variable) -> Variable:
        if new.op is not scalar.Mul or not new.ndim:
            return new
        for product, sign in (new.inputs, new.inputs[::-1]):
            is_sign = sign.op is scalar.Sign and sign.inputs[0].op is scalar.Exp
            if is_sign and (found := _with_power_merged(product, sign.inputs[0])):
                return found
        return new

    return rebuild([density], merged)[0]


def _with_power_merged(product: Variable, base: Variable) -> Variable | None:
    """`product` with exp(k a) for its factor `base ** k`, where `base` is exp(a) and k a is exact."""
    if product.op is scalar.Pow and product.inputs[0] is base and (k := number(product.inputs[1])):
        return scalar.Exp(product.inputs[1] * base.inputs[0]) if abs(math.frexp(k)[0]) == 0.5 else None
    if product.op is scalar.Mul and not product.inputs[0].ndim:
        return (found := _with_power_merged(product.inputs[1], base)) and product.inputs[0] * found
    return None


def without_supports(density: Variable) -> tuple[Variable, list[Variable]]:
    """The density without each `switch(condition, term, -inf)` among its terms, and those conditions.

    One false condition makes the whole sum -inf, so the gradient need not mask each term's elements.
    """
    order, copies, conditions = toposort([density], inputs_of=_terms), dict[Variable, Variable](), []
    for x in order:
        terms = _terms(x)
        if x.op is scalar.Switch and terms:
            condition, (term,) = x.inputs[0], terms
            conditions.append(condition if term is x.inputs[1] else ~condition)
            has_its_shape = condition.ndim == 0 and term.ndim == x.ndim
            has_its_shape |= term.type.shape == x.type.shape and None not in x.type.shape
            copies[x] = copies[term] if has_its_shape else broadcast_like(copies[term], x)
        else:
            copies[x] = x.with_inputs([copies[y] if y in terms else y for y in x.inputs])
    return copies[density], conditions


def _terms(x: Variable) -> Sequence[Variable]:
    """The inputs of `x` whose every element is a term of it."""
    if x.dtype not in FLOATS:
        return ()
    if x.op is scalar.Add or isinstance(x.op, Vector | Concatenate):
        return x.inputs
    if x.op is scalar.Sub or isinstance(x.op, Sum | DimShuffle | Broadcast | SpecifyShape | Cast):
        return x.inputs[:1] if x.inputs[0] not in x.inputs[1:] else ()
    if x.op is scalar.Switch:
        _, first, second = x.inputs
        return [first] if uniform(second) == -math.inf else [second] if uniform(first) == -math.inf else ()
    return ()
