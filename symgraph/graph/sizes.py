"""What a shape rule may ask about sizes.

An op has one shape rule, which runs on three kinds of size: ints and `UNKNOWN` while the graph is built,
ints in the NumPy evaluator, and polynomials when a call is specialised. A rule states its requirements with
`same` and `require_at_most`. One that cannot be decided yet is checked later, at the latest by the program.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

Dim = Any  # whichever of the three kinds; all support + - * //
Dims = tuple[Dim, ...]


class _Unknown:
    def _absorb(self, other: object = None) -> Self:
        return self

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _absorb
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _absorb

    def __repr__(self) -> str:
        return "?"


UNKNOWN = _Unknown()


class Operand(NamedTuple):
    """An input as a shape rule sees it. `value` is known for the integer scalars that give sizes."""

    shape: Dims
    value: Dim = UNKNOWN
    is_exact: bool = True  # False for a value read from data, which is clamped to the range of sizes

    @property
    def exact_value(self) -> Dim:
        return self.value if self.is_exact else UNKNOWN

    @staticmethod
    def of(array: Any) -> "Operand":
        return Operand(array.shape, int(array) if array.ndim == 0 and array.dtype.kind in "iu" else UNKNOWN)


class RuleError(Exception):
    """An op rejects its inputs. `{0}`, `{1}` ... in the message stand for them."""

    def __init__(self, message: str, kind: type[Exception] = ValueError) -> None:
        super().__init__(message)
        self.message, self.kind = message, kind

    def filled(self, inputs: Sequence[str]) -> str:
        """Unlike `str.format`, it leaves alone the other braces, which users' names and values may hold."""
        fields = {f"{{{position}}}": text for position, text in enumerate(inputs)} | {"{{": "{"}
        return re.sub(r"\{\{|\{\d+\}", lambda found: fields.get(found[0], found[0]), self.message)


def verbatim(text: str) -> str:
    """`text` as a RuleError's message, in which nothing stands for an input."""
    return text.replace("{", "{{")


class Sizes:
    """Decides questions about sizes. An answer of None means that it cannot be known yet."""

    def equal(self, a: Dim, b: Dim) -> bool | None:
        return None if a is UNKNOWN or b is UNKNOWN else bool(a == b)

    def at_most(self, a: Dim, b: Dim) -> bool | None:
        return None if a is UNKNOWN or b is UNKNOWN else bool(a <= b)

    def show(self, size: Dim) -> str:
        return str(size)

    def check_shape(self, shape: Dims) -> Dims:
        """Require that a tensor of `shape` is not too large, and return the shape to use for it."""
        return shape

    def check_overflow(self, size: Dim, dtype: str) -> Dim:
        """Require that `size` fits `dtype`, and return it."""
        return size

    def same(self, a: Dim, b: Dim, problem: str, kind: type[Exception] = ValueError) -> Dim:
        """The size that both `a` and `b` must be."""
        if a is not b and not self.equal(a, b):
            self.require_equal(a, b, f"{problem}: {self.show(a)} != {self.show(b)}", kind)
        return b if a is UNKNOWN or isinstance(b, int) else a

    def require_equal(self, a: Dim, b: Dim, problem: str, kind: type[Exception] = ValueError) -> None:
        if self.equal(a, b) is False:
            raise RuleError(problem, kind)

    def require_at_most(self, a: Dim, b: Dim, problem: str, kind: type[Exception] = ValueError) -> None:
        if self.at_most(a, b) is False:
            raise RuleError(problem, kind)

    def natural(self, size: Dim) -> Dim:
        """Require that `size` is not negative, and return it."""
        self.require_at_most(0, size, f"a size cannot be negative, and this one is {self.show(size)}")
        return size

    def indicator(self, a: Dim, b: Dim) -> Dim:
        """1 if a <= b, and otherwise 0."""
        return {True: 1, False: 0, None: UNKNOWN}[self.at_most(a, b)]

    def select(self, indicator: Dim, a: Dim, b: Dim) -> Dim:
        """The length `a` if the indicator is 1, and `b` if it is 0."""
        return UNKNOWN if indicator is UNKNOWN else a if indicator else b

    def either(self, a: Dim, b: Dim, problem: str) -> Dim:
        """The length of a lazy op's result, given those of its two branches."""
        return self.same(a, b, problem)

    def set_by_op(self) -> Dim:
        """A length that the op finds as it runs, such as the number of steps until a loop stops."""
        return UNKNOWN

    def read_from(self, variable: Any) -> Dim:
        """The value of an integer scalar that is computed from data, as a size."""
        return UNKNOWN

    def begin(self, node: Any, inputs: Sequence[Operand]) -> None:
        """Called before `node`'s shape rule runs, so that a subclass can attach run-time checks to it."""

    def for_body(self) -> Self:
        """The sizes inside the step of a loop."""
        return self

    def is_local(self, size: Dim) -> bool:
        """Whether `size` has a value only inside this step."""
        return False

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return {True: a, False: b, None: UNKNOWN}[self.at_most(a, b)]

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return {True: a, False: b, None: UNKNOWN}[self.at_most(b, a)]

    def clipped(self, bound: Dim, length: Dim, low: Dim, high: Dim) -> Dim:
        """A slice's bound, counted from the end if it is negative, and brought within `low` and `high`."""
        is_negative = self.at_most(bound, -1)
        if is_negative is None:
            return UNKNOWN
        return self.maximum(bound + length, low) if is_negative else self.minimum(bound, high)

    def broadcast(self, shapes: Sequence[Dims], problem: str) -> Dims:
        result: Dims = ()
        for shape in shapes:
            if not result or not shape or shape == result:  # the usual cases, which require nothing
                result = result or tuple(shape)
                continue
            rank = max(len(result), len(shape))
            pairs = zip(padded(result, rank), padded(shape, rank), strict=True)
            result = tuple(self._broadcast_axis(a, b, problem) for a, b in pairs)
        return result

    def stretch(self, shape: Dims, target: Dims, problem: str) -> None:
        """Require that `shape` broadcasts to exactly `target`."""
        if len(shape) > len(target):
            raise RuleError(f"{problem}: it has too many axes")
        for size, wanted in zip(padded(shape, len(target)), target, strict=True):
            if size != 1:
                self._stretch_axis(size, wanted, problem)

    def _stretch_axis(self, size: Dim, wanted: Dim, problem: str) -> None:
        if self.equal(size, wanted) is False and self.equal(size, 1) is False:
            raise RuleError(f"{problem}: {self.show(size)} != {self.show(wanted)}")

    def _broadcast_axis(self, a: Dim, b: Dim, problem: str) -> Dim:
        if a == 1 or a is b:
            return b
        if b == 1:
            return a
        if self.equal(a, b) is False:
            if self.equal(a, 1):
                return b
            if self.equal(b, 1):
                return a
        return self.same(a, b, problem)


def padded(shape: Dims, rank: int) -> Dims:
    return (1,) * (rank - len(shape)) + tuple(shape)


PLAIN = Sizes()
