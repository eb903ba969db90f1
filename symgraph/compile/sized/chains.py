"""Multiplying a chain of matrices in its cheapest order: `a @ b @ v` as `a @ (b @ v)`.

Outer products, broadcasts, sums, scalings and inverses are links too, since gradients are made of them.
Another order has other intermediate values, which may overflow or underflow where the written ones do not.
So the program checks them, and if they did, it computes the chain again as it was written.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple, cast

import numpy as np

from symgraph.compile.sized.shapes import Graph, Shapes, applied, number_like
from symgraph.graph.sizes import Dims
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import Apply, Op, Variable, constant
from symgraph.ops.branches import IfElse
from symgraph.ops.reductions import Dot, Max, Sum
from symgraph.ops.scalar import Abs, Add, And, Div, Eq, Mul, Ne, Neg, Switch
from symgraph.ops.solvers import Inverse, Solve
from symgraph.ops.views import Broadcast, DimShuffle, insert_axes, mT, shuffle
from symgraph_codegen.ir import sizes
from symgraph_codegen.ir.sizes import Atom, Size, estimate, symbols_in, volume

_MAX_FACTORS = 6  # of a product that is merged into its readers' chains
_MAX_ROOTS = 12  # that share products; each gets a copy of its written form
_MAX_SYMBOLS = 6  # in a cost, which is compared at two lengths of each


class _Factor(NamedTuple):
    """A matrix or a stack of them. A vector counts as a column."""

    x: Variable
    is_turned: bool = False
    is_solved: bool = False  # `x` is an inverse that is never formed


Chain = tuple[_Factor, ...]


def _turned(chain: Chain) -> Chain:
    return tuple(x._replace(is_turned=not x.is_turned) for x in reversed(chain))


def with_chains_reordered(graph: Graph) -> list[Variable] | None:
    """No CSE may follow this: it would merge the written forms, which must each stay in their own branch."""
    chains = _Chains(graph)
    plan, reordered = _Plan(graph.shapes), set[Variable]()
    for members in chains.groups():
        roots = [x for x in members if x not in chains.inner]
        written = sum(map(chains.written_cost, members))
        if len(roots) <= _MAX_ROOTS and plan.add_if_cheaper([chains.whole(x) for x in roots], written):
            reordered.update(roots)
    copies: dict[Variable, Variable] = {}

    def change(old: Variable, new: Variable) -> Variable:
        if old in reordered:
            product, is_sound = plan.build(chains.whole(old), chains.scalings[old], copies)
            product = product if old.ndim > 1 else shuffle(product, range(old.ndim))
            # The switch keeps the product out of the branch, where it would be stored and then copied.
            checked = IfElse()(is_sound, product, _as_written(old, chains.inner, copies))
            new = applied(Switch, is_sound, product, checked)
        copies[old] = new
        return new

    return graph.replaced(change) if reordered else None


def _as_written(root: Variable, inner: set[Variable], copies: Mapping[Variable, Variable]) -> Variable:
    """`root` from new nodes, which nothing else reads."""
    own: dict[Variable, Variable] = {}
    for x in toposort([root], inputs_of=lambda x: [y for y in x.inputs if y in inner]):
        assert x.op is not None
        inputs = [own[y] if y in own else copies.get(y, y) for y in x.inputs]
        own[x] = Apply(x.op, inputs, [x.type], x.origin).outputs[0]
    return own[root]


class _Chains:
    """The products of a graph as chains. An *inner* one is read only by others, so it need not be formed."""

    def __init__(self, graph: Graph) -> None:
        self.shapes = graph.shapes
        self.links: dict[Variable, None] = {}
        for x in graph.order:
            if self._is_link(x, graph):
                self.links[x] = None
        self.scalings: dict[Variable, list[Variable]] = {}  # the links within each that scale it
        self.inner: set[Variable] = set()
        self.sides: dict[Variable, list[Chain]] = {}  # the operands of each link
        products = (x for x in self.links if not isinstance(x.op, DimShuffle | Sum))
        if any(self._feeds_only_links(x, graph) for x in products):
            for x in self.links:
                self.sides[x] = self._sides(x)
                self.scalings[x] = [z for y in x.inputs if y in self.inner for z in self.scalings[y]]
                if _scaled(x) is not None:
                    self.scalings[x].append(x)
                is_short = max(len(self.whole(x)), len(self.scalings[x])) <= _MAX_FACTORS
                if is_short and self._feeds_only_links(x, graph):
                    self.inner.add(x)
                elif isinstance(x.op, Inverse):
                    self.sides[x] = [(_Factor(x),)]

    def _feeds_only_links(self, x: Variable, graph: Graph) -> bool:
        readers = graph.readers.get(x, [None])
        return x.ndim > 0 and all(y in self.links and y and not isinstance(y.op, Inverse) for y in readers)

    def whole(self, x: Variable) -> Chain:
        return tuple(itertools.chain(*self.sides[x]))

    def _is_link(self, x: Variable, graph: Graph) -> bool:
        op, shapes = x.op, self.shapes
        if (source := _scaled(x)) is not None:
            product = source.inputs[0] if isinstance(source.op, DimShuffle) else source
            is_of_product = product in self.links and source in self.links and product.ndim > 1
            is_link = is_of_product and all(map(_may_be_link, graph.readers.get(x, [None])))
        elif isinstance(op, DimShuffle):
            orders = [(0, "x"), ("x", 0)] if x.inputs[0].ndim == 1 else [_transposed(x.inputs[0].ndim)]
            is_link = x.inputs[0].ndim > 0 and op.order in orders
        elif isinstance(op, Sum):
            is_link = x.inputs[0].ndim == 2 and bool(op.axes)
        elif isinstance(op, Broadcast) and x.ndim == 2 and shapes.are_known(x):
            rows, columns = shapes[x]
            is_link = 1 not in (rows, columns) and shapes.padded(x.inputs[0], 2) in [(rows, 1), (1, columns)]
        elif op is Mul and x.ndim == 2 and shapes.are_known(x):
            (rows, columns), operands = shapes[x], {shapes.padded(y, 2) for y in x.inputs}
            is_link = 1 not in (rows, columns) and operands == {(rows, 1), (1, columns)}
        else:
            is_link = isinstance(op, Dot) or (isinstance(op, Inverse) and op.raises and x.ndim == 2)
        return is_link and x.dtype in ("float32", "float64") and shapes.are_known(x)

    def _sides(self, x: Variable) -> list[Chain]:
        """The chains whose product is `x`: two if it multiplies, and one for a view or a scaling."""
        if isinstance(x.op, Inverse):
            return [(_Factor(x, is_solved=True),)]
        if (source := _scaled(x)) is not None:
            return [self.whole(source) if source in self.inner else (_Factor(source),)]
        first, *others = (self.whole(y) if y in self.inner else (_Factor(y),) for y in x.inputs)
        if isinstance(x.op, DimShuffle):
            return [first if x.op.order == (0, "x") else _turned(first)]
        if isinstance(x.op, Sum):
            above, beside = self._ones(x.inputs[0])
            if x.op.axes == (0, 1):
                return [_turned(above), first + beside]
            return [_turned(first), above] if x.op.axes == (0,) else [first, beside]
        if isinstance(x.op, Broadcast):
            (above, beside), source = self._ones(x), x.inputs[0]
            if self.shapes[source][-1] == 1:
                return [first, _turned(beside)]
            return [above, first if source.ndim == 2 else _turned(first)]
        (left, right), second = x.inputs, others[0]
        if x.op is Mul:
            if self.shapes[left][-1] != 1:
                right, first, second = left, second, first
            return [first, second if right.ndim == 2 else _turned(second)]
        if left.ndim == 1:
            return [_turned(second), first]
        return [first, second]

    def _ones(self, x: Variable) -> list[Chain]:
        """A column of ones for each axis of `x`."""
        return [(_Factor(Broadcast()(number_like(1, x), n)),) for n in self.shapes.lengths(x)]

    def groups(self) -> Iterable[list[Variable]]:
        """The links that inner ones connect, where some product or inverse is inner."""
        leaders = {x: x for x in self.sides}

        def leader(x: Variable) -> Variable:
            while leaders[x] is not x:
                leaders[x] = leaders[leaders[x]]
                x = leaders[x]
            return x

        for x in self.sides:
            for y in x.inputs:
                if y in self.inner:
                    leaders[leader(y)] = leader(x)
        found: dict[Variable, list[Variable]] = defaultdict(list)
        for x in self.sides:
            found[leader(x)].append(x)
        return [xs for xs in found.values() if any(x in self.inner and self.written_cost(x) != 0 for x in xs)]

    def written_cost(self, x: Variable) -> Size:
        if isinstance(x.op, Inverse):
            return 2 * volume([*self.shapes[x], self.shapes[x][0]])
        left, *others = self.sides[x]
        return _cost(left, others[0], self.shapes) if others else 0


def _scaled(x: Variable) -> Variable | None:
    """The array that `x` negates, or multiplies or divides by a scalar."""
    if not (x.op is Mul or x.op is Div or x.op is Neg):
        return None
    arrays = [y for y in x.inputs if y.ndim]
    return arrays[0] if len(arrays) == 1 and (x.op is Mul or arrays[0] is x.inputs[0]) else None


def _may_be_link(x: Variable | None) -> bool:
    return x is not None and (isinstance(x.op, Dot | DimShuffle) or _scaled(x) is not None)


def _transposed(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _shape(chain: Chain, shapes: Shapes) -> Dims:
    """The number of matrices in the product, their rows and their columns."""

    def of_factor(factor: _Factor) -> Dims:
        *batch, rows, columns = shapes[factor.x] if factor.x.ndim > 1 else (*shapes[factor.x], 1)
        return (volume(batch), columns, rows) if factor.is_turned else (volume(batch), rows, columns)

    factors = [of_factor(x) for x in chain]
    return max((count for count, _, _ in factors), key=estimate), factors[0][1], factors[-1][2]


def _cost(left: Chain, right: Chain, shapes: Shapes) -> Size:
    """Of one product, in multiply-adds. A thin one is bound by the elements that it reads and writes."""
    (first, rows, depth), (second, _, columns) = _shape(left, shapes), _shape(right, shapes)
    moved = shapes.heuristics.moved_element_cost * (rows * depth + depth * columns + rows * columns)
    cost: Size = max(first, second, key=estimate) * (rows * depth * columns + moved)
    return cost


def _pays(cost: Size, written: Size, least: int) -> bool:
    """Whether the work is halved at the planned sizes, and is not doubled if any symbols turn out to be 1."""
    symbols = sorted(symbols_in([cost, written]), key=lambda x: x.serial)

    def value(size: Size, lengths: Sequence[int]) -> int:
        known: dict[Atom, Size] = dict(zip(symbols, lengths, strict=True))
        return estimate(sizes.replace(size, lambda x: known.get(x, x)))

    corners = itertools.product(*((x.typical, 1) for x in symbols))
    planned = [x.typical for x in symbols]
    if len(symbols) > _MAX_SYMBOLS or 2 * value(cost, planned) + least > value(written, planned):
        return False
    return all(value(cost, x) <= 2 * value(written, x) + least for x in corners)


def _is_solved(chain: Chain) -> bool:
    return len(chain) == 1 and chain[0].is_solved


class _Plan:
    """The order of multiplying some chains, which share the products that they have in common."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = shapes
        self.splits: dict[Chain, int] = {}  # the length of the left operand
        self.built: dict[Chain, tuple[Variable, list[Variable]]] = {}

    def add_if_cheaper(self, chains: Sequence[Chain], written: Size) -> bool:
        """Plan these chains, if that costs much less than they do as written."""
        heuristics, known = self.shapes.heuristics, len(self.splits)
        if estimate(written) < heuristics.min_saved_work:
            return False
        is_possible = all(map(self._add, chains))
        added = list(itertools.islice(reversed(self.splits.items()), len(self.splits) - known))
        cost = sum(_cost(chain[:k], chain[k:], self.shapes) for chain, k in added)
        if is_possible and _pays(cost, written, heuristics.min_saved_work * len(chains)):
            return True
        for chain, _ in added:
            del self.splits[chain]
        return False

    def _add(self, whole: Chain) -> bool:
        """Find the cheapest order by dynamic programming. There is none if an inverse would be formed."""

        @cache
        def best(chain: Chain) -> tuple[float, int]:
            if self._is_planned(chain):
                return 0, 0
            return min((price(chain[:k], chain[k:]), k) for k in range(1, len(chain)))

        def price(left: Chain, right: Chain) -> float:
            if _is_solved(left) and _is_solved(right):
                return np.inf
            return best(left)[0] + best(right)[0] + estimate(_cost(left, right, self.shapes))

        if len(whole) == 1 or best(whole)[0] == np.inf:
            return False
        pending = [whole]
        while pending:
            if not self._is_planned(chain := pending.pop()):
                k = self.splits[chain] = best(chain)[1]
                pending += [chain[:k], chain[k:]]
        return True

    def _is_planned(self, chain: Chain) -> bool:
        return len(chain) == 1 or chain in self.splits or _turned(chain) in self.splits

    def build(
        self, chain: Chain, scalings: Sequence[Variable], copies: Mapping[Variable, Variable]
    ) -> tuple[Variable, Variable]:
        """The product as a matrix, and whether no value on the way to it left the range of its dtype."""
        product, conditions = self._product(chain, copies)
        k = self.splits[chain] if chain in self.splits else len(chain) - self.splits[_turned(chain)]
        (left, first), (right, second) = (self._product(x, copies) for x in (chain[:k], chain[k:]))
        (_, rows, depth), columns = _shape(chain[:k], self.shapes), _shape(chain[k:], self.shapes)[2]
        is_thin = depth == 1 or (
            isinstance(depth, int) and 2 * depth < min(estimate(rows), estimate(columns))
        )
        if is_thin and not any(x.is_solved for x in chain):  # a bound is cheaper than a pass over the product
            largest = applied(Mul, _bound(left), _bound(right))
            largest = applied(Add, largest, largest)  # room for rounding
        else:
            largest = _bound(product)
        # An overflow leaves inf or NaN. An underflow matters only in a value that is multiplied again.
        checks = first + second
        for link in scalings:
            scaled, largest = (
                applied(cast(Op, link.op), *(x if y.ndim else copies.get(y, y) for y in link.inputs))
                for x in (product, largest)
            )
            is_lost = _largest(_is_tiny(scaled) & Ne(product, 0))
            checks, conditions, product = conditions, [*conditions, ~is_lost], scaled
        return product, reduce(And, checks, Abs(largest) < np.inf)

    def _product(self, chain: Chain, copies: Mapping[Variable, Variable]) -> tuple[Variable, list[Variable]]:
        """The product, and the conditions that it and those before it did not underflow."""
        if len(chain) == 1:
            x = copies.get(chain[0].x, chain[0].x)
            x = insert_axes(x, [1]) if x.ndim == 1 else x
            return mT(x) if chain[0].is_turned and not chain[0].is_solved else x, []
        if chain not in self.splits:
            product, conditions = self._product(_turned(chain), copies)
            return mT(product), conditions
        if chain not in self.built:
            sides = chain[: self.splits[chain]], chain[self.splits[chain] :]
            (left, first), (right, second) = (self._product(x, copies) for x in sides)
            if _is_solved(sides[0]):
                product = Solve(chain[0].is_turned)(left.inputs[0], right, *left.inputs[1:])
            elif _is_solved(sides[1]):
                product = mT(Solve(not chain[-1].is_turned)(right.inputs[0], mT(left), *right.inputs[1:]))
            else:
                product = Dot()(left, right)
            operands = None if any(map(_is_solved, sides)) else (left, right)
            self.built[chain] = product, [*first, *second, _did_not_underflow(product, operands)]
        return self.built[chain]


def _largest(x: Variable) -> Variable:
    return Max(tuple(range(x.ndim)), allow_empty=True)(x)


def _bound(x: Variable) -> Variable:
    """At least the size of any element. A sum passes a NaN on at no cost, which a maximum does not."""
    return Sum(tuple(range(x.ndim)))(Abs(x))


def _is_tiny(x: Variable) -> Variable:
    return Abs(x) < number_like(float(np.finfo(x.dtype).tiny), x)


def _did_not_underflow(product: Variable, operands: Sequence[Variable] | None) -> Variable:
    """A normal number has lost nothing. A zero is sound too, if no two elements have too small a product."""
    is_normal = ~_largest(_is_tiny(product))
    if operands is None:
        return is_normal
    negated = (_largest(applied(Switch, Eq(x, 0), number_like(-np.inf, x), -Abs(x))) for x in operands)
    return IfElse()(is_normal, constant(True), ~_is_tiny(reduce(partial(applied, Mul), negated)))
