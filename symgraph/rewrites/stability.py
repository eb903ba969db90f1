"""Rules that turn an overflow or a cancellation into the right finite number."""

from symgraph.graph.variable import Variable
from symgraph.ops import scalar as ops
from symgraph.ops.indexing import Gather, Slice, Subtensor
from symgraph.ops.reductions import Sum
from symgraph.ops.softmax import LogSoftmax, LogSumExp, Softmax
from symgraph.ops.views import DimShuffle, Reshape
from symgraph.rewrites.engine import Phase, apply_rules, rewrite
from symgraph.rewrites.patterns import negated, number, other_than

STABILIZE = Phase.STABILIZE
_VIEWS = (DimShuffle, Reshape, Slice, Gather, Subtensor)


def _behind_views(x: Variable) -> tuple[list[Variable], Variable]:
    views = []
    while isinstance(x.op, _VIEWS):
        views.append(x)
        x = x.inputs[0]
    return views, x


def _viewed(x: Variable, views: list[Variable]) -> Variable:
    for view in reversed(views):
        x = view.with_inputs([x, *view.inputs[1:]])
    return x


def _logit(p: Variable) -> Variable | None:
    """x, if `p` is sigmoid(x) or 1 / (1 + exp(-x))."""
    match p:
        case Variable(op=ops.Sigmoid, inputs=[x]):
            return x
        case Variable(op=ops.Div, inputs=[one, Variable(op=ops.Add) as denominator]) if number(one) == 1:
            decay = other_than(1, denominator)
            return negated(decay.inputs[0]) if decay is not None and decay.op is ops.Exp else None
    return None


@rewrite(ops.Div, phase=STABILIZE)
def spelled_out_sigmoid(node: Variable) -> Variable | None:
    """1 / (1 + exp(-x)) = sigmoid(x), whose gradient is not inf / inf."""
    x = _logit(node)
    return None if x is None else ops.Sigmoid(x)


@rewrite(ops.Log, phase=STABILIZE)
def log_of_sigmoid(node: Variable) -> Variable | None:
    """log(sigmoid(x)) = -softplus(-x), which stays finite for very negative x."""
    x = _logit(node.inputs[0])
    return None if x is None else -ops.Softplus(negated(x))


@rewrite(ops.Log, phase=STABILIZE)
def log_of_softmax(node: Variable) -> Variable | None:
    """log(softmax(x)) = log_softmax(x)."""
    match node.inputs:
        case [Variable(op=Softmax(axes=axes), inputs=[x])]:
            return LogSoftmax(axes)(x)
    return None


@rewrite(ops.Log, phase=STABILIZE)
def log_of_sum_of_exp(node: Variable) -> Variable | None:
    """log(sum(view(exp(x)))) = logsumexp(view(x))."""
    match node.inputs:
        case [Variable(op=Sum(axes=axes), inputs=[terms])]:
            views, inner = _behind_views(terms)
            return LogSumExp(axes)(_viewed(inner.inputs[0], views)) if inner.op is ops.Exp else None
    return None


@rewrite(ops.Log, phase=STABILIZE)
def log_near_one(node: Variable) -> Variable | None:
    """log(1 + x) = log1p(x), and log(1 - x) = log1p(-x)."""
    match node.inputs:
        case [Variable(op=ops.Add) as total] if (x := other_than(1, total)) is not None:
            return ops.Log1p(x)
        case [Variable(op=ops.Sub, inputs=[one, x])] if number(one) == 1:
            return ops.Log1p(negated(x))
    return None


@rewrite(ops.Log1p, phase=STABILIZE)
def log1p_of_exp(node: Variable) -> Variable | None:
    """log1p(exp(x)) = softplus(x); log1p(-exp(x)) = log1mexp(x); log1p(-sigmoid(x)) = -softplus(x)."""
    match node.inputs:
        case [Variable(op=ops.Exp, inputs=[x])]:
            return ops.Softplus(x)
        case [Variable(op=ops.Neg, inputs=[Variable(op=ops.Exp, inputs=[x])])]:
            return ops.Log1mexp(x)
        case [Variable(op=ops.Neg, inputs=[p])] if (logit := _logit(p)) is not None:
            return -ops.Softplus(logit)
    return None


@rewrite(ops.Sub, phase=STABILIZE)
def exp_minus_one(node: Variable) -> Variable | None:
    """exp(x) - 1 = expm1(x)."""
    x, one = node.inputs
    return ops.Expm1(x.inputs[0]) if x.op is ops.Exp and number(one) == 1 else None


@rewrite(ops.Log, ops.Log1p, phase=STABILIZE)
def log_through_views(node: Variable) -> Variable | None:
    """log(view(p)) = view(log(p)) where that is stable, as in `log(softmax(x)[rows, labels])`."""
    (x,) = node.inputs
    negates = node.op is ops.Log1p and x.op is ops.Neg
    views, inner = _behind_views(x.inputs[0] if negates else x)
    assert node.op is not None
    result = apply_rules(node.op(-inner if negates else inner), [STABILIZE]) if views else None
    return result and _viewed(result, views)


@rewrite(ops.Log, phase=Phase.DIFFERENTIATE)
def log_of_quotient(node: Variable) -> Variable | None:
    """log(x / y) has the gradient of log(x) - log(y), which needs no quotient and cannot underflow."""
    match node.inputs:
        case [Variable(op=ops.Div, inputs=[x, y])]:
            return ops.Log(x) - ops.Log(y)
    return None
