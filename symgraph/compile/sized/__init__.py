"""The rewrites that need sizes, and so run for each variant. They make spellings cost the same."""

from collections.abc import Mapping, Sequence

from symgraph.compile.runtime_sizes import RuntimeSizes
from symgraph.compile.sized import broadcasts, selections
from symgraph.compile.sized.local import simplified
from symgraph.compile.sized.shapes import Graph, Shapes
from symgraph.compile.sized.zeros import without_added_zeros
from symgraph.graph.sizes import Operand
from symgraph.graph.variable import Variable

__all__ = ["broadcasts", "rewrite_for_sizes", "selections"]

# Each gives the new results, or None if it found nothing to do.
PASSES = [
    without_added_zeros,
]


def rewrite_for_sizes(
    results: Sequence[Variable],
    cells: Sequence[Variable | None],
    leaves: Mapping[Variable, Operand],
    sizes: RuntimeSizes,
) -> list[Variable]:
    """`cells` has, for each result, the shared variable or the carry that it updates, or None."""
    shapes = Shapes(leaves, sizes)
    graph = Graph(simplified(results, shapes), cells, shapes)
    for rewrite in PASSES:
        if (changed := rewrite(graph)) is not None:
            graph = Graph(simplified(changed, shapes), cells, shapes)
    return graph.results
