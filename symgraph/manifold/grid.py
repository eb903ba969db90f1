"""Sums of the kernel over all points, by interpolation on a grid and convolution with FFTs.

The scheme is that of Linderman et al. (2019), with two changes from the smooth particle mesh Ewald method:

- It interpolates with cubic B-splines. They can be differentiated, so one convolution gives both the sum
  and its gradient.
- It splits the kernel. The sharp part has a short reach, so its FFT needs little padding, where the whole
  kernel would double each axis. The rest is so smooth that a few waves, as matrix products, convolve it.
"""

from functools import reduce
from math import prod

import numpy as np
from scipy import fft

import symgraph as sg
import symgraph.tensor as T
from symgraph.gradient import disconnected_grad, grad_scale
from symgraph.manifold.arrays import Array

MAX_NODES = {1: 1 << 16, 2: 2048}  # along an axis, by the map's dimensions; a wider map gets a coarser grid
_SPACING = {1: 0.125, 2: 0.5}  # the kernel is about 1 wide, and nodes are cheap in one dimension
_MIN_NODES = 48
_MARGIN = 4  # nodes on each side: a spline's reach, and room for the ripple where a kernel wraps round
_HEADROOM = 1.05
_WAVES = 64
_DECAY = 9.0  # the sharp part, and the spectrum of the rest, are cut off at exp(-_DECAY)
_VANISHED = 30.0  # below exp(-_VANISHED) the sharp part is 0, or its FFTs would run on slow subnormal numbers

# A point's weights on its four nearest nodes, as a cubic in its place between the middle two.
_SPLINE = np.array([[-1, 3, -3, 1], [3, -6, 3, 0], [-3, 0, 3, 0], [1, 4, 1, 0]], "float32")[..., None] / 6


class Grid:
    """A grid whose place and size are `inputs` of a function. `covering` gives their values."""

    def __init__(self, dimensions: int) -> None:
        self.dimensions, axes = dimensions, range(dimensions)
        self.origin = T.fvector("origin", shape=(dimensions,))
        self.density, self.floor = T.fscalar("density"), T.fscalar("floor")
        self.sharp = T.tensor("float32", shape=(None,) * dimensions, name="sharp")
        self.smooth = T.tensor("float32", shape=(2 * _WAVES,) * dimensions, name="smooth")
        self.waves = [T.fmatrix("waves", shape=(None, 2 * _WAVES)) for _ in axes]
        self.periods = [T.lscalar("period") for _ in axes]
        self.inputs = [
            *map(sg.In, [self.origin, self.density, self.floor, self.smooth]),
            sg.In(self.sharp, symbolic_axes=axes),
            *(sg.In(waves, symbolic_axes=[0]) for waves in self.waves),
            *map(sg.In, self.periods),
        ]
        self._nodes = [waves.shape[0] for waves in self.waves]
        self._reach = np.zeros(dimensions)
        self._arguments: list[Array] = []

    def normaliser(self, points: sg.Variable) -> sg.Variable:
        """Z. It has a gradient of its own, which skips the FFTs: twice the slope of the potential."""
        size = points.shape[0].astype("float32")
        excess = grad_scale(self.interpolated(disconnected_grad(self.potential(points)), points).sum(), 2)
        # Each point has counted itself. However coarse the grid, Z must stay positive.
        least = self.floor * size * (size - 1)
        return T.add(least, T.maximum(excess - size * (1 - self.floor), least * -0.5))

    def potential(self, sources: sg.Variable) -> sg.Variable:
        """The spline coefficients of the function y -> sum(kernel(y - sources) - floor)."""
        windows, weights = self._windows(sources)
        charges = T.inc_subtensor(T.zeros([prod(self._nodes)], "float32")[windows], reduce(T.mul, weights))
        charges = charges.reshape(self._nodes)
        near = T.fft.irfftn(T.fft.rfftn(charges, self.periods) * self.sharp[..., None], self.periods)
        if self.dimensions == 1:
            far = self.waves[0] @ (self.smooth * (charges @ self.waves[0]))
        else:
            down, across = self.waves
            far = down @ (self.smooth * (down.T @ charges @ across)) @ across.T
        return T.flatten(near[tuple(slice(count) for count in self._nodes)] + far)

    def interpolated(self, potential: sg.Variable, points: sg.Variable) -> sg.Variable:
        windows, weights = self._windows(points)
        return T.sum(reduce(T.mul, weights, potential[windows]), axis=range(self.dimensions))

    def _windows(self, points: sg.Variable) -> tuple[sg.Variable, list[sg.Variable]]:
        """Every point's nodes, as (4, n) or (4, 4, n), and each axis's factor of their weights."""
        corner, offsets, weights = T.constant(0), T.constant(0), []
        for axis, count in enumerate(self._nodes):
            place = (points[:, axis] - self.origin[axis]) * self.density + _MARGIN
            t = place - T.floor(place)
            corner = corner * count + place.astype("int32") - 1
            offsets = offsets[..., None] * count + T.arange(4)
            pattern = [*(0 if other == axis else "x" for other in range(self.dimensions)), 1]
            weights.append(
                (((_SPLINE[0] * t + _SPLINE[1]) * t + _SPLINE[2]) * t + _SPLINE[3]).dimshuffle(pattern)
            )
        return offsets.astype("uint32")[..., None] + corner.astype("uint32"), weights

    def covering(self, points: Array) -> list[Array]:
        """The inputs for any points in the box of these. The kernel's spectra are kept while they suit."""
        low, high = (np.array([bound(column) for column in points.T]) for bound in (np.min, np.max))
        extent = np.maximum(high - low, 1e-9)
        if (extent > self._reach).any() or extent.max() < self._reach.max() / 2:
            self._resize(extent.astype("float64"))
        return [low, *self._arguments]

    def _resize(self, extent: Array) -> None:
        usual, border = _SPACING[self.dimensions], 2 * _MARGIN + 1
        spacing = min(usual, 1.5 * extent.max() / _MIN_NODES)
        wanted = extent * (_HEADROOM if spacing == usual else 1.5)
        spacing = max(spacing, wanted.max() / (MAX_NODES[self.dimensions] - border - 1))
        nodes = [int(length / spacing) + 1 + border for length in wanted]
        self._reach = (np.array(nodes) - border) * spacing

        padding = int(2 * _DECAY * max(nodes) / (np.pi * _WAVES)) + 1  # the reach that the waves leave over
        periods = [fft.next_fast_len(max(count, padding) + padding, real=True) for count in nodes]
        floor, smooth, sharp = _spectra(nodes, periods, spacing, _DECAY / (padding * spacing) ** 2)
        arrays = [1 / spacing, floor, smooth, sharp, *map(_waves, nodes)]
        self._arguments = [*(np.array(x, "float32", order="C") for x in arrays), *map(np.array, periods)]


def _spectra(nodes: list[int], periods: list[int], spacing: float, cut: float) -> tuple[float, Array, Array]:
    """The kernel's least value on the grid, and the spectra of its smooth part, less that, and its sharp one.

    In a young map, 1e-4 wide, the kernel differs from 1 by less than float32 can tell. Hence the floor.
    """

    def squares_at(steps: list[Array]) -> Array:
        return reduce(np.add, [(step * spacing) ** 2 for step in np.ix_(*steps)])

    def sharp_part(squares: Array) -> Array:
        decay = cut * (1 + squares)
        return np.where(decay < _VANISHED, np.exp(-np.minimum(decay, _VANISHED)) / (1 + squares), 0)

    def unblurred(spectrum: Array, periods: list[int]) -> Array:
        """Spreading and interpolating each blur the kernel by a spline."""
        for k, period in zip(np.ix_(*map(np.arange, spectrum.shape)), periods, strict=True):
            spectrum = spectrum / ((2 + np.cos(2 * np.pi * k / period)) / 3) ** 2
        return spectrum

    wrapped = [np.minimum(np.arange(period), period - np.arange(period)) for period in periods]
    sharp = unblurred(fft.rfftn(sharp_part(squares_at(wrapped))).real, periods)

    squares = squares_at([np.arange(count + 1) for count in nodes])
    farthest = squares.max()
    smooth = (farthest - squares) / ((1 + squares) * (1 + farthest)) - sharp_part(squares)
    for axis in range(len(nodes)):  # it is even, so its transform over twice the grid is a cosine one
        smooth = fft.dct(smooth, type=1, axis=axis).take(np.arange(_WAVES), axis, mode="clip")
    smooth = unblurred(smooth, [2 * count for count in nodes])
    return 1 / (1 + farthest), np.tile(smooth, [2] * len(nodes)), sharp


def _waves(nodes: int) -> Array:
    """The slowest cosines and sines whose period is twice the grid's length, scaled to be orthonormal."""
    k = np.arange(_WAVES)
    multiplicity = np.where((k == 0) | (k == nodes), 1, 2) * (k <= nodes)
    phases = np.outer(np.arange(nodes), k) * (np.pi / nodes)
    return np.asarray(
        np.hstack([np.cos(phases), np.sin(phases)]) * np.tile(np.sqrt(multiplicity / (2 * nodes)), 2)
    )
