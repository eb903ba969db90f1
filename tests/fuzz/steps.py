"""The steps that a program is made of. Each takes the builder and a value, and gives a new value."""

import math
import operator
from contextlib import suppress
from functools import partial
from unittest import mock

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.ops import scalar, special
from symgraph.ops.elemwise import ROWS, Kind, MaskedCotangent
from tests.fuzz import derivatives, front_ends, rare, spellings, workloads
from tests.fuzz.values import FLOATS, INTEGERS, MAX_ELEMENTS, Unfit

MAX_STEPS = 60

# The incomplete functions' derivatives come in by differentiation. SciPy's routines do not run on a GPU.
_ROWS = [op for op in ROWS.values() if "incD" not in op.name and op not in special.ONLY_IN_SCIPY]
_SMOOTH = [
    op
    for op in _ROWS
    if op.kind is Kind.FLOAT
    and all(op.derivatives)
    and scalar.in_order not in op.derivatives
    and "Zero" not in op.name
]
# Near a zero of these, the error is small only in absolute terms.
_WITH_ZEROS = ("Digamma", "Gammaln", "Betaln", "Polygamma", "J0", "J1")
_KINKED = [scalar.Maximum, scalar.Minimum, scalar.Abs]
_ROUNDINGS = [scalar.Floor, scalar.Ceil, scalar.Trunc, scalar.Rint, scalar.RoundAway, scalar.Sign]
_DISCRETE = [op for op in ROWS.values() if op.kind in (Kind.TEST, Kind.BITS, Kind.SHIFT)] + _ROUNDINGS


def arithmetic(b, x):
    if b.one_in(4):
        k = b.pick([2, 0.5, -1, 1, 0, 3, *[0.1] * (x.is_float and not x.is_exact)])
        return b.apply(b.pick([lambda v: v * k, lambda v: k - v, lambda v: v + k, T.neg, T.sqr]), x)
    return b.apply(
        b.pick([T.mul, T.add, T.sub]), *b.pick([lambda *p: p, lambda *p: p[::-1]])(x, b.partner(x))
    )


def divide(b, x):
    """Quotients by arrays, constants and computed scalars, and the formulas that they are famous for."""
    x = b.floating(x)
    y = b.floating(b.partner(x))
    choices = [
        lambda u, v: u / v,
        lambda u, v: u / b.pick([3, 49, 0.1, 1024, 1e-30]),
        lambda u, v: 1 / u,
        lambda u, v: u / abs(u).max(),
        lambda u, v: u / abs(v).max(axis=-1, keepdims=True),
        lambda u, v: T.sqrt(abs(u)),
        lambda u, v: T.sqrt(u * u + v * v - 2 * u * v),
        lambda u, v: u * v - v * u,
    ]
    return b.apply(b.pick(choices), x, y)


def compare(b, x):
    """Comparisons, masks and counts on a computed value."""
    x = b.bitwise(x)
    test, y = b.pick([T.gt, T.le, operator.eq, operator.ne]), b.partner(x, bitwise=True)
    choices = [
        lambda u, v: T.switch(test(u, v), u, v),
        lambda u, v: u * test(u, v),
        lambda u, v: test(u, v).sum(),
        lambda u, v: T.set_subtensor(u[test(u, v)], 1),
        lambda u, v: u[test(u, v)],
        lambda u, v: T.flatnonzero(test(u, 0)),
    ]
    return b.apply(b.pick(choices), x, y)


def total(b, x):
    """Sums whose terms have factors that must not move out of them."""
    x, axis = b.floating(x), b.pick([None, *range(x.ndim)])
    if b.depth:
        raise Unfit
    if x.ndim in (1, 2) and b.one_in(4):
        return b.total(T.dot, x, b.operand((x.shape[-1], min(b.length(x.shape), 65)), x.dtype))
    if x.ndim and x.shape[0] and b.one_in(4):
        at = b.leaf(x.shape[:1], "int64", x.shape[0]).variable
        return b.total(lambda u, v: T.inc_subtensor(u[at], v), x, b.operand(x.shape, x.dtype))
    terms = b.apply(lambda u, v: u / abs(u).max() * v * 3, x, b.partner(x, x.dtype)) if b.one_in(2) else x
    b.total(lambda v: v.sum(axis), terms)
    return x


def smooth(b, x):
    op, x = b.pick([T.tanh, T.exp, "div", "pow", "div"] if b.one_in(2) else _SMOOTH), b.floating(x)
    if op in ("div", "pow"):
        y, k = b.floating(b.partner(x)), b.pick([2, -1, 0.5, 3, -2, 1.5])
        return b.apply(
            lambda u, v: u / (1 + v * v) if op == "div" else (1.5 + T.sin(u)) ** k, x, y, rounds=True
        )
    if op in (T.tanh, T.exp):
        return b.apply(T.tanh if op is T.tanh else lambda v: T.exp(-v * v), x, rounds=True)
    low, high = op.domain
    operands = [x, *(b.floating(b.partner(x)) for _ in op.derivatives[1:])]
    inside = lambda v: (low + high) / 2 + (high - low) / 2 * T.tanh(v)  # noqa: E731
    return b.apply(lambda *vs: op(*map(inside, vs)), *operands, rounds=True)


def kink(b, x):
    op = b.pick(_KINKED)
    return b.kinked(op, x, *(b.partner(x) for _ in op.derivatives[1:]))


def discrete(b, x):
    op = b.pick(_DISCRETE + [scalar.FloorDiv, scalar.Mod, scalar.Pow] * 2)
    needs_integers = op.kind in (Kind.BITS, Kind.SHIFT, Kind.ARITHMETIC)
    x = b.bitwise(x)
    x = b.apply(lambda v: T.cast(v, b.pick(INTEGERS)), x) if needs_integers and x.is_float else x
    others = [b.partner(x, x.dtype if needs_integers else None, bitwise=True) for _ in op.derivatives[1:]]
    return b.apply(lambda u, *vs: op(u, *(v & 7 if op is scalar.Pow else v for v in vs)), x, *others)


def anywhere(b, x):
    """Any scalar op, in or out of its domain. Adding 0 removes -0.0, whose sign a sum need not keep."""
    op, x = b.pick([op for op in _ROWS if op.name not in (*_WITH_ZEROS, "PowLog", "Switch")]), b.bitwise(x)
    others = [b.partner(x, bitwise=True) for _ in op.derivatives[1:]]
    return b.apply(lambda *vs: op(*(v + 0 for v in vs)), x, *others, is_final=True)


def bare_total(b, x):
    """A reduction of an op on leaves that nothing has moved into its domain, so its idle lanes hold zeros."""
    op = b.pick([scalar.Div, scalar.Div, scalar.Pow, scalar.Mul, scalar.Log] if b.one_in(2) else _SMOOTH)
    shape = b.pick([(), (b.between(2, 40),)]) + (b.between(2, 35),)
    leaves = [b.leaf(shape, b.float, within=op.domain) for _ in op.derivatives]
    kind, axis = b.pick([T.sum, T.sum, T.max, T.min, T.cumsum, T.logsumexp]), b.pick([-1, None])
    b.apply(lambda *vs: kind(op(*vs), axis), *leaves, is_final=True)
    return x


def cast(b, x):
    dtype = b.pick(FLOATS + INTEGERS + ["bool"] if x.is_bitwise else FLOATS)
    return b.apply(lambda v: T.cast(v, dtype), x)


def switch(b, x):
    other, test = b.partner(x), b.pick([lambda v: v > 0, lambda v: v, lambda v: T.eq(v, 1)])
    return b.apply(lambda c, u, v: T.switch(test(c), u, v), b.partner(x, bitwise=True), x, other)


def reduce(b, x):
    axes = b.pick([None, [axis for axis in range(x.ndim) if b.one_in(2)], *range(x.ndim), *range(x.ndim)])
    kind, keep = (
        b.pick([T.sum, T.sum, T.max, T.mean, T.min, T.argmax, T.argmin, T.any, T.all, T.prod]),
        b.one_in(2),
    )
    reduced = lambda v: kind(v, axes, keepdims=keep)  # noqa: E731
    if kind in (T.max, T.min):
        return b.kinked(reduced, x)
    if kind in (T.mean, T.prod):
        if not x.array.size or (kind is T.prod and x.array.size > 2000):
            raise Unfit
        function = reduced if kind is T.mean else lambda v: reduced(1 + T.tanh(v) / 64)
        return b.apply(function, b.floating(x), rounds=True)
    return b.apply(reduced, x if kind is T.sum else b.bitwise(x))


def normalise(b, x):
    axis, x = b.axis(x), b.floating(x)
    choices = [
        lambda v: T.nnet.softmax(v, axis),
        lambda v: T.log(T.nnet.softmax(v, axis)),
        lambda v: T.logsumexp(v, axis),
        lambda v: (v - v.mean(axis, keepdims=True)) / T.sqrt(1 + v.var(axis, keepdims=True)),
        lambda v: v / (1 + T.sum(v * v)),
        lambda v: T.norm(3 + T.sin(v), 2 + axis, axis),
        lambda v: T.linalg.norm(3 + T.sin(v), -1 - axis, axis),
        lambda v: T.log(1 - T.nnet.sigmoid(v / 16).copy()),
    ]
    if not x.array.size or np.abs(x.array[np.isfinite(x.array)]).max(initial=0) > 40:
        raise Unfit  # the oracle does not stabilise, and would take the log of 0
    return b.apply(b.pick(choices), x, rounds=True)


def pairwise(b, x):
    if x.ndim not in (1, 2):
        raise Unfit
    y = b.operand((b.length(x.shape), *x.shape[1:]), x.dtype)
    forms = [lambda u, v: u[:, None] - v[None]]
    if x.ndim == 2:
        forms += [lambda u, v: T.sqr(u[:, None] - v[None]).sum(axis=2), lambda u, v: u @ v.T]
    return b.apply(b.pick(forms[::-1]), x, y)


def product(b, x):
    if not x.ndim:
        raise Unfit
    batch = x.shape[:-2] if b.one_in(2) else ()
    columns = (
        () if b.one_in(5) and not batch else (min(b.length(x.shape[:-1]), b.length((*batch, x.shape[-1]))),)
    )
    if columns and b.one_in(3):
        y = b.operand((*batch, *columns, x.shape[-1]), x.dtype)
        return b.apply(lambda u, v: u @ T.swapaxes(v, v.ndim - 1, v.ndim - 2), x, y)
    return b.apply(lambda u, v: u @ v, x, b.operand((*batch, x.shape[-1], *columns), x.dtype))


def view(b, x):
    axis, order = b.axis(x), b.rng.permutation(x.ndim).tolist()
    others = [k for k in range(x.ndim) if k != axis]
    choices = [
        lambda v: v.transpose(order),
        lambda v: v.T,
        lambda v: T.expand_dims(v, axis),
        lambda v: v.flatten(axis + 1),
        lambda v: v.T.reshape(v.shape, ndim=v.ndim),
        lambda v: v.reshape([v.shape[k] for k in order]),
        lambda v: T.roll(v, b.between(-3, 3), axis),
        lambda v: T.repeat(v, b.between(0, 3), axis),
        lambda v: T.tile(v, [1 + (k == axis) for k in range(v.ndim)]),
        lambda v: T.pad(
            v,
            [(b.between(0, 2), 1) if k == axis else (0, 0) for k in range(v.ndim)],
            b.pick(["constant", "edge", "wrap"]),
        ),
        lambda v: T.broadcast_to(v, [b.length(x.shape), *(v.shape[k] for k in range(v.ndim))]),
        lambda v: T.diagonal(v, b.between(-2, 2), axis, b.pick(others or [axis])),
        lambda v: T.tril(v, b.between(-2, 2)),
        lambda v: v + T.cast(T.shape_padright(T.arange(v.shape[axis]) % 5, v.ndim - 1 - axis), v.dtype),
        lambda v: T.stack([v.shape[axis], v.size]),
        lambda v: T.kron(v, np.array([1, 0], v.dtype)),
        lambda v: v.mT[..., *T.triu_indices(v.shape[-1], b.between(-2, 2), v.shape[-2])] if v.ndim > 1 else v,
    ]
    return b.apply(b.pick(choices), x)


def join(b, x):
    axis = b.axis(x)
    shapes = [x.shape, (*x.shape[:axis], min(b.length(x.shape), 40), *x.shape[axis + 1 :])]
    pieces = [b.operand(b.pick(shapes), x.dtype) for _ in range(b.pick([1, 1, 2, 5]))]
    return b.apply(lambda *vs: T.concatenate(vs, axis), *pieces[:1], x, *pieces[1:])


def _key(b, x):
    """An index expression for `x`, whose parts may be variables."""
    key, common = [], b.shape(b.pick([1, 1, 2, 0]))
    if math.prod(common) * math.prod(sorted(max(n, 1) for n in x.shape)[1:]) > MAX_ELEMENTS:
        common = (3,)

    def bound():
        if b.one_in(2):
            return None
        return b.leaf((), "int64", 6).variable if b.one_in(3) else b.between(-6, 6)

    for length in x.shape[: b.axis(x) + 1]:
        kind = b.pick(["slice", "array", "all", "array", "number", "mask"])
        if kind == "array" and length:
            key.append(b.leaf(common, b.pick(["int64", "int32", "uint8", "int16"]), length).variable)
        elif kind == "number" and length:
            key.append(b.between(-length, length - 1))
        elif kind == "mask":
            key.append(b.operand((length,), "bool").variable)
        else:
            key.append(
                slice(bound(), bound(), b.pick([None, -1, 2, -2, 3])) if kind == "slice" else slice(None)
            )
    return tuple(key)


def index(b, x):
    key = _key(b, x)
    return b.apply(lambda v: v[key], x)


def scatter(b, x):
    key = _key(b, x)
    values = b.partner(b.apply(lambda v: v[key], x), x.dtype)
    write = b.pick([T.inc_subtensor, T.set_subtensor])
    return b.apply(lambda v, w: write(v[key], w), x, values)


def order(b, x):
    axis = b.axis(x)
    if b.one_in(2) and x.shape[axis] < 400:
        kinds = [T.cumsum, T.cumsum, T.cumlogsumexp] if x.dtype in FLOATS else [T.cumsum]
        return b.apply(lambda v: b.pick(kinds)(v, axis), x)
    k = min(b.pick([1, 2, 5]), x.shape[axis]) * b.pick([1, -1])
    kinds = [T.sort, T.argsort, lambda v, axis: T.topk(v, k, axis), _ranks]
    return b.apply(lambda v: b.pick(kinds)(v, axis), b.bitwise(x))


def _ranks(x, axis):
    return T.searchsorted(T.sort(x, None), x, "right" if axis else "left")


def convolve(b, x):
    if x.ndim != 4 or not x.is_float or x.array.size > 20_000:
        x = b.leaf(
            tuple(b.pick([1, 2, 5, 9, 17][: 5 if k < 2 else 4]) + 3 * (k > 1) for k in range(4)), b.float
        )
    stride = b.between(1, 2), b.between(1, 2)
    if b.one_in(3):
        mode, pad = b.pick(["max", "sum"]), (b.between(0, 1),) * 2
        window = b.between(2, 3), 2
        pooled = b.kinked(lambda v: T.signal.pool.pool_2d(v, window, True, stride, pad, mode), x)
        return differentiate(b, pooled) if b.one_in(2) else pooled
    groups = b.pick([g for g in (1, 1, 2) if x.shape[1] % g == 0])
    filters = b.operand(
        (groups * b.pick([1, 3, 6, 17]), x.shape[1] // groups, b.between(1, 3), b.between(1, 3)), x.dtype
    )
    options = {"border_mode": b.pick(["valid", "half", "full"]), "subsample": stride, "num_groups": groups}
    options |= {"filter_dilation": (1, b.between(1, 2)), "filter_flip": b.one_in(2)}
    return b.apply(lambda v, w: T.nnet.conv2d(v, w, **options), x, filters)


def random(b, x):
    if b.depth:
        raise Unfit
    streams = T.random.RandomStreams(b.between(0, 9))
    looping = [partial(streams.gamma, shape=0.7), streams.beta, streams.student_t, streams.negative_binomial]
    looping += [partial(streams.poisson, lam=1.5), partial(streams.binomial, n=3, p=0.2)]
    direct = [streams.uniform, streams.normal, streams.exponential, partial(streams.random_integers, high=2)]
    draw = b.pick(looping if b.one_in(4) else direct)
    return b.apply(lambda v: v * T.cast(draw(v.shape, ndim=v.ndim) < 0.5, v.dtype), x)


def factorise(b, x):
    """Linear algebra, on a matrix that is well conditioned whatever `x` holds."""
    if x.ndim != 2 or not 0 < x.shape[0] <= 40 or b.oddity is not None:
        raise Unfit
    L = T.linalg

    def solvers(a, v):
        stacked = T.sum(L.solve(T.stack([a, 2 * a, a.T, 3 * a]), v), axis=0)
        slopes = T.grad(T.sum(L.cholesky(a)) + L.det(a) + L.slogdet(a)[1], a)
        return stacked * L.det(a) + L.solve_triangular(L.cholesky(a), slopes @ v, lower=True)

    def decompositions(a, v):
        return L.qr(L.expm(a), "r") ** 2 @ L.lstsq(a, v)[0] * T.sum(L.eigvalsh(a))

    use = b.pick([solvers, decompositions])

    def factorised(v):
        gram = v @ v.T
        return use(T.eye(v.shape[0], dtype=v.dtype) + gram / (1 + T.linalg.trace(gram)), v)

    return b.apply(factorised, b.floating(x), rounds=True)


@sg.scalar_op(grad=lambda g, x, out: g / (1 + x * x) ** 1.5)
def _squashed(x):
    return x / math.sqrt(1 + x * x)


@sg.array_op(shape=lambda x: x.shape, grad=lambda g, x, out: _flipped(g))
def _flipped(x):
    return np.flip(x)


def call_out(b, x):
    """Ops that leave the generated code, or that can fail."""
    x = b.floating(x)
    choices = [
        _flipped,
        lambda v: T.fft.rfftn(v, axes=[b.axis(x)], norm="forward") if b.oddity is None else v,
        lambda v: sg.Assert("a size is negative")(v, T.sum(T.neq(v, 0)) >= 0),
        lambda v: sg.gradient.grad_clip(v, -1, 1),
        lambda v: sg.sparse.csr_from_dense(v) @ v.T if x.is_exact and x.ndim == 2 and x.shape[0] < 70 else v,
        _squashed,
    ]
    return b.apply(b.pick(choices), x, rounds=True)


def _by_matmul(z, w):
    """`z * w` as matmuls of 1 by 1, which copy the parts of a transform's interleaved result."""
    return (z[..., None, None] @ w[..., None, None])[..., 0, 0]


def through_complex(b, x):
    """Two values become the parts of a complex one, and a real function of that comes back."""
    x = b.floating(x)
    y, axis = b.floating(b.partner(x)), b.axis(x)
    if b.oddity is not None:  # which part becomes NaN is not promised
        raise Unfit
    middle = b.pick(
        [
            lambda z: z * z.conj() - z**3,
            lambda z: z / (2 + z * z),
            lambda z: T.sqrt(2 + z) * T.log(2 - z),
            lambda z: T.exp(z) + T.tanh(z) * T.arcsin(z / 2),
            lambda z: T.sinh(z) * T.cosh(z) + T.expm1(z) * T.log1p(z),
            lambda z: T.arctanh(z) + T.arccos(z) / 4 + (2 + z) ** (z / 2),
            lambda z: z * z.mean(axis, keepdims=True) + T.flip(z, axis),
            lambda z: _by_matmul(T.fft.ifft(T.fft.fft(z, axis=axis) * 1j, axis=axis), z),
            lambda z: _by_matmul(T.fft.fft(z, axis=axis, norm="forward"), z),
            lambda z: sg.scan(lambda w: T.sin(w * z), outputs_info=z, n_steps=3)[0][-1],
        ]
    )
    last = b.pick([T.real, T.imag, lambda z: abs(z) ** 2, lambda z: T.angle(z + 20)])
    return b.apply(lambda u, v: last(middle(T.complex(T.tanh(u), T.tanh(v)) / 2)), x, y, rounds=True)


def differentiate(b, x):
    x = b.floating(x)
    weights = b.operand(x.shape, x.dtype)
    sources = [y for y in derivatives.sources_of(b, x) if y is not x]
    source = b.pick(sources or [x])
    slope = lambda v, w, s: T.grad(T.sum(v * w), s, disconnected_inputs="ignore")  # noqa: E731
    result = b.apply(slope, x, weights, source, rounds=True)
    # Both modes run the same gradient graph, so check its masks here: they change only what is not finite.
    with mock.patch.object(MaskedCotangent, "masked", lambda g, value: MaskedCotangent(value, g.selected)):
        unmasked = b.evaluated(slope, [x, weights, source])[1]
    masked, finite = b.evaluated(slope, [x, weights, source])[1], np.isfinite(unmasked)
    # A mask may change an array's layout, and with it the order in which NumPy sums.
    rounding = 0 if b.is_wide else 64 * np.finfo(masked.dtype).eps * abs(unmasked[finite]).max(initial=0)
    assert (abs(masked[finite] - unmasked[finite]) <= rounding).all(), "a mask hides part of a gradient"
    return result


def _block(b, *starts):
    """A few steps from stand-ins for `starts`, ending in the first one's type, as a function."""
    outer, finals, b.values = b.values, b.finals, list(b.values)
    b.depth += 1
    try:
        stand_ins = [
            b.known(
                T.TensorType(x.dtype, shape=(None,) * x.ndim)(),
                x.array,
                not x.is_float,
                b.is_wide or not x.is_float,
            )
            for x in starts
        ]
        first = len(b.values)
        x = stand_ins[0] if len(starts) == 1 else b.apply(T.add, *stand_ins)
        for _ in range(b.between(1, 3)):
            with suppress(Unfit):
                x = b.pick(BITWISE_INNER_STEPS if b.is_wide else INNER_STEPS)(b, x)
        end = [y for y in [stand_ins[0], *b.values[first:]] if y.shape == starts[0].shape][-1]
        if end.is_float != starts[0].is_float:
            raise Unfit
    finally:
        b.values, b.finals, b.depth = outer, finals, b.depth - 1

    def block(*variables):
        result = sg.clone(end.variable, {x.variable: v for x, v in zip(stand_ins, variables, strict=True)})
        return T.cast(b.damped(result) if end.is_float else result, starts[0].dtype)

    return block


def branch(b, x):
    if b.depth > 1:
        raise Unfit
    taken, other = _block(b, x), b.pick([lambda v: v, _block(b, x)])
    condition = b.apply(lambda v: 2 * T.sum(v > 0) > v.size, b.bitwise(b.pick(b.values)))
    return b.apply(lambda c, v: sg.ifelse(c, taken(v), other(v)), condition, x, rounds=x.is_float)


def on_some_rows(b, x):
    """A block of steps on rows that the data choose, so that the block's sizes are set at run time."""
    if b.depth > 1 or not x.ndim:
        raise Unfit
    chosen = b.apply(lambda v: T.any(v > 0, list(range(1, v.ndim))), b.bitwise(x))
    key = b.pick([lambda m: m, lambda m: slice(m.sum()), lambda m: slice(m.sum() - 2, None, -1)])
    step = _block(b, b.apply(lambda v, m: v[key(m)], x, chosen))
    return b.apply(lambda v, m: T.set_subtensor(v[key(m)], step(v[key(m)])), x, chosen, rounds=x.is_float)


def loop(b, x):
    if b.depth > 1 or x.array.size > 20_000:
        raise Unfit
    has_items = x.ndim and x.shape[0] <= 33 and not b.one_in(3)
    run, state = (_over_items if has_items else _with_taps if b.one_in(3) else _counted)(b, x)
    last = b.one_in(3)
    return b.apply(lambda v, h: run(v, h)[0][-1] if last else run(v, h)[0], x, state, rounds=x.is_float)


def _over_items(b, x):
    state, backwards = b.operand(x.shape[1:], x.dtype), b.one_in(3)
    step = _block(b, state, b.apply(lambda v: v[0], x) if x.shape[0] else state)
    return lambda v, h: sg.scan(lambda item, h: step(h, item), v, h, go_backwards=backwards), state


def _with_taps(b, x):
    step, taps = _block(b, x, x), [-2, -1]
    return lambda v, h: sg.scan(step, outputs_info={"initial": T.stack([v, h]), "taps": taps}, n_steps=3), x


def _counted(b, x):
    count, step = b.leaf((), "uint8", 4, ("constant",) if b.depth else ("input", "shared")), _block(b, x)
    if b.one_in(2):
        return lambda v, n: sg.scan(lambda t, h, n: (step(h), sg.until(t >= n)), T.arange(5), v, n), count
    return lambda v, n: sg.scan(step, outputs_info=v, n_steps=n), count


def open_loop(b, x):
    """A while_loop of up to three steps. The data say how many, so under vmap the rows stop apart."""
    if b.depth > 1 or x.array.size > 20_000:
        raise Unfit
    step, count = _block(b, x), b.apply(lambda v: T.sum(v > 0) % 4, b.bitwise(b.pick(b.values)))

    def run(v, n):
        return sg.while_loop(lambda s: s[1] < n, lambda s: (step(s[0]), s[1] + 1), (v, 0))[0]

    return b.apply(run, x, count, rounds=x.is_float)


def own_gradient(b, x):
    """A block whose gradient is declared to be half the true one."""
    if b.depth > 1 or not x.is_float:
        raise Unfit
    block = _block(b, x)
    halved = sg.custom_gradient(block, lambda g, v, out: sg.Lop(block(v), v, g / 2, None, "ignore"))
    return b.apply(halved, x, rounds=True)


def mapped(b, x):
    """A block for each row, which may hold loops and branches."""
    if not (x.ndim and 0 < x.shape[0] <= 33):
        raise Unfit
    return b.apply(sg.vmap(_block(b, b.apply(lambda v: v[0], x))), x, rounds=x.is_float)


INNER_STEPS = [
    arithmetic,
    smooth,
    product,
    normalise,
    kink,
    switch,
    scatter,
    view,
    reduce,
    index,
    branch,
    loop,
    open_loop,
    own_gradient,
    on_some_rows,
]
STEPS = [
    *INNER_STEPS,
    *(differentiate, pairwise, reduce, arithmetic, differentiate, discrete, cast, join, pairwise, smooth),
    *(anywhere, order, convolve, random, arithmetic, product, factorise, call_out, compare, compare),
    *(through_complex, factorise, derivatives.jacobian, derivatives.derivative, bare_total, bare_total),
    *spellings.STEPS,
    *workloads.STEPS,
    mapped,
    front_ends.front_end,
    rare.rare,
    rare.rare,
]
BITWISE_INNER_STEPS = [
    arithmetic,
    divide,
    arithmetic,
    kink,
    compare,
    switch,
    view,
    index,
    scatter,
    branch,
    loop,
    open_loop,
    on_some_rows,
]
BITWISE_STEPS = [
    *BITWISE_INNER_STEPS,
    *(
        arithmetic,
        divide,
        compare,
        total,
        pairwise,
        total,
        reduce,
        discrete,
        cast,
        join,
        order,
        differentiate,
        workloads.halves,
    ),
]


def program(b, most_steps=MAX_STEPS):
    """The values to output, and each shared variable's next one. What they read is in the builder."""
    b.leaf(b.shape(b.pick([2, 2, 1, 3, 2, 4, 0])), b.dtype(), kinds=("input", "shared"))
    x, steps = b.values[-1], BITWISE_STEPS if b.is_wide else STEPS
    for _ in b.choices.for_steps(b.between(2, b.pick([10, 10, 25, most_steps]))):
        b.reseed()
        with suppress(Unfit), np.errstate(all="ignore"):
            x = b.pick(steps)(b, b.pick(b.values[::-1]) if b.one_in(5) else x)
    outputs = [x, *b.finals, *(b.pick(b.values[::-1]) for _ in range(b.between(0, 2)))]
    updates = {}
    for cell in [y for y in b.values if isinstance(y.variable, sg.SharedVariable) and not b.one_in(3)]:
        with suppress(Unfit), np.errstate(all="ignore"):
            updates[cell.variable] = b.apply(partial(T.cast, dtype=cell.dtype), _next_value(b, cell, x))
    return outputs, updates


def _next_value(b, cell, last):
    kind = b.pick(["descend", "other", "scatter", "mirror", "resize", "rows", "formula"])
    if kind == "formula":
        return rare.by_shared_formula(b, cell)
    if kind == "rows":
        return spellings.changed_rows(b, cell)
    if kind == "descend" and cell.is_float and b.is_wide:
        return b.apply(lambda w, g: w - 0.1 * g, cell, b.partner(cell, cell.dtype))
    if kind == "descend" and cell.is_float and last.is_float:
        slope = lambda w, v: w - 0.25 * T.grad(T.sum(T.sin(v)), w, disconnected_inputs="ignore")  # noqa: E731
        return b.apply(slope, cell, last, rounds=True)
    if kind == "scatter":
        return scatter(b, cell)
    if kind == "mirror" and cell.ndim:
        return b.apply(lambda w: w + (w.T if cell.shape == cell.shape[::-1] else w[::-1]), cell)
    fitting = [y for y in b.values if y.ndim == cell.ndim and (y.is_bitwise or cell.is_float)]
    return b.pick([y for y in fitting[::-1] if kind == "resize" or y.shape == cell.shape])
