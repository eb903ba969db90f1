"""Small array routines that the searches and the calibration share."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from threadpoolctl import ThreadpoolController

from symgraph.cores import thread_count

Array = NDArray[Any]
Result = TypeVar("Result")

_BLOCK_ELEMENTS = 1 << 22


def row_blocks(rows: int, width: int, most: int = 1024) -> Iterator[slice]:
    """Slices of `rows`, each so short that an array `width` wide takes a few tens of megabytes at most."""
    step = min(max(_BLOCK_ELEMENTS // width, 1), most)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def on_threads(task: Callable[[int], Result], items: Sequence[int]) -> list[Result]:
    """The task's result for each item."""
    if len(items) == 1 or thread_count() == 1:
        return list(map(task, items))
    with ThreadPoolExecutor(thread_count()) as pool:
        return list(pool.map(task, items))


def exponent(x: Array, axis: int | None = None) -> Array:
    """The e for which `ldexp(x, -e)` lies within (-1, 1). Scaling by a power of two rounds nothing."""
    largest = np.maximum(x.max(axis, keepdims=True, initial=0), -x.min(axis, keepdims=True, initial=0))
    return np.asarray(np.frexp(largest)[1])


def rescaled(x: Array, axis: int | None = None) -> Array:
    """`x` in a unit in which its squares neither overflow nor vanish."""
    return np.asarray(np.ldexp(x, -exponent(x, axis)))


def shifted(rows: Any, shift: Any) -> Any:
    """`rows / 2**shift` in float64. Sparse rows give a CSR array."""
    if not sparse.issparse(rows):
        return np.ldexp(rows, -shift, dtype="float64")
    rows = sparse.csr_array(rows)
    return sparse.csr_array((shifted(rows.data, shift), rows.indices, rows.indptr), rows.shape)


def sample(rows: Any) -> Any:
    """At most 1,000 of the rows, evenly spaced."""
    return rows[:: rows.shape[0] // 1000 + 1]


def squared_norms(rows: Any) -> Array:
    """Of an array or a sparse array."""
    return np.asarray((rows * rows).sum(axis=1))


def smallest(values: Array, count: int) -> Array:
    """The columns of each row's `count` smallest values, in no order."""
    # NumPy partitions values several times faster than it does positions.
    places = np.flatnonzero(values <= np.partition(values, count - 1)[:, count - 1, None])
    if len(places) > len(values) * count:  # some row has a tie
        return np.argpartition(values, count - 1)[:, :count].copy()
    return places.reshape(-1, count) - np.arange(0, values.size, values.shape[1])[:, None]


def segments(lengths: Array, width: int) -> tuple[Array, Array]:
    """Cut lists of these lengths into segments of one width: the list of each, and which places are filled.

    Padding every list to the longest would not do, since a few can be far longer than the rest.
    """
    counts = -(-lengths // width)
    owners = np.repeat(np.arange(len(lengths)), counts)
    left = (lengths + (np.cumsum(counts) - counts) * width)[owners] - np.arange(len(owners)) * width
    return owners, np.arange(width, dtype="int16") < np.minimum(left, width).astype("int16")[:, None]


def serial_blas() -> AbstractContextManager[Any]:
    """A BLAS rounds differently on several threads, and the descent would magnify that."""
    limit: AbstractContextManager[Any] = _thread_pools().limit(limits=1, user_api="blas")
    return limit


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()
