"""The driver of reverse mode. It knows no op: each node's VJP rule says how a cotangent passes through it."""

from collections.abc import Mapping, Sequence, Set

from symgraph.graph.origin import inheriting
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import INEXACT, Batched, Cotangent, Variable
from symgraph.transforms.accumulation import Cotangents
from symgraph.transforms.batching import Batching
from symgraph.transforms.stable_forms import Nodes, StableForm, stable_form, with_loops_joined


class Backpropagation:
    """One backward pass. No gradient flows through `constants`, and `fixed` variables gain no cotangent.

    `is_closed` says that no variable of the graph can be replaced later, as in the body of a loop.
    """

    def __init__(
        self,
        constants: Set[Variable] = frozenset(),
        fixed: Set[Variable] = frozenset(),
        is_closed: bool = False,
        stabilises: bool = True,
    ) -> None:
        self.constants, self.fixed, self.is_closed, self.stabilises = constants, fixed, is_closed, stabilises
        self.wanted: set[Variable] = set()  # the targets, and the variables that depend on them

    def run(
        self, seeds: Mapping[Variable, Cotangent], targets: Sequence[Variable]
    ) -> dict[Variable, Cotangent]:
        """The cotangent of each target that gets one."""
        nodes, cotangents = self._active_nodes(seeds, targets), Cotangents(seeds)
        for node, active in reversed(nodes.items()):
            branch, given = cotangents.gathered(active)
            if given:
                with inheriting(node.origin._replace(is_derivative=True)):
                    parts = node.vjp([given.get(y) for y in node.outputs], self)
                    for x, part in zip(node.inputs, parts, strict=True):
                        if part and self.wants(x) and x not in self.fixed:
                            cotangents.add(x, branch, part)
        asked = set(targets)
        for node in nodes:
            if isinstance(node, StableForm):
                node.add_to_skipped(asked, cotangents, self)
        return {x: cotangents.total(x, cotangents.root) for x in targets if x in cotangents.parts}

    def wants(self, x: Variable) -> bool:
        return x in self.wanted

    def through_body(
        self, seeds: Mapping[Variable, Cotangent], targets: Sequence[Variable]
    ) -> dict[Variable, Cotangent]:
        return Backpropagation(is_closed=True).run(seeds, targets)

    def for_all_rows(self, leaves: Mapping[Variable, Batched], output: Variable, size: Variable) -> Variable:
        return Batching(size).run(leaves, [output])[0].value

    def as_written(
        self, form: StableForm, g: Cotangent, targets: Sequence[Variable]
    ) -> dict[Variable, Cotangent]:
        return Backpropagation(set(form.operands), stabilises=False).run({form.original: g}, targets)

    def _active_nodes(self, seeds: Mapping[Variable, Cotangent], targets: Sequence[Variable]) -> Nodes:
        """The nodes between the targets and the seeds, in order, with the results that pass a gradient."""
        forms: dict[Variable, StableForm] = {}

        def inputs_of(x: Variable) -> Sequence[Variable]:
            if x.dtype not in INEXACT:
                return ()
            form = stable_form(x, self.is_closed) if self.stabilises else None
            if form and self.constants.isdisjoint(form.skipped) and self.fixed.isdisjoint(form.skipped):
                forms[x] = form
                return [form.value]
            return x.inputs

        self.wanted = set(targets)
        nodes: Nodes = {}
        for x in toposort(seeds, self.constants, inputs_of):
            sources = [forms[x].value, *forms[x].skipped] if x in forms else x.inputs
            if (
                x.owner
                and x.dtype in INEXACT
                and x not in self.constants
                and not self.wanted.isdisjoint(sources)
            ):
                self.wanted.add(x)
                nodes.setdefault(forms.get(x, x.owner), []).append(x)
        return with_loops_joined(nodes)
