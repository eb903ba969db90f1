"""P: each point's Gaussian over its neighbours, just wide enough for the perplexity, then symmetrised."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from symgraph.manifold.arrays import Array, row_blocks, segments
from symgraph.manifold.neighbors import Neighbors

_TOLERANCE = 1e-6  # of the entropy
_MOST_ITERATIONS = 64
_PRECISIONS = (-24.0, 24.0)  # the range of their logarithms
_FIRST_GUESS = 1.4
_BEYOND_REACH = 1e30
# Intel CPUs are slow on subnormal numbers. These bounds keep the weights, P and the products of P normal.
_LARGEST_EXPONENT = 100.0
_NEGLIGIBLE = 1e-12  # of a row's sum
_BANDS, _NARROWEST_BAND = 12, 100_000  # of the rows of P, which is made a band at a time to save memory
_SEGMENT = 32  # neighbours: whole vectors, yet little padding for a row of about 130
_GROUP = 16  # segments. A vector across them is faster than one along a segment, but slower to compile.
_WEAK = 1 / 6  # of an even share among `perplexity` neighbours. About three in four affinities are smaller.


class Segments(NamedTuple):
    """The rows of a sparse matrix, cut into segments of one length and padded with zeros.

    The segments of a group are stored side by side, so that each lane of a vector can sum one of its own.
    """

    owners: Array  # (group, segment): the row of each
    columns: Array  # (group, position, segment)
    values: Array


class Joint(NamedTuple):
    matrix: Array | Segments  # P, less `weak`
    places: Array  # for each row of the data, its row and column in `matrix`
    weak: Segments | None = None  # the small affinities, if they are set apart


def neighbor_count(size: int, perplexity: float) -> int:
    """A Gaussian of this perplexity has next to no weight beyond three times as many points."""
    return min(size - 1, int(3 * perplexity + 1))


def conditional(squares: Array, perplexity: float) -> Array:
    """Rows that sum to 1, from rows of squared distances."""
    gaps = squares - squares.min(axis=1, keepdims=True)
    # With the gap at the perplexity's rank as each row's unit, every precision sought is near 1.
    rank = min(int(perplexity), gaps.shape[1] - 1)
    unit = np.partition(gaps, rank)[:, rank, None]
    unit[np.isinf(unit)] = 1  # a graph holds fewer distances than that
    with np.errstate(over="ignore"):
        gaps = np.minimum(gaps / np.where(unit > 0, unit, 1), _BEYOND_REACH)
    gaps[(unit == 0) & (gaps > 0)] = _BEYOND_REACH  # the ties for nearest already exceed the perplexity
    rows = _calibrated(gaps, np.log(perplexity))
    rows[rows < _NEGLIGIBLE] = 0
    return rows


def _calibrated(gaps: Array, entropy: float) -> Array:
    """Newton's method on the logarithm of each row's precision. A step out of the bracket bisects it."""
    result, rows = np.empty(gaps.shape, "float32"), np.arange(len(gaps))
    guess, low, high = (np.full(len(gaps), x) for x in (_FIRST_GUESS, *_PRECISIONS))
    for left in reversed(range(_MOST_ITERATIONS)):
        exponents = gaps * -np.exp(guess)[:, None]
        weights = np.exp(np.maximum(exponents, -_LARGEST_EXPONENT, out=exponents))
        total = weights.sum(axis=1)
        mean = np.einsum("ij,ij->i", weights, exponents) / total
        variance = np.einsum("ij,ij,ij->i", weights, exponents, exponents) / total - mean**2
        excess = np.log(total) - mean - entropy
        low, high = np.where(excess > 0, guess, low), np.where(excess > 0, high, guess)
        # The bracket closes on an end of the range if no precision gives the entropy.
        is_done = (abs(excess) <= _TOLERANCE) | (high - low < _TOLERANCE) | (left == 0)
        guess = guess + excess / np.maximum(variance, 1e-30)
        guess = np.where((low < guess) & (guess < high), guess, (low + high) / 2)
        if is_done.any():
            result[rows[is_done]] = weights[is_done] / total[is_done, None]
            rows, gaps, guess, low, high = (x[~is_done] for x in (rows, gaps, guess, low, high))
        if not len(rows):
            break
    return result


def dense_joint(blocks: Iterable[Neighbors], size: int, perplexity: float) -> Joint:
    joint = np.zeros((size, size), "float32")
    for queries, rows, squares in blocks:
        part = np.zeros((len(rows), size), "float32")
        np.put_along_axis(part, rows, conditional(squares, perplexity) / (2 * size), axis=1)
        joint[queries] += part
        joint[:, queries] += part.T
    return Joint(joint, np.arange(size))


def sparse_joint(blocks: Iterable[Neighbors], size: int, perplexity: float, is_large: bool = False) -> Joint:
    """The points keep the order of the blocks, so that a step finds a point's neighbours in the cache.

    If the job `is_large`, the weak affinities are set apart, and the segments are grouped.
    """
    count = neighbor_count(size, perplexity)
    index = sparse.get_index_dtype(maxval=2 * size * count)
    columns, values = np.empty((size, count), index), np.empty((size, count), "float32")
    places, span = np.empty(size, index), slice(0)
    for queries, rows, squares in blocks:
        span = slice(span.stop, span.stop + len(queries))
        places[queries] = np.arange(span.start, span.stop)
        columns[span], values[span] = rows, conditional(squares, perplexity) / (2 * size)
    for span in row_blocks(size, count):
        columns[span] = places[columns[span]]
    starts = np.arange(0, values.size + 1, count, dtype=index)
    half = sparse.csr_array((values.ravel(), columns.ravel(), starts), (size, size))
    height = max(-(-size // _BANDS), _NARROWEST_BAND)
    bands = [half[top : top + height] + half[:, top : top + height].T for top in range(0, size, height)]
    del half, columns, values
    if not is_large:
        return Joint(segmented(bands), places)
    strong = []
    for number in range(len(bands)):
        is_strong = bands[number].data >= _WEAK / (perplexity * size)
        strong.append(_entries(bands[number], is_strong))
        bands[number] = _entries(bands[number], ~is_strong)
    return Joint(segmented(strong, _GROUP), places, segmented(bands, _GROUP))


def _entries(matrix: Any, is_kept: Array) -> Any:
    """The CSR matrix that has only some of these stored entries."""
    kept = np.flatnonzero(is_kept)
    starts = np.searchsorted(kept, matrix.indptr).astype(matrix.indptr.dtype)
    return sparse.csr_array((matrix.data[kept], matrix.indices[kept], starts), matrix.shape)


def segmented(bands: list[Any], group: int = 1) -> Segments:
    """The matrix that has these CSR matrices as its rows. The list is emptied, which frees each in turn."""
    index = "uint16" if bands[0].shape[1] <= 1 << 16 else "uint32"  # a step is bound by reading these
    counts = [int(np.sum(-(-np.diff(band.indptr) // _SEGMENT))) // group + 1 for band in bands]  # of groups
    shape = (sum(counts), _SEGMENT, group)
    owners, columns, values = np.zeros(shape[::2], index), np.zeros(shape, index), np.zeros(shape, "float32")
    top, span = 0, slice(0)
    for count in counts:
        band, span = bands.pop(0), slice(span.stop, span.stop + count)
        rows, is_filled = segments(np.diff(band.indptr), _SEGMENT)
        owners[span].flat[: len(rows)] = top + rows
        is_filled = np.pad(is_filled, [(0, count * group - len(rows)), (0, 0)]).reshape(-1, group, _SEGMENT)
        for stored, entries in [(columns, band.indices), (values, band.data)]:
            stored[span].swapaxes(1, 2)[is_filled] = entries
        top += band.shape[0]
    return Segments(owners, columns, values)
