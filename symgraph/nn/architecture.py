"""A net's architecture as JSON: each layer's class and its constructor's arguments, inner layers first.

The last entry is the net. It also lists the attributes that the program has set since they were constructed.
"""

from typing import Any

import numpy as np

from symgraph.nn.component import CLASSES, Component, class_name


class NotRebuildable(ValueError):
    """The weights are whole, but this program cannot build the net from its description."""


def describe(net: Component) -> list[dict[str, Any]]:
    positions: dict[Component, int] = {}  # a layer that is used twice is listed once
    layers: list[dict[str, Any]] = []

    def encoded(value: Any) -> Any:
        match value:
            case Component():
                if value not in positions:
                    args, kwargs = value._arguments
                    kept = {key: x for key, x in kwargs.items() if not _is_spent_initialiser(key, x)}
                    entry = {"class": class_name(type(value)), "args": encoded(list(args))}
                    layers.append(entry | {"kwargs": {key: encoded(x) for key, x in kept.items()}})
                    positions[value] = len(layers) - 1
                return {"layer": positions[value]}
            case np.generic():
                return encoded(value.item())
            case float() if not np.isfinite(value):
                return {"float": str(value)}
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [encoded(item) for item in value]
            case tuple():
                return {"tuple": encoded(list(value))}
            case dict():
                return {"dict": [encoded(list(pair)) for pair in value.items()]}
            case np.ndarray() if value.dtype.kind in "biuf":
                return {"array": [encoded(value.tolist()), value.dtype.name]}
            case np.dtype():
                return value.name
            case type() if issubclass(value, np.generic | float):
                return np.dtype(value).name
        return {"unsaved": getattr(value, "__name__", None) or repr(value)[:60]}

    edits = [
        [path, name, encoded(value)]
        for path, layer in net._layers_by_path().items()
        for name, value in sorted(vars(layer).items())
        if name in layer._edited and isinstance(value, Component | int | float | np.number | str | None)
    ]
    encoded(net)
    if edits:
        layers[-1]["edits"] = edits
    return layers


def _is_spent_initialiser(key: str, value: Any) -> bool:
    """Saved weights replace the first ones, so the function or array that gave those is not needed."""
    return key in ("init", "recurrent_init") and not isinstance(value, str | int | float)


def build(description: list[dict[str, Any]]) -> Any:
    """Only subclasses of Layer that the program has already defined are built. Nothing is imported."""
    layers: list[Component] = []

    def decoded(value: Any) -> Any:
        match value:
            case list():
                return [decoded(item) for item in value]
            case {"layer": position}:
                return layers[position]
            case {"float": text}:
                return float(text)
            case {"tuple": items}:
                return tuple(decoded(items))
            case {"dict": pairs}:
                return dict(decoded(pairs))
            case {"array": [items, dtype]}:
                return np.array(decoded(items), dtype)
            case {"unsaved": name}:
                raise NotRebuildable(
                    f"a layer was given the Python object {name}, which no file can hold (a name would do); "
                    "build the net, and call its load_weights"
                )
        return value

    for entry in description:
        kwargs = {key: decoded(value) for key, value in entry["kwargs"].items()}
        layers.append(_class_named(entry["class"])(*decoded(entry["args"]), **kwargs))
    for path, name, value in description[-1].get("edits", []):  # outer layers come first
        layer = layers[-1]._layers_by_path()[path]
        if name in layer._editable:
            setattr(layer, name, decoded(value))
    return layers[-1]


def _class_named(name: str) -> type[Component]:
    """A script's own classes change module, from __main__, when another script imports it."""
    own = "." + name.rpartition(".")[2]
    moved = [cls for key, cls in CLASSES.items() if key.endswith(own) and f"__main__{own}" in (key, name)]
    if name not in CLASSES and len(moved) != 1:
        raise NotRebuildable(f"it has a layer of the class {name}: define or import that first")
    return CLASSES.get(name) or moved[0]
