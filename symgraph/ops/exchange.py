"""Summing arrays over the ranks of an MPI communicator.

Ranks on one machine add large arrays in memory that they share. MPI's own all-reduce would copy them several
more times: into one buffer, through its queues, and out again.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np

from symgraph.graph.variable import Array

_MOST_ELEMENTS = 1 << 27  # in one message: before MPI 4, a count is a C int
_FEWEST_SHARED_BYTES = 1 << 17  # fewer go sooner as a message
_WINDOW_BYTES = 8 << 20  # for all the ranks together; a container may have only 64 MB of shared memory


def sum_over_ranks(comm: Any, values: Sequence[Array], sums: Sequence[Array]) -> None:
    """Fill `sums`, which are contiguous. Every rank gets the same bits."""
    # Integers are sent separately, since converting them to floats would round them.
    for kind in sorted({value.dtype.kind for value in values}):
        chosen = [n for n, value in enumerate(values) if value.dtype.kind == kind]
        sources, targets = ([arrays[n].reshape(-1) for n in chosen] for arrays in (values, sums))
        dtype, length = np.result_type(*{x.dtype for x in sources}), sum(x.size for x in sources)
        window = _window_of(comm) if length * dtype.itemsize >= _FEWEST_SHARED_BYTES else None
        if window:
            _sum_in_window(comm, window, sources, targets, dtype)
            continue
        flat = np.concatenate(sources)
        for first in range(0, max(length, 1), _MOST_ELEMENTS):
            comm.Allreduce(_mpi().IN_PLACE, flat[first:][:_MOST_ELEMENTS])
        for target, place in _parts(targets, 0, 0, length):
            target[...] = flat[place]


def _sum_in_window(
    comm: Any, window: Any, sources: Sequence[Array], targets: Sequence[Array], dtype: np.dtype[Any]
) -> None:
    """A piece at a time. Each rank adds up one share of it, and leaves the rest in its row for the others."""
    size, rank, length = comm.size, comm.rank, sum(x.size for x in sources)
    memory = np.frombuffer(window.Shared_query(0)[0], dtype, (size + 1) * _width(size, dtype))
    *others, total = memory.reshape(size + 1, -1)
    own = others.pop(rank)
    for start in range(0, length, total.size):
        count = min(total.size, length - start)
        low, high = count * rank // size, count * (rank + 1) // size
        for source, place in (*_parts(sources, start, 0, low), *_parts(sources, start, high, count)):
            own[place] = source
        window.Fence()
        with np.errstate(all="ignore"):
            for source, place in _parts(sources, start, low, high):
                np.add(source, others[0][place], out=total[place])
            for row in others[1:]:
                total[low:high] += row[low:high]
        window.Fence()
        for target, place in _parts(targets, start, 0, count):
            target[...] = total[place]


def _width(ranks: int, dtype: np.dtype[Any]) -> int:
    """The elements of a row of the window. Its bytes are whole cache lines, and the same for every dtype."""
    return _WINDOW_BYTES // (ranks + 1) // 64 * 64 // dtype.itemsize


def _parts(vectors: Sequence[Array], start: int, low: int, high: int) -> Iterator[tuple[Array, slice]]:
    """Each view, with its place, of `flat[start:][low:high]`, where `flat` is the vectors laid end to end."""
    offset = -start
    for vector in vectors:
        first, stop = max(offset, low), min(offset + vector.size, high)
        if first < stop:
            yield vector[first - offset : stop - offset], slice(first, stop)
        offset += vector.size


def _window_of(comm: Any) -> Any:
    """The ranks' shared memory, or False if they have none. The communicator keeps it, and frees it."""
    if (window := comm.Get_attr(_window_key())) is None:
        machine = comm.Split_type(_mpi().COMM_TYPE_SHARED)
        is_shared = 1 < machine.size == comm.size
        machine.Free()
        window = is_shared and _mpi().Win.Allocate_shared(0 if comm.rank else _WINDOW_BYTES, comm=comm)
        comm.Set_attr(_window_key(), window)
    return window


@cache
def _window_key() -> int:
    return int(_mpi().Comm.Create_keyval(delete_fn=lambda comm, key, window: window and window.Free()))


def _mpi() -> Any:
    return import_module("mpi4py.MPI")
