"""`@record`: a frozen dataclass that is quick to define.

`@dataclass(frozen=True)` compiles six methods for each class. For the classes that the compiler needs, that
took a fifth of a small function's first call. Records have the same methods as closures.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform, overload

Class = TypeVar("Class", bound=type)


@overload
def record(cls: Class, /) -> Class: ...
@overload
def record(*, eq: bool) -> Callable[[Class], Class]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: Any = None, /, *, eq: bool = True) -> Any:
    """With `eq=False`, instances compare by identity."""
    if cls is None:
        return lambda cls: _define(cls, eq)
    return _define(cls, eq)


def _define(cls: Any, eq: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` would inspect the class to write one
    dataclass(cls, init=False, repr=False, eq=False)
    names = [x.name for x in fields(cls)]
    methods = {
        "__init__": _initializer(cls),
        "__setattr__": _refuse,
        "__delattr__": _refuse,
        "__repr__": _show,
    }
    if eq:
        key = attrgetter("__class__", *names)
        methods["__eq__"] = lambda self, other: type(other) is type(self) and key(self) == key(other)
        methods["__hash__"] = lambda self: hash(key(self))
    for name, method in methods.items():
        if name not in vars(cls):
            setattr(cls, name, method)
    return cls


def _initializer(cls: Any) -> Callable[..., None]:
    names, positional = {x.name for x in fields(cls)}, cls.__match_args__
    defaults = {x.name: x.default for x in fields(cls) if x.default is not MISSING}
    factories = {x.name: x.default_factory for x in fields(cls) if x.default_factory is not MISSING}
    finish = getattr(cls, "__post_init__", None)

    def initialize(self: Any, *values: Any, **named: Any) -> None:
        state = self.__dict__
        state |= defaults
        if values:
            state |= zip(positional, values)  # noqa: B905  (a keyword would double the cost)
        state |= named
        for name in factories:
            if name not in state:
                state[name] = factories[name]()
        if len(state) != len(names) or len(values) > len(positional) or not names.issuperset(named):
            raise TypeError(f"{cls.__name__} has the fields {sorted(names)}, and the arguments do not fit")
        if finish:
            finish(self)

    return initialize


def _refuse(self: object, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change the field {name!r}")


def _show(self: Any) -> str:
    return f"{type(self).__name__}({', '.join(f'{x.name}={getattr(self, x.name)!r}' for x in fields(self))})"
