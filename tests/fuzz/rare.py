"""Steps for the ops that few programs use."""

import numpy as np
from scipy import sparse

import symgraph as sg
import symgraph.tensor as T
from symgraph.distributed import all_reduce
from symgraph.ops.cumulative import CumMax
from symgraph.tensor.outlining import outlined
from tests.fuzz.spellings import with_slope
from tests.fuzz.values import Unfit
from tests.fuzz.workloads import bounded, tied

communicator = None  # of one rank. Only the long search sets it, so that pytest does not start MPI.


def complex_matrices(b, x):
    """They are near a multiple of the identity, whatever the data."""
    side, L = b.pick([1, 2, 3, 5, 9]), T.linalg
    real = tied(b, (*b.pick([(), (2,), (9,)]), side, side), x)
    imaginary = b.operand(real.shape, real.dtype)
    forms = [
        L.inv,
        L.det,
        lambda a: (found := L.slogdet(a))[0] * found[1],
        lambda a: L.solve(a, a.mT),
        lambda a: a @ a.conj().mT,
        lambda a: T.cumsum(a, -1) + T.prod(T.exp(a / 8), -1, keepdims=True),
        lambda a: T.cumprod(T.exp(a / 8), -2),
    ]
    form, part = b.pick(forms), b.pick([T.real, T.imag])

    def run(u, v):
        return part(form(T.eye(side, dtype=u.dtype) + T.complex(bounded(u), bounded(v)) / (4 * side)))

    return with_slope(b, b.apply(run, real, imaginary, rounds=True), real, imaginary)


def oblong_matrices(b, x):
    """Their singular values are well apart, whatever the data."""
    shape, L = b.pick([(3, 2), (2, 5), (9, 4), (4, 17), (33, 9)]), T.linalg
    noise = tied(b, shape, x)
    forms = [
        L.pinv,
        lambda a: (f := L.svd(a, False))[0] @ f[2],
        lambda a: L.svd(a, compute_uv=False),
        lambda a: L.lstsq(a, T.sin(a[:, 0]))[0],
        lambda a: L.qr(a)[1] ** 2,
    ]
    form, steps = b.pick(forms), (np.eye(*shape) * np.arange(1, shape[1] + 1)).astype(noise.dtype)
    y = b.apply(lambda v: form(steps + bounded(v) / (4 * max(shape))), noise, rounds=True)
    return with_slope(b, y, noise)


def long_spectrum(b, x):
    """Too long for a matmul: with small factors, or with a prime one that needs Bluestein's algorithm."""
    signal, F = tied(b, (b.pick([1, 3, 9]), n := b.pick([256, 257, 360, 514, 1031])), x), T.fft
    forms = [
        lambda v: F.irfftn(F.rfftn(v, axes=[1]) / 2, [n], [1]),
        lambda v: F.rfftn(v, axes=[1], norm="forward"),
        lambda v: T.imag(F.ifft(F.fft(v, norm="ortho", pairs=False) ** 2 / 64)),
    ]
    return with_slope(b, b.apply(b.pick(forms), signal, rounds=True), signal)


def sparse_system(b, x):
    right = tied(b, (n := b.pick([3, 17, 65]), *b.pick([(), (2,)])), x)
    bands = sparse.diags_array([1.0, 4.0, -2.0], offsets=[-1, 0, 2], shape=(n, n)).astype(right.dtype)
    return with_slope(b, b.apply(lambda v: sg.sparse.solve(bands.tocsr(), v), right, rounds=True), right)


def stable_form(b, x):
    x = b.floating(x)
    forms = [
        lambda v: T.log(T.erfc(v)),
        lambda v: T.log(0.5 * (1 + T.erf(v))),
        lambda v: T.log(1 - T.exp(v - 2)),
        lambda v: T.log(T.nnet.sigmoid(v) * T.nnet.sigmoid(-2 * v)),
        lambda v: T.log(T.exp(v) / T.exp(v).sum(b.axis(x), keepdims=True)),
    ]
    return with_slope(b, b.apply(lambda v: b.pick(forms)(bounded(v)), x, rounds=True), x)


def running_maximum(b, x):
    x, axis = b.bitwise(b.floating(x)), b.axis(x)
    return with_slope(b, b.apply(lambda v: CumMax(axis)(v), x), x)


def over_one_rank(b, x):
    y = b.pick(b.values)
    if "bool" in (x.dtype, y.dtype):
        raise Unfit
    return b.apply(lambda u, v: all_reduce([u, v], communicator)[0] if communicator else +u, x, y)


def rare(b, x):
    """These share two places among the steps."""
    any_numbers, finite = [running_maximum, over_one_rank], [stable_form, sparse_system]
    finite += [complex_matrices, oblong_matrices, long_spectrum]
    return b.pick(any_numbers + finite * (b.oddity is None))(b, x)


def by_shared_formula(b, cell):
    """The next value of a weight, after two steps of a formula that is compiled once, as an optimiser's."""
    if not cell.is_float or b.is_wide:
        raise Unfit
    forms = [
        lambda rate, w, g: [w - rate * g / T.sqrt(1 + g * g), 0.9 * g + 0.1 * T.sin(w)],
        lambda rate, w, g: [(1 - rate * rate) * w - rate * T.clip(g, -1, 1), g - T.tanh(w)],
        lambda rate, w, g: [w - rate * g / T.sqrt(1 + T.mean(g * g)), T.maximum(g, abs(w))],
    ]
    formula, rate = outlined(b.pick(forms)), b.leaf((), cell.dtype)

    def two_steps(rate, w, g):
        return sum(formula(rate, *formula(rate, w, g)))

    return b.apply(two_steps, rate, cell, b.operand(cell.shape, cell.dtype), rounds=True)
