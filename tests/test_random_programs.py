"""Seeded random programs, with their gradients and updates, against the NumPy oracle."""

import os

import numpy as np
import pytest

import symgraph as sg
import symgraph.tensor as T
from tests.helpers import assert_same, like

SIZES = [[1, 2, 3], [2, 3, 5, 9, 17], [4, 16, 33, 70], [20, 130, 300, 420]]


class Generator:
    """Tracks each value's axes by name, so that every step it picks is valid."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.sizes = {
            name: int(self.rng.choice(choices)) for name, choices in zip("abcn", SIZES, strict=True)
        }
        self.dtype = self.pick(["float64", "float64", "float32"])
        self.leaves, self.values = {}, []
        for axes in ["nb", "n", "nc"]:
            self.values.append((self.leaf(axes), axes))

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def leaf(self, axes):
        array = np.asarray(self.rng.standard_normal([self.sizes[a] for a in axes]), self.dtype)
        variable = sg.shared(array) if self.rng.random() < 0.5 else like(array)
        self.leaves[variable] = array
        return variable

    def matching(self, axes):
        known = [x for x, other in self.values if other == axes]
        return self.pick(known) if known and self.rng.random() < 0.8 else self.leaf(axes)

    def elementwise(self, x, axes):
        unary = [T.tanh, T.nnet.sigmoid, T.sin, lambda v: T.exp(-v * v), lambda v: T.log(2 + v * v), T.neg]
        return self.pick(unary)(x), axes

    def combine(self, x, axes):
        kept = [k for k in range(len(axes)) if self.rng.random() < 0.7]
        y = self.matching("".join(axes[k] for k in kept))
        y = y.dimshuffle([kept.index(k) if k in kept else "x" for k in range(len(axes))])
        return self.pick([T.add, T.sub, T.mul, lambda a, b: a / (1 + b * b)])(x, y), axes

    def pairwise(self, x, axes):
        if len(axes) != 2 or axes[1] == "n":
            return self.combine(x, axes)
        y = self.matching(axes)
        difference = ((x[:, None] - y[None]) ** 2).mean(axis=2)
        return self.pick([difference, x @ y.T / x.shape[1]]), axes[0] * 2

    def reduce(self, x, axes):
        gone = [k for k in range(len(axes)) if self.rng.random() < 0.5]
        reduction = self.pick([T.mean, T.mean, T.logsumexp])
        return reduction(x, gone), "".join(a for k, a in enumerate(axes) if k not in gone)

    def normalise(self, x, axes):
        if not axes:
            return x, axes
        axis = int(self.rng.integers(len(axes)))
        return self.pick(
            [T.nnet.softmax(x, axis), x - x.max(axis, keepdims=True), x - x.mean(axis, keepdims=True)]
        ), axes

    def multiply(self, x, axes):
        if len(axes) not in (1, 2):
            return self.reduce(x, axes)
        columns = self.pick(["a", "b", "c", "n", ""])
        y = (
            self.matching(axes[-1] + columns)
            if self.rng.random() < 0.5
            else self.matching(columns + axes[-1]).T
        )
        return x @ y / x.shape[-1], axes[:-1] + columns

    def transpose(self, x, axes):
        order = self.rng.permutation(len(axes)).tolist()
        return x.transpose(order), "".join(axes[k] for k in order)

    def expand(self, x, axes):
        if len(axes) > 2:
            return self.reduce(x, axes)
        name = self.pick("abc")
        return x[..., None] * self.matching(name), axes + name

    def rearrange(self, x, axes):
        if not axes:
            return x, axes
        lead = (slice(None),) * int(self.rng.integers(len(axes)))
        picks = self.rng.integers(self.sizes[axes[len(lead)]], size=self.sizes[axes[len(lead)]])
        choices = [
            x[(*lead, slice(None, None, -1))],
            T.concatenate([x[(*lead, slice(1, None))], x[(*lead, slice(1))]], len(lead)),
            T.inc_subtensor(x[(*lead, slice(None, None, 2))], 0.5),
            T.set_subtensor(x[(*lead, -1)], x[(*lead, 0)] * 2),
            T.inc_subtensor(x[(*lead, picks)], x * 0.25),
            x[(*lead, picks)],
            T.concatenate(
                [x[(*lead, slice(k, k + 1 if k < 4 else None))] for k in (4, 0, 2, 1, 3)], len(lead)
            ),
            T.tanh(x.T.flatten()).reshape(x.shape),
        ]
        return self.pick(choices), axes

    def nested(self, x, axes, *extra):
        """A few steps from `x` that end in its shape. Their values stay out of the outer program."""
        outer, self.values = self.values, [*self.values, *extra, (x, axes)]
        for _ in range(self.rng.integers(1, 4)):
            step = self.pick(
                [self.elementwise, self.combine, self.normalise, self.rearrange, self.choose, self.mix]
            )
            self.values.append(step(*self.values[-1]))
        result, self.values = self.values[-1][0], outer
        return result

    def mix(self, x, axes):
        if len(axes) not in (1, 2):
            return self.elementwise(x, axes)
        return T.tanh(x @ self.matching(axes[-1] * 2) / x.shape[-1]), axes

    def choose(self, x, axes):
        condition = T.mean(self.pick(self.values)[0]) > self.pick([-0.0123, 0.0123])
        return sg.ifelse(condition, self.nested(x, axes), self.pick([x, self.nested(x, axes)])), axes

    def loop(self, x, axes):
        if not axes or axes[0] == "n":
            return sg.scan(lambda h: T.tanh(self.nested(h, axes)), outputs_info=x, n_steps=3)[0][-1], axes

        def step(item, state):
            return T.tanh(self.nested(state + item, axes[1:], (item, axes[1:]), (state, axes[1:])))

        history = sg.scan(step, x, self.matching(axes[1:]), go_backwards=self.pick([False, True]))[0]
        return self.pick([(history, axes), (history[-1], axes[1:]), (history + x.cumsum(0) / 9, axes)])

    def program(self):
        steps = [self.elementwise, self.combine, self.combine, self.pairwise, self.reduce, self.normalise]
        steps += [
            self.multiply,
            self.multiply,
            self.transpose,
            self.expand,
            self.rearrange,
            self.choose,
            self.loop,
        ]
        for _ in range(self.rng.integers(3, 14)):
            source = self.pick(self.values[-2:] if self.rng.random() < 0.7 else self.values)
            self.values.append(self.pick(steps)(*source))
        cost = T.mean(self.values[-1][0] ** 2) + T.mean(T.sin(self.pick(self.values)[0]))
        gradients = dict(
            zip(self.leaves, T.grad(cost, list(self.leaves), disconnected_inputs="ignore"), strict=True)
        )
        shared = [x for x in self.leaves if isinstance(x, sg.SharedVariable)]
        inputs = [x for x in self.leaves if x not in shared]
        outputs = [cost, *(gradients[x] for x in inputs), *[self.pick(self.values)[0]] * self.rng.integers(2)]
        return inputs, outputs, {x: x - gradients[x] for x in shared}


def check_program(seed):
    generator = Generator(seed)
    inputs, outputs, updates = generator.program()
    options = [sg.In(x, symbolic_axes=range(x.ndim * (seed % 2))) for x in inputs]
    results = []
    for mode in ("llvm", "numpy"):
        for x in updates:
            x.set_value(generator.leaves[x])
        f = sg.function(options, outputs, mode, updates, on_unused_input="ignore")
        results.append([*f(*(generator.leaves[x] for x in inputs)), *(x.get_value() for x in updates)])
    for actual, expected in zip(*results, strict=True):
        # Adding 1 measures the error against the inputs' scale, where a result is all cancellation.
        assert_same(np.asarray(actual + 1), expected + 1, slack=100)


@pytest.mark.parametrize("seed", range(int(os.environ.get("SYMGRAPH_TEST_PROGRAMS", "150"))))
def test_random_program(seed):
    check_program(seed)


@pytest.mark.parametrize("seed", range(1000, 1015))
def test_random_program_on_each_instruction_set(seed, instruction_set):
    check_program(seed)
