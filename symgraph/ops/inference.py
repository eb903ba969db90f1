"""The shapes of a whole graph, and the values of the integer scalars that those depend on."""

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from symgraph.graph.sizes import PLAIN, UNKNOWN, Dim, Operand, RuleError, Sizes
from symgraph.graph.traversal import NotReplaced, toposort
from symgraph.graph.variable import INTEGERS, Variable, user_error
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.branches import UNEQUAL_BRANCHES
from symgraph.ops.views import Shape


def _quotient(sizes: Sizes, x: Dim, y: Dim) -> Dim:
    if sizes.equal(y, 0):
        return 0
    return x // y if sizes.at_most(1, y) else -x // -y if sizes.at_most(y, -1) else UNKNOWN


def _remainder(sizes: Sizes, x: Dim, y: Dim) -> Dim:
    quotient = _quotient(sizes, x, y)
    return quotient if quotient is UNKNOWN or sizes.equal(y, 0) else x - quotient * y


_ARITHMETIC: dict[Any, Callable[..., Dim]] = {
    Cast: lambda sizes, x: x,
    scalar.Add: lambda sizes, x, y: x + y,
    scalar.Sub: lambda sizes, x, y: x - y,
    scalar.Mul: lambda sizes, x, y: x * y,
    scalar.Neg: lambda sizes, x: -x,
    scalar.Sqr: lambda sizes, x: x * x,
    scalar.Abs: lambda sizes, x: sizes.maximum(x, -x),
    scalar.FloorDiv: _quotient,
    scalar.Mod: _remainder,
    scalar.Maximum: lambda sizes, x, y: sizes.maximum(x, y),
    scalar.Minimum: lambda sizes, x, y: sizes.minimum(x, y),
}


def is_size_arithmetic(x: Variable) -> bool:
    """Whether `x`'s value follows from its inputs' by arithmetic on sizes."""
    if x.ndim or x.dtype not in INTEGERS:
        return False
    if isinstance(x.op, Cast):
        return x.inputs[0].dtype in INTEGERS
    return x.op is None or isinstance(x.op, Shape) or x.op in _ARITHMETIC


def size_nodes(order: Sequence[Variable]) -> dict[Variable, None]:
    """The integer scalars whose values some shape depends on."""
    needed: dict[Variable, None] = {}
    for x in reversed(order):
        if x.op is not None:
            passes_on = x in needed and is_size_arithmetic(x) and not isinstance(x.op, Shape)
            needed.update(dict.fromkeys(x.inputs if passes_on else x.op.size_operands(x.inputs)))
    return needed


def has_data_dependent_size(order: Sequence[Variable]) -> bool:
    """Whether some size in this graph does not follow from the leaves' shapes and integer values."""
    return any(x.op and x.op.sets_sizes for x in order) or not all(map(is_size_arithmetic, size_nodes(order)))


def inputs_read(x: Variable) -> Sequence[Variable]:
    """The inputs whose values `x` needs, and not only their shapes or their identity."""
    return x.inputs[1:] if isinstance(x.op, Shape | NotReplaced) else x.inputs


def values_read(outputs: Sequence[Variable], stop: Container[Variable] = ()) -> set[Variable]:
    """The variables that must be computed for `outputs`, going no further back than `stop`."""
    return set(toposort(outputs, stop, inputs_read))


def infer(
    order: Sequence[Variable], leaves: Mapping[Variable, Operand], sizes: Sizes
) -> dict[Variable, Operand]:
    """The shape of every variable in `order`, and the value of those that are sizes."""
    needed, found = size_nodes(order), dict(leaves)
    for x in order:
        if x in found:
            continue
        if (node := x.owner) is None:
            found[x] = x.operand
            continue
        for size in node.op.size_operands(node.inputs):
            if found[size].value is UNKNOWN:
                found[size] = Operand((), sizes.read_from(size), is_exact=False)
        operands = [found[y] for y in node.inputs]
        sizes.begin(node, operands)
        try:
            for y, shape in zip(node.outputs, node.op.shapes(sizes, *operands), strict=True):
                if node.op.is_lazy:  # the branch that is taken must have the static lengths of the result
                    pairs = zip(shape, y.operand.shape, strict=True)
                    shape = tuple(a if b is UNKNOWN else sizes.same(a, b, UNEQUAL_BRANCHES) for a, b in pairs)
                found[y] = Operand(sizes.check_shape(shape), _value(y, operands, sizes, y in needed))
        except RuleError as error:
            raise user_error(error, node.inputs, operands, node.origin, sizes) from None
    return found


def known_shape(x: Variable) -> tuple[int | None, ...]:
    """The lengths of `x` that follow from the types of the graph's leaves. Its own type may give fewer."""
    if None not in x.type.shape:
        return x.type.shape

    def is_known(y: Variable) -> bool:  # not for an integer scalar, whose value may be needed as well
        return not is_size_arithmetic(y) and (None not in y.type.shape or "_operand" in y.__dict__)

    order = toposort([x], inputs_of=lambda y: () if is_known(y) else y.inputs)
    known = {y: y.__dict__.get("_operand", y.operand) for y in order if is_known(y)}
    for y, operand in infer(order, known, PLAIN).items():
        y.__dict__["_operand"] = Operand(operand.shape)
    return tuple(None if size is UNKNOWN else int(size) for size in x.__dict__["_operand"].shape)


def _value(x: Variable, operands: Sequence[Operand], sizes: Sizes, is_needed: bool) -> Dim:
    if isinstance(x.op, Shape):
        return operands[0].shape[x.op.axis]
    return size_value(x, operands, sizes) if is_needed and is_size_arithmetic(x) else UNKNOWN


def size_value(x: Variable, operands: Sequence[Operand], sizes: Sizes) -> Dim:
    """The result of one step of arithmetic on sizes."""
    if any(y.exact_value is UNKNOWN for y in operands):
        return UNKNOWN
    value = _ARITHMETIC[Cast if isinstance(x.op, Cast) else x.op](sizes, *(y.value for y in operands))
    return value if value is UNKNOWN else sizes.check_overflow(value, x.dtype)
