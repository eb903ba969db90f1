"""The sized rules that look at one node and its inputs. They run in the engine, with the size-free ones."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from symgraph.compile.sized.shapes import Shapes
from symgraph.graph.origin import inheriting
from symgraph.graph.variable import COMPLEX, Op, Variable
from symgraph.rewrites.engine import Phase, run

SizedRule = Callable[[Any, Variable, Shapes], Variable | None]
R = TypeVar("R", bound=SizedRule)

_RULES: dict[type[Op], list[SizedRule]] = defaultdict(list)


def sized(*ops: type[Op]) -> Callable[[R], R]:
    """Register a rule. It takes an op, its result and the shapes, and returns an equal variable or None."""

    def register(rule: R) -> R:
        for op in ops:
            _RULES[op].append(rule)
        return rule

    return register


def simplified(results: Sequence[Variable], shapes: Shapes, is_simplified: bool = False) -> list[Variable]:
    return run(results, Phase.SIMPLIFY, otherwise=partial(_first_match, shapes), is_simplified=is_simplified)


def _first_match(shapes: Shapes, out: Variable) -> Variable | None:
    rules = _RULES.get(type(out.op)) if out.op else None
    if not rules or out.dtype in COMPLEX or not shapes.are_known(out):
        return None
    with inheriting(out.origin):
        for rule in rules:
            if (result := rule(out.op, out, shapes)) is not None:
                assert result.dtype == out.dtype, f"{rule.__name__} changed the dtype of {out}"
                return result
    return None
