"""Giving every node a shape for one call, and recording what that assumed of the sizes that may change."""

import math
import operator
from collections.abc import Mapping, Sequence
from functools import reduce

import numpy as np

from codegen.ir import sizes as polynomials
from codegen.ir.sizes import Size, Symbol
from codegen.ir.stages import Guard
from codegen.llvm.entry import MAX_ELEMENTS
from symgraph.graph.sizes import UNKNOWN, Dim, Operand, RuleError, Sizes
from symgraph.graph.variable import INTEGERS, Constant, Variable, user_error
from symgraph.ops import scalar
from symgraph.ops.base import Cast
from symgraph.ops.views import Identity, Shape

_ARITHMETIC = {
    scalar.Add: operator.add,
    scalar.Sub: operator.sub,
    scalar.Mul: operator.mul,
    scalar.Neg: operator.neg,
}
_GUARDED = (scalar.FloorDiv, scalar.Mod, scalar.Maximum, scalar.Minimum, scalar.Sqr)


class SymbolicSizes(Sizes):
    """Answers each question from the symbols' present values, and leaves a guard that the answer holds."""

    def __init__(self) -> None:
        self.hints: dict[polynomials.Atom, int] = {}
        self.guards: dict[Guard, None] = {}
        self.solved: dict[polynomials.Atom, Size] = {}  # symbols that an equality gave in terms of others

    def symbol(self, name: str, value: int) -> Symbol:
        symbol = Symbol(name)
        self.hints[symbol] = value
        return symbol

    def present(self, size: Size) -> int:
        value = polynomials.replace(size, self.hints.__getitem__)
        assert isinstance(value, int)
        return value

    def show(self, size: Dim) -> str:
        return str(self.present(size))

    def equal(self, a: Dim, b: Dim) -> bool:
        # No guard for False: the rule then either fails, or relies on another answer that was True.
        if a is b or isinstance(difference := a - b, int):
            return bool(a == b)
        if self.present(difference) != 0:
            return False
        self.guards[Guard(difference, is_equality=True)] = None
        return True

    def at_most(self, a: Dim, b: Dim) -> bool:
        holds = self.present(slack := b - a) >= 0
        if not isinstance(slack, int):
            self.guards[Guard(slack if holds else -slack - 1, is_equality=False)] = None
        return holds

    def canonical(self, size: Size) -> Size:
        return polynomials.replace(size, lambda x: self.canonical(self.solved[x]) if x in self.solved else x)

    def solve(self) -> None:
        """Eliminate symbols by the equalities, so that equal extents are identical and their loops fuse."""
        for guard in self.guards:
            difference = self.canonical(guard.size)
            for monomial, sign in (
                reversed(polynomials.terms_of(difference).items()) if guard.is_equality else ()
            ):
                if len(monomial) == abs(sign) == 1 and isinstance(symbol := monomial[0], Symbol):
                    value = symbol - difference * sign
                    if symbol not in polynomials.atoms(value):
                        self.solved[symbol] = value
                        break
        guards = (Guard(self.canonical(guard.size), guard.is_equality) for guard in self.guards)
        self.guards = {guard: None for guard in guards if not isinstance(guard.size, int)}


def is_size_arithmetic(node: Variable) -> bool:
    """Whether `node`'s value follows from its inputs' values by arithmetic on sizes."""
    if node.ndim or node.dtype not in INTEGERS:
        return False
    if isinstance(node.op, Cast):
        return node.inputs[0].dtype in INTEGERS
    return node.op is None or isinstance(node.op, Shape) or node.op in _ARITHMETIC or node.op in _GUARDED


def size_nodes(order: Sequence[Variable]) -> dict[Variable, None]:
    """The integer scalars whose values some shape depends on."""
    needed: dict[Variable, None] = {}
    for node in reversed(order):
        if node.op is not None:
            passes_on = node in needed and is_size_arithmetic(node) and not isinstance(node.op, Shape)
            needed.update(dict.fromkeys(node.inputs if passes_on else node.op.size_operands(node.inputs)))
    return needed


def infer(
    order: Sequence[Variable], leaves: Mapping[Variable, Operand], sizes: SymbolicSizes
) -> dict[Variable, Operand]:
    """The shape of every node in `order`, and the value of those that are sizes."""
    needed, found = size_nodes(order), dict(leaves)
    for node in order:
        if node in found:
            continue
        if node.op is None:
            assert isinstance(node, Constant)
            found[node] = node.operand
            continue
        operands = [found[x] for x in node.inputs]
        try:
            shape = node.op.shape(sizes, *operands)
            if math.prod(max(sizes.present(size), 1) for size in shape) > MAX_ELEMENTS:
                raise RuleError(
                    f"a result of shape {tuple(map(sizes.present, shape))} is too large", MemoryError
                )
            is_size = node in needed or isinstance(node.op, Shape)
            found[node] = Operand(shape, _size_value(node, operands, sizes) if is_size else UNKNOWN)
        except RuleError as error:
            raise user_error(error, node.inputs, operands, node.origin, sizes) from None
    return found


def _size_value(node: Variable, operands: list[Operand], sizes: SymbolicSizes) -> Dim:
    values = [operand.value for operand in operands]
    match node.op:
        case Shape(axis=axis):
            return operands[0].shape[axis]
        case Cast() | Identity():
            result = values[0]
        case scalar.Sqr:
            result = reduce(operator.mul, values * 2)
        case scalar.Maximum | scalar.Minimum:
            return (sizes.maximum if node.op is scalar.Maximum else sizes.minimum)(*values)
        case scalar.FloorDiv | scalar.Mod:
            x, y = values
            if sizes.equal(y, 0):
                return 0
            quotient = x // y if sizes.at_most(1, y) else sizes.at_most(y, -1) and -x // -y
            result = quotient if node.op is scalar.FloorDiv else x - quotient * y
        case _:
            result = _ARITHMETIC[node.op](*values)  # type: ignore[index, operator]
    limits = np.iinfo(node.dtype)
    low, high = max(limits.min, -(1 << 62)), min(limits.max, 1 << 62)
    is_sure = node.dtype == "int64" and low <= sizes.present(result) <= high
    if not (is_sure or (sizes.at_most(low, result) and sizes.at_most(result, high))):
        raise RuleError(f"the size {sizes.show(result)} overflows {node.dtype}", OverflowError)
    return result
