"""Users' arrays as batches, and the symbolic inputs that a kind of batch needs."""

import sys
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

import symgraph as sg
import symgraph.tensor as T
from symgraph import Variable
from symgraph.nn.parts import Key, assembled, mapped, named_part, parts_of, users_parts


class Batch(NamedTuple):
    """A net's input, as an array or as a tuple or dict of them, and its mask."""

    x: Any
    mask: Any = None

    @property
    def rows(self) -> int:
        return int((self.x if type(self.x) is np.ndarray else next(iter(parts_of(self.x).values()))).shape[0])

    def take(self, rows: Any) -> "Batch":
        return Batch(rows_of(self.x, rows), None if self.mask is None else self.mask[rows])


def rows_of(value: Any, rows: Any) -> Any:
    """These rows of an array, or of each of its parts."""
    if type(value) is np.ndarray:  # `take` is several times quicker than indexing by an array
        return value[rows] if type(rows) is slice or not value.flags.c_contiguous else value.take(rows, 0)
    return mapped(lambda part: part[rows], value)


def is_sparse(value: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and bool(sparse.issparse(value))


def as_batch(x: Any, mask: Any = None) -> Batch:
    parts = {
        key: part.tocsr() if is_sparse(part) else as_numbers(named_part("X", key), part)
        for key, part in users_parts("X", x).items()
    }
    (first, shape), *others = shapes = [(key, part.shape) for key, part in parts.items()]
    for key, other in others:
        if other[0] != shape[0]:
            raise ValueError(
                f"{named_part('X', first)} has {shape[0]} rows, but {named_part('X', key)} has {other[0]}"
            )
    if mask is not None:
        mask = as_weights("mask", mask)
        if mask.ndim > 2 or all(mask.shape != other[: mask.ndim] for _, other in shapes):
            raise ValueError(
                f"a mask is (batch,) or (batch, time), but its shape is {mask.shape} and X's {shape}"
            )
    return Batch(assembled(parts, parts.values()), mask)


def as_weights(name: str, value: Any) -> Any:
    weights = as_numbers(name, value)
    if not np.all(np.isfinite(weights) & (weights >= 0)):
        raise ValueError(f"a {name} cannot be negative, infinite or NaN")
    return weights


def as_numbers(name: str, value: Any) -> Any:
    array = as_array(name, value)
    try:
        array = array.astype("float64") if array.dtype == object else array  # a table of mixed columns
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold numbers ({error})") from None
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
    return array


def as_array(name: str, value: Any) -> Any:
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        raise TypeError(f"{name} is a masked array with hidden values: pass {name}.filled(0), and a mask")
    try:
        array = value.toarray() if is_sparse(value) else np.asarray(value)
    except ValueError as error:
        raise TypeError(
            f"{name} needs rows of one length; pad sequences, and pass a mask ({error})"
        ) from None
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each item, but is the single number {array}")
    return array


class Input(NamedTuple):
    """The type of a net's input, or of one part of it."""

    key: Key
    shape: tuple[int | None, ...]
    dtype: str
    is_sparse: bool


class Signature(NamedTuple):
    """All that the code for a batch depends on. The batch size and a sequence's length are not among it.

    Those are symbols from the first call on, so the code, and its rounding, does not depend on which batches
    came before. That is why a resumed run has the bits of an unbroken one.
    """

    parts: tuple[Input, ...]
    float_dtype: str
    mask_axes: int | None
    usual_rows: int | None = None  # what the code is planned for; by default, the size of each batch

    @staticmethod
    def of(batch: Batch, layers: Collection[Any]) -> "Signature":
        """For a net that consists of `layers`."""
        parts = parts_of(batch.x)
        float_dtype = next((layer.dtype for layer in layers if layer.weights), None)
        is_double = any(x.dtype == "float64" for x in parts.values())
        float_dtype = float_dtype or ("float64" if is_double else "float32")
        has_tokens = any(layer._takes_tokens for layer in layers)
        fixes_length = any(layer._fixes_length for layer in layers)

        def typed(key: Key, x: Any) -> Input:
            if key is None:
                if x.ndim == 1 and not has_tokens:
                    raise ValueError(
                        f"X has shape {x.shape}, but needs a row for each item: "
                        "X[None] is one item, and X[:, None] is items of one feature"
                    )
                dtype = "int64" if has_tokens and x.dtype.kind in "iu" else float_dtype
                is_sequence = x.ndim == (2 if has_tokens else 3)
            else:  # integers and booleans may be ids, positions or masks
                kind = "f" if is_sparse(x) else x.dtype.kind
                dtype = {"b": "bool", "f": float_dtype}.get(kind, "int64")
                is_sequence = x.ndim == 3 or (x.ndim == 2 and kind != "f")
            shape = [None, *x.shape[1:]]
            if is_sequence and not fixes_length:
                shape[1] = None
            return Input(key, tuple(shape), dtype, is_sparse(x))

        mask_axes = None if batch.mask is None else batch.mask.ndim
        return Signature(tuple(typed(key, x) for key, x in parts.items()), float_dtype, mask_axes)

    def with_rows(self, rows: int) -> "Signature":
        """For batches of just this size."""
        return self._replace(parts=tuple(x._replace(shape=(rows, *x.shape[1:])) for x in self.parts))

    def inputs(self) -> tuple[list[sg.In], Any, Variable | None]:
        """A function's inputs, and the x and the mask that they give to a net."""
        mask = None
        if self.mask_axes:
            shape = (self.parts[0].shape[0], None)[: self.mask_axes]
            mask = T.tensor(self.float_dtype, shape=shape, name="mask")
        inputs, values = [], []
        for part in self.parts:
            name = named_part("X", part.key)
            if part.is_sparse:
                x: Any = sg.sparse.csr_matrix(name, part.dtype, shape=part.shape)
                inputs.append(sg.In(x, symbolic_axes=[0]))
            else:
                x = T.tensor(part.dtype, shape=part.shape, name=name)
                inputs.append(free(x, self.usual_rows))
                # Whatever padding holds, even NaN, then reaches no gradient. Of several inputs, only the
                # net knows which ones have the mask's steps.
                if mask is not None and (part.key is None or mask.ndim == 1):
                    present, zero = T.shape_padright(mask, x.ndim - mask.ndim) > 0, np.zeros((), x.dtype)
                    x = T.specify_shape(T.switch(present, x, zero), part.shape)
            values.append(x)
        x = assembled((part.key for part in self.parts), values)
        return inputs if mask is None else [*inputs, free(mask)], x, mask

    @property
    def dtypes(self) -> list[str]:
        """Those of the inputs."""
        return [part.dtype for part in self.parts] + ([self.float_dtype] if self.mask_axes else [])

    def arrays(self, batch: Batch) -> list[Any]:
        """In the order of the inputs."""
        given = parts_of(batch.x)
        return [given[part.key] for part in self.parts] + ([batch.mask] if self.mask_axes else [])

    def arguments(self, batch: Batch) -> list[Any]:
        return [x.astype(dtype, copy=False) for x, dtype in zip(self.arrays(batch), self.dtypes, strict=True)]


def free(variable: Variable, usual_rows: int | None = None) -> sg.In:
    axes = [n for n, size in enumerate(variable.type.shape) if size is None]
    return sg.In(variable, symbolic_axes={n: None if n else usual_rows for n in axes})
