"""Each op as index stages: what is element [i, j, ...]? Nothing here decides what is stored."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from codegen.ir.expr import Expr, const, make, select, value_of
from codegen.ir.sizes import Size, flatten, indices, volume
from codegen.ir.stages import PASSED, Stage, elementwise, loops_of
from symgraph.compile.specialise import SymbolicSizes
from symgraph.graph.sizes import UNKNOWN, Operand, RuleError
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import Array, Constant, Op, Variable, user_error
from symgraph.ops import reductions, scalar, views
from symgraph.ops.base import Cast
from symgraph.ops.elemwise import Elemwise

At = tuple[Size, ...]
Failure = Callable[[int], Exception]  # the exception for the value that a failed check reports

# A rule gives the element at `at`, or a whole stage.
Rule = Callable[["Lowering", Any, Variable, At], Expr | Stage]
_RULES: dict[type[Op], Rule] = {}
R = TypeVar("R", bound=Rule)


def lowers(*ops: type[Op]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


class Lowering:
    def __init__(
        self, operands: dict[Variable, Operand], sizes: SymbolicSizes, stages: dict[Variable, Stage]
    ) -> None:
        """`stages` starts with the stage of each input and shared variable."""
        self.operands, self.sizes, self.stages = operands, sizes, stages
        self.constants: dict[Stage, Array] = {}
        self.checks: dict[Stage, Failure] = {}
        self.extremes: dict[tuple[Stage, tuple[int, ...], str], Stage] = {}

    def lower(self, outputs: Sequence[Variable]) -> list[Stage]:
        for node in toposort(outputs, self.stages, self._value_inputs):
            if node not in self.stages:
                self.stages[node] = self._stage(node)
        return [self.stages[node] for node in outputs]

    def _value_inputs(self, node: Variable) -> Sequence[Variable]:
        if node.op is None or self.operands[node].value is not UNKNOWN:
            return ()
        return (
            node.inputs[: node.op.size_inputs.start or 0] if node.op.size_inputs != slice(0) else node.inputs
        )

    def _stage(self, node: Variable) -> Stage:
        shape, value = self.operands[node]
        name = f"{node.name or (node.op.name.lower() if node.op else 'constant')}_{len(self.stages)}"
        result: Expr | Stage
        if isinstance(node, Constant) and node.data.size != 1:
            result = Stage(name, node.dtype, shape)
            self.constants[result] = node.data
        elif isinstance(node, Constant):
            result = const(node.data.item(), node.dtype)
        elif value is not UNKNOWN:
            result = value_of(value).cast(node.dtype)
        else:
            rule = next(_RULES[kind] for kind in type(node.op).__mro__ if kind in _RULES)
            try:
                result = rule(self, node.op, node, indices(shape))
            except RuleError as error:
                raise self.error(error, node) from None
        stage = elementwise("", shape, result) if isinstance(result, Expr) else result
        stage.name, stage.origin = stage.name or name, stage.origin or str(node.origin)
        return stage

    def error(self, error: RuleError, node: Variable) -> Exception:
        return user_error(
            error, node.inputs, [self.operands[x] for x in node.inputs], node.origin, self.sizes
        )

    def shape(self, node: Variable) -> At:
        return self.operands[node].shape

    def load(self, node: Variable, at: Sequence[Size], when: Expr | None = None) -> Expr:
        return self.stages[node].load(at, when)

    def broadcast_load(self, node: Variable, at: At, shape: At) -> Expr:
        """Element `at` of `node` once it is broadcast to `shape`."""
        own = self.shape(node)
        aligned = zip(own, at[len(at) - len(own) :], shape[len(at) - len(own) :], strict=True)
        return self.load(
            node, [i if size != 1 and self.sizes.equal(size, n) else 0 for size, i, n in aligned]
        )

    def check(
        self, node: Variable, at: At, passes: Expr, culprit: Expr, problem: Callable[[int], RuleError]
    ) -> Stage:
        """Require `passes` everywhere. If not, the call raises `problem` of the largest `culprit`."""
        body = select(passes, const(PASSED, "int64"), culprit.cast("int64").apply("maximum", PASSED + 1))
        stage = Stage(f"check_{len(self.checks)}", "int64", (), loops_of(at), (), body, "maximum")
        stage.origin = str(node.origin)
        self.checks[stage] = lambda value: self.error(problem(value), node)
        return stage


def reduction(body: Expr, at: At, shape: At, axes: Sequence[int], combine: str) -> Stage:
    kept = [axis for axis in range(len(at)) if axis not in axes]
    kept_shape, kept_at = (tuple(items[axis] for axis in kept) for items in (shape, at))
    return Stage("", body.dtype, kept_shape, loops_of(at), kept_at, body, combine)


@lowers(Elemwise)
def _elemwise(lowering: Lowering, op: Elemwise, node: Variable, at: At) -> Expr:
    args = tuple(lowering.broadcast_load(x, at, lowering.shape(node)) for x in node.inputs)
    if op is scalar.Pow and node.dtype.startswith("int"):
        exponent = node.inputs[1]
        if not (isinstance(exponent, Constant) and (exponent.data >= 0).all()):
            lowering.check(node, at, args[1] >= 0, args[1], scalar.negative_power)
    if op is scalar.Sqr:
        return args[0] * args[0]
    return make("select" if op is scalar.Switch else op.name.lower(), node.dtype, args)


@lowers(Cast, views.Identity)
def _cast(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    return lowering.load(node.inputs[0], at).cast(node.dtype)


@lowers(views.Iota)
def _iota(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    return value_of(at[0])


@lowers(views.DimShuffle)
def _shuffle(lowering: Lowering, op: views.DimShuffle, node: Variable, at: At) -> Expr:
    (x,) = node.inputs
    return lowering.load(x, [at[op.order.index(axis)] if axis in op.order else 0 for axis in range(x.ndim)])


@lowers(views.Broadcast)
def _broadcast(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    return lowering.broadcast_load(node.inputs[0], at, lowering.shape(node))


@lowers(views.SumTo)
def _sum_to(lowering: Lowering, op: Op, node: Variable, _: At) -> Stage:
    x, shape = node.inputs[0], lowering.shape(node)
    source = lowering.shape(x)
    at, extra = indices(source), len(source) - len(shape)
    pairs = zip(at[extra:], source[extra:], shape, strict=True)
    kept = tuple(i if wanted != 1 and lowering.sizes.equal(size, wanted) else 0 for i, size, wanted in pairs)
    if kept == at:
        return lowering.stages[x]
    shape = tuple(1 if i == 0 else size for i, size in zip(kept, source[extra:], strict=True))
    return Stage("", node.dtype, shape, loops_of(at), kept, lowering.load(x, at), "add")


@lowers(views.Reshape)
def _reshape(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    x, shape = node.inputs[0], lowering.shape(node)
    source = lowering.shape(x)
    if 0 in source:
        return const(0, node.dtype)
    # Axes that are unchanged at either end keep their own index. The rest go through a flat position.
    common = min(len(source), len(shape))
    front = next((k for k in range(common) if source[k] != shape[k]), common)
    back = next((k for k in range(common - front) if source[-1 - k] != shape[-1 - k]), common - front)
    flat = flatten(at[front : len(at) - back], shape[front : len(at) - back])
    middle: list[Size] = []
    for size in reversed(source[front + 1 : len(source) - back]):
        flat, position = flat // size, flat % size
        middle.insert(0, position)
    middle = [flat, *middle][: len(source) - back - front]
    return lowering.load(x, [*at[:front], *middle, *at[len(at) - back :]])


@lowers(views.Vector)
def _vector(lowering: Lowering, op: Op, node: Variable, at: At) -> Expr:
    result = const(0, node.dtype)
    for position, x in enumerate(node.inputs):
        result = select(value_of(at[0]).apply("eq", position), lowering.load(x, ()), result)
    return result


@lowers(views.Concatenate)
def _concatenate(lowering: Lowering, op: views.Concatenate, node: Variable, at: At) -> Expr:
    result, along = const(0, node.dtype), at[op.axis]
    start: Size = 0
    for x in node.inputs:
        stop = start + lowering.shape(x)[op.axis]
        inside = (value_of(along) >= value_of(start)) & (value_of(along) < value_of(stop))
        shifted = (*at[: op.axis], along - start, *at[op.axis + 1 :])
        result, start = select(inside, lowering.load(x, shifted, inside), result), stop
    return result


@lowers(reductions.Sum)
def _sum(lowering: Lowering, op: reductions.Sum, node: Variable, _: At) -> Stage:
    shape = lowering.shape(node.inputs[0])
    at = indices(shape)
    return reduction(lowering.load(node.inputs[0], at), at, shape, op.axes, "add")


@lowers(reductions.Max, reductions.Min)
def _extreme(lowering: Lowering, op: reductions.Reduction, node: Variable, _: At) -> Stage:
    x, combine = lowering.stages[node.inputs[0]], "minimum" if "Min" in op.name else "maximum"
    at = indices(x.shape)
    stage = reduction(x.load(at), at, x.shape, op.axes, combine)
    return lowering.extremes.setdefault((x, op.axes, combine), stage)


@lowers(reductions.ArgMax)
def _arg_extreme(lowering: Lowering, op: reductions.ArgMax, node: Variable, _: At) -> Stage:
    """The first position that holds the extreme. Recomputed values round alike, so equality finds it."""
    x, extreme = lowering.stages[node.inputs[0]], _extreme(lowering, op, node, ())
    extreme.name = extreme.name or f"extreme_{len(lowering.stages)}"
    at, extents = indices(x.shape), [x.shape[axis] for axis in op.axes]
    wins = x.load(at).apply("eq", extreme.load(extreme.at)) | x.load(at).apply("ne", x.load(at))
    position = select(
        wins, value_of(flatten([at[axis] for axis in op.axes], extents)), value_of(volume(extents) - 1)
    )
    return reduction(position, at, x.shape, op.axes, "minimum")


@lowers(reductions.Dot)
def _dot(lowering: Lowering, op: Op, node: Variable, _: At) -> Stage:
    (x, y), shape = node.inputs, lowering.shape(node)
    axis = len(shape) - (y.ndim > 1)
    space = (*shape[:axis], lowering.shape(x)[-1], *shape[axis:])
    at, batch = indices(space), max(x.ndim - 2, 0)
    left = lowering.broadcast_load(x, at[: axis + 1], space[: axis + 1])
    right = lowering.broadcast_load(y, at[:batch] + at[axis:], space[:batch] + space[axis:])
    return reduction(left * right, at, space, [axis], "add")
