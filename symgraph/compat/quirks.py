"""What `install` changes outside the `theano` modules, and the record with which `uninstall` undoes it."""

import collections
import collections.abc
import inspect
import re
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from symgraph.compat import tensors
from symgraph.compat.sparse import SparseType
from symgraph.graph.operators import METHODS, Operators
from symgraph.graph.shared import SharedVariable
from symgraph.graph.variable import EMULATED, Constant, Variable
from symgraph.sparse import SparseVariable

_undoing: list[Callable[[], None]] = []


def _set(owner: Any, name: str, value: Any) -> None:
    old = vars(owner)
    _undoing.append(
        partial(setattr, owner, name, old[name]) if name in old else partial(delattr, owner, name)
    )
    setattr(owner, name, value)


def _remove(owner: Any, name: str) -> None:
    _undoing.append(partial(setattr, owner, name, vars(owner)[name]))
    delattr(owner, name)


def undo() -> None:
    while _undoing:
        _undoing.pop()()


def patch_variables() -> None:
    # NumPy saw a variable as any other object, so `np.exp(x)` and `np.sum([x, y])` built graphs.
    _remove(Operators, "__array_ufunc__")
    _remove(Variable, "__array__")
    _set(Variable, "__array_priority__", 100)
    _set(Variable, "flatten", tensors.flatten)
    _set(Variable, "transfer", tensors.transfer)
    _set(Variable, "conj", tensors.real)
    _set(SparseVariable, "type", property(lambda x: SparseType(x.format, x.dtype)))
    _set(Constant, "value", property(lambda x: x.data))
    _set(SharedVariable, "zero", lambda x, borrow=False: x.set_value(np.zeros_like(x.get_value())))
    _set(Variable, "__bool__", _truth)
    wrappers: dict[str, Callable[[Any], Any]] = {"__getitem__": _taking_a_list_of_slices}
    wrappers |= dict.fromkeys(["__truediv__", "__rtruediv__"], tensors.giving_floatx)
    wrappers |= dict.fromkeys(["__lt__", "__le__", "__gt__", "__ge__"], _marking)
    _undoing.append(partial(METHODS.update, {name: METHODS[name] for name in wrappers}))
    METHODS.update({name: wrap(METHODS[name]) for name, wrap in wrappers.items()})
    EMULATED.add("float16")
    _undoing.append(EMULATED.clear)


def _taking_a_list_of_slices(getitem: Callable[[Variable, Any], Variable]) -> Any:
    def method(x: Variable, key: Any) -> Variable:
        has_slices = isinstance(key, list) and any(isinstance(item, slice) for item in key)
        return getitem(x, tuple(key) if has_slices else key)

    return method


def _marking(compare: Callable[[Variable, Any], Variable]) -> Any:
    def method(x: Variable, y: Any) -> Variable:
        result = compare(x, y)
        vars(result)["_is_from_operator"] = True
        return result

    return method


def _truth(x: Variable, usual: Callable[[Variable], bool] = Variable.__bool__) -> bool:
    """`if x < y` raised, but `if T.lt(x, y)` took its first branch."""
    if "_is_from_operator" in vars(x) or not (x.op and x.op.is_predicate):
        return usual(x)
    warnings.warn(
        f"{x} counts as true, as in Theano, whatever its value; T.switch makes a choice", stacklevel=2
    )
    return True


def _old_argument_spec(function: Any) -> Any:
    spec = collections.namedtuple("spec", "args varargs keywords defaults")
    return spec(*inspect.getfullargspec(function)[:4])


class _Casts:
    def __getitem__(self, dtype: Any) -> Callable[[Any], Any]:
        return lambda value: np.asarray(value).astype(dtype)


_OLD_NAMES: dict[Any, dict[str, Any]] = {
    np: {
        **{kind.__name__: kind for kind in (int, float, complex, object, str)},
        **dict.fromkeys(["Inf", "Infinity", "infty", "PINF"], np.inf),
        **{"NINF": -np.inf, "NaN": np.nan, "NAN": np.nan, "float_": np.float64, "string_": np.bytes_},
        **{"product": np.prod, "cumproduct": np.cumprod, "alltrue": np.all, "sometrue": np.any},
        **{"round_": np.round, "cast": _Casts(), "asscalar": lambda a: a.item()},
    },
    collections: {name: getattr(collections.abc, name) for name in collections.abc.__all__},
    inspect: {"getargspec": _old_argument_spec},
    time: {"clock": time.process_time},
}


def restore_old_names() -> None:
    for module, names in _OLD_NAMES.items():
        for name in names.keys() - vars(module).keys():
            _set(module, name, names[name])


def is_old_name(error: Exception) -> bool:
    """Whether `error` comes from a name that `restore_old_names` would give."""
    words = set(re.findall(r"[\w.]*\w", str(error).partition("\n")[0]))
    return isinstance(error, AttributeError | ImportError) and any(
        f"np.{name}" in words or {module.__name__, name} <= words
        for module, names in _OLD_NAMES.items()
        for name in names
    )
