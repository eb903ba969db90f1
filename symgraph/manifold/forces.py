"""The forces that cost the most and change slowly. One result serves a few steps."""

from abc import ABC, abstractmethod

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold.arrays import Array
from symgraph.manifold.grid import Grid
from symgraph.manifold.tree import Tree


class SlowForce(ABC):
    """`gradient` holds a recent value of a force. How fast that drifts decides when it is computed again.

    `tolerance` is how far the force may be expected to drift, as a share of the repulsion's norm.
    """

    def __init__(self, points: sg.SharedVariable, name: str, most_steps: int, tolerance: float) -> None:
        self.gradient = sg.shared(np.zeros_like(points.get_value(borrow=True)), name)
        self._most_steps, self._tolerance = most_steps, tolerance
        self._age = self._lifetime = 0

    def follow(self, jumped: bool) -> None:
        """Call this whenever the map has moved. If it has `jumped`, the last result no longer serves."""
        self._age += 1
        if jumped or self._age >= self._lifetime:
            gradient, change, square = self._compute()
            self.gradient.set_value(gradient, borrow=True)
            drift = np.sqrt(change / square) / self._age if square and not jumped else np.inf  # in a step
            within_tolerance = 1 + int(self._tolerance / max(drift, 1e-9))
            self._lifetime = min(within_tolerance, self._age + 1, self._most_steps)
            self._age = 0

    def _outputs(self, gradient: sg.Variable, repulsion: sg.Variable) -> list[sg.Variable]:
        return [gradient, T.sum((gradient - self.gradient) ** 2), T.sum(repulsion**2)]

    @abstractmethod
    def _compute(self) -> list[Array]:
        """The values of `_outputs`, for the map as it is."""


class Repulsion(SlowForce):
    """The gradient of log(Z), from a tree or a grid."""

    def __init__(self, points: sg.SharedVariable, approximation: Grid | Tree, mode: str) -> None:
        # A staler repulsion sets close points oscillating, and then the drift far exceeds its estimate.
        super().__init__(points, "repulsion", most_steps=4, tolerance=0.0125)
        self._points, self._approximation = points, approximation
        normaliser = approximation.normaliser(points)
        # With the division outside the sums, one sweep over the pairs gives both Z and its gradient.
        gradient = T.grad(normaliser, points) / normaliser
        outputs = [normaliser, *self._outputs(gradient, gradient)]
        self.function = sg.function(approximation.inputs, outputs, mode, name="t-SNE repulsion")
        self._arguments: list[Array] = []

    def follow(self, jumped: bool) -> None:
        self._arguments = []  # frees their memory, if they are replaced
        self._arguments = self._approximation.covering(self._points.get_value(borrow=True))
        super().follow(jumped)

    def normaliser(self) -> float:
        """Z, for the map as it is. Asking for it changes no later step."""
        return float(self.function(*self._arguments)[0])

    def _compute(self) -> list[Array]:
        return list(self.function(*self._arguments)[1:])


class WeakAttraction(SlowForce):
    """`gradient`, the pull of the many pairs that have little affinity."""

    def __init__(
        self, points: sg.SharedVariable, gradient: sg.Variable, repulsion: Repulsion, mode: str
    ) -> None:
        super().__init__(points, "weak_attraction", most_steps=8, tolerance=0.02)
        outputs = self._outputs(gradient, repulsion.gradient)
        self.function = sg.function([], outputs, mode, name="t-SNE weak attraction")

    def _compute(self) -> list[Array]:
        return list(self.function())
