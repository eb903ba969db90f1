"""The Python side of a host call: native memory, seen as NumPy arrays."""

import ctypes
import itertools
import math
from collections.abc import Callable

import numpy as np

from codegen.ir import loops
from codegen.ir.expr import ITEMSIZE


def host_dispatcher(tree: loops.Loops) -> Callable[[int, int], None]:
    calls = [statement for statement in loops.walk(tree.body) if isinstance(statement, loops.Call)]

    def dispatch(number: int, address: int) -> None:
        words = (ctypes.c_int64.from_address(address + 8 * position).value for position in itertools.count())
        arrays = []
        for buffer, _, axes in calls[number].arrays:
            data, *shape = itertools.islice(words, 1 + len(axes))
            memory = (ctypes.c_char * (math.prod(shape) * ITEMSIZE[buffer.dtype])).from_address(data)
            arrays.append(np.ndarray(shape, buffer.dtype, memoryview(memory)))
        calls[number].function(*arrays)

    return dispatch
