"""Whether a net's output holds probabilities or logits, and the stable logarithms of probabilities."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn.nodes import SELECTIONS, constant_value, kind_of

TOLERANCE = 1e-3  # for rounding, and for an epsilon that was added to a probability


class Range(NamedTuple):
    """Bounds on a value, and what it is computed from.

    The bounds assume that a sum or a quotient of probabilities is an average of them. That may depend on the
    data, so the trainer checks it when it runs.
    """

    low: float
    high: float
    sources: frozenset[str] = frozenset()  # "Sigmoid", "Softmax", "Exp", "Log", or "free" for any other

    @property
    def is_squashed(self) -> bool:
        return bool(self.sources) and self.sources <= {"Sigmoid", "Softmax"} and self.low >= -TOLERANCE


_FREE = Range(-math.inf, math.inf, frozenset({"free"}))
_WEIGHT = Range(0, 1)  # a mask, a comparison or a size


def range_of(output: Variable, mask: Variable | None) -> Range:
    return _range(output, {} if mask is None else {mask: _WEIGHT})


def _range(output: Variable, given: Mapping[Variable, Range]) -> Range:
    known, pending = dict(given), [output]
    while pending:
        node = pending.pop()
        if node in known:
            continue
        if "float" not in node.dtype:
            known[node] = _WEIGHT if constant_value(node) is None else _combined(node, [])
        elif unknown := [x for x in node.inputs if x not in known]:
            pending += [node, *unknown]
        else:
            found = _combined(node, [known[x] for x in node.inputs])
            is_squashed = found.sources and not found.is_squashed and found.low >= 0 and found.high <= 1
            # A value that was clipped or scaled to lie between 0 and 1 is another kind of sigmoid.
            known[node] = found._replace(sources=frozenset({"Sigmoid"})) if is_squashed else found
    return known[output]


def _combined(node: Variable, inputs: list[Range]) -> Range:
    """The range of a node, given those of its inputs."""
    kind, sources = kind_of(node), frozenset[str]().union(*(x.sources for x in inputs))
    if (data := constant_value(node)) is not None:
        return Range(float(data.min()), float(data.max())) if data.size else _WEIGHT
    match kind, inputs:
        case "Sigmoid" | "Softmax", _:
            return Range(0, 1, frozenset({kind}) if sources else sources)
        case "Exp", [x] if x.high <= 0 and sources:
            return Range(0, 1, frozenset({"Softmax" if "Softmax" in sources else "Sigmoid"}))
        case "Exp", _:
            return Range(0, math.inf, frozenset({"Exp"}) if sources else sources)
        case "LogSoftmax", _:
            return Range(-math.inf, 0, frozenset({"Log", "Softmax"}))
        case "Log", [x] if x.is_squashed:
            return Range(-math.inf, 0, sources | {"Log"})
        case "Softplus", _:
            return _FREE._replace(low=0)
        case "Sum" | "CumSum", [x] if x.high <= 0:
            return x._replace(low=-math.inf, high=0)
        case "Tanh" | "Erf", _:
            return Range(-1, 1, _FREE.sources)
        case _, [x, *_] if kind in (*SELECTIONS, "Max", "Min", "Sort"):
            return x
        case "Sum" | "Prod" | "CumSum" | "CumProd" | "Sqr" | "Sqrt" | "Pad", [x, *_] if (
            x.low >= 0 and "free" not in x.sources
        ):
            return x._replace(low=0)
        case "Pow", [x, exponent] if x.is_squashed and exponent.low >= 0:
            return x._replace(low=0)
        case "Neg", [x]:
            return Range(-x.high, -x.low, sources)
        case "Add", [x, y]:
            high = max(x.high, y.high) if x.is_squashed and y.is_squashed else x.high + y.high
            return Range(x.low + y.low, high, sources)
        case "Sub", [x, y]:
            return Range(x.low - y.high, x.high - y.low, sources)
        case "Mul", [x, y]:
            return _product(x, y)
        case "Dot", [x, y] if min(x.low, y.low) >= 0 and "free" not in sources:
            return _product(x, y)
        case "Div", [x, y] if y.low == y.high != 0:
            return _product(x, Range(1 / y.low, 1 / y.low))
        case "Div", [x, y] if min(x.low, y.low) >= 0 and "free" not in sources:
            if "Exp" in y.sources:  # 1 / (1 + exp(-z)), or exp(z) / sum(exp(z))
                return Range(0, 1, frozenset({"Sigmoid"}))
            return Range(0, x.high, sources)
        case "Div", [x, y] if x.high <= 0 <= y.low:
            return Range(-math.inf, 0, sources)
        case "Maximum", [x, y]:
            return Range(max(x.low, y.low), max(x.high, y.high), sources)
        case "Minimum", [x, y]:
            return Range(min(x.low, y.low), min(x.high, y.high), sources)
        case "Switch" | "IfElse", [_, *branches]:  # a constant branch only fills what is masked out
            visible = [x for x in branches if x.high > -math.inf]  # a maximum never picks a border of -inf
            return _union([x for x in branches if x.sources] or visible or branches)
        case "Concatenate", _:
            return _union(inputs)
        case "Scatter", [start, values, *_] if min(start.low, values.low) >= 0:
            return _union([start, values])
        case "Scan", [_, *operands]:
            return _of_scan(node, operands)
    return _FREE


def _of_scan(node: Any, operands: list[Range]) -> Range:
    """The ranges of the states are widened by a step at a time. If they do not settle, they are unknown."""
    op, (_, value) = node.op, node.op.result_of(node)
    given = dict(zip(op.body.placeholders, operands, strict=True))
    updates = dict(zip(op.body.carries, op.body.updates, strict=True))
    for _ in range(3):
        widened = {state: _union([given[state], _range(update, given)]) for state, update in updates.items()}
        if widened.items() <= given.items():
            break
        given |= widened
    else:
        given |= dict.fromkeys(updates, _FREE)
    return _range(updates.get(value, value), given)


def _product(x: Range, y: Range) -> Range:
    corners = [a * b if a and b else 0 for a in (x.low, x.high) for b in (y.low, y.high)]
    return Range(min(corners), max(corners), x.sources | y.sources)


def _union(ranges: list[Range]) -> Range:
    lows, highs, sources = zip(*ranges, strict=True)
    return Range(min(lows), max(highs), frozenset[str]().union(*sources))


class Logarithms:
    """Builds log(p) and log(1 - p) from the logits behind `p`, so that both are right where `p` saturates.

    The results skip the nodes between the logits and `p`. Those are collected in `skipped`.
    """

    def __init__(self) -> None:
        self.skipped: set[Variable] = set()
        self._built: dict[tuple[Variable, bool], Variable] = {}

    def log(self, p: Variable, complement: bool = False) -> Variable:
        """log(p), or with `complement` log(1 - p)."""
        if (p, complement) not in self._built:
            stable = self._from_inputs(p, complement)
            if stable is not None:
                self.skipped.add(p)
            self._built[p, complement] = _floored_log(p, complement) if stable is None else stable
        return self._built[p, complement]

    def _from_inputs(self, p: Variable, complement: bool) -> Variable | None:
        op: Any = p.op
        kind = kind_of(p)
        match kind, p.inputs:
            case "Sigmoid", [z]:
                return -T.nnet.softplus(z if complement else -z)
            case "Softmax", [z]:
                return _log_of_others(z, op.axes) if complement else T.nnet.log_softmax(z, op.axes)
            case _, [x, *rest] if kind in SELECTIONS and "float" in x.dtype:
                return p.with_inputs([self.log(x, complement), *rest])
            case "Concatenate", parts:
                return p.with_inputs([self.log(x, complement) for x in parts])
            case "Max" | "Min", [x]:
                extreme = T.max if (kind == "Max") != complement else T.min
                return extreme(self.log(x, complement), op.axes)
            case "Sub", [one, x] if _number(one) == 1 and x.type == p.type:
                return self.log(x, not complement)
            case "Mul", [x, y] if not complement and min(range_of(x, None).low, range_of(y, None).low) >= 0:
                return self.log(x) + self.log(y)
        return self._of_weighted_sum(p, complement)

    def _of_weighted_sum(self, p: Variable, complement: bool) -> Variable | None:
        """1 - sum(w * p) is sum(w * (1 - p)) + 1 - sum(w), and the last two terms cancel in an average."""
        if kind_of(p) not in ("Sum", "Add", "Mul", "Div") or not (found := self._weighted(p, complement)):
            return None
        logs, weight = found
        if not complement:
            return logs
        is_average = abs(weight - 1) <= 4 * float(np.finfo(p.dtype).eps)
        return T.switch(is_average, logs, _floored_log(p, complement))

    def _weighted(self, node: Variable, complement: bool) -> tuple[Variable, Variable] | None:
        """If `node` is sum(w * p) for positive scalars w: the log of that or of sum(w * (1 - p)); sum(w)."""
        op: Any = node.op
        kind, weighted = kind_of(node), partial(self._weighted, complement=complement)
        match kind, node.inputs:
            case "Sum", [x] if found := weighted(x):
                count = math.prod(x.shape[axis] for axis in op.axes)
                result = T.logsumexp(found[0], op.axes), found[1] * count
            case "Add", [x, y] if (a := weighted(x)) and (b := weighted(y)):
                result = T.logaddexp(a[0], b[0]), a[1] + b[1]
            case "Mul" | "Div", [x, y] if _is_positive_scalar(y) and (found := weighted(x)):
                factor = T.cast(y if kind == "Mul" else 1 / y, node.dtype)
                result = found[0] + T.log(factor), found[1] * factor
            case "Mul", [x, y] if _is_positive_scalar(x) and (found := weighted(y)):
                result = found[0] + T.log(x), found[1] * x
            case "DimShuffle", [x] if found := weighted(x):
                result = node.with_inputs([found[0]]), found[1]
            case _ if kind in ("Sum", "Add", "Mul", "Div", "leaf") or not _is_probability(node):
                return None
            case _:
                return self.log(node, complement), T.constant(1, dtype=node.dtype)
        self.skipped.add(node)
        return result


def _is_probability(x: Variable) -> bool:
    bounds = range_of(x, None)
    return bounds.is_squashed and bounds.high <= 1


def _number(x: Variable) -> float | None:
    data = constant_value(x)
    return None if data is None or data.ndim else float(data)


def _is_positive_scalar(x: Variable) -> bool:
    """Whether `x` is a positive constant or a count."""
    return (_number(x) or 0) > 0 or (x.ndim == 0 and kind_of(x) == "Cast" and "int" in x.inputs[0].dtype)


def _floored_log(p: Variable, complement: bool) -> Variable:
    """A probability that was rounded to 0 counts as the smallest normal number."""
    exact = T.log(1 - p if complement else p)
    return T.switch(T.isfinite(exact) | T.isnan(p), exact, math.log(np.finfo(p.dtype).tiny))


def _log_of_others(z: Variable, axes: tuple[int, ...]) -> Variable:
    """log(1 - softmax(z)). For a class that has most of the probability, it is the sum over the others."""
    logs = T.nnet.log_softmax(z, axes)
    has_most = logs > math.log(0.75)
    others = T.logsumexp(T.switch(has_most, float(np.finfo(z.dtype).min), logs), axes, keepdims=True)
    return T.switch(has_most, others, T.log1p(-T.exp(logs)))
