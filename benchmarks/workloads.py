"""The training steps: forward, gradient and update, in float32.

A loss is written once, against the few operations that every system in `systems` provides.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

_rng = np.random.default_rng(0)


@dataclass
class Workload:
    loss: Callable  # (operations, **arrays by name) -> scalar
    parameters: dict
    batch: dict = field(default_factory=dict)  # passed on every call
    fixed: dict = field(default_factory=dict)  # held by the system
    rate: float | None = None  # of gradient descent with momentum; None means Adam

    @property
    def slots(self):
        return 1 if self.rate else 2

    def update(self, ops, value, gradient, slots):
        """The next value of a parameter, then of each of its slots."""
        if self.rate:
            velocity = 0.5 * slots[0] - self.rate * gradient
            return [value + velocity, velocity]
        mean = 0.9 * slots[0] + 0.1 * gradient
        square = 0.999 * slots[1] + 0.001 * gradient * gradient
        return [value - 1e-3 * mean / (ops.sqrt(square) + 1e-6), mean, square]


def _gaussian(scale, *shape):
    return scale * _rng.standard_normal(shape, "float32")


def _labels(classes, *shape):
    return (_rng.integers(classes, size=shape)[..., None] == np.arange(classes)).astype("float32")


def _layers(widths):
    weights = {f"w{k}": _gaussian(widths[k] ** -0.5, *widths[k : k + 2]) for k in range(len(widths) - 1)}
    return weights | {f"b{k}": _gaussian(0.1, width) for k, width in enumerate(widths[1:])}


def _through(layers, x, activation):
    for k in range(len(layers) // 2):
        x = (activation(x) if k else x) @ layers[f"w{k}"] + layers[f"b{k}"]
    return x


def _cross_entropy(ops, logits, y, count):
    return -(y * ops.log(ops.softmax(logits))).sum() / count


def xor():
    x = np.array(list(np.ndindex(2, 2)), "float32")

    def loss(ops, x, y, **layers):
        return ((ops.tanh(_through(layers, x, ops.tanh)) - y) ** 2).sum()

    return Workload(loss, _layers([2, 3, 1]), {"x": x, "y": x.sum(axis=1, keepdims=True) % 2})


def _classifier(widths, activation):
    def loss(ops, x, y, **layers):
        return _cross_entropy(ops, _through(layers, x, getattr(ops, activation)), y, 128)

    return Workload(loss, _layers(widths), {"x": _gaussian(1, 128, widths[0]), "y": _labels(10, 128)})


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
    affinity = _rng.random((n, n), "float32") ** 8 * others
    P = (affinity + affinity.T) / (2 * affinity.sum())
    return Workload(loss, {"points": _gaussian(1, n, 2)}, fixed={"P": P, "others": others}, rate=100)


def kernel(n=4000):
    def loss(ops, centres, weights, x, y):
        similarity = ops.exp(-((x[:, None] - centres[None]) ** 2).sum(axis=2))
        return (((similarity * weights).sum(axis=1) - y) ** 2).sum() / n

    parameters = {"centres": _gaussian(1, n, 3), "weights": _gaussian(0.01, n)}
    return Workload(loss, parameters, {"x": _gaussian(1, n, 3), "y": _gaussian(1, n)}, rate=1e-3)


def layer_norm(rows=2048, width=1024):
    def loss(ops, x, gain, bias, upstream):
        centred = x - x.sum(axis=1, keepdims=True) / width
        h = centred / ops.sqrt((centred * centred).sum(axis=1, keepdims=True) / width + 1e-5) * gain + bias
        return (upstream * h * (1 + ops.tanh(0.8 * (h + 0.045 * h * h * h)))).sum() / width

    parameters = {"x": _gaussian(1, rows, width), "gain": _gaussian(1, width), "bias": _gaussian(1, width)}
    return Workload(loss, parameters, {"upstream": _gaussian(1, rows, width)}, rate=1e-3)


def gru(length=64, batch=32, letters=64, width=128):
    def loss(ops, W, U, b, readout, x, y, start):
        def cell(letter, h):
            fed, recalled = letter @ W + b, h @ U
            part = [slice(k * width, (k + 1) * width) for k in range(3)]
            keep, reset = (ops.sigmoid(fed[:, gate] + recalled[:, gate]) for gate in part[:2])
            return keep * h + (1 - keep) * ops.tanh(fed[:, part[2]] + reset * recalled[:, part[2]])

        states = ops.scan(cell, x, start).reshape((-1, width))
        return _cross_entropy(ops, states @ readout, y, length * batch)

    shapes = {
        "W": (letters, 3 * width),
        "U": (width, 3 * width),
        "b": (3 * width,),
        "readout": (width, letters),
    }
    data = {"x": _labels(letters, length, batch), "y": _labels(letters, length * batch)}
    parameters = {name: _gaussian(0.1, *shape) for name, shape in shapes.items()}
    return Workload(loss, parameters, data | {"start": np.zeros((batch, width), "float32")})


def lenet(batch=64):
    def loss(ops, first, second, x, y, **layers):
        for filters in (first, second):
            x = ops.max_pool(ops.relu(ops.correlate(x, filters)))
        return _cross_entropy(ops, _through(layers, x.reshape((batch, -1)), ops.relu), y, batch)

    filters = {"first": _gaussian(0.1, 32, 1, 5, 5), "second": _gaussian(0.03, 64, 32, 5, 5)}
    data = {"x": _gaussian(1, batch, 1, 28, 28), "y": _labels(10, batch)}
    return Workload(loss, filters | _layers([1024, 256, 10]), data)


WORKLOADS = {f.__name__: f for f in (xor, mlp_small, mlp_wide, tsne, kernel, layer_norm, gru, lenet)}
