"""Loops and lazy choices as index stages."""

from collections.abc import Sequence
from functools import partial

from symgraph.compile.lowering import At, Lowering, NodeRule, dtype_of, lowers
from symgraph.compile.runtime_sizes import Deferred, RuntimeSymbol
from symgraph.compile.settling import settled
from symgraph.compile.sized import rewrite_for_sizes
from symgraph.graph.sizes import RuleError
from symgraph.graph.traversal import substitute
from symgraph.graph.variable import Apply, Constant, Op, Variable
from symgraph.ops.branches import AtMost, IfElse
from symgraph.ops.scan import Scan, changed_output
from symgraph.ops.views import Broadcast
from symgraph.rewrites import optimize
from symgraph.rewrites.patterns import number
from symgraph_codegen.dtypes import INT64
from symgraph_codegen.ir.expr import Expr, const, select, value_of
from symgraph_codegen.ir.sizes import Size, Symbol, indices
from symgraph_codegen.ir.stages import (
    Program,
    Repeat,
    Stage,
    copy_of,
    distinct,
    elementwise,
    inline,
    is_view,
    loops_of,
)


@lowers(IfElse)
def _if_else(lowering: Lowering, op: Op, out: Variable, at: At) -> Expr:
    """The branches are conditional, so this picks between one that ran and one that holds anything."""
    condition, x, y = out.inputs
    test = lowering.load(condition, ())
    guards = (test, ~test) if lowering.has_runtime_size.intersection([x, y]) else (None, None)
    return select(
        test, *(lowering.across_branches(z).load(at, g) for z, g in zip((x, y), guards, strict=True))
    )


@lowers(AtMost)
def _at_most(lowering: Lowering, op: Op, out: Variable, at: At) -> Expr:
    a, b = (value_of(lowering.operands[x].value) for x in out.inputs)
    return a <= b


@lowers(Scan)
class _ScanRule(NodeRule):
    """Only the carries and inputs that the wanted results need are lowered."""

    def __init__(self, outer: Lowering, node: Apply) -> None:
        super().__init__(outer, node)
        assert isinstance(node.op, Scan)
        self.op, body = node.op, node.op.body
        self.inputs = dict(zip(body.placeholders, node.inputs[1:], strict=True))
        # A constant condition lets the step drop a branch, and a constant exponent lets it multiply.
        constants = {x: value for x in body.invariants if _is_constant_scalar(value := self.inputs[x])}
        has_runtime_sizes = body.has_varying_sizes or bool(outer.has_runtime_size)
        sizes, leaves = outer.sizes.for_body(), body.leaves([outer.operands[x] for x in node.inputs])
        roots = optimize(settled(substitute(self.op.roots, constants), leaves, sizes), has_runtime_sizes)
        cells = [*(None for _ in node.outputs), *body.carries, *(None for _ in body.stops)]
        roots, operands = rewrite_for_sizes(roots, cells, leaves, sizes)
        self.values = dict(zip(node.outputs, roots, strict=False))
        self.updates = dict(zip(body.carries, roots[len(node.outputs) :], strict=False))
        self.stops = roots[len(roots) - len(body.stops) :]
        self.inner = Lowering(operands, sizes, {}, outer.failures)
        self.inner.computed = outer.computed
        own = outer.sizes.deferred.get(node, Deferred()).own
        # The sizes that this loop sets: how many steps it ran, and the lengths that only a step knows.
        self.steps_run = own[0] if own and any(map(self._counts_steps, node.outputs)) else None
        self.measured = {
            size: (y, axis)
            for y in node.outputs
            for axis, size in enumerate(self._row_shape(y))
            if isinstance(size, RuntimeSymbol) and size in own
        }
        self.shaped = [self.values[y] for y, _ in self.measured.values()]

    def _kind(self, y: Variable) -> str:
        return self.op.result_of(y)[0]

    def _counts_steps(self, y: Variable) -> bool:
        return bool(self.stops) and self._kind(y) == "history"

    def _row_shape(self, y: Variable) -> At:
        return self.lowering.shape(y)[1:] if self._kind(y) == "history" else self.lowering.shape(y)

    def _placeholders_for(self, wanted: Sequence[Variable]) -> list[Variable]:
        roots = [*(self.values[y] for y in wanted), *self.stops]
        needed = self.inner.demand(roots, self.shaped, self.updates).values
        return [x for x in self.inputs if x in needed]

    def reads(self, wanted: Sequence[Variable]) -> Sequence[Variable]:
        return [self.inputs[x] for x in self._placeholders_for(wanted) if not self.inner.is_known(x)]

    def lower(self, wanted: Sequence[Variable]) -> list[Stage]:
        """A history that repeats another, or that holds one number throughout, is not stored."""
        first_with: dict[Variable, Variable] = {}
        sources: dict[Variable, Variable] = {}
        numbers: dict[Variable, float] = {}
        for y in (y for y in wanted if self._kind(y) == "history" and not (self.stops or self.measured)):
            value = self.values[y]
            if isinstance(value.op, Broadcast) and (uniform := number(value.inputs[0])) is not None:
                numbers[y] = uniform
            elif (first := first_with.setdefault(value, y)) is not y:
                sources[y] = first
        # The loop runs for at least one result, since its step may hold a check.
        kept = [y for y in wanted if y not in sources and y not in numbers] or wanted[:1]
        stages = dict(zip(kept, self._loop(kept), strict=True))
        for y in (y for y in wanted if y not in stages):
            shape = self.lowering.shape(y)
            element = (
                const(numbers[y], dtype_of(y)) if y in numbers else stages[sources[y]].load(indices(shape))
            )
            stages[y] = elementwise(self.lowering.name(y), shape, element, str(self.node.origin))
        return [stages[y] for y in wanted]

    def _loop(self, wanted: Sequence[Variable]) -> list[Stage]:
        body, inner, outer, origin = self.op.body, self.inner, self.lowering, str(self.node.origin)
        counter, count = Symbol(f"t{len(outer.stages)}"), outer.operands[self.node.inputs[0]].value
        position = count - 1 - counter if body.reverse else counter
        reads = self._supply(self._placeholders_for(wanted), position)
        carries = [x for x in self.updates if x in inner.stages]
        carried_out = self._carried_out(wanted, carries)
        written = [y for y in wanted if y not in carried_out]
        inner.lower(
            [*(self.values[y] for y in written), *self.stops, *(self.updates[x] for x in carries)],
            self.shaped,
        )

        stages = {
            y: Stage(f"{outer.name(y)}_{n}", dtype_of(y), outer.shape(y), origin=origin)
            for n, y in enumerate(wanted)
        }
        finals = {stages[y]: inner.stages[x] for y, x in carried_out.items()}
        updates = {
            inner.stages[x]: self._reshaped(self.updates[x], inner.shape(x), self.op.changed_state(k))
            for k, x in enumerate(body.carries)
            if x in carries
        }

        def carried(name: str, next_value: Size) -> tuple[Stage, Stage]:
            """An integer that starts at 0: the carry, and its final value."""
            carry, final = Stage(name, INT64, ()), Stage(f"{name}_final", INT64, (), origin=origin)
            reads[carry], finals[final] = elementwise(name, (), const(0, INT64), origin), carry
            updates[carry] = elementwise(f"{name}_next", (), value_of(next_value), origin)
            return carry, final

        # A length that only the step knows is carried out of the loop, and must be the same in every step.
        in_step: dict[Size, Size] = {}
        in_last_step: dict[Size, Size] = {}
        lengths: dict[RuntimeSymbol, Stage] = {}
        for size, (y, axis) in self.measured.items():
            in_step[size] = self._bound(value_of(inner.shape(self.values[y])[axis]))
            earlier, lengths[size] = carried(str(size), in_step[size])
            in_last_step[size] = self._bound(earlier.load(()))
        for size, (y, _) in self.measured.items():
            shapes = (tuple(x.get(n, n) for n in self._row_shape(y)) for x in (in_last_step, in_step))
            failure = partial(self._changed_output, self._bound(value_of(position)), *shapes)
            repeats = value_of(in_step[size] - in_last_step[size]).apply("eq", 0)
            inner.require(value_of(counter).apply("eq", 0) | repeats, self.node, failure)
        token = carried("steps", counter + 1)[1] if self.steps_run else None
        rows = [
            self._reshaped(
                self.values[y],
                tuple(in_step.get(n, n) for n in self._row_shape(y)),
                "an output of scan changes its shape",
            )
            for y in written
        ]
        results = distinct([*rows, *(inner.stages[x] for x in self.stops), *updates.values()])
        inner.place(results)
        for stage, data in inner.constants.items():
            reads[stage] = Stage(stage.name, stage.dtype, stage.shape)
            outer.constants[reads[stage]] = data
        outputs = results[: len(results) - len(updates)]
        step = Program(outputs, dict(zip(updates, results[len(outputs) :], strict=True)), inner.checks)
        writes = {stages[y]: row for y, row in zip(written, outputs, strict=False)}
        stop = outputs[-1] if self.stops else None
        loop = Repeat(counter, count, position, step, reads, writes, finals, stop, self.steps_run)
        if token or lengths:
            outer.place(loop.results)
            outer.token = token or outer.token
        for size, length in lengths.items():
            outer.bind(size, length)
        return [copy_of(stage) if lengths else stage for stage in stages.values()]

    def _carried_out(
        self, wanted: Sequence[Variable], carries: Sequence[Variable]
    ) -> dict[Variable, Variable]:
        """The results that a carry holds when the loop ends, so that no step need write them."""
        found = {y: self.op.result_of(y)[1] for y in wanted if self._kind(y) == "final"}
        spare = {self.updates[x]: x for x in carries if x not in found.values() and not self.measured}
        for y in (y for y in wanted if self._kind(y) == "last" and self.values[y] in spare):
            if self.lowering.shape(y) == self.inner.shape(spare[self.values[y]]):
                found[y] = spare.pop(self.values[y])
        return found

    def _bound(self, value: Expr) -> RuntimeSymbol:
        self.inner.bind(symbol := self.inner.sizes.new_symbol(), value)
        return symbol

    def _changed_output(self, step: Size, *shapes: At) -> Exception:
        present = self.inner.sizes.present
        before, after = (tuple(map(present, shape)) for shape in shapes)
        return self.lowering.error(changed_output(present(step), before, after), self.node)

    def _supply(self, placeholders: Sequence[Variable], position: Size) -> dict[Stage, Stage]:
        """Give each placeholder its stage. The result maps those that the step reads to the outer ones."""
        body, inner = self.op.body, self.inner
        reads: dict[Stage, Stage] = {}
        inner.stages[body.step] = elementwise("step", (), value_of(position))
        for x in placeholders:
            if inner.is_known(x):
                inner.stages[x] = elementwise("size", (), value_of(inner.operands[x].value).cast(dtype_of(x)))
                continue
            source, shape = self.lowering.stages[self.inputs[x]], inner.shape(x)
            if x in self.updates:
                inner.stages[x] = Stage(f"carry_{len(reads)}", dtype_of(x), source.shape)
                reads[inner.stages[x]] = copy_of(source)
            else:
                at = (position, *indices(shape)) if x in body.sequences else indices(shape)
                element = _seen_from_inside(source, at, reads)
                inner.stages[x] = elementwise(source.name, shape, element, source.origin)
        return reads

    def _reshaped(self, x: Variable, shape: At, problem: str) -> Stage:
        """The stage of `x`, with a check where only the running step can tell that it has this shape."""
        inner, stage = self.inner, self.inner.stages[x]
        pairs = [(a, b) for a, b in zip(stage.shape, shape, strict=True) if inner.sizes.is_runtime(a - b)]
        for a, b in pairs:
            failure = partial(self.lowering.error, RuleError(problem), self.node)
            inner.require(value_of(a - b).apply("eq", 0), self.node, failure)
        return elementwise(stage.name, shape, stage.load(indices(shape)), stage.origin) if pairs else stage


def _is_constant_scalar(x: Variable) -> bool:
    return isinstance(x, Constant) and x.ndim == 0 and x.data.dtype.kind in "bf"


def _seen_from_inside(stage: Stage, at: Sequence[Size], reads: dict[Stage, Stage]) -> Expr:
    """Element `at` of an outer stage. A view is stored only if it would be read across its rows."""
    element = stage.load(at)
    while element.op == "load" and is_view(source := element.source) and _keeps_order(source):
        element = inline(source, element)
    if element.op != "load":
        return element
    inside = next((x for x, outer in reads.items() if outer is element.source), None)
    inside = inside or Stage(element.source.name, element.source.dtype, element.source.shape)
    reads[inside] = element.source
    return inside.load(element.at)


def _keeps_order(view: Stage) -> bool:
    assert view.body is not None
    depths = [loop.depth for loop in loops_of(view.body.at)]
    return depths == sorted(depths)
