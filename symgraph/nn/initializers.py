"""First values of weights. An initialiser is a function from a NumPy generator and a shape to an array."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from symgraph.nn.arguments import named

Shape = tuple[int, ...]
Initializer = Callable[[np.random.Generator, Shape], Any]


def _fans(shape: Shape) -> tuple[int, int]:
    """A unit's inputs and outputs, in an (inputs, outputs) matrix or (outputs, inputs, ...) filters."""
    if len(shape) <= 2:
        return (shape[0], shape[-1]) if shape else (1, 1)
    return math.prod(shape[1:]), shape[0] * math.prod(shape[2:])


def _uniform(variance: Callable[[int, int], float]) -> Initializer:
    return lambda rng, shape: rng.uniform(-1, 1, shape) * math.sqrt(3 * variance(*_fans(shape)))


def _normal(variance: Callable[[int, int], float]) -> Initializer:
    return lambda rng, shape: rng.normal(0, math.sqrt(variance(*_fans(shape))), shape)


def _orthogonal(rng: np.random.Generator, shape: Shape) -> Any:
    rows, columns = shape[0], math.prod(shape[1:])
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(np.diagonal(r))  # QR's own signs would favour some matrices
    return (q if rows >= columns else q.T).reshape(shape)


INITIALIZERS: dict[str, Initializer] = {
    "zeros": lambda rng, shape: 0,
    "ones": lambda rng, shape: 1,
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "glorot_uniform": _uniform(lambda inputs, outputs: 2 / (inputs + outputs)),
    "glorot_normal": _normal(lambda inputs, outputs: 2 / (inputs + outputs)),
    "he_uniform": _uniform(lambda inputs, outputs: 2 / inputs),
    "he_normal": _normal(lambda inputs, outputs: 2 / inputs),
    "orthogonal": _orthogonal,
}


def draw(init: Any, rng: np.random.Generator, shape: Shape, dtype: str) -> Any:
    """`init` is a name, an initialiser, a number or an array."""
    init = named("initialiser", init, INITIALIZERS) if isinstance(init, str) else init
    value = np.asarray(init(rng, shape) if callable(init) else init)
    if value.ndim and value.shape != shape:
        raise ValueError(f"the initial value has shape {value.shape}, and the weight {shape}")
    if value.ndim == 0 and not value.tobytes().strip(b"\0"):  # zeros take no memory until they are written
        return np.zeros(shape, dtype)
    return np.full(shape, value, dtype)


def is_random(init: Any) -> bool:
    """Whether its values may depend on the generator."""
    return init not in ("zeros", "ones") if isinstance(init, str) else callable(init)
