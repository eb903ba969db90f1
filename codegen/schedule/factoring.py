"""Taking scalar factors out of a pairwise sum: sum(c * x) = c * sum(x).

A constant then costs nothing in the loop. A factor like 1 / Z no longer makes the sum wait for Z, so the
two share a sweep.
"""

from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from codegen.ir.expr import Expr, loads_in, make, postorder, select, value_of
from codegen.ir.sizes import indices, volume
from codegen.ir.stages import Stage, elementwise
from codegen.schedule.inlining import reduced_loops

_MODERATE = 2.0**30  # without a larger constant, the terms might leave the range of their dtype
_MAX_SCALARS = 4


class _Product(NamedTuple):
    rest: Expr
    constant: float = 1
    scalars: tuple[Expr, ...] = ()


def factored(total: Stage) -> tuple[Stage, Stage] | None:
    """A sum without its scalar factors, and the elementwise stage that puts them back."""
    assert total.body is not None
    rest, constant, scalars = _split(total.body, with_scalars=True)
    # One total at most: the terms of sum((k / Z) ** 2) could underflow without their factors.
    if sum(map(_waits, scalars)) != 1 or _waits(rest):
        rest, constant, scalars = _split(total.body, with_scalars=False)
    if rest is total.body or not rest.free:
        return None
    core = replace(total, name=f"{total.name}_unscaled", body=rest)
    unscaled, scale = core.load(indices(total.shape)), reduce(Expr.__mul__, scalars, rest.like(constant))
    value = unscaled * scale
    # The scale may be inf or NaN, which neither a branch not taken nor an empty sum would have seen.
    count = volume(loop.extent for loop in reduced_loops(total))
    if scalars and any(x.op in ("select", "zeromul", "zerodiv") for x in postorder([rest])):
        value = select(unscaled.apply("ne", 0) & scale.apply("ne", 0), value, 0)
    elif scalars and not isinstance(count, int):
        value = select(value_of(count) > 0, value, 0)
    return core, elementwise(total.name, total.shape, value, total.origin)


def _waits(x: Expr) -> bool:
    """Whether it reads a scalar that the program computes."""
    return any(not load.free and load.source.body is not None for load in loads_in([x]))


def _split(root: Expr, with_scalars: bool) -> _Product:
    products: dict[Expr, _Product] = {}

    def split(x: Expr) -> _Product:
        if x.op == "const":
            return _Product(x.like(1), x.source)
        if with_scalars and not x.free:
            return _Product(x.like(1), 1, (x,))
        if x.op == "neg":
            return products[x.args[0]]._replace(constant=-products[x.args[0]].constant)
        if x.op == "mul":
            a, b = (products[arg] for arg in x.args)
            return _Product(a.rest * b.rest, a.constant * b.constant, a.scalars + b.scalars)
        # For a mere constant, do not repeat a division that other work may share.
        if (k := _linear_argument(x)) is None or ("div" in x.op and not with_scalars):
            return _Product(x)
        inner = products[x.args[k]]
        return inner._replace(rest=make(x.op, x.dtype, (*x.args[:k], inner.rest, *x.args[k + 1 :])))

    for x in postorder([root]):
        found = split(x) if x.is_float else _Product(x)
        is_tame = 1 / _MODERATE <= abs(found.constant) <= _MODERATE and len(found.scalars) <= _MAX_SCALARS
        products[x] = found if is_tame else _Product(x)
    return products[root]


def _linear_argument(x: Expr) -> int | None:
    if x.op == "select" and x.like(0) in x.args[1:]:
        return 1 if x.args[2] is x.like(0) else 2
    return 0 if x.op in ("div", "zeromul", "zerodiv") else None
