"""`clone`: a graph with some of its variables replaced."""

from collections.abc import Sequence
from typing import Any

from symgraph.compile.definition import Pairs, replacements
from symgraph.graph.traversal import substitute
from symgraph.graph.variable import Variable


def clone(output: Variable | Sequence[Variable], replace: Pairs = None) -> Any:
    """`output` with all the replacements made at once. What does not depend on them is shared with it."""
    results = substitute(
        [output] if isinstance(output, Variable) else output, replacements(replace, "replace")
    )
    return results[0] if isinstance(output, Variable) else results
