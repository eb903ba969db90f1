"""Carrying cotangents from the outputs of a graph back to its inputs, one op's rule at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

from symgraph.autodiff.scan import scan_gradient
from symgraph.graph.origin import inheriting
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import FLOATS, Variable
from symgraph.ops.base import added, added_by_key, convert
from symgraph.ops.control import IfElse, Path, Scan, common_path, only_within, with_bodies
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.host import JointOp
from symgraph.ops.scalar import MASKING, Masked
from symgraph.ops.views import filled_like
from symgraph.rewrites.engine import Phase, apply_rules


def backpropagate(
    seeds: Mapping[Variable, Variable],
    targets: Sequence[Variable],
    constants: Set[Variable] = frozenset(),
    fixed: Set[Variable] = frozenset(),
    is_masked: bool = False,
) -> dict[Variable, Variable]:
    """The cotangent of each target that gets one. The nodes in `fixed` keep their seeds and gain nothing."""
    order, stable_forms = _stabilised_order(seeds, constants, visible={*targets, *constants, *fixed})
    wanted = set(targets)
    families: dict[Any, list[Variable]] = defaultdict(list)
    for node in order:
        sources = [stable_forms[node]] if node in stable_forms else node.inputs
        if node.op and node.dtype in FLOATS and node not in constants and not wanted.isdisjoint(sources):
            wanted.add(node)
            families[node.op.family(node)].append(node)
    cotangents = _Cotangents(seeds)
    masked = set(seeds if is_masked else ())  # nodes whose cotangent may have zeros from a branch not taken
    for family in reversed(families.values()):
        path, given = cotangents.gathered(family)
        if not given:
            continue
        node, g = next(iter(given.items()))
        assert node.op is not None
        masks = _has_branches(node) or not masked.isdisjoint(family)
        with inheriting(node.origin):
            parts: Iterable[tuple[Variable, Path, Variable | None]]
            if node in stable_forms:
                parts = [(stable_forms[node], path, g)]
            elif isinstance(node.op, IfElse):
                parts = [(node.inputs[k], (*path, (node.inputs[0], k == 1)), g) for k in (1, 2)]
            elif isinstance(node.op, Scan):
                parts = [(x, path, part) for x, part in scan_gradient(given, wanted, masks, backpropagate)]
            elif isinstance(node.op, JointOp):
                found = node.op.joint_grad(_by_index(given), *node.inputs)
                parts = [(x, path, part) for x, part in zip(node.inputs, found, strict=True)]
            else:
                factor: Any = Masked(g) if node in masked and isinstance(node.op, Elemwise) else g
                parts = [
                    (x, path, node.op.grad(factor, node, k)) for k, x in enumerate(node.inputs) if x in wanted
                ]
            for x, branches, part in parts:
                if part is not None and x in wanted and x not in fixed:
                    cotangents.add(x, branches, convert(part, x.dtype))
                    masked.update([x] * masks)
    return {x: cotangents.total(x, ()) for x in targets if x in cotangents.parts}


def _by_index(given: Mapping[Variable, Variable]) -> dict[int, Variable]:
    """An op that was applied twice has two nodes for one result."""
    return added_by_key((node.op.index, g) for node, g in given.items() if isinstance(node.op, JointOp))


def _has_branches(node: Variable) -> bool:
    if isinstance(node.op, Scan):
        return any(isinstance(x.op, IfElse) or x.op in MASKING for x in with_bodies(node.op.body.order))
    return node.op in MASKING


class _Cotangents:
    """A node's cotangent, in parts that each hold only inside some branches of `ifelse`.

    A part leaves its branches as late as it can, so the gradient of a branch not taken is never computed.
    """

    def __init__(self, seeds: Mapping[Variable, Variable]) -> None:
        self.parts: dict[Variable, dict[Path, Variable]] = {x: {(): g} for x, g in seeds.items()}

    def add(self, x: Variable, path: Path, part: Variable) -> None:
        parts = self.parts.setdefault(x, {})
        if path in parts:
            part = parts[path] + part
            part.__dict__["_accumulates"] = True  # no broadcasting, which the gradient of a loop relies on
        parts[path] = part

    def gathered(self, family: Sequence[Variable]) -> tuple[Path, dict[Variable, Variable]]:
        reached = [x for x in family if x in self.parts]
        path = common_path(path for x in reached for path in self.parts[x])
        return path, {x: self.total(x, path) for x in reached}

    def total(self, x: Variable, outer: Path) -> Variable:
        terms = [
            part if path == outer else only_within(path[len(outer) :], part, filled_like(0, x))
            for path, part in self.parts[x].items()
        ]
        return added(terms)


def _stabilised_order(
    roots: Iterable[Variable], constants: Set[Variable], visible: Set[Variable]
) -> tuple[list[Variable], dict[Variable, Variable]]:
    """The nodes to differentiate, and the stable form of each that has one which skips nothing `visible`."""
    forms: dict[Variable, Variable] = {}

    def inputs_of(node: Variable) -> Sequence[Variable]:
        if node.dtype not in FLOATS:
            return ()
        form = apply_rules(node, [Phase.STABILIZE, Phase.DIFFERENTIATE])
        if form is None or not visible.isdisjoint(_bypassed(node, form)):
            return node.inputs
        forms[node] = form
        return [form]

    return toposort(roots, constants, inputs_of), forms


def _bypassed(node: Variable, form: Variable) -> list[Variable]:
    """The user's nodes between `node` and the operands of its stable form."""
    newest = node.serial  # the form adds only younger nodes
    operands = set(toposort([form], inputs_of=lambda x: x.inputs if x.serial > newest else ()))
    return [x for x in toposort(node.inputs, operands) if x not in operands]
