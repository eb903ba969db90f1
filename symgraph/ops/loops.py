"""Closing a step, written in terms of placeholders and outer variables, into a Scan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from symgraph.graph.origin import inheriting
from symgraph.graph.traversal import substitute, toposort
from symgraph.graph.variable import Constant, TensorType, Variable, rejection
from symgraph.ops.control import Body, Scan
from symgraph.ops.inference import is_size_arithmetic, size_nodes


def placeholder(like: Variable, item: bool = False) -> Variable:
    """A stand-in for `like` inside a step, or for one item of it."""
    return TensorType(like.dtype, shape=like.type.shape[item:])(like.name)


def dependents(order: Sequence[Variable], sources: Sequence[Variable]) -> set[Variable]:
    found = set(sources)
    for node in order:
        if not found.isdisjoint(node.inputs):
            found.add(node)
    return found


class Loop:
    """Whatever does not depend on the placeholders is computed once, outside the loop."""

    def __init__(
        self,
        steps: Variable,
        step: Variable,
        sequences: Mapping[Variable, Variable],
        carries: Mapping[Variable, tuple[Variable, Variable]],
        outputs: Sequence[Variable],
        stops: Sequence[Variable] = (),
        belongs_to_step: Callable[[Variable], bool] = lambda node: False,
        varying_shapes: bool = False,
        **options: Any,
    ) -> None:
        """`sequences` maps placeholders to values, and `carries` to their first and next values.

        A node that belongs to the step stays inside it if it lies in a branch of `ifelse`.
        """
        results = [*(update for _, update in carries.values()), *outputs, *stops]
        order = toposort(results)
        eager = set(
            toposort(results, inputs_of=lambda x: x.inputs[:1] if x.op and x.op.is_lazy else x.inputs)
        )
        eager.update(
            toposort(x for x in size_nodes(order) if not is_size_arithmetic(x))
            if len(eager) < len(order)
            else ()
        )
        lazy = [node for node in order if node.op and node not in eager and belongs_to_step(node)]
        inside = dependents(order, [step, *sequences, *carries, *lazy])
        used = [*results, *(x for node in order if node in inside for x in node.inputs)]
        outer = dict.fromkeys(
            x for x in used if x not in inside and not (isinstance(x, Constant) and x.ndim == 0)
        )
        invariants = {x: x.type(x.name) for x in outer}
        results = substitute(results, invariants)
        read = dict.fromkeys(used)
        items = tuple(x for x in sequences if x in read)
        updates, rest = tuple(results[: len(carries)]), results[len(carries) :]
        closed = tuple(rest[: len(outputs)]), tuple(rest[len(outputs) :])
        self.body = Body(step, items, tuple(carries), tuple(invariants.values()), updates, *closed, **options)
        self.inputs = [
            steps,
            *(sequences[x] for x in items),
            *(first for first, _ in carries.values()),
            *outer,
        ]
        self.varying_size = _varying_size(self.body)  # with one, the body cannot be a Scan's
        if self.varying_size and not varying_shapes:
            _refuse(self.body, self.varying_size)

    def result(self, kind: str, value: Variable) -> Variable:
        return Scan(self.body, kind, value).apply(self.inputs)

    def histories(self) -> list[Variable]:
        return [self.result("history", output) for output in self.body.outputs]

    def finals(self) -> list[Variable]:
        return [self.result("final", carry) for carry in self.body.carries]


def _varying_size(body: Body) -> Variable | None:
    varying = (body.step, *body.sequences, *body.carries)
    return next((node for node in body.sizes if not is_size_arithmetic(node) or node in varying), None)


def _refuse(body: Body, size: Variable) -> None:
    user = next(x for x in body.order if x.op and x not in body.sizes and _uses_size(x, size))
    with inheriting(user.origin):
        raise rejection(
            "without varying_shapes=True, a shape inside scan cannot depend on {0}, which varies by step",
            size,
        )


def _uses_size(user: Variable, size: Variable) -> bool:
    assert user.op is not None
    return size in toposort(user.op.size_operands(user.inputs))
