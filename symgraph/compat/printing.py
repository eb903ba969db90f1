"""`theano.printing`. What is printed is symgraph's graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import symgraph as sg
from symgraph.graph.traversal import toposort
from symgraph.graph.variable import Variable
from symgraph.ops.base import Cast, as_variable
from symgraph.ops.indexing import Subtensor

_INFIX = {
    "Add": "+",
    "Sub": "-",
    "Mul": "*",
    "Div": "/",
    "FloorDiv": "//",
    "Mod": "%",
    "Pow": "**",
    "Dot": "@",
}
_LONGEST = 2000  # written out in full, a graph that shares nodes can grow exponentially


def pprint(variable: Variable) -> str:
    """A graph as one formula."""
    texts: dict[Variable, str] = {}
    for node in toposort([variable]):
        parts = [texts[x] if len(texts[x]) <= _LONGEST else "..." for x in node.inputs]
        if node.op is None:
            texts[node] = repr(node)
        elif isinstance(node.op, Subtensor) or (isinstance(node.op, Cast) and node.inputs[0].type.weak):
            texts[node] = parts[0]
        elif node.op.name in _INFIX:
            texts[node] = f"({f' {_INFIX[node.op.name]} '.join(parts)})"
        else:
            texts[node] = f"{str(node.op).lower()}({', '.join(parts)})"
    return texts[variable]


def debugprint(obj: Any, depth: int = -1, print_type: bool = False, file: Any = None, **style: Any) -> Any:
    return sg.dprint(obj, file)


def pydotprint(
    fct: Any, outfile: Any = None, compact: bool = True, format: str = "png", *more: Any, **style: Any
) -> Any:
    if style.get("return_image"):
        return sg.draw(fct).pipe(format)
    path = str(outfile or "theano.pydotprint")
    sg.draw(fct, path if path.endswith(f".{format}") else f"{path}.{format}")


@dataclass(frozen=True)
class Print:
    message: str = ""
    attrs: Sequence[str] = ("__str__",)
    global_fn: Callable[["Print", Any], Any] | None = None

    def __call__(self, x: Any) -> Any:
        if self.global_fn is None:
            return sg.Print(self.message, tuple(self.attrs))(x)
        return sg.array_op(self._watch, grad=_unchanged)(as_variable(x))

    def _watch(self, value: Any) -> Any:
        assert self.global_fn is not None
        self.global_fn(self, value)
        return value


def _unchanged(g: Variable, x: Variable, out: Variable) -> Variable:
    return g
