"""Theano's classes of variable. They answer `isinstance`, and open the variables that Theano pickled."""

import io
import pickle
import zipfile
from types import SimpleNamespace
from typing import IO, Any, ClassVar

import numpy as np

from symgraph.compat.errors import unsupported
from symgraph.graph import variable
from symgraph.graph.shared import SharedVariable
from symgraph.graph.variable import Constant, Variable

_BOOKKEEPING = ("auto_name", "container", "data", "index", "name", "owner", "type")


class _StandsFor(type):
    actual: type | None

    def __instancecheck__(cls, instance: Any) -> bool:
        return type(instance) is cls.actual


def _finish(x: Variable, actual: type[Variable], state: dict[str, Any]) -> None:
    """Turn what was unpickled into a variable like any other, with the attributes that its user gave it."""
    x.__class__ = actual
    for name in state.keys() - _BOOKKEEPING:
        setattr(x, name, state[name])


class TensorType(variable.TensorType, metaclass=_StandsFor):
    __slots__ = ()
    actual: ClassVar[type] = variable.TensorType

    def __new__(cls, dtype: Any = None, broadcastable: Any = None, name: Any = None, **sizes: Any) -> Any:
        if dtype is broadcastable is None and not sizes:  # a pickle gives the arguments later
            return object.__new__(cls)
        return variable.TensorType(dtype, None if broadcastable is None else list(broadcastable), **sizes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A type for the old GPU back end held no dtype.
        variable.TensorType.__init__(self, state.get("dtype", "float32"), state["broadcastable"])
        object.__setattr__(self, "__class__", variable.TensorType)


class TensorVariable(Variable, metaclass=_StandsFor):
    __slots__ = ()
    actual = Variable

    def __init__(self, type: Any, owner: Any = None, index: Any = None, name: str | None = None) -> None:
        if owner is not None:
            raise unsupported("making a variable with an owner")
        super().__init__(type, name=name)
        self.__class__ = Variable  # type: ignore[assignment]

    def __setstate__(self, state: dict[str, Any]) -> None:
        Variable.__init__(self, state["type"], name=state["name"])
        if state["owner"] is not None:
            raise unsupported("an expression that Theano pickled")
        _finish(self, Variable, state)


class TensorConstant(Constant, metaclass=_StandsFor):
    __slots__ = ()
    actual = Constant

    def __setstate__(self, state: dict[str, Any]) -> None:
        Constant.__init__(self, np.array(state["data"]), state["name"])
        _finish(self, Constant, state)


class TensorSharedVariable(SharedVariable, metaclass=_StandsFor):
    __slots__ = ()
    actual: ClassVar[type | None] = SharedVariable

    def __setstate__(self, state: dict[str, Any]) -> None:
        SharedVariable.__init__(self, state["type"], state["name"])
        self.set_value(state["container"].storage[0])
        _finish(self, SharedVariable, state)


class _StandsForScalars(_StandsFor):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, SharedVariable) and instance.ndim == 0


class ScalarSharedVariable(TensorSharedVariable, metaclass=_StandsForScalars):
    __slots__ = ()


class GpuSharedVariable(TensorSharedVariable):
    """It opens as a variable on the processor, so nothing is ever one of these."""

    __slots__ = ()
    actual = None


class Record(SimpleNamespace):
    """A tag or a container, as Theano pickled it."""


def dump(obj: Any, file_handler: IO[bytes], protocol: int = pickle.DEFAULT_PROTOCOL) -> None:
    """`theano.misc.pkl_utils.dump`: a zip file of a pickle and, for `numpy.load` too, its arrays."""
    with zipfile.ZipFile(file_handler, "w", zipfile.ZIP_DEFLATED) as archive:
        names: dict[int, str] = {}
        stored: dict[int, tuple[str, Any]] = {}  # holding each array keeps its id its own

        class Pickler(pickle.Pickler):
            def persistent_id(self, item: Any) -> str | None:
                if isinstance(item, SharedVariable) and item.name not in (None, "pkl", *names.values()):
                    names.setdefault(id(item.cell[0]), str(item.name))
                if type(item) is not np.ndarray or item.dtype == object:
                    return None
                if id(item) not in stored:
                    stored[id(item)] = names.get(id(item), f"array_{len(stored)}"), item
                    with archive.open(stored[id(item)][0], "w", force_zip64=True) as member:
                        np.save(member, item)
                return f"ndarray.{stored[id(item)][0]}"

        pickled = io.BytesIO()
        Pickler(pickled, protocol).dump(obj)
        archive.writestr("pkl", pickled.getvalue())


def load(f: IO[bytes]) -> Any:
    with zipfile.ZipFile(f) as archive:
        arrays: dict[str, Any] = {}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, key: str) -> Any:
                kind, _, name = key.partition(".")
                if kind not in ("ndarray", "cuda_ndarray"):
                    raise unsupported(f"a stored {kind}")
                if name not in arrays:
                    arrays[name] = np.load(io.BytesIO(archive.read(name)))
                return arrays[name]

        return Unpickler(io.BytesIO(archive.read("pkl")), encoding="latin1").load()
