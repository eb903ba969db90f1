"""The map that the descent starts from."""

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.utils import check_array

from symgraph.manifold.arrays import Array, serial_blas
from symgraph.manifold.descent import START_SCALE
from symgraph.manifold.frames import Frame
from symgraph.manifold.inputs import check_unmasked

_WIDEST_START = 1e6
_JITTER = 1e-5
_FLAT = 1e-5  # a component this much narrower than the first is rounding error


def starting_map(init: Any, data: Any, dimensions: int, random: np.random.RandomState) -> Array:
    shape = (data.shape[0], dimensions)
    if not isinstance(init, str):
        return _given(init, shape)
    start = random.standard_normal(shape)
    if init == "pca":
        components = principal_components(data, dimensions, random, "float32")
        spreads = components.std(axis=0)
        # An axis that starts flat would stay so. Where the data have no more directions, noise stands in.
        if found := np.count_nonzero(spreads > _FLAT * spreads.max(initial=0)):
            # Points that start in one place would stay together, as a tight cluster's do in float32.
            start[:, :found] = components[:, :found] / spreads[0] + _JITTER * start[:, :found]
            start[:, found:] /= 100
    return (start * START_SCALE).astype("float32")


def principal_components(data: Any, count: int, random: np.random.RandomState, dtype: str) -> Array:
    """The rows along at most `count` principal axes, in a unit of their own."""
    if sparse.issparse(data) and count >= min(data.shape):
        data = data.toarray()
    rows = Frame(data)(data, "float64" if sparse.issparse(data) else dtype)
    if (rows.max(axis=0) - rows.min(axis=0)).max() == 0:
        return np.zeros((data.shape[0], 1))
    pca = PCA(min(count, *rows.shape), copy=False, random_state=random).set_output(transform="default")
    with serial_blas(), np.errstate(invalid="ignore", divide="ignore"):
        return np.asarray(pca.fit_transform(rows), "float64")


def _given(init: Any, shape: tuple[int, int]) -> Array:
    check_unmasked(init, "init")
    start = check_array(init, dtype="float64", input_name="init")
    if start.shape != shape:
        raise ValueError(f"init has the shape {start.shape}, but the map has {shape}")
    if abs(start).max() > _WIDEST_START:
        raise ValueError(
            f"init reaches {abs(start).max():g}, beyond {_WIDEST_START:g}: scale it to about 1e-4"
        )
    # The descent centres the map and enlarges a tiny one, but float32 would have lost the detail by then.
    start = start - start.mean(axis=0)
    if 0 < (extent := np.ptp(start, axis=0).max()) < START_SCALE / 16:
        start = start / extent * START_SCALE
    return np.asarray(start, "float32")
