"""The step of a loop as a closed graph, and how a step that reads outer variables is closed."""

import copyreg
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from symgraph.graph.serialize import VERSION, load_record, parameters_of
from symgraph.graph.sizes import Operand
from symgraph.graph.traversal import substitute, toposort
from symgraph.graph.variable import Constant, Op, TensorType, Variable
from symgraph.ops.branches import eager_part
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.indexing import Slice, Subtensor
from symgraph.ops.inference import has_data_dependent_size, size_nodes
from symgraph.ops.scalar import Add, Mul, Neg, Sigmoid, Sub, Switch, Tanh
from symgraph.ops.views import Concatenate, Shape

# One result of a loop: a kind, and a variable that the step computes. The kinds are "history" (its value at
# every step), "last" (its value at the last step that ran) and "final" (a carry's value after that step).
Result = tuple[str, Variable]


@dataclass(frozen=True, eq=False)
class Body:
    """One step of a loop. Its leaves are constants and the placeholders below.

    A Scan's inputs are the number of steps, then a value for each sequence, carry and invariant.
    """

    step: Variable  # the position in the sequences
    sequences: tuple[Variable, ...]
    carries: tuple[Variable, ...]
    invariants: tuple[Variable, ...]
    updates: tuple[Variable, ...]  # each carry's next value
    outputs: tuple[Variable, ...]
    stops: tuple[Variable, ...] = ()  # at most one: it ends the loop after a step in which it is true
    reverse: bool = False  # runs from the last position to the first
    gradient_steps: int | None = None  # the gradient goes back through this many steps only

    @property
    def placeholders(self) -> tuple[Variable, ...]:
        return (*self.sequences, *self.carries, *self.invariants)

    @cached_property
    def order(self) -> list[Variable]:
        return toposort([*self.updates, *self.outputs, *self.stops])

    @cached_property
    def sizes(self) -> dict[Variable, None]:
        return size_nodes(self.order)

    @cached_property
    def has_varying_sizes(self) -> bool:
        """Whether a shape inside may differ from one step to the next, as that of `x[:t]` does."""
        varying = (self.step, *self.sequences, *self.carries)
        return any(x in self.sizes for x in varying) or has_data_dependent_size(self.order)

    @cached_property
    def residuals(self) -> tuple[Variable, ...]:
        """What the gradient reads from the forward loop's histories. It recomputes the rest."""
        if self.has_varying_sizes:
            return self.carries
        costly = [x for x in self.order if x.op and x.op.is_costly]
        return (*self.carries, *costly, *(self._gates(costly) if costly else ()))

    def _gates(self, costly: Sequence[Variable]) -> list[Variable]:
        """The activations of what comes elementwise from costly values. If there are any, its slices too.

        An activation's slope needs only its result. So a recurrent cell stores its gates in place of its
        matmul, along with any slice of that which the gradient still reads.
        """
        # A logarithm of a sigmoid is stable only if the rewrite rules can still see the sigmoid.
        exposed: set[Variable] = set()
        for x in reversed(self.order):
            if x.op and not x.op.is_costly and (x in exposed or not _is_plain(x.op)):
                exposed.update(x.inputs)
        eager, derived = eager_part([*self.updates, *self.outputs, *self.stops]), set(costly)
        for x in self.order:
            keeps_axes = any(y in derived and _unit_axes(y) == _unit_axes(x) for y in x.inputs)
            if keeps_axes and isinstance(x.op, Elemwise | Slice | Subtensor):
                derived.add(x)
        kept = [x for x in self.order if x in derived and x in eager and x not in exposed]
        gates = [x for x in kept if x.op in (Sigmoid, Tanh)]
        return gates and [*gates, *(x for x in kept if isinstance(x.op, Subtensor))]

    def leaves(self, inputs: Sequence[Operand]) -> dict[Variable, Operand]:
        """The placeholders as shape rules see them. Only an invariant can have a known integer value."""
        found = dict(zip(self.placeholders, inputs[1:], strict=True))
        found |= {x: Operand(found[x].shape[1:]) for x in self.sequences}
        return found | {x: Operand(found[x].shape) for x in self.carries} | {self.step: Operand(())}


Op.constructors["Body"] = Body
copyreg.pickle(Body, lambda body: (load_record, (VERSION, "Body", parameters_of(body))))


def _is_plain(op: Op) -> bool:
    """Whether it is an op of a recurrent cell, of which neither the value nor a slope takes a logarithm."""
    is_view = isinstance(op, Slice | Subtensor | Concatenate | Shape)
    return is_view or op in (Add, Sub, Mul, Neg, Switch, Sigmoid, Tanh)


def _unit_axes(x: Variable) -> list[bool]:
    return [size == 1 for size in x.type.shape]


def placeholder(like: Variable, item: bool = False) -> Variable:
    """A stand-in for `like` inside a step, or for one item of it."""
    return TensorType(like.dtype, shape=like.type.shape[1:] if item else like.type.shape)(like.name)


def dependents(
    order: Sequence[Variable],
    sources: Sequence[Variable],
    inputs_of: Callable[[Variable], Sequence[Variable]] = lambda x: x.inputs,
) -> set[Variable]:
    found = set(sources)
    for x in order:
        if not found.isdisjoint(inputs_of(x)):
            found.add(x)
    return found


def gains_from_batching(x: Variable, is_shared: Callable[[Variable], bool]) -> bool:
    """Whether `x` is costly, and applies one matrix that all the steps share to one value of the step.

    Done for all the steps at once, it reads that matrix once, and its gradient writes it once.
    """
    if not (x.op and x.op.is_costly) or [y.ndim for y in x.inputs if is_shared(y)] != [2]:
        return False
    # A stack of matrices that are multiplied from the left would first have to be transposed.
    return is_shared(x.inputs[-1]) or x.inputs[-1].ndim == 1


def close(
    steps: Variable,
    step: Variable,
    sequences: Mapping[Variable, Variable],
    carries: Mapping[Variable, tuple[Variable, Variable]],
    outputs: Sequence[Variable],
    stops: Sequence[Variable] = (),
    belongs_to_step: Callable[[Variable], bool] = lambda x: False,
    **options: Any,
) -> tuple[Body, list[Variable]]:
    """A Scan's body and inputs. What depends on no placeholder is computed once, before the loop.

    `sequences` maps placeholders to values, and `carries` to their first and next values. A variable for
    which `belongs_to_step` holds is not hoisted out of a branch of `ifelse`, which may never be taken.
    """
    results = [*(update for _, update in carries.values()), *outputs, *stops]
    order = toposort(results)
    eager_nodes = {x.owner for x in eager_part(results)}
    lazy = [x for x in order if x.owner and x.owner not in eager_nodes and belongs_to_step(x)]
    inside = dependents(order, [step, *sequences, *carries, *lazy])
    used = dict.fromkeys([*results, *(y for x in order if x in inside for y in x.inputs)])
    outer = [x for x in used if x not in inside and not (isinstance(x, Constant) and x.ndim == 0)]
    invariants = {x: x.type(x.name) for x in outer}
    closed = iter(substitute(results, invariants))
    updates, outputs, stops = (tuple(next(closed) for _ in group) for group in (carries, outputs, stops))
    items = {x: values for x, values in sequences.items() if x in used}
    placeholders = tuple(items), tuple(carries), tuple(invariants.values())
    body = Body(step, *placeholders, updates, outputs, stops, **options)
    return body, [steps, *items.values(), *(first for first, _ in carries.values()), *outer]
