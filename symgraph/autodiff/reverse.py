"""Reverse-mode differentiation. It builds a graph, so it applies to its own results: any order comes free."""

import warnings
from collections.abc import Mapping, Sequence, Set
from typing import Any, overload

from symgraph.graph.origin import inheriting
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import FLOATS, Variable, constant, rejection
from symgraph.ops.base import as_variable, convert
from symgraph.ops.elemwise import Elemwise
from symgraph.ops.scalar import MASKING, Masked
from symgraph.ops.views import SpecifyShape, filled_like, sizes_of
from symgraph.rewrites.engine import Phase, apply_rules


class DisconnectedInputError(ValueError):
    """The cost does not depend on a variable that it is differentiated in."""


@overload
def grad(cost: Variable | None, wrt: Variable, *args: Any, **options: Any) -> Variable: ...
@overload
def grad(cost: Variable | None, wrt: Sequence[Variable], *args: Any, **options: Any) -> list[Variable]: ...
def grad(
    cost: Variable | None,
    wrt: Variable | Sequence[Variable],
    consider_constant: Sequence[Variable] | None = None,
    disconnected_inputs: str = "raise",
    add_names: bool = True,
    known_grads: Mapping[Variable, Any] | None = None,
    return_disconnected: str = "zero",
) -> Any:
    """The gradient of the scalar `cost` in `wrt`: a variable, or a list or tuple of them.

    No gradient flows through `consider_constant`. `known_grads` gives the gradients of other variables,
    and with it `cost` may be None.
    """
    if disconnected_inputs not in ("raise", "warn", "ignore"):
        raise ValueError(
            f'disconnected_inputs must be "raise", "warn" or "ignore", not {disconnected_inputs!r}'
        )
    if return_disconnected.lower() not in ("zero", "none"):
        raise ValueError(f'return_disconnected must be "zero" or "None", not {return_disconnected!r}')
    targets: list[Any] = list(wrt) if isinstance(wrt, list | tuple) else [wrt]
    for x in targets:
        if not isinstance(x, Variable):
            raise TypeError(f"wrt must hold symbolic variables, not {type(x).__name__}")
        if x.dtype not in FLOATS:
            raise rejection("cannot differentiate with respect to {0}: it is not a float", x, kind=TypeError)
    seeds = _seeds(cost, known_grads or {})
    found = backpropagate(seeds, targets, set(consider_constant or ()), fixed=set(known_grads or ()))
    ancestors = set(toposort(seeds)) if len(found) < len(targets) else found
    results: list[Variable | None] = []
    for x in targets:
        if x not in ancestors and disconnected_inputs != "ignore":
            error = rejection("the cost does not depend on {0}", x, kind=DisconnectedInputError)
            if disconnected_inputs == "raise":
                raise error
            warnings.warn(str(error), stacklevel=2)
        gives_none = x not in ancestors and return_disconnected.lower() == "none"
        results.append(None if gives_none else found.get(x) or filled_like(0, x))
    return results[0] if isinstance(wrt, Variable) else tuple(results) if isinstance(wrt, tuple) else results


def _seeds(cost: Variable | None, known_grads: Mapping[Variable, Any]) -> dict[Variable, Variable]:
    seeds: dict[Variable, Variable] = {}
    if cost is not None:
        if not isinstance(cost, Variable):
            raise TypeError(f"the cost must be a symbolic variable, not {type(cost).__name__}")
        if cost.ndim != 0:
            raise rejection(
                f"the cost must be a scalar, but {{0}} has {cost.ndim} axes; sum it", cost, kind=TypeError
            )
        seeds[cost] = constant(1, dtype=cost.dtype)
    elif not known_grads:
        raise TypeError("grad needs a cost or known_grads")
    for x, value in known_grads.items():
        g = convert(as_variable(value), x.dtype)
        if g.ndim != x.ndim:
            raise rejection("the known gradient {1} does not have the shape of {0}", x, g)
        seeds[x] = SpecifyShape(tuple(range(x.ndim)))(g, *sizes_of(x)) if x.ndim else g
    return seeds


def backpropagate(
    seeds: Mapping[Variable, Variable],
    targets: Sequence[Variable],
    constants: Set[Variable] = frozenset(),
    fixed: Set[Variable] = frozenset(),
) -> dict[Variable, Variable]:
    """The cotangent of each target that gets one. The nodes in `fixed` keep their seeds and gain nothing."""
    visible = {*targets, *constants, *seeds}
    stable_forms: dict[Variable, Variable] = {}

    def inputs_of(node: Variable) -> Sequence[Variable]:
        if node.dtype not in FLOATS:
            return ()
        form = apply_rules(node, [Phase.STABILIZE, Phase.DIFFERENTIATE])
        if form is None or not visible.isdisjoint(_bypassed(node, form)):
            return node.inputs
        stable_forms[node] = form
        return [form]

    order = toposort(seeds, constants, inputs_of)
    wanted = set(targets)
    for node in order:
        sources = [stable_forms[node]] if node in stable_forms else node.inputs
        if node.dtype in FLOATS and node not in constants and not wanted.isdisjoint(sources):
            wanted.add(node)
    cotangents = dict(seeds)
    masked: set[Variable] = set()  # nodes whose cotangent may have zeros from a branch not taken
    for node in reversed(order):
        if node.op is None or node not in wanted or node not in cotangents or node in constants:
            continue
        with inheriting(node.origin):
            g = cotangents[node]
            parts = (
                [(stable_forms[node], g)]
                if node in stable_forms
                else _pull_back(node, g, wanted, node in masked)
            )
            for x, part in parts:
                if x not in fixed:
                    part = convert(part, x.dtype)
                    cotangents[x] = cotangents[x] + part if x in cotangents else part
                if node in masked or node.op in MASKING:
                    masked.add(x)
    return {x: cotangents[x] for x in targets if x in cotangents}


def _pull_back(
    node: Variable, g: Variable, wanted: Set[Variable], is_masked: bool
) -> list[tuple[Variable, Variable]]:
    assert node.op is not None
    given: Any = Masked(g) if is_masked and isinstance(node.op, Elemwise) else g
    parts = [
        (x, node.op.grad(given, node, position)) for position, x in enumerate(node.inputs) if x in wanted
    ]
    return [(x, part) for x, part in parts if part is not None]


def _bypassed(node: Variable, form: Variable) -> list[Variable]:
    """The user's nodes between `node` and the operands of its stable form: its gradient would skip them."""
    operands = set(toposort([form], inputs_of=lambda x: x.inputs if x.serial > node.serial else ()))
    return [x for x in toposort(node.inputs, operands) if x not in operands]
