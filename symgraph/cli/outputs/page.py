"""A map as one page that works offline. `page.html` and `page.js` are the page, and this adds the data.

Each column is compressed by itself, so that the page unpacks only those that it shows.
"""

import base64
import html
import json
import warnings
import zlib
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import to_hex
from scipy import sparse

from symgraph.cli.outputs.colours import (
    GREY,
    SCALE,
    Colouring,
    anchors,
    colouring_by,
    printable,
    short,
    shown_axes,
)
from symgraph.cli.preparing import column_variances
from symgraph.cli.tables.columns import feature
from symgraph.cli.tables.table import Table, listed
from symgraph.manifold.arrays import Array

_FEATURE_CHARACTERS = 24_000_000  # of the page
_FEATURE_VALUES = 100_000_000  # which take about two seconds to compress


def write_page(
    path: Path, points: Array, table: Table, colouring: Colouring | None, title: str, is_map_only: bool
) -> str:
    """Returns a sentence on the data that the page holds, which the page shows too."""
    axes = shown_axes(points)
    first = colouring.heading if colouring else None
    shown = [x for x in table.descriptions if x == first or not (is_map_only or x in table.ignored)]
    columns = [_description(name, table.descriptions[name], axes) for name in shown]
    wanted = [k for k, name in enumerate(table.names) if name == first or not is_map_only]
    features = list(_features(table, wanted, first))
    if len(features) < len(wanted):
        warnings.warn(
            f"the page has room for the {len(features):,} features that vary most, of {len(table.names):,}; "
            "--color NAME adds another",
            stacklevel=1,
        )
    held = [listed(shown)] if shown else []
    if features:
        held.append(f"{len(features):,} features" if len(features) > 1 else repr(features[0][1]["name"]))
    contents = f"The page holds each row's {' and '.join(held) or 'place on the map'}."
    data = {
        "axes": [_packed(axis, "<f4") for axis in axes.T],
        "columns": columns + [column for _, column in sorted(features, key=lambda pair: pair[0])],
        "first": first,
        "scale": [to_hex(colour) for colour in SCALE(np.linspace(0, 1, 255))],
        "grey": GREY,
    }
    folder = files(__package__)
    page = Template((folder / "page.html").read_text("utf-8")).substitute(
        title=html.escape(printable(title)),
        contents=html.escape(printable(contents)),
        data=json.dumps(data).replace("<", "\\u003c"),  # no text can then end the script element
        script=(folder / "page.js").read_text("utf-8"),
    )
    path.write_text(page, "utf-8")
    return contents


def _description(name: str, cells: list[str], axes: Array) -> dict[str, Any]:
    """A column with its text, for hovering, and its colouring."""
    codes, labels = pd.factorize(np.array(cells, object))
    colouring = colouring_by(name, codes, labels)
    texts = _packed(np.frombuffer(json.dumps(labels.tolist()).encode(), "u1"), "u1")
    column = {"name": name, "codes": _packed(codes, "<u4"), "texts": texts}
    if colouring.groups is None:
        return column | {"values": _packed(colouring.values, "<f4")}
    return column | {
        "groups": _packed(colouring.groups, "u1"),
        "names": list(map(short, colouring.names)),
        "colours": colouring.colours,
        "anchors": list(anchors(axes, colouring).items()),
    }


def _features(table: Table, wanted: list[int], first: str | None) -> Iterator[tuple[int, dict[str, Any]]]:
    """As many as fit, each with its index: the one named `first`, then those that vary most."""
    variances = column_variances(table.features)
    order = sorted(wanted, key=lambda k: (table.names[k] != first, -variances[k]))
    features = sparse.csc_array(table.features) if sparse.issparse(table.features) else table.features
    room = _FEATURE_CHARACTERS
    for k in order[: _FEATURE_VALUES // features.shape[0] + 1]:
        values = _packed(feature(features, k), "<f4")
        yield k, {"name": table.names[k], "values": values}
        if (room := room - len(values)) < len(values):
            return


def _packed(values: Any, dtype: str) -> str:
    with np.errstate(over="ignore"):
        return base64.b64encode(zlib.compress(np.asarray(values, dtype).tobytes(), 1)).decode()
