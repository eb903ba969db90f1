"""An op with no rule runs through its own `perform`, and has its own gradient."""

import threading
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pymc
import pytensor
from pytensor.compile.ops import FromFunctionOp
from pytensor.gradient import DisconnectedType
from pytensor.graph.null_type import NullType
from pytensor.scalar import ScalarType
from pytensor.tensor.exceptions import ShapeError

from symgraph.graph.variable import INEXACT, Array, Variable
from symgraph.ops.base import as_size
from symgraph.ops.custom import array_op
from symgraph.ops.views import sizes_of
from symgraph.pymc.translation import (
    current_context,
    generator_of,
    is_generator,
    key_of,
    translate,
    translates,
    type_of,
)

_LIBRARIES = tuple(str(Path(x).parent) for x in (pymc.__file__, pytensor.__file__, __file__))


class FallbackWarning(UserWarning):
    """Part of a graph runs in Python. The results are right, but come more slowly."""


def warn(message: str) -> None:
    """The warning names the user's line."""
    warnings.warn(message, FallbackWarning, skip_file_prefixes=_LIBRARIES)  # type: ignore[call-overload,unused-ignore]


def warn_of(names: Iterable[str]) -> None:
    if listed := ", ".join(names):
        warn(f"symgraph has no native code for {listed}, so that part of the graph runs in Python")


def op_name(op: Any) -> str:
    if inner := getattr(op, "scalar_op", None):
        return op_name(inner)
    return str(op) if isinstance(op, FromFunctionOp) else type(op).__name__


def on_placeholders(node: Any) -> Any:
    """A copy of the node that is cut off from its graph. Constants stay, since an op may read them."""
    cut = [x if isinstance(x, pytensor.graph.Constant) else x.type() for x in node.inputs]
    return pytensor.graph.Apply(node.op, cut, [y.type() for y in node.outputs])


def pullback(node: Any, inputs: Sequence[Any], outputs: Sequence[Variable], gs: Sequence[Any]) -> list[Any]:
    """Each input's gradient, or None, by the op's own rule. `node` is on placeholders."""
    is_inexact = [y.dtype in INEXACT for y in outputs]
    seeds = [
        y.type() if flag else DisconnectedType()() for y, flag in zip(node.outputs, is_inexact, strict=True)
    ]
    parts = node.op.pullback(node.inputs, node.outputs, seeds)
    known = dict(zip([*node.inputs, *node.outputs, *seeds], [*inputs, *outputs, *gs], strict=True))
    wanted = {
        position: part
        for position, (x, part) in enumerate(zip(inputs, parts, strict=True))
        if isinstance(x, Variable) and x.dtype in INEXACT and not isinstance(part.type, DisconnectedType)
    }
    defined = {position: part for position, part in wanted.items() if not isinstance(part.type, NullType)}
    found: dict[int, Any] = dict(zip(defined, translate(list(defined.values()), known), strict=True))
    # An undefined gradient matters only if a parameter reaches that input, which is not known here.
    found |= {position: inputs[position] * np.nan for position in wanted if position not in defined}
    return [found.get(position) for position in range(len(inputs))]


class _Perform:
    """A node's `perform` as a function of arrays."""

    def __init__(self, node: Any, inputs: Sequence[Any]) -> None:
        self.node, self.inputs, self.__name__ = node, list(inputs), op_name(node.op)
        self.positions = [position for position, x in enumerate(inputs) if isinstance(x, Variable)]
        self.lock = threading.Lock()  # chains call from their own threads, and an op may keep state
        node.op.prepare_node(node, None, None, "py")

    def _among_constants(self, values: Iterable[Any]) -> list[Any]:
        placed = dict(zip(self.positions, values, strict=True))
        return [placed.get(position, x) for position, x in enumerate(self.inputs)]

    def __call__(self, *arrays: Array) -> list[Array]:
        node = self.node
        values = [_to_pytensor(x, a) for x, a in zip(node.inputs, self._among_constants(arrays), strict=True)]
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        with self.lock:
            node.op.perform(node, values, cells)
        return [
            key_of(value) if is_generator(y) else np.asarray(value, y.type.dtype)
            for y, (value,) in zip(node.outputs, cells, strict=True)
        ]

    def grad(self, gs: list[Variable], *rest: Any) -> list[Any]:
        *arguments, outputs = rest
        parts = pullback(self.node, self._among_constants(arguments), outputs, gs)
        return [parts[position] for position in self.positions]


def _to_pytensor(x: Any, value: Any) -> Any:
    if is_generator(x):
        return generator_of(value)
    return value[()] if isinstance(x.type, ScalarType) else value


def _shapes(node: Any, inputs: Sequence[Any]) -> list[list[Any]]:
    """The sizes of each result, with None for one that is known only once the op has run."""
    shapes: list[list[Any]] = [list(type_of(y).shape) for y in node.outputs]
    if not any(None in shape for shape in shapes) or not hasattr(node.op, "infer_shape"):
        return shapes
    known, given = dict(zip(node.inputs, inputs, strict=True)), []
    for x, value in zip(node.inputs, inputs, strict=True):
        is_tensor = isinstance(value, Variable) and not is_generator(x)
        # PyTensor broadcasts only an axis whose length is the constant 1.
        static = getattr(x.type, "shape", ()) if is_tensor else ()
        lengths = tuple(
            pytensor.tensor.constant(1, dtype="int64") if n == 1 else pytensor.tensor.lscalar()
            for n in static
        )
        known.update(zip(lengths, sizes_of(value) if is_tensor else (), strict=True))
        given.append(lengths if is_tensor else None)
    try:
        inferred = node.op.infer_shape(node, given)
    except (NotImplementedError, ShapeError, TypeError):
        return shapes
    for shape, sizes in zip(shapes, inferred, strict=True):
        for axis in [axis for axis, size in enumerate(shape) if size is None and sizes is not None]:
            size = pytensor.tensor.as_tensor(sizes[axis])
            if not set(pytensor.graph.ancestors([size])).intersection(node.outputs):
                shape[axis] = as_size(translate([size], known)[0])
    return shapes


@translates(object)
def performed(node: Any, *inputs: Any) -> Any:
    current_context().lacking[op_name(node.op)] = None
    node = on_placeholders(node)
    perform = _Perform(node, inputs)
    dtypes = [type_of(y).dtype for y in node.outputs]
    op = array_op(perform, shape=_shapes(node, inputs), dtype=dtypes, grad=perform.grad, outputs=len(dtypes))
    return op(*(inputs[position] for position in perform.positions))
