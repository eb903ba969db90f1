"""The rewrites that need sizes, and so run for each variant. They make spellings cost the same."""

from collections.abc import Mapping, Sequence

from symgraph.compile.runtime_sizes import RuntimeSizes
from symgraph.compile.sized import blocks, broadcasts, full_rows, one_hot, powers, selections
from symgraph.compile.sized.chains import with_chains_reordered
from symgraph.compile.sized.laziness import with_shared_checks_lazy
from symgraph.compile.sized.local import simplified
from symgraph.compile.sized.masks import with_masks_as_selects
from symgraph.compile.sized.merging import with_backward_passes_merged
from symgraph.compile.sized.parts import with_only_parts_computed
from symgraph.compile.sized.shapes import Graph, Shapes
from symgraph.compile.sized.slices import with_pieces_joined, with_writes_joined
from symgraph.compile.sized.sparse import with_zeros_skipped
from symgraph.compile.sized.turning import with_products_turned
from symgraph.compile.sized.zeros import without_added_zeros
from symgraph.graph.sizes import Operand
from symgraph.graph.variable import Variable
from symgraph.ops.inference import infer

__all__ = ["blocks", "broadcasts", "full_rows", "one_hot", "powers", "rewrite_for_sizes", "selections"]

# Each gives the new results, or None if it found nothing to do.
PASSES = [
    *[with_masks_as_selects] * 4,  # one masked write must be a select before the next can be
    with_writes_joined,
    with_pieces_joined,
    with_zeros_skipped,
    with_only_parts_computed,
    without_added_zeros,
    with_backward_passes_merged,
    with_shared_checks_lazy,
]


def rewrite_for_sizes(
    results: Sequence[Variable],
    cells: Sequence[Variable | None],
    leaves: Mapping[Variable, Operand],
    sizes: RuntimeSizes,
) -> tuple[list[Variable], dict[Variable, Operand]]:
    """The new results, and what `infer` finds for their graph.

    `cells` has, for each result, the shared variable or the carry that it updates, or None.
    """
    shapes = Shapes(leaves, sizes)
    graph = Graph(simplified(results, shapes, is_simplified=True), cells, shapes)
    for rewrite in PASSES:
        if (changed := rewrite(graph)) is not None:
            graph = Graph(simplified(changed, shapes), cells, shapes)
    for rewrite in (with_chains_reordered, with_products_turned):  # no rule must undo these
        if (changed := rewrite(graph)) is not None:
            graph = Graph(changed, cells, shapes)
    return graph.results, shapes.operands(graph.order) or infer(graph.order, leaves, sizes)
