"""The shared routine that finds the zero corners of a matmul's left operand, for the microkernel to skip.

Causal attention's weights are triangular, as a Cholesky factor is. How they came to be so does not matter
here, since the routine reads the data. A dense operand is dismissed after two of its lines.
"""

from symgraph_codegen.backends.llvm.builder import POINTER, VOID, Module, Value, constant
from symgraph_codegen.dtypes import BOOL, INT32, INT64, DType, dtype_named

_SHORTEST_SIDE = 16  # of a slab and of its corner of zeros. No vector is longer.
_LINES = {"first": POINTER, "count": INT64, "stride": INT64, "length": INT64}  # each of which is contiguous


def triangle_finder_name(dtype: DType) -> str:
    return f"triangle.{dtype}"


def define_triangle_finder(module: Module, name: str) -> None:
    """The routine may store in `diagonals` the least and the greatest k - r at which left[r, k] is not zero.

    It stores nothing unless the right operand is finite, since zero times inf is NaN. Then to skip the zeros
    changes no sum. `panel_width` is 0 unless the right operand is packed.
    """
    dtype = dtype_named(name.split(".")[1])
    left = {"left": POINTER, "a_down": INT64, "a_across": INT64}
    right = {"right": POINTER, "b_down": INT64, "b_across": INT64, "panel_width": INT64}
    b = module.function(name, VOID, diagonals=POINTER, rows=INT64, steps=INT64, n=INT64, **left, **right)
    diagonals, rows, steps, n, a, a_down, a_across, corner, b_down, b_across, width = b.parameters
    _define_reach(module, reach := f"{name}.reach", dtype)
    _define_is_finite(module, is_finite := f"{name}.is_finite", dtype)

    def lines(height: Value, breadth: Value, down: Value, across: Value) -> tuple[Value, Value, Value]:
        """The count, stride and length of a matrix's lines. If it has none, or short ones, return."""
        by_rows = b.compare(across, "eq", 1)
        length = b.select(by_rows, breadth, height)
        has_lines = b.op("or", by_rows, b.compare(down, "eq", 1))
        b.return_if(b.negate(b.all(has_lines, b.compare(length, "sge", _SHORTEST_SIDE))))
        return b.select(by_rows, height, breadth), b.select(by_rows, down, across), length

    count, stride, length = lines(rows, steps, a_down, a_across)
    b.return_if(b.compare(count, "slt", _SHORTEST_SIDE))
    last = b.element(a, b.add(b.mul(b.sub(count, 1), stride), b.sub(length, 1)), dtype)
    forward = b.call(reach, INT64, a, count, stride, length, 1)
    backward = b.call(reach, INT64, last, count, stride, length, -1)
    b.return_if(b.compare(b.sub(length, b.min(forward, backward)), "sle", _SHORTEST_SIDE))

    # A packed operand is a row-major matrix with a whole panel in each row.
    is_packed = b.compare(width, "ne", 0)
    as_panels = (
        b.op("udiv", b.add(n, b.sub(width, 1)), b.max(width, 1)),
        b.mul(steps, width),
        b.mul(b_across, width),
        constant(1),
    )
    matrix = (b.select(is_packed, x, y) for x, y in zip(as_panels, (steps, n, b_down, b_across), strict=True))
    b.return_if(b.negate(b.call(is_finite, BOOL, corner, *lines(*matrix))))

    least, by_rows = b.sub(b.sub(length, count), backward), b.compare(a_across, "eq", 1)
    b.set_item(diagonals, 0, b.select(by_rows, least, b.sub(0, forward)))
    b.set_item(diagonals, 1, b.select(by_rows, forward, b.sub(0, least)))
    b.ret()


def _define_reach(module: Module, name: str, dtype: DType) -> None:
    """The greatest position less line of a nonzero element. With `direction` -1, both count backwards."""
    b = module.function(name, INT64, **_LINES, direction=INT64)
    (first, count, stride, length, direction), lanes = b.parameters, b.target.lanes(dtype)
    lowest_lane = b.select(b.compare(direction, "slt", 0), 1 - lanes, 0)
    with b.loop(0, count, carried=[b.sub(0, count)], is_opaque=True) as line:
        start = b.element(first, b.mul(b.mul(line.counter, stride), direction), dtype)
        beyond = b.max(b.add(b.add(line.counter, line.carried[0]), 1), 0)
        with b.loop(beyond, length, lanes, [b.splat(constant(0, INT32), lanes)], is_opaque=True) as part:
            position = b.add(b.mul(b.min(part.counter, b.sub(length, lanes)), direction), lowest_lane)
            is_set = b.compare(b.load(b.element(start, position, dtype), dtype, lanes), "une", 0)
            part.carried = [b.op("or", part.carried[0], b.convert("sext", is_set, INT32))]
        unsure = b.select(b.any(b.compare(part.carried[0], "ne", 0)), b.sub(length, beyond), 0)
        with b.loop(0, unsure, carried=line.carried, is_opaque=True) as back:
            position = b.sub(b.sub(length, 1), back.counter)
            back.stop = b.compare(b.item(start, b.mul(position, direction), dtype), "une", 0)
            back.carried = [b.select(back.stop, b.sub(position, line.counter), back.carried[0])]
        line.carried = back.carried
        line.stop = b.compare(b.add(b.add(line.counter, 2), back.carried[0]), "sge", length)
    b.ret(line.carried[0])


def _define_is_finite(module: Module, name: str, dtype: DType) -> None:
    b = module.function(name, BOOL, **_LINES)
    (first, count, stride, length), lanes = b.parameters, b.target.lanes(dtype)
    with b.loop(0, count, carried=[b.splat(constant(0, INT32), lanes)], is_opaque=True) as line:
        start = b.element(first, b.mul(line.counter, stride), dtype)
        with b.loop(0, length, lanes, line.carried, is_opaque=True) as part:
            x = b.load(b.element(start, b.min(part.counter, b.sub(length, lanes)), dtype), dtype, lanes)
            is_not_finite = b.compare(b.op("fsub", x, x), "une", 0)
            part.carried = [b.op("or", part.carried[0], b.convert("sext", is_not_finite, INT32))]
        line.carried = part.carried
    b.ret(b.negate(b.any(b.compare(line.carried[0], "ne", 0))))
