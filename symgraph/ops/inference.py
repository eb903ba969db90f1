"""The shapes of a whole graph, and the values of the integer scalars that those depend on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from symgraph.graph.sizes import UNKNOWN, Dim, Operand, RuleError, Sizes
from symgraph.graph.variable import INTEGERS, Variable, user_error
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.views import Shape


def _quotient(sizes: Sizes, x: Dim, y: Dim) -> Dim:
    if sizes.equal(y, 0):
        return 0
    return x // y if sizes.at_most(1, y) else -x // -y if sizes.at_most(y, -1) else UNKNOWN


_ARITHMETIC: dict[Any, Callable[..., Dim]] = {
    Cast: lambda sizes, x: x,
    scalar.Add: lambda sizes, x, y: x + y,
    scalar.Sub: lambda sizes, x, y: x - y,
    scalar.Mul: lambda sizes, x, y: x * y,
    scalar.Neg: lambda sizes, x: -x,
    scalar.Sqr: lambda sizes, x: x * x,
    scalar.Abs: lambda sizes, x: sizes.maximum(x, -x),
    scalar.FloorDiv: _quotient,
    scalar.Mod: lambda sizes, x, y: 0 if sizes.equal(y, 0) else x - _quotient(sizes, x, y) * y,
    scalar.Maximum: lambda sizes, x, y: sizes.maximum(x, y),
    scalar.Minimum: lambda sizes, x, y: sizes.minimum(x, y),
}


def is_size_arithmetic(node: Variable) -> bool:
    """Whether `node`'s value follows from its inputs' by arithmetic on sizes."""
    if node.ndim or node.dtype not in INTEGERS:
        return False
    if isinstance(node.op, Cast):
        return node.inputs[0].dtype in INTEGERS
    return node.op is None or isinstance(node.op, Shape) or node.op in _ARITHMETIC


def size_nodes(order: Sequence[Variable]) -> dict[Variable, None]:
    """The integer scalars whose values some shape depends on."""
    needed: dict[Variable, None] = {}
    for node in reversed(order):
        if node.op is not None:
            passes_on = node in needed and is_size_arithmetic(node) and not isinstance(node.op, Shape)
            needed.update(dict.fromkeys(node.inputs if passes_on else node.op.size_operands(node.inputs)))
    return needed


def infer(
    order: Sequence[Variable], leaves: Mapping[Variable, Operand], sizes: Sizes
) -> dict[Variable, Operand]:
    """The shape of every node in `order`, and the value of those that are sizes."""
    needed, found = size_nodes(order), dict(leaves)
    for node in order:
        if node.op is None:
            found.setdefault(node, node.operand)
            continue
        operands, value = [found[x] for x in node.inputs], UNKNOWN
        try:
            shape = sizes.limited(node.op.shape(sizes, *operands))
            if isinstance(node.op, Shape):
                value = operands[0].shape[node.op.axis]
            elif (
                node in needed and is_size_arithmetic(node) and all(x.value is not UNKNOWN for x in operands)
            ):
                rule = _ARITHMETIC[type(node.op) if isinstance(node.op, Cast) else node.op]
                value = sizes.fitted(rule(sizes, *(x.value for x in operands)), node.dtype)
        except RuleError as error:
            raise user_error(error, node.inputs, operands, node.origin, sizes) from None
        found[node] = Operand(shape, value)
    return found
