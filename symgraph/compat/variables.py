"""Theano's operators and methods on variables and their types, where they differ from symgraph's."""

import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import symgraph.tensor as T
from symgraph.compat import tensors
from symgraph.compat.errors import Missing
from symgraph.compat.graphs import reading
from symgraph.compat.sparse import SparseType
from symgraph.graph import shared
from symgraph.graph.operators import METHODS
from symgraph.graph.shared import SharedVariable
from symgraph.graph.variable import Constant, TensorType, Variable
from symgraph.sparse import SparseVariable

Operator = Callable[[Variable, Any], Any]


def _for_programs(plain: Operator, quirk: Callable[[Operator, Variable, Any], Any]) -> Operator:
    """symgraph's own code uses the operators too, and needs them as they are."""

    def method(x: Variable, y: Any) -> Any:
        is_ours = sys._getframe(1).f_globals.get("__name__", "").startswith("symgraph.")
        return plain(x, y) if is_ours else quirk(plain, x, y)

    return method


def _index(getitem: Operator, x: Variable, key: Any) -> Any:
    """A list that holds slices was a tuple. After `None`, unit axes that the key left out were dropped."""
    if isinstance(key, list) and any(isinstance(item, slice) for item in key):
        key = tuple(key)
    items, part = key if isinstance(key, tuple) else (key,), getitem(x, key)
    others = [item for item in items if item is not None]
    is_basic = all(isinstance(item, int | slice) or getattr(item, "ndim", None) == 0 for item in others)
    left_out = x.broadcastable[len(others) :]
    if len(others) < len(items) and is_basic and left_out and all(left_out):
        return T.squeeze(part, range(-len(left_out), 0))
    return part


def _compare(compare: Operator, x: Variable, y: Any) -> Any:
    result = compare(x, y)
    result._is_from_operator = True
    return result


def _truth(x: Variable, usual: Callable[[Variable], bool] = Variable.__bool__) -> bool:
    """`if x < y` raised, but `if T.lt(x, y)` took its first branch."""
    if "_is_from_operator" in vars(x) or not (x.op and x.op.is_predicate):
        return usual(x)
    warnings.warn(
        f"{x} counts as true, as in Theano, whatever its value; T.switch makes a choice", stacklevel=2
    )
    return True


_ARITHMETIC = [
    f"{side}{name}" for side in ("", "r") for name in ("add", "sub", "mul", "floordiv", "mod", "pow")
]
_QUIRKS: dict[str, Any] = {
    "getitem": _index,
    **dict.fromkeys(["truediv", "rtruediv"], tensors.divided),
    **dict.fromkeys(["lt", "le", "gt", "ge"], _compare),
    **dict.fromkeys(_ARITHMETIC, lambda operator, x, y: operator(*tensors.typed_integers(x, y))),
}
OPERATORS = {f"__{name}__": _for_programs(METHODS[f"__{name}__"], quirk) for name, quirk in _QUIRKS.items()}


_DEFAULT_UPDATE = vars(SharedVariable)["default_update"]


def _default_update(x: SharedVariable) -> Any:
    """Programs ask `hasattr(x, "default_update")`, and remove one with `del`."""
    if (update := _DEFAULT_UPDATE.__get__(x)) is None:
        raise AttributeError(f"{x} has no default_update")
    return update


def _cloned_type(kind: TensorType, dtype: Any = None, broadcastable: Any = None) -> TensorType:
    return TensorType(dtype or kind.dtype, kind.broadcastable if broadcastable is None else broadcastable)


def _filtered(kind: TensorType, data: Any, strict: bool = False, allow_downcast: bool | None = None) -> Any:
    return shared.convert(data, kind(), allow_downcast, strict)


ATTRIBUTES: dict[type, dict[str, Any]] = {
    Variable: {
        "__array_priority__": 100,
        "__bool__": _truth,
        **{f"__{name}__": getattr(Variable, name) for name in ("ceil", "floor", "trunc")},
        **dict.fromkeys(["conj", "conjugate"], tensors.real),
        "flatten": tensors.flatten,
        "imag": property(T.zeros_like),
        "real": property(tensors.real),
        "shape": property(lambda x: reading(T.shape(x), x)),
        "transfer": tensors.transfer,
        **Missing.named("a variable's {}", "clients get_parents index"),
    },
    Constant: {"value": property(lambda x: x.data)},
    SharedVariable: {
        "default_update": property(
            _default_update,
            _DEFAULT_UPDATE.__set__,
            lambda x: setattr(x, "default_update", None),
        ),
        "zero": lambda x, borrow=False: x.set_value(np.zeros_like(x.get_value())),
        **Missing.named("a shared variable's {}", "container"),
    },
    SparseVariable: {"type": property(lambda x: SparseType(x.format, x.dtype))},
    TensorType: {
        "clone": _cloned_type,
        "filter": _filtered,
        "make_variable": TensorType.__call__,
        "numpy_dtype": property(lambda kind: np.dtype(kind.dtype)),
        **Missing.named(
            "a type's {}", "filter_variable is_valid_value value_zeros values_eq values_eq_approx"
        ),
    },
}
