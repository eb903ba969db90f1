"""Many steps of gradient descent in float32, against the same steps by hand in NumPy's float64.

The loss is convex, so the two stay within the rounding of one addition for each step. The weights are large
beside their changes, as they are near any optimum, so an update that rounds more than once falls behind.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

import symgraph as sg
import symgraph.tensor as T
from tests.fuzz.conditions import Conditions

_STEPS = 200


def _dense(rng, count, size):
    design = rng.uniform(-1, 1, (count, min(size, 9))).astype("float32") / 3
    return design, lambda w: design @ w


def _indexed(rng, count, size):
    at = rng.integers(min(size, 4), size=count) * (size // 4)
    return _one_hot(at, size), lambda w: w[at]


def _indexed_twice(rng, count, size):
    first, second = rng.integers(min(size, 5), size=(2, count))
    return _one_hot(first, size) - _one_hot(second, size) / 2, lambda w: w[first] - w[second] / 2


def _sparse(rng, count, size):
    design = _one_hot(rng.integers(min(size, 6), size=count), size) * rng.uniform(0.5, 1, (count, 1))
    design = sparse.csr_array(design, dtype="float32")
    return design, lambda w: sg.sparse.dot(design, w)


def _one_hot(at, size):
    return sparse.csr_array((np.ones(len(at)), (np.arange(len(at)), at)), (len(at), size))


class Training:
    """A linear model whose terms read their weights in different ways."""

    def __init__(self, b, mode):
        self.conditions, rng = Conditions.drawn(b, mode), b.rng
        count, kinds = b.pick([3000, 301, 17]), [_dense, _indexed, _indexed_twice, _sparse]
        terms = [b.pick(kinds)(rng, count, b.pick([3, 40, 70_001])) for _ in range(b.between(1, 3))]
        self.designs = [design.astype(float) for design, _ in terms]
        best = [rng.uniform(4, 8, design.shape[1]) for design in self.designs]
        self.target = np.float32(sum(design @ w for design, w in zip(self.designs, best, strict=True)))
        self.start = [np.float32(w + rng.uniform(0.05, 0.1)) for w in best]
        self.rate, self.momentum = b.pick([0.01, 0.003]), b.pick([0, 0, 0.5])

        self.weights, self.updates = [sg.shared(w) for w in self.start], {}
        errors = sum(term(w) for (_, term), w in zip(terms, self.weights, strict=True)) - self.target
        for w, slope in zip(self.weights, T.grad(T.mean(errors**2), self.weights), strict=True):
            if self.momentum:
                velocity = sg.shared(np.zeros_like(w.get_value()))
                slope = self.updates[velocity] = self.momentum * velocity + slope
            self.updates[w] = w - self.rate * slope
        self.results = list(self.updates.values())
        self.graph = f"{sg.dprint(self.results, 'str')}\nfrom {[w[:3] for w in self.start]}"

    def __str__(self):
        return f"{self.conditions}\n{self.graph}"

    def check(self):
        # Every step touches the same memory, and guard pages would take most of the time.
        guarded = 2 * self.conditions.checks_memory
        for count, checks_memory in ((guarded, True), (_STEPS - guarded, False)):
            with replace(self.conditions, checks_memory=checks_memory).applied():
                step = self.conditions.function([], [], self.updates)
                for _ in range(count):
                    step()
        for w, expected in zip(self.weights, self._by_hand(), strict=True):
            np.testing.assert_allclose(
                w.get_value(), expected, rtol=0, atol=_STEPS * np.spacing(np.float32(8))
            )

    def _by_hand(self):
        weights = [w.astype(float) for w in self.start]
        velocities = [0 * w for w in weights]
        for _ in range(_STEPS):
            errors = sum(design @ w for design, w in zip(self.designs, weights, strict=True)) - self.target
            for design, w, velocity in zip(self.designs, weights, velocities, strict=True):
                velocity *= self.momentum
                velocity += 2 * (errors @ design) / len(errors)
                w -= self.rate * velocity
        return weights
