"""A graph as index stages. Each op's rule says what element [i, j, ...] is, and nothing about storage."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from importlib import import_module
from typing import Any, NamedTuple, TypeVar

from symgraph.compile.runtime_sizes import Deferred, RuntimeSizes, RuntimeSymbol
from symgraph.graph.sizes import PLAIN, UNKNOWN, Operand, RuleError
from symgraph.graph.traversal import nodes_of, toposort
from symgraph.graph.variable import COMPLEX, Apply, Array, Constant, Op, Variable, user_error
from symgraph.ops.branches import Branch, branches_of
from symgraph.ops.promotion import real_type
from symgraph.ops.scalar import PowLog
from symgraph_codegen.dtypes import BOOL, FLOAT64, INT64, DType, dtype_named
from symgraph_codegen.ir.expr import Expr, const, select, value_of
from symgraph_codegen.ir.float16 import with_wide_accumulator
from symgraph_codegen.ir.sizes import MAX_ELEMENTS, Size, indices
from symgraph_codegen.ir.stages import (
    PASSED,
    Bind,
    Guard,
    Stage,
    annotate,
    copy_of,
    elementwise,
    in_order,
    loops_of,
)

At = tuple[Size, ...]
Failure = Callable[[int], Exception]  # the exception for the value that a failed check reports

_LARGEST_SIZE = 2 * MAX_ELEMENTS  # as a slice's bound or a loop's, any larger number means the same


class NodeRule:
    """Lowers a whole node at once: one with several results, or one that is not a single loop nest."""

    def __init__(self, lowering: "Lowering", node: Apply) -> None:
        self.lowering, self.node = lowering, node

    def reads(self, wanted: Sequence[Variable]) -> Sequence[Variable]:
        """The inputs whose elements are needed for these results, and for the sizes that the node sets."""
        return self.node.inputs

    def lower(self, wanted: Sequence[Variable]) -> list[Stage]:
        raise NotImplementedError


# The rule of most ops is a function that gives the result's element at `at`, or its whole stage.
ElementRule = Callable[["Lowering", Any, Variable, At], Expr | Stage]
_RULES: dict[type[Op], ElementRule | type[NodeRule]] = {}
# These files of `rules` import whole algorithms, which few graphs need. By the module that defines the op.
DEFERRED_RULES = {
    "symgraph.ops.decompositions": "symgraph.compile.rules.linalg",
    "symgraph.ops.fourier": "symgraph.compile.rules.fourier",
    "symgraph.ops.solvers": "symgraph.compile.rules.linalg",
}
R = TypeVar("R", bound=ElementRule | type[NodeRule])


def lowers(*ops: type[Op]) -> Callable[[R], R]:
    def register(rule: R) -> R:
        _RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


def rule_for(kind: type[Op]) -> ElementRule | type[NodeRule] | None:
    for base in kind.__mro__:
        if base not in _RULES and base.__module__ in DEFERRED_RULES:
            import_module(DEFERRED_RULES[base.__module__])
        if base in _RULES:
            return _RULES[base]
    return None


def dtype_of(x: Variable) -> DType:
    return dtype_named(real_type(x.dtype))


def stage_shape(x: Variable, shape: At) -> At:
    """The stage of a complex variable holds reals, and has a last axis for the two parts."""
    return (*shape, 2) if x.dtype in COMPLEX else shape


class Demand(NamedTuple):
    """What is left after dead code elimination (DCE). A variable read only for its shape is left out."""

    values: set[Variable]  # whose elements are needed
    uses: dict[Apply, set[Variable]]  # the inputs that each node needs, for their elements or their sizes


class Lowering:
    """The lowering of one scope: the whole program, or the step of a loop."""

    def __init__(
        self,
        operands: dict[Variable, Operand],
        sizes: RuntimeSizes,
        stages: dict[Variable, Stage],
        failures: list[Failure],
    ) -> None:
        """`stages` starts with the stage of each leaf. `failures` is shared with the bodies of loops."""
        self.operands, self.sizes, self.stages, self.failures = operands, sizes, stages, failures
        self.computed: list[Apply] = []  # the nodes whose rules have run, in the bodies of loops too
        self.constants: dict[Stage, Array] = {}
        self.checks: dict[Stage, int] = {}
        self.helpers: dict[Any, Stage] = {}
        self.when: Stage | None = None  # the condition of the node that is being lowered
        self.token: Stage | None = None  # the latest binding or check of a size; later stages wait for it
        self.has_runtime_size = {x for x, y in operands.items() if sizes.is_runtime(*y.shape, y.value)}
        self.fits_exponents = any(x.op is PowLog for x in operands)  # an exponent has a gradient
        self._node_rules: dict[Apply, NodeRule] = {}
        self._conditions: dict[Branch, Stage] = {}
        self._bound: set[RuntimeSymbol] = set()
        self._passed: set[tuple[Guard | At, Stage | None]] = set()
        self._placed: set[Stage] = set()
        self._new_checks: list[Stage] = []
        sizes.begin(None)

    def demand(
        self, outputs: Sequence[Variable], shapes: Sequence[Variable], updates: Mapping[Variable, Variable]
    ) -> Demand:
        """What the values of `outputs` and the shapes of `shapes` need. `updates` maps a loop's carries."""
        found, seen = Demand(set(), defaultdict(set)), set[tuple[Variable, bool]]()
        pending = [(x, True) for x in outputs] + [(x, False) for x in shapes]
        while pending:
            if (item := pending.pop()) in seen:
                continue
            seen.add(item)
            x, wants_value = item
            if wants_value:
                found.values.add(x)
                pending += [(updates[x], True)] if x in updates else []
            if x.owner:
                reads = self._reads(x.owner, [x] if wants_value and not self.is_known(x) else [])
                sizes = [y for y in x.inputs if y in self.has_runtime_size] if self.has_runtime_size else []
                pending += [(y, True) for y in reads] + [(y, False) for y in sizes]
                found.uses[x.owner].update(reads, sizes)
        return found

    def is_known(self, x: Variable) -> bool:
        """Whether `x` is an integer scalar whose value shape inference found, as a size."""
        return self.operands[x].exact_value is not UNKNOWN

    def _reads(self, node: Apply, wanted: Sequence[Variable]) -> list[Variable]:
        reads: list[Variable] = []
        if deferred := self.sizes.deferred.get(node):
            reads += [x.source for x in deferred.symbols if isinstance(x.source, Variable)]
        if node.op.is_lazy:
            return list(node.inputs) if wanted else node.inputs[:1] if self.has_runtime_size else []
        if not (wanted or (deferred and deferred.own)):
            return reads
        if rule := self._node_rule(node):
            return [*reads, *rule.reads(wanted)]
        sizes = node.op.size_inputs
        return reads + (node.inputs if sizes == slice(0) else node.inputs[: sizes.start or 0])

    def _node_rule(self, node: Apply) -> NodeRule | None:
        if node not in self._node_rules and isinstance(rule := rule_for(type(node.op)), type):
            self._node_rules[node] = rule(self, node)
        return self._node_rules.get(node)

    def lower(self, outputs: Sequence[Variable], shapes: Sequence[Variable] = ()) -> list[Stage]:
        """The stage of each of `outputs`. The run-time sizes of `shapes` are set too."""
        values, uses = self.demand(outputs, shapes, {})
        roots = [*outputs, *shapes]
        order = toposort(roots, inputs_of=lambda x: [y for y in x.inputs if x.owner and y in uses[x.owner]])
        branches = branches_of(nodes_of(order), roots, uses)
        needs_placing = bool(self.sizes.made) or any(branch.depth for branch in branches.values())
        self._placed.update(self.stages.values())
        for x in order:
            if isinstance(x, Constant) and x in values:
                self.stages[x] = self._constant(x)
                self._placed.add(self.stages[x])
            elif x.owner and (branch := branches.pop(x.owner, None)):
                self.when = self._condition(branch)
                stages = self._lower_node(x.owner, [y for y in x.owner.outputs if y in values])
                if needs_placing:
                    self.place(stages)
        self.when = None
        return [self.stages[x] for x in outputs]

    def _constant(self, x: Constant) -> Stage:
        name, origin = self.name(x), str(x.origin)
        if x.data.size <= 1:
            return elementwise(
                name, x.data.shape, const(x.data.item() if x.data.size else 0, dtype_of(x)), origin
            )
        stage = Stage(name, dtype_of(x), x.data.shape, origin=origin)
        self.constants[stage] = x.data
        return stage

    def _lower_node(self, node: Apply, wanted: list[Variable]) -> list[Stage]:
        if deferred := self.sizes.deferred.get(node):
            self._bind_and_check(node, deferred)
        if not (wanted or (deferred and deferred.own)):
            return []
        self.computed.append(node)
        if wanted and self.is_known(x := wanted[0]):
            stages = [self._named(x, value_of(self.operands[x].value).cast(dtype_of(x)))]
        elif isinstance(rule := rule_for(type(node.op)), type):
            stages = self._node_rules[node].lower(wanted)
        else:
            assert rule, f"{node.op.name} has no lowering rule"
            stages = [self._named(x, rule(self, node.op, x, indices(self.shape(x))))]
        self.stages.update(zip(wanted, stages, strict=True))
        return stages

    def _named(self, x: Variable, result: Expr | Stage) -> Stage:
        stage = (
            elementwise("", self.shape(x), result)
            if isinstance(result, Expr)
            else with_wide_accumulator(result)
        )
        annotate(stage, name=stage.name or self.name(x), origin=stage.origin or str(x.origin))
        return stage

    def place(self, stages: Sequence[Stage]) -> None:
        """Set `when` and `after` on these stages and their new sources, from the condition and the token.

        This is unrelated to the scheduler's `place` pass, which decides what is stored.
        """
        for stage in in_order([*stages, *self._new_checks], self._placed):
            self._placed.add(stage)
            if stage.body or stage.region:
                annotate(stage, when=self.when, after=(*stage.after, *filter(None, [self.token])))
        self._new_checks.clear()

    def _condition(self, branch: Branch) -> Stage | None:
        """A bool scalar that says whether the branch, with all those around it, is taken."""
        missing, outer = [], branch
        while outer.depth and outer not in self._conditions:
            missing.append(outer)
            outer = outer.parent
        self.when = None
        for inner in reversed(missing):
            test, around = self.across_branches(inner.condition).load(()), self._conditions.get(inner.parent)
            test = test if inner.taken else ~test
            name, origin = f"branch_{len(self._conditions) + 1}", str(inner.condition.origin)
            self._conditions[inner] = elementwise(
                name, (), around.load(()) & test if around else test, origin
            )
            self.place([self._conditions[inner]])
        return self._conditions.get(branch)

    def across_branches(self, x: Variable) -> Stage:
        """The stage of `x`, for a reader that runs even where the branch of `x` is not taken.

        Memory of a run-time size is not reserved there, so no view of it may be inlined into the reader.
        """
        stage = self.stages[x]
        if stage.when in (None, self.when) or not self.has_runtime_size:
            return stage
        stored = replace(copy_of(stage), keeps_layout=True, when=stage.when)
        self._placed.add(stored)
        return stored

    def _bind_and_check(self, node: Apply, deferred: Deferred) -> None:
        for symbol in deferred.symbols:
            if symbol.scope is self.sizes and symbol not in self._bound:
                if isinstance(symbol.source, Variable):
                    when, self.when = self.when, None
                    self.bind(symbol, self.across_branches(symbol.source))
                    self.when = when
                else:
                    assert symbol.source is not None
                    self.bind(symbol, value_of(symbol.source).apply("maximum", 0))
        checks: dict[Guard | At, tuple[Expr, RuleError]] = {
            x: (_holds(x), y) for x, y in deferred.guards.items()
        }
        checks |= {x: (_fits(x), RuleError("a result is too large", MemoryError)) for x in deferred.shapes}
        for key, (passes, error) in checks.items():
            if self._passed.isdisjoint([(key, None), (key, self.when)]):
                self._passed.add((key, self.when))
                self.require(passes, node, partial(self._size_error, node, error))

    def bind(self, symbol: RuntimeSymbol, value: Stage | Expr) -> None:
        """Set a run-time size. A value from a branch that is not taken counts as 0."""
        if isinstance(value, Stage):
            self.place([value])
            number = value.load(())
            number = number.apply("minimum", _LARGEST_SIZE) if number.dtype.name == "uint64" else number
            number = number.cast(INT64).apply("minimum", _LARGEST_SIZE).apply("maximum", -_LARGEST_SIZE)
            value = select(value.when.load(()), number, 0) if value.when else number
        when, self.when = self.when, None
        token = Stage(f"{symbol}_is_set", BOOL, ())
        Bind(symbol, elementwise(f"{symbol}_value", (), value, "a size"), [token])
        self.place([token])
        self.when, self.token = when, token
        self._bound.add(symbol)

    def require(self, passes: Expr, node: Apply, failure: Callable[[], Exception]) -> None:
        """Check a condition on sizes, before any later stage runs or is given memory."""
        check = self._check(node, (), passes, const(0, INT64), lambda _: failure())
        self.place([check])
        self.token = check

    def _size_error(self, node: Apply, otherwise: RuleError) -> Exception:
        """Run the node's shape rule again on the sizes that the call reached, for its usual message."""
        present = self.sizes.present
        operands = [
            Operand(tuple(map(present, y.shape)), y.value if y.value is UNKNOWN else present(y.value))
            for y in self.sizes.deferred[node].inputs
        ]
        try:
            node.op.shapes(PLAIN, *operands)
        except RuleError as error:
            otherwise = error
        return user_error(otherwise, node.inputs, operands, node.origin)

    def reused(self, key: Any, stage: Stage) -> Stage:
        """`stage`, unless another rule has already made one for this key."""
        return self.helpers.setdefault((key, self.when), stage)

    def in_c_order(self, stage: Stage) -> Stage:
        return self.reused((stage, "in C order"), replace(copy_of(stage), keeps_layout=True))

    def name(self, x: Variable) -> str:
        return f"{x.name or (x.op.name.lower() if x.op else 'constant')}_{len(self.stages)}"

    def error(self, error: RuleError, node: Apply | Variable) -> Exception:
        operands = [self.operands[x] for x in node.inputs]
        return user_error(error, node.inputs, operands, node.origin, self.sizes)

    def shape(self, x: Variable) -> At:
        return self.operands[x].shape

    def load(self, x: Variable, at: Sequence[Size], when: Expr | None = None) -> Expr:
        return self.stages[x].load(at, when)

    def broadcast_index(self, own: At, at: At, shape: At) -> At:
        """Where element `at` of a tensor of `shape` lies in one of shape `own` that is broadcast to it."""
        positions = []
        for size, i, n in zip(own, at[len(at) - len(own) :], shape[len(at) - len(own) :], strict=True):
            is_whole = size != 1 and self.sizes.equal(size, n)  # None if only the running program knows
            positions.append(i * self.sizes.stride(size) if is_whole is None else i if is_whole else 0)
        return tuple(positions)

    def broadcast_load(self, x: Variable, at: At, shape: At) -> Expr:
        return self.load(x, self.broadcast_index(self.shape(x), at, shape))

    def check(
        self, node: Apply | Variable, at: At, passes: Expr, culprit: Expr, problem: Callable[[int], RuleError]
    ) -> Stage:
        """Require `passes` everywhere. If not, the call raises `problem` of the largest `culprit`."""
        return self._check(node, at, passes, culprit, lambda value: self.error(problem(value), node))

    def _check(self, node: Apply | Variable, at: At, passes: Expr, culprit: Expr, failure: Failure) -> Stage:
        body = select(passes, const(PASSED, INT64), culprit.cast(INT64).apply("maximum", PASSED + 1))
        name = f"check_{len(self.failures)}"
        stage = Stage(name, INT64, (), loops_of(at), (), body, "maximum", origin=str(node.origin))
        self.checks[stage] = len(self.failures)
        self._new_checks.append(stage)
        self.failures.append(failure)
        return stage


def _holds(guard: Guard) -> Expr:
    return value_of(guard.size).apply("eq" if guard.is_equality else "ge", 0)


def _fits(shape: At) -> Expr:
    """Whether `shape` has at most MAX_ELEMENTS. The product is a float, so it cannot wrap around."""
    lengths = (value_of(size).apply("maximum", 1).cast(FLOAT64) for size in shape)
    return reduce(Expr.__mul__, lengths) <= MAX_ELEMENTS
