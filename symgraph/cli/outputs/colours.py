"""Colouring a map by a column: a colour for each label, or a scale for numbers."""

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.colors import to_hex
from scipy.spatial.distance import cdist

from symgraph.cli.tables.columns import feature
from symgraph.cli.tables.numerals import column_numbers, is_word
from symgraph.cli.tables.table import InputError, Table, find_column
from symgraph.manifold.arrays import Array

GREY = "#d0d0d0"
SCALE = colormaps["viridis"]
MOST_COLOURS = 48
_MOST_FRACTIONS = 20  # distinct numbers that get a colour each; whole numbers are labels up to MOST_COLOURS
_LONGEST_NAME = 40
_SAMPLE = 400


@dataclass(frozen=True)
class Colouring:
    """Either `values` has a number for each row, or `groups` has each row's index into `names`."""

    heading: str
    values: Array | None = None
    groups: Array | None = None
    names: tuple[str, ...] = ()
    colours: tuple[str, ...] = ()  # one for each name


def colouring_of(table: Table, column: str | None) -> Colouring | None:
    """The colouring by a description or a feature."""
    if column is None:
        return None
    name = find_column(column, [*table.descriptions, *table.names])
    if name in table.descriptions:
        return colouring_by(name, *pd.factorize(np.array(table.descriptions[name], object)))
    return Colouring(name, feature(table.features, table.names.index(name)))


def colouring_by(heading: str, codes: Array, labels: Array) -> Colouring:
    """Row k has the label `labels[codes[k]]`. Beyond `MOST_COLOURS`, the rarest labels share a grey."""
    numbers = _numbers(labels)
    if numbers is not None:
        most = _MOST_FRACTIONS if (numbers > np.floor(numbers)).any() else MOST_COLOURS
        if len(labels) > most:
            return Colouring(heading, numbers[codes])

    def natural_order(k: int) -> tuple[Any, ...]:
        """Numbers go by value, also within a name, so that B2 comes before b10."""
        parts = re.split(r"(\d{1,99})", labels[k].casefold())
        value = 0 if numbers is None else np.nan_to_num(numbers[k], nan=np.inf)
        return value, [int(x) if at % 2 else x for at, x in enumerate(parts)], labels[k]

    commonest = np.argsort(-np.bincount(codes), kind="stable")
    named = sorted(commonest[labels[commonest] != ""][:MOST_COLOURS], key=natural_order)
    names, colours = [labels[k] for k in named], list(_palette()[: len(named)])
    groups = np.full(len(labels), len(named), "uint8")
    groups[named] = range(len(named))
    if others := len(labels) - len(named):
        names.append("(blank)" if others == 1 and "" in labels else f"({others:,} more)")
        colours.append(GREY)
    return Colouring(heading, None, groups[codes], tuple(names), tuple(colours))


def _numbers(labels: Array) -> Array | None:
    """The labels' values, NaN for a missing one; None unless they are all numbers."""
    if any(map(is_word, labels[:_SAMPLE])):
        return None
    with suppress(ValueError):  # plain numbers need no slower parsing
        return np.where(labels == "", "nan", labels).astype("float64")
    with suppress(InputError):
        return np.asarray(column_numbers(pd.Series(labels, dtype=object), None, is_required=True))
    return None


def anchors(points: Array, colouring: Colouring) -> dict[int, int]:
    """For each group that has a colour, from the largest, a row in its densest part: its name goes there.

    A group's mean or median may lie between its clusters.
    """
    assert colouring.groups is not None
    result = {}
    for group in np.argsort(-np.bincount(colouring.groups), kind="stable").tolist():
        if colouring.colours[group] != GREY:
            rows = np.flatnonzero(colouring.groups == group)
            rows = np.random.default_rng(0).choice(rows, min(len(rows), _SAMPLE), replace=False)
            distances = np.sort(cdist(points[rows], points[rows]))
            result[group] = int(rows[distances[:, len(rows) // 4].argmin()])
    return result


def shown_axes(points: Array) -> Array:
    """Two or three axes. A map of one dimension is spread upwards at random, so that its points show."""
    if points.shape[1] > 1:
        return points[:, :3]
    return np.column_stack([points, np.random.default_rng(0).random(len(points)) * np.ptp(points) / 2])


def short(text: str) -> str:
    """One line of limited length, without the control characters that SVG forbids."""
    text = printable(text)
    return text if len(text) <= _LONGEST_NAME else f"{text[: _LONGEST_NAME - 13]}...{text[-10:]}"


def printable(text: str) -> str:
    return re.sub(r"[\s\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]+", " ", text)


@cache
def _palette() -> tuple[str, ...]:
    """Matplotlib's colours but its grey, then again and again the colour that is least like those so far."""
    chosen = [colormaps["tab10"](k)[:3] for k in range(10) if k != 7]
    candidates = np.array(list(product(np.linspace(0, 1, 12), repeat=3)))
    lab = _oklab(candidates)
    is_visible = (lab[:, 0] > 0.3) & (lab[:, 0] < 0.89) & (np.hypot(lab[:, 1], lab[:, 2]) > 0.055)
    candidates, lab = candidates[is_visible], lab[is_visible]
    while len(chosen) < MOST_COLOURS:
        chosen.append(candidates[cdist(lab, _oklab(np.array(chosen))).min(axis=1).argmax()])
    return tuple(to_hex((red, green, blue)) for red, green, blue in chosen)


def _oklab(rgb: Array) -> Array:
    """Roughly Ottosson's Oklab, in which distances are as the eye sees them. The first axis is lightness."""
    to_cones = [[0.412, 0.536, 0.051], [0.212, 0.681, 0.107], [0.088, 0.282, 0.630]]
    to_lab = [[0.210, 0.794, -0.004], [1.978, -2.429, 0.451], [0.026, 0.783, -0.809]]
    return np.asarray(np.cbrt(rgb**2.2 @ np.transpose(to_cones)) @ np.transpose(to_lab))
