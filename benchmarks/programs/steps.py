"""The training steps: forward, gradient and update. They are float32 unless named otherwise."""

from itertools import pairwise

import numpy as np

from benchmarks.workload import DIVIDE, EXP, LOG, TANH, Workload, gaussian, labels, rng


def _layers(widths, dtype="float32"):
    shapes = dict(enumerate(pairwise(widths)))
    weights = {f"w{k}": gaussian(shape[0] ** -0.5, *shape, dtype=dtype) for k, shape in shapes.items()}
    return weights | {f"b{k}": gaussian(0.1, shape[1], dtype=dtype) for k, shape in shapes.items()}


def _through(layers, x, activation):
    for k in range(len(layers) // 2):
        x = (activation(x) if k else x) @ layers[f"w{k}"] + layers[f"b{k}"]
    return x


def _dense_operations(widths, batch):
    """Three products a layer, but two for the first; then Adam."""
    weights = [a * b for a, b in pairwise(widths)]
    return batch * (3 * sum(weights) - weights[0]) + sum(weights) * (6 + 2 * DIVIDE)


def xor():
    x = np.array(list(np.ndindex(2, 2)), "float32")

    def loss(ops, x, y, **layers):
        return ((ops.tanh(_through(layers, x, ops.tanh)) - y) ** 2).sum()

    data = {"x": x, "y": x.sum(axis=1, keepdims=True) % 2}
    return Workload(loss, _dense_operations([2, 3, 1], 4), _layers([2, 3, 1]), data)


def _classifier(widths, activation, batch=128, dtype="float32"):
    def loss(ops, x, y, **layers):
        return ops.cross_entropy(_through(layers, x, getattr(ops, activation)), y) / batch

    data = {"x": gaussian(1, batch, widths[0], dtype=dtype), "y": labels(widths[-1], batch, dtype=dtype)}
    return Workload(loss, _dense_operations(widths, batch), _layers(widths, dtype), data)


def mlp_small():
    return _classifier([784, 20, 10], "sigmoid")


def mlp_wide():
    return _classifier([784, 512, 512, 10], "relu")


def tsne(n=2500):
    def loss(ops, points, P, others):
        norms = (points * points).sum(axis=1, keepdims=True)
        k = others / (1 + norms + norms.T - 2 * (points @ points.T))
        return (P * ops.log((P + 1e-12) / (k / k.sum() + 1e-12))).sum()

    others = 1 - np.eye(n, dtype="float32")
    affinity = rng.random((n, n)).astype("float32") ** 8 * others
    P = (affinity + affinity.T) / (2 * affinity.sum())
    operations = n * n * (20 + 3 * DIVIDE + LOG)
    return Workload(
        loss, operations, {"points": gaussian(1, n, 2)}, fixed={"P": P, "others": others}, rate=100
    )


def kernel(n=4000):
    def loss(ops, centres, weights, x, y):
        similarity = ops.exp(-((x[:, None] - centres[None]) ** 2).sum(axis=2))
        return (((similarity * weights).sum(axis=1) - y) ** 2).sum() / n

    parameters = {"centres": gaussian(1, n, 3), "weights": gaussian(0.01, n)}
    data = {"x": gaussian(1, n, 3), "y": gaussian(1, n)}
    return Workload(loss, n * n * (13 + EXP), parameters, data, rate=1e-3)


def layer_norm(rows=2048, width=1024):
    def loss(ops, x, gain, bias, upstream):
        h = ops.layer_norm(x, gain, bias, width)
        return (upstream * h * (1 + ops.tanh(0.8 * (h + 0.045 * h * h * h)))).sum() / width

    parameters = {"x": gaussian(1, rows, width), "gain": gaussian(1, width), "bias": gaussian(1, width)}
    data = {"upstream": gaussian(1, rows, width)}
    return Workload(loss, rows * width * (28 + TANH), parameters, data, rate=1e-3)


def gru(length=64, batch=32, letters=64, width=128):
    def loss(ops, W, U, b, readout, x, y, start):
        states = ops.gru(x, start, W, U, b, width).reshape((-1, width))
        return ops.cross_entropy(states @ readout, y) / (length * batch)

    shapes = {
        "W": (letters, 3 * width),
        "U": (width, 3 * width),
        "b": (3 * width,),
        "readout": (width, letters),
    }
    data = {"x": labels(letters, length, batch), "y": labels(letters, length * batch)}
    parameters = {name: gaussian(0.1, *shape) for name, shape in shapes.items()}
    operations = length * batch * width * (9 * letters + 9 * width + 3 * TANH + 20)
    return Workload(
        loss, operations, parameters, data | {"start": np.zeros((batch, width), "float32")}, loops=True
    )


def lenet(batch=64):
    def loss(ops, first, second, x, y, **layers):
        for filters in (first, second):
            x = ops.max_pool(ops.relu(ops.correlate(x, filters)))
        return ops.cross_entropy(_through(layers, x.reshape((batch, -1)), ops.relu), y) / batch

    filters = {"first": gaussian(0.1, 32, 1, 5, 5), "second": gaussian(0.03, 64, 32, 5, 5)}
    data = {"x": gaussian(1, batch, 1, 28, 28), "y": labels(10, batch)}
    operations = batch * (2 * 24 * 24 * 32 * 25 + 3 * 8 * 8 * 64 * 32 * 25 + 3 * 1024 * 256)
    return Workload(loss, operations, filters | _layers([1024, 256, 10]), data)


def odd_mlp_float64():
    return _classifier([333, 257, 101, 7], "tanh", batch=97, dtype="float64")


def mmd_float64(n=1501, m=1203, d=17):
    """Moves a cloud of points towards another, under a Matern kernel."""

    def loss(ops, points, target):
        def mean_kernel(a, b):
            squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1)[None] - 2 * (a @ b.T)
            r = ops.sqrt(squares + 1e-3) * 0.3
            return ((1 + r) * ops.exp(-r)).mean()

        return mean_kernel(points, points) - 2 * mean_kernel(points, target)

    operations = n * n * 3 * d + n * m * 2 * d + n * (n + m) * (10 + 2 * EXP + 4 * DIVIDE)
    points, target = gaussian(1, n, d, dtype="float64"), gaussian(2, m, d, dtype="float64")
    return Workload(loss, operations, {"points": points}, {"target": target}, rate=10)


def mixture(n=20_000, components=24, d=10):
    def loss(ops, means, log_scales, logits, x):
        z = (x[:, None] - means[None]) * ops.exp(-log_scales)[None]
        joint = logits - ops.logsumexp(logits) - log_scales.sum(axis=1) - 0.5 * (z * z).sum(axis=2)
        return -ops.logsumexp(joint).mean()

    parameters = {"means": gaussian(1, components, d), "log_scales": gaussian(0.1, components, d)}
    parameters["logits"] = gaussian(1, components)
    return Workload(loss, n * components * (7 * d + EXP + 4), parameters, {"x": gaussian(1, n, d)})


def attention(batch=8, length=512, width=64):
    def loss(ops, query, key, value, x, y):
        return ((ops.attention(x @ query, x @ key, x @ value, width) - y) ** 2).mean()

    parameters = {name: gaussian(width**-0.5, width, width) for name in ("query", "key", "value")}
    data = {name: gaussian(1, batch, length, width) for name in "xy"}
    return Workload(
        loss, batch * length * (6 * width * (length + width) + length * (EXP + 6)), parameters, data
    )


def small_rnn(length=1000, batch=4, width=16):
    def loss(ops, W, U, x, y, start):
        return ((ops.scan(lambda item, h: [ops.tanh(item @ W + h @ U)], x, start) - y) ** 2).mean()

    data = {"x": gaussian(1, length, batch, 3), "y": gaussian(1, length, batch, width)}
    data["start"] = np.zeros((batch, width), "float32")
    parameters = {"W": gaussian(0.5, 3, width), "U": gaussian(0.15, width, width)}
    return Workload(loss, length * batch * width * (3 * width + 12 + TANH), parameters, data, loops=True)


def log_density_float64(n=50_000, d=25, groups=300):
    """A logistic regression with an effect for each group."""

    def loss(ops, slopes, effects, log_spread, x, group, y):
        logits = x @ slopes + effects[group] * ops.exp(log_spread)
        prior = (slopes**2).sum() + (effects**2).sum() + log_spread**2
        return (ops.softplus(logits) - y * logits).sum() + 0.5 * prior

    parameters = {
        "slopes": gaussian(0.1, d, dtype="float64"),
        "effects": gaussian(1, groups, dtype="float64"),
    }
    parameters["log_spread"] = np.array(-1.0)
    data = {"x": gaussian(1, n, d, dtype="float64"), "group": rng.randint(groups, size=n, dtype="int32")}
    data["y"] = rng.randint(2, size=n).astype("float64")
    return Workload(loss, n * (2 * d + 2 * (EXP + LOG + DIVIDE)), parameters, fixed=data, rate=1e-6)


def embedding(words=100_000, width=100, batch=1024, samples=6):
    """Skip-gram with negative sampling."""

    def loss(ops, centres, contexts, word, others, signs):
        scores = (ops.rows(centres, word)[:, None] * ops.rows(contexts, others)).sum(axis=2)
        return ops.softplus(signs * scores).sum()

    data = {"word": rng.randint(words, size=batch, dtype="int32")}
    data["others"] = rng.randint(words, size=(batch, samples), dtype="int32")
    data["signs"] = np.array([-1] + [1] * (samples - 1), "float32")
    parameters = {name: gaussian(0.1, words, width) for name in ("centres", "contexts")}
    visited = batch * (1 + samples) * width
    return Workload(loss, 4 * visited, parameters, data, rate=0.05, momentum=0, touched_bytes=8 * visited)
