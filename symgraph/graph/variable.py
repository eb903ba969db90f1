"""The graph: an `Apply` node applies an `Op` to some `Variable`s, and gives one or more new ones."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import lru_cache
from operator import attrgetter, is_
from typing import Any, ClassVar, NamedTuple, Protocol, Self, dataclass_transform

import numpy as np
from numpy.typing import NDArray

from symgraph.graph.arguments import unmasked_array
from symgraph.graph.operators import Operators
from symgraph.graph.origin import Origin, current_origin, record
from symgraph.graph.sizes import PLAIN, UNKNOWN, Dims, Operand, RuleError, Sizes
from symgraph.graph.tracing import default_float, style_of_caller, symbolic_error

Array = NDArray[Any]

FLOATS = ("float16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
INTEGERS = (*SIGNED, *UNSIGNED)
COMPLEX = ("complex64", "complex128")
INEXACT = (*FLOATS, *COMPLEX)  # the dtypes that have gradients
DTYPES = ("bool", *INTEGERS, *INEXACT)
MAX_RANK = 32
_NAMES = {np.dtype(name): name for name in DTYPES}  # NumPy takes microseconds to spell one


def dtype_name(dtype: Any) -> str:
    """The name of a supported dtype; None and "floatX" mean `config.floatX`."""
    if dtype is None or isinstance(dtype, str):
        if dtype in DTYPES:
            return str(dtype)
        if dtype in (None, "floatX"):
            return default_float()
    name: str = _NAMES.get(found := np.dtype(dtype)) or found.name
    if name not in DTYPES:
        raise TypeError(f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")
    return name


@dataclass(frozen=True, init=False, slots=True)
class TensorType:
    """A dtype, a shape of ints or None, and whether the value is weak (it never widens a float)."""

    dtype: str
    shape: tuple[int | None, ...]
    weak: bool

    def __init__(
        self,
        dtype: Any,
        broadcastable: Sequence[bool] | None = None,
        *,
        shape: Sequence[int | None] | None = None,
        weak: bool = False,
    ) -> None:
        if broadcastable is not None and shape is None:
            if not all(flag in (True, False) for flag in broadcastable):
                raise TypeError(f"broadcastable holds booleans, not {broadcastable}; pass sizes as shape=")
            shape = [1 if flag else None for flag in broadcastable]
        elif shape is None or broadcastable is not None:
            raise TypeError("a TensorType takes either broadcastable or shape")
        if len(shape) > MAX_RANK:
            raise ValueError(f"a tensor has at most {MAX_RANK} axes, not {len(shape)}")
        sizes = tuple(None if size is None else size.__index__() for size in shape)
        if any(size is not None and size < 0 for size in sizes):
            raise ValueError(f"a size cannot be negative: {sizes}")
        object.__setattr__(self, "dtype", dtype_name(dtype))
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "weak", weak)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return tuple(size == 1 for size in self.shape)

    def admits(self, shape: Sequence[int | None]) -> bool:
        """Whether a value of `shape` could have this type."""
        return len(shape) == self.ndim and all(
            a is None or b is None or a == b for a, b in zip(self.shape, shape, strict=True)
        )

    def __call__(self, name: str | None = None) -> Variable:
        return Variable(self, name=name)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join('?' if size is None else str(size) for size in self.shape)}]"


@lru_cache(maxsize=1024)
def _result_type(dtype: str, shape: Dims, weak: bool) -> TensorType:
    """A graph has few distinct types, and checking one costs as much as the rest of building a node."""
    return TensorType(dtype, shape=[None if size is UNKNOWN else size for size in shape], weak=weak)


@lru_cache(maxsize=1024)
def _operand_of(shape: tuple[int | None, ...]) -> Operand:
    return Operand(tuple(UNKNOWN if size is None else size for size in shape))


@dataclass(frozen=True, eq=False)
class Cotangent:
    """The gradient of the cost with respect to one variable, as it travels back through the graph."""

    value: Variable
    # The elements that the cost reads, as a boolean tensor of the value's shape. None means all of them.
    # The others keep a gradient of exactly zero, even behind an infinite or NaN slope.
    selected: Variable | None = None
    only_if: tuple[Variable, bool] | None = None  # it counts only when this condition has this value
    addends: tuple[Cotangent, ...] = ()  # the two cotangents of the same shape that it is the sum of

    @property
    def parts(self) -> list[Variable]:
        """The value, and the selection if there is one."""
        return [self.value] if self.selected is None else [self.value, self.selected]

    def mapped(self, move: Callable[[Variable], Variable]) -> Cotangent:
        """Apply a function that only moves or adds elements to both the value and the selection."""
        return Cotangent(move(self.value), None if self.selected is None else move(self.selected))


# The derivative of one variable along a direction in the inputs. It has the same two parts as a cotangent:
# `selected` marks the elements that depend on the seeded ones, and the others are exactly zero.
Tangent = Cotangent


class Batched(NamedTuple):
    """A variable under `vmap`. A mapped value has the rows along a new axis 0; all rows share any other."""

    value: Variable
    is_mapped: bool


class BackwardPass(Protocol):
    """What a VJP rule may ask of the pass that calls it."""

    def wants(self, x: Variable) -> bool:
        """Whether the cotangent of `x` is needed."""

    def through_body(
        self, seeds: Mapping[Variable, Cotangent], targets: Sequence[Variable]
    ) -> dict[Variable, Cotangent]:
        """Differentiate a closed graph that the op holds, such as the step of a loop."""

    def for_all_rows(self, leaves: Mapping[Variable, Batched], output: Variable, size: Variable) -> Variable:
        """Batch a closed graph. `output` must depend on a mapped leaf."""


class ForwardPass(Protocol):
    """What a JVP rule may ask of the pass that calls it."""

    def wants(self, y: Variable) -> bool:
        """Whether the tangent of the result `y` is needed."""

    def through_body(
        self, seeds: Mapping[Variable, Tangent], outputs: Sequence[Variable]
    ) -> dict[Variable, Tangent]:
        """The tangents of a closed graph that the op holds. An output whose tangent is zero has no entry."""

    def total(self, parts: Sequence[Tangent | None]) -> Tangent | None:
        """The sum of these tangents."""

    def by_linearity(self, out: Variable, ts: Sequence[Tangent | None]) -> Tangent | None:
        """Apply the op to the tangents of its `linear_inputs`."""

    def by_transposition(self, node: Apply, ts: Sequence[Tangent | None]) -> Sequence[Tangent | None]:
        """Derive the tangents from the op's VJP rule."""

    def differs_from_reverse(self) -> None:
        """Note that this JVP is not the transpose of the op's VJP, so `jacobian` must not choose it."""


class BatchPass(Protocol):
    """What a batch rule may ask of the pass that calls it."""

    size: Variable  # the number of rows

    def wants(self, y: Variable) -> bool:
        """Whether the result `y` is used."""

    def through_body(
        self, leaves: Mapping[Variable, Batched], outputs: Sequence[Variable], size: Variable
    ) -> list[Batched]:
        """Batch a closed graph that the op holds. `size` is the number of rows, as that graph reads it."""


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
@dataclass(frozen=True)
class Op:
    """A primitive. Each kind is a frozen dataclass of its parameters, so equal ops compute the same thing.

    Its rules are `dtypes`, `shapes`, `compute` (the NumPy reference), `vjp`, `jvp` and `batch`. An op with
    one result may write the shorter `dtype`, `shape`, `evaluate`, `input_vjp`, `input_jvp` and `batched`.
    """

    constructors: ClassVar[dict[str, Callable[..., Any]]] = {}  # by name, for unpickling
    size_inputs: ClassVar[slice] = slice(0)  # the inputs whose values the shape rule reads
    copied_inputs: ClassVar[slice] = slice(0)  # if not empty, each element of the result is one of theirs
    takes_complex: ClassVar[bool] = False  # an op that only copies elements takes them anyway
    is_predicate: ClassVar[bool] = False
    is_lazy: ClassVar[bool] = False  # its first input chooses which of the other two is computed
    is_costly: ClassVar[bool] = False  # a loop stores its result for the gradient, and does not recompute it
    may_be_weak: ClassVar[bool] = True  # whether the result is weak when the first input is
    folds: ClassVar[bool] = True  # whether it may run while compiling, if its inputs are constants

    def __init_subclass__(cls) -> None:
        Op.constructors[cls.__name__] = cls

    @staticmethod
    def from_name(name: str, parameters: Mapping[str, Any]) -> Any:
        if name not in Op.constructors:
            raise ValueError(f"this pickle uses the op {name}, which this symgraph does not have")
        return Op.constructors[name](**parameters)

    def __new__(cls, *arguments: Any, **parameters: Any) -> Self:
        # Making every kind a dataclass at once would double the time of `import symgraph`.
        if cls not in _finished_kinds:
            with _finishing:
                for kind in reversed(cls.__mro__):
                    if issubclass(kind, Op) and kind not in _finished_kinds:
                        _finished_kinds.add(_with_fields(kind) if kind.__annotations__ else kind)
        return super().__new__(cls)

    @property
    def name(self) -> str:
        return type(self).__name__

    def size_operands(self, inputs: Sequence[Variable]) -> Sequence[Variable]:
        return inputs[self.size_inputs]

    @property
    def sets_sizes(self) -> bool:
        """Whether a size of its results is known only once it has run."""
        return False

    @property
    def linear_inputs(self) -> slice:
        """The inputs in which, taken together, the op is linear. Its JVP then needs no rule."""
        return self.copied_inputs

    def may_fail(self, node: Apply) -> bool:
        """Whether some values make it raise, or it has an effect. It must then run only where it is asked."""
        return False

    def weak(self, *inputs: Variable) -> bool:
        return self.may_be_weak and inputs[0].type.weak

    def dtypes(self, *inputs: Variable) -> Sequence[str]:
        return [self.dtype(*inputs)]

    def shapes(self, sizes: Sizes, *inputs: Operand) -> Sequence[Dims]:
        return [self.shape(sizes, *inputs)]

    def compute(self, *values: Array) -> Sequence[Any]:
        return [self.evaluate(*values)]

    def vjp(
        self, node: Apply, gs: Sequence[Cotangent | None], backward: BackwardPass
    ) -> Sequence[Cotangent | None]:
        """The vector-Jacobian product: each input's cotangent, given each result's. None is zero."""
        (g,), (out,) = gs, node.outputs
        assert g is not None
        return [self.input_vjp(g, out, k) if backward.wants(x) else None for k, x in enumerate(node.inputs)]

    def jvp(
        self, node: Apply, ts: Sequence[Tangent | None], forward: ForwardPass
    ) -> Sequence[Tangent | None]:
        """The Jacobian-vector product: each result's tangent, given each input's. None is zero."""
        out = node.outputs[0]
        if type(self).input_jvp is not Op.input_jvp:
            return [forward.total([t and self.input_jvp(t, out, k) for k, t in enumerate(ts)])]
        if self.linear_inputs != slice(0):
            return [forward.by_linearity(out, ts)]
        return forward.by_transposition(node, ts)

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        """The results for all rows at once. Some input is mapped, but no size is. None asks for a loop."""
        result = self.batched(node.outputs[0], xs, rows)
        return None if result is None else [Batched(result, True)]

    def batch_some(
        self, node: Apply, xs: Sequence[Batched], rows: BatchPass, taken: Variable
    ) -> Sequence[Batched] | None:
        """As `batch`, for an op that may fail, where no row but the `taken` ones may make it fail."""
        return None

    def dtype(self, *inputs: Variable) -> str:
        return inputs[0].dtype

    def shape(self, sizes: Sizes, *inputs: Operand) -> Dims:
        return inputs[0].shape

    def evaluate(self, *values: Array) -> Any:
        raise NotImplementedError(self.name)

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        """The cotangent of `out.inputs[position]`, given the cotangent `g` of `out`."""
        raise NotImplementedError(f"{self.name} has no gradient")

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        """The part of `out`'s tangent that comes from the tangent `t` of `out.inputs[position]`."""
        raise NotImplementedError(self.name)

    def linear_selection(self, out: Variable, inputs: Sequence[Variable]) -> Variable | None:
        """The selection in a linear op's tangent. `inputs` has selections in place of the linear inputs."""
        return self.apply(inputs).outputs[0]

    def batched(self, out: Variable, xs: Sequence[Batched], rows: BatchPass) -> Variable | None:
        """`out` for all rows at once, along a new axis 0."""
        return None

    def __call__(self, *inputs: Variable) -> Variable:
        """The first result. `apply(inputs).outputs` gives them all."""
        return self.apply(inputs).outputs[0]

    def apply(self, inputs: Sequence[Variable]) -> Apply:
        operands = [variable.operand for variable in inputs]
        try:
            for position, x in enumerate(inputs):
                if x.type.dtype in COMPLEX and not self.takes_complex and self.copied_inputs == slice(0):
                    raise RuleError(f"{self.name} takes no complex numbers like {{{position}}}", TypeError)
            shapes, weak = self.shapes(PLAIN, *operands), self.weak(*inputs)
            types = [
                _result_type(dtype_name(dtype), tuple(shape), weak)
                for dtype, shape in zip(self.dtypes(*inputs), shapes, strict=True)
            ]
        except RuleError as error:
            raise user_error(error, inputs, operands, current_origin()) from None
        return Apply(self, inputs, types)

    def __repr__(self) -> str:
        shown = [f"{x.name}={getattr(self, x.name)!r}" for x in fields(self) if x.repr]
        return f"{type(self).__qualname__}({', '.join(shown)})"

    def __str__(self) -> str:
        parameters = [(x.name, getattr(self, x.name), x) for x in fields(self)]
        shown = [f"{name}={value}" for name, value, x in parameters if x.repr and value != x.default]
        return f"{self.name}{{{', '.join(shown)}}}" if shown else self.name


def _with_fields(kind: Any) -> Any:
    """Make it a frozen dataclass. Closures take half the time of the methods that `dataclass` compiles."""
    kind.__doc__ = kind.__doc__ or kind.__name__  # or `dataclass` would inspect the class to write one
    compared = [x for x in fields(dataclass(frozen=True, eq=False, repr=False)(kind)) if x.compare]
    key = attrgetter("__class__", *(x.name for x in compared))
    hashed = attrgetter("__class__", *(x.name for x in compared if x.hash is not False))
    kind.__eq__ = lambda self, other: key(self) == key(other) if type(other) is type(self) else NotImplemented
    kind.__hash__ = lambda self: hash(hashed(self))
    return kind


_finished_kinds, _finishing = {Op}, threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_finishing.acquire, after_in_parent=_finishing.release, after_in_child=_finishing.release
    )


class Apply:
    """A node of the graph: an op, the variables that it is applied to, and those that it gives."""

    __slots__ = ("inputs", "op", "origin", "outputs")

    def __init__(
        self, op: Op, inputs: Sequence[Variable], types: Sequence[TensorType], origin: Origin | None = None
    ) -> None:
        self.op, self.inputs, self.origin = op, list(inputs), origin or current_origin()
        self.outputs = [Variable(type, owner=self, index=index) for index, type in enumerate(types)]

    def with_inputs(self, inputs: Sequence[Variable]) -> Apply:
        """The same op on other inputs, keeping the results' types and names, and the user's line."""
        if len(inputs) != len(self.inputs):
            raise ValueError(f"{self.op.name} has {len(self.inputs)} inputs here, not {len(inputs)}")
        if all(map(is_, inputs, self.inputs)):
            return self
        node = Apply(self.op, inputs, [y.type for y in self.outputs], self.origin)
        for new, old in zip(node.outputs, self.outputs, strict=True):
            new.name = old.name
        return node

    def vjp(self, gs: Sequence[Cotangent | None], backward: BackwardPass) -> Sequence[Cotangent | None]:
        return self.op.vjp(self, gs, backward)

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.inputs))})"


class Variable(Operators):
    """A symbolic tensor: a leaf, or result number `index` of the node `owner`. Only its name may change."""

    __slots__ = ("__dict__", "__weakref__", "index", "inputs", "name", "op", "origin", "owner", "type")

    def __init__(
        self, type: TensorType, name: str | None = None, owner: Apply | None = None, index: int = 0
    ) -> None:
        self.type, self.name, self.owner, self.index = type, name, owner, index
        # These repeat the owner's, so that a rewrite rule can match a whole expression in one pattern.
        self.op: Op | None = owner.op if owner else None
        self.inputs: tuple[Variable, ...] = tuple(owner.inputs) if owner else ()
        self.origin = owner.origin if owner else current_origin()
        record(self)

    @property
    def dtype(self) -> str:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    @property
    def broadcastable(self) -> tuple[bool, ...]:
        return self.type.broadcastable

    @property
    def operand(self) -> Operand:
        return _operand_of(self.type.shape)

    def with_inputs(self, inputs: Sequence[Variable]) -> Variable:
        """The same result of the same op, on other inputs."""
        return self.owner.with_inputs(inputs).outputs[self.index] if self.owner else self

    def clone(self) -> Variable:
        """A new input of this type and name."""
        return self.type(self.name)

    def __bool__(self) -> bool:
        if style_of_caller() is None:
            if "_truth" in self.__dict__:  # the result of `==` or `!=`, which `in` and `list.index` test
                return bool(self.__dict__["_truth"])
            if self.op is None or not self.op.is_predicate:
                return True
        raise symbolic_error(
            f"{self} has no truth value until the function runs",
            "Use np.where, T.switch or sg.ifelse for `if`, and sg.while_loop for `while`. Use &, | and ~ "
            "for `and`, `or` and `not`, and np.maximum and np.minimum for `max` and `min`.",
        )

    def __repr__(self) -> str:
        if self.name is not None:
            return str(self.name)
        if self.op is None:
            return f"<{self.type}>"
        shown = (repr(x) if x.op is None or x.name is not None else "..." for x in self.inputs[:3])
        return f"{self.op.name}({', '.join(shown)})"


class Constant(Variable):
    __slots__ = ("data", "exact")

    def __init__(self, data: Array, name: str | None = None, exact: complex | None = None) -> None:
        """`exact` is the Python number that a weak constant stands for. `data` must not be shared."""
        super().__init__(_result_type(dtype_name(data.dtype), data.shape, exact is not None), name=name)
        data.flags.writeable = False
        self.data, self.exact = data, exact

    @property
    def operand(self) -> Operand:
        return Operand.of(self.data)

    def clone(self) -> Constant:
        return Constant(self.data, self.name, self.exact)

    def __repr__(self) -> str:
        return str(self.data) if self.name is None and self.ndim == 0 else super().__repr__()


def constant(value: Any, name: str | None = None, ndim: int | None = None, dtype: Any = None) -> Constant:
    """A copy of `value` as a variable. Python numbers are weak unless `dtype` is given."""
    exact = value if dtype is None and type(value) in (int, float, complex) else None
    if type(exact) is complex:
        dtype = np.result_type(default_float(), np.complex64)
    if type(exact) is float or dtype is not None:
        dtype = dtype_name(dtype)
    if dtype is not None and dtype not in COMPLEX and np.iscomplexobj(value):
        raise TypeError(f"a constant of {dtype} would lose the imaginary part of {value!r:.60}")
    with np.errstate(over="ignore"):
        data = np.array(unmasked_array(value, dtype), order="C", ndmin=ndim or 0)
    if data.dtype.kind not in "biufc":
        raise TypeError(f"cannot make a tensor from {type(value).__name__} {value!r:.60}")
    if ndim is not None and data.ndim != ndim:
        raise ValueError(f"a constant of shape {data.shape} cannot have ndim={ndim}")
    return Constant(data.astype(dtype_name(data.dtype), copy=False), name, exact)


def user_error(
    error: RuleError,
    inputs: Sequence[Variable],
    operands: Sequence[Operand],
    origin: Origin,
    sizes: Sizes = PLAIN,
) -> Exception:
    """The ordinary Python exception for `error`, in the words of the user's program."""
    described = []
    for variable, operand in zip(inputs, operands, strict=True):
        shape = ", ".join(map(sizes.show, operand.shape)) + ("," if len(operand.shape) == 1 else "")
        described.append(f"{variable!r} ({variable.dtype if error.kind is TypeError else shape})")
    return error.kind(f"{error.filled(described)}\n  built at {origin.with_source()}")


def rejection(message: str, *inputs: Variable, kind: type[Exception] = ValueError) -> Exception:
    """An error to raise while the graph is built. `{0}`, `{1}` ... in `message` stand for `inputs`."""
    return user_error(RuleError(message, kind), inputs, [x.operand for x in inputs], current_origin())
