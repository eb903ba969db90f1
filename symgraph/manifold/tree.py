"""Sums of the kernel over all points, by the method of Barnes and Hut: a far cell counts as one heavy point.

The cells are those of a k-d tree, and the points of a *leaf* share one list of cells. So a step walks no
tree: it is a dense sum over each leaf's points and its list. The cells follow their points, and the lists
stay right for as long as the map keeps its shape, so a fit makes them only a few dozen times.
"""

import math
from typing import NamedTuple

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph.gradient import disconnected_grad
from symgraph.manifold.arrays import Array, on_threads, segments
from symgraph.manifold.objective import clipped, kernel, over_pairs, squared_gaps, without_own_pairs

MAX_DIMENSIONS = 3  # in more, few cells are far enough away
_LEAF = 64  # points
_CHILDREN = 4  # of a cell
_SEGMENT = 64  # cells of a list
_NOWHERE = 1e7  # where the padding of the last leaf lies: out of reach, yet it makes no subnormal numbers
_LEAVES_IN_A_TASK = 256

# The lists are made again once a sample of their distances has changed this much, apart from a common factor.
_MOST_DISTORTION = 0.1
_NEAR = 0.1  # within this distance the kernel is almost a parabola, for which any list serves
_SAMPLE = 256
_OLDEST = 100  # steps; the sample can miss a few points that travel far


def list_length(size: int, dimensions: int, angle: float) -> float:
    """About how many cells a point meets."""
    across = min(2 + 2 / angle, size) if angle else size  # cells of one size that lie in a row, within reach
    return float(min(size, 2 * math.log(size) / dimensions * across**dimensions))


class Tree:
    """A tree whose cells and lists are `inputs` of a function. `covering` gives their values."""

    def __init__(self, size: int, dimensions: int, angle: float) -> None:
        self.size, self.dimensions, self.angle = size, dimensions, angle
        self._padded = -(-size // _LEAF) * _LEAF
        # A cell is a run of points in the tree's order. Cell 0 is empty, and pads the lists.
        self._spans = [1]  # the points in a cell, for each level from the top down
        while self._spans[0] * _CHILDREN**2 < size:
            self._spans.insert(0, self._spans[0] * _CHILDREN)
        starts = [np.arange(0, size, span) for span in self._spans]
        stops = [np.minimum(first + span, size) for first, span in zip(starts, self._spans, strict=True)]
        self._bounds = np.array([np.concatenate([[0], *x]) for x in (starts, stops)], "uint32")
        self._first_cells = np.cumsum([1, *map(len, starts)])

        self.order = T.vector("order", "uint32", shape=(1 + self._padded,))
        self.owners = T.vector("owners", "uint32")
        self.partners = T.matrix("partners", "uint32", shape=(None, _SEGMENT))
        self.inputs = [
            sg.In(self.order),
            *(sg.In(x, symbolic_axes=[0]) for x in (self.owners, self.partners)),
        ]
        self._arguments: list[Array] = []
        self._age = _OLDEST

    def normaliser(self, points: sg.Variable) -> sg.Variable:
        """Z. Each row of `partners` is a segment of a list, and `owners` says which leaf has that list."""
        counts = np.diff(self._bounds, axis=0)[0].astype("float32")
        masses, shares = sg.shared(counts, "masses"), sg.shared(1 / np.maximum(counts, 1)[:, None], "shares")
        # `order` starts with a spare point, so that each cell's sum is the difference of two running sums.
        ordered = disconnected_grad(points)[clipped(self.order, self.size)]
        running = T.cumsum(ordered.astype("float64"), axis=0)
        ends = running[clipped(sg.shared(self._bounds, "bounds"), self.size + 1)]
        centres = (ends[1] - ends[0]).astype("float32") * shares
        members = clipped(self.order[1:], self.size)
        owners, partners = clipped(self.owners, self._padded // _LEAF), clipped(self.partners, len(counts))

        def total(moving: sg.Variable, _: sg.Variable) -> sg.Variable:
            is_point = T.arange(self._padded)[:, None] < self.size
            leaves = T.switch(is_point, moving[members], _NOWHERE).reshape((-1, _LEAF, self.dimensions))
            # A leaf's points are the last axis, so that each lane of a vector sums the forces on one point.
            squares = squared_gaps(leaves.mT[owners][:, None], centres[partners][..., None], axis=2)
            return T.sum(masses[partners][..., None] * kernel(squares, self.dimensions))

        return without_own_pairs(over_pairs(total, points), self.size)

    def covering(self, points: Array) -> list[Array]:
        """The inputs for these points, which are kept for as long as they suit. A call counts as a step."""
        self._age += 1
        if self._age > _OLDEST or (self._age % 3 == 0 and self._distortion(points) > _MOST_DISTORTION):
            self._arguments = []  # frees their memory
            self._build(points)
        return self._arguments

    def _log_distances(self, points: Array) -> Array:
        gaps = np.subtract(*points.take(self._pairs, axis=0), dtype="float64")
        return np.asarray(np.log(np.einsum("ij,ij->i", gaps, gaps) + _NEAR**2) / 2)

    def _distortion(self, points: Array) -> float:
        changes = self._log_distances(points) - self._built_distances
        return float(abs(changes - changes.mean()).mean())

    def _build(self, points: Array) -> None:
        order, ordered = kd_order(points, _CHILDREN)
        levels = _levels(ordered, len(self._spans), self.angle)
        starts = np.arange(0, self.size, _LEAF)
        low, high = (bound.reduceat(ordered, starts, axis=1) for bound in (np.minimum, np.maximum))

        def lists(first: int) -> tuple[Array, Array]:
            part = slice(first, first + _LEAVES_IN_A_TASK)
            lengths, cells = _lists(low[:, part], high[:, part], levels, self._first_cells)
            owners, is_filled = segments(lengths, _SEGMENT)
            partners = np.zeros(is_filled.shape, "uint32")
            partners[is_filled] = cells
            return (owners + first).astype("uint32"), partners

        parts = on_threads(lists, range(0, len(starts), _LEAVES_IN_A_TASK))
        owners, partners = map(np.concatenate, zip(*parts, strict=True))
        self._arguments = [np.pad(order, (1, self._padded - self.size)).astype("uint32"), owners, partners]

        picks = np.linspace(0, len(owners) - 1, _SAMPLE).astype(int)
        self._pairs = order[[owners[picks] * _LEAF, self._bounds[0, partners[picks, 0]]]]
        self._built_distances, self._age = self._log_distances(points), 0


def kd_order(points: Array, smallest: int) -> tuple[Array, Array]:
    """An order in which each aligned run of 2**k points is a cell, and the points in it, as (axis, point)."""
    size, span = len(points), 1 << (len(points) - 1).bit_length()
    order, ordered = np.arange(size), points.T.copy()
    while span > smallest:
        whole, moves = size // span * span, np.arange(size)
        for start, stop, length in [(0, whole, span), (whole, size, size - whole)]:
            if start < stop and length > span // 2:
                cells = ordered[:, start:stop].reshape(len(ordered), -1, length)
                widest = np.ptp(cells, axis=2).argmax(axis=0)
                halves = np.argpartition(cells[widest, np.arange(len(widest))], span // 2)
                moves[start:stop] = (halves + np.arange(start, stop, length)[:, None]).ravel()
        order, ordered, span = order[moves], ordered.take(moves, axis=1), span // 2
    return order, ordered


class _Level(NamedTuple):
    """The cells of one size."""

    centres: Array  # (axis, cell)
    reaches: Array  # the squared distance from which a cell counts as one point


def _levels(ordered: Array, count: int, angle: float) -> list[_Level]:
    """From the largest cells down to those whose children are points.

    A cell's width is the root mean square of the sides of its box.
    """
    low = high = sums = ordered
    masses, levels = np.ones(ordered.shape[1], "float32"), []
    for _ in range(count - 1):
        starts = np.arange(0, len(masses), _CHILDREN)
        low, high = np.minimum.reduceat(low, starts, axis=1), np.maximum.reduceat(high, starts, axis=1)
        sums, masses = np.add.reduceat(sums, starts, axis=1), np.add.reduceat(masses, starts)
        levels.append(_Level(sums / masses, np.square(high - low).mean(axis=0) / angle**2))
    return levels[::-1]


def _lists(low: Array, high: Array, levels: list[_Level], first_cells: Array) -> tuple[Array, Array]:
    """For the leaves with these boxes, the length of each one's list, and all the lists' cells in turn."""
    counts = np.diff(first_cells)
    leaves, cells = np.indices((low.shape[1], counts[0])).reshape(2, -1)
    entries = []
    for (centres, reaches), first, children in zip(levels, first_cells, counts[1:], strict=False):
        centres = centres.take(cells, axis=1)
        gaps = centres - np.minimum(np.maximum(centres, low.take(leaves, axis=1)), high.take(leaves, axis=1))
        is_far = np.square(gaps).sum(axis=0) >= reaches[cells]
        far, near = np.flatnonzero(is_far), np.flatnonzero(~is_far)
        entries.append(leaves[far] << 32 | cells[far] + first)
        leaves = np.tile(leaves[near], _CHILDREN)
        cells = (cells[near] * _CHILDREN + np.arange(_CHILDREN)[:, None]).ravel()
        if children % _CHILDREN:
            leaves, cells = leaves[cells < children], cells[cells < children]
    keys = np.sort(np.concatenate([*entries, leaves << 32 | cells + first_cells[-2]]))
    return np.diff(np.searchsorted(keys, np.arange(low.shape[1] + 1) << 32)), keys.astype("uint32")
