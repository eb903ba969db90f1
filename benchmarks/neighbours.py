"""Programs one step apart should cost about the same.

    python -m benchmarks.neighbours [FAMILY ...]

A family of sizes compares the time for a unit of work at each size with that at the next. A family of
spellings computes one thing in several ways. It checks that they agree, and compares the slowest with the
fastest. Most compute a cost and its gradient.
"""

import functools
import itertools
import statistics
import sys
import timeit

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from benchmarks.measure import duration

TARGET = 2
SIZES, SPELLINGS = {}, {}
_ROUNDS, _SAMPLE_SECONDS = 5, 0.006


def floats(*shape, dtype="float32", seed=0):
    """A shared variable. The same arguments give the same values, so that spellings can be compared."""
    return sg.shared(np.random.default_rng([seed, *shape]).normal(0, 0.25, shape).astype(dtype))


def several(count, *shape, dtype="float32"):
    return [floats(*shape, dtype=dtype, seed=seed) for seed in range(count)]


def labels(count, classes):
    return sg.shared(np.random.default_rng(count).integers(classes, size=count))


def with_gradient(value, *wrt):
    """The function of a cost that depends on every element of `value`, and of its gradient."""
    cost = T.sum(value * value) if value.ndim else value
    return sg.function([], [cost, *T.grad(cost, list(wrt))])


def over_sizes(*sizes):
    """Registers a builder, which takes a size and gives a function and its amount of work."""
    return lambda build: SIZES.setdefault(build.__name__, (build, sizes))


def spelled(**forms):
    """Registers a builder, which takes one of these forms and gives a function."""
    return lambda build: SPELLINGS.setdefault(build.__name__, (build, forms))


# Sizes. The work has a constant term for what an item costs whatever its width.


@over_sizes(4, 8, 9, 16, 17, 32)
def point_dimensions(d):
    points = floats(1500, d)
    squares = T.sum(T.sqr(points[:, None] - points), axis=-1)
    return with_gradient(T.exp(-squares).sum(), points), d + 8


@over_sizes(16, 31, 32, 33, 64)
def recurrent_batch(rows):
    inputs, first, entering, recurrent = floats(40, rows, 64), floats(rows, 128), *_recurrent_weights(64, 128)
    states, _ = sg.scan(lambda x, h: T.tanh(x @ entering + h @ recurrent), inputs, first)
    return with_gradient(states.sum(), entering, recurrent), rows


def _recurrent_weights(inputs, units):
    return floats(inputs, units), sg.shared(floats(units, units).get_value() / 8)


@over_sizes(2, 3, 4, 5, 8, 9, 16, 17)
def stacked_matrices(side):
    a, b = several(2, 3000, side, side, dtype="float64")
    return with_gradient(a @ b, a, b), side**2 * (side + 8)


@over_sizes(3, 4, 5, 8, 9, 16, 17, 33)
def softmax_classes(classes):
    data, weights = floats(16_000, 32), floats(32, classes)
    return with_gradient(T.logsumexp(data @ weights, -1).sum(), weights), classes + 8


@over_sizes(1, 2, 4, 5, 8, 9, 17)
def filter_count(count):
    images, filters = floats(16, 8, 40, 40), floats(count, 8, 3, 3)
    return with_gradient(T.nnet.conv2d(images, filters), images, filters), count + 8


# Updates of a few rows of a table


def _descent(form, cost=lambda table, rows: T.sum(table[rows] ** 2)):
    table = floats(60_000, 64)
    step = sg.function([], updates=form(table, T.grad(cost(table, labels(1000, 60_000)), table)))
    step()
    return step, [table.get_value()]


@spelled(
    plain=lambda w, g: {w: w - 0.1 * g},
    clipped=lambda w, g: {w: w - 0.1 * T.clip(g, -9, 9)},
    squashed=lambda w, g: {w: w - 100 * T.tanh(g / 1000)},
    if_finite=lambda w, g: {w: w - 0.1 * T.switch(T.isnan(g), 0, g)},
)
def row_update(form):
    return _descent(form)


def _by_norm(norm):
    return lambda w, g: {w: w - 0.1 * g / T.maximum(1, norm(g) / 1000)}


@spelled(
    global_squares=_by_norm(lambda g: T.sqrt(T.sum(g**2))),
    global_norm=_by_norm(T.linalg.norm),
    each_row=_by_norm(lambda g: T.sqrt(T.sum(g**2, axis=1, keepdims=True))),
)
def clipped_by_norm(form):
    return _descent(form)


@spelled(
    one_lookup=lambda w, rows: T.sum(1.5 * w[rows] ** 2),
    with_a_penalty=lambda w, rows: T.sum(w[rows] ** 2) + 0.5 * T.sum(w[rows] * w[rows]),
    in_halves=lambda w, rows: 1.5 * (T.sum(w[rows[:500]] ** 2) + T.sum(w[rows[500:]] ** 2)),
)
def row_penalty(form):
    return _descent(lambda w, g: {w: w - 0.1 * T.clip(g, -1, 1)}, form)


# Elementwise work and totals


@spelled(
    product=lambda x: x * x,
    number=lambda x: x**2,
    vector=lambda x: x ** np.array([2.0]),
    filled=lambda x: x ** T.full_like(x, 2),
    scaled_ones=lambda x: x ** (2 * T.ones_like(x)),
)
def square(form):
    x = floats(20_000, dtype="float64")
    return with_gradient(form(x + 1).sum(), x)


@spelled(
    by_hand=lambda x, c: c[0] + c[1] * x + c[2] * x**2 + c[3] * x**3,
    powers=lambda x, c: (x[:, None] ** np.arange(4)) @ c,
    by_arange=lambda x, c: T.sum(c * x[:, None] ** T.arange(4), axis=1),
)
def polynomial(form):
    x, coefficients = floats(20_000, dtype="float64"), floats(4, dtype="float64")
    return with_gradient(form(x, coefficients), coefficients)


@spelled(
    switch=lambda x: T.switch(x > 0, x * x, 0).sum(),
    times_mask=lambda x: T.sum(x * x * (x > 0)),
    mask=lambda x: T.sum(x[x > 0] ** 2),
    positions=lambda x: T.sum(x[T.flatnonzero(x > 0)] ** 2),
    inner_product=lambda x: x[x > 0] @ x[x > 0],
)
def masked_sum(form):
    x = floats(4000, dtype="float64")
    return with_gradient(form(x), x)


@spelled(
    switch=lambda x, y: T.switch(y > 0, (x - y) ** 2, 0).sum() / T.sum(y > 0),
    mask=lambda x, y: T.mean((x[y > 0] - y[y > 0]) ** 2),
    mask_last=lambda x, y: ((x - y) ** 2)[y > 0].mean(),
    nonzero=lambda x, y: ((x - y) ** 2)[T.nonzero(y > 0)].mean(),
)
def masked_mean(form):
    x, y = several(2, 200, 150, dtype="float64")
    return with_gradient(form(x, y), x)


@spelled(
    switch=lambda x: T.switch(x > 0, 2 * x, x),
    assigned=lambda x: T.set_subtensor(x[x > 0], 2 * x[x > 0]),
    incremented=lambda x: T.inc_subtensor(x[x > 0], x[x > 0]),
)
def masked_write(form):
    return sg.function([], [form(floats(30_000))])


@spelled(
    squares=lambda x: T.sum(x**2),
    inner_product=lambda x: x @ x,
    einsum=lambda x: T.einsum("i,i", x, x),
    norm=lambda x: T.linalg.norm(x) ** 2,
    absolute=lambda x: T.sum(abs(x) ** 2),
)
def sum_of_squares(form):
    x = floats(50_000)
    return with_gradient(form(x), x)


@spelled(
    broadcast=lambda x, v: x * v,
    tile=lambda x, v: x * T.tile(v, (400, 1)),
    repeat=lambda x, v: x * T.repeat(v[None], 400, axis=0),
    outer_with_ones=lambda x, v: x * T.outer(T.ones(400, "float32"), v),
    diagonal=lambda x, v: x @ T.diag(v),
    scaled_eye=lambda x, v: x @ (T.eye(300, dtype="float32") * v),
)
def scaled_columns(form):
    x, v = floats(400, 300), floats(300)
    return with_gradient(form(x, v), x)


@spelled(
    sum=lambda x: x.sum(1),
    ones=lambda x: x @ T.ones(300, "float32"),
    einsum=lambda x: T.einsum("ij->i", x),
    last_prefix=lambda x: T.cumsum(x, axis=1)[:, -1],
)
def row_sums(form):
    x = floats(400, 300)
    return with_gradient(form(x), x)


@spelled(
    slices=lambda x: x[1:] - x[:-1],
    arange=lambda x: x[T.arange(1, 50_000)] - x[T.arange(49_999)],
    constants=lambda x: x[np.arange(1, 50_000)] - x[np.arange(49_999)],
)
def differences(form):
    x = floats(50_000)
    return with_gradient(form(x), x)


@spelled(
    whole=lambda x: T.tanh(x),
    stacked_loop=lambda x: T.stack([T.tanh(x[row]) for row in range(8)]),
    filled_in_a_loop=lambda x: functools.reduce(
        lambda y, k: T.set_subtensor(y[k], T.tanh(x[k])), range(8), x
    ),
    joined_halves=lambda x: T.concatenate([T.tanh(x[:4]), T.tanh(x[4:])]),
)
def python_loop(form):
    x = floats(8, 10_000)
    return with_gradient(form(x), x)


@spelled(
    piece=lambda xs: T.tanh(xs[2]),
    stack_then_index=lambda xs: T.stack([T.tanh(x) for x in xs])[2],
    join_then_slice=lambda xs: T.concatenate([T.tanh(x) for x in xs])[40_000:60_000],
)
def one_piece(form):
    pieces = several(6, 20_000)
    return with_gradient(form(pieces), pieces[2])


# Products


@spelled(
    matmul=lambda a, b: a @ b,
    summed=lambda a, b: T.sum(a[:, :, None] * b, axis=1),
    summed_last=lambda a, b: T.sum(a[:, None] * b.T, axis=-1),
    outer_products=lambda a, b: T.sum(a.T[:, :, None] * b[:, None], axis=0),
    einsum=lambda a, b: T.einsum("ik,kj->ij", a, b),
    transposed=lambda a, b: (b.T @ a.T).T,
    through_eye=lambda a, b: a @ T.eye(240, dtype="float32") @ b,
)
def product(form):
    a, b = several(2, 240, 240)
    return with_gradient(T.tanh(form(a, b)).sum(), a, b)


@spelled(
    right=lambda x, h, w, u: x @ w + h @ u,
    left=lambda x, h, w, u: w.T @ x + u.T @ h,
    joined=lambda x, h, w, u: T.concatenate([x, h]) @ T.concatenate([w, u]),
    joined_left=lambda x, h, w, u: T.concatenate([u, w]).T @ T.concatenate([h, x]),
)
def recurrent_product(form):
    inputs, first, weights = floats(400, 256), floats(128), _recurrent_weights(256, 128)
    states, _ = sg.scan(lambda x, h: T.tanh(form(x, h, *weights)), inputs, first)
    return with_gradient(states.sum(), *weights)


_CHAINS = {
    "right_first": lambda a, b, v: a @ (b @ v),
    "left_first": lambda a, b, v: a @ b @ v,
    "transposed": lambda a, b, v: v @ (a @ b).T,
    "scaled": lambda a, b, v: (a @ b / 3) @ (3 * v),
    "einsum": lambda a, b, v: T.einsum("ij,jk,k->i", a, b, v),
}


@spelled(**_CHAINS)
def chain(form):
    a, b, v = *several(2, 480, 480), floats(480)
    return with_gradient(form(a, b, v), v)


@spelled(**_CHAINS)
def chain_in_its_matrices(form):
    a, b, v = *several(2, 480, 480), floats(480)
    return with_gradient(form(a, b, v), a, b)


@spelled(thin_first=lambda x, u, v: (x @ u) @ v, weights_first=lambda x, u, v: x @ (u @ v))
def low_rank(form):
    x, u, v = floats(128, 600), floats(600, 8), floats(8, 600)
    return with_gradient(form(x, u, v), u, v)


@spelled(
    projected=lambda u, v, x: u * (v @ x),
    outer_product=lambda u, v, x: T.outer(u, v) @ x,
)
def rank_one(form):
    u, v, x = several(3, 20_000)
    return with_gradient(form(u, v, x), x)


@spelled(
    elementwise=lambda a, b: T.sum(a * b.T),
    trace=lambda a, b: T.trace(a @ b),
    einsum=lambda a, b: T.einsum("ij,ji", a, b),
)
def trace_of_product(form):
    a, b = several(2, 300, 300)
    return with_gradient(form(a, b), a, b)


@spelled(
    row_sums=lambda a, b: T.sum(a * b, axis=1),
    diagonal=lambda a, b: T.diag(a @ b.T),
    einsum=lambda a, b: T.einsum("ik,ik->i", a, b),
)
def diagonal_of_product(form):
    a, b = several(2, 1000, 64)
    return with_gradient(form(a, b), a, b)


@spelled(
    products=lambda x, a: x @ a @ x,
    weighted=lambda x, a: T.sum(a * T.outer(x, x)),
    trace=lambda x, a: T.trace(a @ T.outer(x, x)),
    einsum=lambda x, a: T.einsum("i,ij,j", x, a, x),
)
def quadratic_form(form):
    x, a = floats(400), floats(400, 400)
    return with_gradient(form(x, a), x)


@spelled(
    row_sums=lambda x, a: T.sum(x @ a * x, axis=1),
    diagonal=lambda x, a: T.diag(x @ a @ x.T),
    einsum=lambda x, a: T.einsum("ni,ij,nj->n", x, a, x),
)
def mahalanobis(form):
    x, a = floats(2000, 32), floats(32, 32)
    return with_gradient(form(x, a), x)


@spelled(keys_first=lambda q, k, v: q @ (k.mT @ v), scores_first=lambda q, k, v: q @ k.mT @ v)
def linear_attention(form):
    operands = several(3, 4, 1000, 16)
    return with_gradient(form(*operands), *operands)


@spelled(
    sums_first=lambda a, b: a.sum(0) @ b,
    product_first=lambda a, b: (a @ b).sum(0),
)
def sum_of_product(form):
    a, b = several(2, 400, 400)
    return with_gradient(form(a, b), a, b)


def _layers(x, w):
    return T.tanh(T.tanh(x @ w) @ w)


@spelled(
    slice_first=lambda x, w: _layers(x[:200], w),
    slice_last=lambda x, w: _layers(x, w)[:200],
    index_last=lambda x, w: _layers(x, w)[np.arange(200)],
)
def rows_of_a_net(form):
    x, w = floats(8000, 96), floats(96, 96)
    return with_gradient(form(x, w), w)


@spelled(solve=T.linalg.solve, inverse=lambda a, b: T.linalg.inv(a) @ b)
def linear_system(form):
    a, b = floats(200, 200, dtype="float64"), floats(200, dtype="float64")
    return with_gradient(form(a + 8 * T.eye(200), b), a, b)


@spelled(
    index=lambda w, i: w[i],
    take=lambda w, i: T.take(w, i, axis=0),
    one_hot=lambda w, i: T.one_hot(i, 800, "float32") @ w,
    compared=lambda w, i: T.cast(T.eq(i[:, None], T.arange(800)), "float32") @ w,
    rows_of_eye=lambda w, i: T.eye(800, dtype="float32")[i] @ w,
)
def lookup(form):
    table, weights = floats(800, 32), floats(4000, 32)
    return with_gradient(T.sum(form(table, labels(4000, 800)) * weights) ** 2, table)


@spelled(
    scatter=lambda x, i: T.inc_subtensor(T.zeros((500, 32), "float32")[i], x),
    one_hot=lambda x, i: T.one_hot(i, 500, "float32").T @ x,
)
def group_sums(form):
    x = floats(4000, 32)
    return with_gradient(form(x, labels(4000, 500)), x)


# Orders


@spelled(
    max=lambda x: x.max(1),
    top=lambda x: T.topk(x, 1)[:, 0],
    at_argmax=lambda x: x[T.arange(200), x.argmax(1)],
    last_sorted=lambda x: T.sort(x)[:, -1],
)
def largest(form):
    x = floats(200, 4000)
    return with_gradient(form(x), x)


@spelled(
    top=lambda x: T.topk(x, -5),
    sorted=lambda x: T.sort(x)[:, :5],
    ordered=lambda x: T.take_along_axis(x, T.argsort(x)[:, :5]),
    negated=lambda x: -T.sort(-x)[:, ::-1][:, :5],
)
def smallest_five(form):
    x = floats(100, 4000)
    return with_gradient(form(x), x)


@spelled(fresh=[], after_a_prompt=[[3, 1, 4, 1, 5, 9]])
def next_token(prompts):
    table, tokens = floats(16_000, 256), T.lvector()
    h = table[tokens]
    for down, up in zip(several(8, 256, 16), several(8, 16, 256), strict=True):
        h = h + T.tanh(h @ down / 8) @ up
    scores = sg.function([tokens], [table @ (h / h.std(-1, keepdims=True))[-1]])
    for prompt in prompts:
        scores(prompt)
    return lambda: scores([7])


def times_of(functions):
    """The median time of each. They take turns, so that a drift in the machine's speed affects all alike."""
    timers = [timeit.Timer(f) for f in functions]
    counts = [max(1, int(_SAMPLE_SECONDS / min(timer.repeat(2, 1)))) for timer in timers]
    rounds = [[timer.timeit(n) / n for timer, n in zip(timers, counts, strict=True)] for _ in range(_ROUNDS)]
    return [statistics.median(column) for column in zip(*rounds, strict=True)]


def compare_sizes(build, sizes):
    functions, work = zip(*map(build, sizes), strict=True)
    times = times_of(functions)
    costs = [seconds / amount for seconds, amount in zip(times, work, strict=True)]
    return dict(zip(sizes, times, strict=True)), max(max(a / b, b / a) for a, b in itertools.pairwise(costs))


def compare_spellings(build, forms):
    """A builder gives a function, or for an update, a function and the state after its first call."""
    built = [build(form) for form in forms.values()]
    functions, results = zip(*(x if isinstance(x, tuple) else (x, x()) for x in built), strict=True)
    for name, result in zip(forms, results, strict=True):
        for ours, first in zip(result, results[0], strict=True):
            np.testing.assert_allclose(ours, first, atol=2e-4 * np.abs(first).max(), err_msg=name)
    times = times_of(functions)
    return dict(zip(forms, times, strict=True)), max(times) / min(times)


def main(names):
    if unknown := [name for name in names if name not in SIZES | SPELLINGS]:
        sys.exit(f"there is no family {unknown[0]}; choose from {', '.join(SIZES | SPELLINGS)}")
    print(f"| family | worst ratio | target {TARGET} | times |\n|---|---|---|---|")
    ratios = {}
    for name in names or [*SIZES, *SPELLINGS]:
        times, ratios[name] = (
            compare_sizes(*SIZES[name]) if name in SIZES else compare_spellings(*SPELLINGS[name])
        )
        shown = ", ".join(f"{member}: {duration(seconds)}" for member, seconds in times.items())
        verdict = "met" if ratios[name] <= TARGET else "MISSED"
        print(f"| {name} | {ratios[name]:.1f} | {verdict} | {shown} |", flush=True)
    worst = max(ratios, key=ratios.get)
    met = sum(ratio <= TARGET for ratio in ratios.values())
    print(f"\n{met} of {len(ratios)} are within {TARGET}x. The worst is {worst}, at {ratios[worst]:.1f}x.")


if __name__ == "__main__":
    main(sys.argv[1:])
