"""Gradient descent on the map, with momentum and gains. One step is one call of a compiled function."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold.affinities import Joint
from symgraph.manifold.arrays import Array
from symgraph.manifold.forces import Repulsion, WeakAttraction
from symgraph.manifold.grid import Grid
from symgraph.manifold.objective import attraction, entropy, exact_normaliser
from symgraph.manifold.tree import Tree

START_SCALE = 1e-4
EXAGGERATED_STEPS = 250
CHECK_EVERY = 50
_MOMENTUM = 0.8
_CENTRE_EVERY = 10  # steps, in which momentum lets a map shrink about threefold at most
_LONGEST_STEP = 5.0  # without a limit, a few points are flung far out, and the grid must follow them


@dataclass(frozen=True)
class Schedule:
    steps: int
    exaggeration: float
    early_rate: float
    late_rate: float
    patience: int  # steps without a lower divergence
    min_grad_norm: float


class Descent:
    def __init__(self, joint: Joint, start: Array, approximation: Grid | Tree | None, mode: str) -> None:
        """With no `approximation`, the repulsion is exact."""
        self._places = joint.places
        self.points = points = sg.shared(start[np.argsort(joint.places)].astype("float32"), "Y")
        self.velocity = sg.shared(np.zeros(start.shape, "float32"), "velocity")
        self.gains = sg.shared(np.ones(start.shape, "float32"), "gains")
        self.exaggeration = sg.shared(np.float32(1), "exaggeration")
        self.rate = sg.shared(np.float32(0), "rate")
        self._entropy = sum(entropy(part) for part in (joint.matrix, joint.weak) if part is not None)

        loss = pull = attraction(points, joint.matrix, *start.shape)
        self.repulsion = approximation and Repulsion(points, approximation, mode)
        push: sg.Variable
        if self.repulsion:
            push = self.repulsion.gradient
        else:
            normaliser = exact_normaliser(points, *start.shape)
            # With the two factors outside the sums, one sweep over the pairs gives both Z and the forces.
            loss, push = pull + T.log(normaliser), T.grad(normaliser, points) / normaliser
        self.gradient = self.exaggeration * T.grad(pull, points) + push
        self.weak = None
        if joint.weak is not None:
            assert self.repulsion, "an exact fit reuses nothing"
            weak_pull = attraction(points, joint.weak, *start.shape)
            force = self.exaggeration * T.grad(weak_pull, points)
            self.weak = WeakAttraction(points, force, self.repulsion, mode)
            loss, self.gradient = loss + weak_pull, self.gradient + self.weak.gradient

        keeps_direction = self.gradient * self.velocity < 0
        gains = T.maximum(T.switch(keeps_direction, self.gains + 0.2, self.gains * 0.8), 0.01)
        velocity = limited(_MOMENTUM * self.velocity - self.rate * gains * self.gradient, _LONGEST_STEP)
        updates = [(points, points + velocity), (self.velocity, velocity), (self.gains, gains)]
        self.step_function = sg.function([], T.sum(self.gradient**2), mode, updates, name="t-SNE step")
        self._loss = sg.function([], loss, mode, name="t-SNE loss")
        self._steps = 0
        self._follow(jumped=True)

    def step(self) -> float:
        """Move the map, and return the norm of the gradient that it followed."""
        square = self.step_function()
        self._steps += 1
        self._follow(jumped=self._steps % _CENTRE_EVERY == 0 and self._centre_and_enlarge())
        return math.sqrt(square)

    def divergence(self) -> float:
        loss = float(self._loss()) + (math.log(self.repulsion.normaliser()) if self.repulsion else 0)
        return max(loss - self._entropy, 0.0)

    def embedding(self) -> Array:
        """A copy of the map, in the order of the data."""
        return np.asarray(self.points.get_value()[self._places])

    def run(self, schedule: Schedule, watch: Callable[[int], bool]) -> int:
        """Descend until done, or until `watch(steps)` is true. Returns the number of steps."""
        self._begin(schedule.exaggeration, schedule.early_rate)
        lowest, lowest_at = np.inf, 0
        for done in range(1, schedule.steps + 1):
            slope = self.step()
            if watch(done):
                break
            if done == EXAGGERATED_STEPS:
                self._begin(1, schedule.late_rate)
            if done > EXAGGERATED_STEPS and done % CHECK_EVERY == 0:
                if (divergence := self.divergence()) < lowest:
                    lowest, lowest_at = divergence, done
                elif done - lowest_at > schedule.patience:
                    break
                if slope <= schedule.min_grad_norm:
                    break
        return done

    def _begin(self, exaggeration: float, rate: float) -> None:
        self.exaggeration.set_value(exaggeration)
        self.rate.set_value(rate)
        self.velocity.set_value(np.zeros_like(self.velocity.get_value(borrow=True)))
        self.gains.set_value(np.ones_like(self.gains.get_value(borrow=True)))
        self._follow(jumped=True)

    def _centre_and_enlarge(self) -> bool:
        """Keep the map's detail from being rounded away. The result says whether the map was enlarged.

        Exaggeration keeps shrinking a map with no clusters, and a tiny map behaves alike at any scale.
        """
        columns = self.points.get_value(borrow=True).T.copy()
        columns -= columns.mean(axis=1, keepdims=True)
        extent = np.ptp(columns, axis=1).max()
        if is_tiny := bool(1e-30 < extent < START_SCALE / 16):
            columns *= START_SCALE / extent
            self.velocity.set_value(self.velocity.get_value(borrow=True) * (START_SCALE / extent))
        self.points.set_value(np.column_stack(list(columns)))
        return is_tiny

    def _follow(self, jumped: bool) -> None:
        for force in (self.repulsion, self.weak):
            if force:
                force.follow(jumped)


def limited(rows: sg.Variable, longest: float) -> sg.Variable:
    """Each row, shortened to `longest` if it is longer."""
    return rows * (longest / T.maximum(T.sqrt(T.sum(rows**2, axis=1, keepdims=True)), longest))
