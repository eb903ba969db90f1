"""Which method suits a job, and whether the job fits in memory."""

from typing import Any

import psutil
from scipy import sparse

from symgraph.cgroups import memory_left
from symgraph.cores import thread_count
from symgraph.manifold.affinities import neighbor_count
from symgraph.manifold.grid import MAX_NODES
from symgraph.manifold.tree import MAX_DIMENSIONS, list_length

_MOST_FOR_EXACT = 1000
_MOST_FOR_SPARSE = 1500  # beyond these, the tree is faster


def choose_method(
    method: str, size: int, dimensions: int, is_graph: bool, angle: float = 0.5, is_on_host: bool = True
) -> str:
    """`is_graph` says that only some of the distances are given."""
    if method == "fft" and dimensions not in MAX_NODES:
        raise ValueError(f'method="fft" makes maps of 1 or 2 dimensions, not {dimensions}: use method="auto"')
    if method == "fft" and not is_on_host:
        raise ValueError('mode="cuda" has no FFT: use method="sparse", which repels exactly')
    if method == "exact" and is_graph:
        raise TypeError('method="exact" needs every distance, but X is sparse: use method="auto"')
    if method not in ("auto", "barnes_hut"):
        return method
    if method == "auto" and size <= _MOST_FOR_EXACT and not is_graph:
        return "exact"
    has_tree = is_on_host and dimensions <= MAX_DIMENSIONS
    pays = has_tree and size > _MOST_FOR_SPARSE and 2 * list_length(size, dimensions, angle) < size
    return "barnes_hut" if pays else "sparse"


def step_seconds(method: str, size: int, dimensions: int, perplexity: float, angle: float) -> float:
    """A guess, from the pairs that attract and repel, and from a core's usual nanoseconds for each."""
    attracting = size / 2 if method == "exact" else 1.5 * neighbor_count(size, perplexity)
    repelling = size if method in ("exact", "sparse") else list_length(size, dimensions, angle)
    return size * (0.4 * attracting + 0.2 * repelling) * dimensions * 1e-9 / thread_count()


def needed_bytes(method: str, data: Any, dimensions: int, perplexity: float, angle: float) -> int:
    """The peak of a fit, beyond the data themselves."""
    size, features = data.shape
    copies = 24 * data.nnz if sparse.issparse(data) else 8 * size * features
    # Each neighbour is 8 bytes in P's half, and up to twice that in P.
    affinities = 4 * size * size if method == "exact" else 24 * size * neighbor_count(size, perplexity)
    lists = size * list_length(size, dimensions, angle) / 4 if method == "barnes_hut" else 0
    return int(copies + affinities + lists + 200 * size * dimensions)


def available_bytes() -> int:
    available: int = psutil.virtual_memory().available
    left = memory_left()
    return available if left is None else min(available, left)


def check_memory(method: str, data: Any, dimensions: int, perplexity: float, angle: float) -> None:
    needed, available = needed_bytes(method, data, dimensions, perplexity, angle), available_bytes()
    if needed <= available:
        return
    leanest = choose_method("barnes_hut", data.shape[0], dimensions, False, angle)
    lean = needed_bytes(leanest, data, dimensions, perplexity, angle)
    advice = f'use method="{leanest}", which needs about {_amount(lean)}'
    if lean > available:
        advice = f'method="{leanest}" is the leanest; give it fewer rows or columns, or a lower perplexity'
    raise MemoryError(
        f"{data.shape[0]:,} rows at perplexity {perplexity:g} need about {_amount(needed)} with "
        f'method="{method}", but {_amount(available)} are available: {advice}'
    )


def _amount(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
