"""Steps that are written for NumPy or sympy. Both modes run the same graph, so its value is checked here."""

import warnings
from itertools import islice

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate, observing
from tests.fuzz.rounding import Rounding
from tests.fuzz.spellings import with_slope
from tests.fuzz.values import Unfit
from tests.fuzz.workloads import bounded

# Each takes two arrays of one shape, and an axis.
_NUMPY_FUNCTIONS = [
    lambda u, v, k: np.median(u, k, keepdims=True) - v,
    lambda u, v, k: np.quantile(u, [0.25, 1], k),
    lambda u, v, k: np.nanmean(u, k) + np.nanvar(v, k),
    lambda u, v, k: np.nanmax(u, k) * np.ptp(v, k),
    lambda u, v, k: np.sum(u, k, where=v > 0, initial=1) + np.max(u, k, where=v < 1, initial=-1),
    lambda u, v, k: np.average(u, k, 2 + np.sin(v)),
    lambda u, v, k: np.gradient(u, 0.5, axis=k) * np.diff(v, axis=k, prepend=0),
    lambda u, v, k: np.trapezoid(u, v, axis=k),
    lambda u, v, k: np.interp(u, [-1, 0, 0.5, 2], [1, -1, 0, 3]) + np.polyval([0.5, -1, 2], np.sin(v)),
    lambda u, v, k: np.convolve(np.ravel(u), np.ravel(v)[:5], "same"),
    lambda u, v, k: np.select([u > 1, v > 0], [np.sinc(v), np.hypot(u, 1)], -1),
    lambda u, v, k: np.where(np.isin(u, v), np.digitize(v, [-1, 0, 1]) * u, np.nan_to_num(v)),
    lambda u, v, k: np.take_along_axis(u, np.argsort(v, k, kind="stable"), k) - np.roll(v, 2),
    lambda u, v, k: np.logaddexp.accumulate(np.sin(u), k) + np.maximum.reduce(v, k, keepdims=True),
]


def traced(b, x):
    """The operands are bitwise, as many of these functions sort or compare them."""
    x = b.bitwise(b.floating(x))
    if not (x.is_float and x.array.size):
        raise Unfit
    y, axis, function = b.operand(x.shape, x.dtype, bitwise=True), b.axis(x), b.pick(_NUMPY_FUNCTIONS)
    jitted = sg.jit(lambda u, v: function(u, v, axis))
    result = b.apply(jitted, x, y, rounds=True)
    with warnings.catch_warnings(action="ignore"):
        _require_value(b, jitted, [x, y], function(x.array, y.array, axis), "a traced function")
    if b.one_in(2):
        return result
    slope = sg.grad(lambda u, v: np.sum(np.sin(jitted(u, v)) + 0 * np.sum(v)), b.between(0, 1))
    return b.apply(slope, x, y, rounds=True)


def formula(b, x):
    import sympy as S

    def drawn(depth):
        """Every value on the way is from -1 to 1."""
        if not depth:
            return b.pick(symbols)
        p, q = drawn(depth - 1), drawn(b.between(0, depth - 1))
        forms = [
            lambda: (2 * p - q) / 3,
            lambda: p**3 / (1 + q**2),
            lambda: S.sech(p) * S.erf(q),
            lambda: S.log(1 + S.exp(p * q)) / 2,
            lambda: S.atan2(p, 2 + q) / 2,
            lambda: (2 + p) ** (q / 2 - 1),
            lambda: S.loggamma(2 + p) * S.cos(S.pi * q),
            lambda: S.acsch(2 + p) / S.sqrt(2 - q),
        ]
        return b.pick(forms)()

    x, symbols = b.floating(x), S.symbols("p q")
    y, expression = b.partner(x, x.dtype), drawn(b.between(1, 3))
    if len(expression.free_symbols) < 2:
        raise Unfit

    def build(u, v):
        return sg.from_sympy(expression, p=bounded(u), q=bounded(v))

    result = b.apply(build, x, y, rounds=True)
    columns = evaluate([T.cast(bounded(v.variable), "float64") for v in (x, y)], b.arrays)
    points = (dict(zip(symbols, point, strict=True)) for point in islice(np.broadcast(*columns), 4))
    expected = [float(expression.evalf(subs=point)) for point in points]
    _require_value(b, lambda u, v: build(u, v).flatten()[:4], [x, y], expected, "a formula")
    return with_slope(b, result, x, y)


def _require_value(b, function, operands, expected, name):
    with observing(rounding := Rounding()):
        (found,) = evaluate([function(*(x.variable for x in operands))], b.arrays)
    assert found.shape == np.shape(expected), name
    rounding.compare(found, np.asarray(expected), name)


def front_end(b, x):
    """These share one place among the steps."""
    return b.pick([traced, traced, formula])(b, x)
