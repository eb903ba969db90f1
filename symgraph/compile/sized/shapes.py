"""What a sized rewrite may ask about a graph: the shapes in this variant, and who reads each value."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property

from symgraph.compile.runtime_sizes import RuntimeSizes
from symgraph.graph.origin import inheriting
from symgraph.graph.sizes import UNKNOWN, Dim, Dims, Operand, RuleError, padded
from symgraph.graph.traversal import nodes_of, rebuild, toposort
from symgraph.graph.variable import Apply, Constant, Op, Variable, constant
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.inference import inputs_read, is_size_arithmetic, size_nodes, size_value
from symgraph.ops.views import Broadcast, Reshape, Shape, insert_axes


class Shapes:
    """The shape of any variable over these leaves, inferred when it is first asked for.

    A variable has none if it depends on a size that the running program sets, unless it is a scalar. The
    rewrites leave such variables alone, since their requirements are checked only if they are computed.
    """

    def __init__(self, leaves: Mapping[Variable, Operand], sizes: RuntimeSizes) -> None:
        self.sizes, self.heuristics = sizes.for_body(), sizes.heuristics
        self._open: set[Apply] = set()  # the nodes whose shape rules could not run
        self._results: dict[tuple[object, ...], Sequence[Dims]] = {}  # by the op and its operands
        self._leaves, self._literals = leaves, dict[int, Variable]()
        self._shapes = {x: None if sizes.is_runtime(*y.shape) else y.shape for x, y in leaves.items()}
        self._values = {x: y.exact_value for x, y in leaves.items() if not sizes.is_runtime(y.value)}
        self._leaf_axes = {
            size: (x, axis) for x, shape in self._shapes.items() for axis, size in enumerate(shape or ())
        }

    def __getitem__(self, x: Variable) -> Dims:
        shape = self.find(x)
        assert shape is not None
        return shape

    def find(self, x: Variable) -> Dims | None:
        if x not in self._shapes:
            is_ready = all(y in self._shapes for y in x.inputs)
            for y in [x] if is_ready else toposort([x], self._shapes):
                if isinstance(y, Constant):
                    self._shapes[y] = y.data.shape
                elif y.owner and y not in self._shapes:
                    if (found := self._inferred(y.owner)) is None:
                        self._open.add(y.owner)
                    for z in y.owner.outputs:
                        self._shapes[z] = found[z.index] if found else None if z.ndim else ()
        return self._shapes[x]

    def are_known(self, x: Variable) -> bool:
        """Whether `x` and its inputs have shapes. So then have the inputs of each that is not a scalar."""
        return self.find(x) is not None and (x.ndim > 0 or all(self.find(y) is not None for y in x.inputs))

    def _inferred(self, node: Apply) -> Sequence[Dims] | None:
        distinct = {self._shapes[x] for x in node.inputs} - {()}
        if isinstance(node.op, Elemwise) and len(distinct) <= 1:  # most nodes, and their rule would be slow
            return None if (shape := next(iter(distinct), ())) is None else [shape]
        values = {x: self.value(x) for x in node.op.size_operands(node.inputs)}
        if node.op.sets_sizes or None in distinct or any(value is UNKNOWN for value in values.values()):
            return None
        operands = [Operand(self[x], values.get(x, UNKNOWN)) for x in node.inputs]
        try:
            # A rewritten node is a new one, and the rule of a loop would go through its whole step again.
            if (shapes := self._results.get(key := (node.op, *operands))) is None:
                shapes = self._results[key] = node.op.shapes(self.sizes, *operands)
        except RuleError:
            return None  # lowering will raise it, with the user's names and line
        return None if any(self.sizes.is_runtime(*shape) for shape in shapes) else shapes

    def operands(self, order: Sequence[Variable]) -> dict[Variable, Operand] | None:
        """What `infer` gives for a whole graph, without inferring it again, if the program sets no size."""
        nodes, sizes = nodes_of(order), size_nodes(order)
        variables = [*self._leaves, *order, *(y for node in nodes for y in node.outputs)]
        if any(self.find(x) is None for x in variables) or not self._open.isdisjoint(nodes):
            return None
        if any(self.value(x) is UNKNOWN for x in sizes):
            return None
        found = {
            x: Operand(self[x], self.value(x) if x in sizes or isinstance(x.op, Shape | None) else UNKNOWN)
            for x in dict.fromkeys(variables)
        }
        try:
            for shape in dict.fromkeys(x.shape for x in found.values()):
                self.sizes.check_shape(shape)
        except RuleError:
            return None
        return found | dict(self._leaves)

    def note_equal(self, new: Variable, old: Variable) -> None:
        """Spare inferring the shape of `new`."""
        if (shape := self._shapes.get(old)) and all(self.find(y) is not None for y in new.inputs):
            self._shapes.setdefault(new, shape)

    def value(self, size: Variable) -> Dim:
        """The value of an integer scalar that a shape depends on, or UNKNOWN if it comes from data."""
        if isinstance(size, Constant):
            return size.operand.value
        for x in toposort([size], self._values, lambda x: inputs_read(x) if is_size_arithmetic(x) else ()):
            if x not in self._values:
                self._values[x] = self._evaluated(x)
        return self._values[size]

    def _evaluated(self, x: Variable) -> Dim:
        if isinstance(x.op, Shape):
            shape = self.find(x.inputs[0])
            return UNKNOWN if shape is None else shape[x.op.axis]
        if x.op is None or not is_size_arithmetic(x):
            return x.operand.value
        return size_value(x, [Operand((), self._values[y]) for y in x.inputs], self.sizes)

    def is_few(self, count: Dim, length: Dim) -> bool:
        """Whether `count` positions are a small part of `length`. For symbols, it leaves a guard."""
        return self.sizes.surely_at_most(count * self.heuristics.min_sparsity + 1, length)

    def canonical_length(self, size: Dim) -> Variable | None:
        """A constant for a literal, or the length of a leaf's axis. Neither keeps another node alive."""
        if isinstance(size, int):
            return self._literals.get(size) or self._literals.setdefault(size, constant(size))
        leaf, axis = self._leaf_axes.get(size, (None, 0))
        return None if leaf is None else Shape(axis)(leaf)

    def lengths(self, x: Variable) -> list[Variable]:
        """The length of each axis. Where it can, it avoids `x` itself, so it can serve to replace `x`."""

        def length(axis: int, size: Dim) -> Variable:
            sizes = x.op.size_operands(x.inputs) if x.op else ()
            found = [y for y in sizes if self.value(y) == size]
            found += [Shape(self[y].index(size))(y) for y in x.inputs if size in self[y]]
            return found[0] if found else Shape(axis)(x)

        return [self.canonical_length(size) or length(axis, size) for axis, size in enumerate(self[x])]

    def broadcast(self, x: Variable, like: Variable) -> Variable:
        return x if self[x] == self[like] else Broadcast()(x, *self.lengths(like))

    def reshaped(self, x: Variable, like: Variable) -> Variable:
        return x if self[x] == self[like] else Reshape()(x, *self.lengths(like))

    def padded(self, x: Variable, rank: int) -> Dims:
        return padded(self[x], rank)


def with_rank(x: Variable, rank: int) -> Variable:
    """`x` with leading unit axes, as broadcasting reads it."""
    return insert_axes(x, range(rank - x.ndim))


def number_like(value: float, x: Variable) -> Variable:
    return constant(value, dtype=x.dtype)


def applied(op: Op, *inputs: Variable) -> Variable:
    """`op` on operands that have the right dtypes already, with no promotion."""
    return op.apply(inputs).outputs[0]


class Graph:
    """The results of a function or of a loop's step, for the rewrites that must see the whole graph."""

    def __init__(self, results: Sequence[Variable], cells: Sequence[Variable | None], shapes: Shapes) -> None:
        """`cells` has, for each result, the shared variable or the carry that it updates, or None."""
        self.results, self.cells, self.shapes = list(results), cells, shapes
        self.order = toposort(results)

    @cached_property
    def readers(self) -> Mapping[Variable, list[Variable | None]]:
        """The variables that need the elements of each. None is the caller, which reads the results."""
        found: dict[Variable, list[Variable | None]] = defaultdict(list)
        for x in self.results:
            found[x].append(None)
        for x in reversed(self.order):
            for y in inputs_read(x) if x in found else ():
                found[y].append(x)
        return dict(found)

    def replaced(self, change: Callable[[Variable, Variable], Variable | None]) -> list[Variable] | None:
        """As `rebuild`, where `change` gives None to keep a node. The result is None if it kept them all."""

        def changed(old: Variable, new: Variable) -> Variable:
            self.shapes.note_equal(new, old)
            with inheriting(old.origin):
                result = change(old, new)
            return new if result is None else result

        results = rebuild(self.results, changed)
        return None if all(new is old for new, old in zip(results, self.results, strict=True)) else results
