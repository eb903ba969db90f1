"""From a PyTensor graph to a symgraph one. The driver names no op: each has a rule in a table.

A tensor or a scalar becomes a variable, and a random generator becomes a key. Any other constant, such as
None or a sparse matrix, stays the Python object that it is.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import Any, TypeVar

import numpy as np
from pytensor.graph.basic import Constant as PyTensorConstant
from pytensor.graph.traversal import toposort
from pytensor.scalar import ScalarType
from pytensor.tensor import TensorType as PyTensorType
from pytensor.tensor.random.type import RandomType

from symgraph.graph.variable import Constant, TensorType, Variable, constant
from symgraph.ops.base import convert
from symgraph.rewrites.engine import run as fold_constants

# A rule takes a PyTensor node and its translated inputs. It gives the results, or None if it cannot.
Rule = Callable[..., Any]
RULES: dict[type | str, Rule] = {}  # by class, or by its full name if its module is slow to import
R = TypeVar("R", bound=Rule)

# The methods in which a subclass of a PyTensor op can change what it computes.
_DEFINITIONS = ("perform", "impl", "rng_fn", "rng_fn_scipy")


class UnsupportedTypeError(NotImplementedError):
    """A graph has a value that is no dense tensor, no random generator and no constant."""


def translates(*kinds: type | str) -> Callable[[R], R]:
    def register(rule: R) -> R:
        RULES.update(dict.fromkeys(kinds, rule))
        return rule

    return register


def rule_for(op: Any) -> Rule | None:
    """The rule of the op's class, or of a base class whose meaning it keeps."""
    for kind in type(op).__mro__[:-1]:
        rule = RULES.get(kind) or RULES.get(f"{kind.__module__}.{kind.__name__}")
        if rule or any(name in vars(kind) for name in _DEFINITIONS):
            return rule
    return None


def is_generator(x: Any) -> bool:
    return isinstance(x.type, RandomType)


def is_dense(x: Any) -> bool:
    """Whether this PyTensor variable is a scalar or a dense tensor, with or without named dimensions."""
    if isinstance(x.type, PyTensorType):
        return not hasattr(x.type, "format")  # as a sparse matrix has
    return isinstance(x.type, ScalarType) or hasattr(x.type, "dims")


def type_of(x: Any) -> TensorType:
    """The type that stands for that of a PyTensor variable."""
    if is_generator(x):
        return TensorType("uint64", shape=())
    if not is_dense(x):
        raise UnsupportedTypeError(f"symgraph has no type for {x}, which is a {x.type}")
    # PyTensor's type for an invalid split has a negative length.
    return TensorType(x.type.dtype, shape=[None if n and n < 0 else n for n in x.type.shape])


def key_of(generator: np.random.Generator) -> np.ndarray[Any, Any]:
    """The key that stands for a generator's present state, which does not change."""
    state = generator.bit_generator.state
    key = generator.integers(1 << 64, dtype=np.uint64)
    generator.bit_generator.state = state
    return np.asarray(key)


def generator_of(key: Any) -> np.random.Generator:
    return np.random.default_rng(int(key))


def translate(outputs: Sequence[Any], known: Mapping[Any, Any]) -> list[Any]:
    """The symgraph variables for `outputs`. `known` has those for the graph's inputs."""
    values = dict(known)

    def value_of(x: Any) -> Any:
        if x not in values:
            if not isinstance(x, PyTensorConstant):
                raise ValueError(f"the graph needs a value for {x}")
            values[x] = _constant(x)
        return values[x]

    for node in toposort(outputs, blockers=known):
        values.update(zip(node.outputs, translate_node(node, [*map(value_of, node.inputs)]), strict=True))
    return [value_of(x) for x in outputs]


def translate_body(body: Any, inputs: Sequence[Any]) -> list[Any]:
    """The results of a graph that an op holds, on these inputs."""
    return translate(body.outputs, dict(zip(body.inputs, inputs, strict=True)))


def translate_node(node: Any, inputs: Sequence[Any]) -> list[Variable]:
    rule = rule_for(node.op)
    found = rule(node, *inputs) if rule else None
    if found is None:
        found = RULES[object](node, *inputs)
    results = [found] if isinstance(found, Variable) else found
    results = [convert(y, type_of(x).dtype) for x, y in zip(node.outputs, results, strict=True)]
    # Folding at once makes a constant shape or index known to the rules that read it.
    is_constant = all(isinstance(x, Constant) or not isinstance(x, Variable) for x in inputs)
    return fold_constants(results) if is_constant else results


def _constant(x: Any) -> Any:
    if is_generator(x):
        return constant(key_of(x.data))
    return constant(x.data, dtype=x.type.dtype) if is_dense(x) else x.data


class Checks(Enum):
    """What a distribution's check of its parameters becomes."""

    RAISE = auto()
    MINUS_INFINITY = auto()
    NOTHING = auto()


class Context:
    """What the rules of one translation share."""

    def __init__(self, checks: Checks = Checks.RAISE) -> None:
        self.checks = checks
        self.lacking: dict[str, None] = {}  # the names of the ops that were left to their own Python code


_context: ContextVar[Context] = ContextVar("translation")


def current_context() -> Context:
    return _context.get(None) or Context()


@contextmanager
def translating(checks: Checks = Checks.RAISE) -> Iterator[Context]:
    token = _context.set(context := Context(checks))
    try:
        yield context
    finally:
        _context.reset(token)
