"""A PyMC model in the form that nutpie samples."""

import math
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm

import symgraph as sg
from symgraph.compile.callbacks import Callback, callback, collector_paused
from symgraph.graph.variable import Array
from symgraph.pymc.density import (
    Data,
    FunctionOfData,
    NotForNutsError,
    Record,
    Shapes,
    Translated,
    density_and_gradient,
    shapes_of,
    unconstrained,
)
from symgraph.pymc.fallback import warn_of
from symgraph.pymc.starts import Start, start_function
from symgraph.pymc.traces import coords_of, extension
from symgraph.pymc.translation import is_generator


class _Functions:
    """What has been compiled for a model. It holds no reference to the model, so it dies with it."""

    def __init__(self, definition: list[Any]) -> None:
        self.definition, self.lock = definition, threading.Lock()
        self.start: Start | None = None
        self.variables: tuple[list[sg.Variable], Data] | None = None
        self.densities: dict[Shapes, FunctionOfData] = {}
        self.records: dict[tuple[Shapes, tuple[str, ...]], Record] = {}
        self.reported: set[str] = set()

    def translated(self, model: Any, expressions: Sequence[Any], shapes: Shapes) -> Translated:
        translated = Translated(model, expressions, shapes)
        warn_of([name for name in translated.lacking if name not in self.reported])
        self.reported.update(translated.lacking)
        return translated


_compiled: weakref.WeakKeyDictionary[Any, _Functions] = weakref.WeakKeyDictionary()


def _functions_of(model: Any) -> _Functions:
    """They are compiled again once the model has gained a variable, or changed in any way but its data."""
    tables = model.rvs_to_values, model.rvs_to_transforms, model.rvs_to_initial_values
    variables = [*model.basic_RVs, *model.potentials, *model.deterministics]
    definition = [model.check_bounds, *variables, *(x for table in tables for x in table.values())]
    if model not in _compiled or list(map(id, _compiled[model].definition)) != list(map(id, definition)):
        _compiled[model] = _Functions(definition)
    return _compiled[model]


def _watch(cell: list[Any]) -> tuple[list[Any], Any, memoryview, bytearray]:
    """A shared variable's cell, and the array that is in it now, with its memory and a copy of that.

    `set_value` puts another array in the cell, but whoever has borrowed this one can also write into it.
    """
    array = np.asarray(cell[0])
    memory = (array.T if array.flags.f_contiguous else array).data
    return cell, cell[0], memory, bytearray(memory.tobytes())


class CompiledModel:
    """A model that `nutpie.sample` takes. It follows changes to the model and to its data."""

    def __init__(
        self, model: Any, initvals: Mapping[Any, Any] | None, var_names: Sequence[str] | None
    ) -> None:
        if not model.free_RVs:
            raise ValueError("the model has no free variables")
        if unknown := set(var_names or ()) - {x.name for x in (*model.unobserved_RVs, *model.value_vars)}:
            raise ValueError(f"var_names has {', '.join(sorted(unknown))}, which the model does not record")
        self.model, self._initvals, self._var_names = model, initvals, var_names
        self._functions = _functions_of(model)
        self._start: Start | None = None
        self._read_data()

    def _read_data(self) -> None:
        with collector_paused():
            self._compile_for_data()

    def _compile_for_data(self) -> None:
        model = self.model
        if discrete := [x.name for x in model.discrete_value_vars]:
            raise NotForNutsError(f"{', '.join(discrete)} cannot be differentiated; use symgraph.pymc.sample")
        if (functions := _functions_of(model)) is not self._functions:
            self._functions, self._start = functions, None
        shapes, shared = tuple(x.type.shape for x in model.value_vars), Data()
        if any(None in shape for shape in shapes):
            variables, shared = functions.variables = functions.variables or unconstrained(model)
            shapes = shapes_of(variables, shared) or tuple(x.shape for x in self._initial_point(0))
        if shapes not in functions.densities:
            translated = functions.translated(model, [model.logp()], shapes)
            functions.densities[shapes] = FunctionOfData(translated, density_and_gradient(translated))
        self._shapes, self._density = shapes, functions.densities[shapes]
        self._arguments = self._density.arguments()
        cells = [x.container.storage for x in shared | self._density.data if not is_generator(x)]
        self._watched = [_watch(cell) for cell in cells]
        self._named, self._count, self._checks = model.named_vars, len(model.named_vars), model.check_bounds
        self._call = self._density.function.__call__  # a bound method is quicker to call than its object

    def _follow_data(self) -> None:
        if len(self._named) != self._count or self.model.check_bounds is not self._checks:
            return self._read_data()
        for cell, array, memory, snapshot in self._watched:
            if cell[0] is not array or snapshot != memory:
                return self._read_data()

    def _initial_point(self, seed: int) -> list[Array]:
        with self._functions.lock:  # nutpie calls this from each chain's thread
            start = self._start or (None if self._initvals else self._functions.start)
            self._start = start = start or start_function(self.model, self._initvals)
            if not self._initvals:
                self._functions.start = start
            return start(seed)

    def initial_point(self, seed: int = 0) -> Array:
        """A flat vector at which a chain may start: the initial values, each moved by up to 1."""
        self._follow_data()
        return np.concatenate([x.ravel() for x in self._initial_point(seed)], dtype="float64")

    def logp_and_grad(self, x: Any) -> Any:
        """The log density and its gradient at the flat vector of `model.value_vars`."""
        self._follow_data()
        return self._call(x, *self._arguments) if self._arguments else self._call(x)

    @property
    def function(self) -> sg.Function:
        """The compiled density as the sampler calls it: `function(x, *arguments)`."""
        self._follow_data()
        return self._density.function

    @property
    def arguments(self) -> list[Array]:
        """The data as they are now, and the terms that depend on them alone."""
        self._follow_data()
        return self._arguments

    @property
    def n_dim(self) -> int:
        """The length of the flat vector."""
        self._follow_data()
        return sum(map(math.prod, self._shapes))

    def _record(self, start: Array) -> tuple[list[str], Shapes, Callback]:
        """The names in a trace, their shapes, and a function that gives all their values as one vector."""
        model, wanted, records = self.model, self._var_names, self._functions.records
        free = [x.name for x in model.value_vars]
        others = [
            x.name
            for x in model.unobserved_RVs
            if x.name not in free and (wanted is None or x.name in wanted)
        ]
        if (key := (self._shapes, tuple(others))) not in records:
            expressions = model.replace_rvs_by_values([model[name] for name in others])
            records[key] = Record(self._functions.translated(model, expressions, self._shapes))
        shapes, function = records[key].at(start)
        expand = callback(function.function, "transform", [start, *function.arguments()])
        expand.fall_back_on(records[key].fallback(others, shapes))
        return free + others, self._shapes + shapes, expand

    def _make_sampler(self, settings: Any, init_mean: Any, cores: int, *progress_and_store: Any) -> Any:
        """nutpie calls this, and later reads the `coords` and `reparameterized_names` that it sets."""
        self._read_data()
        with collector_paused():
            _lib, model, start, n_dim = extension(), self.model, self.initial_point(), self.n_dim
            names, shapes, expand = self._record(start)
            density = callback(self._density.function, "density", [start, *self._arguments])
        transformed = {
            model.rvs_to_values[x].name: x.name for x in model.free_RVs if model.rvs_to_transforms.get(x)
        }
        self.coords, self.reparameterized_names = coords_of(model, self._shapes), list(transformed)
        dims, shape_of = dict(model.named_vars_to_dims), dict(zip(names, shapes, strict=True))
        for value, name in transformed.items():  # a transform that keeps the shape keeps the dimensions
            if name in dims and shape_of.get(name) == shape_of[value]:
                dims[value] = dims[name]
        lengths = {name: len(labels) for name, labels in self.coords.items()}
        variables = _lib.PyVariable.new_variables(names, ["float64"] * len(names), shapes, lengths, dims)
        functions = (
            _lib.LogpFunc(density.address, density.data, density),
            _lib.ExpandFunc(n_dim, sum(map(math.prod, shapes)), expand.address, expand.data, expand),
        )
        native = _lib.PyMcModel(*functions, variables, n_dim, lengths, self.coords, self.initial_point, None)
        return _lib.PySampler.from_pymc(settings, cores, native, *progress_and_store)


def compile(
    model: Any = None, *, initvals: Mapping[Any, Any] | None = None, var_names: Sequence[str] | None = None
) -> CompiledModel:
    """Compile a model whose variables are continuous. By default it is that of the enclosing `with` block.

    `initvals` and `var_names` are as in `pm.sample`. The code is kept for as long as the model lives.
    """
    return CompiledModel(pm.modelcontext(model), initvals, var_names)
