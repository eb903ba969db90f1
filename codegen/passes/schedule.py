"""The list of passes, from a program of stages to a loop tree.

Each pass maps a frozen, printable value to another. The comments give the form of the value from there on.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from symgraph_codegen.ir.loops import Loops
from symgraph_codegen.ir.printer import format_loops, format_stages
from symgraph_codegen.ir.stages import Program
from symgraph_codegen.passes.allocation import allocate, reserve, share_reserved
from symgraph_codegen.passes.base import Context, Pass, split_bodies
from symgraph_codegen.passes.contractions import match_contractions
from symgraph_codegen.passes.dataflow import Strategy
from symgraph_codegen.passes.fusion import cache_costly_values, fuse
from symgraph_codegen.passes.item_runs import loop_over_items
from symgraph_codegen.passes.kept_streams import keep_streams
from symgraph_codegen.passes.kernels import tile_and_vectorize
from symgraph_codegen.passes.layouts import choose_layouts
from symgraph_codegen.passes.merged_rows import merge_rows
from symgraph_codegen.passes.one_pass import merge_reductions
from symgraph_codegen.passes.panels import share_panels
from symgraph_codegen.passes.pieces import split_joins
from symgraph_codegen.passes.placement import find_expanding, place
from symgraph_codegen.passes.rows import choose_rows
from symgraph_codegen.passes.scatters import privatize_scatters
from symgraph_codegen.passes.simplify import eliminate_dead_stages, simplify
from symgraph_codegen.passes.steps import poll_between_steps, promote_scalars
from symgraph_codegen.passes.storage import assign_storage
from symgraph_codegen.passes.tasks import unroll
from symgraph_codegen.passes.tree import name_kernels
from symgraph_codegen.passes.updates import plan_updates
from symgraph_codegen.records import record

PASSES: list[Pass] = [
    split_bodies,  # a Body for the top level and for each loop's step
    plan_updates,  # a Dataflow for each body
    simplify,
    eliminate_dead_stages,
    find_expanding,
    merge_reductions,
    match_contractions,
    place,
    merge_rows,
    unroll,  # a TaskList for each body
    choose_rows,
    privatize_scatters,
    choose_layouts,
    split_joins,
    fuse,  # a GroupList for each body
    keep_streams,
    cache_costly_values,
    loop_over_items,
    assign_storage,
    name_kernels,
    tile_and_vectorize,  # one loop tree
    share_panels,
    poll_between_steps,
    promote_scalars,
    reserve,
    share_reserved,
    allocate,
]


def passes_through(last: Pass) -> list[Pass]:
    """The start of the list, for a back end that supplies its own tail."""
    return PASSES[: PASSES.index(last) + 1]


@record
class Schedule:
    program: Program
    results: Mapping[str, Any]  # the value after each pass, by the pass's name
    loops: Loops

    def listings(self) -> dict[str, str]:
        return {
            name: format_loops(x.body) if isinstance(x, Loops) else str(x) for name, x in self.results.items()
        }

    def sections(self, source: str) -> dict[str, str]:
        """What `explain` shows by default, given the source that was emitted for the loops."""
        return {
            "stages": format_stages(self.program),
            "placements": "\n".join(self._placements()),
            "loops": format_loops(self.loops.body),
            "source": source,
        }

    def _placements(self) -> Iterator[str]:
        for flow in self.results[place.__name__]:
            for stage, placement in flow.placements.items():
                if placement.strategy is Strategy.INLINE:
                    yield f"{stage.name} ({stage.origin}): inlined because {placement.reason}"
        for group in (x for body in self.results[name_kernels.__name__] for x in body.groups if not x.region):
            for task in (x for x in group.tasks if not x.is_commit):
                how, where = "streamed" if task.is_streamed else "stored", group.storage[task.stage].value
                yield (
                    f"{task.stage.name} ({task.stage.origin}): {how} because {task.reason}; "
                    f"{group.name} keeps it in {where}"
                )


def schedule(program: Program, context: Context, passes: Sequence[Pass]) -> Schedule:
    value: Any = program
    results = {}
    for run in passes:
        value = results[run.__name__] = run(value, context)
    return Schedule(program, results, value)
