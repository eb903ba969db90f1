"""Placing new points on a finished map. The map holds still, and no new point affects another."""

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.manifold.arrays import Array
from symgraph.manifold.descent import limited
from symgraph.manifold.grid import Grid
from symgraph.manifold.objective import kernel, squared_distances, surprise

PERPLEXITY = 5.0  # a new point needs only its closest neighbours, since the map's layout is settled
_STEPS = 100
_RATE, _MOMENTUM, _LONGEST_STEP = 0.1, 0.8, 0.25


def place(embedding: Array, neighbors: Array, affinities: Array, uses_grid: bool, mode: str) -> Array:
    """Minimise, for each row of `neighbors`, the divergence of its `affinities` from its row of Q."""
    dimensions = embedding.shape[1]
    anchors = embedding[neighbors]
    points = sg.shared(_medoids(anchors, affinities), "Y")
    velocity = sg.shared(np.zeros((len(anchors), dimensions), "float32"), "velocity")
    fixed, P, anchored = (sg.shared(x) for x in (embedding, affinities, anchors))
    low, high = embedding.min(axis=0), embedding.max(axis=0)
    low, high = low - (high - low) / 20, high + (high - low) / 20

    inputs, arguments = [], []
    if uses_grid:
        grid = Grid(dimensions)
        inputs, arguments = grid.inputs, grid.covering(np.array([low, high]))
        potential = sg.function(inputs, grid.potential(fixed), mode, on_unused_input="ignore")(*arguments)
        totals = T.maximum(grid.interpolated(sg.shared(potential), points), 0) + grid.floor * len(embedding)
    else:
        totals = kernel(squared_distances(points, fixed), dimensions).sum(axis=1)
    loss = T.sum(P * surprise(squared_distances(points, anchored), dimensions)) + T.sum(T.log(totals + 1e-30))

    motion = limited(_MOMENTUM * velocity - _RATE * T.grad(loss, points), _LONGEST_STEP)
    updates = [(points, T.clip(points + motion, low, high)), (velocity, motion)]
    step = sg.function(inputs, None, mode, updates, name="t-SNE placing step", on_unused_input="ignore")
    for _ in range(_STEPS):
        step(*arguments)
    return points.get_value()


def _medoids(anchors: Array, affinities: Array) -> Array:
    """Start on the neighbour that best suits the others. Their mean could lie between two clusters."""
    costs = [
        np.sum(affinities * np.log1p(np.square(anchors - anchors[:, [k]]).sum(axis=2)), axis=1)
        for k in range(anchors.shape[1])
    ]
    return np.asarray(anchors[np.arange(len(anchors)), np.argmin(costs, axis=0)])
