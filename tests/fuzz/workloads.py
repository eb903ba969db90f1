"""Steps in the shapes of real programs, which reach passes that chance seldom does."""

import math

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from tests.fuzz.spellings import matrix, with_slope
from tests.fuzz.values import MAX_ELEMENTS, Unfit, Value


def bounded(v):
    """Between -1 and 1, whatever the new lengths of a later call bring."""
    return T.tanh(T.switch(T.isfinite(v), v, 0))


def tied(b, shape, x, dtype=None):
    """A new leaf. Half depend on `x` too, so that the steps before this one stay in the program."""
    leaf = b.leaf(shape, dtype or b.float)
    if b.one_in(2):
        return leaf
    shifted = lambda u, v: u + T.cast(T.tanh(bounded(v).sum() / 1024), u.dtype)  # noqa: E731
    return b.apply(shifted, leaf, b.floating(x), rounds=True)


def convolution(b, x):
    """Sizes that suit Winograd's algorithm, planes or depthwise stages."""
    kind = b.pick(["Winograd", "Winograd", "planar", "depthwise"])
    rank, groups = (2, b.pick([1, 1, 2])) if kind == "Winograd" else (b.pick([2, 1, 2, 3]), b.pick([1, 2, 3]))
    channels, outputs = (b.pick([2, 5, 16, 17] if kind == "Winograd" else [1, 2, 3, 7]) for _ in range(2))
    if kind == "depthwise":
        groups, channels, outputs = b.pick([2, 8, 17]), 1, 1
    window = [b.pick([3, 3, 3, 2, 1, 5 if rank < 3 else 2]) for _ in range(rank)]
    lengths = [n + b.pick([0, 1, 2, 5]) for n in window[:-1]] + [b.pick([5, 8, 9, 17, 33])]
    dtype = "float32" if kind == "Winograd" else b.float
    image = tied(b, (b.pick([1, 2, 5]), groups * channels, *lengths), x, dtype)
    filters = b.leaf((groups * outputs, channels, *window), dtype)
    options = {"border_mode": b.pick(["valid", "half", "full", "same"]), "num_groups": groups}
    options |= {"subsample": b.pick([1, 1, 1, 2]), "filter_flip": b.one_in(2)}
    convolve = [T.nnet.conv1d, T.nnet.conv2d, T.nnet.conv3d][rank - 1]
    after = b.pick([lambda v: v, lambda v: T.tanh(v / 8)])
    y = b.apply(lambda v, w: after(convolve(v, w, **options)), image, filters, rounds=True)
    return with_slope(b, y, image, filters)


def attention(b, x):
    """Scores that are streamed, a head at a time."""
    batch, time = b.pick([(2,), (2, 3), (1, 2)]), b.pick([17, 33, 40])
    q = tied(b, (*batch, time, b.pick([2, 3, 4])), x)
    k, v = (b.operand(q.shape, q.dtype) for _ in range(2))
    if max(np.abs(y.array[np.isfinite(y.array)]).max(initial=0) for y in (q, k)) > 4:
        raise Unfit  # the exponential would magnify the scores' rounding
    mask = b.leaf((time, time), "bool").variable if b.one_in(4) else None
    y = b.apply(lambda *qkv: T.nnet.attention(*qkv, mask, b.one_in(2)), q, k, v, rounds=True)
    return with_slope(b, y, q, k, v)


def stencil(b, x):
    """Neighbours along each axis, with every kind of border."""
    x = matrix(b, x)
    forms = [
        lambda v: T.roll(v, 1, 0) + T.roll(v, -1, 0) + T.roll(v, 2, 1) + T.roll(v, -1, 1) - 4 * v,
        lambda v: (p := T.pad(v, 1, b.pick(["constant", "edge"])))[2:, 1:-1] - p[1:-1, :-2] + p[:-2, 2:],
        lambda v: T.set_subtensor(v[1:-1, 1:-1], v[:-2, 1:-1] + v[1:-1, 2:] - v[2:, :-2]),
        lambda v: T.inc_subtensor(v[:, 1:], T.diff(v, axis=1)) + T.concatenate([v[1:], v[:1]]),
    ]
    form = b.pick(forms)
    if b.one_in(3):
        steps = lambda v: sg.scan(lambda h: form(h) / 8, outputs_info=v, n_steps=3)[0][-1]  # noqa: E731
        return with_slope(b, b.apply(steps, x, rounds=True), x)
    return with_slope(b, b.apply(lambda v: form(form(v) / 4) if b.one_in(3) else form(v), x), x)


def recurrence(b, x):
    """Gates that are the blocks of one product, with weights that every step reads."""
    n, batch = b.pick([3, 8, 17]), b.pick([1, 5, 33])
    items = tied(b, (b.pick([1, 3, 5]), batch, n), x)
    w = b.leaf((b.pick([1, 2]) * n, 3 * n), items.dtype)

    def run(xs, weights):
        size = xs.shape[2] if b.one_in(2) else n

        def step(item, h):
            z = (T.concatenate([item, h], 1) if w.shape[0] > n else item + h) @ weights / 32
            keep, show = T.nnet.sigmoid(z[:, :size]), T.nnet.sigmoid(z[:, size : 2 * size])
            return keep * h + show * T.tanh(z[:, 2 * size :])

        return sg.scan(step, xs, T.zeros_like(xs[0]))[0][b.pick([-1, slice(None)])]

    return with_slope(b, b.apply(run, items, w, rounds=True), items, w)


def kernel_sums(b, x):
    """Totals over all pairs of points, as in t-SNE, a mixture or a kernel method."""
    points = tied(b, (b.pick([17, 40, 65, 130]), b.pick([1, 2, 3, 9, 17])), x)
    others = b.pick([points, b.leaf((b.pick([3, 5, 33]), points.shape[1]), points.dtype)])
    forms = [
        lambda d: (q := 1 / (1 + d)).sum(1) / q.mean(),
        lambda d: T.logsumexp(-d / 8, b.between(0, 1)),
        lambda d: T.exp(-d / 8) @ T.sin(d[0]),
        lambda d: T.nnet.softmax(-d / 8).var(0),
        lambda d: T.sqrt(1 + d).mean(0),
    ]
    form = b.pick(forms)
    y = b.apply(lambda p, q: form(T.sqr(p[:, None] - q[None]).sum(2)), points, others, rounds=True)
    return with_slope(b, y, points, others)


def lookups(b, x):
    """A table of pairs, and a row that only two branches read."""
    table = tied(b, (b.pick([5, 40]), 2), x)
    rows, row = (b.leaf(shape, "int64", table.shape[0]) for shape in ((b.pick([9, 65]),), ()))
    forms = [
        lambda t, i, k: t[i, 0] - 2 * t[i, 1],
        lambda t, i, k: sg.ifelse(k > 0, item := t[k], t[0]) + sg.ifelse(k < 3, 2 * item, t[-1]),
    ]
    return with_slope(b, b.apply(b.pick(forms), table, rows, row), table)


def products(b, x):
    """A triangle by a matrix, or a long stack of small matrices."""
    shape = b.pick([(33, 33), (2, 40, 40), (65, 65), (65, 5, 5), (130, 3, 7)])
    left = tied(b, shape, x)
    right = b.leaf((*shape[:-2], shape[-1], b.pick([5, 9, 33])), left.dtype)
    corner, offset = b.pick([T.tril, T.triu]), b.between(-1, 1)
    y = b.apply(lambda u, v: corner(u, offset) @ v, left, right, rounds=True)
    return with_slope(b, y, left, right)


def halves(b, x):
    """Ops on float16 that all systems round alike. A gradient would round what is not bitwise."""
    x = b.bitwise(b.floating(x))
    y = b.leaf(x.shape, "float16")
    b.values.remove(y)  # the other steps do not take this dtype
    y.is_exact = False
    forms = [
        lambda u, v: u * v - u,
        lambda u, v: u / (1 + v * v) + T.sqrt(abs(v)),
        lambda u, v: T.switch(u > v, u, -v).T,
        lambda u, v: T.stack([u, v])[::-1],
        lambda u, v: (T.sgn(u) * T.round(v)).sum(b.axis(x)),
        lambda u, v: T.sgn(u).T @ T.round(v),
    ]
    form = b.pick(forms)
    stack = math.prod(map(max, x.shape[:-2], x.shape[::-1]))
    if form is forms[-1] and x.ndim > 1 and stack * x.shape[1] * x.shape[-1] > 2 * MAX_ELEMENTS:
        raise Unfit  # before the oracle tries to store the product
    narrow = lambda u, v: sg.gradient.zero_grad(form(T.cast(u, "float16"), v))  # noqa: E731
    if b.one_in(3) and not (b.is_wide or b.depth):
        b.finals.append(Value(*b.evaluated(narrow, [x, y])[:2], is_exact=False))
    return b.apply(lambda u, v: T.cast(narrow(u, v), x.dtype), x, y)


def equation(b, x):
    """Each is so tame that its solver's error is below that of rounding."""
    if not x.ndim or b.oddity is not None:
        raise Unfit
    p = b.apply(lambda v: bounded(v.flatten()[:3]), b.floating(x), rounds=True)
    forms = [
        lambda v: sg.root(lambda z: z - 2 - T.tanh(v + z[::-1]) / 4, T.ones_like(v)),
        lambda v: sg.fixed_point(lambda z: 2 + T.sin(v * z[::-1]) / 64, T.ones_like(v)),
        lambda v: sg.odeint(lambda z, t: T.sin(v - z) / 256, v, np.array([0, 0.5, 1]), max_step=1),
    ]
    return with_slope(b, b.apply(b.pick(forms), p, rounds=True), p)


def spectrum(b, x):
    """Transforms of any length, which may pad or cut their axis."""
    x, axis, n = b.floating(x), b.axis(x), b.pick([None, None, 6, 7, 16, 60])
    if b.oddity is not None or x.shape[axis] > 301:
        raise Unfit
    F = T.fft
    forms = [
        lambda v: F.irfftn(F.rfftn(v, n and [n], [axis]) / 2, n and [n], [axis]),
        lambda v: F.rfftn(v, norm="forward"),
        lambda v: F.ifft(F.fft(F.as_complex(v), n, axis, "ortho") ** 2 / 64, axis=axis),
    ]
    return with_slope(b, b.apply(b.pick(forms), x, rounds=True), x)


def decompose(b, x):
    """Factors of a stack of matrices, whose singular values are well apart whatever the data."""
    if b.oddity is not None:
        raise Unfit
    side, L = b.pick([2, 3, 5, 9, 17]), T.linalg
    noise = tied(b, (*b.pick([(), (2,), (9,)]), side, side), x)
    forms = [
        lambda a: (e := L.eigh(a + a.mT))[1] * T.sqrt(e[0])[..., None, :] @ e[1].mT,
        lambda a: (f := L.svd(a, b.one_in(2)))[0] @ f[2] + f[1][..., None],
        lambda a: L.qr(a)[0] ** 2,
        lambda a: L.inv(a) + L.slogdet(a)[1][..., None, None],
        lambda a: L.cho_solve((L.cholesky(a + a.mT), True), a),
        lambda a: L.solve_triangular(a, a.mT, b.between(0, 1), b.one_in(2), b.one_in(2)),
    ]
    steps = np.diag(np.arange(1, side + 1, dtype=noise.dtype))
    y = b.apply(lambda v: b.pick(forms)(steps + bounded(v) / (4 * side)), noise, rounds=True)
    return with_slope(b, y, noise)


def workload(b, x):
    """These take long to compile, so they share one place among the steps."""
    common = [convolution, convolution, attention, recurrence, kernel_sums, products, decompose]
    return b.pick([*common, *common, spectrum, equation])(b, x)


STEPS = [workload, workload, stencil, lookups, halves]
