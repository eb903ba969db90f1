"""What a training step is. A loss is written once, against the few operations that every system provides."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

rng = np.random.default_rng(0)

# The least number of vector instructions that these take, for counting a workload's operations.
DIVIDE, EXP, LOG, TANH = 4, 10, 14, 16


@dataclass
class Workload:
    loss: Callable  # (operations, **arrays by name) -> scalar
    operations: float  # multiply-adds, or their like, that the step cannot do without
    parameters: dict
    batch: dict = field(default_factory=dict)  # passed on every call
    fixed: dict = field(default_factory=dict)  # held by the system
    rate: float | None = None  # of gradient descent; None means Adam
    momentum: float = 0.5
    touched_bytes: int | None = None  # where a step need not visit every array

    @property
    def dtype(self):
        return next(iter(self.parameters.values())).dtype.name

    @property
    def slots(self):
        return 2 if self.rate is None else int(self.momentum > 0)

    @property
    def least_bytes(self):
        """Each array is read once, and the state is also written once."""
        data = sum(x.nbytes for x in (self.batch | self.fixed).values())
        return self.touched_bytes or data + 2 * (1 + self.slots) * sum(
            x.nbytes for x in self.parameters.values()
        )

    def update(self, ops, value, gradient, slots):
        """The next value of a parameter, then of each of its slots."""
        if not slots:
            return [value - self.rate * gradient]
        if self.rate:
            velocity = self.momentum * slots[0] - self.rate * gradient
            return [value + velocity, velocity]
        mean = 0.9 * slots[0] + 0.1 * gradient
        square = 0.999 * slots[1] + 0.001 * gradient * gradient
        return [value - 1e-3 * mean / (ops.sqrt(square) + 1e-6), mean, square]


class Operations:
    """A system passes its primitives, and may replace a composite with a routine of its own."""

    def __init__(self, module, **others):
        vars(self).update({name: getattr(module, name) for name in ("exp", "log", "tanh", "sqrt")} | others)

    def cross_entropy(self, logits, y):
        return -(y * self.log(self.softmax(logits))).sum()

    def layer_norm(self, x, gain, bias, width):
        centred = x - x.sum(axis=1, keepdims=True) / width
        return (
            centred / self.sqrt((centred * centred).sum(axis=1, keepdims=True) / width + 1e-5) * gain + bias
        )

    def gru(self, x, start, W, U, b, width):
        def cell(letter, h):
            fed, recalled = letter @ W + b, h @ U
            part = [slice(k * width, (k + 1) * width) for k in range(3)]
            reset, keep = (self.sigmoid(fed[:, gate] + recalled[:, gate]) for gate in part[:2])
            return keep * h + (1 - keep) * self.tanh(fed[:, part[2]] + reset * recalled[:, part[2]])

        return self.scan(cell, x, start)

    def attention(self, q, k, v, width):
        return self.softmax(q @ self.swap_last(k) * width**-0.5) @ v

    def rows(self, table, positions):
        return table[positions]


def gaussian(scale, *shape, dtype="float32"):
    return scale * rng.standard_normal(shape, dtype)


def labels(classes, *shape, dtype="float32"):
    return (rng.integers(classes, size=shape)[..., None] == np.arange(classes)).astype(dtype)
