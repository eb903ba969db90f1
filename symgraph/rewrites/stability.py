"""Rules that turn an overflow or a cancellation into the right finite number.

`grad` applies them to the graph as it was written, so each looks through copies and through other spellings.
"""

import math
from collections.abc import Sequence

from symgraph.graph.traversal import toposort
from symgraph.graph.variable import COMPLEX, INTEGERS, Variable
from symgraph.ops import scalar as ops
from symgraph.ops.base import Cast
from symgraph.ops.norms import Norm
from symgraph.ops.reductions import Max, Sum
from symgraph.ops.softmax import LogSoftmax, LogSumExp, Softmax
from symgraph.ops.solvers import Determinant
from symgraph.ops.special import ERFC_TAIL, LogNdtr, Ndtr, erfc_remainder
from symgraph.ops.views import DimShuffle, Shape, broadcast_like
from symgraph.rewrites.commuting import through_copies
from symgraph.rewrites.engine import Phase, rewrite
from symgraph.rewrites.patterns import negated, number, other_than, simplest, uniform

STABILIZE = Phase.STABILIZE
_MAX_FACTORS = 8


def past_one(x: Variable) -> Variable | None:
    """t, if `x` is 1 + t. It has the shape of `x`."""
    x = simplest(x)
    if x.op is ops.Neg and (inner := simplest(x.inputs[0])).op is ops.Sub:
        x = inner.inputs[1] - inner.inputs[0]
    if x.op is not ops.Add and x.op is not ops.Sub:
        return None
    one, term = x.inputs
    if x.op is ops.Add and uniform(one) != 1:
        one, term = term, one
    if uniform(one) != 1:
        return None
    term = broadcast_like(term, x) if one.ndim else term
    return term if x.op is ops.Add else negated(term)


def _exponent(x: Variable) -> Variable | None:
    """t, if `x` is exp(t)."""
    return through_copies(x, lambda y: y.inputs[0] if y.op is ops.Exp else None)


def _logit(p: Variable) -> Variable | None:
    """t, if `p` is sigmoid(t) or 1 / (1 + exp(-t))."""
    if p.op is ops.Sigmoid:
        return p.inputs[0]
    if p.op is not ops.Div or number(p.inputs[0]) != 1:
        return None
    decay = past_one(p.inputs[1])
    exponent = decay and _exponent(decay)
    return exponent and negated(exponent)


def _log_erfc(x: Variable) -> Variable:
    tail = -(x * x) - ops.Log(math.sqrt(math.pi) * (x + erfc_remainder(x)))
    return ops.Switch(x > ERFC_TAIL, tail, ops.Log(ops.Erfc(ops.Minimum(x, ERFC_TAIL))))


def _log_of_positive(p: Variable, factors: int = _MAX_FACTORS) -> Variable | None:
    """log(p), if `p` is a function that is positive but can underflow or overflow."""
    if (logit := _logit(p)) is not None:
        return -ops.Softplus(negated(logit))
    match p:
        case Variable(op=ops.Exp, inputs=[x]):
            return x
        case Variable(op=Softmax(axes=axes), inputs=[x]):
            return LogSoftmax(axes)(x)
        case Variable(op=Sum(axes=axes), inputs=[terms]):
            logs = _exponent(terms)
            # A shifted sum is stable on its own. As a factor it must still be found, for the others' sake.
            is_stable = logs is not None and factors == _MAX_FACTORS and _is_shifted(logs, axes)
            return None if logs is None or is_stable else LogSumExp(axes)(logs)
        case Variable(op=op, inputs=[x]) if op is Ndtr:
            return LogNdtr(x)
        case Variable(op=ops.Erfc, inputs=[x]):
            is_bounded = x.op is ops.Minimum and number(x.inputs[1]) == ERFC_TAIL
            return None if is_bounded else _log_erfc(x)
        case Variable(op=ops.Mul | ops.Div) if factors:
            return _log_of_product(p, factors // 2)
    term = past_one(p)
    return term and through_copies(term, _log_of_one_plus_bounded)


def _is_shifted(x: Variable, axes: Sequence[int]) -> bool:
    """Whether `x` is y - max(y) along these axes, so that the sum of its exponentials is at least 1."""
    if x.op is not ops.Sub:
        return False
    y, peak = x.inputs
    if isinstance(peak.op, DimShuffle):
        kept = iter(range(y.ndim))
        if peak.op.order != tuple("x" if axis in axes else next(kept) for axis in range(y.ndim)):
            return False
        (peak,) = peak.inputs
    elif peak.ndim:
        return False
    return isinstance(peak.op, Max) and peak.op.axes == tuple(axes) and peak.inputs[0] is y


def _log_of_one_plus_bounded(t: Variable) -> Variable | None:
    """log(1 + t), if `t` is exp(x), -sigmoid(x), erf(x) or -erf(x)."""
    if t.op is ops.Exp:
        return ops.Softplus(t.inputs[0])
    if t.op is ops.Erf:
        return _log_erfc(negated(t.inputs[0]))
    if t.op is not ops.Neg:
        return None
    return through_copies(
        t.inputs[0], lambda p: _log_erfc(p.inputs[0]) if p.op is ops.Erf else _log_of_rest(p)
    )


def _log_of_rest(p: Variable) -> Variable | None:
    """log(1 - p), if `p` is a sigmoid."""
    logit = _logit(p)
    return logit and -ops.Softplus(logit)


def _log_of_product(p: Variable, factors: int) -> Variable | None:
    """Each factor must be known not to be negative, as in `0.5 * erfc(x)` and `mean(exp(x))`."""
    found = [through_copies(x, lambda y: _log_of_positive(y, factors)) for x in p.inputs]
    if not any(found) or not all(y or _is_natural(x) for x, y in zip(p.inputs, found, strict=True)):
        return None
    first, second = (y or ops.Log(x) for x, y in zip(p.inputs, found, strict=True))
    return first + second if p.op is ops.Mul else first - second


def _is_natural(x: Variable) -> bool:
    """Whether `x` is a positive constant, or a product of lengths."""
    if isinstance(x.op, Cast) and x.inputs[0].dtype in INTEGERS:
        return all(y.op is ops.Mul or _is_natural(y) for y in toposort(x.inputs, inputs_of=_factors))
    return isinstance(x.op, Shape) or 0 < (uniform(x) or 0) < math.inf


def _factors(x: Variable) -> Sequence[Variable]:
    return x.inputs if x.op is ops.Mul else ()


def _log_of_determinant(x: Variable) -> Variable | None:
    is_absolute = x.op is ops.Abs
    determinant = x.inputs[0] if is_absolute else x
    if not isinstance(determinant.op, Determinant) or determinant.index != 0:
        return None
    _, sign, size = determinant.op.apply(determinant.inputs).outputs
    return size if is_absolute else ops.Switch(sign < 0, math.nan, 0) + size


def _log(x: Variable) -> Variable | None:
    found = _log_of_positive(x) or _log_of_determinant(x)
    term = None if found else past_one(x)
    return found or (term and ops.Log1p(term))


def _log_of_one_minus(p: Variable) -> Variable | None:
    return ops.Log1mexp(p.inputs[0]) if p.op is ops.Exp else _log_of_rest(p)


def _log_of_one_plus(t: Variable) -> Variable | None:
    if t.op is ops.Neg:
        return through_copies(t.inputs[0], _log_of_one_minus, lambda p: ops.Log1p(-p))
    return ops.Softplus(t.inputs[0]) if t.op is ops.Exp else None


@rewrite(ops.Log, phase=STABILIZE)
def stable_log(node: Variable) -> Variable | None:
    """log(sigmoid(x)) = -softplus(-x), log(softmax(x)) = log_softmax(x), log(sum(exp(x))) = logsumexp(x),
    log(1 + x) = log1p(x), and the logarithms of erfc, ndtr and a determinant do not need those in range.
    """
    return through_copies(node.inputs[0], _log, ops.Log)


@rewrite(ops.Log1p, phase=STABILIZE)
def stable_log1p(node: Variable) -> Variable | None:
    """log1p(exp(x)) = softplus(x); log1p(-exp(x)) = log1mexp(x); log1p(-sigmoid(x)) = -softplus(x)."""
    return through_copies(node.inputs[0], _log_of_one_plus, ops.Log1p)


@rewrite(ops.Div, ops.Pow, phase=STABILIZE)
def spelled_out_sigmoid(node: Variable) -> Variable | None:
    """1 / (1 + exp(-x)) = sigmoid(x), whose gradient is not inf / inf."""
    is_reciprocal = node.op is ops.Pow and number(node.inputs[1]) == -1
    x = _logit(simplest(node) if is_reciprocal else node)
    return x and ops.Sigmoid(x)


@rewrite(ops.Sub, ops.Add, phase=STABILIZE)
def exp_minus_one(node: Variable) -> Variable | None:
    """exp(x) - 1 = expm1(x)."""
    power = (
        other_than(-1, node)
        if node.op is ops.Add
        else node.inputs[0]
        if number(node.inputs[1]) == 1
        else None
    )
    x = power and _exponent(power)
    return x and ops.Expm1(x)


@rewrite(ops.Log, phase=Phase.DIFFERENTIATE)
def log_of_quotient(node: Variable) -> Variable | None:
    """log(x / y) has the gradient of log(x) - log(y), which needs no quotient and cannot underflow."""
    match node.inputs:
        case [Variable(op=ops.Div, inputs=[x, y])]:
            return ops.Log(x) - ops.Log(y)
    return None


@rewrite(ops.Pow, ops.Sqr, ops.Mul, phase=Phase.DIFFERENTIATE)
def even_power_of_size(node: Variable) -> Variable | None:
    """abs(x) ** 2 = x ** 2 and norm(x) ** 2 = sum(x ** 2), which have no kink at zero."""
    size, other = node.inputs[0], node.inputs[-1]
    power = number(other) if node.op is ops.Pow else 2 if other is size else None
    if power is None or not 0 < power < math.inf or power % 2:
        return None
    if size.op is ops.Abs and (z := size.inputs[0]).dtype in COMPLEX:
        return (ops.Sqr(z.real) + ops.Sqr(z.imag)) ** (power / 2)
    if size.op is ops.Abs:
        return size.inputs[0] ** power
    if isinstance(size.op, Norm) and size.op.order == power:
        return Sum(size.op.axes)(size.inputs[0] ** power) / size.inputs[1]
    return None
