"""Running nutpie's sampler, and making PyMC's `DataTree` of its draws.

`import nutpie` imports all of ArviZ, and with it matplotlib, numba and much of SciPy. That takes longer than
compiling and sampling a small model. The sampler itself is an extension module that needs none of them.
"""

import datetime
import json
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any

import numpy as np
import pandas as pd
import pyarrow
import pymc as pm
import xarray
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations

import symgraph as sg
from symgraph.graph.variable import Array

# Any other setting may change what a trace holds, and is left to `nutpie.sample`.
PLAIN_SETTINGS = {"target_accept", "maxdepth", "mindepth", "max_energy_error"}
# The statistics that nutpie has columns for, but fills in only on request.
_OPTIONAL = (
    "gradient",
    "unconstrained_draw",
    "mass_matrix_",
    "transformed_",
    "transformation_mu",
    "divergence_start",
    "divergence_end",
    "divergence_momentum",
)
_SAMPLE_DIMS = ["chain", "draw"]
_PROGRESS_MILLISECONDS = 100

Variables = Mapping[str, tuple[Sequence[str | None], Array]]  # the names of each one's axes, and its values


def extension() -> Any:
    """The module `nutpie._lib`, imported without its package. `import nutpie` later finds the same one."""
    name = "nutpie._lib"
    if name not in sys.modules:
        package = find_spec("nutpie")
        spec = package and PathFinder.find_spec(name, package.submodule_search_locations)
        if not spec or not spec.loader:
            raise ImportError(f"no module named {name}")
        spec.loader.exec_module(module := module_from_spec(spec))
        sys.modules[name] = module
    return sys.modules[name]


def sample_directly(
    compiled: Any,
    *,
    draws: int,
    tune: int | None,
    chains: int,
    cores: int,
    seed: int,
    save_warmup: bool,
    progress_callback: Callable[[Any], None],
    **plain_settings: Any,
) -> Any:
    """The trace that `nutpie.sample` gives for these options, once PyMC has added the model's data to it."""
    nutpie, started = extension(), time.time()
    settings = nutpie.PyNutsSettings.Diag(seed)
    counts = {"num_draws": draws, "num_chains": chains} | ({} if tune is None else {"num_tune": tune})
    settings.update(plain_settings | counts)
    progress = nutpie.ProgressType.none(), progress_callback, _PROGRESS_MILLISECONDS
    sampler = compiled._make_sampler(settings, None, cores, *progress, nutpie.PyStorage.arrow())
    try:
        sampler.wait(None)
    except BaseException as error:
        if not sampler.is_empty(ignore_error=True):
            sampler.abort()
        if not isinstance(error, KeyboardInterrupt):
            raise
    values, statistics = sampler.take_results().get_arrow_trace()

    library = {"inference_library": "nutpie", "inference_library_version": nutpie.__version__}
    used = settings.as_dict()
    run = {"sampling_time": time.time() - started, "tuning_steps": used["settings"]["num_tune"]}
    notes = {
        "posterior": library | run,
        "sample_stats": library | {"inference_library_settings": json.dumps(used)},
    }
    warmups = [int(batch.column("tuning").to_numpy().sum()) for batch in statistics]
    tables = {
        "posterior": (values, [x for x in values[0].column_names if x not in compiled.reparameterized_names]),
        "sample_stats": (statistics, [x for x in statistics[0].column_names if not x.startswith(_OPTIONAL)]),
    }
    groups = {}
    for prefix in ("", "warmup_") if save_warmup else ("",):
        for group, (batches, names) in tables.items():
            pairs = zip(batches, warmups, strict=True)
            parts = [x.slice(0, n) if prefix else x.slice(n, x.num_rows - n) for x, n in pairs]
            variables = {name: _stacked([part.column(name) for part in parts]) for name in names}
            attrs = {"sample_dims": list(_SAMPLE_DIMS), **notes.get(prefix + group, {})}
            groups[prefix + group] = _dataset(variables, compiled.coords, attrs)
    return xarray.DataTree.from_dict(groups | _data_of(compiled.model))


def _stacked(columns: Sequence[Any]) -> tuple[list[str], Array]:
    """One array from each chain's Arrow column. What is missing is NaN, None or 0, as the dtype allows."""
    metadata, columns = columns[0].field.metadata, [pyarrow.array(x) for x in columns]
    dims, shape = (
        [x for x in metadata.get(key, b"").decode().split(",") if x] for key in (b"dims", b"shape")
    )
    items = [(x.flatten() if hasattr(x, "flatten") else x).drop_null().to_numpy(False) for x in columns]
    dtype, shape = items[0].dtype, [*map(int, shape)]
    missing = {"f": np.nan, "O": None}.get(dtype.kind, 0)
    result = np.full([len(columns), max(map(len, columns)), *shape], missing, dtype)
    for chain, column, found in zip(result, columns, items, strict=True):
        (draws,) = np.nonzero(column.is_valid().to_numpy(False))
        chain[draws] = found.reshape(len(draws), *shape)
    return _SAMPLE_DIMS + dims, result


def _data_of(model: Any) -> dict[str, Any]:
    coords, dims = coords_and_dims_for_inferencedata(model)
    attrs = {"inference_library": "pymc", "inference_library_version": pm.__version__, "sample_dims": []}
    groups = {"constant_data": find_constants(model), "observed_data": find_observations(model)}
    return {
        group: _dataset({name: (dims.get(name, ()), x) for name, x in arrays.items()}, coords, attrs)
        for group, arrays in groups.items()
    }


def _dataset(variables: Variables, coords: Mapping[str, Any], attrs: Mapping[str, Any]) -> Any:
    """An axis with no name or no labels gets those that ArviZ would give it."""
    arviz = sys.modules.get("arviz_base")
    origin, arrays = arviz.rcParams["data.index_origin"] if arviz else 0, {}
    for name, (given, array) in variables.items():
        made_up = (f"{name}_dim_{n}" for n in range(array.ndim))
        dims = [dim or next(made_up) for dim in (*given, *[None] * (array.ndim - len(given)))]
        labels = {
            dim: coords[dim] if dim in coords else origin + np.arange(length)
            for dim, length in zip(dims, array.shape, strict=True)
        }
        arrays[name] = xarray.DataArray(array, labels, dims)
    creation = {
        "created_at": datetime.datetime.now(datetime.UTC).isoformat(),
        "creation_library": "symgraph",
        "creation_library_version": sg.__version__,
        "creation_library_language": "Python",
    }
    return xarray.Dataset(arrays, attrs={**creation, **attrs})


def _length(x: Any) -> int:
    return int(x.get_value() if hasattr(x, "get_value") else x.eval(mode="SYMGRAPH"))


def coords_of(model: Any, shapes: Sequence[Sequence[int]]) -> dict[str, Any]:
    """The labels of each dimension, and of the flat vector, whose parts have these shapes."""
    coords, flat = {}, "unconstrained_parameter"
    for name, labels in model.coords.items():
        coords[name] = pd.Index(range(_length(model.dim_lengths[name])) if labels is None else labels)
    if flat in coords:
        raise ValueError(f"nutpie needs the name {flat} for a dimension of its own")
    names = [
        f"{x.name}_{'.'.join(map(str, at))}" if at else x.name
        for x, shape in zip(model.value_vars, shapes, strict=True)
        for at in np.ndindex(*shape)
    ]
    return coords | {flat: pd.Index(names)}
