"""How each cell is updated, and which stages must be in memory whatever they cost.

A commit is a write to a cell: a shared variable, or a loop's carry. Most commits copy a stored value. An
update that scatters into the cell's own old value runs in place, so changing a few rows costs those rows.
"""

from collections import Counter
from dataclasses import replace

from symgraph_codegen.ir.expr import Expr, Rewriter
from symgraph_codegen.ir.sizes import indices, lookups_in
from symgraph_codegen.ir.stages import Stage, elementwise, in_order
from symgraph_codegen.passes.base import Body, each_body
from symgraph_codegen.passes.dataflow import Dataflow
from symgraph_codegen.target import Target


@each_body
def plan_updates(body: Body, target: Target) -> Dataflow:
    program, scatters = body.program, _scatters_in_place(body)
    in_place = {scatter.base for scatter in scatters}
    copies = {cell: value for cell, value in program.updates.items() if cell not in in_place}
    operands = [x for scatter in scatters for x in scatter.sources() if x is not scatter.base]
    required = dict.fromkeys(operands, "it is an operand of an update in place")
    required |= dict.fromkeys(copies.values(), "it is an update")
    required |= dict.fromkeys(program.checks, "it is a check")
    required |= dict.fromkeys(program.outputs, "it is an output")
    stages = in_order(required)
    for stage in stages:
        required |= {x: reason for x, reason in _required_by(stage).items() if x not in required}
    return Dataflow(body, copies, tuple(scatters), required, {stage: stage for stage in stages})


def _required_by(stage: Stage) -> dict[Stage, str]:
    """What must be in memory for this stage to run."""
    needs = dict.fromkeys(stage.after, "another stage must run after it")
    if stage.region is not None:
        needs |= dict.fromkeys(
            stage.region.inputs, "a loop, a procedure, a host call or a run-time size reads it"
        )
    if stage.base is not None:
        needs |= {stage.base: "a scatter starts from it", stage: "it is a scatter"}
    if stage.when is not None:
        needs[stage.when] = "it is the condition of a branch"
    return needs


def _scatters_in_place(body: Body) -> list[Stage]:
    """The chains of scatters that start from a cell, end in its update, and have no other reader."""
    program = body.program
    uses = Counter([*program.results(), *(x for stage in program.stages for x in stage.sources())])
    found = []
    for cell, value in program.updates.items():
        chain: list[Stage] = []
        while value.base is not None and value.when is None and uses[value] == 1:
            chain.insert(0, value)
            value = _copied(value.base, uses)
        if value is cell:
            found += [_with_stored_operands(scatter, cell, body) for scatter in chain]
    return found


def _copied(stage: Stage, uses: Counter[Stage]) -> Stage:
    """The stage that `stage` is a plain copy of."""
    while stage.body is not None and stage.combine is None and stage.body.op == "load" and uses[stage] == 1:
        if stage.shape != stage.body.source.shape or stage.body is not stage.body.source.load(stage.at):
            break
        stage = stage.body.source
    return stage


def _with_stored_operands(scatter: Stage, cell: Stage, body: Body) -> Stage:
    """The scatter into `cell`, reading its values and positions from stages computed before any commit."""
    # The operands may run before the positions are checked, but not before their own sizes are.
    after = scatter.after if body.run_time_symbols and scatter.symbols & body.run_time_symbols else ()

    def stored(expr: Expr) -> Expr:
        loops = [loop for loop in scatter.loops if loop in expr.free]
        shape = [loop.extent for loop in loops]
        value = Rewriter(dict(zip(loops, indices(shape), strict=True)))(expr)
        return elementwise(f"{scatter.name}_operand", shape, value, scatter.origin, after).load(loops)

    assert scatter.body is not None
    positions = Rewriter(known={expr: stored(expr) for expr in lookups_in(scatter.at)})
    return replace(scatter, at=positions.sizes(scatter.at), body=stored(scatter.body), base=cell, after=())
