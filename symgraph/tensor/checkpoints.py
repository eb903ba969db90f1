"""`scan_checkpoints`: a loop whose gradient stores little, and recomputes the rest."""

from collections.abc import Callable
from typing import Any

from symgraph.graph.variable import Variable, rejection
from symgraph.ops.base import as_size, as_variable
from symgraph.ops.host import Assert
from symgraph.ops.views import SpecifyShape, reshape, sizes_of
from symgraph.tensor.arranging import pad
from symgraph.tensor.control import Updates, listed, reduce, scan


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
    """`scan` without taps, giving each output after every `save_every_N` steps only.

    With `padding`, the sequences are lengthened with zeros to a multiple of that, and those steps run too.
    """
    if any(isinstance(item, dict) for item in (*listed(sequences), *listed(outputs_info))):
        raise rejection("scan_checkpoints takes no taps")
    given, starts = [as_variable(x) for x in listed(sequences)], listed(outputs_info)
    if n_steps is None and not given:
        raise rejection("scan_checkpoints needs sequences or n_steps")
    steps = sizes_of(given[0])[0] if n_steps is None else as_size(n_steps)
    blocks = -(-steps // save_every_N)
    lacking = blocks * save_every_N - steps

    def in_blocks(x: Variable) -> Variable:
        x = SpecifyShape((0,))(x, steps)
        if not padding:
            x = Assert("without padding, save_every_N must divide the steps", "ValueError")(x, lacking <= 0)
        x = pad(x, [(0, lacking), *[(0, 0)] * (x.ndim - 1)])
        return reshape(x, [blocks, save_every_N, *sizes_of(x)[1:]])

    def block(*arguments: Variable) -> tuple[Any, Updates]:
        states = iter(arguments[len(given) :])
        firsts = [None if start is None else next(states) for start in starts]
        return reduce(fn, arguments[: len(given)], firsts, non_sequences, n_steps=save_every_N)

    if not given:  # there is nothing to pad, so the steps must come out even
        check = Assert("without sequences, save_every_N must divide n_steps", "ValueError")
        blocks = check(blocks, lacking <= 0)
    return scan(block, [in_blocks(x) for x in given], starts, n_steps=blocks, name=name)
