"""The repulsion from a tree or a grid. One result serves a few steps while it changes slowly."""

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold.arrays import Array
from symgraph.manifold.grid import Grid
from symgraph.manifold.tree import Tree

_TOLERANCE = 0.02  # how far the repulsion may drift from the one in use, as a share of its norm
_MOST_STEPS = 4  # that one result serves


class Repulsion:
    """`gradient` holds that of log(Z), for the map in `points`."""

    def __init__(self, points: sg.SharedVariable, approximation: Grid | Tree, mode: str) -> None:
        self._points, self._approximation = points, approximation
        self.gradient = sg.shared(np.zeros_like(points.get_value(borrow=True)), "repulsion")
        normaliser = approximation.normaliser(points)
        # With the division outside the sums, one sweep over the pairs gives both Z and its gradient.
        gradient = T.grad(normaliser, points) / normaliser
        outputs = [normaliser, gradient, T.sum((gradient - self.gradient) ** 2), T.sum(gradient**2)]
        self.function = sg.function(approximation.inputs, outputs, mode, name="t-SNE repulsion")
        self._arguments: list[Array] = []
        self._age = self._lifetime = 0

    def follow(self, jumped: bool) -> None:
        """Call this whenever the map has moved. If it has `jumped`, the last result no longer serves."""
        self._age += 1
        self._arguments = []  # frees their memory, if they are replaced
        self._arguments = self._approximation.covering(self._points.get_value(borrow=True))
        if jumped or self._age >= self._lifetime:
            _, gradient, change, square = self.function(*self._arguments)
            self.gradient.set_value(gradient, borrow=True)
            drift = np.sqrt(change / square) / self._age if square and not jumped else np.inf  # in a step
            self._lifetime = min(1 + int(_TOLERANCE / max(drift, 1e-9)), self._age + 1, _MOST_STEPS)
            self._age = 0

    def normaliser(self) -> float:
        """Z, for the map as it is. Asking for it changes no later step."""
        return float(self.function(*self._arguments)[0])
