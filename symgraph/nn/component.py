"""The part of a layer that holds things: weights, state, inner layers and their names."""

import itertools
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from functools import wraps
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self
from urllib.parse import quote

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import SharedVariable
from symgraph.nn.arguments import whole
from symgraph.nn.columns import as_names
from symgraph.nn.context import RUNNING, Context
from symgraph.nn.functions import ACTIVATIONS, fingerprint
from symgraph.nn.initializers import draw, is_random

CLASSES: dict[str, type["Component"]] = {}  # all that a file may name
FORCED_DTYPE: ContextVar[str | None] = ContextVar("dtype", default=None)  # for finite differences
_IS_CONSTRUCTING = ContextVar("constructing", default=False)

_HOLDERS = list, tuple, dict
_BOOKKEEPING = {"_arguments", "_initializers", "_unseeded", "_carried", "_predictors", "weights", "state"}
_LANGUAGE = "symgraph.tensor", "symgraph.ops"  # where the functions of `T` are defined
_numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))


def class_name(cls: type) -> str:
    """How a file names a layer's class. Ours are free to move between modules."""
    return cls.__name__ if cls.__module__.startswith("symgraph.nn.") else f"{cls.__module__}.{cls.__name__}"


def _recording(construct: Callable[..., None]) -> Callable[..., None]:
    """Keeps a constructor's arguments, for `save`, and names and seeds the layers once they all exist."""

    @wraps(construct)
    def recorded(self: "Component", *args: Any, **kwargs: Any) -> None:
        if "_arguments" in vars(self):  # a subclass has called us
            return construct(self, *args, **kwargs)
        self._arguments = args, kwargs
        outer = _IS_CONSTRUCTING.set(True)
        try:
            construct(self, *args, **kwargs)
        finally:
            _IS_CONSTRUCTING.reset(outer)
        self._editable = frozenset(name for name in vars(self) if not name.startswith("_"))
        if "_initializers" not in vars(self):
            raise TypeError(f"{type(self).__name__}.__init__ must call super().__init__()")
        self._name_inner_layers()
        if self._frozen:
            self.freeze()
        if self._seed is not None:
            self._draw(self._seed, only_untouched=True)

    return recorded


class Slot(NamedTuple):
    """Where `load_weights` puts a tensor."""

    variables: tuple[SharedVariable, ...]  # each takes an equal part of its first axis
    is_transposed: bool = False
    term: int = 0  # which one it is, of the `terms` tensors whose sum is the value
    terms: int = 1


class Component:
    """Internal: subclass `Layer`."""

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _setting_names: ClassVar[
        tuple[str, ...]
    ] = ()  # the attributes on which the meaning of its weights depends
    _is_chain: ClassVar[bool] = False  # a Sequential
    _input_columns: Any = None
    _target_columns: Any = None
    _classes: Any = None
    _editable: frozenset[str] = frozenset()  # the public attributes that its constructor set
    _edited: frozenset[str] = frozenset()  # those of them that the program has set since
    _edit_count = 0

    def __init_subclass__(cls) -> None:
        CLASSES[class_name(cls)] = cls
        cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    def __init__(
        self,
        *,
        name: str | None = None,
        frozen: bool = False,
        dtype: Any = "float32",
        seed: int | None = None,
    ) -> None:
        if name is not None and not re.fullmatch(r"\w[\w-]*", name):  # it becomes a part of file names
            raise ValueError(f"a layer's name takes letters, digits, _ and -, not {name!r}")
        self.dtype: str = FORCED_DTYPE.get() or np.dtype(dtype).name
        if self.dtype not in ("float32", "float64"):
            raise ValueError(f"a layer's dtype is float32 or float64, not {self.dtype}")
        self.weights: dict[str, SharedVariable] = {}
        self.state: dict[str, SharedVariable] = {}  # saved, but not trained
        self._carried: dict[str, SharedVariable] = {}  # a row for each item, kept from batch to batch
        self._initializers: dict[str, Any] = {}
        self._unseeded: dict[str, int] = {}  # checksums of the values that no seed has fixed
        self._kind = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]+)", "_", type(self).__name__).lower().lstrip("_")
        self._given_name, self._name = name, name or f"{self._kind}_{next(_numbers[self._kind])}"
        self._frozen = bool(frozen)
        self._seed = None if seed is None else whole("seed", seed, least=0)

    if not TYPE_CHECKING:  # which would then accept any attribute

        def __setattr__(self, name, value):
            """Notes an edit, such as `net.head = Dense(512, 3)`, for compiled code and files to follow."""
            is_new = name in self._editable and vars(self).get(name) is not value
            if is_new and not (_IS_CONSTRUCTING.get() or RUNNING.get()):
                self._edited, self._edit_count = self._edited | {name}, self._edit_count + 1
            super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"

    # Variables

    def add_weight(self, name: str, shape: Sequence[int], init: Any = "glorot_uniform") -> SharedVariable:
        """A value to train. `init` is a name, a number, an array, or a function of an rng and a shape."""
        return self._add(self.weights, name, tuple(shape), init, self.dtype)

    def add_state(self, name: str, shape: Sequence[int], init: Any = "zeros") -> SharedVariable:
        """A value that is saved but not trained. `forward` puts its next one in `context.updates`."""
        return self._add(self.state, name, tuple(shape), init, self.dtype)

    def add_key(self, name: str = "key") -> SharedVariable:
        """The state of the layer's random numbers, for `context.uniform`."""
        key = self._add(self.state, name, (), _random_key, "uint64")
        drawing = Context()
        drawing.uniform(key, T.zeros([1]))
        key.default_update = drawing.updates[key]  # so that it moves on even without `context.updates`
        return key

    def _add(self, table: dict[str, Any], name: str, shape: Any, init: Any, dtype: str) -> SharedVariable:
        if running := RUNNING.get():
            raise TypeError(
                f"{type(running[0]).__name__}.forward makes the variable {name} of a {type(self).__name__}, "
                "which would be new in each pass, and never trained or saved: "
                "make layers and weights in __init__, and keep the layers in attributes"
            )
        if not name.isidentifier() or name in self._initializers:
            raise ValueError(f"{self.name} cannot call a variable {name!r}: that is taken, or no identifier")
        value = draw(init, np.random.default_rng(), shape, dtype)
        self._initializers[name] = init
        if is_random(init):
            self._unseeded[name] = zlib.crc32(value)
        table[name] = variable = sg.shared(value, f"{self.name}.{name}", shape=shape)
        return variable

    @property
    def parameters(self) -> list[SharedVariable]:
        """The weights to train: those of every layer in this one that is not frozen."""
        return [weight for layer in self._walk() if not layer._frozen for weight in layer.weights.values()]

    def variables(self) -> dict[str, SharedVariable]:
        """Every weight and state, by a name such as "dense_1.W"."""
        layers = self.named_layers().items()
        return {f"{name}.{key}": x for name, one in layers for key, x in (one.weights | one.state).items()}

    def _variables_by_path(self) -> dict[str, SharedVariable]:
        """Every weight and state, by the name that it has in a file, such as "layers.0.W"."""
        layers = self._layers_by_path().items()
        return {joined(path, key): x for path, one in layers for key, x in (one.weights | one.state).items()}

    def _slots(self) -> dict[str, Slot]:
        """The layer's own variables, by the names of the tensors that fill them."""
        return {key: Slot((x,)) for key, x in (self.weights | self.state).items()}

    def _torch_slots(self) -> dict[str, Slot]:
        """The same for tensors in PyTorch's layout, which may have its names or ours."""
        slots = self._slots()
        return slots | {name: slots[key] for name, key in self._torch_names().items() if key in slots}

    def _torch_names(self) -> dict[str, str]:
        """Our name for each of PyTorch's, where the tensor is the same."""
        return {}

    def _carried_variables(self) -> dict[str, SharedVariable]:
        layers = self._layers_by_path().items()
        return {joined(path, key): x for path, one in layers for key, x in one._carried.items()}

    @property
    def input_columns(self) -> Any:
        """The columns of the first data frame that the net was trained on. Later frames must have them."""
        return self._first_layer()._input_columns

    @input_columns.setter
    def input_columns(self, names: Any) -> None:
        self._first_layer()._input_columns = as_names(names)

    @property
    def target_columns(self) -> Any:
        """The same for a frame of several targets. They name the columns of the net's output."""
        return self._target_columns

    @target_columns.setter
    def target_columns(self, names: Any) -> None:
        self._target_columns = as_names(names)

    @property
    def classes(self) -> Any:
        """The string labels, in the order of the net's scores; for several outputs, a dict of such lists."""
        if isinstance(self._classes, dict):
            return {key: list(names) for key, names in self._classes.items()}
        return None if self._classes is None else list(self._classes)

    @classes.setter
    def classes(self, labels: Any) -> None:
        if isinstance(labels, str):
            raise TypeError(f"classes are a list of labels, not the single string {labels!r}")
        classes = as_names(labels)
        for names in classes.values() if isinstance(classes, dict) else [classes or ()]:
            if len(set(names)) < len(names):
                raise ValueError(f"the class {Counter(names).most_common(1)[0][0]!r} is listed twice")
        self._classes = classes

    @property
    def _data_names(self) -> dict[str, Any]:
        """All that the net has learnt of the names in its data. Files store these by these keys."""
        return {name: getattr(self, name) for name in ("input_columns", "target_columns", "classes")}

    @_data_names.setter
    def _data_names(self, names: dict[str, Any]) -> None:
        for name in self._data_names:
            setattr(self, name, names.get(name))

    def _first_layer(self) -> "Component":
        """The layer that reads the input. It keeps the columns, so that they go with it into other nets."""
        return self

    def initialize(self, seed: int | None = None) -> None:
        """Draw all weights afresh, and forget all statistics, columns and classes."""
        self._draw(seed, only_untouched=False)
        self._data_names = {}
        self.reset_state()

    def _draw(self, seed: int | None, only_untouched: bool) -> None:
        """A net's seed leaves alone the weights that were trained, loaded, set or seeded before."""
        rng = np.random.default_rng(seed)
        for layer in self._walk():
            for name, variable in (layer.weights | layer.state).items():
                checksum = layer._unseeded.pop(name, None)
                if not only_untouched or (
                    checksum is not None and checksum == zlib.crc32(variable.get_value())
                ):
                    shape: Any = variable.type.shape
                    variable.set_value(draw(layer._initializers[name], rng, shape, variable.dtype))

    def reset_state(self) -> None:
        """Make stateful layers forget the sequences so far. The next batch may have any size."""
        for variable in self._carried_variables().values():
            variable.set_value(variable.get_value()[:0])

    @contextmanager
    def fresh_state(self) -> Iterator[None]:
        """Inside the block, stateful layers start afresh. After it, they go on where they were."""
        kept = {variable: variable.get_value() for variable in self._carried_variables().values()}
        self.reset_state()
        try:
            yield
        finally:
            for variable, value in kept.items():
                variable.set_value(value)

    # Structure

    def _children(self) -> list[Any]:
        return [layer for _, layer in _layers_in(vars(self), skipped=_BOOKKEEPING)]

    def _makeup(self) -> dict[Any, int]:
        """Its layers, each with the number of its edits. Compiled code holds for as long as this does."""
        return {layer: layer._edit_count for layer in self._walk()}

    def _layers_by_path(self) -> dict[str, Any]:
        """This layer, at "", and all those in it, at paths such as "blocks.0.query".

        A layer with several paths goes by the shortest, and then by the first in alphabetical order, so the
        order in which a constructor sets its attributes does not count.
        """
        paths: dict[Component, str] = {self: ""}
        for steps, child in _layers_in(vars(self), skipped=_BOOKKEEPING):
            start = joined(*itertools.starmap(_step, steps))
            for rest, layer in child._layers_by_path().items():
                path = joined(start, rest)
                paths[layer] = min(path, paths.get(layer, path), key=lambda x: (x.count("."), x))
        return {path: layer for layer, path in paths.items()}

    def _stored_kind(self) -> str | None:
        """The class that a file records. A user's class that holds other layers may be renamed."""
        is_users = class_name(type(self)) != type(self).__name__
        return None if is_users and self._children() else type(self).__name__

    def _stored_settings(self) -> dict[str, Any]:
        """What its weights' meaning depends on, as JSON. An attribute that holds an activation counts."""
        found: dict[str, Any] = {"given name": self._given_name}
        for name, value in vars(self).items():
            if name in self._setting_names:
                found[name] = list(value) if isinstance(value, tuple) else value
            elif name.startswith("_") or isinstance(value, Component | sg.Variable | sg.Function):
                continue
            elif isinstance(value, str) and value in ACTIVATIONS:
                found[name] = value
            elif callable(value) and str(getattr(value, "__module__", "")).startswith(_LANGUAGE):
                found[name] = fingerprint(value)
        return found

    def _walk(self) -> list[Any]:
        return list(dict.fromkeys([self, *(layer for child in self._children() for layer in child._walk())]))

    def named_layers(self) -> dict[str, Any]:
        """This layer and all those in it. Those given no name are numbered from 1, whatever came before."""
        layers = self._walk()
        given = Counter(layer._given_name for layer in layers)
        if repeated := [name for name, count in given.items() if name and count > 1]:
            raise ValueError(f"two layers are named {repeated[0]!r}")
        found: dict[str, Any] = {}
        numbers: dict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        for layer in layers:
            numbered = (f"{layer._kind}_{number}" for number in numbers[layer._kind])
            found[layer._given_name or next(x for x in numbered if x not in found and x not in given)] = layer
        return found

    @property
    def name(self) -> str:
        return self._name

    def _name_inner_layers(self) -> None:
        """A layer may be in several nets. It goes by the name that it has in the one last used."""
        for name, layer in list(self.named_layers().items())[1:]:
            layer._name = name
            for key, variable in (layer.weights | layer.state | layer._carried).items():
                variable.name = f"{name}.{key}"

    @property
    def frozen(self) -> bool:
        """A frozen layer keeps its weights and statistics. Gradients still flow through it."""
        return self._frozen

    @frozen.setter
    def frozen(self, frozen: bool) -> None:
        for layer in self._walk():
            layer._frozen = bool(frozen)

    def freeze(self) -> Self:
        self.frozen = True
        return self

    def unfreeze(self) -> Self:
        self.frozen = False
        return self

    def _frozen_paths(self) -> list[str]:
        return sorted(path for path, layer in self._layers_by_path().items() if layer._frozen)

    def _freeze_only(self, paths: Sequence[str]) -> None:
        for path, layer in self._layers_by_path().items():
            layer._frozen = path in paths


def _random_key(rng: np.random.Generator, shape: Any) -> Any:
    return rng.integers(1 << 64, dtype="uint64")


def joined(*steps: str) -> str:
    return ".".join(filter(None, steps))


def _layers_in(
    value: Any, steps: tuple[Any, ...] = (), skipped: Container[str] = ()
) -> Iterator[tuple[tuple[Any, ...], Component]]:
    """The layers in a dict, a list or a tuple, at any depth, each with the `_step`s that lead to it."""
    for position, (key, item) in enumerate(value.items() if isinstance(value, dict) else enumerate(value)):
        if isinstance(item, Component):
            yield (*steps, (value, key, position)), item
        elif isinstance(item, _HOLDERS) and item and key not in skipped:
            yield from _layers_in(item, (*steps, (value, key, position)))


def _step(holder: Any, key: Any, position: int) -> str:
    """A position, an attribute's name or a dict's key as one step of a path, with no dot or slash."""
    if not isinstance(holder, dict):
        return str(holder._fields[position] if hasattr(holder, "_fields") else position)
    if isinstance(key, str):
        mark, text = "" if key else "#", str.__str__(key)
    elif isinstance(key, int | float | tuple | np.generic | Enum):
        mark, text = "#", str(key)
    else:  # the text of another object may hold its address
        mark, text = "@", str(position)
    return mark + quote(text, safe="").replace(".", "%2E")
