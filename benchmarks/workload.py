"""What a workload is. A loss is written once, against operations that each system fills with its own."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

rng = np.random.RandomState()  # seeded before each workload is made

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
    trains: bool = True  # otherwise a call takes the parameters, and returns the loss and its gradient
    loops: bool = False  # it has a recurrence, which torch.compile would unroll and compile for minutes
    is_tiny: bool = False  # its arrays are so small that CasADi's scalar expressions suit it

    @property
    def dtype(self):
        return next(iter(self.parameters.values())).dtype.name

    @property
    def slots(self):
        if not self.trains:
            return 0
        return 2 if self.rate is None else int(self.momentum > 0)

    @property
    def least_bytes(self):
        """Each array is read once, and the state or the gradient is written once."""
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


def gradient_of(loss, operations, parameters, data, **others):
    return Workload(loss, operations, parameters, data, trains=False, **others)


_LIKE_NUMPY = (
    *("exp", "log", "log1p", "tanh", "sqrt", "sin", "cos", "abs", "where", "cumsum", "roll"),
    *("stack", "concatenate", "einsum", "zeros_like", "diag", "sum"),
)


class Operations:
    """A system passes its primitives, and may replace a composite with a routine of its own.

    In `scan(cell, sequence, *state)` and `fold`, `cell(item, *state)` gives a list of the next state.
    `scan` returns the history of the first part of the state, and `fold` the last value of every part.
    `repeat(cell, count, *state)` is a fold with no sequence.
    """

    def __init__(self, module, **others):
        vars(self).update({name: getattr(module, name, None) for name in _LIKE_NUMPY} | others)

    def cross_entropy(self, logits, y):
        return -(y * self.log(self.softmax(logits))).sum()

    def layer_norm(self, x, gain, bias, width):
        centred = x - x.sum(axis=-1, keepdims=True) / width
        return (
            centred / self.sqrt((centred * centred).sum(axis=-1, keepdims=True) / width + 1e-5) * gain + bias
        )

    def gru(self, x, start, W, U, b, width):
        def cell(letter, h):
            fed, recalled = letter @ W + b, h @ U
            part = [slice(k * width, (k + 1) * width) for k in range(3)]
            reset, keep = (self.sigmoid(fed[:, gate] + recalled[:, gate]) for gate in part[:2])
            return [keep * h + (1 - keep) * self.tanh(fed[:, part[2]] + reset * recalled[:, part[2]])]

        return self.scan(cell, x, start)

    def lstm(self, x, start, W, U, width):
        def cell(item, h, memory):
            both = item @ W + h @ U
            write, keep, new, show = (both[:, k * width : (k + 1) * width] for k in range(4))
            memory = self.sigmoid(keep) * memory + self.sigmoid(write) * self.tanh(new)
            return [self.sigmoid(show) * self.tanh(memory), memory]

        return self.scan(cell, x, start, start)

    def batch_norm(self, x):
        centred = x - x.mean(axis=(0, 2, 3), keepdims=True)
        return centred / self.sqrt((centred**2).mean(axis=(0, 2, 3), keepdims=True) + 1e-5)

    def gelu(self, x):
        return x / 2 * (1 + self.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))

    def attention(self, q, k, v, width, mask=None):
        scores = q @ k.mT * width**-0.5
        return self.softmax(scores if mask is None else scores + mask) @ v

    def rows(self, table, positions):
        return table[positions]


def gaussian(scale, *shape, dtype="float32"):
    return np.asarray(scale * rng.standard_normal(shape), dtype)


def doubles(scale, *shape):
    return gaussian(scale, *shape, dtype="float64")


def labels(classes, *shape, dtype="float32"):
    return (rng.randint(classes, size=shape)[..., None] == np.arange(classes)).astype(dtype)
