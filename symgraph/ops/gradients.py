"""The identity, with an altered gradient."""

from collections.abc import Callable, Sequence
from dataclasses import field

from symgraph.graph.variable import (
    Apply,
    Batched,
    BatchPass,
    Cotangent,
    ForwardPass,
    Tangent,
    Variable,
    rejection,
)
from symgraph.ops.complex import conj
from symgraph.ops.cotangents import opaque
from symgraph.ops.scalar import Maximum, Minimum
from symgraph.ops.views import Identity


class ZeroGrad(Identity):
    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return None

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return None


class DisconnectedGrad(ZeroGrad):
    """Like ZeroGrad, but `grad` reports a variable that is reached only through it as disconnected."""


class AllSelected(Identity):
    """Every element counts as selected, which spares a long backward pass from tracking the selection."""

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return Cotangent(g.value)


class GradClip(Identity):
    low: float
    high: float
    copied_inputs = slice(0)  # clipping a gradient does not commute with other ops

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        keeps_zeros = self.low <= 0 <= self.high
        return Cotangent(Minimum(Maximum(g.value, self.low), self.high), g.selected if keeps_zeros else None)

    def jvp(
        self, node: Apply, ts: Sequence[Tangent | None], forward: ForwardPass
    ) -> Sequence[Tangent | None]:
        forward.differs_from_reverse()  # it clips only cotangents
        return ts

    def batch(self, node: Apply, xs: Sequence[Batched], rows: BatchPass) -> Sequence[Batched] | None:
        return [Batched(self(xs[0].value), True)]


class GradScale(Identity):
    factor: float

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        return Cotangent(g.value * self.factor, g.selected)

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return Tangent(t.value * self.factor, t.selected)


class UndefinedGrad(Identity):
    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        raise rejection("the gradient through {0} was declared undefined", out.inputs[0], kind=TypeError)

    def input_jvp(self, t: Tangent, out: Variable, position: int) -> Tangent | None:
        return self.input_vjp(t, out, position)


class ReplacedGrad(Identity):
    """ReplacedGrad(y, *xs) is `y`, whose gradient in the xs is `rule(g, xs)`: a variable or None for each."""

    rule: Callable[[Variable, Sequence[Variable]], Sequence[Variable | None]] = field(repr=False)
    copied_inputs = slice(0)  # the rule is for this value alone

    def input_vjp(self, g: Cotangent, out: Variable, position: int) -> Cotangent | None:
        part = self.rule(conj(g.value), out.inputs[1:])[position - 1] if position else None
        return opaque(conj(part), out.inputs[position], g) if part else None
