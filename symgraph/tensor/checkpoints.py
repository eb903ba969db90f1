"""`scan_checkpoints`: a loop whose gradient stores little, and recomputes the rest."""

from collections.abc import Callable
from typing import Any

from symgraph.graph.arguments import listed
from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_size, as_variable
from symgraph.ops.host import Assert
from symgraph.ops.scalar import Maximum, Switch
from symgraph.ops.views import Iota, SpecifyShape, reshape, sizes_of
from symgraph.tensor.control import Updates, reduce, scan, step_results


def scan_checkpoints(
    fn: Callable[..., Any],
    sequences: Any = None,
    outputs_info: Any = None,
    non_sequences: Any = None,
    name: str | None = None,
    n_steps: Any = None,
    save_every_N: int = 10,
    padding: bool = True,
) -> tuple[Any, Updates]:
    """`scan` without taps, giving each output after every `save_every_N` steps only, and after the last.

    Without `padding`, `save_every_N` must divide the number of steps.
    """
    if any(isinstance(item, dict) for item in (*listed(sequences), *listed(outputs_info))):
        raise rejection("scan_checkpoints takes no taps")
    given, starts = [as_variable(x) for x in listed(sequences)], listed(outputs_info)
    if n_steps is None and not given:
        raise rejection("scan_checkpoints needs sequences or n_steps")
    steps = sizes_of(given[0])[0] if n_steps is None else as_size(n_steps)
    blocks = -(-steps // save_every_N)
    lacking = blocks * save_every_N - steps
    if not padding:
        check = Assert("without padding, save_every_N must divide the steps", "ValueError")
        blocks = check(blocks, lacking <= 0)
    # Blocks have one length, so the last begins with idle steps, which read real items and change no state.
    slots, last = reshape(Iota()(blocks * save_every_N), [blocks, save_every_N]), (blocks - 1) * save_every_N
    places = Switch(slots < last, slots, Maximum(slots - lacking, last))
    is_idle = (slots >= last) & (slots < last + lacking)

    def step(idle: Variable, *arguments: Variable) -> tuple[list[Variable], Updates]:
        outputs, updates, stops = step_results(fn(*arguments))
        if stops:
            raise rejection("scan_checkpoints takes no until")
        states = iter(arguments[len(given) :])
        for position, start in enumerate(starts[: len(outputs)]):
            if start is not None:
                outputs[position] = Switch(idle, next(states), outputs[position])
        return outputs, {x: Switch(idle, x, new) for x, new in updates.items()}

    def block(*arguments: Variable) -> tuple[Any, Updates]:
        states = iter(arguments[1 + len(given) :])
        firsts = [None if start is None else next(states) for start in starts]
        return reduce(step, arguments[: 1 + len(given)], firsts, non_sequences)

    return scan(block, [is_idle, *(SpecifyShape((0,))(x, steps)[places] for x in given)], starts, name=name)
