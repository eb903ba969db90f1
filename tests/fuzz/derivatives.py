"""Steps that take whole matrices of derivatives, or that alter a gradient."""

from functools import partial

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.graph.evaluation import evaluate, observing
from symgraph.graph.traversal import toposort
from tests.fuzz.rounding import Rounding
from tests.fuzz.spellings import with_slope
from tests.fuzz.values import Unfit


def sources_of(b, x):
    """The floats that `x` is computed from, and `x` itself."""
    ancestors = set(toposort([x.variable]))
    return [y for y in b.values if y.variable in ancestors and y.is_float]


def _small_source(b, x, most):
    sources = [y for y in sources_of(b, x) if y.array.size <= most]
    if not (x.is_float and sources) or x.array.size > 300:
        raise Unfit
    return b.pick(sources)


def jacobian(b, x):
    source = _small_source(b, x, 300)
    return b.apply(partial(T.jacobian, disconnected_inputs="ignore"), x, source, rounds=True)


def hessian(b, x):
    source = _small_source(b, x, 40)
    return b.apply(_curvature, x, source, rounds=True)


def _curvature(v, source, sparse=False):
    return T.hessian(T.sum(T.sin(v)), source, sparse=sparse, disconnected_inputs="ignore")


def sparse_derivative(b, x):
    """Both modes use the same pattern, so it is checked here: the matrix must equal the dense one."""
    source = _small_source(b, x, 130)
    slopes = partial(T.jacobian, mode=b.pick(["auto", "forward", "reverse"]), disconnected_inputs="ignore")
    derivative = b.pick([slopes, slopes, _curvature])
    dense = b.evaluated(derivative, [x, source])[0]
    sparse = derivative(x.variable, source.variable, sparse=True).toarray()
    with observing(rounding := Rounding()):
        expected, found = evaluate([dense, sparse], b.arrays)
    found, kept = found.reshape(expected.shape), np.isfinite(expected)
    if rounding.multiplies_non_finite and not kept.all():
        kept &= ~np.isnan(found)  # a matmul spreads a NaN to the entries that share a pass
    rounding.compare(found[kept], expected[kept], "a sparse derivative")
    return b.apply(lambda: sparse, rounds=True)


def altered_gradient(b, x):
    """`Print` is given no attributes to print, but still leaves the generated code."""
    x = b.floating(x)
    scaled = partial(sg.gradient.grad_scale, multiplier=b.pick([0.5, -2, 0]))
    alter = b.pick([scaled, scaled, sg.gradient.disconnected_grad, sg.Print(attrs=())])
    return with_slope(b, b.apply(lambda v: alter(T.sin(v)) * v, x, rounds=True), x)


def checkpointed(b, x):
    x = b.floating(x)
    if not (x.ndim and 0 < x.shape[0] <= 33) or x.array.size > 20_000:
        raise Unfit
    state, every = b.operand(x.shape[1:], x.dtype), b.pick([1, 2, 3, 10])

    def run(v, h):
        return sg.scan_checkpoints(lambda item, h: T.tanh(item + h / 2), v, h, save_every_N=every)[0]

    return with_slope(b, b.apply(run, x, state, rounds=True), x, state)


def truncated(b, x):
    """The gradient must equal that of the unrolled loop, in which the first steps give constants."""
    x = b.floating(x)
    if not (x.ndim and 0 < x.shape[0] <= 9) or x.array.size > 20_000:
        raise Unfit
    state, kept, backwards = b.operand(x.shape[1:], x.dtype), b.pick([1, 2, 3, 20]), b.one_in(3)
    mixes = x.ndim > 1 and x.shape[-1] <= 65 and b.oddity is None and b.one_in(2)
    weights = b.operand(x.shape[-1:] * 2 if mixes else x.shape[1:], x.dtype)
    read, count = b.pick([slice(None), -1, slice(None, None, 2)]), x.shape[0]

    def step(item, h, w):
        return T.tanh(T.sin(item) + (T.dot(h, w) / x.shape[-1] if mixes else h * T.cos(w)) / 2)

    def looped(v, h, w):
        return sg.scan(step, v, h, w, truncate_gradient=kept, go_backwards=backwards)[0]

    def unrolled(v, h, w):
        history = []
        for t in range(count):
            h = step(v[~t if backwards else t], h, w)
            history.append(h := sg.gradient.disconnected_grad(h) if t < count - kept else h)
        return T.stack(history)

    source = b.pick(operands := [x, state, weights])

    def slope(run, *variables):
        return T.grad(T.sum(T.sin(run(*variables)[read])), source.variable, disconnected_inputs="ignore")

    _require_equal(b, partial(slope, looped), partial(slope, unrolled), operands, "a truncated gradient")
    return b.apply(partial(slope, looped), *operands, rounds=True)


def _require_equal(b, function, reference, operands, name):
    with observing(rounding := Rounding()):
        found, expected = evaluate([b.evaluated(f, operands)[0] for f in (function, reference)], b.arrays)
    rounding.compare(found[np.isfinite(expected)], expected[np.isfinite(expected)], name)


def derivative(b, x):
    """These share one place among the steps."""
    steps = [sparse_derivative, sparse_derivative, hessian, altered_gradient, checkpointed, truncated]
    return b.pick(steps)(b, x)
